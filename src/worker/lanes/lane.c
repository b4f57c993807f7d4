#include "worker/lanes/lane.h"

#include "ops/copy.h"
#include "worker/lanes/lanes.h"

/* A result this large has left the cache by the time that its caller sees it. */
#define UNCACHED_TENSOR_BYTES (32 << 20)

static uint32_t span(const struct bpsr_partition *partition, uint32_t first, uint32_t end) {
    return bpsr_piece_span(partition->visit.bytes, partition->visit.piece_bytes, first, end);
}

static bool contributes(const struct bpsr_partition *partition) {
    return partition->visit.in != NULL;
}

static bool receives(const struct bpsr_partition *partition) {
    return partition->visit.out != NULL;
}

static int64_t window(const struct bpsr_lane *lane) {
    return bpsr_credit_window(lane->credit, lane->is_probed ? 1 : lane->fraction,
                              lane->station->round_trip_ns, lane->piece_bytes);
}

/* Adds the partition's unanswered bytes to the lane's accounts, or with -1 takes them out. */
static void account(struct bpsr_lane *lane, const struct bpsr_partition *partition, int64_t sign) {
    uint32_t boundary =
        (uint32_t)bpsr_clamp(partition->asked, partition->answered, partition->pushed);
    if (!contributes(partition))
        return;
    lane->asked_bytes += sign * span(partition, partition->answered, boundary);
    lane->eager_bytes += sign * span(partition, boundary, partition->pushed);
}

/* ---- Pushing ---- */

static void open_slot(struct bpsr_lane *lane, struct bpsr_partition *partition, uint32_t flags) {
    const struct bpsr_op *op = partition->op;
    const struct bpsr_visit *visit = &partition->visit;
    struct bpsr_open open = {
        .description = op->description,
        .bytes = visit->bytes,
        .piece_bytes = visit->piece_bytes,
        .priority = op->priority,
        .timeout_ms = op->timeout_ms,
        .flags = flags | visit->flags | (contributes(partition) ? BPSR_OPEN_CONTRIBUTES : 0) |
                 (receives(partition) ? BPSR_OPEN_RECEIVES : 0) |
                 (partition->cut.is_home ? BPSR_OPEN_HOME : 0) |
                 (partition->cut.is_home && bpsr_op_agrees(op) ? BPSR_OPEN_AGREES : 0) |
                 (partition->cut.is_home && op->has_one_carrier ? BPSR_OPEN_ONE_CARRIER : 0) |
                 (op->matching == BPSR_MATCH_JOIN ? BPSR_OPEN_JOINS : 0),
        .circle = visit->circle,
        .balance = partition->cut.is_home ? op->balance : 0,
        .member_count = visit->member_count,
        .members = visit->members,
        .anchor = op->anchor,
        .draw = op->draw,
    };
    open.anchor.record = partition->records.first;
    if (partition->records.block_count > 0)
        open.description.count = partition->records.block_count;
    if (op->description.collective == BPSR_COLLECTIVE_REFUSED)
        bpsr_text_copy(open.refusal, sizeof open.refusal,
                       op->refusal != NULL ? op->refusal : "see its error");
    uint8_t body[BPSR_OPEN_BYTES];
    struct bpsr_codec codec = bpsr_writer(body, sizeof body);
    bpsr_code_open(&codec, &open);
    bpsr_link_send(&lane->link,
                   &(struct bpsr_frame){BPSR_FRAME_OPEN, codec.used, partition->by_slot.id, 0,
                                        (uint32_t)window(lane)},
                   body);
    partition->opened = true;
    bpsr_list_remove(&partition->unopened);
}

static uint32_t end_of_run(const struct bpsr_lane *lane, const struct bpsr_partition *partition,
                           uint32_t limit) {
    uint32_t pieces = bpsr_run_pieces(window(lane), partition->visit.piece_bytes);
    return (uint32_t)bpsr_min(limit, (int64_t)(partition->pushed / pieces + 1) * pieces);
}

