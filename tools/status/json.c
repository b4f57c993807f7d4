#include "base/json.h"

#include <errno.h>
#include <math.h>

#include "base/program.h"
#include "view.h"

static json_t *json_of_rates(struct rates rates) {
    json_t *json = json_object();
    bpsr_json_set(&json, "operations", bpsr_json_real(round(rates.operations * 10) / 10));
    bpsr_json_set(&json, "operation_bytes", json_integer(llround(rates.operation_bytes)));
    bpsr_json_set(&json, "pushed_bytes", json_integer(llround(rates.pushed_bytes)));
    bpsr_json_set(&json, "pulled_bytes", json_integer(llround(rates.pulled_bytes)));
    bpsr_json_set(&json, "summed_bytes", json_integer(llround(rates.summed_bytes)));
    return json;
}

static json_t *json_of_totals(const struct bpsr_report *report) {
    json_t *json = json_object();
    bpsr_json_set(&json, "operations", bpsr_json_count(report->operations));
    bpsr_json_set(&json, "operation_bytes", bpsr_json_count(report->operation_bytes));
    bpsr_json_set_counters(&json, &report->counters);
    return json;
}

static void set_report(json_t **json, const struct view *view, uint32_t node) {
    const struct bpsr_report *report = &view->now.reports[node];
    bpsr_json_set(json, "reactors", json_integer(report->reactors));
    bpsr_json_set(json, "operations_in_flight", bpsr_json_count(report->operations_in_flight));
    bpsr_json_set(json, "held_bytes", bpsr_json_count(report->held_bytes));
    bpsr_json_set(json, "load", bpsr_json_real(view_load(view, node)));
    bpsr_json_set(json, "per_second", json_of_rates(view_rates(view, node)));
    bpsr_json_set(json, "totals", json_of_totals(report));
}

static json_t *json_of_node(const struct view *view, uint32_t node) {
    const struct bpsr_listed_node *listed = &view->now.overview.nodes[node];
    json_t *json = json_object();
    bpsr_json_set(&json, "role", json_string(view_role(view, node)));
    bpsr_json_set(&json, "state", json_string(view_state(view, node)));
    bpsr_json_set(&json, "pid", json_integer(listed->process));
    bpsr_json_set(&json, "host", bpsr_json_text(listed->host_name));
    bpsr_json_set(&json, "address", bpsr_json_text(listed->address));
    if (view->now.overview.job.is_running) {
        bpsr_json_set(&json, "number", json_integer(bpsr_survey_number(&view->now, node)));
        bpsr_json_set(&json, "serves", json_boolean(listed->serves));
    }
    if (view->now.overview.job.is_running && listed->role == BPSR_ROLE_WORKER)
        bpsr_json_set(&json, "waited_for_seconds",
                      bpsr_json_real(bpsr_seconds((int64_t)listed->awaited_ns)));
    if (listed->machine != BPSR_NO_MACHINE)
        bpsr_json_set(&json, "machine", json_integer(listed->machine));
    if (bpsr_survey_heard(&view->now, node))
        set_report(&json, view, node);
    return json;
}

static json_t *json_of_awaited(const struct bpsr_awaited *awaited) {
    const struct bpsr_reported_wait *wait = &awaited->wait;
    char described[BPSR_DESCRIPTION_TEXT_BYTES];
    bpsr_description_format(&wait->description, described, sizeof described);
    json_t *json = json_object(), *late = json_array();
    for (int64_t i = 0; i < bpsr_min(wait->late_count, BPSR_MOST_NAMED_LATE); i++)
        bpsr_json_append(&late, json_integer(wait->late[i]));
    bpsr_json_set(&json, "operation", bpsr_json_text(awaited->label));
    bpsr_json_set(&json, "description", bpsr_json_text(described));
    bpsr_json_set(&json, "seconds", bpsr_json_real(bpsr_seconds(wait->waited_ns)));
    bpsr_json_set(&json, "late_count", json_integer(wait->late_count));
    bpsr_json_set(&json, "late_ranks", late);
    return json;
}

static json_t *json_of_other_job(const struct bpsr_listed_job *job) {
    json_t *json = json_object();
    bpsr_json_set(&json, "name", bpsr_json_text(job->name.text));
    bpsr_json_set(&json, "workers", json_integer(job->workers));
    bpsr_json_set(&json, "running", json_boolean(job->is_running));
    bpsr_json_set(&json, "missing", bpsr_json_text(job->awaited));
    return json;
}

static json_t *json_of_losses(const struct bpsr_losses *losses) {
    json_t *json = json_object(), *latest = json_array();
    for (const struct bpsr_loss *loss = losses->latest; loss < losses->latest + losses->listed;
         loss++) {
        json_t *entry = json_object();
        bpsr_json_set(&entry, "seconds_ago", bpsr_json_real(bpsr_seconds(loss->clock_ns)));
        bpsr_json_set(&entry, "text", bpsr_json_text(loss->text));
        bpsr_json_append(&latest, entry);
    }
    bpsr_json_set(&json, "servers", json_integer(losses->counts[BPSR_LOSS_OF_SERVER]));
    bpsr_json_set(&json, "schedulers", json_integer(losses->counts[BPSR_LOSS_OF_SCHEDULER]));
    bpsr_json_set(&json, "latest", latest);
    return json;
}

static json_t *json_of_view(const struct view *view) {
    const struct bpsr_survey *survey = &view->now;
    json_t *nodes = json_array(), *unfinished = json_array(), *waiting = json_array();
    json_t *others = json_array();
    for (uint32_t node = 0; node < survey->overview.node_count; node++)
        bpsr_json_append(&nodes, json_of_node(view, node));
    for (uint32_t i = 0; i < survey->awaited_count; i++)
        bpsr_json_append(&unfinished, json_of_awaited(&survey->awaited[i]));
    for (uint32_t i = 0; i < bpsr_overview_listed(&survey->overview); i++) {
        const struct bpsr_listed_job *job = &survey->overview.others[i];
        bpsr_json_append(&others, json_of_other_job(job));
        if (!job->is_running)
            bpsr_json_append(&waiting, json_of_other_job(job));
    }

    json_t *json = json_object();
    bpsr_json_set(&json, "scheduler",
                  bpsr_json_text(bpsr_endpoint_text(&view->job.scheduler).text));
    bpsr_json_set(&json, "name", bpsr_json_text(survey->overview.job.name.text));
    bpsr_json_set(&json, "running", json_boolean(survey->overview.job.is_running));
    bpsr_json_set(&json, "missing", bpsr_json_text(survey->overview.job.awaited));
    bpsr_json_set(&json, "nodes", nodes);
    bpsr_json_set(&json, "unfinished", unfinished);
    bpsr_json_set(&json, "losses", json_of_losses(&survey->overview.losses));
    bpsr_json_set(&json, "waiting_count", json_integer((json_int_t)json_array_size(waiting)));
    bpsr_json_set(&json, "waiting", waiting);
    bpsr_json_set(&json, "other_count", json_integer(survey->overview.other_count));
    bpsr_json_set(&json, "others", others);
    return json;
}

void view_print_json(const struct view *view) {
    if (bpsr_json_print(stdout, json_of_view(view), 0))
        return;
    fprintf(stderr, "bpsr-status: can't write the report: %s\n", bpsr_errno_text(errno));
    exit(BPSR_EXIT_FAILED);
}
