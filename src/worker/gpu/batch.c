#include "worker/gpu/batch.h"

#include "worker/gpu/staging.h"

#define SHARD_ALIGNMENT 256

/* An NCCL kernel spins until its peers' have started. So each call follows a turn, which all ranks
 * of the machine take only when they are ready for it, and which puts their calls in one order. */
enum step {
    PERMIT,
    TURN_TO_SUM,
    SUM,
    TO_HOST,
    EXCHANGE,
    TO_DEVICE,
    TURN_TO_SPREAD,
    SPREAD,
    END,
};

static struct bpsr_op *op_of(const struct bpsr_batch *batch) {
    return batch->flow->passage->op;
}

static bool sums(const struct bpsr_flow *flow) {
    return flow->way == BPSR_FLOW_CARRIED && flow->transfer.shape != BPSR_ONE_TO_ALL;
}

static bool spreads(const struct bpsr_flow *flow) {
    return flow->way == BPSR_FLOW_CARRIED && flow->transfer.shape != BPSR_ALL_TO_ONE;
}

/* ---- Shards ---- */

struct shard {
    uint32_t next;   /* The number of the one after it. */
    uint64_t offset; /* In the transfer. */
    size_t bytes;
    uint32_t carrier;  /* A place in the clique. */
    bool is_own;       /* This rank takes it through the host, */
    size_t own_offset; /* at this place in its share of the pinned memory. */
};

/* The member that carries every shard, or -1 if they take turns. */
static int32_t sole_carrier(const struct bpsr_flow *flow) {
    if (flow->passage->op->has_one_carrier)
        return 0;
    return flow->transfer.shape != BPSR_ALL_TO_ALL
               ? bpsr_clique_place_of(flow->passage->clique, flow->transfer.pivot)
               : -1;
}

/* Steps a zeroed shard through those that aren't empty. */
static bool next_shard(const struct bpsr_batch *batch, struct shard *shard) {
    const struct bpsr_flow *flow = batch->flow;
    const struct bpsr_clique *clique = flow->passage->clique;
    uint32_t number = shard->next == 0 && batch->shard_bytes == 0 ? flow->shard_count : shard->next;
    if (number > flow->shard_count)
        return false;
    bool is_rest = number == flow->shard_count;
    const struct bpsr_op *op = op_of(batch);
    uint64_t rest_turn =
        op->anchor.record_count > 0 ? bpsr_op_first_turn(op) : flow->transfer.id.high;
    uint64_t turn = is_rest ? rest_turn : number;
    shard->own_offset += shard->is_own ? shard->bytes : 0;
    shard->next = number + 1;
    shard->offset = batch->offset + number * batch->shard_bytes;
    shard->bytes = is_rest ? batch->bytes - number * batch->shard_bytes : batch->shard_bytes;
    shard->is_own = true;
    if (flow->way == BPSR_FLOW_CARRIED) {
        int32_t sole = sole_carrier(flow);
        shard->carrier = sole >= 0 ? (uint32_t)sole : (uint32_t)(turn % clique->size);
        shard->is_own = shard->carrier == clique->own_place;
    }
    return shard->bytes > 0;
}

#define EACH_SHARD(shard, batch) for (struct shard shard = {0}; next_shard(batch, &(shard));)

/* Whether each rank carries one of the equal shards, as a reduce-scatter and an all-gather need. */
static bool is_dealt_evenly(const struct bpsr_batch *batch, const struct shard *shard) {
    const struct bpsr_flow *flow = batch->flow;
    return flow->way == BPSR_FLOW_CARRIED && shard->next <= flow->shard_count &&
           flow->shard_count == flow->passage->clique->size && sole_carrier(flow) < 0;
}

static uint8_t *pinned_of(const struct bpsr_batch *batch, const struct shard *shard) {
    uint8_t *pinned = bpsr_staging_of(op_of(batch))->lender.pinning.memory;
    return pinned + batch->staged_offset + shard->own_offset;
}

static uint8_t *scratch_of(const struct bpsr_batch *batch, const struct shard *shard) {
    return bpsr_staging_of(op_of(batch))->cliques.scratch + batch->staged_offset +
           shard->own_offset;
}

