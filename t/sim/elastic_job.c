/* Lays an elastic job out, and changes its members while it runs. */
#include "elastic.h"

#include <inttypes.h>

#include "base/text.h"
#include "sched/daemon.h"

enum {
    MOST_CHANGES = 6,
    SCHEDULER_HOST = 0,
};

/* ---- Nodes ---- */

static void run_daemon(void *argument) {
    struct member *member = argument;
    struct node *node = &member->node;
    struct bpsr_settings settings;
    struct bpsr_fault fault;
    if (bpsr_settings_load(&settings, NULL, node->settings, &fault) != 0)
        sim_fail("%s", fault.text);
    node->doing = "serving";
    int status = node->role == BPSR_ROLE_SERVER ? bpsr_server_run(&settings, &node->drain)
                                                : bpsr_sched_run(&settings);
    sim_record((uint64_t)status);
    if (status != 0 && (!member->job->has_changed ||
                        (member->job->must_survive && !member->job->is_over && !member->is_harmed &&
                         member->job->members[0].saved.step != BPSR_NO_STEP)))
        sim_fail("needless failure: it exited with status %d", status);
}

static void configure(struct member *member) {
    struct elastic_job *job = member->job;
    struct node *node = &member->node;
    layout_set(node, "DMLC_PS_ROOT_URI=%s", sim_host_address(SCHEDULER_HOST).text);
    layout_protect(node, job->protection);
    layout_set(node, "BPSR_JOIN_TIMEOUT=%g", bpsr_seconds(JOIN_TIMEOUT_NS));
    layout_set(node, "BPSR_PEER_TIMEOUT=%g", bpsr_seconds(PEER_TIMEOUT_NS));
    layout_set(node, "BPSR_CORES=%d", 1 + dice_below(&job->dice, 2));
    if (node->role == BPSR_ROLE_SERVER) {
        if (!dice_one_in(&job->dice, 40))
            layout_set(node, "BPSR_SERVER_SHARE=100");
        return;
    }
    layout_set(node, "BPSR_MIN_SIZE=%d", job->min_size);
    layout_set(node, "DMLC_NUM_WORKER=%d", job->machine_count);
    layout_set(node, "DMLC_NUM_SERVER=%d", job->server_count);
    if (node->role != BPSR_ROLE_WORKER)
        return;
    layout_set(node, "DMLC_WORKER_ID=%d", node->host);
    layout_set(node, "BYTEPS_LOCAL_RANK=%d", member->local_rank);
    layout_set(node, "BYTEPS_LOCAL_SIZE=%d", member->local_size);
    layout_set(node, "BPSR_EMBED_SERVER=%d", job->embeds_servers);
}

static struct member *add_member(struct elastic_job *job, enum bpsr_role role, int host,
                                 int local_rank, int local_size) {
    if (job->member_count == MOST_MEMBERS)
        sim_fail("the job has more processes than MOST_MEMBERS");
    struct member *member = &job->members[job->member_count++];
    *member = (struct member){.node = {.role = role, .host = host, .doing = "starting"},
                              .job = job,
                              .local_rank = local_rank,
                              .local_size = local_size,
                              .saved.step = BPSR_NO_STEP};
    member->node.dice.state = dice_roll(&job->dice);
    return member;
}

static void start(struct member *member) {
    static const char *const roles[] = {[BPSR_ROLE_WORKER] = "worker",
                                        [BPSR_ROLE_SERVER] = "server",
                                        [BPSR_ROLE_SCHEDULER] = "sched"};
    struct node *node = &member->node;
    char name[24];
    snprintf(name, sizeof name, "%s %d", roles[node->role], (int)(member - member->job->members));
    configure(member);
    node->process = sim_spawn(
        name, node->host, dice_spread(&member->job->dice, BPSR_MICROSECOND, 200 * BPSR_MILLISECOND),
        node->role == BPSR_ROLE_WORKER ? elastic_rank_main : run_daemon, member);
    sim_say("%s is pid %d on host%d", name, node->process->pid, node->host);
}

