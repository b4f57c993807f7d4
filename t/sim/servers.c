/* Servers that come to a running job, and that are told to drain. Neither may fail a call. */
#include "scenario.h"

#include <string.h>

enum {
    /* Beyond the hosts that a layout of the usual size takes. */
    SPARE_HOSTS = 3,
};

static void on_termination(void *argument) {
    bpsr_server_drain(&((struct node *)argument)->drain);
}

static int choose_host(const struct scenario *scenario, struct dice *dice) {
    int hosts = 0;
    for (int i = 0; i < scenario->node_count; i++)
        hosts = (int)bpsr_max(hosts, scenario->nodes[i].host + 1);
    return dice_one_in(dice, 3) ? dice_below(dice, hosts) : hosts + dice_below(dice, SPARE_HOSTS);
}

bool servers_add(struct scenario *scenario, struct dice *dice) {
    if (!scenario->has_assembled || !scenario->has_daemon_scheduler)
        return false;
    const struct node *scheduler = &scenario->nodes[scenario->node_count - 1];
    struct node *node = sim_allocate(sizeof *node);
    *node = (struct node){.scenario = scenario, .role = BPSR_ROLE_SERVER, .is_spare = true};
    node->host = choose_host(scenario, dice);
    scenario->spares_hosts |= (uint64_t)1 << node->host % 64;
    memcpy(node->settings, scheduler->settings, sizeof node->settings);
    node->setting_count = scheduler->setting_count;
    if (dice_one_in(dice, 2))
        layout_set(node, "BPSR_SERVER_SHARE=%d", (int)dice_between(dice, 10, 200));
    node->process = sim_spawn("a new server", node->host, 0, layout_run_daemon, node);
    scenario->last_spare = node;
    return true;
}

bool servers_drain(struct scenario *scenario, struct dice *dice) {
    int servers = scenario->node_count - scenario->size - scenario->has_daemon_scheduler;
    struct node *node = scenario->last_spare;
    if (servers > 0 && (node == NULL || dice_one_in(dice, 2)))
        node = &scenario->nodes[scenario->size + dice_below(dice, servers)];
    if (!scenario->has_assembled || node == NULL || node->process->ended)
        return false;
    sim_signal(node->process, on_termination, node);
    return true;
}