/* ---- What the GPU does in each step ---- */

static void command(struct bpsr_batch *batch, enum bpsr_gpu_verb verb, const void *from, void *to,
                    size_t bytes, uint32_t place) {
    struct bpsr_counters *counters = &op_of(batch)->context->core->counters;
    struct bpsr_gpu_command *next = &batch->commands[batch->work.command_count];
    if (verb == BPSR_GPU_COPY_TO_HOST || verb == BPSR_GPU_COPY_TO_DEVICE) {
        counters->staged_bytes += bytes;
        if (next > batch->commands && (const uint8_t *)next[-1].from + next[-1].bytes == from &&
            (uint8_t *)next[-1].to + next[-1].bytes == to) {
            next[-1].bytes += bytes;
            return;
        }
    }
    *next = (struct bpsr_gpu_command){verb, place, from, to, bytes};
    batch->work.command_count++;
}

/* A root broadcasts in place, and so leaves its input as it is. */
static uint8_t *broadcast_buffer(const struct bpsr_transfer *transfer) {
    return transfer->out != NULL ? transfer->out : (uint8_t *)transfer->in;
}

struct bpsr_gpu_command bpsr_flow_command(const struct bpsr_flow *flow, uint64_t offset,
                                          size_t bytes) {
    const struct bpsr_transfer *transfer = &flow->transfer;
    const uint8_t *in = transfer->in != NULL ? transfer->in + offset : NULL;
    uint8_t *out = transfer->out != NULL ? transfer->out + offset : NULL;
    bool is_pair = transfer->partner != BPSR_NO_NODE;
    if (!is_pair && transfer->shape == BPSR_ALL_TO_ALL)
        return (struct bpsr_gpu_command){BPSR_GPU_ALL_REDUCE, 0, in, out, bytes};
    uint32_t place = (uint32_t)bpsr_clique_place_of(flow->passage->clique,
                                                    is_pair ? transfer->partner : transfer->pivot);
    if (is_pair)
        return (struct bpsr_gpu_command){in != NULL ? BPSR_GPU_SEND : BPSR_GPU_RECEIVE, place, in,
                                         out, bytes};
    if (transfer->shape == BPSR_ALL_TO_ONE)
        return (struct bpsr_gpu_command){BPSR_GPU_REDUCE, place, in, out, bytes};
    uint8_t *buffer = broadcast_buffer(transfer) + offset;
    return (struct bpsr_gpu_command){BPSR_GPU_BROADCAST, place, buffer, buffer, bytes};
}

/* For a batch that never leaves the machine's GPUs. */
static void command_whole(struct bpsr_batch *batch) {
    const struct bpsr_transfer *transfer = &batch->flow->transfer;
    if (batch->flow->way == BPSR_FLOW_NCCL)
        batch->commands[batch->work.command_count++] =
            bpsr_flow_command(batch->flow, batch->offset, batch->bytes);
    else if (transfer->in != NULL && transfer->out != NULL && transfer->in != transfer->out)
        command(batch, BPSR_GPU_COPY_WITHIN, transfer->in + batch->offset,
                transfer->out + batch->offset, batch->bytes, 0);
}

static void command_shard(struct bpsr_batch *batch, const struct shard *shard) {
    const struct bpsr_flow *flow = batch->flow;
    const uint8_t *in = flow->transfer.in;
    uint8_t *out = flow->transfer.out;
    bool is_even = is_dealt_evenly(batch, shard);
    if (batch->step == SUM && !is_even)
        command(batch, BPSR_GPU_REDUCE, in + shard->offset,
                shard->is_own ? scratch_of(batch, shard) : NULL, shard->bytes, shard->carrier);
    else if (batch->step == SPREAD && !is_even)
        command(batch, BPSR_GPU_BROADCAST, broadcast_buffer(&flow->transfer) + shard->offset,
                broadcast_buffer(&flow->transfer) + shard->offset, shard->bytes, shard->carrier);
    else if (!shard->is_own)
        return;
    else if (batch->step == SUM)
        command(batch, BPSR_GPU_REDUCE_SCATTER, in + batch->offset, scratch_of(batch, shard),
                shard->bytes, 0);
    else if (batch->step == SPREAD)
        command(batch, BPSR_GPU_ALL_GATHER, out + shard->offset, out + batch->offset, shard->bytes,
                0);
    else if (batch->step == TO_HOST && in != NULL)
        command(batch, BPSR_GPU_COPY_TO_HOST,
                sums(flow) ? scratch_of(batch, shard) : in + shard->offset, pinned_of(batch, shard),
                shard->bytes, 0);
    else if (batch->step == TO_DEVICE && out != NULL)
        command(batch, BPSR_GPU_COPY_TO_DEVICE, pinned_of(batch, shard), out + shard->offset,
                shard->bytes, 0);
}

