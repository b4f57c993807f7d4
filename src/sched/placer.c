/* A generation's seats, and its way to the start. */
#include <math.h>

#include "sched/remap.h"

enum {
    ENOUGH_LOCAL_LANES = 32 /* From one rank to all of its machine's. */
};

struct bpsr_seat_name bpsr_seat_name(const struct bpsr_seat *seat) {
    struct bpsr_seat_name name;
    bool is_rank = bpsr_seat_is_rank(seat);
    snprintf(name.text, sizeof name.text, "%s %u (%s)", is_rank ? "rank" : "server",
             seat->number - (is_rank ? 0 : seat->placer->roster.size), seat->origin);
    return name;
}

void bpsr_seat_warn(struct bpsr_seat *seat, struct bpsr_fault fault) {
    uint8_t body[sizeof fault + 8];
    struct bpsr_codec codec = bpsr_writer(body, sizeof body);
    bpsr_code_fault(&codec, &fault);
    bpsr_seat_send(seat, (struct bpsr_frame){.kind = BPSR_FRAME_WAITING, .length = codec.used},
                   body);
}

struct bpsr_seat *bpsr_placer_seat(const struct bpsr_placer *placer, uint32_t number) {
    struct bpsr_seat *seat = number < placer->seat_count ? placer->seats[number] : NULL;
    return seat != NULL && !seat->is_lost ? seat : NULL;
}

struct bpsr_seat *bpsr_placer_awaited(const struct bpsr_placer *placer) {
    BPSR_EACH_SEAT (seat, placer) {
        if (seat->is_awaited)
            return seat;
    }
    return NULL;
}

/* ---- Starting ---- */

/* False without the memory. */
static bool send_roster(struct bpsr_seat *seat) {
    struct bpsr_roster roster = seat->placer->roster;
    size_t capacity = bpsr_roster_bytes(&roster);
    struct bpsr_codec codec = bpsr_writer(malloc(capacity), capacity);
    if (codec.bytes == NULL)
        return false;
    roster.node = seat->number;
    roster.serves = seat->due > 0 || !bpsr_seat_is_rank(seat);
    roster.local_rank = seat->local_rank;
    roster.local_size = seat->local_size;
    seat->state = roster.serves ? BPSR_SEAT_ASKED : BPSR_SEAT_IDLE;
    seat->is_unasked = !roster.serves;
    bpsr_code_roster(&codec, &roster);
    bpsr_seat_send(seat, (struct bpsr_frame){.kind = BPSR_FRAME_ROSTER, .length = codec.used},
                   codec.bytes);
    free(codec.bytes);
    return true;
}

/* False if the placer has failed instead. */
static bool make_seats(struct bpsr_placer *placer) {
    size_t most = placer->roster.size + BPSR_MAX_SERVERS;
    if ((placer->seats = calloc(2 * most, sizeof(struct bpsr_seat *))) == NULL) {
        placer->handler->failed(placer, &bpsr_no_memory);
        return false;
    }
    placer->listed = placer->seats + most;
    return true;
}

void bpsr_placer_start(struct bpsr_placer *placer, struct bpsr_seat *const *seats, uint32_t count) {
    static const struct bpsr_fault nobody = {
        .status = BPSR_ERR_CONFIG,
        .text = "nobody would sum: BPSR_EMBED_SERVER is 0 on every worker, and the job has no "
                "server; unset it, or set DMLC_NUM_SERVER and start bpsr-server"};
    if (!make_seats(placer))
        return;
    placer->seat_count = placer->awaited = count;
    placer->roster.server_count = count - placer->roster.size;
    placer->local_lanes = BPSR_MAX_CORES;
    /* A job of one machine has servers only if it asked for them to be used. */
    placer->sums_locally = placer->roster.machine_count > 1 || count == placer->roster.size;
    for (uint32_t i = 0; i < count; i++) {
        placer->seats[i] = seats[i];
        seats[i]->placer = placer;
        seats[i]->number = i;
        seats[i]->is_awaited = true;
        seats[i]->serves = !bpsr_seat_is_rank(seats[i]);
        bpsr_shares_locate(seats[i]);
    }
    const struct bpsr_fault *fault = bpsr_shares_deal(placer, false) != NULL ? &nobody : NULL;
    for (uint32_t i = 0; fault == NULL && i < count; i++)
        fault = send_roster(seats[i]) ? NULL : &bpsr_no_memory;
    if (fault != NULL)
        placer->handler->failed(placer, fault);
}

