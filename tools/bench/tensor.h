/* Buffers that are filled from a pattern, exchanged and checked. Failures end the process.
 * All ranks fill their tensors in the same order, outside any timed part. */
#ifndef BPSR_BENCH_TENSOR_H
#define BPSR_BENCH_TENSOR_H

#include "bench.h"
#include "pattern.h"

struct tensor {
    struct bench *bench;
    const struct pattern *pattern;
    size_t count;
    unsigned char *input, *output;           /* The same buffer when the run is in place. */
    unsigned char *lent_input, *lent_output; /* What bpsr gets: those, or copies on the GPU. */
    uint64_t stamp;                          /* Of the last fill. */
};

/* Holds as many whole elements as fit in bytes. Borrows pattern. */
struct tensor tensor_create(struct bench *bench, const struct pattern *pattern, int64_t bytes);
void tensor_destroy(struct tensor *tensor);

/* Gives the input new values. */
void tensor_fill(struct tensor *tensor);

/* For whoever has written the input in another way. */
void tensor_publish(const struct tensor *tensor);

/* Starts a push-pull of count elements, from element first. */
bpsr_op *tensor_submit(const struct tensor *tensor, size_t first, size_t count,
                       const bpsr_options *options);

/* A push-pull of the whole tensor, to its end. */
void tensor_push_pull(const struct tensor *tensor);

/* Flips a bit of a result of the tensor's size, where --spoil asks for that. */
void tensor_spoil(const struct tensor *tensor, unsigned char *result);

/* Counts the output's wrong elements, and adds them to the bench's. A compressed result counts as
 * one if it differs from rank 0's, and all ranks must ask together. */
int64_t tensor_check(const struct tensor *tensor);

#endif
