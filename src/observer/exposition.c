#include "observer/exposition.h"

#include <inttypes.h>

#define FIELD(field) offsetof(struct bpsr_report, field)

struct metric {
    const char *name, *type, *help;
    void (*print)(FILE *out, const struct metric *metric, const struct bpsr_survey *survey);
    size_t offset;
};

/* Ends a sample's labels, which have begun unless this is the first. An empty one is none. */
static void print_job(FILE *out, const struct bpsr_survey *survey, bool is_first) {
    const char *name = survey->overview.job.name.text;
    if (name[0] != '\0') {
        fputs(is_first ? "{job=" : ",job=", out);
        bpsr_text_print_quoted(out, name);
    }
    fputs(name[0] != '\0' || !is_first ? "} " : " ", out);
}

/* ---- Of the job ---- */

static void print_running(FILE *out, const struct metric *metric,
                          const struct bpsr_survey *survey) {
    fprintf(out, "bpsr_%s", metric->name);
    print_job(out, survey, true);
    fprintf(out, "%d\n", survey->overview.job.is_running != 0);
}

static void print_for_role(FILE *out, const struct metric *metric, const struct bpsr_survey *survey,
                           const char *role, uint32_t value) {
    fprintf(out, "bpsr_%s{role=\"%s\"", metric->name, role);
    print_job(out, survey, false);
    fprintf(out, "%u\n", value);
}

static void print_nodes(FILE *out, const struct metric *metric, const struct bpsr_survey *survey) {
    print_for_role(out, metric, survey, "rank", survey->rank_count);
    print_for_role(out, metric, survey, "server", survey->overview.node_count - survey->rank_count);
}

static void print_losses(FILE *out, const struct metric *metric, const struct bpsr_survey *survey) {
    const uint32_t *counts = survey->overview.losses.counts;
    print_for_role(out, metric, survey, "server", counts[BPSR_LOSS_OF_SERVER]);
    print_for_role(out, metric, survey, "scheduler", counts[BPSR_LOSS_OF_SCHEDULER]);
}

/* Operations' names are no labels here: each call would start a new time series. */
static void print_longest_wait(FILE *out, const struct metric *metric,
                               const struct bpsr_survey *survey) {
    fprintf(out, "bpsr_%s", metric->name);
    print_job(out, survey, true);
    fprintf(out, "%" PRId64 "e-9\n",
            survey->awaited_count > 0 ? survey->awaited[0].wait.waited_ns : 0);
}

/* ---- Of each node ---- */

static void print_for_node(FILE *out, const struct metric *metric, const struct bpsr_survey *survey,
                           uint32_t node, uint64_t value) {
    fprintf(out, "bpsr_%s{role=\"%s\",number=\"%u\",host=", metric->name,
            node < survey->rank_count ? "rank" : "server", bpsr_survey_number(survey, node));
    bpsr_text_print_quoted(out, survey->overview.nodes[node].host_name);
    print_job(out, survey, false);
    fprintf(out, "%" PRIu64 "\n", value);
}

static void print_up(FILE *out, const struct metric *metric, const struct bpsr_survey *survey) {
    for (uint32_t node = 0; node < survey->overview.node_count; node++)
        print_for_node(out, metric, survey, node, bpsr_survey_heard(survey, node));
}

static void print_field(FILE *out, const struct metric *metric, const struct bpsr_survey *survey) {
    for (uint32_t node = 0; node < survey->overview.node_count; node++) {
        uint64_t value;
        memcpy(&value, (const char *)&survey->reports[node] + metric->offset, sizeof value);
        if (bpsr_survey_heard(survey, node))
            print_for_node(out, metric, survey, node, value);
    }
}

/* ---- Of each rank ---- */

