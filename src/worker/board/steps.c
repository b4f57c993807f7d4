#include "worker/board/steps.h"

#include <fenv.h>

#include "ops/reduce.h"
#include "worker/objects/exchange.h"

enum {
    LINE_BYTES = 64,
    /* Up to this, a second step costs more than it saves for each to sum only a part. */
    MOST_UNSHARED_BYTES = 8192,
};

static uint8_t *data_of(const struct bpsr_steps *steps, uint32_t member, bool ahead) {
    return (uint8_t *)bpsr_table_cell(steps->table, member, ahead) + steps->data_offset;
}

/* Of a block's stretch with that index. */
static size_t stretch_bytes(const struct bpsr_steps *steps, uint64_t block_bytes, uint64_t index) {
    return (size_t)bpsr_clamp((int64_t)(block_bytes - index * steps->stride_bytes), 0,
                              (int64_t)steps->stride_bytes);
}

/* The members' own stretches stay out of their cells, so inputs has a hole for this rank's. */
static void sum(const struct bpsr_steps *steps, uint8_t *out, const uint8_t *own, size_t offset,
                size_t bytes) {
    const struct bpsr_table *table = steps->table;
    const struct bpsr_description *description = &steps->op->description;
    const void *inputs[BPSR_MOST_AT_TABLE];
    for (uint32_t i = 0; i < table->size; i++) {
        uint32_t member = table->members[i].summand;
        inputs[i] = member == table->rank ? own : data_of(steps, member, false) + offset;
    }
    femode_t callers;
    fegetmode(&callers);
    fesetmode(FE_DFL_MODE);
    bpsr_combine(
        steps->op->context->kernels,
        &(struct bpsr_reduction){description->type, description->rule, 1, &table->size, NULL}, out,
        inputs, bytes / bpsr_type_size(description->type));
    fesetmode(&callers);
}

/* ---- Sums that the members share ---- */

static void put_shared(const struct bpsr_steps *steps, uint32_t step) {
    const struct bpsr_table *table = steps->table;
    uint8_t *cell = data_of(steps, table->rank, false);
    for (uint32_t member = 0; member < table->size; member++) {
        uint64_t index = (uint64_t)step * table->size + member;
        size_t bytes = stretch_bytes(steps, steps->op->bytes, index);
        if (member != table->rank && bytes > 0)
            memcpy(cell + member * steps->stride_bytes, steps->op->in + index * steps->stride_bytes,
                   bytes);
    }
}

static void take_shared(const struct bpsr_steps *steps, uint32_t step) {
    const struct bpsr_op *op = steps->op;
    const struct bpsr_table *table = steps->table;
    size_t stride = steps->stride_bytes;
    for (uint32_t member = 0; step > 0 && op->out != NULL && member < table->size; member++) {
        uint64_t index = (uint64_t)(step - 1) * table->size + member;
        size_t bytes = stretch_bytes(steps, op->bytes, index);
        if (member != table->rank && bytes > 0)
            memcpy(op->out + index * stride, data_of(steps, member, false) + member * stride,
                   bytes);
    }
    uint64_t index = (uint64_t)step * table->size + table->rank;
    size_t bytes = stretch_bytes(steps, op->bytes, index);
    if (bytes == 0)
        return;
    uint8_t *shown = data_of(steps, table->rank, true) + table->rank * stride;
    sum(steps, op->out != NULL ? op->out + index * stride : shown, op->in + index * stride,
        table->rank * stride, bytes);
    if (op->out != NULL)
        memcpy(shown, op->out + index * stride, bytes);
}

/* ---- The rest ---- */

static uint32_t input_blocks(const struct bpsr_steps *steps) {
    return steps->op->in == NULL ? 0 : steps->form == BPSR_STEPS_SLICED ? steps->table->size : 1;
}

static bool is_only_receiver(const struct bpsr_op *op) {
    return op->out != NULL && (op->description.collective == BPSR_COLLECTIVE_REDUCE ||
                               op->description.collective == BPSR_COLLECTIVE_GATHER);
}

static void put_blocks(const struct bpsr_steps *steps, uint32_t step) {
    const struct bpsr_op *op = steps->op;
    uint8_t *cell = data_of(steps, steps->table->rank, false);
    uint64_t offset = (uint64_t)step * steps->stride_bytes;
    for (uint32_t block = 0; block < input_blocks(steps); block++) {
        uint64_t block_bytes = bpsr_op_block_bytes(op, op->in_counts, block);
        size_t bytes = stretch_bytes(steps, block_bytes, step);
        bool is_own =
            steps->form == BPSR_STEPS_SLICED ? block == steps->table->rank : is_only_receiver(op);
        if (bytes > 0 && !is_own)
            memcpy(cell + block * steps->stride_bytes, op->in + offset, bytes);
        offset += block_bytes;
    }
}

