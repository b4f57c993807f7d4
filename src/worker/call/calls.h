/* Takes a rank's operations from their callers to their end: has each matched, waits for its turn,
 * cuts it, and fails it when it must. On core 0, unless noted. */
#ifndef BPSR_WORKER_CALLS_H
#define BPSR_WORKER_CALLS_H

#include "worker/call/boarding.h"
#include "worker/call/ledger.h"
#include "worker/call/matcher.h"
#include "worker/call/overlap.h"
#include "worker/call/transfer.h"
#include "worker/journal/journal.h"
#include "worker/lanes/lanes.h"

/* The way of tensors that are not in host memory. */
struct bpsr_device_way {
    void (*run)(struct bpsr_op *op); /* It ends with bpsr_op_let_go. */
    /* If op is only waiting for its stream, lets go of it and gives true. */
    bool (*withdraw)(struct bpsr_op *op);
    void (*give_up)(struct bpsr_device_way *way);
};

struct bpsr_calls {
    /* The owner sets these first. */
    struct bpsr_context *context;
    struct bpsr_lanes *lanes;
    struct bpsr_device_way *device;
    void (*quiet)(struct bpsr_calls *calls); /* The last operation has ended, or is decided. */

    /* Any thread's. */
    struct bpsr_op_pool pool;
    _Atomic uint64_t operations, operation_bytes; /* That have succeeded. */
    _Atomic int64_t unheeded_sums; /* By BPSR_COMPRESSION. Negative once it has had an effect. */
    atomic_int unheeded_cause;
    atomic_bool is_aborted;
    struct bpsr_boarding boarding;

    struct bpsr_inbox held; /* Until the job has started, or until the verdict on a failure. */
    bool is_open;
    struct bpsr_list ready, joins;
    struct bpsr_task beginning;
    uint64_t partitions_made;
    int64_t progress_ns;           /* When a join last heard of the others' calls. */
    struct bpsr_map failed_groups; /* See failures.h. */
    struct bpsr_map abandoned;
    struct bpsr_rank_set silent_leavers; /* What they abandoned was lost with a scheduler. */
    struct bpsr_timer suspicion;
    uint32_t undecided;
    struct bpsr_journal journal;
    struct bpsr_matcher matcher;
    struct bpsr_overlap overlap;
    struct bpsr_ledger ledger;
};

/* Before the reactors start. Whatever it returns, bpsr_calls_destroy follows once they have
 * stopped, and bpsr_calls_free once the last operation has been freed. */
int bpsr_calls_init(struct bpsr_calls *calls, struct bpsr_fault *fault);
void bpsr_calls_destroy(struct bpsr_calls *calls);
void bpsr_calls_free(struct bpsr_calls *calls);

/* Any thread. NULL at the limit. It is filled in, and given to bpsr_boarding_submit. */
struct bpsr_op *bpsr_calls_new(struct bpsr_calls *calls, void (*ended)(struct bpsr_op *op));

/* The mail that brings a caller's operation. The second only lists it, and matches nothing. */
void bpsr_calls_arrive(struct bpsr_mail *mail);
void bpsr_calls_enter(struct bpsr_op *op);

/* The job has started, or has failed. */
void bpsr_calls_open(struct bpsr_calls *calls);

/* The job has failed, or this rank is leaving: ends whatever no lane is going to. */
void bpsr_calls_give_up(struct bpsr_calls *calls);

static inline bool bpsr_calls_are_busy(const struct bpsr_calls *calls) {
    return !bpsr_list_empty(&calls->journal.unfinished);
}

/* ---- For the parts that an operation passes through ---- */

/* One of the engine's own, to be filled in and given to bpsr_op_request_turn. It is freed after
 * ended, which may be NULL. Without the memory this fails the job, and gives NULL. */
struct bpsr_op *bpsr_calls_new_own(struct bpsr_calls *calls, void (*ended)(struct bpsr_op *op));

/* It has been given its identity. */
void bpsr_op_matched(struct bpsr_op *op);

/* Begins it, now or when it is woken and nothing is in its way any more. */
void bpsr_op_request_turn(struct bpsr_op *op);
void bpsr_op_wake(struct bpsr_op *op);

/* Fails it, and ends it as soon as its buffers are free, which may be inside this call. A NULL
 * fault is for one that must stop. */
void bpsr_op_stop(struct bpsr_op *op, const struct bpsr_fault *fault);

/* Gives it that outcome, and fails the job. */
void bpsr_op_fail_for_memory(struct bpsr_op *op);

/* Gives up one of its holds. */
void bpsr_op_let_go(struct bpsr_op *op);

/* One of its partitions has been through its last stage, and is no longer listed. */
void bpsr_op_note_partition(struct bpsr_op *op, const struct bpsr_partition *partition);

#endif
