/* Moves the pieces of slots that run: asks for them, has them combined, and answers. */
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

/* ---- Answering ---- */

void bpsr_slot_acknowledge(const struct bpsr_slot *slot, uint32_t last) {
    BPSR_EACH_PART (part, slot) {
        if (part->contributes && !part->receives)
            send_header(slot, part, BPSR_FRAME_ANSWER, last);
    }
}

/* A rank that only contributes hears of a piece when the receivers' links have taken it. That is
 * what keeps a fast root from flooding the server. */
static void end_answer(struct bpsr_slots *slots, struct bpsr_piece *piece) {
    const struct bpsr_slot *slot = piece->slot;
    if (!slot->self_clocked && slot->state == BPSR_SLOT_RUNNING && !slots->has_lost_link)
        bpsr_slot_acknowledge(slot, piece->last_index);
    slots->asked_bytes -= piece->credit_bytes;
    slots->answers_away--;
    slots->used_bytes -= piece->bytes;
    bpsr_piece_free(slots->core, piece);
}

/* In order, although a short piece crosses the socket and is back before a shared one. */
static void return_answer(struct bpsr_slots *slots, struct bpsr_piece *piece) {
    struct bpsr_slot *slot = piece->slot;
    piece->borrowers--;
    while ((piece = slot->oldest_answer) != NULL && piece->borrowers == 0) {
        slot->oldest_answer = piece->next;
        end_answer(slots, piece);
        if (slot->oldest_answer == NULL) {
            bpsr_slot_release(slot);
            return;
        }
    }
}

void bpsr_slots_returned(struct bpsr_slots *slots, struct bpsr_piece *piece) {
    if (piece->slot == NULL) {
        bpsr_piece_free(slots->core, piece);
        return;
    }
    return_answer(slots, piece);
    bpsr_slots_ask_more(slots);
}

void bpsr_slot_answer(struct bpsr_slot *slot, struct bpsr_piece *piece) {
    struct bpsr_slots *slots = slot->slots;
    slots->answers_away++;
    slots->used_bytes += piece->bytes;
    piece->slot = slot;
    piece->next = NULL;
    slot->references += slot->oldest_answer == NULL;
    *(slot->oldest_answer == NULL ? &slot->oldest_answer : &slot->newest_answer->next) = piece;
    slot->newest_answer = piece;
    uint32_t first = slot->answered;
    slot->answered = bpsr_run_end(slot->terms.bytes, slot->terms.piece_bytes, first, piece->bytes);
    piece->last_index = slot->answered - 1;
    uint32_t asked_bytes =
        bpsr_slot_span(slot, first, (uint32_t)bpsr_min(slot->asked, slot->answered));
    slot->asked = (uint32_t)bpsr_max(slot->asked, slot->answered);
    if (slot->self_clocked)
        slots->asked_bytes -= asked_bytes;
    else
        piece->credit_bytes = asked_bytes;
    struct bpsr_frame frame = {.kind = BPSR_FRAME_ANSWER,
                               .length = piece->bytes,
                               .slot = slot->by_id.id,
                               .index = first,
                               .value = slot->round_trip_us};
    piece->borrowers = 1;
    BPSR_EACH_PART (part, slot) {
        struct bpsr_link *link = part->receives ? bpsr_slots_link_to(slots, part->rank) : NULL;
        frame.rank = part->rank;
        if (link != NULL)
            piece->borrowers += bpsr_link_lend(link, &frame, piece->data, piece);
    }
    return_answer(slots, piece);
}

void bpsr_slots_break_for_memory(const struct bpsr_slots *slots, struct bpsr_link *link) {
    bool is_store = slots->store.used_bytes > slots->used_bytes;
    struct bpsr_fault fault;
    bpsr_fail_because(&fault, BPSR_CAUSE_LIMIT,
                      "%s%s need more than BPSR_SERVER_MEMORY, which is %.4g MiB; raise it on that "
                      "node, or %s",
                      is_store ? "residuals and weights" : "unfinished operations",
                      slots->others_bytes > 0 ? ", with other jobs'," : "",
                      (double)slots->memory_bytes / BPSR_MIB,
                      is_store ? "add servers" : "keep fewer in flight");
    bpsr_link_break(link, bpsr_slots_free_bytes(slots) < 0 ? &fault : &bpsr_no_memory);
}

static void give_up_for_memory(struct bpsr_slot *slot) {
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
            give_up_for_memory(slot);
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
    BPSR_EACH_PART (part, slot) {
        if (slot->terms.bytes == 0 || (!part->contributes && !part->receives))
            send_header(slot, part, BPSR_FRAME_ANSWER, 0);
    }
    bpsr_slot_unlist(slot);
}
