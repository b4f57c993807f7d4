/* Makes and drops a rank's lanes, and dials those for which it has its machine's link. */
#include "reactor/fabric/fabric.h"
#include "worker/lanes/lanes.h"

/* It outlives its lane until the dial has ended. */
struct bpsr_lane_dial {
    struct bpsr_lanes *lanes;
    struct bpsr_lane *lane; /* NULL once it has been given up. */
    struct bpsr_endpoint endpoint;
    struct bpsr_timer hold;
    int64_t all_ended_ns; /* By when every rank's dials should have. */
    struct bpsr_dial dial;
};

static struct bpsr_lane *lane_at(struct bpsr_list *node) {
    return BPSR_CONTAINER(node, struct bpsr_lane, in_lanes);
}

/* ---- Outcomes ---- */

static void say_if_linked(struct bpsr_lanes *lanes) {
    if (lanes->unlinked > 0 || lanes->linked_epoch == lanes->epoch)
        return;
    lanes->linked_epoch = lanes->epoch;
    bpsr_member_send(lanes->context->member,
                     &(struct bpsr_frame){.kind = BPSR_FRAME_LINKED, .index = lanes->epoch}, NULL);
}

static void say_apart(const struct bpsr_lanes *lanes, const struct bpsr_lane *lane,
                      const struct bpsr_fault *fault) {
    bpsr_member_send_fault(
        lanes->context->member,
        (struct bpsr_frame){.kind = BPSR_FRAME_APART,
                            .value = lane->node,
                            .lane = lane->way == BPSR_LANE_LOCAL ? 0 : lane->number},
        fault);
}

static void stop_awaiting(struct bpsr_lanes *lanes, struct bpsr_lane *lane) {
    if (lane->is_linked || lanes->state > BPSR_LANES_FOLLOWING)
        return;
    lane->is_linked = true;
    lanes->unlinked--;
    say_if_linked(lanes);
}

static void on_welcomed(struct bpsr_uplink_watcher *watcher, uint32_t number) {
    struct bpsr_lanes *lanes = BPSR_CONTAINER(watcher, struct bpsr_lanes, uplink_watcher);
    struct bpsr_lane *lane = bpsr_lanes_find(lanes, number);
    if (lane != NULL)
        stop_awaiting(lanes, lane);
}

/* The job can't outlive a rank, nor what has gone wrong here. */
static void on_broke(struct bpsr_uplink_watcher *watcher, uint32_t number,
                     const struct bpsr_fault *fault, struct bpsr_list *results) {
    struct bpsr_lanes *lanes = BPSR_CONTAINER(watcher, struct bpsr_lanes, uplink_watcher);
    struct bpsr_lane *lane = bpsr_lanes_find(lanes, number);
    if (lane == NULL)
        return;
    bool is_own = !fault->is_verdict &&
                  (fault->status == BPSR_ERR_RESOURCE || fault->status == BPSR_ERR_DEVICE);
    bool is_fatal = is_own || lane->node < lanes->context->roster.size;
    if (is_fatal && (lane->had_weight || lane->way == BPSR_LANE_LOCAL))
        bpsr_member_report(lanes->context->member, lane->node, fault);
    else
        bpsr_recovery_note_trouble(lanes, lane, fault, results);
}

static void end_dial(struct bpsr_lane_dial *dial) {
    struct bpsr_lanes *lanes = dial->lanes;
    if (dial->lane != NULL)
        dial->lane->dial = NULL;
    lanes->dials_running--;
    free(dial);
    lanes->handler->quiet(lanes);
}

static void report_failure(struct bpsr_timer *hold) {
    struct bpsr_lane_dial *dial = BPSR_CONTAINER(hold, struct bpsr_lane_dial, hold);
    struct bpsr_lanes *lanes = dial->lanes;
    const struct bpsr_fault *fault = &dial->dial.fault;
    bool is_start = lanes->state == BPSR_LANES_DIALLING;
    if (dial->lane != NULL && is_start && fault->status == BPSR_ERR_RESOURCE)
        bpsr_member_report(lanes->context->member, BPSR_NO_NODE, fault);
    else if (dial->lane != NULL && is_start && bpsr_endpoint_is_abstract(&dial->endpoint))
        say_apart(lanes, dial->lane, fault);
    else if (dial->lane != NULL)
        bpsr_recovery_note_trouble(lanes, dial->lane, fault, NULL);
    end_dial(dial);
}

