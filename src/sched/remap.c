/* Takes a running job from its weights to those that are due, a bounded step at a time.
 *
 * The ranks get the new placement, and move the partitions whose lanes have changed. Once all are
 * READY, couriers hand the servers' state over, and then the epoch is SETTLED. Only calls on state
 * that is moving wait for that. A new server is listed with no weight until all have dialled it. */
#include "sched/remap.h"

#include <math.h>

#define HAND_OVER_NS (60 * BPSR_MILLISECOND) /* What a step aims at. */
#define INVENTORY_LIFE_NS (500 * BPSR_MILLISECOND)
#define REFUSED_DRAIN_PERIOD_NS (2 * BPSR_SECOND)

enum {
    SMALLEST_STEP_BYTES = 256 * 1024,
    LARGEST_STEP_BYTES = 64 << 20,
    RESTS_PER_STEP = 2,
    LANES_PER_RANK = 16,
};

static bool is_listed(const struct bpsr_seat *seat) {
    return seat->state >= BPSR_SEAT_LISTED;
}

static void await(struct bpsr_seat *rank, struct bpsr_frame frame, const void *body) {
    rank->is_awaited = true;
    rank->placer->awaited++;
    bpsr_seat_send(rank, frame, body);
}

/* ---- Placements ---- */

/* Every lane costs each machine a connection, and spreads its bytes over shorter writes. Servers'
 * reactors beyond what the ranks can keep busy would give nothing for that. */
static int64_t most_lanes_each(const struct bpsr_placer *placer) {
    int64_t useful = 0;
    for (uint32_t rank = 0; rank < placer->roster.size; rank++)
        useful += bpsr_max(placer->seats[rank]->service.lane_count, LANES_PER_RANK);
    return bpsr_max(useful / (placer->seat_count - placer->roster.size), 1);
}

void bpsr_remap_list(struct bpsr_seat *seat) {
    struct bpsr_placer *placer = seat->placer;
    /* Small jobs would all crowd onto a shared server's first reactors. */
    if (!bpsr_seat_is_rank(seat) && !placer->shares_servers)
        seat->service.lane_count =
            (uint32_t)bpsr_min(seat->service.lane_count, most_lanes_each(placer));
    /* Its neighbours reach it by their local lanes. */
    if (seat->has_neighbours && placer->local_lanes > 0)
        seat->service.lane_count =
            (uint32_t)bpsr_min(seat->service.lane_count, placer->local_lanes);
    seat->state = BPSR_SEAT_LISTED;
    seat->first_lane = placer->next_lane + 1;
    placer->next_lane += seat->service.lane_count;
    placer->must_place = true;
}

static int by_machine(const void *a, const void *b) {
    const struct bpsr_seat *one = *(struct bpsr_seat *const *)a;
    const struct bpsr_seat *other = *(struct bpsr_seat *const *)b;
    if (one->machine != other->machine)
        return one->machine < other->machine ? -1 : 1;
    return one->number < other->number ? -1 : 1;
}

static void order(struct bpsr_placer *placer) {
    placer->listed_count = 0;
    BPSR_EACH_SEAT (seat, placer) {
        if (is_listed(seat))
            placer->listed[placer->listed_count++] = seat;
    }
    qsort(placer->listed, placer->listed_count, sizeof(struct bpsr_seat *), by_machine);
}

/* A server counts from when it has a share, or has been found too slow for one. */
static void describe(const struct bpsr_placer *placer, struct bpsr_placement *placement) {
    for (uint32_t i = 0; i < placer->listed_count; i++) {
        struct bpsr_seat *seat = placer->listed[i];
        seat->serves |= seat->weight > 0;
        placement->server_count += !bpsr_seat_is_rank(seat) && !seat->is_newcomer && !seat->is_lost;
        placement->shares[placement->share_count++] =
            (struct bpsr_share){seat->number,     seat->machine, seat->weight,
                                seat->first_lane, seat->serves,  (float)seat->speed.share,
                                seat->service};
    }
}

