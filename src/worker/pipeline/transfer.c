#include "worker/pipeline/transfer.h"

#include "worker/job.h"

typedef bool take_fn(struct bpsr_op *op, const struct bpsr_transfer *transfer);

static struct bpsr_leaning lean(const struct bpsr_op *op, int way, uint32_t rank) {
    return (struct bpsr_leaning){way,
                                 op->job->roster.machine_of[bpsr_job_rank_of(op->group, rank)]};
}

static uint64_t block_bytes(const struct bpsr_op *op, const uint64_t *counts, uint32_t rank) {
    return (counts != NULL ? counts[rank] : op->count) * bpsr_type_size(op->description.type);
}

/* The whole tensor, in the transfer that has the home. Operations in blocks leave that empty. */
static struct bpsr_transfer whole(const struct bpsr_op *op) {
    struct bpsr_transfer transfer = {.id = op->id, .has_home = true, .partner = BPSR_NO_NODE};
    enum bpsr_collective collective = op->description.collective;
    if (op->matching == BPSR_MATCH_JOIN) {
        transfer.route = BPSR_ROUTE_EVERY_LANE;
    } else if (op->matching != BPSR_MATCH_COLLECTIVE) {
        transfer.partner = bpsr_job_rank_of(op->group, op->peer);
        transfer.leaning =
            lean(op, BPSR_LEAN_ONTO,
                 op->matching == BPSR_MATCH_SEND ? (uint32_t)op->peer : bpsr_op_rank(op));
    } else if (collective == BPSR_COLLECTIVE_BROADCAST || collective == BPSR_COLLECTIVE_REDUCE) {
        /* A root's link is full with the tensor itself, so it sums no share. */
        transfer.leaning = lean(op, BPSR_LEAN_AWAY, op->description.root);
        transfer.shape =
            collective == BPSR_COLLECTIVE_BROADCAST ? BPSR_ONE_TO_ALL : BPSR_ALL_TO_ONE;
        transfer.pivot = bpsr_job_rank_of(op->group, op->description.root);
    } else if (collective == BPSR_COLLECTIVE_UPDATE_WEIGHTS) {
        transfer.has_home = false;
        transfer.partner = op->job->roster.node;
    } else if (op->awaits_home && op->has_agreed) {
        transfer = bpsr_transfer_without_home(transfer);
    } else if (op->awaits_home || (collective != BPSR_COLLECTIVE_PUSH_PULL &&
                                   collective != BPSR_COLLECTIVE_SHARE_WEIGHTS)) {
        return transfer;
    }
    transfer.bytes = op->bytes;
    transfer.in = op->in;
    transfer.out = op->out;
    return transfer;
}

static bool take_copy(struct bpsr_op *op, take_fn *take, const uint8_t *in, uint8_t *out,
                      uint64_t bytes) {
    return in == out ||
           take(op, &(struct bpsr_transfer){
                        .route = BPSR_ROUTE_COPY, .in = in, .out = out, .bytes = bytes});
}

/* All-gather and reduce-scatter: the whole group shares each rank's block. It is summed on that
 * rank's machine, where it either starts or ends. */
static bool take_shared_blocks(struct bpsr_op *op, take_fn *take) {
    bool gathering = op->description.collective == BPSR_COLLECTIVE_ALL_GATHER;
    uint64_t offset = 0;
    for (uint32_t rank = 0; rank < bpsr_op_size(op); rank++) {
        struct bpsr_transfer transfer = {
            .id = bpsr_id_with_number(op->id, rank),
            .partner = BPSR_NO_NODE,
            .leaning = lean(op, BPSR_LEAN_ONTO, rank),
            .shape = gathering ? BPSR_ONE_TO_ALL : BPSR_ALL_TO_ONE,
            .pivot = bpsr_job_rank_of(op->group, rank),
            .bytes = block_bytes(op, gathering ? op->out_counts : op->in_counts, rank)};
        if (transfer.bytes == 0)
            continue;
        if (op->anchor.record_count > 0)
            transfer.block_count = transfer.bytes / bpsr_type_size(op->description.type);
        bool own = rank == bpsr_op_rank(op);
        if (gathering) {
            transfer.in = own ? op->in : NULL;
            transfer.out = own ? NULL : op->out + offset;
        } else {
            transfer.in = op->in + offset;
            transfer.out = own ? op->out : NULL;
        }
        if (!take(op, &transfer) ||
            (gathering && own && !take_copy(op, take, op->in, op->out + offset, transfer.bytes)))
            return false;
        offset += transfer.bytes;
    }
    return true;
}

