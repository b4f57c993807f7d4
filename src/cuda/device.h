/* A GPU's state, private to this folder. */
#ifndef BPSR_CUDA_DEVICE_H
#define BPSR_CUDA_DEVICE_H

#include "cuda/driver.h"
#include "cuda/gpu.h"

/* Work that ends in the order in which it began. */
struct bpsr_gpu_line {
    CUstream stream; /* Ours, or in a line that watches, the caller's that it last took. */
    /* A host function holds up its stream, so the one that wakes the reactor has another. */
    CUstream bell_stream;
    struct bpsr_list waiting;
    int64_t moved_ns; /* When work last came to it empty, or left it. */
};

enum {
    BPSR_LINE_TO_HOST,
    BPSR_LINE_TO_DEVICE,
    BPSR_LINE_NCCL,
    BPSR_LINE_FIRST_WATCH,
    BPSR_LINE_COUNT = BPSR_LINE_FIRST_WATCH + 2,
};

struct bpsr_gpu_marker {
    struct bpsr_mail mail;
    struct bpsr_gpu *gpu;
    CUstream stream;
    CUevent event;
};

struct bpsr_gpu {
    /* Fixed once it is open. */
    struct bpsr_driver driver;
    int ordinal;
    CUdevice device;
    CUcontext context;
    struct bpsr_gpu_owner owner;
    struct bpsr_reactor reactor;
    struct bpsr_bell *bell;

    struct bpsr_mail start_mail, abandon_mail, close_mail;
    bool abandon_posted, leaves_in_good_order, closes_in_good_order;
    struct bpsr_gate closed;

    /* Its reactor's. */
    struct bpsr_fault fault;
    bool closing;
    struct bpsr_io ringing;
    struct bpsr_timer watchdog;
    struct bpsr_gpu_line lines[BPSR_LINE_COUNT];
    struct bpsr_nccl *nccl;
    void *pinned;
    CUdeviceptr scratch;
};

static inline struct bpsr_core *bpsr_gpu_core(const struct bpsr_gpu *gpu) {
    return &gpu->reactor.cores[0];
}

/* ---- device.c ---- */

/* On a caller's thread, with the first part set but for the reactor and the bell. */
int bpsr_device_start(struct bpsr_gpu *gpu, struct bpsr_fault *fault);

/* The rest are on the GPU's reactor. */

/* Mails work back to the owner, with the GPU's fault if it has one. */
void bpsr_device_return(struct bpsr_gpu_work *work);

/* Returns work once its line's stream has done all that it now holds. */
void bpsr_device_track(struct bpsr_gpu_work *work, struct bpsr_gpu_line *line);

/* gpu->fault has been set: stops everything, and returns all work. May be called again. */
void bpsr_device_fail(struct bpsr_gpu *gpu);

/* ---- communicator.c ---- */

/* Takes work that is NCCL's. */
void bpsr_communicator_take(struct bpsr_gpu_work *work);

/* NCCL's line has become empty. */
void bpsr_communicator_resume(struct bpsr_gpu *gpu);

/* The latest call, if any has yet to finish; else NULL. */
const char *bpsr_communicator_busy_call(const struct bpsr_gpu *gpu);

/* Sets gpu->fault if the communicator in use has failed by itself. */
void bpsr_communicator_check(struct bpsr_gpu *gpu);

/* Unless this rank only leaves and has nothing in NCCL, aborts the communicators, which ends
 * their kernels. Work that had not reached its line joins it. */
void bpsr_communicator_fail(struct bpsr_gpu *gpu);
void bpsr_communicator_close(struct bpsr_gpu *gpu);

#endif