/* Nothing has run yet, so the weights are those that are due, and all lanes are new. */
static void place_afresh(struct bpsr_placer *placer) {
    BPSR_EACH_SEAT (seat, placer) {
        if (seat->is_newcomer)
            continue;
        seat->weight = (uint32_t)ceil(seat->due * BPSR_WHOLE_JOB);
        seat->state = BPSR_SEAT_IDLE;
        seat->serves = !bpsr_seat_is_rank(seat) || seat->weight > 0;
        if (seat->serves)
            bpsr_remap_list(seat);
    }
    placer->state = BPSR_PLACER_LINKING;
    bpsr_remap_place(placer);
}

static void count_local_lanes(struct bpsr_placer *placer) {
    uint16_t sizes[BPSR_MAX_RANKS] = {0};
    for (uint32_t rank = 0; rank < placer->roster.size; rank++) {
        const struct bpsr_seat *seat = placer->seats[rank];
        int64_t enough = bpsr_max(ENOUGH_LOCAL_LANES / ++sizes[seat->machine], 1);
        placer->local_lanes =
            (uint32_t)bpsr_min(placer->local_lanes, bpsr_min(seat->service.lane_count, enough));
    }
    for (uint32_t rank = 0; rank < placer->roster.size; rank++)
        placer->seats[rank]->has_neighbours = sizes[placer->seats[rank]->machine] > 1;
}

static void place_once_gathered(struct bpsr_seat *seat) {
    struct bpsr_placer *placer = seat->placer;
    seat->is_awaited = false;
    if (--placer->awaited == 0) {
        count_local_lanes(placer);
        place_afresh(placer);
    }
}

static bool on_serving(struct bpsr_seat *seat, struct bpsr_codec *body) {
    struct bpsr_placer *placer = seat->placer;
    bool is_gathered = placer->state == BPSR_PLACER_GATHERING && seat->is_awaited;
    if (!is_gathered && seat->state != BPSR_SEAT_ASKED)
        return false;
    bpsr_code_service(body, &seat->service);
    if (body->bad)
        return false;
    seat->state = seat->state == BPSR_SEAT_ASKED ? BPSR_SEAT_LISTENING : BPSR_SEAT_IDLE;
    seat->capacity_bytes = seat->service.memory_bytes;
    bpsr_remap_review(placer);
    if (is_gathered)
        place_once_gathered(seat);
    return true;
}

static void tell_of_leavers(struct bpsr_seat *server) {
    const struct bpsr_placer *placer = server->placer;
    struct bpsr_rank_set leavers = {0};
    for (uint32_t rank = 0; rank < placer->roster.size; rank++) {
        if (placer->seats[rank]->has_left)
            bpsr_rank_set_add(&leavers, rank);
    }
    bpsr_seat_send(server,
                   (struct bpsr_frame){.kind = BPSR_FRAME_LEAVERS, .length = sizeof leavers},
                   &leavers);
}

/* A rank says so only when it has no dial left, so this counts for all that are listed. One that
 * has left may have been a relay, unless the job had a server to lose. */
static void note_if_linked(struct bpsr_placer *placer) {
    bool is_start = placer->state == BPSR_PLACER_LINKING;
    if (placer->ranks_linked + placer->ranks_left < placer->roster.size ||
        (placer->ranks_left > 0 && !bpsr_losses_lack_heir(placer)))
        return;
    for (uint32_t i = placer->seat_count; i-- > 0;) {
        struct bpsr_seat *seat = placer->seats[i];
        if (seat == NULL || (seat->is_newcomer && seat->state != BPSR_SEAT_LISTED))
            continue;
        if (is_start || seat->is_newcomer)
            bpsr_seat_send(seat, (struct bpsr_frame){.kind = BPSR_FRAME_START}, NULL);
        if (seat->state == BPSR_SEAT_LISTED && placer->ranks_left > 0)
            tell_of_leavers(seat);
        seat->is_unasked = false;
        seat->state += seat->state == BPSR_SEAT_LISTED;
        placer->must_place |= seat->is_newcomer;
        seat->is_newcomer = false;
    }
    bpsr_remap_review(placer);
    if (!is_start)
        return;
    placer->state = BPSR_PLACER_STEADY;
    placer->awaited = 0;
    placer->handler->started(placer);
}

