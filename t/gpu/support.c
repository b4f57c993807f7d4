#include "reactor/wait.h"
#include "trial.h"

void require_status(int status, int expected, const char *mention, const char *file, int line) {
    if (status != expected)
        give_up(file, line, "the status is %d, not %d (%s)", status, expected, bpsr_error());
    if (mention != NULL && strstr(bpsr_error(), mention) == NULL)
        give_up(file, line, "\"%s\" doesn't mention \"%s\"", bpsr_error(), mention);
}

int finish(bpsr_op *op) {
    REQUIRE(bpsr_wait_for(op, PATIENCE_MS) != BPSR_PENDING);
    return bpsr_wait(op);
}

void meet(struct trial *trial) {
    bpsr_op *op;
    REQUIRE_OK(bpsr_barrier(trial->job, BPSR_OPTIONS(.name = "meet"), &op));
    REQUIRE_OK(finish(op));
}

uint64_t next_random(uint64_t *state) {
    uint64_t bits = *state += 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
}

void fill_randomly(uint64_t *state, void *elements, size_t count, bpsr_type type) {
    size_t width = bpsr_type_size(type);
    for (size_t i = 0; i < count; i++) {
        uint64_t bits = next_random(state);
        if (is_float(type))
            store_float(elements, i, type, (double)(int64_t)bits * 0x1p-62);
        else
            memcpy((char *)elements + i * width, &bits, width);
    }
}

struct tensor tensor_new(struct trial *trial, size_t bytes) {
    CUdeviceptr address = 0;
    void *host = NULL;
    if (bytes > 0) {
        CUDA(cuMemAlloc, &address, bytes);
        CUDA(cuMemHostAlloc, &host, bytes, 0);
    }
    return (struct tensor){bpsr_device_pointer(address), host, bytes};
}

void tensor_free(struct trial *trial, struct tensor tensor) {
    if (tensor.bytes > 0) {
        CUDA(cuMemFree, bpsr_device_address(tensor.gpu));
        CUDA(cuMemFreeHost, tensor.host);
    }
}

void tensor_upload(struct trial *trial, struct tensor tensor, CUstream stream) {
    if (tensor.bytes > 0)
        CUDA(cuMemcpyHtoDAsync, bpsr_device_address(tensor.gpu), tensor.host, tensor.bytes, stream);
}

void tensor_download(struct trial *trial, struct tensor tensor, CUstream stream) {
    if (tensor.bytes > 0)
        CUDA(cuMemcpyDtoHAsync, tensor.host, bpsr_device_address(tensor.gpu), tensor.bytes, stream);
}

static uint64_t first_state(uint64_t seed, int rank) {
    return (seed * MOST_RANKS + (uint64_t)rank) << 32;
}

struct tensor addend_new(struct trial *trial, uint64_t seed, size_t count, CUstream stream) {
    struct tensor tensor = tensor_new(trial, count * sizeof(uint32_t));
    uint64_t state = first_state(seed, trial->rank);
    if (tensor.host != NULL)
        fill_randomly(&state, tensor.host, count, BPSR_INT32);
    tensor_upload(trial, tensor, stream);
    return tensor;
}

void addend_check(struct trial *trial, struct tensor tensor, uint64_t seed, unsigned ranks,
                  CUstream stream) {
    uint64_t states[MOST_RANKS];
    for (int rank = 0; rank < MOST_RANKS; rank++)
        states[rank] = first_state(seed, rank);
    tensor_download(trial, tensor, stream);
    CUDA(cuStreamSynchronize, stream);
    for (size_t i = 0; i < tensor.bytes / sizeof(uint32_t); i++) {
        uint32_t sum = 0;
        for (int rank = 0; rank < trial->size; rank++)
            sum += ranks >> rank & 1 ? (uint32_t)next_random(&states[rank]) : 0;
        if (((uint32_t *)tensor.host)[i] != sum)
            give_up(__FILE__, __LINE__, "element %zu of tensor %d is wrong", i, (int)seed);
    }
    tensor_free(trial, tensor);
}

bpsr_op *start_sum(struct trial *trial, struct tensor tensor, const bpsr_options *options) {
    bpsr_op *op;
    REQUIRE_OK(bpsr_push_pull(trial->job, tensor.gpu, tensor.gpu, tensor.bytes / sizeof(uint32_t),
                              BPSR_INT32, BPSR_SUM, options, &op));
    return op;
}

void sum_once(struct trial *trial, uint64_t seed, size_t count) {
    struct tensor tensor = addend_new(trial, seed, count, trial->stream);
    REQUIRE_OK(finish(start_sum(trial, tensor, ON_GPU(.stream = trial->stream))));
    addend_check(trial, tensor, seed, ~0u, trial->stream);
}

CUstream stream_new(struct trial *trial) {
    CUstream stream;
    CUDA(cuStreamCreateWithPriority, &stream, CU_STREAM_NON_BLOCKING, 0);
    return stream;
}

struct hold {
    struct bpsr_gate released, left;
};

static void CUDA_CB stay(void *argument) {
    struct hold *hold = argument;
    bpsr_gate_wait(&hold->released, BPSR_NEVER);
    bpsr_gate_open(&hold->left);
}

struct hold *hold_stream(struct trial *trial, CUstream stream) {
    struct hold *hold = calloc(1, sizeof *hold);
    REQUIRE(hold != NULL);
    CUDA(cuLaunchHostFunc, stream, stay, hold);
    return hold;
}

void hold_release(struct hold *hold) {
    bpsr_gate_open(&hold->released);
    REQUIRE(bpsr_gate_wait(&hold->left, bpsr_deadline_ns(PATIENCE_MS)));
    free(hold);
}
