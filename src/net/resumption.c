#include "net/resumption.h"

#include <errno.h>

/* Time is counted in these, so that a process that was stopped doesn't blame its peer. */
#define TICK_NS (50 * BPSR_MILLISECOND)
#define CONNECTING_NS (200 * BPSR_MILLISECOND)
#define HANDSHAKE_NS BPSR_SECOND
#define GRACE_AFTER_END_NS (300 * BPSR_MILLISECOND)
#define GRACE_AFTER_RESET_NS (2500 * BPSR_MILLISECOND) /* A dialer sends every second. */

enum {
    /* Hang-ups in place of a position. That is how a peer says that it knows no such link. */
    MOST_REBUFFS = 2
};

static bool dials(const struct bpsr_resumption *resumption) {
    return resumption->connection.credentials != NULL;
}

/* Heartbeats have been missed. TCP doubles its pauses, and may go on missing a link that flaps. */
static bool is_silent(const struct bpsr_link *link) {
    return link->state == BPSR_LINK_OPEN && link->unheard_ns > link->timeout_ns / 4;
}

static void tick(struct bpsr_timer *timer);

static void tick_after(struct bpsr_resumption *resumption, int64_t delay_ns) {
    bpsr_timer_start(resumption->link->core, &resumption->tick, delay_ns, tick);
}

/* ---- From one stream to the next ---- */

static void disconnect(struct bpsr_resumption *resumption) {
    struct bpsr_stream *stream = resumption->link->stream;
    if (stream == NULL || resumption->state == BPSR_DISCONNECTING)
        return;
    resumption->state = BPSR_DISCONNECTING;
    stream->type->close(stream);
}

static void reconnect(struct bpsr_resumption *resumption) {
    resumption->has_next = false;
    resumption->state = BPSR_RECONNECTING;
    resumption->ours = bpsr_link_position(resumption->link);
    resumption->unsent_bytes = resumption->missing_bytes = BPSR_FRAME_BYTES;
    bpsr_link_connect(resumption->link, &resumption->connection);
    if (resumption->state == BPSR_RECONNECTING)
        resumption->link->stream->type->flush(resumption->link->stream);
}

static void drop_next(struct bpsr_resumption *resumption) {
    if (resumption->has_next)
        bpsr_socket_close(resumption->connection.fd);
    resumption->has_next = false;
}

static void adopt(struct bpsr_resumption *resumption, const struct bpsr_connection *connection) {
    struct bpsr_link *link = resumption->link;
    if (resumption->state == BPSR_CONNECTED)
        link->stream->type->explain_silence(link->stream, bpsr_seconds(link->timeout_ns),
                                            &resumption->fault);
    drop_next(resumption);
    resumption->connection = *connection;
    resumption->has_next = true;
    resumption->waited_ns = 0;
    /* A stream that works is left for the peer to end, which would otherwise take that for a death
     * if the new connection were late. */
    if (link->stream == NULL)
        reconnect(resumption);
    else if (!dials(resumption) || connection->claim.bundling != BPSR_STARTS_BUNDLE)
        disconnect(resumption);
}

void bpsr_resumption_note_idle(struct bpsr_resumption *resumption) {
    struct bpsr_link *link = resumption->link;
    if (link->state == BPSR_LINK_CLOSING && link->stream == NULL && resumption->dial == NULL &&
        bpsr_widening_is_idle(&resumption->widening))
        bpsr_link_settle(link);
}

void bpsr_resumption_note_closed(struct bpsr_resumption *resumption) {
    resumption->state = BPSR_DISCONNECTED;
    if (resumption->link->state == BPSR_LINK_CLOSING)
        bpsr_resumption_note_idle(resumption);
    else if (resumption->has_next)
        reconnect(resumption);
}