static void dialed(struct bpsr_dial *done) {
    struct bpsr_lane_dial *dial = BPSR_CONTAINER(done, struct bpsr_lane_dial, dial);
    struct bpsr_lanes *lanes = dial->lanes;
    struct bpsr_lane *lane = dial->lane;
    bool is_watched = lanes->watcher != NULL && lane != NULL &&
                      !bpsr_endpoint_is_abstract(&dial->endpoint) &&
                      done->fault.status != BPSR_ERR_RESOURCE;
    if (is_watched)
        lanes->watcher->dialed(lanes->watcher, &lanes->context->roster, lane->node, &dial->endpoint,
                               done);
    if (lane == NULL || done->fault.status != 0) {
        bpsr_timer_start(done->core, &dial->hold,
                         is_watched ? bpsr_max(dial->all_ended_ns - done->core->now_ns, 0) : 0,
                         report_failure);
        return;
    }
    bpsr_connection_tune(&done->connection, &lanes->context->settings);
    done->connection.board = lane->number == BPSR_FIRST_LOCAL_LANE ? lanes->board : NULL;
    if (!bpsr_uplinks_add(lane->dialled_into, lane->number, &done->connection,
                          &lanes->uplink_watcher))
        bpsr_member_report_no_memory(lanes->context->member);
    end_dial(dial);
}

static bool start_dial(struct bpsr_lanes *lanes, struct bpsr_lane *lane, struct bpsr_uplinks *into,
                       struct bpsr_endpoint endpoint, uint32_t core) {
    const struct bpsr_context *context = lanes->context;
    struct bpsr_lane_dial *dial = malloc(sizeof *dial);
    if (dial == NULL)
        return false;
    *dial = (struct bpsr_lane_dial){.lanes = lanes,
                                    .lane = lane,
                                    .endpoint = endpoint,
                                    .all_ended_ns = context->core->now_ns + BPSR_SECOND +
                                                    bpsr_handshake_timeout_ns(&lanes->credentials)};
    lane->dial = dial;
    lane->dialled_into = into;
    lane->is_linked = false;
    lanes->unlinked++;
    lanes->dials_running++;
    bpsr_dial_start(&dial->dial, context->core, &endpoint, &lanes->credentials,
                    (struct bpsr_link_claim){.name = bpsr_link_new_name(),
                                             .rank = context->roster.node,
                                             .lane = (uint16_t)core,
                                             .relays = into != &lane->station->uplinks,
                                             .epoch = lanes->epoch},
                    dialed);
    return true;
}

static void give_dial_up(struct bpsr_lane *lane) {
    struct bpsr_lane_dial *dial = lane->dial;
    if (dial == NULL)
        return;
    dial->lane = NULL;
    lane->dial = NULL;
    bpsr_dial_cancel(&dial->dial);
    if (bpsr_timer_running(&dial->hold))
        bpsr_timer_start(dial->dial.core, &dial->hold, 0, report_failure);
}

void bpsr_dialler_give_up(struct bpsr_lanes *lanes, struct bpsr_lane *lane) {
    give_dial_up(lane);
    stop_awaiting(lanes, lane);
}

void bpsr_dialler_stop(struct bpsr_lanes *lanes) {
    BPSR_LIST_EACH (node, &lanes->all) {
        give_dial_up(lane_at(node));
    }
}

/* ---- Lanes ---- */

static struct bpsr_lane *new_lane(struct bpsr_lanes *lanes, uint32_t number, uint32_t node,
                                  uint32_t link, int way) {
    struct bpsr_lane *lane = malloc(sizeof *lane);
    if (lane == NULL)
        return NULL;
    *lane = (struct bpsr_lane){
        .by_number.id.low = number,
        .station = &lanes->stations[link % BPSR_FIRST_LOCAL_LANE % lanes->station_count],
        .number = number,
        .node = node,
        .link = link,
        .way = way,
        .is_linked = true};
    bpsr_list_init(&lane->partitions);
    bpsr_list_init(&lane->results);
    bpsr_list_init(&lane->salvaged);
    bpsr_map_insert(&lanes->by_number, &lane->by_number);
    bpsr_list_append(&lanes->all, &lane->in_lanes);
    return lane;
}

static struct bpsr_lane *new_local_lane(struct bpsr_lanes *lanes, uint32_t number) {
    const struct bpsr_context *context = lanes->context;
    uint32_t index = number - BPSR_FIRST_LOCAL_LANE;
    uint32_t node = context->local_ranks.ranks[index / context->local_lanes];
    struct bpsr_lane *lane = new_lane(lanes, number, node, number, BPSR_LANE_LOCAL);
    return lane != NULL && start_dial(lanes, lane, &lane->station->uplinks,
                                      bpsr_near_endpoint(context->roster.job, node, 0),
                                      index % context->local_lanes)
               ? lane
               : NULL;
}

static struct bpsr_endpoint endpoint_of(const struct bpsr_context *context,
                                        const struct bpsr_placement *placement,
                                        const struct bpsr_planned_lane *planned) {
    struct bpsr_endpoint endpoint = placement->shares[planned->share].service.endpoint;
    if (placement->dials_near && context->settings.shared_memory &&
        planned->machine == context->roster.machine_of[context->roster.node])
        return bpsr_near_endpoint(context->roster.job, planned->node,
                                  planned->node < context->roster.size ? 0 : endpoint.port);
    if (endpoint.host[0] == '\0')
        bpsr_address_host(&context->member->scheduler_address, endpoint.host, sizeof endpoint.host);
    return endpoint;
}

