#include <inttypes.h>

#include "view.h"

static void print_text(const char *key, const char *text) {
    printf("\"%s\": ", key);
    bpsr_text_print_quoted(stdout, text);
}

static void print_report(const struct view *view, uint32_t node) {
    const struct bpsr_report *report = &view->now.reports[node];
    struct rates rates = view_rates(view, node);
    printf(", \"reactors\": %u, \"operations_in_flight\": %" PRIu64 ", \"held_bytes\": %" PRIu64
           ", \"load\": %.4f",
           report->reactors, report->operations_in_flight, report->held_bytes,
           view_load(view, node));
    printf(", \"per_second\": {\"operations\": %.1f, \"operation_bytes\": %.0f, \"pushed_bytes\": "
           "%.0f, \"pulled_bytes\": %.0f, \"summed_bytes\": %.0f}",
           rates.operations, rates.operation_bytes, rates.pushed_bytes, rates.pulled_bytes,
           rates.summed_bytes);
    printf(", \"totals\": {\"operations\": %" PRIu64 ", \"operation_bytes\": %" PRIu64,
           report->operations, report->operation_bytes);
#define PRINT_COUNTER(name) printf(", \"" #name "\": %" PRIu64, report->counters.name);
    BPSR_COUNTERS(PRINT_COUNTER)
#undef PRINT_COUNTER
    putchar('}');
}

static void print_node(const struct view *view, uint32_t node) {
    const struct bpsr_listed_node *listed = &view->now.overview.nodes[node];
    printf("{\"role\": \"%s\", \"state\": \"%s\", \"pid\": %d, ", view_role(view, node),
           view_state(view, node), listed->process);
    print_text("host", listed->host_name);
    printf(", ");
    print_text("address", listed->address);
    if (view->now.overview.is_running)
        printf(", \"number\": %u, \"serves\": %s", bpsr_survey_number(&view->now, node),
               listed->serves ? "true" : "false");
    if (listed->machine != BPSR_NO_MACHINE)
        printf(", \"machine\": %u", listed->machine);
    if (bpsr_survey_heard(&view->now, node))
        print_report(view, node);
    putchar('}');
}

static void print_awaited(const struct bpsr_awaited *awaited) {
    const struct bpsr_reported_wait *wait = &awaited->wait;
    char described[BPSR_DESCRIPTION_TEXT_BYTES];
    bpsr_description_format(&wait->description, described, sizeof described);
    putchar('{');
    print_text("operation", awaited->label);
    printf(", ");
    print_text("description", described);
    printf(", \"seconds\": %.3f, \"late_count\": %u, \"late_ranks\": [",
           bpsr_seconds(wait->waited_ns), wait->late_count);
    for (int64_t i = 0; i < bpsr_min(wait->late_count, BPSR_MOST_NAMED_LATE); i++)
        printf("%s%u", i > 0 ? ", " : "", wait->late[i]);
    printf("]}");
}

static void print_waiting_job(const struct bpsr_listed_job *job) {
    putchar('{');
    print_text("name", job->name.text);
    printf(", \"workers\": %u, ", job->workers);
    print_text("missing", job->awaited);
    putchar('}');
}

void view_print_json(const struct view *view) {
    const struct bpsr_survey *survey = &view->now;
    putchar('{');
    print_text("scheduler", bpsr_endpoint_text(&view->job.scheduler).text);
    printf(", ");
    print_text("name", survey->overview.job.name.text);
    printf(", \"running\": %s, ", survey->overview.is_running ? "true" : "false");
    print_text("missing", survey->overview.awaited);
    printf(", \"nodes\": [");
    for (uint32_t node = 0; node < survey->overview.node_count; node++) {
        fputs(node > 0 ? ", " : "", stdout);
        print_node(view, node);
    }
    printf("], \"unfinished\": [");
    for (uint32_t i = 0; i < survey->awaited_count; i++) {
        fputs(i > 0 ? ", " : "", stdout);
        print_awaited(&survey->awaited[i]);
    }
    printf("], \"waiting_count\": %u, \"waiting\": [", survey->overview.waiting_count);
    for (int64_t i = 0; i < bpsr_min(survey->overview.waiting_count, BPSR_MOST_REPORTED); i++) {
        fputs(i > 0 ? ", " : "", stdout);
        print_waiting_job(&survey->overview.waiting[i]);
    }
    printf("]}\n");
}
