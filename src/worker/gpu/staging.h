/* Takes operations on CUDA tensors from their caller's stream to their end. On core 0, unless
 * noted.
 *
 * An operation waits for its stream and then for its home, so nothing is lent to one that some rank
 * lacks or disagrees on. Each of its transfers then becomes a flow, which moves batch by batch. */
#ifndef BPSR_WORKER_STAGING_H
#define BPSR_WORKER_STAGING_H

#include "worker/gpu/admission.h"
#include "worker/gpu/clique.h"

struct bpsr_staging {
    _Atomic(struct bpsr_gpu *) gpu; /* Any thread's. NULL until the first CUDA tensor. */
    struct bpsr_list passages;

    uint32_t passages_made;
    struct bpsr_admission admission;
    struct bpsr_clique clique;
};

/* One operation's way through it. */
struct bpsr_passage {
    struct bpsr_op *op;
    struct bpsr_list in_staging, in_clique;
    struct bpsr_list flows; /* Until they start. */
    uint32_t number, flows_left;
    struct bpsr_transfer home;
    bool awaits_stream;
    bool is_everyones; /* Its members include all ranks of this machine. */
    bool needs_nccl;   /* Its end on one rank alone would leave the others' kernels waiting. */
    struct bpsr_errand errand;
    struct bpsr_gpu_work work;
};

void bpsr_staging_init(struct bpsr_staging *staging);

/* On the caller's thread: checks a call's buffers, of which one may be empty, and marks its stream.
 */
int bpsr_staging_mark(struct bpsr_op *op, const void *const buffers[2], const uint64_t bytes[2],
                      size_t alignment, void *stream, struct bpsr_fault *fault);

/* Takes a matched operation on CUDA tensors, and gives it to bpsr_pipeline_end later. */
void bpsr_staging_run(struct bpsr_op *op);

/* If op is only waiting for its stream, lets go of it and gives true: the caller must end it. */
bool bpsr_staging_withdraw(struct bpsr_op *op);

/* The job has failed, or this rank is leaving. */
void bpsr_staging_give_up(bpsr_job *job);

/* For the clique: the passage may begin. */
void bpsr_passage_begin(struct bpsr_passage *passage, bool with_nccl);

/* For flows. */
void bpsr_passage_flow_ended(struct bpsr_passage *passage);

/* Each is false, and has failed the operation, if what has just come back has failed. */
bool bpsr_passage_errand_went_well(struct bpsr_passage *passage, const struct bpsr_errand *errand);
bool bpsr_passage_work_went_well(struct bpsr_passage *passage, const struct bpsr_fault *fault);

#endif
