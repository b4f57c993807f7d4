#include <stdlib.h>
#include <string.h>

#include "random.h"
#include "workloads.h"

/* One kernel set's run through a worker's and a server's work, with all that it writes. */
struct coder {
    struct bpsr_coding coding;
    unsigned char *records, *answers, *output;
    float *residual, *server_residual;
    size_t record_bytes, output_bytes;
};

enum stage {
    ENCODE,
    RECODE,
    DECODE,
    STAGES,
};

static struct coder coder_create(const struct tensor *tensor, const struct bpsr_kernels *kernels) {
    const struct bench *bench = tensor->bench;
    struct bpsr_compressor compressor =
        bpsr_compressor_for(&bench->options->compression, tensor->count);
    size_t records = (tensor->count + compressor.record_elements - 1) / compressor.record_elements;
    struct coder coder = {
        .coding = {.kernels = kernels,
                   .compressor = compressor,
                   .scratch = bench_allocate(bench, 1, BPSR_CODING_SCRATCH_BYTES),
                   .count = tensor->count,
                   .residual_factor = 1},
        .records = bench_allocate(bench, records, compressor.record_bytes),
        .answers = bench_allocate(bench, records, compressor.record_bytes),
        .output = bench_allocate(bench, tensor->count, tensor->pattern->element_bytes),
        .record_bytes = records * compressor.record_bytes,
        .output_bytes = tensor->count * tensor->pattern->element_bytes,
    };
    if (compressor.flags & BPSR_COMPRESSOR_FEEDBACK) {
        coder.residual = bench_allocate(bench, tensor->count, sizeof(float));
        coder.server_residual = bench_allocate(bench, tensor->count, sizeof(float));
    }
    return coder;
}

static void coder_destroy(struct coder *coder) {
    free(coder->coding.scratch);
    free(coder->records);
    free(coder->answers);
    free(coder->output);
    free(coder->residual);
    free(coder->server_residual);
}

static void coder_run(struct coder *coder, enum stage stage, const struct tensor *tensor) {
    struct bpsr_coding *coding = &coder->coding;
    if (stage == ENCODE) {
        coding->call++;
        coding->residual = coder->residual;
        bpsr_encode(coding, coder->records, tensor->input, tensor->pattern->spec.type);
    } else if (stage == RECODE) {
        uint32_t count = (uint32_t)tensor->bench->options->input_count;
        const void *inputs[MAX_INPUTS];
        float weights[MAX_INPUTS];
        for (uint32_t i = 0; i < count; i++) {
            inputs[i] = coder->records;
            weights[i] = 1 / (float)count;
        }
        coding->residual = coder->server_residual;
        bpsr_recode(coding, coder->answers, inputs, weights, count);
    } else {
        bpsr_decode(coding, coder->output, tensor->pattern->spec.type, coder->answers);
    }
}

/* A pattern's few whole numbers would be mostly ties. These have a bell's shape. */
static void fill_like_gradients(const struct tensor *tensor, struct bpsr_coding coding) {
    uint64_t key = random_at((uint64_t)tensor->bench->options->seed, tensor->bench->fills++);
    float *values = bench_allocate(tensor->bench, tensor->count, sizeof *values);
    for (size_t i = 0; i < tensor->count; i++) {
        uint64_t bits = random_at(key, i);
        values[i] = (float)(int32_t)bits * (float)(int32_t)(bits >> 32) * 0x1p-62F;
    }
    /* This method's records are the floats themselves, so decoding only converts them. */
    const struct bpsr_compression identity = {.method = BPSR_METHOD_FLOAT32};
    coding.compressor = bpsr_compressor_for(&identity, tensor->count);
    bpsr_decode(&coding, tensor->input, tensor->pattern->spec.type, values);
    free(values);
}

static int64_t count_wrong(const struct tensor *tensor, struct coder *timed,
                           const struct coder *scalar) {
    struct bench *bench = tensor->bench;
    size_t size = tensor->pattern->element_bytes;
    int64_t wrong = 0;
    tensor_spoil(tensor, timed->output);
    for (size_t at = 0; at < timed->output_bytes; at += size)
        wrong += memcmp(timed->output + at, scalar->output + at, size) != 0;
    bench->own_wrong += wrong;
    return wrong;
}

void run_codecs(struct bench *bench, const struct pattern *pattern, struct report *report) {
    const struct options *options = bench->options;
    struct tensor tensor = tensor_create(bench, pattern, options->max_bytes);
    struct coder timed = coder_create(&tensor, options->kernels);
    struct coder scalar = coder_create(&tensor, bpsr_kernels_find("scalar"));
    struct row rows[STAGES] = {row_create("encode", &tensor), row_create("recode", &tensor),
                               row_create("decode", &tensor)};
    for (int64_t i = -options->warm_ups; i < options->iterations; i++) {
        fill_like_gradients(&tensor, timed.coding);
        int64_t times_ns[STAGES];
        for (enum stage stage = ENCODE; stage < STAGES; stage++) {
            int64_t start_ns = bench_start(bench);
            coder_run(&timed, stage, &tensor);
            times_ns[stage] = bench_stop(bench, now_ns() - start_ns);
            coder_run(&scalar, stage, &tensor);
        }
        for (enum stage stage = ENCODE; stage < STAGES; stage++)
            row_add(&rows[stage], i, times_ns[stage],
                    stage == DECODE ? count_wrong(&tensor, &timed, &scalar) : 0);
    }
    for (enum stage stage = ENCODE; stage < STAGES; stage++) {
        rows[stage].bus_factor = (double)timed.record_bytes / (double)timed.output_bytes;
        report_row(report, &rows[stage]);
    }
    coder_destroy(&timed);
    coder_destroy(&scalar);
    tensor_destroy(&tensor);
}
