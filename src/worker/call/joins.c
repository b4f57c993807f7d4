#include "worker/call/joins.h"

#include "worker/call/calls.h"
#include "worker/call/failures.h"

static struct bpsr_op *join_at(struct bpsr_list *node) {
    return BPSR_CONTAINER(node, struct bpsr_op, in_line);
}

static void notify(const struct bpsr_op *join, enum bpsr_frame_kind kind) {
    bpsr_lanes_notify(join->calls->lanes,
                      &(struct bpsr_frame){.kind = kind,
                                           .slot.low = join->circle,
                                           .rank = (uint16_t)join->context->roster.node,
                                           .part = bpsr_op_group_locale(join)->by_rank.part});
}

/* A join may wait for as long as the others have data, but not for as long as they are stuck. */
static void watch(struct bpsr_timer *timer) {
    struct bpsr_op *join = BPSR_CONTAINER(timer, struct bpsr_op, patience);
    struct bpsr_core *core = join->context->core;
    int64_t timeout_ns = join->context->settings.op_timeout_ns;
    int64_t left_ns = join->calls->progress_ns + timeout_ns - core->now_ns;
    if (left_ns > 0) {
        bpsr_timer_start(core, timer, left_ns, watch);
        return;
    }
    struct bpsr_failure failure = {0};
    bpsr_fail(&failure.fault, BPSR_ERR_TIMEOUT,
              "the ranks that haven't joined made no call in %g s; bpsr-status "
              "shows which they are, and BPSR_OP_TIMEOUT allows more",
              bpsr_seconds(timeout_ns));
    bpsr_failures_expire(join, &failure);
}

/* Once the join has begun, its home keeps the time, and knows who is late. */
static void expire_if_waiting(struct bpsr_timer *timer) {
    struct bpsr_op *join = BPSR_CONTAINER(timer, struct bpsr_op, patience);
    struct bpsr_failure failure = {0};
    if (join->state != BPSR_OP_WAITING)
        return;
    bpsr_fail(&failure.fault, BPSR_ERR_TIMEOUT,
              "this rank's earlier calls didn't finish in %.1f s; bpsr-status shows whom they wait "
              "for, and the join's timeout_ms allows more",
              join->timeout_ms / 1e3);
    bpsr_failures_expire(join, &failure);
}

/* Its barrier doesn't exist yet, so the rank would wrongly excuse itself from that. */
static bool is_bounded_update(const struct bpsr_op *op) {
    return op->description.collective == BPSR_COLLECTIVE_UPDATE_WEIGHTS && op->staleness != 0;
}

void bpsr_joins_enter(struct bpsr_op *join) {
    struct bpsr_calls *calls = join->calls;
    BPSR_LIST_EACH (node, &calls->journal.unfinished) {
        const struct bpsr_op *op = BPSR_CONTAINER(node, struct bpsr_op, in_journal);
        if (op == join || op->circle != join->circle)
            continue;
        join->awaited++;
        join->awaited_updates += is_bounded_update(op);
    }
    bpsr_list_append(&calls->joins, &join->in_line);
    if (join->awaited_updates == 0)
        notify(join, BPSR_FRAME_JOINED);
    calls->progress_ns = join->context->core->now_ns;
    if (join->timeout_ms == 0)
        watch(&join->patience);
    else
        bpsr_timer_start(join->context->core, &join->patience, join->timeout_ms * BPSR_MILLISECOND,
                         expire_if_waiting);
}

void bpsr_joins_note_barrier(const struct bpsr_op *barrier) {
    BPSR_LIST_EACH (node, &barrier->calls->joins)
        join_at(node)->awaited += join_at(node)->circle == barrier->circle;
}

void bpsr_joins_note_end(struct bpsr_op *op) {
    if (op->matching == BPSR_MATCH_JOIN && !bpsr_list_empty(&op->in_line)) {
        bpsr_list_remove(&op->in_line);
        if (op->awaited_updates == 0)
            notify(op, BPSR_FRAME_JOIN_ENDED);
    }
    BPSR_LIST_EACH (node, &op->calls->joins) {
        struct bpsr_op *join = join_at(node);
        if (join->circle != op->circle)
            continue;
        op->calls->progress_ns = op->context->core->now_ns;
        /* A home that wanted this rank may have been that of the name's next call, which has the
         * same identity. This has it ask again. */
        if (op->is_transient && join->awaited_updates == 0) {
            notify(join, BPSR_FRAME_JOIN_ENDED);
            notify(join, BPSR_FRAME_JOINED);
        }
        if (is_bounded_update(op) && --join->awaited_updates == 0)
            notify(join, BPSR_FRAME_JOINED);
        join->awaited--;
        bpsr_op_wake(join);
    }
}

/* Once its group has failed, a call that the rank no longer has may be one that it did make. */
bool bpsr_joins_excuse(struct bpsr_calls *calls, struct bpsr_id operation, uint32_t circle) {
    calls->progress_ns = calls->context->core->now_ns;
    BPSR_LIST_EACH (node, &calls->joins) {
        if ((uint32_t)join_at(node)->circle == circle && !bpsr_op_must_stop(join_at(node)))
            return !bpsr_matcher_has_call(calls, operation);
    }
    return false;
}
