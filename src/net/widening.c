#include "net/widening.h"

#include "net/bundle.h"
#include "net/resumption.h"
#include "reactor/descriptors.h"

enum {
    GROWTH = 4
};

#define FIRST_REST_NS (5 * BPSR_SECOND)
#define LONGEST_REST_NS (3600 * BPSR_SECOND)

/* The first is that of the link's own connection. */
struct bpsr_routes {
    uint32_t count;
    struct route {
        struct bpsr_ip from, to;
    } routes[BPSR_MOST_STRANDS];
};

struct strand_dial {
    struct bpsr_list in_widening;
    struct bpsr_widening *widening;
    uint32_t number;
    struct bpsr_dial dial;
};

static struct bpsr_link *link_of(const struct bpsr_widening *widening) {
    return widening->resumption->link;
}

static bool dials(const struct bpsr_widening *widening) {
    return widening->resumption->connection.credentials != NULL;
}

static bool may_widen(const struct bpsr_widening *widening) {
    const struct bpsr_resumption *resumption = widening->resumption;
    return resumption->link->state == BPSR_LINK_OPEN && resumption->state == BPSR_CONNECTED &&
           !resumption->has_next && resumption->connection.tuning != NULL &&
           resumption->connection.rdma_device == NULL;
}

/* A card that takes a handshake and then drops frames must not stall the link again and again. */
void bpsr_widening_rest(struct bpsr_widening *widening) {
    if (widening->resting_ns > 0)
        return;
    widening->resting_ns = widening->next_rest_ns;
    widening->next_rest_ns = bpsr_min(2 * widening->next_rest_ns, LONGEST_REST_NS);
}

/* ---- Cards ---- */

static void find_own_cards(const struct bpsr_widening *widening, struct bpsr_cards *cards) {
    const struct bpsr_connection *connection = &widening->resumption->connection;
    struct bpsr_address local;
    bpsr_socket_local_address(connection->fd, &local);
    /* A core may have hundreds of links, and a container's host as many interfaces. */
    struct bpsr_cards *known = &link_of(widening)->core->cards;
    if (known->count == 0 ||
        !bpsr_ip_equal(known->cards[0].ip, bpsr_ip_of((struct sockaddr *)&local.storage)))
        bpsr_cards_find(known, &local, connection->tuning->interface);
    *cards = *known;
}

/* Takes the card that has the fewest routes so far, if any reaches the address. */
static void add_route(struct bpsr_routes *routes, const struct bpsr_cards *own, uint32_t uses[],
                      struct bpsr_ip to) {
    uint32_t best = own->count;
    for (uint32_t i = 0; i < own->count; i++) {
        if (bpsr_ip_equal(own->cards[i].ip, to))
            return;
        if (bpsr_card_reaches(&own->cards[i], &to) && (best == own->count || uses[i] < uses[best]))
            best = i;
    }
    if (best == own->count)
        return;
    uses[best]++;
    routes->routes[routes->count++] = (struct route){own->cards[best].ip, to};
}

/* Each card of either end gets a route, if it shares a subnet with one of the other's. */
static void plan_routes(struct bpsr_widening *widening) {
    const struct bpsr_connection *connection = &widening->resumption->connection;
    struct bpsr_ip peer = bpsr_ip_of((const struct sockaddr *)&connection->dialled.storage);
    struct bpsr_cards own;
    find_own_cards(widening, &own);
    if (own.count == 0 || bpsr_ip_equal(own.cards[0].ip, peer))
        return;
    uint32_t uses[BPSR_MOST_CARDS] = {1};
    struct bpsr_routes routes = {.count = 1};
    for (uint32_t i = 0; i < widening->offer_count; i++)
        add_route(&routes, &own, uses, widening->offers[i]);
    for (uint32_t i = 1; i < own.count; i++) {
        if (uses[i] == 0 && bpsr_card_reaches(&own.cards[i], &peer))
            routes.routes[routes.count++] = (struct route){own.cards[i].ip, peer};
    }
    if (routes.count == 1 ||
        (widening->routes == NULL && (widening->routes = malloc(sizeof routes)) == NULL))
        return;
    *widening->routes = routes;
    widening->wanted = (uint32_t)bpsr_max(widening->wanted, routes.count);
}

