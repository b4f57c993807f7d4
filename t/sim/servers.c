/* Daemons that come to a running job, drain, or are lost. None of that may fail a call. */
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

/* NULL if that one has ended. */
static struct node *choose_server(const struct scenario *scenario, struct dice *dice) {
    int servers = scenario->node_count - scenario->size - scenario->has_daemon_scheduler;
    struct node *node = scenario->last_spare;
    if (servers > 0 && (node == NULL || dice_one_in(dice, 2)))
        node = &scenario->nodes[scenario->size + dice_below(dice, servers)];
    return node != NULL && !node->process->ended ? node : NULL;
}

bool servers_drain(struct scenario *scenario, struct dice *dice) {
    struct node *node = choose_server(scenario, dice);
    if (!scenario->has_assembled || node == NULL)
        return false;
    sim_signal(node->process, on_termination, node);
    scenario->has_drained = true;
    return true;
}

static struct node *choose_victim(struct scenario *scenario, struct dice *dice) {
    struct node *node =
        scenario->ranks_started == scenario->size ? choose_server(scenario, dice) : NULL;
    if (node != NULL)
        sim_say("the victim is %s", node->process->name);
    scenario->lost_servers += node != NULL;
    return node;
}

bool servers_kill(struct scenario *scenario, struct dice *dice) {
    struct node *node = choose_victim(scenario, dice);
    if (node != NULL)
        sim_kill(node->process);
    return node != NULL;
}

static bool is_alone(const struct scenario *scenario, const struct node *server) {
    for (const struct node *node = scenario->nodes; node < scenario->nodes + scenario->node_count;
         node++) {
        if (node->host == server->host && node->role != BPSR_ROLE_SERVER)
            return false;
    }
    return true;
}

/* It mostly comes back, and must then do no harm. */
bool servers_stall(struct scenario *scenario, struct dice *dice) {
    struct node *node = choose_victim(scenario, dice);
    int64_t end_ns = sim_now_ns() + dice_between(dice, PEER_TIMEOUT_NS / 2, 2 * PEER_TIMEOUT_NS);
    if (node == NULL)
        return false;
    scenario->has_long_stall = true;
    if (is_alone(scenario, node) && dice_one_in(dice, 2))
        sim_cut_host(node->host, dice_one_in(dice, 3) ? BPSR_NEVER : end_ns);
    else
        node->process->stopped_until_ns = bpsr_max(node->process->stopped_until_ns, end_ns);
    return true;
}

bool servers_restart_scheduler(struct scenario *scenario, struct dice *dice) {
    if (scenario->ranks_started < scenario->size || !scenario->has_daemon_scheduler)
        return false;
    struct node *node = sim_allocate(sizeof *node);
    const struct node *last = scenario->scheduler != NULL
                                  ? scenario->scheduler
                                  : &scenario->nodes[scenario->node_count - 1];
    if (last->process->ended)
        return false;
    sim_kill(last->process);
    *node = *last;
    node->is_spare = true;
    node->process =
        sim_spawn("a new scheduler", node->host,
                  dice_spread(dice, 10 * BPSR_MICROSECOND, BPSR_SECOND), layout_run_daemon, node);
    scenario->scheduler = node;
    scenario->lost_schedulers++;
    return true;
}

/* After a leaver the others fail their calls, and may shut down early too. */
static bool has_rank_to_sum(const struct scenario *scenario) {
    for (int rank = 0; rank < scenario->size; rank++) {
        const struct node *node = &scenario->nodes[rank];
        if (node->may_embed && (scenario->leaver == NONE || node->job != NULL))
            return true;
    }
    return false;
}

/* Without a scheduler, a server that loses a rank can't know that the fault is its own. */
bool servers_are_too_few(const struct scenario *scenario) {
    return (scenario->lost_servers > 0 && (!has_rank_to_sum(scenario) || scenario->has_firewall)) ||
           (scenario->has_firewall && scenario->has_reset) ||
           (scenario->lost_schedulers > 0 && scenario->has_long_stall);
}
