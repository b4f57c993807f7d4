/* The GPU's reactor. A host function only wakes it; events say what has finished. */
#ifdef BPSR_HAS_CUDA

#include "cuda/device.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

/* A context that has failed calls no more host functions, so a timer has to ask. */
#define WATCHDOG_NS (20 * BPSR_MILLISECOND)

/* True if it went well. Nothing is called once the GPU has failed, so the first cause stays. */
#define CALL(function, ...)                                                                        \
    (gpu->fault.status == 0 &&                                                                     \
     BPSR_DRIVER_CALL(&gpu->driver, gpu->ordinal, &gpu->fault, function, __VA_ARGS__) == 0)

/* ---- The bell ---- */

/* It may outlive the GPU, behind a caller's stream that is still busy. */
struct bpsr_bell {
    _Atomic uint32_t references;
    int fd;
};

static void release_bell(struct bpsr_bell *bell) {
    if (atomic_fetch_sub(&bell->references, 1) > 1)
        return;
    close(bell->fd);
    free(bell);
}

/* On the driver's thread. */
static void CUDA_CB ring(void *argument) {
    struct bpsr_bell *bell = argument;
    eventfd_write(bell->fd, 1);
    release_bell(bell);
}

/* ---- Finishing ---- */

static struct bpsr_gpu_work *work_at(struct bpsr_list *node) {
    return BPSR_CONTAINER(node, struct bpsr_gpu_work, waiting);
}

void bpsr_device_return(struct bpsr_gpu_work *work) {
    struct bpsr_gpu *gpu = work->gpu;
    bpsr_list_remove(&work->waiting);
    if (work->event != NULL && work->kind != BPSR_GPU_AWAIT)
        gpu->driver.cuEventDestroy(work->event);
    work->fault = gpu->fault.status != 0 ? &gpu->fault : NULL;
    bpsr_mail_post(gpu->owner.core, &work->mail, work->done);
}

static void empty(struct bpsr_gpu *gpu, uint32_t number) {
    struct bpsr_gpu_line *line = &gpu->lines[number];
    if (number < BPSR_LINE_FIRST_WATCH && !bpsr_list_empty(&line->waiting))
        gpu->driver.cuStreamSynchronize(line->stream);
    BPSR_LIST_EACH (node, &line->waiting) {
        bpsr_device_return(work_at(node));
    }
}

/* Copies wait for nothing, and nor do NCCL's kernels once they are aborted. The abort comes as
 * late as it can, since it frees memory, and so may wait for every stream of the device. */
void bpsr_device_fail(struct bpsr_gpu *gpu) {
    if (gpu->fault.status != BPSR_ERR_CANCELLED)
        gpu->owner.failed(gpu->owner.context, &gpu->fault);
    bpsr_timer_stop(bpsr_gpu_core(gpu), &gpu->watchdog);
    for (uint32_t i = BPSR_LINE_FIRST_WATCH; i < BPSR_LINE_COUNT; i++)
        empty(gpu, i);
    /* A copy may share a hardware queue with a kernel that only the abort will end. */
    bool is_in_nccl = bpsr_communicator_busy_call(gpu) != NULL;
    if (is_in_nccl)
        bpsr_communicator_fail(gpu);
    for (uint32_t i = 0; i < BPSR_LINE_FIRST_WATCH; i++)
        empty(gpu, i);
    if (!is_in_nccl)
        bpsr_communicator_fail(gpu);
}

static bool has_happened(struct bpsr_gpu *gpu, CUevent event) {
    if (gpu->fault.status != 0)
        return false;
    CUresult result = gpu->driver.cuEventQuery(event);
    return result != CUDA_ERROR_NOT_READY &&
           bpsr_driver_explain(&gpu->driver, result, "cuEventQuery", gpu->ordinal, &gpu->fault) ==
               0;
}

/* True if work remains. Callers' streams that share a line may end out of order, which only a
 * thorough look finds. */
static bool collect(struct bpsr_gpu *gpu, bool thorough) {
    bool remains = false;
    for (uint32_t i = 0; i < BPSR_LINE_COUNT; i++) {
        struct bpsr_gpu_line *line = &gpu->lines[i];
        BPSR_LIST_EACH (node, &line->waiting) {
            if (has_happened(gpu, work_at(node)->event)) {
                /* A kernel may end early because its communicator has failed. */
                if (i == BPSR_LINE_NCCL)
                    bpsr_communicator_check(gpu);
                line->moved_ns = bpsr_gpu_core(gpu)->now_ns;
                if (gpu->fault.status == 0)
                    bpsr_device_return(work_at(node));
            } else if (!thorough || i < BPSR_LINE_FIRST_WATCH) {
                break;
            }
        }
        if (i == BPSR_LINE_NCCL && bpsr_list_empty(&line->waiting) && gpu->fault.status == 0)
            bpsr_communicator_resume(gpu);
        remains |= !bpsr_list_empty(&line->waiting);
    }
    if (gpu->fault.status != 0)
        bpsr_device_fail(gpu);
    return remains && gpu->fault.status == 0;
}

