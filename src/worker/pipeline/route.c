#include "worker/pipeline/route.h"

#include "worker/job.h"

enum {
    /* Up to this, two more hops would cost more than the bytes that they keep off the network. */
    LARGEST_DIRECT_BYTES = 4096,
    SMALLEST_LOCAL_PARTITION_BYTES = 64 * 1024,
};

typedef bool take_fn(const struct bpsr_partition *partition);

/* ---- Cutting ---- */

static struct bpsr_partition partition_of(struct bpsr_op *op, const struct bpsr_transfer *transfer,
                                          struct bpsr_cut cut, enum bpsr_stage stage) {
    return (struct bpsr_partition){
        .op = op,
        .errand = transfer->errand,
        .flags = transfer->flags,
        .cut = cut,
        .id = {transfer->id.low + cut.ordinal, transfer->id.high},
        .in = transfer->in != NULL && cut.bytes > 0 ? transfer->in + cut.offset : NULL,
        .out = transfer->out != NULL && cut.bytes > 0 ? transfer->out + cut.offset : NULL,
        .partner = transfer->partner,
        .stage = stage};
}

static bool take_at(struct bpsr_op *op, const struct bpsr_transfer *transfer, struct bpsr_cut cut,
                    enum bpsr_stage stage, take_fn *take) {
    struct bpsr_partition partition = partition_of(op, transfer, cut, stage);
    return take(&partition);
}

static uint32_t at_most(uint64_t rest, uint64_t most) {
    return (uint32_t)(rest < most ? rest : most);
}

static bool cut_copy(struct bpsr_op *op, const struct bpsr_transfer *transfer, take_fn *take) {
    if (transfer->in == NULL || transfer->out == NULL || transfer->in == transfer->out)
        return true;
    for (struct bpsr_cut cut = {0}; cut.offset < transfer->bytes;
         cut.offset += cut.bytes, cut.ordinal++) {
        cut.bytes = at_most(transfer->bytes - cut.offset, BPSR_DEFAULT_PARTITION_BYTES);
        if (!take_at(op, transfer, cut, BPSR_STAGE_COPY, take))
            return false;
    }
    return true;
}

/* Turns go round the members first, and then round each one's cores. A slot is thus always at a
 * member's local server, which can go as soon as its own rank has. */
static uint32_t lane_in_turn(const struct bpsr_op *op, const struct bpsr_locale *locale,
                             uint64_t turn) {
    const struct bpsr_lanes *lanes = &op->job->lanes;
    return bpsr_local_lane(lanes, bpsr_locale_seat(locale, turn % locale->count),
                           turn / locale->count % lanes->local_lanes);
}

static bool cut_join(struct bpsr_op *op, const struct bpsr_transfer *transfer, take_fn *take) {
    const struct bpsr_lanes *lanes = &op->job->lanes;
    const struct bpsr_locale *locale = bpsr_op_locale(op);
    bool taken = true;
    for (uint32_t turn = 0; taken && locale->count > 1 && turn < locale->count * lanes->local_lanes;
         turn++)
        taken = take_at(op, transfer, (struct bpsr_cut){.lane = lane_in_turn(op, locale, turn)},
                        BPSR_STAGE_WITHIN_MACHINE, take);
    for (uint32_t lane = 0; taken && lane < lanes->plan.lane_count; lane++)
        taken = take_at(op, transfer, (struct bpsr_cut){.lane = lane, .is_home = true},
                        BPSR_STAGE_PUSH_PULL, take);
    return taken;
}

static bool cut_within_machine(struct bpsr_op *op, const struct bpsr_transfer *transfer,
                               take_fn *take) {
    const bpsr_job *job = op->job;
    struct bpsr_locale locale = *bpsr_op_locale(op);
    uint16_t pair[2];
    if (transfer->partner != BPSR_NO_NODE) {
        uint16_t theirs = (uint16_t)bpsr_seat_of(&job->seating, transfer->partner);
        pair[transfer->in != NULL] = (uint16_t)job->seating.own_seat;
        pair[transfer->in == NULL] = theirs;
        locale = (struct bpsr_locale){.count = 2, .seats = pair};
    }
    uint64_t even_bytes = transfer->bytes / ((uint64_t)locale.count * job->lanes.local_lanes);
    uint32_t most =
        at_most((even_bytes / SMALLEST_LOCAL_PARTITION_BYTES + 1) * SMALLEST_LOCAL_PARTITION_BYTES,
                job->lanes.plan.partition_bytes);
    for (struct bpsr_cut cut = {0}; cut.offset < transfer->bytes;
         cut.offset += cut.bytes, cut.ordinal++) {
        cut.lane = lane_in_turn(op, &locale, (uint32_t)transfer->id.high + (uint64_t)cut.ordinal);
        cut.bytes = at_most(transfer->bytes - cut.offset, most);
        if (!take_at(op, transfer, cut, BPSR_STAGE_WITHIN_MACHINE, take))
            return false;
    }
    return true;
}

