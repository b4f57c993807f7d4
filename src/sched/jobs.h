/* Which job a worker belongs to, and whose turn it is. Private to this folder.
 *
 * A scheduler that serves one job turns away every other name. One that persists has a job object
 * for each name. A job takes the scheduler only once it could start, so one whose workers are
 * still coming holds up no other. */
#ifndef BPSR_SCHED_JOBS_H
#define BPSR_SCHED_JOBS_H

#include "net/report.h"
#include "sched/node.h"

/* Its workers are the guests that point to it. A plain job's object ends as its turn begins. An
 * elastic one's lasts, to take in survivors and newcomers. */
struct bpsr_sched_job {
    struct bpsr_list in_lobby;
    struct bpsr_sched *sched;
    struct bpsr_job_name name;
    struct bpsr_assembly assembly; /* Of a plain job's workers. */
    struct bpsr_timer deadline;
    bool is_overdue;
    bool knows_it_waits; /* For another job. */
    int64_t reminded_ns;
};

/* For a node that has sent JOIN. True if its name has no place here, and it has been told so. */
bool bpsr_jobs_turn_away(struct bpsr_node *node);

/* Adds what a timeout should say of such nodes. */
void bpsr_jobs_append_turned_away(const struct bpsr_sched *sched, struct bpsr_fault *fault);

/* ---- Only where the scheduler persists ---- */

/* Puts a worker that has just become a guest in its job. That may dismiss it. */
void bpsr_jobs_enter(struct bpsr_node *guest);

/* A guest of a plain job has reported a failure, or its link has closed. The job fails. */
void bpsr_jobs_hear_fault(struct bpsr_node *guest, struct bpsr_fault *fault);
void bpsr_jobs_lose(struct bpsr_node *guest);

/* If the scheduler is free, gives it to the first job that can start. Tells the others. */
void bpsr_jobs_review(struct bpsr_sched *sched);
void bpsr_jobs_remind(struct bpsr_sched *sched);

/* The job that had the scheduler has ended for good. */
void bpsr_jobs_end_turn(struct bpsr_sched *sched);

/* ---- Anywhere ---- */

void bpsr_jobs_list(const struct bpsr_sched *sched, struct bpsr_overview *overview);

#endif
