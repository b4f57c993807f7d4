#include <inttypes.h>

#include "view.h"

static void print_node(const struct view *view, uint32_t node) {
    const struct bpsr_survey *survey = &view->now;
    const struct bpsr_listed_node *listed = &survey->overview.nodes[node];
    const struct bpsr_report *report = &survey->reports[node];
    struct rates rates = view_rates(view, node);
    char name[32];
    bpsr_text_copy(name, sizeof name, view_role(view, node));
    if (survey->overview.job.is_running)
        bpsr_text_append(name, sizeof name, " %u", bpsr_survey_number(survey, node));
    printf("%-11s %-8s", name, view_state(view, node));
    if (bpsr_survey_heard(survey, node))
        printf(" %9" PRIu64 " %8.1f %9.1f %9.1f %9.1f %4.0f%% %7.1f", report->operations_in_flight,
               rates.operations, rates.pushed_bytes / 1e6, rates.pulled_bytes / 1e6,
               rates.summed_bytes / 1e6, 100 * view_load(view, node),
               (double)report->held_bytes / 1e6);
    else
        printf("%63s", "");
    printf("  %s, %s, pid %d\n", listed->host_name, listed->address, listed->process);
}

static void print_awaited(const struct bpsr_survey *survey, const struct bpsr_awaited *awaited) {
    const struct bpsr_reported_wait *wait = &awaited->wait;
    char described[BPSR_DESCRIPTION_TEXT_BYTES];
    bpsr_description_format(&wait->description, described, sizeof described);
    printf("%8.2f s  %s, %s", bpsr_seconds(wait->waited_ns), awaited->label, described);
    if (wait->late_count > 0)
        printf("; late: rank%s", bpsr_plural(wait->late_count));
    for (int64_t i = 0; i < bpsr_min(wait->late_count, BPSR_MOST_NAMED_LATE); i++) {
        printf("%s %u", i > 0 ? "," : "", wait->late[i]);
        if (wait->late[i] < survey->rank_count)
            printf(" (%s)", survey->overview.nodes[wait->late[i]].host_name);
    }
    if (wait->late_count > BPSR_MOST_NAMED_LATE)
        printf(" and %u more", wait->late_count - BPSR_MOST_NAMED_LATE);
    putchar('\n');
}

static void print_losses(const struct bpsr_survey *survey) {
    const struct bpsr_losses *losses = &survey->overview.losses;
    const char *heading = "\nThe latest losses that it has outlived:\n";
    for (uint32_t i = 0; i < losses->listed; i++, heading = "")
        printf("%s%8.0f s ago, %s\n", heading, bpsr_seconds(losses->latest[i].clock_ns),
               losses->latest[i].text);
    for (uint32_t node = 0; node < survey->overview.node_count; node++) {
        uint64_t count = survey->reports[node].counters.connections_resumed;
        if (count == 0)
            continue;
        printf("%s%8" PRIu64 " connection%s of %s %u, resumed\n", heading, count,
               bpsr_plural((int64_t)count), node < survey->rank_count ? "rank" : "server",
               bpsr_survey_number(survey, node));
        heading = "";
    }
}

static void print_other_jobs(const struct bpsr_overview *overview) {
    if (overview->other_count > 0)
        printf("\nThe scheduler's %sjobs, of which --job-id shows one:\n",
               overview->has_job ? "other " : "");
    for (uint32_t i = 0; i < bpsr_overview_listed(overview); i++) {
        const struct bpsr_listed_job *job = &overview->others[i];
        printf("  \"%s\" has %u worker%s, and is %s%s\n", job->name.text, job->workers,
               bpsr_plural(job->workers), job->is_running ? "running" : "waiting for ",
               job->awaited);
    }
    if (overview->other_count > BPSR_MOST_LISTED_JOBS)
        printf("  and %u more\n", overview->other_count - BPSR_MOST_LISTED_JOBS);
}

static void print_job(const struct view *view) {
    const struct bpsr_survey *survey = &view->now;
    uint32_t ranks = survey->rank_count, servers = survey->overview.node_count - ranks;
    printf("The job at %s has %u rank%s and %u server%s",
           bpsr_endpoint_text(&view->job.scheduler).text, ranks, bpsr_plural(ranks), servers,
           bpsr_plural(servers));
    double fastest = 0;
    for (uint32_t rank = 0; rank < ranks; rank++) {
        double rate = view_rates(view, rank).operation_bytes;
        fastest = rate > fastest ? rate : fastest;
    }
    if (survey->overview.job.is_running)
        printf(", and moves %.1f MB of tensors a second.\n", fastest / 1e6);
    else
        printf(", and is waiting for %s.\n", survey->overview.job.awaited);
    if (survey->overview.job.name.text[0] != '\0')
        printf("Its name is \"%s\".\n", survey->overview.job.name.text);
}

void view_print_table(const struct view *view) {
    const struct bpsr_survey *survey = &view->now;
    if (survey->overview.has_job)
        print_job(view);
    else
        printf("The scheduler at %s has %u job%s and %u server%s.\n",
               bpsr_endpoint_text(&view->job.scheduler).text, survey->overview.other_count,
               bpsr_plural(survey->overview.other_count), survey->overview.node_count,
               bpsr_plural(survey->overview.node_count));
    if (survey->overview.node_count > 0)
        printf("\n%-11s %-8s %9s %8s %9s %9s %9s %5s %7s  %s\n", "NODE", "STATE", "IN-FLIGHT",
               "OPS/S", "PUSH-MB/S", "PULL-MB/S", "SUM-MB/S", "LOAD", "HELD-MB", "WHERE");
    for (uint32_t node = 0; node < survey->overview.node_count; node++)
        print_node(view, node);
    if (survey->awaited_count > 0)
        printf("\nThe oldest unfinished operations:\n");
    for (uint32_t i = 0; i < survey->awaited_count; i++)
        print_awaited(survey, &survey->awaited[i]);
    print_losses(survey);
    print_other_jobs(&survey->overview);
}
