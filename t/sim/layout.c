/* Chooses the weather, the machines, the nodes and their settings, and starts the processes. */
#include "scenario.h"

#include <inttypes.h>
#include <stdarg.h>

#include "base/text.h"
#include "sched/daemon.h"

enum {
    /* Every machine has lanes to every server, so a job above this size keeps those few. */
    LARGE_JOB_RANKS = 32,
    SETTING_BYTES = 64,
};

struct sim_weather weather_make(struct dice *dice) {
    static const int split_odds[] = {0, 2, 5, 20}, preempt_odds[] = {0, 3, 20, 200};
    struct sim_weather weather = {0};
    weather.scheduling_ns = dice_spread(dice, BPSR_MICROSECOND, BPSR_MILLISECOND);
    weather.latency_ns = dice_spread(dice, BPSR_MICROSECOND, 5 * BPSR_MILLISECOND);
    weather.hiccup_ns = dice_spread(dice, BPSR_MILLISECOND, 30 * BPSR_MILLISECOND);
    weather.hiccup_odds = dice_one_in(dice, 2) ? (int)dice_spread(dice, 50, 2000) : 0;
    weather.bytes_per_microsecond = dice_spread(dice, 10, 10000);
    weather.buffer_bytes = dice_spread(dice, 4 * BPSR_KIB, 4 * BPSR_MIB);
    weather.split_odds = split_odds[dice_below(dice, BPSR_COUNT(split_odds))];
    weather.preempt_odds = preempt_odds[dice_below(dice, BPSR_COUNT(preempt_odds))];
    weather.further_cards = dice_one_in(dice, 3) ? 1 + (int)dice_below(dice, 2) : 0;
    return weather;
}

void layout_set(struct node *node, const char *format, ...) {
    if (node->setting_count == MOST_SETTINGS)
        sim_fail("a node has more settings than MOST_SETTINGS");
    char *setting = sim_allocate(SETTING_BYTES);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(setting, SETTING_BYTES, format, arguments);
    va_end(arguments);
    node->settings[node->setting_count++] = setting;
}

/* Real handshakes take longer than all the rest of a run, so most seeds have none. */
enum protection protection_for(struct dice dice) {
    uint64_t roll = mix(dice.state, 0) % 24;
    return roll < 3 ? ENCRYPTED : roll < 4 ? PROVED : OPEN;
}

void layout_protect(struct node *node, enum protection protection) {
    layout_set(node, "%s", protection == OPEN ? "BPSR_OPEN=1" : "BPSR_TOKEN=simulated");
    layout_set(node, "BPSR_ENCRYPT=%d", protection == ENCRYPTED);
}

/* Hosts are numbered in the order of their lowest ranks, which is also the order of sums. */
static void seat_ranks(struct scenario *scenario) {
    struct dice *dice = &scenario->dice;
    int size = scenario->size, wanted = scenario->machine_count, used = 0;
    bool interleaved = dice_one_in(dice, 3);
    for (int rank = 0; rank < size; rank++) {
        bool opens = rank == 0 || dice_below(dice, size - rank) < wanted - used;
        if (opens)
            scenario->nodes[rank].host = used++;
        else
            scenario->nodes[rank].host = interleaved ? dice_below(dice, used) : used - 1;
    }
    scenario->summing_order = sim_allocate(size * sizeof(int));
    for (int host = 0, position = 0; host < used; host++) {
        for (int rank = 0; rank < size; rank++) {
            if (scenario->nodes[rank].host == host)
                scenario->summing_order[position++] = rank;
        }
    }
}

static void set_what_all_share(struct scenario *scenario, int server_count) {
    struct dice *dice = &scenario->dice;
    scenario->protection = scenario->size > LARGE_JOB_RANKS ? OPEN : protection_for(*dice);
    int share = dice_one_in(dice, 2) ? 0 : 100;
    if (!dice_one_in(dice, 3))
        scenario->partition_bytes = dice_spread(dice, BPSR_KIB, 256 * BPSR_KIB);
    for (int i = 0; i < scenario->node_count; i++) {
        struct node *node = &scenario->nodes[i];
        layout_set(node, "BPSR_PEER_TIMEOUT=%g", bpsr_seconds(PEER_TIMEOUT_NS));
        layout_set(node, "BPSR_JOIN_TIMEOUT=%g", bpsr_seconds(JOIN_TIMEOUT_NS));
        layout_set(node, "DMLC_NUM_SERVER=%d", server_count);
        if (share != 0)
            layout_set(node, "BPSR_SERVER_SHARE=%d", share);
        layout_protect(node, scenario->protection);
        if (scenario->partition_bytes > 0)
            layout_set(node, "BYTEPS_PARTITION_BYTES=%" PRId64, scenario->partition_bytes);
        if (node->role != BPSR_ROLE_WORKER)
            layout_set(node, "DMLC_PS_ROOT_URI=%s", scenario->address);
    }
}

