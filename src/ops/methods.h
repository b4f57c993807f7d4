/* Each method's work on one record of float32 values. Private to src/ops. */
#ifndef BPSR_OPS_METHODS_H
#define BPSR_OPS_METHODS_H

#include <string.h>

#include "ops/coding_kernels.h"
#include "ops/compress.h"

enum {
    BPSR_SCALED_RECORD_BYTES = 256, /* Of int8, onebit and dithering. */
    BPSR_ONEBIT_BLOCKS = 7,
    BPSR_TOPK_PAIR_BYTES = sizeof(float) + sizeof(uint16_t),
    BPSR_MAX_LINEAR_LEVELS = 32767,
    BPSR_MAX_NATURAL_LEVELS = 127,
};

/* Arrays of values have room for count, rounded up to whole blocks of BPSR_SIGN_BLOCK. */
struct bpsr_record {
    const struct bpsr_coding *coding;
    const struct bpsr_coding_kernels *kernels;
    uint64_t number; /* In the tensor. */
    size_t count;    /* Of elements. */
    void *work[2];   /* Two such arrays. Decoding may use only the second. */
};

struct bpsr_method_calls {
    /* out is zeroed. False if a value or the result isn't finite; out is then the caller's to
     * spoil. A method that can carry such values returns true. */
    bool (*encode)(const struct bpsr_record *record, char *out, float *values);
    /* A method has one of these. add suits sparse ones: it adds weight times each value sent. */
    void (*decode)(const struct bpsr_record *record, float *values, const char *in);
    void (*add)(const struct bpsr_record *record, float *sums, float weight, const char *in);
};

extern const struct bpsr_method_calls bpsr_method_cast, bpsr_method_int8, bpsr_method_onebit,
    bpsr_method_dithering, bpsr_method_topk, bpsr_method_randomk;

/* Bits of one of dithering's codes: those of the level, and a sign. */
static inline uint32_t bpsr_dithering_bits(uint32_t levels) {
    return 33 - (uint32_t)__builtin_clz(levels);
}

/* A step of SplitMix64. */
static inline uint64_t bpsr_stir(uint64_t bits) {
    bits += UINT64_C(0x9e3779b97f4a7c15);
    bits = (bits ^ (bits >> 30)) * UINT64_C(0xbf58476d1ce4e5b9);
    bits = (bits ^ (bits >> 27)) * UINT64_C(0x94d049bb133111eb);
    return bits ^ (bits >> 31);
}

/* The same on every stream. */
static inline uint64_t bpsr_record_salt(const struct bpsr_record *record) {
    const struct bpsr_coding *coding = record->coding;
    uint64_t tensor = bpsr_stir(bpsr_stir(coding->compressor.seed) + coding->name);
    return bpsr_stir(bpsr_stir(tensor + record->number) + coding->call);
}

static inline float bpsr_float_at(const void *from) {
    float value;
    memcpy(&value, from, sizeof(value));
    return value;
}

static inline uint32_t bpsr_magnitude_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof(bits));
    return bits & INT32_MAX;
}

static inline bool bpsr_is_finite(float value) {
    return bpsr_magnitude_of(value) < BPSR_INFINITE_MAGNITUDE;
}

/* NaN if any value is. */
static inline float bpsr_largest_of(const struct bpsr_record *record, const float *values) {
    uint32_t magnitude = record->kernels->largest_magnitude(values, record->count);
    return bpsr_float_at(&magnitude);
}

#endif
