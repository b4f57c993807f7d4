/* Cuts a collective into steps at a table. In each, a member puts a stretch of its input on
 * the table and, once all have, takes a stretch of its output from there. Nothing here waits. For
 * the thread that has the board. */
#ifndef BPSR_WORKER_STEPS_H
#define BPSR_WORKER_STEPS_H

#include "worker/board/table.h"
#include "worker/objects/op.h"

struct bpsr_steps {
    const struct bpsr_op *op;
    const struct bpsr_table *table;
    enum {
        BPSR_STEPS_WHOLE,  /* A member shows one stretch, to whoever needs it. */
        BPSR_STEPS_SLICED, /* It has a different one for each. */
        /* Likewise, and each sums what it gets, and gives the sum back in the next step. */
        BPSR_STEPS_SHARED,
    } form;
    uint32_t count;      /* That this member's input needs; at least 1. */
    size_t stride_bytes; /* Of a stretch. */
    size_t cell_offset;  /* 0 if the data goes by the trays. */
};

void bpsr_steps_plan(struct bpsr_steps *steps, const struct bpsr_op *op,
                     const struct bpsr_table *table);

/* Steps count from 0, and may go on past this member's own need. Taking ends one. Sums have the
 * bits of a server's, whatever the thread's floating-point mode. */
void bpsr_steps_put(const struct bpsr_steps *steps, uint32_t step);
void bpsr_steps_take(const struct bpsr_steps *steps, uint32_t step);

#endif