/* What this rank sends to another, and gets from it, in a gather, a scatter or an all-to-all. */
struct exchange {
    uint64_t sent_bytes, received_bytes;
};

static struct exchange exchange_with(const struct bpsr_op *op, uint32_t rank) {
    uint32_t root = op->description.root, self = bpsr_op_rank(op);
    bool sends = true, receives = true;
    if (op->description.collective == BPSR_COLLECTIVE_GATHER) {
        sends = rank == root;
        receives = self == root;
    } else if (op->description.collective == BPSR_COLLECTIVE_SCATTER) {
        sends = self == root;
        receives = rank == root;
    }
    return (struct exchange){sends ? block_bytes(op, op->in_counts, rank) : 0,
                             receives ? block_bytes(op, op->out_counts, rank) : 0};
}

static struct bpsr_id pair_id(const struct bpsr_op *op, uint32_t from, uint32_t to) {
    return bpsr_id_with_number(op->id, (uint64_t)(from + 1) << 32 | to);
}

/* No rank knows every pair's size. So each adds a hash of what it sends and subtracts one of what
 * it expects, and the home sees 0 only if all pairs agree. */
static uint64_t balance_of(const struct bpsr_op *op) {
    uint32_t self = bpsr_op_rank(op);
    uint64_t balance = 0;
    for (uint32_t rank = 0; rank < bpsr_op_size(op); rank++) {
        struct exchange exchange = exchange_with(op, rank);
        if (exchange.sent_bytes > 0)
            balance += bpsr_id_with_number(pair_id(op, self, rank), exchange.sent_bytes).low;
        if (exchange.received_bytes > 0)
            balance -= bpsr_id_with_number(pair_id(op, rank, self), exchange.received_bytes).low;
    }
    return balance;
}

static bool take_pair(struct bpsr_op *op, take_fn *take, uint32_t from, uint32_t to,
                      uint64_t offset, uint64_t bytes) {
    bool sending = from == bpsr_op_rank(op);
    return bytes == 0 || take(op, &(struct bpsr_transfer){
                                      .id = pair_id(op, from, to),
                                      .partner = bpsr_job_rank_of(op->group, sending ? to : from),
                                      .leaning = lean(op, BPSR_LEAN_ONTO, to),
                                      .in = sending ? op->in + offset : NULL,
                                      .out = sending ? NULL : op->out + offset,
                                      .bytes = bytes});
}

static bool take_paired_blocks(struct bpsr_op *op, take_fn *take) {
    uint32_t self = bpsr_op_rank(op);
    uint64_t in_offset = 0, out_offset = 0;
    bool taken = true;
    for (uint32_t rank = 0; taken && rank < bpsr_op_size(op); rank++) {
        struct exchange exchange = exchange_with(op, rank);
        if (rank != self)
            taken = take_pair(op, take, self, rank, in_offset, exchange.sent_bytes) &&
                    take_pair(op, take, rank, self, out_offset, exchange.received_bytes);
        else if (exchange.sent_bytes > 0)
            taken =
                take_copy(op, take, op->in + in_offset, op->out + out_offset, exchange.sent_bytes);
        in_offset += exchange.sent_bytes;
        out_offset += exchange.received_bytes;
    }
    return taken;
}

bool bpsr_op_each_transfer(struct bpsr_op *op, take_fn *take) {
    struct bpsr_transfer first = whole(op);
    switch (op->description.collective) {
    case BPSR_COLLECTIVE_ALL_GATHER:
    case BPSR_COLLECTIVE_REDUCE_SCATTER:
        return take(op, &first) && take_shared_blocks(op, take);
    case BPSR_COLLECTIVE_GATHER:
    case BPSR_COLLECTIVE_SCATTER:
    case BPSR_COLLECTIVE_ALL_TO_ALL:
        op->balance = balance_of(op);
        return take(op, &first) && take_paired_blocks(op, take);
    default:
        return take(op, &first);
    }
}