static void on_linked(struct bpsr_seat *rank) {
    struct bpsr_placer *placer = rank->placer;
    rank->linked_epoch = placer->epoch;
    rank->is_awaited &= placer->state != BPSR_PLACER_LINKING;
    placer->ranks_linked++;
    note_if_linked(placer);
}

/* ---- Resuming ---- */

static bool resume_share(struct bpsr_placer *placer, const struct bpsr_share *share) {
    struct bpsr_seat *seat = placer->seats[share->node];
    if (seat == NULL)
        seat =
            bpsr_losses_add(placer, &(struct bpsr_seat){.placer = placer, .number = share->node});
    if (seat == NULL)
        return false;
    seat->state = share->serves ? BPSR_SEAT_LINKED : BPSR_SEAT_LISTED;
    seat->serves = share->serves;
    seat->is_newcomer = !share->serves && !seat->is_lost && !bpsr_seat_is_rank(seat);
    seat->machine = share->machine;
    seat->weight = share->weight;
    seat->first_lane = share->first_lane;
    seat->service = share->service;
    seat->capacity_bytes = share->service.memory_bytes;
    seat->speed.share = seat->speed.good_share = fmin(fmax(share->speed, 0), BPSR_LARGEST_SHARE);
    return true;
}

void bpsr_placer_resume(struct bpsr_placer *placer, struct bpsr_seat *const *seats,
                        const struct bpsr_placement *placement, uint32_t epoch) {
    if (!make_seats(placer))
        return;
    placer->seat_count = placer->roster.size;
    for (uint32_t i = 0; i < placement->share_count; i++)
        placer->seat_count = (uint32_t)bpsr_max(placer->seat_count, placement->shares[i].node + 1);
    for (uint32_t i = 0; i < placer->seat_count; i++) {
        if ((placer->seats[i] = seats[i]) == NULL)
            continue;
        seats[i]->placer = placer;
        seats[i]->number = i;
        bpsr_shares_locate(seats[i]);
    }
    count_local_lanes(placer);
    placer->partition_bytes = (int32_t)placement->partition_bytes;
    placer->local_lanes = placement->local_lanes;
    placer->sums_locally = placement->sums_locally;
    placer->dials_far = !placement->dials_near;
    placer->next_lane = placement->lanes_used;
    placer->server_count = placement->server_count;
    placer->epoch = epoch;
    placer->is_resuming = true;
    placer->state = BPSR_PLACER_MOVING;
    for (uint32_t i = 0; i < placement->share_count; i++) {
        if (!resume_share(placer, &placement->shares[i])) {
            placer->handler->failed(placer, &bpsr_no_memory);
            return;
        }
    }
    bpsr_remap_place(placer);
    if (placer->seats != NULL)
        bpsr_losses_flush(placer);
}

/* ---- Dials that fail ---- */

/* Nodes that count as one machine may be different users, or in different containers. */
static void route_apart(struct bpsr_seat *reporter, struct bpsr_seat *target,
                        struct bpsr_fault *fault) {
    struct bpsr_placer *placer = reporter->placer;
    placer->dials_far = true;
    placer->local_lanes = bpsr_seat_is_rank(target) ? 0 : placer->local_lanes;
    bpsr_fault_reword(
        fault,
        "%s can't share memory with %s, which counts as on its machine: %s; the job uses the "
        "network instead, which is slower; run them as one user in one network namespace",
        bpsr_seat_name(reporter).text, bpsr_seat_name(target).text, fault->text);
    bpsr_seat_warn(placer->seats[0], *fault);
    place_afresh(placer);
}

