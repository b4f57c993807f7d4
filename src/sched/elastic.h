/* An elastic job, as its scheduler sees it: elastic.c ends generations, and muster.c makes the
 * next from the lobby's guests. Private to this folder. */
#ifndef BPSR_SCHED_ELASTIC_H
#define BPSR_SCHED_ELASTIC_H

#include "sched/node.h"

static inline struct bpsr_node *bpsr_guest_at(const struct bpsr_list *in_lobby) {
    return BPSR_CONTAINER(in_lobby, struct bpsr_node, guest.in_lobby);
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
void bpsr_elastic_remind(struct bpsr_sched *sched, struct bpsr_fault *notice);

/* Between generations. Such as "1 more rank (BPSR_MIN_SIZE is 3)". */
void bpsr_elastic_describe_awaited(const struct bpsr_sched *sched, char *out, size_t capacity);

/* ---- muster.c ---- */

/* The lobby's guests, counted. */
struct bpsr_turnout {
    uint32_t survivors, newcomers; /* Workers; of the newcomers, those that are ready. */
    uint32_t machines, servers;
    bool can_sum;
    int64_t step; /* The survivors' latest. */
    /* What the workers' launchers expect; 0 if none says. */
    uint32_t full_size, full_machines, full_servers;
};

struct bpsr_turnout bpsr_muster_count(const struct bpsr_sched *sched);

/* Marks a new guest as ready, with the rest of its machine, once that has all its ranks. */
void bpsr_muster_note(struct bpsr_node *guest);

/* Starts a generation of the guests that are ready. If one's settings disagree with the others',
 * it dismisses that one instead. */
void bpsr_muster(struct bpsr_sched *sched);

#endif
