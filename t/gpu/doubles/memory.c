/* The driver's double: memory. A device address is a range that faults, with its bytes elsewhere.
 */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "state.h"

#define GUARD_BYTES 4096

/* A command's use of memory, until the host knows that it has ended. */
struct use {
    struct use *next;
    size_t offset, bytes;
    bool writes;
    int stream;
    uint64_t tick;
};

static struct allocation {
    struct allocation *next;
    char *start, *backing;
    size_t bytes;
    int gpu; /* -1: pinned. */
    struct use *uses;
} * allocations;

static size_t pinned_bytes;

static void *pointer_to(CUdeviceptr address) {
    void *pointer;
    memcpy(&pointer, &address, sizeof pointer);
    return pointer;
}

static struct allocation **find(const void *address) {
    struct allocation **link = &allocations;
    while (*link != NULL && (uintptr_t)address - (uintptr_t)(*link)->start >= (*link)->bytes)
        link = &(*link)->next;
    return link;
}

static void forget_ended_uses(struct allocation *allocation) {
    for (struct use **link = &allocation->uses, *use; (use = *link) != NULL;) {
        if (use->tick <= host_clock.ticks[use->stream]) {
            *link = use->next;
            free(use);
        } else {
            link = &use->next;
        }
    }
}

void note_access(struct double_access *access, bool writes, int gpu, int stream,
                 const struct clock *clock) {
    if (access == NULL || access->bytes == 0)
        return;
    struct allocation *allocation = *find(access->start);
    if (allocation == NULL || allocation->gpu != gpu)
        double_breach("%p is not %s, or has been freed", access->start,
                      gpu < 0 ? "pinned" : "on the stream's GPU");
    size_t offset = (size_t)((const char *)access->start - allocation->start);
    if (access->bytes > allocation->bytes - offset)
        double_breach("%zu bytes at %p run past their allocation", access->bytes, access->start);
    forget_ended_uses(allocation);
    for (const struct use *use = allocation->uses; use != NULL; use = use->next) {
        if ((writes || use->writes) && use->tick > clock->ticks[use->stream] &&
            offset < use->offset + use->bytes && use->offset < offset + access->bytes)
            double_breach("a wait is missing: streams %d and %d use %p in no fixed order",
                          use->stream, stream, access->start);
    }
    struct use *use = malloc(sizeof *use);
    *use =
        (struct use){allocation->uses, offset, access->bytes, writes, stream, clock->ticks[stream]};
    allocation->uses = use;
    access->backing = allocation->backing + offset;
}

