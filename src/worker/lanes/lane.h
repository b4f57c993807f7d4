/* A worker's connection to one core of one server. It pushes partitions, piece by piece and in
 * order of priority, and receives their results straight into the caller's memory.
 * On its station's core. */
#ifndef BPSR_WORKER_LANE_H
#define BPSR_WORKER_LANE_H

#include "net/link.h"
#include "worker/lanes/credit.h"
#include "worker/objects/partition.h"

struct bpsr_lane {
    /* Set before it opens. */
    struct bpsr_station *station;
    uint32_t node, piece_bytes;
    bool is_local; /* It leads to a local server. */
    struct bpsr_credit *credit;
    double fraction; /* Of the bytes that credit covers. */
    struct bpsr_connection connection;
    struct bpsr_list records; /* bpsr_handed ones, which it passes on when it opens. */

    bool linked, is_at_fence;
    bool is_probed; /* It is the only one in use, and so has the whole window. */
    bool departed;  /* The local server's rank has left, so every partition fails. */
    struct bpsr_map by_slot;
    struct bpsr_list partitions;
    struct bpsr_heap queued;   /* Those with pieces still to push. */
    struct bpsr_list unopened; /* Those that the server hasn't heard of. */
    struct bpsr_task pump;
    struct bpsr_partition *receiving;

    int64_t eager_bytes, asked_bytes; /* Unanswered: pushed by choice, and on request. */
    int32_t asked_priority;

    struct bpsr_link link;
};

void bpsr_lane_open(struct bpsr_lane *lane);

/* Makes the partition's visit, and advances it once that is over and its buffers are free. */
void bpsr_lane_add(struct bpsr_lane *lane, struct bpsr_partition *partition);

/* Tells the server of every partition that is still waiting for credit. */
void bpsr_lane_announce(struct bpsr_lane *lane);

/* Fails op's partitions, or all for NULL, with BPSR_ERR_CANCELLED, here and at the server. */
void bpsr_lane_recall(struct bpsr_lane *lane, const struct bpsr_op *op, bool with_homes);

/* Starts to close the link, with a goodbye if the rank is leaving in good order. */
void bpsr_lane_close(struct bpsr_lane *lane, bool goodbye);

/* Once the link has closed: fails all partitions with BPSR_ERR_CANCELLED. The last call. */
void bpsr_lane_empty(struct bpsr_lane *lane);

#endif
