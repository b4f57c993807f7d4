#include "report.h"

#include "base/text.h"
#include "base/util.h"

enum {
    MOST_LINKS_SHOWN = 64
};

/* The length of "rank 3" in "rank 3 (host)". */
static int short_length(const char *name) {
    const char *bracket = strchr(name, '(');
    return bracket != NULL ? (int)(bracket - name) - 1 : (int)strlen(name);
}

static void print_links(const struct network *network) {
    if (network->link_count > MOST_LINKS_SHOWN) {
        printf("%zu links; --json lists them.\n\n", network->link_count);
        return;
    }
    printf("%-10s %-10s %11s %15s %15s\n", "From", "To", "Round trip", "There", "Back");
    for (size_t i = 0; i < network->link_count; i++) {
        const struct link *link = &network->links[i];
        const char *from = network->nodes[link->from].name, *to = network->nodes[link->to].name;
        printf("%-10.*s %-10.*s ", short_length(from), from, short_length(to), to);
        if (link->is_blocked || link->rate == 0)
            printf("%11s\n", link->is_blocked ? "blocked" : "reachable");
        else
            printf("%8.3f ms %15s %15s\n", link->round_trip_seconds * 1e3,
                   rate_text((struct speed){link->rate, false}).text,
                   rate_text(link_way_back(link)).text);
    }
    putchar('\n');
}

static void print_sites(const struct network *network) {
    int width = 0;
    for (uint32_t number = 0; number < network_node_count(network); number++)
        width = (int)bpsr_max(width, (int64_t)strlen(network->nodes[number].name));
    printf("%-*s %15s %15s\n", width, "Machine of", "Sends", "Receives");
    for (uint32_t number = 0; number < network_node_count(network); number++) {
        const struct node *node = &network->nodes[number];
        if (site_rate(node) > 0)
            printf("%-*s %15s %15s\n", width, node->name, rate_text(node->out).text,
                   rate_text(node->in).text);
    }
    putchar('\n');
}

static void print_forecast(const struct forecast *forecast) {
    printf("%-13s %20s %6s\n", "Spare servers", "Push-pull of 1 GiB", "Gain");
    for (size_t i = 0; i < forecast->count; i++) {
        const struct forecast_row *row = &forecast->rows[i];
        printf("%-7u %-5s %18.3f s %5.2fx\n", row->servers, i == 0 ? "(now)" : "",
               row->seconds_per_gib, row->gain);
    }
    if (forecast->rows[forecast->count - 1].gain < 1.02)
        puts("More servers would gain nothing.");
    putchar('\n');
}

static void print_job(const struct network *network, const struct forecast *forecast) {
    printf("%u rank%s on %u machine%s, with %u server%s%s\n\n", network->ranks,
           bpsr_plural(network->ranks), network->machines, bpsr_plural(network->machines),
           network->servers, bpsr_plural(network->servers),
           network->is_whole ? "" : "; the job failed, so this is one rank's view");
    if (network->link_count > 0)
        print_links(network);
    if (forecast->count > 0) {
        print_sites(network);
        print_forecast(forecast);
    }
}

static bool is_about_machine(const struct finding *finding) {
    return finding->node != BPSR_NO_NODE && strcmp(finding->check, "blocked") != 0 &&
           strcmp(finding->check, "slow") != 0;
}

static void print_finding(const struct finding *finding, const struct network *network) {
    printf("%-7s  %-13s  ", level_name(finding->level), finding->check);
    if (network->nodes != NULL && is_about_machine(finding))
        printf("%s: ", network->nodes[finding->node].name);
    puts(finding->text);
    if (finding->remedy[0] != '\0')
        printf("%24s-> %s\n", "", finding->remedy);
}

void report_text(const struct findings *findings, const struct network *network,
                 const struct forecast *forecast) {
    if (network->nodes != NULL)
        print_job(network, forecast);
    for (size_t i = 0; i < findings->count; i++) {
        /* What is well with each of a job's machines would bury the rest. */
        const struct finding *finding = &findings->all[i];
        if (network->nodes == NULL || finding->level >= LEVEL_WARNING ||
            (network->is_whole && finding->node == BPSR_NO_NODE))
            print_finding(finding, network);
    }
    long long problems = (long long)findings_count(findings, LEVEL_PROBLEM);
    long long warnings = (long long)findings_count(findings, LEVEL_WARNING);
    printf("%lld problem%s, %lld warning%s\n", problems, bpsr_plural(problems), warnings,
           bpsr_plural(warnings));
}
