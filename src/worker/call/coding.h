/* Compression at a worker: which calls get it, and the encoding and decoding. */
#ifndef BPSR_WORKER_CODING_H
#define BPSR_WORKER_CODING_H

#include "worker/objects/partition.h"

/* On the caller's thread: completes op's description, or refuses the call. */
int bpsr_coding_describe(const bpsr_options *options, struct bpsr_op *op, struct bpsr_fault *fault);

/* After the job's last call: warns if BPSR_COMPRESSION has compressed none of its sums. */
void bpsr_coding_end(struct bpsr_calls *calls);

/* A partition's records.code. */
bool bpsr_coding_run(struct bpsr_partition *partition, bool decodes);

/* Where a carrier keeps its machine's sum until it is encoded. */
static inline uint8_t *bpsr_coding_local_sum(const struct bpsr_partition *partition) {
    return partition->out != NULL ? partition->out : partition->records.scratch;
}

#endif
