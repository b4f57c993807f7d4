/* Who shares this rank's machine, and how a set of ranks lies across machines. Neither changes once
 * it is made, so any thread may read it. */
#ifndef BPSR_WORKER_LOCALE_H
#define BPSR_WORKER_LOCALE_H

#include "net/control.h"

/* A rank's local index is its place among its machine's ranks. */
struct bpsr_local_ranks {
    uint32_t count, own_index;
    uint32_t most;   /* The count of the fullest machine. */
    uint32_t *ranks; /* By local index. From malloc. */
};

/* False without the memory. */
bool bpsr_local_ranks_init(struct bpsr_local_ranks *local_ranks, const struct bpsr_roster *roster);

/* -1 for a rank of another machine. */
int32_t bpsr_local_index_of(const struct bpsr_local_ranks *local_ranks, uint32_t rank);

struct bpsr_locale {
    /* This rank's place in a slot of all members, in one of their machines, and in one of those on
     * this machine. A machine that lacks an excused member doesn't merge: its others count singly.
     */
    struct bpsr_place by_rank, by_machine, local;
    uint16_t excused;
    bool merges;
    bool is_whole;           /* It has no members elsewhere, and no excused ones. */
    bool is_shared;          /* Some machine has several, so all members agree on this. */
    uint16_t *local_indices; /* Of those on this machine. */
    uint16_t order[];        /* The members and the excused, as they are summed. */
};

/* From malloc, or NULL. NULL ranks are all of the job's, and excused may be NULL. */
struct bpsr_locale *bpsr_locale_new(const struct bpsr_local_ranks *local_ranks,
                                    const struct bpsr_roster *roster, const uint16_t *ranks,
                                    uint32_t count, const struct bpsr_rank_set *excused);

#endif
