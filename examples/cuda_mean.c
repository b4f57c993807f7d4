/* Averages a gradient that is on a GPU, with a rank for each GPU.
 *
 *     cc cuda_mean.c -o cuda_mean -I$CUDA_HOME/include $(pkg-config --cflags --libs bpsr) -lcuda
 *     CUDA_VISIBLE_DEVICES=0,1 bpsr-run ./cuda_mean
 *
 * Pointers from cudaMalloc and a cudaStream_t are passed in just the same way. */
#include <bpsr.h>
#include <cuda.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#define COUNT (1 << 18)
#define BYTES (COUNT * sizeof(float))

static void check_cuda(CUresult result, const char *call) {
    if (result != CUDA_SUCCESS) {
        fprintf(stderr, "%s gave CUDA error %d\n", call, (int)result);
        exit(1);
    }
}

#define CUDA(call) check_cuda(call, #call)

static void check_bpsr(int status) {
    if (status != 0) {
        fprintf(stderr, "%s\n", bpsr_error());
        exit(1);
    }
}

static void use_gpu(int local_rank) {
    int count;
    CUdevice device;
    CUcontext context;
    CUDA(cuInit(0));
    CUDA(cuDeviceGetCount(&count));
    CUDA(cuDeviceGet(&device, local_rank % count));
    CUDA(cuDevicePrimaryCtxRetain(&context, device));
    CUDA(cuCtxPushCurrent(context));
}

int main(void) {
    bpsr_job *job;
    check_bpsr(bpsr_init(&job, NULL));
    use_gpu(bpsr_local_rank(job));

    CUstream stream;
    CUdeviceptr address;
    float *values;
    CUDA(cuStreamCreateWithPriority(&stream, CU_STREAM_NON_BLOCKING, 0));
    CUDA(cuMemAlloc(&address, BYTES));
    CUDA(cuMemHostAlloc((void **)&values, BYTES, 0));
    for (int i = 0; i < COUNT; i++)
        values[i] = (float)(i + bpsr_rank(job));

    /* The copies stand for a backward pass and an optimizer's step. bpsr waits for the first by
     * itself, so nothing is synchronized in between. */
    void *gradient = (void *)(uintptr_t)address; /* NOLINT(performance-no-int-to-ptr) */
    bpsr_op *op;
    CUDA(cuMemcpyHtoDAsync(address, values, BYTES, stream));
    check_bpsr(bpsr_push_pull(
        job, gradient, gradient, COUNT, BPSR_FLOAT32, BPSR_AVG,
        BPSR_OPTIONS(.name = "fc1.weight", .memory = BPSR_MEMORY_CUDA, .stream = stream), &op));
    check_bpsr(bpsr_stream_wait(op, stream));
    CUDA(cuMemcpyDtoHAsync(values, address, BYTES, stream));
    check_bpsr(bpsr_wait(op));

    CUDA(cuStreamSynchronize(stream));
    printf("rank %d: element 10 averages %g\n", bpsr_rank(job), values[10]);
    CUDA(cuMemFree(address));
    CUDA(cuMemFreeHost(values));
    CUDA(cuStreamDestroy(stream));
    check_bpsr(bpsr_shutdown(job));
    return 0;
}
