#include "worker/gpu/lender.h"

#include "worker/gpu/staging.h"

#define STALL_NS BPSR_MILLISECOND

enum {
    /* In units, which are partitions of the default size, or of the job's if that is smaller. */
    STAGED_BATCH_UNITS = 4,
    MOST_STAGED_BATCH_UNITS = 16,
    NCCL_BATCH_UNITS = 32,

    WINDOW_BATCHES = 4,
    FULL_BATCH_COST = 256,
    RING_ALIGNMENT = 256,
};

static struct bpsr_staging *staging_of(const struct bpsr_lender *lender) {
    return BPSR_CONTAINER(lender, struct bpsr_staging, lender);
}

static struct bpsr_lender *lender_of(const struct bpsr_flow *flow) {
    return &bpsr_staging_of(flow->passage->op)->lender;
}

/* ---- Sizes, on which all ranks agree ---- */

static uint64_t unit_bytes(const struct bpsr_context *context) {
    return (uint64_t)bpsr_min(context->partition_bytes, BPSR_DEFAULT_PARTITION_BYTES);
}

static uint64_t staged_batch_bytes(const struct bpsr_context *context, uint32_t shard_count) {
    return unit_bytes(context) *
           (uint64_t)bpsr_min((int64_t)STAGED_BATCH_UNITS * shard_count, MOST_STAGED_BATCH_UNITS);
}

uint64_t bpsr_smallest_batch_bytes(const struct bpsr_context *context) {
    return staged_batch_bytes(context, 1);
}

size_t bpsr_pinned_bytes(const struct bpsr_context *context) {
    uint64_t batch_bytes =
        staged_batch_bytes(context, context->locale->is_whole ? 1 : context->local_ranks.most);
    return (size_t)bpsr_max(context->settings.pinned_bytes, (int64_t)batch_bytes);
}

/* A machine that can't use NCCL cuts a flow just as those that can. */
static void plan(struct bpsr_flow *flow) {
    const struct bpsr_op *op = flow->passage->op;
    const struct bpsr_transfer *transfer = &flow->transfer;
    const struct bpsr_locale *locale = bpsr_op_locale(op);
    const struct bpsr_context *context = op->context;
    bool with_nccl = flow->passage->clique != NULL;
    bool is_pair = transfer->partner != BPSR_NO_NODE;
    bool may_be_carried = !is_pair && !locale->is_whole && locale->is_shared &&
                          bpsr_nccl_can_combine(op->description.rule, op->description.type);
    flow->shard_count = may_be_carried ? context->local_ranks.most : 1;
    flow->unsplit_bytes = unit_bytes(context) / 16;
    if (op->anchor.record_count > 0) {
        flow->way = with_nccl && may_be_carried ? BPSR_FLOW_CARRIED : BPSR_FLOW_STAGED;
        flow->full_bytes = staged_batch_bytes(context, flow->shard_count);
        flow->batch_bytes = flow->full_bytes - flow->full_bytes % op->anchor.tensor_record_bytes;
    } else if (transfer->route == BPSR_ROUTE_COPY || bpsr_op_size(op) == 1) {
        flow->way = BPSR_FLOW_COPIED;
        flow->full_bytes = flow->batch_bytes = transfer->bytes;
    } else if (with_nccl && !may_be_carried) {
        flow->way = BPSR_FLOW_NCCL;
        flow->full_bytes = flow->batch_bytes = NCCL_BATCH_UNITS * unit_bytes(context);
    } else {
        flow->way = with_nccl ? BPSR_FLOW_CARRIED : BPSR_FLOW_STAGED;
        flow->full_bytes = flow->batch_bytes = staged_batch_bytes(context, flow->shard_count);
        /* Each rank's block loads one machine's link, so many of them have to move at once. */
        if (transfer->leaning.way == BPSR_LEAN_ONTO && op->matching == BPSR_MATCH_COLLECTIVE)
            flow->batch_bytes =
                unit_bytes(context) *
                (uint64_t)bpsr_max(
                    (int64_t)(flow->full_bytes / unit_bytes(context) / bpsr_op_size(op)), 1);
    }
}

/* ---- Flows ---- */

static void pump(struct bpsr_task *task);

/* At the end of the turn, so that the most urgent of all that the turn brought goes first. */
static void pump_soon(struct bpsr_lender *lender) {
    bpsr_task_schedule(staging_of(lender)->owner.core, &lender->pump, pump);
}