/* No server is waiting for this work, so none would time it out. */
static void check_deadlines(struct bpsr_gpu *gpu) {
    int64_t timeout_ns = gpu->owner.settings->op_timeout_ns;
    for (uint32_t i = 0; i < BPSR_LINE_COUNT && gpu->fault.status == 0; i++) {
        const struct bpsr_gpu_line *line = &gpu->lines[i];
        if (bpsr_list_empty(&line->waiting) ||
            bpsr_gpu_core(gpu)->now_ns - line->moved_ns < timeout_ns)
            continue;
        if (i == BPSR_LINE_NCCL)
            bpsr_fail(&gpu->fault, BPSR_ERR_DEVICE,
                      "%s on GPU %d hasn't finished within BPSR_OP_TIMEOUT; it may clash with the "
                      "trainer's own NCCL calls, or need NCCL_P2P_DISABLE=1; BPSR_NCCL=0 does "
                      "without NCCL",
                      bpsr_communicator_busy_call(gpu), gpu->ordinal);
        else
            bpsr_fail(&gpu->fault, BPSR_ERR_DEVICE,
                      "%s on GPU %d hasn't finished within BPSR_OP_TIMEOUT; one of the trainer's "
                      "kernels is probably stuck",
                      i < BPSR_LINE_NCCL ? "a copy" : "the work before an operation in its stream",
                      gpu->ordinal);
    }
}

static void watch(struct bpsr_timer *timer) {
    struct bpsr_gpu *gpu = BPSR_CONTAINER(timer, struct bpsr_gpu, watchdog);
    bpsr_communicator_check(gpu);
    if (!collect(gpu, true))
        return;
    check_deadlines(gpu);
    if (gpu->fault.status != 0)
        bpsr_device_fail(gpu);
    else
        bpsr_timer_start(bpsr_gpu_core(gpu), timer, WATCHDOG_NS, watch);
}

static void bell_rang(struct bpsr_io *io, int result) {
    (void)result;
    struct bpsr_gpu *gpu = BPSR_CONTAINER(io, struct bpsr_gpu, ringing);
    if (gpu->closing) {
        bpsr_io_release(bpsr_gpu_core(gpu), io);
        bpsr_gate_open(&gpu->closed);
        return;
    }
    eventfd_t rings;
    eventfd_read(io->fd, &rings);
    collect(gpu, false);
    bpsr_io_submit(bpsr_gpu_core(gpu), io);
}

static void wake_after(struct bpsr_gpu *gpu, const struct bpsr_gpu_line *line, CUevent event) {
    if (!CALL(cuStreamWaitEvent, line->bell_stream, event, 0))
        return;
    atomic_fetch_add(&gpu->bell->references, 1);
    if (!CALL(cuLaunchHostFunc, line->bell_stream, ring, gpu->bell))
        atomic_fetch_sub(&gpu->bell->references, 1);
}

void bpsr_device_track(struct bpsr_gpu_work *work, struct bpsr_gpu_line *line) {
    struct bpsr_gpu *gpu = work->gpu;
    CUevent event = work->event;
    if (bpsr_list_empty(&line->waiting))
        line->moved_ns = bpsr_gpu_core(gpu)->now_ns;
    bpsr_list_append(&line->waiting, &work->waiting);
    if (event == NULL && CALL(cuEventCreate, &event, CU_EVENT_DISABLE_TIMING)) {
        work->event = event;
        (void)CALL(cuEventRecord, event, line->stream);
    }
    wake_after(gpu, line, event);
    if (gpu->fault.status != 0)
        bpsr_device_fail(gpu);
    else if (!bpsr_timer_running(&gpu->watchdog))
        bpsr_timer_start(bpsr_gpu_core(gpu), &gpu->watchdog, WATCHDOG_NS, watch);
}

/* ---- Work ---- */

/* The line that has this stream, or else an idle one, so that a slow stream delays no other. */
static struct bpsr_gpu_line *line_to_watch(struct bpsr_gpu *gpu, CUstream stream) {
    struct bpsr_gpu_line *chosen = &gpu->lines[BPSR_LINE_FIRST_WATCH];
    for (struct bpsr_gpu_line *line = chosen; line < gpu->lines + BPSR_LINE_COUNT; line++) {
        if (line->stream == stream)
            return line;
        if (bpsr_list_empty(&line->waiting))
            chosen = line;
    }
    chosen->stream = stream;
    return chosen;
}

