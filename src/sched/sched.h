/* The scheduler: a pool of servers, and the jobs that use them. It assembles each job, and gives
 * all its nodes the same verdict when it fails. No tensor passes through it. bpsr-sched runs one,
 * and rank 0 may embed one. On one core. */
#ifndef BPSR_SCHED_SCHED_H
#define BPSR_SCHED_SCHED_H

#include "net/control.h"
#include "net/listener.h"

struct bpsr_sched {
    /* The owner sets these first. */
    struct bpsr_core *core;
    const struct bpsr_settings *settings;
    const struct bpsr_log *log;
    const struct bpsr_credentials *credentials;
    bool embedded;     /* Then rank 0 hears all that the scheduler has to say, and logs it. */
    bool persists;     /* It takes any number of jobs. Otherwise it takes one, and ends with it. */
    uint32_t min_size; /* If it isn't 0, the jobs are elastic. In a pool, each may say otherwise. */
    void (*finished)(struct bpsr_sched *sched); /* The last call. */

    struct bpsr_fault fault; /* Why it ended, unless that was in good order. */

    struct bpsr_id id; /* Of this run. */
    int64_t started_ns;
    struct bpsr_application own;
    struct bpsr_job_label turned_away; /* The latest other job that came, if it takes only one. */
    struct bpsr_listener listener;
    bool is_ending, listener_closed;
    bool follows_another;                /* A server has come with a tenant. */
    struct bpsr_list jobs, peers;        /* In order of arrival. */
    struct bpsr_list servers, observers; /* Of the peers. */
    uint32_t server_count;
    uint32_t serial; /* The last that was given to a job, a node or a check. */
};

/* own holds the scheduler's counts. If it can't listen it fails, with remedy in the sentence.
 * Either way finished runs once, later. */
void bpsr_sched_start(struct bpsr_sched *sched, const struct bpsr_endpoint *endpoint,
                      const struct bpsr_application *own, const char *remedy);

/* Fails every job on every node, and ends, unless it has already ended. */
void bpsr_sched_fail(struct bpsr_sched *sched, const struct bpsr_fault *fault);

#endif
