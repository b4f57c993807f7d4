/* What every kernel set must pass. A failing check describes the difference on standard error. */
#ifndef BPSR_T_KERNELS_CHECKS_H
#define BPSR_T_KERNELS_CHECKS_H

#include "ops/reduce.h"

struct check {
    const char *name;
    bool (*passes)(const struct bpsr_kernels *kernels);
};

enum {
    CHECK_COUNT = 10
};

extern const struct check checks[CHECK_COUNT];

/* Of those, the ones whose results are written out and so test the reference too. */
bool check_literal_results(const struct bpsr_kernels *kernels);
bool check_average_of_the_largest(const struct bpsr_kernels *kernels);

bool check_compression(const struct bpsr_kernels *kernels);

#endif
