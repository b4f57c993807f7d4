#include "base/util.h"
#include "workloads.h"

static void operate(const struct bench *bench, const struct tensor *tensor) {
    const struct pattern_spec *spec = &tensor->pattern->spec;
    bpsr_op *op = NULL;
    switch (bench->options->operation) {
    case OPERATION_PUSH_PULL:
        op = tensor_submit(tensor, 0, tensor->count, NULL);
        break;
    case OPERATION_BROADCAST:
        bench_require(bench, bpsr_broadcast(bench->job, tensor->output, tensor->count, spec->type,
                                            spec->root, NULL, &op));
        break;
    case OPERATION_BARRIER:
        bench_require(bench, bpsr_barrier(bench->job, NULL, &op));
        break;
    }
    bench_require(bench, bpsr_wait(op));
}

static void run_size(struct bench *bench, const struct pattern *pattern, struct report *report,
                     int64_t bytes) {
    const struct options *options = bench->options;
    struct tensor tensor = tensor_create(bench, pattern, bytes);
    struct row row = row_create(operation_name(options->operation), &tensor);
    for (int64_t i = -options->warm_ups; i < options->iterations; i++) {
        tensor_fill(&tensor);
        int64_t start_ns = bench_start(bench);
        operate(bench, &tensor);
        int64_t time_ns = bench_stop(bench, now_ns() - start_ns);
        row_add(&row, i, time_ns, tensor_check(&tensor));
    }
    report_row(report, &row);
    tensor_destroy(&tensor);
}

void run_sweep(struct bench *bench, const struct pattern *pattern, struct report *report) {
    const struct options *options = bench->options;
    int64_t last_count = -1;
    for (int64_t bytes = options->min_bytes; bytes <= options->max_bytes;
         bytes = bpsr_max(bytes * options->factor, 1)) {
        int64_t count = bytes / (int64_t)pattern->element_bytes;
        if (count != last_count)
            run_size(bench, pattern, report, bytes);
        last_count = count;
    }
}
