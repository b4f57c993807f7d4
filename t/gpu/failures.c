/* Scenarios in which something goes wrong. All but the refusals end the job. */
#include <nccl.h>
#include <signal.h>
#include <time.h>
#include <unistd.h>

#include "base/util.h"
#include "trial.h"

#define VICTIM 1

static int try_sum(struct trial *trial, void *buffer, size_t count, const bpsr_options *options) {
    bpsr_op *op;
    int status =
        bpsr_push_pull(trial->job, buffer, buffer, count, BPSR_INT32, BPSR_SUM, options, &op);
    return status != 0 ? status : finish(op);
}

/* The victim makes this call, and the others a good one. */
static void refuse(struct trial *trial, struct tensor good, void *buffer, size_t count,
                   const bpsr_options *options, int status, const char *mention) {
    if (trial->rank == VICTIM)
        REQUIRE_ERROR(try_sum(trial, buffer, count, options), status, mention);
    else
        REQUIRE_ERROR(try_sum(trial, good.gpu, good.bytes / 4, ON_GPU(.stream = trial->stream)),
                      BPSR_ERR_MISMATCH, status == BPSR_ERR_MISMATCH ? mention : "refused");
}

static void refuse_what_only_the_doubles_have(struct trial *trial, struct tensor good) {
    CUdevice device;
    CUcontext context;
    CUDA(cuDeviceGet, &device, (trial->gpu + 1) % 4);
    CUDA(cuDevicePrimaryCtxRetain, &context, device);
    CUDA(cuCtxPushCurrent, context);
    struct tensor foreign = tensor_new(trial, good.bytes);
    CUstream stream = stream_new(trial);
    size_t count = good.bytes / 4;
    refuse(trial, good, foreign.gpu, count, ON_GPU(.stream = NULL), BPSR_ERR_ARGUMENT,
           "a rank for each GPU");
    refuse(trial, good, good.gpu, count, ON_GPU(.stream = stream), BPSR_ERR_DEVICE,
           "primary context");
    tensor_free(trial, foreign); /* This context must still be current. */
    CUDA(cuStreamDestroy, stream);
    CUDA(cuCtxPopCurrent, &context);
    CUDA(cuDevicePrimaryCtxRelease, device);

    refuse(trial, good, good.gpu, count + 1, ON_GPU(.stream = NULL), BPSR_ERR_ARGUMENT, "shorter");
    __typeof__(&cuStreamBeginCapture) begin_capture;
    REQUIRE(bpsr_symbols_find(dlopen(BPSR_DRIVER_LIBRARY, RTLD_NOW),
                              (const char *[]){BPSR_SYMBOL_TEXT(cuStreamBeginCapture)}, 1,
                              &begin_capture) == NULL);
    REQUIRE(begin_capture(stream = stream_new(trial), CU_STREAM_CAPTURE_MODE_GLOBAL) ==
            CUDA_SUCCESS);
    refuse(trial, good, good.gpu, count, ON_GPU(.stream = stream), BPSR_ERR_UNSUPPORTED, "graph");
    CUDA(cuStreamDestroy, stream);
}

void try_refusals(struct trial *trial) {
    struct tensor good = addend_new(trial, 1, 5 * trial->scale, trial->stream);
    size_t count = good.bytes / 4;
    const bpsr_options *options = ON_GPU(.stream = trial->stream);
    void *pageable = calloc(count, 4);
    refuse(trial, good, pageable, count, options, BPSR_ERR_ARGUMENT, "not on a GPU");
    refuse(trial, good, good.gpu + 1, count - 1, options, BPSR_ERR_ARGUMENT, "aligned");
    refuse(trial, good, good.host, count, options, BPSR_ERR_ARGUMENT, "not on a GPU");
    refuse(trial, good, pageable, count, NULL, BPSR_ERR_MISMATCH, "on a GPU");
    refuse(trial, good, good.gpu, count / 2, options, BPSR_ERR_MISMATCH, "same call");
    int gpu_count;
    CUDA(cuDeviceGetCount, &gpu_count);
    if (trial->doubles.fail != NULL && gpu_count >= 4)
        refuse_what_only_the_doubles_have(trial, good);
    free(pageable);
    REQUIRE_OK(try_sum(trial, good.gpu, count, options));
    addend_check(trial, good, 1, ~0u, trial->stream);
}

/* ---- Failures of the job ---- */