/* All of the run has been asked for, or none. */
static void push_run(struct bpsr_lane *lane, struct bpsr_partition *partition, uint32_t end) {
    struct bpsr_core *core = lane->station->core;
    if (!partition->opened)
        open_slot(lane, partition, BPSR_OPEN_PUSH_FOLLOWS);
    uint32_t piece = partition->pushed;
    partition->pushed = end;
    if (piece == 0)
        partition->first_push_ns = core->now_ns;
    partition->last_push_ns = core->now_ns;
    struct bpsr_frame frame = {BPSR_FRAME_PUSH, span(partition, piece, end), partition->by_slot.id,
                               piece, (uint32_t)window(lane)};
    partition->borrowers += bpsr_link_lend(
        &lane->link, &frame, partition->visit.in + span(partition, 0, piece), partition);
    *(piece < partition->asked ? &lane->asked_bytes : &lane->eager_bytes) += frame.length;
    bpsr_credit_spend(lane->credit, frame.length, core->now_ns);
    if (!lane->is_local) {
        core->counters.pushed_bytes += frame.length;
        core->counters.asked_bytes += piece < partition->asked ? frame.length : 0;
    }
    if (partition->pushed == partition->piece_count)
        bpsr_heap_remove(&lane->queued, &partition->queued);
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
    int64_t least_bytes = bpsr_min(lane->piece_bytes, window(lane) / 2);
    for (; lane->queued.first != NULL; least_bytes = 0) {
        struct bpsr_partition *first =
            BPSR_CONTAINER(lane->queued.first, struct bpsr_partition, queued);
        uint32_t end = end_of_run(lane, first, first->piece_count);
        if (credit_for(lane, first) < bpsr_max(least_bytes, span(first, first->pushed, end))) {
            lane->credit->exhausted = true;
            break;
        }
        push_run(lane, first, end);
    }
    if (!bpsr_list_empty(&lane->unopened))
        bpsr_station_announce_soon(lane->station);
}

/* At the end of the turn, so that the best of everything that the turn brought goes first. */
static void pump_soon(struct bpsr_lane *lane) {
    if (lane->linked)
        bpsr_task_schedule(lane->station->core, &lane->pump, pump);
}

static void fail_for_departure(struct bpsr_lane *lane, struct bpsr_partition *partition);

void bpsr_lane_add(struct bpsr_lane *lane, struct bpsr_partition *partition) {
    BPSR_ASSERT(bpsr_core_is_current(lane->station->core));
    lane->station->core->counters.partitions++;
    /* A rank that moves nothing hears once, when the slot is over. */
    bool moves = contributes(partition) || receives(partition);
    partition->piece_count =
        moves ? bpsr_piece_count(partition->visit.bytes, partition->visit.piece_bytes) : 1;
    partition->pushed = partition->asked = partition->answered = 0;
    partition->opened = partition->over = false;
    partition->by_slot.id = partition->visit.slot;
    const struct bpsr_op *op = partition->op;
    lane->is_probed = op->is_probe;
    /* The server stops waiting for this rank wherever it hasn't heard from it by now. */
    if (op->matching == BPSR_MATCH_JOIN)
        bpsr_lane_announce(lane);
    if (op->matching == BPSR_MATCH_SEND && partition->cut.is_home && !op->has_offered)
        bpsr_link_send(&lane->link,
                       &(struct bpsr_frame){.kind = BPSR_FRAME_OFFER,
                                            .slot = op->address,
                                            .value = partition->partner},
                       NULL);
    bpsr_map_insert(&lane->by_slot, &partition->by_slot);
    bpsr_list_append(&lane->partitions, &partition->in_lane);
    bpsr_list_append(&lane->unopened, &partition->unopened);
    if (lane->departed) {
        fail_for_departure(lane, partition);
        return;
    }
    /* A send may wait long for its receiver, and would hold the window all that time. */
    if (!contributes(partition) ||
        (op->matching == BPSR_MATCH_SEND && op->bytes > BPSR_UNSPLIT_BYTES)) {
        open_slot(lane, partition, 0);
        return;
    }
    bpsr_heap_insert(&lane->queued, &partition->queued, -(int64_t)partition->op->priority,
                     partition->sequence);
    pump_soon(lane);
}

