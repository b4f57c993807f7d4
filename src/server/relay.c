/* A rank's server is also its machine's way to some of the job's servers. It sums the pieces of a
 * merged slot and sends them on as one member's, and gives the answers to all who wait for them.
 * Other frames only pass through. It needs no credit: all that it holds is in some rank's window.
 */
#include "server/slot.h"

static struct bpsr_slots *slots_of(struct bpsr_uplinks *set) {
    return BPSR_CONTAINER(set, struct bpsr_slots, uplinks);
}

static uint32_t round_trip_us(const struct bpsr_uplink *uplink) {
    return (uint32_t)(bpsr_link_round_trip_ns(&uplink->link) / BPSR_MICROSECOND);
}

/* link may be NULL. */
static void forward(struct bpsr_slots *slots, struct bpsr_link *link,
                    const struct bpsr_frame *frame, const void *body, struct bpsr_piece *piece) {
    if (link != NULL && piece == NULL)
        bpsr_link_send(link, frame, body);
    else if (piece != NULL && (link == NULL || !bpsr_link_lend(link, frame, piece->data, piece)))
        bpsr_piece_free(slots->core, piece);
}

/* ---- Upstream ---- */

static struct bpsr_link *link_of_lane(const struct bpsr_slots *slots, uint32_t lane) {
    struct bpsr_uplink *uplink = bpsr_uplinks_find(&slots->uplinks, lane);
    return uplink != NULL ? &uplink->link : NULL;
}

struct bpsr_link *bpsr_relay_link(const struct bpsr_slot *slot) {
    return link_of_lane(slot->slots, slot->lane);
}

void bpsr_relay_pass_up(struct bpsr_slots *slots, const struct bpsr_frame *frame, const void *body,
                        struct bpsr_piece *piece) {
    struct bpsr_frame passed = *frame;
    passed.lane = 0;
    forward(slots, link_of_lane(slots, frame->lane), &passed, body, piece);
}

static struct bpsr_frame frame_of(const struct bpsr_slot *slot, enum bpsr_frame_kind kind,
                                  uint32_t length) {
    return (struct bpsr_frame){.kind = kind,
                               .length = length,
                               .slot = bpsr_slot_twin(slot->by_id.id, slot->lane),
                               .value = slot->window_bytes,
                               .rank = slot->parts[0].rank | BPSR_MERGED,
                               .part = slot->terms.machine.part};
}

void bpsr_relay_open(struct bpsr_slot *slot) {
    struct bpsr_uplink *uplink = bpsr_uplinks_find(&slot->slots->uplinks, slot->lane);
    if (uplink == NULL)
        return;
    struct bpsr_open open = slot->terms;
    open.part_count = open.machine.part_count;
    open.summands = (uint16_t)bpsr_max(slot->contributors, 1);
    open.flags = slot->contributors > 0 ? BPSR_OPEN_CONTRIBUTES : 0;
    BPSR_EACH_PART (part, slot) {
        open.flags |= part->receives ? BPSR_OPEN_RECEIVES : 0;
    }
    uint8_t body[sizeof open];
    struct bpsr_codec codec = bpsr_writer(body, sizeof body);
    bpsr_code_open(&codec, &open);
    struct bpsr_frame frame = frame_of(slot, BPSR_FRAME_OPEN, (uint32_t)codec.used);
    slot->round_trip_us = round_trip_us(uplink);
    slot->is_at_lane = true;
    slot->opened_after = uplink->last_result;
    bpsr_link_send(&uplink->link, &frame, body);
}

void bpsr_relay_tell(const struct bpsr_slot *slot, enum bpsr_frame_kind kind, uint32_t value) {
    struct bpsr_frame frame = frame_of(slot, kind, 0);
    frame.value = value;
    forward(slot->slots, bpsr_relay_link(slot), &frame, NULL, NULL);
}