/* An operation's flows take turns, and both ranks of a pair give theirs the same place. */
static void queue(struct bpsr_flow *flow) {
    const struct bpsr_op *op = flow->passage->op;
    const struct bpsr_transfer *transfer = &flow->transfer;
    if (bpsr_heap_holds(&flow->queued) || flow->offset == transfer->bytes ||
        flow->batches_asking == WINDOW_BATCHES)
        return;
    uint64_t round = (uint64_t)bpsr_min((int64_t)(flow->offset / flow->batch_bytes), UINT16_MAX);
    uint32_t place = transfer->partner != BPSR_NO_NODE
                         ? (transfer->partner + op->context->roster.node) % op->context->roster.size
                         : transfer->pivot;
    bpsr_heap_insert(&lender_of(flow)->flows, &flow->queued, -(int64_t)op->priority,
                     (uint64_t)flow->passage->number << 32 | round << 16 | place);
}

bool bpsr_flow_add(struct bpsr_passage *passage, const struct bpsr_transfer *transfer) {
    struct bpsr_flow *flow = bpsr_pool_get(&passage->op->context->core->pool, sizeof *flow);
    if (flow == NULL)
        return false;
    *flow = (struct bpsr_flow){.passage = passage, .transfer = *transfer};
    bpsr_list_append(&passage->flows, &flow->in_passage);
    return true;
}

void bpsr_flow_free(struct bpsr_flow *flow) {
    bpsr_pool_put(&flow->passage->op->context->core->pool, flow, sizeof *flow);
}

void bpsr_flow_start(struct bpsr_flow *flow) {
    plan(flow);
    queue(flow);
    pump_soon(lender_of(flow));
}

static void end_if_over(struct bpsr_flow *flow) {
    struct bpsr_passage *passage = flow->passage;
    if (flow->offset < flow->transfer.bytes || flow->batches_away > 0)
        return;
    bpsr_flow_free(flow);
    bpsr_passage_flow_ended(passage);
}

/* ---- Pinned memory: a ring, with holes until the oldest loan is back ---- */

static struct bpsr_batch *batch_at(struct bpsr_list *node) {
    return BPSR_CONTAINER(node, struct bpsr_batch, in_lender);
}

/* Where so many bytes fit, or -1. */
static int64_t find_room(struct bpsr_lender *lender, size_t bytes) {
    if (bpsr_list_empty(&lender->ring))
        return 0;
    const struct bpsr_batch *oldest = batch_at(lender->ring.next);
    const struct bpsr_batch *newest = batch_at(lender->ring.previous);
    size_t next = (newest->staged_offset + newest->staged_bytes + RING_ALIGNMENT - 1) /
                  RING_ALIGNMENT * RING_ALIGNMENT;
    bool has_wrapped = newest->staged_offset < oldest->staged_offset;
    if (next + bytes <= (has_wrapped ? oldest->staged_offset : lender->pinning.bytes))
        return (int64_t)next;
    return !has_wrapped && bytes <= oldest->staged_offset ? 0 : -1;
}

static void pinned(struct bpsr_mail *mail) {
    struct bpsr_lender *lender = BPSR_CONTAINER(mail, struct bpsr_lender, pinning.mail);
    lender->state = BPSR_PINNED;
    pump_soon(lender);
}

static void leave_window(struct bpsr_batch *batch) {
    lender_of(batch->flow)->window_used -= batch->cost;
    batch->cost = 0;
}

static void lend_memory(struct bpsr_lender *lender) {
    const struct bpsr_context *context = staging_of(lender)->context;
    if (lender->state == BPSR_UNPINNED && !bpsr_list_empty(&lender->granted)) {
        lender->state = BPSR_PINNING;
        lender->pinning =
            (struct bpsr_gpu_work){.kind = BPSR_GPU_PIN, .bytes = bpsr_pinned_bytes(context)};
        bpsr_gpu_start(staging_of(lender)->gpu, &lender->pinning, pinned);
    }
    while (lender->state == BPSR_PINNED && !bpsr_list_empty(&lender->granted)) {
        struct bpsr_batch *batch = batch_at(lender->granted.next);
        int64_t offset = batch->staged_bytes > 0 ? find_room(lender, batch->staged_bytes) : 0;
        if (offset < 0)
            return;
        bpsr_list_remove(&batch->in_lender);
        if (!bpsr_passage_work_went_well(batch->flow->passage, lender->pinning.fault)) {
            bpsr_lender_end(batch);
            continue;
        }
        if (batch->staged_bytes > 0)
            bpsr_list_append(&lender->ring, &batch->in_lender);
        batch->staged_offset = (size_t)offset;
        leave_window(batch);
        bpsr_batch_move(batch);
    }
}

