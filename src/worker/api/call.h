/* A call that would start an operation, and the checks on it. On the caller's thread. */
#ifndef BPSR_WORKER_CALL_H
#define BPSR_WORKER_CALL_H

#include "worker/objects/op.h"

struct bpsr_call {
    const char *function;
    enum bpsr_collective collective;
    enum bpsr_matching matching;
    const void *in;
    void *out;
    size_t count;
    const size_t *in_counts, *out_counts;
    bpsr_type type;
    bpsr_rule rule;
    int root, peer;
    int64_t tag;
    void **state;
    size_t *state_bytes;
};

/* Fills op's tensor and description, or refuses the call and leaves those empty. op's group must
 * be set, and the job have started. */
int bpsr_call_describe(const struct bpsr_call *call, const bpsr_options *options,
                       struct bpsr_op *op, struct bpsr_fault *fault);

#endif
