/* A running job's lost servers. Their last results are gathered from every machine and sent to
 * every machine, which is the only time that bytes of tensors pass through the scheduler. Their
 * weights go to their neighbours, so that no other lane changes at once. */
#include "net/results.h"
#include "sched/remap.h"

struct lost_server {
    struct bpsr_seat seat;
    struct bpsr_application application;
};

struct bpsr_gathered {
    struct bpsr_map_node by_id;
    struct bpsr_result *result;
};

struct bpsr_seat *bpsr_losses_add(struct bpsr_placer *placer, const struct bpsr_seat *server) {
    struct lost_server *lost = malloc(sizeof *lost);
    if (lost == NULL)
        return NULL;
    *lost = (struct lost_server){*server, {.role = BPSR_ROLE_SERVER}};
    lost->seat.application = &lost->application;
    lost->seat.origin = "lost";
    lost->seat.is_lost = true;
    lost->seat.is_draining = lost->seat.is_newcomer = lost->seat.speed.is_measured = false;
    placer->seats[server->number] = &lost->seat;
    for (uint32_t i = 0; i < placer->listed_count; i++)
        placer->listed[i] = placer->listed[i] != server ? placer->listed[i] : &lost->seat;
    placer->must_restore = placer->must_place = true;
    return &lost->seat;
}

/* ---- Results ---- */

static void drop_results(struct bpsr_flush *flush) {
    for (size_t i = 0; i < flush->count; i++) {
        free(flush->results[i]->result);
        free(flush->results[i]);
    }
    free(flush->results);
    bpsr_map_destroy(&flush->known, NULL);
    *flush = (struct bpsr_flush){0};
}

static int in_order_of_making(const void *a, const void *b) {
    const struct bpsr_frame *one = &(*(struct bpsr_gathered *const *)a)->result->frame;
    const struct bpsr_frame *other = &(*(struct bpsr_gathered *const *)b)->result->frame;
    if (one->lane != other->lane)
        return one->lane < other->lane ? -1 : 1;
    return bpsr_result_is_after(one->result, other->result) ? 1 : -1;
}

static void spread_results(struct bpsr_placer *placer) {
    struct bpsr_flush *flush = &placer->flush;
    if (flush->count > 0)
        qsort(flush->results, flush->count, sizeof(struct bpsr_gathered *), in_order_of_making);
    for (uint32_t number = 0; number < placer->roster.size; number++) {
        struct bpsr_seat *rank = placer->seats[number];
        for (size_t i = 0; i < flush->count && rank->cut_lanes != 0; i++) {
            const struct bpsr_result *result = flush->results[i]->result;
            if (rank->cut_lanes >> (result->frame.lane - flush->server->first_lane) & 1)
                bpsr_seat_send(rank, bpsr_result_frame(result), &result->frame);
        }
        bpsr_seat_send(rank, (struct bpsr_frame){.kind = BPSR_FRAME_FLUSHED}, NULL);
    }
    flush->server->is_flushed = true;
    drop_results(flush);
    bpsr_losses_flush(placer);
    bpsr_remap_review(placer);
}

void bpsr_losses_flush(struct bpsr_placer *placer) {
    struct bpsr_flush *flush = &placer->flush;
    if (flush->server != NULL)
        return;
    BPSR_EACH_SEAT (seat, placer) {
        if (seat->is_lost && !seat->is_flushed)
            flush->server = seat;
    }
    if (flush->server == NULL)
        return;
    bpsr_map_init(&flush->known);
    placer->must_restore = placer->must_place = true;
    for (uint32_t number = 0; number < placer->roster.size; number++) {
        struct bpsr_seat *rank = placer->seats[number];
        rank->cut_lanes = 0;
        rank->owes_cut = !rank->is_gone;
        flush->awaited += rank->owes_cut;
        bpsr_seat_send(rank,
                       (struct bpsr_frame){.kind = BPSR_FRAME_LOST,
                                           .index = flush->server->first_lane,
                                           .value = flush->server->service.lane_count},
                       NULL);
    }
}

static bool is_its_lane(const struct bpsr_seat *server, uint32_t lane) {
    return lane - server->first_lane < server->service.lane_count;
}

/* Takes over result. False without the memory. */
static bool gather(struct bpsr_flush *flush, struct bpsr_result *result) {
    struct bpsr_id id =
        bpsr_id_with_number((struct bpsr_id){result->frame.lane, 0}, result->frame.result);
    if (bpsr_map_find(&flush->known, id) != NULL) {
        free(result);
        return true;
    }
    if (flush->count == flush->capacity) {
        void *more = realloc(flush->results, (2 * flush->capacity + 64) * sizeof(void *));
        flush->results = more != NULL ? more : flush->results;
        flush->capacity += more != NULL ? flush->capacity + 64 : 0;
    }
    struct bpsr_gathered *gathered =
        flush->count < flush->capacity && flush->bytes < BPSR_MOST_GATHERED_BYTES
            ? malloc(sizeof *gathered)
            : NULL;
    if (gathered == NULL) {
        free(result);
        return false;
    }
    *gathered = (struct bpsr_gathered){.by_id.id = id, .result = result};
    bpsr_map_insert(&flush->known, &gathered->by_id);
    flush->results[flush->count++] = gathered;
    flush->bytes += sizeof *gathered + sizeof *result + result->frame.length;
    return true;
}

