#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/util.h"
#include "workloads.h"

/* Not getrusage: its peak includes the launcher's, from before the exec. */
static int64_t peak_resident_bytes(const struct bench *bench) {
    static const char label[] = "VmHWM:";
    int64_t kibibytes = 0;
    FILE *status = fopen("/proc/self/status", "re");
    if (status != NULL) {
        for (char line[256]; fgets(line, sizeof line, status) != NULL;) {
            if (strncmp(line, label, strlen(label)) == 0)
                kibibytes = strtoll(line + strlen(label), NULL, 10);
        }
        fclose(status);
    }
    if (kibibytes == 0)
        bench_fail(bench, "/proc/self/status gives no peak memory; mount a Linux /proc");
    return kibibytes * BPSR_KIB;
}

void run_late(struct bench *bench, const struct pattern *pattern, struct report *report) {
    const struct options *options = bench->options;
    struct tensor tensor = tensor_create(bench, pattern, options->max_bytes);
    struct row row = row_create("late", &tensor);
    for (int64_t i = -options->warm_ups; i < options->iterations; i++) {
        tensor_fill(&tensor);
        int64_t start_ns = bench_start(bench);
        if (bench->rank == bench->size - 1)
            sleep_until(start_ns + options->delay_ns);
        tensor_push_pull(&tensor);
        int64_t time_ns = bench_stop(bench, now_ns() - start_ns);
        row_add(&row, i, time_ns, tensor_check(&tensor));
    }
    row.figure_name = "peak_resident_bytes";
    row.own_figure = peak_resident_bytes(bench);
    report_row(report, &row);
    tensor_destroy(&tensor);
}
