#include "worker/lanes/lane.h"

#include <math.h>

#include "ops/copy.h"
#include "worker/lanes/station.h"

/* A result this large has left the cache by the time that its caller sees it. */
#define UNCACHED_TENSOR_BYTES (32 << 20)

enum {
    MOST_BORROWED = 16 /* Times a lane's own credit. */
};

static uint32_t span(const struct bpsr_partition *partition, uint32_t first, uint32_t end) {
    return bpsr_piece_span(partition->visit.bytes, partition->visit.piece_bytes, first, end);
}

static bool contributes(const struct bpsr_partition *partition) {
    return partition->visit.flags & BPSR_OPEN_CONTRIBUTES;
}

static bool receives(const struct bpsr_partition *partition) {
    return partition->visit.flags & BPSR_OPEN_RECEIVES;
}

/* The relay counts what it sends and gets for a merged slot. */
static bool is_counted(const struct bpsr_partition *partition) {
    return partition->lane->way != BPSR_LANE_LOCAL && partition->visit.machine.part_count == 0;
}

static bool is_opened(const struct bpsr_partition *partition) {
    return bpsr_list_empty(&partition->unopened);
}

static struct bpsr_credit *credit_of(const struct bpsr_lane *lane) {
    return lane->way == BPSR_LANE_LOCAL ? &lane->station->local_credit : &lane->station->credit;
}

static void note_round_trip(struct bpsr_station *station, int64_t round_trip_ns) {
    if (round_trip_ns > station->round_trip_ns)
        station->round_trip_ns = round_trip_ns;
}

static int64_t window(const struct bpsr_lane *lane) {
    const struct bpsr_station *station = lane->station;
    if (lane->way == BPSR_LANE_LOCAL)
        return station->local_window_bytes;
    /* With more lanes than partitions, each that has one may use some of the others' credit. */
    int64_t weight = bpsr_clamp(station->weight / bpsr_max((int64_t)station->by_slot.count, 1),
                                lane->weight, (int64_t)MOST_BORROWED * lane->weight);
    /* The rate is that of the busy lanes, so their windows alone must cover the round trip. */
    double stretch = (double)station->weight * lane->weight /
                     (double)bpsr_max(station->busy_weight, 1) / (double)bpsr_max(weight, 1);
    return bpsr_credit_window(
        &station->credit, station->weight / (double)BPSR_WHOLE_WEIGHT,
        (double)weight / BPSR_WHOLE_WEIGHT,
        (int64_t)((double)station->round_trip_ns * fmin(fmax(stretch, 1), MOST_BORROWED)));
}

static void count_visit(struct bpsr_lane *lane, int change) {
    lane->visits += change;
    lane->station->busy_weight -= lane->busy_weight;
    lane->busy_weight = lane->visits > 0 ? lane->weight : 0;
    lane->station->busy_weight += lane->busy_weight;
}

/* Adds the partition's unanswered bytes to the lane's accounts, or with -1 takes them out. */
static void account(const struct bpsr_partition *partition, int64_t sign) {
    if (!contributes(partition))
        return;
    uint32_t boundary =
        (uint32_t)bpsr_clamp(partition->asked, partition->answered, partition->pushed);
    partition->lane->asked_bytes += sign * span(partition, partition->answered, boundary);
    partition->lane->eager_bytes += sign * span(partition, boundary, partition->pushed);
}

/* ---- Sending ---- */

static struct bpsr_link *link_of(const struct bpsr_lane *lane) {
    struct bpsr_uplink *uplink = bpsr_uplinks_find(&lane->station->uplinks, lane->link);
    return uplink != NULL ? &uplink->link : NULL;
}

static void address(const struct bpsr_lane *lane, struct bpsr_frame *frame) {
    bool is_relayed = lane->way == BPSR_LANE_RELAYED || (frame->rank & BPSR_MERGED);
    frame->lane = is_relayed ? lane->number : 0;
    frame->rank |= (uint16_t)lane->station->context->roster.node;
}