bool bpsr_link_resume(struct bpsr_link *link, const struct bpsr_connection *connection) {
    struct bpsr_resumption *resumption = link->resumption;
    if (resumption == NULL || link->state == BPSR_LINK_CLOSING ||
        resumption->connection.claim.name != connection->claim.name)
        return false;
    if (connection->claim.bundling == BPSR_JOINS_BUNDLE)
        bpsr_widening_join(&resumption->widening, connection);
    else if (connection->claim.attempt > resumption->connection.claim.attempt)
        adopt(resumption, connection);
    else
        bpsr_socket_close(connection->fd);
    return true;
}

/* ---- Positions ---- */

bool bpsr_resumption_gather(struct bpsr_resumption *resumption, struct msghdr *message) {
    size_t bytes = resumption->unsent_bytes;
    if (bytes > 0)
        message->msg_iov[message->msg_iovlen++] =
            (struct iovec){(uint8_t *)&resumption->ours + BPSR_FRAME_BYTES - bytes, bytes};
    return bytes > 0 || resumption->state != BPSR_CONNECTED;
}

bool bpsr_resumption_sent(struct bpsr_resumption *resumption, size_t bytes) {
    if (resumption->state == BPSR_DISCONNECTING)
        return true;
    if (resumption->unsent_bytes == 0)
        return false;
    resumption->unsent_bytes -= bytes;
    return true;
}

struct iovec bpsr_resumption_room(struct bpsr_resumption *resumption) {
    size_t bytes = resumption->missing_bytes;
    return (struct iovec){(uint8_t *)&resumption->theirs + BPSR_FRAME_BYTES - bytes, bytes};
}

static void announce(const struct bpsr_resumption *resumption) {
    const struct bpsr_link *link = resumption->link;
    struct bpsr_fault cause = resumption->fault;
    bpsr_fault_drop_guess(&cause);
    bool was_silent = cause.cause == BPSR_CAUSE_SILENT;
    link->core->counters.connections_resumed++;
    bpsr_log(&link->core->reactor->log, was_silent ? BPSR_LOG_INFO : BPSR_LOG_WARNING,
             "resumed the link to %s, after %s", bpsr_endpoint_text(&resumption->peer).text,
             was_silent ? "a silence" : cause.text);
}

size_t bpsr_resumption_take(struct bpsr_resumption *resumption, const uint8_t *bytes,
                            size_t count) {
    struct bpsr_link *link = resumption->link;
    if (resumption->state != BPSR_RECONNECTING)
        return count;
    size_t used = count < resumption->missing_bytes ? count : resumption->missing_bytes;
    memmove(bpsr_resumption_room(resumption).iov_base, bytes, used);
    if ((resumption->missing_bytes -= used) > 0)
        return count;
    if (resumption->theirs.kind != BPSR_FRAME_RESUME ||
        !bpsr_link_rewind(link, &resumption->theirs))
        bpsr_link_reject(link, &resumption->theirs);
    if (link->state == BPSR_LINK_CLOSING)
        return count;
    resumption->state = BPSR_CONNECTED;
    resumption->rebuffs = resumption->slow_handshakes = 0;
    resumption->waited_ns = 0;
    resumption->is_switching = false;
    if (dials(resumption) && link->bundle == NULL)
        announce(resumption);
    bpsr_widening_note_connected(&resumption->widening);
    /* It shows whether frames get through, which a position doesn't. */
    bpsr_link_send(link, &(struct bpsr_frame){.kind = BPSR_FRAME_RECEIPT}, NULL);
    if (link->state == BPSR_LINK_FINISHING)
        link->stream->type->end(link->stream);
    return used;
}

/* ---- Dialling ---- */

static bool is_down(const struct bpsr_resumption *resumption) {
    return !resumption->has_next &&
           (resumption->state == BPSR_DISCONNECTING || resumption->state == BPSR_DISCONNECTED);
}