/* The machine's ranks take turns to be a lane's relay, and then their cores do. */
static struct bpsr_lane *new_planned_lane(struct bpsr_lanes *lanes,
                                          const struct bpsr_placement *placement,
                                          const struct bpsr_planned_lane *planned) {
    const struct bpsr_context *context = lanes->context;
    const struct bpsr_local_ranks *local_ranks = &context->local_ranks;
    uint32_t number = planned->number, link = number, local_index = local_ranks->own_index,
             core = 0;
    int way = BPSR_LANE_DIRECT;
    if (context->local_lanes > 0 && local_ranks->count > 1) {
        int32_t its_index = bpsr_local_index_of(local_ranks, planned->node);
        way = its_index >= 0 ? BPSR_LANE_AT_RELAY : BPSR_LANE_RELAYED;
        local_index = its_index >= 0 ? (uint32_t)its_index : number % local_ranks->count;
        core =
            (its_index >= 0 ? planned->core : number / local_ranks->count) % context->local_lanes;
        link = BPSR_FIRST_LOCAL_LANE + local_index * context->local_lanes + core;
    }
    struct bpsr_lane *lane = new_lane(lanes, number, planned->node, link, way);
    if (lane == NULL || local_index != local_ranks->own_index ||
        (way == BPSR_LANE_AT_RELAY && context->roster.machine_count == 1))
        return lane;
    struct bpsr_uplinks *into =
        way == BPSR_LANE_DIRECT ? &lane->station->uplinks : bpsr_server_relay(lanes->relay, core);
    return start_dial(lanes, lane, into, endpoint_of(context, placement, planned), planned->core)
               ? lane
               : NULL;
}

static bool drop_lane(struct bpsr_lanes *lanes, struct bpsr_lane *lane) {
    give_dial_up(lane);
    if (lane->dialled_into != NULL && !bpsr_uplinks_drop(lane->dialled_into, lane->number))
        return false;
    bpsr_recovery_forget(lane);
    lanes->unlinked -= !lane->is_linked;
    bpsr_map_remove(&lanes->by_number, &lane->by_number);
    bpsr_list_remove(&lane->in_lanes);
    bpsr_station_free_lane(lane);
    return true;
}

/* The variables, by which it was checked at the start, may not have shown the job's size. */
static void check_locked_memory(const struct bpsr_lanes *lanes,
                                const struct bpsr_placement *placement) {
    const struct bpsr_context *context = lanes->context;
    const struct bpsr_roster *roster = &context->roster;
    int64_t far = 0, own = 0;
    for (uint32_t i = 0; i < lanes->plan.lane_count; i++) {
        const struct bpsr_planned_lane *planned = &lanes->plan.lanes[i];
        struct bpsr_endpoint endpoint = endpoint_of(context, placement, planned);
        own += planned->node == roster->node;
        far += planned->node != roster->node && !bpsr_endpoint_is_abstract(&endpoint);
    }
    int64_t circuits = far / context->local_ranks.count + own * (roster->machine_count - 1);
    struct bpsr_fault fault;
    if (bpsr_fabric_check_room(circuits, &fault) != 0)
        bpsr_member_report(context->member, BPSR_NO_NODE, &fault);
}

bool bpsr_dialler_follow(struct bpsr_lanes *lanes, const struct bpsr_placement *placement) {
    const struct bpsr_context *context = lanes->context;
    uint32_t local =
        context->local_ranks.count > 1 ? context->local_ranks.count * context->local_lanes : 0;
    free(lanes->planned);
    if ((lanes->planned = calloc(lanes->plan.lane_count, sizeof(struct bpsr_lane *))) == NULL)
        return false;
    if (lanes->by_number.count == 0) {
        lanes->credentials = context->member->credentials;
        lanes->credentials.job = context->roster.job;
        lanes->uplink_watcher =
            (struct bpsr_uplink_watcher){on_welcomed, on_broke, bpsr_recovery_note_cut};
        if (context->settings.rdma)
            check_locked_memory(lanes, placement);
    }
    for (uint32_t number = BPSR_FIRST_LOCAL_LANE; local > 0; number++, local--) {
        struct bpsr_lane *lane = bpsr_lanes_find(lanes, number);
        if (lane == NULL && (lane = new_local_lane(lanes, number)) == NULL)
            return false;
        lane->epoch = lanes->epoch;
    }
    for (uint32_t i = 0; i < lanes->plan.lane_count; i++) {
        const struct bpsr_planned_lane *planned = &lanes->plan.lanes[i];
        struct bpsr_lane *lane = bpsr_lanes_find(lanes, planned->number);
        if (lane == NULL && (lane = new_planned_lane(lanes, placement, planned)) == NULL)
            return false;
        lane->epoch = lanes->epoch;
        lanes->planned[i] = lane;
    }
    BPSR_LIST_EACH (node, &lanes->all) {
        struct bpsr_lane *lane = lane_at(node);
        if (lane->epoch != lanes->epoch && bpsr_list_empty(&lane->partitions) &&
            !drop_lane(lanes, lane))
            return false;
    }
    say_if_linked(lanes);
    return true;
}
