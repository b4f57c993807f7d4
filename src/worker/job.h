/* A rank's whole state. api.c is its face to callers' threads, and session.c runs it on core 0. */
#ifndef BPSR_WORKER_JOB_H
#define BPSR_WORKER_JOB_H

#include "observer/metrics.h"
#include "sched/sched.h"
#include "server/census.h"
#include "worker/gpu/staging.h"
#include "worker/journal/journal.h"
#include "worker/lanes/lanes.h"
#include "worker/objects/group.h"
#include "worker/pipeline/ledger.h"
#include "worker/pipeline/matcher.h"
#include "worker/pipeline/overlap.h"
#include "worker/pipeline/pipeline.h"
#include "worker/pipeline/timeouts.h"
#include "worker/pipeline/turns.h"
#include "worker/session/epoch.h"
#include "worker/session/identity.h"

#define BPSR_NOT_ASSEMBLED "the job hasn't assembled yet; call bpsr_init_wait first"

struct bpsr_job {
    /* Fixed before the reactors start. */
    struct bpsr_settings settings;
    struct bpsr_log log;
    struct bpsr_compression compression; /* For gradients. */
    const struct bpsr_kernels *kernels;
    struct bpsr_identity identity;
    struct bpsr_reactor reactor;
    uint32_t generation;
    int locator;
    struct bpsr_enrolment *enrolment;
    struct bpsr_metrics *metrics;

    /* Shared with callers' threads. */
    struct bpsr_op_pool ops;
    _Atomic uint64_t operations, operation_bytes;
    _Atomic int64_t unheeded_sums; /* By BPSR_COMPRESSION. Negative once it has had an effect. */
    atomic_int unheeded_cause;
    _Atomic uint32_t references; /* The handle's, and one for each operation. */
    atomic_bool abort_posted, leave_posted;
    atomic_bool has_successor; /* In the next generation. */
    atomic_bool deserted;      /* The caller has been given BPSR_ERR_LEFT. */
    struct bpsr_fault abort_fault;
    bool drops_out;
    struct bpsr_mail start_mail, abort_mail, leave_mail;
    struct bpsr_gate started; /* roster, seating and locale are then anyone's to read. */
    struct bpsr_gate failed;  /* Likewise fault. */
    struct bpsr_gate joined;  /* One of the two has happened. */
    struct bpsr_gate parted;  /* Its link to the scheduler has closed. */
    struct bpsr_gate closed;  /* The rank has left, and nothing runs any more. */

    /* Core 0's. */
    struct bpsr_roster roster;
    struct bpsr_seating seating;
    struct bpsr_locale locale;
    struct bpsr_fault fault;
    struct bpsr_member member;
    struct bpsr_lanes lanes;
    struct bpsr_matcher matcher;
    struct bpsr_epoch epoch;
    struct bpsr_ledger ledger;
    struct bpsr_overlap overlap;
    struct bpsr_turns turns;
    struct bpsr_timeouts timeouts;
    struct bpsr_pipeline pipeline;
    struct bpsr_staging staging;
    struct bpsr_journal journal;
    struct bpsr_census census;
    struct bpsr_server server, local_server;
    struct bpsr_sched sched;
    bool member_running, server_running, local_server_running, sched_running;
    bool leaving, said_leave, join_cancelled;
};

/* ---- Any thread ---- */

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

/* This rank's number in an operation's group, and that group's size, once the job has started. */
static inline uint32_t bpsr_op_rank(const struct bpsr_op *op) {
    return op->group != NULL ? op->group->rank : op->job->roster.node;
}

static inline uint32_t bpsr_op_size(const struct bpsr_op *op) {
    return op->group != NULL ? op->group->size : op->job->roster.size;
}

static inline const struct bpsr_locale *bpsr_op_locale(const struct bpsr_op *op) {
    return op->group != NULL ? &op->group->locale : &op->job->locale;
}

/* Only a scheduler of its own takes servers in and lets them go. */
static inline bool bpsr_job_may_change_epoch(const bpsr_job *job) {
    return !job->identity.scheduler_is_embedded || job->roster.server_count > 0;
}

/* Each has its effect once. */
void bpsr_job_start(bpsr_job *job);
void bpsr_job_abort(bpsr_job *job, const struct bpsr_fault *fault);
void bpsr_job_drop_out(bpsr_job *job,
                       const struct bpsr_fault *fault); /* In the last one's place. */
void bpsr_job_leave(bpsr_job *job);

/* ---- Core 0 ---- */

/* The job or the operation's group has failed, or this rank is leaving. */
static inline bool bpsr_op_must_stop(const struct bpsr_op *op) {
    return op->job->fault.status != 0 || op->job->leaving || op->group_failure != NULL;
}

/* Operations may run: for the first time, or after a change of epoch. */
void bpsr_session_run(bpsr_job *job);

/* Takes a job that is failing or being left as far as it can go now. */
void bpsr_session_advance(bpsr_job *job);

#endif
