#include "worker/session/process.h"

#include "reactor/descriptors.h"
#include "worker/session/job.h"

/* Never freed, so that walking the list needs no lock. An empty one is used again. */
struct bpsr_enrolment {
    struct bpsr_enrolment *next;
    _Atomic(bpsr_job *) job;
    atomic_bool taken;

    /* The exit hook's. */
    bpsr_job *exiting;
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
    bpsr_descriptors_close_inherited();
}

/* A program that ends well without bpsr_shutdown has left the job, not died in it. */
static void begin_exit(bpsr_job *job, int status) {
    if (status != 0) {
        struct bpsr_fault fault;
        bpsr_fail(&fault, BPSR_ERR_CANCELLED, "exited with status %d; see its log", status);
        bpsr_job_drop_out(job, &fault);
    }
    bpsr_job_leave(job);
}

/* All jobs leave before any is waited for, since they may be ranks of one another's. Other threads
 * may be running, so nothing is freed. */
static void at_exit(int status, void *argument) {
    (void)argument;
    struct bpsr_enrolment *first = enrolments;
    for (struct bpsr_enrolment *each = first; each != NULL; each = each->next) {
        each->exiting = atomic_exchange(&each->job, NULL);
        if (each->exiting != NULL)
            begin_exit(each->exiting, status);
    }
    for (struct bpsr_enrolment *each = first; each != NULL; each = each->next) {
        if (each->exiting == NULL)
            continue;
        bpsr_gate_wait(&each->exiting->closed, BPSR_NEVER);
        bpsr_timeline_wait(&each->exiting->calls.journal.timeline);
        atomic_store(&each->job, each->exiting);
    }
}

static void at_failing_exit(int status, void *argument) {
    if (status != 0)
        at_exit(status, argument);
}

static void go_first_at_exit(void *argument) {
    on_exit(at_failing_exit, argument);
}

/* The program's own exit handler may call bpsr_shutdown, which would serve the others for as long
 * as they run. Only the destructors of the exiting thread come before every such handler. */
static void watch_this_thread(void) {
    /* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
    extern int __cxa_thread_atexit_impl(void (*destructor)(void *), void *argument, void *library);
    /* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
    static _Thread_local bool is_watched;
    if (!is_watched)
        __cxa_thread_atexit_impl(go_first_at_exit, NULL, (void *)&generation);
    is_watched = true;
}

static void install_hooks(void) {
    pthread_atfork(NULL, NULL, in_forked_child);
    on_exit(at_exit, NULL);
}

struct bpsr_enrolment *bpsr_process_enrol(bpsr_job *job) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, install_hooks);
    watch_this_thread();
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
