#include "worker/lanes/lanes.h"

enum {
    /* Shared memory has no delay to cover, and pieces that stay in the cache are summed faster. */
    LOCAL_WINDOW_BYTES = 2 << 20
};

static struct bpsr_partition *partition_at(struct bpsr_list *node) {
    return BPSR_CONTAINER(node, struct bpsr_partition, in_lanes);
}

static struct bpsr_lane *lane_at(struct bpsr_list *node) {
    return BPSR_CONTAINER(node, struct bpsr_lane, in_lanes);
}

struct bpsr_lane *bpsr_lanes_find(const struct bpsr_lanes *lanes, uint32_t number) {
    return (struct bpsr_lane *)bpsr_map_find(&lanes->by_number, (struct bpsr_id){number, 0});
}

void bpsr_lanes_post(struct bpsr_lanes *lanes, const struct bpsr_lane *lane,
                     struct bpsr_frame frame, const void *body) {
    if (lanes->state > BPSR_LANES_FOLLOWING)
        return;
    frame.lane = lane->way == BPSR_LANE_RELAYED ? lane->number : 0;
    frame.rank = (uint16_t)lanes->context->roster.node;
    struct bpsr_letter *letter = bpsr_letter_new(lane->station, lane->link, &frame, body);
    if (letter != NULL)
        bpsr_letter_post(letter);
    else
        bpsr_member_report_no_memory(lanes->context->member);
}

/* ---- Partitions ---- */

static void arrive(struct bpsr_partition *partition, struct bpsr_core *core) {
    core->counters.partitions_from_other_cores += core != partition->core;
    partition->core = core;
}

static void deliver_partition(struct bpsr_mail *mail) {
    struct bpsr_partition *partition = BPSR_CONTAINER(mail, struct bpsr_partition, mail);
    arrive(partition, partition->lane->station->uplinks.core);
    bpsr_lane_add(partition);
}

static void deliver_cancelled(struct bpsr_mail *mail) {
    struct bpsr_partition *partition = BPSR_CONTAINER(mail, struct bpsr_partition, mail);
    partition->status = BPSR_ERR_CANCELLED;
    partition->ended(partition);
}

static void cancel(struct bpsr_partition *partition) {
    bpsr_list_remove(&partition->in_lanes);
    bpsr_mail_send(partition->core, partition->core, &partition->mail, deliver_cancelled);
}

static bool is_on_weights(const struct bpsr_partition *partition) {
    return partition->awaits_settling &&
           bpsr_collective_is_on_weights(partition->op->description.collective);
}

/* NULL while it must wait. */
static struct bpsr_lane *choose_lane(const struct bpsr_lanes *lanes,
                                     const struct bpsr_partition *partition) {
    if (partition->stage != BPSR_STAGE_PUSH_PULL)
        return bpsr_lanes_find(lanes, BPSR_FIRST_LOCAL_LANE + partition->local_lane);
    const struct bpsr_plan *last = &lanes->last_plan;
    struct bpsr_lane *lane = lanes->planned[bpsr_plan_find(&lanes->plan, partition->virtual_lane)];
    bool is_unsettled =
        partition->awaits_settling && last->lanes != NULL &&
        (lanes->is_repeating ||
         last->lanes[bpsr_plan_find(last, partition->virtual_lane)].number != lane->number);
    bool lacks_weights = is_on_weights(partition) && bpsr_lanes_lack_weights(lanes);
    return is_unsettled || lacks_weights || lane->is_lost || partition->epoch > lanes->epoch ? NULL
                                                                                             : lane;
}

static bool is_recalled(const struct bpsr_partition *partition) {
    return partition->op->state == BPSR_OP_FAILING || partition->op->state == BPSR_OP_RECUTTING ||
           bpsr_op_must_stop(partition->op);
}

/* Every visit begins from core 0, as do a recall, a move and a station's closing. A partition is
 * therefore either ahead of those in the ring, or is stopped here. */
void bpsr_lanes_send(struct bpsr_lanes *lanes, struct bpsr_partition *partition) {
    partition->status = 0;
    lanes->has_weights |= is_on_weights(partition);
    if (is_recalled(partition) || lanes->state != BPSR_LANES_OPEN) {
        cancel(partition);
    } else if ((partition->lane = choose_lane(lanes, partition)) == NULL) {
        bpsr_list_append(&lanes->parked, &partition->in_lanes);
    } else {
        bool is_merged = partition->visit.machine.part_count > 0;
        partition->is_handed_on = is_merged && partition->lane->dialled_into == NULL;
        if (is_merged)
            partition->by_slot.id = bpsr_slot_twin(partition->id, partition->lane->number);
        if (bpsr_partition_is_small_call(partition) &&
            bpsr_list_empty(&partition->lane->partitions))
            bpsr_core_look_out(partition->core);
        bpsr_meter_depart(lanes, partition);
        bpsr_list_append(&partition->lane->partitions, &partition->in_lanes);
        bpsr_mail_send(partition->core, partition->lane->station->uplinks.core, &partition->mail,
                       deliver_partition);
    }
}

