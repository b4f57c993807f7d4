#include "worker/call/calls.h"

#include "worker/call/failures.h"
#include "worker/call/joins.h"
#include "worker/call/partitions.h"
#include "worker/call/state.h"

/* ---- Ending ---- */

/* A timeout of its own says more than its group's. */
static void fail_as_stopped(struct bpsr_op *op) {
    static const struct bpsr_fault left = {.status = BPSR_ERR_CANCELLED,
                                           .text = "this rank shut down before it had finished"};
    const struct bpsr_fault *fault =
        op->group_failure != NULL ? &op->group_failure->fault : &op->context->fault;
    if (op->status != BPSR_ERR_TIMEOUT)
        bpsr_op_fail(op, fault->status != 0 ? fault : &left);
}

static void end(struct bpsr_op *op) {
    struct bpsr_calls *calls = op->calls;
    bool is_own = op->is_own;
    /* The others have been told that it was abandoned. */
    if (op->context->is_leaving && op->status == 0)
        fail_as_stopped(op);
    bpsr_timer_stop(op->context->core, &op->patience);
    bpsr_list_remove(&op->in_state);
    bpsr_overlap_leave(op);
    if (op->account != NULL)
        bpsr_ledger_leave(op);
    bpsr_matcher_end(op);
    bpsr_joins_note_end(op);
    bpsr_journal_ended(&calls->journal, op);
    if (op->status == 0 && !is_own) {
        atomic_fetch_add_explicit(&calls->operations, 1, memory_order_relaxed);
        atomic_fetch_add_explicit(&calls->operation_bytes, bpsr_op_tensor_bytes(op),
                                  memory_order_relaxed);
    }
    if (!is_own)
        bpsr_boarding_discharge(calls);
    if (op->ended != NULL)
        op->ended(op);
    if (is_own)
        bpsr_op_free(&calls->pool, op);
    if (!bpsr_calls_are_busy(calls))
        calls->quiet(calls);
}

void bpsr_op_let_go(struct bpsr_op *op) {
    if (--op->holds == 0)
        end(op);
}

void bpsr_op_stop(struct bpsr_op *op, const struct bpsr_fault *fault) {
    enum bpsr_op_state state = op->state;
    if (fault != NULL)
        bpsr_op_fail(op, fault);
    else if (state != BPSR_OP_FAILING)
        fail_as_stopped(op);
    op->state = BPSR_OP_FAILING;
    if (state == BPSR_OP_FAILING)
        return;
    if (state < BPSR_OP_AT_HOME || (op->passage != NULL && op->calls->device->withdraw(op)))
        bpsr_op_let_go(op);
    else
        bpsr_partitions_recall(op);
}

void bpsr_op_fail_for_memory(struct bpsr_op *op) {
    bpsr_op_fail(op, &bpsr_no_memory);
    bpsr_member_report_no_memory(op->context->member);
}

/* ---- Running ---- */

static bool cut(struct bpsr_op *op, const struct bpsr_transfer *transfer) {
    return bpsr_partitions_cut(op, transfer, NULL);
}

static void cut_data(struct bpsr_op *op) {
    bool is_on_state = bpsr_collective_is_on_state(op->description.collective);
    if (!(is_on_state ? bpsr_state_each_transfer : bpsr_op_each_transfer)(op, cut))
        bpsr_op_fail_for_memory(op);
}

/* False if the operation has failed instead. */
static bool take_agreement(struct bpsr_op *op, const struct bpsr_agreement *agreement) {
    const struct bpsr_context *context = op->context;
    if (op->matching == BPSR_MATCH_JOIN)
        op->last_to_join = bpsr_group_rank_of(op->group, agreement->last_opener);
    if (agreement->excused > 0) {
        op->own_locale = bpsr_locale_new(&context->local_ranks, &context->roster,
                                         op->group != NULL ? op->group->ranks : NULL,
                                         bpsr_op_size(op), (const void *)(agreement + 1));
        if (op->own_locale == NULL) {
            bpsr_op_fail_for_memory(op);
            bpsr_op_stop(op, &bpsr_no_memory);
            return false;
        }
    }
    if (bpsr_op_agrees(op))
        bpsr_state_agree(op, agreement);
    return true;
}

static void home_answered(struct bpsr_op *op, const struct bpsr_agreement *agreement) {
    bool was_waiting = op->state == BPSR_OP_AT_HOME;
    op->agreed_ns = op->context->core->now_ns;
    if (agreement != NULL && !take_agreement(op, agreement))
        return;
    op->state = op->own_locale != NULL && !was_waiting ? BPSR_OP_RECUTTING : BPSR_OP_AGREED;
    bool has_more = was_waiting || op->own_locale != NULL || !bpsr_list_empty(&op->partitions);
    if (has_more && bpsr_failures_stop_if_abandoned(op))
        return;
    if (op->state == BPSR_OP_RECUTTING)
        bpsr_partitions_recall(op);
    else if (was_waiting && op->passage == NULL)
        cut_data(op);
}

