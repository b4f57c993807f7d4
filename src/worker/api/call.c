#include "worker/api/call.h"

#include <inttypes.h>

#include "ops/reduce.h"
#include "worker/call/coding.h"
#include "worker/call/saved.h"
#include "worker/gpu/staging.h"

/* Far above any memory, and low enough that a block for each rank can't overflow. */
#define MOST_BYTES ((uint64_t)1 << 48)

enum extent {
    NOTHING,
    ONE_BLOCK,
    ALL_BLOCKS,
};

/* What each collective reads and writes: at its root if it has one, and elsewhere. */
static const struct shape {
    enum extent root_in, root_out, in, out;
    bool has_root, has_rule;
} shapes[] = {
    [BPSR_COLLECTIVE_PUSH_PULL] = {.in = ONE_BLOCK, .out = ONE_BLOCK, .has_rule = true},
    [BPSR_COLLECTIVE_BROADCAST] = {ONE_BLOCK, NOTHING, NOTHING, ONE_BLOCK, true, false},
    [BPSR_COLLECTIVE_REDUCE] = {ONE_BLOCK, ONE_BLOCK, ONE_BLOCK, NOTHING, true, true},
    [BPSR_COLLECTIVE_ALL_GATHER] = {.in = ONE_BLOCK, .out = ALL_BLOCKS},
    [BPSR_COLLECTIVE_REDUCE_SCATTER] = {.in = ALL_BLOCKS, .out = ONE_BLOCK, .has_rule = true},
    [BPSR_COLLECTIVE_GATHER] = {ONE_BLOCK, ALL_BLOCKS, ONE_BLOCK, NOTHING, true, false},
    [BPSR_COLLECTIVE_SCATTER] = {ALL_BLOCKS, ONE_BLOCK, NOTHING, ONE_BLOCK, true, false},
    [BPSR_COLLECTIVE_ALL_TO_ALL] = {.in = ALL_BLOCKS, .out = ALL_BLOCKS},
    [BPSR_COLLECTIVE_MESSAGE] = {.in = ONE_BLOCK, .out = ONE_BLOCK},
    [BPSR_COLLECTIVE_SHARE_WEIGHTS] = {ONE_BLOCK, NOTHING, NOTHING, ONE_BLOCK, true, false},
    [BPSR_COLLECTIVE_UPDATE_WEIGHTS] = {.in = ONE_BLOCK, .out = ONE_BLOCK},
};

/* One of a call's two buffers, in elements. */
struct buffer {
    const void *start;
    enum extent extent;
    const size_t *counts;
    uint64_t total, own_offset, own_count;
    bool uneven;
};

static int check_arguments(const struct bpsr_call *call, const struct bpsr_op *op,
                           struct bpsr_fault *fault) {
    const struct shape *shape = &shapes[call->collective];
    if (bpsr_type_size(call->type) == 0)
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT, "%d is not a bpsr_type", (int)call->type);
    if (shape->has_root && (call->root < 0 || (uint32_t)call->root >= bpsr_op_size(op)))
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT, "the root is %d, but the ranks are 0 to %u",
                         call->root, bpsr_op_size(op) - 1);
    if (shape->has_rule && bpsr_rule_name(call->rule) == NULL)
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT, "%d is not a bpsr_rule", (int)call->rule);
    if (shape->has_rule && !bpsr_rule_applies(call->rule, call->type))
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT, "the rule %s needs an integer type, not %s",
                         bpsr_rule_name(call->rule), bpsr_type_name(call->type));
    return 0;
}

static int measure(struct buffer *buffer, const struct bpsr_call *call, const struct bpsr_op *op,
                   struct bpsr_fault *fault) {
    uint32_t blocks = buffer->extent == ALL_BLOCKS ? bpsr_op_size(op) : buffer->extent == ONE_BLOCK;
    if (buffer->extent != ALL_BLOCKS)
        buffer->counts = NULL;
    for (uint32_t block = 0; block < blocks; block++) {
        uint64_t count = buffer->counts != NULL ? buffer->counts[block] : call->count;
        if (count > MOST_BYTES / bpsr_type_size(call->type))
            return bpsr_fail(fault, BPSR_ERR_ARGUMENT, "a count of %" PRIu64 " can't fit in memory",
                             count);
        if (buffer->extent == ONE_BLOCK || block == bpsr_op_rank(op)) {
            buffer->own_offset = buffer->total;
            buffer->own_count = count;
        }
        buffer->uneven |= count != call->count;
        buffer->total += count;
    }
    if (buffer->total > 0 && buffer->start == NULL)
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT, "a buffer is NULL, with a count of %" PRIu64,
                         buffer->total);
    return 0;
}

