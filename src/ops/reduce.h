/* Combines the ranks' pieces of a tensor. Pure functions: any thread, no allocation, no I/O.
 * They expect the default floating-point environment.
 *
 * The bits depend on neither the kernel set, the split into pieces nor the alignment:
 * - A single input in total is copied unchanged.
 * - Floats are combined in levels. A level goes left to right from its first input, in float32
 *   (float64 for float64), and rounds once, to nearest even, to the tensor's type. One machine is
 *   one level. Otherwise each machine with several inputs makes a partial by one level, and a top
 *   level combines the partials in order.
 * - A level of a float AVG gives (sum of input * weight) / divisor. One machine: weights 1, divisor
 *   n, the number of all inputs. A partial of r inputs has weights 1 and divisor 2^ceil(log2 r),
 *   which is its weight in the top level, whose divisor is n. Where the sum isn't finite it is
 *   redone with the weights times 2^-K, K = ceil(log2(sum of the weights)), and the quotient is
 *   multiplied by 2^K. Finite inputs give a finite average: it is clamped to the type's range.
 * - NaN spreads, through MIN and MAX too, and comes out as the type's canonical positive quiet NaN.
 *   -0 is below +0. Subnormals are kept.
 * - Integer SUM and PROD wrap. Integer AVG is the floor of the exact mean.
 * - BOOL reads any non-zero byte as true and gives 0 or 1. SUM, MAX and BOR are "or"; MIN, PROD,
 *   BAND and AVG are "and"; BXOR is parity. */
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

static inline bool bpsr_type_is_float(bpsr_type type) {
    return type >= BPSR_FLOAT16 && type <= BPSR_FLOAT64;
}

struct bpsr_reduction {
    bpsr_type type;
    bpsr_rule rule;
    uint32_t machine_count;
    const uint32_t *machine_sizes; /* The ranks of each machine, each at least 1. */
    const bool *is_partial;        /* Which machines give their partial as one input. NULL: none. */
};

/* inputs come machine by machine, in rank order within each, and hold count elements each, with
 * no alignment. out may be one of them. The rule must apply to the type. */
void bpsr_combine(const struct bpsr_kernels *kernels, const struct bpsr_reduction *reduction,
                  void *out, const void *const *inputs, size_t count);

/* False for an integer AVG, whose partial wouldn't fit the type. */
bool bpsr_rule_has_partials(bpsr_rule rule, bpsr_type type);

/* The partial of a reduction's one machine, for a reduction over several. Otherwise the same. */
void bpsr_combine_partial(const struct bpsr_kernels *kernels,
                          const struct bpsr_reduction *reduction, void *out,
                          const void *const *inputs, size_t count);

#endif
