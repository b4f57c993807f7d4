#include "worker/lanes/lanes.h"

enum {
    LOCAL_PIECE_BYTES = BPSR_BLOCK_BYTES,
    /* Shared memory has no delay to cover, and pieces that stay in the cache are summed faster. */
    LOCAL_WINDOW_BYTES = 2 << 20,
};

/* One epoch's dials. It outlives its epoch until the last of them has ended. */
struct bpsr_attempt {
    struct bpsr_lanes *lanes;
    uint32_t epoch, count, running;
    bool abandoned, failed;
    const struct bpsr_roster *roster;
    int64_t all_ended_ns; /* By when every rank's dials should have. */
    struct bpsr_timer hold;
    const struct lane_dial *held;
    struct lane_dial {
        struct bpsr_attempt *attempt;
        uint32_t node;
        bool is_near, connected;
        struct bpsr_endpoint endpoint;
        struct bpsr_dial dial;
    } dials[];
};

/* ---- Dialing ---- */

static void free_attempt(struct bpsr_attempt *attempt) {
    for (uint32_t i = 0; i < attempt->count; i++) {
        if (attempt->dials[i].connected)
            bpsr_socket_close(attempt->dials[i].dial.connection.fd);
    }
    attempt->lanes->attempts_alive--;
    free(attempt);
}

static void abandon_attempt(struct bpsr_lanes *lanes) {
    struct bpsr_attempt *attempt = lanes->attempt;
    if (attempt == NULL)
        return;
    lanes->attempt = NULL;
    attempt->abandoned = true;
    bpsr_timer_stop(lanes->member->core, &attempt->hold);
    for (uint32_t i = 0; i < attempt->count; i++)
        bpsr_dial_cancel(&attempt->dials[i].dial);
    if (attempt->running == 0)
        free_attempt(attempt);
}

static void report_failure(const struct lane_dial *lane) {
    struct bpsr_member *member = lane->attempt->lanes->member;
    struct bpsr_frame frame = {.kind = lane->is_near ? BPSR_FRAME_APART : BPSR_FRAME_UNREACHABLE,
                               .index = lane->attempt->epoch,
                               .value = lane->node};
    struct bpsr_fault fault = lane->dial.fault;
    if (fault.status == BPSR_ERR_RESOURCE)
        bpsr_member_report(member, BPSR_NO_NODE, &fault);
    else
        bpsr_member_send_fault(member, frame, &fault);
}

static void report_held(struct bpsr_timer *timer) {
    report_failure(BPSR_CONTAINER(timer, struct bpsr_attempt, hold)->held);
}

static void dialed(struct bpsr_dial *dial) {
    struct lane_dial *lane = BPSR_CONTAINER(dial, struct lane_dial, dial);
    struct bpsr_attempt *attempt = lane->attempt;
    struct bpsr_lanes *lanes = attempt->lanes;
    struct bpsr_frame frame = {.index = attempt->epoch, .value = lane->node};
    lane->connected = dial->fault.status == 0;
    attempt->running--;
    bool watched = lanes->watcher != NULL && !lane->is_near && !attempt->abandoned &&
                   dial->fault.status != BPSR_ERR_RESOURCE;
    if (watched)
        lanes->watcher->dialed(lanes->watcher, attempt->roster, lane->node, &lane->endpoint, dial);
    if (attempt->abandoned) {
        if (attempt->running == 0)
            free_attempt(attempt);
        lanes->quiet(lanes);
    } else if (!attempt->failed && !lane->connected) {
        attempt->failed = true;
        attempt->held = lane;
        if (watched)
            bpsr_timer_start(dial->core, &attempt->hold,
                             bpsr_max(attempt->all_ended_ns - dial->core->now_ns, 0), report_held);
        else
            report_failure(lane);
    } else if (!attempt->failed && attempt->running == 0) {
        frame.kind = BPSR_FRAME_LINKED;
        bpsr_member_send(lanes->member, &frame, NULL);
    }
}

static void dial_server(struct bpsr_attempt *attempt, uint32_t index,
                        const struct bpsr_roster *roster, const struct bpsr_placement *placement) {
    struct bpsr_lanes *lanes = attempt->lanes;
    const struct bpsr_planned_lane *planned = &lanes->plan.lanes[index];
    struct lane_dial *lane = &attempt->dials[index];
    *lane = (struct lane_dial){.attempt = attempt,
                               .node = planned->node,
                               .is_near = placement->dials_near &&
                                          lanes->member->settings->shared_memory &&
                                          planned->machine == roster->machine_of[roster->node]};
    struct bpsr_endpoint endpoint = placement->shares[planned->share].service.endpoint;
    if (lane->is_near)
        endpoint = bpsr_near_endpoint(roster->job, lane->node, false);
    else if (endpoint.host[0] == '\0')
        bpsr_address_host(&lanes->member->scheduler_address, endpoint.host, sizeof endpoint.host);
    lane->endpoint = endpoint;
    bpsr_dial_start(&lane->dial, lanes->member->core, &endpoint, &lanes->credentials,
                    (struct bpsr_lane_claim){roster->node, planned->number, attempt->epoch},
                    dialed);
}