void bpsr_lane_send(const struct bpsr_lane *lane, struct bpsr_frame frame, const void *body) {
    struct bpsr_link *link = link_of(lane);
    address(lane, &frame);
    if (link != NULL)
        bpsr_link_send(link, &frame, body);
}

static struct bpsr_frame frame_of(const struct bpsr_partition *partition, enum bpsr_frame_kind kind,
                                  uint32_t length, uint32_t value) {
    return (struct bpsr_frame){.kind = kind,
                               .length = length,
                               .slot = partition->by_slot.id,
                               .value = value,
                               .rank = partition->visit.machine.part_count > 0 ? BPSR_MERGED : 0,
                               .part = partition->visit.place.part};
}

static void describe_home(const struct bpsr_partition *partition, struct bpsr_open *open,
                          uint16_t pair[2]) {
    const struct bpsr_op *op = partition->op;
    open->timeout_ms = op->timeout_ms;
    open->waited_ms = (uint32_t)bpsr_clamp(
        (partition->core->now_ns - op->begun_ns) / BPSR_MILLISECOND, 0, UINT32_MAX);
    open->balance = op->balance;
    if (op->description.collective == BPSR_COLLECTIVE_REFUSED)
        bpsr_text_copy(open->refusal, sizeof open->refusal,
                       op->refusal != NULL ? op->refusal : "see its error");
    pair[partition->visit.place.part == 0] = (uint16_t)partition->partner;
    pair[partition->visit.place.part != 0] = (uint16_t)op->context->roster.node;
    if (partition->partner != BPSR_NO_NODE)
        open->members = pair;
    else if (op->group != NULL)
        open->members = op->group->locale->order;
    if (op->matching == BPSR_MATCH_SEND)
        bpsr_lane_send(partition->lane,
                       (struct bpsr_frame){.kind = BPSR_FRAME_OFFER,
                                           .slot = op->address,
                                           .index = (uint32_t)op->call,
                                           .value = partition->partner},
                       NULL);
}

static void open_slot(struct bpsr_partition *partition, uint16_t flags) {
    const struct bpsr_op *op = partition->op;
    const struct bpsr_visit *visit = &partition->visit;
    bool is_update = op->description.collective == BPSR_COLLECTIVE_UPDATE_WEIGHTS;
    bool shows_progress =
        bpsr_partition_is_home(partition) || (is_update && partition->records.first == 0);
    struct bpsr_open open = {.description = op->description,
                             .bytes = visit->bytes,
                             .piece_bytes = visit->piece_bytes,
                             .first_piece = partition->first_piece,
                             .priority = op->priority,
                             .flags = flags | visit->flags,
                             .part_count = visit->place.part_count,
                             .summands = visit->summands,
                             .excused = visit->excused,
                             .machine = visit->machine,
                             .circle = shows_progress ? op->circle : 0,
                             .anchor = op->anchor,
                             .draw = op->draw};
    uint16_t pair[2];
    open.anchor.record = partition->records.first;
    open.anchor.position = partition->virtual_lane.position;
    if (partition->records.block_count > 0)
        open.description.count = partition->records.block_count;
    if (visit->is_vote) {
        open.description.type = BPSR_UINT8;
        open.description.rule = BPSR_MAX;
    }
    if (bpsr_partition_is_home(partition))
        describe_home(partition, &open, pair);
    uint8_t body[BPSR_OPEN_BYTES];
    struct bpsr_codec codec = bpsr_writer(body, sizeof body);
    bpsr_code_open(&codec, &open);
    bpsr_lane_send(partition->lane,
                   frame_of(partition, BPSR_FRAME_OPEN, (uint32_t)codec.used,
                            (uint32_t)window(partition->lane)),
                   body);
    bpsr_list_remove(&partition->unopened);
    partition->opened_after = partition->lane->last_result;
}

void bpsr_lane_announce(struct bpsr_partition *partition) {
    open_slot(partition, 0);
    partition->core->counters.partitions_announced++;
}

