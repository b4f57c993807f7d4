#include "network.h"

#include "base/text.h"

/* An echo is a little slower than one way even on an even link, since each direction also carries
 * the other's acknowledgements. */
#define ECHO_NEARLY_AS_FAST 0.7

void network_init(struct network *network, const struct bpsr_roster *roster) {
    *network = (struct network){
        .ranks = roster->size, .machines = roster->machine_count, .servers = roster->server_count};
    network->nodes = resize(NULL, network_node_count(network), sizeof *network->nodes);
    for (uint32_t number = 0; number < network_node_count(network); number++) {
        struct node *node = &network->nodes[number];
        bool is_rank = number < network->ranks;
        *node = (struct node){.site = is_rank ? 0 : number};
        while (is_rank && roster->machine_of[node->site] != roster->machine_of[number])
            node->site++;
        snprintf(node->name, sizeof node->name, "%s %u", is_rank ? "rank" : "server",
                 is_rank ? number : number - network->ranks);
    }
}

void network_destroy(struct network *network) {
    free(network->nodes);
    free(network->links);
}

struct link *network_add_links(struct network *network, size_t count) {
    network->link_count += count;
    network->links = resize(network->links, network->link_count, sizeof *network->links);
    return network->links + network->link_count - count;
}

void network_note_link(struct network *network, const struct link *link) {
    size_t index = 0;
    while (index < network->link_count && network->links[index].to < link->to)
        index++;
    if (index == network->link_count || network->links[index].to != link->to) {
        network_add_links(network, 1);
        memmove(network->links + index + 1, network->links + index,
                (network->link_count - 1 - index) * sizeof *link);
    } else if (network->links[index].is_blocked) {
        return;
    }
    network->links[index] = *link;
}

bool network_has_blocked_link(const struct network *network) {
    for (size_t i = 0; i < network->link_count; i++) {
        if (network->links[i].is_blocked)
            return true;
    }
    return false;
}

void network_name(struct network *network, uint32_t node, const char *host) {
    char *name = network->nodes[node].name;
    if (host[0] != '\0' && strchr(name, '(') == NULL)
        bpsr_text_append(name, sizeof network->nodes->name, " (%s)", host);
    bpsr_text_tame(name);
}

struct speed link_way_back(const struct link *link) {
    return (struct speed){link->echo_rate, link->echo_rate > ECHO_NEARLY_AS_FAST * link->rate};
}

double site_rate(const struct node *site) {
    double out = site->out.rate, in = site->in.rate;
    /* A floor says nothing against the direction that was measured outright. */
    if (out > 0 && (in == 0 || (site->in.is_floor && !site->out.is_floor)))
        return out;
    if (in > 0 && (out == 0 || (site->out.is_floor && !site->in.is_floor)))
        return in;
    return out < in ? out : in;
}

static int by_value(const void *a, const void *b) {
    double first = *(const double *)a, second = *(const double *)b;
    return (first > second) - (first < second);
}

double network_usual_rate(const struct network *network) {
    double *rates = resize(NULL, network_node_count(network), sizeof *rates);
    size_t count = 0;
    for (uint32_t number = 0; number < network_node_count(network); number++) {
        rates[count] = site_rate(&network->nodes[number]);
        count += rates[count] > 0;
    }
    qsort(rates, count, sizeof *rates, by_value);
    double median = count > 0 ? rates[count / 2] : 0;
    free(rates);
    return median;
}

struct rate_text rate_text(struct speed speed) {
    struct rate_text out = {"-"};
    double megabits = speed.rate * 8e-6;
    bool large = megabits >= 999.5;
    if (speed.rate > 0)
        snprintf(out.text, sizeof out.text, "%s%.3g %cbit/s", speed.is_floor ? ">= " : "",
                 large ? megabits / 1000 : megabits, large ? 'G' : 'M');
    return out;
}
