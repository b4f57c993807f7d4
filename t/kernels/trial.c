#include "trial.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ops/level.h"
#include "reference.h"

enum {
    GUARD_BYTES = 256,
    GUARD = 0xa5
};

struct buffers {
    uint32_t input_count;
    size_t element_bytes;
    unsigned char **blocks; /* One for each input, then one for a separate out. */
    const void **inputs;
    unsigned char *out;
    size_t out_shift;
    uint64_t *wanted;
};

typedef void reducer(const struct trial *trial, const struct buffers *buffers);

static uint64_t mix(uint64_t bits) {
    bits = (bits ^ bits >> 31) * UINT64_C(0x9e3779b97f4a7c15);
    bits = (bits ^ bits >> 29) * UINT64_C(0xd6e8feb86659fd93);
    return bits ^ bits >> 32;
}

uint64_t trial_random(uint64_t seed, uint64_t stream, uint64_t index) {
    return mix(mix(mix(seed + 1) + stream) + index);
}

static void *allocate(size_t bytes) {
    void *memory = malloc(bytes > 0 ? bytes : 1);
    if (memory == NULL)
        abort();
    return memory;
}

/* Inputs end where their blocks do, so that a sanitizer sees a read past them. */
static struct buffers buffers_create(const struct trial *trial) {
    struct buffers buffers = {.element_bytes = reference_type_bytes(trial->reduction.type)};
    for (uint32_t m = 0; m < trial->reduction.machine_count; m++)
        buffers.input_count += trial->reduction.machine_sizes[m];
    buffers.blocks = allocate((buffers.input_count + 1) * sizeof(*buffers.blocks));
    buffers.inputs = allocate((buffers.input_count + 1) * sizeof(*buffers.inputs));
    buffers.wanted = allocate(trial->count * sizeof(*buffers.wanted));

    uint32_t out = trial_random(trial->seed, UINT64_MAX, 0) % 2 ? 0 : buffers.input_count;
    for (uint32_t i = 0; i <= buffers.input_count; i++) {
        size_t shift = trial_random(trial->seed, UINT64_MAX, i + 1) % 64;
        size_t bytes = shift + trial->count * buffers.element_bytes + (i == out ? GUARD_BYTES : 0);
        buffers.blocks[i] = memset(allocate(bytes), GUARD, bytes);
        buffers.inputs[i] = buffers.blocks[i] + shift;
        if (i == out) {
            buffers.out = buffers.blocks[i] + shift;
            buffers.out_shift = shift;
        }
    }
    return buffers;
}

static void buffers_destroy(struct buffers *buffers) {
    for (uint32_t i = 0; i <= buffers->input_count; i++)
        free(buffers->blocks[i]);
    free(buffers->blocks);
    free(buffers->inputs);
    free(buffers->wanted);
}

/* Copying the first bytes of a uint64_t assumes a little-endian processor. */
static void buffers_fill(const struct trial *trial, struct buffers *buffers) {
    size_t bytes = buffers->element_bytes;
    uint64_t *elements = allocate(buffers->input_count * sizeof(*elements));
    for (size_t index = 0; index < trial->count; index++) {
        for (uint32_t i = 0; i < buffers->input_count; i++) {
            elements[i] = trial->source(trial, i, index) & (UINT64_MAX >> (64 - 8 * bytes));
            memcpy((char *)buffers->inputs[i] + index * bytes, &elements[i], bytes);
        }
        buffers->wanted[index] = reference_reduce(&trial->reduction, elements);
    }
    free(elements);
}

static void describe(const struct trial *trial, const struct buffers *buffers) {
    fprintf(stderr, "%s: %s of %s, %u inputs on %u machines, %zu elements, seed %" PRIu64 ": ",
            bpsr_kernels_name(trial->kernels), bpsr_rule_name(trial->reduction.rule),
            bpsr_type_name(trial->reduction.type), buffers->input_count,
            trial->reduction.machine_count, trial->count, trial->seed);
}

static bool buffers_check(const struct trial *trial, const struct buffers *buffers) {
    for (size_t index = 0; index < trial->count; index++) {
        uint64_t got = 0;
        memcpy(&got, buffers->out + index * buffers->element_bytes, buffers->element_bytes);
        uint64_t expected = trial->expected ? *trial->expected : buffers->wanted[index];
        if (got != buffers->wanted[index] || got != expected) {
            describe(trial, buffers);
            fprintf(stderr,
                    "element %zu is %#" PRIx64 ", not %#" PRIx64 " (reference %#" PRIx64 ")\n",
                    index, got, expected, buffers->wanted[index]);
            return false;
        }
    }
    const unsigned char *before = buffers->out - buffers->out_shift;
    const unsigned char *after = buffers->out + trial->count * buffers->element_bytes;
    for (size_t i = 0; i < GUARD_BYTES; i++) {
        if (after[i] != GUARD || (i < buffers->out_shift && before[i] != GUARD)) {
            describe(trial, buffers);
            fprintf(stderr, "a byte outside out was written\n");
            return false;
        }
    }
    return true;
}

static void reduce_at_once(const struct trial *trial, const struct buffers *buffers) {
    bpsr_combine(trial->kernels, &trial->reduction, buffers->out, buffers->inputs, trial->count);
}

/* Each machine's partial replaces its first input. */
static void reduce_in_stages(const struct trial *trial, const struct buffers *buffers) {
    const struct bpsr_reduction *reduction = &trial->reduction;
    const void **partials = allocate(reduction->machine_count * sizeof(*partials));
    const void *const *inputs = buffers->inputs;
    for (uint32_t m = 0; m < reduction->machine_count; m++) {
        uint32_t size = reduction->machine_sizes[m];
        struct bpsr_level machine = bpsr_level_of_machine(reduction->type, reduction->rule, size);
        if (size > 1)
            bpsr_level_run(trial->kernels, &machine, (void *)inputs[0], inputs, trial->count);
        partials[m] = inputs[0];
        inputs += size;
    }
    struct bpsr_level top = bpsr_level_of_result(reduction);
    bpsr_level_run(trial->kernels, &top, buffers->out, partials, trial->count);
    free(partials);
}

static bool trial_run(const struct trial *trial, reducer *reduce) {
    struct buffers buffers = buffers_create(trial);
    buffers_fill(trial, &buffers);
    reduce(trial, &buffers);
    bool passed = buffers_check(trial, &buffers);
    buffers_destroy(&buffers);
    return passed;
}

bool trial_passes(const struct trial *trial) {
    return trial_run(trial, reduce_at_once);
}

bool trial_passes_in_stages(const struct trial *trial) {
    return trial_run(trial, reduce_in_stages);
}