void bpsr_lanes_recall(struct bpsr_lanes *lanes, struct bpsr_partition *partition) {
    if (partition->lane != NULL)
        bpsr_lanes_post(
            lanes, partition->lane,
            (struct bpsr_frame){.kind = BPSR_FRAME_CANCEL, .slot = partition->by_slot.id}, NULL);
    else if (!bpsr_list_empty(&partition->in_lanes))
        cancel(partition);
}

void bpsr_lanes_withdraw(struct bpsr_lanes *lanes, struct bpsr_partition *partition) {
    if (partition->lane != NULL)
        bpsr_lanes_post(lanes, partition->lane,
                        (struct bpsr_frame){.kind = BPSR_FRAME_MOVE,
                                            .slot = partition->by_slot.id,
                                            .value = partition->is_misplaced ? lanes->epoch : 0},
                        NULL);
    else
        bpsr_lanes_recall(lanes, partition);
}

static void unpark(struct bpsr_lanes *lanes) {
    struct bpsr_list parked;
    bpsr_list_take(&parked, &lanes->parked);
    for (struct bpsr_list *node; (node = bpsr_list_pop(&parked)) != NULL;)
        bpsr_lanes_send(lanes, partition_at(node));
}

void bpsr_lanes_say_if_ready(struct bpsr_lanes *lanes) {
    if (lanes->misplaced > 0 || lanes->ready_epoch == lanes->epoch || lanes->courier.is_busy ||
        !bpsr_lanes_follow(lanes))
        return;
    lanes->ready_epoch = lanes->epoch;
    bpsr_member_send(lanes->context->member,
                     &(struct bpsr_frame){.kind = BPSR_FRAME_READY, .index = lanes->epoch}, NULL);
}

static void on_returned(struct bpsr_mail *mail) {
    struct bpsr_partition *partition = BPSR_CONTAINER(mail, struct bpsr_partition, mail);
    struct bpsr_lanes *lanes = partition->lane->station->owner;
    arrive(partition, lanes->context->core);
    bpsr_list_remove(&partition->in_lanes);
    bpsr_meter_return(lanes, partition);
    lanes->misplaced -= partition->is_misplaced;
    partition->is_misplaced = false;
    partition->lane = NULL;
    bpsr_lanes_say_if_ready(lanes);
    if (partition->status == BPSR_MOVED)
        bpsr_lanes_send(lanes, partition);
    else
        partition->ended(partition);
}

/* ---- Other mail from the stations ---- */

static void on_heard(struct bpsr_mail *mail) {
    struct bpsr_letter *letter = BPSR_CONTAINER(mail, struct bpsr_letter, mail);
    struct bpsr_lanes *lanes = letter->station->owner;
    struct bpsr_frame *frame = &letter->frame;
    const struct bpsr_lane *lane =
        bpsr_lanes_find(lanes, frame->lane != 0 ? frame->lane : letter->link);
    if (frame->kind == BPSR_FRAME_EVACUATE)
        bpsr_recovery_evacuate(lanes, frame->lane);
    if (frame->kind == BPSR_FRAME_EVACUATE || (lane != NULL && lane->is_lost) ||
        lanes->state >
            (frame->kind == BPSR_FRAME_RECORDS ? BPSR_LANES_FOLLOWING : BPSR_LANES_OPEN)) {
        free(letter);
        return;
    }
    if (frame->kind == BPSR_FRAME_RECORDS) {
        struct bpsr_fault fault;
        bpsr_fail_because(&fault, BPSR_CAUSE_PROTOCOL, "a server handed over malformed records");
        if (!bpsr_courier_take(lanes, letter))
            bpsr_member_report(lanes->context->member, BPSR_NO_NODE, &fault);
    } else if (frame->kind == BPSR_FRAME_OFFER) {
        lanes->handler->offered(lanes, frame->slot, frame->value, frame->index);
        free(letter);
    } else if (lanes->handler->wanted(lanes, frame->slot, frame->value)) {
        frame->kind = BPSR_FRAME_EXCUSE;
        bpsr_letter_post(letter);
    } else {
        free(letter);
    }
}