void bpsr_lane_announce(struct bpsr_lane *lane) {
    BPSR_LIST_EACH (node, &lane->unopened) {
        open_slot(lane, BPSR_CONTAINER(node, struct bpsr_partition, unopened), 0);
        lane->station->core->counters.partitions_announced++;
    }
}

/* ---- A partition's end ---- */

static void advance_if_free(struct bpsr_partition *partition) {
    if (partition->over && partition->borrowers == 0)
        bpsr_partition_advance(partition);
}

static void conclude(struct bpsr_lane *lane, struct bpsr_partition *partition, int status) {
    account(lane, partition, -1);
    bpsr_map_remove(&lane->by_slot, &partition->by_slot);
    bpsr_heap_remove(&lane->queued, &partition->queued);
    bpsr_list_remove(&partition->in_lane);
    bpsr_list_remove(&partition->unopened);
    bpsr_credit_refund(lane->credit, span(partition, partition->answered, partition->pushed));

    partition->status = status;
    partition->over = true;
    advance_if_free(partition);
    pump_soon(lane);
}

static void fail(struct bpsr_lane *lane, struct bpsr_partition *partition,
                 const struct bpsr_failure *failure) {
    partition->failure = malloc(sizeof *failure);
    if (partition->failure != NULL)
        *partition->failure = *failure;
    conclude(lane, partition, failure->fault.status);
}

static void fail_for_departure(struct bpsr_lane *lane, struct bpsr_partition *partition) {
    struct bpsr_failure failure = {0};
    bpsr_fail(&failure.fault, BPSR_ERR_LEFT, BPSR_LEAVER_FORMAT, lane->node, "making");
    failure.fault.culprit = (struct bpsr_node_id){BPSR_NODE_RANK, lane->node};
    fail(lane, partition, &failure);
}

void bpsr_lane_recall(struct bpsr_lane *lane, const struct bpsr_op *op, bool with_homes) {
    BPSR_LIST_EACH (node, &lane->partitions) {
        struct bpsr_partition *partition = BPSR_CONTAINER(node, struct bpsr_partition, in_lane);
        /* A join has a home on every lane, and must stand on each until that one fails it. */
        if ((op != NULL && partition->op != op) || (partition->cut.is_home && !with_homes))
            continue;
        /* Likewise its local slots, for the sums of earlier operations that they turn off. */
        if (partition->opened && (with_homes || partition->op->matching != BPSR_MATCH_JOIN))
            bpsr_link_send(
                &lane->link,
                &(struct bpsr_frame){.kind = BPSR_FRAME_CANCEL, .slot = partition->by_slot.id},
                NULL);
        conclude(lane, partition, BPSR_ERR_CANCELLED);
    }
}

static void on_returned(struct bpsr_link *link, void *owner) {
    (void)link;
    struct bpsr_partition *partition = owner;
    partition->borrowers--;
    advance_if_free(partition);
}

/* ---- Frames ---- */

static struct bpsr_partition *find(const struct bpsr_lane *lane, const struct bpsr_frame *frame) {
    struct bpsr_map_node *node = bpsr_map_find(&lane->by_slot, frame->slot);
    return node != NULL ? BPSR_CONTAINER(node, struct bpsr_partition, by_slot) : NULL;
}

/* The piece after those that frame answers, or 0 if they are not the next. */
static uint32_t end_of_answer(const struct bpsr_partition *partition,
                              const struct bpsr_frame *frame) {
    uint32_t end = 0;
    if (!receives(partition) && frame->length == 0)
        end = frame->index + 1;
    else if (receives(partition) && frame->index == partition->answered)
        end = bpsr_run_end(partition->visit.bytes, partition->visit.piece_bytes, frame->index,
                           frame->length);
    uint32_t most = contributes(partition) ? partition->pushed : partition->piece_count;
    return end > partition->answered && end <= most ? end : 0;
}

