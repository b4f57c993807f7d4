/* Moves the pieces of slots that are open: asks for them, combines them and answers. */
#include "server/slot.h"

#include "server/slots.h"

void bpsr_slot_send_header(const struct bpsr_slot *slot, uint32_t rank, enum bpsr_frame_kind kind,
                           uint32_t index) {
    struct bpsr_link *link = slot->slots->clients[rank].link;
    if (link != NULL)
        bpsr_link_send(
            link, &(struct bpsr_frame){kind, 0, slot->by_id.id, index, slot->last_opener}, NULL);
}

void bpsr_slot_tell_present(const struct bpsr_slot *slot, enum bpsr_frame_kind kind) {
    for (uint32_t rank = 0; rank < slot->size; rank++) {
        if (slot->parts[rank].presence == BPSR_PRESENT)
            bpsr_slot_send_header(slot, rank, kind, 0);
    }
}

void bpsr_slot_release(struct bpsr_slot *slot) {
    if (--slot->references > 0)
        return;
    slot->slots->used_bytes -= (int64_t)bpsr_slot_bytes(slot->size);
    bpsr_pool_put(&slot->slots->core->pool, slot, bpsr_slot_bytes(slot->size));
}

struct bpsr_piece *bpsr_slot_take_piece(struct bpsr_slot *slot, uint32_t rank) {
    struct bpsr_part *part = &slot->parts[rank];
    struct bpsr_piece *piece = part->oldest;
    part->oldest = piece->next;
    slot->contributors_waiting -= part->oldest == NULL;
    slot->slots->clients[rank].held_bytes -= piece->bytes;
    slot->slots->used_bytes -= piece->bytes;
    return piece;
}

void bpsr_slot_spoil(struct bpsr_slot *slot) {
    if (slot->spoiled)
        return;
    slot->spoiled = true;
    bpsr_heap_remove(&slot->slots->askable, &slot->askable);
    slot->slots->asked_bytes -= bpsr_slot_span(slot, slot->answered, slot->asked);
    for (uint32_t rank = 0; rank < slot->size && slot->contributors_waiting > 0; rank++) {
        while (slot->parts[rank].oldest != NULL)
            bpsr_piece_free(slot->slots->core, bpsr_slot_take_piece(slot, rank));
    }
}

/* ---- Asking ---- */

static void ask_for(struct bpsr_slot *slot, uint32_t end) {
    slot->slots->asked_bytes += bpsr_slot_span(slot, slot->asked, end);
    slot->asked = end;
    if (end == slot->piece_count)
        bpsr_heap_remove(&slot->slots->askable, &slot->askable);
    for (uint32_t rank = 0; rank < slot->size; rank++) {
        struct bpsr_part *part = &slot->parts[rank];
        if (part->contributes && part->expected < end) {
            part->expected = end;
            bpsr_slot_send_header(slot, rank, BPSR_FRAME_ASK, end);
        }
    }
}

static struct bpsr_slot *first_askable(const struct bpsr_slots *slots) {
    return BPSR_CONTAINER(slots->askable.first, struct bpsr_slot, askable);
}

void bpsr_slots_ask_more(struct bpsr_slots *slots) {
    if (slots->askable.first == NULL)
        return;
    /* Small tensors that were asked for one by one would each cost a packet. */
    int64_t least_bytes =
        bpsr_min(first_askable(slots)->terms.piece_bytes, slots->reserve_bytes / 2);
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
        ask_for(slot, (uint32_t)bpsr_max(end, slot->asked + 1));
    }
}

/* ---- Answering ---- */

static bool lost_a_receiver(const struct bpsr_slot *slot) {
    for (uint32_t rank = 0; rank < slot->size; rank++) {
        const struct bpsr_client *client = &slot->slots->clients[rank];
        if (slot->parts[rank].receives &&
            (client->lost || (client->link != NULL && client->link->fault.status != 0)))
            return true;
    }
    return false;
}

/* A rank that only contributes hears of a piece when the receivers' links have taken it. That is
 * what keeps a fast root from flooding the server. */
static void end_answer(struct bpsr_slots *slots, struct bpsr_piece *piece) {
    struct bpsr_slot *slot = piece->slot;
    bool acknowledge =
        !slot->self_clocked && slot->hand_overs == slots->hand_overs && !lost_a_receiver(slot);
    for (uint32_t rank = 0; acknowledge && rank < slot->size; rank++) {
        if (slot->parts[rank].contributes && !slot->parts[rank].receives)
            bpsr_slot_send_header(slot, rank, BPSR_FRAME_ANSWER, piece->last_index);
    }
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

void bpsr_slots_break_for_memory(const struct bpsr_slots *slots, struct bpsr_link *link) {
    if (!bpsr_slots_are_past_limit(slots)) {
        bpsr_link_break(link, &bpsr_no_memory);
        return;
    }
    bool is_store = slots->store.used_bytes > slots->used_bytes;
    struct bpsr_fault fault;
    bpsr_fail_because(&fault, BPSR_CAUSE_LIMIT,
                      "%s%s need more than BPSR_SERVER_MEMORY, which is %.4g MiB; raise it on that "
                      "node, or %s",
                      is_store ? "residuals and weights" : "unfinished operations",
                      slots->others_bytes > 0 ? ", with other jobs'," : "",
                      (double)slots->limit_bytes * slots->core->reactor->core_count / BPSR_MIB,
                      is_store ? "add servers" : "keep fewer in flight");
    bpsr_link_break(link, &fault);
}

static void give_up_for_memory(struct bpsr_slot *slot) {
    for (uint32_t rank = 0; rank < slot->size; rank++) {
        if (slot->parts[rank].presence == BPSR_PRESENT && slot->slots->clients[rank].link != NULL)
            bpsr_slots_break_for_memory(slot->slots, slot->slots->clients[rank].link);
    }
    bpsr_slot_spoil(slot);
}

void bpsr_slot_answer_piece(struct bpsr_slot *slot) {
    struct bpsr_slots *slots = slot->slots;
    struct bpsr_piece *piece = bpsr_slot_combine(slot);
    if (piece == NULL) {
        give_up_for_memory(slot);
        return;
    }
    struct bpsr_counters *counters = &slots->core->counters;
    *(slots->ranks->is_local ? &counters->local_summed_bytes : &counters->summed_bytes) +=
        piece->bytes;
    slots->summed_bytes += piece->bytes;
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
    struct bpsr_frame frame = {BPSR_FRAME_ANSWER, piece->bytes, slot->by_id.id, first, 0};
    piece->borrowers = 1;
    for (uint32_t rank = 0; rank < slot->size; rank++) {
        struct bpsr_link *link = slots->clients[rank].link;
        if (slot->parts[rank].receives && link != NULL)
            piece->borrowers += bpsr_link_lend(link, &frame, piece->data, piece);
    }
    return_answer(slots, piece);
}

void bpsr_slots_returned(struct bpsr_slots *slots, struct bpsr_piece *piece) {
    return_answer(slots, piece);
    bpsr_slots_ask_more(slots);
}
