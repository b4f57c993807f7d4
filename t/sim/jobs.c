/* Several jobs whose ranks come to one bpsr-sched in random order. Their names differ in a single
 * part, and each rank's input tells its job, so a sum across jobs is never right. */
#include "jobs.h"

#include <inttypes.h>
#include <string.h>

#include "base/text.h"
#include "sched/daemon.h"

enum {
    MOST_JOBS = 3,
    MOST_RANKS = 4,
    MOST_SERVERS = 2,
    ELEMENTS = 300,
    MOST_LOSSES = 4,
    DAEMONS_HOST = MOST_JOBS * MOST_RANKS,
};

enum naming {
    BY_ID,
    BY_NONCE,
    ELASTIC_NAMINGS, /* Only those above count in an elastic job. */
    BY_RUN = ELASTIC_NAMINGS,
    BY_MASTER,
    BY_MASTERS_PORT,
    BY_SLURM_STEP,
    BY_NAMESPACE,
    NAMINGS,
};

struct rank {
    struct node node;
    struct job *job;
};

struct job {
    struct crowd *crowd;
    int number, size;
    int absent;   /* The rank that never comes, or NONE. */
    int quitter;  /* In such a job, one that gives up early, or NONE. */
    bool is_long; /* It runs for longer than the join timeout, and must hold up no other. */
    bool aborts;  /* In the middle of a sum, which must harm no other. */
    int running, finished;
    struct rank ranks[MOST_RANKS];
};

struct crowd {
    struct dice dice;
    struct jobs_tally *tally;
    bool persists, is_elastic;
    bool restarts_servers; /* Each serves one job, and another then takes its place. */
    enum naming naming;
    enum protection protection;
    int job_count, server_count, ranks_running;
    struct job jobs[MOST_JOBS];
    struct node daemons[1 + MOST_SERVERS];
    int losses_left; /* They begin once every rank runs, and the ranks sum until they are over. */
    bool has_losses, is_lost[1 + MOST_SERVERS];
    int ranks_started;
    struct sim_event loss, end;
};

/* ---- Ranks, and what they may see ---- */

static int64_t input_of(const struct job *job, int rank, int element) {
    return (int64_t)(mix(job->number * MOST_RANKS + rank, element) >> 8);
}

/* Gives whether any rank voted. */
static bool check_sum(const struct rank *self, bpsr_job *handle, bool vote) {
    const struct job *job = self->job;
    int64_t values[ELEMENTS + 1] = {[ELEMENTS] = vote};
    bpsr_op *op;
    for (int i = 0; i < ELEMENTS; i++)
        values[i] = input_of(job, self->node.rank, i);
    if (bpsr_push_pull(handle, values, values, ELEMENTS + 1, BPSR_INT64, BPSR_SUM, NULL, &op) !=
            0 ||
        bpsr_wait(op) != 0)
        sim_fail("needless failure: %s", bpsr_error());
    for (int i = 0; i < ELEMENTS; i++) {
        for (int rank = 0; rank < job->size; rank++)
            values[i] -= input_of(job, rank, i);
        if (values[i] != 0)
            sim_fail("jobs mixed: the sum is not that of job %d's ranks", job->number);
    }
    job->crowd->tally->exact_sums++;
    return values[ELEMENTS] > 0;
}

static void abort_midway(struct rank *self, bpsr_job *handle) {
    int64_t values[ELEMENTS] = {0};
    bpsr_op *op = NULL;
    bpsr_push_pull(handle, values, values, ELEMENTS, BPSR_INT64, BPSR_SUM, NULL, &op);
    sim_sleep(dice_spread(&self->node.dice, 1, 300 * BPSR_MILLISECOND));
    bpsr_abort(handle, "the simulator said so");
    if (op != NULL)
        bpsr_wait(op);
}

/* All come within seconds, and an incomplete job waits for much longer than that. */
static void check_start(const struct job *job, int64_t waited_ns) {
    if (waited_ns > JOIN_TIMEOUT_NS / 2)
        sim_fail("starved: job %d waited %g s to start", job->number, bpsr_seconds(waited_ns));
    for (const struct job *other = job->crowd->jobs; other < job; other++)
        job->crowd->tally->overlaps += other->running > 0;
}