static int check_together(const struct buffer *in, const struct buffer *out, size_t element_bytes,
                          struct bpsr_fault *fault) {
    if (in->extent == NOTHING || out->extent == NOTHING)
        return 0;
    if (in->own_count != out->own_count)
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT,
                         "this rank's own block has %" PRIu64 " elements in in, but %" PRIu64
                         " in out",
                         in->own_count, out->own_count);
    uintptr_t from = (uintptr_t)in->start, to = (uintptr_t)out->start;
    bool overlap = in->total > 0 && out->total > 0 && from < to + out->total * element_bytes &&
                   to < from + in->total * element_bytes;
    bool in_place = (in->extent == ONE_BLOCK || out->extent == ONE_BLOCK) &&
                    from + in->own_offset * element_bytes == to + out->own_offset * element_bytes;
    if (overlap && !in_place)
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT, "in and out overlap without being the same%s",
                         in->extent == ALL_BLOCKS || out->extent == ALL_BLOCKS ? " single block"
                                                                               : "");
    return 0;
}

/* False without the memory. Even counts need no copy. */
static bool copy_counts(const struct buffer *buffer, uint32_t size, uint64_t **counts) {
    if (buffer->uneven && (*counts = calloc(size, sizeof **counts)) == NULL)
        return false;
    for (uint32_t rank = 0; buffer->uneven && rank < size; rank++)
        (*counts)[rank] = buffer->counts[rank];
    return true;
}

/* Counts go in only where every rank knows the same ones. */
static void describe(const struct bpsr_call *call, struct bpsr_op *op, uint64_t total) {
    op->description.type = (uint8_t)call->type;
    op->description.rule = (uint8_t)call->rule;
    op->description.root = call->root;
    if (call->collective == BPSR_COLLECTIVE_GATHER || call->collective == BPSR_COLLECTIVE_SCATTER ||
        call->collective == BPSR_COLLECTIVE_ALL_TO_ALL)
        return;
    op->description.count = total;
    const uint64_t *counts = op->in_counts != NULL ? op->in_counts : op->out_counts;
    struct bpsr_id blocks = {0, 0};
    for (uint32_t rank = 0; counts != NULL && rank < bpsr_op_size(op); rank++)
        blocks = bpsr_id_with_number(blocks, counts[rank]);
    op->description.blocks = blocks.low;
}

static struct bpsr_span span_of(const struct buffer *buffer, size_t element_bytes) {
    uintptr_t start = (uintptr_t)buffer->start;
    return (struct bpsr_span){.start = start, .end = start + buffer->total * element_bytes};
}

