/* The GPU of a build without CUDA's headers. It can't be opened, so nothing else is ever called. */
#ifndef BPSR_HAS_CUDA

#include "cuda/gpu.h"

static int refuse(struct bpsr_fault *fault) {
    return bpsr_fail(fault, BPSR_ERR_UNSUPPORTED,
                     "this build has no CUDA support, since cuda.h wasn't found; build again with "
                     "CUDA_HOME set or after installing torch, or copy the tensor to host memory");
}

int bpsr_gpu_open(struct bpsr_gpu **gpu, const void *memory, const struct bpsr_gpu_owner *owner,
                  struct bpsr_fault *fault) {
    (void)gpu, (void)memory, (void)owner;
    return refuse(fault);
}

int bpsr_gpu_check(const struct bpsr_gpu *gpu, const void *buffer, uint64_t bytes, size_t alignment,
                   struct bpsr_fault *fault) {
    (void)gpu, (void)buffer, (void)bytes, (void)alignment;
    return refuse(fault);
}

int bpsr_gpu_mark(struct bpsr_gpu *gpu, void *stream, struct bpsr_gpu_marker **marker,
                  struct bpsr_fault *fault) {
    (void)gpu, (void)stream, (void)marker;
    return refuse(fault);
}

void bpsr_gpu_close(struct bpsr_gpu *gpu, bool in_good_order) {
    (void)gpu, (void)in_good_order;
}

void bpsr_gpu_start(struct bpsr_gpu *gpu, struct bpsr_gpu_work *work,
                    void (*done)(struct bpsr_mail *mail)) {
    (void)gpu, (void)work, (void)done;
}

void bpsr_gpu_discard(struct bpsr_gpu_marker *marker) {
    (void)marker;
}

void bpsr_gpu_abandon(struct bpsr_gpu *gpu, bool in_good_order) {
    (void)gpu, (void)in_good_order;
}

#endif
