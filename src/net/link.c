#include "net/link.h"

#include <inttypes.h>

#include "base/shape.h"
#include "net/bundle.h"
#include "net/channel.h"
#include "net/encryption.h"
#include "net/resumption.h"
#include "net/sharing.h"
#include "reactor/random.h"

enum {
    /* After a body this large another is likely, so the link reads only a little past its end:
     * what lands in the staging buffer has to be copied again. */
    LARGE_BODY_BYTES = 24 * 1024,
    READ_AHEAD_BYTES = 256,
    STREAMING_BODY_BYTES = 96 * 1024, /* Only fast links carry runs this long. */
    WIDE_STAGING_BYTES = 128 * 1024,
    LOSSY_ROUND_TRIPS = 3,
    COSTLY_COPY_BYTES = 4096, /* To keep until the peer's next heartbeat. */
};

#define LONGEST_PULSE_NS (500 * BPSR_MILLISECOND)
#define RECEIPT_DELAY_NS (5 * BPSR_MILLISECOND) /* For a frame to ride on. */

struct outgoing {
    struct bpsr_list node;
    const uint8_t *lent;
    void *owner;
    uint32_t lent_bytes, own_bytes;
    struct bpsr_frame frame;
    uint8_t copied[];
};

static struct outgoing *first_of(const struct bpsr_list *list) {
    return BPSR_CONTAINER(list->next, struct outgoing, node);
}

/* False while it is between connections, and until the peer has said where to go on. */
static bool is_connected(const struct bpsr_link *link) {
    return link->resumption == NULL || link->resumption->state == BPSR_CONNECTED;
}

uint64_t bpsr_link_new_name(void) {
    uint64_t name;
    return bpsr_random(&name, sizeof name) == 0 ? name : 0;
}

int64_t bpsr_link_round_trip_ns(const struct bpsr_link *link) {
    bool is_lossy = link->resumption != NULL && link->resumption->widening.has_seen_losses;
    return link->round_trip_ns * (is_lossy ? LOSSY_ROUND_TRIPS : 1);
}

static void trace(const struct bpsr_link *link, const char *verb, const struct bpsr_frame *frame) {
    const struct bpsr_log *log = &link->core->reactor->log;
    if (log->least == BPSR_LOG_TRACE)
        bpsr_log(log, BPSR_LOG_TRACE,
                 "link %d %s frame %u: %u bytes, slot %016" PRIx64 ", index %u, value %u",
                 link->number, verb, (uint16_t)frame->kind, frame->length, frame->slot.low,
                 frame->index, frame->value);
}

static void count_traffic(const struct bpsr_link *link, const struct bpsr_frame *frame) {
    if (link->resumption != NULL)
        bpsr_widening_count(&link->resumption->widening, frame->length);
}

/* ---- Closing ---- */

void bpsr_link_close(struct bpsr_link *link) {
    if (link->state == BPSR_LINK_CLOSING)
        return;
    link->state = BPSR_LINK_CLOSING;
    bpsr_timer_stop(link->core, &link->pulse);
    bpsr_timer_stop(link->core, &link->linger);
    bpsr_timer_stop(link->core, &link->receipt);
    if (link->resumption != NULL)
        bpsr_resumption_stop(link->resumption);
    else
        link->stream->type->close(link->stream);
}

void bpsr_link_break(struct bpsr_link *link, const struct bpsr_fault *fault) {
    if (link->state == BPSR_LINK_OPEN)
        link->fault = *fault;
    bpsr_link_close(link);
}

void bpsr_link_reject(struct bpsr_link *link, const struct bpsr_frame *frame) {
    struct bpsr_fault fault;
    bpsr_fail_because(&fault, BPSR_CAUSE_PROTOCOL,
                      "it broke the protocol with a frame of kind %u and length %u", frame->kind,
                      frame->length);
    bpsr_link_break(link, &fault);
}

static void on_failed(void *user, const struct bpsr_fault *fault) {
    struct bpsr_link *link = user;
    if (link->resumption == NULL || !bpsr_resumption_survive(link->resumption, fault))
        bpsr_link_break(link, fault);
}

