/* Divides a topology's cores among processes. Arithmetic only. */
#ifndef BPSR_RUN_SHARES_H
#define BPSR_RUN_SHARES_H

#include "topology.h"

struct demand {
    int rank_count, server_count;
    int rank_quota, root_quota; /* Cores for each rank but the last, and for the last; 0: any. */
};

/* A run of one node's cores. */
struct share {
    const struct node *node;
    int first_core, core_count;
};

/* One share for each rank and then for each server; the caller frees them. They are disjoint,
 * unless there are fewer cores than processes: then each is a whole node. */
struct share *shares_divide(const struct topology *topology, const struct demand *demand);

#endif
