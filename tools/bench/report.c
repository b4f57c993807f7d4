#include "report.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/util.h"

/* A row as all the ranks saw it. */
struct summary {
    const char *type, *rule; /* "none" where the operation has none. */
    size_t bytes;
    double median_seconds;
    double algorithm_rate, bus_rate; /* Bytes a second. */
    int64_t wrong;
    int64_t *figures; /* One for each rank, or NULL. */
};

/* As nccl-tests defines it: what each link of a ring would carry. */
static double bus_factor(const struct bench *bench) {
    double others_share = (double)(bench->size - 1) / bench->size;
    if (bench->options->operation == OPERATION_PUSH_PULL)
        return 2 * others_share;
    return operation_has_blocks(bench->options->operation) ? others_share : 1;
}

struct row row_create(const char *name, const struct tensor *tensor) {
    const struct bench *bench = tensor->bench;
    int64_t *times_ns = bench_allocate(bench, (size_t)bench->options->iterations, sizeof *times_ns);
    int64_t *ends_ns = bench_allocate(bench, (size_t)bench->options->iterations, sizeof *ends_ns);
    return (struct row){.name = name,
                        .tensor = tensor,
                        .times_ns = times_ns,
                        .ends_ns = ends_ns,
                        .bus_factor = bus_factor(bench)};
}

void row_add(struct row *row, int64_t iteration, int64_t time_ns, int64_t own_wrong) {
    if (iteration >= 0) {
        row->ends_ns[row->time_count] = clock_ns(CLOCK_REALTIME);
        row->times_ns[row->time_count++] = time_ns;
    }
    row->own_wrong += own_wrong;
}

static int compare_times(const void *left, const void *right) {
    int64_t a = *(const int64_t *)left, b = *(const int64_t *)right;
    return (a > b) - (a < b);
}

static double median_seconds(const struct bench *bench, const struct row *row) {
    size_t count = (size_t)row->time_count;
    int64_t *sorted = bench_allocate(bench, count, sizeof *sorted);
    memcpy(sorted, row->times_ns, count * sizeof *sorted);
    qsort(sorted, count, sizeof *sorted, compare_times);
    double median = bpsr_seconds(sorted[(count - 1) / 2] + sorted[count / 2]) / 2;
    free(sorted);
    return median;
}

static struct summary summarize(const struct bench *bench, const struct row *row) {
    const struct pattern *pattern = row->tensor->pattern;
    enum operation operation = bench->options->operation;
    struct summary summary = {
        .type = operation != OPERATION_BARRIER ? bpsr_type_name(pattern->spec.type) : "none",
        .rule = operation_combines(operation) ? bpsr_rule_name(pattern->spec.rule) : "none",
        .bytes = row->tensor->count * pattern->element_bytes,
        .median_seconds = median_seconds(bench, row),
        .wrong = bench_combine(bench, row->own_wrong, BPSR_SUM),
    };
    if (summary.median_seconds > 0)
        summary.algorithm_rate = (double)summary.bytes / summary.median_seconds;
    summary.bus_rate = summary.algorithm_rate * row->bus_factor;
    if (row->figure_name != NULL)
        summary.figures = bench_gather(bench, row->own_figure);
    return summary;
}

static void print_table_head(const struct bench *bench) {
    const struct options *options = bench->options;
    bpsr_info info = bench_info(bench);
    printf("# bpsr %s, %s, %s%s\n", bpsr_version(), workload_name(options->workload),
           options->in_place ? "in place" : "out of place",
           bench->device != NULL ? ", on GPUs" : "");
    printf("# ranks %d, machines %d, servers %d, embedded servers %d, io %s, reactors %d\n",
           bench->size, info.machines, info.servers, info.embedded_servers, info.io, info.reactors);
    printf("%-14s %12s %12s %8s %4s %13s %12s %12s %7s\n", "# name", "size(B)", "count", "type",
           "rule", "median(us)", "algbw(GB/s)", "busbw(GB/s)", "wrong");
}

static void print_table_row(const struct bench *bench, const struct row *row,
                            const struct summary *summary) {
    printf("%-14s %12zu %12zu %8s %4s %13.1f %12.4f %12.4f %7" PRId64 "\n", row->name,
           summary->bytes, row->tensor->count, summary->type, summary->rule,
           summary->median_seconds * 1e6, summary->algorithm_rate / 1e9, summary->bus_rate / 1e9,
           summary->wrong);
    for (int rank = 0; summary->figures != NULL && rank < bench->size; rank++)
        printf("# rank %d: %s %" PRId64 "\n", rank, row->figure_name, summary->figures[rank]);
    fflush(stdout);
}

