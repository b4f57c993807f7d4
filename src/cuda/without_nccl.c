/* The communicator of a build without nccl.h. Its card has no version, so none is ever made. */
#if defined(BPSR_HAS_CUDA) && !defined(BPSR_HAS_NCCL)

#include "cuda/device.h"

void bpsr_communicator_take(struct bpsr_gpu_work *work) {
    BPSR_ASSERT(work->kind == BPSR_GPU_INTRODUCE);
    bpsr_log(&work->gpu->reactor.log, BPSR_LOG_INFO, "this build has no NCCL support");
    bpsr_device_return(work);
}

void bpsr_communicator_resume(struct bpsr_gpu *gpu) {
    (void)gpu;
}

const char *bpsr_communicator_busy_call(const struct bpsr_gpu *gpu) {
    (void)gpu;
    return NULL;
}

void bpsr_communicator_check(struct bpsr_gpu *gpu) {
    (void)gpu;
}

void bpsr_communicator_fail(struct bpsr_gpu *gpu) {
    (void)gpu;
}

void bpsr_communicator_close(struct bpsr_gpu *gpu) {
    (void)gpu;
}

#endif