/* Sums until that fails, and frees the tensor at once. The stream must not be left stuck. */
static int sum_until_failure(struct trial *trial, bool may_have_crashed) {
    struct tensor tensor = addend_new(trial, 1, 7 * trial->scale, trial->stream);
    const bpsr_options *options = ON_GPU(.stream = trial->stream);
    int status = 0;
    CUDA(cuStreamSynchronize, trial->stream);
    for (int step = 0; status == 0; step++) {
        REQUIRE(step < 10000);
        status = try_sum(trial, tensor.gpu, tensor.bytes / 4, options);
    }
    struct bpsr_fault fault = *bpsr_thread_fault();
    if (!may_have_crashed) {
        tensor_free(trial, tensor);
        CUDA(cuStreamSynchronize, trial->stream);
    }
    *bpsr_thread_fault() = fault;
    return status;
}

static void end_failed_job(struct trial *trial) {
    REQUIRE(bpsr_shutdown(trial->job) != 0);
    trial->job = NULL;
    if (trial->doubles.calls != NULL)
        REQUIRE(trial->doubles.calls("ncclCommDestroy") == 0);
}

/* The argument is CALL,NTH,CODE for double_fail, and then what the error must mention. */
void try_failure(struct trial *trial) {
    char call[40], mention[80], place[16], *rest;
    size_t length = strcspn(trial->argument, ",");
    snprintf(call, sizeof call, "%.*s", (int)length, trial->argument);
    int nth = (int)strtol(trial->argument + length + 1, &rest, 10);
    int code = (int)strtol(rest + 1, &rest, 10);
    snprintf(mention, sizeof mention, "%s", rest[0] == ',' ? rest + 1 : call);
    snprintf(place, sizeof place, "on GPU %c", trial->gpus[VICTIM]);
    REQUIRE(trial->doubles.fail != NULL);
    if (trial->rank == VICTIM)
        trial->doubles.fail(call, nth, code);
    int status = sum_until_failure(trial, trial->rank == VICTIM && code == 0);
    REQUIRE_ERROR(status, BPSR_ERR_DEVICE, mention);
    REQUIRE_ERROR(status, status, place);
    end_failed_job(trial);
}

/* The victim's kernel fails, but the others' end as if it hadn't, as they do after an abort. */
void try_stale(struct trial *trial) {
    sum_once(trial, 1, 100);
    meet(trial);
    REQUIRE(trial->doubles.fail != NULL);
    if (trial->rank == VICTIM)
        trial->doubles.fail("ncclKernel", 1, ncclInternalError);
    struct tensor tensor = addend_new(trial, 1, 100, trial->stream);
    REQUIRE_ERROR(try_sum(trial, tensor.gpu, tensor.bytes / 4, ON_GPU(.stream = trial->stream)),
                  BPSR_ERR_DEVICE, "ncclAllReduce");
    end_failed_job(trial);
    tensor_free(trial, tensor);
}

/* The victim's kernel fails in a launch that has all of an all-to-all. */
void try_failed_blocks(struct trial *trial) {
    size_t count = trial->scale, bytes = 4 * count * (size_t)trial->size;
    struct tensor tensor = tensor_new(trial, 2 * bytes);
    bpsr_op *op;
    REQUIRE(trial->doubles.fail != NULL);
    if (trial->rank == VICTIM)
        trial->doubles.fail("ncclKernel", 2, ncclSystemError);
    REQUIRE_OK(bpsr_all_to_all(trial->job, tensor.gpu, tensor.gpu + bytes, count, NULL, NULL,
                               BPSR_INT32, ON_GPU(.stream = trial->stream), &op));
    REQUIRE_ERROR(finish(op), BPSR_ERR_DEVICE, "on GPU 1");
    tensor_free(trial, tensor);
    end_failed_job(trial);
}

/* The argument is what every rank's error must mention. */
void try_error(struct trial *trial) {
    int status = sum_until_failure(trial, false);
    REQUIRE_ERROR(status, status, trial->argument);
    end_failed_job(trial);
}

/* The victim dies once it has made so many more calls of the argument's name, or on a real GPU,
 * in the middle of a series of sums. */
void try_death(struct trial *trial) {
    sum_once(trial, 1, trial->scale);
    meet(trial);
    if (trial->rank == VICTIM) {
        long before = trial->doubles.calls != NULL ? trial->doubles.calls(trial->argument) : 0;
        if (trial->doubles.calls == NULL) {
            timer_t timer; /* By when it fires, kernels are running. */
            timer_create(CLOCK_MONOTONIC,
                         &(struct sigevent){.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGKILL},
                         &timer);
            timer_settime(timer, 0, &(struct itimerspec){.it_value.tv_nsec = 200000000}, NULL);
            sum_until_failure(trial, false);
        }
        start_sum(trial, addend_new(trial, 1, 7 * trial->scale, trial->stream),
                  ON_GPU(.stream = trial->stream));
        do
            usleep(50);
        while (trial->doubles.calls != NULL && trial->doubles.calls(trial->argument) == before);
        raise(SIGKILL);
    }
    REQUIRE_ERROR(sum_until_failure(trial, false), BPSR_ERR_PEER, "rank 1");
    end_failed_job(trial);
}