static void check_failure(const struct job *job, int status) {
    const char *text = bpsr_error();
    char missing[32];
    snprintf(missing, sizeof missing, "waiting for rank %d", job->absent);
    job->crowd->tally->failed_joins++;
    if (!job->crowd->persists) {
        /* It came second, or after the scheduler had gone, or the first job was incomplete. */
        if (status == BPSR_ERR_CONFIG && strstr(text, "but this worker belongs to job") == NULL)
            sim_fail("wrong error: it doesn't show both names: %s", text);
    } else if (job->absent == NONE) {
        sim_fail("needless failure: job %d has all its ranks, but: %s", job->number, text);
    } else if (status == BPSR_ERR_TIMEOUT) {
        if (job->quitter == NONE && !job->crowd->is_elastic && strstr(text, missing) == NULL)
            sim_fail("wrong error: job %d lacks rank %d, but: %s", job->number, job->absent, text);
    } else if (status != BPSR_ERR_PEER || job->quitter == NONE) {
        sim_fail("wrong error: job %d is only incomplete, but: %s", job->number, text);
    }
}

static void end_daemons(struct sim_event *event) {
    struct crowd *crowd = BPSR_CONTAINER(event, struct crowd, end);
    for (int i = 0; i <= crowd->server_count; i++) {
        if (!crowd->daemons[i].process->ended)
            sim_kill(crowd->daemons[i].process);
        else if (crowd->persists && !crowd->is_lost[i])
            sim_fail("needless failure: %s didn't persist", crowd->daemons[i].process->name);
    }
}

static void daemon_run(void *argument) {
    struct node *node = argument;
    struct bpsr_settings settings;
    struct bpsr_fault fault;
    if (bpsr_settings_load(&settings, NULL, node->settings, &fault) != 0)
        sim_fail("%s", fault.text);
    sim_record((uint64_t)(node->role == BPSR_ROLE_SERVER ? bpsr_server_run(&settings, NULL)
                                                         : bpsr_sched_run(&settings)));
}

/* Half of them come while the jobs are recovering from the last. */
static void strike(struct sim_event *event) {
    struct crowd *crowd = BPSR_CONTAINER(event, struct crowd, loss);
    struct dice *dice = &crowd->dice;
    int number = dice_below(dice, crowd->server_count + 2);
    if (number > crowd->server_count) {
        sim_say("FAULT: a reset");
        sim_reset_connection();
    } else if (!crowd->is_lost[number]) {
        struct node *node = &crowd->daemons[number];
        sim_say("FAULT: the death of %s", node->process->name);
        sim_kill(node->process);
        crowd->is_lost[number] = number > 0 && dice_one_in(dice, 2);
        if (!crowd->is_lost[number])
            node->process =
                sim_spawn(number == 0 ? "scheduler" : "server", DAEMONS_HOST + number,
                          dice_spread(dice, BPSR_MICROSECOND, BPSR_SECOND), daemon_run, node);
    }
    crowd->tally->losses++;
    if (--crowd->losses_left > 0)
        sim_schedule(event, sim_now_ns() + dice_spread(dice, BPSR_MICROSECOND, BPSR_SECOND),
                     strike);
}

static void sum_through_losses(struct rank *self, bpsr_job *handle) {
    struct crowd *crowd = self->job->crowd;
    if (++crowd->ranks_started == crowd->ranks_running)
        sim_schedule(&crowd->loss,
                     sim_now_ns() + dice_spread(&crowd->dice, 1, 10 * BPSR_MILLISECOND), strike);
    while (crowd->ranks_started < crowd->ranks_running)
        sim_sleep(5 * BPSR_MILLISECOND);
    while (check_sum(self, handle, crowd->losses_left > 0))
        sim_sleep(dice_spread(&self->node.dice, 1, 50 * BPSR_MILLISECOND));
}

