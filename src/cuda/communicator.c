/* NCCL among the GPUs of one machine, loaded at run time. On the GPU's reactor.
 *
 * Only a non-blocking communicator can be aborted safely. Its calls may return before their kernels
 * are in the stream, and nothing signals when they are, so a timer asks. */
#ifdef BPSR_HAS_NCCL

#include <math.h>
#include <nccl.h>
#include <stdlib.h>
#include <time.h>

#include "cuda/device.h"
#include "cuda/listeners.h"

#define LEAST_VERSION NCCL_VERSION(2, 18, 1)
#define NCCL_BFLOAT16 ((ncclDataType_t)9) /* Older headers name it only for C++. */
#define FIRST_PAUSE_NS (10 * BPSR_MICROSECOND)
#define LONGEST_PAUSE_NS (2 * BPSR_MILLISECOND)

#define FUNCTIONS(X)                                                                               \
    X(ncclAllGather)                                                                               \
    X(ncclAllReduce)                                                                               \
    X(ncclBroadcast)                                                                               \
    X(ncclCommAbort)                                                                               \
    X(ncclCommDestroy)                                                                             \
    X(ncclCommFinalize)                                                                            \
    X(ncclCommGetAsyncError)                                                                       \
    X(ncclCommInitRankConfig)                                                                      \
    X(ncclGetErrorString)                                                                          \
    X(ncclGetLastError)                                                                            \
    X(ncclGetUniqueId)                                                                             \
    X(ncclGetVersion)                                                                              \
    X(ncclGroupEnd)                                                                                \
    X(ncclGroupStart)                                                                              \
    X(ncclRecv)                                                                                    \
    X(ncclRedOpCreatePreMulSum)                                                                    \
    X(ncclReduce)                                                                                  \
    X(ncclReduceScatter)                                                                           \
    X(ncclSend)

_Static_assert(sizeof(ncclUniqueId) == sizeof(struct bpsr_gpu_invitation), "an id fits");

struct bpsr_communicator {
    struct {
        FUNCTIONS(BPSR_SYMBOL_FIELD)
    } nccl;
    struct bpsr_gpu *gpu;
    ncclComm_t handle;
    ncclRedOp_t partial_average[BPSR_FLOAT64 + 1]; /* By bpsr_type. */

    struct bpsr_list unlaunched; /* While the timer runs, NCCL is busy with the first. */
    struct bpsr_timer pause;
    int64_t pause_ns, deadline_ns;
    const char *last_call;
};

static const char *likely_cause(ncclResult_t result) {
    switch (result) {
    case ncclUnhandledCudaError:
        return "the GPU may be out of memory, or an earlier kernel have crashed";
    case ncclSystemError:
        return "/dev/shm may be too small, or NCCL_SOCKET_IFNAME be wrong";
    case ncclRemoteError:
        return "another rank of this machine has probably died";
    case ncclInvalidUsage:
        return "two ranks may be sharing a GPU";
    default:
        return "NCCL may not suit this driver";
    }
}

/* True if the call has succeeded or is under way. */
static bool goes_well(struct bpsr_communicator *self, const char *call, ncclResult_t result) {
    struct bpsr_gpu *gpu = self->gpu;
    if (result == ncclSuccess || result == ncclInProgress)
        return true;
    const char *detail = self->nccl.ncclGetLastError(NULL);
    if (gpu->fault.status == 0)
        bpsr_fail(&gpu->fault, BPSR_ERR_DEVICE,
                  "%s failed on GPU %d with \"%.80s\" (%.160s): %s; NCCL_DEBUG=WARN says more, and "
                  "BPSR_NCCL=0 does without NCCL",
                  call, gpu->ordinal, self->nccl.ncclGetErrorString(result),
                  detail != NULL && detail[0] != '\0' ? detail : "no detail", likely_cause(result));
    return false;
}

#define CALL(function, ...) goes_well(self, #function, self->nccl.function(__VA_ARGS__))

/* As CALL, for one whose failure may show only later. */
#define BEGIN(function, ...) (self->last_call = #function, CALL(function, __VA_ARGS__))

static ncclResult_t state_of(const struct bpsr_communicator *self) {
    ncclResult_t state = ncclSuccess;
    ncclResult_t result = self->nccl.ncclCommGetAsyncError(self->handle, &state);
    return result != ncclSuccess ? result : state;
}