/* Members take turns to carry, unless the data starts or ends at one of them. */
static void choose_carrier(struct bpsr_partition *partition, const struct bpsr_transfer *transfer,
                           uint64_t turn) {
    const struct bpsr_op *op = partition->op;
    const struct bpsr_seating *seating = &op->job->seating;
    const struct bpsr_locale *locale = bpsr_op_locale(op);
    int32_t carrier =
        transfer->shape != BPSR_ALL_TO_ALL ? bpsr_seat_of(seating, transfer->pivot) : -1;
    if (carrier < 0)
        carrier = (int32_t)bpsr_locale_seat(locale, op->has_one_carrier ? 0 : turn % locale->count);
    partition->local.is_carrier = carrier == (int32_t)seating->own_seat;
    partition->local.lane = lane_in_turn(op, locale, turn);
    partition->local.sums = transfer->shape != BPSR_ONE_TO_ALL;
    partition->local.spreads = transfer->shape != BPSR_ALL_TO_ONE;
    if (partition->local.sums)
        partition->stage = BPSR_STAGE_LOCAL_SUM;
    /* An operation that may be bounced must not overwrite its input before its home has answered.
     */
    bool must_spare_input = partition->in == partition->out && partition->errand == NULL &&
                            !op->awaits_home && bpsr_job_may_change_epoch(op->job);
    partition->local.needs_scratch = partition->local.sums && partition->local.is_carrier &&
                                     (partition->out == NULL || must_spare_input);
}

static bool cut_placed(struct bpsr_op *op, const struct bpsr_transfer *transfer, bool carried,
                       take_fn *take) {
    struct bpsr_cutter cutter;
    bpsr_cutter_start(&cutter, &op->job->lanes.plan,
                      transfer->has_home ? op->address : transfer->id, transfer->bytes,
                      transfer->leaning, transfer->has_home);
    for (struct bpsr_cut cut; bpsr_cutter_next(&cutter, &cut);) {
        struct bpsr_partition partition = partition_of(op, transfer, cut, BPSR_STAGE_PUSH_PULL);
        if (carried)
            choose_carrier(&partition, transfer,
                           (uint32_t)transfer->id.high + (uint64_t)cut.ordinal + cut.lane);
        if (!take(&partition))
            return false;
    }
    return true;
}

static struct bpsr_partition partition_of_records(struct bpsr_op *op,
                                                  const struct bpsr_transfer *transfer,
                                                  struct bpsr_cut cut) {
    const struct bpsr_anchor *anchor = &op->anchor;
    struct bpsr_partition partition = partition_of(op, transfer, cut, BPSR_STAGE_PUSH_PULL);
    partition.records.are_present = true;
    partition.records.first = (transfer->offset + cut.offset) / anchor->tensor_record_bytes;
    partition.records.block_count = transfer->block_count;
    if (op->description.compressor.method != BPSR_METHOD_NONE) {
        partition.records.coded_bytes =
            ((cut.bytes - 1) / anchor->tensor_record_bytes + 1) * anchor->record_bytes;
        partition.stage = partition.in != NULL ? BPSR_STAGE_ENCODE : BPSR_STAGE_PUSH_PULL;
    }
    return partition;
}

/* No server keeps anything of it, so it is placed as if it weren't compressed, in whole records. */
static bool cut_coded_block(struct bpsr_op *op, const struct bpsr_transfer *transfer, bool carried,
                            take_fn *take) {
    struct bpsr_cutter cutter;
    bpsr_cutter_start(&cutter, &op->job->lanes.plan, transfer->id, transfer->bytes,
                      transfer->leaning, false);
    uint64_t offset = 0;
    for (struct bpsr_cut cut; bpsr_cutter_next(&cutter, &cut);) {
        uint64_t end = cut.offset + cut.bytes;
        end -= end < transfer->bytes ? end % op->anchor.tensor_record_bytes : 0;
        if (end == offset)
            continue;
        cut.offset = offset;
        cut.bytes = (uint32_t)(end - offset);
        offset = end;
        struct bpsr_partition partition = partition_of_records(op, transfer, cut);
        if (carried)
            choose_carrier(&partition, transfer,
                           (uint32_t)transfer->id.high + (uint64_t)cut.ordinal + cut.lane);
        if (!take(&partition))
            return false;
    }
    return true;
}

