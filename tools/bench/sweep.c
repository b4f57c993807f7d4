#include "base/util.h"
#include "collective.h"
#include "workloads.h"

static void run_size(struct bench *bench, struct collective *collective, struct report *report) {
    const struct options *options = bench->options;
    struct row row = row_create(operation_name(options->operation), &collective->tensor);
    for (int64_t i = -options->warm_ups; i < options->iterations; i++) {
        collective_fill(collective);
        int64_t start_ns = bench_start(bench);
        collective_run(collective);
        int64_t time_ns = bench_stop(bench, now_ns() - start_ns);
        row_add(&row, i, time_ns, collective_check(collective));
    }
    report_row(report, &row);
}

void run_sweep(struct bench *bench, const struct pattern *pattern, struct report *report) {
    const struct options *options = bench->options;
    size_t last_count = SIZE_MAX;
    for (int64_t bytes = options->min_bytes; bytes <= options->max_bytes;
         bytes = bpsr_max(bytes * options->factor, 1)) {
        struct collective collective = collective_create(bench, pattern, bytes);
        if (collective.tensor.count != last_count)
            run_size(bench, &collective, report);
        last_count = collective.tensor.count;
        tensor_destroy(&collective.tensor);
    }
}