static bool on_result(struct bpsr_placer *placer, struct bpsr_codec *body) {
    struct bpsr_result *result = bpsr_result_read(body);
    if (result != NULL && !is_its_lane(placer->flush.server, result->frame.lane)) {
        free(result);
        return false;
    }
    if (body->lacks_memory || (result != NULL && !gather(&placer->flush, result)))
        placer->handler->failed(placer, &bpsr_no_memory);
    return !body->bad || body->lacks_memory;
}

static void heard_from(struct bpsr_seat *rank) {
    rank->owes_cut = false;
    if (--rank->placer->flush.awaited == 0)
        spread_results(rank->placer);
}

bool bpsr_losses_frame(struct bpsr_seat *rank, const struct bpsr_frame *frame,
                       struct bpsr_codec *body) {
    const struct bpsr_seat *server = rank->placer->flush.server;
    if (!rank->owes_cut)
        return false;
    if (frame->kind == BPSR_FRAME_RESULT)
        return on_result(rank->placer, body);
    while (body->used < body->capacity) {
        uint32_t lane = 0;
        BPSR_CODE(body, lane);
        if (body->bad || !is_its_lane(server, lane))
            return false;
        rank->cut_lanes |= (uint64_t)1 << (lane - server->first_lane);
    }
    heard_from(rank);
    return true;
}

void bpsr_losses_note_gone(struct bpsr_seat *rank) {
    if (rank->owes_cut)
        heard_from(rank);
}

/* ---- Weights ---- */

bool bpsr_losses_have_weight(const struct bpsr_placer *placer) {
    BPSR_EACH_SEAT (seat, placer) {
        if (seat->is_lost && seat->weight > 0)
            return true;
    }
    return false;
}

static bool may_inherit(const struct bpsr_seat *seat) {
    return seat != NULL && seat->state == BPSR_SEAT_LINKED && !seat->is_lost &&
           !seat->is_unreachable;
}

bool bpsr_losses_lack_heir(const struct bpsr_placer *placer) {
    BPSR_EACH_SEAT (seat, placer) {
        if (may_inherit(seat))
            return false;
    }
    return bpsr_losses_have_weight(placer);
}

/* The nearest in the placement, and for choice one that is due a weight. */
static struct bpsr_seat *find_heir(const struct bpsr_placer *placer, uint32_t index) {
    struct bpsr_seat *heir = NULL;
    for (uint32_t distance = 1; distance < placer->listed_count; distance++) {
        for (int side = -1; side <= 1; side += 2) {
            uint32_t at = index + side * distance;
            struct bpsr_seat *seat = at < placer->listed_count ? placer->listed[at] : NULL;
            if (may_inherit(seat) && (heir == NULL || (heir->due == 0 && seat->due > 0)))
                heir = seat;
        }
    }
    return heir;
}

static void despair(struct bpsr_timer *timer) {
    struct bpsr_placer *placer = BPSR_CONTAINER(timer, struct bpsr_placer, despair);
    struct bpsr_fault fault;
    bpsr_fail(&fault, BPSR_ERR_PEER,
              "the job has lost its last server, its workers can't sum (BPSR_EMBED_SERVER is 0, or "
              "they can't reach one another), and no other server came within %g s "
              "(BPSR_JOIN_TIMEOUT)",
              bpsr_seconds(placer->patience_ns));
    placer->handler->failed(placer, &fault);
}

static void wait_for_heir(struct bpsr_placer *placer) {
    bool is_coming = false;
    BPSR_EACH_SEAT (seat, placer)
        is_coming |= !seat->is_lost && (seat->due > 0 || seat->is_newcomer);
    if (is_coming || bpsr_timer_running(&placer->despair))
        return;
    bpsr_seat_warn(placer->seats[0],
                   (struct bpsr_fault){.status = BPSR_ERR_PEER,
                                       .text = "nobody is left to sum, so the job waits for a "
                                               "bpsr-server"});
    bpsr_timer_start(placer->core, &placer->despair, placer->patience_ns, despair);
}

void bpsr_losses_mend(struct bpsr_placer *placer) {
    for (uint32_t i = 0; i < placer->listed_count; i++) {
        struct bpsr_seat *lost = placer->listed[i], *heir;
        if (lost == NULL || !lost->is_lost)
            continue;
        if (lost->weight == 0 && lost->is_flushed) {
            placer->seats[lost->number] = placer->listed[i] = NULL;
            free(lost);
            placer->must_place = true;
        } else if (lost->weight > 0 && (heir = find_heir(placer, i)) != NULL) {
            heir->weight += lost->weight;
            lost->weight = 0;
            bpsr_rates_forget(placer);
            placer->must_place = true;
        }
    }
    if (bpsr_losses_have_weight(placer))
        wait_for_heir(placer);
    else
        bpsr_timer_stop(placer->core, &placer->despair);
}

void bpsr_losses_stop(struct bpsr_placer *placer) {
    bpsr_timer_stop(placer->core, &placer->despair);
    if (placer->flush.server != NULL)
        drop_results(&placer->flush);
    BPSR_EACH_SEAT (seat, placer) {
        if (seat->is_lost)
            free(seat);
    }
}
