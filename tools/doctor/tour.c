#include "tour.h"

#include "base/program.h"
#include "cipher.h"
#include "probe.h"
#include "worker/session/job.h"

enum {
    SUMMED_ELEMENTS = 1 << 16
};

/* ---- Joining ---- */

/* On core 0, and only until the job has started or failed. */
static void note_dial(struct bpsr_dial_watcher *watcher, const struct bpsr_roster *roster,
                      uint32_t node, const struct bpsr_endpoint *endpoint,
                      const struct bpsr_dial *dial) {
    struct network *network = &BPSR_CONTAINER(watcher, struct tour, watcher)->network;
    if (network->nodes == NULL)
        network_init(network, roster);
    if (node >= network_node_count(network) ||
        network->nodes[node].site == network->nodes[roster->node].site)
        return;
    struct link link = {.from = roster->node,
                        .to = node,
                        .is_blocked = dial->fault.status != 0,
                        .is_loopback = bpsr_endpoint_is_loopback(endpoint),
                        .is_encrypted = dial->connection.is_encrypted};
    bpsr_text_copy(link.endpoint, sizeof link.endpoint, bpsr_endpoint_text(endpoint).text);
    if (link.is_blocked)
        bpsr_text_copy(link.reason, sizeof link.reason, dial->fault.text);
    network_note_link(network, &link);
}

static int application(struct tour *tour) {
    /* Credit is shared out among all lanes, and would starve the few that a probe uses. And a
     * slow server is to be found, not worked round. */
    static const char *const settings[] = {"BYTEPS_SCHEDULING_CREDIT=1000000",
                                           "BPSR_SERVER_SHARE=100", NULL};
    struct network *network = &tour->network;
    tour->watcher.dialed = note_dial;
    int status = bpsr_init_watched(&tour->job, BPSR_CONFIG(.settings = settings), &tour->watcher);
    if (status == 0)
        status = bpsr_init_wait(tour->job, -1);
    if (status == 0 && network->nodes == NULL)
        network_init(network, &tour->job->context.roster);
    return status;
}

/* The plan shows which bpsr-servers are on worker machines. */
static void place_servers(struct network *network, const bpsr_job *job) {
    const struct bpsr_plan *plan = &job->lanes.plan;
    for (uint32_t i = 0; i < plan->lane_count; i++) {
        const struct bpsr_planned_lane *lane = &plan->lanes[i];
        network->workers_sum |= lane->machine != BPSR_NO_MACHINE;
        network->spare_servers += lane->machine == BPSR_NO_MACHINE && lane->core == 0;
        for (uint32_t rank = 0; lane->node >= network->ranks && rank < network->ranks; rank++) {
            if (job->context.roster.machine_of[rank] == lane->machine)
                network->nodes[lane->node].site = network->nodes[rank].site;
        }
    }
}

static bool leads_machine(const struct tour *tour) {
    uint32_t rank = tour->job->context.roster.node;
    return tour->network.nodes[rank].site == rank;
}

/* Both ranks call it. */
static int move(bpsr_job *job, uint32_t from, uint32_t to, void *data, size_t bytes) {
    if (bytes == 0)
        return 0;
    bpsr_op *op;
    int status = job->context.roster.node == from
                     ? bpsr_send(job, data, bytes, BPSR_UINT8, (int)to, 0, NULL, &op)
                     : bpsr_receive(job, data, bytes, BPSR_UINT8, (int)from, 0, NULL, &op);
    return status != 0 ? status : bpsr_wait(op);
}

static int hand_links_over(struct tour *tour, uint32_t from, uint32_t to) {
    struct network *network = &tour->network;
    bool gives = tour->job->context.roster.node == from;
    uint32_t count = (uint32_t)network->link_count;
    int status = move(tour->job, from, to, &count, sizeof count);
    for (uint32_t i = 0; i < count && status == 0; i++) {
        struct link link = gives ? network->links[i] : (struct link){0};
        status = move(tour->job, from, to, &link, sizeof link);
        link.from = to;
        if (status == 0 && !gives)
            network_note_link(network, &link);
    }
    if (gives)
        network->link_count = 0;
    return status;
}

/* Each rank has dialled only the lanes that it relays. The machine's first measures them all. */
static int pool_links(struct tour *tour) {
    const struct bpsr_context *context = &tour->job->context;
    const struct bpsr_local_ranks *local_ranks = &context->local_ranks;
    int status = 0;
    for (uint32_t local_index = 1;
         context->local_lanes > 0 && local_index < local_ranks->count && status == 0;
         local_index++) {
        if (local_ranks->own_index == 0 || local_ranks->own_index == local_index)
            status = hand_links_over(tour, local_ranks->ranks[local_index], local_ranks->ranks[0]);
    }
    return status;
}

/* ---- Measuring ---- */

/* Numbers the places that a probe can go to: the worker machines, and then the spare servers.
 * BPSR_NO_NODE for a node that has no lanes. */
