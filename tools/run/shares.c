#include "shares.h"

#include "base/util.h"
#include "support.h"

/* Where one more process would have the most cores. That also evens out nodes of unequal size. */
static int roomiest_node(const struct topology *topology, const int *tenants) {
    int best = 0;
    for (int i = 1; i < topology->node_count; i++) {
        if (topology->nodes[i].core_count * (tenants[best] + 1) >
            topology->nodes[best].core_count * (tenants[i] + 1))
            best = i;
    }
    return best;
}

/* Neighbours share a node, as GPUs with neighbouring numbers usually do. */
static void choose_nodes(const struct topology *topology, int *tenants, struct share *shares,
                         int count) {
    int *added = allocated(calloc(topology->node_count, sizeof *added));
    for (int i = 0; i < count; i++) {
        int node = roomiest_node(topology, tenants);
        tenants[node]++;
        added[node]++;
    }
    for (int node = 0; node < topology->node_count; node++) {
        for (int i = 0; i < added[node]; i++)
            (shares++)->node = &topology->nodes[node];
    }
    free(added);
}

/* The root's quota comes first, then the other ranks', and those without one split the rest.
 * A quota shrinks so that everyone gets a core. */
static void divide_node(const struct node *node, int tenants, const struct demand *demand,
                        struct share *shares) {
    int root = demand->rank_count - 1, count = demand->rank_count + demand->server_count;
    int left = node->core_count, next_core = 0;
    if (demand->root_quota > 0 && shares[root].node == node) {
        shares[root].core_count = (int)bpsr_min(demand->root_quota, left - --tenants);
        left -= shares[root].core_count;
    }
    for (int i = 0; i < count; i++) {
        struct share *share = &shares[i];
        if (share->node != node)
            continue;
        if (share->core_count == 0 && tenants > 0) {
            share->core_count = left / tenants--;
            if (i < root && demand->rank_quota > 0)
                share->core_count = (int)bpsr_min(share->core_count, demand->rank_quota);
            left -= share->core_count;
        }
        share->first_core = next_core;
        next_core += share->core_count;
    }
}

struct share *shares_divide(const struct topology *topology, const struct demand *demand) {
    int count = demand->rank_count + demand->server_count;
    struct share *shares = allocated(calloc(count, sizeof *shares));
    int *tenants = allocated(calloc(topology->node_count, sizeof *tenants));
    choose_nodes(topology, tenants, shares, demand->rank_count);
    choose_nodes(topology, tenants, shares + demand->rank_count, demand->server_count);
    if (topology->core_count < count) {
        for (int i = 0; i < count; i++)
            shares[i].core_count = shares[i].node->core_count;
    } else {
        for (int node = 0; node < topology->node_count; node++)
            divide_node(&topology->nodes[node], tenants[node], demand, shares);
    }
    free(tenants);
    return shares;
}
