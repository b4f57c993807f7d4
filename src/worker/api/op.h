/* A caller's operation, which keeps its job's memory alive. Any thread. */
#ifndef BPSR_WORKER_API_OP_H
#define BPSR_WORKER_API_OP_H

#include "worker/session/job.h"

/* A zeroed one with one reference. NULL at the limit. */
struct bpsr_op *bpsr_op_for_caller(bpsr_job *job);

/* Gives up a reference. */
void bpsr_op_release(struct bpsr_op *op);

#endif
