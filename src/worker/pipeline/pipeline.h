/* Takes operations from callers to completion: has each matched, cuts it into partitions, and
 * mails those from stage to stage. On core 0, unless noted. */
#ifndef BPSR_WORKER_PIPELINE_H
#define BPSR_WORKER_PIPELINE_H

#include "worker/pipeline/transfer.h"

struct bpsr_pipeline {
    uint64_t partitions_made;
    uint64_t ops_away;
    struct bpsr_list summing, joins; /* Operations with sums_awaited. */
    struct bpsr_inbox held; /* Until the job has started, or until the verdict on a failure. */
    bool open;
};

void bpsr_pipeline_init(struct bpsr_pipeline *pipeline);

/* Any thread. Takes over the engine's reference to op. */
void bpsr_pipeline_post(struct bpsr_op *op);

/* The job has started, or has failed. */
void bpsr_pipeline_open(bpsr_job *job);

/* The job has failed, or this rank is leaving: ends whatever no lane is going to. */
void bpsr_pipeline_give_up(bpsr_job *job);

/* The matcher gives each operation back through one of these. A NULL fault is for one that
 * must stop. */
void bpsr_pipeline_run(struct bpsr_op *op);
void bpsr_pipeline_drop(struct bpsr_op *op, const struct bpsr_fault *fault);

/* Ends one that has begun, and whose group has failed, as soon as its buffers are free. */
void bpsr_pipeline_withdraw(struct bpsr_op *op);

/* Its turn has come. */
void bpsr_pipeline_begin(struct bpsr_op *op);

/* An operation of the engine's own, to be filled in and given to bpsr_turns_request. NULL fails the
 * job. */
struct bpsr_op *bpsr_pipeline_new_own(bpsr_job *job, void (*ended)(struct bpsr_op *op));

/* ---- For operations that make their transfers as they go ---- */

/* Gives back one that bpsr_pipeline_begin has passed on. */
void bpsr_pipeline_end(struct bpsr_op *op);

/* Fails the operation, and the job with it. */
void bpsr_pipeline_fail_for_memory(struct bpsr_op *op);

/* Some transfers of an operation, whose end is awaited. */
struct bpsr_errand {
    struct bpsr_op *op;
    void (*done)(struct bpsr_errand *errand);
    uint64_t partitions_away;
    int status;    /* If it isn't 0, the operation has been failed. */
    bool bypassed; /* A slot with BPSR_OPEN_PARTIAL was. */
};

/* In this order. done runs once, and inside the last only if memory has run out. */
void bpsr_errand_prepare(struct bpsr_errand *errand, struct bpsr_op *op,
                         void (*done)(struct bpsr_errand *errand));
void bpsr_errand_add(struct bpsr_errand *errand, struct bpsr_transfer transfer);
void bpsr_errand_start(struct bpsr_errand *errand);

#endif
