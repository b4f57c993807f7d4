/* Compresses the same gradients on the GPU and in host memory, step after step. They are whole
 * numbers, so NCCL's order doesn't show, and the results must have the same bits. */
#include "base/util.h"
#include "trial.h"

enum {
    STEPS = 3
};

static void compress(struct trial *trial, const char *method, size_t count, int step) {
    struct tensor tensor = tensor_new(trial, count * sizeof(float));
    float *expected = malloc(tensor.bytes);
    REQUIRE(expected != NULL);
    for (size_t i = 0; i < count; i++)
        expected[i] = (float)(next_random(&trial->random) % 2001) - 1000;
    memcpy(tensor.host, expected, tensor.bytes);
    tensor_upload(trial, tensor, trial->stream);
    for (int on_gpu = 0; on_gpu < 2; on_gpu++) {
        char name[64];
        snprintf(name, sizeof name, "%s, %d", method, on_gpu);
        void *buffer = on_gpu ? (void *)tensor.gpu : expected;
        bpsr_op *op;
        REQUIRE_OK(bpsr_push_pull(
            trial->job, buffer, buffer, count, BPSR_FLOAT32, BPSR_SUM,
            BPSR_OPTIONS(.name = name, .memory = on_gpu, .stream = on_gpu ? trial->stream : NULL,
                         .compression = method, .momentum = method[0] != 'o' ? 0.9F : 0,
                         .learning_rate = 0.1F / (float)(1 + step)),
            &op));
        REQUIRE_OK(finish(op));
    }
    tensor_download(trial, tensor, trial->stream);
    CUDA(cuStreamSynchronize, trial->stream);
    if (memcmp(tensor.host, (const uint8_t *)expected, tensor.bytes) != 0)
        give_up(__FILE__, __LINE__, "%s differs from host memory's in step %d", method, step);
    free(expected);
    tensor_free(trial, tensor);
}

static void compress_blocks(struct trial *trial, const char *method, size_t count) {
    struct tensor tensor = tensor_new(trial, trial->size * count * sizeof(float));
    float *expected = malloc(tensor.bytes);
    REQUIRE(expected != NULL);
    for (size_t i = 0; i < trial->size * count; i++)
        expected[i] = (float)(next_random(&trial->random) % 2001) - 1000;
    memcpy(tensor.host, expected, tensor.bytes);
    tensor_upload(trial, tensor, trial->stream);
    for (int on_gpu = 0; on_gpu < 2; on_gpu++) {
        float *buffer = on_gpu ? (void *)tensor.gpu : expected;
        bpsr_op *op;
        REQUIRE_OK(bpsr_reduce_scatter(
            trial->job, buffer, buffer + trial->rank * count, count, NULL, BPSR_FLOAT32, BPSR_SUM,
            BPSR_OPTIONS(.memory = on_gpu, .stream = on_gpu ? trial->stream : NULL,
                         .compression = method),
            &op));
        REQUIRE_OK(finish(op));
    }
    tensor_download(trial, tensor, trial->stream);
    CUDA(cuStreamSynchronize, trial->stream);
    if (memcmp(tensor.host, (const uint8_t *)expected, tensor.bytes) != 0)
        give_up(__FILE__, __LINE__, "a reduce-scatter by %s differs from host memory's", method);
    free(expected);
    tensor_free(trial, tensor);
}

void try_compression(struct trial *trial) {
    static const char *const methods[] = {"bf16", "int8", "onebit", "topk:0.05"};
    compress_blocks(trial, "bf16", trial->scale / sizeof(float) + 20001);
    compress_blocks(trial, "int8", 3 * trial->scale / sizeof(float) + 20001);
    for (int step = 0; step < STEPS; step++) {
        for (size_t i = 0; i < BPSR_COUNT(methods); i++)
            compress(trial, methods[i], 5 * trial->scale / sizeof(float) + 20001, step);
    }
}