static void ask_dialer(struct bpsr_widening *widening, bool offers_cards) {
    struct bpsr_cards own = {0};
    struct bpsr_ip others[BPSR_MOST_CARDS];
    uint32_t count = 0;
    if (offers_cards)
        find_own_cards(widening, &own);
    for (; count + 1 < own.count; count++)
        others[count] = own.cards[count + 1].ip;
    if (count > 0 || !offers_cards)
        bpsr_link_send(link_of(widening),
                       &(struct bpsr_frame){.kind = BPSR_FRAME_WIDEN,
                                            .length = count * sizeof *others,
                                            .value = widening->wanted},
                       others);
}

/* ---- Dialling ---- */

static void note_failure(const struct bpsr_widening *widening, const struct bpsr_dial *dial) {
    struct bpsr_reactor *reactor = dial->core->reactor;
    char host[64];
    bpsr_address_host(&dial->lookup.addresses[0], host, sizeof host);
    bpsr_log(&reactor->log,
             atomic_exchange(&reactor->said_narrow, true) ? BPSR_LOG_INFO : BPSR_LOG_NOTICE,
             "the link to %s goes on without a further connection, to %s: %s",
             bpsr_endpoint_text(&widening->resumption->peer).text, host, dial->fault.text);
}

static void dialed(struct bpsr_dial *dial) {
    struct strand_dial *strand = BPSR_CONTAINER(dial, struct strand_dial, dial);
    struct bpsr_widening *widening = strand->widening;
    if (dial->fault.status == 0) {
        bpsr_connection_tune(&dial->connection, widening->resumption->connection.tuning);
        bpsr_widening_join(widening, &dial->connection);
    } else if (dial->fault.status != BPSR_ERR_CANCELLED) {
        note_failure(widening, dial);
        widening->dialled &= ~(1U << strand->number);
        bpsr_widening_rest(widening);
    }
    bpsr_list_remove(&strand->in_widening);
    explicit_bzero(&dial->connection, sizeof dial->connection);
    free(strand);
    bpsr_resumption_note_idle(widening->resumption);
}

static void dial_strand(struct bpsr_widening *widening, uint32_t number) {
    const struct bpsr_connection *connection = &widening->resumption->connection;
    struct strand_dial *strand = malloc(sizeof *strand);
    if (strand == NULL)
        return;
    strand->widening = widening;
    strand->number = number;
    bpsr_list_append(&widening->dials, &strand->in_widening);
    widening->dialled |= 1U << number;
    uint32_t index = widening->routes != NULL ? number % widening->routes->count : 0;
    struct bpsr_address from, to = connection->dialled;
    if (index > 0) {
        const struct route *route = &widening->routes->routes[index];
        bpsr_address_parse(&from, bpsr_ip_text(&route->from).text, 0);
        bpsr_address_parse(&to, bpsr_ip_text(&route->to).text, bpsr_address_port(&to));
    }
    struct bpsr_link_claim claim = connection->claim;
    claim.bundling = BPSR_JOINS_BUNDLE;
    bpsr_dial_between(&strand->dial, link_of(widening)->core, index > 0 ? &from : NULL, &to,
                      connection->credentials, claim, dialed);
}

static void dial_what_is_wanted(struct bpsr_widening *widening) {
    if (widening->wanted == 1 || widening->resting_ns > 0)
        return;
    if (link_of(widening)->bundle == NULL) {
        bpsr_resumption_switch_to_bundle(widening->resumption);
        return;
    }
    for (uint32_t number = 1; number < widening->wanted; number++) {
        if (!(widening->dialled & 1U << number))
            dial_strand(widening, number);
    }
}

static void cancel_dials(struct bpsr_widening *widening) {
    BPSR_LIST_EACH_OF (struct strand_dial, in_widening, strand, &widening->dials)
        bpsr_dial_cancel(&strand->dial);
}