static void dialed(struct bpsr_dial *dial) {
    struct bpsr_resumption *resumption = dial->owner;
    struct bpsr_link *link = resumption->link;
    struct bpsr_connection connection = dial->connection;
    bool has_succeeded = dial->fault.status == 0;
    bool is_hopeless = dial->fault.error == ECONNREFUSED || dial->fault.cause == BPSR_CAUSE_REFUSED;
    free(dial);
    resumption->dial = NULL;
    if (link->state == BPSR_LINK_CLOSING) {
        bpsr_resumption_note_idle(resumption);
    } else if (has_succeeded) {
        if (resumption->connection.tuning != NULL)
            bpsr_connection_tune(&connection, resumption->connection.tuning);
        adopt(resumption, &connection);
    } else if (is_hopeless && is_down(resumption)) {
        bpsr_link_break(link, &resumption->fault);
    } else if (resumption->is_switching) {
        bpsr_widening_rest(&resumption->widening);
    }
}

static void start_dial(struct bpsr_resumption *resumption, enum bpsr_bundling bundling) {
    struct bpsr_link_claim claim = resumption->connection.claim;
    if ((resumption->dial = malloc(sizeof *resumption->dial)) == NULL)
        return;
    claim.attempt = ++resumption->attempts;
    claim.bundling = bundling;
    resumption->waited_ns = 0;
    bpsr_dial_start(resumption->dial, resumption->link->core, &resumption->peer,
                    resumption->connection.credentials, claim, dialed);
    resumption->dial->owner = resumption;
}

void bpsr_resumption_switch_to_bundle(struct bpsr_resumption *resumption) {
    if (resumption->dial != NULL || resumption->has_next || bpsr_timer_running(&resumption->tick))
        return;
    resumption->is_switching = true;
    start_dial(resumption, BPSR_STARTS_BUNDLE);
}

/* Any step of a dial may fall into an outage, and a fresh one gets through sooner than TCP's. */
static void dial_as_needed(struct bpsr_resumption *resumption, bool is_needed) {
    int64_t round_trips_ns = 4 * resumption->connection.round_trip_ns;
    int64_t handshake_ns = (HANDSHAKE_NS << bpsr_min(resumption->slow_handshakes / 2, 2));
    bool is_slow = resumption->waited_ns > handshake_ns + 2 * round_trips_ns;
    struct bpsr_dial *dial = resumption->dial;
    if (dial == NULL) {
        if (is_needed && (is_down(resumption) || is_slow || resumption->state == BPSR_CONNECTED))
            start_dial(resumption, BPSR_UNBUNDLED);
    } else if (!is_needed || is_slow ||
               (bpsr_io_busy(&dial->io) &&
                resumption->waited_ns > CONNECTING_NS + round_trips_ns)) {
        resumption->slow_handshakes += is_slow && !dial->cancelled;
        bpsr_dial_cancel(dial);
    }
}

static void tick(struct bpsr_timer *timer) {
    struct bpsr_resumption *resumption = BPSR_CONTAINER(timer, struct bpsr_resumption, tick);
    struct bpsr_link *link = resumption->link;
    bool is_needed = resumption->state != BPSR_CONNECTED || (dials(resumption) && is_silent(link));
    if (link->state == BPSR_LINK_CLOSING) {
        bpsr_resumption_note_idle(resumption);
        return;
    }
    if (is_needed)
        tick_after(resumption, TICK_NS);
    if (dials(resumption))
        dial_as_needed(resumption, is_needed);
    else if (is_down(resumption) && resumption->waited_ns >= resumption->grace_ns)
        bpsr_link_break(link, &resumption->fault);
    resumption->waited_ns += TICK_NS;
}

/* ---- The link's calls ---- */

/* A peer that died has closed its socket in good order. But one that lives may do that too, when it
 * goes over to another connection, and a reset may reach it later than it came here. */
static int64_t grace_ns(const struct bpsr_resumption *resumption, const struct bpsr_fault *fault) {
    int64_t timeout_ns = resumption->link->timeout_ns;
    if (resumption->shaky_ns > 0)
        return timeout_ns;
    if (resumption->link->core->now_ns < resumption->doubted_until_ns &&
        resumption->link->received == resumption->received_at_doubt)
        return 0;
    return bpsr_min(fault->error != 0 ? GRACE_AFTER_RESET_NS : GRACE_AFTER_END_NS, timeout_ns / 4) +
           4 * resumption->connection.round_trip_ns;
}

