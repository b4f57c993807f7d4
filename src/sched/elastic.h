/* An elastic job, as its scheduler sees it: elastic.c ends generations, and muster.c makes the
 * next from the lobby's guests. Private to this folder. */
#ifndef BPSR_SCHED_ELASTIC_H
#define BPSR_SCHED_ELASTIC_H

#include "sched/node.h"

static inline struct bpsr_node *bpsr_guest_at(const struct bpsr_list *in_lobby) {
    return BPSR_CONTAINER(in_lobby, struct bpsr_node, guest.in_lobby);
}

/* Servers are for any job. */
static inline bool bpsr_guest_is_for(const struct bpsr_node *guest,
                                     const struct bpsr_sched_job *job) {
    return !bpsr_node_is_worker(guest) || guest->guest.job == job;
}

/* A generation has ended, and some of its links are still open. */
static inline bool bpsr_is_regrouping(const struct bpsr_sched *sched) {
    return sched->lobby.min_size > 0 && sched->fault.status == BPSR_ERR_REGROUP;
}

/* What to do about a lost node, to end a sentence with. */
static inline const char *bpsr_remedy_for_loss(const struct bpsr_sched *sched) {
    return sched->lobby.min_size > 0 ? "see its log" : "see its log, and restart the job";
}

/* Each of these fails a job that isn't elastic, and ends the generation of one that is. In the
 * first, node can't go on, and is told so unless its link has closed. In the second the link
 * between two nodes has broken, and neither is known to be dead. */
void bpsr_elastic_lose(struct bpsr_node *node, const struct bpsr_fault *fault);
void bpsr_elastic_part(struct bpsr_node *one, struct bpsr_node *other,
                       const struct bpsr_fault *fault);

/* For a linked node of a job that is ending. True if it has been told to regroup, and its link
 * stays open until it has. */
bool bpsr_elastic_hold(struct bpsr_node *node);

/* For the lobby of an elastic job. */
void bpsr_elastic_receive(struct bpsr_node *guest);
void bpsr_elastic_job_ends(struct bpsr_sched *sched);
void bpsr_elastic_review(struct bpsr_sched *sched);
void bpsr_elastic_remind(struct bpsr_sched *sched);

/* Leaves out empty if a generation of job may begin: with all that its launchers expect, or else
 * with the minimum. */
void bpsr_elastic_describe_missing(const struct bpsr_sched *sched, const struct bpsr_sched_job *job,
                                   bool all, char *out, size_t capacity);

/* Between generations. Such as "1 more rank (BPSR_MIN_SIZE is 3)". */
void bpsr_elastic_describe_awaited(const struct bpsr_sched *sched, char *out, size_t capacity);

/* ---- muster.c ---- */

/* The guests that are for one job, counted. */
struct bpsr_turnout {
    uint32_t survivors, newcomers; /* Workers; of the newcomers, those that are ready. */
    uint32_t machines, servers;
    bool can_sum;
    int64_t step; /* The survivors' latest. */
    /* What the workers' launchers expect; 0 if none says. */
    uint32_t full_size, full_machines, full_servers;
};

struct bpsr_turnout bpsr_muster_count(const struct bpsr_sched *sched,
                                      const struct bpsr_sched_job *job);

/* Marks a new guest as ready, with the rest of its machine, once that has all its ranks. */
void bpsr_muster_note(struct bpsr_node *guest);

/* Starts a generation of the guests that are ready. If one's settings disagree with the others',
 * it dismisses that one instead. */
void bpsr_muster(struct bpsr_sched *sched);

#endif
