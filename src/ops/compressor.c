/* The shape of a tensor's records: choosing, checking and describing it. */
#include "base/text.h"
#include "base/util.h"
#include "ops/methods.h"

enum {
    LEAST_RECORD_BYTES = 8,
    SCALED_PAYLOAD_BYTES = BPSR_SCALED_RECORD_BYTES - sizeof(float),
    /* BytePS counts k for each partition, which by default holds this many float32. */
    BYTEPS_PARTITION_ELEMENTS = 1024000,
};

static const struct {
    const char *name;
    uint8_t flags;      /* That it may have, beside error feedback. */
    uint8_t unit_bytes; /* Of each element sent, where the record's size varies. */
} methods[] = {
    [BPSR_METHOD_NONE] = {"no compression", 0, 0},
    [BPSR_METHOD_FLOAT32] = {"float32", 0, sizeof(float)},
    [BPSR_METHOD_FLOAT16] = {"fp16", 0, sizeof(uint16_t)},
    [BPSR_METHOD_BFLOAT16] = {"bf16", 0, sizeof(uint16_t)},
    [BPSR_METHOD_INT8] = {"int8", 0, 0},
    [BPSR_METHOD_ONEBIT] = {"onebit", BPSR_COMPRESSOR_UNSCALED, 0},
    [BPSR_METHOD_TOPK] = {"topk", 0, BPSR_TOPK_PAIR_BYTES},
    [BPSR_METHOD_RANDOMK] = {"randomk", 0, sizeof(float)},
    [BPSR_METHOD_DITHERING] = {"dithering", BPSR_COMPRESSOR_NATURAL | BPSR_COMPRESSOR_L2, 0},
};

static bool is_sparse(uint8_t method) {
    return method == BPSR_METHOD_TOPK || method == BPSR_METHOD_RANDOMK;
}

/* The least record that holds bytes, or else the largest. */
static uint16_t record_bytes_for(uint64_t bytes) {
    uint16_t size = LEAST_RECORD_BYTES;
    while (size < bytes && size < BPSR_MAX_RECORD_BYTES)
        size *= 2;
    return size;
}

/* Of a method that sends something of every element. */
static uint32_t dense_elements(const struct bpsr_compressor *compressor) {
    switch (compressor->method) {
    case BPSR_METHOD_INT8:
        return SCALED_PAYLOAD_BYTES;
    case BPSR_METHOD_ONEBIT:
        return BPSR_ONEBIT_BLOCKS * BPSR_SIGN_BLOCK;
    case BPSR_METHOD_DITHERING:
        return 8 * SCALED_PAYLOAD_BYTES / bpsr_dithering_bits(compressor->k);
    case BPSR_METHOD_FLOAT32:
        return compressor->record_bytes / sizeof(float);
    default:
        return compressor->record_bytes / sizeof(uint16_t);
    }
}

static void fit_sparse(struct bpsr_compressor *compressor, double k, uint64_t count) {
    uint32_t unit_bytes = methods[compressor->method].unit_bytes;
    double span = count < BYTEPS_PARTITION_ELEMENTS ? (double)count : BYTEPS_PARTITION_ELEMENTS;
    double share = k < 1 ? k : (k < span ? k / span : 1);
    if (count <= BPSR_MAX_RECORD_ELEMENTS) {
        /* The nudge keeps 0.29 of 100 from being 28. */
        uint64_t kept = (uint64_t)bpsr_max((int64_t)(share * (double)count + 1e-6), 1);
        if (kept * unit_bytes <= BPSR_MAX_RECORD_BYTES) {
            compressor->k = (uint32_t)kept;
            compressor->record_bytes = record_bytes_for(kept * unit_bytes);
            compressor->record_elements = (uint32_t)count;
            return;
        }
    }
    uint32_t bytes = BPSR_MAX_RECORD_BYTES, kept = bytes / unit_bytes;
    while (kept > share * BPSR_MAX_RECORD_ELEMENTS && bytes > LEAST_RECORD_BYTES) {
        bytes /= 2;
        kept = bytes / unit_bytes;
    }
    if (kept > share * BPSR_MAX_RECORD_ELEMENTS)
        kept = 1;
    double elements = kept / share + 0.5;
    compressor->k = kept;
    compressor->record_bytes = (uint16_t)bytes;
    compressor->record_elements =
        elements < BPSR_MAX_RECORD_ELEMENTS ? (uint32_t)elements : BPSR_MAX_RECORD_ELEMENTS;
}

