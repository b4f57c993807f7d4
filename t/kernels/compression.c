/* Every kernel set must compress to the bits of the scalar one, however a tensor is cut into runs.
 * t/system/collectives/test_compressors.py holds those bits to the mathematics. */
#include <stdio.h>
#include <string.h>

#include "base/util.h"
#include "checks.h"
#include "ops/compress.h"
#include "trial.h"

static const char *const texts[] = {
    "fp16",
    "bf16,ef=1",
    "int8,ef=1",
    "onebit",
    "onebit,scaling=0",
    "topk:0.05",
    "topk:3",
    "topk:0.9",
    "randomk:0.1,seed=7",
    "dithering:4",
    "dithering:1000,ef=1",
    "dithering:5,partition=natural,normalize=l2",
};

enum values {
    ORDINARY,
    TINY, /* Subnormal, in float32. */
    FEW,  /* Ties and zeros of both signs. */
    ANY_BITS,
    VALUE_KINDS,
};

struct case_facts {
    struct bpsr_compressor compressor;
    size_t count;
    bpsr_type type;
    enum values values;
    uint64_t seed;
};

/* Exact sizes at odd addresses, so that a sanitizer sees what is out of bounds or aligned. */
struct buffers {
    char *in, *records, *noise, *out;
    float *residual, *velocity, *server_residual;
};

static float value_of(const struct case_facts *facts, uint64_t call, size_t index) {
    uint64_t bits = trial_random(facts->seed, call, index);
    float value = (float)(int32_t)bits * 0x1p-31F;
    if (facts->values == TINY)
        return value * 0x1p-130F;
    return facts->values == FEW ? (float)(int)(value * 2.2F) * (bits >> 63 ? 1.0F : -1.0F) : value;
}

static void fill_noise(char *out, size_t bytes, uint64_t seed, uint64_t stream) {
    for (size_t i = 0; i < bytes; i += sizeof(uint64_t)) {
        uint64_t bits = trial_random(seed, stream, i);
        memcpy(out + i, &bits, bytes - i < sizeof(bits) ? bytes - i : sizeof(bits));
    }
}

static void fill_input(const struct case_facts *facts, char *in, uint64_t call) {
    size_t size = bpsr_type_size(facts->type);
    if (facts->values == ANY_BITS && call == 2) {
        fill_noise(in, facts->count * size, facts->seed, call);
        return;
    }
    for (size_t i = 0; i < facts->count; i++) {
        float value = value_of(facts, call, i);
        double wide = value * (1 + 0x1p-30);
        /* Its high half is a bfloat16, and a finite float16 too. */
        const char *from = size == sizeof(wide) ? (char *)&wide : (char *)(&value + 1) - size;
        memcpy(in + i * size, from, size);
    }
}

static uint64_t digest_of(uint64_t digest, const void *data, size_t bytes) {
    for (size_t i = 0; i < bytes; i += sizeof(uint16_t)) {
        uint16_t bits;
        memcpy(&bits, (const char *)data + i, sizeof(bits));
        digest = (digest ^ bits) * UINT64_C(0x100000001b3) + (digest >> 47);
    }
    return digest;
}

/* A worker's and a server's part in one call. In the third, the other worker sends noise. */
static void exchange(struct bpsr_coding coding, const struct buffers *buffers, bpsr_type type) {
    size_t first = coding.first_record * coding.compressor.record_elements;
    size_t byte = coding.first_record * coding.compressor.record_bytes;
    bool has_state = coding.compressor.flags & BPSR_COMPRESSOR_FEEDBACK;
    char *records = buffers->records + byte;
    coding.residual = has_state ? buffers->residual + first : NULL;
    coding.velocity = has_state ? buffers->velocity + first : NULL;
    coding.stream = 1;
    bpsr_encode(&coding, records, buffers->in + first * bpsr_type_size(type), type);

    const void *inputs[] = {records, coding.call == 3 ? buffers->noise + byte : records};
    coding.residual = has_state ? buffers->server_residual + first : NULL;
    coding.velocity = NULL;
    coding.stream = 0;
    bpsr_recode(&coding, records, inputs, (const float[]){0.25F, 1 / 3.0F}, 2);
    bpsr_decode(&coding, buffers->out + first * bpsr_type_size(type), type, records);
}