static json_t *json_of_times(const int64_t *times_ns, int64_t count) {
    json_t *seconds = json_array();
    for (int64_t i = 0; i < count; i++)
        bpsr_json_append(&seconds, json_real(bpsr_seconds(times_ns[i])));
    return seconds;
}

static json_t *json_of_row(const struct bench *bench, const struct row *row,
                           const struct summary *summary) {
    json_t *json = json_object();
    bpsr_json_set(&json, "name", bpsr_json_text(row->name));
    bpsr_json_set(&json, "bytes", bpsr_json_count(summary->bytes));
    bpsr_json_set(&json, "count", bpsr_json_count(row->tensor->count));
    bpsr_json_set(&json, "type", json_string(summary->type));
    bpsr_json_set(&json, "rule", json_string(summary->rule));
    bpsr_json_set(&json, "wrong", json_integer(summary->wrong));
    bpsr_json_set(&json, "median_seconds", bpsr_json_real(summary->median_seconds));
    bpsr_json_set(&json, "algorithm_bytes_per_second", bpsr_json_real(summary->algorithm_rate));
    bpsr_json_set(&json, "bus_bytes_per_second", bpsr_json_real(summary->bus_rate));
    bpsr_json_set(&json, "seconds", json_of_times(row->times_ns, row->time_count));
    bpsr_json_set(&json, "ended", json_of_times(row->ends_ns, row->time_count));
    if (summary->figures != NULL) {
        json_t *figures = json_array();
        for (int rank = 0; rank < bench->size; rank++)
            bpsr_json_append(&figures, json_integer(summary->figures[rank]));
        bpsr_json_set(&json, row->figure_name, figures);
    }
    return json;
}

static json_t *json_of_info(bpsr_info info) {
    json_t *json = json_object();
    bpsr_json_set(&json, "machines", json_integer(info.machines));
    bpsr_json_set(&json, "servers", json_integer(info.servers));
    bpsr_json_set(&json, "embedded_servers", json_integer(info.embedded_servers));
    bpsr_json_set(&json, "reactors", json_integer(info.reactors));
    bpsr_json_set(&json, "io", json_string(info.io));
    bpsr_json_set(&json, "operations", bpsr_json_count(info.operations));
    bpsr_json_set(&json, "operation_bytes", bpsr_json_count(info.operation_bytes));
    return json;
}

static void print_json(const struct report *report, int64_t join_ns) {
    const struct bench *bench = report->bench;
    json_t *json = json_object();
    bpsr_json_set(&json, "version", json_string(bpsr_version()));
    bpsr_json_set(&json, "workload", json_string(workload_name(bench->options->workload)));
    bpsr_json_set(&json, "in_place", json_boolean(bench->options->in_place));
    bpsr_json_set(&json, "device", json_string(bench->device != NULL ? "cuda" : "cpu"));
    bpsr_json_set(&json, "ranks", json_integer(bench->size));
    bpsr_json_set(&json, "wrong", json_integer(report->wrong));
    bpsr_json_set(&json, "join_seconds", json_real(bpsr_seconds(join_ns)));
    bpsr_json_set(&json, "info", json_of_info(bench_info(bench)));
    bpsr_json_set(&json, "results", report->json_rows);
    /* Short lines, since a launcher may cut long ones. */
    if (!bpsr_json_print(stdout, json, JSON_INDENT(1)))
        bench_fail(bench, "can't write the report: %s", bpsr_errno_text(errno));
}

void report_begin(struct report *report, const struct bench *bench) {
    *report = (struct report){.bench = bench};
    if (bench->rank != 0)
        return;
    if (bench->options->json)
        report->json_rows = json_array();
    else
        print_table_head(bench);
}

void report_row(struct report *report, struct row *row) {
    const struct bench *bench = report->bench;
    struct summary summary = summarize(bench, row);
    if (bench->rank == 0 && bench->options->json)
        bpsr_json_append(&report->json_rows, json_of_row(bench, row, &summary));
    else if (bench->rank == 0)
        print_table_row(bench, row, &summary);
    report->wrong += summary.wrong;
    free(summary.figures);
    free(row->times_ns);
    free(row->ends_ns);
}

void report_end(struct report *report) {
    int64_t join_ns = bench_combine(report->bench, report->bench->join_ns, BPSR_MAX);
    if (report->bench->rank != 0)
        return;
    if (report->bench->options->json)
        print_json(report, join_ns);
    else
        printf("# wrong elements: %" PRId64 "\n", report->wrong);
}
