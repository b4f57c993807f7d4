/* Sees what a slot has made to its members.
 *
 * One that only contributes hears of a piece once the receivers have it. That keeps a fast root
 * from flooding the server, and its input whole for as long as it may be needed. A result is
 * confirmed once they have heard too. */
#include "server/slot.h"

static bool only_contributes(const struct bpsr_part *part) {
    return part->contributes && !part->receives;
}

static void send_off(struct bpsr_slot *slot, struct bpsr_piece *piece) {
    struct bpsr_slots *slots = slot->slots;
    slots->answers_away++;
    slots->used_bytes += piece->bytes;
    slot->references++;
    piece->slot = slot;
    piece->next = NULL;
    piece->borrowers = 1;
    if (slots->confirm != NULL)
        piece->result = slots->last_result += 1 + (slots->last_result == UINT32_MAX);
}

/* Gives the link, or NULL if that has ended. */
static struct bpsr_link *lend(struct bpsr_piece *piece, const struct bpsr_part *part,
                              struct bpsr_frame frame) {
    struct bpsr_slots *slots = piece->slot->slots;
    struct bpsr_link *link = bpsr_slots_link_to(slots, part->rank);
    frame.slot = piece->slot->by_id.id;
    frame.rank = part->rank;
    frame.result = piece->result;
    if (link != NULL && bpsr_link_lend(link, &frame, piece->data, piece)) {
        piece->borrowers++;
        return link;
    }
    slots->has_lost_link |= link != NULL && link->fault.status != 0;
    return NULL;
}

/* ---- Returning ---- */

static void confirm(const struct bpsr_piece *piece) {
    const struct bpsr_slots *slots = piece->slot->slots;
    const struct bpsr_link *last = NULL;
    BPSR_EACH_PART (part, piece->slot) {
        bool has_it = piece->errand == BPSR_PIECE_FOR_PRESENT ? part->presence == BPSR_PRESENT
                                                              : part->receives;
        struct bpsr_link *link = has_it ? bpsr_slots_link_to(slots, part->rank) : NULL;
        if (link == NULL || link == last)
            continue;
        slots->confirm(link, piece->result);
        last = link;
    }
}

static void release(struct bpsr_piece *piece) {
    struct bpsr_slot *slot = piece->slot;
    struct bpsr_slots *slots = slot->slots;
    if (--piece->borrowers > 0)
        return;
    if (piece->result != 0 && !slots->has_lost_link)
        confirm(piece);
    slots->answers_away--;
    slots->used_bytes -= piece->bytes;
    bpsr_piece_free(slots->core, piece);
    bpsr_slot_release(slot);
}

static struct bpsr_frame delivered(const struct bpsr_slot *slot, uint32_t last) {
    return (struct bpsr_frame){
        .kind = BPSR_FRAME_DELIVERED, .index = last, .value = slot->round_trip_us};
}

void bpsr_slot_acknowledge(const struct bpsr_slot *slot, uint32_t last) {
    BPSR_EACH_PART (part, slot) {
        if (only_contributes(part))
            bpsr_slot_tell(slot, part, delivered(slot, last), NULL);
    }
}

/* After a lost link, the piece may be beyond what the receivers have. */
static void tell_moved(const struct bpsr_slot *slot) {
    if (slot->self_clocked || !slot->slots->has_lost_link)
        bpsr_slot_tell_present(slot,
                               (struct bpsr_frame){.kind = BPSR_FRAME_MOVED,
                                                   .index = slot->moved_piece,
                                                   .value = slot->moved_epoch},
                               NULL);
}

static void note_delivered(struct bpsr_piece *piece) {
    struct bpsr_slot *slot = piece->slot;
    bool is_heeded = slot->state == BPSR_SLOT_RUNNING || slot->state == BPSR_SLOT_MOVED;
    slot->slots->asked_bytes -= piece->credit_bytes;
    piece->errand = BPSR_PIECE_DELIVERED;
    piece->borrowers = 1;
    if (!slot->self_clocked && is_heeded && !slot->slots->has_lost_link) {
        BPSR_EACH_PART (part, slot) {
            if (only_contributes(part))
                lend(piece, part, delivered(slot, piece->last_index));
        }
        if (slot->state == BPSR_SLOT_MOVED && slot->oldest_answer == NULL)
            tell_moved(slot);
    }
    release(piece);
}

