#include "diagnosis.h"

#include "base/text.h"

#define SLOW_BELOW 0.6 /* Of what the others reach. Healthy links differ by less. */

static uint32_t number_of(const struct network *network, const struct node *node) {
    return (uint32_t)(node - network->nodes);
}

/* ---- Blocked ---- */

struct tally {
    uint32_t links, blocked;
    const struct link *example; /* Of those that are blocked. */
};

struct tallies {
    struct tally in, out;
};

static void count_link(struct tally *tally, const struct link *link) {
    tally->links++;
    tally->blocked += link->is_blocked;
    if (link->is_blocked)
        tally->example = link;
}

/* One link alone doesn't show which of its ends is at fault. */
static bool is_sealed(struct tally tally) {
    return tally.blocked == tally.links && tally.blocked >= 2;
}

static void name_blocked_node(const struct network *network, struct findings *findings,
                              uint32_t number, const struct tallies *tallies) {
    const char *name = network->nodes[number].name;
    struct finding *finding = findings_add(findings, LEVEL_PROBLEM, "blocked", "%s", name);
    finding->node = number;
    if (is_sealed(tallies->in)) {
        bpsr_text_append(finding->text, sizeof finding->text,
                         " is blocked: none of the %u ranks that tried can reach it at %s (%s)",
                         tallies->in.links, tallies->in.example->endpoint,
                         tallies->in.example->reason);
        finding_remedy(finding, "open its port in the firewall (DMLC_PORT fixes the number), or "
                                "have it publish another address with DMLC_NODE_HOST");
    } else {
        bpsr_text_append(finding->text, sizeof finding->text,
                         " is blocked: it reaches none of the %u %s that it tried, such as %s (%s)",
                         tallies->out.links, network->is_whole ? "workers" : "nodes",
                         tallies->out.example->endpoint, tallies->out.example->reason);
        finding_remedy(finding, "check its routes, and what its firewall lets out");
    }
}

static void name_blocked_link(const struct network *network, struct findings *findings,
                              const struct link *link, struct tally source) {
    struct finding *finding =
        findings_add(findings, LEVEL_PROBLEM, "blocked", "%s can't be reached from %s (%s)",
                     network->nodes[link->to].name, network->nodes[link->from].name, link->reason);
    finding->node = link->to;
    finding->peer = link->from;
    uint32_t reached = source.links - source.blocked;
    if (reached > 0)
        bpsr_text_append(finding->text, sizeof finding->text, ", which does reach %u other%s",
                         reached, bpsr_plural(reached));
    finding_remedy(finding, "check the firewalls and routes at both ends; on the first, DMLC_PORT "
                            "fixes the port and DMLC_NODE_HOST the address");
}

static void find_blocked(const struct network *network, struct findings *findings) {
    size_t count = network_node_count(network);
    struct tallies *tallies =
        memset(resize(NULL, count, sizeof *tallies), 0, count * sizeof *tallies);
    struct tally all = {0};
    for (size_t i = 0; i < network->link_count; i++) {
        const struct link *link = &network->links[i];
        /* A job starts only if all reach its bpsr-servers, so those links then clear nobody. */
        if (network->is_whole && link->to >= network->ranks)
            continue;
        count_link(&tallies[link->to].in, link);
        count_link(&tallies[link->from].out, link);
        count_link(&all, link);
    }
    bool everyone = network->is_whole && is_sealed(all);
    if (everyone)
        finding_remedy(findings_add(findings, LEVEL_PROBLEM, "blocked",
                                    "no worker can reach another, such as at %s (%s)",
                                    all.example->endpoint, all.example->reason),
                       "open one port between them and name it in DMLC_PORT, or set "
                       "BPSR_EMBED_SERVER=0 to do without");
    for (uint32_t number = 0; number < count && !everyone; number++) {
        if (is_sealed(tallies[number].in) || is_sealed(tallies[number].out))
            name_blocked_node(network, findings, number, &tallies[number]);
    }
    for (size_t i = 0; i < network->link_count && !everyone; i++) {
        const struct link *link = &network->links[i];
        if (link->is_blocked && !is_sealed(tallies[link->to].in) &&
            !is_sealed(tallies[link->from].out))
            name_blocked_link(network, findings, link, tallies[link->from].out);
    }
    free(tallies);
}

