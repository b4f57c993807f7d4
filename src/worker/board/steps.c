#include "worker/board/steps.h"

#include <fenv.h>

#include "ops/reduce.h"
#include "worker/objects/exchange.h"

enum {
    LINE_BYTES = 64,
    /* Up to this, a second step costs more than it saves for each to sum only a part. */
    MOST_UNSHARED_BYTES = 8192,
    MOST_UNSHARED_PAIR_BYTES = 16384,
    MOST_SHARED_STRIDE_BYTES = 65536, /* So that a stretch is still in the cache for its sum. */
};

static size_t slice_bytes(const struct bpsr_table *table) {
    return (size_t)(BPSR_TRAY_BYTES / 2 / LINE_BYTES / table->size) * 2 * LINE_BYTES;
}

/* Two members have a slice in each other's tray, and swap them after each step. Each then writes
 * the cache lines that it has just read, which halves the traffic between their processors. */
static uint8_t *stretch_between(const struct bpsr_steps *steps, uint32_t from, uint32_t to) {
    const struct bpsr_table *table = steps->table;
    if (steps->cell_offset != 0)
        return (uint8_t *)bpsr_table_cell(table, from) + steps->cell_offset;
    bool is_swapped = table->state->are_slices_swapped;
    return table->members[is_swapped ? to : from].chair->tray +
           (is_swapped ? from : to) * slice_bytes(table);
}

static uint8_t *stretch_to(const struct bpsr_steps *steps, uint32_t member) {
    return stretch_between(steps, steps->table->rank, member);
}

static uint8_t *stretch_from(const struct bpsr_steps *steps, uint32_t member) {
    return stretch_between(steps, member, steps->table->rank);
}

/* Of a block's stretch with that index. */
static size_t stretch_bytes(const struct bpsr_steps *steps, uint64_t block_bytes, uint64_t index) {
    return (size_t)bpsr_clamp((int64_t)(block_bytes - index * steps->stride_bytes), 0,
                              (int64_t)steps->stride_bytes);
}