static void linger_over(struct bpsr_timer *timer) {
    bpsr_link_close(BPSR_CONTAINER(timer, struct bpsr_link, linger));
}

void bpsr_link_finish(struct bpsr_link *link, int64_t linger_ns) {
    if (link->state != BPSR_LINK_OPEN)
        return;
    if (link->resumption != NULL)
        bpsr_link_send(link, &(struct bpsr_frame){.kind = BPSR_FRAME_LAST}, NULL);
    if (link->state != BPSR_LINK_OPEN)
        return;
    link->state = BPSR_LINK_FINISHING;
    bpsr_timer_stop(link->core, &link->pulse);
    bpsr_timer_start(link->core, &link->linger, linger_ns, linger_over);
    if (is_connected(link))
        link->stream->type->end(link->stream);
}

/* ---- Sending ---- */

static struct outgoing *enqueue(struct bpsr_link *link, const struct bpsr_frame *frame,
                                uint32_t copied_bytes) {
    if (link->state != BPSR_LINK_OPEN)
        return NULL;
    if (link->most_copied_bytes != 0 && link->copied_bytes > link->most_copied_bytes) {
        struct bpsr_fault fault;
        bpsr_fail_because(&fault, BPSR_CAUSE_PROTOCOL, "it doesn't take what is sent to it");
        bpsr_link_break(link, &fault);
        return NULL;
    }
    trace(link, "sends", frame);
    struct outgoing *out = bpsr_pool_get(&link->core->pool, sizeof *out + copied_bytes);
    if (out == NULL) {
        bpsr_link_break(link, &bpsr_no_memory);
        return NULL;
    }
    *out = (struct outgoing){.own_bytes = BPSR_FRAME_BYTES + copied_bytes, .frame = *frame};
    out->frame.receipt = link->received;
    bpsr_list_append(&link->queue, &out->node);
    link->queued++;
    count_traffic(link, frame);
    link->copied_bytes += out->own_bytes;
    link->unspoken_ns = 0;
    link->receipt_due = 0;
    bpsr_timer_stop(link->core, &link->receipt);
    if (is_connected(link))
        link->stream->type->flush(link->stream);
    return out;
}

void bpsr_link_send(struct bpsr_link *link, const struct bpsr_frame *frame, const void *body) {
    struct outgoing *out = enqueue(link, frame, frame->length);
    if (out == NULL || body == NULL)
        return;
    memcpy(out->copied, body, frame->length);
    if (link->wants_receipts && frame->length >= COSTLY_COPY_BYTES)
        out->frame.kind |= BPSR_RECEIPT_SOON;
}

bool bpsr_link_lend(struct bpsr_link *link, const struct bpsr_frame *frame, const void *body,
                    void *owner) {
    struct outgoing *out = enqueue(link, frame, 0);
    struct bpsr_stream *stream = link->stream;
    if (out == NULL)
        return false;
    if (stream != NULL && stream->type->divert != NULL &&
        stream->type->divert(stream, &out->frame, body, owner))
        return true;
    out->frame.kind |= link->wants_receipts ? BPSR_RECEIPT_SOON : 0;
    out->lent = body;
    out->lent_bytes = frame->length;
    out->owner = owner;
    return true;
}

void bpsr_link_hurry(struct bpsr_link *link) {
    struct outgoing *out = BPSR_CONTAINER(link->queue.previous, struct outgoing, node);
    if (out->frame.kind & BPSR_RECEIPT_SOON)
        out->frame.kind |= BPSR_RECEIPT_NOW;
}

void bpsr_link_send_fault(struct bpsr_link *link, struct bpsr_frame frame,
                          const struct bpsr_fault *fault) {
    uint8_t body[sizeof *fault + 8];
    struct bpsr_codec codec = bpsr_writer(body, sizeof body);
    bpsr_code_fault(&codec, (struct bpsr_fault *)fault);
    frame.length = (uint32_t)codec.used;
    bpsr_link_send(link, &frame, body);
}