/* The home's sentence wins, since every rank hears that one. And only the home can know of a
 * mismatch, which leaves the other partitions waiting for ever unless they are recalled. */
static void note_failure(struct bpsr_op *op, const struct bpsr_partition *partition) {
    const struct bpsr_failure *failure = partition->reply;
    if (op->group_failure != NULL || partition->status == BPSR_ERR_CANCELLED) {
        if (op->status == 0 && (op->state != BPSR_OP_RECUTTING || bpsr_op_must_stop(op)))
            bpsr_op_stop(op, NULL);
    } else if (failure == NULL) {
        bpsr_op_fail_for_memory(op);
    } else if (partition->status == BPSR_ERR_TIMEOUT) {
        bpsr_failures_expire(op, failure);
    } else if (bpsr_partition_is_home(partition)) {
        bpsr_op_stop(op, &failure->fault);
    } else if (op->status == 0) {
        bpsr_op_fail(op, &failure->fault);
    }
}

void bpsr_op_note_partition(struct bpsr_op *op, const struct bpsr_partition *partition) {
    if (bpsr_partition_is_home(partition))
        bpsr_failures_note_home(op, partition->status == 0);
    if (partition->status != 0)
        note_failure(op, partition);
    else if (bpsr_partition_is_home(partition) && op->state != BPSR_OP_FAILING)
        home_answered(op, partition->reply);
    if (op->state == BPSR_OP_RECUTTING && bpsr_list_empty(&op->partitions)) {
        op->state = BPSR_OP_AGREED;
        op->partitions_numbered = 0;
        cut_data(op);
    }
}

/* ---- Beginning ---- */

/* A call that is a mismatch must leave the state as it was. And a machine's sum must not overwrite
 * an input before it is known who is excused. */
static bool awaits_home(const struct bpsr_op *op) {
    return bpsr_op_agrees(op) || (op->description.compressor.method != BPSR_METHOD_NONE &&
                                  op->description.collective == BPSR_COLLECTIVE_PUSH_PULL &&
                                  bpsr_op_locale(op)->local.part_count > 1);
}

static void begin(struct bpsr_op *op) {
    struct bpsr_transfer home;
    op->state = BPSR_OP_AT_HOME;
    bool has_waited_for_peers = op->matching == BPSR_MATCH_JOIN || op->has_boarded;
    op->begun_ns = has_waited_for_peers ? op->arrived_ns : op->context->core->now_ns;
    if (!bpsr_overlap_check_input(op) || (op->account != NULL && !bpsr_ledger_prepare(op))) {
        op->state = BPSR_OP_FAILING;
    } else if (op->description.memory == BPSR_MEMORY_CUDA) {
        op->calls->device->run(op);
        return;
    } else if (!bpsr_op_find_home(op, &home)) {
        op->state = BPSR_OP_AGREED;
        op->agreed_ns = op->begun_ns;
        cut_data(op);
    } else if (!cut(op, &home)) {
        bpsr_op_fail_for_memory(op);
    } else if (!awaits_home(op)) {
        op->state = BPSR_OP_RUNNING;
        if (home.bytes == 0)
            cut_data(op);
    }
    bpsr_op_let_go(op);
}

static bool is_turn(struct bpsr_op *op) {
    return op->awaited == 0 && bpsr_overlap_is_clear(op) && bpsr_matcher_is_turn(op) &&
           (op->account == NULL || bpsr_ledger_is_turn(op));
}

static void begin_ready(struct bpsr_task *task) {
    struct bpsr_calls *calls = BPSR_CONTAINER(task, struct bpsr_calls, beginning);
    for (struct bpsr_list *node; (node = bpsr_list_pop(&calls->ready)) != NULL;)
        begin(BPSR_CONTAINER(node, struct bpsr_op, in_state));
}

void bpsr_op_wake(struct bpsr_op *op) {
    if (op->state != BPSR_OP_WAITING || bpsr_op_must_stop(op) || !is_turn(op))
        return;
    op->state = BPSR_OP_READY;
    bpsr_list_append(&op->calls->ready, &op->in_state);
    bpsr_task_schedule(op->context->core, &op->calls->beginning, begin_ready);
}