void bpsr_remap_place(struct bpsr_placer *placer) {
    order(placer);
    placer->restores = placer->must_restore && !bpsr_losses_have_weight(placer);
    placer->must_restore &= !placer->restores;
    struct bpsr_placement placement = {
        .partition_bytes = bpsr_partition_bytes_for(placer->partition_bytes),
        .local_lanes = placer->local_lanes,
        .sums_locally = placer->sums_locally,
        .dials_near = !placer->dials_far,
        /* Also without servers, so that the link is known when the first comes. */
        .wants_rates = placer->default_share == BPSR_UNSET,
        .restores = placer->restores,
        .is_repeat = placer->is_resuming,
        .lanes_used = placer->next_lane,
        .shares = calloc(placer->listed_count + 1, sizeof(struct bpsr_share))};
    size_t capacity = sizeof placement + placer->listed_count * sizeof(struct bpsr_share);
    struct bpsr_codec codec = bpsr_writer(malloc(capacity), capacity);
    bool has_memory = placement.shares != NULL && codec.bytes != NULL;
    if (has_memory) {
        describe(placer, &placement);
        bpsr_code_placement(&codec, &placement);
        placer->awaited = placer->ranks_linked = 0;
        placer->must_place = placer->is_resuming = false;
        placer->epoch++;
        struct bpsr_frame frame = {
            .kind = BPSR_FRAME_PLACEMENT, .length = codec.used, .index = placer->epoch};
        for (uint32_t rank = 0; rank < placer->roster.size; rank++) {
            if (!placer->seats[rank]->has_left)
                await(placer->seats[rank], frame, codec.bytes);
            else /* It may be keeping a lost lane's results. */
                bpsr_seat_send(placer->seats[rank], frame, codec.bytes);
        }
        if (placement.server_count != placer->server_count && placer->state > BPSR_PLACER_LINKING)
            bpsr_log(placer->log, BPSR_LOG_NOTICE, "the job goes on with %u server%s",
                     placement.server_count, bpsr_plural(placement.server_count));
        placer->server_count = placement.server_count;
    }
    free(codec.bytes);
    free(placement.shares);
    if (!has_memory)
        placer->handler->failed(placer, &bpsr_no_memory);
}

/* ---- Handing over ---- */

static bool is_courier(const struct bpsr_seat *rank, uint32_t *last_machine) {
    if (rank->has_left || rank->machine == *last_machine)
        return false;
    *last_machine = rank->machine;
    return true;
}

static void hand_over(struct bpsr_placer *placer) {
    struct bpsr_frame frame = {.kind = BPSR_FRAME_HAND_OVER};
    uint32_t machine = BPSR_NO_MACHINE;
    placer->begun_ns = placer->core->now_ns;
    placer->must_repeat = false;
    BPSR_EACH_SEAT (seat, placer) {
        seat->stored_bytes = seat->busiest_bytes = 0;
        seat->capacity_bytes = seat->serves ? 0 : seat->service.memory_bytes;
        frame.value += bpsr_seat_is_rank(seat) && is_courier(seat, &machine);
    }
    machine = BPSR_NO_MACHINE;
    for (uint32_t rank = 0; frame.index < frame.value; rank++) {
        if (is_courier(placer->seats[rank], &machine)) {
            await(placer->seats[rank], frame, NULL);
            frame.index++;
        }
    }
}

static void note_stocks(const struct bpsr_placer *placer, struct bpsr_codec *body) {
    while (!body->bad && body->used < body->capacity) {
        struct bpsr_lane_stock lane = {0};
        BPSR_CODE(body, lane);
        struct bpsr_seat *seat = body->bad ? NULL : bpsr_placer_seat(placer, (uint32_t)lane.node);
        if (seat != NULL) {
            seat->stored_bytes += lane.stock.stored_bytes;
            seat->busiest_bytes += lane.stock.busiest_bytes;
            seat->capacity_bytes += lane.stock.stored_bytes + lane.stock.free_bytes;
        }
    }
}

static void restore(struct bpsr_placer *placer) {
    placer->state = BPSR_PLACER_RESTORING;
    placer->moving_bytes = 0;
    for (uint32_t rank = 0; rank < placer->roster.size; rank++) {
        if (!placer->seats[rank]->has_left)
            await(placer->seats[rank],
                  (struct bpsr_frame){.kind = BPSR_FRAME_RESTORE,
                                      .value = placer->may_lack_contributions},
                  NULL);
    }
}

static void settle(struct bpsr_placer *placer) {
    int64_t now_ns = placer->core->now_ns;
    int64_t carrying_ns = bpsr_max(now_ns - placer->begun_ns - placer->inventory_ns, 1);
    if (placer->moving_bytes >= placer->step_bytes) {
        placer->step_bytes *= fmin(fmax((double)HAND_OVER_NS / (double)carrying_ns, 0.5), 2);
        placer->rest_until_ns = now_ns + RESTS_PER_STEP * carrying_ns;
    }
    for (uint32_t rank = 0; rank < placer->roster.size; rank++) {
        if (!placer->seats[rank]->has_left)
            bpsr_seat_send(placer->seats[rank], (struct bpsr_frame){.kind = BPSR_FRAME_SETTLED},
                           NULL);
    }
}

