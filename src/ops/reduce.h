/* Combines the ranks' pieces of a tensor. Pure functions: any thread, no allocation, no I/O.
 * They expect the default floating-point environment. */
#ifndef BPSR_OPS_REDUCE_H
#define BPSR_OPS_REDUCE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "bpsr.h"

/* The kernels of one instruction set. Every set gives the same bits. */
struct bpsr_kernels;

/* The set called name ("scalar", "avx2", "avx512", "neon"), or the best one for "auto".
 * NULL if this build or this processor can't run it. */
const struct bpsr_kernels *bpsr_kernels_find(const char *name);
const char *bpsr_kernels_name(const struct bpsr_kernels *kernels);

/* False for an unknown type or rule, and for bitwise rules on floating-point types. */
bool bpsr_rule_applies(bpsr_rule rule, bpsr_type type);

struct bpsr_reduction {
    bpsr_type type;
    bpsr_rule rule;
    uint32_t machine_count;
    const uint32_t *machine_sizes; /* Inputs from each machine, each at least 1. */
};

/* inputs come machine by machine, in rank order within each, and hold count elements each, with
 * no alignment. out may be inputs[0]. */
void bpsr_reduce(const struct bpsr_kernels *kernels, const struct bpsr_reduction *reduction,
                 void *out, const void *const *inputs, size_t count);

#endif
