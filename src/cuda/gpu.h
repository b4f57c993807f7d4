/* A rank's GPU, as the rest of the library sees it: without CUDA's headers, and in every build.
 *
 * Any call to the driver may block, so the GPU has a reactor of its own, which owns no socket. Work
 * is mailed to it and comes back. After its first failure it does nothing more. */
#ifndef BPSR_CUDA_GPU_H
#define BPSR_CUDA_GPU_H

#include "reactor/reactor.h"

struct bpsr_gpu;

/* The point that a caller's stream had reached when it submitted. */
struct bpsr_gpu_marker;

/* NCCL among some of a machine's GPUs. It lasts until the GPU is closed. */
struct bpsr_communicator;

struct bpsr_gpu_owner {
    struct bpsr_core *core; /* Where work comes back. */
    const struct bpsr_settings *settings;
    /* On the GPU's reactor, perhaps more than once. It must have the machine's other ranks abandon
     * their GPUs, since aborting a communicator may wait for them. */
    void (*failed)(void *context, const struct bpsr_fault *fault);
    void *context;
};

/* ---- On callers' threads. Each returns 0, or fills fault. ---- */

/* Loads the driver, and starts on the GPU that holds memory. */
int bpsr_gpu_open(struct bpsr_gpu **gpu, const void *memory, const struct bpsr_gpu_owner *owner,
                  struct bpsr_fault *fault);

/* Refuses a buffer that is not on this GPU, or is not aligned. bytes is above 0. */
int bpsr_gpu_check(const struct bpsr_gpu *gpu, const void *buffer, uint64_t bytes, size_t alignment,
                   struct bpsr_fault *fault);

/* Never waits for the stream. The marker needs one bpsr_gpu_discard. */
int bpsr_gpu_mark(struct bpsr_gpu *gpu, void *stream, struct bpsr_gpu_marker **marker,
                  struct bpsr_fault *fault);

/* Once all work is back. With in_good_order, waits for the other ranks of its communicators to do
 * the same; otherwise aborts them. NULL is ignored. */
void bpsr_gpu_close(struct bpsr_gpu *gpu, bool in_good_order);

/* ---- Work ---- */

enum bpsr_gpu_verb {
    BPSR_GPU_COPY_TO_HOST,
    BPSR_GPU_COPY_TO_DEVICE,
    BPSR_GPU_COPY_WITHIN,

    /* NCCL's. */
    BPSR_GPU_ALL_REDUCE,
    BPSR_GPU_REDUCE,
    BPSR_GPU_REDUCE_SCATTER,
    BPSR_GPU_BROADCAST,
    BPSR_GPU_ALL_GATHER,
    BPSR_GPU_SEND,
    BPSR_GPU_RECEIVE,
};

struct bpsr_gpu_command {
    enum bpsr_gpu_verb verb;
    uint32_t place; /* Of the root or the peer, in the communicator. */
    const void *from;
    void *to;
    size_t bytes; /* Of one rank's block, in a reduce-scatter or an all-gather. */
};

/* What a rank tells the others of its machine. As it lies on the wire. */
struct bpsr_gpu_card {
    int32_t choice;       /* Its BPSR_NCCL. */
    int32_t nccl_version; /* 0 if it has none that will do. */
    int32_t trainer_uses_nccl;
    char bus_id[24];
    struct bpsr_id host; /* Of NCCL_HOSTID. Ranks that differ in it can share a GPU. */
};

/* What the first rank then tells them: NCCL's unique id. */
struct bpsr_gpu_invitation {
    char bytes[128];
};

enum bpsr_gpu_kind {
    BPSR_GPU_AWAIT,     /* Until the stream has passed marker. */
    BPSR_GPU_RUN,       /* commands: copies of one verb, or NCCL's, which are one launch. */
    BPSR_GPU_PIN,       /* Fills memory with so many bytes of pinned host memory. At most once. */
    BPSR_GPU_INTRODUCE, /* Loads NCCL, and fills the card at memory. */
    BPSR_GPU_INVITE,    /* Fills the invitation at memory. */
    /* Fills communicator, by the invitation at memory. Replaces memory by the GPU's scratch, which
     * the one with bytes allocates. */
    BPSR_GPU_CONNECT,
};

struct bpsr_gpu_work {
    struct bpsr_mail mail;
    enum bpsr_gpu_kind kind;
    const struct bpsr_gpu_marker *marker;
    struct bpsr_communicator *communicator;
    const struct bpsr_gpu_command *commands;
    uint32_t command_count;
    bpsr_type type;
    bpsr_rule rule;
    bool makes_partial; /* An average is then divided as in bpsr_combine_partial. */
    void *memory;
    size_t bytes;
    uint32_t place, size;

    const struct bpsr_fault *fault; /* The outcome: NULL, or valid until the GPU is closed. */

    /* The GPU's. */
    struct bpsr_gpu *gpu;
    void (*done)(struct bpsr_mail *mail);
    struct bpsr_list waiting;
    void *event;
};

/* Whether NCCL's result means what bpsr's does, rounding aside. A rule of 0 only moves bytes. */
static inline bool bpsr_nccl_can_combine(bpsr_rule rule, bpsr_type type) {
    bool is_float = type == BPSR_FLOAT16 || type == BPSR_BFLOAT16 || type == BPSR_FLOAT32 ||
                    type == BPSR_FLOAT64;
    if (rule == 0)
        return true;
    if (type == BPSR_INT16 || type == BPSR_BOOL)
        return false;
    /* NCCL averages by scaling its inputs, and small float16 gradients would vanish. */
    if (type == BPSR_FLOAT16 && rule == BPSR_AVG)
        return false;
    /* NCCL's minimum and maximum drop a NaN, and its integer average neither widens nor floors. */
    return rule == BPSR_SUM || rule == BPSR_PROD ||
           (is_float ? rule == BPSR_AVG : rule == BPSR_MIN || rule == BPSR_MAX);
}

/* ---- On the owner's core ---- */

/* Lends work, and all that it points to, until done runs: once, and never inside this call. By
 * then the GPU has let go of every buffer, whatever the outcome. All ranks of a machine must start
 * their connecting and their launches in one order, across communicators. */
void bpsr_gpu_start(struct bpsr_gpu *gpu, struct bpsr_gpu_work *work,
                    void (*done)(struct bpsr_mail *mail));

/* Also on a caller's thread. No work may be waiting for it. */
void bpsr_gpu_discard(struct bpsr_gpu_marker *marker);

/* Fails all work, now and later, with BPSR_ERR_CANCELLED. Aborts the communicators, unless the rank
 * leaves in good order and none of the work is NCCL's. Only the first call counts. */
void bpsr_gpu_abandon(struct bpsr_gpu *gpu, bool in_good_order);

#endif
