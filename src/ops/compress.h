/* Compresses gradients. Pure functions: any thread, no allocation, no I/O.
 *
 * A compressed tensor is an array of records of one size, each of which stands for the same number
 * of elements; the last may stand for fewer, and is padded. A record depends only on its own
 * elements, their state and its salt, so the bits depend on neither the split into pieces nor the
 * kernel set. Arithmetic is in float32. bpsr-compression(7) gives the mathematics. */
#ifndef BPSR_OPS_COMPRESS_H
#define BPSR_OPS_COMPRESS_H

#include "base/error.h"
#include "ops/reduce.h"

enum {
    BPSR_MAX_RECORD_BYTES = 1024,
    BPSR_MAX_RECORD_ELEMENTS = 65536,
    /* Of the scratch that each call below needs. */
    BPSR_CODING_SCRATCH_BYTES = 16 * BPSR_MAX_RECORD_ELEMENTS,
};

enum bpsr_method {
    BPSR_METHOD_NONE,
    BPSR_METHOD_FLOAT32, /* For a tensor that has momentum, but is not to be compressed. */
    BPSR_METHOD_FLOAT16,
    BPSR_METHOD_BFLOAT16,
    BPSR_METHOD_INT8,
    BPSR_METHOD_ONEBIT,
    BPSR_METHOD_TOPK,
    BPSR_METHOD_RANDOMK,
    BPSR_METHOD_DITHERING,
};

enum bpsr_compressor_flag {
    BPSR_COMPRESSOR_FEEDBACK = 1,
    BPSR_COMPRESSOR_UNSCALED = 2, /* onebit. */
    BPSR_COMPRESSOR_NATURAL = 4,  /* dithering's levels. */
    BPSR_COMPRESSOR_L2 = 8,       /* dithering's norm. */
};

/* What a user has asked for. */
struct bpsr_compression {
    enum bpsr_method method;
    uint32_t flags, seed;
    double k;
};

/* Reads text such as "onebit" or "topk:0.01,ef=0". what names its source, for the sentence.
 * Returns 0 or BPSR_ERR_ARGUMENT. */
int bpsr_compression_parse(struct bpsr_compression *compression, const char *text, const char *what,
                           struct bpsr_fault *fault);

/* Static text, as people type it, for a method that bpsr_compression_parse gave. */
const char *bpsr_method_name(enum bpsr_method method);

/* A compression, fitted to one tensor. As it lies on the wire. Zeroed, it is none. */
struct bpsr_compressor {
    uint8_t method, flags;
    uint16_t record_bytes; /* A power of two, from 8 up. */
    uint32_t record_elements;
    uint32_t k; /* Elements kept in a record, or dithering's levels. */
    uint32_t seed;
};

struct bpsr_compressor bpsr_compressor_for(const struct bpsr_compression *compression,
                                           uint64_t count);

/* For one that a peer sent: whether the calls below are safe with it, whatever the records hold.
 * None is valid, but has no records to make those calls on. */
bool bpsr_compressor_is_valid(const struct bpsr_compressor *compressor);

/* Such as "onebit with error feedback". Any two that differ give different text. */
void bpsr_compressor_format(const struct bpsr_compressor *compressor, char *out, size_t capacity);

/* A run of records. Buffers of tensors and of records need no alignment. */
struct bpsr_coding {
    const struct bpsr_kernels *kernels;
    struct bpsr_compressor compressor;
    void *scratch;         /* Aligned for floats. */
    size_t count;          /* Of elements. Only a tensor's last record is short. */
    uint64_t first_record; /* In the tensor. */
    /* Random choices are a function of these, the compressor's seed and the record's number. */
    uint64_t name, call; /* The low half of the name's hash, and its call count, from 1. */
    uint32_t stream;     /* 0 at a server; at a worker, 1 more than a rank's number. */

    /* For each element; NULL for none. A record whose input or result isn't finite decodes as not
     * finite, and its part of both only changes units: the residual by residual_factor, and the
     * velocity by velocity_factor / momentum. */
    float *residual, *velocity;
    float residual_factor; /* p = x + residual_factor * residual; residual = p - decoded. */
    float velocity_factor; /* velocity = velocity_factor * velocity + x, */
    float momentum;        /* and then x + momentum * velocity takes x's place. */
};

/* type is a floating-point one. */
void bpsr_encode(const struct bpsr_coding *coding, void *records, const void *in, bpsr_type type);
void bpsr_decode(const struct bpsr_coding *coding, void *out, bpsr_type type, const void *records);

/* Encodes the sum, from left to right, of each decoded input times its weight. records may be
 * inputs[0]. There is no velocity. */
void bpsr_recode(const struct bpsr_coding *coding, void *records, const void *const *inputs,
                 const float *weights, uint32_t input_count);

#endif
