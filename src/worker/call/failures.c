#include "worker/call/failures.h"

#include "worker/call/calls.h"

struct failed_group {
    struct bpsr_map_node by_id;
    struct bpsr_failure failure;
};

struct abandoned_call {
    struct bpsr_map_node by_id;
    uint32_t leaver;
};

static struct bpsr_op *op_at(struct bpsr_list *node) {
    return BPSR_CONTAINER(node, struct bpsr_op, in_journal);
}

static void blame(const struct bpsr_op *op, uint32_t rank, struct bpsr_fault *fault) {
    const struct bpsr_roster *roster = &op->context->roster;
    fault->culprit = (struct bpsr_node_id){BPSR_NODE_RANK, rank};
    bpsr_text_append(fault->text, sizeof fault->text, "; the host of rank %u is %s", rank,
                     roster->host_names[roster->machine_of[rank]].text);
}

/* One that ends may make others, but ends none that is listed. */
void bpsr_failures_stop_calls(struct bpsr_calls *calls) {
    BPSR_LIST_EACH (node, &calls->journal.unfinished) {
        struct bpsr_op *op = op_at(node);
        if (op->group_failure != NULL || (bpsr_op_must_stop(op) && op->state < BPSR_OP_AT_HOME))
            bpsr_op_stop(op, NULL);
    }
}

/* ---- Groups ---- */

static const struct bpsr_failure *find_failure(const struct bpsr_calls *calls,
                                               struct bpsr_id group) {
    const struct failed_group *failed =
        (struct failed_group *)bpsr_map_find(&calls->failed_groups, group);
    return failed != NULL ? &failed->failure : NULL;
}

/* Freeing a name's state needs no other rank. */
static void note_group(struct bpsr_op *op) {
    if (op->description.collective != BPSR_COLLECTIVE_FREE_STATE)
        op->group_failure = find_failure(op->calls, bpsr_group_id(op->group));
}

/* False if that is no news. */
static bool fail_here(struct bpsr_calls *calls, const struct bpsr_group_fault *fault) {
    if (bpsr_context_is_ending(calls->context) || find_failure(calls, fault->group) != NULL)
        return false;
    struct failed_group *failed = malloc(sizeof *failed);
    if (failed == NULL) {
        bpsr_member_report_no_memory(calls->context->member);
        return false;
    }
    *failed = (struct failed_group){.by_id.id = fault->group, .failure = fault->failure};
    bpsr_map_insert(&calls->failed_groups, &failed->by_id);
    bpsr_board_fail_group(&calls->boarding.board, fault->group);
    if (fault->failure.fault.status == BPSR_ERR_TIMEOUT) {
        bpsr_log(&calls->context->log, BPSR_LOG_ERROR, "%s", fault->failure.fault.text);
        bpsr_boarding_log(calls);
    }
    BPSR_LIST_EACH (node, &calls->journal.unfinished) {
        note_group(op_at(node));
    }
    bpsr_failures_stop_calls(calls);
    return true;
}

static void fail_everywhere(struct bpsr_calls *calls, const bpsr_group *group,
                            const struct bpsr_failure *failure) {
    struct bpsr_group_fault fault = {.group = bpsr_group_id(group), .failure = *failure};
    uint32_t size = group != NULL ? group->size : calls->context->roster.size;
    for (uint32_t rank = 0; rank < size; rank++)
        bpsr_rank_set_add(&fault.members, bpsr_job_rank_of(group, rank));
    uint8_t body[sizeof fault + 8];
    struct bpsr_codec codec = bpsr_writer(body, sizeof body);
    bpsr_code_group_fault(&codec, &fault);
    if (fail_here(calls, &fault))
        bpsr_member_tell(
            calls->context->member,
            &(struct bpsr_frame){.kind = BPSR_FRAME_GROUP_FAULT, .length = (uint32_t)codec.used},
            body, "a group has failed");
}

void bpsr_failures_expire(struct bpsr_op *op, const struct bpsr_failure *failure) {
    struct bpsr_failure of_group = *failure;
    bpsr_op_fail(op, &failure->fault);
    if (op->fault != NULL)
        bpsr_overlap_explain(op);
    bpsr_fault_reword(&of_group.fault, "%s has timed out: on rank %u, %s",
                      op->group != NULL ? "the group" : "the group of all ranks",
                      op->context->roster.node,
                      op->fault != NULL ? op->fault->text : failure->fault.text);
    fail_everywhere(op->calls, op->group, &of_group);
}

