#include "server/shard.h"

#include <stdlib.h>

#include "net/control.h"
#include "reactor/socket.h"
#include "server/piece.h"

/* The server's end of a lane. */
struct bpsr_inlet {
    struct bpsr_mail mail;
    struct bpsr_shard *shard;
    struct bpsr_connection connection;
    struct bpsr_lane_claim claim;
    bool linked;
    struct bpsr_list parted;
    struct bpsr_piece *arriving;
    struct bpsr_link link;
};

static void deliver_fault(struct bpsr_mail *mail) {
    struct bpsr_shard *shard = BPSR_CONTAINER(mail, struct bpsr_shard, fault_report);
    shard->failed(shard);
}

static void report(struct bpsr_shard *shard, uint32_t suspect, const struct bpsr_fault *fault) {
    if (shard->fault.status != 0 || shard->stopping)
        return;
    shard->suspect = suspect;
    shard->fault = *fault;
    bpsr_mail_send(shard->core, bpsr_first_core(shard->core), &shard->fault_report, deliver_fault);
}

static void deliver_stopped(struct bpsr_mail *mail) {
    struct bpsr_shard *shard = BPSR_CONTAINER(mail, struct bpsr_shard, stop);
    shard->stopped(shard);
}

static void stop_if_empty(struct bpsr_shard *shard) {
    if (!shard->stopping || shard->inlet_count > 0)
        return;
    bpsr_list_remove(&shard->among_tenants);
    bpsr_slots_destroy(&shard->slots);
    free(shard->inlets);
    bpsr_mail_send(shard->core, bpsr_first_core(shard->core), &shard->stop, deliver_stopped);
}

static void deliver_retired(struct bpsr_mail *mail) {
    struct bpsr_shard *shard = BPSR_CONTAINER(mail, struct bpsr_shard, retire);
    shard->retired(shard);
}

static void retire_if_drained(struct bpsr_shard *shard) {
    if (!shard->retiring || shard->stopping || !bpsr_slots_are_drained(&shard->slots))
        return;
    for (uint32_t rank = 0; rank < shard->slots.ranks->size; rank++) {
        struct bpsr_link *link = shard->slots.clients[rank].link;
        if (link == NULL)
            continue;
        bpsr_link_send(link, &(struct bpsr_frame){.kind = BPSR_FRAME_BYE}, NULL);
        bpsr_link_finish(link, shard->settings->peer_timeout_ns);
    }
    if (shard->inlet_count > 0)
        return;
    shard->retiring = false;
    bpsr_mail_send(shard->core, bpsr_first_core(shard->core), &shard->retire, deliver_retired);
}

static bool has_parted(const struct bpsr_inlet *inlet) {
    return !bpsr_list_empty(&inlet->parted);
}

static void unseat(const struct bpsr_inlet *inlet) {
    inlet->shard->inlets[inlet->claim.rank] = NULL;
    inlet->shard->slots.clients[inlet->claim.rank].link = NULL;
}

static void remove_inlet(struct bpsr_inlet *inlet) {
    struct bpsr_shard *shard = inlet->shard;
    if (!has_parted(inlet))
        unseat(inlet);
    bpsr_list_remove(&inlet->parted);
    shard->inlet_count--;
    if (!inlet->linked)
        bpsr_socket_close(inlet->connection.fd);
    free(inlet);
}

/* ---- Frames ---- */

static void *place(struct bpsr_link *link, const struct bpsr_frame *frame) {
    struct bpsr_inlet *inlet = BPSR_CONTAINER(link, struct bpsr_inlet, link);
    if (frame->kind != BPSR_FRAME_PUSH || frame->length > BPSR_MAX_PIECE_BYTES)
        return NULL;
    inlet->arriving = bpsr_piece_new(link->core, frame->length);
    if (inlet->arriving != NULL)
        return inlet->arriving->data;
    bpsr_link_break(link, &bpsr_no_memory);
    return NULL;
}

/* The receiver alone chooses among the ranks that offer it a message. */
static int pass_offer_on(struct bpsr_slots *slots, uint32_t source,
                         const struct bpsr_frame *frame) {
    if (frame->value >= slots->ranks->size)
        return BPSR_ERR_PROTOCOL;
    struct bpsr_link *link = slots->clients[frame->value].link;
    if (link != NULL)
        bpsr_link_send(
            link,
            &(struct bpsr_frame){.kind = BPSR_FRAME_OFFER, .slot = frame->slot, .value = source},
            NULL);
    return 0;
}

static int pass_fence(struct bpsr_shard *shard, uint32_t rank, uint32_t fence) {
    uint32_t hand_overs = shard->slots.hand_overs;
    int status = bpsr_slots_fence(&shard->slots, rank, fence);
    for (rank = 0; shard->slots.hand_overs != hand_overs && rank < shard->slots.ranks->size;
         rank++) {
        bpsr_list_append(&shard->parted, &shard->inlets[rank]->parted);
        unseat(shard->inlets[rank]);
    }
    return status;
}

