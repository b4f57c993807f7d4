/* The results, which rank 0 prints as a table or as one JSON document.
 * Every rank makes the same calls, outside any timed part. Failures end the process. */
#ifndef BPSR_BENCH_REPORT_H
#define BPSR_BENCH_REPORT_H

#include "base/json.h"
#include "bench.h"
#include "tensor.h"

struct report {
    const struct bench *bench;
    int64_t wrong;
    /* The JSON rows are held back, so that a failed run prints no half of a document. */
    json_t *json_rows;
};

/* One thing, measured over the iterations. */
struct row {
    const char *name;
    const struct tensor *tensor;
    int64_t *times_ns, *ends_ns;
    int64_t time_count;
    int64_t own_wrong;
    double bus_factor; /* Bus bandwidth over algorithm bandwidth. */
    /* If it has a name, a figure that is shown for each rank. */
    const char *figure_name;
    int64_t own_figure;
};

/* report must stay where it is until report_end. */
void report_begin(struct report *report, const struct bench *bench);
void report_end(struct report *report);

/* Borrows name and tensor until report_row. */
struct row row_create(const char *name, const struct tensor *tensor);

/* Notes an iteration. Those below 0 are the warm-up: only their wrong elements count. */
void row_add(struct row *row, int64_t iteration, int64_t time_ns, int64_t own_wrong);

/* Gathers the row from all ranks, reports it and frees it. */
void report_row(struct report *report, struct row *row);

#endif
