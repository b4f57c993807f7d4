/* What goes wrong, and when. A job must survive the mild faults, and may fail on the others. */
#include "scenario.h"

#define MILD_STALL_NS (PEER_TIMEOUT_NS / 5)

enum {
    MOST_FAULTS = 3,
    MOST_CHANGES = 4,
    MOST_LOSSES = 4,
};

struct fault {
    struct bpsr_list in_scenario;
    struct sim_event event;
    struct scenario *scenario;
    const struct fault_kind *kind;
    int64_t milestone;
    struct node *node; /* The victim, or one on the victim's host. */
    struct dice dice;
};

struct fault_kind {
    const char *name;
    bool (*strike)(struct fault *fault); /* False if it found nothing to strike. */
    int weight;
    bool is_mild;
};

/* Some of the long ones are too short to be fatal. */
static int64_t choose_end_ns(struct fault *fault) {
    return sim_now_ns() + (fault->kind->is_mild
                               ? dice_spread(&fault->dice, BPSR_MILLISECOND, MILD_STALL_NS)
                               : dice_spread(&fault->dice, MILD_STALL_NS, 4 * PEER_TIMEOUT_NS));
}

static bool crash(struct fault *fault) {
    if (fault->scenario->has_assembled)
        fault->scenario->crashed = fault->node;
    sim_kill(fault->node->process);
    return true;
}

static bool stop(struct fault *fault) {
    struct sim_process *process = fault->node->process;
    process->stopped_until_ns = bpsr_max(process->stopped_until_ns, choose_end_ns(fault));
    return true;
}

/* A dial that is reset isn't repeated. */
static bool reset(struct fault *fault) {
    struct scenario *scenario = fault->scenario;
    bool has_struck = sim_reset_connection();
    scenario->severe_faults += has_struck && !scenario->has_assembled;
    scenario->tally->resets += has_struck;
    scenario->has_reset |= has_struck;
    return has_struck;
}

/* Only the cipher can promise to notice it. */
static bool damage(struct fault *fault) {
    bool has_struck = fault->scenario->protection == ENCRYPTED && sim_damage_connection();
    fault->scenario->has_damage |= has_struck;
    return has_struck;
}

static int64_t choose_end_of_cut_ns(struct fault *fault) {
    return !fault->kind->is_mild && dice_one_in(&fault->dice, 2) ? BPSR_NEVER
                                                                 : choose_end_ns(fault);
}

static bool cut_connection(struct fault *fault) {
    return sim_cut_connection(choose_end_of_cut_ns(fault));
}

static bool cut_host(struct fault *fault) {
    sim_cut_host(fault->node->host, choose_end_of_cut_ns(fault));
    return true;
}

/* Only where the job can go round it: there are servers, and none is behind it. */
static bool raise_firewall(struct fault *fault) {
    const struct scenario *scenario = fault->scenario;
    if (scenario->spares_hosts >> fault->node->host % 64 & 1)
        return false;
    bool has_servers = false;
    for (int i = scenario->size; i < scenario->node_count; i++) {
        const struct node *node = &scenario->nodes[i];
        if (node->role == BPSR_ROLE_SERVER && node->host == fault->node->host)
            return false;
        has_servers |= node->role == BPSR_ROLE_SERVER;
    }
    if (has_servers)
        sim_raise_firewall(fault->node->host);
    fault->scenario->has_firewall |= has_servers;
    return has_servers;
}

static bool abort_job(struct fault *fault) {
    fault->node->wants_abort = true;
    return fault->node->role == BPSR_ROLE_WORKER;
}

static bool abort_group(struct fault *fault) {
    fault->node->wants_group_abort = true;
    return fault->node->role == BPSR_ROLE_WORKER;
}

static bool oversleep(struct fault *fault) {
    fault->node->overslept_ns = 2 * SHORT_OP_TIMEOUT_NS;
    return fault->node->role == BPSR_ROLE_WORKER;
}

static struct sim_shortage choose_shortage(struct fault *fault, int64_t most_granted) {
    struct sim_shortage shortage = {0};
    shortage.granted = dice_spread(&fault->dice, 1, most_granted) - 1;
    shortage.refused = dice_one_in(&fault->dice, 2) ? 1 : dice_spread(&fault->dice, 1, 64);
    return shortage;
}

static bool exhaust_memory(struct fault *fault) {
    fault->node->process->memory_shortage = choose_shortage(fault, 100);
    return true;
}

static bool exhaust_descriptors(struct fault *fault) {
    fault->node->process->descriptor_shortage = choose_shortage(fault, 30);
    return true;
}

static bool add_server(struct fault *fault) {
    return servers_add(fault->scenario, &fault->dice);
}

static bool drain_server(struct fault *fault) {
    return servers_drain(fault->scenario, &fault->dice);
}

static bool kill_server(struct fault *fault) {
    return servers_kill(fault->scenario, &fault->dice);
}

static bool stall_server(struct fault *fault) {
    return servers_stall(fault->scenario, &fault->dice);
}

static bool restart_scheduler(struct fault *fault) {
    return servers_restart_scheduler(fault->scenario, &fault->dice);
}

static const struct fault_kind losses[] = {
    {"a server's death", kill_server, 6, true},
    {"a server's long stall", stall_server, 1, true},
    {"a restart of the scheduler", restart_scheduler, 3, true},
    {"a reset", reset, 2, true},
};

static const struct fault_kind changes[] = {
    {"a new server", add_server, 1, true},
    {"a server's notice", drain_server, 1, true},
};