static void dial_local_server(struct bpsr_attempt *attempt, uint32_t index) {
    struct bpsr_lanes *lanes = attempt->lanes;
    uint32_t local = index - lanes->plan.lane_count;
    struct lane_dial *lane = &attempt->dials[index];
    *lane = (struct lane_dial){.attempt = attempt,
                               .node = lanes->seating->ranks[local / lanes->local_lanes],
                               .is_near = true};
    struct bpsr_endpoint endpoint = bpsr_near_endpoint(lanes->credentials.job, lane->node, true);
    bpsr_dial_start(&lane->dial, lanes->member->core, &endpoint, &lanes->credentials,
                    (struct bpsr_lane_claim){lanes->seating->own_seat, local % lanes->local_lanes,
                                             attempt->epoch},
                    dialed);
}

bool bpsr_lanes_dial(struct bpsr_lanes *lanes, const struct bpsr_roster *roster,
                     const struct bpsr_placement *placement, uint32_t epoch) {
    if (lanes->stations != NULL || roster->size == 0)
        return false;
    abandon_attempt(lanes);
    bpsr_plan_destroy(&lanes->plan);
    struct bpsr_attempt *attempt = NULL;
    bool planned = bpsr_plan_init(&lanes->plan, placement);
    lanes->local_lanes = placement->local_lanes;
    uint32_t count =
        bpsr_local_lane(lanes, lanes->seating->count > 1 ? lanes->seating->count : 0, 0);
    if (planned)
        attempt = calloc(1, sizeof *attempt + count * sizeof(struct lane_dial));
    if (attempt == NULL) {
        bpsr_member_report_no_memory(lanes->member);
        return true;
    }
    lanes->credentials = lanes->member->credentials;
    lanes->credentials.job = roster->job;

    lanes->attempt = attempt;
    lanes->attempts_alive++;

    attempt->lanes = lanes;
    attempt->epoch = epoch;
    attempt->roster = roster;
    attempt->all_ended_ns =
        lanes->member->core->now_ns + bpsr_handshake_timeout_ns(&lanes->credentials) + BPSR_SECOND;
    attempt->count = attempt->running = count;
    for (uint32_t i = 0; i < lanes->plan.lane_count; i++)
        dial_server(attempt, i, roster, placement);
    for (uint32_t i = lanes->plan.lane_count; i < count; i++)
        dial_local_server(attempt, i);
    return true;
}

/* ---- Running ---- */

static void station_failed(struct bpsr_station *station) {
    bpsr_member_report(station->owner->member, station->suspect, &station->fault);
}

static void station_fenced(struct bpsr_station *station) {
    station->owner->stations_at_fence--;
    station->owner->quiet(station->owner);
}

static void station_slowed(struct bpsr_station *station) {
    station->owner->slowed(station->owner);
}

static void station_closed(struct bpsr_station *station) {
    for (struct bpsr_list *node; (node = bpsr_list_pop(&station->records)) != NULL;)
        bpsr_list_append(&station->owner->records, node);
    station->owner->stations_open--;
    station->owner->quiet(station->owner);
}

static void prepare_lane(struct bpsr_station *station, uint32_t index, double station_weight) {
    struct bpsr_lanes *lanes = station->owner;
    struct lane_dial *dial = &lanes->attempt->dials[index];
    struct bpsr_lane *lane = &lanes->all[index];
    lane->station = station;
    lane->node = dial->node;
    lane->is_local = index >= lanes->plan.lane_count;
    if (lane->is_local) {
        lane->credit = &station->local_credit;
        lane->fraction = 1.0 / (lanes->attempt->count - lanes->plan.lane_count);
        lane->piece_bytes = LOCAL_PIECE_BYTES;
    } else {
        lane->credit = &station->credit;
        lane->fraction = (double)lanes->plan.lanes[index].weight / station_weight;
        lane->piece_bytes = lanes->plan.lanes[index].piece_bytes;
    }
    lane->connection = dial->dial.connection;
    dial->connected = false;
    bpsr_connection_tune(&lane->connection, lanes->member->settings);
    station->round_trip_ns = bpsr_max(station->round_trip_ns, lane->connection.round_trip_ns);
}