void bpsr_link_pass_verdict(struct bpsr_link *link, const struct bpsr_fault *verdict) {
    if (link->state != BPSR_LINK_OPEN)
        bpsr_link_close(link);
    bpsr_link_send_fault(link, (struct bpsr_frame){.kind = BPSR_FRAME_ABORT}, verdict);
    bpsr_link_finish(link, LONGEST_PULSE_NS);
}

void bpsr_link_take_verdict(struct bpsr_link *link, const struct bpsr_frame *frame,
                            const void *body) {
    struct bpsr_codec codec = bpsr_reader(body, frame->length);
    struct bpsr_fault verdict = {.is_verdict = true};
    bpsr_code_fault(&codec, &verdict);
    if (codec.bad)
        bpsr_link_reject(link, frame);
    else
        bpsr_link_break(link, &verdict);
}

static void drop_first(struct bpsr_link *link, struct bpsr_list *list) {
    struct outgoing *out = BPSR_CONTAINER(bpsr_list_pop(list), struct outgoing, node);
    void *owner = out->owner;
    link->copied_bytes -= out->own_bytes;
    bpsr_pool_put(&link->core->pool, out, offsetof(struct outgoing, frame) + out->own_bytes);
    link->dropped++;
    if (owner != NULL)
        link->handler->returned(link, owner);
}

/* A receipt may come before the stream has counted the frame as sent. */
static void drop_receipted(struct bpsr_link *link) {
    while (!bpsr_list_empty(&link->unreceipted) && (int32_t)(link->receipted - link->dropped) > 0)
        drop_first(link, &link->unreceipted);
}

/* False if it is for frames that were never sent. */
static bool take_receipt(struct bpsr_link *link, uint32_t receipt) {
    if (!link->wants_receipts || (int32_t)(receipt - link->receipted) <= 0)
        return true;
    if ((int32_t)(link->queued - receipt) < 0)
        return false;
    link->receipted = receipt;
    drop_receipted(link);
    return true;
}

/* Adds what is left of a range after *skip bytes. */
static void add_vector(struct msghdr *message, const uint8_t *bytes, size_t length, size_t *skip) {
    size_t skipped = *skip < length ? *skip : length;
    *skip -= skipped;
    if (skipped < length)
        message->msg_iov[message->msg_iovlen++] =
            (struct iovec){(void *)(bytes + skipped), length - skipped};
}

static bool holds_only_a_heartbeat(const struct bpsr_link *link) {
    return !bpsr_list_empty(&link->queue) && link->queue.next == link->queue.previous &&
           first_of(&link->queue)->frame.kind == BPSR_FRAME_PING;
}

static void gather(void *user, struct bpsr_gathering *gathering) {
    struct bpsr_link *link = user;
    struct msghdr *message = gathering->message;
    size_t skip = link->first_sent_bytes;
    if (link->resumption != NULL && bpsr_resumption_gather(link->resumption, message))
        return;
    gathering->can_wait = holds_only_a_heartbeat(link);
    BPSR_LIST_EACH (node, &link->queue) {
        struct outgoing *out = BPSR_CONTAINER(node, struct outgoing, node);
        add_vector(message, (const uint8_t *)&out->frame, out->own_bytes, &skip);
        add_vector(message, out->lent, out->lent_bytes, &skip);
        if (message->msg_iovlen + 2 > BPSR_SEND_VECTORS ||
            message->msg_iov[message->msg_iovlen - 1].iov_len >= gathering->enough_bytes)
            break;
    }
}

static void drop_sent(void *user, size_t sent_bytes) {
    struct bpsr_link *link = user;
    if (link->resumption != NULL && bpsr_resumption_sent(link->resumption, sent_bytes))
        return;
    link->first_sent_bytes += sent_bytes;
    while (!bpsr_list_empty(&link->queue)) {
        struct outgoing *out = first_of(&link->queue);
        size_t bytes = (size_t)out->own_bytes + out->lent_bytes;
        if (link->first_sent_bytes < bytes)
            break;
        link->first_sent_bytes -= bytes;
        if (link->wants_receipts)
            bpsr_list_append(&link->unreceipted, bpsr_list_pop(&link->queue));
        else
            drop_first(link, &link->queue);
    }
    drop_receipted(link);
}