/* ---- Calls ---- */

static ncclDataType_t type_of(bpsr_type type) {
    static const ncclDataType_t types[] = {
        [BPSR_FLOAT16] = ncclFloat16, [BPSR_BFLOAT16] = NCCL_BFLOAT16, [BPSR_FLOAT32] = ncclFloat32,
        [BPSR_FLOAT64] = ncclFloat64, [BPSR_INT8] = ncclInt8,          [BPSR_UINT8] = ncclUint8,
        [BPSR_INT32] = ncclInt32,     [BPSR_INT64] = ncclInt64};
    return types[type];
}

static ncclRedOp_t rule_of(const struct bpsr_communicator *self, const struct bpsr_gpu_work *work) {
    static const ncclRedOp_t rules[] = {[BPSR_SUM] = ncclSum,
                                        [BPSR_AVG] = ncclAvg,
                                        [BPSR_MIN] = ncclMin,
                                        [BPSR_MAX] = ncclMax,
                                        [BPSR_PROD] = ncclProd};
    return work->rule == BPSR_AVG && work->makes_partial ? self->partial_average[work->type]
                                                         : rules[work->rule];
}

static bool issue(struct bpsr_communicator *self, const struct bpsr_gpu_work *work,
                  const struct bpsr_gpu_command *command) {
    cudaStream_t stream = self->gpu->lines[BPSR_LINE_NCCL].stream;
    ncclComm_t handle = self->handle;
    const void *from = command->from;
    void *to = command->to;
    size_t bytes = command->bytes, count = bytes / bpsr_type_size(work->type);
    int local_index = (int)command->local_index;
    switch (command->verb) {
    case BPSR_GPU_ALL_REDUCE:
        return BEGIN(ncclAllReduce, from, to, count, type_of(work->type), rule_of(self, work),
                     handle, stream);
    case BPSR_GPU_REDUCE:
        return BEGIN(ncclReduce, from, to, count, type_of(work->type), rule_of(self, work),
                     local_index, handle, stream);
    case BPSR_GPU_REDUCE_SCATTER:
        return BEGIN(ncclReduceScatter, from, to, count, type_of(work->type), rule_of(self, work),
                     handle, stream);
    case BPSR_GPU_BROADCAST:
        return BEGIN(ncclBroadcast, from, to, bytes, ncclUint8, local_index, handle, stream);
    case BPSR_GPU_ALL_GATHER:
        return BEGIN(ncclAllGather, from, to, bytes, ncclUint8, handle, stream);
    case BPSR_GPU_SEND:
        return BEGIN(ncclSend, from, bytes, ncclUint8, local_index, handle, stream);
    default:
        return BEGIN(ncclRecv, to, bytes, ncclUint8, local_index, handle, stream);
    }
}

static void issue_all(struct bpsr_communicator *self, const struct bpsr_gpu_work *work) {
    if (!goes_well(self, "ncclGroupStart", self->nccl.ncclGroupStart()))
        return;
    for (uint32_t i = 0; i < work->command_count && issue(self, work, &work->commands[i]);)
        i++;
    goes_well(self, self->last_call, self->nccl.ncclGroupEnd());
}

/* ---- Setting up ---- */

static void begin_connecting(struct bpsr_communicator *self, const struct bpsr_gpu_work *work) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ncclUniqueId id;
    config.blocking = 0;
    memcpy(&id, work->memory, sizeof id);
    BEGIN(ncclCommInitRankConfig, &self->handle, (int)work->local_size, id, (int)work->local_index,
          &config);
}

/* They last as long as the communicator. */
static void make_partial_averages(struct bpsr_communicator *self, uint32_t local_size) {
    int halvings = 0;
    while (1u << halvings < local_size)
        halvings++;
    uint16_t brain = (uint16_t)((127 - halvings) << 7);
    float single = ldexpf(1, -halvings);
    double twice = single;
    void *factors[] = {[BPSR_BFLOAT16] = &brain, [BPSR_FLOAT32] = &single, [BPSR_FLOAT64] = &twice};
    for (bpsr_type type = BPSR_BFLOAT16; type <= BPSR_FLOAT64; type++) {
        if (!CALL(ncclRedOpCreatePreMulSum, &self->partial_average[type], factors[type],
                  type_of(type), ncclScalarHostImmediate, self->handle))
            return;
    }
}

