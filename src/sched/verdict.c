/* From nodes' reports of a failure to the one cause that all are given, and to who has to go. */
#include "net/resumption.h"
#include "sched/job.h"

/* With a link's pulse, this keeps a verdict within a second of BPSR_PEER_TIMEOUT. */
#define INQUIRY_NS (400 * BPSR_MILLISECOND)
/* Long enough for the scheduler to have lost a dead rank too. */
#define COMPLAINT_NS (2 * BPSR_SECOND)

/* True for a server that the job can do without, which it now does. */
static bool spare(struct bpsr_node *node, const struct bpsr_fault *fault) {
    if (bpsr_node_is_worker(node) ||
        (node->state == BPSR_NODE_SEATED && !bpsr_placer_lose(&node->seat)))
        return false;
    bpsr_servers_turn_down(node, fault);
    return true;
}

static bool spare_if_idle(struct bpsr_node *node, const struct bpsr_fault *fault) {
    return (node->state != BPSR_NODE_SEATED || !node->seat.serves) && spare(node, fault);
}

void bpsr_verdict_lose(struct bpsr_node *node, const struct bpsr_fault *fault) {
    struct bpsr_sched_job *job = node->job;
    bool was_seated = bpsr_node_is_seated(node);
    if (job->state == BPSR_JOB_RESUMING && was_seated) {
        bpsr_node_dismiss(node, fault); /* It may come again. */
        return;
    }
    if (spare(node, fault))
        return;
    if (!bpsr_sched_job_is_elastic(job)) {
        bpsr_sched_job_end(job, fault);
        return;
    }
    if (bpsr_node_is_worker(node))
        bpsr_node_dismiss(node, fault);
    else
        bpsr_servers_turn_down(node, fault);
    /* Ranks that give up after a timeout would leave the job to those that are stuck. */
    if (was_seated && job->world_fault.status == BPSR_ERR_TIMEOUT)
        bpsr_sched_job_end(job, &job->world_fault);
    else if (was_seated)
        bpsr_sched_job_regroup(job, fault);
}

/* ---- One node's word against another ---- */

static struct bpsr_node *younger(struct bpsr_node *one, struct bpsr_node *other) {
    if (one->first_generation != other->first_generation)
        return one->first_generation > other->first_generation ? one : other;
    return one->seat.number > other->seat.number ? one : other;
}

/* A link that breaks time after time would make the job regroup for ever, so the younger of its
 * ends has to go. One that keeps a generation from starting gets no second chance. */
static void conclude(struct bpsr_timer *timer) {
    struct bpsr_sched_job *job = BPSR_CONTAINER(timer, struct bpsr_sched_job, inquiry.deadline);
    const struct bpsr_inquiry *inquiry = &job->inquiry;
    const struct bpsr_fault *fault = inquiry->answered ? &inquiry->if_alive : &inquiry->if_silent;
    struct bpsr_node *one = inquiry->reporter, *other = inquiry->suspect;
    if (one != NULL && other != NULL && other->peer == NULL)
        bpsr_verdict_lose(other, fault);
    else if (one != NULL && other != NULL &&
             (job->partings++ > 0 || (job->state == BPSR_JOB_STARTING && inquiry->answered &&
                                      one->first_generation != other->first_generation)))
        bpsr_verdict_lose(younger(one, other), fault);
    bpsr_sched_job_regroup(job, fault);
}

/* A node that has died loses its link to the scheduler too, and one that hung up for a reason of
 * its own reports it. Either ends the generation before this does. An answer doesn't, since the
 * report may still be on its way from another of the suspect's cores. */
void bpsr_verdict_inquire(struct bpsr_node *reporter, struct bpsr_node *suspect,
                          const struct bpsr_fault *if_silent, const struct bpsr_fault *if_alive) {
    struct bpsr_sched_job *job = reporter->job;
    struct bpsr_inquiry *inquiry = &job->inquiry;
    if (bpsr_timer_running(&inquiry->deadline)) {
        /* The end that met the cause hangs up, and the other's report of that may come first. */
        if (reporter == inquiry->suspect && suspect == inquiry->reporter &&
            inquiry->if_alive.cause == BPSR_CAUSE_HUNG_UP && if_alive->cause != BPSR_CAUSE_HUNG_UP)
            inquiry->if_alive = *if_alive;
        return;
    }
    *inquiry = (struct bpsr_inquiry){
        .reporter = reporter, .suspect = suspect, .if_silent = *if_silent, .if_alive = *if_alive};
    bpsr_node_send(suspect, (struct bpsr_frame){.kind = BPSR_FRAME_PROBE}, NULL);
    bpsr_timer_start(job->sched->core, &inquiry->deadline, suspect->peer != NULL ? INQUIRY_NS : 0,
                     conclude);
}

void bpsr_verdict_forget(struct bpsr_node *node) {
    struct bpsr_inquiry *inquiry = &node->job->inquiry;
    if (inquiry->reporter == node)
        inquiry->reporter = NULL;
    if (inquiry->suspect == node)
        inquiry->suspect = NULL;
}

static void heed_complaint(struct bpsr_timer *timer) {
    struct bpsr_node *server = BPSR_CONTAINER(timer, struct bpsr_node, retry);
    struct bpsr_fault complaint = *server->complaint;
    bpsr_verdict_lose(server, &complaint);
}

