/* The sizes of an operation's blocks, and who sends them to whom. Any thread. */
#ifndef BPSR_WORKER_EXCHANGE_H
#define BPSR_WORKER_EXCHANGE_H

#include "worker/objects/op.h"

/* An all-gather or a reduce-scatter; and a gather, a scatter or an all-to-all. */
static inline bool bpsr_op_shares_blocks(const struct bpsr_op *op) {
    return op->description.collective == BPSR_COLLECTIVE_ALL_GATHER ||
           op->description.collective == BPSR_COLLECTIVE_REDUCE_SCATTER;
}

static inline bool bpsr_op_pairs_blocks(const struct bpsr_op *op) {
    return op->description.collective == BPSR_COLLECTIVE_GATHER ||
           op->description.collective == BPSR_COLLECTIVE_SCATTER ||
           op->description.collective == BPSR_COLLECTIVE_ALL_TO_ALL;
}

/* counts are the operation's, of in or of out. */
static inline uint64_t bpsr_op_block_bytes(const struct bpsr_op *op, const uint64_t *counts,
                                           uint32_t rank) {
    return (counts != NULL ? counts[rank] : op->count) * bpsr_type_size(op->description.type);
}

/* The rest are for one that pairs blocks. */

struct bpsr_exchange {
    uint64_t sent_bytes, received_bytes;
};

struct bpsr_exchange bpsr_op_exchange_with(const struct bpsr_op *op, uint32_t rank);

struct bpsr_id bpsr_op_pair_id(const struct bpsr_op *op, uint32_t from, uint32_t to);

/* No rank knows every pair's size. So each adds a hash of what it sends and subtracts one of what
 * it expects, and the ranks' balances add up to 0 only if all pairs agree. */
uint64_t bpsr_op_balance(const struct bpsr_op *op);

#endif
