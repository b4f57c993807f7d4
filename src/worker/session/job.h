/* A rank's whole state. The api folder is its face to callers' threads, and session.c runs it on
 * core 0. */
#ifndef BPSR_WORKER_JOB_H
#define BPSR_WORKER_JOB_H

#include "observer/metrics.h"
#include "sched/sched.h"
#include "server/census.h"
#include "worker/gpu/staging.h"
#include "worker/session/identity.h"

#define BPSR_NOT_ASSEMBLED "the job hasn't assembled yet; call bpsr_init_wait first"

struct bpsr_job {
    struct bpsr_context context;

    /* Fixed before the reactors start. */
    struct bpsr_identity identity;
    struct bpsr_reactor reactor;
    uint32_t generation;
    int locator;
    struct bpsr_enrolment *enrolment;
    struct bpsr_metrics *metrics;

    /* Shared with callers' threads. */
    _Atomic uint32_t epoch, servers, embedded_servers; /* As bpsr_info has them. */
    _Atomic uint32_t references; /* The handle's, and one for each operation. */
    atomic_bool abort_posted, leave_posted;
    atomic_bool has_successor; /* In the next generation. */
    atomic_bool deserted;      /* The caller has been given BPSR_ERR_LEFT. */
    struct bpsr_fault abort_fault;
    bool drops_out;
    struct bpsr_mail start_mail, abort_mail, leave_mail;
    struct bpsr_gate started; /* The context's second part is then anyone's to read. */
    struct bpsr_gate failed;  /* Likewise its fault. */
    struct bpsr_gate joined;  /* One of the two has happened. */
    struct bpsr_gate parted;  /* Its link to the scheduler has closed. */
    struct bpsr_gate closed;  /* The rank has left, and nothing runs any more. */

    /* Core 0's. */
    struct bpsr_member member;
    struct bpsr_lanes lanes;
    struct bpsr_calls calls;
    struct bpsr_staging staging;
    struct bpsr_census census;
    struct bpsr_server server;
    struct bpsr_sched sched;
    struct bpsr_division {
        struct bpsr_id shares; /* A hash of them. */
        uint32_t servers, embedded_servers;
        bool is_listed, sums; /* This rank's server. */
        bool lists_daemons;
    } placed, settled;
    struct bpsr_timer weights_deadline;
    bool gives_weights_up;
    struct bpsr_fault verdict;
    struct bpsr_task winding_down;
    bool member_running, server_running, sched_running;
    bool must_leave, said_leave, said_parted, join_cancelled;
    bool has_machine_left, has_job_left; /* All their ranks, as this rank's server has heard. */
    uint8_t *placement;                  /* The body of the last, for a new scheduler. */
    size_t placement_bytes;
};

/* These are for any thread. */

/* bpsr_init_start, with a watcher that outlives the job and is called on core 0, or with NULL. */
int bpsr_init_watched(bpsr_job **job, const bpsr_config *config, struct bpsr_dial_watcher *watcher);

/* bpsr_init_start for the next generation, with job's settings and identity. */
int bpsr_job_succeed(bpsr_job **next, const bpsr_job *job, const struct bpsr_ticket *ticket);

void bpsr_job_release(bpsr_job *job);

/* 0, or why the job can't be used, which also becomes this thread's error. The second
 * asks only whether it is this process's. */
int bpsr_job_check(const bpsr_job *job);
int bpsr_job_check_process(const bpsr_job *job);

static inline bool bpsr_job_has_started(const bpsr_job *job) {
    return bpsr_gate_is_open(&job->started);
}

/* Before the reactors start, and before the others below. Returns 0 or fills fault. */
int bpsr_job_prepare(bpsr_job *job, struct bpsr_fault *fault);

/* Each has its effect once. */
void bpsr_job_start(bpsr_job *job);
void bpsr_job_abort(bpsr_job *job, const struct bpsr_fault *fault);
void bpsr_job_drop_out(bpsr_job *job,
                       const struct bpsr_fault *fault); /* In the last one's place. */
void bpsr_job_leave(bpsr_job *job);

/* ---- From leaving.c, on core 0 ---- */

bool bpsr_job_is_well(const bpsr_job *job);

/* It is shutting down, and has no call left with the others. */
bool bpsr_job_has_withdrawn(const bpsr_job *job);

/* If it is shutting down, sees soon how much further it can go. */
void bpsr_job_wind_down(bpsr_job *job);

#endif