/* A span always has the same carrier, which therefore keeps its residual. */
static bool cut_anchored(struct bpsr_op *op, const struct bpsr_transfer *transfer, bool carried,
                         take_fn *take) {
    const struct bpsr_plan *plan = &op->job->lanes.plan;
    struct bpsr_anchor anchor = op->anchor;
    uint64_t span = bpsr_span_records(&anchor);
    uint64_t most = (uint64_t)bpsr_max(plan->partition_bytes / anchor.tensor_record_bytes, 1);
    for (struct bpsr_cut cut = {0}; cut.offset < transfer->bytes;
         cut.offset += cut.bytes, cut.ordinal++) {
        uint64_t end;
        anchor.record = (transfer->offset + cut.offset) / anchor.tensor_record_bytes;
        cut.lane = bpsr_plan_find_record(plan, &anchor, &end);
        uint64_t count = at_most(at_most(end - anchor.record, span - anchor.record % span), most);
        cut.bytes = at_most(transfer->bytes - cut.offset, count * anchor.tensor_record_bytes);
        struct bpsr_partition partition = partition_of_records(op, transfer, cut);
        if (carried)
            choose_carrier(&partition, transfer, bpsr_op_first_turn(op) + anchor.record / span);
        if (!take(&partition))
            return false;
    }
    return true;
}

static bool cut_residuals(struct bpsr_op *op, const struct bpsr_transfer *transfer, take_fn *take) {
    const struct bpsr_plan *plan = &op->job->lanes.plan;
    struct bpsr_anchor anchor = op->anchor;
    uint32_t stride = bpsr_residual_bytes(&anchor, bpsr_type_size(op->description.type));
    uint64_t most = (uint64_t)bpsr_max(BPSR_DEFAULT_PARTITION_BYTES / stride, 1);
    for (struct bpsr_cut cut = {0}; cut.offset < transfer->bytes;
         cut.offset += cut.bytes, cut.ordinal++) {
        uint64_t end;
        anchor.record = (transfer->offset + cut.offset) / stride;
        cut.lane = bpsr_plan_find_record(plan, &anchor, &end);
        cut.bytes = at_most(transfer->bytes - cut.offset,
                            (uint64_t)at_most(end - anchor.record, most) * stride);
        struct bpsr_partition partition = partition_of(op, transfer, cut, BPSR_STAGE_PUSH_PULL);
        partition.records.are_present = true;
        partition.records.first = anchor.record;
        if (!take(&partition))
            return false;
    }
    return true;
}

/* Deals the tensor out to the lanes of its one server, which are neighbours in the plan. */
static bool cut_pinned(struct bpsr_op *op, const struct bpsr_transfer *transfer, take_fn *take) {
    const struct bpsr_plan *plan = &op->job->lanes.plan;
    uint32_t first = 0, count = 1;
    while (first + 1 < plan->lane_count && plan->lanes[first].node != op->pinned_node)
        first++;
    while (first + count < plan->lane_count && plan->lanes[first + count].node == op->pinned_node)
        count++;
    uint32_t most = at_most((transfer->bytes / count / BPSR_UNSPLIT_BYTES + 1) * BPSR_UNSPLIT_BYTES,
                            plan->partition_bytes);
    struct bpsr_cut cut = {0};
    for (uint32_t turn = 0; turn == 0 || cut.offset < transfer->bytes; turn++) {
        cut.lane = first + turn % count;
        cut.ordinal = turn / count;
        cut.is_home = turn == 0 && transfer->has_home;
        cut.bytes = at_most(transfer->bytes - cut.offset, most);
        if (!take_at(op, transfer, cut, BPSR_STAGE_PUSH_PULL, take))
            return false;
        cut.offset += cut.bytes;
    }
    return true;
}

