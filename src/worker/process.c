#include "worker/process.h"

#include "worker/job.h"

/* Never freed, so that walking the list needs no lock. An empty one is used again. */
struct bpsr_enrolment {
    struct bpsr_enrolment *next;
    _Atomic(bpsr_job *) job;
    atomic_bool taken;
    bpsr_job *exiting; /* The exit hook's. */
};

static _Atomic(struct bpsr_enrolment *) enrolments;
static _Atomic uint32_t generation;

uint32_t bpsr_process_generation(void) {
    return atomic_load_explicit(&generation, memory_order_relaxed);
}

/* A child has none of the reactors, and its copies of their sockets would hide its parent's death
 * from the peers. */
static void in_forked_child(void) {
    atomic_fetch_add(&generation, 1);
    for (struct bpsr_enrolment *each = enrolments; each != NULL; each = each->next)
        atomic_store(&each->job, NULL);
    bpsr_socket_close_inherited();
}

/* A program that ends well without bpsr_shutdown has left the job, not died in it, and its peers
 * may still need the roles that it hosts. One that ends badly waits only until its reason has gone
 * out. All jobs leave before any is waited for, since they may be ranks of one another's. Other
 * threads may be running, so nothing is freed. */
static void at_exit(int status, void *argument) {
    (void)argument;
    struct bpsr_enrolment *first = enrolments;
    for (struct bpsr_enrolment *each = first; each != NULL; each = each->next) {
        each->exiting = atomic_exchange(&each->job, NULL);
        if (each->exiting != NULL && status == 0)
            bpsr_job_leave(each->exiting);
    }
    for (struct bpsr_enrolment *each = first; each != NULL; each = each->next) {
        bpsr_job *job = each->exiting;
        if (job == NULL)
            continue;
        if (status == 0)
            bpsr_gate_wait(&job->closed, BPSR_NEVER);
        else if (atomic_load(&job->abort_posted))
            bpsr_gate_wait(&job->failed, bpsr_deadline_ns(1000));
        atomic_store(&each->job, job);
    }
}

static void install_hooks(void) {
    pthread_atfork(NULL, NULL, in_forked_child);
    on_exit(at_exit, NULL);
}

struct bpsr_enrolment *bpsr_process_enrol(bpsr_job *job) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, install_hooks);
    struct bpsr_enrolment *enrolment = enrolments;
    while (enrolment != NULL && atomic_exchange(&enrolment->taken, true))
        enrolment = enrolment->next;
    if (enrolment == NULL) {
        if ((enrolment = malloc(sizeof *enrolment)) == NULL)
            return NULL;
        *enrolment = (struct bpsr_enrolment){.next = enrolments, .taken = true};
        while (!atomic_compare_exchange_weak(&enrolments, &enrolment->next, enrolment))
            continue;
    }
    atomic_store(&enrolment->job, job);
    return enrolment;
}

bool bpsr_process_withdraw(struct bpsr_enrolment *enrolment, bpsr_job *job) {
    if (enrolment == NULL)
        return true;
    if (!atomic_compare_exchange_strong(&enrolment->job, &job, NULL))
        return false;
    atomic_store(&enrolment->taken, false);
    return true;
}
