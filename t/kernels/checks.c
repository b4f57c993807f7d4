#include "checks.h"

#include "base/util.h"
#include "reference.h"
#include "trial.h"

enum layout {
    ONE_MACHINE,
    ONE_INPUT_EACH,
    UNEVEN,
    LAYOUT_COUNT
};

static uint64_t sign_of(bpsr_type type) {
    return UINT64_C(1) << (8 * reference_type_bytes(type) - 1);
}

static uint64_t any_bits(const struct trial *trial, uint32_t input, size_t index) {
    return trial_random(trial->seed, input, index);
}

/* Floats of either sign near 1, whose sums show any change of order; small integers. */
static uint64_t ordinary(const struct trial *trial, uint32_t input, size_t index) {
    uint64_t bits = any_bits(trial, input, index);
    uint64_t sign = sign_of(trial->reduction.type);
    int fraction_bits = reference_fraction_bits(trial->reduction.type);
    if (fraction_bits == 0)
        return (bits % 32 - 16) | (index % 2);
    uint64_t unit = UINT64_C(1) << fraction_bits;
    return (bits & sign) | (sign / 2 - 4 * unit + bits % (6 * unit));
}

static uint64_t special(const struct trial *trial, uint32_t input, size_t index) {
    uint64_t bits = any_bits(trial, input, index);
    uint64_t sign = sign_of(trial->reduction.type);
    uint64_t unit = UINT64_C(1) << reference_fraction_bits(trial->reduction.type);
    uint64_t infinity = sign - unit;
    /* For integers, whose unit is 1, these come out as the extremes and their neighbours. */
    const uint64_t magnitudes[] = {0,
                                   1,
                                   unit - 1,
                                   unit,
                                   infinity - 1,
                                   infinity - 2,
                                   infinity,
                                   infinity + 1,
                                   infinity + unit / 2,
                                   infinity + bits % unit,
                                   sign - 1};
    /* Some elements draw on only the first few, or NaN would hide everything else. */
    size_t choices = 1 + trial_random(trial->seed, index, 0) % BPSR_COUNT(magnitudes);
    return (bits & sign) | magnitudes[(bits >> 20) % choices];
}

/* By element: subnormal and tiny, near the top of the range, or ordinary with rare specials. */
static uint64_t extreme(const struct trial *trial, uint32_t input, size_t index) {
    uint64_t bits = any_bits(trial, input, index);
    uint64_t sign = sign_of(trial->reduction.type);
    uint64_t unit = UINT64_C(1) << reference_fraction_bits(trial->reduction.type);
    switch (trial_random(trial->seed, index, 1) % 4) {
    case 0:
        return (bits & sign) | bits % (2 * unit);
    case 1:
        return (bits & sign) | (sign - unit - 1 - bits % (2 * unit));
    case 2:
        return (index % 2 ? sign : 0) | (sign - unit - 1 - bits % 4);
    default:
        return bits % 64 == 0 ? special(trial, input, index) : ordinary(trial, input, index);
    }
}

/* An average is rescued from the middle of a tile, after the start has overwritten inputs[0]. */
static uint64_t rarely_extreme(const struct trial *trial, uint32_t input, size_t index) {
    bool rare = trial_random(trial->seed, index, 2) % 300 == 0;
    return rare ? extreme(trial, input, index) : ordinary(trial, input, index);
}

static trial_source *const sources[] = {any_bits, ordinary, special, extreme, rarely_extreme};

static struct bpsr_reduction lay_out(enum layout layout, uint32_t inputs, uint64_t seed) {
    static uint32_t sizes[REFERENCE_MACHINES_MAX];
    uint32_t machines = 0;
    for (; inputs > 0; inputs -= sizes[machines++]) {
        uint64_t bits = trial_random(seed, machines, 3);
        uint32_t uneven = 1 + (uint32_t)((bits >> 8) % (bits % 2 ? 2 : 11));
        uint32_t size = layout == ONE_MACHINE ? inputs : layout == UNEVEN ? uneven : 1;
        sizes[machines] = size < inputs ? size : inputs;
    }
    return (struct bpsr_reduction){.machine_count = machines, .machine_sizes = sizes};
}

/* Runs each type up to last_type with each of its rules. A trial with no source gets any. */
static bool each_pairing_passes(struct trial trial, bpsr_type last_type,
                                bool (*passes)(const struct trial *)) {
    bool any_source = trial.source == NULL;
    for (bpsr_type type = BPSR_FLOAT16; type <= last_type; type++) {
        bpsr_rule last_rule = reference_fraction_bits(type) > 0 ? BPSR_PROD : BPSR_BXOR;
        for (bpsr_rule rule = BPSR_SUM; rule <= last_rule; rule++) {
            trial.reduction.type = type;
            trial.reduction.rule = rule;
            trial.seed = trial_random(trial.seed, type, rule);
            if (any_source)
                trial.source = sources[trial.seed % BPSR_COUNT(sources)];
            if (!passes(&trial))
                return false;
        }
    }
    return true;
}

