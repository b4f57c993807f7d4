/* A job, as its scheduler sees it: a series of generations, each with fixed ranks. A job that isn't
 * elastic has one. Private to this folder.
 *
 * Nodes and jobs are freed only by a job's review, at the end of a turn, so that any call may end
 * them. A function that returns bool takes a frame, and false means malformed or out of turn. */
#ifndef BPSR_SCHED_JOB_H
#define BPSR_SCHED_JOB_H

#include "net/report.h"
#include "sched/node.h"

enum bpsr_job_state {
    BPSR_JOB_ASSEMBLING, /* It waits for the nodes of its next generation. */
    BPSR_JOB_RESUMING,   /* It runs, and its nodes are coming from an earlier scheduler. */
    BPSR_JOB_STARTING,
    BPSR_JOB_RUNNING,
    BPSR_JOB_REGROUPING, /* A generation has ended, and some of its ranks are still held. */
    BPSR_JOB_ENDED,
};

struct bpsr_sched_job {
    struct bpsr_sched *sched;
    struct bpsr_list in_sched;
    enum bpsr_job_state state;
    struct bpsr_job_name name;
    struct bpsr_log log; /* In a pool, its lines name the job. */
    char log_source[sizeof(struct bpsr_job_label) + 16];
    struct bpsr_id team;
    uint32_t serial;
    uint32_t min_size; /* If it isn't 0, the job is elastic. */
    struct bpsr_assembly assembly;
    struct bpsr_list workers, servers, gone; /* Its nodes. */
    struct bpsr_map machines;
    uint32_t worker_count;
    int32_t counts[BPSR_NODE_STATES]; /* Of workers. */
    struct {
        int32_t machines, summers, survivors;
        int32_t holders; /* Those that have saved a step. */
    } ready;
    struct {
        int32_t size, machines, servers;
    } expected;           /* What an elastic job's launchers describe, until the time is up. */
    uint32_t compression; /* Rank 0's, as in its APPLY. */
    struct bpsr_task review;
    struct bpsr_timer reminder, deadline, hold;
    struct bpsr_losses losses;

    /* What its nodes have said so far, while it is resuming. */
    struct bpsr_resuming {
        struct bpsr_placement placement; /* The newest. */
        uint32_t epoch;
        bool lacks_restoring, has_lost_lanes;
        struct bpsr_rank_set leavers;
    } resuming;

    /* The latest generation. */
    struct bpsr_seal seal; /* Its number is 0 before the first. */
    struct bpsr_placer placer;
    uint32_t size;
    struct bpsr_node **ranks; /* NULL for those that have gone. */
    struct bpsr_list watchers;
    uint32_t newcomers_told, first_leaver;
    bool has_leavers;
    bool deserted;                 /* Some rank's operation failed because another had left. */
    struct bpsr_fault world_fault; /* Of the calls that have no group. */
    uint32_t punctual_ranks;       /* Those that weren't late for it, and haven't left. */
    struct bpsr_id last_failed_group;
    struct bpsr_fault cause; /* Why it ended. */
    uint32_t partings; /* Generations that a broken link has ended since a step last counted. */

    /* While one node's word against another is being checked. */
    struct bpsr_inquiry {
        struct bpsr_node *reporter, *suspect; /* NULL once gone. */
        bool answered;
        struct bpsr_fault if_silent, if_alive;
        struct bpsr_timer deadline;
    } inquiry;
};

#define BPSR_EACH_JOB(job, sched)                                                                  \
    BPSR_LIST_EACH_OF (struct bpsr_sched_job, in_sched, job, &(sched)->jobs)

extern const struct bpsr_fault bpsr_sched_no_memory;

static inline bool bpsr_sched_job_is_elastic(const struct bpsr_sched_job *job) {
    return job->min_size > 0;
}

static inline bool bpsr_sched_job_has_generation(const struct bpsr_sched_job *job) {
    return job->state == BPSR_JOB_STARTING || job->state == BPSR_JOB_RUNNING;
}

