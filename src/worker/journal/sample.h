/* BYTEPS_DEBUG_SAMPLE_TENSOR: a partition's first and last values after each stage. On core 0. */
#ifndef BPSR_WORKER_SAMPLE_H
#define BPSR_WORKER_SAMPLE_H

#include "worker/objects/partition.h"

/* wanted is an operation's name, or a partition's key. Until it has begun, shows the input. */
void bpsr_sample_log(const struct bpsr_partition *partition, const char *wanted, bool has_begun,
                     const struct bpsr_log *log);

#endif