bool bpsr_link_rewind(struct bpsr_link *link, const struct bpsr_frame *position) {
    if (position->receipt - link->receipted > link->queued - link->receipted)
        return false;
    while (!bpsr_list_empty(&link->queue))
        bpsr_list_append(&link->unreceipted, bpsr_list_pop(&link->queue));
    uint32_t kept = link->queued - position->receipt;
    for (; kept > 0; kept--) {
        struct bpsr_list *last = link->unreceipted.previous;
        bpsr_list_remove(last);
        bpsr_list_append(link->queue.next, last);
    }
    const struct outgoing *next = first_of(&link->queue);
    if (position->index > 0 &&
        (bpsr_list_empty(&link->queue) || position->index >= next->own_bytes + next->lent_bytes))
        return false;
    link->first_sent_bytes = position->index;
    link->receipted = position->receipt;
    drop_receipted(link);
    return true;
}

/* ---- Receiving ---- */

static void drop_body(struct bpsr_link *link) {
    if (link->body != NULL && link->body_is_ours)
        bpsr_pool_put(&link->core->pool, link->body, link->frame.length);
    link->body = NULL;
}

struct bpsr_frame bpsr_link_position(const struct bpsr_link *link) {
    size_t bytes = link->body != NULL ? BPSR_FRAME_BYTES + link->body_bytes : link->staged_bytes;
    return (struct bpsr_frame){
        .kind = BPSR_FRAME_RESUME, .index = (uint32_t)bytes, .receipt = link->received};
}

static void send_receipt(struct bpsr_timer *timer) {
    bpsr_link_send(BPSR_CONTAINER(timer, struct bpsr_link, receipt),
                   &(struct bpsr_frame){.kind = BPSR_FRAME_RECEIPT}, NULL);
}

static void deliver(struct bpsr_link *link, const void *body) {
    uint32_t kind = link->frame.kind;
    link->received++;
    link->receipt_due |= link->receipt_asked;
    count_traffic(link, &link->frame);
    if (kind == BPSR_FRAME_LAST && link->resumption != NULL)
        link->resumption->is_over = true;
    else if (kind == BPSR_FRAME_WIDEN && link->resumption != NULL)
        bpsr_widening_take(&link->resumption->widening, &link->frame, body);
    else if (link->state == BPSR_LINK_OPEN && kind != BPSR_FRAME_PING && kind != BPSR_FRAME_RECEIPT)
        link->handler->frame(link, &link->frame, body);
    drop_body(link);
    if (link->receipt_due & BPSR_RECEIPT_NOW)
        send_receipt(&link->receipt);
    else if (link->receipt_due != 0 && link->state == BPSR_LINK_OPEN &&
             !bpsr_timer_running(&link->receipt))
        bpsr_timer_start(link->core, &link->receipt, RECEIPT_DELAY_NS, send_receipt);
}