static void *place(struct bpsr_link *link, const struct bpsr_frame *frame) {
    struct bpsr_lane *lane = BPSR_CONTAINER(link, struct bpsr_lane, link);
    struct bpsr_partition *partition = frame->kind == BPSR_FRAME_ANSWER ? find(lane, frame) : NULL;
    if (partition == NULL || end_of_answer(partition, frame) == 0)
        return NULL;
    lane->receiving = partition;
    partition->borrowers++;
    return partition->visit.out + span(partition, 0, frame->index);
}

static void end_receiving(struct bpsr_lane *lane) {
    if (lane->receiving != NULL)
        on_returned(&lane->link, lane->receiving);
    lane->receiving = NULL;
}

static void on_answer(struct bpsr_lane *lane, struct bpsr_partition *partition,
                      const struct bpsr_frame *frame) {
    struct bpsr_core *core = lane->station->core;
    uint32_t end = end_of_answer(partition, frame);
    core->counters.pulled_bytes += lane->is_local ? 0 : frame->length;
    partition->last_opener = frame->value;
    if (contributes(partition))
        bpsr_credit_answered(lane->credit, span(partition, partition->answered, end),
                             lane->station->round_trip_ns, core->now_ns);
    if (lane->credit->has_slowed && !lane->is_local)
        bpsr_station_note_slowed(lane->station);
    account(lane, partition, -1);
    partition->answered = end;
    account(lane, partition, 1);
    if (end == partition->piece_count)
        conclude(lane, partition, 0);
    else
        pump_soon(lane);
}

static void on_ask(struct bpsr_lane *lane, struct bpsr_partition *partition, uint32_t end) {
    account(lane, partition, -1);
    partition->asked = end;
    account(lane, partition, 1);
    lane->asked_priority = partition->op->priority;
    while (partition->pushed < end)
        push_run(lane, partition, end_of_run(lane, partition, end));
    pump_soon(lane);
}

static bool on_trouble(struct bpsr_lane *lane, struct bpsr_partition *partition,
                       const struct bpsr_frame *frame, const void *body) {
    struct bpsr_codec codec = bpsr_reader(body, frame->length);
    struct bpsr_failure failure = {0};
    if (frame->kind == BPSR_FRAME_LATE)
        bpsr_code_fault(&codec, &failure.fault);
    else
        bpsr_code_failure(&codec, &failure);
    if (codec.bad)
        return false;
    if (frame->kind == BPSR_FRAME_LATE)
        bpsr_station_warn(lane->station, partition->op, failure.fault.text);
    else
        fail(lane, partition, &failure);
    return true;
}

static void on_departure(struct bpsr_lane *lane) {
    lane->departed = true;
    bpsr_link_close(&lane->link);
    BPSR_LIST_EACH (node, &lane->partitions) {
        fail_for_departure(lane, BPSR_CONTAINER(node, struct bpsr_partition, in_lane));
    }
}

static bool act_on(struct bpsr_lane *lane, struct bpsr_partition *partition,
                   const struct bpsr_frame *frame, const void *body) {
    switch (frame->kind) {
    case BPSR_FRAME_ANSWER:
        if (end_of_answer(partition, frame) == 0 || (frame->length > 0 && lane->receiving == NULL))
            return false;
        on_answer(lane, partition, frame);
        return true;
    case BPSR_FRAME_ASK:
        if (!contributes(partition) || frame->index > partition->piece_count ||
            frame->index < partition->asked)
            return false;
        on_ask(lane, partition, frame->index);
        return true;
    case BPSR_FRAME_AGREED:
        if (!partition->cut.is_home || frame->length != sizeof partition->agreement)
            return false;
        memcpy(&partition->agreement, body, sizeof partition->agreement);
        return true;
    case BPSR_FRAME_PROGRESS:
        lane->station->owner->progress_ns = lane->station->core->now_ns;
        return true;
    case BPSR_FRAME_BYPASS:
        if (!(partition->visit.flags & BPSR_OPEN_PARTIAL) || partition->answered > 0)
            return false;
        partition->bypassed = true;
        conclude(lane, partition, 0);
        return true;
    case BPSR_FRAME_BOUNCE:
        if (!partition->cut.is_home || partition->answered > 0 ||
            lane->station->fence != BPSR_FENCE_STOP)
            return false;
        conclude(lane, partition, BPSR_BOUNCED);
        return true;
    case BPSR_FRAME_FAIL:
    case BPSR_FRAME_LATE:
        return on_trouble(lane, partition, frame, body);
    default:
        return false;
    }
}

