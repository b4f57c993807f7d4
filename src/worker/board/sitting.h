/* Runs one call at its table, on the thread that has the board, with all its waits. */
#ifndef BPSR_WORKER_SITTING_H
#define BPSR_WORKER_SITTING_H

#include "worker/board/table.h"
#include "worker/objects/op.h"

enum bpsr_outcome {
    BPSR_SITTING_DONE,
    BPSR_SITTING_DECLINED, /* On every member, and no buffer has been written. */
    /* These end a call that was agreed, and the table is never used again. */
    BPSR_SITTING_STOPPED,  /* This rank has left the board, or its group has failed. */
    BPSR_SITTING_DESERTED, /* The culprit has left it. */
    BPSR_SITTING_STALLED,  /* The culprit has taken no step for the call's whole timeout. */
};

struct bpsr_sitting {
    /* The caller sets these first. */
    const struct bpsr_board *board;
    const struct bpsr_table *table;
    const struct bpsr_op *op;
    struct bpsr_posting posting; /* But for its steps. */
    /* Once this has changed, the call is withdrawn if it still can be. Notify the table then. */
    const _Atomic uint32_t *watched;
    uint32_t watched_value;

    int64_t now_ns;   /* About when it ended. */
    uint32_t culprit; /* A member. */
};

enum bpsr_outcome bpsr_sitting_hold(struct bpsr_sitting *sitting);

#endif
