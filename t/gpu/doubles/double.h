/* What the doubles of CUDA's driver and NCCL offer beyond the real libraries. Any thread.
 *
 * They allow less than the real ones do. A breach of their rules prints "double: ..." and ends the
 * process with DOUBLE_BREACH. DOUBLE_GPUS sets the number of GPUs (4), and DOUBLE_DELAY_US the
 * longest pause before each thing that a stream does (200). */
#ifndef BPSR_TEST_GPU_DOUBLE_H
#define BPSR_TEST_GPU_DOUBLE_H

#include <cuda.h>
#include <stdbool.h>
#include <stdint.h>

enum {
    DOUBLE_BREACH = 86,
    DOUBLE_MOST_GPUS = 16,
};

/* ---- For tests ---- */

/* The nth call of that name from now, counting from 1, gives code. "ncclKernel" is a kernel that
 * fails after it was launched. With a code of 0, the call crashes the context: from then on its
 * streams do nothing, and its calls give CUDA_ERROR_ILLEGAL_ADDRESS. */
void double_fail(const char *call, int nth, int code);

/* Calls of that name so far. */
long double_calls(const char *call);

/* Bytes that are pinned, and streams, events, allocations, communicators and contexts not freed. */
size_t double_pinned_bytes(void);
long double_objects(void);

/* Where an allocation's bytes really are, for a test that plays the part of kernels. */
void *double_backing(CUdeviceptr allocated);

/* ---- For NCCL's double ---- */

_Noreturn void double_breach(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Checks the thread and counts the call. Gives 0, or the code that a test has asked for. */
int double_enter(const char *call);
int double_current_gpu(void);
void double_count_object(int change);
uint32_t double_random(uint32_t bound);

struct double_access {
    const void *start;
    size_t bytes;  /* 0: none. */
    void *backing; /* Set by the launch: where the bytes really are. */
};

/* Checks that both are on the stream's GPU, and ordered after every other use of them. Then has the
 * stream call run, with false if the context has crashed by then. */
CUresult double_launch(CUstream stream, struct double_access *read, struct double_access *written,
                       void (*run)(void *argument, bool alive), void *argument);

#endif
