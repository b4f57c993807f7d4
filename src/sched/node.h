/* A peer is a connection to the scheduler. A node is a peer's place in one job: a worker has one,
 * and a server has one in each job that it serves. Private to this folder. */
#ifndef BPSR_SCHED_NODE_H
#define BPSR_SCHED_NODE_H

#include "sched/assembly.h"
#include "sched/placer.h"
#include "sched/sched.h"

struct bpsr_peer {
    struct bpsr_sched *sched;
    struct bpsr_list in_sched, in_role, nodes;
    enum {
        BPSR_PEER_NEW,
        BPSR_PEER_WORKER,
        BPSR_PEER_SERVER,
        BPSR_PEER_RETIRING, /* A server that goes once no job needs it. */
        BPSR_PEER_OBSERVER,
    } state;
    struct bpsr_application application;
    struct bpsr_ticket ticket;
    bool persists; /* A server that outlives its first job. */
    char address[64], origin[BPSR_ORIGIN_BYTES];
    struct bpsr_id team;
    bool is_dismissed;
    /* A server's tenants that an earlier scheduler had made, until their jobs are resumed. */
    struct bpsr_orphan {
        struct bpsr_standing standing;
        struct bpsr_rank_set leavers;
    } * orphans;
    uint32_t orphan_count;
    struct bpsr_id observed; /* A generation. */
    struct bpsr_timer deadline;
    struct bpsr_link link;
};

enum bpsr_node_state {
    BPSR_NODE_GONE,     /* Also before it is admitted. It is freed at the end of the turn. */
    BPSR_NODE_CHECKING, /* A new worker, until it has shown that it can reach the job. */
    BPSR_NODE_WAITING,  /* A new worker, for the rest of its machine. */
    BPSR_NODE_RESTING,  /* A server that was turned down, until it is tried again. */
    BPSR_NODE_READY,    /* For the next generation. */
    BPSR_NODE_SEATED,   /* In this one. */
    BPSR_NODE_LEFT,     /* A rank of this one that has shut down. */
    BPSR_NODE_HELD,     /* A rank of the last one, whose link shows that it lives. */
    BPSR_NODE_STATES,
};

struct bpsr_node {
    struct bpsr_sched_job *job;
    struct bpsr_peer *peer; /* NULL once its link has closed. */
    struct bpsr_list in_job, in_peer, among_watchers;
    enum bpsr_node_state state;
    struct bpsr_applicant applicant;
    char address[64];
    struct bpsr_ticket ticket;
    struct bpsr_seat seat;
    uint32_t serial;
    uint32_t first_generation;
    struct bpsr_list on_machine;     /* A ring of the job's workers there. */
    struct bpsr_map_node by_machine; /* In the job's map, for one of them. */
    uint32_t check, answers_due;     /* The serial of its latest check, and what that lacks. */
    uint32_t failures;               /* Checks that it failed, or times that it was turned down. */
    struct bpsr_timer retry;
    struct bpsr_fault *complaint; /* A server's, of its link to a rank. From malloc. */
    bool is_early; /* It came as its job was ending, and so may want the next of that name. */
    bool is_late;  /* The calls that have no group have failed for want of it. */
    bool owes_report;
    uint64_t awaited_ns; /* As far as it has been reported. */
};

static inline bool bpsr_node_is_worker(const struct bpsr_node *node) {
    return node->applicant.application.role == BPSR_ROLE_WORKER;
}

static inline bool bpsr_node_is_seated(const struct bpsr_node *node) {
    return node->state == BPSR_NODE_SEATED || node->state == BPSR_NODE_LEFT;
}

static inline bool bpsr_peer_is_open(const struct bpsr_peer *peer) {
    return peer != NULL && peer->link.state == BPSR_LINK_OPEN;
}

/* Each declares a pointer. The body may take that one from the list, but no other. */
#define BPSR_EACH_NODE(node, head) BPSR_LIST_EACH_OF (struct bpsr_node, in_job, node, head)
#define BPSR_EACH_PLACE(node, peer)                                                                \
    BPSR_LIST_EACH_OF (struct bpsr_node, in_peer, node, &(peer)->nodes)
#define BPSR_EACH_PEER(peer, head) BPSR_LIST_EACH_OF (struct bpsr_peer, in_role, peer, head)

/* Sends ABORT with why, or END for NULL, and hangs up. */
void bpsr_peer_dismiss(struct bpsr_peer *peer, const struct bpsr_fault *why);

/* NULL without the memory. The caller gives it its first state. */
struct bpsr_node *bpsr_node_new(struct bpsr_sched_job *job, struct bpsr_peer *peer);

/* Likewise, for a rank that a resumed job lacks. */
struct bpsr_node *bpsr_node_new_absent(struct bpsr_sched_job *job, const char *host_name);

/* The one way to change a node's state. */
void bpsr_node_move(struct bpsr_node *node, enum bpsr_node_state state);

/* Takes it from its job, and hangs up unless its peer is a server with more to do. why may be
 * NULL. Harmless for one that has gone. */
void bpsr_node_dismiss(struct bpsr_node *node, const struct bpsr_fault *why);

/* These do nothing without a link. To a server, the first names the job's generation in slot. */
void bpsr_node_send(struct bpsr_node *node, struct bpsr_frame frame, const void *body);
void bpsr_node_tell(struct bpsr_node *node, uint32_t kind, const struct bpsr_fault *fault);

/* Such as "rank 3 (node3, 192.0.2.7, pid 4242)", or "a worker (...)" until it has a rank. */
struct bpsr_seat_name bpsr_node_name(const struct bpsr_node *node);
struct bpsr_node_id bpsr_node_id(const struct bpsr_node *node);

#endif
