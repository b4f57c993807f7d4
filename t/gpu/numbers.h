/* Elements of the floating-point types as doubles, written apart from the library's kernels.
 * Finite values only. */
#ifndef BPSR_TEST_GPU_NUMBERS_H
#define BPSR_TEST_GPU_NUMBERS_H

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "bpsr.h"

static inline bool is_float(bpsr_type type) {
    return type <= BPSR_FLOAT64;
}

static inline int fraction_bits(bpsr_type type) {
    return (const int[]){[BPSR_FLOAT16] = 10, 7, 23, 52}[type];
}

static inline double load_float(const void *elements, size_t index, bpsr_type type) {
    if (type == BPSR_FLOAT64)
        return ((const double *)elements)[index];
    if (type == BPSR_FLOAT32)
        return ((const float *)elements)[index];
    int bits = ((const uint16_t *)elements)[index], width = fraction_bits(type);
    int bias = type == BPSR_FLOAT16 ? 15 : 127, exponent = (bits & 0x7fff) >> width;
    int fraction = bits % (1 << width) + (exponent > 0 ? 1 << width : 0);
    return ldexp(bits >> 15 ? -fraction : fraction, exponent + (exponent == 0) - bias - width);
}

static inline void store_float(void *elements, size_t index, bpsr_type type, double value) {
    if (type == BPSR_FLOAT64) {
        ((double *)elements)[index] = value;
    } else if (type == BPSR_FLOAT32) {
        ((float *)elements)[index] = (float)value;
    } else {
        int width = fraction_bits(type), bias = type == BPSR_FLOAT16 ? 15 : 127;
        int exponent = value != 0 && ilogb(value) > -bias ? ilogb(value) : 1 - bias;
        long bits =
            ((long)(exponent + bias - 1) << width) + lrint(ldexp(fabs(value), width - exponent));
        long infinity = (long)(2 * bias + 1) << width;
        ((uint16_t *)elements)[index] =
            (uint16_t)((bits < infinity ? bits : infinity) | (signbit(value) ? 0x8000 : 0));
    }
}

#endif