/* In order, although a short piece crosses the socket and is back before a shared one. */
static void return_answer(struct bpsr_piece *piece) {
    struct bpsr_slot *slot = piece->slot;
    piece->borrowers--;
    slot->references++;
    while ((piece = slot->oldest_answer) != NULL && piece->borrowers == 0) {
        slot->oldest_answer = piece->next;
        note_delivered(piece);
    }
    bpsr_slot_release(slot);
}

void bpsr_slots_returned(struct bpsr_slots *slots, struct bpsr_piece *piece) {
    if (piece->slot == NULL) {
        bpsr_piece_free(slots->core, piece);
    } else if (piece->errand != BPSR_PIECE_FOR_RECEIVERS) {
        release(piece);
    } else {
        return_answer(piece);
        bpsr_slots_ask_more(slots);
    }
}

/* ---- Sending ---- */

void bpsr_slot_answer(struct bpsr_slot *slot, struct bpsr_piece *piece) {
    send_off(slot, piece);
    *(slot->oldest_answer == NULL ? &slot->oldest_answer : &slot->newest_answer->next) = piece;
    slot->newest_answer = piece;
    uint32_t first = slot->answered;
    slot->answered = bpsr_run_end(slot->terms.bytes, slot->terms.piece_bytes, first, piece->bytes);
    piece->last_index = slot->answered - 1;
    uint32_t asked_bytes =
        bpsr_slot_span(slot, first, (uint32_t)bpsr_min(slot->asked, slot->answered));
    slot->asked = (uint32_t)bpsr_max(slot->asked, slot->answered);
    if (slot->self_clocked)
        slot->slots->asked_bytes -= asked_bytes;
    else
        piece->credit_bytes = asked_bytes;
    const struct bpsr_frame frame = {.kind = BPSR_FRAME_ANSWER,
                                     .length = piece->bytes,
                                     .index = first,
                                     .value = slot->round_trip_us};
    BPSR_EACH_PART (part, slot) {
        struct bpsr_link *link = part->receives ? lend(piece, part, frame) : NULL;
        if (link != NULL && !slot->self_clocked)
            bpsr_link_hurry(link);
    }
    return_answer(piece);
}

static void send_result(struct bpsr_slot *slot, struct bpsr_frame frame, const void *body) {
    struct bpsr_piece *piece = bpsr_piece_new(slot->slots->core, frame.length);
    if (piece == NULL) {
        bpsr_slot_give_up_for_memory(slot);
        return;
    }
    if (frame.length > 0)
        memcpy(piece->data, body, frame.length);
    piece->errand = BPSR_PIECE_FOR_PRESENT;
    send_off(slot, piece);
    BPSR_EACH_PART (part, slot) {
        if (part->presence == BPSR_PRESENT)
            lend(piece, part, frame);
    }
    release(piece);
}

void bpsr_slot_conclude(struct bpsr_slot *slot, struct bpsr_frame frame, const void *body) {
    if (slot->slots->confirm != NULL)
        send_result(slot, frame, body);
    else
        bpsr_slot_tell_present(slot, frame, body);
    bpsr_slot_unlist(slot);
}

void bpsr_slot_move(struct bpsr_slot *slot, uint32_t piece, uint32_t epoch) {
    bool is_waiting = slot->state == BPSR_SLOT_RUNNING && slot->oldest_answer != NULL;
    slot->moved_piece = piece;
    slot->moved_epoch = epoch;
    if (is_waiting && !slot->self_clocked)
        slot->state = BPSR_SLOT_MOVED;
    else
        tell_moved(slot);
    bpsr_slot_unlist(slot);
}
