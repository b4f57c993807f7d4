/* The driver's double: devices, contexts, and the failures that tests ask for. */
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "state.h"

struct CUctx_st {
    atomic_int retains;
    atomic_bool crashed;
};

pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct CUctx_st contexts[DOUBLE_MOST_GPUS];
static atomic_int gpu_count; /* 0 before cuInit. */
static atomic_long objects;
static _Thread_local CUcontext stack[8];
static _Thread_local int depth;
static _Thread_local bool in_host_function;

static struct tally {
    char call[40];
    long count, failing;
    int code;
} tallies[80];

void double_breach(const char *format, ...) {
    char text[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fprintf(stderr, "double: %s\n", text);
    _exit(DOUBLE_BREACH);
}

uint32_t double_random(uint32_t bound) {
    static _Thread_local unsigned seed;
    if (seed == 0)
        seed = (unsigned)syscall(SYS_gettid) * 2654435761u;
    return (uint32_t)rand_r(&seed) % bound;
}

static struct tally *tally_of(const char *call) {
    struct tally *tally = tallies;
    while (tally->call[0] != '\0' && strcmp(tally->call, call) != 0)
        tally++;
    if (tally->call[0] == '\0')
        snprintf(tally->call, sizeof tally->call, "%s", call);
    return tally;
}

void double_fail(const char *call, int nth, int code) {
    pthread_mutex_lock(&lock);
    struct tally *tally = tally_of(call);
    tally->failing = tally->count + nth;
    tally->code = code;
    pthread_mutex_unlock(&lock);
}

long double_calls(const char *call) {
    pthread_mutex_lock(&lock);
    long count = tally_of(call)->count;
    pthread_mutex_unlock(&lock);
    return count;
}

void double_count_object(int change) {
    objects += change;
}

long double_objects(void) {
    return objects;
}

int double_current_gpu(void) {
    return depth > 0 ? (int)(stack[depth - 1] - contexts) : -1;
}

bool has_crashed(int gpu) {
    return contexts[gpu].crashed;
}

void set_in_host_function(bool inside) {
    in_host_function = inside;
}

int double_enter(const char *call) {
    char thread[16];
    pthread_getname_np(pthread_self(), thread, sizeof thread);
    if (strncmp(thread, "bpsr-core", strlen("bpsr-core")) == 0)
        double_breach("%s may block, but a socket reactor called it", call);
    if (in_host_function)
        double_breach("a host function called %s", call);
    pthread_mutex_lock(&lock);
    struct tally *tally = tally_of(call);
    bool fails = ++tally->count == tally->failing;
    int code = fails ? tally->code : 0;
    if (fails && code == 0 && depth > 0) {
        stack[depth - 1]->crashed = true;
        wake_waiters();
    }
    pthread_mutex_unlock(&lock);
    return code;
}

static CUresult enter_driver(const char *call) {
    if (gpu_count == 0)
        double_breach("%s came before cuInit", call);
    return (CUresult)double_enter(call);
}

CUresult enter_context(const char *call) {
    bool had_crashed = depth > 0 && stack[depth - 1]->crashed;
    CUresult result = enter_driver(call);
    if (depth == 0 || stack[depth - 1]->retains == 0)
        double_breach("%s came with no live context on its thread", call);
    if (result == CUDA_SUCCESS && had_crashed)
        result = CUDA_ERROR_ILLEGAL_ADDRESS;
    if (result == CUDA_SUCCESS)
        pthread_mutex_lock(&lock);
    return result;
}

CUresult leave(CUresult result) {
    pthread_mutex_unlock(&lock);
    return result;
}

/* ---- The driver's functions ---- */

CUresult cuInit(unsigned int Flags) {
    const char *count = getenv("DOUBLE_GPUS");
    int wanted = count != NULL ? (int)strtol(count, NULL, 10) : 4;
    if (Flags != 0 || wanted > DOUBLE_MOST_GPUS)
        return CUDA_ERROR_INVALID_VALUE;
    gpu_count = wanted;
    return wanted > 0 ? (CUresult)double_enter("cuInit") : CUDA_ERROR_NO_DEVICE;
}

CUresult cuGetErrorName(CUresult error, const char **pStr) {
    *pStr = error == CUDA_ERROR_ILLEGAL_ADDRESS     ? "CUDA_ERROR_ILLEGAL_ADDRESS"
            : error == CUDA_ERROR_OUT_OF_MEMORY     ? "CUDA_ERROR_OUT_OF_MEMORY"
            : error == CUDA_ERROR_NO_DEVICE         ? "CUDA_ERROR_NO_DEVICE"
            : error == CUDA_ERROR_INVALID_HANDLE    ? "CUDA_ERROR_INVALID_HANDLE"
            : error == CUDA_ERROR_ECC_UNCORRECTABLE ? "CUDA_ERROR_ECC_UNCORRECTABLE"
                                                    : NULL;
    return *pStr != NULL ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGetCount(int *count) {
    *count = gpu_count;
    return enter_driver("cuDeviceGetCount");
}

/* A device is not its ordinal, so that taking one for the other shows. */
#define FIRST_DEVICE 100

static int ordinal_of(CUdevice device) {
    if (device < FIRST_DEVICE || device >= FIRST_DEVICE + gpu_count)
        double_breach("%d didn't come from cuDeviceGet", device);
    return device - FIRST_DEVICE;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    *device = FIRST_DEVICE + ordinal;
    return ordinal >= 0 && ordinal < gpu_count ? enter_driver("cuDeviceGet")
                                               : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetPCIBusId(char *pciBusId, int len, CUdevice dev) {
    snprintf(pciBusId, (size_t)len, "0000:%02X:00.0", 0x10 + ordinal_of(dev));
    return enter_driver("cuDeviceGetPCIBusId");
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *pctx, CUdevice dev) {
    CUresult result = enter_driver("cuDevicePrimaryCtxRetain");
    if (result == CUDA_SUCCESS) {
        *pctx = &contexts[ordinal_of(dev)];
        (*pctx)->retains++;
        objects++;
    }
    return result;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice dev) {
    if (contexts[ordinal_of(dev)].retains-- == 0)
        double_breach("a context was released more often than it was retained");
    objects--;
    return enter_driver("cuDevicePrimaryCtxRelease");
}

CUresult cuCtxPushCurrent(CUcontext ctx) {
    if (depth == sizeof stack / sizeof(CUcontext))
        double_breach("contexts are pushed and never popped");
    CUresult result = enter_driver("cuCtxPushCurrent");
    if (result == CUDA_SUCCESS)
        stack[depth++] = ctx;
    return result;
}

CUresult cuCtxPopCurrent(CUcontext *pctx) {
    if (depth == 0)
        return CUDA_ERROR_INVALID_CONTEXT;
    *pctx = stack[--depth];
    return enter_driver("cuCtxPopCurrent");
}

CUresult cuCtxGetStreamPriorityRange(int *leastPriority, int *greatestPriority) {
    ENTER("cuCtxGetStreamPriorityRange");
    *leastPriority = 0;
    *greatestPriority = -5;
    return leave(CUDA_SUCCESS);
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    static _Thread_local CUstreamCaptureMode current;
    CUstreamCaptureMode before = current;
    current = *mode;
    *mode = before;
    return enter_driver("cuThreadExchangeStreamCaptureMode");
}
