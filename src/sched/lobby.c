/* Keeps guests, and admits them to one job after another. */
#include "sched/elastic.h"
#include "sched/jobs.h"

#define REMINDER_PERIOD_NS (10 * BPSR_SECOND)

/* Servers hang up and dial again, which takes milliseconds. One that is later joins the running
 * job. */
#define SERVER_GRACE_NS (500 * BPSR_MILLISECOND)

/* ---- Guests ---- */

void bpsr_lobby_call(struct bpsr_node *guest) {
    guest->guest.waits = false;
    bpsr_list_remove(&guest->guest.in_lobby);
}

void bpsr_lobby_dismiss(struct bpsr_node *guest, const struct bpsr_fault *fault) {
    bpsr_lobby_call(guest);
    bpsr_node_dismiss(guest, fault);
    bpsr_lobby_review_soon(guest->sched);
}

/* One job's counts don't bind the next, so the daemons' hold only where a worker gives none. */
static void use_counts_as_defaults(struct bpsr_join *join, const struct bpsr_join *own) {
    if (join->role != BPSR_ROLE_WORKER) {
        join->machine_count = join->server_count = BPSR_UNSET;
        return;
    }
    if (join->machine_count == BPSR_UNSET && join->size == BPSR_UNSET)
        join->machine_count = own->machine_count;
    if (join->server_count == BPSR_UNSET)
        join->server_count = own->server_count;
}

static bool refuse_other_minimum(struct bpsr_node *node) {
    uint32_t ours = node->sched->lobby.min_size, theirs = node->guest.ticket.min_size;
    if (theirs == 0 || theirs == ours)
        return false;
    struct bpsr_fault fault;
    bpsr_fail(&fault, BPSR_ERR_CONFIG, "BPSR_MIN_SIZE is %u on a worker (%s) but ", theirs,
              node->applicant.origin);
    if (ours > 0)
        bpsr_text_append(fault.text, sizeof fault.text,
                         "%u on the scheduler; set it to %u on the worker", ours, ours);
    else
        bpsr_text_append(fault.text, sizeof fault.text,
                         "unset on the scheduler; start bpsr-sched with --min-size %u, or unset it "
                         "on the worker",
                         theirs);
    bpsr_log(node->sched->log, BPSR_LOG_WARNING, "%s", fault.text);
    bpsr_node_dismiss(node, &fault);
    return true;
}

bool bpsr_lobby_receive(struct bpsr_node *node) {
    struct bpsr_sched *sched = node->sched;
    struct bpsr_lobby *lobby = &sched->lobby;
    if (refuse_other_minimum(node))
        return true;
    if (!bpsr_lobby_is_open(lobby))
        return false;
    use_counts_as_defaults(&node->applicant.join, &lobby->own);
    bool is_between = sched->phase == BPSR_SCHED_ASSEMBLING || sched->phase == BPSR_SCHED_ENDING;
    if (!bpsr_node_is_worker(node) && !is_between)
        return false;
    node->guest.waits = true;
    node->guest.is_early =
        sched->ranks_left > 0 || (sched->phase == BPSR_SCHED_ENDING && !bpsr_is_regrouping(sched));
    bpsr_list_append(&lobby->guests, &node->guest.in_lobby);
    bpsr_node_welcome(node);
    if (lobby->persists && bpsr_node_is_worker(node))
        bpsr_jobs_enter(node);
    if (lobby->min_size > 0 && node->guest.waits)
        bpsr_elastic_receive(node);
    bpsr_lobby_review_soon(sched);
    return true;
}

/* Such a job can't do without any of its workers. */
static bool is_of_plain_job(const struct bpsr_node *node) {
    return node->guest.job != NULL && node->sched->lobby.min_size == 0;
}

bool bpsr_lobby_frame(struct bpsr_node *node, const struct bpsr_frame *frame,
                      struct bpsr_codec *body) {
    if (frame->kind == BPSR_FRAME_LEAVE && node->guest.is_held) {
        node->sched->lobby.lineage.has_leavers = true;
        bpsr_node_release(node);
        return true;
    }
    if (frame->kind == BPSR_FRAME_RETIRE && !bpsr_node_is_worker(node)) {
        bpsr_lobby_call(node);
        bpsr_node_release(node);
        return true;
    }
    /* What a held rank sends was on its way when the generation ended. */
    if (frame->kind != BPSR_FRAME_FAULT || frame->value != BPSR_NO_NODE)
        return node->guest.is_held;
    struct bpsr_fault fault;
    bpsr_code_fault(body, &fault);
    if (body->bad)
        return false;
    bool is_of_the_job = node->guest.is_held ||
                         (node->guest.ticket.generation > 0 && node->sched->lobby.min_size > 0);
    if (is_of_the_job)
        bpsr_verdict_confess(node, &fault, frame->index != 0);
    else if (is_of_plain_job(node))
        bpsr_jobs_hear_fault(node, &fault);
    else
        bpsr_lobby_dismiss(node, &fault);
    return true;
}