void bpsr_lender_take_back(struct bpsr_batch *batch) {
    bpsr_list_remove(&batch->in_lender);
    pump_soon(lender_of(batch->flow));
}

/* ---- Tickets ---- */

void bpsr_lender_end(struct bpsr_batch *batch) {
    struct bpsr_flow *flow = batch->flow;
    bpsr_lender_take_back(batch);
    leave_window(batch);
    lender_of(flow)->moving--;
    bpsr_batch_free(batch);
    flow->batches_away--;
    end_if_over(flow);
}

/* A flow goes on after a failure, as the partitions of a host tensor do: other ranks may need it.
 */
static void permit_came(struct bpsr_errand *errand) {
    struct bpsr_batch *batch = BPSR_CONTAINER(errand, struct bpsr_batch, errand);
    struct bpsr_flow *flow = batch->flow;
    struct bpsr_lender *lender = lender_of(flow);
    bpsr_list_remove(&batch->in_lender);
    lender->moving++;
    flow->batches_asking--;
    queue(flow);
    pump_soon(lender);
    if (!bpsr_passage_errand_went_well(flow->passage, errand))
        bpsr_lender_end(batch);
    else if (flow->way == BPSR_FLOW_NCCL)
        bpsr_batch_move(batch); /* At once: this permit is its turn. */
    else
        bpsr_list_append(&lender->granted, &batch->in_lender);
}

static void ask_for_permit(struct bpsr_lender *lender, struct bpsr_flow *flow) {
    struct bpsr_batch *batch = bpsr_batch_cut(flow);
    bpsr_heap_remove(&lender->flows, &flow->queued);
    if (batch == NULL) {
        bpsr_op_fail_for_memory(flow->passage->op);
        flow->offset = flow->transfer.bytes;
        end_if_over(flow);
        return;
    }
    flow->batches_away++;
    if (flow->way == BPSR_FLOW_COPIED) {
        lender->moving++;
        bpsr_batch_move(batch);
        return;
    }
    flow->batches_asking++;
    queue(flow);
    batch->cost = 1 + (uint32_t)(batch->bytes * (FULL_BATCH_COST - 1) / flow->full_bytes);
    lender->window_used += batch->cost;
    bpsr_list_append(&lender->asking, &batch->in_lender);
    bpsr_batch_meet(batch,
                    flow->way == BPSR_FLOW_NCCL ? BPSR_ROUTE_MACHINE_ORDER : BPSR_ROUTE_JOB_ORDER,
                    permit_came);
}

static void stalled(struct bpsr_timer *timer) {
    struct bpsr_lender *lender = BPSR_CONTAINER(timer, struct bpsr_lender, stall);
    for (struct bpsr_list *node; (node = bpsr_list_pop(&lender->asking)) != NULL;)
        leave_window(batch_at(node));
    pump_soon(lender);
}

static void pump(struct bpsr_task *task) {
    struct bpsr_lender *lender = BPSR_CONTAINER(task, struct bpsr_lender, pump);
    struct bpsr_core *core = staging_of(lender)->owner.core;
    lend_memory(lender);
    while (lender->flows.first != NULL && lender->window_used < WINDOW_BATCHES * FULL_BATCH_COST)
        ask_for_permit(lender, BPSR_CONTAINER(lender->flows.first, struct bpsr_flow, queued));
    /* Whatever has a permit will finish, and then bring another look. */
    if (lender->flows.first == NULL || lender->moving > 0)
        bpsr_timer_stop(core, &lender->stall);
    else if (!bpsr_timer_running(&lender->stall))
        bpsr_timer_start(core, &lender->stall, STALL_NS, stalled);
}

void bpsr_lender_init(struct bpsr_lender *lender) {
    bpsr_list_init(&lender->asking);
    bpsr_list_init(&lender->granted);
    bpsr_list_init(&lender->ring);
}
