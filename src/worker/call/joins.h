/* bpsr_join. Once its updates with a staleness have ended, the rank tells every server that it has
 * joined, and from then on excuses itself from the calls of that circle which it never made. Once
 * all its own have ended, it meets the others at the join's home. On core 0. */
#ifndef BPSR_WORKER_JOINS_H
#define BPSR_WORKER_JOINS_H

#include "worker/objects/op.h"

/* For a join that has been matched. */
void bpsr_joins_enter(struct bpsr_op *join);

/* For any operation. */
void bpsr_joins_note_end(struct bpsr_op *op);

/* For the barrier that follows an update, which may be made after its circle's join. */
void bpsr_joins_note_barrier(const struct bpsr_op *barrier);

/* An operation of the others' lacks this rank. True unless the rank has made that call too. */
bool bpsr_joins_excuse(struct bpsr_calls *calls, struct bpsr_id operation, uint32_t circle);

#endif
