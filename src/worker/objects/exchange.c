#include "worker/objects/exchange.h"

struct bpsr_exchange bpsr_op_exchange_with(const struct bpsr_op *op, uint32_t rank) {
    uint32_t root = op->description.root, self = bpsr_op_rank(op);
    bool sends = true, receives = true;
    if (op->description.collective == BPSR_COLLECTIVE_GATHER) {
        sends = rank == root;
        receives = self == root;
    } else if (op->description.collective == BPSR_COLLECTIVE_SCATTER) {
        sends = self == root;
        receives = rank == root;
    }
    return (struct bpsr_exchange){sends ? bpsr_op_block_bytes(op, op->in_counts, rank) : 0,
                                  receives ? bpsr_op_block_bytes(op, op->out_counts, rank) : 0};
}

struct bpsr_id bpsr_op_pair_id(const struct bpsr_op *op, uint32_t from, uint32_t to) {
    return bpsr_id_with_number(op->id, (uint64_t)(from + 1) << 32 | to);
}

uint64_t bpsr_op_balance(const struct bpsr_op *op) {
    uint32_t self = bpsr_op_rank(op);
    uint64_t balance = 0;
    for (uint32_t rank = 0; rank < bpsr_op_size(op); rank++) {
        struct bpsr_exchange exchange = bpsr_op_exchange_with(op, rank);
        if (exchange.sent_bytes > 0)
            balance +=
                bpsr_id_with_number(bpsr_op_pair_id(op, self, rank), exchange.sent_bytes).low;
        if (exchange.received_bytes > 0)
            balance -=
                bpsr_id_with_number(bpsr_op_pair_id(op, rank, self), exchange.received_bytes).low;
    }
    return balance;
}
