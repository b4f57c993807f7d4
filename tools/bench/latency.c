#include "workloads.h"

/* Ranks leave a barrier about one small operation apart, so a single one can't be timed. Each of
 * the series has its own stretch of the buffer, and is checked afterwards. */
void run_latency(struct bench *bench, const struct pattern *pattern, struct report *report) {
    const struct options *options = bench->options;
    size_t count = (size_t)options->max_bytes / pattern->element_bytes;
    int64_t bytes = (int64_t)(count * pattern->element_bytes);
    struct tensor series = tensor_create(bench, pattern, bytes * options->tensor_count);
    struct tensor one = series;
    one.count = count;
    struct row row = row_create("latency", &one);
    for (int64_t i = -options->warm_ups; i < options->iterations; i++) {
        tensor_fill(&series);
        int64_t start_ns = bench_start(bench);
        int64_t done = 0;
        do {
            size_t first = (size_t)done * count;
            bench_require(bench, bpsr_wait(tensor_submit(&series, first, count, NULL)));
        } while (++done < options->tensor_count);
        int64_t mean_ns = bench_stop(bench, (now_ns() - start_ns) / done);
        row_add(&row, i, mean_ns, tensor_check(&series));
    }
    report_row(report, &row);
    tensor_destroy(&series);
}
