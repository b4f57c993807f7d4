#include "pattern.h"

#include <string.h>

#include "base/util.h"
#include "random.h"

enum {
    MAX_FACTORS = 4, /* Of at most 3 each: 81 is exact in every type. */
};

static bool is_float(bpsr_type type) {
    return type == BPSR_FLOAT16 || type == BPSR_BFLOAT16 || type == BPSR_FLOAT32 ||
           type == BPSR_FLOAT64;
}

bool pattern_exists(bpsr_type type, bpsr_rule rule) {
    return !is_float(type) || (rule != BPSR_BAND && rule != BPSR_BOR && rule != BPSR_BXOR);
}

/* The type holds every whole number up to this. */
static int64_t exact_limit(bpsr_type type) {
    static const int64_t limits[] = {
        [BPSR_FLOAT16] = 1 << 11,        [BPSR_BFLOAT16] = 1 << 8,
        [BPSR_FLOAT32] = 1 << 24,        [BPSR_FLOAT64] = INT64_C(1) << 53,
        [BPSR_INT8] = INT8_MAX,          [BPSR_UINT8] = UINT8_MAX,
        [BPSR_INT16] = INT16_MAX,        [BPSR_INT32] = INT32_MAX,
        [BPSR_INT64] = INT64_C(1) << 61, [BPSR_BOOL] = 1,
    };
    return limits[type];
}

/* A number of at most this magnitude, which is negative only if the type allows. */
static int64_t draw(bpsr_type type, uint64_t random, int64_t magnitude) {
    int64_t least = type == BPSR_UINT8 || type == BPSR_BOOL ? 0 : -magnitude;
    return least + (int64_t)(random % (uint64_t)(magnitude - least + 1));
}

/* Booleans have only "any", "all" and parity. */
static bpsr_rule effective_rule(const struct pattern_spec *spec) {
    if (spec->type != BPSR_BOOL || spec->rule == BPSR_BXOR)
        return spec->rule;
    bool any = spec->rule == BPSR_SUM || spec->rule == BPSR_MAX || spec->rule == BPSR_BOR;
    return any ? BPSR_BOR : BPSR_BAND;
}

/* Where too many ranks would overflow the type, or make every result the same, they take turns
 * from element to element, and the rest give the rule's identity. */
static int64_t input_value(const struct pattern_spec *spec, int element, int rank) {
    uint64_t element_key = random_at(spec->seed, (uint64_t)element);
    uint64_t random = random_at(element_key, (uint64_t)rank);
    int64_t turn = (int64_t)((element_key % (uint64_t)spec->size + (uint64_t)rank) % spec->size);
    int64_t limit = exact_limit(spec->type);
    if (spec->root != PATTERN_COMBINED)
        return draw(spec->type, random, limit);

    switch (effective_rule(spec)) {
    case BPSR_SUM:
    case BPSR_AVG: {
        /* The other half of the range is for making a sum divisible. */
        int64_t terms = bpsr_min(spec->size, limit / 8);
        return turn < terms ? draw(spec->type, random, limit / 2 / terms) : 0;
    }
    case BPSR_PROD: {
        int64_t factor = draw(spec->type, random, 3);
        return turn < MAX_FACTORS && factor != 0 ? factor : 1;
    }
    case BPSR_BAND:
        return turn < 2 ? draw(spec->type, random, limit) : spec->type == BPSR_BOOL ? 1 : -1;
    case BPSR_BOR:
        return turn < 2 ? draw(spec->type, random, limit) : 0;
    default:
        return draw(spec->type, random, limit);
    }
}

static int64_t apply(bpsr_rule rule, int64_t a, int64_t b) {
    switch (rule) {
    case BPSR_MIN:
        return bpsr_min(a, b);
    case BPSR_MAX:
        return bpsr_max(a, b);
    case BPSR_PROD:
        return a * b;
    case BPSR_BAND:
        return a & b;
    case BPSR_BOR:
        return a | b;
    case BPSR_BXOR:
        return a ^ b;
    default:
        return a + b;
    }
}

struct element {
    int64_t input, result;
};

static struct element element_values(const struct pattern_spec *spec, int element) {
    int64_t input = input_value(spec, element, spec->rank);
    if (spec->root != PATTERN_COMBINED)
        return (struct element){input, input_value(spec, element, spec->root)};