static void *allocate(size_t bytes) {
    void *memory = calloc(1, bytes);
    if (memory == NULL)
        abort();
    return memory;
}

/* Of all that three calls write. */
static uint64_t run_case(const struct bpsr_kernels *kernels, const struct case_facts *facts,
                         size_t records_per_run, void *scratch) {
    size_t count = facts->count, whole = facts->compressor.record_elements;
    size_t records = (count + whole - 1) / whole, bytes = records * facts->compressor.record_bytes;
    size_t tensor_bytes = count * bpsr_type_size(facts->type), state_bytes = count * sizeof(float);
    char *memory[] = {allocate(tensor_bytes + 1), allocate(bytes + 1), allocate(bytes + 1),
                      allocate(tensor_bytes + 1)};
    float *state = allocate(3 * state_bytes);
    struct buffers buffers = {memory[0] + 1, memory[1] + 1, memory[2] + 1,    memory[3] + 1,
                              state,         state + count, state + 2 * count};
    fill_noise(buffers.noise, bytes, facts->seed, 0);
    struct bpsr_coding coding = {.kernels = kernels,
                                 .compressor = facts->compressor,
                                 .scratch = scratch,
                                 .name = facts->seed,
                                 .residual_factor = 1.1F,
                                 .velocity_factor = 0.45F,
                                 .momentum = 0.9F};
    uint64_t digest = 0;
    for (coding.call = 1; coding.call <= 3; coding.call++) {
        fill_input(facts, buffers.in, coding.call);
        for (size_t first = 0; first < records; first += records_per_run) {
            size_t left = count - first * whole;
            coding.first_record = first;
            coding.count = left < records_per_run * whole ? left : records_per_run * whole;
            exchange(coding, &buffers, facts->type);
        }
        digest = digest_of(digest, buffers.records, bytes);
        digest = digest_of(digest, buffers.out, tensor_bytes);
    }
    digest = digest_of(digest, state, 3 * state_bytes);
    for (size_t i = 0; i < BPSR_COUNT(memory); i++)
        free(memory[i]);
    free(state);
    return digest;
}

bool check_compression(const struct bpsr_kernels *kernels) {
    static const size_t counts[] = {1, 23, 517, 3701};
    void *scratch = allocate(BPSR_CODING_SCRATCH_BYTES);
    uint64_t seed = 0, all = 0;
    bool passed = true;
    for (size_t t = 0; t < BPSR_COUNT(texts); t++) {
        struct bpsr_compression compression;
        struct bpsr_fault fault;
        if (bpsr_compression_parse(&compression, texts[t], "it", &fault) != 0)
            abort();
        for (size_t c = 0; c < BPSR_COUNT(counts) * VALUE_KINDS; c++) {
            struct case_facts facts = {.count = counts[c / VALUE_KINDS],
                                       .values = (enum values)(c % VALUE_KINDS),
                                       .type = (bpsr_type)(BPSR_FLOAT16 + (t + c + c / 4) % 4),
                                       .seed = ++seed};
            facts.compressor = bpsr_compressor_for(&compression, facts.count);
            uint64_t digest = run_case(kernels, &facts, 1, scratch);
            all = digest_of(all, &digest, sizeof(digest));
            if (digest == run_case(bpsr_kernels_find("scalar"), &facts, facts.count, scratch))
                continue;
            fprintf(stderr, "%s differs on %zu %s values of kind %d\n", texts[t], facts.count,
                    bpsr_type_name(facts.type), facts.values);
            passed = false;
        }
    }
    free(scratch);
    /* Ranks on different architectures must agree too. This is what x86-64 gives. */
    const uint64_t everywhere = UINT64_C(0x69af77b754c581b2);
    if (all != everywhere)
        fprintf(stderr, "the digest of all results has changed, to %#llx\n",
                (unsigned long long)all);
    return passed && all == everywhere;
}
