/* All that one seed decides before it runs: the nodes, each rank's program, and the faults.
 * Everything in it comes from sim_allocate. */
#ifndef BPSR_T_SIM_SCENARIO_H
#define BPSR_T_SIM_SCENARIO_H

#include "base/settings.h"
#include "kernel/kernel.h"
#include "server/daemon.h"

enum {
    NONE = -1,
    MOST_SETTINGS = 24,
    MOST_GROUPS = 4,
    MOST_USUAL_RANKS = 8,
};

#define PEER_TIMEOUT_NS (10 * BPSR_SECOND)
#define JOIN_TIMEOUT_NS (30 * BPSR_SECOND)
#define SHORT_OP_TIMEOUT_NS (20 * BPSR_SECOND)
/* Simulated time without a step by any rank. It is above every timeout and every stall. */
#define PATIENCE_NS (150 * BPSR_SECOND)

/* ---- Operations ---- */

enum kind {
    PUSH_PULL,
    BROADCAST,
    BARRIER,
    REDUCE,
    ALL_GATHER,
    REDUCE_SCATTER,
    GATHER,
    SCATTER,
    ALL_TO_ALL,
    COLLECTIVE_KINDS,
    SEND = COLLECTIVE_KINDS,
    RECEIVE,
    JOIN,
};

/* How data flows in one kind of call. */
struct flow {
    const char *name;
    enum party {
        NOBODY,
        ROOT,
        EVERYBODY,
    } givers, takers;
    bool block_per_giver, block_per_taker; /* In the output, and in the input. */
    bool combines;
};

extern const struct flow flows[];

/* What the calls of an operation must agree on. */
struct terms {
    enum kind kind;
    bpsr_type type;
    bpsr_rule rule;
    int root;
    size_t count;  /* Of a block; if they are uneven, the most. */
    size_t excess; /* Added to every block. */
    bool uneven;
    uint64_t layout;
};

/* The first is the whole job. Members are its own numbers, and ranks are the job's. */
struct group {
    int size;
    int *ranks;
    bool has_failed;
};

struct operation {
    int number;
    uint64_t salt; /* Decides the values, and the sizes of uneven blocks. */
    int group;
    const char *name;
    int64_t tag;
    int round; /* By the end of this one, every call has been made. */
    bool is_mismatched;
    const struct operation *excuse; /* The join that lets some members make no call. */
    int call_count;
    struct call *calls;
    uint8_t *combined; /* Kept by the oracle, where all takers get the same. */
};

/* One of a call's two buffers. */
struct buffer {
    uint8_t *start;
    size_t bytes;
    size_t *counts; /* NULL unless the call should name its blocks' sizes. */
};

struct call {
    struct operation *operation;
    struct terms terms;
    int member;
    int peer; /* Of a message; may be BPSR_ANY_SOURCE. */
    int round, priority;
    bool is_invalid, is_in_place, is_queued;

    /* While it runs. */
    bool made, refused, finished;
    bool has_helper; /* A second thread is waiting for it. */
    int status;
    int found_peer;
    bpsr_op *handle;
    struct buffer in, out;
    struct buffer owned[2]; /* What those two lie in. */
};

struct step {
    struct call *call;
    bool waits;
    int round;
    int64_t order;
};

/* ---- Nodes ---- */

struct node {
    struct scenario *scenario;
    enum bpsr_role role;
    int rank, host;
    const char *settings[MOST_SETTINGS + 1];
    int setting_count;
    struct sim_process *process;
    struct dice dice;

    /* A server's. */
    bool is_spare; /* It came to the running job, and isn't among the scenario's nodes. */
    struct bpsr_drain drain;

    /* A rank's. */
    struct step *steps;
    int step_count;
    int last_step;        /* NONE, or the one before which it shuts down. */
    bool leaves_gently;   /* It then first waits for what it has begun. */
    bpsr_job *job;        /* While it may be used. */
    int64_t overslept_ns; /* These two are faults that it commits at its next step. */
    bool wants_abort, wants_group_abort;
    bool may_embed; /* It may sum. */
    const char *doing;
    const struct call *awaited;
};

/* What the seeds have done, so that a reader can see that they did something. */
struct tally {
    uint64_t quiet_seeds, faulted_seeds, ranks, exact_calls, mismatched_calls, failed_calls;
    uint64_t board_calls, exact_states, changes_of_servers, lost_servers, lost_schedulers, resets;
    struct elastic_tally {
        uint64_t seeds, finished, generations, losses, newcomers, exact_steps;
    } elastic;
    struct jobs_tally {
        uint64_t seeds, jobs, exact_sums, overlaps, failed_joins, losses;
    } jobs;
};

