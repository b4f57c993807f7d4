/* What lets a scheduler outlive a job. A node that joins waits here, as a guest, until there is a
 * job to admit it to. With BPSR_PERSIST that is its own, in its turn (jobs.h). With BPSR_MIN_SIZE
 * it is the next generation, an ordinary job made of the survivors and the newcomers. See
 * bpsr-elastic(7). */
#ifndef BPSR_SCHED_LOBBY_H
#define BPSR_SCHED_LOBBY_H

#include "net/control.h"
#include "reactor/reactor.h"

struct bpsr_sched_job;

struct bpsr_lobby {
    /* Only bpsr-sched sets these, before it starts. With neither there is no lobby. */
    bool persists;
    uint32_t min_size;

    struct bpsr_join own;               /* What the scheduler was told. */
    struct bpsr_join terms;             /* The same without the counts: what binds every job. */
    struct bpsr_list guests;            /* In order of arrival. */
    struct bpsr_list jobs;              /* Likewise. There are none unless it persists. */
    struct bpsr_sched_job *elastic_job; /* The one of those that has the scheduler, or NULL. */
    uint32_t servers_due; /* Those that the last job or generation still had at its end. */
    struct bpsr_task review;
    struct bpsr_timer reminder, deadline, server_grace;

    /* Of the elastic job, whatever its generation. */
    struct bpsr_lineage {
        struct bpsr_seal seal;   /* The latest generation's; its number is 0 before the first. */
        struct bpsr_fault cause; /* Why that ended. */
        uint32_t newcomers_told;
        bool has_leavers; /* Some of its ranks shut down. */
        bool makes_way;   /* It ended to admit newcomers. */
        bool is_overdue;  /* The time for the next one to assemble is up. */
        bool was_parted;  /* It ended because a link broke between live nodes. */
        bool is_stuck;    /* So did the one before, and no step has counted since. */
    } lineage;
};

/* What the lobby knows of one node. */
struct bpsr_guest {
    struct bpsr_list in_lobby;
    struct bpsr_sched_job *job; /* NULL for a server, and unless the scheduler persists. */
    struct bpsr_ticket ticket;
    bool waits;
    bool is_held;  /* A rank of a generation that has ended, whose link shows that it lives. */
    bool is_ready; /* It is a survivor, or its machine has all its ranks. */
    bool is_early; /* It came as a job was ending, and so may want the next. */
};

struct bpsr_node;
struct bpsr_sched;

static inline bool bpsr_lobby_is_open(const struct bpsr_lobby *lobby) {
    return lobby->persists || lobby->min_size > 0;
}

/* Whether the next job or generation should wait a moment for more servers than are present. */
static inline bool bpsr_lobby_awaits_servers(const struct bpsr_lobby *lobby, uint32_t present) {
    return present < lobby->servers_due && bpsr_timer_running(&lobby->server_grace);
}

void bpsr_lobby_start(struct bpsr_sched *sched, const struct bpsr_join *own);

/* A node has sent JOIN. False if that is for the job in hand to answer. */
bool bpsr_lobby_receive(struct bpsr_node *node);

/* Any frame of a node that waits or is held. False if it is malformed or out of turn. */
bool bpsr_lobby_frame(struct bpsr_node *node, const struct bpsr_frame *frame,
                      struct bpsr_codec *body);

/* A node's link has closed. */
void bpsr_lobby_forget(struct bpsr_node *node);

/* The job is ending, as sched->fault says. False if the scheduler ends with it. */
bool bpsr_lobby_outlives_job(struct bpsr_sched *sched);

/* Takes a guest out of the lobby. The second also gives it fault, and hangs up. */
void bpsr_lobby_call(struct bpsr_node *guest);
void bpsr_lobby_dismiss(struct bpsr_node *guest, const struct bpsr_fault *fault);

/* Has the lobby see, at the end of this turn, whether the next job can be put together. */
void bpsr_lobby_review_soon(struct bpsr_sched *sched);

#endif
