#include "server/shard.h"

#include <stdlib.h>

#include "net/resumption.h"

#define MOST_UNSENT_BYTES (256 * BPSR_MIB) /* Beside the slots' results, which are lent. */
#define CONFIRMATION_DELAY_NS (5 * BPSR_MILLISECOND)

/* The server's end of a link. */
struct inlet {
    struct bpsr_mail mail;
    struct bpsr_list in_shard;
    struct bpsr_shard *shard;
    struct bpsr_connection connection;
    bool is_used;
    struct bpsr_piece *arriving;
    uint32_t confirmed[16], confirmed_count;
    struct bpsr_timer confirmation;
    struct bpsr_link link;
};

static struct inlet *inlet_of(struct bpsr_link *link) {
    return BPSR_CONTAINER(link, struct inlet, link);
}

static struct bpsr_link *link_at(struct bpsr_list *node) {
    return &BPSR_CONTAINER(node, struct inlet, in_shard)->link;
}

static uint32_t machine_of(const struct inlet *inlet) {
    return inlet->shard->slots.ranks->machine_of[inlet->connection.claim.rank];
}

static struct bpsr_link **entry_of(const struct inlet *inlet) {
    struct bpsr_slots *slots = &inlet->shard->slots;
    return inlet->connection.claim.relays ? &slots->machine_links[machine_of(inlet)]
                                          : &slots->rank_links[inlet->connection.claim.rank];
}

/* ---- Ending ---- */

static void deliver_fault(struct bpsr_mail *mail) {
    struct bpsr_shard *shard = BPSR_CONTAINER(mail, struct bpsr_shard, fault_report);
    shard->failed(shard);
}

static void deliver_stopped(struct bpsr_mail *mail) {
    struct bpsr_shard *shard = BPSR_CONTAINER(mail, struct bpsr_shard, stop);
    shard->stopped(shard);
}

static void deliver_retired(struct bpsr_mail *mail) {
    struct bpsr_shard *shard = BPSR_CONTAINER(mail, struct bpsr_shard, retire);
    shard->retired(shard);
}

static void advance(struct bpsr_shard *shard) {
    struct bpsr_core *first = bpsr_first_core(shard->core);
    if (!bpsr_uplinks_are_gone(&shard->slots.uplinks))
        return;
    if (shard->state == BPSR_SHARD_STOPPING && bpsr_list_empty(&shard->inlets)) {
        bpsr_list_remove(&shard->among_tenants);
        bpsr_slots_destroy(&shard->slots);
        bpsr_mail_send(shard->core, first, &shard->stop, deliver_stopped);
    } else if (shard->state == BPSR_SHARD_RETIRING && bpsr_list_empty(&shard->inlets)) {
        shard->state = BPSR_SHARD_RETIRED;
        bpsr_mail_send(shard->core, first, &shard->retire, deliver_retired);
    } else if (shard->state == BPSR_SHARD_RETIRING && shard->slots.answers_away == 0) {
        BPSR_LIST_EACH (node, &shard->inlets) {
            bpsr_link_send(link_at(node), &(struct bpsr_frame){.kind = BPSR_FRAME_BYE}, NULL);
            bpsr_link_finish(link_at(node), shard->settings->peer_timeout_ns);
        }
    }
}

static void on_uplink_gone(struct bpsr_uplinks *set) {
    advance(BPSR_CONTAINER(set, struct bpsr_shard, slots.uplinks));
}

void bpsr_shard_evict(struct bpsr_shard *shard) {
    BPSR_LIST_EACH (node, &shard->inlets) {
        bpsr_slots_break_for_memory(&shard->slots, link_at(node));
    }
}

/* ---- Frames ---- */

static void send_confirmed(struct bpsr_timer *timer) {
    struct inlet *inlet = BPSR_CONTAINER(timer, struct inlet, confirmation);
    bpsr_timer_stop(inlet->shard->core, timer);
    bpsr_link_send(&inlet->link,
                   &(struct bpsr_frame){.kind = BPSR_FRAME_CONFIRMED,
                                        .length = inlet->confirmed_count * sizeof(uint32_t)},
                   inlet->confirmed);
    inlet->confirmed_count = 0;
}

static void confirm(struct bpsr_link *link, uint32_t result) {
    struct inlet *inlet = inlet_of(link);
    inlet->confirmed[inlet->confirmed_count++] = result;
    if (inlet->confirmed_count == BPSR_COUNT(inlet->confirmed))
        send_confirmed(&inlet->confirmation);
    else if (inlet->confirmed_count == 1)
        bpsr_timer_start(link->core, &inlet->confirmation, CONFIRMATION_DELAY_NS, send_confirmed);
}

