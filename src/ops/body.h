/* The kernels, written once. An instruction set's file includes vector.h, defines
 *   floats float16_load(const char *from)            exact
 *   void float16_store(char *to, floats values)      to nearest even
 *   words uint16_load(const char *from)              zero-extends
 *   void uint16_store(char *to, words values)        the values fit
 *   bool mask_all(words mask)                        each lane is all ones or all zeros
 * and includes this for kernel_pass and kernel_rescue. */
#ifndef BPSR_OPS_BODY_H
#define BPSR_OPS_BODY_H

#include <float.h>

#include "ops/vector.h"

KERNEL_INLINE size_t float32_element_bytes(bpsr_type type) {
    return type == BPSR_FLOAT32 ? sizeof(float) : sizeof(uint16_t);
}

KERNEL_INLINE float float32_largest(bpsr_type type) {
    if (type == BPSR_FLOAT16)
        return 0x1.ffcp15F;
    return type == BPSR_BFLOAT16 ? 0x1.fep127F : FLT_MAX;
}

KERNEL_INLINE floats float32_load(bpsr_type type, const char *from) {
    if (type == BPSR_FLOAT16)
        return float16_load(from);
    if (type == BPSR_BFLOAT16)
        return (floats)(uint16_load(from) << 16);
    floats values;
    memcpy(&values, from, sizeof(values));
    return values;
}

/* A NaN must be the canonical one, which stays canonical in the narrower types. */
KERNEL_INLINE void float32_store(bpsr_type type, char *to, floats values) {
    words bits = (words)values;
    if (type == BPSR_FLOAT16)
        float16_store(to, values);
    else if (type == BPSR_BFLOAT16)
        uint16_store(to, (bits + 0x7fff + ((bits >> 16) & 1)) >> 16);
    else
        memcpy(to, &values, sizeof(values));
}

#define NAME(suffix) float32_##suffix
#define REAL float
#define REAL_BITS uint32_t
#define REAL_NAN_BITS UINT32_C(0x7fc00000)
#include "ops/body_float.h"

typedef double doubles VECTOR_OF(double, LANES(double));

KERNEL_INLINE size_t float64_element_bytes(bpsr_type type) {
    (void)type;
    return sizeof(double);
}

KERNEL_INLINE double float64_largest(bpsr_type type) {
    (void)type;
    return DBL_MAX;
}

KERNEL_INLINE doubles float64_load(bpsr_type type, const char *from) {
    (void)type;
    doubles values;
    memcpy(&values, from, sizeof(values));
    return values;
}

KERNEL_INLINE void float64_store(bpsr_type type, char *to, doubles values) {
    (void)type;
    memcpy(to, &values, sizeof(values));
}

#define NAME(suffix) float64_##suffix
#define REAL double
#define REAL_BITS uint64_t
#define REAL_NAN_BITS UINT64_C(0x7ff8000000000000)
#include "ops/body_float.h"

#include "ops/body_mean.h"

#define NAME(suffix) int8_##suffix
#define INTEGER int8_t
#define INTEGER_BITS uint8_t
#include "ops/body_integer.h"

#define NAME(suffix) uint8_##suffix
#define INTEGER uint8_t
#define INTEGER_BITS uint8_t
#include "ops/body_integer.h"

#define NAME(suffix) int16_##suffix
#define INTEGER int16_t
#define INTEGER_BITS uint16_t
#include "ops/body_integer.h"

#define NAME(suffix) int32_##suffix
#define INTEGER int32_t
#define INTEGER_BITS uint32_t
#include "ops/body_integer.h"

#define NAME(suffix) int64_##suffix
#define INTEGER int64_t
#define INTEGER_BITS uint64_t
#include "ops/body_integer.h"

KERNEL size_t bool_pass(const struct bpsr_pass *pass, size_t from, size_t to) {
    if (pass->rule == BPSR_BXOR)
        return uint8_sweep(BPSR_BXOR, true, pass, from, to);
    if (pass->rule == BPSR_SUM || pass->rule == BPSR_MAX || pass->rule == BPSR_BOR)
        return uint8_sweep(BPSR_BOR, true, pass, from, to);
    return uint8_sweep(BPSR_BAND, true, pass, from, to);
}

KERNEL size_t kernel_pass(const struct bpsr_pass *pass, size_t from, size_t to) {
    switch (pass->type) {
    case BPSR_FLOAT16:
        return float32_pass(BPSR_FLOAT16, pass, from, to);
    case BPSR_BFLOAT16:
        return float32_pass(BPSR_BFLOAT16, pass, from, to);
    case BPSR_FLOAT32:
        return float32_pass(BPSR_FLOAT32, pass, from, to);
    case BPSR_FLOAT64:
        return float64_pass(BPSR_FLOAT64, pass, from, to);
    case BPSR_INT8:
        return int8_pass(pass, from, to);
    case BPSR_UINT8:
        return uint8_pass(pass, from, to);
    case BPSR_INT16:
        return int16_pass(pass, from, to);
    case BPSR_INT32:
        return int32_pass(pass, from, to);
    case BPSR_INT64:
        return int64_pass(pass, from, to);
    default:
        return bool_pass(pass, from, to);
    }
}

KERNEL size_t kernel_rescue(const struct bpsr_rescue *rescue, size_t from, size_t to) {
    if (rescue->type == BPSR_FLOAT64)
        return float64_rescue(rescue, from, to);
    return float32_rescue(rescue, from, to);
}

#endif
