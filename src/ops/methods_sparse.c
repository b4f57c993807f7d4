/* The methods that send a few elements whole. */
#include <math.h>

#include "base/util.h"
#include "ops/methods.h"

/* A short record keeps its share. */
static size_t kept_in(const struct bpsr_record *record) {
    const struct bpsr_compressor *compressor = &record->coding->compressor;
    size_t kept = compressor->k * record->count / compressor->record_elements;
    return kept > 0 ? kept : 1;
}

static void add_value(const struct bpsr_record *record, float *sums, size_t index, float term) {
    if (index < record->count)
        sums[index] += term;
}

/* Fills sums with NaN if one of the values that start the record isn't finite. */
static bool spreads_nan(const struct bpsr_record *record, float *sums, const char *in,
                        size_t kept) {
    for (size_t i = 0; i < kept; i++) {
        if (bpsr_is_finite(bpsr_float_at(in + i * sizeof(float))))
            continue;
        for (size_t at = 0; at < record->count; at++)
            sums[at] = NAN;
        return true;
    }
    return false;
}

/* The largest magnitude that at least rank values reach, or 0. It is found bit by bit, which no
 * input can slow down, and only as far as last_bit. */
static uint32_t magnitude_of_rank(const struct bpsr_record *record, const float *values,
                                  size_t count, size_t rank, uint32_t last_bit) {
    uint32_t found = 0;
    for (uint32_t bit = 1U << 30; bit >= last_bit; bit /= 2)
        if (record->kernels->count_from(values, found | bit, count) >= rank)
            found |= bit;
    return found;
}

/* A magnitude above 0 that lets through the kept largest and few others. Among the maxima of
 * several times as many groups, kept different elements reach the kept-th largest. */
static uint32_t sieve_for(const struct bpsr_record *record, const float *values, size_t kept) {
    /* An odd number of vectors, so that a matrix's columns seldom line up with the groups. */
    size_t groups = (4 * kept / 16 + 4) * 16 + 8;
    if (2 * groups > record->count)
        return 1;
    float *maxima = record->work[0];
    memcpy(maxima, values, groups * sizeof(float));
    for (size_t at = groups; at < record->count; at += groups)
        record->kernels->keep_larger(
            maxima, values + at, (size_t)bpsr_min((int64_t)groups, (int64_t)(record->count - at)));
    uint32_t bound = magnitude_of_rank(record, maxima, groups, kept, 1U << 14);
    return bound > 0 ? bound : 1;
}

static bool topk_encode(const struct bpsr_record *record, char *out, float *values) {
    size_t kept = kept_in(record);
    uint32_t sieve = sieve_for(record, values, kept), *indices = record->work[0];
    size_t count = record->kernels->list_from(indices, values, sieve, 0, record->count);
    float *candidates = record->work[1];
    for (size_t i = 0; i < count; i++)
        candidates[i] = values[indices[i]];
    if (record->kernels->count_from(candidates, BPSR_INFINITE_MAGNITUDE, count) > 0)
        return false;

    uint32_t least = magnitude_of_rank(record, candidates, count, kept, 1);
    size_t ties = kept - record->kernels->count_from(candidates, least + 1, count);
    char *index_out = out + record->coding->compressor.k * sizeof(float);
    for (size_t i = 0; i < count; i++) {
        uint32_t magnitude = bpsr_magnitude_of(candidates[i]);
        if (magnitude < least || (magnitude == least && ties == 0))
            continue;
        ties -= magnitude == least;
        uint16_t index = (uint16_t)indices[i];
        memcpy(out, &candidates[i], sizeof(float));
        memcpy(index_out, &index, sizeof(index));
        out += sizeof(float);
        index_out += sizeof(index);
    }
    return true;
}

static void topk_add(const struct bpsr_record *record, float *sums, float weight, const char *in) {
    size_t kept = kept_in(record);
    if (spreads_nan(record, sums, in, kept))
        return;
    const char *indices = in + record->coding->compressor.k * sizeof(float);
    for (size_t i = 0; i < kept; i++) {
        uint16_t index;
        memcpy(&index, indices + i * sizeof(index), sizeof(index));
        add_value(record, sums, index, weight * bpsr_float_at(in + i * sizeof(float)));
    }
}

const struct bpsr_method_calls bpsr_method_topk = {topk_encode, NULL, topk_add};

/* A walk round the record that visits no element twice. Each call draws its own: taking elements
 * in turn would delay all by the same period, and training would oscillate and diverge. */
struct walk {
    size_t index, stride, count;
};

static struct walk walk_of(const struct bpsr_record *record) {
    uint64_t salt = bpsr_record_salt(record), count = record->count;
    uint64_t stride = (salt >> 32) % count;
    while (!bpsr_are_coprime(stride, count))
        stride++;
    return (struct walk){(uint32_t)salt % count, stride, count};
}

static size_t walk_on(struct walk *walk) {
    size_t index = walk->index, next = index + walk->stride;
    walk->index = next < walk->count ? next : next - walk->count;
    return index;
}

static bool randomk_encode(const struct bpsr_record *record, char *out, float *values) {
    if (!bpsr_is_finite(bpsr_largest_of(record, values)))
        return false;
    size_t kept = kept_in(record);
    struct walk walk = walk_of(record);
    for (size_t i = 0; i < kept; i++)
        memcpy(out + i * sizeof(float), &values[walk_on(&walk)], sizeof(float));
    return true;
}

static void randomk_add(const struct bpsr_record *record, float *sums, float weight,
                        const char *in) {
    size_t kept = kept_in(record);
    if (spreads_nan(record, sums, in, kept))
        return;
    struct walk walk = walk_of(record);
    for (size_t i = 0; i < kept; i++)
        add_value(record, sums, walk_on(&walk), weight * bpsr_float_at(in + i * sizeof(float)));
}

const struct bpsr_method_calls bpsr_method_randomk = {randomk_encode, NULL, randomk_add};
