#include "report.h"

#include "base/text.h"

static void print_text(const char *key, const char *text) {
    printf("\"%s\": ", key);
    bpsr_text_print_quoted(stdout, text);
}

static void print_node_number(const char *key, uint32_t node) {
    if (node == BPSR_NO_NODE)
        printf(", \"%s\": null", key);
    else
        printf(", \"%s\": %u", key, node);
}

static void print_measure(const char *key, double value) {
    if (value > 0)
        printf(", \"%s\": %.6g", key, value);
    else
        printf(", \"%s\": null", key);
}

static void print_speed(const char *key, struct speed speed) {
    print_measure(key, speed.rate);
    printf(", \"%s_is_floor\": %s", key, speed.rate > 0 && speed.is_floor ? "true" : "false");
}

static void begin_item(size_t index) {
    fputs(index > 0 ? ", {" : "{", stdout);
}

static void print_findings(const struct findings *findings) {
    fputs(", \"findings\": [", stdout);
    for (size_t i = 0; i < findings->count; i++) {
        const struct finding *finding = &findings->all[i];
        begin_item(i);
        printf("\"level\": \"%s\", ", level_name(finding->level));
        print_text("check", finding->check);
        print_node_number("node", finding->node);
        print_node_number("peer", finding->peer);
        fputs(", ", stdout);
        print_text("text", finding->text);
        fputs(", ", stdout);
        print_text("remedy", finding->remedy);
        putchar('}');
    }
    putchar(']');
}

static void print_nodes(const struct network *network) {
    fputs(", \"nodes\": [", stdout);
    for (uint32_t number = 0; number < network_node_count(network); number++) {
        const struct node *node = &network->nodes[number];
        begin_item(number);
        print_text("name", node->name);
        print_speed("sends", network->nodes[node->site].out);
        print_speed("receives", network->nodes[node->site].in);
        putchar('}');
    }
    putchar(']');
}

static void print_links(const struct network *network) {
    fputs(", \"links\": [", stdout);
    for (size_t i = 0; i < network->link_count; i++) {
        const struct link *link = &network->links[i];
        begin_item(i);
        printf("\"from\": %u, \"to\": %u, \"blocked\": %s, ", link->from, link->to,
               link->is_blocked ? "true" : "false");
        print_text("endpoint", link->endpoint);
        fputs(", ", stdout);
        print_text("reason", link->reason);
        print_measure("round_trip_seconds", link->round_trip_seconds);
        print_measure("there", link->rate);
        print_speed("back", link_way_back(link));
        putchar('}');
    }
    putchar(']');
}

static void print_forecast(const struct forecast *forecast) {
    fputs(", \"forecast\": [", stdout);
    for (size_t i = 0; i < forecast->count; i++) {
        begin_item(i);
        printf("\"servers\": %u", forecast->rows[i].servers);
        print_measure("seconds_per_gib", forecast->rows[i].seconds_per_gib);
        print_measure("gain", forecast->rows[i].gain);
        putchar('}');
    }
    putchar(']');
}

void report_json(const struct findings *findings, const struct network *network,
                 const struct forecast *forecast) {
    putchar('{');
    print_text("version", bpsr_version());
    printf(", \"problems\": %zu, \"warnings\": %zu", findings_count(findings, LEVEL_PROBLEM),
           findings_count(findings, LEVEL_WARNING));
    print_findings(findings);
    if (network->nodes == NULL) {
        puts(", \"job\": null}");
        return;
    }
    printf(", \"job\": {\"whole\": %s, \"ranks\": %u, \"machines\": %u, \"servers\": %u",
           network->is_whole ? "true" : "false", network->ranks, network->machines,
           network->servers);
    print_nodes(network);
    print_links(network);
    print_forecast(forecast);
    puts("}}");
}
