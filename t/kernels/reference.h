/* The arithmetic of ops/reduce.h, an element at a time. It shares no code with the kernels.
 * An element is its bits, zero-extended. */
#ifndef BPSR_T_KERNELS_REFERENCE_H
#define BPSR_T_KERNELS_REFERENCE_H

#include "ops/reduce.h"

enum {
    REFERENCE_MACHINES_MAX = 4096
};

size_t reference_type_bytes(bpsr_type type);

/* The bits of a significand that are stored; 0 for a type that isn't floating-point. */
int reference_fraction_bits(bpsr_type type);

/* elements holds one from each input. */
uint64_t reference_reduce(const struct bpsr_reduction *reduction, const uint64_t *elements);

#endif
