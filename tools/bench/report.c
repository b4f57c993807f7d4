#include "report.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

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

static void print_seconds(FILE *out, const int64_t *times_ns, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        fprintf(out, "%s%.9f", i == 0 ? "" : i % 8 ? ", " : ",\n    ", bpsr_seconds(times_ns[i]));
}

static void print_json_row(const struct report *report, const struct row *row,
                           const struct summary *summary) {
    FILE *out = report->json_rows;
    fprintf(out, "%s\n  {\"name\": \"%s\", \"bytes\": %zu, \"count\": %zu, ",
            report->rows > 0 ? "," : "", row->name, summary->bytes, row->tensor->count);
    fprintf(out, "\"type\": \"%s\", \"rule\": \"%s\", \"wrong\": %" PRId64 ",\n", summary->type,
            summary->rule, summary->wrong);
    fprintf(out, "   \"median_seconds\": %.9f, \"algorithm_bytes_per_second\": %.1f, ",
            summary->median_seconds, summary->algorithm_rate);
    fprintf(out, "\"bus_bytes_per_second\": %.1f,\n   \"seconds\": [", summary->bus_rate);
    print_seconds(out, row->times_ns, row->time_count);
    fputs("],\n   \"ended\": [", out);
    print_seconds(out, row->ends_ns, row->time_count);
    if (summary->figures != NULL) {
        fprintf(out, "],\n   \"%s\": [", row->figure_name);
        for (int rank = 0; rank < report->bench->size; rank++)
            fprintf(out, "%s%" PRId64, rank > 0 ? ", " : "", summary->figures[rank]);
    }
    fputs("]}", out);
}

static void print_json(const struct report *report, int64_t join_ns) {
    const struct bench *bench = report->bench;
    const struct options *options = bench->options;
    bpsr_info info = bench_info(bench);
    printf("{\"version\": \"%s\", \"workload\": \"%s\", \"in_place\": %s, ", bpsr_version(),
           workload_name(options->workload), options->in_place ? "true" : "false");
    printf("\"device\": \"%s\", ", bench->device != NULL ? "cuda" : "cpu");
    printf("\"ranks\": %d, \"wrong\": %" PRId64 ",\n", bench->size, report->wrong);
    printf(" \"join_seconds\": %.9f,\n", bpsr_seconds(join_ns));
    printf(" \"info\": {\"machines\": %d, \"servers\": %d, \"embedded_servers\": %d, ",
           info.machines, info.servers, info.embedded_servers);
    printf("\"reactors\": %d, \"io\": \"%s\",\n", info.reactors, info.io);
    printf("  \"operations\": %" PRIu64 ", \"operation_bytes\": %" PRIu64 "},\n", info.operations,
           info.operation_bytes);
    printf(" \"results\": [%s]}\n", report->json_text);
}

void report_begin(struct report *report, const struct bench *bench) {
    *report = (struct report){.bench = bench};
    if (bench->rank != 0)
        return;
    if (!bench->options->json) {
        print_table_head(bench);
        return;
    }
    report->json_rows = open_memstream(&report->json_text, &report->json_bytes);
    if (report->json_rows == NULL)
        bench_fail(bench, "there is no memory for the report; free some");
}

void report_row(struct report *report, struct row *row) {
    struct summary summary = summarize(report->bench, row);
    if (report->json_rows != NULL)
        print_json_row(report, row, &summary);
    else if (report->bench->rank == 0)
        print_table_row(report->bench, row, &summary);
    report->rows++;
    report->wrong += summary.wrong;
    free(summary.figures);
    free(row->times_ns);
    free(row->ends_ns);
}

void report_end(struct report *report) {
    int64_t join_ns = bench_combine(report->bench, report->bench->join_ns, BPSR_MAX);
    if (report->json_rows != NULL) {
        bool complete = !ferror(report->json_rows);
        if (fclose(report->json_rows) != 0 || !complete)
            bench_fail(report->bench, "there is no memory for the report; run fewer iterations");
        print_json(report, join_ns);
        free(report->json_text);
    } else if (report->bench->rank == 0) {
        printf("# wrong elements: %" PRId64 "\n", report->wrong);
    }
}
