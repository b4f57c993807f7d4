/* From nodes' reports of a failure to the one cause that all are given. */
#include "sched/elastic.h"

/* With a link's pulse, this keeps a verdict within a second of BPSR_PEER_TIMEOUT. */
#define INQUIRY_NS (400 * BPSR_MILLISECOND)

static void conclude(struct bpsr_timer *timer) {
    struct bpsr_sched *sched = BPSR_CONTAINER(timer, struct bpsr_sched, inquiry.deadline);
    const struct bpsr_inquiry *inquiry = &sched->inquiry;
    bpsr_elastic_part(inquiry->reporter, inquiry->suspect,
                      inquiry->answered ? &inquiry->if_alive : &inquiry->if_silent);
}

/* The end that met the cause hangs up, and the other's report of that may come first. */
static bool is_the_cause(const struct bpsr_inquiry *inquiry, const struct bpsr_node *reporter,
                         const struct bpsr_node *suspect, const struct bpsr_fault *account) {
    return reporter == inquiry->suspect && suspect == inquiry->reporter &&
           inquiry->if_alive.cause == BPSR_CAUSE_HUNG_UP && account->cause != BPSR_CAUSE_HUNG_UP;
}

/* A node that has died loses its link to the scheduler too, and one that hung up for a reason of
 * its own reports it. Either ends the job before this does. An answer doesn't, since the report
 * may still be on its way from another of the suspect's cores. */
void bpsr_verdict_inquire(struct bpsr_node *reporter, struct bpsr_node *suspect,
                          const struct bpsr_fault *if_silent, const struct bpsr_fault *if_alive) {
    struct bpsr_sched *sched = suspect->sched;
    struct bpsr_inquiry *inquiry = &sched->inquiry;
    if (is_the_cause(inquiry, reporter, suspect, if_alive))
        inquiry->if_alive = *if_alive;
    if (inquiry->suspect != NULL || sched->phase == BPSR_SCHED_ENDING)
        return;
    if (!suspect->linked) {
        bpsr_elastic_lose(suspect, if_silent);
        return;
    }
    inquiry->reporter = reporter;
    inquiry->suspect = suspect;
    inquiry->if_silent = *if_silent;
    inquiry->if_alive = *if_alive;
    bpsr_link_send(&suspect->link, &(struct bpsr_frame){.kind = BPSR_FRAME_PROBE}, NULL);
    bpsr_timer_start(sched->core, &inquiry->deadline, INQUIRY_NS, conclude);
}

static void hear_accusation(struct bpsr_node *reporter, struct bpsr_node *suspect,
                            const struct bpsr_fault *report) {
    struct bpsr_node_name accuser = bpsr_node_name(reporter), accused = bpsr_node_name(suspect);
    struct bpsr_fault lost = *report;
    lost.culprit = bpsr_node_id(suspect);
    lost.reporter = bpsr_node_id(reporter);
    bpsr_fault_reword(&lost, "%s was lost: %s; %s; reported by %s", accused.text, report->text,
                      bpsr_remedy_for_loss(suspect->sched), accuser.text);
    if (report->status != BPSR_ERR_PEER) {
        bpsr_elastic_lose(suspect, &lost);
        return;
    }
    struct bpsr_fault parted = *report;
    parted.culprit = (struct bpsr_node_id){0};
    parted.reporter = lost.reporter;
    bpsr_fault_drop_guess(&parted);
    bpsr_fault_reword(
        &parted,
        "the link from %s to %s broke, though both are alive: %s; check the route, the "
        "firewalls and the MTU between them",
        accuser.text, accused.text, parted.text);
    bpsr_verdict_inquire(reporter, suspect, &lost, &parted);
}

/* An elastic job outlives what befalls one node, but not a mistake or a decision of the program. */
static bool concerns_one_node(const struct bpsr_node *node, int status) {
    return !bpsr_node_is_worker(node) || status == BPSR_ERR_RESOURCE || status == BPSR_ERR_DEVICE ||
           status == BPSR_ERR_CONFIG || status == BPSR_ERR_PEER;
}

void bpsr_verdict_confess(struct bpsr_node *node, struct bpsr_fault *fault, bool alone) {
    struct bpsr_sched *sched = node->sched;
    alone |= concerns_one_node(node, fault->status);
    if (fault->status == BPSR_ERR_TIMEOUT && sched->phase != BPSR_SCHED_RUNNING &&
        sched->lobby.min_size == 0) {
        bpsr_sched_fail_unassembled(sched, fault);
        return;
    }
    fault->culprit = bpsr_node_id(node);
    bpsr_fault_reword(fault, fault->status == BPSR_ERR_CANCELLED ? "%s %s" : "%s failed: %s",
                      bpsr_node_name(node).text, fault->text);
    if (fault->status == BPSR_ERR_TIMEOUT && node->left) {
        bpsr_text_append(fault->text, sizeof fault->text, "; it was waiting for ");
        bpsr_sched_append_stayers(sched, fault);
    }
    /* These speak of the caller's own doing. To the others, a peer gave up. */
    if (fault->status == BPSR_ERR_CANCELLED || fault->status == BPSR_ERR_ARGUMENT ||
        fault->status == BPSR_ERR_UNSUPPORTED) {
        bpsr_node_dismiss(node, fault);
        fault->status = BPSR_ERR_PEER;
    }
    if (alone)
        bpsr_elastic_lose(node, fault);
    else
        bpsr_sched_fail(sched, fault);
}

bool bpsr_verdict_frame(struct bpsr_node *node, const struct bpsr_frame *frame,
                        struct bpsr_codec *body) {
    struct bpsr_sched *sched = node->sched;
    if (frame->kind == BPSR_FRAME_ALIVE) {
        sched->inquiry.answered |= node == sched->inquiry.suspect;
        return node == sched->inquiry.suspect;
    }
    struct bpsr_fault fault;
    bpsr_code_fault(body, &fault);
    if (body->bad)
        return false;
    if (frame->value == BPSR_NO_NODE)
        bpsr_verdict_confess(node, &fault, frame->index != 0);
    else if (sched->phase != BPSR_SCHED_ASSEMBLING && frame->value < bpsr_node_count(sched))
        hear_accusation(node, bpsr_node_at(sched, frame->value), &fault);
    else
        return false;
    return true;
}