static void rank_run(void *argument) {
    struct rank *self = argument;
    struct job *job = self->job;
    struct crowd *crowd = job->crowd;
    bpsr_job *handle;
    int64_t began_ns = sim_now_ns();
    if (bpsr_init_start(
            &handle, BPSR_CONFIG(.settings = self->node.settings, .ignore_environment = true)) != 0)
        sim_fail("needless failure: %s", bpsr_error());
    int status = bpsr_init_wait(
        handle, self->node.rank == job->quitter ? dice_below(&self->node.dice, 2000) : -1);
    sim_record((uint64_t)status);
    if (status == 0 && job->aborts) {
        abort_midway(self, handle);
    } else if (status == 0) {
        job->running++;
        check_sum(self, handle, false);
        check_start(job, sim_now_ns() - began_ns);
        if (crowd->has_losses)
            sum_through_losses(self, handle);
        sim_sleep(job->is_long ? JOIN_TIMEOUT_NS * 5 / 4
                               : dice_spread(&self->node.dice, 1, 300 * BPSR_MILLISECOND));
        check_sum(self, handle, false);
        job->running--;
        job->finished++;
    } else if (status != BPSR_PENDING && !job->aborts) {
        check_failure(job, status);
    }
    if (bpsr_shutdown(handle) != 0 && status == 0 && !job->aborts)
        sim_fail("needless failure: %s", bpsr_error());
    if (--crowd->ranks_running == 0)
        sim_schedule(&crowd->end, sim_now_ns() + BPSR_SECOND, end_daemons);
}

static void restart_server(void *argument) {
    for (;;) {
        daemon_run(argument);
        sim_sleep(BPSR_SECOND);
    }
}

/* ---- Laying out ---- */

static void set_what_all_share(const struct crowd *crowd, struct node *node) {
    layout_set(node, "DMLC_PS_ROOT_URI=%s", sim_host_address(DAEMONS_HOST).text);
    layout_set(node, "DMLC_NUM_SERVER=%d", crowd->server_count);
    layout_set(node, "BPSR_CORES=1");
    layout_protect(node, crowd->protection);
    layout_set(node, "BPSR_SERVER_SHARE=100");
    layout_set(node, "BYTEPS_FORCE_DISTRIBUTED=1");
}

static void set_place_and_name(struct crowd *crowd, const struct job *job, struct node *node) {
    enum naming naming = crowd->naming;
    if (naming == BY_SLURM_STEP) {
        layout_set(node, "SLURM_PROCID=%d", node->rank);
        layout_set(node, "SLURM_STEP_NUM_TASKS=%d", job->size);
        layout_set(node, "SLURM_JOB_ID=7");
        layout_set(node, "SLURM_STEP_ID=%d", job->number);
        return;
    }
    if (naming == BY_NAMESPACE) {
        layout_set(node, "OMPI_COMM_WORLD_RANK=%d", node->rank);
        layout_set(node, "OMPI_COMM_WORLD_SIZE=%d", job->size);
        layout_set(node, "PMIX_NAMESPACE=%d", job->number);
        return;
    }
    int master = (naming == BY_MASTER ? job : crowd->jobs)->ranks[0].node.host;
    bool says_loopback = node->host == master && crowd->persists && dice_one_in(&crowd->dice, 2);
    layout_set(node, "RANK=%d", node->rank);
    layout_set(node, "WORLD_SIZE=%d", job->size);
    layout_set(node, "MASTER_ADDR=%s", says_loopback ? "127.0.0.1" : sim_host_address(master).text);
    layout_set(node, "MASTER_PORT=%d", 29500 + (naming == BY_MASTERS_PORT) * job->number);
    layout_set(node, "TORCHELASTIC_RUN_ID=run%d", (naming == BY_RUN) * job->number);
    if (naming == BY_ID || naming == BY_NONCE)
        layout_set(node, "%s=%d", naming == BY_ID ? "BPSR_JOB_ID" : "BPSR_JOB_NONCE", job->number);
}

static void lay_out_job(struct crowd *crowd, int number, int size) {
    struct dice *dice = &crowd->dice;
    struct job *job = &crowd->jobs[number];
    *job = (struct job){
        .crowd = crowd, .number = number, .size = size, .absent = NONE, .quitter = NONE};
    if (size > 1 && dice_one_in(dice, 5) && !crowd->has_losses) {
        job->absent = dice_below(dice, size);
        job->quitter = dice_one_in(dice, 3) ? (job->absent + 1) % size : NONE;
    }
    job->is_long =
        crowd->persists && !crowd->restarts_servers && job->absent == NONE && dice_one_in(dice, 8);
    job->aborts =
        crowd->persists && job->absent == NONE && dice_one_in(dice, 5) && !crowd->has_losses;
    bool shares_hosts = dice_one_in(dice, 2);
    for (int rank = 0; rank < size; rank++) {
        struct node *node = &job->ranks[rank].node;
        job->ranks[rank].job = job;
        node->rank = rank;
        node->dice.state = dice_roll(dice);
        node->host = rank > 0 && shares_hosts ? dice_below(dice, 3) : number + rank * MOST_JOBS;
        set_what_all_share(crowd, node);
        set_place_and_name(crowd, job, node);
        layout_set(node, "BPSR_JOIN_TIMEOUT=%g", bpsr_seconds(JOIN_TIMEOUT_NS));
        if (rank == job->absent)
            continue;
        char name[24];
        snprintf(name, sizeof name, "job %d rank %d", number, rank);
        crowd->ranks_running++;
        node->process = sim_spawn(name, node->host, dice_between(dice, 0, 2 * BPSR_SECOND),
                                  rank_run, &job->ranks[rank]);
    }
}

