/* Makes an operation's partitions, and takes each from stage to stage. On core 0. */
#ifndef BPSR_WORKER_PARTITIONS_H
#define BPSR_WORKER_PARTITIONS_H

#include "worker/call/transfer.h"

/* Some transfers of an operation, whose end is awaited. */
struct bpsr_errand {
    struct bpsr_op *op;
    void (*done)(struct bpsr_errand *errand);
    uint64_t holds;
    int status; /* If it isn't 0, the operation has been failed. */
};

/* Starts the transfer's partitions. errand may be NULL. False without the memory. */
bool bpsr_partitions_cut(struct bpsr_op *op, const struct bpsr_transfer *transfer,
                         struct bpsr_errand *errand);

/* Has all of them come back soon, and never inside this call. The operation's state must say why.
 */
void bpsr_partitions_recall(struct bpsr_op *op);

/* In this order. done runs once, and inside the last only if nothing was started. */
void bpsr_errand_prepare(struct bpsr_errand *errand, struct bpsr_op *op,
                         void (*done)(struct bpsr_errand *errand));
void bpsr_errand_add(struct bpsr_errand *errand, struct bpsr_transfer transfer);
void bpsr_errand_start(struct bpsr_errand *errand);

#endif