static const struct fault_kind kinds[] = {
    {"a short stop", stop, 2, true},
    {"a short stall of a connection", cut_connection, 2, true},
    {"a short stall of a host", cut_host, 1, true},
    {"a reset", reset, 6, true},
    {"a firewall", raise_firewall, 2, true},
    {"a group's abort", abort_group, 3, true},
    {"a crash", crash, 6, false},
    {"a long stop", stop, 2, false},
    {"damaged bytes", damage, 6, false},
    {"a cut connection", cut_connection, 2, false},
    {"a host cut off", cut_host, 1, false},
    {"an abort", abort_job, 1, false},
    {"a rank that oversleeps", oversleep, 1, false},
    {"a lack of memory", exhaust_memory, 4, false},
    {"a lack of descriptors", exhaust_descriptors, 1, false},
};

static void strike(struct sim_event *event) {
    struct fault *fault = BPSR_CONTAINER(event, struct fault, event);
    sim_say("FAULT: %s, near %s", fault->kind->name, fault->node->process->name);
    if (!fault->node->process->ended && fault->kind->strike(fault))
        fault->scenario->severe_faults += !fault->kind->is_mild;
    fault->scenario->severe_faults += servers_are_too_few(fault->scenario);
}

void faults_pass_milestone(struct scenario *scenario) {
    BPSR_LIST_EACH (node, &scenario->faults) {
        struct fault *fault = BPSR_CONTAINER(node, struct fault, in_scenario);
        if (fault->milestone == scenario->milestones)
            sim_schedule(&fault->event,
                         sim_now_ns() + dice_spread(&fault->dice, 100, 20 * BPSR_MILLISECOND),
                         strike);
    }
    scenario->milestones++;
}

static const struct fault_kind *choose_kind(struct dice *dice, const struct fault_kind *among,
                                            size_t count, bool must_be_mild) {
    const struct fault_kind *chosen = among;
    int total = 0;
    for (const struct fault_kind *kind = among; kind < among + count; kind++) {
        if (must_be_mild && !kind->is_mild)
            continue;
        total += kind->weight;
        if (dice_below(dice, total) < kind->weight)
            chosen = kind;
    }
    return chosen;
}

/* Half of them come at the same step as the last, and so while the job is recovering from that. */
static void add_losses(struct scenario *scenario, int64_t milestones) {
    struct dice *dice = &scenario->dice;
    int64_t milestone = 0;
    if (scenario->size > MOST_USUAL_RANKS || !(scenario->has_losses || dice_one_in(dice, 2)))
        return;
    for (int count = 1 + dice_below(dice, MOST_LOSSES); count > 0; count--) {
        struct fault *fault = sim_allocate(sizeof *fault);
        if (milestone == 0 || dice_one_in(dice, 2))
            milestone = dice_between(dice, 2 * (int64_t)scenario->size, milestones);
        *fault = (struct fault){
            .scenario = scenario, .node = &scenario->nodes[0], .milestone = milestone};
        fault->kind = choose_kind(dice, losses, BPSR_COUNT(losses), true);
        fault->dice.state = dice_roll(dice);
        bpsr_list_append(&scenario->faults, &fault->in_scenario);
    }
}

static void add_changes(struct scenario *scenario, int64_t milestones) {
    struct dice *dice = &scenario->dice;
    if (scenario->size > MOST_USUAL_RANKS || dice_one_in(dice, 3))
        return;
    for (int count = 1 + dice_below(dice, MOST_CHANGES); count > 0; count--) {
        struct fault *fault = sim_allocate(sizeof *fault);
        *fault = (struct fault){.scenario = scenario, .node = &scenario->nodes[0]};
        fault->kind = &changes[dice_below(dice, BPSR_COUNT(changes))];
        fault->milestone =
            dice_between(dice, scenario->size, (scenario->size + 2 * milestones) / 3);
        fault->dice.state = dice_roll(dice);
        bpsr_list_append(&scenario->faults, &fault->in_scenario);
    }
}

void faults_make(struct scenario *scenario) {
    struct dice *dice = &scenario->dice;
    int64_t milestones = 0;
    for (int rank = 0; rank < scenario->size; rank++)
        milestones += scenario->nodes[rank].step_count + 2;
    bool must_be_mild = dice_one_in(dice, 2) || scenario->is_gentle || scenario->has_losses,
         oversleeps = false;
    int count =
        must_be_mild ? dice_below(dice, MOST_FAULTS) : (int)dice_spread(dice, 1, MOST_FAULTS);
    bpsr_list_init(&scenario->faults);
    for (; count > 0; count--) {
        struct fault *fault = sim_allocate(sizeof *fault);
        fault->scenario = scenario;
        fault->kind = choose_kind(dice, kinds, BPSR_COUNT(kinds), must_be_mild);
        /* The first few are the ranks' starts. */
        bool early = fault->kind->strike == exhaust_descriptors ||
                     fault->kind->strike == raise_firewall || dice_one_in(dice, 8);
        fault->milestone = dice_between(dice, 0, (early ? scenario->size : milestones) - 1);
        fault->node = &scenario->nodes[dice_below(dice, scenario->node_count)];
        fault->dice.state = dice_roll(dice);
        oversleeps |= fault->kind->strike == oversleep;
        bpsr_list_append(&scenario->faults, &fault->in_scenario);
    }
    add_changes(scenario, milestones);
    add_losses(scenario, milestones);
    /* Otherwise it stays far beyond the simulator's patience, so waiting for it is a hang. */
    for (int rank = 0; oversleeps && rank < scenario->size; rank++)
        layout_set(&scenario->nodes[rank], "BPSR_OP_TIMEOUT=%g", bpsr_seconds(SHORT_OP_TIMEOUT_NS));
}