static void *place(struct bpsr_link *link, const struct bpsr_frame *frame) {
    struct inlet *inlet = inlet_of(link);
    if (frame->kind != BPSR_FRAME_PUSH || frame->length > BPSR_MAX_PIECE_BYTES)
        return NULL;
    inlet->arriving = bpsr_piece_new(link->core, frame->length);
    if (inlet->arriving != NULL)
        return inlet->arriving->data;
    bpsr_link_break(link, &bpsr_no_memory);
    return NULL;
}

static bool is_neighbour(const struct inlet *inlet) {
    return !inlet->connection.claim.relays &&
           machine_of(inlet) == inlet->shard->slots.ranks->own_machine;
}

/* A link speaks only for its own ranks, and only a neighbour's is relayed. */
static bool may_send(const struct inlet *inlet, const struct bpsr_frame *frame) {
    const struct bpsr_ranks *ranks = inlet->shard->slots.ranks;
    uint32_t rank = frame->rank & ~BPSR_MERGED;
    if (inlet->connection.claim.relays)
        return frame->lane == 0 && rank < ranks->size &&
               ranks->machine_of[rank] == machine_of(inlet);
    return frame->lane != 0 ? rank == inlet->connection.claim.rank && is_neighbour(inlet)
                            : frame->rank == inlet->connection.claim.rank;
}

static void on_notice(struct inlet *inlet, const struct bpsr_frame *frame) {
    struct bpsr_shard *shard = inlet->shard;
    if (is_neighbour(inlet))
        bpsr_uplinks_notify(&shard->slots.uplinks, frame);
    if (frame->kind == BPSR_FRAME_GONE && shard->core->index == 0)
        shard->heard_of_leaver(shard);
}

static void on_goodbye(struct inlet *inlet) {
    struct bpsr_slots *slots = &inlet->shard->slots;
    bpsr_link_close(&inlet->link);
    if (is_neighbour(inlet) && bpsr_rank_set_has(&slots->leavers, inlet->connection.claim.rank) &&
        ++inlet->shard->local_goodbyes == slots->ranks->local_size)
        bpsr_uplinks_leave(&slots->uplinks);
}

static void on_frame(struct bpsr_link *link, const struct bpsr_frame *frame, const void *body) {
    struct inlet *inlet = inlet_of(link);
    struct bpsr_slots *slots = &inlet->shard->slots;
    if (frame->kind == BPSR_FRAME_BYE) {
        on_goodbye(inlet);
        return;
    }
    inlet->is_used = true;
    if (frame->kind == BPSR_FRAME_ABORT) {
        bpsr_link_take_verdict(link, frame, body);
        return;
    }
    bpsr_shard_apportion_memory(inlet->shard);
    int status = BPSR_ERR_PROTOCOL;
    if (may_send(inlet, frame)) {
        status = bpsr_slots_act_on(slots, frame, body, inlet->arriving);
        inlet->arriving = NULL;
    }
    if (status == BPSR_ERR_PROTOCOL)
        bpsr_link_reject(link, frame);
    else if (status != 0 || bpsr_slots_free_bytes(slots) < 0)
        bpsr_slots_break_for_memory(slots, link);
    else if (frame->kind >= BPSR_FRAME_GONE && frame->lane == 0)
        on_notice(inlet, frame);
}

static void on_borrowed(struct bpsr_link *link, const struct bpsr_frame *frame,
                        const struct bpsr_loan *loan) {
    struct inlet *inlet = inlet_of(link);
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
    struct bpsr_shard *shard = inlet_of(link)->shard;
    shard->slots.has_lost_link |= link->fault.status != 0;
    bpsr_slots_returned(&shard->slots, owner);
    advance(shard);
}

static void on_closed(struct bpsr_link *link) {
    struct inlet *inlet = inlet_of(link);
    struct bpsr_shard *shard = inlet->shard;
    bpsr_timer_stop(shard->core, &inlet->confirmation);
    if (inlet->arriving != NULL)
        bpsr_piece_free(shard->core, inlet->arriving);
    /* A link that has carried nothing may be a dial that was given up. */
    bool is_lost =
        link->fault.status != 0 && (inlet->is_used || link->fault.status != BPSR_ERR_PEER);
    shard->slots.has_lost_link |= is_lost;
    if (is_lost && shard->fault.status == 0 && shard->state != BPSR_SHARD_STOPPING) {
        shard->suspect = inlet->connection.claim.rank;
        shard->fault = link->fault;
        bpsr_mail_send(shard->core, bpsr_first_core(shard->core), &shard->fault_report,
                       deliver_fault);
    }
    if (*entry_of(inlet) == link)
        *entry_of(inlet) = NULL;
    bpsr_list_remove(&inlet->in_shard);
    free(inlet);
    if (shard->core->index == 0 && bpsr_list_empty(&shard->inlets) && shard->fault.status == 0)
        shard->heard_of_leaver(shard);
    advance(shard);
}

/* ---- Mail from core 0 ---- */

