/* The loops that compression needs of an instruction set. Private to src/ops.
 *
 * A magnitude is a float's bits without the sign. These sort as the values do, with NaN last. */
#ifndef BPSR_OPS_CODING_KERNELS_H
#define BPSR_OPS_CODING_KERNELS_H

#include "ops/reduce.h"

enum {
    BPSR_INFINITE_MAGNITUDE = 0x7f800000,
    BPSR_SIGN_BLOCK = 256, /* Elements. */
    BPSR_SUM_LANES = 16,
};

struct bpsr_dither {
    float norm; /* Above 0, and no less than any value. */
    uint32_t levels;
    bool is_natural;
    uint32_t key; /* Element i's random number is a function of key and i. */
};

struct bpsr_coding_kernels {
    /* Between float32 and any floating-point type. narrow makes NaN canonical. */
    void (*widen)(float *out, const void *in, bpsr_type type, size_t count);
    void (*narrow)(void *out, bpsr_type type, const float *in, size_t count);

    /* out = base + factor * in. out may be either. */
    void (*add_scaled)(float *out, const float *base, float factor, const float *in, size_t count);

    uint32_t (*largest_magnitude)(const float *in, size_t count);
    /* Each of largest becomes the larger of its own magnitude and in's. */
    void (*keep_larger)(float *largest, const float *in, size_t count);
    /* Of those whose magnitude is least or more, which is above 0: how many, and which of the
     * elements [from, to). */
    size_t (*count_from)(const float *in, uint32_t least, size_t count);
    size_t (*list_from)(uint32_t *indices, const float *in, uint32_t least, size_t from, size_t to);

    /* One block. pack_signs returns the sum of the absolute values. */
    float (*pack_signs)(uint8_t *signs, const float *in);
    void (*unpack_signs)(float *out, const uint8_t *signs, float scale);

    /* Bytes from -127 to 127 stand for -scale to scale. quantize needs a scale above 0. */
    void (*quantize)(char *out, const float *in, float scale, size_t count);
    void (*dequantize)(float *out, const char *in, float scale, size_t count);

    /* For the elements [from, to): twice the level, plus 1 for a negative value. */
    void (*dither)(uint32_t *codes, const float *in, const struct bpsr_dither *dither, size_t from,
                   size_t to);
    /* Any codes and any norm are safe. */
    void (*undither)(float *out, const uint32_t *codes, const struct bpsr_dither *dither,
                     size_t count);
};

extern const struct bpsr_coding_kernels bpsr_coding_scalar;
#if defined(__x86_64__)
extern const struct bpsr_coding_kernels bpsr_coding_avx2;
#elif defined(__aarch64__)
extern const struct bpsr_coding_kernels bpsr_coding_neon;
#endif

#endif