static void heard_from(struct bpsr_seat *rank) {
    struct bpsr_placer *placer = rank->placer;
    rank->is_awaited = false;
    if (--placer->awaited > 0)
        return;
    if (placer->state == BPSR_PLACER_MOVING || placer->must_repeat) {
        placer->state += placer->state == BPSR_PLACER_MOVING;
        hand_over(placer);
        return;
    }
    if (placer->state == BPSR_PLACER_HANDING_OVER && placer->restores) {
        restore(placer);
        return;
    }
    if (placer->state != BPSR_PLACER_INVENTORY)
        settle(placer);
    else
        placer->inventory_ns = placer->core->now_ns - placer->begun_ns;
    placer->inventory_ended_ns = placer->state != BPSR_PLACER_RESTORING ? placer->core->now_ns : 0;
    placer->state = BPSR_PLACER_STEADY;
    bpsr_remap_review(placer);
}

bool bpsr_remap_frame(struct bpsr_seat *rank, const struct bpsr_frame *frame,
                      struct bpsr_codec *body) {
    const struct bpsr_placer *placer = rank->placer;
    bool is_ready = frame->kind == BPSR_FRAME_READY;
    if (frame->index < placer->epoch)
        return true; /* It had been begun for the last scheduler. */
    if (!rank->is_awaited ||
        (is_ready ? placer->state != BPSR_PLACER_MOVING : placer->state < BPSR_PLACER_HANDING_OVER))
        return false;
    note_stocks(placer, body);
    if (!body->bad)
        heard_from(rank);
    return !body->bad;
}

void bpsr_remap_note_leaver(struct bpsr_seat *rank) {
    rank->placer->must_repeat |= rank->is_awaited && rank->placer->state != BPSR_PLACER_RESTORING;
    if (rank->is_awaited)
        heard_from(rank);
    bpsr_remap_review(rank->placer);
}

/* ---- Choosing the next step ---- */

/* Gives why servers can't drain now, or NULL. */
static const char *deal(struct bpsr_placer *placer) {
    const char *obstacle = bpsr_placer_is_frozen(placer)
                               ? "a rank has shut down; it will when the job ends"
                               : bpsr_shares_deal(placer, true);
    if (obstacle != NULL && bpsr_shares_deal(placer, false) != NULL) {
        BPSR_EACH_SEAT (seat, placer)
            seat->due = seat->is_lost ? 0 : bpsr_seat_fraction(seat);
    }
    return obstacle;
}

/* False while a rank's server is due a weight that it can't take yet. */
static bool change_list(struct bpsr_seat *seat, const char *obstacle, bool is_frozen) {
    struct bpsr_placer *placer = seat->placer;
    bool is_rank = bpsr_seat_is_rank(seat);
    bool is_wanted = is_rank ? seat->due > 0 : !seat->is_draining || obstacle != NULL;
    if (is_frozen || seat->is_lost)
        return true;
    if (is_wanted && seat->state == BPSR_SEAT_IDLE && is_rank) {
        seat->state = BPSR_SEAT_ASKED;
        bpsr_seat_send(seat, (struct bpsr_frame){.kind = BPSR_FRAME_SERVE}, NULL);
    } else if (is_wanted && seat->state == BPSR_SEAT_LISTENING) {
        bpsr_remap_list(seat);
    } else if (!is_wanted && is_listed(seat) && seat->weight == 0) {
        seat->state = BPSR_SEAT_IDLE;
        seat->has_drained = !is_rank;
        seat->serves &= !is_rank;
        placer->must_place = true;
    }
    return seat->due == 0 || seat->state == BPSR_SEAT_LINKED;
}

static uint32_t due_weight(const struct bpsr_seat *seat) {
    return (uint32_t)ceil(seat->due * BPSR_WHOLE_JOB);
}

static bool is_on_target(const struct bpsr_placer *placer) {
    BPSR_EACH_SEAT (seat, placer) {
        /* A limit of memory moves with every inventory, which is no reason to move state. */
        int64_t due = due_weight(seat);
        if ((due > 0) != (seat->weight > 0) || llabs(due - seat->weight) > due / 200 + 1)
            return false;
    }
    return true;
}

