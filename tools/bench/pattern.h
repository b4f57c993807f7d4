/* Test values and the results that they must give, worked out without the library.
 *
 * The values are whole numbers, small enough that every partial result is exact in the element
 * type, so neither the order of combining nor the accumulator's width can change a bit. One period
 * of them is kept, and a tensor repeats it with a fresh rotation each time: filling is a memcpy,
 * checking is a memcmp, and data from another place or an earlier fill doesn't pass. */
#ifndef BPSR_BENCH_PATTERN_H
#define BPSR_BENCH_PATTERN_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "bpsr.h"

enum {
    PATTERN_PERIOD = 2039, /* Elements. A prime, so that it divides no partition size. */
    PATTERN_COMBINED = -1, /* The root of a push-pull. */
};

struct pattern_spec {
    bpsr_type type;
    bpsr_rule rule;
    int rank, size;
    int root; /* The rank whose input is the result, or PATTERN_COMBINED. */
    uint64_t seed;
};

struct pattern {
    struct pattern_spec spec;
    size_t element_bytes;
    /* Two periods each, so that every rotation is contiguous. */
    unsigned char input[sizeof(int64_t) * 2 * PATTERN_PERIOD];
    unsigned char result[sizeof(int64_t) * 2 * PATTERN_PERIOD];
};

/* False for a bitwise rule on a floating-point type. */
bool pattern_exists(bpsr_type type, bpsr_rule rule);

void pattern_init(struct pattern *pattern, const struct pattern_spec *spec);

/* Writes this rank's input. All ranks give the same stamp, and a new one for each fill. */
void pattern_fill(const struct pattern *pattern, uint64_t stamp, void *input, size_t count);

/* How many elements of result differ, in any bit, from what the fill with stamp must give. */
int64_t pattern_count_wrong(const struct pattern *pattern, uint64_t stamp, const void *result,
                            size_t count);

#endif