    bpsr_rule rule = effective_rule(spec);
    int64_t total = input_value(spec, element, 0);
    for (int rank = 1; rank < spec->size; rank++)
        total = apply(rule, total, input_value(spec, element, rank));
    if (rule != BPSR_AVG)
        return (struct element){input, total};

    int64_t quotient = total / spec->size, remainder = total % spec->size;
    if (!is_float(spec->type))
        return (struct element){input, quotient - (remainder < 0)};
    /* One rank takes the remainder away, so that the division doesn't round. */
    return (struct element){input - (element % spec->size == spec->rank ? remainder : 0), quotient};
}

static uint32_t float32_bits(int64_t value) {
    float number = (float)value;
    uint32_t bits;
    memcpy(&bits, &number, sizeof bits);
    return bits;
}

/* value is exact in the type, so narrowing a float only drops zeros. */
static uint64_t encode(bpsr_type type, int64_t value) {
    if (type == BPSR_FLOAT64) {
        double number = (double)value;
        uint64_t bits;
        memcpy(&bits, &number, sizeof bits);
        return bits;
    }
    if (!is_float(type) || value == 0)
        return (uint64_t)value;
    uint32_t bits = float32_bits(value);
    if (type == BPSR_FLOAT16)
        return (bits >> 16 & 0x8000) | (((bits & 0x7fffffff) >> 13) - ((127 - 15) << 10));
    return type == BPSR_BFLOAT16 ? bits >> 16 : bits;
}

static void store(unsigned char *out, size_t bytes, uint64_t bits) {
    size_t skipped = __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__ ? sizeof bits - bytes : 0;
    memcpy(out, (const unsigned char *)&bits + skipped, bytes);
}

void pattern_init(struct pattern *pattern, const struct pattern_spec *spec) {
    size_t bytes = bpsr_type_size(spec->type), period_bytes = PATTERN_PERIOD * bytes;
    pattern->spec = *spec;
    pattern->element_bytes = bytes;
    for (int i = 0; i < PATTERN_PERIOD; i++) {
        struct element element = element_values(spec, i);
        store(pattern->input + i * bytes, bytes, encode(spec->type, element.input));
        store(pattern->result + i * bytes, bytes, encode(spec->type, element.result));
    }
    memcpy(pattern->input + period_bytes, pattern->input, period_bytes);
    memcpy(pattern->result + period_bytes, pattern->result, period_bytes);
}

/* The period that starts at element first: where it is in the tensor and in the pattern. */
struct stretch {
    size_t offset, rotation, bytes;
};

static struct stretch stretch_at(const struct pattern *pattern, uint64_t stamp, size_t first,
                                 size_t count) {
    size_t rotation = (random_at(0, first) % PATTERN_PERIOD + stamp) % PATTERN_PERIOD;
    size_t length = count - first < PATTERN_PERIOD ? count - first : PATTERN_PERIOD;
    size_t bytes = pattern->element_bytes;
    return (struct stretch){first * bytes, rotation * bytes, length * bytes};
}

void pattern_fill(const struct pattern *pattern, uint64_t stamp, void *input, size_t count) {
    for (size_t first = 0; first < count; first += PATTERN_PERIOD) {
        struct stretch stretch = stretch_at(pattern, stamp, first, count);
        memcpy((unsigned char *)input + stretch.offset, pattern->input + stretch.rotation,
               stretch.bytes);
    }
}

int64_t pattern_count_wrong(const struct pattern *pattern, uint64_t stamp, const void *result,
                            size_t count) {
    int64_t wrong = 0;
    for (size_t first = 0; first < count; first += PATTERN_PERIOD) {
        struct stretch stretch = stretch_at(pattern, stamp, first, count);
        const unsigned char *got = (const unsigned char *)result + stretch.offset;
        const unsigned char *expected = pattern->result + stretch.rotation;
        if (memcmp(got, expected, stretch.bytes) == 0)
            continue;
        for (size_t at = 0; at < stretch.bytes; at += pattern->element_bytes)
            wrong += memcmp(got + at, expected + at, pattern->element_bytes) != 0;
    }
    return wrong;
}
