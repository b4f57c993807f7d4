/* A rank's server is also its machine's way to some of the job's servers. It sums the pieces of a
 * merged slot and sends them on as one member's, and gives the answers to all who wait for them.
 * Other frames only pass through. It needs no credit: all that it holds is in some rank's window.
 */
#include "server/slot.h"

static struct bpsr_slots *slots_of(struct bpsr_link *link) {
    return BPSR_CONTAINER(bpsr_uplink_of(link)->set, struct bpsr_slots, uplinks);
}

static uint32_t lane_of(struct bpsr_link *link) {
    return (uint32_t)bpsr_uplink_of(link)->by_number.id.low;
}

static uint32_t round_trip_us(struct bpsr_link *link) {
    return (uint32_t)(bpsr_uplink_of(link)->connection.round_trip_ns / BPSR_MICROSECOND);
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
    struct bpsr_link *link = bpsr_relay_link(slot);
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
    slot->round_trip_us = link != NULL ? round_trip_us(link) : 0;
    forward(slot->slots, link, &frame, body, NULL);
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
    } else if (frame->kind == BPSR_FRAME_ANSWER && is_due(slot, frame->index + 1)) {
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

static void pass_down(struct bpsr_link *link, const struct bpsr_frame *frame, const void *body,
                      struct bpsr_piece *piece) {
    struct bpsr_slots *slots = slots_of(link);
    struct bpsr_frame passed = *frame;
    if (!is_for_ranks(frame)) {
        bpsr_link_reject(link, frame);
        return;
    }
    passed.lane = lane_of(link);
    if (frame->kind == BPSR_FRAME_ANSWER || frame->kind == BPSR_FRAME_ASK)
        passed.value = round_trip_us(link);
    forward(slots, frame->rank < slots->ranks->size ? slots->rank_links[frame->rank] : NULL,
            &passed, body, piece);
}

static void on_frame(struct bpsr_link *link, const struct bpsr_frame *frame, const void *body) {
    struct bpsr_uplink *uplink = bpsr_uplink_of(link);
    struct bpsr_piece *piece = uplink->arriving;
    uplink->arriving = NULL;
    if (bpsr_uplink_act_on(uplink, frame))
        return;
    if (!(frame->rank & BPSR_MERGED)) {
        pass_down(link, frame, body, piece);
        return;
    }
    /* Without a slot that runs, the frame was on its way when that was cancelled. */
    struct bpsr_slot *slot =
        bpsr_slots_find(slots_of(link), bpsr_slot_twin(frame->slot, lane_of(link)));
    if (slot != NULL && slot->state == BPSR_SLOT_RUNNING && bpsr_relay_link(slot) == link) {
        if (act_on(slot, frame, piece))
            return;
        bpsr_link_reject(link, frame);
    }
    if (piece != NULL)
        bpsr_piece_free(link->core, piece);
}

/* Straight into shared memory, where the ranks will read it. */
static void *place(struct bpsr_link *link, const struct bpsr_frame *frame) {
    if (frame->kind != BPSR_FRAME_ANSWER)
        return NULL;
    struct bpsr_piece *piece = frame->length <= BPSR_BLOCK_BYTES
                                   ? bpsr_piece_new_shared(link->core, frame->length)
                                   : bpsr_piece_new(link->core, frame->length);
    if (piece == NULL)
        bpsr_link_break(link, &bpsr_no_memory);
    bpsr_uplink_of(link)->arriving = piece;
    return piece != NULL ? piece->data : NULL;
}

static void on_borrowed(struct bpsr_link *link, const struct bpsr_frame *frame,
                        const struct bpsr_loan *loan) {
    void *body = place(link, frame);
    if (body != NULL) {
        memcpy(body, loan->bytes, frame->length);
        on_frame(link, frame, body);
    } else {
        bpsr_link_reject(link, frame);
    }
    bpsr_loan_return(loan);
}

static void on_returned(struct bpsr_link *link, void *piece) {
    bpsr_piece_free(link->core, piece);
}

static void on_closed(struct bpsr_link *link) {
    if (bpsr_uplink_of(link)->arriving != NULL)
        bpsr_piece_free(link->core, bpsr_uplink_of(link)->arriving);
    bpsr_uplink_closed(bpsr_uplink_of(link));
}

const struct bpsr_link_handler bpsr_relay_handler = {place, on_frame, on_returned, on_closed,
                                                     on_borrowed};