/* The victim shuts down once the argument's call shows that its operation is under way. Whether
 * that gets to finish is a race, but nothing may hang or be touched afterwards. */
void try_leaving(struct trial *trial) {
    sum_once(trial, 1, trial->scale);
    meet(trial);
    REQUIRE(trial->doubles.calls != NULL);
    if (trial->rank == VICTIM) {
        struct tensor tensor = addend_new(trial, 1, 7 * trial->scale, trial->stream);
        long before = trial->doubles.calls(trial->argument);
        CUDA(cuStreamSynchronize, trial->stream);
        bpsr_op *op = start_sum(trial, tensor, ON_GPU(.stream = trial->stream));
        while (trial->doubles.calls(trial->argument) == before)
            usleep(50);
        bpsr_shutdown(trial->job);
        REQUIRE(bpsr_test(op) != BPSR_PENDING);
        bpsr_wait(op);
        tensor_free(trial, tensor);
    } else {
        int status = sum_until_failure(trial, false);
        REQUIRE(status == BPSR_ERR_LEFT || status == BPSR_ERR_PEER);
        bpsr_shutdown(trial->job);
    }
    trial->job = NULL;
}

/* The victim's stream never gets to its tensor. The others time out, and it can still shut down. */
void try_stuck(struct trial *trial) {
    sum_once(trial, 1, 100);
    meet(trial);
    struct tensor tensor = addend_new(trial, 1, trial->scale, trial->stream);
    struct hold *hold = trial->rank == VICTIM ? hold_stream(trial, trial->stream) : NULL;
    int status =
        try_sum(trial, tensor.gpu, 100, ON_GPU(.stream = trial->stream, .timeout_ms = 200));
    REQUIRE(status == BPSR_ERR_TIMEOUT || status == BPSR_ERR_PEER);
    REQUIRE_ERROR(status, status, "rank 1 in");
    end_failed_job(trial);
    if (hold != NULL)
        hold_release(hold);
    CUDA(cuStreamSynchronize, trial->stream);
    tensor_free(trial, tensor);
}

/* Every rank's stream takes longer than the call's timeout, so none of them is late. */
void try_all_slow(struct trial *trial) {
    struct tensor tensor = addend_new(trial, 1, trial->scale, trial->stream);
    struct hold *hold = hold_stream(trial, trial->stream);
    bpsr_op *op = start_sum(trial, tensor, ON_GPU(.stream = trial->stream, .timeout_ms = 2000));
    usleep(2100 * 1000);
    meet(trial);
    if (trial->rank == VICTIM)
        usleep(50 * 1000);
    hold_release(hold);
    REQUIRE_OK(finish(op));
    addend_check(trial, tensor, 1, (1U << trial->size) - 1, trial->stream);
}

/* No rank's stream gets to its tensor, so no server has anyone to wait for. */
void try_all_stuck(struct trial *trial) {
    struct tensor tensor = addend_new(trial, 1, trial->scale, trial->stream);
    struct hold *hold = hold_stream(trial, trial->stream);
    int status = try_sum(trial, tensor.gpu, 100, ON_GPU(.stream = trial->stream));
    REQUIRE_ERROR(status, BPSR_ERR_DEVICE, "in its stream on GPU");
    hold_release(hold);
    end_failed_job(trial);
    CUDA(cuStreamSynchronize, trial->stream);
    tensor_free(trial, tensor);
}

/* ---- The doubles themselves ---- */

/* The argument lists calls, with commas. Each has been made, or after "-" has not. */
void try_calls(struct trial *trial) {
    REQUIRE(trial->doubles.calls != NULL);
    for (const char *next = trial->argument; *next != '\0'; next += *next == ',') {
        char call[40];
        bool wanted = *next != '-';
        size_t length = strcspn(next += !wanted, ",");
        snprintf(call, sizeof call, "%.*s", (int)length, next);
        if ((trial->doubles.calls(call) > 0) != wanted)
            give_up(__FILE__, __LINE__, "%s was called %ld times", call,
                    trial->doubles.calls(call));
        next += length;
    }
}

/* Each of these must end the process. */
void try_misuse(struct trial *trial) {
    REQUIRE(trial->doubles.calls != NULL);
    struct tensor tensor = addend_new(trial, 1, 100, trial->stream);
    if (strcmp(trial->argument, "touch") == 0)
        printf("%d\n", *(volatile uint8_t *)tensor.gpu);
    else if (strcmp(trial->argument, "wait") == 0)
        tensor_download(trial, tensor, NULL);
    else if (strcmp(trial->argument, "free") == 0)
        tensor_free(trial, tensor);
    else
        call_nccl_out_of_order(trial, tensor);
    _exit(0);
}