static void add_machine(struct elastic_job *job) {
    int host = job->host_count++, ranks = dice_one_in(&job->dice, 3) ? 2 : 1;
    for (int local_rank = 0; local_rank < ranks; local_rank++)
        add_member(job, BPSR_ROLE_WORKER, host, local_rank, ranks);
}

static void add_server(struct elastic_job *job) {
    int host =
        dice_one_in(&job->dice, 4) ? dice_below(&job->dice, job->machine_count) : job->host_count++;
    add_member(job, BPSR_ROLE_SERVER, host, 0, 0);
}

/* ---- Changes. Each is given some node that is still running. ---- */

static void replace(struct member *victim) {
    struct elastic_job *job = victim->job;
    victim->is_harmed = true;
    job->tally->losses++;
    if (victim->node.role != BPSR_ROLE_SCHEDULER &&
        (job->must_survive || !dice_one_in(&job->dice, 3)))
        add_member(job, victim->node.role, victim->node.host, victim->local_rank,
                   victim->local_size);
}

static bool may_lose(const struct member *victim) {
    const struct elastic_job *job = victim->job;
    return !victim->is_harmed && (!job->must_survive || (victim != &job->members[0] &&
                                                         victim->node.role != BPSR_ROLE_SCHEDULER));
}

/* Before the first generation, an extra machine would stand in for one of its own. */
static bool may_grow(const struct elastic_job *job) {
    return job->members[0].generation > 0;
}

static void crash(struct member *victim) {
    if (!may_lose(victim))
        return;
    sim_kill(victim->node.process);
    replace(victim);
}

static void on_notice(void *argument) {
    bpsr_server_drain(&((struct node *)argument)->drain);
}

/* A worker drops out, and a server drains. */
static void give_notice(struct member *victim) {
    if (!may_lose(victim) || victim->node.role == BPSR_ROLE_SCHEDULER || !may_grow(victim->job))
        return;
    victim->wants_out = true;
    if (victim->node.role == BPSR_ROLE_SERVER)
        sim_signal(victim->node.process, on_notice, &victim->node);
    replace(victim);
}

static void grow(struct member *any) {
    if (may_grow(any->job))
        (dice_one_in(&any->job->dice, 3) ? add_server : add_machine)(any->job);
}

static int64_t choose_end_ns(struct elastic_job *job) {
    return sim_now_ns() + dice_spread(&job->dice, PEER_TIMEOUT_NS / 10, 3 * PEER_TIMEOUT_NS);
}

static void stop(struct member *victim) {
    struct sim_process *process = victim->node.process;
    process->stopped_until_ns = bpsr_max(process->stopped_until_ns, choose_end_ns(victim->job));
}

static void cut_host(struct member *victim) {
    sim_cut_host(victim->node.host, choose_end_ns(victim->job));
}

static void cut_connection(struct member *any) {
    sim_cut_connection(choose_end_ns(any->job));
}

static void reset(struct member *any) {
    (void)any;
    sim_reset_connection();
}

static void exhaust_memory(struct member *victim) {
    victim->node.process->memory_shortage =
        (struct sim_shortage){dice_below(&victim->job->dice, 100), 1};
}

enum {
    SURVIVABLE_CHANGES = 5 /* The first so many. */
};

static const struct {
    const char *name;
    void (*make)(struct member *member);
} changes[] = {
    {"a crash", crash},           {"a crash", crash},
    {"a crash", crash},           {"a notice", give_notice},
    {"a new node", grow},         {"a stop", stop},
    {"a host cut off", cut_host}, {"a cut connection", cut_connection},
    {"a reset", reset},           {"a lack of memory", exhaust_memory},
};

struct pending_change {
    struct sim_event event;
    struct elastic_job *job;
};

static void plan_change(struct elastic_job *job);