void bpsr_widening_join(struct bpsr_widening *widening, const struct bpsr_connection *connection) {
    const struct bpsr_resumption *resumption = widening->resumption;
    struct bpsr_bundle *bundle = resumption->link->bundle;
    if (bundle != NULL && connection->claim.attempt == resumption->connection.claim.attempt &&
        bpsr_descriptor_can_be_spared(connection->fd))
        bpsr_bundle_add(bundle, connection->fd, &connection->congestion);
    else
        bpsr_socket_close(connection->fd);
}

/* ---- Deciding ---- */

static void review(struct bpsr_task *task) {
    struct bpsr_widening *widening = BPSR_CONTAINER(task, struct bpsr_widening, review);
    if (!may_widen(widening))
        return;
    if (!widening->knows_cards && widening->traffic_bytes >= BPSR_BUSY_LINK_BYTES) {
        widening->knows_cards = true;
        if (dials(widening))
            plan_routes(widening);
        else if (widening->resumption->connection.offers_cards)
            ask_dialer(widening, true);
    }
    if (dials(widening))
        dial_what_is_wanted(widening);
}

void bpsr_widening_review_soon(struct bpsr_widening *widening) {
    if (link_of(widening)->state == BPSR_LINK_OPEN)
        bpsr_task_schedule(link_of(widening)->core, &widening->review, review);
}

/* Gives whether it now wants more. */
static bool want(struct bpsr_widening *widening, uint32_t connections) {
    uint32_t before = widening->wanted;
    widening->wanted = (uint32_t)bpsr_clamp(connections, before, BPSR_MOST_STRANDS);
    return widening->wanted > before;
}

void bpsr_widening_pulse(struct bpsr_widening *widening) {
    const struct bpsr_link *link = link_of(widening);
    widening->resting_ns -= bpsr_min(widening->resting_ns, link->pulse_ns);
    if (!may_widen(widening))
        return;
    uint32_t width = link->bundle != NULL ? bpsr_bundle_width(link->bundle) : 1;
    bool is_starved =
        link->bundle != NULL ? bpsr_bundle_is_starved(link->bundle) : link->socket.is_starved;
    widening->has_seen_losses |= is_starved || link->socket.congestion.is_lossy;
    if (is_starved && want(widening, GROWTH * width) && !dials(widening))
        ask_dialer(widening, false);
    review(&widening->review);
}

void bpsr_widening_take(struct bpsr_widening *widening, const struct bpsr_frame *frame,
                        const void *body) {
    if (!dials(widening) || frame->length % sizeof *widening->offers != 0 ||
        frame->length > sizeof widening->offers) {
        bpsr_link_reject(link_of(widening), frame);
        return;
    }
    widening->has_seen_losses |= want(widening, frame->value);
    if (frame->length > 0) {
        memcpy(widening->offers, body, frame->length);
        widening->offer_count = frame->length / sizeof *widening->offers;
        widening->knows_cards = false;
    }
    bpsr_widening_review_soon(widening);
}

void bpsr_widening_note_connected(struct bpsr_widening *widening) {
    if (widening->dialled != 0 && widening->routes != NULL)
        bpsr_log(&link_of(widening)->core->reactor->log, BPSR_LOG_WARNING,
                 "the link to %s goes on over its first card, and will try the others again",
                 bpsr_endpoint_text(&widening->resumption->peer).text);
    cancel_dials(widening);
    widening->dialled = 0;
    if (link_of(widening)->bundle == NULL && widening->wanted > 1)
        bpsr_widening_rest(widening);
    bpsr_widening_review_soon(widening);
}

/* ---- Its life ---- */

void bpsr_widening_init(struct bpsr_widening *widening, struct bpsr_resumption *resumption) {
    *widening = (struct bpsr_widening){
        .resumption = resumption, .wanted = 1, .next_rest_ns = FIRST_REST_NS};
    bpsr_list_init(&widening->dials);
}

void bpsr_widening_stop(struct bpsr_widening *widening) {
    bpsr_task_cancel(&widening->review);
    cancel_dials(widening);
}

void bpsr_widening_destroy(struct bpsr_widening *widening) {
    free(widening->routes);
}
