/* A range of a tensor on its way through the pipeline. It is a message: it belongs to the core of
 * its current stage, and goes back to core 0, whose pool it came from, to be freed. */
#ifndef BPSR_WORKER_PARTITION_H
#define BPSR_WORKER_PARTITION_H

#include "base/heap.h"
#include "base/list.h"
#include "base/map.h"
#include "sched/placement.h"
#include "worker/op.h"

struct bpsr_partition {
    struct bpsr_mail mail;
    struct bpsr_op *op;
    struct bpsr_cut cut;
    const uint8_t *in; /* Its first byte; NULL if this rank contributes nothing. */
    uint8_t *out;      /* NULL if it receives nothing. */
    uint32_t partner;  /* The slot's one other member, or BPSR_NO_NODE for the whole group. */
    uint64_t sequence; /* Breaks ties of priority. */
    uint32_t stage;
    struct bpsr_core *core;

    int status;               /* Once set, the remaining stages are skipped. */
    uint32_t last_opener;     /* As the server saw it. */
    struct bpsr_fault *fault; /* The server's sentence, if it gave one. From malloc. */

    /* The lane's. */
    struct bpsr_map_node by_slot;
    struct bpsr_heap_node queued;
    struct bpsr_list in_lane, unopened;
    uint32_t piece_count, pushed, asked, answered;
    uint32_t borrowers; /* Sends and receives that are using the caller's buffers. */
    bool opened, over;
};

/* Mails the partition to the core of its next stage. */
void bpsr_partition_advance(struct bpsr_partition *partition);

#endif
