/* What callers' threads ask of the driver themselves. None of it waits for the GPU. */
#ifdef BPSR_HAS_CUDA

#include "cuda/device.h"

#define CALL(function, ...)                                                                        \
    BPSR_DRIVER_CALL(&gpu->driver, gpu->ordinal, fault, function, __VA_ARGS__)

/* Sets *ordinal to the GPU that holds address, or to -1. */
static int locate(const struct bpsr_gpu *gpu, CUdeviceptr address, int *ordinal,
                  struct bpsr_fault *fault) {
    CUpointer_attribute attributes[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                                        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
    unsigned int type = 0;
    void *values[] = {&type, ordinal};
    *ordinal = -1;
    CUresult result = gpu->driver.cuPointerGetAttributes(2, attributes, values, address);
    if (result != CUDA_SUCCESS || type != CU_MEMORYTYPE_DEVICE)
        *ordinal = -1;
    /* The driver may answer with these for memory that it has never seen. */
    if (result == CUDA_ERROR_INVALID_VALUE || result == CUDA_ERROR_INVALID_CONTEXT)
        return 0;
    return bpsr_driver_explain(&gpu->driver, result, "cuPointerGetAttributes", gpu->ordinal, fault);
}

static int refuse_host_memory(struct bpsr_fault *fault) {
    return bpsr_fail(fault, BPSR_ERR_ARGUMENT,
                     "memory is BPSR_MEMORY_CUDA, but a buffer is not on a GPU, or is shorter than "
                     "its count");
}

static int find_context(struct bpsr_gpu *gpu, const void *memory, struct bpsr_fault *fault) {
    int ordinal;
    if (bpsr_driver_load(&gpu->driver, fault) != 0 ||
        locate(gpu, bpsr_device_address(memory), &ordinal, fault) != 0)
        return fault->status;
    if (ordinal < 0)
        return refuse_host_memory(fault);
    gpu->ordinal = ordinal;
    if (CALL(cuDeviceGet, &gpu->device, ordinal) != 0)
        return fault->status;
    return CALL(cuDevicePrimaryCtxRetain, &gpu->context, gpu->device);
}

int bpsr_gpu_open(struct bpsr_gpu **gpu, const void *memory, const struct bpsr_gpu_owner *owner,
                  struct bpsr_fault *fault) {
    struct bpsr_gpu *fresh = malloc(sizeof *fresh);
    if (fresh == NULL)
        return bpsr_fail(fault, BPSR_ERR_RESOURCE, "out of memory while opening the GPU");
    *fresh = (struct bpsr_gpu){.ordinal = -1, .owner = *owner};
    int status = find_context(fresh, memory, fault);
    if (status == 0 && (status = bpsr_device_start(fresh, fault)) != 0)
        fresh->driver.cuDevicePrimaryCtxRelease(fresh->device);
    if (status != 0)
        free(fresh);
    else
        *gpu = fresh;
    return status;
}

int bpsr_gpu_check(const struct bpsr_gpu *gpu, const void *buffer, uint64_t bytes, size_t alignment,
                   struct bpsr_fault *fault) {
    CUdeviceptr address = bpsr_device_address(buffer);
    int first, last;
    if (locate(gpu, address, &first, fault) != 0 ||
        locate(gpu, address + bytes - 1, &last, fault) != 0)
        return fault->status;
    if (first < 0 || last != first)
        return refuse_host_memory(fault);
    if (first != gpu->ordinal)
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT,
                         "a buffer is on GPU %d, but this rank's first was on GPU %d; start a rank "
                         "for each GPU",
                         first, gpu->ordinal);
    /* NCCL's kernel would crash, and take the caller's context with it. */
    if (address % alignment != 0)
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT,
                         "a buffer on a GPU must be aligned to its elements' %zu bytes", alignment);
    return 0;
}

static int record(const struct bpsr_gpu *gpu, struct bpsr_gpu_marker *marker,
                  struct bpsr_fault *fault) {
    CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
    CUresult result = gpu->driver.cuStreamIsCapturing(marker->stream, &capture);
    bool is_implicit = result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
    if (!is_implicit &&
        bpsr_driver_explain(&gpu->driver, result, "cuStreamIsCapturing", gpu->ordinal, fault) != 0)
        return fault->status;
    if (is_implicit || capture != CU_STREAM_CAPTURE_STATUS_NONE)
        return bpsr_fail(fault, BPSR_ERR_UNSUPPORTED,
                         "the stream is capturing a CUDA graph, which can't replay an operation; "
                         "make the call outside the capture");
    if (CALL(cuEventCreate, &marker->event, CU_EVENT_DISABLE_TIMING) != 0)
        return fault->status;
    int status = CALL(cuEventRecord, marker->event, marker->stream);
    if (status != 0)
        gpu->driver.cuEventDestroy(marker->event);
    return status;
}

int bpsr_gpu_mark(struct bpsr_gpu *gpu, void *stream, struct bpsr_gpu_marker **marker,
                  struct bpsr_fault *fault) {
    struct bpsr_gpu_marker *fresh = malloc(sizeof *fresh);
    if (fresh == NULL)
        return bpsr_fail(fault, BPSR_ERR_RESOURCE, "out of memory for a CUDA event");
    *fresh = (struct bpsr_gpu_marker){.gpu = gpu, .stream = stream};
    /* The thread may have another context, or none, and gets its own back. */
    int status = CALL(cuCtxPushCurrent, gpu->context);
    if (status == 0) {
        CUcontext ours;
        status = record(gpu, fresh, fault);
        gpu->driver.cuCtxPopCurrent(&ours);
    }
    if (status != 0)
        free(fresh);
    else
        *marker = fresh;
    return status;
}

#endif
