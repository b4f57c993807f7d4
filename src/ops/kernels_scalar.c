/* Vectors of one lane: runs anywhere, and finishes the tails of the other sets. */
#define LANES(type) ((size_t)1)
#define KERNEL_TARGET
#include "ops/vector.h"

enum {
    FLOAT16_SIGN = 0x8000,
    FLOAT16_INFINITY = 0x7c00,
    FLOAT16_NAN = 0x7e00,
    FLOAT16_LEAST_NORMAL = 0x0400,
    FLOAT32_INFINITY = 0x7f800000,
    EXTRA_FRACTION_BITS = 23 - 10,
    EXTRA_BIAS = (127 - 15) << 23
};

KERNEL_INLINE words uint16_load(const char *from) {
    uint16_t value;
    memcpy(&value, from, sizeof(value));
    return (words){value};
}

KERNEL_INLINE void uint16_store(char *to, words values) {
    uint16_t value = (uint16_t)values[0];
    memcpy(to, &value, sizeof(value));
}

KERNEL_INLINE floats float16_load(const char *from) {
    uint32_t half = uint16_load(from)[0];
    uint32_t magnitude = half & (FLOAT16_SIGN - 1);
    words bits = {magnitude << EXTRA_FRACTION_BITS};
    if (magnitude >= FLOAT16_INFINITY)
        bits |= FLOAT32_INFINITY;
    else if (magnitude >= FLOAT16_LEAST_NORMAL)
        bits += EXTRA_BIAS;
    else
        bits = (words)(floats){(float)magnitude * 0x1p-24F};
    return (floats)(bits | (half & FLOAT16_SIGN) << 16);
}

static uint32_t float16_round(floats magnitude) {
    uint32_t bits = ((words)magnitude)[0];
    if (bits > FLOAT32_INFINITY)
        return FLOAT16_NAN;
    if (magnitude[0] >= 0x1p16F)
        return FLOAT16_INFINITY;
    /* The last place of 0.5 is float16's least subnormal, so the addition does the rounding. */
    if (magnitude[0] < 0x1p-14F)
        return ((words)(magnitude + 0.5F) - (words)(floats){0.5F})[0];
    uint32_t under_half = (1U << (EXTRA_FRACTION_BITS - 1)) - 1;
    uint32_t odd = (bits >> EXTRA_FRACTION_BITS) & 1;
    return (bits - EXTRA_BIAS + under_half + odd) >> EXTRA_FRACTION_BITS;
}

KERNEL_INLINE void float16_store(char *to, floats values) {
    words sign = ((words)values >> 16) & FLOAT16_SIGN;
    uint16_store(to, sign | float16_round((floats)((words)values & INT32_MAX)));
}

KERNEL_INLINE bool mask_all(words mask) {
    return mask[0] != 0;
}

KERNEL_INLINE uint32_t mask_bits(words mask) {
    return mask[0] & 1;
}

KERNEL_INLINE integers int8_load(const char *from) {
    return (integers){((uint8_t)*from ^ 0x80) - 0x80};
}

KERNEL_INLINE void int8_store(char *to, integers values) {
    *to = (char)values[0];
}

#define LANE_NUMBERS                                                                               \
    { 0 }

#include "ops/body.h"
#include "ops/body_coding.h"

static bool runs_here(void) {
    return true;
}

const struct bpsr_coding_kernels bpsr_coding_scalar = CODING_KERNELS;
const struct bpsr_kernels bpsr_kernels_scalar = {"scalar", runs_here, kernel_pass, kernel_rescue,
                                                 &bpsr_coding_scalar};
