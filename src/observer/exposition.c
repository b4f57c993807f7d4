#include "observer/exposition.h"

#include <inttypes.h>

#define FIELD(field) offsetof(struct bpsr_report, field)

static const struct metric {
    const char *name, *type, *help;
    size_t offset;
} metrics[] = {
    {"operations_total", "counter", "Operations that succeeded on the rank.", FIELD(operations)},
    {"operation_bytes_total", "counter", "The sizes of their tensors.", FIELD(operation_bytes)},
    {"operations_in_flight", "gauge", "Operations called and not finished.",
     FIELD(operations_in_flight)},
    {"pushed_bytes_total", "counter", "Tensor bytes sent to servers.",
     FIELD(counters.pushed_bytes)},
    {"pulled_bytes_total", "counter", "Result bytes received from servers.",
     FIELD(counters.pulled_bytes)},
    {"summed_bytes_total", "counter", "Result bytes made as a server.",
     FIELD(counters.summed_bytes)},
    {"shared_bytes_total", "counter", "Bytes handed over through shared memory.",
     FIELD(counters.shared_bytes)},
    {"held_bytes", "gauge", "Bytes pushed to the node and not yet summed.", FIELD(held_bytes)},
    {"pool_bytes", "gauge", "Memory mapped for buffers.", FIELD(counters.pool_bytes)},
    {"connections_dropped_total", "counter", "Incoming connections that were refused.",
     FIELD(counters.connections_dropped)},
};

static void print_head(FILE *out, const char *name, const char *type, const char *help) {
    fprintf(out, "# HELP bpsr_%s %s\n# TYPE bpsr_%s %s\n", name, help, name, type);
}

static void print_sample(FILE *out, const char *name, const struct bpsr_survey *survey,
                         uint32_t node, uint64_t value) {
    fprintf(out, "bpsr_%s{role=\"%s\",number=\"%u\",host=", name,
            node < survey->rank_count ? "rank" : "server", bpsr_survey_number(survey, node));
    bpsr_text_print_quoted(out, survey->overview.nodes[node].host_name);
    fprintf(out, "} %" PRIu64 "\n", value);
}

static void print_nodes(FILE *out, const struct bpsr_survey *survey) {
    print_head(out, "node_up", "gauge", "Whether the node answered.");
    for (uint32_t node = 0; node < survey->overview.node_count; node++)
        print_sample(out, "node_up", survey, node, bpsr_survey_heard(survey, node));
    for (const struct metric *metric = metrics; metric < metrics + BPSR_COUNT(metrics); metric++) {
        print_head(out, metric->name, metric->type, metric->help);
        for (uint32_t node = 0; node < survey->overview.node_count; node++) {
            uint64_t value;
            memcpy(&value, (const char *)&survey->reports[node] + metric->offset, sizeof value);
            if (bpsr_survey_heard(survey, node))
                print_sample(out, metric->name, survey, node, value);
        }
    }
}

static int64_t lateness_ns(const struct bpsr_survey *survey, uint32_t rank) {
    for (uint32_t i = 0; i < survey->awaited_count; i++) {
        const struct bpsr_reported_wait *wait = &survey->awaited[i].wait;
        for (int64_t k = 0; k < bpsr_min(wait->late_count, BPSR_MOST_NAMED_LATE); k++) {
            if (wait->late[k] == rank)
                return wait->waited_ns;
        }
    }
    return 0;
}

/* Operations' names are no labels here: each call would start a new time series. */
static void print_waits(FILE *out, const struct bpsr_survey *survey) {
    print_head(out, "longest_wait_seconds", "gauge", "The age of the oldest unfinished operation.");
    fprintf(out, "bpsr_longest_wait_seconds %" PRId64 "e-9\n",
            survey->awaited_count > 0 ? survey->awaited[0].wait.waited_ns : 0);
    print_head(out, "late_seconds", "gauge", "How long others have waited for the rank's call.");
    for (uint32_t rank = 0; rank < survey->rank_count; rank++)
        fprintf(out, "bpsr_late_seconds{role=\"rank\",number=\"%u\"} %" PRId64 "e-9\n", rank,
                lateness_ns(survey, rank));
}

void bpsr_exposition_print(FILE *out, const struct bpsr_survey *survey) {
    print_head(out, "jobs", "gauge", "The scheduler's jobs, running or not.");
    fprintf(out, "bpsr_jobs %u\n", survey->overview.other_count + (survey->overview.has_job != 0));
    /* Of several, none was asked for, and zeros would read as a job that has stopped. */
    if (!survey->overview.has_job && survey->overview.other_count > 0)
        return;
    print_head(out, "running", "gauge", "Whether the job has assembled.");
    fprintf(out, "bpsr_running %d\n", survey->overview.job.is_running != 0);
    print_head(out, "nodes", "gauge", "Ranks and separate servers that have joined.");
    fprintf(out, "bpsr_nodes{role=\"rank\"} %u\nbpsr_nodes{role=\"server\"} %u\n",
            survey->rank_count, survey->overview.node_count - survey->rank_count);
    if (survey->overview.job.is_running) {
        print_nodes(out, survey);
        print_waits(out, survey);
    }
}
