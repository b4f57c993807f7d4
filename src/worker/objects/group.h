/* A subset of a job's ranks. Any thread may read it, but for the ledger's part. Wherever a group
 * may be NULL, that is the whole job. */
#ifndef BPSR_WORKER_GROUP_H
#define BPSR_WORKER_GROUP_H

#include <stdatomic.h>

#include "base/list.h"
#include "sched/placement.h"
#include "worker/objects/context.h"

struct bpsr_group {
    _Atomic uint32_t references; /* The handle's, the ledger's, and one for each operation. */
    struct bpsr_id job;          /* The roster's, to refuse a group in another job. */
    struct bpsr_id id;
    uint32_t rank, size;
    struct bpsr_locale *locale;
    struct bpsr_table *table; /* NULL unless it has one on the board. From malloc. */
    /* bpsr-doctor sets this before a group's first operation, to measure one link. */
    struct bpsr_leaning pin;
    struct bpsr_list accounts, in_ledger; /* The ledger's, on core 0. */
    uint16_t ranks[];
};

/* On the caller's thread, once the job has started. Returns 0 or fills fault. */
int bpsr_group_new(const struct bpsr_context *context, const int *ranks, int count,
                   const char *name, bpsr_group **group, struct bpsr_fault *fault);

/* bpsr_group_destroy gives the reference back. */
bpsr_group *bpsr_group_retain(bpsr_group *group);

static inline uint32_t bpsr_job_rank_of(const bpsr_group *group, uint32_t group_rank) {
    return group != NULL ? group->ranks[group_rank] : group_rank;
}

static inline struct bpsr_id bpsr_group_id(const bpsr_group *group) {
    return group != NULL ? group->id : (struct bpsr_id){0, 0};
}

/* -1 for a rank that is no member. */
int32_t bpsr_group_rank_of(const bpsr_group *group, uint32_t job_rank);

#endif
