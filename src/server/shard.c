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
    struct bpsr_piece *arriving;
    struct bpsr_link link;
};

static void deliver_fault(struct bpsr_mail *mail) {
    struct bpsr_shard *shard = BPSR_CONTAINER(mail, struct bpsr_shard, fault_report);
    shard->failed(shard);
}

static void report(struct bpsr_shard *shard, uint32_t suspect, int status, const char *text) {
    if (shard->fault.status != 0 || shard->stopping)
        return;
    shard->suspect = suspect;
    bpsr_fail(&shard->fault, status, "%s", text);
    bpsr_mail_send(shard->core, bpsr_first_core(shard->core), &shard->fault_report, deliver_fault);
}

static void deliver_stopped(struct bpsr_mail *mail) {
    struct bpsr_shard *shard = BPSR_CONTAINER(mail, struct bpsr_shard, stop);
    shard->stopped(shard);
}

static void stop_if_empty(struct bpsr_shard *shard) {
    if (!shard->stopping || shard->inlet_count > 0)
        return;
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

static void remove_inlet(struct bpsr_inlet *inlet) {
    struct bpsr_shard *shard = inlet->shard;
    shard->inlets[inlet->claim.rank] = NULL;
    shard->slots.clients[inlet->claim.rank].link = NULL;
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
    bpsr_link_break(link, BPSR_ERR_RESOURCE, BPSR_NO_MEMORY);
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

static int act_on(struct bpsr_inlet *inlet, const struct bpsr_frame *frame, const void *body) {
    struct bpsr_slots *slots = &inlet->shard->slots;
    uint32_t rank = inlet->claim.rank;
    struct bpsr_codec codec = bpsr_reader(body, frame->length);
    struct bpsr_piece *piece = inlet->arriving;
    struct bpsr_open open;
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
    case BPSR_FRAME_BYE:
        bpsr_link_close(&inlet->link);
        bpsr_slots_leave(slots, rank);
        return 0;
    default:
        return BPSR_ERR_PROTOCOL;
    }
}

/* Each core has an equal part, since lanes have equal weights. */
static bool is_past_limit(const struct bpsr_shard *shard) {
    return shard->slots.used_bytes >
           shard->settings->server_memory_bytes / shard->core->reactor->core_count;
}

static void on_frame(struct bpsr_link *link, const struct bpsr_frame *frame, const void *body) {
    struct bpsr_inlet *inlet = BPSR_CONTAINER(link, struct bpsr_inlet, link);
    int status = act_on(inlet, frame, body);
    if (status == BPSR_ERR_PROTOCOL)
        bpsr_link_reject(link, frame);
    else if (status != 0)
        bpsr_link_break(link, status, BPSR_NO_MEMORY);
    else if (is_past_limit(inlet->shard))
        bpsr_link_break(link, BPSR_ERR_RESOURCE,
                        "unfinished operations need more than BPSR_SERVER_MEMORY, which is %.4g "
                        "MiB; raise it on that node, or keep fewer in flight",
                        (double)inlet->shard->settings->server_memory_bytes / BPSR_MIB);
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
        bpsr_link_break(link, BPSR_ERR_RESOURCE, BPSR_NO_MEMORY);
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
    shard->slots.clients[inlet->claim.rank].lost = link->status != 0;
    if (link->status != 0)
        report(shard, shard->slots.ranks->node_of[inlet->claim.rank], link->status, link->reason);
    remove_inlet(inlet);
    retire_if_drained(shard);
    stop_if_empty(shard);
}

/* ---- Mail from core 0 ---- */

static void wake_inlet(struct bpsr_inlet *inlet) {
    static const struct bpsr_link_handler handler = {place, on_frame, on_returned, on_closed,
                                                     on_borrowed};
    struct bpsr_shard *shard = inlet->shard;
    if (inlet->claim.epoch != shard->epoch) {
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

static void deliver_start(struct bpsr_mail *mail) {
    struct bpsr_shard *shard = BPSR_CONTAINER(mail, struct bpsr_shard, start);
    shard->epoch = shard->start_epoch;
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
    stop_if_empty(shard);
}

bool bpsr_shard_init(struct bpsr_shard *shard, const struct bpsr_ranks *ranks,
                     const struct bpsr_kernels *kernels) {
    shard->inlets = calloc(ranks->size, sizeof(struct bpsr_inlet *));
    if (bpsr_slots_init(&shard->slots, shard->core, ranks, kernels) && shard->inlets != NULL)
        return true;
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
    bpsr_mail_send(bpsr_first_core(shard->core), shard->core, &inlet->mail, deliver_inlet);
    return true;
}

void bpsr_shard_start(struct bpsr_shard *shard, uint32_t epoch) {
    shard->start_epoch = epoch;
    bpsr_mail_send(bpsr_first_core(shard->core), shard->core, &shard->start, deliver_start);
}

void bpsr_shard_retire(struct bpsr_shard *shard) {
    bpsr_mail_send(bpsr_first_core(shard->core), shard->core, &shard->retire, deliver_retire);
}

void bpsr_shard_stop(struct bpsr_shard *shard) {
    bpsr_mail_send(bpsr_first_core(shard->core), shard->core, &shard->stop, deliver_stop);
}