/* State changes lanes wherever the end of an arc sweeps over it. */
static void take_step(struct bpsr_placer *placer) {
    double stored_bytes = 0, shift = 0, swept = 0, most_bytes = LARGEST_STEP_BYTES;
    order(placer);
    for (uint32_t i = 0; i < placer->listed_count; i++) {
        const struct bpsr_seat *seat = placer->listed[i];
        stored_bytes += (double)seat->stored_bytes;
        shift += seat->due - bpsr_seat_fraction(seat);
        swept += fabs(shift) * seat->service.lane_count;
        /* A lane may be given records before it is rid of others. */
        if (seat->due > 0 && seat->capacity_bytes > 0)
            most_bytes = fmin(most_bytes, (double)seat->capacity_bytes / 20);
    }
    placer->step_bytes = fmax(fmin(placer->step_bytes, most_bytes), SMALLEST_STEP_BYTES);
    placer->moving_bytes = stored_bytes * fmin(swept, 1);
    double part =
        placer->moving_bytes > placer->step_bytes ? placer->step_bytes / stored_bytes / swept : 1;
    BPSR_EACH_SEAT (seat, placer)
        seat->weight = (uint32_t)ceil((1 - part) * seat->weight + part * due_weight(seat));
    bpsr_rates_forget(placer);
    placer->must_place = true;
}

static void review(struct bpsr_timer *timer);

static void refuse_drain(struct bpsr_seat *server, const char *obstacle) {
    struct bpsr_placer *placer = server->placer;
    struct bpsr_fault fault;
    bpsr_fail(&fault, BPSR_ERR_RESOURCE, "this server can't drain yet, because %s", obstacle);
    if (!server->is_refused) {
        bpsr_seat_warn(server, fault);
        bpsr_log(placer->log, BPSR_LOG_WARNING, "%s can't drain yet, because %s",
                 bpsr_seat_name(server).text, obstacle);
    }
    server->is_refused = true;
    bpsr_timer_start(placer->core, &placer->review, REFUSED_DRAIN_PERIOD_NS, review);
}

static void review(struct bpsr_timer *timer) {
    struct bpsr_placer *placer = BPSR_CONTAINER(timer, struct bpsr_placer, review);
    int64_t now_ns = placer->core->now_ns;
    bool has_inventory =
        placer->inventory_ended_ns != 0 &&
        now_ns < bpsr_max(placer->inventory_ended_ns, placer->rest_until_ns) + INVENTORY_LIFE_NS;
    bool has_drain = false, are_linked = true;
    if (placer->state != BPSR_PLACER_STEADY)
        return;
    BPSR_EACH_SEAT (seat, placer) {
        has_drain |= seat->is_draining;
        /* A rank that left before it had heard may still have links to it. */
        if (seat->has_drained && !placer->has_leavers) {
            placer->seats[seat->number] = NULL;
            bpsr_remap_review(placer);
            placer->handler->released(seat, NULL);
            return;
        }
    }
    const char *obstacle = deal(placer);
    bool is_frozen = bpsr_placer_is_frozen(placer), is_mending = bpsr_losses_have_weight(placer);
    bpsr_losses_mend(placer);
    if (!has_inventory && (has_drain || !is_on_target(placer)) && !placer->must_place &&
        !is_mending) {
        placer->state = BPSR_PLACER_INVENTORY;
        hand_over(placer);
        return;
    }
    BPSR_EACH_SEAT (seat, placer) {
        are_linked &= change_list(seat, obstacle, is_frozen);
        if (seat->is_draining && obstacle != NULL && has_inventory)
            refuse_drain(seat, obstacle);
    }
    placer->moving_bytes = 0;
    if (!is_on_target(placer) && are_linked && has_inventory && !is_mending) {
        if (now_ns >= placer->rest_until_ns)
            take_step(placer);
        else
            bpsr_timer_start(placer->core, timer, placer->rest_until_ns - now_ns, review);
    }
    placer->is_on_target = is_on_target(placer);
    if (placer->must_place) {
        placer->state = BPSR_PLACER_MOVING;
        bpsr_remap_place(placer);
    }
}

void bpsr_remap_review(struct bpsr_placer *placer) {
    placer->is_on_target = false;
    if (placer->seats != NULL)
        bpsr_timer_start(placer->core, &placer->review, 0, review);
}
