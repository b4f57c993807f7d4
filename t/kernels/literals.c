#include <stdio.h>

#include "base/util.h"
#include "checks.h"
#include "reference.h"
#include "trial.h"

#define NEGATIVE(magnitude) (0 - (uint64_t)(magnitude))

enum {
    INPUTS_MAX = 20001,
    EVERY_LOOP = 339 /* Elements enough for a block, a lone vector and a tail of any type. */
};

struct literal {
    bpsr_type type;
    bpsr_rule rule;
    uint32_t machine_sizes[3]; /* Ends with 0. */
    uint64_t inputs[4];
    uint64_t result;
};

static const struct literal literals[] = {
    /* Averages whose sums overflow. */
    {BPSR_FLOAT16, BPSR_SUM, {2}, {0x7bff, 0x7bff}, 0x7c00},
    {BPSR_FLOAT16, BPSR_AVG, {2, 1}, {0x7bff, 0x7bff, 0x7bff}, 0x7bff},
    {BPSR_BFLOAT16, BPSR_AVG, {1, 1}, {0xff7f, 0xff7f}, 0xff7f},
    {BPSR_FLOAT32, BPSR_AVG, {2}, {0x7f000000, 0x7f400000}, 0x7f200000},
    {BPSR_FLOAT32, BPSR_AVG, {4}, {0x7f000000, 0x7f000000, 0xff000000, 0xff000000}, 0},
    {BPSR_FLOAT32, BPSR_AVG, {3}, {0x7f7fffff, 0x7f7fffff, 0xff800000}, 0xff800000},
    {BPSR_FLOAT64, BPSR_AVG, {2}, {0x7fe0000000000000, 0x7fe8000000000000}, 0x7fe4000000000000},
    /* 5 / 3 differs from 5 * (1 / 3). */
    {BPSR_FLOAT32, BPSR_AVG, {3}, {0x40a00000, 0, 0}, 0x3fd55555},
    /* 2048 + 1 + 1: one level rounds once, but a partial is rounded too. */
    {BPSR_FLOAT16, BPSR_SUM, {3}, {0x6800, 0x3c00, 0x3c00}, 0x6801},
    {BPSR_FLOAT16, BPSR_SUM, {2, 1}, {0x6800, 0x3c00, 0x3c00}, 0x6800},
    /* Zeros, subnormals and NaN. */
    {BPSR_FLOAT32, BPSR_SUM, {2}, {0x80000000, 0x80000000}, 0x80000000},
    {BPSR_FLOAT32, BPSR_MIN, {2}, {0, 0x80000000}, 0x80000000},
    {BPSR_FLOAT32, BPSR_MAX, {2}, {0x80000000, 0}, 0},
    {BPSR_BFLOAT16, BPSR_SUM, {2}, {1, 2}, 3},
    {BPSR_FLOAT16, BPSR_AVG, {2}, {1, 2}, 2},
    {BPSR_FLOAT16, BPSR_MIN, {2}, {0, 0xfc01}, 0x7e00},
    {BPSR_BFLOAT16, BPSR_MAX, {2}, {0xffff, 0x7f80}, 0x7fc0},
    {BPSR_FLOAT32, BPSR_SUM, {2}, {0x7f800000, 0xff800000}, 0x7fc00000},
    {BPSR_FLOAT64, BPSR_PROD, {2}, {0x7ff0000000000000, 0}, 0x7ff8000000000000},
    /* A single input. */
    {BPSR_FLOAT32, BPSR_AVG, {1}, {0xff800001}, 0xff800001},
    {BPSR_BOOL, BPSR_SUM, {1}, {7}, 7},
    /* Integers. */
    {BPSR_INT32, BPSR_AVG, {2}, {1, 2}, 1},
    {BPSR_INT32, BPSR_AVG, {2}, {NEGATIVE(1), NEGATIVE(2)}, 0xfffffffe},
    {BPSR_UINT8, BPSR_AVG, {2, 1}, {255, 255, 254}, 254},
    {BPSR_INT8, BPSR_AVG, {2}, {0x80, 0x7f}, 0xff},
    {BPSR_INT64, BPSR_AVG, {2}, {0x20000000000001, 0x20000000000002}, 0x20000000000001},
    {BPSR_INT64, BPSR_AVG, {3}, {INT64_MAX, INT64_MAX, INT64_MAX}, INT64_MAX},
    {BPSR_INT64, BPSR_AVG, {3}, {INT64_MIN, INT64_MIN, INT64_MIN + 2}, INT64_MIN},
    {BPSR_INT64, BPSR_AVG, {1, 1}, {INT64_MIN, INT64_MAX}, NEGATIVE(1)},
    {BPSR_INT32, BPSR_SUM, {2}, {INT32_MAX, 1}, 0x80000000},
    {BPSR_INT16, BPSR_PROD, {2}, {0xffff, 0xffff}, 1},
    {BPSR_INT64, BPSR_PROD, {2}, {INT64_MAX, 2}, NEGATIVE(2)},
    {BPSR_INT8, BPSR_MIN, {2}, {0x80, 1}, 0x80},
    {BPSR_UINT8, BPSR_MIN, {2}, {0x80, 1}, 1},
    /* Truth values. */
    {BPSR_BOOL, BPSR_SUM, {2}, {0x80, 0x80}, 1},
    {BPSR_BOOL, BPSR_BAND, {2}, {1, 2}, 1},
    {BPSR_BOOL, BPSR_AVG, {3}, {1, 1, 0}, 0},
    {BPSR_BOOL, BPSR_BXOR, {2}, {1, 2}, 0},
};