/* ---- Steps ---- */

static void advance(struct bpsr_batch *batch);

static void errand_ended(struct bpsr_errand *errand) {
    struct bpsr_batch *batch = BPSR_CONTAINER(errand, struct bpsr_batch, errand);
    if (bpsr_passage_errand_went_well(batch->flow->passage, errand))
        advance(batch);
    else
        bpsr_lender_end(batch);
}

/* As BytePS calls them. */
static const char *name_of_step(const struct bpsr_batch *batch) {
    static const char *const names[END] = {
        [SUM] = "REDUCE", [TO_HOST] = "COPYD2H", [TO_DEVICE] = "COPYH2D", [SPREAD] = "BROADCAST"};
    if (batch->flow->way == BPSR_FLOW_COPIED)
        return "COPY";
    return batch->flow->way == BPSR_FLOW_NCCL ? "REDUCE" : names[batch->step];
}

static void work_ended(struct bpsr_mail *mail) {
    struct bpsr_batch *batch = BPSR_CONTAINER(mail, struct bpsr_batch, work.mail);
    struct bpsr_op *op = op_of(batch);
    bpsr_journal_trace(&op->calls->journal, op, name_of_step(batch), batch->number, batch->begun_ns,
                       op->context->core->now_ns);
    if (bpsr_passage_work_went_well(batch->flow->passage, batch->work.fault))
        advance(batch);
    else
        bpsr_lender_end(batch);
}

static struct bpsr_id id_of(const struct bpsr_batch *batch, uint32_t shard) {
    return bpsr_id_with_number(bpsr_id_with_number(batch->flow->transfer.id, batch->offset),
                               (uint64_t)shard << 8 | batch->step);
}

void bpsr_batch_meet(struct bpsr_batch *batch, enum bpsr_route route,
                     void (*done)(struct bpsr_errand *errand)) {
    bpsr_errand_prepare(&batch->errand, op_of(batch), done);
    bpsr_errand_add(&batch->errand,
                    (struct bpsr_transfer){.route = route,
                                           .id = id_of(batch, 0),
                                           .partner = batch->flow->transfer.partner});
    bpsr_errand_start(&batch->errand);
}

/* To a server, a shard that NCCL has summed looks like one that a relay has. */
static void exchange(struct bpsr_batch *batch) {
    const struct bpsr_flow *flow = batch->flow;
    bpsr_errand_prepare(&batch->errand, op_of(batch), errand_ended);
    EACH_SHARD(shard, batch) {
        struct bpsr_transfer transfer = flow->transfer;
        if (!shard.is_own)
            continue;
        uint8_t *pinned = pinned_of(batch, &shard);
        transfer.route =
            flow->way == BPSR_FLOW_CARRIED ? BPSR_ROUTE_FOR_MACHINE : BPSR_ROUTE_PLACED;
        transfer.id = id_of(batch, shard.next);
        transfer.in = transfer.in != NULL ? pinned : NULL;
        transfer.out = transfer.out != NULL ? pinned : NULL;
        transfer.bytes = shard.bytes;
        transfer.offset = shard.offset;
        bpsr_errand_add(&batch->errand, transfer);
    }
    bpsr_errand_start(&batch->errand);
}