/* Takes link->frame's body from the staged bytes, as far as they go. Returns how many it used. */
static size_t begin_frame(struct bpsr_link *link, const uint8_t *staged, size_t available) {
    trace(link, "got", &link->frame);
    if (link->frame.length >= STREAMING_BODY_BYTES)
        bpsr_core_expect_more(link->core);
    size_t length = link->frame.length;
    struct bpsr_stream *stream = link->stream;
    link->receipt_asked = link->frame.kind & (BPSR_RECEIPT_SOON | BPSR_RECEIPT_NOW);
    link->frame.kind ^= link->receipt_asked;
    if (!take_receipt(link, link->frame.receipt))
        bpsr_link_reject(link, &link->frame);
    if (link->state != BPSR_LINK_OPEN)
        return 0;
    if (stream->type->intercept != NULL && stream->type->intercept(stream, &link->frame)) {
        link->received++;
        link->frame.length = 0; /* What follows is more frames, so read well ahead. */
        return 0;
    }
    if (length > BPSR_MAX_BODY_BYTES) {
        bpsr_link_reject(link, &link->frame);
        return 0;
    }
    link->body_is_ours = false;
    if (length > 0 && link->handler->place != NULL)
        link->body = link->handler->place(link, &link->frame);
    if (link->body == NULL && length <= available) {
        deliver(link, staged);
        return length;
    }
    if (link->body == NULL) {
        link->body_is_ours = true;
        link->body = bpsr_pool_get(&link->core->pool, length);
    }
    if (link->body == NULL) {
        bpsr_link_break(link, &bpsr_no_memory);
        return 0;
    }
    link->body_bytes = length < available ? length : available;
    memcpy(link->body, staged, link->body_bytes);
    if (link->body_bytes == length)
        deliver(link, link->body);
    return link->body_bytes;
}

static void take_bytes(struct bpsr_link *link, size_t arrived) {
    if (link->body != NULL) {
        size_t missing = link->frame.length - link->body_bytes;
        if (arrived < missing) {
            link->body_bytes += arrived;
            return;
        }
        arrived -= missing;
        deliver(link, link->body);
    }
    size_t used = 0, staged = link->staged_bytes + arrived;
    while (link->state == BPSR_LINK_OPEN && staged - used >= BPSR_FRAME_BYTES) {
        memcpy(&link->frame, link->staging + used, BPSR_FRAME_BYTES);
        used += BPSR_FRAME_BYTES;
        used += begin_frame(link, link->staging + used, staged - used);
    }
    /* A link that is finishing reads on only to see the peer close. */
    link->staged_bytes = link->state == BPSR_LINK_OPEN ? staged - used : 0;
    memmove(link->staging, link->staging + used, link->staged_bytes);
}

static void take(void *user, const uint8_t *bytes, size_t count) {
    struct bpsr_link *link = user;
    if (!is_connected(link)) {
        size_t used = bpsr_resumption_take(link->resumption, bytes, count);
        if (used == count)
            return;
        bytes += used;
        count -= used;
    }
    link->unheard_ns = 0;
    for (size_t used; count > 0 && link->state == BPSR_LINK_OPEN; bytes += used, count -= used) {
        if (link->body != NULL) {
            used = bpsr_min((int64_t)count, (int64_t)(link->frame.length - link->body_bytes));
            memcpy(link->body + link->body_bytes, bytes, used);
            take_bytes(link, used);
            continue;
        }
        used = bpsr_min((int64_t)count, (int64_t)(BPSR_FRAME_BYTES - link->staged_bytes));
        memcpy(link->staging + link->staged_bytes, bytes, used);
        link->staged_bytes = (link->staged_bytes + used) % BPSR_FRAME_BYTES;
        if (link->staged_bytes == 0) {
            memcpy(&link->frame, link->staging, BPSR_FRAME_BYTES);
            used += begin_frame(link, bytes + used, count - used);
        }
    }
}

static size_t staging_bytes(const struct bpsr_link *link) {
    return link->staging == link->own_staging ? sizeof link->own_staging : WIDE_STAGING_BYTES;
}

static void choose_staging(struct bpsr_link *link, bool wide) {
    if (wide == (link->staging != link->own_staging))
        return;
    uint8_t *staging =
        wide ? bpsr_pool_get(&link->core->pool, WIDE_STAGING_BYTES) : link->own_staging;
    if (staging == NULL)
        return;
    memcpy(staging, link->staging, link->staged_bytes);
    if (!wide)
        bpsr_pool_put(&link->core->pool, link->staging, WIDE_STAGING_BYTES);
    link->staging = staging;
}