void bpsr_failures_expire_stalled(struct bpsr_op *op, uint32_t rank) {
    struct bpsr_failure failure = {0};
    bpsr_rank_set_add(&failure.late, rank);
    bpsr_fail(
        &failure.fault, BPSR_ERR_TIMEOUT,
        "rank %u's thread has stood still in the middle of the call for %.1f s; see whether a "
        "debugger or a signal's handler holds it",
        rank, op->timeout_ms / 1e3);
    blame(op, rank, &failure.fault);
    bpsr_failures_expire(op, &failure);
}

const struct bpsr_fault *bpsr_failures_of_world(const struct bpsr_calls *calls) {
    const struct bpsr_failure *failure = find_failure(calls, bpsr_group_id(NULL));
    return failure != NULL ? &failure->fault : NULL;
}

/* The waiter only leaves the time, since mail from it could outlive the job. */
static void watch_for_wait(struct bpsr_timer *timer) {
    struct bpsr_op *op = BPSR_CONTAINER(timer, struct bpsr_op, patience);
    struct bpsr_core *core = op->context->core;
    int64_t waited_ns = atomic_load(&op->waited_ns);
    int64_t left_ns = op->wait_timeout_ms * BPSR_MILLISECOND;
    if (waited_ns != 0)
        left_ns += waited_ns - core->now_ns;
    if (left_ns > 0) {
        bpsr_timer_start(core, timer, left_ns, watch_for_wait);
        return;
    }
    struct bpsr_failure failure = {0};
    if (op->peer != BPSR_ANY_SOURCE)
        bpsr_rank_set_add(&failure.late, bpsr_job_rank_of(op->group, op->peer));
    bpsr_fail(&failure.fault, BPSR_ERR_TIMEOUT,
              "it was waited for in vain for %.1f s; check that a matching call is made, with the "
              "same tag and group, or raise the call's timeout",
              op->wait_timeout_ms / 1e3);
    if (!bpsr_op_must_stop(op))
        bpsr_failures_expire(op, &failure);
}

void bpsr_failures_enter(struct bpsr_op *op) {
    note_group(op);
    if (op->wait_timeout_ms != 0)
        bpsr_timer_start(op->context->core, &op->patience, op->wait_timeout_ms * BPSR_MILLISECOND,
                         watch_for_wait);
}

struct abort {
    struct bpsr_mail mail;
    struct bpsr_calls *calls;
    bpsr_group *group;
    struct bpsr_failure failure;
};

static void deliver_abort(struct bpsr_mail *mail) {
    struct abort *abort = BPSR_CONTAINER(mail, struct abort, mail);
    if (!bpsr_boarding_admit(abort->calls, mail))
        return;
    fail_everywhere(abort->calls, abort->group, &abort->failure);
    bpsr_boarding_discharge(abort->calls);
    bpsr_group_destroy(abort->group);
    free(abort);
}

bool bpsr_failures_abort(struct bpsr_calls *calls, bpsr_group *group,
                         const struct bpsr_fault *fault) {
    struct abort *abort = malloc(sizeof *abort);
    if (abort == NULL)
        return false;
    *abort =
        (struct abort){.calls = calls, .group = bpsr_group_retain(group), .failure.fault = *fault};
    bpsr_boarding_post(calls, &abort->mail, deliver_abort);
    return true;
}

/* ---- Leavers. A home fails without one, but the other slots don't know their members. ---- */

static void tell_abandoned(const struct bpsr_calls *calls, const struct bpsr_id *ids,
                           uint32_t count) {
    if (count > 0)
        bpsr_member_tell(
            calls->context->member,
            &(struct bpsr_frame){.kind = BPSR_FRAME_ABANDONED, .length = count * sizeof *ids}, ids,
            "this rank has shut down in the middle of a call");
}

/* Until its home has answered, a transient call's identity may still be the last call's elsewhere.
 */
static void withdraw_home(struct bpsr_op *op) {
    BPSR_LIST_EACH_OF (struct bpsr_partition, in_op, partition, &op->partitions) {
        if (bpsr_partition_is_home(partition)) {
            op->is_undecided = true;
            op->calls->undecided++;
            bpsr_lanes_withdraw(op->calls->lanes, partition);
        }
    }
}

void bpsr_failures_abandon(struct bpsr_calls *calls) {
    struct bpsr_id ids[256];
    uint32_t count = 0;
    BPSR_LIST_EACH_OF (struct bpsr_op, in_journal, op, &calls->journal.unfinished) {
        if (op->is_transient && op->agreed_ns == 0)
            withdraw_home(op);
        else if (op->state >= BPSR_OP_AT_HOME && !op->is_own)
            ids[count++] = op->id;
        if (count == BPSR_COUNT(ids)) {
            tell_abandoned(calls, ids, count);
            count = 0;
        }
    }
    tell_abandoned(calls, ids, count);
}

