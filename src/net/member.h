/* A node's membership of a job: its link to the scheduler. On one core.
 *
 * A node that sees a failure reports it and waits a moment for the scheduler's verdict, which is
 * about the first report that reached it. So all nodes give the same cause, not the consequences.
 * A job that runs can outlive its scheduler: the member is then away, and dials until another takes
 * it. Meanwhile a report is its own verdict.
 */
#ifndef BPSR_NET_MEMBER_H
#define BPSR_NET_MEMBER_H

#include "net/control.h"
#include "net/dial.h"
#include "net/fetch.h"
#include "net/reach.h"

#define BPSR_FORCED_NEEDS                                                                          \
    "BYTEPS_FORCE_DISTRIBUTED=1 needs both a scheduler and a server, even for one worker: run "    \
    "\"DMLC_ROLE=scheduler bpslaunch\" and \"DMLC_ROLE=server bpslaunch\" with this worker's "     \
    "variables"

struct bpsr_member;

enum bpsr_member_state {
    BPSR_MEMBER_DIALING,
    BPSR_MEMBER_JOINING, /* It has sent APPLY, and heard nothing. */
    BPSR_MEMBER_WAITING,
    BPSR_MEMBER_STARTED,
};

struct bpsr_member_handler {
    /* May be NULL. The scheduler has admitted this node, and the addresses below are known. */
    void (*connected)(struct bpsr_member *member);
    /* ROSTER, PLACEMENT, START, LEFT, SURVEY or END. False if it is malformed or out of turn. */
    bool (*frame)(struct bpsr_member *member, const struct bpsr_frame *frame,
                  struct bpsr_codec *body);
    /* At most once, and never inside a call to the member, which then closes by itself, unless it
     * holds a place. */
    void (*failed)(struct bpsr_member *member, const struct bpsr_fault *fault);
    void (*closed)(struct bpsr_member *member);

    /* The scheduler is lost. True if the node can go on without one. */
    bool (*goes_on)(struct bpsr_member *member);
    /* It has been dialled again. This ends with bpsr_member_apply, unless memory is lacking. */
    void (*stand)(struct bpsr_member *member);
    /* May be NULL. It has gone away, or has come back. */
    void (*moved)(struct bpsr_member *member);
};

struct bpsr_member {
    /* The owner sets these first. */
    struct bpsr_core *core;
    const struct bpsr_settings *settings;
    const struct bpsr_log *log;
    const struct bpsr_member_handler *handler;
    struct bpsr_endpoint scheduler;
    bool scheduler_is_embedded;
    bool hosts_scheduler;
    struct bpsr_credentials credentials; /* They gain the default token if the job needs one. */
    struct bpsr_application application;
    struct bpsr_ticket ticket; /* Sent if it has a generation or a minimum size. */
    bool is_returning; /* It knows the scheduler, and so takes one failed dial as its loss. */
    bool is_patient;   /* It serves any number of jobs, and waits for them without limit. */
    const struct bpsr_roster *roster; /* A rank's, for naming the others. */
    bool fails_alone; /* An elastic job should outlive the failure that it reports. */

    /* In an elastic job. Other threads may read seal and place once it has started or failed. */
    struct bpsr_seal seal;
    uint32_t place; /* Its rank. */
    _Atomic uint32_t newcomers;
    bool holds_place; /* The generation has ended, and the link tells that this rank is alive. */
    struct bpsr_gate evicted; /* That has ended badly, and eviction is anyone's to read. */
    struct bpsr_fault eviction;

    struct bpsr_address route;             /* This node's address on its way to the scheduler. */
    struct bpsr_address scheduler_address; /* The one that answered. */

    bool scheduler_is_public; /* It listens beyond loopback, whichever way this node came. */
    bool reported;            /* A failure has been reported, so failed will be called. */