static void give_room(void *user, struct msghdr *message) {
    struct bpsr_link *link = user;
    struct iovec *vector = message->msg_iov;
    if (!is_connected(link)) {
        *vector = bpsr_resumption_room(link->resumption);
        message->msg_iovlen = 1;
        return;
    }
    if (link->body != NULL)
        *vector++ =
            (struct iovec){link->body + link->body_bytes, link->frame.length - link->body_bytes};
    bool large = link->frame.length >= LARGE_BODY_BYTES && link->state == BPSR_LINK_OPEN;
    *vector++ = (struct iovec){link->staging + link->staged_bytes,
                               large ? READ_AHEAD_BYTES : staging_bytes(link) - link->staged_bytes};
    message->msg_iovlen = vector - message->msg_iov;
}

static void on_filled(void *user, struct msghdr *message, size_t bytes) {
    struct bpsr_link *link = user;
    if (link->state == BPSR_LINK_CLOSING)
        return;
    if (!is_connected(link)) {
        bpsr_resumption_take(link->resumption, message->msg_iov->iov_base, bytes);
        return;
    }
    link->unheard_ns = 0;
    /* What went straight into a body is no reason to stage more. */
    size_t placed = link->body != NULL ? link->frame.length - link->body_bytes : 0;
    take_bytes(link, bytes);
    choose_staging(link, bytes >= placed + BPSR_LINK_STAGING_BYTES - BPSR_FRAME_BYTES &&
                             link->frame.length < LARGE_BODY_BYTES);
}

/* ---- The link's life ---- */

void bpsr_link_settle(struct bpsr_link *link) {
    bpsr_resumption_free(link->resumption);
    link->resumption = NULL;
    while (!bpsr_list_empty(&link->unreceipted))
        drop_first(link, &link->unreceipted);
    while (!bpsr_list_empty(&link->queue))
        drop_first(link, &link->queue);
    drop_body(link);
    choose_staging(link, false);
    link->is_alive = false;
    link->handler->closed(link);
}

static void on_closed(void *user) {
    struct bpsr_link *link = user;
    link->stream = NULL;
    link->bundle = NULL;
    if (link->resumption != NULL)
        bpsr_resumption_note_closed(link->resumption);
    else
        bpsr_link_settle(link);
}

static void pulse(struct bpsr_timer *timer);

/* On multiples of the period, so that all of a core's links wake it together. */
static void schedule_pulse(struct bpsr_link *link) {
    bpsr_timer_start(link->core, &link->pulse, link->pulse_ns - link->core->now_ns % link->pulse_ns,
                     pulse);
}

/* Silence is counted in pulses, not by the clock: time that this process spent stopped, or
 * starved of its processor, is no evidence against the peer. */
static void pulse(struct bpsr_timer *timer) {
    struct bpsr_link *link = BPSR_CONTAINER(timer, struct bpsr_link, pulse);
    struct bpsr_stream *stream = link->stream;
    if (link->unheard_ns >= link->timeout_ns) {
        struct bpsr_fault fault;
        if (is_connected(link))
            stream->type->explain_silence(stream, bpsr_seconds(link->timeout_ns), &fault);
        else
            fault = link->resumption->fault;
        bpsr_link_break(link, &fault);
        return;
    }
    link->unheard_ns += link->pulse_ns;
    link->unspoken_ns += link->pulse_ns;
    schedule_pulse(link);
    if (is_connected(link) && stream->type->pulse != NULL)
        stream->type->pulse(stream);
    if (link->resumption != NULL)
        bpsr_resumption_pulse(link->resumption);
    if (link->unspoken_ns >= link->ping_ns && bpsr_list_empty(&link->queue))
        bpsr_link_send(link, &(struct bpsr_frame){.kind = BPSR_FRAME_PING}, NULL);
}

void bpsr_connection_tune(struct bpsr_connection *connection,
                          const struct bpsr_settings *settings) {
    if (bpsr_socket_is_abstract(connection->fd)) {
        connection->shares_memory = settings->shared_memory;
        connection->round_trip_ns = 0;
        return;
    }
    connection->tuning = settings;
    connection->rdma_device = settings->rdma ? settings->rdma_device : NULL;
    connection->rdma_turn = bpsr_shape_local_rank(settings);
    bpsr_socket_limit_unsent(connection->fd);
    if (!settings->rdma)
        bpsr_congestion_start(&connection->congestion, connection->fd, settings->congestion);
    /* A handshake also waits for processors, which a larger window would only keep busier. */
    int64_t path_ns = bpsr_socket_account(connection->fd).round_trip_ns;
    if (path_ns > 0)
        connection->round_trip_ns = bpsr_min(connection->round_trip_ns, path_ns);
}