static uint32_t end_of_run(const struct bpsr_partition *partition, uint32_t limit) {
    uint32_t pieces = bpsr_run_pieces(window(partition->lane), partition->visit.piece_bytes);
    return (uint32_t)bpsr_min(limit, (int64_t)(partition->pushed / pieces + 1) * pieces);
}

/* All of the run has been asked for, or none. False if the partition has failed instead. */
static bool push_run(struct bpsr_partition *partition, uint32_t end) {
    struct bpsr_lane *lane = partition->lane;
    struct bpsr_link *link = link_of(lane);
    struct bpsr_core *core = partition->core;
    if (partition->visit.in == NULL && !partition->records.code(partition, false)) {
        partition->status = BPSR_ERR_RESOURCE;
        bpsr_lane_cancel(partition, true);
        return false;
    }
    if (!is_opened(partition))
        open_slot(partition, BPSR_OPEN_PUSH_FOLLOWS);
    uint32_t piece = partition->pushed;
    partition->pushed = end;
    if (piece == 0)
        partition->first_push_ns = core->now_ns;
    partition->last_push_ns = core->now_ns;
    struct bpsr_frame frame =
        frame_of(partition, BPSR_FRAME_PUSH, span(partition, piece, end), (uint32_t)window(lane));
    frame.index = piece;
    address(lane, &frame);
    if (link != NULL)
        partition->borrowers += bpsr_link_lend(
            link, &frame, partition->visit.in + span(partition, 0, piece), partition);
    *(piece < partition->asked ? &lane->asked_bytes : &lane->eager_bytes) += frame.length;
    bpsr_credit_spend(credit_of(lane), frame.length, core->now_ns);
    if (is_counted(partition)) {
        core->counters.pushed_bytes += frame.length;
        core->counters.asked_bytes += piece < partition->asked ? frame.length : 0;
    }
    if (partition->pushed == partition->piece_count)
        bpsr_heap_remove(&lane->queued, &partition->queued);
    return true;
}

/* What the server has asked for fills the window too, but not against a more urgent partition:
 * that one would never get a turn, since every answer brings the next request. */
static int64_t credit_for(const struct bpsr_lane *lane, const struct bpsr_partition *partition) {
    int64_t used = lane->eager_bytes;
    if (partition->op->priority <= lane->asked_priority)
        used += lane->asked_bytes;
    return window(lane) - used;
}

static void pump(struct bpsr_task *task) {
    struct bpsr_lane *lane = BPSR_CONTAINER(task, struct bpsr_lane, pump);
    /* Small tensors that each took the credit of the last would each cost a packet. */
    int64_t least_bytes = bpsr_min(BPSR_USUAL_RUN_BYTES, window(lane) / 2);
    for (; lane->queued.first != NULL; least_bytes = 0) {
        struct bpsr_partition *first =
            BPSR_CONTAINER(lane->queued.first, struct bpsr_partition, queued);
        uint32_t end = end_of_run(first, first->piece_count);
        if (credit_for(lane, first) < bpsr_max(least_bytes, span(first, first->pushed, end))) {
            credit_of(lane)->exhausted = true;
            bpsr_station_announce_soon(lane->station);
            return;
        }
        push_run(first, end);
    }
}

/* At the end of the turn, so that the best of everything that the turn brought goes first. */
static void pump_soon(struct bpsr_lane *lane) {
    if (lane->queued.first != NULL)
        bpsr_task_schedule(lane->station->uplinks.core, &lane->pump, pump);
}