static const uint8_t *own_stretch(const struct bpsr_steps *steps, uint32_t step) {
    const struct bpsr_op *op = steps->op;
    uint64_t offset = (uint64_t)step * steps->stride_bytes;
    for (uint32_t block = 0; steps->form == BPSR_STEPS_SLICED && block < steps->table->rank;
         block++)
        offset += bpsr_op_block_bytes(op, op->in_counts, block);
    return op->in + offset;
}

static size_t own_slice(const struct bpsr_steps *steps) {
    return steps->form == BPSR_STEPS_SLICED ? steps->table->rank * steps->stride_bytes : 0;
}

/* For the block of out at offset, which that member sends. Gives its size. */
static uint64_t take_block(const struct bpsr_steps *steps, uint32_t step, uint32_t member,
                           uint64_t offset) {
    const struct bpsr_op *op = steps->op;
    uint64_t block_bytes = bpsr_op_block_bytes(op, op->out_counts, member);
    size_t bytes = stretch_bytes(steps, block_bytes, step);
    if (bytes == 0)
        return block_bytes;
    uint8_t *to = op->out + offset + (uint64_t)step * steps->stride_bytes;
    const uint8_t *from = member == steps->table->rank
                              ? own_stretch(steps, step)
                              : data_of(steps, member, false) + own_slice(steps);
    if (to != from)
        memcpy(to, from, bytes);
    return block_bytes;
}

static void take_blocks(const struct bpsr_steps *steps, uint32_t step) {
    const struct bpsr_op *op = steps->op;
    enum bpsr_collective collective = op->description.collective;
    if (op->description.rule != 0) {
        size_t bytes = stretch_bytes(steps, bpsr_op_block_bytes(op, NULL, 0), step);
        if (bytes > 0)
            sum(steps, op->out + (uint64_t)step * steps->stride_bytes, own_stretch(steps, step),
                own_slice(steps), bytes);
    } else if (collective == BPSR_COLLECTIVE_BROADCAST || collective == BPSR_COLLECTIVE_SCATTER) {
        take_block(steps, step, op->description.root, 0);
    } else {
        uint64_t offset = 0;
        for (uint32_t member = 0; member < steps->table->size; member++)
            offset += take_block(steps, step, member, offset);
    }
}

void bpsr_steps_put(const struct bpsr_steps *steps, uint32_t step) {
    (steps->form == BPSR_STEPS_SHARED ? put_shared : put_blocks)(steps, step);
}

void bpsr_steps_take(const struct bpsr_steps *steps, uint32_t step) {
    if (steps->form == BPSR_STEPS_SHARED)
        take_shared(steps, step);
    else if (steps->op->out != NULL)
        take_blocks(steps, step);
}

/* ---- Planning ---- */

static uint64_t parts_of(uint64_t bytes, uint64_t part_bytes) {
    return bytes <= part_bytes ? 1 : (bytes - 1) / part_bytes + 1;
}

static size_t slice_bytes(const struct bpsr_table *table) {
    return (size_t)(BPSR_CELL_BYTES / LINE_BYTES / table->size) * LINE_BYTES;
}

void bpsr_steps_plan(struct bpsr_steps *steps, const struct bpsr_op *op,
                     const struct bpsr_table *table) {
    enum bpsr_collective collective = op->description.collective;
    *steps = (struct bpsr_steps){op, table,           BPSR_STEPS_WHOLE,
                                 1,  BPSR_CELL_BYTES, offsetof(struct bpsr_cell, data)};
    if (collective == BPSR_COLLECTIVE_REDUCE_SCATTER || collective == BPSR_COLLECTIVE_SCATTER ||
        collective == BPSR_COLLECTIVE_ALL_TO_ALL) {
        steps->form = BPSR_STEPS_SLICED;
        steps->stride_bytes = slice_bytes(table);
    } else if (op->bytes <= BPSR_FEW_BYTES && collective != BPSR_COLLECTIVE_GATHER) {
        steps->data_offset = offsetof(struct bpsr_cell, few);
    } else if (op->description.rule != 0 && table->size > 2 && op->bytes > MOST_UNSHARED_BYTES) {
        uint64_t even_bytes = parts_of(op->bytes, (uint64_t)table->size * LINE_BYTES) * LINE_BYTES;
        steps->form = BPSR_STEPS_SHARED;
        steps->stride_bytes = (size_t)bpsr_min((int64_t)even_bytes, (int64_t)slice_bytes(table));
        steps->count = (uint32_t)parts_of(op->bytes, steps->stride_bytes * table->size) + 1;
        return;
    }
    for (uint32_t block = 0; block < input_blocks(steps); block++) {
        uint64_t count =
            parts_of(bpsr_op_block_bytes(op, op->in_counts, block), steps->stride_bytes);
        steps->count = (uint32_t)bpsr_max(steps->count, (int64_t)count);
    }
}
