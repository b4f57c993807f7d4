/* What a job tells those who observe it: the scheduler's overview, and each node's report.
 * See bpsr-protocol(7). */
#ifndef BPSR_NET_REPORT_H
#define BPSR_NET_REPORT_H

#include "base/counters.h"
#include "base/util.h"
#include "net/control.h"

enum {
    BPSR_MOST_REPORTED = 8, /* Of waits and of calls; the oldest. */
    BPSR_MOST_LISTED_JOBS = 64,
    BPSR_MOST_NAMED_LATE = 16,
    BPSR_MOST_DELAYS = 64,
    BPSR_LABEL_BYTES = 168,
};

/* An operation whose home is here, and which some rank hasn't called yet. */
struct bpsr_reported_wait {
    struct bpsr_id operation;
    int64_t waited_ns;
    struct bpsr_description description;
    uint32_t late_count;
    uint16_t late[BPSR_MOST_NAMED_LATE];
};

/* Adds wait to a list of at most capacity. A full list first gives up those whose late ranks an
 * older one names too, so that many waits for one rank can't hide another; then the youngest. */
void bpsr_waits_add(struct bpsr_reported_wait *waits, uint32_t *count, uint32_t capacity,
                    const struct bpsr_reported_wait *wait);

/* An operation that this rank has called, and that hasn't finished. */
struct bpsr_reported_call {
    struct bpsr_id operation;
    int64_t waited_ns;
    struct bpsr_description description;
    char label[BPSR_LABEL_BYTES];
};

struct bpsr_report {
    int64_t clock_ns; /* The node's own, for rates. */
    uint32_t reactors;
    struct bpsr_counters counters; /* Of all its cores. */
    uint64_t operations, operation_bytes, operations_in_flight;
    uint64_t held_bytes; /* Pushed to it, and not yet summed. */
    uint32_t wait_count, call_count;
    struct bpsr_reported_wait waits[BPSR_MOST_REPORTED];
    struct bpsr_reported_call calls[BPSR_MOST_REPORTED];
    /* How long homes here have lacked only a rank, since that was last reported; the longest. */
    uint32_t delay_count;
    struct bpsr_delay {
        uint64_t rank, awaited_ns;
    } delays[BPSR_MOST_DELAYS];
};

void bpsr_code_report(struct bpsr_codec *codec, struct bpsr_report *report);

struct bpsr_listed_node {
    uint32_t role;    /* A bpsr_role. */
    uint32_t number;  /* Once the job runs, the node's. A server that has gone leaves a gap. */
    uint32_t machine; /* BPSR_NO_MACHINE for a spare one, and before the job has assembled. */
    uint32_t serves, has_left;
    int32_t process;
    uint64_t awaited_ns; /* A rank's delays so far. */
    char host_name[64], address[64];
};

/* Which job an observer wants, if the scheduler has several. Zero for any. */
struct bpsr_question {
    struct bpsr_id name; /* Of its BPSR_JOB_ID, or of its whole name. */
    struct bpsr_id host; /* Without a name, these tell one of its workers. */
    int32_t process;
    uint32_t serial; /* In place of all those: a listed job's. */
};

void bpsr_code_question(struct bpsr_codec *codec, struct bpsr_question *question);

enum bpsr_loss_kind {
    BPSR_LOSS_OF_SERVER,
    BPSR_LOSS_OF_SCHEDULER,
    BPSR_LOSS_KINDS,
};

/* What a job has outlived, since its scheduler took it. */
struct bpsr_losses {
    uint32_t counts[BPSR_LOSS_KINDS];
    uint32_t listed;
    struct bpsr_loss {
        int64_t clock_ns; /* The scheduler's. In an overview, the time since. */
        char text[320];
    } latest[BPSR_MOST_REPORTED]; /* The oldest first. */
};

struct bpsr_listed_job {
    uint32_t serial;
    uint32_t workers; /* That have come. */
    uint32_t is_running;
    struct bpsr_job_label name; /* For another team's: after the team's own, and a slash. */
    char awaited[384];          /* Until it runs, who is missing. */
};

struct bpsr_overview {
    uint32_t has_job; /* Without one, job is zero and the nodes are the pool's servers. */
    struct bpsr_listed_job job;
    struct bpsr_losses losses;
    uint32_t other_count; /* The first of them are listed. */
    struct bpsr_listed_job others[BPSR_MOST_LISTED_JOBS];
    uint32_t node_count;            /* The workers come first; once the job runs, by rank. */
    struct bpsr_listed_node *nodes; /* Reading allocates it, and the reader frees it. */
};

static inline uint32_t bpsr_overview_listed(const struct bpsr_overview *overview) {
    return (uint32_t)bpsr_min(overview->other_count, BPSR_MOST_LISTED_JOBS);
}

void bpsr_code_overview(struct bpsr_codec *codec, struct bpsr_overview *overview);

#endif
