/* One reduction, run on misaligned buffers and checked bit for bit against the reference. */
#ifndef BPSR_T_KERNELS_TRIAL_H
#define BPSR_T_KERNELS_TRIAL_H

#include "ops/reduce.h"

struct trial;

/* The bits of an element; those beyond the type's width are dropped. */
typedef uint64_t trial_source(const struct trial *trial, uint32_t input, size_t index);

struct trial {
    const struct bpsr_kernels *kernels;
    struct bpsr_reduction reduction;
    size_t count;
    trial_source *source;
    uint64_t
        seed; /* For the source. It also decides the alignments, and whether out is inputs[0]. */
    const uint64_t *values;   /* For the source. */
    const uint64_t *expected; /* If set, what every element of the result must be as well. */
};

/* Well-mixed bits that depend only on the arguments. */
uint64_t trial_random(uint64_t seed, uint64_t stream, uint64_t index);

/* On false, the first difference has been described on standard error. */
bool trial_passes(const struct trial *trial);

/* The same through a level for each machine and then a top level, as separate calls. Floats only.
 */
bool trial_passes_in_stages(const struct trial *trial);

#endif