void bpsr_failures_note_home(struct bpsr_op *op, bool has_answered) {
    if (!op->is_undecided)
        return;
    tell_abandoned(op->calls, &op->id, has_answered);
    if (--op->calls->undecided == 0)
        op->calls->quiet(op->calls);
}

void bpsr_failures_stop_for_leaver(struct bpsr_op *op, uint32_t rank) {
    struct bpsr_fault fault;
    bpsr_fail(&fault, BPSR_ERR_LEFT, BPSR_LEAVER_FORMAT, rank, "finishing");
    blame(op, rank, &fault);
    bpsr_op_stop(op, &fault);
}

bool bpsr_failures_stop_if_abandoned(struct bpsr_op *op) {
    const struct abandoned_call *call =
        (struct abandoned_call *)bpsr_map_find(&op->calls->abandoned, op->id);
    if (call == NULL || (op->state != BPSR_OP_AGREED && op->state != BPSR_OP_RECUTTING))
        return false;
    bpsr_failures_stop_for_leaver(op, call->leaver);
    return true;
}

static void note_abandoned(struct bpsr_calls *calls, struct bpsr_id id, uint32_t leaver) {
    if (bpsr_map_find(&calls->abandoned, id) != NULL)
        return;
    struct abandoned_call *call = malloc(sizeof *call);
    if (call == NULL) {
        bpsr_member_report_no_memory(calls->context->member);
        return;
    }
    *call = (struct abandoned_call){.by_id.id = id, .leaver = leaver};
    bpsr_map_insert(&calls->abandoned, &call->by_id);
    struct bpsr_map_node *ours = bpsr_map_find(&calls->matcher.calls, id);
    if (ours != NULL)
        bpsr_failures_stop_if_abandoned(BPSR_CONTAINER(ours, struct bpsr_op, by_id));
}

/* BPSR_NO_NODE unless it needs one. */
static uint32_t silent_leaver_of(const struct bpsr_op *op) {
    bool is_message = op->matching == BPSR_MATCH_SEND || op->matching == BPSR_MATCH_RECEIVE;
    if (op->description.collective == BPSR_COLLECTIVE_UPDATE_WEIGHTS ||
        bpsr_collective_is_on_state(op->description.collective))
        return BPSR_NO_NODE;
    for (uint32_t member = 0; member < bpsr_op_size(op); member++) {
        uint32_t rank = bpsr_job_rank_of(op->group, member);
        if ((!is_message || (int32_t)member == op->peer) &&
            bpsr_rank_set_has(&op->calls->silent_leavers, rank))
            return rank;
    }
    return BPSR_NO_NODE;
}

/* A call that they had finished would have ended here too by now. */
static void suspect_silent_leavers(struct bpsr_timer *timer) {
    struct bpsr_calls *calls = BPSR_CONTAINER(timer, struct bpsr_calls, suspicion);
    BPSR_LIST_EACH (node, &calls->journal.unfinished) {
        uint32_t leaver =
            op_at(node)->agreed_ns != 0 ? silent_leaver_of(op_at(node)) : BPSR_NO_NODE;
        if (leaver != BPSR_NO_NODE)
            note_abandoned(calls, op_at(node)->id, leaver);
    }
}

bool bpsr_failures_hear(struct bpsr_calls *calls, const struct bpsr_frame *frame,
                        struct bpsr_codec *body) {
    if (frame->kind == BPSR_FRAME_GROUP_FAULT) {
        struct bpsr_group_fault fault = {0};
        bpsr_code_group_fault(body, &fault);
        if (!body->bad)
            fail_here(calls, &fault);
        return !body->bad;
    }
    body->bad = frame->value >= calls->context->roster.size;
    if (!body->bad && frame->length == 0 && !bpsr_context_is_ending(calls->context)) {
        bpsr_rank_set_add(&calls->silent_leavers, frame->value);
        bpsr_timer_start(calls->context->core, &calls->suspicion,
                         bpsr_member_patience_ns(calls->context->member), suspect_silent_leavers);
    }
    while (!body->bad && body->used < body->capacity) {
        struct bpsr_id id = {0};
        BPSR_CODE(body, id);
        note_abandoned(calls, id, frame->value);
    }
    return !body->bad;
}