struct bpsr_compressor bpsr_compressor_for(const struct bpsr_compression *compression,
                                           uint64_t count) {
    if (compression->method == BPSR_METHOD_NONE)
        return (struct bpsr_compressor){0};
    struct bpsr_compressor compressor = {.method = (uint8_t)compression->method,
                                         .flags = (uint8_t)compression->flags,
                                         .record_bytes = BPSR_SCALED_RECORD_BYTES,
                                         .seed = compression->seed};
    if (is_sparse(compressor.method)) {
        fit_sparse(&compressor, compression->k, count > 0 ? count : 1);
        return compressor;
    }
    uint32_t unit_bytes = methods[compressor.method].unit_bytes;
    if (unit_bytes != 0)
        compressor.record_bytes =
            record_bytes_for(count < BPSR_MAX_RECORD_BYTES ? count * unit_bytes : count);
    if (compressor.method == BPSR_METHOD_DITHERING)
        compressor.k = (uint32_t)compression->k;
    compressor.record_elements = dense_elements(&compressor);
    return compressor;
}

bool bpsr_compressor_is_valid(const struct bpsr_compressor *compressor) {
    uint8_t method = compressor->method;
    uint32_t bytes = compressor->record_bytes, k = compressor->k;
    if (method == BPSR_METHOD_NONE)
        return (compressor->flags | bytes | compressor->record_elements | k | compressor->seed) ==
               0;
    if (method >= BPSR_COUNT(methods) || bytes != record_bytes_for(bytes) ||
        (compressor->flags & ~(methods[method].flags | BPSR_COMPRESSOR_FEEDBACK)) != 0)
        return false;
    if (is_sparse(method))
        return k >= 1 && k <= bytes / methods[method].unit_bytes &&
               k <= compressor->record_elements &&
               compressor->record_elements <= BPSR_MAX_RECORD_ELEMENTS;
    uint32_t most_levels = compressor->flags & BPSR_COMPRESSOR_NATURAL ? BPSR_MAX_NATURAL_LEVELS
                                                                       : BPSR_MAX_LINEAR_LEVELS;
    if (method == BPSR_METHOD_DITHERING ? k < 1 || k > most_levels : k != 0)
        return false;
    return (methods[method].unit_bytes != 0 || bytes == BPSR_SCALED_RECORD_BYTES) &&
           compressor->record_elements == dense_elements(compressor);
}

void bpsr_compressor_format(const struct bpsr_compressor *compressor, char *out, size_t capacity) {
    uint8_t method = compressor->method, flags = compressor->flags;
    uint32_t bytes = compressor->record_bytes, k = compressor->k;
    if (!bpsr_compressor_is_valid(compressor)) {
        snprintf(out, capacity, "an unknown compressor (%u/%u/%u/%u/%u/%u)", method, flags, bytes,
                 compressor->record_elements, k, compressor->seed);
        return;
    }
    uint32_t unit_bytes = methods[method].unit_bytes;
    snprintf(out, capacity, "%s%s%s%s", flags & BPSR_COMPRESSOR_UNSCALED ? "unscaled " : "",
             flags & BPSR_COMPRESSOR_NATURAL ? "natural " : "",
             flags & BPSR_COMPRESSOR_L2 ? "l2 " : "", methods[method].name);
    if (is_sparse(method))
        bpsr_text_append(out, capacity, " (%u in %u)", k, compressor->record_elements);
    else if (method == BPSR_METHOD_DITHERING)
        bpsr_text_append(out, capacity, ":%u", k);
    uint32_t usual_bytes =
        is_sparse(method) ? record_bytes_for((uint64_t)k * unit_bytes) : BPSR_MAX_RECORD_BYTES;
    if (unit_bytes != 0 && bytes != usual_bytes)
        bpsr_text_append(out, capacity, " in %u-byte records", bytes);
    if (compressor->seed != 0)
        bpsr_text_append(out, capacity, " from seed %u", compressor->seed);
    if (flags & BPSR_COMPRESSOR_FEEDBACK)
        bpsr_text_append(out, capacity, " with error feedback");
}
