/* The levels of a floating-point reduction, as reduce.h defines them. Any thread. */
#ifndef BPSR_OPS_LEVEL_H
#define BPSR_OPS_LEVEL_H

#include "ops/reduce.h"

/* A level combines terms, each of which is an input or a machine's partial. */
struct bpsr_level {
    bpsr_type type;
    bpsr_rule rule;
    uint32_t term_count;
    const uint32_t *term_sizes; /* The ranks behind each term. NULL: one each. */
    bool makes_partials;        /* There is an input for each rank, not for each term. */
    const bool *is_made;        /* But these terms have their partial as one input. May be NULL. */
    uint64_t divisor;           /* AVG. */
    uint64_t weight_sum;        /* AVG. */
};

/* The level that makes the partial of one machine among several, from its size inputs. */
struct bpsr_level bpsr_level_of_machine(bpsr_type type, bpsr_rule rule, uint32_t size);

/* The level that gives the result, from a partial for each of several machines or from the inputs
 * of the only one. It borrows reduction's arrays. */
struct bpsr_level bpsr_level_of_result(const struct bpsr_reduction *reduction);

/* inputs hold count elements each, with no alignment. out may be inputs[0]. */
void bpsr_level_run(const struct bpsr_kernels *kernels, const struct bpsr_level *level, void *out,
                    const void *const *inputs, size_t count);

#endif