static uint64_t value_of_input(const struct trial *trial, uint32_t input, size_t index) {
    (void)index;
    return trial->values[input];
}

bool check_literal_results(const struct bpsr_kernels *kernels) {
    for (size_t i = 0; i < BPSR_COUNT(literals); i++) {
        const struct literal *literal = &literals[i];
        struct trial trial = {
            .kernels = kernels,
            .reduction = {literal->type, literal->rule, 0, literal->machine_sizes, NULL},
            .count = EVERY_LOOP,
            .source = value_of_input,
            .seed = i,
            .values = literal->inputs,
            .expected = &literal->result};
        while (literal->machine_sizes[trial.reduction.machine_count] > 0)
            trial.reduction.machine_count++;
        if (!trial_passes(&trial))
            return false;
    }
    return true;
}

static uint64_t first_value(const struct trial *trial, uint32_t input, size_t index) {
    (void)input;
    return value_of_input(trial, 0, index);
}

static bool average_stays_finite(const struct bpsr_kernels *kernels, const uint32_t *sizes,
                                 uint32_t machines) {
    static const uint64_t largest[][2] = {
        [BPSR_FLOAT16] = {0x7bff, 0xfbff},
        [BPSR_BFLOAT16] = {0x7f7f, 0xff7f},
        [BPSR_FLOAT32] = {0x7f7fffff, 0xff7fffff},
        [BPSR_FLOAT64] = {0x7fefffffffffffff, 0xffefffffffffffff}};
    static uint64_t copies[INPUTS_MAX];

    for (bpsr_type type = BPSR_FLOAT16; type <= BPSR_FLOAT64; type++) {
        struct trial trial = {.kernels = kernels,
                              .reduction = {type, BPSR_AVG, machines, sizes, NULL},
                              .count = 17,
                              .source = first_value,
                              .seed = sizes[0],
                              .values = &largest[type][sizes[0] % 2]};
        for (size_t m = 0, filled = 0; m < machines; m++)
            for (uint32_t i = 0; i < sizes[m]; i++)
                copies[filled++] = *trial.values;
        /* Rounding may cost a few last places, so the value isn't always the largest. */
        uint64_t average = reference_reduce(&trial.reduction, copies);
        if (average > *trial.values || average < *trial.values - 2) {
            fprintf(stderr, "the reference's average of the largest %s is wrong\n",
                    bpsr_type_name(type));
            return false;
        }
        if (!trial_passes(&trial))
            return false;
    }
    return true;
}

bool check_average_of_the_largest(const struct bpsr_kernels *kernels) {
    /* With this many, float32's own rounding pushes a float16 average over. */
    if (!average_stays_finite(kernels, (uint32_t[]){INPUTS_MAX}, 1))
        return false;
    for (uint32_t first = 1; first <= 70; first++)
        if (!average_stays_finite(kernels, &first, 1))
            return false;
    for (uint32_t first = 1; first <= 12; first++)
        for (uint32_t second = 1; second <= 12; second++)
            if (!average_stays_finite(kernels, (uint32_t[]){first, second, second}, 2 + first % 2))
                return false;
    return true;
}
