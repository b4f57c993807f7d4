#include "worker/pipeline/timeouts.h"

#include "worker/job.h"

struct failed_group {
    struct bpsr_map_node by_id;
    struct bpsr_failure failure;
};

static const struct bpsr_failure *find_failure(const bpsr_job *job, struct bpsr_id group) {
    const struct failed_group *failed =
        (struct failed_group *)bpsr_map_find(&job->timeouts.failed_groups, group);
    return failed != NULL ? &failed->failure : NULL;
}

/* Freeing a name's state needs no other rank. */
static bool needs_group(const struct bpsr_op *op) {
    return op->description.collective != BPSR_COLLECTIVE_FREE_STATE;
}

/* False if that is no news. */
static bool fail_here(bpsr_job *job, const struct bpsr_group_fault *fault) {
    if (job->fault.status != 0 || job->leaving || find_failure(job, fault->group) != NULL)
        return false;
    struct failed_group *failed = malloc(sizeof *failed);
    if (failed == NULL) {
        bpsr_member_report_no_memory(&job->member);
        return false;
    }
    *failed = (struct failed_group){.by_id.id = fault->group, .failure = fault->failure};
    bpsr_map_insert(&job->timeouts.failed_groups, &failed->by_id);
    if (fault->failure.fault.status == BPSR_ERR_TIMEOUT)
        bpsr_journal_group_failed(job, &fault->failure.fault);
    BPSR_LIST_EACH (node, &job->journal.unfinished) {
        struct bpsr_op *op = BPSR_CONTAINER(node, struct bpsr_op, in_journal);
        if (!bpsr_id_equal(bpsr_group_id(op->group), fault->group) || !needs_group(op))
            continue;
        op->group_failure = &failed->failure;
        if (op->has_begun)
            bpsr_pipeline_withdraw(op);
    }
    bpsr_matcher_give_up(job);
    bpsr_turns_give_up(job);
    return true;
}

static void fail_everywhere(bpsr_job *job, const bpsr_group *group,
                            const struct bpsr_failure *failure) {
    struct bpsr_group_fault fault = {.group = bpsr_group_id(group), .failure = *failure};
    for (uint32_t rank = 0; rank < (group != NULL ? group->size : job->roster.size); rank++)
        bpsr_rank_set_add(&fault.members, bpsr_job_rank_of(group, rank));
    uint8_t body[sizeof fault + 8];
    struct bpsr_codec codec = bpsr_writer(body, sizeof body);
    bpsr_code_group_fault(&codec, &fault);
    if (fail_here(job, &fault))
        bpsr_member_send(
            &job->member,
            &(struct bpsr_frame){.kind = BPSR_FRAME_GROUP_FAULT, .length = (uint32_t)codec.used},
            body);
}

void bpsr_timeouts_expire(struct bpsr_op *op, const struct bpsr_fault *cause,
                          const struct bpsr_rank_set *late) {
    bpsr_op_fail(op, cause);
    if (op->fault != NULL)
        bpsr_overlap_explain(op);
    struct bpsr_failure failure = {.fault = *cause};
    if (late != NULL)
        failure.late = *late;
    bpsr_fault_reword(&failure.fault, "%s has timed out: on rank %u, %s",
                      op->group != NULL ? "the group" : "the group of all ranks",
                      op->job->roster.node, op->fault != NULL ? op->fault->text : cause->text);
    /* The operation, and with it the group, may end in there. */
    bpsr_group *group = bpsr_group_retain(op->group);
    fail_everywhere(op->job, group, &failure);
    bpsr_group_destroy(group);
}

bool bpsr_timeouts_hear(bpsr_job *job, struct bpsr_codec *body) {
    struct bpsr_group_fault fault = {0};
    bpsr_code_group_fault(body, &fault);
    if (!body->bad)
        fail_here(job, &fault);
    return !body->bad;
}

/* ---- A clock that starts at the wait ---- */

/* The waiter only leaves the time, since mail from it could outlive the job. */
static void watch_for_wait(struct bpsr_timer *timer) {
    struct bpsr_op *op = BPSR_CONTAINER(timer, struct bpsr_op, wait_clock);
    struct bpsr_core *core = op->job->member.core;
    int64_t waited_ns = atomic_load(&op->waited_ns);
    int64_t left_ns = op->wait_timeout_ms * BPSR_MILLISECOND;
    if (waited_ns != 0)
        left_ns += waited_ns - core->now_ns;
    if (left_ns > 0) {
        bpsr_timer_start(core, timer, left_ns, watch_for_wait);
        return;
    }
    struct bpsr_rank_set late = {0};
    if (op->peer != BPSR_ANY_SOURCE)
        bpsr_rank_set_add(&late, bpsr_job_rank_of(op->group, op->peer));
    struct bpsr_fault cause;
    bpsr_fail(&cause, BPSR_ERR_TIMEOUT,
              "it was waited for in vain for %.1f s; check that a matching call is made, "
              "with the same tag and group, or raise the call's timeout",
              op->wait_timeout_ms / 1e3);
    if (!bpsr_op_must_stop(op))
        bpsr_timeouts_expire(op, &cause, &late);
}

void bpsr_timeouts_enter(struct bpsr_op *op) {
    if (needs_group(op))
        op->group_failure = find_failure(op->job, bpsr_group_id(op->group));
    if (op->wait_timeout_ms != 0)
        bpsr_timer_start(op->job->member.core, &op->wait_clock,
                         op->wait_timeout_ms * BPSR_MILLISECOND, watch_for_wait);
}

/* ---- Aborting ---- */

struct abort {
    struct bpsr_mail mail;
    bpsr_job *job;
    bpsr_group *group;
    struct bpsr_failure failure;
};

static void deliver_abort(struct bpsr_mail *mail) {
    struct abort *abort = BPSR_CONTAINER(mail, struct abort, mail);
    fail_everywhere(abort->job, abort->group, &abort->failure);
    bpsr_group_destroy(abort->group);
    free(abort);
}

bool bpsr_timeouts_abort(bpsr_job *job, bpsr_group *group, const struct bpsr_fault *fault) {
    struct abort *abort = malloc(sizeof *abort);
    if (abort == NULL)
        return false;
    *abort = (struct abort){.job = job, .group = bpsr_group_retain(group), .failure.fault = *fault};
    bpsr_mail_post(job->member.core, &abort->mail, deliver_abort);
    return true;
}

const struct bpsr_fault *bpsr_timeouts_world_fault(const bpsr_job *job) {
    const struct bpsr_failure *failure = find_failure(job, bpsr_group_id(NULL));
    return failure != NULL ? &failure->fault : NULL;
}

void bpsr_timeouts_init(struct bpsr_timeouts *timeouts) {
    bpsr_map_init(&timeouts->failed_groups);
}

static void free_group(struct bpsr_map_node *node) {
    free(node);
}

void bpsr_timeouts_destroy(struct bpsr_timeouts *timeouts) {
    if (timeouts->failed_groups.count > 0)
        bpsr_map_destroy(&timeouts->failed_groups, free_group);
}
