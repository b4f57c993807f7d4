#include "worker/call/route.h"

#include "worker/call/coding.h"
#include "worker/call/state.h"

enum {
    SMALLEST_LOCAL_PARTITION_BYTES = 64 * 1024
};

typedef bool take_fn(const struct bpsr_partition *partition);

static uint32_t at_most(uint64_t rest, uint64_t most) {
    return (uint32_t)(rest < most ? rest : most);
}

/* ---- Members ---- */

static struct bpsr_place place_in_pair(const struct bpsr_roster *roster, uint32_t partner) {
    uint32_t ours = roster->machine_of[roster->node], theirs = roster->machine_of[partner];
    return (struct bpsr_place){ours != theirs ? ours > theirs : roster->node > partner,
                               partner == roster->node ? 1 : 2};
}

/* Turns go round the members first, and then round each one's cores. A slot is thus always at a
 * member's server, which can go as soon as its own rank has. */
static uint32_t lane_in_turn(const struct bpsr_partition *partition, uint64_t turn) {
    const struct bpsr_context *context = partition->op->context;
    const struct bpsr_locale *locale = bpsr_op_locale(partition->op);
    bool is_pair = partition->partner != BPSR_NO_NODE;
    uint32_t count = is_pair ? 2 : locale->local.part_count,
             local_index = context->local_ranks.own_index;
    if (!is_pair)
        local_index = locale->local_indices[turn % count];
    else if (turn % count != partition->visit.place.part)
        local_index = (uint32_t)bpsr_local_index_of(&context->local_ranks, partition->partner);
    return local_index * context->local_lanes + (uint32_t)(turn / count % context->local_lanes);
}

/* Calls that differ never meet outside their home. */
static struct bpsr_id id_of_data(const struct bpsr_op *op, const struct bpsr_transfer *transfer) {
    struct bpsr_id words[sizeof op->description / sizeof(struct bpsr_id)];
    struct bpsr_id id = bpsr_id_with_number(transfer->id, transfer->bytes);
    memcpy(words, &op->description, sizeof words);
    for (size_t i = 0; i < BPSR_COUNT(words); i++)
        id = bpsr_id_with_id(id, words[i]);
    return bpsr_id_with_number(id, bpsr_op_locale(op)->excused);
}

/* ---- Cutting ---- */

static void set_range(struct bpsr_partition *partition, const struct bpsr_transfer *transfer,
                      uint64_t offset, uint64_t most) {
    partition->bytes = at_most(transfer->bytes - offset, most);
    partition->in = transfer->in != NULL && partition->bytes > 0 ? transfer->in + offset : NULL;
    partition->out = transfer->out != NULL && partition->bytes > 0 ? transfer->out + offset : NULL;
    partition->id.low += partition->bytes > 0 && !bpsr_partition_is_home(partition);
}

static bool cut_copy(struct bpsr_partition *partition, const struct bpsr_transfer *transfer,
                     take_fn *take) {
    if (transfer->in == NULL || transfer->out == NULL || transfer->in == transfer->out)
        return true;
    partition->stage = BPSR_STAGE_COPY;
    for (uint64_t offset = 0; offset < transfer->bytes; offset += partition->bytes) {
        set_range(partition, transfer, offset, BPSR_DEFAULT_PARTITION_BYTES);
        if (!take(partition))
            return false;
    }
    return true;
}

static bool cut_within_machine(struct bpsr_partition partition,
                               const struct bpsr_transfer *transfer, take_fn *take) {
    const struct bpsr_context *context = partition.op->context;
    if (transfer->partner == BPSR_NO_NODE)
        partition.visit.place = bpsr_op_locale(partition.op)->local;
    uint64_t even_bytes =
        transfer->bytes / ((uint64_t)partition.visit.place.part_count * context->local_lanes);
    uint32_t most =
        at_most((even_bytes / SMALLEST_LOCAL_PARTITION_BYTES + 1) * SMALLEST_LOCAL_PARTITION_BYTES,
                context->partition_bytes);
    partition.stage = BPSR_STAGE_WITHIN_MACHINE;
    partition.id = bpsr_id_with_number(partition.id, partition.stage);
    for (uint64_t offset = 0, turn = (uint32_t)transfer->id.high; offset < transfer->bytes;
         offset += partition.bytes) {
        set_range(&partition, transfer, offset, most);
        partition.local_lane = lane_in_turn(&partition, turn++);
        if (!take(&partition))
            return false;
    }
    return true;
}

