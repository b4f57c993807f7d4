/* The scheduler: assembles a job, issues its placement, and gives every node the same verdict
 * when it fails. No tensor passes through it. bpsr-sched runs one, and rank 0 may embed one.
 * On one core. */
#ifndef BPSR_SCHED_SCHED_H
#define BPSR_SCHED_SCHED_H

#include "net/listener.h"
#include "sched/assembly.h"
#include "sched/lobby.h"

/* What the scheduler is waiting for, on the way to an epoch. */
enum bpsr_epoch_step {
    BPSR_STEP_STEADY,
    BPSR_STEP_PROPOSING,
    BPSR_STEP_DRAINING,
    BPSR_STEP_SERVING,
    BPSR_STEP_LINKING,
    BPSR_STEP_MEASURING,
    BPSR_STEP_RESUMING,
};

struct bpsr_sched {
    /* The owner sets these first. */
    struct bpsr_core *core;
    const struct bpsr_settings *settings;
    const struct bpsr_log *log;
    const struct bpsr_credentials *credentials;
    bool embedded; /* Then rank 0 hears all that the scheduler has to say, and logs it. */
    /* The last call. fault.status tells how the job ended. */
    void (*finished)(struct bpsr_sched *sched);
    struct bpsr_lobby lobby;

    struct bpsr_name_part own_id;      /* Its BPSR_JOB_ID, which binds every node if it is set. */
    struct bpsr_job_name name;         /* With has_job the served one's, else the last's. */
    struct bpsr_job_label turned_away; /* The latest other job that came, if it serves only one. */

    struct bpsr_listener listener;
    bool listener_closed, has_job;
    struct bpsr_list nodes;
    struct bpsr_list observers;
    uint32_t links_open;

    /* From here on all is one job's, and is zeroed for the next. */
    struct bpsr_fault fault;
    enum {
        BPSR_SCHED_ASSEMBLING,
        BPSR_SCHED_STARTING,
        BPSR_SCHED_RUNNING,
        BPSR_SCHED_ENDING,
    } phase;
    struct bpsr_assembly assembly;
    struct bpsr_applicant **seats;
    uint32_t *machine_of;
    struct bpsr_id job;
    enum bpsr_epoch_step step;
    uint32_t server_count,
        unseated; /* Those of this epoch, and the newcomers that await the next. */
    bool workers_are_unreachable;
    bool measures; /* The epoch is only for the gauge. */
    bool has_local_stage, dials_near;
    uint32_t epoch, awaited, ranks_left, first_leaver;
    bool deserted;                 /* Some rank's operation failed because another had left. */
    struct bpsr_fault world_fault; /* Of the calls that have no group. */
    struct bpsr_id last_failed_group;
    struct bpsr_timer reminder, join_deadline;

    /* The measuring of servers (gauge.c). */
    struct bpsr_gauge {
        struct bpsr_node *reference;
        bool lacks_reference;
        bool is_warm;          /* The last probe has used up any burst that the link allows. */
        uint32_t pass, number; /* The second is that of the node being probed. */
        uint32_t bytes, taken_us, round_trip_us;
        uint64_t probes;
        int64_t ended_ns, gap_ns;
        struct bpsr_timer patience, repetition;
    } gauge;

    /* While one node's word against another is being checked (verdict.c). */
    struct bpsr_inquiry {
        struct bpsr_node *reporter, *suspect;
        bool answered;
        struct bpsr_fault if_silent, if_alive;
        struct bpsr_timer deadline;
    } inquiry;
};

/* own holds the scheduler's counts. If it can't listen it fails, with remedy in the sentence.
 * Either way finished runs once, later. */
void bpsr_sched_start(struct bpsr_sched *sched, const struct bpsr_endpoint *endpoint,
                      const struct bpsr_join *own, const char *remedy);

/* Fails the job on every node, unless it has already ended. */
void bpsr_sched_fail(struct bpsr_sched *sched, const struct bpsr_fault *fault);

#endif
