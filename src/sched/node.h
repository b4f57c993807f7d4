/* A connection to the scheduler, and the node behind it. Private to this folder. */
#ifndef BPSR_SCHED_NODE_H
#define BPSR_SCHED_NODE_H

#include "sched/sched.h"

struct bpsr_node {
    struct bpsr_list in_sched;
    struct bpsr_sched *sched;
    char address[64];
    struct bpsr_applicant applicant;
    bool linked, admitted, serves, left;
    bool watches;  /* It wants to hear of each rank that leaves. */
    bool is_late;  /* The calls that have no group have failed for want of it. */
    bool surveyed; /* It owes a report. */
    bool observes; /* It is no node of the job, and has only asked how that is doing. */
    bool awaited;  /* The phase needs a frame from it. */
    struct bpsr_service service;
    bool has_roster, listens;
    bool is_new; /* A server that came to the assembled job, until an epoch has started with it. */
    bool is_retiring, is_measured;
    bool knows_delay;   /* It has been told why it can't retire yet. */
    bool is_negligible; /* It measured below the least share. */
    uint32_t share;     /* In percent of a worker's rate; 0 until it has been measured. */
    uint32_t weight;
    double rate; /* In bytes a second. */
    bool is_far; /* Then its rate is known only roughly. */
    /* The first worker of its machine; NULL for a bpsr-server on a spare one. */
    struct bpsr_applicant *machine;
    struct bpsr_guest guest;
    struct bpsr_list among_observers;
    struct bpsr_timer observation;
    struct bpsr_timer first_frame_deadline;
    struct bpsr_link link;
};

static inline struct bpsr_node *bpsr_node_at(const struct bpsr_sched *sched, uint32_t number) {
    return BPSR_CONTAINER(sched->seats[number], struct bpsr_node, applicant);
}

static inline uint32_t bpsr_node_count(const struct bpsr_sched *sched) {
    return sched->assembly.worker_total + sched->assembly.server_total;
}

static inline bool bpsr_node_is_worker(const struct bpsr_node *node) {
    return node->applicant.join.role == BPSR_ROLE_WORKER;
}

struct bpsr_node_name {
    char text[224];
};

/* Such as "rank 3 (node3, 192.0.2.7, pid 4242)". */
struct bpsr_node_name bpsr_node_name(const struct bpsr_node *node);

/* No node, until it has a number. */
struct bpsr_node_id bpsr_node_id(const struct bpsr_node *node);

/* Such as "ranks 2, 3 and 1 of 2 servers". */
void bpsr_sched_describe_awaited(const struct bpsr_sched *sched, char *out, size_t capacity);

static inline bool bpsr_node_is_open(const struct bpsr_node *node) {
    return node->linked && node->link.state == BPSR_LINK_OPEN;
}

/* SURVEY and REPORT (observers.c). False if the frame is out of turn. */
bool bpsr_observers_admit(struct bpsr_node *observer);
bool bpsr_observers_tell(struct bpsr_node *node, const struct bpsr_frame *frame, const void *body);

/* GROUP_FAULT (groups.c). False if it is malformed or out of turn. */
bool bpsr_groups_pass_fault_on(struct bpsr_node *reporter, const struct bpsr_frame *frame,
                               struct bpsr_codec *body);

/* If the calls that have no group have failed, and only late ranks are left, the job soon fails:
 * those may never leave. */
void bpsr_groups_note_leaver(struct bpsr_sched *sched);

/* Its link has closed. Harmless for any other node. */
void bpsr_observers_forget(struct bpsr_node *observer);

/* Adds "ranks 1, 2": those that haven't left. */
void bpsr_sched_append_stayers(const struct bpsr_sched *sched, struct bpsr_fault *fault);

/* fault says that the time to assemble is up; this adds for whom, and fails the job. */
void bpsr_sched_fail_unassembled(struct bpsr_sched *sched, struct bpsr_fault *fault);

void bpsr_sched_fail_for_memory(struct bpsr_sched *sched);

/* Each sends fault, and hangs up. After the second, even a server that persists gives up. */
void bpsr_node_dismiss(struct bpsr_node *node, const struct bpsr_fault *fault);
void bpsr_node_refuse(struct bpsr_node *node, const struct bpsr_fault *fault);

/* Sends END, and hangs up. */
void bpsr_node_release(struct bpsr_node *node);

/* Answers its JOIN. */
void bpsr_node_welcome(struct bpsr_node *node);

/* For the lobby: forgets a job whose links have closed; starts the time that the next has to
 * assemble; and adds a node to it, or turns that away. */
void bpsr_sched_begin_job(struct bpsr_sched *sched, const struct bpsr_join *own);
void bpsr_sched_start_clock(struct bpsr_sched *sched);
void bpsr_sched_admit(struct bpsr_node *node);

/* A node's own failure. With alone it asks an elastic job to go on without it. */
void bpsr_verdict_confess(struct bpsr_node *node, struct bpsr_fault *fault, bool alone);

/* FAULT or ALIVE (verdict.c). False if it is malformed or out of turn. */
bool bpsr_verdict_frame(struct bpsr_node *node, const struct bpsr_frame *frame,
                        struct bpsr_codec *body);

/* Fails the job with one of two causes, once suspect has had a moment to show a better one.
 * Only the first call counts. */
void bpsr_verdict_inquire(struct bpsr_node *reporter, struct bpsr_node *suspect,
                          const struct bpsr_fault *if_silent, const struct bpsr_fault *if_alive);

/* Seats a complete assembly, and begins its first epoch (startup.c). */
void bpsr_startup_begin(struct bpsr_sched *sched);

#endif