static void route_round(struct bpsr_seat *reporter, struct bpsr_seat *target,
                        struct bpsr_fault *fault) {
    struct bpsr_placer *placer = reporter->placer;
    bool is_rank = bpsr_seat_is_rank(target), is_start = placer->state == BPSR_PLACER_LINKING;
    bpsr_fault_reword(fault, "%s can't reach %s at %s: %s", bpsr_seat_name(reporter).text,
                      bpsr_seat_name(target).text,
                      bpsr_endpoint_text(&target->service.endpoint).text, fault->text);
    /* Workers that can't reach one another can still use the servers alone. */
    if (is_rank && (is_start ? placer->roster.server_count > 0 : !target->serves)) {
        bpsr_text_append(fault->text, sizeof fault->text,
                         "; only the servers will sum (BPSR_EMBED_SERVER=0 skips this attempt)");
        if (!placer->avoids_workers)
            bpsr_seat_warn(placer->seats[0], *fault);
        placer->avoids_workers = true;
        target->is_unreachable = true;
        bpsr_remap_review(placer);
        if (is_start && bpsr_shares_deal(placer, false) == NULL)
            place_afresh(placer);
        return;
    }
    bpsr_text_append(fault->text, sizeof fault->text,
                     "; open that port (DMLC_PORT fixes it), or correct the address with "
                     "DMLC_NODE_HOST%s",
                     is_rank ? ", or add a bpsr-server" : "");
    if (!is_rank && bpsr_placer_lose(target))
        placer->handler->released(target, fault);
    else
        placer->handler->unreachable(reporter, target, fault);
}

static void give_server_up(struct bpsr_seat *reporter, struct bpsr_seat *server,
                           struct bpsr_fault *fault) {
    struct bpsr_placer *placer = reporter->placer;
    fault->culprit = (struct bpsr_node_id){BPSR_NODE_SERVER, server->number - placer->roster.size};
    bpsr_fault_reword(fault, "%s was lost: %s; reported by %s", bpsr_seat_name(server).text,
                      fault->text, bpsr_seat_name(reporter).text);
    if (bpsr_placer_lose(server))
        placer->handler->released(server, fault);
    else
        placer->handler->unreachable(reporter, server, fault);
}

/* The frame's value is the node, and its lane is 0 for a local one. Its index tells whether that
 * had been in use. */
static bool on_failed_dial(struct bpsr_seat *rank, const struct bpsr_frame *frame,
                           struct bpsr_codec *body) {
    const struct bpsr_placer *placer = rank->placer;
    struct bpsr_seat *target = bpsr_placer_seat(placer, frame->value);
    struct bpsr_fault fault;
    bpsr_code_fault(body, &fault);
    if (body->bad)
        return false;
    bool is_current = target != NULL && (frame->lane == 0 ? placer->local_lanes > 0
                                                          : target->state >= BPSR_SEAT_LISTED &&
                                                                frame->lane - target->first_lane <
                                                                    target->service.lane_count);
    if (is_current && frame->kind == BPSR_FRAME_APART && placer->state == BPSR_PLACER_LINKING)
        route_apart(rank, target, &fault);
    else if (is_current && frame->index != 0 && !bpsr_seat_is_rank(target))
        give_server_up(rank, target, &fault);
    else if (is_current)
        route_round(rank, target, &fault);
    return true;
}

bool bpsr_placer_frame(struct bpsr_seat *seat, const struct bpsr_frame *frame,
                       struct bpsr_codec *body) {
    struct bpsr_placer *placer = seat->placer;
    if (frame->kind == BPSR_FRAME_SERVING)
        return on_serving(seat, body);
    if (!bpsr_seat_is_rank(seat) || placer->state == BPSR_PLACER_GATHERING)
        return false;
    switch (frame->kind) {
    case BPSR_FRAME_LINKED:
        if (frame->index == placer->epoch && seat->linked_epoch != placer->epoch && !seat->has_left)
            on_linked(seat);
        return frame->index <= placer->epoch;
    case BPSR_FRAME_UNREACHABLE:
    case BPSR_FRAME_APART:
        return on_failed_dial(seat, frame, body);
    case BPSR_FRAME_READY:
    case BPSR_FRAME_HANDED_OVER:
        return bpsr_remap_frame(seat, frame, body);
    case BPSR_FRAME_RESULT:
    case BPSR_FRAME_CUT:
        return bpsr_losses_frame(seat, frame, body);
    case BPSR_FRAME_RATES:
        return bpsr_rates_hear(placer, frame, body);
    default:
        return false;
    }
}