enum protection {
    OPEN,
    PROVED, /* A token, and no cipher. */
    ENCRYPTED,
};

struct scenario {
    struct dice dice;
    struct tally *tally;
    bool has_losses;  /* It has servers and a bpsr-sched, and loses them often. */
    bool suits_board; /* Its ranks share few machines, and mostly make one call at a time. */
    bool is_gentle;   /* No severe fault and no early leaver, whatever the seed would choose. */

    int size, machine_count, node_count; /* Nodes are the ranks, and then the daemons. */
    struct node *nodes;
    int *summing_order;
    int64_t partition_bytes; /* 0: the default. */
    char address[24];        /* Empty: the ranks find one another as one machine's do. */
    bool has_daemon_scheduler;
    enum protection protection;

    int group_count;
    struct group groups[MOST_GROUPS];
    int operation_count;
    struct operation *operations;
    int leaver; /* The rank that shuts down early, or NONE. */
    struct {
        size_t count; /* 0: there are no calls with state. */
        int steps;
        uint32_t staleness;
        uint64_t hash; /* Of the first rank's results. */
    } state;

    struct bpsr_list faults;
    int64_t milestones; /* Steps that ranks have taken. */
    int severe_faults;  /* That have struck, and may fail the job. */
    int ranks_started, lost_servers, lost_schedulers;
    bool has_long_stall;    /* Of a server. */
    struct node *scheduler; /* The latest bpsr-sched. */
    bool has_assembled, is_ending, has_firewall, has_damage, has_reset, has_drained;
    uint64_t spares_hosts; /* A bit for each host, modulo 64, that a new server has come to. */
    struct node *last_spare;
    const struct node *crashed; /* Since it assembled. */
};

static inline const struct group *group_of(const struct scenario *scenario,
                                           const struct operation *operation) {
    return &scenario->groups[operation->group];
}

/* layout.c. A size of 0 lets the seed choose. */
struct sim_weather weather_make(struct dice *dice);
void layout_make(struct scenario *scenario, int size);
void layout_set(struct node *node, const char *format, ...) BPSR_PRINTF(2, 3);
enum protection protection_for(struct dice dice);
void layout_protect(struct node *node, enum protection protection);
void layout_start(struct scenario *scenario);
void layout_run_daemon(void *argument); /* Its node. */

/* program.c */
void program_make(struct scenario *scenario);

/* faults.c. A rank passes a milestone with each step, and faults are timed from those. */
void faults_make(struct scenario *scenario);
void faults_pass_milestone(struct scenario *scenario);

/* servers.c. Each is false if the job allows no such change. */
bool servers_add(struct scenario *scenario, struct dice *dice);
bool servers_drain(struct scenario *scenario, struct dice *dice);
bool servers_kill(struct scenario *scenario, struct dice *dice);
bool servers_stall(struct scenario *scenario, struct dice *dice);
bool servers_restart_scheduler(struct scenario *scenario, struct dice *dice);

/* Whether the losses so far, which a job survives one by one, may fail it together. */
bool servers_are_too_few(const struct scenario *scenario);

/* state.c. The last three are a rank's, and its state is NULL in a scenario without any. */
void state_make(struct scenario *scenario);
struct state *state_begin(const struct node *node);
void state_step(struct state *state);
void state_end(struct state *state);

/* rank.c */
void rank_main(void *argument); /* Its node. */

/* tensors.c */
size_t tensors_block_count(const struct call *call, int giver, int taker);
void tensors_prepare(const struct scenario *scenario, struct call *call, struct dice *dice);
void tensors_check(const struct scenario *scenario, struct call *call);

/* Once the call has finished, its buffers must not be touched again. The second checks that. */
void tensors_retire(struct call *call);
void tensors_check_retired(const struct call *call);

/* oracle.c. Each fails the run if the outcome breaks a promise. */
void oracle_check_call(const struct scenario *scenario, struct call *call);
void oracle_check_job(const struct scenario *scenario, const char *function, int status);
void oracle_check_state(const struct scenario *scenario, int status);
void oracle_check_daemon(const struct node *node, int exit_status);

struct call_label {
    char text[160];
};

struct call_label call_label(const struct call *call);

#endif
