/* The methods that send something of every element. */
#include <math.h>

#include "base/util.h"
#include "ops/methods.h"

static bpsr_type cast_type(const struct bpsr_record *record) {
    uint8_t method = record->coding->compressor.method;
    if (method == BPSR_METHOD_FLOAT32)
        return BPSR_FLOAT32;
    return method == BPSR_METHOD_FLOAT16 ? BPSR_FLOAT16 : BPSR_BFLOAT16;
}

static bool cast_encode(const struct bpsr_record *record, char *out, float *values) {
    record->kernels->narrow(out, cast_type(record), values, record->count);
    return true;
}

static void cast_decode(const struct bpsr_record *record, float *values, const char *in) {
    record->kernels->widen(values, in, cast_type(record), record->count);
}

const struct bpsr_method_calls bpsr_method_cast = {cast_encode, cast_decode, NULL};

static bool int8_encode(const struct bpsr_record *record, char *out, float *values) {
    float scale = bpsr_largest_of(record, values);
    if (!bpsr_is_finite(scale))
        return false;
    memcpy(out, &scale, sizeof(scale));
    if (scale > 0)
        record->kernels->quantize(out + sizeof(scale), values, scale, record->count);
    return true;
}

static void int8_decode(const struct bpsr_record *record, float *values, const char *in) {
    record->kernels->dequantize(values, in + sizeof(float), bpsr_float_at(in), record->count);
}

const struct bpsr_method_calls bpsr_method_int8 = {int8_encode, int8_decode, NULL};

enum {
    SIGNS_START = BPSR_SCALED_RECORD_BYTES - BPSR_ONEBIT_BLOCKS * BPSR_SIGN_BLOCK / 8
};

static bool onebit_encode(const struct bpsr_record *record, char *out, float *values) {
    bool is_scaled = !(record->coding->compressor.flags & BPSR_COMPRESSOR_UNSCALED);
    for (size_t at = 0; at < record->count; at += BPSR_SIGN_BLOCK) {
        size_t count = (size_t)bpsr_min((int64_t)(record->count - at), BPSR_SIGN_BLOCK);
        if (count < BPSR_SIGN_BLOCK)
            memset(values + at + count, 0, (BPSR_SIGN_BLOCK - count) * sizeof(float));
        float sum = record->kernels->pack_signs((uint8_t *)out + SIGNS_START + at / 8, values + at);
        if (!bpsr_is_finite(sum))
            return false;
        float scale = is_scaled ? sum / (float)count : 1;
        memcpy(out + at / BPSR_SIGN_BLOCK * sizeof(scale), &scale, sizeof(scale));
    }
    return true;
}

static void onebit_decode(const struct bpsr_record *record, float *values, const char *in) {
    for (size_t at = 0; at < record->count; at += BPSR_SIGN_BLOCK)
        record->kernels->unpack_signs(values + at, (const uint8_t *)in + SIGNS_START + at / 8,
                                      bpsr_float_at(in + at / BPSR_SIGN_BLOCK * sizeof(float)));
}

const struct bpsr_method_calls bpsr_method_onebit = {onebit_encode, onebit_decode, NULL};

/* In float64, no square overflows or vanishes. */
static float l2_norm(const float *values, size_t count) {
    double sum = 0;
    for (size_t i = 0; i < count; i++)
        sum += (double)values[i] * values[i];
    return (float)sqrt(sum);
}

enum {
    CODE_BYTES = BPSR_SCALED_RECORD_BYTES - sizeof(float)
};

/* Four codes start at a whole or half byte, so one 64-bit word holds them. */
static void pack_codes(char *out, uint32_t *codes, size_t count, uint32_t bits) {
    uint8_t packed[CODE_BYTES + sizeof(uint64_t)] = {0};
    memset(codes + count, 0, -count % 4 * sizeof(*codes));
    for (size_t i = 0, at = 0; i < count; i += 4, at += 4 * (size_t)bits) {
        uint64_t low = codes[i] | codes[i + 1] << bits, high = codes[i + 2] | codes[i + 3] << bits;
        uint64_t word = (low | high << 2 * bits) << at % 8 | packed[at / 8];
        memcpy(packed + at / 8, &word, sizeof(word));
    }
    memcpy(out, packed, CODE_BYTES);
}

static void unpack_codes(uint32_t *codes, const char *in, size_t count, uint32_t bits) {
    uint8_t packed[CODE_BYTES + sizeof(uint64_t)] = {0};
    memcpy(packed, in, CODE_BYTES);
    uint32_t mask = (1U << bits) - 1;
    for (size_t i = 0, at = 0; i < count; i += 4, at += 4 * (size_t)bits) {
        uint64_t word;
        memcpy(&word, packed + at / 8, sizeof(word));
        word >>= at % 8;
        codes[i] = (uint32_t)word & mask;
        codes[i + 1] = (uint32_t)(word >>= bits) & mask;
        codes[i + 2] = (uint32_t)(word >>= bits) & mask;
        codes[i + 3] = (uint32_t)(word >> bits) & mask;
    }
}

static bool dithering_encode(const struct bpsr_record *record, char *out, float *values) {
    const struct bpsr_coding *coding = record->coding;
    uint8_t flags = coding->compressor.flags;
    struct bpsr_dither dither = {
        .norm = flags & BPSR_COMPRESSOR_L2 ? l2_norm(values, record->count)
                                           : bpsr_largest_of(record, values),
        .levels = coding->compressor.k,
        .is_natural = flags & BPSR_COMPRESSOR_NATURAL,
        .key = (uint32_t)bpsr_stir(bpsr_record_salt(record) + coding->stream),
    };
    if (!bpsr_is_finite(dither.norm))
        return false;
    if (dither.norm > 0) {
        memcpy(out, &dither.norm, sizeof(float));
        record->kernels->dither(record->work[0], values, &dither, 0, record->count);
        pack_codes(out + sizeof(float), record->work[0], record->count,
                   bpsr_dithering_bits(dither.levels));
    }
    return true;
}

static void dithering_decode(const struct bpsr_record *record, float *values, const char *in) {
    const struct bpsr_compressor *compressor = &record->coding->compressor;
    struct bpsr_dither dither = {.norm = bpsr_float_at(in),
                                 .levels = compressor->k,
                                 .is_natural = compressor->flags & BPSR_COMPRESSOR_NATURAL};
    unpack_codes(record->work[1], in + sizeof(float), record->count,
                 bpsr_dithering_bits(dither.levels));
    record->kernels->undither(values, record->work[1], &dither, record->count);
}

const struct bpsr_method_calls bpsr_method_dithering = {dithering_encode, dithering_decode, NULL};
