/* A range of a CUDA tensor on its way: NCCL's sum, the copy to pinned memory, the exchange, the
 * copy back, and NCCL's spread. Each step begins when the last has ended, and batches overlap. On
 * core 0. */
#ifndef BPSR_WORKER_BATCH_H
#define BPSR_WORKER_BATCH_H

#include "cuda/gpu.h"
#include "worker/call/calls.h"
#include "worker/call/partitions.h"

/* A transfer whose buffers are on the GPU. */
struct bpsr_flow {
    struct bpsr_passage *passage;
    struct bpsr_transfer transfer;
    enum {
        BPSR_FLOW_COPIED,  /* Within this GPU. */
        BPSR_FLOW_NCCL,    /* Its members are all on this machine. */
        BPSR_FLOW_STAGED,  /* Each rank takes its own data through the host. */
        BPSR_FLOW_CARRIED, /* Each takes a shard of its machine's, and NCCL does the rest. */
    } way;
    uint32_t shard_count;   /* Of equal size, in a batch. What is left over is one more. */
    uint64_t unsplit_bytes; /* A batch no larger is all left over. */
    uint64_t batch_bytes, full_bytes; /* The second fills a batch's share of the window. */
    uint64_t offset;                  /* Of the next batch. */

    struct bpsr_list in_passage;
    struct bpsr_heap_node queued;
    uint32_t batches_asking, batches_away;
};

struct bpsr_batch {
    struct bpsr_flow *flow;
    uint64_t offset, bytes, shard_bytes;
    uint32_t step;
    uint32_t number;  /* For the timeline, among its operation's partitions. */
    int64_t begun_ns; /* Of the GPU's work in this step. */

    /* The lender's. */
    struct bpsr_list in_lender;
    uint32_t cost;
    size_t staged_offset, staged_bytes; /* In the pinned memory, and in the GPU's scratch. */

    struct bpsr_errand errand;
    struct bpsr_gpu_work work;
    struct bpsr_gpu_command commands[];
};

/* NCCL's call for a range of a flow whose members are all in its passage's clique. */
struct bpsr_gpu_command bpsr_flow_command(const struct bpsr_flow *flow, uint64_t offset,
                                          size_t bytes);

/* The flow's next, or NULL without the memory. */
struct bpsr_batch *bpsr_batch_cut(struct bpsr_flow *flow);
void bpsr_batch_free(struct bpsr_batch *batch);

/* done runs once all members have come this far with the batch, in the route's order. */
void bpsr_batch_meet(struct bpsr_batch *batch, enum bpsr_route route,
                     void (*done)(struct bpsr_errand *errand));

/* Takes a batch that has been lent memory through its steps, and then to bpsr_lender_end. */
void bpsr_batch_move(struct bpsr_batch *batch);

#endif