static void on_station_failed(struct bpsr_mail *mail) {
    const struct bpsr_station *station = BPSR_CONTAINER(mail, struct bpsr_station, failure);
    bpsr_member_report(station->context->member, BPSR_NO_NODE, station->fault);
}

static void on_station_closed(struct bpsr_mail *mail) {
    struct bpsr_lanes *lanes = BPSR_CONTAINER(mail, struct bpsr_station, closing)->owner;
    lanes->stations_open--;
    lanes->handler->quiet(lanes);
}

void bpsr_lanes_notify(struct bpsr_lanes *lanes, const struct bpsr_frame *notice) {
    for (uint32_t i = 0; i < lanes->station_count && lanes->state == BPSR_LANES_OPEN; i++) {
        if (!bpsr_uplinks_post(&lanes->stations[i].uplinks, notice))
            bpsr_member_report_no_memory(lanes->context->member);
    }
}

/* ---- Placements ---- */

static bool make_stations(struct bpsr_lanes *lanes) {
    static const struct bpsr_station_handler handler = {on_returned, on_heard, on_station_failed,
                                                        on_station_closed};
    const struct bpsr_context *context = lanes->context;
    struct bpsr_reactor *reactor = context->core->reactor;
    int64_t fixed_bytes = context->settings.credit_partitions * context->partition_bytes;
    int64_t local_bytes = (fixed_bytes != 0 ? fixed_bytes : LOCAL_WINDOW_BYTES) /
                          bpsr_max((int64_t)context->local_ranks.count * context->local_lanes, 1);
    if ((lanes->stations = calloc(reactor->core_count, sizeof *lanes->stations)) == NULL)
        return false;
    lanes->station_count = lanes->stations_open = reactor->core_count;
    for (uint32_t i = 0; i < lanes->station_count; i++) {
        lanes->stations[i] = (struct bpsr_station){
            .context = context,
            .handler = &handler,
            .owner = lanes,
            .local_window_bytes = bpsr_clamp(local_bytes, BPSR_BLOCK_BYTES, BPSR_MAX_WINDOW_BYTES),
            .credit.fixed_bytes = fixed_bytes};
        bpsr_station_init(&lanes->stations[i], &reactor->cores[i]);
    }
    return true;
}

static void weigh_lanes(struct bpsr_lanes *lanes) {
    uint32_t weights[BPSR_MAX_CORES] = {0};
    for (uint32_t i = 0; i < lanes->plan.lane_count; i++) {
        struct bpsr_lane *lane = lanes->planned[i];
        struct bpsr_arc arc = lanes->plan.lanes[i].arc;
        lane->weight = (uint32_t)((arc.end - arc.start) * BPSR_WHOLE_WEIGHT / BPSR_POSITIONS);
        lane->had_weight |= arc.end > arc.start;
        weights[lane->station - lanes->stations] += lane->weight;
    }
    for (uint32_t i = 0; i < lanes->station_count; i++)
        lanes->stations[i].weight = weights[i];
}

static void move_partitions(struct bpsr_lanes *lanes, struct bpsr_lane *lane) {
    BPSR_LIST_EACH (node, &lane->partitions) {
        struct bpsr_partition *partition = partition_at(node);
        if (partition->is_misplaced ||
            (lanes->planned[bpsr_plan_find(&lanes->plan, partition->virtual_lane)] == lane &&
             !(is_on_weights(partition) && lanes->recovery.is_restoring)))
            continue;
        partition->is_misplaced = true;
        lanes->misplaced++;
        bpsr_lanes_withdraw(lanes, partition);
    }
}

static void forget_unlisted(struct bpsr_lanes *lanes, const struct bpsr_placement *placement) {
    BPSR_LIST_EACH_OF (struct bpsr_lane, in_lanes, lane, &lanes->all) {
        bool is_listed = lane->way == BPSR_LANE_LOCAL;
        for (uint32_t i = 0; i < placement->share_count; i++)
            is_listed |= lane->number - placement->shares[i].first_lane <
                         placement->shares[i].service.lane_count;
        if (!is_listed)
            bpsr_recovery_forget(lane);
    }
}