static bool cut_ordered(struct bpsr_op *op, const struct bpsr_transfer *transfer, take_fn *take) {
    bool is_local = transfer->route == BPSR_ROUTE_MACHINE_ORDER && !op->job->locale.is_whole;
    struct bpsr_cut cut = {.lane = is_local ? bpsr_local_lane(&op->job->lanes, 0, 0) : 0,
                           .bytes = (uint32_t)transfer->bytes};
    return take_at(op, transfer, cut, is_local ? BPSR_STAGE_WITHIN_MACHINE : BPSR_STAGE_PUSH_PULL,
                   take);
}

enum way {
    DIRECT,
    WITHIN_RANK,
    WITHIN_MACHINE,
    CARRIED, /* On each machine that has several members. */
};

static enum way choose_way(const struct bpsr_op *op, const struct bpsr_transfer *transfer) {
    const bpsr_job *job = op->job;
    const struct bpsr_locale *locale = bpsr_op_locale(op);
    /* In a job of one machine, the home is reached through shared memory anyway. */
    uint64_t small_bytes = job->locale.is_whole ? BPSR_UNSPLIT_BYTES : LARGEST_DIRECT_BYTES;
    if (op->anchor.record_count > 0)
        return job->lanes.local_lanes > 0 && locale->is_shared &&
                       op->bytes > LARGEST_DIRECT_BYTES &&
                       bpsr_collective_may_compress(op->description.collective)
                   ? CARRIED
                   : DIRECT;
    if (job->lanes.local_lanes == 0 || transfer->bytes <= small_bytes)
        return DIRECT;
    if (transfer->partner != BPSR_NO_NODE)
        return bpsr_seat_of(&job->seating, transfer->partner) >= 0 ? WITHIN_MACHINE : DIRECT;
    if (locale->is_whole)
        return locale->count > 1 ? WITHIN_MACHINE : WITHIN_RANK;
    return locale->is_shared && bpsr_rule_has_partials(op->description.rule, op->description.type)
               ? CARRIED
               : DIRECT;
}

bool bpsr_route_cut(struct bpsr_op *op, const struct bpsr_transfer *transfer, take_fn *take) {
    if (transfer->route == BPSR_ROUTE_COPY)
        return cut_copy(op, transfer, take);
    if (transfer->route == BPSR_ROUTE_RESIDUALS)
        return cut_residuals(op, transfer, take);
    if (transfer->route == BPSR_ROUTE_EVERY_LANE)
        return cut_join(op, transfer, take);
    if (transfer->route == BPSR_ROUTE_JOB_ORDER || transfer->route == BPSR_ROUTE_MACHINE_ORDER)
        return cut_ordered(op, transfer, take);
    if (op->is_pinned)
        return cut_pinned(op, transfer, take);
    enum way way = transfer->route == BPSR_ROUTE_DIRECT ? DIRECT : choose_way(op, transfer);
    bool is_anchored = op->anchor.record_count > 0;
    if (way == DIRECT && !is_anchored)
        return cut_placed(op, transfer, false, take);
    /* The home must hear at once, and from every rank, so it can't wait behind another stage. */
    struct bpsr_transfer data = *transfer, home = *transfer;
    if (transfer->has_home) {
        home.bytes = 0;
        data = bpsr_transfer_without_home(data);
        if (!cut_placed(op, &home, false, take))
            return false;
    }
    bool carried = way == CARRIED && bpsr_op_locale(op)->count > 1;
    if (is_anchored)
        return (data.block_count > 0 ? cut_coded_block : cut_anchored)(op, &data, carried, take);
    if (way == CARRIED)
        return cut_placed(op, &data, carried, take);
    return (way == WITHIN_MACHINE ? cut_within_machine : cut_copy)(op, &data, take);
}

/* ---- Stages ---- */

static bool is_carried(const struct bpsr_partition *partition) {
    return (partition->local.sums || partition->local.spreads) && !partition->bypassed;
}

static uint8_t *local_sum_of(const struct bpsr_partition *partition) {
    return partition->local.scratch != NULL ? partition->local.scratch : partition->out;
}