/* A copy that the framework has loaded answers to this name, wherever it came from. Gives its
 * version, or logs why it is of no use and gives 0. */
static int load(struct bpsr_communicator *self) {
    static const char *const names[] = {FUNCTIONS(BPSR_SYMBOL_TEXT)};
    const struct bpsr_log *log = &self->gpu->reactor.log;
    const char *blocking = getenv("NCCL_COMM_BLOCKING");
    if (blocking != NULL && strcmp(blocking, "1") == 0) {
        bpsr_log(log, BPSR_LOG_WARNING,
                 "with NCCL_COMM_BLOCKING=1 a dead peer would hang NCCL, so bpsr does without it; "
                 "unset that");
        return 0;
    }
    void *library = dlopen(BPSR_NCCL_LIBRARY, RTLD_NOW | RTLD_LOCAL | RTLD_NOLOAD);
    if (library == NULL && (library = dlopen(BPSR_NCCL_LIBRARY, RTLD_NOW | RTLD_LOCAL)) == NULL) {
        bpsr_log(log, BPSR_LOG_INFO, "can't load NCCL: %s", dlerror());
        return 0;
    }
    int version = 0;
    if (bpsr_symbols_find(library, names, BPSR_COUNT(names), &self->nccl) == NULL &&
        self->nccl.ncclGetVersion(&version) == ncclSuccess && version >= LEAST_VERSION)
        return version;
    bpsr_log(log, BPSR_LOG_INFO, "this process's NCCL is older than 2.18.1");
    return 0;
}

static void introduce(struct bpsr_gpu *gpu, struct bpsr_gpu_card *card) {
    struct bpsr_communicator *self = gpu->communicator;
    if (card->choice == 0 || (self == NULL && (self = calloc(1, sizeof *self)) == NULL))
        return;
    gpu->communicator = self;
    self->gpu = gpu;
    bpsr_list_init(&self->unlaunched);
    card->nccl_version = load(self);
    if (card->nccl_version != 0 && !bpsr_listeners_confine())
        bpsr_log(&gpu->reactor.log, BPSR_LOG_WARNING,
                 "this system doesn't let bpsr keep other machines from NCCL's ports; "
                 "NCCL_SOCKET_IFNAME=lo does that, unless the trainer needs NCCL between machines");
}

/* ---- One call at a time ---- */

static struct bpsr_gpu_work *first_unlaunched(const struct bpsr_communicator *self) {
    return bpsr_list_empty(&self->unlaunched)
               ? NULL
               : BPSR_CONTAINER(self->unlaunched.next, struct bpsr_gpu_work, waiting);
}

static void paused(struct bpsr_timer *timer);

/* False while NCCL is still busy with work, or if the GPU has failed. */
static bool settle(struct bpsr_communicator *self, struct bpsr_gpu_work *work) {
    struct bpsr_gpu *gpu = self->gpu;
    struct bpsr_core *core = bpsr_gpu_core(gpu);
    ncclResult_t state = gpu->fault.status == 0 ? state_of(self) : ncclSuccess;
    if (state == ncclInProgress && core->now_ns < self->deadline_ns) {
        bpsr_timer_start(core, &self->pause, self->pause_ns, paused);
        self->pause_ns = bpsr_min(self->pause_ns + self->pause_ns / 4, LONGEST_PAUSE_NS);
        return false;
    }
    if (state == ncclInProgress)
        bpsr_fail(&gpu->fault, BPSR_ERR_DEVICE,
                  "%s hasn't connected GPU %d to the machine's others within %s; "
                  "NCCL_DEBUG=INFO shows where it is stuck, and BPSR_NCCL=0 does without NCCL",
                  self->last_call, gpu->ordinal, bpsr_settings_join_limit(gpu->owner.settings));
    goes_well(self, self->last_call, state);
    if (gpu->fault.status == 0 && work->kind == BPSR_GPU_CONNECT)
        make_partial_averages(self, work->local_size);
    if (gpu->fault.status != 0) {
        bpsr_device_fail(gpu);
        return false;
    }
    bpsr_list_remove(&work->waiting);
    if (work->kind == BPSR_GPU_CONNECT) {
        work->memory = bpsr_device_pointer(gpu->scratch);
        bpsr_device_return(work);
    } else {
        bpsr_device_track(work, &gpu->lines[BPSR_LINE_NCCL]);
    }
    return true;
}

