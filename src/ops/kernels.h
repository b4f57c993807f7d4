/* What one instruction set provides. Private to src/ops. */
#ifndef BPSR_OPS_KERNELS_H
#define BPSR_OPS_KERNELS_H

#include "ops/coding_kernels.h"
#include "ops/reduce.h"

/* One sweep that folds some inputs, left to right, into accumulators held in registers. */
struct bpsr_pass {
    bpsr_type type;
    bpsr_rule rule;
    const void *const *inputs;
    uint32_t input_count;
    size_t input_start; /* The index, in every input, of the pass's element 0. */
    void *out;          /* Floats: NULL leaves the accumulators in carry, unrounded. */

    /* Floats only, whose levels may take several passes. */
    void *carry;       /* An accumulator for each element. */
    bool resume;       /* Start from carry and not from the first input. */
    double weight;     /* AVG: of each input. */
    double divisor;    /* AVG. */
    double reciprocal; /* AVG: 1 / divisor where that is exact, else 0. */
};

/* The end of a float AVG whose sums or quotients may be out of range. */
struct bpsr_rescue {
    bpsr_type type;
    const void *sums;
    const void *scaled_sums; /* Made with every weight divided by scale. */
    double scale;
    double divisor;
    void *out;
};

/* Each kernel works on the elements [from, to) and returns the index at which it stopped, having
 * written nothing from there on. It stops when less than one of its vectors is left. The last pass
 * of a float AVG also stops short of a quotient that is NaN or beyond the type's range. */
struct bpsr_kernels {
    const char *name;
    bool (*runs_here)(void);
    size_t (*pass)(const struct bpsr_pass *pass, size_t from, size_t to);
    size_t (*rescue)(const struct bpsr_rescue *rescue, size_t from, size_t to);
    const struct bpsr_coding_kernels *coding;
};

extern const struct bpsr_kernels bpsr_kernels_scalar;
#if defined(__x86_64__)
extern const struct bpsr_kernels bpsr_kernels_avx2;
extern const struct bpsr_kernels bpsr_kernels_avx512;
#elif defined(__aarch64__)
extern const struct bpsr_kernels bpsr_kernels_neon;
#endif

/* These run a kernel from element 0, and the scalar one on what it leaves. The first returns how
 * many elements are done: count, unless the last pass of a float AVG needs a rescue. */
size_t bpsr_kernels_pass(const struct bpsr_kernels *kernels, const struct bpsr_pass *pass,
                         size_t count);
void bpsr_kernels_rescue(const struct bpsr_kernels *kernels, const struct bpsr_rescue *rescue,
                         size_t count);

#endif