void bpsr_relay_push(const struct bpsr_slot *slot, struct bpsr_piece *piece, uint32_t index) {
    struct bpsr_frame frame = frame_of(slot, BPSR_FRAME_PUSH, piece->bytes);
    struct bpsr_counters *counters = &slot->slots->core->counters;
    frame.index = index;
    counters->pushed_bytes += piece->bytes;
    counters->asked_bytes += index < slot->asked_by_lane ? piece->bytes : 0;
    forward(slot->slots, bpsr_relay_link(slot), &frame, NULL, piece);
}

/* ---- Downstream ---- */

/* A result never comes before the pieces that it was made from have gone. */
static bool is_due(const struct bpsr_slot *slot, uint32_t end) {
    return end > slot->answered &&
           end <= (slot->contributors > 0 ? slot->combined : slot->piece_count);
}

/* False if the frame is malformed or out of turn, and piece is then still the caller's. */
static bool act_on(struct bpsr_slot *slot, const struct bpsr_frame *frame,
                   struct bpsr_piece *piece) {
    const struct bpsr_open *terms = &slot->terms;
    if (piece != NULL) {
        if (frame->index != slot->answered ||
            !is_due(slot,
                    bpsr_run_end(terms->bytes, terms->piece_bytes, frame->index, frame->length)))
            return false;
        slot->slots->core->counters.pulled_bytes += piece->bytes;
        bpsr_slot_answer(slot, piece);
    } else if (frame->kind == BPSR_FRAME_DELIVERED && is_due(slot, frame->index + 1)) {
        slot->answered = slot->asked = frame->index + 1;
        bpsr_slot_acknowledge(slot, frame->index);
    } else if (frame->kind == BPSR_FRAME_ASK && frame->index <= slot->piece_count) {
        slot->asked_by_lane = frame->index;
        bpsr_slot_ask(slot, frame->index);
    } else if (frame->kind == BPSR_FRAME_MOVED) {
        bpsr_slot_move(slot, frame->index, frame->value);
        return true;
    } else {
        return false;
    }
    bpsr_slot_advance(slot);
    return true;
}

static bool is_for_ranks(const struct bpsr_frame *frame) {
    return frame->kind == BPSR_FRAME_OFFER ||
           (frame->kind >= BPSR_FRAME_ANSWER && frame->kind <= BPSR_FRAME_RECORDS);
}

static void pass_down(struct bpsr_uplink *uplink, const struct bpsr_frame *frame, const void *body,
                      struct bpsr_piece *piece) {
    struct bpsr_slots *slots = slots_of(uplink->set);
    struct bpsr_frame passed = *frame;
    if (!is_for_ranks(frame)) {
        bpsr_link_reject(&uplink->link, frame);
        return;
    }
    passed.lane = bpsr_uplink_number(uplink);
    if (frame->kind == BPSR_FRAME_ANSWER || frame->kind == BPSR_FRAME_ASK ||
        frame->kind == BPSR_FRAME_DELIVERED)
        passed.value = round_trip_us(uplink);
    forward(slots, frame->rank < slots->ranks->size ? slots->rank_links[frame->rank] : NULL,
            &passed, body, piece);
}

/* In shared memory, where the ranks will read it. NULL without the memory. */
static struct bpsr_piece *new_answer(struct bpsr_core *core, uint32_t bytes, const void *body) {
    struct bpsr_piece *piece = bytes <= BPSR_BLOCK_BYTES ? bpsr_piece_new_shared(core, bytes)
                                                         : bpsr_piece_new(core, bytes);
    if (piece != NULL && body != NULL)
        memcpy(piece->data, body, bytes);
    return piece;
}

static void *place(struct bpsr_uplink *uplink, const struct bpsr_frame *frame) {
    if (frame->kind != BPSR_FRAME_ANSWER)
        return NULL;
    struct bpsr_piece *piece = uplink->arriving =
        new_answer(uplink->set->core, frame->length, NULL);
    return piece != NULL ? piece->data : NULL;
}

