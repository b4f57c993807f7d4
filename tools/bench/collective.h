/* The buffers of one operation of any kind, and how they are filled, exchanged and checked.
 * The rules of tensor.h apply. */
#ifndef BPSR_BENCH_COLLECTIVE_H
#define BPSR_BENCH_COLLECTIVE_H

#include "tensor.h"

struct collective {
    struct tensor tensor; /* Has room for every rank's block. */
    size_t block_count;   /* Elements in one rank's block, where the operation has blocks. */
};

/* Where the operation has blocks, bytes is rounded down so that they are equal. */
struct collective collective_create(struct bench *bench, const struct pattern *pattern,
                                    int64_t bytes);
void collective_fill(struct collective *collective);

/* The operation of bench->options, to its end. */
void collective_run(const struct collective *collective);

/* Counts this rank's wrong elements, and adds them to the bench's. */
int64_t collective_check(const struct collective *collective);

#endif
