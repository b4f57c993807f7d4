#include "reference.h"

#include <math.h>

struct format {
    int fraction_bits;
    int bias;
    uint64_t sign;
    uint64_t infinity;
};

struct level {
    bpsr_type type;
    bpsr_rule rule;
    const uint64_t *elements;
    const double *weights; /* NULL: all 1. */
    uint32_t count;
    double divisor;
};

size_t reference_type_bytes(bpsr_type type) {
    if (type == BPSR_FLOAT64 || type == BPSR_INT64)
        return 8;
    if (type == BPSR_FLOAT32 || type == BPSR_INT32)
        return 4;
    return type == BPSR_FLOAT16 || type == BPSR_BFLOAT16 || type == BPSR_INT16 ? 2 : 1;
}

int reference_fraction_bits(bpsr_type type) {
    static const int bits[BPSR_BOOL + 1] = {
        [BPSR_FLOAT16] = 10, [BPSR_BFLOAT16] = 7, [BPSR_FLOAT32] = 23, [BPSR_FLOAT64] = 52};
    return bits[type];
}

static struct format format_of(bpsr_type type) {
    struct format format = {.fraction_bits = reference_fraction_bits(type)};
    format.sign = UINT64_C(1) << (8 * reference_type_bytes(type) - 1);
    format.infinity = format.sign - (UINT64_C(1) << format.fraction_bits);
    format.bias = (int)(format.infinity >> format.fraction_bits) / 2;
    return format;
}

static double decode(struct format format, uint64_t bits) {
    uint64_t magnitude = bits & (format.sign - 1);
    uint64_t hidden = UINT64_C(1) << format.fraction_bits;
    int exponent = (int)(magnitude / hidden);
    double value = magnitude > format.infinity ? NAN : INFINITY;
    if (magnitude < format.infinity)
        value = ldexp((double)(magnitude % hidden + (exponent > 0 ? hidden : 0)),
                      (exponent > 0 ? exponent : 1) - format.bias - format.fraction_bits);
    return bits & format.sign ? -value : value;
}

static uint64_t encode(struct format format, double value) {
    if (isnan(value))
        return format.infinity | (UINT64_C(1) << format.fraction_bits) / 2;
    uint64_t sign = signbit(value) ? format.sign : 0;
    int exponent = value == 0 ? -format.bias : ilogb(value);
    if (exponent > format.bias)
        return sign | format.infinity;
    if (exponent < 1 - format.bias)
        exponent = 1 - format.bias;
    /* The hidden bit, and a carry out of the rounding, add to the exponent's field. */
    uint64_t significand = (uint64_t)rint(ldexp(fabs(value), format.fraction_bits - exponent));
    return sign | (((uint64_t)(exponent + format.bias - 1) << format.fraction_bits) + significand);
}

/* A double is wide enough for one operation on floats to round as if it were done in float. */
static double accumulator(bpsr_type type, double value) {
    return type == BPSR_FLOAT64 ? value : (double)(float)value;
}

static double power_of_two_from(double least) {
    double power = 1;
    while (power < least)
        power *= 2;
    return power;
}

static double float_combine(bpsr_rule rule, double left, double right) {
    if (rule == BPSR_SUM || rule == BPSR_AVG)
        return left + right;
    if (rule == BPSR_PROD)
        return left * right;
    if (isnan(left) || isnan(right))
        return NAN;
    bool left_is_lower = left < right || (left == right && signbit(left));
    return left_is_lower == (rule == BPSR_MIN) ? left : right;
}

static double level_fold(const struct level *level, double scale) {
    struct format format = format_of(level->type);
    double total = 0;
    for (uint32_t i = 0; i < level->count; i++) {
        double term = decode(format, level->elements[i]);
        if (level->rule == BPSR_AVG)
            term =
                accumulator(level->type, term * ((level->weights ? level->weights[i] : 1) / scale));
        total = i == 0 ? term : accumulator(level->type, float_combine(level->rule, total, term));
    }
    return total;
}

