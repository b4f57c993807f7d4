/* Before a running job hears of a new worker, that dials everyone who sums, and is dialled by a
 * rank if it would sum too. */
#include "sched/job.h"

/* A dial also fails if its target has just died or drained, which the scheduler soon learns. */
#define SECOND_TRY_NS (500 * BPSR_MILLISECOND)

/* In a DIAL, slot holds the newcomer's machine, and value the target's number or BPSR_NO_NODE. */
static void ask_to_dial(struct bpsr_node *dialer, const struct bpsr_node *newcomer, uint32_t target,
                        struct bpsr_service service) {
    uint8_t body[sizeof service + 8];
    struct bpsr_codec codec = bpsr_writer(body, sizeof body);
    bpsr_code_service(&codec, &service);
    bpsr_node_send(dialer,
                   (struct bpsr_frame){.kind = BPSR_FRAME_DIAL,
                                       .length = codec.used,
                                       .slot = newcomer->by_machine.id,
                                       .index = newcomer->check,
                                       .value = target},
                   body);
}

void bpsr_checks_begin(struct bpsr_node *newcomer) {
    struct bpsr_sched_job *job = newcomer->job;
    bool ranks_sum = false, has_server_here = false;
    if (job->state != BPSR_JOB_RUNNING)
        return;
    newcomer->check = ++job->sched->serial;
    newcomer->answers_due = 0;
    for (uint32_t number = 0; number < job->placer.seat_count; number++) {
        const struct bpsr_seat *seat = bpsr_placer_seat(&job->placer, number);
        if (seat == NULL || !seat->serves)
            continue;
        const struct bpsr_service *service = &seat->service;
        if (service->endpoint.port == 0)
            continue;
        ranks_sum |= number < job->size;
        has_server_here |=
            number >= job->size &&
            bpsr_id_equal(seat->application->host, newcomer->applicant.application.host);
        newcomer->answers_due++;
        ask_to_dial(newcomer, newcomer, number, *service);
    }
    /* One worker stands for its machine, whose ranks may have been given the same port. */
    if (ranks_sum && !has_server_here && newcomer->applicant.application.may_serve &&
        bpsr_sched_job_worker_on(job, newcomer->by_machine.id) == newcomer) {
        newcomer->answers_due++;
        bpsr_node_send(newcomer,
                       (struct bpsr_frame){.kind = BPSR_FRAME_LISTEN, .index = newcomer->check},
                       NULL);
    }
    if (newcomer->answers_due == 0)
        bpsr_admission_pass(newcomer);
}

static void try_again(struct bpsr_timer *timer) {
    bpsr_checks_begin(BPSR_CONTAINER(timer, struct bpsr_node, retry));
}

static void fail(struct bpsr_node *newcomer, const struct bpsr_node *dialer, uint32_t target,
                 struct bpsr_fault *fault) {
    const struct bpsr_sched *sched = newcomer->job->sched;
    const struct bpsr_seat *seat =
        dialer == newcomer ? bpsr_placer_seat(&newcomer->job->placer, target) : NULL;
    newcomer->check = 0;
    if (newcomer->failures++ == 0 || (dialer == newcomer && seat == NULL)) {
        bpsr_timer_start(sched->core, &newcomer->retry, SECOND_TRY_NS, try_again);
        return;
    }
    bpsr_fault_reword(fault,
                      "%s can't reach %s at %s; open that port (DMLC_PORT fixes it), or correct "
                      "the address with DMLC_NODE_HOST",
                      bpsr_node_name(dialer).text,
                      seat != NULL ? bpsr_seat_name(seat).text : bpsr_node_name(newcomer).text,
                      fault->text);
    bpsr_log(sched->log, BPSR_LOG_WARNING, "turned a node away (%s): %s",
             newcomer->applicant.origin, fault->text);
    bpsr_node_dismiss(newcomer, fault);
}

bool bpsr_checks_frame(struct bpsr_node *sender, const struct bpsr_frame *frame,
                       struct bpsr_codec *body) {
    struct bpsr_sched_job *job = sender->job;
    struct bpsr_node *newcomer =
        sender->state == BPSR_NODE_CHECKING ? sender : bpsr_sched_job_worker_on(job, frame->slot);
    struct bpsr_service service = {0};
    struct bpsr_fault fault = {0};
    if (frame->kind == BPSR_FRAME_LISTENING)
        bpsr_code_service(body, &service);
    else if (frame->length > 0)
        bpsr_code_fault(body, &fault);
    /* The check may have ended while this was on its way. */
    if (body->bad || newcomer == NULL || newcomer->state != BPSR_NODE_CHECKING ||
        newcomer->check == 0 || newcomer->check != frame->index)
        return !body->bad;
    if (frame->kind == BPSR_FRAME_LISTENING)
        ask_to_dial(job->ranks[newcomer->check % job->size], newcomer, BPSR_NO_NODE, service);
    else if (fault.status != 0)
        fail(newcomer, sender, frame->value, &fault);
    else if (--newcomer->answers_due == 0)
        bpsr_admission_pass(newcomer);
    return true;
}