void bpsr_lane_add(struct bpsr_partition *partition) {
    struct bpsr_lane *lane = partition->lane;
    struct bpsr_station *station = lane->station;
    const struct bpsr_op *op = partition->op;
    const struct bpsr_uplink *uplink = bpsr_uplinks_find(&station->uplinks, lane->link);
    partition->core->counters.partitions++;
    if (uplink != NULL)
        note_round_trip(station, bpsr_link_round_trip_ns(&uplink->link));
    if (bpsr_partition_is_small_call(partition) && station->by_slot.count == 0)
        bpsr_core_look_out(partition->core);
    /* A rank that moves nothing hears once, when the slot is over. */
    bool moves = contributes(partition) || receives(partition);
    partition->piece_count =
        moves ? bpsr_piece_count(partition->visit.bytes, partition->visit.piece_bytes) : 1;
    partition->pushed = partition->asked = partition->answered = partition->first_piece;
    partition->borrowers = 1;
    partition->is_moving = false;
    count_visit(lane, 1);
    bpsr_map_insert(&station->by_slot, &partition->by_slot);
    bpsr_list_append(&station->partitions, &partition->in_station);
    bpsr_list_append(&station->unopened, &partition->unopened);
    /* A send may wait long for its receiver, and would hold the window all that time. */
    if (!contributes(partition) ||
        (op->matching == BPSR_MATCH_SEND && op->bytes > BPSR_UNSPLIT_BYTES)) {
        open_slot(partition, 0);
        return;
    }
    bpsr_heap_insert(&lane->queued, &partition->queued, -(int64_t)op->priority,
                     partition->sequence);
    pump_soon(lane);
}

/* ---- A visit's end ---- */

void bpsr_lane_returned(struct bpsr_partition *partition) {
    if (--partition->borrowers > 0)
        return;
    if (partition->status == 0 && partition->records.coded != NULL &&
        !partition->records.code(partition, true))
        partition->status = BPSR_ERR_RESOURCE;
    bpsr_mail_send(partition->core, bpsr_first_core(partition->core), &partition->mail,
                   partition->lane->station->handler->returned);
}

static void conclude(struct bpsr_partition *partition, int status) {
    struct bpsr_lane *lane = partition->lane;
    account(partition, -1);
    count_visit(lane, -1);
    bpsr_map_remove(&lane->station->by_slot, &partition->by_slot);
    bpsr_heap_remove(&lane->queued, &partition->queued);
    bpsr_list_remove(&partition->in_station);
    bpsr_list_remove(&partition->unopened);
    bpsr_credit_refund(credit_of(lane), span(partition, partition->answered, partition->pushed));
    pump_soon(lane);
    partition->status = partition->status != 0 ? partition->status : status;
    bpsr_lane_returned(partition);
}

void bpsr_lane_cancel(struct bpsr_partition *partition, bool withdraws) {
    if (withdraws && is_opened(partition))
        bpsr_lane_send(partition->lane, frame_of(partition, BPSR_FRAME_CANCEL, 0, 0), NULL);
    conclude(partition, BPSR_ERR_CANCELLED);
}

void bpsr_lane_move(struct bpsr_partition *partition, uint32_t epoch) {
    partition->is_moving = true;
    bpsr_heap_remove(&partition->lane->queued, &partition->queued);
    if (is_opened(partition))
        bpsr_lane_send(partition->lane, frame_of(partition, BPSR_FRAME_MOVE, 0, epoch), NULL);
    else
        conclude(partition, BPSR_MOVED);
}

/* A relay has a slot of its own to end. */
void bpsr_lane_evacuate(struct bpsr_partition *partition) {
    struct bpsr_frame move = frame_of(partition, BPSR_FRAME_MOVE, 0, 0);
    move.index = true;
    if (partition->visit.machine.part_count > 0 && is_opened(partition)) {
        partition->is_moving = true;
        bpsr_heap_remove(&partition->lane->queued, &partition->queued);
        bpsr_lane_send(partition->lane, move, NULL);
    } else {
        partition->first_piece = partition->answered;
        conclude(partition, BPSR_MOVED);
    }
}

/* ---- Frames ---- */

/* The piece after those that frame answers, or 0 if they are not the next. */
static uint32_t end_of_answer(const struct bpsr_partition *partition,
                              const struct bpsr_frame *frame) {
    uint32_t end = 0;
    if (!receives(partition) && frame->length == 0)
        end = frame->index + 1;
    else if (receives(partition) && frame->kind == BPSR_FRAME_ANSWER &&
             frame->index == partition->answered)
        end = bpsr_run_end(partition->visit.bytes, partition->visit.piece_bytes, frame->index,
                           frame->length);
    uint32_t most = contributes(partition) ? partition->pushed : partition->piece_count;
    return end > partition->answered && end <= most ? end : 0;
}