/* ---- Coming and going ---- */

void bpsr_placer_add(struct bpsr_placer *placer, struct bpsr_seat *server) {
    server->placer = placer;
    server->is_late = server->is_newcomer = true;
    for (server->number = placer->roster.size;
         server->number < placer->seat_count && placer->seats[server->number] != NULL;)
        server->number++;
    if (server->number == placer->roster.size + BPSR_MAX_SERVERS) {
        placer->handler->released(server, &(struct bpsr_fault){.status = BPSR_ERR_RESOURCE,
                                                               .text = "the job has no room"});
        return;
    }
    placer->seats[server->number] = server;
    placer->seat_count += server->number == placer->seat_count;
    bpsr_shares_locate(server);
    bpsr_rates_start_small(server);
    if (bpsr_placer_is_frozen(placer))
        bpsr_seat_warn(server, (struct bpsr_fault){.status = BPSR_ERR_LEFT,
                                                   .text = "a job won't use this server, because a "
                                                           "rank of it has shut down"});
    if (!send_roster(server) && bpsr_placer_lose(server))
        placer->handler->released(server, &bpsr_no_memory);
}

static void forget(struct bpsr_seat *server) {
    struct bpsr_placer *placer = server->placer;
    placer->seats[server->number] = NULL;
    for (uint32_t i = 0; i < placer->listed_count; i++) {
        placer->must_place |= placer->listed[i] == server;
        placer->listed[i] = placer->listed[i] != server ? placer->listed[i] : NULL;
    }
}

/* A job didn't choose its pool's servers, and one that is out of reach would fail every job. */
static bool start_without(struct bpsr_seat *server) {
    struct bpsr_placer *placer = server->placer;
    server->has_drained = placer->shares_servers;
    if (!server->has_drained || bpsr_shares_deal(placer, false) != NULL) {
        server->has_drained = false;
        bpsr_shares_deal(placer, false);
        return false;
    }
    forget(server);
    if (placer->state == BPSR_PLACER_LINKING)
        place_afresh(placer);
    else if (server->is_awaited)
        place_once_gathered(server);
    return true;
}

bool bpsr_placer_lose(struct bpsr_seat *server) {
    struct bpsr_placer *placer = server->placer;
    if (!server->serves || server->has_drained)
        forget(server);
    else if (placer->state <= BPSR_PLACER_LINKING)
        return start_without(server);
    else if (bpsr_losses_add(placer, server) == NULL)
        return false;
    bpsr_losses_flush(placer);
    bpsr_remap_review(placer);
    return true;
}

void bpsr_placer_drain(struct bpsr_seat *server) {
    server->is_draining = true;
    server->is_refused = false;
    bpsr_remap_review(server->placer);
    if (!server->serves && bpsr_placer_lose(server))
        server->placer->handler->released(server, NULL);
}

void bpsr_placer_note_leaver(struct bpsr_seat *rank) {
    rank->placer->has_leavers = true;
    bpsr_remap_review(rank->placer);
}

void bpsr_placer_note_parted(struct bpsr_seat *rank) {
    struct bpsr_placer *placer = rank->placer;
    if (rank->has_left)
        return;
    rank->has_left = true;
    rank->is_unreachable |= rank->state != BPSR_SEAT_LINKED;
    placer->ranks_left++;
    placer->ranks_linked -= rank->linked_epoch == placer->epoch;
    note_if_linked(placer);
    bpsr_remap_note_leaver(rank);
}

void bpsr_placer_note_gone(struct bpsr_seat *rank) {
    rank->is_gone = true;
    /* It had no scheduler to wait for. */
    rank->placer->may_lack_contributions |= !rank->has_left;
    bpsr_placer_note_parted(rank);
    bpsr_losses_note_gone(rank);
}

void bpsr_placer_stop(struct bpsr_placer *placer) {
    bpsr_timer_stop(placer->core, &placer->review);
    bpsr_losses_stop(placer);
    free(placer->seats);
    placer->seats = placer->listed = NULL;
    placer->seat_count = placer->listed_count = 0;
}