/* NULL unless it runs. */
static struct bpsr_slot *find_merged(struct bpsr_uplinks *set, struct bpsr_id id, uint32_t lane) {
    struct bpsr_slot *slot = bpsr_slots_find(slots_of(set), bpsr_slot_twin(id, lane));
    return slot != NULL && slot->is_at_lane && slot->lane == lane &&
                   slot->state == BPSR_SLOT_RUNNING
               ? slot
               : NULL;
}

static void on_frame(struct bpsr_uplink *uplink, const struct bpsr_frame *frame, const void *body) {
    struct bpsr_core *core = uplink->set->core;
    struct bpsr_piece *piece = uplink->arriving;
    uplink->arriving = NULL;
    if (frame->kind == BPSR_FRAME_ANSWER && frame->length > 0 && piece == NULL &&
        (piece = new_answer(core, frame->length, body)) == NULL) {
        bpsr_link_break(&uplink->link, &bpsr_no_memory);
        return;
    }
    if (!(frame->rank & BPSR_MERGED)) {
        pass_down(uplink, frame, body, piece);
        return;
    }
    /* Without a slot, the frame was on its way when that was cancelled. */
    struct bpsr_slot *slot = find_merged(uplink->set, frame->slot, bpsr_uplink_number(uplink));
    if (slot != NULL && act_on(slot, frame, piece))
        return;
    if (slot != NULL)
        bpsr_link_reject(&uplink->link, frame);
    if (piece != NULL)
        bpsr_piece_free(core, piece);
}

static void on_returned(struct bpsr_uplink *uplink, void *piece) {
    bpsr_piece_free(uplink->set->core, piece);
}

static void on_closed(struct bpsr_uplink *uplink) {
    if (uplink->arriving != NULL)
        bpsr_piece_free(uplink->set->core, uplink->arriving);
}

/* ---- A lost lane ---- */

/* What all receivers have, or are about to, counts as delivered. */
static void salvage(struct bpsr_slot *slot, const struct bpsr_frame *frame, const void *body) {
    struct bpsr_core *core = slot->slots->core;
    uint32_t end =
        bpsr_run_end(slot->terms.bytes, slot->terms.piece_bytes, frame->index, frame->length);
    bool receives = false;
    BPSR_EACH_PART (part, slot) {
        receives |= part->receives;
    }
    if (!bpsr_result_is_after(frame->result, slot->opened_after) || !is_due(slot, end))
        return;
    if (!receives) {
        act_on(slot, &(struct bpsr_frame){.kind = BPSR_FRAME_DELIVERED, .index = end - 1}, NULL);
        return;
    }
    struct bpsr_piece *piece = new_answer(core, frame->length, body);
    core->counters.salvaged_bytes += frame->length;
    if (piece == NULL)
        bpsr_slot_give_up_for_memory(slot);
    else if (!act_on(slot, frame, piece))
        bpsr_piece_free(core, piece);
}

/* Only the ranks know of their slots that are not merged. */
static void replay(struct bpsr_uplinks *set, const struct bpsr_frame *frame, const void *body) {
    const struct bpsr_slots *slots = slots_of(set);
    const struct bpsr_ranks *ranks = slots->ranks;
    struct bpsr_slot *slot =
        frame->value == BPSR_FRAME_ANSWER ? find_merged(set, frame->slot, frame->lane) : NULL;
    if (slot != NULL) {
        salvage(slot, frame, body);
        return;
    }
    for (uint32_t rank = 0; rank < ranks->size; rank++) {
        if (ranks->machine_of[rank] == ranks->own_machine && slots->rank_links[rank] != NULL)
            bpsr_link_send(slots->rank_links[rank], frame, body);
    }
}

const struct bpsr_uplink_handler bpsr_relay_handler = {place, on_frame, on_returned, on_closed,
                                                       replay};
