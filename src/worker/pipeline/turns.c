#include "worker/pipeline/turns.h"

#include "worker/job.h"

static struct bpsr_op *op_at(struct bpsr_list *node) {
    return BPSR_CONTAINER(node, struct bpsr_op, in_turns);
}

static bool has_circle(const struct bpsr_list *ops, uint64_t circle) {
    BPSR_LIST_EACH (node, ops) {
        if (op_at(node)->circle == circle)
            return true;
    }
    return false;
}

static void begin(struct bpsr_op *op) {
    op->has_begun = true;
    op->job->turns.running++;
    if (bpsr_overlap_check_input(op))
        bpsr_pipeline_begin(op);
    else
        bpsr_pipeline_end(op);
}

static bool is_turn(struct bpsr_op *op) {
    return bpsr_overlap_is_clear(op) && bpsr_matcher_is_turn(op) &&
           (op->account == NULL || bpsr_ledger_is_turn(op));
}

/* Servers stop waiting for a rank once they hear of its join. */
static bool must_wait(const struct bpsr_turns *turns, const struct bpsr_op *join) {
    return has_circle(&turns->ready, join->circle) || has_circle(&turns->late, join->circle);
}

static void review(struct bpsr_task *task) {
    struct bpsr_turns *turns = BPSR_CONTAINER(task, struct bpsr_turns, review);
    if (turns->paused)
        return;
    for (struct bpsr_list *node; (node = bpsr_list_pop(&turns->ready)) != NULL;)
        begin(op_at(node));
    BPSR_LIST_EACH (node, &turns->joins) {
        if (must_wait(turns, op_at(node)))
            continue;
        bpsr_list_remove(node);
        begin(op_at(node));
    }
}

static void review_soon(bpsr_job *job) {
    struct bpsr_turns *turns = &job->turns;
    if (!bpsr_list_empty(&turns->ready) || !bpsr_list_empty(&turns->joins))
        bpsr_task_schedule(job->member.core, &turns->review, review);
}

/* The call that frees a share of the servers' residuals may be about to restore it. */
static bool may_overtake(const struct bpsr_op *op) {
    return op->description.collective == BPSR_COLLECTIVE_FREE_STATE && op->account == NULL;
}

void bpsr_turns_request(struct bpsr_op *op) {
    bpsr_job *job = op->job;
    struct bpsr_turns *turns = &job->turns;
    bool is_join = op->matching == BPSR_MATCH_JOIN;
    if (bpsr_op_must_stop(op)) {
        bpsr_pipeline_drop(op, NULL);
    } else if (!is_turn(op)) {
        bpsr_list_append(&turns->late, &op->in_turns);
    } else if (op->is_probe ||
               (!turns->paused && (bpsr_list_empty(&turns->ready) || may_overtake(op)) &&
                !(is_join && must_wait(turns, op)))) {
        begin(op);
    } else {
        bpsr_list_append(is_join ? &turns->joins : &turns->ready, &op->in_turns);
        review_soon(job);
    }
}

void bpsr_turns_wake(struct bpsr_op *op) {
    bpsr_job *job = op->job;
    if (op->has_begun || bpsr_op_must_stop(op) || !is_turn(op))
        return;
    /* Its predecessor's barrier may wake one that a pause is holding. */
    if (job->turns.last_bounced == &op->in_turns)
        return;
    bpsr_list_remove(&op->in_turns);
    bpsr_list_append(&job->turns.ready, &op->in_turns);
    review_soon(job);
}

void bpsr_turns_note_late(struct bpsr_op *op) {
    bpsr_list_append(&op->job->turns.late, &op->in_turns);
}

void bpsr_turns_stand_aside(const struct bpsr_op *op) {
    op->job->turns.running--;
}

bool bpsr_turns_step_in(const struct bpsr_op *op) {
    op->job->turns.running++;
    return !op->job->turns.paused;
}

static void unlist(struct bpsr_op *op) {
    if (op->job->turns.last_bounced == &op->in_turns)
        op->job->turns.last_bounced = op->in_turns.previous;
    bpsr_list_remove(&op->in_turns);
}

static void stop_running(struct bpsr_op *op) {
    unlist(op);
    op->job->turns.running -= op->has_begun;
    op->has_begun = false;
    if (op->job->turns.paused)
        bpsr_epoch_advance(op->job);
}

void bpsr_turns_take_back(struct bpsr_op *op) {
    struct bpsr_turns *turns = &op->job->turns;
    stop_running(op);
    if (op->matching == BPSR_MATCH_JOIN) {
        bpsr_list_append(&turns->joins, &op->in_turns);
        return;
    }
    bpsr_list_append(turns->last_bounced->next, &op->in_turns);
    turns->last_bounced = &op->in_turns;
}

void bpsr_turns_end(struct bpsr_op *op) {
    stop_running(op);
    bpsr_overlap_leave(op);
    if (op->account != NULL)
        bpsr_ledger_leave(op);
    review_soon(op->job);
}

void bpsr_turns_pause(bpsr_job *job) {
    job->turns.paused = true;
}

void bpsr_turns_resume(bpsr_job *job) {
    job->turns.paused = false;
    job->turns.last_bounced = &job->turns.ready;
    review_soon(job);
}

void bpsr_turns_give_up(bpsr_job *job) {
    struct bpsr_turns *turns = &job->turns;
    struct bpsr_list *lists[] = {&turns->ready, &turns->late, &turns->joins}, stopped;
    bpsr_list_init(&stopped);
    for (size_t i = 0; i < BPSR_COUNT(lists); i++) {
        BPSR_LIST_EACH (node, lists[i]) {
            if (op_at(node)->has_begun || !bpsr_op_must_stop(op_at(node)))
                continue;
            unlist(op_at(node));
            bpsr_list_append(&stopped, node);
        }
    }
    /* Only now, since each may wake another group's, which moves between the lists. */
    for (struct bpsr_list *node; (node = bpsr_list_pop(&stopped)) != NULL;)
        bpsr_pipeline_drop(op_at(node), NULL);
}

void bpsr_turns_init(struct bpsr_turns *turns) {
    bpsr_list_init(&turns->ready);
    bpsr_list_init(&turns->late);
    bpsr_list_init(&turns->joins);
    turns->last_bounced = &turns->ready;
}