static bool cut_placed(struct bpsr_partition *partition, const struct bpsr_transfer *transfer,
                       take_fn *take) {
    const struct bpsr_op *op = partition->op;
    const struct bpsr_context *context = op->context;
    bool is_one_of_many =
        transfer->partner != BPSR_NO_NODE && op->matching == BPSR_MATCH_COLLECTIVE;
    struct bpsr_cut cut =
        bpsr_cut_bytes(transfer->id, transfer->bytes,
                       is_one_of_many ? transfer->bytes * bpsr_op_size(op) : op->bytes,
                       context->roster.machine_count, context->partition_bytes);
    for (uint64_t index = 0; index < cut.count; index++) {
        set_range(partition, transfer, index * cut.unit, cut.unit);
        partition->virtual_lane.position = bpsr_cut_position(&cut, index);
        if (!take(partition))
            return false;
    }
    return true;
}

/* Members take turns to carry, unless the data ends at one of them. A record always has the same
 * carrier, which therefore keeps its residual. */
static void choose_carrier(struct bpsr_partition *partition, const struct bpsr_transfer *transfer,
                           uint64_t turn) {
    const struct bpsr_op *op = partition->op;
    const struct bpsr_local_ranks *local_ranks = &op->context->local_ranks;
    const struct bpsr_locale *locale = bpsr_op_locale(op);
    int32_t carrier =
        transfer->shape == BPSR_ALL_TO_ONE ? bpsr_local_index_of(local_ranks, transfer->pivot) : -1;
    if (carrier < 0)
        carrier = locale->local_indices[op->has_one_carrier ? 0 : turn % locale->local.part_count];
    partition->records.is_carrier = carrier == (int32_t)local_ranks->own_index;
    partition->local_lane = lane_in_turn(partition, turn);
    if (op->account != NULL && !partition->records.is_carrier)
        bpsr_state_note_carried(partition);
}

/* Each record stands for scale bytes of the transfer. */
static bool cut_records(struct bpsr_partition *partition, const struct bpsr_transfer *transfer,
                        uint32_t scale, take_fn *take) {
    const struct bpsr_op *op = partition->op;
    struct bpsr_anchor anchor = op->anchor;
    if (transfer->block_count > 0) {
        anchor.key = transfer->id;
        anchor.record_count =
            (transfer->block_count - 1) / op->description.compressor.record_elements + 1;
    }
    struct bpsr_cut cut = bpsr_cut_records(&anchor);
    uint64_t most = (uint64_t)bpsr_max(op->context->partition_bytes / scale, 1);
    partition->visit.flags |= BPSR_OPEN_ANCHORED;
    partition->records.block_count = transfer->block_count;
    partition->awaits_settling =
        op->account != NULL || bpsr_collective_is_on_state(op->description.collective);
    for (uint64_t offset = 0; offset < transfer->bytes; offset += partition->bytes) {
        uint64_t first = partition->records.first = (transfer->offset + offset) / scale;
        set_range(partition, transfer, offset,
                  (uint64_t)at_most(cut.unit - first % cut.unit, most) * scale);
        partition->virtual_lane.position = bpsr_cut_position(&cut, first / cut.unit);
        if (partition->records.is_carried)
            choose_carrier(partition, transfer, bpsr_op_first_turn(op) + first / cut.unit);
        if (!take(partition))
            return false;
    }
    return true;
}

/* ---- Ways ---- */

static bool cut_anchored(struct bpsr_partition *partition, const struct bpsr_transfer *transfer,
                         take_fn *take) {
    const struct bpsr_op *op = partition->op;
    const struct bpsr_context *context = op->context;
    const struct bpsr_locale *locale = bpsr_op_locale(op);
    bool is_coded = op->description.compressor.method != BPSR_METHOD_NONE;
    /* On a GPU, other machines may have summed with NCCL. */
    bool is_worth_it = op->bytes > BPSR_LARGEST_UNMERGED_BYTES ||
                       (op->description.memory == BPSR_MEMORY_CUDA && !locale->is_whole);
    partition->records.code = is_coded ? bpsr_coding_run : NULL;
    partition->records.stream = context->roster.node + 1;
    if (is_coded && is_worth_it && context->sums_locally && locale->is_shared) {
        partition->visit.place = locale->by_machine;
        partition->records.is_carried = transfer->route != BPSR_ROUTE_FOR_MACHINE &&
                                        locale->merges && locale->local.part_count > 1;
    }
    if (partition->records.is_carried) {
        partition->stage = BPSR_STAGE_LOCAL_SUM;
        /* A machine's draws don't depend on which of its ranks carries. */
        partition->records.stream = context->local_ranks.ranks[locale->local_indices[0]] + 1;
    }
    return cut_records(partition, transfer, op->anchor.tensor_record_bytes, take);
}

