/* Compression at a worker: which calls get it, and the stages that encode and decode. */
#ifndef BPSR_WORKER_CODING_H
#define BPSR_WORKER_CODING_H

#include "worker/objects/partition.h"

/* On the caller's thread: completes op's description, or refuses the call. */
int bpsr_coding_describe(const bpsr_options *options, struct bpsr_op *op, struct bpsr_fault *fault);

/* After the job's last call: warns if BPSR_COMPRESSION has compressed none of its sums. */
void bpsr_coding_end(bpsr_job *job);

/* On the partition's core. False without the memory. */
bool bpsr_coding_run(const struct bpsr_partition *partition);

#endif