/* False if the GPU has nothing to do in this step. */
static bool start_work(struct bpsr_batch *batch) {
    const struct bpsr_op *op = op_of(batch);
    const struct bpsr_flow *flow = batch->flow;
    const struct bpsr_clique *clique = flow->passage->clique;
    batch->work =
        (struct bpsr_gpu_work){.kind = BPSR_GPU_RUN,
                               .communicator = clique != NULL ? clique->communicator : NULL,
                               .commands = batch->commands,
                               .type = op->description.type,
                               .rule = op->description.rule,
                               .makes_partial = flow->way == BPSR_FLOW_CARRIED};
    if (flow->way == BPSR_FLOW_COPIED || flow->way == BPSR_FLOW_NCCL) {
        command_whole(batch);
    } else {
        EACH_SHARD(shard, batch) {
            command_shard(batch, &shard);
        }
    }
    batch->begun_ns = op->context->core->now_ns;
    if (batch->work.command_count > 0)
        bpsr_gpu_start(bpsr_staging_of(op)->gpu, &batch->work, work_ended);
    return batch->work.command_count > 0;
}

/* False if the batch has no such step. */
static bool start_step(struct bpsr_batch *batch) {
    const struct bpsr_flow *flow = batch->flow;
    switch (batch->step) {
    case TURN_TO_SUM:
    case SUM:
        if (!sums(flow))
            return false;
        break;
    case TURN_TO_SPREAD:
        bpsr_lender_take_back(batch);
        /* Falls through. */
    case SPREAD:
        if (!spreads(flow))
            return false;
        break;
    case EXCHANGE:
        exchange(batch);
        return true;
    case END:
        bpsr_lender_end(batch);
        return true;
    default:
        break;
    }
    if (batch->step != TURN_TO_SUM && batch->step != TURN_TO_SPREAD)
        return start_work(batch);
    bpsr_batch_meet(batch, BPSR_ROUTE_MACHINE_ORDER, errand_ended);
    return true;
}

static void advance(struct bpsr_batch *batch) {
    do
        batch->step++;
    while (!start_step(batch));
}

void bpsr_batch_move(struct bpsr_batch *batch) {
    const struct bpsr_flow *flow = batch->flow;
    if (flow->way == BPSR_FLOW_NCCL || flow->way == BPSR_FLOW_CARRIED)
        op_of(batch)->context->core->counters.nccl_bytes += batch->bytes;
    if (flow->way == BPSR_FLOW_COPIED || flow->way == BPSR_FLOW_NCCL) {
        batch->step = END - 1;
        if (start_work(batch))
            return;
    }
    advance(batch);
}

/* ---- Cutting ---- */

static size_t size_of(const struct bpsr_flow *flow) {
    return sizeof(struct bpsr_batch) + (flow->shard_count + 1) * sizeof(struct bpsr_gpu_command);
}

struct bpsr_batch *bpsr_batch_cut(struct bpsr_flow *flow) {
    struct bpsr_batch *batch =
        bpsr_pool_get(&flow->passage->op->context->core->pool, size_of(flow));
    if (batch == NULL)
        return NULL;
    uint64_t rest = flow->transfer.bytes - flow->offset;
    *batch = (struct bpsr_batch){.flow = flow,
                                 .offset = flow->offset,
                                 .bytes = rest < flow->batch_bytes ? rest : flow->batch_bytes};
    const struct bpsr_anchor *anchor = &op_of(batch)->anchor;
    uint64_t alignment = anchor->record_count > 0 ? anchor->tensor_record_bytes : SHARD_ALIGNMENT;
    if (flow->shard_count > 1 && batch->bytes > flow->unsplit_bytes)
        batch->shard_bytes = batch->bytes / flow->shard_count / alignment * alignment;
    EACH_SHARD(shard, batch) {
        batch->staged_bytes += shard.is_own ? shard.bytes : 0;
    }
    batch->number = op_of(batch)->partitions_numbered++;
    bpsr_list_init(&batch->in_lender);
    flow->offset += batch->bytes;
    return batch;
}

void bpsr_batch_free(struct bpsr_batch *batch) {
    bpsr_pool_put(&op_of(batch)->context->core->pool, batch, size_of(batch->flow));
}
