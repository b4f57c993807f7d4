/* Runs the functions of ops/compress.h for test_compressors.py. Each request on standard input is a
 * struct request and then its buffers. The answer is a struct answer and then the buffers written.
 */
#include <stdio.h>

#include "ops/compress.h"

enum verb {
    FIT,
    ENCODE, /* Takes the tensor and the state; gives the records and the state. */
    DECODE, /* Takes the records; gives the tensor. */
    RECODE, /* Takes each input's records and the state; gives as ENCODE does. */
};

enum {
    MOST_INPUTS = 4
};

struct request {
    char text[256];
    uint64_t count, name, call;
    uint32_t verb, type, stream, input_count, has_residual, has_velocity;
    float residual_factor, velocity_factor, momentum, weights[MOST_INPUTS];
    uint32_t unused;
};

struct answer {
    struct bpsr_compressor compressor;
    int32_t status;
    char text[BPSR_FAULT_BYTES]; /* The complaint, or the compressor's description. */
};

static void *allocate(size_t bytes) {
    void *memory = malloc(bytes);
    if (memory == NULL)
        abort();
    return memory;
}

static void *take(size_t bytes) {
    void *memory = allocate(bytes);
    if (fread(memory, 1, bytes, stdin) != bytes)
        abort();
    return memory;
}

static void give(void *memory, size_t bytes) {
    if (memory != NULL)
        fwrite(memory, 1, bytes, stdout);
    free(memory);
}

static void run(const struct request *request, struct bpsr_coding coding) {
    size_t whole = coding.compressor.record_elements, state_bytes = coding.count * sizeof(float);
    size_t record_bytes = (coding.count + whole - 1) / whole * coding.compressor.record_bytes;
    bpsr_type type = (bpsr_type)request->type;
    size_t tensor_bytes = coding.count * bpsr_type_size(type);
    size_t out_bytes = request->verb == DECODE ? tensor_bytes : record_bytes;
    void *inputs[MOST_INPUTS] = {0}, *out = allocate(out_bytes);
    for (uint32_t i = 0; i < request->input_count && i < MOST_INPUTS; i++)
        inputs[i] = take(request->verb == ENCODE ? tensor_bytes : record_bytes);
    coding.residual = request->has_residual ? take(state_bytes) : NULL;
    coding.velocity = request->has_velocity ? take(state_bytes) : NULL;
    if (request->verb == ENCODE)
        bpsr_encode(&coding, out, inputs[0], type);
    else if (request->verb == DECODE)
        bpsr_decode(&coding, out, type, inputs[0]);
    else
        bpsr_recode(&coding, out, (const void *const *)inputs, request->weights,
                    request->input_count);
    give(out, out_bytes);
    give(coding.residual, state_bytes);
    give(coding.velocity, state_bytes);
    for (size_t i = 0; i < MOST_INPUTS; i++)
        free(inputs[i]);
}

int main(void) {
    const struct bpsr_kernels *kernels = bpsr_kernels_find("auto");
    void *scratch = allocate(BPSR_CODING_SCRATCH_BYTES);
    for (struct request request; fread(&request, sizeof request, 1, stdin) == 1; fflush(stdout)) {
        struct bpsr_compression compression;
        struct bpsr_fault fault = {0};
        struct answer answer = {0};
        answer.status = bpsr_compression_parse(&compression, request.text, "the text", &fault);
        snprintf(answer.text, sizeof answer.text, "%s", fault.text);
        if (answer.status == 0) {
            answer.compressor = bpsr_compressor_for(&compression, request.count);
            bpsr_compressor_format(&answer.compressor, answer.text, sizeof answer.text);
        }
        /* The test writes all before it reads, so this much must fit in the pipe. */
        fwrite(&answer, sizeof answer, 1, stdout);
        if (request.verb != FIT)
            run(&request, (struct bpsr_coding){.kernels = kernels,
                                               .compressor = answer.compressor,
                                               .scratch = scratch,
                                               .count = request.count,
                                               .name = request.name,
                                               .call = request.call,
                                               .stream = request.stream,
                                               .residual_factor = request.residual_factor,
                                               .velocity_factor = request.velocity_factor,
                                               .momentum = request.momentum});
    }
    free(scratch);
    return 0;
}
