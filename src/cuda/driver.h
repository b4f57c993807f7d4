/* CUDA's driver, loaded at run time. Any thread. */
#ifndef BPSR_CUDA_DRIVER_H
#define BPSR_CUDA_DRIVER_H

#include <cuda.h>
#include <stdint.h>

#include "base/error.h"
#include "cuda/symbols.h"

#define BPSR_DRIVER_LIBRARY "libcuda.so.1"

/* Every driver since CUDA 11.0 has them all. */
#define BPSR_DRIVER_FUNCTIONS(X)                                                                   \
    X(cuCtxGetStreamPriorityRange)                                                                 \
    X(cuCtxPopCurrent)                                                                             \
    X(cuCtxPushCurrent)                                                                            \
    X(cuDeviceGet)                                                                                 \
    X(cuDeviceGetCount)                                                                            \
    X(cuDeviceGetPCIBusId)                                                                         \
    X(cuDevicePrimaryCtxRelease)                                                                   \
    X(cuDevicePrimaryCtxRetain)                                                                    \
    X(cuEventCreate)                                                                               \
    X(cuEventDestroy)                                                                              \
    X(cuEventQuery)                                                                                \
    X(cuEventRecord)                                                                               \
    X(cuGetErrorName)                                                                              \
    X(cuInit)                                                                                      \
    X(cuLaunchHostFunc)                                                                            \
    X(cuMemAlloc)                                                                                  \
    X(cuMemFree)                                                                                   \
    X(cuMemFreeHost)                                                                               \
    X(cuMemHostAlloc)                                                                              \
    X(cuMemcpyDtoDAsync)                                                                           \
    X(cuMemcpyDtoH)                                                                                \
    X(cuMemcpyDtoHAsync)                                                                           \
    X(cuMemcpyHtoD)                                                                                \
    X(cuMemcpyHtoDAsync)                                                                           \
    X(cuPointerGetAttributes)                                                                      \
    X(cuStreamCreateWithPriority)                                                                  \
    X(cuStreamDestroy)                                                                             \
    X(cuStreamIsCapturing)                                                                         \
    X(cuStreamSynchronize)                                                                         \
    X(cuStreamWaitEvent)                                                                           \
    X(cuThreadExchangeStreamCaptureMode)

struct bpsr_driver {
    BPSR_DRIVER_FUNCTIONS(BPSR_SYMBOL_FIELD)
};

/* Loads and initializes it, or fills fault. It is never unloaded: it has threads of its own. */
int bpsr_driver_load(struct bpsr_driver *driver, struct bpsr_fault *fault);

/* 0 for CUDA_SUCCESS. Otherwise BPSR_ERR_DEVICE, with a sentence that names the call, the GPU
 * unless ordinal is negative, and a likely cause. */
int bpsr_driver_explain(const struct bpsr_driver *driver, CUresult result, const char *call,
                        int ordinal, struct bpsr_fault *fault);

#define BPSR_DRIVER_CALL(driver, ordinal, fault, function, ...)                                    \
    bpsr_driver_explain(driver, (driver)->function(__VA_ARGS__), #function, ordinal, fault)

static inline CUdeviceptr bpsr_device_address(const void *pointer) {
    return (CUdeviceptr)(uintptr_t)pointer;
}

static inline void *bpsr_device_pointer(CUdeviceptr address) {
    void *pointer;
    memcpy(&pointer, &address, sizeof pointer);
    return pointer;
}

#endif
