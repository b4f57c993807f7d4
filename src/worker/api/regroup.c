/* The calls of an elastic job. They run on callers' threads. */
#include <inttypes.h>

#include "base/notify.h"
#include "worker/api/abi.h"
#include "worker/session/job.h"

static int check_elastic(const bpsr_job *job) {
    if (bpsr_job_check_process(job) != 0)
        return BPSR_ERR_ARGUMENT;
    struct bpsr_fault *fault = bpsr_thread_fault();
    if (!bpsr_gate_is_open(&job->joined))
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT, BPSR_NOT_ASSEMBLED);
    if (bpsr_gate_is_open(&job->failed) && job->context.fault.status != BPSR_ERR_REGROUP)
        return bpsr_job_check(job);
    if (bpsr_gate_is_open(&job->member.evicted))
        return bpsr_fault_deliver(&job->context.settings, &job->member.eviction);
    if (job->member.seal.number == 0)
        return bpsr_fail(fault, BPSR_ERR_CONFIG,
                         "the job isn't elastic; start a bpsr-sched with --min-size");
    return 0;
}

int bpsr_regroup_start(bpsr_job *job, int64_t step, bpsr_job **next) {
    struct bpsr_fault *fault = bpsr_thread_fault();
    if (next == NULL)
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT, "bpsr_regroup needs somewhere to put the job");
    *next = NULL;
    int status = check_elastic(job);
    if (status != 0)
        return status;
    if (step < BPSR_NO_STEP)
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT,
                         "the step is %" PRId64 ", but it must be 0 or more, or BPSR_NO_STEP",
                         step);
    if (atomic_exchange(&job->has_successor, true))
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT,
                         "this rank has already regrouped; use the job that that gave");
    struct bpsr_ticket ticket = {
        .step = step, .generation = job->member.seal.number, .rank = job->member.place};
    status = bpsr_job_succeed(next, job, &ticket);
    atomic_store(&job->has_successor, status == 0);
    return status;
}

int bpsr_regroup(bpsr_job **job, int64_t step) {
    if (job == NULL)
        return bpsr_regroup_start(NULL, step, NULL);
    int status = BPSR_ERR_REGROUP;
    while (status == BPSR_ERR_REGROUP) {
        bpsr_job *next = NULL;
        status = bpsr_regroup_start(*job, step, &next);
        if (next == NULL)
            return status;
        status = bpsr_shutdown(*job);
        *job = next;
        if (status != 0)
            return status;
        status = bpsr_init_wait(next, -1);
    }
    return status;
}

int bpsr_get_generation(const bpsr_job *job, bpsr_generation *generation) {
    int status = bpsr_size(job);
    if (status < 0)
        return status;
    if (!bpsr_abi_can_write(generation))
        return bpsr_fail(bpsr_thread_fault(), BPSR_ERR_ARGUMENT,
                         "bpsr_get_generation needs a struct that starts as BPSR_GENERATION_INIT");
    const struct bpsr_seal *seal = &job->member.seal;
    bpsr_generation ours = {
        .step = seal->number > 0 ? seal->step : BPSR_NO_STEP,
        .number = (int32_t)seal->number,
        .holder = (int32_t)seal->holder,
        .behind = seal->number > 0 ? (int32_t)seal->behind : status - 1,
        .newcomers = (int32_t)atomic_load(&job->member.newcomers),
    };
    bpsr_abi_write(generation, &ours, sizeof ours);
    return 0;
}

/* Ranks hear of a newcomer at different times, and one that regrouped as soon as it had would fail
 * the others in the middle of a step. */
int bpsr_admit(bpsr_job *job) {
    bpsr_generation generation = BPSR_GENERATION_INIT;
    int status = bpsr_get_generation(job, &generation);
    if (status == BPSR_PENDING)
        return bpsr_fail(bpsr_thread_fault(), BPSR_ERR_ARGUMENT, BPSR_NOT_ASSEMBLED);
    if (status != 0 || generation.number == 0)
        return status != 0 ? status : bpsr_job_check(job);
    int32_t *count = &generation.newcomers;
    bpsr_op *op;
    if ((status = bpsr_push_pull(job, count, count, 1, BPSR_INT32, BPSR_MAX,
                                 BPSR_OPTIONS(.name = "bpsr_admit", .priority = INT32_MAX), &op)) !=
            0 ||
        (status = bpsr_wait(op)) != 0 || *count == 0)
        return status;
    return bpsr_fail(bpsr_thread_fault(), BPSR_ERR_REGROUP,
                     "the job is regrouping, to admit %d worker%s", *count, bpsr_plural(*count));
}

int bpsr_drop_out(bpsr_job *job, const char *reason) {
    if (bpsr_job_check_process(job) != 0)
        return BPSR_ERR_ARGUMENT;
    struct bpsr_fault fault;
    bpsr_fail(&fault, BPSR_ERR_CANCELLED, "dropped out: %.400s",
              reason != NULL ? reason : "no reason was given");
    bpsr_job_drop_out(job, &fault);
    return 0;
}
