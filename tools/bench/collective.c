#include "collective.h"

struct collective collective_create(struct bench *bench, const struct pattern *pattern,
                                    int64_t bytes) {
    size_t blocks = operation_has_blocks(bench->options->operation) ? (size_t)bench->size : 1;
    size_t block_count = (size_t)bytes / pattern->element_bytes / blocks;
    int64_t whole_bytes = (int64_t)(block_count * blocks * pattern->element_bytes);
    return (struct collective){tensor_create(bench, pattern, whole_bytes), block_count};
}

static size_t block_offset(const struct collective *collective, int rank) {
    return (size_t)rank * collective->block_count * collective->tensor.pattern->element_bytes;
}

void collective_fill(struct collective *collective) {
    struct tensor *tensor = &collective->tensor;
    struct bench *bench = tensor->bench;
    enum operation operation = bench->options->operation;
    if (!operation_has_blocks(operation)) {
        tensor_fill(tensor);
        return;
    }
    /* A stamp for each receiver, so that a block that goes to the wrong one doesn't pass. */
    int blocks = operation == OPERATION_ALL_GATHER ? 1 : bench->size;
    tensor->stamp = bench->fills;
    for (int rank = 0; rank < blocks; rank++)
        pattern_fill(tensor->pattern, bench->fills++,
                     tensor->input + block_offset(collective, rank), collective->block_count);
    tensor_publish(tensor);
}

static int submit(const struct collective *collective, bpsr_op **op) {
    const struct tensor *tensor = &collective->tensor;
    const struct options *options = tensor->bench->options;
    bpsr_job *job = tensor->bench->job;
    const void *in = tensor->lent_input;
    void *out = tensor->lent_output;
    const bpsr_options *where = BPSR_OPTIONS(.memory = options->memory);
    const bpsr_options compressed = *BPSR_OPTIONS(.name = "sweep", .memory = options->memory,
                                                  .compression = options->compression_text);
    size_t count = collective->block_count;
    bpsr_type type = tensor->pattern->spec.type;
    bpsr_rule rule = tensor->pattern->spec.rule;
    switch (options->operation) {
    case OPERATION_PUSH_PULL:
        /* Error feedback needs a name. */
        if (options->compression_text != NULL)
            where = &compressed;
        return bpsr_push_pull(job, in, out, count, type, rule, where, op);
    case OPERATION_BROADCAST:
        return bpsr_broadcast(job, out, count, type, (int)options->root, where, op);
    case OPERATION_REDUCE:
        return bpsr_reduce(job, in, out, count, type, rule, (int)options->root, where, op);
    case OPERATION_ALL_GATHER:
        return bpsr_all_gather(job, in, out, count, NULL, type, where, op);
    case OPERATION_REDUCE_SCATTER:
        return bpsr_reduce_scatter(job, in, out, count, NULL, type, rule, where, op);
    case OPERATION_ALL_TO_ALL:
        return bpsr_all_to_all(job, in, out, count, NULL, NULL, type, where, op);
    default:
        return bpsr_barrier(job, NULL, op);
    }
}

void collective_run(const struct collective *collective) {
    bpsr_op *op;
    bench_require(collective->tensor.bench, submit(collective, &op));
    bench_require(collective->tensor.bench, bpsr_wait(op));
}

/* The output's block from each rank must be what that rank filled in under stamp. */
static int64_t check_blocks(const struct collective *collective, uint64_t stamp) {
    int64_t wrong = 0;
    struct pattern_spec spec = collective->tensor.pattern->spec;
    for (spec.root = 0; spec.root < spec.size; spec.root++) {
        struct pattern sender;
        pattern_init(&sender, &spec);
        struct tensor block = collective->tensor;
        block.pattern = &sender;
        block.stamp = stamp;
        block.output += block_offset(collective, spec.root);
        block.lent_output += block_offset(collective, spec.root);
        block.count = collective->block_count;
        wrong += tensor_check(&block);
    }
    return wrong;
}

int64_t collective_check(const struct collective *collective) {
    struct tensor tensor = collective->tensor;
    const struct bench *bench = tensor.bench;
    uint64_t own_stamp = tensor.stamp + (uint64_t)bench->rank;
    switch (bench->options->operation) {
    case OPERATION_REDUCE:
        return bench->rank == bench->options->root ? tensor_check(&tensor) : 0;
    case OPERATION_ALL_GATHER:
        return check_blocks(collective, tensor.stamp);
    case OPERATION_ALL_TO_ALL:
        return check_blocks(collective, own_stamp);
    case OPERATION_REDUCE_SCATTER:
        tensor.stamp = own_stamp;
        tensor.count = collective->block_count;
        return tensor_check(&tensor);
    default:
        return tensor_check(&tensor);
    }
}
