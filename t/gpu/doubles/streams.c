/* The driver's double: streams, each a thread that pauses at random, and events. */
#include <stdlib.h>
#include <unistd.h>

#include "state.h"

struct command {
    struct command *next;
    void (*run)(void *argument, bool alive);
    CUhostFn host_function;
    void *argument;
    const struct CUstream_st *awaited;
    uint64_t awaited_tick;
};

/* A slot and its thread are used again, and go on counting. */
static struct CUstream_st {
    bool has_thread, is_alive, is_capturing;
    int gpu;
    struct clock clock; /* As of its latest command. */
    uint64_t ended;
    struct command *first, *last;
    pthread_cond_t has_commands;
} streams[MOST_STREAMS], *default_streams[DOUBLE_MOST_GPUS];

struct CUevent_st {
    int gpu;
    const struct CUstream_st *stream; /* NULL until it is recorded. */
    struct clock clock;
};

struct clock host_clock;
static pthread_cond_t progress = PTHREAD_COND_INITIALIZER;

/* Host functions that a crash has dropped. What they point to is no leak of the library's. */
struct command *dropped;

void wake_waiters(void) {
    pthread_cond_broadcast(&progress);
}

static void learn(struct clock *clock, const struct clock *other) {
    for (int i = 0; i < MOST_STREAMS; i++)
        clock->ticks[i] = other->ticks[i] > clock->ticks[i] ? other->ticks[i] : clock->ticks[i];
}

static void await_tick(const struct CUstream_st *stream, uint64_t tick) {
    while (stream->ended < tick)
        pthread_cond_wait(&progress, &lock);
}

static void perform(const struct command *command, int gpu) {
    const char *setting = getenv("DOUBLE_DELAY_US");
    uint32_t longest = setting != NULL ? (uint32_t)strtol(setting, NULL, 10) : 200;
    if (longest > 0 && double_random(2) == 0)
        usleep(double_random(longest));
    if (command->run != NULL)
        command->run(command->argument, !has_crashed(gpu));
    set_in_host_function(true);
    if (command->host_function != NULL && !has_crashed(gpu))
        command->host_function(command->argument);
    set_in_host_function(false);
}

static void *run_stream(void *argument) {
    struct CUstream_st *stream = argument;
    pthread_setname_np(pthread_self(), "double-stream");
    pthread_mutex_lock(&lock);
    for (;;) {
        while (stream->first == NULL)
            pthread_cond_wait(&stream->has_commands, &lock);
        struct command *command = stream->first;
        int gpu = stream->gpu;
        if (command->awaited != NULL) {
            await_tick(command->awaited, command->awaited_tick);
        } else {
            pthread_mutex_unlock(&lock);
            perform(command, gpu);
            pthread_mutex_lock(&lock);
        }
        stream->first = command->next;
        if (has_crashed(gpu)) {
            command->next = dropped;
            dropped = command;
        } else {
            free(command);
        }
        stream->ended++;
        wake_waiters();
    }
    return NULL;
}

static CUstream new_stream(void) {
    for (CUstream stream = streams; stream < streams + MOST_STREAMS; stream++) {
        if (stream->is_alive || stream->first != NULL)
            continue;
        pthread_t thread;
        if (!stream->has_thread &&
            (pthread_cond_init(&stream->has_commands, NULL) != 0 ||
             pthread_create(&thread, NULL, run_stream, stream) != 0 || pthread_detach(thread) != 0))
            break;
        stream->has_thread = stream->is_alive = true;
        stream->gpu = double_current_gpu();
        return stream;
    }
    double_breach("can't make another stream");
}

/* NULL if it is another context's. */
static CUstream resolve(CUstream stream) {
    int gpu = double_current_gpu();
    if (stream == NULL || stream == CU_STREAM_LEGACY)
        return default_streams[gpu] != NULL ? default_streams[gpu]
                                            : (default_streams[gpu] = new_stream());
    if ((uintptr_t)stream - (uintptr_t)streams >= sizeof streams || !stream->is_alive)
        double_breach("%p is no stream, or has been destroyed", (void *)stream);
    return stream->gpu == gpu ? stream : NULL;
}

static void append(CUstream stream, struct command command) {
    struct command *copy = malloc(sizeof *copy);
    *copy = command;
    learn(&stream->clock, &host_clock);
    stream->clock.ticks[stream - streams]++;
    *(stream->first == NULL ? &stream->first : &stream->last->next) = copy;
    stream->last = copy;
    pthread_cond_signal(&stream->has_commands);
}

#define ENTER_WITH_STREAM(call, stream)                                                            \
    ENTER(call);                                                                                   \
    if (((stream) = resolve(stream)) == NULL)                                                      \
    return leave(CUDA_ERROR_INVALID_HANDLE)