static int act_on(struct bpsr_inlet *inlet, const struct bpsr_frame *frame, const void *body) {
    struct bpsr_slots *slots = &inlet->shard->slots;
    uint32_t rank = inlet->claim.rank;
    struct bpsr_codec codec = bpsr_reader(body, frame->length);
    struct bpsr_piece *piece = inlet->arriving;
    struct bpsr_open open = {0};
    if (has_parted(inlet))
        return BPSR_ERR_PROTOCOL;
    inlet->arriving = NULL;
    switch (frame->kind) {
    case BPSR_FRAME_OPEN:
        bpsr_code_open(&codec, &open);
        return codec.bad ? BPSR_ERR_PROTOCOL : bpsr_slots_open(slots, rank, frame, &open);
    case BPSR_FRAME_PUSH:
        return piece == NULL ? BPSR_ERR_PROTOCOL : bpsr_slots_push(slots, rank, frame, piece);
    case BPSR_FRAME_CANCEL:
        bpsr_slots_cancel(slots, rank, frame);
        return 0;
    case BPSR_FRAME_OFFER:
        return pass_offer_on(slots, rank, frame);
    case BPSR_FRAME_FENCE:
        return pass_fence(inlet->shard, rank, frame->index);
    case BPSR_FRAME_KEEP:
        return bpsr_slots_keep(slots, body, frame->length);
    case BPSR_FRAME_BYE:
        bpsr_link_close(&inlet->link);
        bpsr_slots_leave(slots, rank);
        return 0;
    default:
        return BPSR_ERR_PROTOCOL;
    }
}

/* A tenant that has passed the limit is about to go, and must not take the others with it. */
static void count_other_tenants(struct bpsr_shard *shard) {
    if (shard->tenants == NULL)
        return;
    if (bpsr_list_empty(&shard->among_tenants))
        bpsr_list_append(shard->tenants, &shard->among_tenants);
    shard->slots.others_bytes = 0;
    BPSR_LIST_EACH_OF (struct bpsr_shard, among_tenants, other, shard->tenants) {
        if (other != shard && other->fault.status == 0 && !other->stopping &&
            !bpsr_slots_are_past_limit(&other->slots))
            shard->slots.others_bytes += other->slots.used_bytes + other->slots.store.used_bytes;
    }
}

static void on_frame(struct bpsr_link *link, const struct bpsr_frame *frame, const void *body) {
    struct bpsr_inlet *inlet = BPSR_CONTAINER(link, struct bpsr_inlet, link);
    count_other_tenants(inlet->shard);
    int status = act_on(inlet, frame, body);
    if (status == BPSR_ERR_PROTOCOL)
        bpsr_link_reject(link, frame);
    else if (status != 0 || bpsr_slots_are_past_limit(&inlet->shard->slots))
        bpsr_slots_break_for_memory(&inlet->shard->slots, link);
    retire_if_drained(inlet->shard);
}

static void on_borrowed(struct bpsr_link *link, const struct bpsr_frame *frame,
                        const struct bpsr_loan *loan) {
    struct bpsr_inlet *inlet = BPSR_CONTAINER(link, struct bpsr_inlet, link);
    if (frame->kind != BPSR_FRAME_PUSH) {
        bpsr_link_reject(link, frame);
        bpsr_loan_return(loan);
    } else if ((inlet->arriving = bpsr_piece_of_loan(link->core, loan, frame->length)) != NULL) {
        on_frame(link, frame, NULL);
    } else {
        bpsr_link_break(link, &bpsr_no_memory);
    }
}

static void on_returned(struct bpsr_link *link, void *owner) {
    struct bpsr_shard *shard = BPSR_CONTAINER(link, struct bpsr_inlet, link)->shard;
    bpsr_slots_returned(&shard->slots, owner);
    retire_if_drained(shard);
}

static void on_closed(struct bpsr_link *link) {
    struct bpsr_inlet *inlet = BPSR_CONTAINER(link, struct bpsr_inlet, link);
    struct bpsr_shard *shard = inlet->shard;
    if (inlet->arriving != NULL)
        bpsr_piece_free(shard->core, inlet->arriving);
    /* A rank ends a past epoch's link by hanging up. If it misses a record, it reports that. */
    if (link->fault.status != 0 &&
        (!has_parted(inlet) || link->fault.status == BPSR_ERR_RESOURCE)) {
        shard->slots.clients[inlet->claim.rank].lost = true;
        report(shard, shard->slots.ranks->node_of[inlet->claim.rank], &link->fault);
    }
    remove_inlet(inlet);
    retire_if_drained(shard);
    stop_if_empty(shard);
}

/* ---- Mail from core 0 ---- */