static uint32_t place_of(const bpsr_job *job, uint32_t node) {
    const struct bpsr_plan *plan = &job->lanes.plan;
    uint32_t spare = job->context.roster.machine_count;
    for (uint32_t i = 0; i < plan->lane_count; i++) {
        const struct bpsr_planned_lane *lane = &plan->lanes[i];
        if (lane->node == node)
            return lane->machine != BPSR_NO_MACHINE ? lane->machine : spare;
        spare += lane->machine == BPSR_NO_MACHINE && lane->core == 0;
    }
    return BPSR_NO_NODE;
}

static int meet(bpsr_job *job) {
    bpsr_op *op;
    int status = bpsr_barrier(job, NULL, &op);
    return status != 0 ? status : bpsr_wait(op);
}

/* Waits until every rank has finished its last round, and measures the links to one place. There
 * are none to its own. */
static int run_round(struct tour *tour, struct probe *probe, const uint32_t *places,
                     uint32_t place) {
    struct network *network = &tour->network;
    int status = meet(tour->job);
    for (size_t i = 0; i < network->link_count && status == 0; i++) {
        if (places[i] != place)
            continue;
        status = probe_rate(probe, &network->links[i]);
        if (status == 0 && place >= network->machines)
            status = probe_echo_rate(probe, &network->links[i]);
    }
    return status;
}

/* In each round a machine has one partner, and only one of the two sends. Otherwise a link's
 * acknowledgements would queue behind another's data, and it would seem half as fast. */
static int measure(struct tour *tour) {
    bpsr_job *job = tour->job;
    struct network *network = &tour->network;
    struct probe probe = {.job = job, .duration_ns = tour->duration_ns};
    uint32_t *places = resize(NULL, network->link_count, sizeof *places);
    int status = 0;
    for (size_t i = 0; i < network->link_count; i++) {
        places[i] = leads_machine(tour) ? place_of(job, network->links[i].to) : BPSR_NO_NODE;
        if (status == 0 && places[i] != BPSR_NO_NODE)
            status = probe_round_trip(&probe, &network->links[i]);
    }
    uint32_t own = job->context.roster.machine_of[job->context.roster.node],
             machines = network->machines;
    for (uint32_t round = 0; status == 0 && network->workers_sum && round < 2 * machines; round++) {
        uint32_t partner = (round / 2 + machines - own) % machines;
        bool sends = (round % 2 == 0) == (own < partner);
        status = run_round(tour, &probe, places, sends ? partner : own);
    }
    uint32_t rounds =
        network->spare_servers > 0 ? (uint32_t)bpsr_max(machines, network->spare_servers) : 0;
    for (uint32_t round = 0; status == 0 && round < rounds; round++)
        status = run_round(tour, &probe, places, machines + (own + round) % rounds);
    free(places);
    free(probe.memory);
    return status != 0 ? status : meet(job);
}

/* Its fastest link is where the cipher has the most to do. */
static void check_cipher(struct tour *tour) {
    const struct bpsr_plan *plan = &tour->job->lanes.plan;
    const struct link *fastest = NULL;
    for (size_t i = 0; i < tour->network.link_count; i++) {
        const struct link *link = &tour->network.links[i];
        if (link->is_encrypted && link->rate > (fastest != NULL ? fastest->rate : 0))
            fastest = link;
    }
    if (fastest == NULL)
        return;
    uint32_t lanes = 0;
    for (uint32_t i = 0; i < plan->lane_count; i++)
        lanes += plan->lanes[i].node == fastest->to;
    const struct bpsr_context *context = &tour->job->context;
    uint32_t relays =
        context->local_ranks.count > 1 ? context->local_ranks.count * context->local_lanes : 0;
    uint32_t senders = relays > 0 ? relays : tour->job->reactor.core_count;
    cipher_check_link(tour->findings, fastest, (uint32_t)bpsr_clamp(lanes, 1, senders));
}

static int32_t element_of(uint32_t rank, uint32_t index) {
    return (int32_t)((index * 2654435761U + rank * 40503U) >> 16) - 32768;
}

/* Probes leave out the local stage, and the sums themselves. */
static int check_sum(struct tour *tour) {
    const struct bpsr_roster *roster = &tour->job->context.roster;
    int32_t *tensor = resize(NULL, SUMMED_ELEMENTS, sizeof *tensor);
    for (uint32_t i = 0; i < SUMMED_ELEMENTS; i++)
        tensor[i] = element_of(roster->node, i);
    bpsr_op *op;
    int status =
        bpsr_push_pull(tour->job, tensor, tensor, SUMMED_ELEMENTS, BPSR_INT32, BPSR_SUM, NULL, &op);
    if (status == 0)
        status = bpsr_wait(op);
    uint32_t wrong = 0;
    for (uint32_t i = 0; i < SUMMED_ELEMENTS && status == 0; i++) {
        for (uint32_t rank = 0; rank < roster->size; rank++)
            tensor[i] -= element_of(rank, i);
        wrong += tensor[i] != 0;
    }
    free(tensor);
    if (wrong > 0)
        finding_remedy(findings_add(tour->findings, LEVEL_PROBLEM, "sum",
                                    "%u of %d elements are wrong", wrong, SUMMED_ELEMENTS),
                       "test the memory and the network cards of the job's machines");
    return status;
}

