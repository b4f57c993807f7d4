/* NCCL among the GPUs of one machine, loaded at run time. On the GPU's reactor.
 *
 * Only a non-blocking communicator can be aborted safely. Its calls may return before their kernels
 * are in the stream, and nothing signals when they are, so a timer asks.
 *
 * An abort may wait for every kernel of the device, and ends only its own communicator's. So only
 * one communicator has kernels in the stream at a time, and that is aborted first. */
#ifdef BPSR_HAS_NCCL

#include <math.h>
#include <nccl.h>
#include <stdlib.h>
#include <time.h>

#include "cuda/device.h"
#include "cuda/trainer.h"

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
    struct bpsr_list in_nccl;
    ncclComm_t handle;                             /* NULL once it has been aborted. */
    ncclRedOp_t partial_average[BPSR_FLOAT64 + 1]; /* By bpsr_type. */
};

struct bpsr_nccl {
    struct {
        FUNCTIONS(BPSR_SYMBOL_FIELD)
    } calls;
    int version; /* 0 if it is of no use. */
    struct bpsr_gpu *gpu;
    struct bpsr_list communicators;   /* Oldest first, which is one order on all ranks. */
    struct bpsr_communicator *in_use; /* That of the latest call. */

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
static bool goes_well(struct bpsr_nccl *self, const char *call, ncclResult_t result) {
    struct bpsr_gpu *gpu = self->gpu;
    if (result == ncclSuccess || result == ncclInProgress)
        return true;
    const char *detail = self->calls.ncclGetLastError(NULL);
    if (gpu->fault.status == 0)
        bpsr_fail(&gpu->fault, BPSR_ERR_DEVICE,
                  "%s failed on GPU %d with \"%.80s\" (%.160s): %s; NCCL_DEBUG=WARN says more, and "
                  "BPSR_NCCL=0 does without NCCL",
                  call, gpu->ordinal, self->calls.ncclGetErrorString(result),
                  detail != NULL && detail[0] != '\0' ? detail : "no detail", likely_cause(result));
    return false;
}

#define CALL(function, ...) goes_well(self, #function, self->calls.function(__VA_ARGS__))

/* As CALL, for one whose failure may show only later. */
#define BEGIN(function, ...) (self->last_call = #function, CALL(function, __VA_ARGS__))

static ncclResult_t state_of(const struct bpsr_nccl *self) {
    ncclResult_t state = ncclSuccess;
    ncclResult_t result = self->calls.ncclCommGetAsyncError(self->in_use->handle, &state);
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

static ncclRedOp_t rule_of(const struct bpsr_gpu_work *work) {
    static const ncclRedOp_t rules[] = {[BPSR_SUM] = ncclSum,
                                        [BPSR_AVG] = ncclAvg,
                                        [BPSR_MIN] = ncclMin,
                                        [BPSR_MAX] = ncclMax,
                                        [BPSR_PROD] = ncclProd};
    return work->rule == BPSR_AVG && work->makes_partial
               ? work->communicator->partial_average[work->type]
               : rules[work->rule];
}

static bool issue(struct bpsr_nccl *self, const struct bpsr_gpu_work *work,
                  const struct bpsr_gpu_command *command) {
    cudaStream_t stream = self->gpu->lines[BPSR_LINE_NCCL].stream;
    ncclComm_t handle = work->communicator->handle;
    const void *from = command->from;
    void *to = command->to;
    size_t bytes = command->bytes, count = bytes / bpsr_type_size(work->type);
    int place = (int)command->place;
    switch (command->verb) {
    case BPSR_GPU_ALL_REDUCE:
        return BEGIN(ncclAllReduce, from, to, count, type_of(work->type), rule_of(work), handle,
                     stream);
    case BPSR_GPU_REDUCE:
        return BEGIN(ncclReduce, from, to, count, type_of(work->type), rule_of(work), place, handle,
                     stream);
    case BPSR_GPU_REDUCE_SCATTER:
        return BEGIN(ncclReduceScatter, from, to, count, type_of(work->type), rule_of(work), handle,
                     stream);
    case BPSR_GPU_BROADCAST:
        return BEGIN(ncclBroadcast, from, to, bytes, ncclUint8, place, handle, stream);
    case BPSR_GPU_ALL_GATHER:
        return BEGIN(ncclAllGather, from, to, bytes, ncclUint8, handle, stream);
    case BPSR_GPU_SEND:
        return BEGIN(ncclSend, from, bytes, ncclUint8, place, handle, stream);
    default:
        return BEGIN(ncclRecv, to, bytes, ncclUint8, place, handle, stream);
    }
}

static void issue_all(struct bpsr_nccl *self, struct bpsr_gpu_work *work) {
    self->in_use = work->communicator;
    if (!goes_well(self, "ncclGroupStart", self->calls.ncclGroupStart()))
        return;
    for (uint32_t i = 0; i < work->command_count && issue(self, work, &work->commands[i]);)
        i++;
    goes_well(self, self->last_call, self->calls.ncclGroupEnd());
}

/* ---- Setting up ---- */

static void begin_connecting(struct bpsr_nccl *self, struct bpsr_gpu_work *work) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ncclUniqueId id;
    if ((work->communicator = calloc(1, sizeof *work->communicator)) == NULL) {
        self->gpu->fault = bpsr_no_memory;
        return;
    }
    self->in_use = work->communicator;
    bpsr_list_append(&self->communicators, &self->in_use->in_nccl);
    config.blocking = 0;
    memcpy(&id, work->memory, sizeof id);
    BEGIN(ncclCommInitRankConfig, &self->in_use->handle, (int)work->size, id, (int)work->place,
          &config);
}

/* They last as long as the communicator. */
static void make_partial_averages(struct bpsr_nccl *self, uint32_t size) {
    int halvings = 0;
    while (1u << halvings < size)
        halvings++;
    uint16_t brain = (uint16_t)((127 - halvings) << 7);
    float single = ldexpf(1, -halvings);
    double twice = single;
    void *factors[] = {[BPSR_BFLOAT16] = &brain, [BPSR_FLOAT32] = &single, [BPSR_FLOAT64] = &twice};
    for (bpsr_type type = BPSR_BFLOAT16; type <= BPSR_FLOAT64; type++) {
        if (!CALL(ncclRedOpCreatePreMulSum, &self->in_use->partial_average[type], factors[type],
                  type_of(type), ncclScalarHostImmediate, self->in_use->handle))
            return;
    }
}

/* A copy that the framework has loaded answers to this name, wherever it came from. Gives its
 * version, or logs why it is of no use and gives 0. */
static int load(struct bpsr_nccl *self) {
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
    if (bpsr_symbols_find(library, names, BPSR_COUNT(names), &self->calls) == NULL &&
        self->calls.ncclGetVersion(&version) == ncclSuccess && version >= LEAST_VERSION)
        return version;
    bpsr_log(log, BPSR_LOG_INFO, "this process's NCCL is older than 2.18.1");
    return 0;
}

static struct bpsr_nccl *new_nccl(struct bpsr_gpu *gpu) {
    struct bpsr_nccl *self = calloc(1, sizeof *self);
    if (self == NULL)
        return NULL;
    self->gpu = gpu;
    bpsr_list_init(&self->communicators);
    bpsr_list_init(&self->unlaunched);
    self->version = load(self);
    if (self->version != 0 && !bpsr_trainer_watch())
        bpsr_log(&gpu->reactor.log, BPSR_LOG_WARNING,
                 "this system doesn't let bpsr watch NCCL, so only BPSR_NCCL=1 uses it, and other "
                 "machines can then reach its ports; NCCL_SOCKET_IFNAME=lo keeps them off, unless "
                 "the trainer needs NCCL between machines");
    return self;
}

static void introduce(struct bpsr_gpu *gpu, struct bpsr_gpu_card *card) {
    if (card->choice == 0 || (gpu->nccl == NULL && (gpu->nccl = new_nccl(gpu)) == NULL))
        return;
    card->nccl_version = gpu->nccl->version;
    card->trainer_uses_nccl = bpsr_trainer_uses_nccl();
}

/* ---- One call at a time ---- */

static struct bpsr_gpu_work *first_unlaunched(const struct bpsr_nccl *self) {
    return bpsr_list_empty(&self->unlaunched)
               ? NULL
               : BPSR_CONTAINER(self->unlaunched.next, struct bpsr_gpu_work, waiting);
}

static void paused(struct bpsr_timer *timer);

/* False while NCCL is still busy with work, or if the GPU has failed. */
static bool settle(struct bpsr_nccl *self, struct bpsr_gpu_work *work) {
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
        make_partial_averages(self, work->size);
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

static void launch(struct bpsr_nccl *self) {
    for (struct bpsr_gpu_work *work; (work = first_unlaunched(self)) != NULL;) {
        if (work->communicator != self->in_use &&
            !bpsr_list_empty(&self->gpu->lines[BPSR_LINE_NCCL].waiting))
            return;
        self->pause_ns = FIRST_PAUSE_NS;
        self->deadline_ns = bpsr_clock_ns() + self->gpu->owner.settings->join_timeout_ns;
        (work->kind == BPSR_GPU_CONNECT ? begin_connecting : issue_all)(self, work);
        if (!settle(self, work))
            return;
    }
}

static void paused(struct bpsr_timer *timer) {
    struct bpsr_nccl *self = BPSR_CONTAINER(timer, struct bpsr_nccl, pause);
    struct bpsr_gpu_work *work = first_unlaunched(self);
    BPSR_ASSERT(work != NULL);
    if (settle(self, work))
        launch(self);
}

void bpsr_communicator_resume(struct bpsr_gpu *gpu) {
    if (gpu->nccl != NULL && !bpsr_timer_running(&gpu->nccl->pause))
        launch(gpu->nccl);
}

void bpsr_communicator_take(struct bpsr_gpu_work *work) {
    struct bpsr_nccl *self = work->gpu->nccl;
    if (work->kind == BPSR_GPU_INTRODUCE) {
        introduce(work->gpu, work->memory);
        bpsr_device_return(work);
    } else if (work->kind == BPSR_GPU_INVITE) {
        if (!CALL(ncclGetUniqueId, work->memory))
            bpsr_device_fail(work->gpu);
        bpsr_device_return(work);
    } else {
        bpsr_list_append(&self->unlaunched, &work->waiting);
        bpsr_communicator_resume(work->gpu);
    }
}

/* ---- Ending ---- */

const char *bpsr_communicator_busy_call(const struct bpsr_gpu *gpu) {
    const struct bpsr_nccl *self = gpu->nccl;
    bool is_idle = self == NULL || (bpsr_list_empty(&self->unlaunched) &&
                                    bpsr_list_empty(&gpu->lines[BPSR_LINE_NCCL].waiting));
    return is_idle ? NULL : self->last_call;
}

void bpsr_communicator_check(struct bpsr_gpu *gpu) {
    struct bpsr_nccl *self = gpu->nccl;
    if (self != NULL && self->in_use != NULL && self->in_use->handle != NULL)
        goes_well(self, self->last_call, state_of(self));
}

static struct bpsr_communicator *communicator_at(struct bpsr_list *node) {
    return BPSR_CONTAINER(node, struct bpsr_communicator, in_nccl);
}

static void abort_one(const struct bpsr_nccl *self, struct bpsr_communicator *communicator) {
    if (communicator->handle != NULL)
        self->calls.ncclCommAbort(communicator->handle);
    communicator->handle = NULL;
}

void bpsr_communicator_fail(struct bpsr_gpu *gpu) {
    struct bpsr_nccl *self = gpu->nccl;
    struct bpsr_list *launched = &gpu->lines[BPSR_LINE_NCCL].waiting;
    if (self == NULL)
        return;
    bpsr_timer_stop(bpsr_gpu_core(gpu), &self->pause);
    for (struct bpsr_list *node; (node = bpsr_list_pop(&self->unlaunched)) != NULL;)
        bpsr_list_append(launched, node);
    bool only_leaves = gpu->fault.status == BPSR_ERR_CANCELLED && gpu->leaves_in_good_order &&
                       bpsr_list_empty(launched);
    if (only_leaves || self->in_use == NULL)
        return;
    abort_one(self, self->in_use);
    BPSR_LIST_EACH (node, &self->communicators) {
        abort_one(self, communicator_at(node));
    }
}

/* An abort could free buffers that a slower rank's last kernel still reads. */
static bool finalize(const struct bpsr_nccl *self) {
    int64_t deadline_ns = bpsr_clock_ns() + self->gpu->owner.settings->op_timeout_ns;
    ncclResult_t state = self->calls.ncclCommFinalize(self->in_use->handle);
    if (state == ncclSuccess)
        state = state_of(self);
    while (state == ncclInProgress && bpsr_clock_ns() < deadline_ns) {
        nanosleep(&(struct timespec){.tv_nsec = LONGEST_PAUSE_NS}, NULL);
        state = state_of(self);
    }
    return state == ncclSuccess;
}

void bpsr_communicator_close(struct bpsr_gpu *gpu) {
    struct bpsr_nccl *self = gpu->nccl;
    if (self == NULL)
        return;
    bool is_well = gpu->closes_in_good_order;
    for (struct bpsr_list *node; (node = bpsr_list_pop(&self->communicators)) != NULL;) {
        self->in_use = communicator_at(node);
        if ((is_well = is_well && self->in_use->handle != NULL && finalize(self)))
            self->calls.ncclCommDestroy(self->in_use->handle);
        else
            abort_one(self, self->in_use);
        free(self->in_use);
    }
    free(self);
    gpu->nccl = NULL;
}

#endif