static void name_members(struct bpsr_partition *partition) {
    const struct bpsr_op *op = partition->op;
    const struct bpsr_seating *seating = &op->job->seating;
    struct bpsr_visit *visit = &partition->visit;
    bool by_seat = partition->stage != BPSR_STAGE_PUSH_PULL;
    if (partition->partner != BPSR_NO_NODE) {
        visit->pair[0] = (uint16_t)(by_seat ? seating->own_seat : op->job->roster.node);
        visit->pair[1] = (uint16_t)(by_seat ? (uint32_t)bpsr_seat_of(seating, partition->partner)
                                            : partition->partner);
        visit->member_count = 2;
        visit->members = visit->pair;
    } else if (op->group != NULL) {
        visit->member_count = (uint16_t)(by_seat ? op->group->locale.count : op->group->size);
        visit->members = by_seat ? op->group->locale.seats : op->group->ranks;
    }
}

/* A partition's identity is unique only on its lane, and those of several meet on a local one. */
static void aim_at_local_lane(struct bpsr_partition *partition) {
    partition->visit.lane = partition->local.lane;
    partition->visit.slot =
        bpsr_id_with_number(partition->id, (uint64_t)partition->cut.lane << 8 | partition->stage);
}

/* Pieces that stand for many more bytes are shorter, or one would be a lane's whole share. */
static void aim_with_records(struct bpsr_partition *partition) {
    struct bpsr_visit *visit = &partition->visit;
    const struct bpsr_anchor *anchor = &partition->op->anchor;
    visit->flags |= BPSR_OPEN_ANCHORED;
    if (partition->records.coded_bytes == 0)
        return;
    visit->in = partition->records.coded;
    visit->out = partition->out != NULL ? partition->records.coded : NULL;
    visit->bytes = partition->records.coded_bytes;
    if (anchor->tensor_record_bytes >= 8 * anchor->record_bytes)
        visit->piece_bytes =
            (visit->piece_bytes / (8 * BPSR_ALIGNMENT_BYTES) + 1) * BPSR_ALIGNMENT_BYTES;
}

void bpsr_route_aim(struct bpsr_partition *partition) {
    struct bpsr_visit *visit = &partition->visit;
    bool is_carrier = partition->local.is_carrier;
    *visit = (struct bpsr_visit){.lane = partition->cut.lane,
                                 .slot = partition->id,
                                 .in = partition->in,
                                 .out = partition->out,
                                 .bytes = partition->cut.bytes,
                                 .flags = partition->flags,
                                 .circle = partition->op->circle};
    name_members(partition);
    if (partition->stage == BPSR_STAGE_LOCAL_SUM) {
        aim_at_local_lane(partition);
        visit->out = is_carrier ? local_sum_of(partition) : NULL;
        visit->flags = BPSR_OPEN_PARTIAL;
    } else if (partition->stage == BPSR_STAGE_LOCAL_SPREAD) {
        aim_at_local_lane(partition);
        const uint8_t *result = partition->out != NULL ? partition->out : partition->in;
        visit->in = is_carrier ? result : NULL;
        visit->out = is_carrier ? NULL : partition->out;
        visit->circle = 0; /* Every member has come this far, even one that has joined since. */
    } else if (is_carried(partition) && !is_carrier) {
        visit->in = visit->out = NULL;
        visit->flags = partition->local.sums ? BPSR_OPEN_CARRIED : 0;
    } else if (is_carried(partition) && partition->local.sums) {
        visit->in = local_sum_of(partition);
    }
    if (!bpsr_stage_has_slot(partition->stage))
        return;
    visit->piece_bytes = partition->op->job->lanes.all[visit->lane].piece_bytes;
    if (partition->stage == BPSR_STAGE_PUSH_PULL && partition->records.are_present)
        aim_with_records(partition);
}

enum bpsr_stage bpsr_route_next_stage(const struct bpsr_partition *partition) {
    enum bpsr_stage stage = partition->stage;
    if (stage == BPSR_STAGE_LOCAL_SUM && partition->records.coded_bytes > 0 &&
        (partition->local.is_carrier || partition->bypassed))
        return BPSR_STAGE_ENCODE;
    if (stage == BPSR_STAGE_LOCAL_SUM || stage == BPSR_STAGE_ENCODE)
        return BPSR_STAGE_PUSH_PULL;
    if (stage == BPSR_STAGE_PUSH_PULL && partition->records.coded != NULL && partition->out != NULL)
        return BPSR_STAGE_DECODE;
    if ((stage == BPSR_STAGE_PUSH_PULL || stage == BPSR_STAGE_DECODE) && is_carried(partition) &&
        partition->local.spreads)
        return BPSR_STAGE_LOCAL_SPREAD;
    return BPSR_STAGE_DONE;
}
