/* The engine's side of a completion queue. Any thread. */
#ifndef BPSR_WORKER_QUEUE_H
#define BPSR_WORKER_QUEUE_H

#include "worker/objects/op.h"

/* Keeps the queue alive for one operation that is bound for it. */
void bpsr_queue_expect(bpsr_queue *queue);

/* Takes over a reference to op, which has finished. */
void bpsr_queue_deliver(bpsr_queue *queue, struct bpsr_op *op);

#endif