static void wake_inlet(struct bpsr_inlet *inlet) {
    static const struct bpsr_link_handler handler = {place, on_frame, on_returned, on_closed,
                                                     on_borrowed};
    struct bpsr_shard *shard = inlet->shard;
    if (inlet->linked || inlet->claim.epoch > shard->epoch)
        return;
    if (inlet->claim.epoch < shard->epoch) {
        remove_inlet(inlet);
        return;
    }
    bpsr_link_open(&inlet->link, shard->core, &inlet->connection, shard->settings->peer_timeout_ns,
                   &handler);
    inlet->linked = true;
    shard->slots.clients[inlet->claim.rank].link = &inlet->link;
}

static void deliver_inlet(struct bpsr_mail *mail) {
    struct bpsr_inlet *inlet = BPSR_CONTAINER(mail, struct bpsr_inlet, mail);
    struct bpsr_shard *shard = inlet->shard;
    struct bpsr_inlet *earlier = shard->inlets[inlet->claim.rank];
    if (earlier != NULL && (earlier->linked || earlier->claim.epoch > inlet->claim.epoch)) {
        bpsr_socket_close(inlet->connection.fd);
        free(inlet);
        return;
    }
    if (earlier != NULL)
        remove_inlet(earlier);
    shard->inlets[inlet->claim.rank] = inlet;
    shard->inlet_count++;
    if (shard->epoch != 0)
        wake_inlet(inlet);
}

struct start {
    struct bpsr_mail mail;
    struct bpsr_shard *shard;
    uint32_t epoch;
};

static void deliver_start(struct bpsr_mail *mail) {
    struct start *start = BPSR_CONTAINER(mail, struct start, mail);
    struct bpsr_shard *shard = start->shard;
    shard->epoch = start->epoch;
    free(start);
    for (uint32_t rank = 0; rank < shard->slots.ranks->size; rank++) {
        if (shard->inlets[rank] != NULL)
            wake_inlet(shard->inlets[rank]);
    }
}

static void deliver_retire(struct bpsr_mail *mail) {
    struct bpsr_shard *shard = BPSR_CONTAINER(mail, struct bpsr_shard, retire);
    shard->retiring = true;
    retire_if_drained(shard);
}

static void deliver_stop(struct bpsr_mail *mail) {
    struct bpsr_shard *shard = BPSR_CONTAINER(mail, struct bpsr_shard, stop);
    shard->stopping = true;
    for (uint32_t rank = 0; rank < shard->slots.ranks->size; rank++) {
        struct bpsr_inlet *inlet = shard->inlets[rank];
        if (inlet != NULL && inlet->linked)
            bpsr_link_close(&inlet->link);
        else if (inlet != NULL)
            remove_inlet(inlet);
    }
    BPSR_LIST_EACH (node, &shard->parted) {
        bpsr_link_close(&BPSR_CONTAINER(node, struct bpsr_inlet, parted)->link);
    }
    stop_if_empty(shard);
}

bool bpsr_shard_init(struct bpsr_shard *shard, const struct bpsr_ranks *ranks,
                     const struct bpsr_kernels *kernels) {
    shard->inlets = calloc(ranks->size, sizeof(struct bpsr_inlet *));
    bpsr_list_init(&shard->parted);
    bpsr_list_init(&shard->among_tenants);
    if (bpsr_slots_init(&shard->slots, shard->core, ranks, kernels) && shard->inlets != NULL) {
        /* Each core has an equal part, since lanes have equal weights. */
        shard->slots.limit_bytes =
            shard->settings->server_memory_bytes / shard->core->reactor->core_count;
        return true;
    }
    bpsr_slots_destroy(&shard->slots);
    free(shard->inlets);
    return false;
}

bool bpsr_shard_add_lane(struct bpsr_shard *shard, const struct bpsr_connection *connection,
                         struct bpsr_lane_claim claim) {
    struct bpsr_inlet *inlet = calloc(1, sizeof *inlet);
    if (inlet == NULL) {
        bpsr_socket_close(connection->fd);
        return false;
    }
    inlet->shard = shard;
    inlet->connection = *connection;
    inlet->claim = claim;
    bpsr_list_init(&inlet->parted);
    bpsr_mail_send(bpsr_first_core(shard->core), shard->core, &inlet->mail, deliver_inlet);
    return true;
}

bool bpsr_shard_start(struct bpsr_shard *shard, uint32_t epoch) {
    struct start *start = malloc(sizeof *start);
    if (start == NULL)
        return false;
    *start = (struct start){.shard = shard, .epoch = epoch};
    bpsr_mail_send(bpsr_first_core(shard->core), shard->core, &start->mail, deliver_start);
    return true;
}

void bpsr_shard_retire(struct bpsr_shard *shard) {
    bpsr_mail_send(bpsr_first_core(shard->core), shard->core, &shard->retire, deliver_retire);
}

void bpsr_shard_stop(struct bpsr_shard *shard) {
    bpsr_mail_send(bpsr_first_core(shard->core), shard->core, &shard->stop, deliver_stop);
}