/* A machine is one member at the server. */
static bool cut_by_machine(struct bpsr_partition *partition, const struct bpsr_transfer *transfer,
                           take_fn *take) {
    const struct bpsr_context *context = partition->op->context;
    const struct bpsr_locale *locale = bpsr_op_locale(partition->op);
    partition->visit.place = locale->by_machine;
    if (transfer->route == BPSR_ROUTE_FOR_MACHINE || !locale->merges ||
        locale->local.part_count == 1)
        return cut_placed(partition, transfer, take);
    /* What starts on this machine needn't come back to it over the network. */
    if (transfer->shape == BPSR_ONE_TO_ALL &&
        bpsr_local_index_of(&context->local_ranks, transfer->pivot) >= 0)
        return cut_within_machine(*partition, transfer, take) &&
               (transfer->in == NULL || cut_placed(partition, transfer, take));
    partition->visit.machine = locale->by_machine;
    partition->visit.place = locale->local;
    return cut_placed(partition, transfer, take);
}

static bool cut_plain(struct bpsr_partition *partition, const struct bpsr_transfer *transfer,
                      take_fn *take) {
    const struct bpsr_op *op = partition->op;
    const struct bpsr_context *context = op->context;
    const struct bpsr_locale *locale = bpsr_op_locale(op);
    bool is_pair = transfer->partner != BPSR_NO_NODE;
    bool is_here = is_pair ? bpsr_local_index_of(&context->local_ranks, transfer->partner) >= 0
                           : locale->is_whole;
    if (!context->sums_locally || partition->virtual_lane.leaning.way == BPSR_LEAN_ONTO_NODE)
        return cut_placed(partition, transfer, take);
    /* In a job of one machine, the server is reached through shared memory anyway. */
    if (is_here && (transfer->bytes > BPSR_UNSPLIT_BYTES || !context->locale->is_whole))
        return is_pair || locale->local.part_count > 1
                   ? cut_within_machine(*partition, transfer, take)
                   : cut_copy(partition, transfer, take);
    if (!is_pair && !is_here && locale->is_shared &&
        bpsr_rule_has_partials(op->description.rule, op->description.type))
        return cut_by_machine(partition, transfer, take);
    return cut_placed(partition, transfer, take);
}

static bool cut_whole(struct bpsr_partition *partition, const struct bpsr_transfer *transfer,
                      take_fn *take) {
    const struct bpsr_op *op = partition->op;
    partition->visit.excused = 0;
    partition->visit.is_vote = transfer->is_vote;
    if (transfer->route == BPSR_ROUTE_HOME) {
        partition->id = op->id;
        partition->virtual_lane.position = (uint32_t)op->address.high;
        partition->visit.flags = BPSR_OPEN_HOME | (bpsr_op_agrees(op) ? BPSR_OPEN_AGREES : 0) |
                                 (op->has_one_carrier ? BPSR_OPEN_ONE_CARRIER : 0);
    } else if (transfer->route == BPSR_ROUTE_JOB_ORDER || op->context->locale->is_whole) {
        partition->awaits_settling = true;
    } else {
        partition->stage = BPSR_STAGE_WITHIN_MACHINE;
        if (transfer->partner == BPSR_NO_NODE)
            partition->visit.place = bpsr_op_locale(op)->local;
    }
    set_range(partition, transfer, 0, transfer->bytes);
    return take(partition);
}