void bpsr_op_request_turn(struct bpsr_op *op) {
    op->state = BPSR_OP_WAITING;
    if (bpsr_op_must_stop(op))
        bpsr_op_stop(op, NULL);
    /* The engine's own may free residuals that a call which is ready is about to restore. */
    else if (!bpsr_list_empty(&op->calls->ready) && !op->is_own)
        bpsr_op_wake(op);
    else if (is_turn(op))
        begin(op);
}

void bpsr_op_matched(struct bpsr_op *op) {
    const struct bpsr_member *member = op->context->member;
    if (bpsr_op_must_stop(op) || member->reported) {
        /* After a report, a call may have gone uncounted. */
        bpsr_op_stop(op, bpsr_op_must_stop(op) ? NULL : &member->report);
        return;
    }
    bpsr_journal_matched(&op->calls->journal, op);
    if (op->matching == BPSR_MATCH_JOIN)
        bpsr_joins_enter(op);
    if (bpsr_ledger_enter(op)) {
        bpsr_op_request_turn(op);
        return;
    }
    bpsr_op_fail_for_memory(op);
    bpsr_op_let_go(op);
}

/* ---- Arriving ---- */

struct bpsr_op *bpsr_calls_new(struct bpsr_calls *calls, void (*ended)(struct bpsr_op *op)) {
    struct bpsr_op *op = bpsr_op_new(&calls->pool);
    if (op != NULL) {
        op->context = calls->context;
        op->calls = calls;
        op->ended = ended;
    }
    return op;
}

struct bpsr_op *bpsr_calls_new_own(struct bpsr_calls *calls, void (*ended)(struct bpsr_op *op)) {
    struct bpsr_op *op = bpsr_calls_new(calls, ended);
    if (op == NULL) {
        bpsr_member_report_no_memory(calls->context->member);
        return NULL;
    }
    op->is_own = true;
    bpsr_journal_arrived(&calls->journal, op);
    return op;
}

void bpsr_calls_enter(struct bpsr_op *op) {
    bpsr_journal_arrived(&op->calls->journal, op);
    bpsr_failures_enter(op);
    bpsr_overlap_enter(op);
}

void bpsr_calls_arrive(struct bpsr_mail *mail) {
    struct bpsr_op *op = BPSR_CONTAINER(mail, struct bpsr_op, mail);
    struct bpsr_calls *calls = op->calls;
    if (!bpsr_boarding_admit(calls, mail))
        return;
    /* After a report a call may have gone uncounted, and only the verdict can say why. */
    if (!calls->is_open || (op->context->member->reported && op->context->fault.status == 0)) {
        bpsr_inbox_push(&calls->held, mail);
        return;
    }
    bpsr_boarding_decline(op);
    bpsr_calls_enter(op);
    bpsr_matcher_match(op);
}

void bpsr_calls_open(struct bpsr_calls *calls) {
    calls->is_open = true;
    for (struct bpsr_mail *mail = bpsr_inbox_take(&calls->held), *next; mail != NULL; mail = next) {
        next = mail->next;
        bpsr_calls_arrive(mail);
    }
}

void bpsr_calls_give_up(struct bpsr_calls *calls) {
    bpsr_timer_stop(calls->context->core, &calls->suspicion);
    bpsr_boarding_close(calls);
    calls->device->give_up(calls->device);
    bpsr_failures_stop_calls(calls);
}

int bpsr_calls_init(struct bpsr_calls *calls, struct bpsr_fault *fault) {
    bpsr_board_init(&calls->boarding.board, calls->context);
    bpsr_list_init(&calls->ready);
    bpsr_list_init(&calls->joins);
    bpsr_map_init(&calls->failed_groups);
    bpsr_map_init(&calls->abandoned);
    bpsr_matcher_init(&calls->matcher);
    bpsr_ledger_init(&calls->ledger);
    if (bpsr_journal_init(&calls->journal, calls->context, fault) != 0)
        return fault->status;
    if (!bpsr_op_pool_init(&calls->pool))
        return bpsr_fail(fault, BPSR_ERR_RESOURCE, "out of memory while joining the job");
    return 0;
}

void bpsr_calls_destroy(struct bpsr_calls *calls) {
    bpsr_board_destroy(&calls->boarding.board);
    bpsr_matcher_destroy(&calls->matcher);
    bpsr_ledger_destroy(&calls->ledger);
    bpsr_journal_destroy(&calls->journal);
}

static void free_node(struct bpsr_map_node *node) {
    free(node);
}

void bpsr_calls_free(struct bpsr_calls *calls) {
    bpsr_op_pool_destroy(&calls->pool);
    bpsr_map_destroy(&calls->failed_groups, free_node);
    bpsr_map_destroy(&calls->abandoned, free_node);
}
