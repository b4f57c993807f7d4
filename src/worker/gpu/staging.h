/* Takes operations on CUDA tensors from their caller's stream to their end. On core 0, unless
 * noted.
 *
 * An operation waits for its stream and then for its home, so nothing is lent to one that some rank
 * lacks or disagrees on. Each of its transfers then becomes a flow, which moves batch by batch. */
#ifndef BPSR_WORKER_STAGING_H
#define BPSR_WORKER_STAGING_H

#include "worker/gpu/clique.h"
#include "worker/gpu/lender.h"

struct bpsr_staging {
    struct bpsr_device_way way;
    const struct bpsr_context *context;
    struct bpsr_gpu_owner owner;
    _Atomic(struct bpsr_gpu *) gpu; /* Any thread's. NULL until the first CUDA tensor. */
    struct bpsr_list passages;

    uint32_t passages_made;
    struct bpsr_lender lender;
    struct bpsr_cliques cliques;
};

/* One operation's way through it. */
struct bpsr_passage {
    struct bpsr_op *op;
    struct bpsr_list in_staging, in_cliques;
    struct bpsr_list flows; /* Until they start. */
    uint32_t number, flows_left;
    uint32_t partner; /* As a transfer's. */
    bool awaits_stream;
    uint8_t veto;      /* This rank's vote against NCCL, and then any member's. */
    bool has_reserved; /* See cuda/trainer.h. */
    bool needs_nccl;   /* Its end on one rank alone would leave the others' kernels waiting. */
    const struct bpsr_clique *clique; /* NULL unless it has begun with NCCL. */
    struct bpsr_errand errand;
    struct bpsr_gpu_work work;

    /* If its blocks are one launch. */
    struct bpsr_gpu_command *commands;
    int64_t launched_ns;
};

void bpsr_staging_init(struct bpsr_staging *staging, const struct bpsr_context *context,
                       struct bpsr_gpu_owner owner);

/* On the caller's thread, once no operation is left; as bpsr_gpu_close. It may be zeroed. */
void bpsr_staging_close(struct bpsr_staging *staging, bool in_good_order);

static inline struct bpsr_staging *bpsr_staging_of(const struct bpsr_op *op) {
    return BPSR_CONTAINER(op->calls->device, struct bpsr_staging, way);
}

/* On the caller's thread: checks a call's buffers, of which one may be empty, and marks its stream.
 */
int bpsr_staging_mark(struct bpsr_op *op, const void *const buffers[2], const uint64_t bytes[2],
                      size_t alignment, void *stream, struct bpsr_fault *fault);

/* For the cliques: the passage may begin, through the host if clique is NULL. */
void bpsr_passage_begin(struct bpsr_passage *passage, const struct bpsr_clique *clique);

/* For flows. */
void bpsr_passage_flow_ended(struct bpsr_passage *passage);

/* Each is false, and has failed the operation, if what has just come back has failed. */
bool bpsr_passage_errand_went_well(struct bpsr_passage *passage, const struct bpsr_errand *errand);
bool bpsr_passage_work_went_well(struct bpsr_passage *passage, const struct bpsr_fault *fault);

#endif
