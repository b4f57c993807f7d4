/* Chooses a transfer's way, within the machine or across the network, and cuts it. Every member
 * comes to the same choice by itself. On core 0. */
#ifndef BPSR_WORKER_ROUTE_H
#define BPSR_WORKER_ROUTE_H

#include "worker/call/transfer.h"

/* Fills blank, which has its operation, with each of the transfer's partitions at its first stage,
 * and calls take until that returns false. */
bool bpsr_route_cut(struct bpsr_partition *blank, const struct bpsr_transfer *transfer,
                    bool (*take)(const struct bpsr_partition *partition));

/* Sets the visit for the partition's stage. */
void bpsr_route_aim(struct bpsr_partition *partition);

enum bpsr_stage bpsr_route_next_stage(const struct bpsr_partition *partition);

#endif