/* Any worker of that machine, or NULL. */
static inline struct bpsr_node *bpsr_sched_job_worker_on(const struct bpsr_sched_job *job,
                                                         struct bpsr_id machine) {
    struct bpsr_map_node *found = bpsr_map_find(&job->machines, machine);
    return found != NULL ? BPSR_CONTAINER(found, struct bpsr_node, by_machine) : NULL;
}

/* What to do about a lost node, to end a sentence with. */
static inline const char *bpsr_remedy_for_loss(uint32_t min_size) {
    return min_size > 0 ? "see its log" : "see its log, and restart the job";
}

/* As bpsr_job_label, with its team. */
struct bpsr_job_label bpsr_sched_job_label(const struct bpsr_sched_job *job);

/* ---- sched.c ---- */

/* The job of a scheduler that takes one plain job, while that assembles; otherwise NULL. Every
 * node that comes can only be meant for it, so any one's mistake or loss fails it. */
struct bpsr_sched_job *bpsr_sched_strict_job(const struct bpsr_sched *sched);

/* It takes no more peers. It listens on for those that it has, whose links may need resuming. */
void bpsr_sched_begin_ending(struct bpsr_sched *sched);
void bpsr_sched_finish_if_closed(struct bpsr_sched *sched);

/* ---- admission.c ---- */

/* Gives a peer that has sent APPLY its place, or turns it away. */
void bpsr_sched_admit(struct bpsr_peer *peer);

/* A new worker needs no further check. It is ready once its machine has all its ranks. */
void bpsr_admission_pass(struct bpsr_node *worker);

/* Whether its BPSR_JOB_ID suits the scheduler's. */
bool bpsr_admission_knows_id(const struct bpsr_peer *peer);

/* The job that a worker would join, or NULL for a new one; and the minimum size that it expects. */
struct bpsr_sched_job *bpsr_admission_find_job(struct bpsr_peer *worker, uint32_t *min_size);

/* ---- resuming.c ---- */

/* For the rest of an APPLY with so many standings. The first takes or refuses a worker, and a
 * server is admitted after the second. */
bool bpsr_resuming_take_worker(struct bpsr_peer *worker, struct bpsr_codec *body);
bool bpsr_resuming_read_orphans(struct bpsr_peer *server, uint32_t count, struct bpsr_codec *body);

/* A server has been admitted. */
void bpsr_resuming_note_server(struct bpsr_peer *server);
void bpsr_resuming_forget_orphan(struct bpsr_peer *server, struct bpsr_id job);

/* A rank that had come is going, without waiting for the rest. */
void bpsr_resuming_note_leaver(struct bpsr_node *rank);

/* As far as its nodes have heard for themselves, while they had no scheduler. */
bool bpsr_resuming_have_all_left(struct bpsr_sched_job *job);

/* LEAVERS. */
bool bpsr_resuming_hear(struct bpsr_peer *peer, const struct bpsr_frame *frame,
                        struct bpsr_codec *body);

/* ---- job.c ---- */

/* NULL without the memory. */
struct bpsr_sched_job *bpsr_sched_job_open(struct bpsr_sched *sched,
                                           const struct bpsr_job_name *name, struct bpsr_id team,
                                           uint32_t min_size);

/* Logs and lists a loss that it has outlived. */
void bpsr_sched_job_note_loss(struct bpsr_sched_job *job, enum bpsr_loss_kind kind,
                              const char *text);

/* Forgets what its workers have stated. Only while it has none. */
void bpsr_sched_job_reset_terms(struct bpsr_sched_job *job);

/* Whether a node's settings suit the job. Until it has begun, they are added to terms. */
int bpsr_sched_job_agree(const struct bpsr_sched_job *job, struct bpsr_terms *terms,
                         const struct bpsr_application *application, const char *origin,
                         struct bpsr_fault *fault);

void bpsr_sched_job_review_soon(struct bpsr_sched_job *job);

/* Such as "ranks 2, 3 and 1 of 2 servers". */
void bpsr_sched_job_describe_awaited(const struct bpsr_sched_job *job, char *out, size_t capacity);

/* fault is NULL for an end in good order. Only the first call counts. */
void bpsr_sched_job_end(struct bpsr_sched_job *job, const struct bpsr_fault *fault);