    enum bpsr_member_state state; /* As far as it has got. Closing leaves that as it is. */
    bool closing, blames_itself;
    struct bpsr_fault report;
    uint32_t suspect;

    struct bpsr_id scheduler_id; /* Which differs from one run of it to the next. */
    bool is_away;
    bool has_urgent_news;  /* The other ranks may be waiting for something that it has to tell. */
    struct bpsr_list news; /* All that it has told. */
    struct bpsr_fault absence; /* Why it is away, and then why that is the end. */
    const char *need;
    struct bpsr_timer need_deadline;

    int64_t retry_ns, complained_ns;
    struct bpsr_timer retry, join_deadline, verdict_deadline, stay_deadline;
    struct bpsr_task settle;
    char unreached[BPSR_FAULT_BYTES];
    struct bpsr_fetch fetch;
    struct bpsr_reach reach;
    struct bpsr_dial dial;
    struct bpsr_link link;
};

static inline bool bpsr_member_is_linked(const struct bpsr_member *member) {
    return member->link.is_alive;
}

/* How long anything waits for a new scheduler. */
static inline int64_t bpsr_member_patience_ns(const struct bpsr_member *member) {
    return 3 * member->settings->peer_timeout_ns;
}

/* Dials until the scheduler answers or BPSR_JOIN_TIMEOUT passes, and joins. */
void bpsr_member_start(struct bpsr_member *member);

/* Sends APPLY, with so many standings. */
void bpsr_member_apply(struct bpsr_member *member, const void *standings, size_t bytes,
                       uint32_t count);

/* Dropped if there is no link, or it is away. */
void bpsr_member_send(struct bpsr_member *member, const struct bpsr_frame *frame, const void *body);
void bpsr_member_send_service(struct bpsr_member *member, struct bpsr_service service);
void bpsr_member_offer_service(struct bpsr_member *member, struct bpsr_frame frame,
                               struct bpsr_service service);
void bpsr_member_send_fault(struct bpsr_member *member, struct bpsr_frame frame,
                            const struct bpsr_fault *fault);

/* Sends a frame now, and again to each later scheduler. With a need, as below, it can't wait long.
 */
void bpsr_member_tell(struct bpsr_member *member, const struct bpsr_frame *frame, const void *body,
                      const char *need);

/* While it is away: fails the job unless a scheduler takes it soon. need is static text, such as "a
 * server has been lost". */
void bpsr_member_need_scheduler(struct bpsr_member *member, const char *need);

/* Fails the job. Without a suspect, fault says what went wrong here. With one, it says what
 * became of the link to that node. Only the first report counts. */
void bpsr_member_report(struct bpsr_member *member, uint32_t suspect,
                        const struct bpsr_fault *fault);
void bpsr_member_report_no_memory(struct bpsr_member *member);

/* Likewise, for one tenant of a bpsr-server. The scheduler ends that, and the member goes on. */
void bpsr_member_report_tenant(struct bpsr_member *member, struct bpsr_id job, uint32_t suspect,
                               const struct bpsr_fault *fault);

/* For a failure that the caller has chosen, which counts even while the member holds a place. */
void bpsr_member_give_up(struct bpsr_member *member, const struct bpsr_fault *fault);

/* For a rank that is shutting down: fails the job unless the member has closed within
 * BPSR_OP_TIMEOUT. */
void bpsr_member_limit_stay(struct bpsr_member *member);

/* Sends what is queued and hangs up. closed runs once, later. May be called again. */
void bpsr_member_close(struct bpsr_member *member);

/* ---- For seeking.c ---- */

void bpsr_member_on_frame(struct bpsr_link *link, const struct bpsr_frame *frame, const void *body);
void bpsr_member_fail(struct bpsr_member *member, const struct bpsr_fault *fault);
void bpsr_member_judge_alone(struct bpsr_member *member);

/* For one that is closing, when something that it waits for has ended. */
void bpsr_member_settle_soon(struct bpsr_member *member);

#endif
