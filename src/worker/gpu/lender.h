/* Chooses which batches go next, and lends them pinned memory. On core 0.
 *
 * Ranks that filled their pinned memory with different tensors would wait for each other for ever.
 * So a batch first takes a permit: an empty slot at one server core, which answers once all members
 * have opened it. Every rank hears those answers in one order, and lends memory in that order. The
 * job's oldest batch is therefore first in line on all its members, and can always finish.
 *
 * A rank asks for permits by priority, within a window. If nothing moves, because its peers asked
 * for others, a timer opens the window again. */
#ifndef BPSR_WORKER_LENDER_H
#define BPSR_WORKER_LENDER_H

#include "worker/gpu/batch.h"

struct bpsr_lender {
    struct bpsr_heap flows;       /* Those that may ask for a permit. */
    struct bpsr_list asking;      /* Batches that fill the window, and await a permit. */
    struct bpsr_list granted;     /* Those that have one, and await memory. */
    struct bpsr_list ring;        /* Those that have memory, oldest first. */
    uint32_t window_used, moving; /* The second counts the batches that have had a permit. */
    struct bpsr_task pump;
    struct bpsr_timer stall;

    enum {
        BPSR_UNPINNED,
        BPSR_PINNING,
        BPSR_PINNED, /* Unless pinning has a fault. */
    } state;
    struct bpsr_gpu_work pinning;
};

void bpsr_lender_init(struct bpsr_lender *lender);

/* Of a push-pull that goes through the host. Any thread, once the job has started. */
uint64_t bpsr_smallest_batch_bytes(const struct bpsr_context *context);

/* The size of a rank's pinned memory. */
size_t bpsr_pinned_bytes(const struct bpsr_context *context);

/* Adds a flow to the passage's. False without the memory. One that never starts must be freed. */
bool bpsr_flow_add(struct bpsr_passage *passage, const struct bpsr_transfer *transfer);
void bpsr_flow_free(struct bpsr_flow *flow);

/* Moves it all, and then calls bpsr_passage_flow_ended: never inside this call. */
void bpsr_flow_start(struct bpsr_flow *flow);

/* For batches: the first gives back its pinned memory early, and the second frees it. */
void bpsr_lender_take_back(struct bpsr_batch *batch);
void bpsr_lender_end(struct bpsr_batch *batch);

#endif
