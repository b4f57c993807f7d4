/* Moves the pieces of slots that run: asks for them, and has them combined. */
#include "server/slot.h"

void bpsr_slot_tell(const struct bpsr_slot *slot, const struct bpsr_part *part,
                    struct bpsr_frame frame, const void *body) {
    struct bpsr_link *link = bpsr_slots_link_to(slot->slots, part->rank);
    frame.slot = slot->by_id.id;
    frame.rank = part->rank;
    if (link != NULL)
        bpsr_link_send(link, &frame, body);
}

void bpsr_slot_tell_present(const struct bpsr_slot *slot, struct bpsr_frame frame,
                            const void *body) {
    BPSR_EACH_PART (part, slot) {
        if (part->presence == BPSR_PRESENT)
            bpsr_slot_tell(slot, part, frame, body);
    }
}

static void send_header(const struct bpsr_slot *slot, const struct bpsr_part *part,
                        enum bpsr_frame_kind kind, uint32_t index) {
    bpsr_slot_tell(slot, part,
                   (struct bpsr_frame){.kind = kind, .index = index, .value = slot->round_trip_us},
                   NULL);
}

struct bpsr_piece *bpsr_slot_take_piece(struct bpsr_slot *slot, struct bpsr_part *part) {
    struct bpsr_piece *piece = part->oldest;
    part->oldest = piece->next;
    slot->contributors_waiting -= part->oldest == NULL;
    slot->slots->held_bytes -= piece->bytes;
    slot->slots->used_bytes -= piece->bytes;
    return piece;
}

void bpsr_slot_stop(struct bpsr_slot *slot) {
    bpsr_heap_remove(&slot->slots->askable, &slot->askable);
    slot->slots->asked_bytes -= bpsr_slot_span(slot, slot->answered, slot->asked);
    slot->asked = slot->answered;
    for (struct bpsr_part *part = slot->parts; slot->contributors_waiting > 0; part++) {
        while (part->oldest != NULL)
            bpsr_piece_free(slot->slots->core, bpsr_slot_take_piece(slot, part));
    }
}

/* ---- Asking ---- */

void bpsr_slot_ask(struct bpsr_slot *slot, uint32_t end) {
    BPSR_EACH_PART (part, slot) {
        if (part->contributes && part->expected < end) {
            part->expected = end;
            send_header(slot, part, BPSR_FRAME_ASK, end);
        }
    }
}

static struct bpsr_slot *first_askable(const struct bpsr_slots *slots) {
    return BPSR_CONTAINER(slots->askable.first, struct bpsr_slot, askable);
}

void bpsr_slots_ask_more(struct bpsr_slots *slots) {
    /* Small tensors that were asked for one by one would each cost a packet. */
    int64_t least_bytes = bpsr_min(BPSR_USUAL_RUN_BYTES, slots->reserve_bytes / 2);
    if (slots->asked_bytes > 0 && slots->reserve_bytes - slots->asked_bytes < least_bytes)
        return;
    while (slots->askable.first != NULL) {
        struct bpsr_slot *slot = first_askable(slots);
        int64_t room = slots->reserve_bytes - slots->asked_bytes, end = slot->piece_count;
        if (bpsr_slot_span(slot, slot->asked, slot->piece_count) > room) {
            end = slot->asked + bpsr_max(room, 0) / slot->terms.piece_bytes;
            end -= end % bpsr_run_pieces(slots->reserve_bytes, slot->terms.piece_bytes);
        }
        if (end <= slot->asked && slots->asked_bytes > 0)
            return;
        end = bpsr_max(end, slot->asked + 1);
        slots->asked_bytes += bpsr_slot_span(slot, slot->asked, (uint32_t)end);
        slot->asked = (uint32_t)end;
        if (end == slot->piece_count)
            bpsr_heap_remove(&slots->askable, &slot->askable);
        bpsr_slot_ask(slot, slot->asked);
    }
}

/* ---- Combining ---- */

void bpsr_slots_break_for_memory(const struct bpsr_slots *slots, struct bpsr_link *link) {
    bool is_store = slots->store.used_bytes > slots->used_bytes;
    struct bpsr_fault fault;
    bpsr_fail_because(&fault, BPSR_CAUSE_LIMIT,
                      "%s%s need more than %s, which is %.4g MiB; raise it on that "
                      "node, or %s",
                      is_store ? "residuals and weights" : "unfinished operations",
                      slots->others_bytes > 0 ? ", with other jobs'," : "",
                      slots->is_quota ? "BPSR_JOB_MEMORY" : "BPSR_SERVER_MEMORY",
                      (double)slots->memory_bytes / BPSR_MIB,
                      is_store ? "add servers" : "keep fewer in flight");
    bpsr_link_break(link, bpsr_slots_free_bytes(slots) < 0 ? &fault : &bpsr_no_memory);
}

void bpsr_slot_give_up_for_memory(struct bpsr_slot *slot) {
    BPSR_EACH_PART (part, slot) {
        struct bpsr_link *link = bpsr_slots_link_to(slot->slots, part->rank);
        if (link != NULL)
            bpsr_slots_break_for_memory(slot->slots, link);
    }
    slot->state = BPSR_SLOT_ABANDONED;
    bpsr_slot_stop(slot);
}

void bpsr_slot_advance(struct bpsr_slot *slot) {
    struct bpsr_counters *counters = &slot->slots->core->counters;
    while (slot->contributors > 0 && slot->contributors_waiting == slot->contributors) {
        uint32_t first = slot->combined;
        struct bpsr_piece *piece = bpsr_slot_combine(slot);
        if (piece == NULL) {
            bpsr_slot_give_up_for_memory(slot);
            return;
        }
        *(slot->terms.flags & (BPSR_OPEN_PARTIAL | BPSR_OPEN_LOCAL) ? &counters->local_summed_bytes
                                                                    : &counters->summed_bytes) +=
            piece->bytes;
        slot->slots->summed_bytes += piece->bytes;
        slot->combined =
            bpsr_run_end(slot->terms.bytes, slot->terms.piece_bytes, first, piece->bytes);
        if (slot->lane != 0)
            bpsr_relay_push(slot, piece, first);
        else
            bpsr_slot_answer(slot, piece);
    }
    if (slot->answered < slot->piece_count)
        return;
    if (slot->terms.bytes == 0) {
        bpsr_slot_conclude(
            slot, (struct bpsr_frame){.kind = BPSR_FRAME_ANSWER, .value = slot->round_trip_us},
            NULL);
        return;
    }
    BPSR_EACH_PART (part, slot) {
        if (!part->contributes && !part->receives)
            send_header(slot, part, BPSR_FRAME_ANSWER, 0);
    }
    bpsr_slot_unlist(slot);
}
