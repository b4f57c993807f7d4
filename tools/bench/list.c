#include <stdio.h>
#include <stdlib.h>

#include "workloads.h"

/* A stretch of the one buffer, submitted as a tensor of its own. */
struct entry {
    char name[32];
    bpsr_op *op;
};

static int64_t time_entries(const struct tensor *tensor, const struct shapes *shapes,
                            struct entry *entries) {
    int64_t start_ns = bench_start(tensor->bench);
    for (size_t i = 0, first = 0; i < shapes->length; first += shapes->counts[i++])
        entries[i].op =
            tensor_submit(tensor, first, shapes->counts[i], BPSR_OPTIONS(.name = entries[i].name));
    for (size_t i = 0; i < shapes->length; i++)
        bench_require(tensor->bench, bpsr_wait(entries[i].op));
    return bench_stop(tensor->bench, now_ns() - start_ns);
}

void run_list(struct bench *bench, const struct pattern *pattern, struct report *report) {
    const struct options *options = bench->options;
    const struct shapes *shapes = &options->shapes;
    struct entry *entries = bench_allocate(bench, shapes->length, sizeof *entries);
    for (size_t i = 0; i < shapes->length; i++)
        snprintf(entries[i].name, sizeof entries[i].name, "tensor.%zu", i);
    struct tensor tensor =
        tensor_create(bench, pattern, (int64_t)(shapes->total * pattern->element_bytes));
    struct row row = row_create("list", &tensor);
    for (int64_t i = -options->warm_ups; i < options->iterations; i++) {
        tensor_fill(&tensor);
        int64_t time_ns = time_entries(&tensor, shapes, entries);
        row_add(&row, i, time_ns, tensor_check(&tensor));
    }
    report_row(report, &row);
    tensor_destroy(&tensor);
    free(entries);
}
