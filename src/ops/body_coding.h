/* The kernels of coding_kernels.h, written once. An instruction set's file includes body.h, defines
 *   integers int8_load(const char *from)          sign-extends
 *   void int8_store(char *to, integers values)    the values fit
 *   uint32_t mask_bits(words mask)                lane i gives bit i
 *   LANE_NUMBERS                                  {0, 1, ...}
 * and includes this for CODING_KERNELS. The scalar set finishes what doesn't fill a vector. */
#ifndef BPSR_OPS_BODY_CODING_H
#define BPSR_OPS_BODY_CODING_H

#include "ops/body.h"
#include "ops/coding_kernels.h"

#define WIDTH LANES(float)

typedef double widened VECTOR_OF(double, LANES(float));

KERNEL_INLINE floats floats_at(const float *from) {
    return float32_load(BPSR_FLOAT32, (const char *)from);
}

KERNEL_INLINE void floats_put(float *to, floats values) {
    memcpy(to, &values, sizeof(values));
}

KERNEL_INLINE integers magnitudes_at(const float *from) {
    return (integers)floats_at(from) & INT32_MAX;
}

KERNEL_INLINE integers larger(integers left, integers right) {
    return SELECT(left > right, left, right);
}

KERNEL_INLINE size_t widen_as(bpsr_type type, float *out, const char *in, size_t count) {
    size_t i = 0;
    for (; i + WIDTH <= count; i += WIDTH)
        floats_put(out + i, float32_load(type, in + i * float32_element_bytes(type)));
    return i;
}

KERNEL void coding_widen(float *out, const void *in, bpsr_type type, size_t count) {
    size_t i = 0;
    if (type == BPSR_FLOAT16) {
        i = widen_as(BPSR_FLOAT16, out, in, count);
    } else if (type == BPSR_BFLOAT16) {
        i = widen_as(BPSR_BFLOAT16, out, in, count);
    } else if (type == BPSR_FLOAT32) {
        memcpy(out, in, count * sizeof(float));
        return;
    } else {
        for (widened values; i + WIDTH <= count; i += WIDTH) {
            memcpy(&values, (const char *)in + i * sizeof(double), sizeof(values));
            floats_put(out + i, __builtin_convertvector(values, floats));
        }
    }
    if (i < count)
        bpsr_coding_scalar.widen(out + i, (const char *)in + i * bpsr_type_size(type), type,
                                 count - i);
}

KERNEL_INLINE size_t narrow_as(bpsr_type type, char *out, const float *in, size_t count) {
    size_t i = 0;
    for (; i + WIDTH <= count; i += WIDTH) {
        floats values = float32_canonical(floats_at(in + i));
        if (type == BPSR_FLOAT64) {
            widened wide = __builtin_convertvector(values, widened);
            memcpy(out + i * sizeof(double), &wide, sizeof(wide));
        } else {
            float32_store(type, out + i * float32_element_bytes(type), values);
        }
    }
    return i;
}

KERNEL void coding_narrow(void *out, bpsr_type type, const float *in, size_t count) {
    size_t i = type == BPSR_FLOAT16    ? narrow_as(BPSR_FLOAT16, out, in, count)
               : type == BPSR_BFLOAT16 ? narrow_as(BPSR_BFLOAT16, out, in, count)
               : type == BPSR_FLOAT32  ? narrow_as(BPSR_FLOAT32, out, in, count)
                                       : narrow_as(BPSR_FLOAT64, out, in, count);
    if (i < count)
        bpsr_coding_scalar.narrow((char *)out + i * bpsr_type_size(type), type, in + i, count - i);
}

KERNEL void coding_add_scaled(float *out, const float *base, float factor, const float *in,
                              size_t count) {
    size_t i = 0;
    for (; i + WIDTH <= count; i += WIDTH)
        floats_put(out + i, floats_at(base + i) + factor * floats_at(in + i));
    if (i < count)
        bpsr_coding_scalar.add_scaled(out + i, base + i, factor, in + i, count - i);
}