static void start_daemon(struct crowd *crowd, int number, int min_size) {
    struct node *node = &crowd->daemons[number];
    node->role = number == 0 ? BPSR_ROLE_SCHEDULER : BPSR_ROLE_SERVER;
    set_what_all_share(crowd, node);
    bool is_restarted = number > 0 && crowd->restarts_servers;
    layout_set(node, "BPSR_PERSIST=%d", crowd->persists && !is_restarted);
    if (!is_restarted)
        layout_set(node, "BPSR_JOIN_TIMEOUT=%g", bpsr_seconds(JOIN_TIMEOUT_NS));
    if (number == 0 && crowd->is_elastic)
        layout_set(node, "BPSR_MIN_SIZE=%d", min_size);
    node->process = sim_spawn(number == 0 ? "scheduler" : "server", DAEMONS_HOST + number,
                              dice_spread(&crowd->dice, BPSR_MICROSECOND, 3 * BPSR_SECOND),
                              is_restarted ? restart_server : daemon_run, node);
}

void jobs_run(struct dice dice, struct jobs_tally *tally) {
    struct crowd *crowd = sim_allocate(sizeof *crowd);
    *crowd = (struct crowd){.dice = dice, .tally = tally, .protection = protection_for(dice)};
    crowd->persists = !dice_one_in(&crowd->dice, 5);
    crowd->is_elastic = crowd->persists && dice_one_in(&crowd->dice, 4);
    crowd->restarts_servers = crowd->persists && !crowd->is_elastic && dice_one_in(&crowd->dice, 4);
    crowd->naming = dice_below(&crowd->dice, crowd->is_elastic ? ELASTIC_NAMINGS : NAMINGS);
    crowd->job_count = dice_one_in(&crowd->dice, 3) ? MOST_JOBS : 2;
    crowd->server_count = dice_below(&crowd->dice, MOST_SERVERS + 1);
    /* Jobs of one size are those that can mix unnoticed. */
    int size = (int)dice_between(&crowd->dice, 2, MOST_RANKS);
    bool are_alike = crowd->is_elastic || !dice_one_in(&crowd->dice, 4);
    crowd->has_losses = crowd->persists && !crowd->restarts_servers && dice_one_in(&crowd->dice, 2);
    crowd->losses_left = 1 + dice_below(&crowd->dice, MOST_LOSSES);
    for (int i = 0; i < crowd->job_count; i++)
        lay_out_job(crowd, i, are_alike ? size : 1 + dice_below(&crowd->dice, MOST_RANKS));
    for (int i = 0; i <= crowd->server_count; i++)
        start_daemon(crowd, i, size);
    if (!sim_run(sim_now_ns() + 2 * PATIENCE_NS))
        sim_fail("hang: %d ranks are still running", crowd->ranks_running);
    bool are_complete = true;
    int served = 0;
    for (const struct job *job = crowd->jobs; job < crowd->jobs + crowd->job_count; job++) {
        are_complete &= job->absent == NONE && !job->aborts;
        served += job->finished == job->size;
    }
    if (are_complete && served == 0)
        sim_fail("needless failure: no job was served");
    tally->seeds++;
    tally->jobs += served;
}

void jobs_print(const struct jobs_tally *tally, uint64_t trace) {
    printf("%" PRIu64 " seeds of several jobs passed: %" PRIu64 " jobs served, %" PRIu64
           " exact sums, %" PRIu64 " ranks started beside another job, %" PRIu64
           " failed to join, %" PRIu64 " losses; trace %016" PRIx64 "\n",
           tally->seeds, tally->jobs, tally->exact_sums, tally->overlaps, tally->failed_joins,
           tally->losses, trace);
}