static uint64_t level_result(const struct level *level) {
    struct format format = format_of(level->type);
    double total = level_fold(level, 1);
    if (level->rule != BPSR_AVG)
        return encode(format, total);

    bool all_finite = true;
    double weight_sum = 0;
    for (uint32_t i = 0; i < level->count; i++) {
        all_finite = all_finite && (level->elements[i] & format.infinity) != format.infinity;
        weight_sum += level->weights ? level->weights[i] : 1;
    }
    double scale = 1;
    if (!isfinite(total)) {
        scale = power_of_two_from(weight_sum);
        total = level_fold(level, scale);
    }
    uint64_t bits = encode(format, accumulator(level->type, total / level->divisor) * scale);
    return all_finite && (bits & ~format.sign) == format.infinity ? bits - 1 : bits;
}

static uint64_t float_reduce(const struct bpsr_reduction *reduction, const uint64_t *elements,
                             uint32_t count) {
    struct level top = {reduction->type, reduction->rule, elements, NULL, count, count};
    if (reduction->machine_count == 1)
        return level_result(&top);

    static uint64_t partials[REFERENCE_MACHINES_MAX];
    static double weights[REFERENCE_MACHINES_MAX];
    for (uint32_t m = 0; m < reduction->machine_count; m++) {
        uint32_t size = reduction->machine_sizes[m];
        weights[m] = power_of_two_from(size);
        struct level machine = {top.type, top.rule, elements, NULL, size, weights[m]};
        partials[m] = size == 1 ? elements[0] : level_result(&machine);
        elements += size;
    }
    top.elements = partials;
    top.weights = weights;
    top.count = reduction->machine_count;
    return level_result(&top);
}

static uint64_t bool_reduce(bpsr_rule rule, const uint64_t *elements, uint32_t count) {
    uint32_t trues = 0;
    for (uint32_t i = 0; i < count; i++)
        trues += elements[i] != 0;
    if (rule == BPSR_BXOR)
        return trues % 2;
    return rule == BPSR_SUM || rule == BPSR_MAX || rule == BPSR_BOR ? trues > 0 : trues == count;
}

static __int128 integer_combine(bpsr_rule rule, __int128 left, __int128 right) {
    switch (rule) {
    case BPSR_MIN:
        return left < right ? left : right;
    case BPSR_MAX:
        return left > right ? left : right;
    case BPSR_PROD:
        return (__int128)((unsigned __int128)left * (unsigned __int128)right);
    case BPSR_BAND:
        return left & right;
    case BPSR_BOR:
        return left | right;
    case BPSR_BXOR:
        return left ^ right;
    default:
        return left + right;
    }
}

static uint64_t integer_reduce(bpsr_type type, bpsr_rule rule, const uint64_t *elements,
                               uint32_t count) {
    __int128 range = (__int128)1 << (8 * reference_type_bytes(type));
    __int128 total = 0;
    for (uint32_t i = 0; i < count; i++) {
        __int128 value = elements[i];
        if (type != BPSR_UINT8 && value >= range / 2)
            value -= range;
        total = i == 0 ? value : integer_combine(rule, total, value);
    }
    if (rule == BPSR_AVG)
        total = (total < 0 ? total - (count - 1) : total) / count;
    return (uint64_t)(total & (range - 1));
}

uint64_t reference_reduce(const struct bpsr_reduction *reduction, const uint64_t *elements) {
    uint32_t count = 0;
    for (uint32_t m = 0; m < reduction->machine_count; m++)
        count += reduction->machine_sizes[m];
    if (count <= 1)
        return elements[0];
    if (reduction->type == BPSR_BOOL)
        return bool_reduce(reduction->rule, elements, count);
    if (reference_fraction_bits(reduction->type) > 0)
        return float_reduce(reduction, elements, count);
    return integer_reduce(reduction->type, reduction->rule, elements, count);
}
