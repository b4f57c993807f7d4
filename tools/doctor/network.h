/* What is known of a job's nodes and links. Nodes are numbered as in the engine: the ranks, and
 * then the bpsr-servers. Rates are in bytes a second, and 0 is "not measured". */
#ifndef DOCTOR_NETWORK_H
#define DOCTOR_NETWORK_H

#include "findings.h"
#include "net/link.h"

/* From a rank to a node that sums. It holds no pointer, so ranks can send it to one another. */
struct link {
    uint32_t from, to;
    uint32_t is_blocked, is_loopback, is_encrypted;
    double round_trip_seconds;
    double rate;
    double echo_rate; /* There and back at once, so the slower direction's. To spare servers. */
    char endpoint[96];
    char reason[BPSR_FAULT_BYTES]; /* Why it is blocked. */
};

struct speed {
    double rate;
    bool is_floor; /* It may be faster: something else set the pace. */
};

struct node {
    char name[160];
    /* The node that stands for its machine's link: the lowest rank there, or a spare server. */
    uint32_t site;
    struct speed out, in; /* Of a site, with its best partner. */
};

struct network {
    uint32_t ranks, machines, servers;
    uint32_t spare_servers; /* Those with a machine of their own. */
    bool workers_sum;
    bool is_whole; /* The links are every rank's, and not only this one's. */
    struct node *nodes;
    struct link *links;
    size_t link_count;
};

static inline uint32_t network_node_count(const struct network *network) {
    return network->ranks + network->servers;
}

/* The sites at a link's two ends. */
static inline struct node *link_source(const struct network *network, const struct link *link) {
    return &network->nodes[network->nodes[link->from].site];
}

static inline struct node *link_target(const struct network *network, const struct link *link) {
    return &network->nodes[network->nodes[link->to].site];
}

/* Sizes it for the roster, with each node named by its number, and each server taken as spare. */
void network_init(struct network *network, const struct bpsr_roster *roster);
void network_destroy(struct network *network);

/* Room for so many more links, which the caller fills. */
struct link *network_add_links(struct network *network, size_t count);

/* For the links of one source: keeps one to each node, in their order. A link counts as blocked if
 * any of its lanes ever was. */
void network_note_link(struct network *network, const struct link *link);

bool network_has_blocked_link(const struct network *network);

/* Gives a node that has only its number this host, unless it is empty. */
void network_name(struct network *network, uint32_t node, const char *host);

/* The rate from a link's server back to its rank. */
struct speed link_way_back(const struct link *link);

/* The slower of a site's measured directions; 0 if neither is. */
double site_rate(const struct node *site);

/* The median of the sites' rates, the upper one of an even number; 0 if none is measured. */
double network_usual_rate(const struct network *network);

struct rate_text {
    char text[32];
};

/* Such as "941 Mbit/s", ">= 9.41 Gbit/s" or "-". */
struct rate_text rate_text(struct speed speed);

#endif