CUresult launch_between(CUstream stream, struct double_access *read, bool reads_host,
                        struct double_access *written, bool writes_host,
                        void (*run)(void *argument, bool alive), void *argument) {
    if ((stream = resolve(stream)) == NULL)
        return CUDA_ERROR_INVALID_HANDLE;
    append(stream, (struct command){.run = run, .argument = argument});
    int index = (int)(stream - streams);
    note_access(read, false, reads_host ? -1 : stream->gpu, index, &stream->clock);
    note_access(written, true, writes_host ? -1 : stream->gpu, index, &stream->clock);
    return CUDA_SUCCESS;
}

CUresult double_launch(CUstream stream, struct double_access *read, struct double_access *written,
                       void (*run)(void *argument, bool alive), void *argument) {
    ENTER("cuLaunchKernel");
    return leave(launch_between(stream, read, false, written, false, run, argument));
}

/* ---- The driver's functions ---- */

CUresult cuStreamCreateWithPriority(CUstream *phStream, unsigned int flags, int priority) {
    (void)priority;
    ENTER("cuStreamCreateWithPriority");
    if (flags != CU_STREAM_NON_BLOCKING)
        double_breach("a blocking stream would wait for all work in the default one");
    *phStream = new_stream();
    double_count_object(1);
    return leave(CUDA_SUCCESS);
}

CUresult cuStreamDestroy(CUstream hStream) {
    ENTER_WITH_STREAM("cuStreamDestroy", hStream);
    hStream->is_alive = hStream->is_capturing = false;
    double_count_object(-1);
    return leave(CUDA_SUCCESS);
}

CUresult cuStreamSynchronize(CUstream hStream) {
    ENTER_WITH_STREAM("cuStreamSynchronize", hStream);
    struct clock clock = hStream->clock;
    await_tick(hStream, clock.ticks[hStream - streams]);
    learn(&host_clock, &clock);
    return leave(has_crashed(hStream->gpu) ? CUDA_ERROR_ILLEGAL_ADDRESS : CUDA_SUCCESS);
}

CUresult cuStreamBeginCapture(CUstream hStream, CUstreamCaptureMode mode) {
    (void)mode;
    ENTER_WITH_STREAM("cuStreamBeginCapture", hStream);
    hStream->is_capturing = true;
    return leave(CUDA_SUCCESS);
}

CUresult cuStreamIsCapturing(CUstream hStream, CUstreamCaptureStatus *captureStatus) {
    ENTER_WITH_STREAM("cuStreamIsCapturing", hStream);
    *captureStatus =
        hStream->is_capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
    return leave(CUDA_SUCCESS);
}

CUresult cuLaunchHostFunc(CUstream hStream, CUhostFn fn, void *userData) {
    ENTER_WITH_STREAM("cuLaunchHostFunc", hStream);
    append(hStream, (struct command){.host_function = fn, .argument = userData});
    return leave(CUDA_SUCCESS);
}

CUresult cuEventCreate(CUevent *phEvent, unsigned int Flags) {
    (void)Flags;
    ENTER("cuEventCreate");
    *phEvent = calloc(1, sizeof **phEvent);
    (*phEvent)->gpu = double_current_gpu();
    double_count_object(1);
    return leave(CUDA_SUCCESS);
}

/* Even after a crash, so that events don't show as leaks. */
CUresult cuEventDestroy(CUevent hEvent) {
    free(hEvent);
    double_count_object(-1);
    ENTER("cuEventDestroy");
    return leave(CUDA_SUCCESS);
}

CUresult cuEventRecord(CUevent hEvent, CUstream hStream) {
    ENTER_WITH_STREAM("cuEventRecord", hStream);
    if (hEvent->gpu != hStream->gpu)
        return leave(CUDA_ERROR_INVALID_HANDLE);
    hEvent->stream = hStream;
    hEvent->clock = hStream->clock;
    return leave(CUDA_SUCCESS);
}

static uint64_t tick_of(CUevent event) {
    if (event->stream == NULL)
        double_breach("an event that was never recorded stands for no work");
    return event->clock.ticks[event->stream - streams];
}

CUresult cuEventQuery(CUevent hEvent) {
    ENTER("cuEventQuery");
    uint64_t tick = tick_of(hEvent);
    if (has_crashed(hEvent->gpu))
        return leave(CUDA_ERROR_ILLEGAL_ADDRESS);
    if (hEvent->stream->ended < tick)
        return leave(CUDA_ERROR_NOT_READY);
    learn(&host_clock, &hEvent->clock);
    return leave(CUDA_SUCCESS);
}

CUresult cuStreamWaitEvent(CUstream hStream, CUevent hEvent, unsigned int Flags) {
    (void)Flags;
    ENTER_WITH_STREAM("cuStreamWaitEvent", hStream);
    append(hStream, (struct command){.awaited = hEvent->stream, .awaited_tick = tick_of(hEvent)});
    learn(&hStream->clock, &hEvent->clock);
    return leave(CUDA_SUCCESS);
}