static void *allocate(size_t bytes, int gpu) {
    struct allocation *allocation = malloc(sizeof *allocation);
    char *backing = malloc(bytes), *start = backing;
    if (gpu >= 0)
        start = mmap(NULL, bytes + GUARD_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (bytes == 0 || backing == NULL || start == MAP_FAILED)
        double_breach("can't allocate %zu bytes", bytes);
    /* So that reading what nobody wrote shows. A pool is too large to be worth it. */
    memset(backing, 0xa5, bytes < 1 << 20 ? bytes : 1 << 20);
    *allocation = (struct allocation){allocations, start, backing, bytes, gpu, NULL};
    allocations = allocation;
    pinned_bytes += gpu < 0 ? bytes : 0;
    double_count_object(1);
    return start;
}

static void release(void *start, int gpu) {
    struct allocation **link = find(start), *allocation = *link;
    if (allocation == NULL || allocation->start != start || allocation->gpu != gpu)
        double_breach("%p was not allocated like this, or was freed before", start);
    forget_ended_uses(allocation);
    if (allocation->uses != NULL)
        double_breach("%p was freed early: stream %d may still be using it", start,
                      allocation->uses->stream);
    if (gpu >= 0)
        munmap(start, allocation->bytes + GUARD_BYTES);
    pinned_bytes -= gpu < 0 ? allocation->bytes : 0;
    *link = allocation->next;
    free(allocation->backing);
    free(allocation);
    double_count_object(-1);
}

void *double_backing(CUdeviceptr allocated) {
    pthread_mutex_lock(&lock);
    void *backing = (*find(pointer_to(allocated)))->backing;
    pthread_mutex_unlock(&lock);
    return backing;
}

size_t double_pinned_bytes(void) {
    pthread_mutex_lock(&lock);
    size_t bytes = pinned_bytes;
    pthread_mutex_unlock(&lock);
    return bytes;
}

CUresult cuMemAlloc(CUdeviceptr *dptr, size_t bytesize) {
    ENTER("cuMemAlloc");
    *dptr = (uintptr_t)allocate(bytesize, double_current_gpu());
    return leave(CUDA_SUCCESS);
}

CUresult cuMemFree(CUdeviceptr dptr) {
    ENTER("cuMemFree");
    release(pointer_to(dptr), double_current_gpu());
    return leave(CUDA_SUCCESS);
}

CUresult cuMemHostAlloc(void **pp, size_t bytesize, unsigned int Flags) {
    (void)Flags;
    ENTER("cuMemHostAlloc");
    *pp = allocate(bytesize, -1);
    return leave(CUDA_SUCCESS);
}

CUresult cuMemFreeHost(void *p) {
    ENTER("cuMemFreeHost");
    release(p, -1);
    return leave(CUDA_SUCCESS);
}

CUresult cuPointerGetAttributes(unsigned int numAttributes, CUpointer_attribute *attributes,
                                void **data, CUdeviceptr ptr) {
    CUresult result = (CUresult)double_enter("cuPointerGetAttributes");
    pthread_mutex_lock(&lock);
    const struct allocation *allocation = *find(pointer_to(ptr));
    for (unsigned i = 0; i < numAttributes; i++) {
        if (attributes[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE)
            *(unsigned *)data[i] = allocation == NULL    ? 0
                                   : allocation->gpu < 0 ? CU_MEMORYTYPE_HOST
                                                         : CU_MEMORYTYPE_DEVICE;
        else if (attributes[i] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
            *(int *)data[i] = allocation != NULL && allocation->gpu > 0 ? allocation->gpu : 0;
        else
            double_breach("the pointer attribute %d is not modelled", (int)attributes[i]);
    }
    return leave(result);
}

/* ---- Copies ---- */

struct copy {
    struct double_access from, to;
};

static void run_copy(void *argument, bool alive) {
    struct copy *copy = argument;
    if (alive)
        memcpy(copy->to.backing, copy->from.backing, copy->to.bytes);
    free(copy);
}

static CUresult start_copy(const char *call, void *to, bool to_host, const void *from,
                           bool from_host, size_t bytes, CUstream stream) {
    ENTER(call);
    struct copy *copy = malloc(sizeof *copy);
    *copy = (struct copy){{from, bytes, NULL}, {to, bytes, NULL}};
    CUresult result =
        launch_between(stream, &copy->from, from_host, &copy->to, to_host, run_copy, copy);
    if (result != CUDA_SUCCESS)
        free(copy);
    return leave(result);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr dstDevice, const void *srcHost, size_t ByteCount,
                           CUstream hStream) {
    return start_copy("cuMemcpyHtoDAsync", pointer_to(dstDevice), false, srcHost, true, ByteCount,
                      hStream);
}

CUresult cuMemcpyDtoHAsync(void *dstHost, CUdeviceptr srcDevice, size_t ByteCount,
                           CUstream hStream) {
    return start_copy("cuMemcpyDtoHAsync", dstHost, true, pointer_to(srcDevice), false, ByteCount,
                      hStream);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr dstDevice, CUdeviceptr srcDevice, size_t ByteCount,
                           CUstream hStream) {
    return start_copy("cuMemcpyDtoDAsync", pointer_to(dstDevice), false, pointer_to(srcDevice),
                      false, ByteCount, hStream);
}

/* These take pageable memory, and go through the default stream. */
static CUresult copy_now(const char *call, void *to, bool to_host, const void *from, size_t bytes) {
    ENTER(call);
    struct copy *copy = malloc(sizeof *copy);
    *copy = (struct copy){{from, bytes, (void *)from}, {to, bytes, to}};
    if (bytes > 0)
        launch_between(NULL, to_host ? &copy->from : NULL, false, to_host ? NULL : &copy->to, false,
                       run_copy, copy);
    else
        free(copy);
    leave(CUDA_SUCCESS);
    return cuStreamSynchronize(NULL);
}

CUresult cuMemcpyHtoD(CUdeviceptr dstDevice, const void *srcHost, size_t ByteCount) {
    return copy_now("cuMemcpyHtoD", pointer_to(dstDevice), false, srcHost, ByteCount);
}

CUresult cuMemcpyDtoH(void *dstHost, CUdeviceptr srcDevice, size_t ByteCount) {
    return copy_now("cuMemcpyDtoH", dstHost, true, pointer_to(srcDevice), ByteCount);
}
