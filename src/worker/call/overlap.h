/* Makes calls that share memory run in the order in which this rank made them, unless both only
 * read it. Host and CUDA memory are one address space. On core 0.
 *
 * A call waits for one earlier call at a time, and looks again when that has ended. As that one is
 * picked at random, it looks about log n times for n of them, in whatever order they end. */
#ifndef BPSR_WORKER_OVERLAP_H
#define BPSR_WORKER_OVERLAP_H

#include "worker/objects/op.h"

/* Zeroed, it is ready. */
struct bpsr_overlap {
    struct bpsr_spans reads, writes; /* Of the calls in flight. */
    uint64_t calls, waiting;
    struct bpsr_timer reminder;
    int64_t progress_ns; /* When a call last stopped waiting, or the first began to. */
};

/* As a call arrives, since a receive from any source is matched out of order. */
void bpsr_overlap_enter(struct bpsr_op *op);

/* False while an earlier call is in its way. It will then be given to bpsr_op_wake. */
bool bpsr_overlap_is_clear(struct bpsr_op *op);

/* As it begins. If its input was to come from a call that has failed, it becomes a refused call, so
 * that its peers fail too. False if it has no peers, and has simply been failed. */
bool bpsr_overlap_check_input(struct bpsr_op *op);

/* It has timed out. If calls wait for it, its fault says so: ranks may be waiting for each other.
 */
void bpsr_overlap_explain(struct bpsr_op *op);

/* It has its outcome, whether or not it ever began. */
void bpsr_overlap_leave(struct bpsr_op *op);

#endif