/* fault says that the time to assemble is up; this adds for whom, and ends the job. */
void bpsr_sched_job_give_up(struct bpsr_sched_job *job, struct bpsr_fault *fault);

/* Ends an elastic job's generation, if it has one, and any other job. */
void bpsr_sched_job_regroup(struct bpsr_sched_job *job, const struct bpsr_fault *cause);

/* ---- generation.c ---- */

/* Seats the nodes that are ready. */
void bpsr_generation_begin(struct bpsr_sched_job *job);
void bpsr_generation_prepare_placer(struct bpsr_sched_job *job);
void bpsr_generation_note_leaver(struct bpsr_node *rank, bool was_deserted);
void bpsr_generation_stop(struct bpsr_sched_job *job);

/* Any frame of a seated node. */
bool bpsr_generation_frame(struct bpsr_node *node, const struct bpsr_frame *frame,
                           struct bpsr_codec *body);

/* Adds "ranks 1, 2": those in that state. */
void bpsr_generation_append_ranks(const struct bpsr_sched_job *job, enum bpsr_node_state state,
                                  char *out, size_t capacity);

/* ---- servers.c ---- */

/* How many the next generation would have. terms gains what they state, and misfit says why the
 * last that doesn't suit the job is left out, if any is. */
uint32_t bpsr_servers_count(const struct bpsr_sched_job *job, struct bpsr_terms *terms,
                            struct bpsr_fault *misfit);

/* Gives the server a place in the job, if it is free and suits it. */
void bpsr_servers_offer(struct bpsr_sched_job *job, struct bpsr_peer *server);

/* Puts a server that is ready in the generation, without telling the placer. */
struct bpsr_seat *bpsr_servers_seat(struct bpsr_node *server);

/* The job goes on without it. One that persists is tried again later. */
void bpsr_servers_turn_down(struct bpsr_node *server, const struct bpsr_fault *why);

void bpsr_servers_retire(struct bpsr_peer *server);

/* Between generations, unless nobody else could sum: lets the retiring ones go, and has those that
 * are still on trial come as newcomers, so that they can't keep the next from starting. */
void bpsr_servers_release_spare(struct bpsr_sched_job *job);

/* ---- checks.c ---- */

/* For a worker in BPSR_NODE_CHECKING, of a job that runs. */
void bpsr_checks_begin(struct bpsr_node *newcomer);

/* LISTENING or DIALED. */
bool bpsr_checks_frame(struct bpsr_node *sender, const struct bpsr_frame *frame,
                       struct bpsr_codec *body);

/* ---- verdict.c ---- */

/* The node can't go on. That ends its generation if it is needed there. */
void bpsr_verdict_lose(struct bpsr_node *node, const struct bpsr_fault *fault);

/* A node's own failure. With alone it asks an elastic job to go on without it. */
void bpsr_verdict_confess(struct bpsr_node *node, struct bpsr_fault fault, bool alone);

/* A seated node has lost its link to the one with that number. */
bool bpsr_verdict_accuse(struct bpsr_node *reporter, uint32_t number,
                         const struct bpsr_fault *report);

/* Ends the generation with one of two causes, later, once suspect has had a moment to show a better
 * one. Only the first call counts. */
void bpsr_verdict_inquire(struct bpsr_node *reporter, struct bpsr_node *suspect,
                          const struct bpsr_fault *if_silent, const struct bpsr_fault *if_alive);
void bpsr_verdict_forget(struct bpsr_node *node);

/* ---- groups.c ---- */

bool bpsr_groups_pass_fault_on(struct bpsr_node *reporter, const struct bpsr_frame *frame,
                               struct bpsr_codec *body);
void bpsr_groups_note_leaver(struct bpsr_node *rank);

/* ---- observers.c ---- */

/* SURVEY and REPORT. */
bool bpsr_observers_admit(struct bpsr_peer *observer, struct bpsr_codec *body);
bool bpsr_observers_tell(struct bpsr_node *node, const struct bpsr_frame *frame, const void *body);

#endif
