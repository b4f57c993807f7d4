/* Who sums how much, so that every link is equally busy. */
#include "sched/epochs.h"

#include "sched/placement.h"

void bpsr_shares_locate(struct bpsr_node *node) {
    const struct bpsr_sched *sched = node->sched;
    if (bpsr_node_is_worker(node)) {
        node->machine = node->applicant.first_on_machine;
        return;
    }
    bool is_local = false, is_ambiguous = false;
    int32_t given = node->applicant.join.share;
    for (uint32_t rank = 0; rank < sched->assembly.worker_total; rank++) {
        const struct bpsr_applicant *worker = sched->seats[rank];
        if (!bpsr_id_equal(worker->join.host, node->applicant.join.host))
            continue;
        is_ambiguous |= is_local && node->machine != worker->first_on_machine;
        is_local = true;
        node->machine = worker->first_on_machine;
    }
    if (is_ambiguous)
        node->machine = NULL;
    if (given == BPSR_UNSET)
        given = sched->assembly.default_share;
    /* On a worker's host there is no link to measure. */
    node->is_measured = given == BPSR_UNSET && !is_local;
    node->share = given != BPSR_UNSET ? (uint32_t)given : is_local ? BPSR_WHOLE_SHARE : 0;
}

static bool may_embed(const struct bpsr_node *node) {
    return bpsr_node_is_worker(node) && node->applicant.join.may_serve &&
           !node->sched->workers_are_unreachable;
}

static bool has_one_that_stays(const struct bpsr_sched *sched, bool counts_negligible) {
    for (uint32_t number = 0; number < bpsr_node_count(sched); number++) {
        const struct bpsr_node *node = bpsr_node_at(sched, number);
        if (may_embed(node) || (bpsr_node_is_present_server(node) && !node->is_retiring &&
                                (counts_negligible || !node->is_negligible)))
            return true;
    }
    return false;
}

bool bpsr_shares_can_spare(const struct bpsr_sched *sched) {
    return has_one_that_stays(sched, true) || sched->unseated > 0;
}

static uint32_t share_of(const struct bpsr_node *server) {
    return server->share != 0 ? server->share : BPSR_WHOLE_SHARE;
}

/* Marks those that would sum with a weight of 1, and returns the spare machines' total share. A
 * worker machine's part goes to the bpsr-servers on it, or else to its first willing rank. */
static uint32_t choose_candidates(const struct bpsr_sched *sched) {
    bool can_spare = bpsr_shares_can_spare(sched), has_better = has_one_that_stays(sched, false);
    uint32_t spare_share = 0;
    for (uint32_t rank = 0; rank < sched->assembly.worker_total; rank++)
        sched->seats[rank]->servers_here = 0;
    for (uint32_t number = sched->assembly.worker_total; number < bpsr_node_count(sched);
         number++) {
        struct bpsr_node *node = bpsr_node_at(sched, number);
        node->weight = !node->left && !(node->is_retiring && can_spare) &&
                       !(node->is_negligible && has_better);
        if (node->machine != NULL)
            node->machine->servers_here += node->weight;
        else
            spare_share += node->weight * share_of(node);
    }
    for (uint32_t rank = 0; rank < sched->assembly.worker_total; rank++) {
        struct bpsr_node *node = bpsr_node_at(sched, rank);
        BPSR_ASSERT(node->machine != NULL);
        node->weight = may_embed(node) && node->machine->servers_here == 0;
        node->machine->servers_here += node->weight;
    }
    return spare_share;
}

bool bpsr_shares_deal(struct bpsr_sched *sched) {
    uint32_t machines = sched->assembly.machine_total, spare_share = choose_candidates(sched);
    uint32_t machine_weight = bpsr_machine_weight(machines, spare_share);
    bool somebody_sums = false;
    for (uint32_t number = 0; number < bpsr_node_count(sched); number++) {
        struct bpsr_node *node = bpsr_node_at(sched, number);
        if (node->weight > 0 && node->machine == NULL)
            node->weight = bpsr_server_weight(machines, spare_share, share_of(node));
        else if (node->weight > 0)
            node->weight =
                (machine_weight + node->machine->servers_here - 1) / node->machine->servers_here;
        somebody_sums |= node->weight > 0;
    }
    return somebody_sums;
}