/* The weights are the sum of all ranks' accounts, so those can restore them. */
static bool is_accounted(const struct bpsr_partition *partition) {
    return bpsr_collective_is_on_weights(partition->op->description.collective) &&
           (partition->visit.flags & BPSR_OPEN_ANCHORED) && contributes(partition) &&
           partition->op->context->may_lose_servers;
}

static void add_to_account(struct bpsr_partition *partition, uint32_t end) {
    const struct bpsr_op *op = partition->op;
    uint32_t start = span(partition, 0, partition->answered);
    struct bpsr_anchor anchor = op->anchor;
    anchor.record = partition->records.first + start / BPSR_WEIGHT_RECORD_BYTES;
    anchor.position = partition->virtual_lane.position;
    if (!bpsr_store_add(&partition->lane->station->contributions, op->context->kernels, anchor,
                        op->description.type, partition->visit.in + start,
                        span(partition, partition->answered, end)))
        partition->status = BPSR_ERR_RESOURCE;
}

static void copy_answer(const struct bpsr_partition *partition, const struct bpsr_frame *frame,
                        const void *body) {
    const struct bpsr_op *op = partition->op;
    uint8_t *place = partition->visit.out + span(partition, 0, frame->index);
    if (body == place)
        return;
    if (op->bytes >= UNCACHED_TENSOR_BYTES && op->anchor.record_count == 0 &&
        op->description.memory == BPSR_MEMORY_HOST)
        bpsr_copy_past_cache(place, body, frame->length);
    else
        memcpy(place, body, frame->length);
}

void *bpsr_lane_place(struct bpsr_partition *partition, const struct bpsr_frame *frame) {
    if (end_of_answer(partition, frame) == 0 || is_accounted(partition))
        return NULL;
    partition->borrowers++;
    return partition->visit.out + span(partition, 0, frame->index);
}

static void on_answer(struct bpsr_partition *partition, const struct bpsr_frame *frame,
                      const void *body, uint32_t end) {
    struct bpsr_lane *lane = partition->lane;
    struct bpsr_core *core = partition->core;
    if (is_accounted(partition))
        add_to_account(partition, end);
    if (frame->length > 0)
        copy_answer(partition, frame, body);
    core->counters.pulled_bytes += is_counted(partition) ? frame->length : 0;
    if (contributes(partition))
        bpsr_credit_answered(credit_of(lane), span(partition, partition->answered, end),
                             lane->station->round_trip_ns, core->now_ns);
    if (partition->is_metered)
        atomic_fetch_add_explicit(&lane->meter.bytes, span(partition, partition->answered, end),
                                  memory_order_relaxed);
    account(partition, -1);
    partition->answered = end;
    account(partition, 1);
    if (end == partition->piece_count)
        conclude(partition, 0);
    else
        pump_soon(lane);
}

static void on_ask(struct bpsr_partition *partition, uint32_t end) {
    struct bpsr_lane *lane = partition->lane;
    account(partition, -1);
    partition->asked = end;
    account(partition, 1);
    lane->asked_priority = partition->op->priority;
    while (partition->pushed < end && push_run(partition, end_of_run(partition, end)))
        continue;
    pump_soon(lane);
}

static void conclude_with(struct bpsr_partition *partition, int status, const void *reply,
                          size_t bytes) {
    if ((partition->reply = malloc(bytes)) != NULL)
        memcpy(partition->reply, reply, bytes);
    conclude(partition, partition->reply != NULL ? status : BPSR_ERR_RESOURCE);
}