static void launch(struct bpsr_communicator *self) {
    for (struct bpsr_gpu_work *work; (work = first_unlaunched(self)) != NULL;) {
        self->pause_ns = FIRST_PAUSE_NS;
        self->deadline_ns = bpsr_clock_ns() + self->gpu->owner.settings->join_timeout_ns;
        (work->kind == BPSR_GPU_CONNECT ? begin_connecting : issue_all)(self, work);
        if (!settle(self, work))
            return;
    }
}

static void paused(struct bpsr_timer *timer) {
    struct bpsr_communicator *self = BPSR_CONTAINER(timer, struct bpsr_communicator, pause);
    struct bpsr_gpu_work *work = first_unlaunched(self);
    BPSR_ASSERT(work != NULL);
    if (settle(self, work))
        launch(self);
}

void bpsr_communicator_take(struct bpsr_gpu_work *work) {
    struct bpsr_communicator *self = work->gpu->communicator;
    if (work->kind == BPSR_GPU_INTRODUCE) {
        introduce(work->gpu, work->memory);
        bpsr_device_return(work);
    } else if (work->kind == BPSR_GPU_INVITE) {
        if (!CALL(ncclGetUniqueId, work->memory))
            bpsr_device_fail(work->gpu);
        bpsr_device_return(work);
    } else {
        bpsr_list_append(&self->unlaunched, &work->waiting);
        if (!bpsr_timer_running(&self->pause))
            launch(self);
    }
}

/* ---- Ending ---- */

const char *bpsr_communicator_busy_call(const struct bpsr_gpu *gpu) {
    const struct bpsr_communicator *self = gpu->communicator;
    bool is_idle = self == NULL || (bpsr_list_empty(&self->unlaunched) &&
                                    bpsr_list_empty(&gpu->lines[BPSR_LINE_NCCL].waiting));
    return is_idle ? NULL : self->last_call;
}

void bpsr_communicator_check(struct bpsr_gpu *gpu) {
    struct bpsr_communicator *self = gpu->communicator;
    if (self != NULL && self->handle != NULL)
        goes_well(self, self->last_call, state_of(self));
}

void bpsr_communicator_fail(struct bpsr_gpu *gpu) {
    struct bpsr_communicator *self = gpu->communicator;
    struct bpsr_list *launched = &gpu->lines[BPSR_LINE_NCCL].waiting;
    if (self == NULL)
        return;
    bpsr_timer_stop(bpsr_gpu_core(gpu), &self->pause);
    for (struct bpsr_list *node; (node = bpsr_list_pop(&self->unlaunched)) != NULL;)
        bpsr_list_append(launched, node);
    bool only_leaves = gpu->fault.status == BPSR_ERR_CANCELLED && gpu->leaves_in_good_order &&
                       bpsr_list_empty(launched);
    if (self->handle != NULL && !only_leaves) {
        self->nccl.ncclCommAbort(self->handle);
        self->handle = NULL;
    }
}

/* An abort could free buffers that a slower rank's last kernel still reads. */
static bool finalize(const struct bpsr_communicator *self) {
    int64_t deadline_ns = bpsr_clock_ns() + self->gpu->owner.settings->op_timeout_ns;
    ncclResult_t state = self->nccl.ncclCommFinalize(self->handle);
    if (state == ncclSuccess)
        state = state_of(self);
    while (state == ncclInProgress && bpsr_clock_ns() < deadline_ns) {
        nanosleep(&(struct timespec){.tv_nsec = LONGEST_PAUSE_NS}, NULL);
        state = state_of(self);
    }
    return state == ncclSuccess;
}

void bpsr_communicator_close(struct bpsr_gpu *gpu) {
    struct bpsr_communicator *self = gpu->communicator;
    if (self != NULL && self->handle != NULL)
        (gpu->closes_in_good_order && finalize(self) ? self->nccl.ncclCommDestroy
                                                     : self->nccl.ncclCommAbort)(self->handle);
    free(self);
    gpu->communicator = NULL;
}

#endif