static void await_marker(struct bpsr_gpu *gpu, struct bpsr_gpu_work *work) {
    work->event = work->marker->event;
    if (has_happened(gpu, work->event))
        bpsr_device_return(work);
    else
        bpsr_device_track(work, line_to_watch(gpu, work->marker->stream));
}

static void copy(struct bpsr_gpu *gpu, struct bpsr_gpu_work *work) {
    enum bpsr_gpu_verb verb = work->commands[0].verb;
    struct bpsr_gpu_line *line =
        &gpu->lines[verb == BPSR_GPU_COPY_TO_HOST ? BPSR_LINE_TO_HOST : BPSR_LINE_TO_DEVICE];
    for (uint32_t i = 0; i < work->command_count; i++) {
        const struct bpsr_gpu_command *command = &work->commands[i];
        CUdeviceptr from = bpsr_device_address(command->from),
                    to = bpsr_device_address(command->to);
        if (verb == BPSR_GPU_COPY_TO_HOST)
            (void)CALL(cuMemcpyDtoHAsync, command->to, from, command->bytes, line->stream);
        else if (verb == BPSR_GPU_COPY_TO_DEVICE)
            (void)CALL(cuMemcpyHtoDAsync, to, command->from, command->bytes, line->stream);
        else
            (void)CALL(cuMemcpyDtoDAsync, to, from, command->bytes, line->stream);
    }
    bpsr_device_track(work, line);
}

/* What needs the driver is done here, and the rest is the communicator's. */
static void set_up(struct bpsr_gpu *gpu, struct bpsr_gpu_work *work) {
    if (work->kind == BPSR_GPU_PIN) {
        if (CALL(cuMemHostAlloc, &work->memory, work->bytes, 0))
            gpu->pinned = work->memory;
    } else if (work->kind == BPSR_GPU_INTRODUCE) {
        struct bpsr_gpu_card *card = work->memory;
        *card = (struct bpsr_gpu_card){.choice = (int32_t)gpu->owner.settings->nccl};
        const char *host = getenv("NCCL_HOSTID");
        if (host != NULL)
            card->host = bpsr_id_of_text(host);
        (void)CALL(cuDeviceGetPCIBusId, card->bus_id, sizeof card->bus_id, gpu->device);
    } else if (work->kind == BPSR_GPU_CONNECT && work->bytes > 0) {
        (void)CALL(cuMemAlloc, &gpu->scratch, work->bytes);
    }
    if (gpu->fault.status != 0)
        bpsr_device_fail(gpu);
    if (gpu->fault.status != 0 || work->kind == BPSR_GPU_PIN)
        bpsr_device_return(work);
    else
        bpsr_communicator_take(work);
}

static void deliver_work(struct bpsr_mail *mail) {
    struct bpsr_gpu_work *work = BPSR_CONTAINER(mail, struct bpsr_gpu_work, mail);
    struct bpsr_gpu *gpu = work->gpu;
    if (gpu->fault.status != 0) {
        bpsr_device_fail(gpu); /* It may have failed to start, which nobody has been told. */
        bpsr_device_return(work);
    } else if (work->kind == BPSR_GPU_AWAIT) {
        await_marker(gpu, work);
    } else if (work->kind != BPSR_GPU_RUN) {
        set_up(gpu, work);
    } else if (work->commands[0].verb <= BPSR_GPU_COPY_WITHIN) {
        copy(gpu, work);
    } else {
        bpsr_communicator_take(work);
    }
}

void bpsr_gpu_start(struct bpsr_gpu *gpu, struct bpsr_gpu_work *work,
                    void (*done)(struct bpsr_mail *mail)) {
    BPSR_ASSERT(work->kind != BPSR_GPU_RUN || work->command_count > 0);
    work->gpu = gpu;
    work->done = done;
    work->event = NULL;
    bpsr_list_init(&work->waiting);
    bpsr_mail_post(bpsr_gpu_core(gpu), &work->mail, deliver_work);
}

static void deliver_discard(struct bpsr_mail *mail) {
    struct bpsr_gpu_marker *marker = BPSR_CONTAINER(mail, struct bpsr_gpu_marker, mail);
    marker->gpu->driver.cuEventDestroy(marker->event);
    free(marker);
}

void bpsr_gpu_discard(struct bpsr_gpu_marker *marker) {
    bpsr_mail_post(bpsr_gpu_core(marker->gpu), &marker->mail, deliver_discard);
}

static void deliver_abandon(struct bpsr_mail *mail) {
    struct bpsr_gpu *gpu = BPSR_CONTAINER(mail, struct bpsr_gpu, abandon_mail);
    const char *call = bpsr_communicator_busy_call(gpu);
    if (gpu->fault.status == 0)
        bpsr_fail(&gpu->fault, BPSR_ERR_CANCELLED, "%s on GPU %d was aborted",
                  call != NULL ? call : "its work", gpu->ordinal);
    bpsr_device_fail(gpu);
}