bool bpsr_route_cut(struct bpsr_partition *blank, const struct bpsr_transfer *transfer,
                    take_fn *take) {
    const struct bpsr_op *op = blank->op;
    const struct bpsr_locale *locale = bpsr_op_locale(op);
    bool is_pinned = op->group != NULL && op->group->pin.way != BPSR_LEAN_NOWHERE;
    bool sums_machine =
        transfer->route == BPSR_ROUTE_FOR_MACHINE && transfer->shape != BPSR_ONE_TO_ALL;
    blank->stage = BPSR_STAGE_PUSH_PULL;
    blank->partner = transfer->partner;
    blank->virtual_lane.leaning = is_pinned ? op->group->pin : transfer->leaning;
    blank->visit.summands = sums_machine ? locale->local.part_count : 1;
    blank->visit.excused = locale->excused;
    blank->visit.place = transfer->partner != BPSR_NO_NODE
                             ? place_in_pair(&op->context->roster, transfer->partner)
                             : locale->by_rank;
    if (transfer->route != BPSR_ROUTE_HOME && transfer->route != BPSR_ROUTE_COPY)
        blank->id = id_of_data(op, transfer);
    switch (transfer->route) {
    case BPSR_ROUTE_COPY:
        return cut_copy(blank, transfer, take);
    case BPSR_ROUTE_RESIDUALS:
        return cut_records(blank, transfer,
                           bpsr_residual_bytes(&op->anchor, bpsr_type_size(op->description.type)),
                           take);
    case BPSR_ROUTE_PLACED:
    case BPSR_ROUTE_FOR_MACHINE:
        return (op->anchor.record_count > 0 ? cut_anchored : cut_plain)(blank, transfer, take);
    default:
        return cut_whole(blank, transfer, take);
    }
}

/* ---- Stages ---- */

/* Pieces that stand for many more bytes are shorter, or one would be a lane's whole share. */
static void aim_with_coding(struct bpsr_partition *partition) {
    const struct bpsr_anchor *anchor = &partition->op->anchor;
    struct bpsr_visit *visit = &partition->visit;
    visit->in = visit->out = NULL;
    visit->bytes =
        ((partition->bytes - 1) / anchor->tensor_record_bytes + 1) * anchor->record_bytes;
    if (anchor->tensor_record_bytes >= 8 * anchor->record_bytes)
        visit->piece_bytes /= 2;
}

static void aim_for_carrying(struct bpsr_partition *partition) {
    const struct bpsr_locale *locale = bpsr_op_locale(partition->op);
    struct bpsr_visit *visit = &partition->visit;
    bool is_carrier = partition->records.is_carrier;
    partition->by_slot.id = bpsr_id_with_number(partition->id, partition->stage);
    *visit = (struct bpsr_visit){.bytes = partition->bytes, .summands = 1, .place = locale->local};
    if (partition->stage == BPSR_STAGE_LOCAL_SUM) {
        visit->in = partition->in;
        visit->out = is_carrier ? bpsr_coding_local_sum(partition) : NULL;
        visit->flags = BPSR_OPEN_PARTIAL;
    } else if (partition->stage == BPSR_STAGE_LOCAL_SPREAD) {
        visit->in = is_carrier ? partition->out : NULL;
        visit->out = is_carrier ? NULL : partition->out;
    } else {
        partition->by_slot.id = partition->id;
        *visit = (struct bpsr_visit){.in = partition->in,
                                     .out = partition->out,
                                     .flags = BPSR_OPEN_ANCHORED,
                                     .summands = locale->local.part_count,
                                     .excused = locale->excused,
                                     .place = locale->by_machine};
    }
}

void bpsr_route_aim(struct bpsr_partition *partition) {
    struct bpsr_visit *visit = &partition->visit;
    bool is_local = partition->stage != BPSR_STAGE_PUSH_PULL;
    partition->by_slot.id = partition->id;
    visit->in = partition->in;
    visit->out = partition->out;
    visit->bytes = partition->bytes;
    if (partition->records.is_carried)
        aim_for_carrying(partition);
    visit->flags |= (visit->in != NULL ? BPSR_OPEN_CONTRIBUTES : 0) |
                    (visit->out != NULL ? BPSR_OPEN_RECEIVES : 0) |
                    (is_local ? BPSR_OPEN_LOCAL : 0);
    visit->piece_bytes = is_local ? BPSR_BLOCK_BYTES : BPSR_PIECE_BYTES;
    if (partition->records.code != NULL && !is_local)
        aim_with_coding(partition);
}

enum bpsr_stage bpsr_route_next_stage(const struct bpsr_partition *partition) {
    if (!partition->records.is_carried || partition->stage == BPSR_STAGE_LOCAL_SPREAD)
        return BPSR_STAGE_DONE;
    if (partition->stage == BPSR_STAGE_LOCAL_SUM && partition->records.is_carrier)
        return BPSR_STAGE_PUSH_PULL;
    return partition->op->description.collective == BPSR_COLLECTIVE_PUSH_PULL
               ? BPSR_STAGE_LOCAL_SPREAD
               : BPSR_STAGE_DONE;
}
