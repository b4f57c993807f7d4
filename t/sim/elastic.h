/* A seed's elastic job: elastic_job.c starts and harms its nodes, and elastic_rank.c trains and
 * checks. Everything in it comes from sim_allocate. */
#ifndef BPSR_T_SIM_ELASTIC_H
#define BPSR_T_SIM_ELASTIC_H

#include "scenario.h"

enum {
    MOST_MEMBERS = 32, /* Processes in a whole run. */
    MOST_GENERATIONS = 64,
    TENSORS_PER_STEP = 3,
};

/* The digest covers every result so far. */
struct progress {
    int64_t step;
    uint64_t digest;
};

struct member {
    struct node node;
    struct elastic_job *job;
    int local_rank, local_size;
    bool is_harmed;

    /* A worker's. */
    struct progress saved;
    int generation; /* Its latest, or 0. */
    bool wants_out;
};

/* What its ranks have been told, and what each brought. */
struct generation {
    int size; /* 0 until a rank has joined it. */
    bpsr_generation facts;
    struct place {
        const struct member *member;
        struct progress brought;
        int old_rank; /* NONE unless it is known to come from the generation just before. */
    } places[MOST_MEMBERS];
};

struct elastic_job {
    struct dice dice;
    struct elastic_tally *tally;
    enum protection protection;
    /* Only the workers but the first, and the servers, are lost, and each is replaced. So the job
     * must finish, and never wait for a timeout. */
    bool must_survive;
    int machine_count, server_count, min_size, host_count;
    int steps, steps_per_commit;
    size_t counts[TENSORS_PER_STEP];
    bool embeds_servers;

    struct member members[MOST_MEMBERS]; /* The first is a worker. */
    int member_count;
    struct generation generations[MOST_GENERATIONS];
    int64_t milestones;
    int changes_left, change_odds;
    bool has_changed;
    bool is_over; /* A rank has seen all finish, or the state was lost before the first had it. */
};

/* Runs a job between sim_begin and sim_end. */
void elastic_run(struct dice dice, struct elastic_tally *tally);
void elastic_print(const struct elastic_tally *tally, uint64_t trace);

/* A worker is about to join or to take a step, and something may be done to the job soon. */
void elastic_pass_milestone(struct elastic_job *job);

void elastic_rank_main(void *argument); /* Its member. */

#endif
