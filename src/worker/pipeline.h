/* Takes operations from callers to completion: matches each by name and count, cuts it into
 * partitions, and mails those from stage to stage. This struct is core 0's. */
#ifndef BPSR_WORKER_PIPELINE_H
#define BPSR_WORKER_PIPELINE_H

#include "base/map.h"
#include "worker/op.h"

enum {
    BPSR_MAX_NAMES = 1 << 21
};

struct bpsr_pipeline {
    struct bpsr_map call_counts;
    uint64_t partitions_made;
    uint64_t ops_away;
    struct bpsr_inbox held; /* Until the job has started, or until the verdict on a failure. */
    bool open;
};

void bpsr_pipeline_init(struct bpsr_pipeline *pipeline);
void bpsr_pipeline_destroy(struct bpsr_pipeline *pipeline);

/* Any thread. Takes over the engine's reference to op. */
void bpsr_pipeline_post(struct bpsr_op *op);

/* The job has started, or has failed. */
void bpsr_pipeline_open(bpsr_job *job);

#endif
