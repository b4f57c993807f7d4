/* Only starts a generation. Servers that come later get no share, and those with one can't drain.
 */
#include "sched/placer.h"

#include "sched/placement.h"

static bool is_rank(const struct bpsr_seat *seat) {
    return seat->join->role == BPSR_ROLE_WORKER;
}

struct bpsr_seat_name bpsr_seat_name(const struct bpsr_seat *seat) {
    struct bpsr_seat_name name;
    snprintf(name.text, sizeof name.text, "%s %u (%s)", is_rank(seat) ? "rank" : "server",
             seat->number - (is_rank(seat) ? 0 : seat->placer->roster.size), seat->origin);
    return name;
}

static void send_fault(struct bpsr_seat *seat, struct bpsr_fault *fault) {
    uint8_t body[sizeof *fault + 8];
    struct bpsr_codec codec = bpsr_writer(body, sizeof body);
    bpsr_code_fault(&codec, fault);
    seat->placer->handler->send(
        seat, &(struct bpsr_frame){.kind = BPSR_FRAME_WAITING, .length = codec.used}, body);
}

static uint32_t count_servers(const struct bpsr_placer *placer, bool only_spare) {
    uint32_t count = 0;
    for (uint32_t i = placer->roster.size; i < placer->seat_count; i++)
        count += placer->seats[i] != NULL && placer->seats[i]->has_roster &&
                 (!only_spare || placer->seats[i]->machine == BPSR_NO_MACHINE);
    return count;
}

static uint32_t weigh(const struct bpsr_seat *seat) {
    const struct bpsr_placer *placer = seat->placer;
    uint32_t machines = placer->roster.machine_count;
    uint32_t spare = count_servers(placer, true) * BPSR_WHOLE_SHARE;
    if (seat->machine == BPSR_NO_MACHINE)
        return bpsr_server_weight(machines, spare, BPSR_WHOLE_SHARE);
    if (is_rank(seat) && (!seat->join->may_serve || placer->avoids_workers))
        return 0;
    for (uint32_t i = 0; is_rank(seat) && i < placer->seat_count; i++) {
        const struct bpsr_seat *other = placer->seats[i];
        if (other != NULL && other->has_roster && other->machine == seat->machine &&
            (!is_rank(other) || (i < seat->number && other->join->may_serve)))
            return 0;
    }
    return bpsr_machine_weight(machines, spare);
}

static void send_placement(struct bpsr_placer *placer) {
    struct bpsr_placement placement = {
        .partition_bytes = placer->partition_bytes != BPSR_UNSET ? placer->partition_bytes
                                                                 : BPSR_DEFAULT_PARTITION_BYTES,
        .local_lanes = !placer->dials_far &&
                       (placer->roster.machine_count > 1 || count_servers(placer, false) == 0),
        .dials_near = !placer->dials_far,
        .server_count = count_servers(placer, false),
        .shares = calloc(placer->seat_count, sizeof(struct bpsr_share))};
    size_t capacity = sizeof placement + placer->seat_count * sizeof(struct bpsr_share);
    struct bpsr_codec codec = bpsr_writer(malloc(capacity), capacity);
    if (placement.shares == NULL || codec.bytes == NULL) {
        placer->handler->failed(placer, &bpsr_no_memory);
    } else {
        for (uint32_t i = 0; i < placer->seat_count; i++) {
            struct bpsr_seat *seat = placer->seats[i];
            if (seat != NULL && seat->has_roster && (seat->serves = weigh(seat) > 0))
                placement.shares[placement.share_count++] =
                    (struct bpsr_share){i, seat->machine, weigh(seat), 0, seat->service};
        }
        bpsr_placement_size_pieces(&placement);
        bpsr_code_placement(&codec, &placement);
        struct bpsr_frame frame = {
            .kind = BPSR_FRAME_PLACEMENT, .length = codec.used, .index = ++placer->epoch};
        placer->is_linking = true;
        placer->awaited = placer->roster.size;
        for (uint32_t i = 0; i < placer->roster.size; i++) {
            placer->seats[i]->awaited = true;
            placer->handler->send(placer->seats[i], &frame, codec.bytes);
        }
    }
    free(codec.bytes);
    free(placement.shares);
}

static void locate(struct bpsr_seat *seat) {
    const struct bpsr_placer *placer = seat->placer;
    seat->machine = is_rank(seat) ? placer->roster.machine_of[seat->number] : BPSR_NO_MACHINE;
    for (uint32_t rank = 0; !is_rank(seat) && rank < placer->roster.size; rank++) {
        if (!bpsr_id_equal(placer->seats[rank]->join->host, seat->join->host))
            continue;
        if (seat->machine != BPSR_NO_MACHINE && seat->machine != placer->roster.machine_of[rank]) {
            seat->machine = BPSR_NO_MACHINE;
            return;
        }
        seat->machine = placer->roster.machine_of[rank];
    }
}

