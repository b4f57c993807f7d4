/* GROUP_FAULT: one group's failure, which is no failure of the job. */
#include "sched/job.h"

/* For a late rank's last results, which may still be on their way. */
#define GRACE_NS (2 * BPSR_SECOND)

static void give_up_on_late_ranks(struct bpsr_timer *timer) {
    struct bpsr_sched_job *job = BPSR_CONTAINER(timer, struct bpsr_sched_job, deadline);
    bpsr_sched_job_end(job, &job->world_fault);
}

/* The late ranks may never leave. */
static void fail_soon_if_only_late_remain(struct bpsr_sched_job *job) {
    if (job->punctual_ranks == 0)
        bpsr_timer_start(job->sched->core, &job->deadline, GRACE_NS, give_up_on_late_ranks);
}

void bpsr_groups_note_leaver(struct bpsr_node *rank) {
    if (rank->job->world_fault.status == 0)
        return;
    rank->job->punctual_ranks -= !rank->is_late;
    fail_soon_if_only_late_remain(rank->job);
}

static void keep_failure(struct bpsr_node *reporter, const struct bpsr_failure *failure) {
    struct bpsr_sched_job *job = reporter->job;
    static const struct bpsr_rank_set nobody;
    bool are_known = memcmp(&failure->late, &nobody, sizeof nobody) != 0;
    job->world_fault = failure->fault;
    job->punctual_ranks = 0;
    for (uint32_t rank = 0; rank < job->size; rank++) {
        struct bpsr_node *node = job->ranks[rank];
        node->is_late = are_known ? bpsr_rank_set_has(&failure->late, rank) : node != reporter;
        job->punctual_ranks += !node->is_late && node->state == BPSR_NODE_SEATED;
    }
    fail_soon_if_only_late_remain(job);
}

bool bpsr_groups_pass_fault_on(struct bpsr_node *reporter, const struct bpsr_frame *frame,
                               struct bpsr_codec *body) {
    struct bpsr_sched_job *job = reporter->job;
    struct bpsr_group_fault fault = {0};
    bpsr_code_group_fault(body, &fault);
    if (body->bad || !bpsr_node_is_worker(reporter) || job->state != BPSR_JOB_RUNNING)
        return false;
    bool is_world = bpsr_id_equal(fault.group, (struct bpsr_id){0, 0});
    /* All the ranks that were waiting report at once. */
    if (is_world ? job->world_fault.status != 0
                 : bpsr_id_equal(fault.group, job->last_failed_group))
        return true;
    if (is_world)
        keep_failure(reporter, &fault.failure);
    else
        job->last_failed_group = fault.group;
    if (!job->sched->embedded)
        bpsr_log(job->sched->log, BPSR_LOG_WARNING, "%s", fault.failure.fault.text);
    for (uint32_t rank = 0; rank < job->size; rank++) {
        struct bpsr_node *member = job->ranks[rank];
        if (member != reporter && member->state == BPSR_NODE_SEATED &&
            bpsr_rank_set_has(&fault.members, rank))
            bpsr_node_send(member, *frame, body->bytes);
    }
    return true;
}