void bpsr_gpu_abandon(struct bpsr_gpu *gpu, bool in_good_order) {
    if (gpu->abandon_posted)
        return;
    gpu->abandon_posted = true;
    gpu->leaves_in_good_order = in_good_order;
    bpsr_mail_post(bpsr_gpu_core(gpu), &gpu->abandon_mail, deliver_abandon);
}

/* ---- The reactor's life ---- */

static void deliver_start(struct bpsr_mail *mail) {
    struct bpsr_gpu *gpu = BPSR_CONTAINER(mail, struct bpsr_gpu, start_mail);
    pthread_setname_np(pthread_self(), "bpsr-gpu");
    gpu->ringing =
        (struct bpsr_io){.kind = BPSR_IO_READABLE, .fd = gpu->bell->fd, .done = bell_rang};
    bpsr_io_submit(bpsr_gpu_core(gpu), &gpu->ringing);

    /* Otherwise a query here would spoil a graph that another thread is capturing. */
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    int lowest = 0, highest = 0;
    (void)CALL(cuCtxPushCurrent, gpu->context);
    (void)CALL(cuThreadExchangeStreamCaptureMode, &mode);
    (void)CALL(cuCtxGetStreamPriorityRange, &lowest, &highest);
    for (uint32_t i = 0; i < BPSR_LINE_COUNT; i++) {
        struct bpsr_gpu_line *line = &gpu->lines[i];
        bpsr_list_init(&line->waiting);
        (void)CALL(cuStreamCreateWithPriority, &line->bell_stream, CU_STREAM_NON_BLOCKING, highest);
        if (i < BPSR_LINE_FIRST_WATCH)
            (void)CALL(cuStreamCreateWithPriority, &line->stream, CU_STREAM_NON_BLOCKING, highest);
    }
}

int bpsr_device_start(struct bpsr_gpu *gpu, struct bpsr_fault *fault) {
    const struct bpsr_reactor *sockets = gpu->owner.core->reactor;
    gpu->bell = malloc(sizeof *gpu->bell);
    int fd = gpu->bell != NULL ? eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK) : -1;
    if (fd < 0) {
        bpsr_fail(fault, BPSR_ERR_RESOURCE, "can't make a descriptor for the GPU: %s",
                  bpsr_errno_text(errno));
        free(gpu->bell);
        return BPSR_ERR_RESOURCE;
    }
    *gpu->bell = (struct bpsr_bell){.references = 1, .fd = fd};
    enum bpsr_io_choice io = sockets->uring_error != 0 ? BPSR_IO_LIBEVENT : sockets->io;
    if (bpsr_reactor_start(&gpu->reactor, 1, "", io, &sockets->log, fault) != 0) {
        release_bell(gpu->bell);
        return fault->status;
    }
    bpsr_mail_post(bpsr_gpu_core(gpu), &gpu->start_mail, deliver_start);
    return 0;
}

static void deliver_close(struct bpsr_mail *mail) {
    struct bpsr_gpu *gpu = BPSR_CONTAINER(mail, struct bpsr_gpu, close_mail);
    const struct bpsr_driver *driver = &gpu->driver;
    bpsr_timer_stop(bpsr_gpu_core(gpu), &gpu->watchdog);
    bpsr_communicator_close(gpu);
    for (uint32_t i = 0; i < BPSR_LINE_COUNT; i++) {
        if (gpu->lines[i].bell_stream != NULL)
            driver->cuStreamDestroy(gpu->lines[i].bell_stream);
        if (i < BPSR_LINE_FIRST_WATCH && gpu->lines[i].stream != NULL)
            driver->cuStreamDestroy(gpu->lines[i].stream);
    }
    if (gpu->pinned != NULL)
        driver->cuMemFreeHost(gpu->pinned);
    if (gpu->scratch != 0)
        driver->cuMemFree(gpu->scratch);
    CUcontext ours;
    driver->cuCtxPopCurrent(&ours);
    driver->cuDevicePrimaryCtxRelease(gpu->device);
    gpu->closing = true;
    bpsr_io_cancel(bpsr_gpu_core(gpu), &gpu->ringing);
}

void bpsr_gpu_close(struct bpsr_gpu *gpu, bool in_good_order) {
    if (gpu == NULL)
        return;
    gpu->closes_in_good_order = in_good_order;
    bpsr_mail_post(bpsr_gpu_core(gpu), &gpu->close_mail, deliver_close);
    bpsr_gate_wait(&gpu->closed, BPSR_NEVER);
    bpsr_reactor_stop(&gpu->reactor);
    bpsr_reactor_destroy(&gpu->reactor);
    release_bell(gpu->bell);
    free(gpu);
}

#endif
