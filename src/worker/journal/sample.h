/* BYTEPS_DEBUG_SAMPLE_TENSOR: a partition's first and last values after each stage. On core 0. */
#ifndef BPSR_WORKER_SAMPLE_H
#define BPSR_WORKER_SAMPLE_H

#include "worker/objects/partition.h"

/* Does nothing unless it is wanted. Until it has begun, shows the input. */
void bpsr_sample_log(const struct bpsr_partition *partition, bool has_begun);

#endif