static int describe_tensor(const struct bpsr_call *call, const bpsr_options *options,
                           struct bpsr_op *op, struct bpsr_fault *fault) {
    if (check_arguments(call, op, fault) != 0)
        return fault->status;
    const struct shape *shape = &shapes[call->collective];
    bool is_root = shape->has_root && (uint32_t)call->root == bpsr_op_rank(op);
    struct buffer in = {.start = call->in,
                        .extent = is_root ? shape->root_in : shape->in,
                        .counts = call->in_counts};
    struct buffer out = {.start = call->out,
                         .extent = is_root ? shape->root_out : shape->out,
                         .counts = call->out_counts};
    if (call->matching != BPSR_MATCH_COLLECTIVE)
        (call->matching == BPSR_MATCH_SEND ? &out : &in)->extent = NOTHING;
    size_t element_bytes = bpsr_type_size(call->type);
    if (measure(&in, call, op, fault) != 0 || measure(&out, call, op, fault) != 0 ||
        check_together(&in, &out, element_bytes, fault) != 0)
        return fault->status;
    if (!copy_counts(&in, bpsr_op_size(op), &op->in_counts) ||
        !copy_counts(&out, bpsr_op_size(op), &op->out_counts))
        return bpsr_fail(fault, BPSR_ERR_RESOURCE, "out of memory for the counts");
    if (options->memory == BPSR_MEMORY_CUDA &&
        bpsr_staging_mark(op, (const void *[]){in.start, out.start},
                          (uint64_t[]){in.total * element_bytes, out.total * element_bytes},
                          element_bytes, options->stream, fault) != 0)
        return fault->status;
    op->description.memory = (uint8_t)options->memory;
    uint64_t total = in.total > out.total ? in.total : out.total;
    op->in = in.extent != NOTHING ? call->in : NULL;
    op->out = out.extent != NOTHING ? call->out : NULL;
    op->claim.reads = span_of(&in, element_bytes);
    op->claim.writes = span_of(&out, element_bytes);
    op->count = call->count;
    op->bytes = total * element_bytes;
    describe(call, op, total);
    return 0;
}

static int check_weights(const struct bpsr_call *call, const bpsr_options *options,
                         struct bpsr_fault *fault) {
    if (options->name == NULL || options->name[0] == '\0' || !bpsr_type_is_float(call->type))
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT, "weights need a name and a floating-point type");
    if (options->memory != BPSR_MEMORY_HOST)
        return bpsr_fail(fault, BPSR_ERR_UNSUPPORTED,
                         "weights must be in host memory; copy those on a GPU");
    return 0;
}

static int check_records(const struct bpsr_op *op, struct bpsr_fault *fault) {
    const struct bpsr_description *description = &op->description;
    if (description->memory == BPSR_MEMORY_CUDA &&
        description->compressor.record_elements * bpsr_type_size(description->type) >
            bpsr_smallest_batch_bytes(op->context))
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT,
                         "BYTEPS_PARTITION_BYTES is too small to compress a tensor on a GPU in "
                         "this way; raise it, or unset it");
    return 0;
}

static int describe_on_state(const struct bpsr_call *call, const bpsr_options *options,
                             struct bpsr_op *op, struct bpsr_fault *fault) {
    if (op->name[0] == '\0')
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT, "state is kept by name, so the call needs one");
    if (options->memory != BPSR_MEMORY_HOST)
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT,
                         "state is in host memory, whatever its tensor's");
    if (call->collective == BPSR_COLLECTIVE_GET_STATE &&
        (call->state == NULL || call->state_bytes == NULL))
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT, "state or bytes is NULL");
    if (call->collective == BPSR_COLLECTIVE_SET_STATE &&
        bpsr_saved_check(call->in, call->count, fault) != 0)
        return fault->status;
    op->description.collective = call->collective;
    op->in = call->in;
    op->bytes = call->count;
    op->claim.reads = span_of(&(struct buffer){.start = call->in, .total = call->count}, 1);
    op->saved = call->state;
    op->saved_bytes = call->state_bytes;
    return 0;
}

int bpsr_call_describe(const struct bpsr_call *call, const bpsr_options *options,
                       struct bpsr_op *op, struct bpsr_fault *fault) {
    if (bpsr_collective_is_on_state(call->collective))
        return describe_on_state(call, options, op, fault);
    bool has_tensor =
        call->collective != BPSR_COLLECTIVE_BARRIER && call->collective != BPSR_COLLECTIVE_JOIN;
    bool has_weights = call->collective == BPSR_COLLECTIVE_SHARE_WEIGHTS ||
                       call->collective == BPSR_COLLECTIVE_UPDATE_WEIGHTS;
    if ((has_weights && check_weights(call, options, fault) != 0) ||
        (has_tensor && describe_tensor(call, options, op, fault) != 0))
        return fault->status;
    op->description.collective = call->collective;
    if (bpsr_coding_describe(options, op, fault) == 0 && check_records(op, fault) == 0)
        return 0;
    op->description = (struct bpsr_description){0};
    op->bytes = 0;
    return fault->status;
}
