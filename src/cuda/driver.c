#ifdef BPSR_HAS_CUDA

#include "cuda/driver.h"

#include <stdio.h>

#include "base/util.h"

static const char *likely_cause(CUresult result) {
    switch (result) {
    case CUDA_ERROR_OUT_OF_MEMORY:
        return "the GPU's memory, or the host's pinnable memory, is used up; free some, or lower "
               "BPSR_PINNED_BYTES";
    case CUDA_ERROR_NO_DEVICE:
    case CUDA_ERROR_INVALID_DEVICE:
        return "this process sees no such GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES";
    case CUDA_ERROR_STUB_LIBRARY:
        return "the toolkit's stub was loaded in place of the driver; take its folder out of "
               "LD_LIBRARY_PATH";
    case CUDA_ERROR_SYSTEM_DRIVER_MISMATCH:
    case CUDA_ERROR_SYSTEM_NOT_READY:
        return "the driver is only partly installed or running; check nvidia-smi";
    case CUDA_ERROR_NOT_INITIALIZED:
    case CUDA_ERROR_DEINITIALIZED:
    case CUDA_ERROR_CONTEXT_IS_DESTROYED:
        return "the process was forked after it had used CUDA, is exiting, or has reset the GPU; "
               "spawn ranks, and call bpsr_shutdown first";
    case CUDA_ERROR_INVALID_HANDLE:
    case CUDA_ERROR_INVALID_CONTEXT:
        return "the stream must be alive, and belong to the primary context of the tensor's GPU";
    case CUDA_ERROR_INVALID_VALUE:
        return "a buffer may be shorter than its count, or have been freed before its operation "
               "finished";
    case CUDA_ERROR_ILLEGAL_ADDRESS:
    case CUDA_ERROR_ILLEGAL_INSTRUCTION:
    case CUDA_ERROR_MISALIGNED_ADDRESS:
    case CUDA_ERROR_LAUNCH_FAILED:
    case CUDA_ERROR_LAUNCH_TIMEOUT:
    case CUDA_ERROR_ASSERT:
        return "some earlier kernel of this process has probably crashed; find it with "
               "CUDA_LAUNCH_BLOCKING=1 or compute-sanitizer";
    default:
        return "the GPU or its driver may be faulty; check nvidia-smi, and the kernel's log for "
               "Xid";
    }
}

int bpsr_driver_explain(const struct bpsr_driver *driver, CUresult result, const char *call,
                        int ordinal, struct bpsr_fault *fault) {
    if (result == CUDA_SUCCESS)
        return 0;
    const char *name = NULL;
    char place[32] = "";
    if (ordinal >= 0)
        snprintf(place, sizeof place, " on GPU %d", ordinal);
    if (driver->cuGetErrorName(result, &name) != CUDA_SUCCESS || name == NULL)
        name = "an unknown error";
    /* A macro may have added the symbol's version, such as _v2. */
    return bpsr_fail(fault, BPSR_ERR_DEVICE, "%.*s failed%s with %s (%d): %s",
                     (int)strcspn(call, "_"), call, place, name, (int)result, likely_cause(result));
}

int bpsr_driver_load(struct bpsr_driver *driver, struct bpsr_fault *fault) {
    static const char *const names[] = {BPSR_DRIVER_FUNCTIONS(BPSR_SYMBOL_TEXT)};
    void *library = dlopen(BPSR_DRIVER_LIBRARY, RTLD_NOW | RTLD_LOCAL);
    if (library == NULL)
        return bpsr_fail(fault, BPSR_ERR_UNSUPPORTED,
                         "can't load NVIDIA's driver (%.200s); install it, give the container a "
                         "GPU, or keep the tensor in host memory",
                         dlerror());
    const char *missing = bpsr_symbols_find(library, names, BPSR_COUNT(names), driver);
    if (missing != NULL)
        return bpsr_fail(fault, BPSR_ERR_UNSUPPORTED,
                         "NVIDIA's driver lacks %s; install one for CUDA 11 or later", missing);
    return BPSR_DRIVER_CALL(driver, -1, fault, cuInit, 0);
}

#endif