static bool on_trouble(struct bpsr_partition *partition, const struct bpsr_frame *frame,
                       const void *body) {
    struct bpsr_codec codec = bpsr_reader(body, frame->length);
    struct bpsr_failure failure = {0};
    if (frame->kind == BPSR_FRAME_LATE)
        bpsr_code_fault(&codec, &failure.fault);
    else
        bpsr_code_failure(&codec, &failure);
    if (!codec.bad && frame->kind == BPSR_FRAME_LATE)
        bpsr_station_warn(partition->lane->station, partition->op, failure.fault.text);
    else if (!codec.bad)
        conclude_with(partition, failure.fault.status, &failure, sizeof failure);
    return !codec.bad;
}

static bool on_agreement(struct bpsr_partition *partition, const struct bpsr_frame *frame,
                         const void *body) {
    struct bpsr_agreement agreement;
    if (!bpsr_partition_is_home(partition) || frame->length < sizeof agreement)
        return false;
    memcpy(&agreement, body, sizeof agreement);
    if (frame->length != sizeof agreement + (agreement.excused > 0) * sizeof(struct bpsr_rank_set))
        return false;
    conclude_with(partition, 0, body, frame->length);
    return true;
}

/* One that receives has had all the pieces before. Another may not have heard of them yet. */
static bool on_moved(struct bpsr_partition *partition, const struct bpsr_frame *frame) {
    uint32_t most = contributes(partition) ? partition->pushed : partition->piece_count - 1;
    if (frame->index < partition->answered || frame->index > most ||
        frame->index >= partition->piece_count ||
        (receives(partition) && frame->index != partition->answered) ||
        partition->stage != BPSR_STAGE_PUSH_PULL)
        return false;
    partition->first_piece = frame->index;
    partition->epoch = frame->value;
    conclude(partition, BPSR_MOVED);
    return true;
}

bool bpsr_lane_act_on(struct bpsr_partition *partition, const struct bpsr_frame *frame,
                      const void *body) {
    struct bpsr_station *station = partition->lane->station;
    uint32_t end;
    if (frame->kind == BPSR_FRAME_ANSWER || frame->kind == BPSR_FRAME_ASK ||
        frame->kind == BPSR_FRAME_DELIVERED)
        note_round_trip(station, frame->value * BPSR_MICROSECOND);
    uint32_t *last = &partition->lane->last_result;
    if (frame->result != 0 && bpsr_result_is_after(frame->result, *last))
        *last = frame->result;
    switch (frame->kind) {
    case BPSR_FRAME_ANSWER:
    case BPSR_FRAME_DELIVERED:
        if ((end = end_of_answer(partition, frame)) != 0)
            on_answer(partition, frame, body, end);
        return end != 0;
    case BPSR_FRAME_ASK:
        if (!contributes(partition) || frame->index > partition->piece_count ||
            frame->index < partition->asked)
            return false;
        if (!partition->is_moving)
            on_ask(partition, frame->index);
        return true;
    case BPSR_FRAME_AGREED:
        return on_agreement(partition, frame, body);
    case BPSR_FRAME_MOVED:
        return on_moved(partition, frame);
    case BPSR_FRAME_FAIL:
    case BPSR_FRAME_LATE:
        return on_trouble(partition, frame, body);
    default:
        return false;
    }
}

/* An older result is of the last call of a transient name, whose slots have the same identities. */
bool bpsr_lane_salvage(struct bpsr_partition *partition, const struct bpsr_frame *frame,
                       const void *body) {
    struct bpsr_frame result = *frame;
    result.kind = frame->value;
    result.value = 0;
    if (!is_opened(partition) || partition->lane->number != frame->lane ||
        !bpsr_result_is_after(frame->result, partition->opened_after))
        return true;
    if (result.kind == BPSR_FRAME_ANSWER && result.length > 0) {
        uint32_t end = bpsr_run_end(partition->visit.bytes, partition->visit.piece_bytes,
                                    result.index, result.length);
        if (end <= partition->answered)
            return true;
        if (!receives(partition))
            result = (struct bpsr_frame){.kind = BPSR_FRAME_DELIVERED, .index = end - 1};
    }
    partition->core->counters.salvaged_bytes += result.length;
    return bpsr_lane_act_on(partition, &result, body);
}
