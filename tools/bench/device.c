#include "device.h"

#ifdef BPSR_HAS_CUDA

#include "cuda/driver.h"

struct device {
    struct bpsr_driver driver;
    int ordinal;
    CUdevice handle;
};

#define CALL(function, ...)                                                                        \
    bench_require(bench, BPSR_DRIVER_CALL(&bench->device->driver, bench->device->ordinal,          \
                                          bpsr_thread_fault(), function, __VA_ARGS__))

void device_open(struct bench *bench) {
    struct device *device = bench->device = bench_allocate(bench, 1, sizeof *device);
    int count = 0;
    CUcontext context;
    device->ordinal = -1;
    bench_require(bench, bpsr_driver_load(&device->driver, bpsr_thread_fault()));
    CALL(cuDeviceGetCount, &count);
    device->ordinal = count > 0 ? bpsr_local_rank(bench->job) % count : 0;
    CALL(cuDeviceGet, &device->handle, device->ordinal);
    CALL(cuDevicePrimaryCtxRetain, &context, device->handle);
    CALL(cuCtxPushCurrent, context);
}

void device_close(struct bench *bench) {
    CALL(cuDevicePrimaryCtxRelease, bench->device->handle);
    free(bench->device);
}

unsigned char *device_allocate(const struct bench *bench, size_t bytes) {
    CUdeviceptr address;
    CALL(cuMemAlloc, &address, bytes > 0 ? bytes : 1);
    return bpsr_device_pointer(address);
}

void device_free(const struct bench *bench, void *memory) {
    CALL(cuMemFree, bpsr_device_address(memory));
}

void device_write(const struct bench *bench, void *to, const void *from, size_t bytes) {
    CALL(cuMemcpyHtoD, bpsr_device_address(to), from, bytes);
    CALL(cuStreamSynchronize, NULL);
}

void device_read(const struct bench *bench, void *to, const void *from, size_t bytes) {
    CALL(cuMemcpyDtoH, to, bpsr_device_address(from), bytes);
}

#else

void device_open(struct bench *bench) {
    bench_fail(bench, "this build has no CUDA support; build again with CUDA_HOME set");
}

void device_close(struct bench *bench) {
    (void)bench;
}

unsigned char *device_allocate(const struct bench *bench, size_t bytes) {
    (void)bench, (void)bytes;
    return NULL;
}

void device_free(const struct bench *bench, void *memory) {
    (void)bench, (void)memory;
}

void device_write(const struct bench *bench, void *to, const void *from, size_t bytes) {
    (void)bench, (void)to, (void)from, (void)bytes;
}

void device_read(const struct bench *bench, void *to, const void *from, size_t bytes) {
    (void)bench, (void)to, (void)from, (void)bytes;
}

#endif