static bool check_kinds_of_value(const struct bpsr_kernels *kernels) {
    static const uint32_t input_counts[] = {2, 3, 4, 11};
    struct trial trial = {.kernels = kernels, .count = 339};
    for (size_t source = 0; source < BPSR_COUNT(sources); source++) {
        for (size_t i = 0; i < BPSR_COUNT(input_counts) * LAYOUT_COUNT; i++, trial.seed++) {
            trial.source = sources[source];
            trial.reduction = lay_out(i % LAYOUT_COUNT, input_counts[i / LAYOUT_COUNT], trial.seed);
            if (!each_pairing_passes(trial, BPSR_BOOL, trial_passes))
                return false;
        }
    }
    return true;
}

static bool check_1_to_70_inputs(const struct bpsr_kernels *kernels) {
    for (uint32_t inputs = 1; inputs <= 70; inputs++) {
        struct trial trial = {.kernels = kernels, .count = 83, .seed = inputs};
        trial.reduction = lay_out(inputs % LAYOUT_COUNT, inputs, inputs);
        if (!each_pairing_passes(trial, BPSR_BOOL, trial_passes))
            return false;
    }
    return true;
}

static bool check_short_counts(const struct bpsr_kernels *kernels) {
    for (size_t count = 0; count <= 260; count += count < 70 || count >= 250 ? 1 : 9) {
        struct trial trial = {.kernels = kernels, .count = count, .seed = count};
        trial.reduction = lay_out(count % LAYOUT_COUNT, 3, count);
        if (!each_pairing_passes(trial, BPSR_BOOL, trial_passes))
            return false;
    }
    return true;
}

static bool check_several_tiles(const struct bpsr_kernels *kernels) {
    for (enum layout layout = ONE_INPUT_EACH; layout <= UNEVEN; layout++) {
        struct trial trial = {.kernels = kernels, .count = 4203, .source = rarely_extreme};
        trial.reduction = lay_out(layout, 19, 1);
        trial.seed = layout;
        if (!each_pairing_passes(trial, BPSR_FLOAT64, trial_passes))
            return false;
    }
    return true;
}

static bool check_thousands_of_inputs(const struct bpsr_kernels *kernels) {
    for (enum layout layout = ONE_INPUT_EACH; layout <= UNEVEN; layout++) {
        struct trial trial = {.kernels = kernels, .count = 17, .seed = layout};
        trial.reduction = lay_out(layout, 2051, 1);
        if (!each_pairing_passes(trial, BPSR_BOOL, trial_passes))
            return false;
    }
    return true;
}

static bool check_levels_run_apart(const struct bpsr_kernels *kernels) {
    for (uint32_t inputs = 12; inputs <= 40; inputs += 2) {
        struct trial trial = {.kernels = kernels, .count = 83, .seed = inputs};
        trial.reduction = lay_out(UNEVEN, inputs, inputs);
        if (!each_pairing_passes(trial, BPSR_FLOAT64, trial_passes_in_stages))
            return false;
    }
    return true;
}

static uint64_t pattern_and_any(const struct trial *trial, uint32_t input, size_t index) {
    return input == 0 ? index : any_bits(trial, input, index);
}

/* Their sums and averages are ties, in every binade. */
static uint64_t pattern_and_next(const struct trial *trial, uint32_t input, size_t index) {
    (void)trial;
    return index + input;
}

static bool check_all_16_bit_patterns(const struct bpsr_kernels *kernels) {
    struct trial trial = {.kernels = kernels, .reduction = lay_out(ONE_INPUT_EACH, 2, 0)};
    trial.count = (size_t)1 << 16;
    trial.source = pattern_and_any;
    if (!each_pairing_passes(trial, BPSR_BFLOAT16, trial_passes))
        return false;
    trial.source = pattern_and_next;
    return each_pairing_passes(trial, BPSR_BFLOAT16, trial_passes);
}

const struct check checks[CHECK_COUNT] = {
    {"literal results", check_literal_results},
    {"average of the largest value", check_average_of_the_largest},
    {"kinds of value", check_kinds_of_value},
    {"1 to 70 inputs", check_1_to_70_inputs},
    {"short counts", check_short_counts},
    {"several tiles", check_several_tiles},
    {"thousands of inputs", check_thousands_of_inputs},
    {"levels run apart", check_levels_run_apart},
    {"all 16-bit patterns", check_all_16_bit_patterns},
    {"compression", check_compression},
};