void bpsr_lobby_forget(struct bpsr_node *node) {
    if (node->guest.waits) {
        bpsr_lobby_call(node);
        if (is_of_plain_job(node))
            bpsr_jobs_lose(node);
    }
    bpsr_lobby_review_soon(node->sched);
}

static bool is_serving_elastic_job(const struct bpsr_sched *sched) {
    return sched->lobby.min_size > 0 && (!sched->lobby.persists || sched->has_job);
}

static void remind(struct bpsr_timer *timer) {
    struct bpsr_sched *sched = BPSR_CONTAINER(timer, struct bpsr_sched, lobby.reminder);
    if (is_serving_elastic_job(sched))
        bpsr_elastic_remind(sched);
    bpsr_jobs_remind(sched);
    bpsr_timer_start(sched->core, timer, REMINDER_PERIOD_NS, remind);
}

/* ---- From one job to the next ---- */

static bool has_members(const struct bpsr_sched *sched) {
    BPSR_LIST_EACH (each, &sched->nodes) {
        const struct bpsr_node *node = BPSR_CONTAINER(each, struct bpsr_node, in_sched);
        if (node->admitted && node->linked)
            return true;
    }
    return false;
}

static void admit_servers(struct bpsr_sched *sched) {
    BPSR_LIST_EACH (each, &sched->lobby.guests) {
        struct bpsr_node *guest = bpsr_guest_at(each);
        if (sched->phase == BPSR_SCHED_ASSEMBLING && !bpsr_node_is_worker(guest)) {
            bpsr_lobby_call(guest);
            bpsr_sched_admit(guest);
        }
    }
}

static void review(struct bpsr_task *task) {
    struct bpsr_sched *sched = BPSR_CONTAINER(task, struct bpsr_sched, lobby.review);
    if (sched->phase == BPSR_SCHED_ENDING && !has_members(sched))
        bpsr_sched_begin_job(sched, &sched->lobby.terms);
    if (is_serving_elastic_job(sched))
        bpsr_elastic_review(sched);
    else if (sched->lobby.min_size == 0)
        admit_servers(sched);
    bpsr_jobs_review(sched);
}

void bpsr_lobby_review_soon(struct bpsr_sched *sched) {
    if (bpsr_lobby_is_open(&sched->lobby) && !sched->listener.closing)
        bpsr_task_schedule(sched->core, &sched->lobby.review, review);
}

static void review_after_grace(struct bpsr_timer *timer) {
    bpsr_lobby_review_soon(BPSR_CONTAINER(timer, struct bpsr_sched, lobby.server_grace));
}

static void expect_servers_back(struct bpsr_sched *sched) {
    struct bpsr_lobby *lobby = &sched->lobby;
    lobby->servers_due = 0;
    BPSR_LIST_EACH (each, &sched->nodes) {
        const struct bpsr_node *node = BPSR_CONTAINER(each, struct bpsr_node, in_sched);
        lobby->servers_due += (node->admitted || node->guest.waits) && bpsr_node_is_open(node) &&
                              !bpsr_node_is_worker(node);
    }
    bpsr_timer_start(sched->core, &lobby->server_grace, SERVER_GRACE_NS, review_after_grace);
}

bool bpsr_lobby_outlives_job(struct bpsr_sched *sched) {
    struct bpsr_lobby *lobby = &sched->lobby;
    if (!bpsr_lobby_is_open(lobby) || !sched->listener.bound)
        return false;
    expect_servers_back(sched);
    if (lobby->min_size > 0)
        bpsr_elastic_job_ends(sched);
    if (!lobby->persists && !bpsr_is_regrouping(sched)) {
        bpsr_task_cancel(&lobby->review);
        bpsr_timer_stop(sched->core, &lobby->reminder);
        bpsr_timer_stop(sched->core, &lobby->server_grace);
        return false;
    }
    if (!bpsr_is_regrouping(sched))
        bpsr_jobs_end_turn(sched);
    if (sched->fault.status == 0)
        bpsr_log(sched->log, BPSR_LOG_NOTICE, "the job has ended; waiting for the next");
    else if (!bpsr_is_regrouping(sched))
        bpsr_log(sched->log, BPSR_LOG_ERROR, "the job failed: %s; waiting for the next",
                 sched->fault.text);
    sched->listener.expects_few = false;
    bpsr_lobby_review_soon(sched);
    return true;
}

void bpsr_lobby_start(struct bpsr_sched *sched, const struct bpsr_join *own) {
    struct bpsr_lobby *lobby = &sched->lobby;
    lobby->own = lobby->terms = *own;
    lobby->terms.machine_count = lobby->terms.server_count = BPSR_UNSET;
    bpsr_list_init(&lobby->guests);
    bpsr_list_init(&lobby->jobs);
    bpsr_sched_begin_job(sched, &lobby->terms);
    bpsr_timer_start(sched->core, &lobby->reminder, REMINDER_PERIOD_NS, remind);
    bpsr_lobby_review_soon(sched);
}