void bpsr_placer_start(struct bpsr_placer *placer, struct bpsr_seat *const *seats, uint32_t count) {
    size_t capacity = 128 + placer->roster.size * (8 + BPSR_HOST_NAME_BYTES);
    uint8_t *body = malloc(capacity);
    placer->seats = calloc(count + BPSR_MAX_SERVERS, sizeof(struct bpsr_seat *));
    if (placer->seats == NULL || body == NULL) {
        free(body);
        placer->handler->failed(placer, &bpsr_no_memory);
        return;
    }
    placer->seat_count = placer->awaited = count;
    for (uint32_t i = 0; i < count; i++) {
        placer->seats[i] = seats[i];
        seats[i]->placer = placer;
        seats[i]->number = i;
        seats[i]->has_roster = seats[i]->awaited = true;
        locate(seats[i]);
    }
    bool somebody_sums = false;
    for (uint32_t i = 0; i < count; i++)
        somebody_sums |= seats[i]->serves = weigh(seats[i]) > 0;
    for (uint32_t i = 0; somebody_sums && i < count; i++) {
        struct bpsr_roster roster = placer->roster;
        roster.node = i;
        roster.serves = seats[i]->serves || !is_rank(seats[i]);
        roster.local_rank = seats[i]->local_rank;
        roster.local_size = seats[i]->local_size;
        roster.server_count = count - roster.size;
        struct bpsr_codec codec = bpsr_writer(body, capacity);
        bpsr_code_roster(&codec, &roster);
        placer->handler->send(
            seats[i], &(struct bpsr_frame){.kind = BPSR_FRAME_ROSTER, .length = codec.used}, body);
    }
    free(body);
    if (!somebody_sums)
        placer->handler->failed(
            placer,
            &(struct bpsr_fault){.status = BPSR_ERR_CONFIG,
                                 .text = "nobody would sum: BPSR_EMBED_SERVER is 0 on every "
                                         "worker; start bpsr-server"});
}

void bpsr_placer_stop(struct bpsr_placer *placer) {
    free(placer->seats);
    placer->seats = NULL;
    placer->seat_count = 0;
}

struct bpsr_seat *bpsr_placer_seat(const struct bpsr_placer *placer, uint32_t number) {
    return number < placer->seat_count ? placer->seats[number] : NULL;
}

void bpsr_placer_add(struct bpsr_placer *placer, struct bpsr_seat *server) {
    server->placer = placer;
    server->machine = BPSR_NO_MACHINE;
    while (bpsr_placer_seat(placer, server->number) != NULL)
        server->number++;
    placer->seats[server->number] = server;
    placer->seat_count += server->number == placer->seat_count;
}

bool bpsr_placer_lose(struct bpsr_seat *server) {
    if (!server->has_roster)
        server->placer->seats[server->number] = NULL;
    return !server->has_roster;
}

void bpsr_placer_drain(struct bpsr_seat *server) {
    if (bpsr_placer_lose(server))
        server->placer->handler->released(server, NULL);
    else
        send_fault(server, &(struct bpsr_fault){.status = BPSR_ERR_TIMEOUT,
                                                .text = "this server can't drain yet"});
}

void bpsr_placer_note_leaver(struct bpsr_seat *rank) {
    rank->has_left = true;
}

static bool route_round(struct bpsr_seat *seat, const struct bpsr_frame *frame,
                        struct bpsr_codec *body) {
    struct bpsr_placer *placer = seat->placer;
    struct bpsr_seat *target = bpsr_placer_seat(placer, frame->value);
    struct bpsr_fault fault;
    bpsr_code_fault(body, &fault);
    if (body->bad || target == NULL)
        return false;
    bpsr_fault_reword(&fault,
                      "%s can't reach %s at %s: %s; open that port (DMLC_PORT fixes it), or "
                      "correct the address with DMLC_NODE_HOST",
                      bpsr_seat_name(seat).text, bpsr_seat_name(target).text,
                      bpsr_endpoint_text(&target->service.endpoint).text, fault.text);
    if (frame->kind == BPSR_FRAME_APART) {
        placer->dials_far = true;
    } else if (is_rank(target) && count_servers(placer, false) > 0) {
        placer->avoids_workers = true;
    } else {
        placer->handler->unreachable(seat, target, &fault);
        return true;
    }
    send_fault(placer->seats[0], &fault);
    send_placement(placer);
    return true;
}

bool bpsr_placer_frame(struct bpsr_seat *seat, const struct bpsr_frame *frame,
                       struct bpsr_codec *body) {
    struct bpsr_placer *placer = seat->placer;
    bool failed_dial = frame->kind == BPSR_FRAME_UNREACHABLE || frame->kind == BPSR_FRAME_APART;
    bool is_linking = failed_dial || frame->kind == BPSR_FRAME_LINKED;
    if (frame->kind == BPSR_FRAME_SLOWED || (is_linking && frame->index < placer->epoch))
        return true;
    if (!seat->awaited || (placer->is_linking ? !is_linking : frame->kind != BPSR_FRAME_SERVING))
        return false;
    if (failed_dial)
        return route_round(seat, frame, body);
    if (!is_linking)
        bpsr_code_service(body, &seat->service);
    if (body->bad)
        return false;
    seat->awaited = false;
    if (--placer->awaited > 0)
        return true;
    if (!is_linking) {
        send_placement(placer);
        return true;
    }
    for (uint32_t i = placer->seat_count; i-- > 0;) {
        if (placer->seats[i] != NULL && placer->seats[i]->has_roster)
            placer->handler->send(
                placer->seats[i],
                &(struct bpsr_frame){.kind = BPSR_FRAME_START, .index = placer->epoch}, NULL);
    }
    placer->handler->started(placer);
    return true;
}

struct bpsr_seat *bpsr_placer_awaited(const struct bpsr_placer *placer) {
    for (uint32_t i = 0; i < placer->seat_count; i++) {
        if (placer->seats[i] != NULL && placer->seats[i]->awaited)
            return placer->seats[i];
    }
    return NULL;
}