bool bpsr_lanes_place(struct bpsr_lanes *lanes, const struct bpsr_placement *placement,
                      uint32_t epoch) {
    struct bpsr_context *context = lanes->context;
    if (lanes->state > BPSR_LANES_FOLLOWING) {
        lanes->epoch = epoch;
        forget_unlisted(lanes, placement);
        return true;
    }
    bool is_busy =
        lanes->courier.is_busy || (bpsr_lanes_follow(lanes) && lanes->last_plan.lanes != NULL);
    if (epoch <= lanes->epoch || (is_busy && !placement->is_repeat) ||
        placement->local_lanes > context->core->reactor->core_count)
        return false;
    if (lanes->state == BPSR_LANES_DIALLING) {
        context->partition_bytes = placement->partition_bytes;
        context->local_lanes = placement->local_lanes;
        context->sums_locally = placement->sums_locally && placement->local_lanes > 0;
        context->may_lose_servers =
            !context->member->scheduler_is_embedded || context->roster.server_count > 0;
    }
    lanes->epoch = epoch;
    lanes->is_repeating = placement->is_repeat;
    lanes->recovery.has_lost = bpsr_lanes_lack_weights(lanes) && !placement->restores;
    lanes->recovery.is_restoring = placement->restores;
    lanes->meter.is_wanted = placement->wants_rates && context->roster.node == 0;
    bpsr_plan_destroy(&lanes->last_plan);
    lanes->last_plan = lanes->plan;
    if (!bpsr_plan_init(&lanes->plan, placement) ||
        (lanes->stations == NULL && !make_stations(lanes)) ||
        !bpsr_dialler_follow(lanes, placement)) {
        bpsr_member_report_no_memory(context->member);
        bpsr_lanes_drop(lanes, NULL);
        return true;
    }
    weigh_lanes(lanes);
    for (uint32_t i = 0; i < lanes->plan.lane_count; i++)
        move_partitions(lanes, lanes->planned[i]);
    unpark(lanes);
    bpsr_lanes_say_if_ready(lanes);
    return true;
}

bool bpsr_lanes_settle(struct bpsr_lanes *lanes) {
    if (lanes->state > BPSR_LANES_FOLLOWING)
        return true;
    if (lanes->state == BPSR_LANES_DIALLING ? lanes->epoch == 0 || lanes->unlinked > 0
                                            : lanes->misplaced > 0)
        return false;
    if (lanes->state == BPSR_LANES_DIALLING)
        lanes->state = BPSR_LANES_OPEN;
    lanes->recovery.is_restoring = false;
    lanes->ready_epoch = lanes->epoch;
    bpsr_plan_destroy(&lanes->last_plan);
    unpark(lanes);
    return true;
}

/* ---- Beginning and ending ---- */

void bpsr_lanes_init(struct bpsr_lanes *lanes) {
    bpsr_map_init(&lanes->by_number);
    bpsr_list_init(&lanes->all);
    bpsr_list_init(&lanes->parked);
}

/* False if it has got so far already. */
static bool advance_to(struct bpsr_lanes *lanes, unsigned state) {
    if (lanes->state >= state)
        return false;
    lanes->state = state;
    lanes->meter.is_wanted = false;
    bpsr_timer_stop(lanes->context->core, &lanes->meter.report);
    unpark(lanes);
    if (state > BPSR_LANES_FOLLOWING) {
        bpsr_dialler_stop(lanes);
        bpsr_courier_stop(&lanes->courier);
    }
    return lanes->stations_open > 0;
}

void bpsr_lanes_withdraw_all(struct bpsr_lanes *lanes) {
    for (uint32_t i = advance_to(lanes, BPSR_LANES_FOLLOWING) ? lanes->station_count : 0; i > 0;)
        bpsr_station_withdraw(&lanes->stations[--i]);
}

void bpsr_lanes_leave(struct bpsr_lanes *lanes) {
    for (uint32_t i = advance_to(lanes, BPSR_LANES_LEAVING) ? lanes->station_count : 0; i > 0;)
        bpsr_station_leave(&lanes->stations[--i]);
}

void bpsr_lanes_drop(struct bpsr_lanes *lanes, const struct bpsr_fault *verdict) {
    for (uint32_t i = advance_to(lanes, BPSR_LANES_DROPPED) ? lanes->station_count : 0; i > 0;)
        bpsr_station_drop(&lanes->stations[--i], verdict);
}

void bpsr_lanes_destroy(struct bpsr_lanes *lanes) {
    for (struct bpsr_list *node; (node = bpsr_list_pop(&lanes->all)) != NULL;) {
        bpsr_recovery_forget(lane_at(node));
        free(lane_at(node));
    }
    for (uint32_t i = 0; i < lanes->station_count; i++)
        bpsr_station_destroy(&lanes->stations[i]);
    bpsr_map_destroy(&lanes->by_number, NULL);
    bpsr_plan_destroy(&lanes->plan);
    bpsr_plan_destroy(&lanes->last_plan);
    free(lanes->planned);
    free(lanes->stations);
}