void bpsr_link_doubt(struct bpsr_link *link) {
    struct bpsr_resumption *resumption = link->resumption;
    if (resumption == NULL || link->state != BPSR_LINK_OPEN)
        return;
    resumption->doubted_until_ns = link->core->now_ns + GRACE_AFTER_END_NS;
    resumption->received_at_doubt = link->received;
    if (!is_down(resumption))
        return;
    resumption->grace_ns = grace_ns(resumption, &resumption->fault);
    tick_after(resumption, 0);
}

static void await_next(struct bpsr_resumption *resumption, const struct bpsr_fault *fault) {
    resumption->fault = *fault;
    resumption->grace_ns = grace_ns(resumption, fault);
    resumption->waited_ns = 0;
    disconnect(resumption);
    tick_after(resumption, 0);
}

bool bpsr_resumption_survive(struct bpsr_resumption *resumption, const struct bpsr_fault *fault) {
    const struct bpsr_link *link = resumption->link;
    if (resumption->state == BPSR_DISCONNECTING)
        return true;
    bool is_accident =
        fault->status == BPSR_ERR_PEER && fault->cause != BPSR_CAUSE_SILENT &&
        fault->error != EBADMSG && !resumption->is_over &&
        (link->state == BPSR_LINK_OPEN || fault->error != 0 || resumption->is_switching);
    if (!is_accident ||
        (resumption->state == BPSR_RECONNECTING && resumption->rebuffs++ == MOST_REBUFFS))
        return false;
    await_next(resumption, fault);
    return true;
}

void bpsr_resumption_pulse(struct bpsr_resumption *resumption) {
    const struct bpsr_link *link = resumption->link;
    resumption->shaky_ns =
        is_silent(link) ? link->timeout_ns / 4 : resumption->shaky_ns - link->pulse_ns;
    if (is_silent(link) && dials(resumption) && !bpsr_timer_running(&resumption->tick))
        tick_after(resumption, 0);
    /* One strand may be stuck one way, while the dialer hears heartbeats on the others. */
    if (is_silent(link) && !dials(resumption) && resumption->state == BPSR_CONNECTED &&
        link->bundle != NULL) {
        struct bpsr_fault fault;
        link->stream->type->explain_silence(link->stream, bpsr_seconds(link->timeout_ns), &fault);
        await_next(resumption, &fault);
    }
    bpsr_widening_pulse(&resumption->widening);
}

void bpsr_resumption_stop(struct bpsr_resumption *resumption) {
    bpsr_widening_stop(&resumption->widening);
    drop_next(resumption);
    disconnect(resumption);
    if (resumption->dial != NULL)
        bpsr_dial_cancel(resumption->dial);
    tick_after(resumption, 0);
}

struct bpsr_resumption *bpsr_resumption_new(struct bpsr_link *link,
                                            const struct bpsr_connection *connection) {
    struct bpsr_resumption *resumption = malloc(sizeof *resumption);
    if (resumption == NULL)
        return NULL;
    *resumption = (struct bpsr_resumption){.link = link, .connection = *connection};
    bpsr_widening_init(&resumption->widening, resumption);
    if (!dials(resumption))
        return resumption;
    bpsr_address_host(&connection->dialled, resumption->peer.host, sizeof resumption->peer.host);
    resumption->peer.port = bpsr_address_port(&connection->dialled);
    return resumption;
}

void bpsr_resumption_free(struct bpsr_resumption *resumption) {
    if (resumption == NULL)
        return;
    bpsr_timer_stop(resumption->link->core, &resumption->tick);
    bpsr_widening_destroy(&resumption->widening);
    explicit_bzero(&resumption->connection, sizeof resumption->connection);
    free(resumption);
}