/* If the rank lives, the job does without the server. False without the memory. */
static bool note_complaint(struct bpsr_node *server, const struct bpsr_fault *complaint) {
    if (server->complaint != NULL)
        return true;
    if ((server->complaint = malloc(sizeof *complaint)) == NULL)
        return false;
    *server->complaint = *complaint;
    bpsr_timer_start(server->job->sched->core, &server->retry, COMPLAINT_NS, heed_complaint);
    return true;
}

bool bpsr_verdict_accuse(struct bpsr_node *reporter, uint32_t number,
                         const struct bpsr_fault *report) {
    struct bpsr_sched_job *job = reporter->job;
    if (number >= BPSR_MAX_RANKS + BPSR_MAX_SERVERS ||
        (number >= job->size && !bpsr_node_is_worker(reporter)))
        return false;
    struct bpsr_seat *seat = bpsr_placer_seat(&job->placer, number);
    struct bpsr_node *suspect = seat != NULL ? BPSR_CONTAINER(seat, struct bpsr_node, seat) : NULL;
    struct bpsr_seat_name accuser = bpsr_node_name(reporter), accused = {"a server that has gone"};
    struct bpsr_fault lost = *report, parted = *report;
    lost.reporter = parted.reporter = bpsr_node_id(reporter);
    lost.culprit = parted.culprit = (struct bpsr_node_id){0};
    if (suspect != NULL) {
        accused = bpsr_node_name(suspect);
        lost.culprit = bpsr_node_id(suspect);
    }
    bpsr_fault_reword(&lost, "%s was lost: %s; %s; reported by %s", accused.text, report->text,
                      bpsr_remedy_for_loss(job->min_size), accuser.text);
    bpsr_fault_drop_guess(&parted);
    bpsr_fault_reword(&parted,
                      "the link from %s to %s broke, though both are alive: %s; check the route, "
                      "the firewalls and the MTU between them",
                      accuser.text, accused.text, parted.text);
    if (suspect != NULL && suspect->peer != NULL && bpsr_node_is_worker(suspect) &&
        report->cause == BPSR_CAUSE_HUNG_UP)
        bpsr_link_doubt(&suspect->peer->link);
    if (spare_if_idle(reporter, &lost) || !bpsr_sched_job_has_generation(job))
        return true;
    if (!bpsr_node_is_worker(reporter) && job->state == BPSR_JOB_RUNNING &&
        report->status == BPSR_ERR_PEER && note_complaint(reporter, &parted))
        return true;
    if (suspect != NULL && report->status == BPSR_ERR_PEER) {
        bpsr_verdict_inquire(reporter, suspect, &lost, &parted);
        return true;
    }
    if (suspect != NULL)
        bpsr_verdict_lose(suspect, &lost);
    /* A rank that has reported takes no further step, even if the job can spare the suspect. */
    bpsr_sched_job_regroup(job, &lost);
    return true;
}

/* ---- A node's own failure ---- */

/* An elastic job outlives what befalls one node, but not a mistake or a decision of the program,
 * nor a limit, which the next generation would only pass again. */
static bool is_curable(const struct bpsr_node *node, const struct bpsr_fault *fault) {
    return fault->cause != BPSR_CAUSE_LIMIT &&
           (!bpsr_node_is_worker(node) || fault->status == BPSR_ERR_RESOURCE ||
            fault->status == BPSR_ERR_DEVICE || fault->status == BPSR_ERR_CONFIG ||
            fault->status == BPSR_ERR_PEER);
}

/* A server that has too few descriptors for a generation's new ranks had enough without them. */
static struct bpsr_node *find_culprit(struct bpsr_node *node, const struct bpsr_fault *fault) {
    const struct bpsr_sched_job *job = node->job;
    if (fault->cause != BPSR_CAUSE_NO_DESCRIPTORS || bpsr_node_is_worker(node) ||
        job->state != BPSR_JOB_STARTING || node->first_generation == job->seal.number)
        return node;
    struct bpsr_node *last = job->ranks[job->size - 1];
    return last->first_generation == job->seal.number ? last : node;
}

void bpsr_verdict_confess(struct bpsr_node *node, struct bpsr_fault fault, bool alone) {
    struct bpsr_sched_job *job = node->job;
    if (!bpsr_sched_job_is_elastic(job)) {
        if (fault.status == BPSR_ERR_TIMEOUT && job->state != BPSR_JOB_RUNNING) {
            bpsr_sched_job_give_up(job, &fault);
            return;
        }
    } else if (node->first_generation == 0) {
        bpsr_node_dismiss(node, &fault);
        return;
    }
    alone |= is_curable(node, &fault);
    fault.culprit = bpsr_node_id(node);
    bpsr_fault_reword(&fault, fault.status == BPSR_ERR_CANCELLED ? "%s %s" : "%s failed: %s",
                      bpsr_node_name(node).text, fault.text);
    if (fault.status == BPSR_ERR_TIMEOUT && node->state == BPSR_NODE_LEFT) {
        bpsr_text_append(fault.text, sizeof fault.text, "; it was waiting for ");
        bpsr_generation_append_ranks(job, BPSR_NODE_SEATED, fault.text, sizeof fault.text);
    }
    /* These speak of the caller's own doing. To the others, a peer gave up. */
    if (fault.status == BPSR_ERR_CANCELLED || fault.status == BPSR_ERR_ARGUMENT ||
        fault.status == BPSR_ERR_UNSUPPORTED) {
        bpsr_peer_dismiss(node->peer, &fault);
        fault.status = BPSR_ERR_PEER;
    }
    if (alone)
        bpsr_verdict_lose(find_culprit(node, &fault), &fault);
    else if (!spare_if_idle(node, &fault))
        bpsr_sched_job_end(job, &fault);
}
