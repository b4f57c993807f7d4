#include "report.h"

#include "base/json.h"

static json_t *json_of_node_number(uint32_t node) {
    return node != BPSR_NO_NODE ? json_integer(node) : json_null();
}

static json_t *json_of_measure(double value) {
    return value > 0 ? bpsr_json_real(value) : json_null();
}

static void set_speed(json_t **json, const char *key, const char *floor_key, struct speed speed) {
    bpsr_json_set(json, key, json_of_measure(speed.rate));
    bpsr_json_set(json, floor_key, json_boolean(speed.rate > 0 && speed.is_floor));
}

static json_t *json_of_finding(const struct finding *finding) {
    json_t *json = json_object();
    bpsr_json_set(&json, "level", json_string(level_name(finding->level)));
    bpsr_json_set(&json, "check", bpsr_json_text(finding->check));
    bpsr_json_set(&json, "node", json_of_node_number(finding->node));
    bpsr_json_set(&json, "peer", json_of_node_number(finding->peer));
    bpsr_json_set(&json, "text", bpsr_json_text(finding->text));
    bpsr_json_set(&json, "remedy", bpsr_json_text(finding->remedy));
    return json;
}

static json_t *json_of_node(const struct network *network, const struct node *node) {
    json_t *json = json_object();
    bpsr_json_set(&json, "name", bpsr_json_text(node->name));
    set_speed(&json, "sends", "sends_is_floor", network->nodes[node->site].out);
    set_speed(&json, "receives", "receives_is_floor", network->nodes[node->site].in);
    return json;
}

static json_t *json_of_link(const struct link *link) {
    json_t *json = json_object();
    bpsr_json_set(&json, "from", json_integer(link->from));
    bpsr_json_set(&json, "to", json_integer(link->to));
    bpsr_json_set(&json, "blocked", json_boolean(link->is_blocked));
    bpsr_json_set(&json, "endpoint", bpsr_json_text(link->endpoint));
    bpsr_json_set(&json, "reason", bpsr_json_text(link->reason));
    bpsr_json_set(&json, "round_trip_seconds", json_of_measure(link->round_trip_seconds));
    bpsr_json_set(&json, "there", json_of_measure(link->rate));
    set_speed(&json, "back", "back_is_floor", link_way_back(link));
    return json;
}

static json_t *json_of_forecast(const struct forecast *forecast) {
    json_t *rows = json_array();
    for (size_t i = 0; i < forecast->count; i++) {
        json_t *row = json_object();
        bpsr_json_set(&row, "servers", json_integer(forecast->rows[i].servers));
        bpsr_json_set(&row, "seconds_per_gib", json_of_measure(forecast->rows[i].seconds_per_gib));
        bpsr_json_set(&row, "gain", json_of_measure(forecast->rows[i].gain));
        bpsr_json_append(&rows, row);
    }
    return rows;
}

static json_t *json_of_job(const struct network *network, const struct forecast *forecast) {
    if (network->nodes == NULL)
        return json_null();
    json_t *json = json_object(), *nodes = json_array(), *links = json_array();
    for (uint32_t number = 0; number < network_node_count(network); number++)
        bpsr_json_append(&nodes, json_of_node(network, &network->nodes[number]));
    for (size_t i = 0; i < network->link_count; i++)
        bpsr_json_append(&links, json_of_link(&network->links[i]));
    bpsr_json_set(&json, "whole", json_boolean(network->is_whole));
    bpsr_json_set(&json, "ranks", json_integer(network->ranks));
    bpsr_json_set(&json, "machines", json_integer(network->machines));
    bpsr_json_set(&json, "servers", json_integer(network->servers));
    bpsr_json_set(&json, "nodes", nodes);
    bpsr_json_set(&json, "links", links);
    bpsr_json_set(&json, "forecast", json_of_forecast(forecast));
    return json;
}

bool report_json(const struct findings *findings, const struct network *network,
                 const struct forecast *forecast) {
    json_t *json = json_object(), *all = json_array();
    for (size_t i = 0; i < findings->count; i++)
        bpsr_json_append(&all, json_of_finding(&findings->all[i]));
    bpsr_json_set(&json, "version", json_string(bpsr_version()));
    bpsr_json_set(&json, "problems", bpsr_json_count(findings_count(findings, LEVEL_PROBLEM)));
    bpsr_json_set(&json, "warnings", bpsr_json_count(findings_count(findings, LEVEL_WARNING)));
    bpsr_json_set(&json, "findings", all);
    bpsr_json_set(&json, "job", json_of_job(network, forecast));
    return bpsr_json_print(stdout, json, 0);
}
