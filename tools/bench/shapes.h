/* A list of tensors in a file. Each line starts with a shape, such as 1000 or 64x3x7x7, and the
 * rest of it is ignored, as are empty lines and those that start with #. */
#ifndef BPSR_BENCH_SHAPES_H
#define BPSR_BENCH_SHAPES_H

#include <stddef.h>

#include "base/error.h"

struct shapes {
    size_t *counts; /* The elements of each tensor, for free(). */
    size_t length;
    size_t total; /* Of counts. */
};

/* Returns 0, or a negative status with fault set and nothing to free. */
int shapes_read(struct shapes *shapes, const char *path, struct bpsr_fault *fault);

#endif
