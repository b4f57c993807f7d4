/* A rank that shuts down stays for as long as the others need it. */
#include "worker/call/failures.h"
#include "worker/session/job.h"

bool bpsr_job_is_well(const bpsr_job *job) {
    return job->context.fault.status == 0 && !job->member.reported;
}

static bool hosts_role(const bpsr_job *job) {
    return job->placed.is_listed || job->sched_running;
}

/* Whether a rank that has left may go, although no scheduler has said so. */
static bool needs_no_word(const bpsr_job *job) {
    return job->has_job_left || !hosts_role(job);
}

bool bpsr_job_has_withdrawn(const bpsr_job *job) {
    return job->said_leave || job->lanes.state == BPSR_LANES_FOLLOWING ||
           job->lanes.state == BPSR_LANES_LEAVING;
}

static bool is_over(const bpsr_job *job) {
    return job->member.is_away && needs_no_word(job);
}

/* If a server is lost, the others may need it as a relay for new lanes, and to restore weights.
 * If no scheduler comes for its news, only its lanes can tell them. */
static bool must_follow(const bpsr_job *job) {
    const struct bpsr_context *context = &job->context;
    bool relays = context->local_lanes > 0 && context->local_ranks.count > 1;
    return ((job->lanes.courier.is_busy || job->member.has_urgent_news) && !job->has_job_left) ||
           ((job->placed.lists_daemons || bpsr_lanes_lack_weights(&job->lanes)) &&
            ((relays && !job->has_machine_left) ||
             (job->lanes.has_weights && !job->gives_weights_up && !job->has_job_left)));
}

/* To a scheduler that is waiting for the job's other ranks, which may have gone. */
static void say_leave_while_away(bpsr_job *job) {
    struct bpsr_rank_set own = {0};
    bpsr_rank_set_add(&own, job->context.roster.node);
    if (job->member.is_away && bpsr_member_is_linked(&job->member))
        bpsr_link_send(&job->member.link,
                       &(struct bpsr_frame){.kind = BPSR_FRAME_LEAVERS, .length = sizeof own},
                       &own);
}

static void say_leave(bpsr_job *job, bool follows) {
    if (!job->said_leave)
        say_leave_while_away(job);
    if (!job->said_leave)
        bpsr_member_tell(
            &job->member,
            &(struct bpsr_frame){.kind = BPSR_FRAME_LEAVE, .value = atomic_load(&job->deserted)},
            NULL, NULL);
    if (!follows && !job->said_parted)
        bpsr_member_tell(
            &job->member,
            &(struct bpsr_frame){.kind = BPSR_FRAME_PARTED, .value = job->gives_weights_up}, NULL,
            NULL);
    job->said_leave = true;
    job->said_parted |= !follows;
}

static void begin_leaving(bpsr_job *job) {
    job->context.is_leaving = true;
    if (hosts_role(job))
        bpsr_member_limit_stay(&job->member);
    if (bpsr_job_has_started(job)) {
        if (bpsr_job_is_well(job))
            bpsr_failures_abandon(&job->calls);
        bpsr_calls_give_up(&job->calls);
    } else if (bpsr_job_is_well(job)) {
        struct bpsr_fault fault;
        bpsr_fail(&fault, BPSR_ERR_CANCELLED, "shut down before the job had assembled");
        job->member.fails_alone = true;
        bpsr_member_report(&job->member, BPSR_NO_NODE, &fault);
        job->join_cancelled = true;
    }
}

static void give_weights_up(struct bpsr_timer *timer) {
    bpsr_job *job = BPSR_CONTAINER(timer, bpsr_job, weights_deadline);
    job->gives_weights_up = job->member.is_away;
    bpsr_job_wind_down(job);
}

/* Takes a job that is being left as far as it can go now. */
static void wind_down(struct bpsr_task *task) {
    bpsr_job *job = BPSR_CONTAINER(task, bpsr_job, winding_down);
    bool keeps_place = job->member.holds_place && !job->member.blames_itself;
    /* A refused call that is between two homes would never tell the others why. */
    if (!job->context.is_leaving && bpsr_job_is_well(job) && !job->member.is_away &&
        bpsr_lanes_are_moving(&job->lanes))
        return;
    if (!job->context.is_leaving)
        begin_leaving(job);
    /* After a report, a goodbye could reach peers before the verdict and hide the cause. */
    if (bpsr_job_is_well(job) && job->calls.undecided == 0)
        bpsr_lanes_withdraw_all(&job->lanes);
    if (bpsr_job_is_well(job) && job->lanes.state == BPSR_LANES_FOLLOWING && !must_follow(job))
        bpsr_lanes_leave(&job->lanes);
    bool follows = job->lanes.state == BPSR_LANES_FOLLOWING;
    if ((!follows && bpsr_lanes_are_busy(&job->lanes)) || bpsr_calls_are_busy(&job->calls))
        return;
    if (keeps_place || bpsr_job_is_well(job))
        say_leave(job, follows);
    if (!follows || !job->member.is_away)
        bpsr_timer_stop(job->context.core, &job->weights_deadline);
    else if (job->lanes.has_weights && !job->gives_weights_up &&
             !bpsr_timer_running(&job->weights_deadline))
        bpsr_timer_start(job->context.core, &job->weights_deadline,
                         bpsr_member_patience_ns(&job->member), give_weights_up);
    if (follows && job->lanes.courier.is_busy)
        bpsr_member_need_scheduler(&job->member, "the servers' shares were changing");
    if (follows)
        return;
    /* A relay stays for its machine's ranks, and a role until all have left. */
    if (bpsr_job_is_well(job) && (!job->placed.is_listed || is_over(job)))
        bpsr_server_retire(&job->server);
    bool is_needed = bpsr_recovery_is_needed(&job->lanes) || job->member.has_urgent_news;
    if (job->said_leave && !job->server_running && (!hosts_role(job) || is_over(job)) &&
        (keeps_place || (bpsr_job_is_well(job) && !is_needed)))
        bpsr_member_close(&job->member);
    if (!job->member_running && !job->server_running && !job->sched_running) {
        job->must_leave = false;
        bpsr_journal_job_left(&job->calls.journal);
        bpsr_gate_open(&job->closed);
    }
}

void bpsr_job_wind_down(bpsr_job *job) {
    if (job->must_leave)
        bpsr_task_schedule(job->context.core, &job->winding_down, wind_down);
}

static void deliver_leave(struct bpsr_mail *mail) {
    bpsr_job *job = BPSR_CONTAINER(mail, bpsr_job, leave_mail);
    bpsr_boarding_evict(&job->calls);
    job->must_leave = true;
    bpsr_job_wind_down(job);
}

void bpsr_job_leave(bpsr_job *job) {
    if (!atomic_exchange(&job->leave_posted, true))
        bpsr_mail_post(job->member.core, &job->leave_mail, deliver_leave);
}
