#include <stdlib.h>
#include <string.h>

#include "ops/reduce.h"
#include "workloads.h"

/* One process's stand-in for the ranks of a reduction. */
struct inputs {
    uint32_t count;
    struct pattern *patterns;
    void **buffers; /* The first is the tensor's input. */
};

static struct inputs inputs_create(struct bench *bench, struct pattern_spec spec) {
    struct inputs inputs = {.count = (uint32_t)bench->options->input_count};
    inputs.patterns = bench_allocate(bench, inputs.count, sizeof *inputs.patterns);
    inputs.buffers = bench_allocate(bench, inputs.count, sizeof *inputs.buffers);
    spec.size = (int)inputs.count;
    for (spec.rank = 0; spec.rank < spec.size; spec.rank++)
        pattern_init(&inputs.patterns[spec.rank], &spec);
    return inputs;
}

static int64_t time_kernel(const struct tensor *tensor, const struct inputs *inputs) {
    const struct bench *bench = tensor->bench;
    const struct pattern_spec *spec = &tensor->pattern->spec;
    const struct bpsr_reduction reduction = {spec->type, spec->rule, 1, &inputs->count, NULL};
    int64_t start_ns = bench_start(bench);
    bpsr_combine(bench->options->kernels, &reduction, tensor->output,
                 (const void *const *)inputs->buffers, tensor->count);
    return bench_stop(bench, now_ns() - start_ns);
}

static int64_t time_copy(const struct tensor *tensor, const void *source) {
    int64_t start_ns = bench_start(tensor->bench);
    memcpy(tensor->output, source, tensor->count * tensor->pattern->element_bytes);
    return bench_stop(tensor->bench, now_ns() - start_ns);
}

void run_kernels(struct bench *bench, const struct pattern *pattern, struct report *report) {
    const struct options *options = bench->options;
    struct inputs inputs = inputs_create(bench, pattern->spec);
    struct tensor tensor = tensor_create(bench, &inputs.patterns[0], options->max_bytes);
    inputs.buffers[0] = tensor.input;
    for (uint32_t k = 1; k < inputs.count; k++)
        inputs.buffers[k] = bench_allocate(bench, tensor.count, pattern->element_bytes);
    struct row kernel = row_create("kernel", &tensor), copy = row_create("memcpy", &tensor);
    kernel.bus_factor = inputs.count + 1;
    copy.bus_factor = 2;

    /* The two alternate, so that a drift in the machine's speed touches both alike. */
    for (int64_t i = -options->warm_ups; i < options->iterations; i++) {
        tensor_fill(&tensor);
        for (uint32_t k = 1; k < inputs.count; k++)
            pattern_fill(&inputs.patterns[k], tensor.stamp, inputs.buffers[k], tensor.count);
        int64_t time_ns = time_kernel(&tensor, &inputs);
        row_add(&kernel, i, time_ns, tensor_check(&tensor));
        row_add(&copy, i, time_copy(&tensor, inputs.buffers[1]), 0);
    }
    report_row(report, &kernel);
    report_row(report, &copy);
    for (uint32_t k = 1; k < inputs.count; k++)
        free(inputs.buffers[k]);
    free(inputs.buffers);
    free(inputs.patterns);
    tensor_destroy(&tensor);
}
