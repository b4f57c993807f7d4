#include "worker/call/transfer.h"

typedef bool take_fn(struct bpsr_op *op, const struct bpsr_transfer *transfer);

static struct bpsr_leaning lean(const struct bpsr_op *op, int way, uint32_t rank) {
    return (struct bpsr_leaning){way,
                                 op->context->roster.machine_of[bpsr_job_rank_of(op->group, rank)]};
}

/* For an operation that moves no blocks. */
static struct bpsr_transfer whole(const struct bpsr_op *op) {
    struct bpsr_transfer transfer = {
        .id = op->id, .partner = BPSR_NO_NODE, .in = op->in, .out = op->out, .bytes = op->bytes};
    enum bpsr_collective collective = op->description.collective;
    if (op->matching == BPSR_MATCH_SEND || op->matching == BPSR_MATCH_RECEIVE) {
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
        transfer.partner = op->context->roster.node;
    }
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
            .bytes = bpsr_op_block_bytes(op, gathering ? op->out_counts : op->in_counts, rank)};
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

static bool take_pair(struct bpsr_op *op, take_fn *take, uint32_t from, uint32_t to,
                      uint64_t offset, uint64_t bytes) {
    bool sending = from == bpsr_op_rank(op);
    return bytes == 0 || take(op, &(struct bpsr_transfer){
                                      .id = bpsr_op_pair_id(op, from, to),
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
        struct bpsr_exchange exchange = bpsr_op_exchange_with(op, rank);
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

bool bpsr_op_find_home(struct bpsr_op *op, struct bpsr_transfer *home) {
    const struct bpsr_context *context = op->context;
    if (op->description.collective == BPSR_COLLECTIVE_UPDATE_WEIGHTS ||
        bpsr_collective_is_on_state(op->description.collective))
        return false;
    bool merges =
        context->sums_locally && !context->locale->is_whole && bpsr_op_group_locale(op)->is_shared;
    *home = whole(op);
    home->route = BPSR_ROUTE_HOME;
    home->leaning = (struct bpsr_leaning){BPSR_LEAN_NOWHERE, 0};
    if (bpsr_op_pairs_blocks(op))
        op->balance = bpsr_op_balance(op);
    if (op->bytes > (merges ? BPSR_LARGEST_UNMERGED_BYTES : BPSR_UNSPLIT_BYTES) ||
        op->bytes > context->partition_bytes || bpsr_op_shares_blocks(op) ||
        bpsr_op_pairs_blocks(op) || op->anchor.record_count > 0 ||
        op->description.memory != BPSR_MEMORY_HOST)
        home->bytes = 0;
    return true;
}

bool bpsr_op_each_transfer(struct bpsr_op *op, take_fn *take) {
    if (bpsr_op_shares_blocks(op) || bpsr_op_pairs_blocks(op))
        return (bpsr_op_shares_blocks(op) ? take_shared_blocks : take_paired_blocks)(op, take);
    struct bpsr_transfer transfer = whole(op);
    return transfer.bytes == 0 || take(op, &transfer);
}