KERNEL uint32_t coding_largest_magnitude(const float *in, size_t count) {
    integers lanes = {0};
    size_t i = 0;
    for (; i + 2 * WIDTH <= count; i += 2 * WIDTH)
        lanes = larger(lanes, larger(magnitudes_at(in + i), magnitudes_at(in + i + WIDTH)));
    for (; i + WIDTH <= count; i += WIDTH)
        lanes = larger(lanes, magnitudes_at(in + i));
    uint32_t largest = i < count ? bpsr_coding_scalar.largest_magnitude(in + i, count - i) : 0;
    for (size_t lane = 0; lane < WIDTH; lane++)
        largest = (uint32_t)lanes[lane] > largest ? (uint32_t)lanes[lane] : largest;
    return largest;
}

KERNEL void coding_keep_larger(float *largest, const float *in, size_t count) {
    size_t i = 0;
    for (; i + WIDTH <= count; i += WIDTH)
        floats_put(largest + i, (floats)larger(magnitudes_at(largest + i), magnitudes_at(in + i)));
    if (i < count)
        bpsr_coding_scalar.keep_larger(largest + i, in + i, count - i);
}

KERNEL size_t coding_count_from(const float *in, uint32_t least, size_t count) {
    integers lanes = {0};
    size_t i = 0;
    for (; i + WIDTH <= count; i += WIDTH)
        lanes -= magnitudes_at(in + i) > (int32_t)(least - 1);
    size_t found = i < count ? bpsr_coding_scalar.count_from(in + i, least, count - i) : 0;
    for (size_t lane = 0; lane < WIDTH; lane++)
        found += (size_t)lanes[lane];
    return found;
}

KERNEL size_t coding_list_from(uint32_t *indices, const float *in, uint32_t least, size_t from,
                               size_t to) {
    size_t found = 0;
    while (from + WIDTH <= to) {
        /* Hits are rare and can't be predicted, so one branch covers many vectors. */
        size_t start = from;
        uint64_t hits = 0;
        for (; from + WIDTH <= to && from < start + 64; from += WIDTH) {
            words mask = (words)(magnitudes_at(in + from) > (int32_t)(least - 1));
            hits |= (uint64_t)mask_bits(mask) << (from - start);
        }
        for (; hits != 0; hits &= hits - 1)
            indices[found++] = (uint32_t)(start + (size_t)__builtin_ctzll(hits));
    }
    if (from < to)
        found += bpsr_coding_scalar.list_from(indices + found, in, least, from, to);
    return found;
}

/* Element i goes to sum i mod BPSR_SUM_LANES, whatever the width, and the sums fold in halves. */
KERNEL float coding_pack_signs(uint8_t *signs, const float *in) {
    floats vectors[BPSR_SUM_LANES / WIDTH] = {{0}};
    for (size_t i = 0; i < BPSR_SIGN_BLOCK; i += BPSR_SUM_LANES) {
        uint32_t bits = 0;
        UNROLL_BLOCK
        for (size_t v = 0; v < BPSR_SUM_LANES / WIDTH; v++) {
            floats values = floats_at(in + i + v * WIDTH);
            vectors[v] += float32_magnitude(values);
            bits |= mask_bits((words)(values < 0)) << (v * WIDTH);
        }
        signs[i / 8] = (uint8_t)bits;
        signs[i / 8 + 1] = (uint8_t)(bits >> 8);
    }
    float sums[BPSR_SUM_LANES];
    memcpy(sums, vectors, sizeof(sums));
    for (size_t half = BPSR_SUM_LANES / 2; half > 0; half /= 2)
        for (size_t i = 0; i < half; i++)
            sums[i] += sums[i + half];
    return sums[0];
}

KERNEL void coding_unpack_signs(float *out, const uint8_t *signs, float scale) {
    uint32_t scale_bits;
    memcpy(&scale_bits, &scale, sizeof(scale));
    for (size_t i = 0; i < BPSR_SIGN_BLOCK; i += WIDTH) {
        words bits = ((uint32_t)signs[i / 8] >> (i % 8)) + (words){0};
        floats_put(out + i, (floats)(((bits >> (words)LANE_NUMBERS) << 31) ^ scale_bits));
    }
}