/* ---- Slow ---- */

/* What was measured outright says more than a floor that is about the same. */
static double merit(struct speed speed) {
    return speed.is_floor ? 0.9 * speed.rate : speed.rate;
}

static void raise_speed(struct speed *speed, struct speed seen) {
    if (merit(seen) > merit(*speed))
        *speed = seen;
}

/* A link is as fast as its slower end, so a site's best link shows the site itself. */
static void set_speeds(struct network *network) {
    for (size_t i = 0; i < network->link_count; i++) {
        const struct link *link = &network->links[i];
        struct node *source = link_source(network, link), *target = link_target(network, link);
        raise_speed(&source->out, (struct speed){link->rate, false});
        raise_speed(&target->in, (struct speed){link->rate, false});
        raise_speed(&target->out, link_way_back(link));
        raise_speed(&source->in, link_way_back(link));
    }
}

static void check_direction(const struct network *network, struct findings *findings,
                            const struct node *from, const struct node *to, struct speed speed) {
    struct speed ends = from->out.rate < to->in.rate ? from->out : to->in;
    if (speed.rate == 0 || speed.is_floor || speed.rate >= SLOW_BELOW * ends.rate)
        return;
    struct finding *finding = findings_add(
        findings, LEVEL_PROBLEM, "slow",
        "the link from %s to %s is slow: it carries %s, and both ends reach %s with others",
        from->name, to->name, rate_text(speed).text, rate_text(ends).text);
    finding->node = number_of(network, to);
    finding->peer = number_of(network, from);
    finding_remedy(finding, "check the route and the switches between them");
}

static void find_slow(const struct network *network, struct findings *findings) {
    double usual = network_usual_rate(network);
    for (uint32_t number = 0; number < network_node_count(network); number++) {
        const struct node *site = &network->nodes[number];
        if (site_rate(site) == 0 || site_rate(site) >= SLOW_BELOW * usual)
            continue;
        struct finding *finding =
            findings_add(findings, LEVEL_PROBLEM, "slow",
                         "%s is slow: it sends at %s and receives at %s, where %s is usual",
                         site->name, rate_text(site->out).text, rate_text(site->in).text,
                         rate_text((struct speed){usual, false}).text);
        finding->node = number;
        finding_remedy(finding,
                       "check its cable, its load and which interface it uses (DMLC_INTERFACE), or "
                       "leave it out: every push-pull waits for it");
    }
    for (size_t i = 0; i < network->link_count; i++) {
        const struct link *link = &network->links[i];
        const struct node *source = link_source(network, link);
        const struct node *target = link_target(network, link);
        check_direction(network, findings, source, target, (struct speed){link->rate, false});
        check_direction(network, findings, target, source, link_way_back(link));
    }
}

void diagnose(struct network *network, struct findings *findings) {
    find_blocked(network, findings);
    if (!network->is_whole)
        return;
    set_speeds(network);
    size_t measured = 0, loopback = 0;
    for (size_t i = 0; i < network->link_count; i++) {
        measured += network->links[i].rate > 0;
        loopback += network->links[i].rate > 0 && network->links[i].is_loopback;
    }
    if (measured == 0)
        findings_add(findings, LEVEL_NOTE, "links", "the job has one machine, and so no link");
    else if (loopback == measured)
        findings_add(findings, LEVEL_NOTE, "links",
                     "all are on loopback, so their rates measure only this machine's processors");
    else
        find_slow(network, findings);
    if (!network->workers_sum && network->machines > 1)
        findings_add(findings, LEVEL_NOTE, "links",
                     "only the servers sum, so links between workers aren't used or measured");
}
