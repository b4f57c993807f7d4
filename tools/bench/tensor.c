#include "tensor.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "device.h"

struct tensor tensor_create(struct bench *bench, const struct pattern *pattern, int64_t bytes) {
    size_t count = (size_t)bytes / pattern->element_bytes;
    struct tensor tensor = {.bench = bench, .pattern = pattern, .count = count};
    tensor.input = tensor.output = bench_allocate(bench, count, pattern->element_bytes);
    if (!bench->options->in_place) {
        tensor.output = bench_allocate(bench, count, pattern->element_bytes);
        /* Takes the page faults now, and with bytes that no result is full of. */
        memset(tensor.output, 0xa5, count * pattern->element_bytes);
    }
    tensor.lent_input = tensor.input;
    tensor.lent_output = tensor.output;
    if (bench->device != NULL) {
        size_t whole_bytes = count * pattern->element_bytes;
        tensor.lent_input = tensor.lent_output = device_allocate(bench, whole_bytes);
        if (!bench->options->in_place)
            tensor.lent_output = device_allocate(bench, whole_bytes);
        device_write(bench, tensor.lent_output, tensor.output, whole_bytes);
    }
    return tensor;
}

void tensor_destroy(struct tensor *tensor) {
    if (tensor->lent_input != tensor->input) {
        if (tensor->lent_output != tensor->lent_input)
            device_free(tensor->bench, tensor->lent_output);
        device_free(tensor->bench, tensor->lent_input);
    }
    if (tensor->output != tensor->input)
        free(tensor->output);
    free(tensor->input);
}

void tensor_fill(struct tensor *tensor) {
    tensor->stamp = tensor->bench->fills++;
    pattern_fill(tensor->pattern, tensor->stamp, tensor->input, tensor->count);
    tensor_publish(tensor);
}

void tensor_publish(const struct tensor *tensor) {
    if (tensor->bench->device != NULL)
        device_write(tensor->bench, tensor->lent_input, tensor->input,
                     tensor->count * tensor->pattern->element_bytes);
}

bpsr_op *tensor_submit(const struct tensor *tensor, size_t first, size_t count,
                       const bpsr_options *options) {
    const struct pattern_spec *spec = &tensor->pattern->spec;
    size_t offset = first * tensor->pattern->element_bytes;
    bpsr_options placed = options != NULL ? *options : (bpsr_options)BPSR_OPTIONS_INIT;
    placed.memory = tensor->bench->options->memory;
    placed.compression = tensor->bench->options->compression_text;
    bpsr_op *op = NULL;
    bench_require(tensor->bench,
                  bpsr_push_pull(tensor->bench->job, tensor->lent_input + offset,
                                 tensor->lent_output + offset, count, spec->type, spec->rule,
                                 &placed, placed.queue != NULL ? NULL : &op));
    return op;
}

void tensor_push_pull(const struct tensor *tensor) {
    bench_require(tensor->bench, bpsr_wait(tensor_submit(tensor, 0, tensor->count, NULL)));
}

void tensor_spoil(const struct tensor *tensor, unsigned char *result) {
    const struct bench *bench = tensor->bench;
    if (bench->options->spoil && bench->rank == bench->size - 1 && tensor->count > 0)
        result[tensor->count * tensor->pattern->element_bytes - 1] ^= 1;
}

static bool differs_from_rank_0(const struct tensor *tensor) {
    const struct bench *bench = tensor->bench;
    int64_t own =
        (int64_t)XXH3_64bits(tensor->output, tensor->count * tensor->pattern->element_bytes);
    return own != bench_combine(bench, bench->rank == 0 ? own : 0, BPSR_SUM);
}

int64_t tensor_check(const struct tensor *tensor) {
    struct bench *bench = tensor->bench;
    if (bench->device != NULL)
        device_read(bench, tensor->output, tensor->lent_output,
                    tensor->count * tensor->pattern->element_bytes);
    tensor_spoil(tensor, tensor->output);
    int64_t wrong =
        bench->options->compression_text != NULL
            ? differs_from_rank_0(tensor)
            : pattern_count_wrong(tensor->pattern, tensor->stamp, tensor->output, tensor->count);
    bench->own_wrong += wrong;
    return wrong;
}