/* False for a lack of memory, but there is a stream even then. */
static bool open_streams(struct bpsr_link *link, const struct bpsr_connection *connection) {
    static const struct bpsr_stream_handler handler = {gather, drop_sent, give_room, on_filled,
                                                       take,   on_failed, on_closed};
    bool wants_channel = connection->rdma_device != NULL;
    struct bpsr_stream *channel =
        wants_channel ? bpsr_channel_open(link->core, connection, link->timeout_ns * 2 / 3) : NULL;
    bool wants_bundle = !wants_channel && connection->claim.bundling == BPSR_STARTS_BUNDLE;
    link->bundle =
        wants_bundle ? bpsr_bundle_open(link->core, connection->fd, &connection->congestion) : NULL;
    link->stream = link->bundle != NULL ? bpsr_bundle_stream(link->bundle) : channel;
    if (link->stream == NULL)
        link->stream = bpsr_socket_stream_open(&link->socket, link->core, connection->fd,
                                               &connection->congestion);
    link->stream->handler = &handler;
    link->stream->user = link;
    if ((wants_channel && channel == NULL) || (wants_bundle && link->bundle == NULL))
        return false;
    if (connection->is_encrypted)
        return bpsr_encryption_start(&link->stream, link->core,
                                     wants_channel ? &connection->fabric_secrets
                                                   : &connection->socket_secrets);
    if (connection->shares_memory)
        bpsr_sharing_start(link, connection);
    return true;
}

void bpsr_link_connect(struct bpsr_link *link, const struct bpsr_connection *connection) {
    /* A channel has a link of its own, which is not to be resumed. */
    struct bpsr_connection nameless = *connection;
    nameless.claim.name = 0;
    nameless.claim.bundling *= link->resumption != NULL;
    nameless.wants_receipts = false;
    link->number = connection->fd;
    if (!open_streams(link, &nameless))
        bpsr_link_break(link, &bpsr_no_memory);
}

void bpsr_link_open(struct bpsr_link *link, struct bpsr_core *core,
                    const struct bpsr_connection *connection, int64_t timeout_ns,
                    const struct bpsr_link_handler *handler) {
    bool has_name = connection->claim.name != 0 && !bpsr_socket_is_abstract(connection->fd);
    memset(link, 0, sizeof *link);
    link->core = core;
    link->handler = handler;
    link->is_alive = true;
    link->round_trip_ns = connection->round_trip_ns;
    link->wants_receipts = has_name || connection->wants_receipts;
    link->staging = link->own_staging;
    bpsr_list_init(&link->queue);
    bpsr_list_init(&link->unreceipted);
    /* A stopped peer can hold up a whole port, so a channel's socket must be the first to time out.
     */
    link->timeout_ns = connection->rdma_device != NULL ? timeout_ns * 3 / 2 : timeout_ns;
    /* A dialer may learn of a reset only when it next sends, and the other end waits for that. */
    link->ping_ns = bpsr_min(connection->peer_timeout_ns / 10,
                             connection->credentials != NULL ? BPSR_SECOND : INT64_MAX);
    link->pulse_ns =
        bpsr_min(LONGEST_PULSE_NS, bpsr_min(timeout_ns, connection->peer_timeout_ns) / 10);
    link->resumption = has_name ? bpsr_resumption_new(link, connection) : NULL;
    bpsr_link_connect(link, connection);
    if (has_name && link->resumption == NULL)
        bpsr_link_break(link, &bpsr_no_memory);
    if (link->state == BPSR_LINK_OPEN)
        schedule_pulse(link);
}
