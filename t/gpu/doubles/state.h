/* What the files of the driver's double share. All of it is under one lock.
 *
 * Order is checked with vector clocks, so a missing wait is found whatever the timing. The host
 * knows of a stream's work only through cuEventQuery and cuStreamSynchronize. */
#ifndef BPSR_TEST_GPU_STATE_H
#define BPSR_TEST_GPU_STATE_H

#include <pthread.h>

#include "double.h"

enum {
    MOST_STREAMS = 64
};

/* For each stream, how many of its commands are known to have ended. */
struct clock {
    uint64_t ticks[MOST_STREAMS];
};

extern pthread_mutex_t lock;
extern struct clock host_clock;

/* ---- context.c ---- */

/* Begins a call that needs a context: takes the lock, unless it gives an error. */
CUresult enter_context(const char *call);
CUresult leave(CUresult result);
bool has_crashed(int gpu);
void set_in_host_function(bool inside);

#define ENTER(call)                                                                                \
    do {                                                                                           \
        CUresult refusal = enter_context(call);                                                    \
        if (refusal != CUDA_SUCCESS)                                                               \
            return refusal;                                                                        \
    } while (0)

/* ---- memory.c ---- */

/* Notes that the stream's latest command uses the memory, which is on gpu or, for -1, pinned. */
void note_access(struct double_access *access, bool writes, int gpu, int stream,
                 const struct clock *clock);

/* ---- streams.c ---- */

void wake_waiters(void);
CUresult launch_between(CUstream stream, struct double_access *read, bool reads_host,
                        struct double_access *written, bool writes_host,
                        void (*run)(void *argument, bool alive), void *argument);

#endif