static void print_for_rank(FILE *out, const struct metric *metric, const struct bpsr_survey *survey,
                           uint32_t rank, int64_t time_ns) {
    fprintf(out, "bpsr_%s{role=\"rank\",number=\"%u\"", metric->name, rank);
    print_job(out, survey, false);
    fprintf(out, "%" PRId64 "e-9\n", time_ns);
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

static void print_late(FILE *out, const struct metric *metric, const struct bpsr_survey *survey) {
    for (uint32_t rank = 0; rank < survey->rank_count; rank++)
        print_for_rank(out, metric, survey, rank, lateness_ns(survey, rank));
}

static void print_awaited(FILE *out, const struct metric *metric,
                          const struct bpsr_survey *survey) {
    for (uint32_t rank = 0; rank < survey->rank_count; rank++)
        print_for_rank(out, metric, survey, rank, (int64_t)survey->overview.nodes[rank].awaited_ns);
}

/* ---- The page ---- */

enum {
    METRICS_OF_ANY_JOB = 2 /* The rest are of one that runs. */
};

static const struct metric metrics[] = {
    {"running", "gauge", "Whether the job has assembled.", print_running, 0},
    {"nodes", "gauge", "Ranks and separate servers that have joined.", print_nodes, 0},
    {"losses_total", "counter", "Nodes that the job has outlived.", print_losses, 0},
    {"node_up", "gauge", "Whether the node answered.", print_up, 0},
    {"operations_total", "counter", "Operations that succeeded on the rank.", print_field,
     FIELD(operations)},
    {"operation_bytes_total", "counter", "The sizes of their tensors.", print_field,
     FIELD(operation_bytes)},
    {"operations_in_flight", "gauge", "Operations called and not finished.", print_field,
     FIELD(operations_in_flight)},
    {"pushed_bytes_total", "counter", "Tensor bytes sent to servers.", print_field,
     FIELD(counters.pushed_bytes)},
    {"pulled_bytes_total", "counter", "Result bytes received from servers.", print_field,
     FIELD(counters.pulled_bytes)},
    {"summed_bytes_total", "counter", "Result bytes made as a server.", print_field,
     FIELD(counters.summed_bytes)},
    {"shared_bytes_total", "counter", "Bytes handed over through shared memory.", print_field,
     FIELD(counters.shared_bytes)},
    {"held_bytes", "gauge", "Bytes pushed to the node and not yet summed.", print_field,
     FIELD(held_bytes)},
    {"pool_bytes", "gauge", "Memory mapped for buffers.", print_field, FIELD(counters.pool_bytes)},
    {"connections_dropped_total", "counter", "Incoming connections that were refused.", print_field,
     FIELD(counters.connections_dropped)},
    {"connections_resumed_total", "counter", "Links that the node has dialled again.", print_field,
     FIELD(counters.connections_resumed)},
    {"longest_wait_seconds", "gauge", "The age of the oldest unfinished operation.",
     print_longest_wait, 0},
    {"late_seconds", "gauge", "How long others have waited for the rank's call.", print_late, 0},
    {"waited_for_seconds_total", "counter", "Time in which all others waited for the rank alone.",
     print_awaited, 0},
};

static void print_head(FILE *out, const char *name, const char *type, const char *help) {
    fprintf(out, "# HELP bpsr_%s %s\n# TYPE bpsr_%s %s\n", name, help, name, type);
}

void bpsr_exposition_print(FILE *out, const struct bpsr_survey *surveys, uint32_t count,
                           uint32_t job_count) {
    print_head(out, "jobs", "gauge", "The scheduler's jobs, running or not.");
    fprintf(out, "bpsr_jobs %u\n", job_count);
    for (const struct metric *metric = metrics; metric < metrics + BPSR_COUNT(metrics); metric++) {
        bool has_head = false;
        for (const struct bpsr_survey *survey = surveys; survey < surveys + count; survey++) {
            if (!survey->overview.job.is_running && metric >= metrics + METRICS_OF_ANY_JOB)
                continue;
            if (!has_head)
                print_head(out, metric->name, metric->type, metric->help);
            has_head = true;
            metric->print(out, metric, survey);
        }
    }
}
