#include <stdio.h>

#include "base/util.h"
#include "workloads.h"

void run_idle(struct bench *bench, const struct pattern *pattern, struct report *report) {
    const struct options *options = bench->options;
    struct tensor tensor = tensor_create(bench, pattern, options->max_bytes);
    struct row row = row_create("idle", &tensor);
    tensor_fill(&tensor);
    int64_t start_ns = bench_start(bench);
    tensor_push_pull(&tensor);
    int64_t time_ns = bench_stop(bench, now_ns() - start_ns);
    row_add(&row, 0, time_ns, tensor_check(&tensor));

    start_ns = bench_start(bench);
    /* Whoever measures the daemons from outside starts at this line. */
    if (bench->rank == 0)
        fprintf(stderr, "bpsr-bench: idle for %g s\n", bpsr_seconds(options->idle_ns));
    int64_t cpu_before_ns = clock_ns(CLOCK_PROCESS_CPUTIME_ID);
    sleep_until(start_ns + options->idle_ns);
    row.figure_name = "idle_cpu_nanoseconds";
    row.own_figure = clock_ns(CLOCK_PROCESS_CPUTIME_ID) - cpu_before_ns;
    report_row(report, &row);
    tensor_destroy(&tensor);
}