static void on_frame(struct bpsr_link *link, const struct bpsr_frame *frame, const void *body) {
    struct bpsr_lane *lane = BPSR_CONTAINER(link, struct bpsr_lane, link);
    /* Without a partition, the frame was on its way when that was recalled. */
    struct bpsr_partition *partition = find(lane, frame);
    if (frame->kind == BPSR_FRAME_OFFER) {
        if (!bpsr_station_pass_offer(lane->station, frame->slot, frame->value))
            bpsr_link_break(link, &bpsr_no_memory);
    } else if (frame->kind == BPSR_FRAME_FENCED || frame->kind == BPSR_FRAME_KEEP) {
        bpsr_station_act_on(lane->station, lane, frame, body);
    } else if (frame->kind == BPSR_FRAME_BYE && lane->is_local) {
        on_departure(lane);
    } else if (partition != NULL && !act_on(lane, partition, frame, body)) {
        bpsr_link_reject(link, frame);
    }
    end_receiving(lane);
}

static void on_borrowed(struct bpsr_link *link, const struct bpsr_frame *frame,
                        const struct bpsr_loan *loan) {
    const struct bpsr_lane *lane = BPSR_CONTAINER(link, struct bpsr_lane, link);
    void *body = place(link, frame);
    if (body != NULL && lane->receiving->op->bytes >= UNCACHED_TENSOR_BYTES &&
        (lane->receiving->stage == BPSR_STAGE_WITHIN_MACHINE ||
         lane->receiving->stage == BPSR_STAGE_LOCAL_SPREAD) &&
        lane->receiving->op->description.memory == BPSR_MEMORY_HOST)
        bpsr_copy_past_cache(body, loan->bytes, frame->length);
    else if (body != NULL)
        memcpy(body, loan->bytes, frame->length);
    on_frame(link, frame, body != NULL ? body : loan->bytes);
    bpsr_loan_return(loan);
}

/* ---- The lane's life ---- */

static void on_closed(struct bpsr_link *link) {
    struct bpsr_lane *lane = BPSR_CONTAINER(link, struct bpsr_lane, link);
    lane->linked = false;
    bpsr_task_cancel(&lane->pump);
    end_receiving(lane);
    bpsr_station_lane_closed(lane->station, lane);
}

void bpsr_lane_open(struct bpsr_lane *lane) {
    static const struct bpsr_link_handler handler = {place, on_frame, on_returned, on_closed,
                                                     on_borrowed};
    bpsr_map_init(&lane->by_slot);
    bpsr_list_init(&lane->partitions);
    bpsr_list_init(&lane->unopened);

    lane->linked = true;
    bpsr_link_open(&lane->link, lane->station->core, &lane->connection, lane->station->timeout_ns,
                   &handler);
}

void bpsr_lane_close(struct bpsr_lane *lane, bool goodbye) {
    if (!goodbye) {
        bpsr_link_close(&lane->link);
        return;
    }
    bpsr_link_send(&lane->link, &(struct bpsr_frame){.kind = BPSR_FRAME_BYE}, NULL);
    bpsr_link_finish(&lane->link, lane->station->timeout_ns);
}

void bpsr_lane_empty(struct bpsr_lane *lane) {
    bpsr_lane_recall(lane, NULL, true);
    BPSR_ASSERT(lane->eager_bytes == 0 && lane->asked_bytes == 0);
    bpsr_map_destroy(&lane->by_slot, NULL);
}