static void make_change(struct sim_event *event) {
    struct elastic_job *job = BPSR_CONTAINER(event, struct pending_change, event)->job;
    int known = job->member_count;
    struct member *member = &job->members[dice_below(&job->dice, known)];
    int kind =
        dice_below(&job->dice, job->must_survive ? SURVIVABLE_CHANGES : (int)BPSR_COUNT(changes));
    if (!member->node.process->ended) {
        sim_say("CHANGE: %s, near %s", changes[kind].name, member->node.process->name);
        job->has_changed = true;
        changes[kind].make(member);
    }
    for (int i = known; i < job->member_count; i++)
        start(&job->members[i]);
    /* One that comes while the job is dealing with this. */
    if (dice_one_in(&job->dice, 2))
        plan_change(job);
}

static void plan_change(struct elastic_job *job) {
    if (job->changes_left == 0)
        return;
    job->changes_left--;
    struct pending_change *change = sim_allocate(sizeof *change);
    change->job = job;
    sim_schedule(&change->event,
                 sim_now_ns() + dice_spread(&job->dice, BPSR_MICROSECOND, 100 * BPSR_MILLISECOND),
                 make_change);
}

void elastic_pass_milestone(struct elastic_job *job) {
    job->milestones++;
    if (dice_one_in(&job->dice, job->change_odds))
        plan_change(job);
}

/* ---- The run ---- */

static void lay_out(struct elastic_job *job) {
    struct dice *dice = &job->dice;
    job->must_survive = !dice_one_in(dice, 3);
    job->machine_count = 1 + dice_below(dice, 4);
    job->server_count = dice_below(dice, 3);
    job->embeds_servers = job->server_count == 0 || !dice_one_in(dice, 4);
    job->steps = (int)dice_between(dice, 4, 16);
    job->steps_per_commit = 1 + dice_below(dice, 3);
    for (int tensor = 0; tensor < TENSORS_PER_STEP; tensor++)
        job->counts[tensor] = (size_t)dice_spread(dice, 1, 40000);
    for (int machine = 0; machine < job->machine_count; machine++)
        add_machine(job);
    job->min_size = 1 + dice_below(dice, job->member_count);
    job->changes_left = MOST_CHANGES;
    job->change_odds = 1 + job->steps * job->member_count / 4;
    for (int server = 0; server < job->server_count; server++)
        add_server(job);
    add_member(job, BPSR_ROLE_SCHEDULER, SCHEDULER_HOST, 0, 0);
}

static void report_hang(const struct elastic_job *job) {
    char stuck[2048] = "";
    for (const struct member *each = job->members; each < job->members + job->member_count;
         each++) {
        if (!each->node.process->ended)
            bpsr_text_append(stuck, sizeof stuck, "\n  %s is %s", each->node.process->name,
                             each->node.doing);
    }
    sim_fail("hang: no worker has moved for %g s%s", bpsr_seconds(PATIENCE_NS), stuck);
}

void elastic_run(struct dice dice, struct elastic_tally *tally) {
    struct elastic_job *job = sim_allocate(sizeof *job);
    job->dice = dice;
    job->protection = protection_for(dice);
    job->tally = tally;
    lay_out(job);
    sim_say("the job has %d steps, a minimum of %d, and %s survive", job->steps, job->min_size,
            job->must_survive ? "must" : "need not");
    for (int i = 0; i < job->member_count; i++)
        start(&job->members[i]);
    for (int64_t seen = 0; !sim_run(sim_now_ns() + PATIENCE_NS); seen = job->milestones) {
        if (job->milestones == seen)
            report_hang(job);
    }
    tally->seeds++;
    tally->finished += job->is_over;
}

void elastic_print(const struct elastic_tally *tally, uint64_t trace) {
    printf("%" PRIu64 " elastic seeds passed (%" PRIu64 " finished): %" PRIu64
           " generations, %" PRIu64 " nodes lost, %" PRIu64 " newcomers, %" PRIu64
           " exact steps; trace %016" PRIx64 "\n",
           tally->seeds, tally->finished, tally->generations, tally->losses, tally->newcomers,
           tally->exact_steps, trace);
}