static void start_station(struct bpsr_lanes *lanes, uint32_t index) {
    const struct bpsr_settings *settings = lanes->member->settings;
    const struct bpsr_plan *plan = &lanes->plan;
    struct bpsr_station *station = &lanes->stations[index];
    *station = (struct bpsr_station){.core = &lanes->member->core->reactor->cores[index],
                                     .log = lanes->member->log,
                                     .timeout_ns = settings->peer_timeout_ns,
                                     .first_lane = &lanes->all[index],
                                     .lanes_end = lanes->all + lanes->attempt->count,
                                     .lane_stride = lanes->station_count,

                                     .owner = lanes,
                                     .offered = lanes->offered,
                                     .fenced = station_fenced,
                                     .slowed = station_slowed,
                                     .failed = station_failed,
                                     .closed = station_closed};
    bpsr_list_init(&station->records);
    double weight = 0;
    for (uint32_t i = index; i < plan->lane_count; i += lanes->station_count)
        weight += (double)plan->lanes[i].weight;
    station->credit.share = weight / (double)plan->total_weight;
    station->credit.fixed_bytes = settings->credit_partitions * plan->partition_bytes;
    station->local_credit.share = 1;
    station->local_credit.fixed_bytes =
        settings->credit_partitions != 0 ? station->credit.fixed_bytes : LOCAL_WINDOW_BYTES;
    for (uint32_t i = index; i < lanes->attempt->count; i += lanes->station_count)
        prepare_lane(station, i, weight);
    lanes->round_trip_ns = bpsr_max(lanes->round_trip_ns, station->round_trip_ns);
    bpsr_station_start(station);
}

static void deal_records(struct bpsr_lanes *lanes) {
    for (struct bpsr_list *node; (node = bpsr_list_pop(&lanes->records)) != NULL;) {
        struct bpsr_anchor anchor;
        uint64_t end;
        memcpy(&anchor, BPSR_CONTAINER(node, struct bpsr_handed, node)->body, sizeof anchor);
        bpsr_list_append(&lanes->all[bpsr_plan_find_record(&lanes->plan, &anchor, &end)].records,
                         node);
    }
}

bool bpsr_lanes_start(struct bpsr_lanes *lanes, uint32_t epoch, bool passes_records_on) {
    struct bpsr_attempt *attempt = lanes->attempt;
    if (attempt == NULL || attempt->epoch != epoch || attempt->failed || attempt->running > 0)
        return false;
    uint32_t count = (uint32_t)bpsr_min(lanes->member->core->reactor->core_count, attempt->count);
    lanes->all = calloc(attempt->count, sizeof *lanes->all);
    lanes->stations = calloc(count, sizeof *lanes->stations);
    if (lanes->all == NULL || lanes->stations == NULL) {
        bpsr_member_report_no_memory(lanes->member);
        return true;
    }
    for (uint32_t i = 0; i < attempt->count; i++)
        bpsr_list_init(&lanes->all[i].records);
    if (passes_records_on)
        deal_records(lanes);
    lanes->round_trip_ns = 0;
    lanes->station_count = lanes->stations_open = count;
    for (uint32_t i = 0; i < count; i++)
        start_station(lanes, i);
    abandon_attempt(lanes);
    return true;
}

void bpsr_lanes_fence(struct bpsr_lanes *lanes, enum bpsr_fence fence) {
    lanes->stations_at_fence = lanes->station_count;
    for (uint32_t i = 0; i < lanes->station_count; i++)
        bpsr_station_fence(&lanes->stations[i], fence);
}

void bpsr_lanes_clear(struct bpsr_lanes *lanes) {
    free(lanes->all);
    free(lanes->stations);
    lanes->all = NULL;
    lanes->stations = NULL;
    lanes->station_count = 0;
    lanes->dropped = false;
}

void bpsr_lanes_close(struct bpsr_lanes *lanes, bool goodbye) {
    abandon_attempt(lanes);
    if (lanes->dropped || (goodbye && lanes->left))
        return;
    *(goodbye ? &lanes->left : &lanes->dropped) = true;
    for (uint32_t i = 0; i < lanes->station_count && lanes->stations_open > 0; i++)
        (goodbye ? bpsr_station_leave : bpsr_station_drop)(&lanes->stations[i]);
}

bool bpsr_lanes_busy(const struct bpsr_lanes *lanes) {
    return lanes->attempts_alive > 0 || lanes->stations_open > 0;
}

void bpsr_lanes_destroy(struct bpsr_lanes *lanes) {
    bpsr_plan_destroy(&lanes->plan);
    bpsr_handed_free_all(&lanes->records);
    bpsr_lanes_clear(lanes);
}