static void sum(const struct bpsr_steps *steps, uint8_t *out, const uint8_t *own, size_t offset,
                size_t bytes) {
    const struct bpsr_table *table = steps->table;
    const struct bpsr_description *description = &steps->op->description;
    const void *inputs[BPSR_MOST_AT_TABLE];
    for (uint32_t i = 0; i < table->size; i++) {
        uint32_t member = table->members[i].summand;
        inputs[i] = member == table->rank ? own : stretch_from(steps, member) + offset;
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

/* A slice has two halves. A stretch goes out in one, and its sum comes back in the same. */
static size_t half_for(const struct bpsr_steps *steps, uint32_t step) {
    return step % 2 * steps->stride_bytes;
}

struct share {
    uint64_t offset;
    size_t bytes;
};

static struct share share_of(const struct bpsr_steps *steps, uint32_t step, uint32_t member) {
    uint64_t index = (uint64_t)step * steps->table->size + member;
    return (struct share){index * steps->stride_bytes,
                          stretch_bytes(steps, steps->op->bytes, index)};
}

static void put_shared(const struct bpsr_steps *steps, uint32_t step) {
    for (uint32_t member = 0; member < steps->table->size; member++) {
        struct share theirs = share_of(steps, step, member);
        if (member != steps->table->rank && theirs.bytes > 0)
            memcpy(stretch_to(steps, member) + half_for(steps, step), steps->op->in + theirs.offset,
                   theirs.bytes);
    }
}

/* The sum is left where the next step will have it. */
static void sum_share(const struct bpsr_steps *steps, uint32_t step, struct share own) {
    const struct bpsr_op *op = steps->op;
    size_t half = half_for(steps, step);
    uint8_t *out =
        op->out != NULL ? op->out + own.offset : stretch_from(steps, op->description.root) + half;
    sum(steps, out, op->in + own.offset, half, own.bytes);
    for (uint32_t member = 0; member < steps->table->size; member++) {
        if (member != steps->table->rank && op->description.collective == BPSR_COLLECTIVE_PUSH_PULL)
            memcpy(stretch_from(steps, member) + half, out, own.bytes);
    }
}

static void take_shared(const struct bpsr_steps *steps, uint32_t step) {
    const struct bpsr_table *table = steps->table;
    for (uint32_t member = 0; step > 0 && steps->op->out != NULL && member < table->size;
         member++) {
        struct share theirs = share_of(steps, step - 1, member);
        if (member != table->rank && theirs.bytes > 0)
            memcpy(steps->op->out + theirs.offset,
                   stretch_from(steps, member) + half_for(steps, step - 1), theirs.bytes);
    }
    struct share own = share_of(steps, step, table->rank);
    if (own.bytes > 0)
        sum_share(steps, step, own);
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
    uint64_t offset = (uint64_t)step * steps->stride_bytes;
    for (uint32_t block = 0; block < input_blocks(steps); block++) {
        uint64_t block_bytes = bpsr_op_block_bytes(op, op->in_counts, block);
        size_t bytes = stretch_bytes(steps, block_bytes, step);
        bool is_own =
            steps->form == BPSR_STEPS_SLICED ? block == steps->table->rank : is_only_receiver(op);
        /* A whole stretch goes by a tray only between two. */
        uint32_t receiver = steps->form == BPSR_STEPS_SLICED ? block : steps->table->rank == 0;
        if (bytes > 0 && !is_own)
            memcpy(stretch_to(steps, receiver), op->in + offset, bytes);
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

/* For the block of out at offset, which that member sends. Gives its size. */
static uint64_t take_block(const struct bpsr_steps *steps, uint32_t step, uint32_t member,
                           uint64_t offset) {
    const struct bpsr_op *op = steps->op;
    uint64_t block_bytes = bpsr_op_block_bytes(op, op->out_counts, member);
    size_t bytes = stretch_bytes(steps, block_bytes, step);
    if (bytes == 0)
        return block_bytes;
    uint8_t *to = op->out + offset + (uint64_t)step * steps->stride_bytes;
    const uint8_t *from =
        member == steps->table->rank ? own_stretch(steps, step) : stretch_from(steps, member);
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
            sum(steps, op->out + (uint64_t)step * steps->stride_bytes, own_stretch(steps, step), 0,
                bytes);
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
    steps->table->state->step++;
    steps->table->state->are_slices_swapped ^= steps->cell_offset == 0;
}

/* ---- Planning ---- */

static uint64_t parts_of(uint64_t bytes, uint64_t part_bytes) {
    return bytes <= part_bytes ? 1 : (bytes - 1) / part_bytes + 1;
}

void bpsr_steps_plan(struct bpsr_steps *steps, const struct bpsr_op *op,
                     const struct bpsr_table *table) {
    enum bpsr_collective collective = op->description.collective;
    bool is_pair = table->size == 2;
    *steps = (struct bpsr_steps){op, table, BPSR_STEPS_WHOLE, 1, BPSR_CELL_BYTES, 0};
    if (collective == BPSR_COLLECTIVE_REDUCE_SCATTER || collective == BPSR_COLLECTIVE_SCATTER ||
        collective == BPSR_COLLECTIVE_ALL_TO_ALL) {
        steps->form = BPSR_STEPS_SLICED;
        steps->stride_bytes = (size_t)bpsr_min((int64_t)slice_bytes(table), BPSR_CELL_BYTES);
    } else if (op->bytes <= BPSR_FEW_BYTES && collective != BPSR_COLLECTIVE_GATHER) {
        steps->cell_offset = offsetof(struct bpsr_cell, few);
    } else if (op->description.rule != 0 &&
               op->bytes > (is_pair ? MOST_UNSHARED_PAIR_BYTES : MOST_UNSHARED_BYTES)) {
        uint64_t even_bytes = parts_of(op->bytes, (uint64_t)table->size * LINE_BYTES) * LINE_BYTES;
        steps->form = BPSR_STEPS_SHARED;
        steps->stride_bytes =
            (size_t)bpsr_min(bpsr_min((int64_t)even_bytes, MOST_SHARED_STRIDE_BYTES),
                             (int64_t)slice_bytes(table) / 2);
        steps->count = (uint32_t)parts_of(op->bytes, steps->stride_bytes * table->size) + 1;
        return;
    } else if (!is_pair) {
        steps->cell_offset = offsetof(struct bpsr_cell, data);
    }
    for (uint32_t block = 0; block < input_blocks(steps); block++) {
        uint64_t count =
            parts_of(bpsr_op_block_bytes(op, op->in_counts, block), steps->stride_bytes);
        steps->count = (uint32_t)bpsr_max(steps->count, (int64_t)count);
    }
}
