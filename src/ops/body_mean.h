/* The divisions that end an integer average. */
#ifndef BPSR_OPS_BODY_MEAN_H
#define BPSR_OPS_BODY_MEAN_H

#include <stdint.h>

static inline int64_t floor_divide(int64_t sum, uint32_t count) {
    return sum / count - (sum % count < 0);
}

/* The floor of (high * 2^32 + low) / count, by long division. */
static inline uint64_t floor_divide_wide(int64_t high, uint64_t low, uint32_t count) {
    high += (int64_t)(low >> 32);
    int64_t quotient = floor_divide(high, count);
    uint64_t remainder = (uint64_t)high - (uint64_t)quotient * count;
    return ((uint64_t)quotient << 32) + (remainder << 32 | (low & UINT32_MAX)) / count;
}

#endif