KERNEL void coding_quantize(char *out, const float *in, float scale, size_t count) {
    /* Its last place is 1, so the addition rounds to the nearest integer, ties to even. */
    const floats rounder = 0x1.8p23F + (floats){0};
    size_t i = 0;
    for (; i + WIDTH <= count; i += WIDTH)
        int8_store(out + i,
                   (integers)(floats_at(in + i) / scale * 127.0F + rounder) - (integers)rounder);
    if (i < count)
        bpsr_coding_scalar.quantize(out + i, in + i, scale, count - i);
}

KERNEL void coding_dequantize(float *out, const char *in, float scale, size_t count) {
    size_t i = 0;
    for (; i + WIDTH <= count; i += WIDTH)
        floats_put(out + i, __builtin_convertvector(int8_load(in + i), floats) / 127.0F * scale);
    if (i < count)
        bpsr_coding_scalar.dequantize(out + i, in + i, scale, count - i);
}

/* In [0, 1), by MurmurHash3's finalizer. */
KERNEL_INLINE floats uniform_of(uint32_t key, size_t first) {
    words bits = key + ((uint32_t)first + (words)LANE_NUMBERS) * 0x9e3779b9U;
    bits = (bits ^ (bits >> 16)) * 0x85ebca6bU;
    bits = (bits ^ (bits >> 13)) * 0xc2b2ae35U;
    return __builtin_convertvector((integers)((bits ^ (bits >> 16)) >> 8), floats) * 0x1p-24F;
}

KERNEL void coding_dither(uint32_t *codes, const float *in, const struct bpsr_dither *dither,
                          size_t from, size_t to) {
    /* In these units level 1 is 1. Above it, a natural level is an exponent. */
    float top = (float)dither->levels;
    if (dither->is_natural)
        top = ((floats)(words){(dither->levels + 126) << 23})[0];
    for (; from + WIDTH <= to; from += WIDTH) {
        floats values = floats_at(in + from);
        floats place = float32_magnitude(values) / dither->norm * top, above;
        integers level;
        if (dither->is_natural) {
            integers is_low = place < 1.0F;
            floats fraction = __builtin_convertvector((integers)place & 0x7fffff, floats);
            level = ~is_low & (((integers)place >> 23) - 126);
            above = float32_select((words)is_low, place, fraction * 0x1p-23F);
        } else {
            level = __builtin_convertvector(place, integers);
            above = place - __builtin_convertvector(level, floats);
        }
        level -= uniform_of(dither->key, from) < above;
        integers code = level + level - ((values < 0) & (level > 0));
        memcpy(codes + from, &code, sizeof(code));
    }
    if (from < to)
        bpsr_coding_scalar.dither(codes, in, dither, from, to);
}

KERNEL void coding_undither(float *out, const uint32_t *codes, const struct bpsr_dither *dither,
                            size_t count) {
    int32_t top = (int32_t)dither->levels;
    size_t i = 0;
    for (; i + WIDTH <= count; i += WIDTH) {
        words code;
        memcpy(&code, codes + i, sizeof(code));
        integers level = (integers)(code >> 1);
        level = SELECT(level < top, level, top);
        words share = dither->is_natural
                          ? (words)((level > 0) & ((level + 127 - top) << 23))
                          : (words)(__builtin_convertvector(level, floats) / (float)top);
        floats_put(out + i, (floats)(share | code << 31) * dither->norm);
    }
    if (i < count)
        bpsr_coding_scalar.undither(out + i, codes + i, dither, count - i);
}

#define CODING_KERNELS                                                                             \
    {                                                                                              \
        .widen = coding_widen, .narrow = coding_narrow, .add_scaled = coding_add_scaled,           \
        .largest_magnitude = coding_largest_magnitude, .keep_larger = coding_keep_larger,          \
        .count_from = coding_count_from, .list_from = coding_list_from,                            \
        .pack_signs = coding_pack_signs, .unpack_signs = coding_unpack_signs,                      \
        .quantize = coding_quantize, .dequantize = coding_dequantize, .dither = coding_dither,     \
        .undither = coding_undither,                                                               \
    }

#endif