/* ---- Gathering ---- */

/* What a rank sends first. Its findings and its links follow. */
struct cover {
    uint32_t finding_count, link_count;
    char host[136];
};

static void describe_host(const bpsr_job *job, struct cover *cover) {
    char address[64] = "";
    if (!bpsr_endpoint_is_abstract(&job->identity.scheduler))
        bpsr_address_host(&job->member.route, address, sizeof address);
    snprintf(cover->host, sizeof cover->host, "%s%s%s", job->identity.application.host_name,
             address[0] != '\0' ? ", " : "", address);
}

/* A machine's first rank speaks for it, and the others add only what is wrong. */
static void keep_own_part(struct tour *tour) {
    struct findings *findings = tour->findings;
    struct network *network = &tour->network;
    size_t kept = 0;
    for (size_t i = 0; i < findings->count; i++) {
        findings->all[i].node = tour->job->context.roster.node;
        if (leads_machine(tour) || findings->all[i].level == LEVEL_PROBLEM)
            findings->all[kept++] = findings->all[i];
    }
    findings->count = kept;
    kept = 0;
    for (size_t i = 0; i < network->link_count; i++) {
        if (leads_machine(tour) || network->links[i].is_blocked)
            network->links[kept++] = network->links[i];
    }
    network->link_count = kept;
}

static int send_part(struct tour *tour, struct cover *cover) {
    bpsr_job *job = tour->job;
    uint32_t rank = job->context.roster.node;
    cover->finding_count = (uint32_t)tour->findings->count;
    cover->link_count = (uint32_t)tour->network.link_count;
    int status = move(job, rank, 0, cover, sizeof *cover);
    if (status == 0)
        status =
            move(job, rank, 0, tour->findings->all, cover->finding_count * sizeof(struct finding));
    if (status == 0)
        status = move(job, rank, 0, tour->network.links, cover->link_count * sizeof(struct link));
    return status;
}

static int receive_part(struct tour *tour, uint32_t rank) {
    struct findings *findings = tour->findings;
    struct network *network = &tour->network;
    struct cover cover = {0};
    int status = move(tour->job, rank, 0, &cover, sizeof cover);
    if (status != 0)
        return status;
    network_name(network, rank, cover.host);
    findings->all =
        resize(findings->all, findings->count + cover.finding_count, sizeof(struct finding));
    status = move(tour->job, rank, 0, findings->all + findings->count,
                  cover.finding_count * sizeof(struct finding));
    if (status != 0)
        return status;
    findings->count += cover.finding_count;
    status = move(tour->job, rank, 0, network_add_links(network, cover.link_count),
                  cover.link_count * sizeof(struct link));
    if (status != 0)
        network->link_count -= cover.link_count;
    return status;
}

static int gather(struct tour *tour, struct cover *own) {
    keep_own_part(tour);
    if (tour->job->context.roster.node != 0)
        return send_part(tour, own);
    int status = 0;
    for (uint32_t rank = 1; rank < tour->network.ranks && status == 0; rank++)
        status = receive_part(tour, rank);
    tour->network.is_whole = status == 0;
    bool exact = status == 0;
    for (size_t i = 0; i < tour->findings->count; i++)
        exact &= strcmp(tour->findings->all[i].check, "sum") != 0;
    if (exact)
        findings_add(tour->findings, LEVEL_OK, "sum", "a push-pull of all ranks is exact");
    return status;
}

int tour_run(struct tour *tour) {
    struct network *network = &tour->network;
    struct cover own = {0};
    int status = application(tour);
    if (network->nodes == NULL)
        return status;
    describe_host(tour->job, &own);
    network_name(network, tour->job->context.roster.node, own.host);
    if (status == 0)
        status = pool_links(tour);
    if (status == 0) {
        place_servers(network, tour->job);
        status = measure(tour);
        check_cipher(tour);
    }
    if (status == 0)
        status = check_sum(tour);
    if (status == 0)
        status = gather(tour, &own);
    for (size_t i = 0; i < network->link_count; i++)
        network_name(network, network->links[i].to, network->links[i].endpoint);
    return status;
}

int tour_end(struct tour *tour, int status) {
    int32_t shared = status;
    bpsr_op *op;
    if (tour->job == NULL || bpsr_broadcast(tour->job, &shared, 1, BPSR_INT32, 0, NULL, &op) != 0 ||
        bpsr_wait(op) != 0)
        shared = BPSR_EXIT_FAILED;
    bpsr_shutdown(tour->job);
    network_destroy(&tour->network);
    return shared;
}