static void deliver_inlet(struct bpsr_mail *mail) {
    static const struct bpsr_link_handler handler = {place, on_frame, on_returned, on_closed,
                                                     on_borrowed};
    struct inlet *inlet = BPSR_CONTAINER(mail, struct inlet, mail);
    struct bpsr_shard *shard = inlet->shard;
    bpsr_list_append(&shard->inlets, &inlet->in_shard);
    bpsr_link_open(&inlet->link, shard->core, &inlet->connection, shard->settings->peer_timeout_ns,
                   &handler);
    inlet->link.most_copied_bytes = MOST_UNSENT_BYTES;
    struct bpsr_link **entry = entry_of(inlet);
    if (*entry == NULL || inlet_of(*entry)->connection.claim.epoch <= inlet->connection.claim.epoch)
        *entry = &inlet->link;
    bpsr_link_send(&inlet->link, &(struct bpsr_frame){.kind = BPSR_FRAME_WELCOME}, NULL);
    advance(shard);
}

static void deliver_resumption(struct bpsr_mail *mail) {
    struct inlet *inlet = BPSR_CONTAINER(mail, struct inlet, mail);
    bool is_taken = false;
    BPSR_LIST_EACH (node, &inlet->shard->inlets) {
        is_taken = is_taken || bpsr_link_resume(link_at(node), &inlet->connection);
    }
    if (!is_taken)
        bpsr_socket_close(inlet->connection.fd);
    free(inlet);
}

static void deliver_retire(struct bpsr_mail *mail) {
    struct bpsr_shard *shard = BPSR_CONTAINER(mail, struct bpsr_shard, retire);
    shard->state = BPSR_SHARD_RETIRING;
    advance(shard);
}

static void deliver_stop(struct bpsr_mail *mail) {
    struct bpsr_shard *shard = BPSR_CONTAINER(mail, struct bpsr_shard, stop);
    shard->state = BPSR_SHARD_STOPPING;
    shard->slots.has_lost_link = true;
    bpsr_uplinks_close(&shard->slots.uplinks, shard->verdict);
    BPSR_LIST_EACH (node, &shard->inlets) {
        if (shard->verdict != NULL)
            bpsr_link_pass_verdict(link_at(node), shard->verdict);
        else
            bpsr_link_close(link_at(node));
    }
    advance(shard);
}

bool bpsr_shard_init(struct bpsr_shard *shard, const struct bpsr_ranks *ranks,
                     const struct bpsr_kernels *kernels) {
    bpsr_list_init(&shard->inlets);
    bpsr_list_init(&shard->among_tenants);
    if (!bpsr_slots_init(&shard->slots, shard->core, ranks, kernels)) {
        bpsr_slots_destroy(&shard->slots);
        return false;
    }
    shard->slots.uplinks.timeout_ns = shard->settings->peer_timeout_ns;
    shard->slots.confirm = shard->tenants != NULL ? confirm : NULL;
    shard->slots.uplinks.shrank = on_uplink_gone;
    return true;
}

bool bpsr_shard_add_lane(struct bpsr_shard *shard, const struct bpsr_connection *connection) {
    struct inlet *inlet = malloc(sizeof *inlet);
    if (inlet == NULL) {
        bpsr_socket_close(connection->fd);
        return false;
    }
    *inlet = (struct inlet){.shard = shard, .connection = *connection};
    bpsr_mail_send(bpsr_first_core(shard->core), shard->core, &inlet->mail,
                   connection->claim.attempt > 0 ? deliver_resumption : deliver_inlet);
    return true;
}

struct leavers {
    struct bpsr_mail mail;
    struct bpsr_slots *slots;
    struct bpsr_rank_set set;
};

static void deliver_leavers(struct bpsr_mail *mail) {
    struct leavers *leavers = BPSR_CONTAINER(mail, struct leavers, mail);
    for (uint32_t rank = 0; rank < leavers->slots->ranks->size; rank++) {
        if (bpsr_rank_set_has(&leavers->set, rank))
            bpsr_slots_note_leaver(leavers->slots, (uint16_t)rank);
    }
    free(leavers);
}

bool bpsr_shard_note_leavers(struct bpsr_shard *shard, const struct bpsr_rank_set *leavers) {
    struct leavers *letter = malloc(sizeof *letter);
    if (letter == NULL)
        return false;
    *letter = (struct leavers){.slots = &shard->slots, .set = *leavers};
    bpsr_mail_send(bpsr_first_core(shard->core), shard->core, &letter->mail, deliver_leavers);
    return true;
}

void bpsr_shard_retire(struct bpsr_shard *shard) {
    bpsr_mail_send(bpsr_first_core(shard->core), shard->core, &shard->retire, deliver_retire);
}

void bpsr_shard_stop(struct bpsr_shard *shard) {
    bpsr_mail_send(bpsr_first_core(shard->core), shard->core, &shard->stop, deliver_stop);
}
