/* A level runs tile by tile, so that any number of terms needs only a little of the stack. */
#include "ops/level.h"

#include <stdalign.h>

#include "ops/kernels.h"

enum {
    TILE_BYTES = 8192,        /* Of accumulators, which should stay in the first-level cache. */
    RESCUE_TILE_BYTES = 1024, /* Callers' threads sum too, and may have little stack. */
    /* Hardware prefetchers follow only so many streams, and equally aligned inputs compete for
     * the ways of one cache set. */
    PASS_INPUTS_MAX = 8
};

struct tile {
    const struct bpsr_kernels *kernels;
    const struct bpsr_level *level;
    const void *const *inputs;
    size_t start; /* In the inputs. */
    size_t count;
    char *out; /* For the element at start. */
};

struct cursor {
    uint32_t term;
    size_t input;
};

struct scratch {
    alignas(64) char bytes[TILE_BYTES];
};

static void tile_run(struct tile tile);

static uint64_t power_of_two_from(uint64_t least) {
    return least <= 1 ? 1 : UINT64_C(1) << (64 - __builtin_clzll(least - 1));
}

struct bpsr_level bpsr_level_of_machine(bpsr_type type, bpsr_rule rule, uint32_t size) {
    return (struct bpsr_level){.type = type,
                               .rule = rule,
                               .term_count = size,
                               .divisor = power_of_two_from(size),
                               .weight_sum = size};
}

struct bpsr_level bpsr_level_of_result(const struct bpsr_reduction *reduction) {
    struct bpsr_level level = {.type = reduction->type, .rule = reduction->rule};
    for (uint32_t machine = 0; machine < reduction->machine_count; machine++) {
        level.divisor += reduction->machine_sizes[machine];
        level.weight_sum += power_of_two_from(reduction->machine_sizes[machine]);
    }
    if (reduction->machine_count == 1 || reduction->machine_count == level.divisor) {
        level.term_count = (uint32_t)level.divisor;
        level.weight_sum = level.divisor;
    } else {
        level.term_count = reduction->machine_count;
        level.term_sizes = reduction->machine_sizes;
        level.is_made = reduction->is_partial;
    }
    return level;
}

static uint32_t term_size(const struct bpsr_level *level, uint32_t term) {
    return level->term_sizes == NULL ? 1 : level->term_sizes[term];
}

static bool needs_making(const struct bpsr_level *level, uint32_t term) {
    return term_size(level, term) > 1 && level->makes_partials &&
           (level->is_made == NULL || !level->is_made[term]);
}

/* Aims pass at the next terms of one weight. A partial that has to be made goes to *partial. */
static void tile_take_terms(const struct tile *tile, struct cursor *cursor, void *const *partial,
                            struct bpsr_pass *pass) {
    const struct bpsr_level *level = tile->level;
    const void *const *inputs = tile->inputs + cursor->input;
    uint32_t size = term_size(level, cursor->term);
    uint32_t taken = 1;

    if (needs_making(level, cursor->term)) {
        struct bpsr_level machine = bpsr_level_of_machine(level->type, level->rule, size);
        tile_run(
            (struct tile){tile->kernels, &machine, inputs, tile->start, tile->count, *partial});
        pass->inputs = (const void *const *)partial;
        pass->input_start = 0;
        cursor->input += size;
    } else {
        while (taken < PASS_INPUTS_MAX && cursor->term + taken < level->term_count &&
               term_size(level, cursor->term + taken) == size &&
               !needs_making(level, cursor->term + taken))
            taken++;
        pass->inputs = inputs;
        pass->input_start = tile->start;
        cursor->input += taken;
    }
    pass->input_count = taken;
    pass->weight = (double)power_of_two_from(size);
    pass->resume = cursor->term > 0;
    cursor->term += taken;
}

/* Returns how many elements are done; the others need tile_rescue. */
static size_t tile_try(const struct tile *tile) {
    const struct bpsr_level *level = tile->level;
    struct scratch carry, partial_space;
    void *partial = &partial_space;
    struct bpsr_pass pass = {.type = level->type,
                             .rule = level->rule,
                             .carry = &carry,
                             .divisor = (double)level->divisor};
    if (level->divisor == power_of_two_from(level->divisor))
        pass.reciprocal = 1 / pass.divisor;

    size_t done = 0;
    for (struct cursor cursor = {0}; cursor.term < level->term_count;) {
        tile_take_terms(tile, &cursor, &partial, &pass);
        pass.out = cursor.term == level->term_count ? tile->out : NULL;
        done = bpsr_kernels_pass(tile->kernels, &pass, tile->count);
    }
    return done;
}

/* Averages with both plain and scaled weights, so that a tensor full of NaN stays vectorised. */
static void tile_rescue(const struct tile *tile) {
    const struct bpsr_level *level = tile->level;
    alignas(64) char sums[RESCUE_TILE_BYTES], scaled_sums[sizeof sums], partial_space[sizeof sums];
    void *partial = &partial_space;
    struct bpsr_pass pass = {.type = level->type, .rule = BPSR_AVG};
    struct bpsr_rescue rescue = {.type = level->type,
                                 .sums = &sums,
                                 .scaled_sums = &scaled_sums,
                                 .scale = (double)power_of_two_from(level->weight_sum),
                                 .divisor = (double)level->divisor,
                                 .out = tile->out};

    for (struct cursor cursor = {0}; cursor.term < level->term_count;) {
        tile_take_terms(tile, &cursor, &partial, &pass);
        pass.carry = &sums;
        bpsr_kernels_pass(tile->kernels, &pass, tile->count);
        pass.carry = &scaled_sums;
        pass.weight /= rescue.scale;
        bpsr_kernels_pass(tile->kernels, &pass, tile->count);
    }
    bpsr_kernels_rescue(tile->kernels, &rescue, tile->count);
}

static size_t elements_in(const struct bpsr_level *level, size_t accumulator_bytes) {
    return accumulator_bytes / (level->type == BPSR_FLOAT64 ? sizeof(double) : sizeof(float));
}

/* Recurses once, from a level that makes partials into a machine's, which makes none. */
static void tile_run(struct tile tile) {
    size_t done = tile_try(&tile);
    size_t step = elements_in(tile.level, RESCUE_TILE_BYTES);
    for (; done < tile.count; done += step)
        tile_rescue(&(struct tile){tile.kernels, tile.level, tile.inputs, tile.start + done,
                                   tile.count - done < step ? tile.count - done : step,
                                   tile.out + done * bpsr_type_size(tile.level->type)});
}

void bpsr_level_run(const struct bpsr_kernels *kernels, const struct bpsr_level *level, void *out,
                    const void *const *inputs, size_t count) {
    size_t element_bytes = bpsr_type_size(level->type);
    size_t step = elements_in(level, TILE_BYTES);
    for (size_t start = 0; start < count; start += step)
        tile_run((struct tile){.kernels = kernels,
                               .level = level,
                               .inputs = inputs,
                               .start = start,
                               .count = count - start < step ? count - start : step,
                               .out = (char *)out + start * element_bytes});
}