static void set_what_may_differ(struct scenario *scenario, int server_count) {
    struct dice *dice = &scenario->dice;
    bool is_large = scenario->size > LARGE_JOB_RANKS;
    int most_cores = is_large ? 1 : 1 + dice_below(dice, 3);
    int least_cores = dice_one_in(dice, 2) ? most_cores : 1;
    int credit = dice_one_in(dice, 2) ? 1 + dice_below(dice, 4) : 0;
    int own_credit_odds = dice_one_in(dice, 3) ? 2 : 0;
    int no_sharing_odds = dice_one_in(dice, 6) ? 1 + dice_below(dice, 3) : 0;
    int no_serving_odds = server_count > 0 && dice_one_in(dice, 4) ? 1 + dice_below(dice, 2) : 0;
    if (is_large && scenario->machine_count > LARGE_JOB_RANKS)
        no_serving_odds = 1;
    for (int i = 0; i < scenario->node_count; i++) {
        struct node *node = &scenario->nodes[i];
        layout_set(node, "BPSR_CORES=%d", (int)dice_between(dice, least_cores, most_cores));
        if (dice_one_in(dice, 10))
            layout_set(node, "BPSR_KERNELS=scalar");
        if (dice_one_in(dice, no_sharing_odds))
            layout_set(node, "BPSR_SHM=0");
        if (node->role != BPSR_ROLE_WORKER)
            continue;
        layout_set(node, "BYTEPS_SCHEDULING_CREDIT=%d",
                   dice_one_in(dice, own_credit_odds) ? (int)dice_spread(dice, 1, 32) : credit);
        if (dice_one_in(dice, no_serving_odds))
            layout_set(node, "BPSR_EMBED_SERVER=0");
        else
            node->may_embed = true;
        if (scenario->address[0] == '\0') {
            layout_set(node, "RANK=%d", node->rank);
            layout_set(node, "LOCAL_RANK=%d", node->rank);
            layout_set(node, "WORLD_SIZE=%d", scenario->size);
            layout_set(node, "LOCAL_WORLD_SIZE=%d", scenario->size);
        }
    }
}

void layout_make(struct scenario *scenario, int size) {
    struct dice *dice = &scenario->dice;
    if (size == 0)
        size = dice_one_in(dice, 50) ? 1 : (int)dice_between(dice, 2, MOST_USUAL_RANKS);
    scenario->size = size;
    scenario->machine_count = (int)dice_between(dice, size > LARGE_JOB_RANKS ? size / 16 : 1,
                                                dice_one_in(dice, 4) ? size : (size + 2) / 2);
    int server_count = dice_one_in(dice, 2) && !scenario->has_losses ? 0 : 1 + dice_below(dice, 4);
    if (scenario->suits_board) {
        scenario->machine_count = size > 2 && dice_one_in(dice, 4) ? 2 : 1;
        server_count *= scenario->machine_count > 1;
    }
    if (scenario->machine_count > LARGE_JOB_RANKS)
        server_count = 4;
    scenario->has_daemon_scheduler = dice_one_in(dice, 2) || scenario->has_losses;
    scenario->node_count = size + server_count + scenario->has_daemon_scheduler;
    scenario->nodes = sim_allocate(scenario->node_count * sizeof(struct node));
    int host_count = scenario->machine_count, scheduler_host = 0;
    for (int i = 0; i < scenario->node_count; i++) {
        struct node *node = &scenario->nodes[i];
        *node = (struct node){.scenario = scenario, .rank = i, .last_step = NONE};
        node->dice.state = dice_roll(dice);
        if (i < size)
            continue;
        node->role = i < size + server_count ? BPSR_ROLE_SERVER : BPSR_ROLE_SCHEDULER;
        node->host = dice_one_in(dice, 3) ? dice_below(dice, host_count) : host_count++;
        if (node->role == BPSR_ROLE_SCHEDULER)
            scheduler_host = node->host;
    }
    seat_ranks(scenario);
    if (scenario->node_count > size || scenario->machine_count > 1 || dice_one_in(dice, 3))
        snprintf(scenario->address, sizeof scenario->address, "%s:9000",
                 sim_host_address(scheduler_host).text);
    set_what_all_share(scenario, server_count);
    set_what_may_differ(scenario, server_count);
}

void layout_run_daemon(void *argument) {
    struct node *node = argument;
    struct bpsr_settings settings;
    struct bpsr_fault fault;
    if (bpsr_settings_load(&settings, NULL, node->settings, &fault) != 0)
        sim_fail("%s", fault.text);
    node->doing = "serving";
    oracle_check_daemon(node, node->role == BPSR_ROLE_SERVER
                                  ? bpsr_server_run(&settings, &node->drain)
                                  : bpsr_sched_run(&settings));
}

void layout_start(struct scenario *scenario) {
    int64_t latest_ns = dice_spread(&scenario->dice, BPSR_MICROSECOND, 100 * BPSR_MILLISECOND);
    for (int i = 0; i < scenario->node_count; i++) {
        struct node *node = &scenario->nodes[i];
        char name[24] = "scheduler", settings[MOST_SETTINGS * SETTING_BYTES] = "";
        if (node->role == BPSR_ROLE_WORKER)
            snprintf(name, sizeof name, "rank %d", i);
        else if (node->role == BPSR_ROLE_SERVER)
            snprintf(name, sizeof name, "server %d", i - scenario->size);
        node->doing = "starting";
        node->process =
            sim_spawn(name, node->host, dice_between(&scenario->dice, 0, latest_ns),
                      node->role == BPSR_ROLE_WORKER ? rank_main : layout_run_daemon, node);
        for (int setting = 0; setting < node->setting_count; setting++)
            bpsr_text_append(settings, sizeof settings, " %s", node->settings[setting]);
        sim_say("%s is pid %d on host%d:%s", name, node->process->pid, node->host, settings);
    }
}
