#include "net/link.h"

#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>

#include "net/channel.h"
#include "net/sharing.h"

enum {
    /* After a body this large another is likely, so the link reads only a little past its end:
     * what lands in the staging buffer has to be copied again. */
    LARGE_BODY_BYTES = 24 * 1024,
    READ_AHEAD_BYTES = 256,
    STREAMING_BODY_BYTES = 96 * 1024, /* Only fast links carry runs this long. */
    WIDE_STAGING_BYTES = 128 * 1024,
    BLOCK_SHIFT = 16,
    REVIEW_BYTES = 8 * 1024, /* So that heartbeats alone cost no further system calls. */
};

#define LONGEST_PULSE_NS (500 * BPSR_MILLISECOND)

struct outgoing {
    struct bpsr_list node;
    const uint8_t *lent;
    void *owner;
    uint32_t lent_bytes, own_bytes;
    uint8_t own[]; /* The frame, then a copied body. */
};

static void settle(struct bpsr_task *task);

void bpsr_link_resume(struct bpsr_link *link) {
    bpsr_task_schedule(link->core, &link->settle, settle);
}

static void trace(const struct bpsr_link *link, const char *verb, const struct bpsr_frame *frame) {
    const struct bpsr_log *log = &link->core->reactor->log;
    if (log->least == BPSR_LOG_TRACE)
        bpsr_log(log, BPSR_LOG_TRACE,
                 "link %d %s frame %u: %u bytes, slot %016" PRIx64 ", index %u, value %u",
                 link->number, verb, frame->kind & ((1 << BLOCK_SHIFT) - 1), frame->length,
                 frame->slot.low, frame->index, frame->value);
}

/* ---- Closing ---- */

void bpsr_link_close(struct bpsr_link *link) {
    if (link->state == BPSR_LINK_CLOSING)
        return;
    link->state = BPSR_LINK_CLOSING;
    bpsr_timer_stop(link->core, &link->pulse);
    bpsr_timer_stop(link->core, &link->linger);
    bpsr_io_cancel(link->core, &link->send);
    bpsr_io_cancel(link->core, &link->receive);
    if (link->channel != NULL)
        bpsr_channel_close(link->channel);
    bpsr_link_resume(link);
}

void bpsr_link_break(struct bpsr_link *link, int status, const char *format, ...) {
    if (link->state == BPSR_LINK_OPEN) {
        va_list arguments;
        va_start(arguments, format);
        bpsr_text_vformat(link->reason, sizeof link->reason, format, arguments);
        va_end(arguments);
        link->status = status;
    }
    bpsr_link_close(link);
}

void bpsr_link_reject(struct bpsr_link *link, const struct bpsr_frame *frame) {
    bpsr_link_break(link, BPSR_ERR_PROTOCOL,
                    "it broke the protocol with a frame of kind %u and length %u", frame->kind,
                    frame->length);
}

static void break_for_memory(struct bpsr_link *link) {
    bpsr_link_break(link, BPSR_ERR_RESOURCE, BPSR_NO_MEMORY);
}

void bpsr_link_break_for_result(struct bpsr_link *link, int result) {
    if (result == 0 || result == -ECONNRESET || result == -EPIPE)
        bpsr_link_break(link, BPSR_ERR_PEER, BPSR_HUNG_UP ", so it has probably died");
    else if (result == -EFAULT)
        bpsr_link_break(link, BPSR_ERR_DEVICE,
                        "a tensor is not in host memory, or has been freed; for one on a GPU, set "
                        "memory to BPSR_MEMORY_CUDA");
    else if (result == -ENOMEM || result == -ENOBUFS)
        break_for_memory(link);
    else
        bpsr_link_break(link, BPSR_ERR_PEER, "its connection failed: %s", bpsr_errno_text(-result));
}

static void linger_over(struct bpsr_timer *timer) {
    bpsr_link_close(BPSR_CONTAINER(timer, struct bpsr_link, linger));
}

void bpsr_link_finish(struct bpsr_link *link, int64_t linger_ns) {
    if (link->state != BPSR_LINK_OPEN)
        return;
    link->state = BPSR_LINK_FINISHING;
    bpsr_timer_stop(link->core, &link->pulse);
    bpsr_timer_start(link->core, &link->linger, linger_ns, linger_over);
    bpsr_link_resume(link);
}

/* ---- Sending ---- */

static struct outgoing *enqueue(struct bpsr_link *link, const struct bpsr_frame *frame,
                                uint32_t copied_bytes) {
    if (link->state != BPSR_LINK_OPEN)
        return NULL;
    trace(link, "sends", frame);
    uint32_t own_bytes = BPSR_FRAME_BYTES + copied_bytes;
    struct outgoing *out = bpsr_pool_get(&link->core->pool, sizeof *out + own_bytes);
    if (out == NULL) {
        break_for_memory(link);
        return NULL;
    }
    *out = (struct outgoing){.own_bytes = own_bytes};
    memcpy(out->own, frame, BPSR_FRAME_BYTES);
    bpsr_list_append(&link->queue, &out->node);
    link->unspoken_ns = 0;
    bpsr_link_resume(link);
    return out;
}

void bpsr_link_send(struct bpsr_link *link, const struct bpsr_frame *frame, const void *body) {
    struct outgoing *out = enqueue(link, frame, frame->length);
    if (out != NULL && body != NULL)
        memcpy(out->own + BPSR_FRAME_BYTES, body, frame->length);
}

bool bpsr_link_lend(struct bpsr_link *link, const struct bpsr_frame *frame, const void *body,
                    void *owner) {
    struct outgoing *out = enqueue(link, frame, 0);
    if (out == NULL)
        return false;
    int block = link->sharing != NULL ? bpsr_sharing_lend(link->sharing, body, frame->length, owner)
                                      : BPSR_NO_BLOCK;
    if (block != BPSR_NO_BLOCK) {
        uint32_t kind = frame->kind | (uint32_t)(block + 1) << BLOCK_SHIFT;
        memcpy(out->own + offsetof(struct bpsr_frame, kind), &kind, sizeof kind);
        return true;
    }
    out->lent = body;
    out->lent_bytes = frame->length;
    out->owner = owner;
    return true;
}

void bpsr_link_send_fault(struct bpsr_link *link, struct bpsr_frame frame,
                          const struct bpsr_fault *fault) {
    uint8_t body[sizeof *fault + 8];
    struct bpsr_codec codec = bpsr_writer(body, sizeof body);
    bpsr_code_fault(&codec, (struct bpsr_fault *)fault);
    frame.length = (uint32_t)codec.used;
    bpsr_link_send(link, &frame, body);
}

static void drop_first(struct bpsr_link *link) {
    struct outgoing *out = BPSR_CONTAINER(bpsr_list_pop(&link->queue), struct outgoing, node);
    void *owner = out->owner;
    bpsr_pool_put(&link->core->pool, out, sizeof *out + out->own_bytes);
    if (owner != NULL)
        link->handler->returned(link, owner);
}

/* Adds what is left of a range after *skip bytes. */
static void add_vector(struct msghdr *message, const uint8_t *bytes, size_t length, size_t *skip) {
    size_t skipped = *skip < length ? *skip : length;
    *skip -= skipped;
    if (skipped < length)
        message->msg_iov[message->msg_iovlen++] =
            (struct iovec){(void *)(bytes + skipped), length - skipped};
}

static struct msghdr *gather(struct bpsr_link *link) {
    struct msghdr *message = &link->send.message;
    *message = (struct msghdr){.msg_iov = link->send_vectors};
    size_t skip = link->first_sent_bytes;
    BPSR_LIST_EACH (node, &link->queue) {
        if (message->msg_iovlen + 2 > BPSR_LINK_VECTORS)
            break;
        struct outgoing *out = BPSR_CONTAINER(node, struct outgoing, node);
        add_vector(message, out->own, out->own_bytes, &skip);
        add_vector(message, out->lent, out->lent_bytes, &skip);
    }
    return message;
}

static void drop_sent(struct bpsr_link *link, size_t sent_bytes) {
    link->first_sent_bytes += sent_bytes;
    link->unreviewed_bytes += sent_bytes;
    while (!bpsr_list_empty(&link->queue)) {
        struct outgoing *out = BPSR_CONTAINER(link->queue.next, struct outgoing, node);
        size_t bytes = (size_t)out->own_bytes + out->lent_bytes;
        if (link->first_sent_bytes < bytes)
            break;
        link->first_sent_bytes -= bytes;
        drop_first(link);
    }
}

static void start_sending(struct bpsr_link *link) {
    struct msghdr *message = gather(link);
    if (link->sharing != NULL)
        bpsr_sharing_before_send(link->sharing, message);
    bpsr_io_submit(link->core, &link->send);
}

static bool holds_only_a_heartbeat(const struct bpsr_link *link) {
    uint32_t kind;
    memcpy(&kind, BPSR_CONTAINER(link->queue.next, struct outgoing, node)->own, sizeof kind);
    return kind == BPSR_FRAME_PING && link->queue.next == link->queue.previous;
}

/* One message at a time, so that the links of a port take turns at its buffers. */
static void send_on_channel(struct bpsr_link *link) {
    size_t bytes = bpsr_channel_send(link->channel, gather(link), holds_only_a_heartbeat(link));
    if (bytes > 0)
        bpsr_link_resume(link);
    drop_sent(link, bytes);
}

static void sent(struct bpsr_io *io, int result) {
    struct bpsr_link *link = BPSR_CONTAINER(io, struct bpsr_link, send);
    bpsr_link_resume(link);
    if (link->sharing != NULL && !bpsr_sharing_after_send(link->sharing, result))
        return;
    if (result < 0 && result != -EAGAIN && result != -EINTR)
        bpsr_link_break_for_result(link, result);
    else
        drop_sent(link, (size_t)bpsr_max(result, 0));
}

/* ---- Receiving ---- */

static void drop_body(struct bpsr_link *link) {
    if (link->body != NULL && link->body_is_ours)
        bpsr_pool_put(&link->core->pool, link->body, link->frame.length);
    link->body = NULL;
}

static void deliver(struct bpsr_link *link, const void *body) {
    const struct bpsr_frame *frame = &link->frame;
    bool about_sharing = frame->kind == BPSR_FRAME_MAPPED || frame->kind == BPSR_FRAME_RELEASE;
    if (link->state == BPSR_LINK_OPEN && frame->kind != BPSR_FRAME_PING) {
        if (!about_sharing)
            link->handler->frame(link, frame, body);
        else if (link->sharing == NULL || !bpsr_sharing_act_on(link->sharing, frame))
            bpsr_link_reject(link, frame);
    }
    drop_body(link);
}

static void deliver_shared(struct bpsr_link *link) {
    struct bpsr_frame *frame = &link->frame;
    struct bpsr_loan loan;
    if (link->sharing == NULL ||
        !bpsr_sharing_borrow(link->sharing, (frame->kind >> BLOCK_SHIFT) - 1, frame->length,
                             &loan)) {
        bpsr_link_reject(link, frame);
        return;
    }
    frame->kind &= (1 << BLOCK_SHIFT) - 1;
    link->handler->borrowed(link, frame, &loan);
    frame->length = 0; /* What follows on the socket is more frames, so read well ahead. */
}

/* Takes link->frame's body from the staged bytes, as far as they go. Returns how many it used. */
static size_t begin_frame(struct bpsr_link *link, const uint8_t *staged, size_t available) {
    trace(link, "got", &link->frame);
    if (link->frame.length >= STREAMING_BODY_BYTES)
        bpsr_core_expect_more(link->core);
    size_t length = link->frame.length;
    if (link->frame.kind >> BLOCK_SHIFT != 0) {
        deliver_shared(link);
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
        break_for_memory(link);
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

void bpsr_link_take(struct bpsr_link *link, const uint8_t *bytes, size_t count) {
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

static void start_receiving(struct bpsr_link *link) {
    struct iovec *vector = link->receive_vectors;
    if (link->body != NULL)
        *vector++ =
            (struct iovec){link->body + link->body_bytes, link->frame.length - link->body_bytes};
    bool large = link->frame.length >= LARGE_BODY_BYTES && link->state == BPSR_LINK_OPEN;
    *vector++ = (struct iovec){link->staging + link->staged_bytes,
                               large ? READ_AHEAD_BYTES : staging_bytes(link) - link->staged_bytes};
    link->receive.message = (struct msghdr){.msg_iov = link->receive_vectors,
                                            .msg_iovlen = vector - link->receive_vectors};
    if (link->sharing != NULL)
        bpsr_sharing_before_receive(link->sharing, &link->receive.message);
    bpsr_io_submit(link->core, &link->receive);
}

static void received(struct bpsr_io *io, int result) {
    struct bpsr_link *link = BPSR_CONTAINER(io, struct bpsr_link, receive);
    if (result > 0 && link->sharing != NULL)
        bpsr_sharing_after_receive(link->sharing, &io->message);
    if (result <= 0 && result != -EAGAIN && result != -EINTR) {
        bpsr_link_break_for_result(link, result);
    } else if (result > 0 && link->state != BPSR_LINK_CLOSING) {
        link->unheard_ns = 0;
        take_bytes(link, (size_t)result);
        choose_staging(link, result >= BPSR_LINK_STAGING_BYTES - BPSR_FRAME_BYTES &&
                                 link->frame.length < LARGE_BODY_BYTES);
    }
    if (link->state == BPSR_LINK_CLOSING)
        bpsr_link_resume(link);
    else
        start_receiving(link);
}

/* ---- The link's life ---- */

/* The kernel may use buffers until their requests complete, so only then can they go back. */
static void release(struct bpsr_link *link) {
    while (!bpsr_list_empty(&link->queue))
        drop_first(link);
    drop_body(link);
    choose_staging(link, false);
    if (link->sharing != NULL)
        bpsr_sharing_end(link->sharing);
    bpsr_io_release(link->core, &link->send);
    bpsr_io_release(link->core, &link->receive);
    if (link->send.fd >= 0)
        bpsr_socket_close(link->send.fd);
    link->handler->closed(link);
}

static void settle(struct bpsr_task *task) {
    struct bpsr_link *link = BPSR_CONTAINER(task, struct bpsr_link, settle);
    if (bpsr_io_busy(&link->send))
        return;
    if (link->state == BPSR_LINK_CLOSING) {
        if (!bpsr_io_busy(&link->receive) && link->channel == NULL)
            release(link);
    } else if (!bpsr_list_empty(&link->queue)) {
        (link->channel != NULL ? send_on_channel : start_sending)(link);
    } else if (link->state == BPSR_LINK_FINISHING && link->channel != NULL) {
        bpsr_channel_end(link->channel);
    } else if (link->state == BPSR_LINK_FINISHING) {
        bpsr_socket_end_sending(link->send.fd);
    }
}

static void pulse(struct bpsr_timer *timer);

/* On multiples of the period, so that all of a core's links wake it together. */
static void schedule_pulse(struct bpsr_link *link) {
    bpsr_timer_start(link->core, &link->pulse, link->pulse_ns - link->core->now_ns % link->pulse_ns,
                     pulse);
}

static void review_congestion(struct bpsr_link *link) {
    struct bpsr_congestion *congestion = &link->congestion;
    /* The kernel may take many pulses over what it was handed, if that keeps being lost. */
    if (link->unreviewed_bytes < REVIEW_BYTES && !bpsr_io_busy(&link->send))
        return;
    link->unreviewed_bytes = 0;
    if (bpsr_congestion_review(congestion, link->send.fd))
        bpsr_log(&link->core->reactor->log, BPSR_LOG_INFO, "link %d now uses %s, as its path %s",
                 link->number, congestion->uses_reno ? "reno" : congestion->bbr,
                 congestion->uses_reno  ? "is short and clean"
                 : congestion->is_lossy ? "loses packets"
                                        : "is long");
}

/* Silence is counted in pulses, not by the clock: time that this process spent stopped, or
 * starved of its processor, is no evidence against the peer. */
static void pulse(struct bpsr_timer *timer) {
    struct bpsr_link *link = BPSR_CONTAINER(timer, struct bpsr_link, pulse);
    if (link->unheard_ns >= link->timeout_ns) {
        bpsr_link_break(
            link, BPSR_ERR_PEER,
            link->channel != NULL
                ? "nothing came from it by RDMA for %g s (1.5 times "
                  "BPSR_PEER_TIMEOUT), so the fabric is down"
                : "it was silent for %g s (BPSR_PEER_TIMEOUT), so it is stopped or cut off",
            bpsr_seconds(link->timeout_ns));
        return;
    }
    link->unheard_ns += link->pulse_ns;
    link->unspoken_ns += link->pulse_ns;
    schedule_pulse(link);
    review_congestion(link);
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
    connection->rdma_device = settings->rdma ? settings->rdma_device : NULL;
    bpsr_socket_limit_unsent(connection->fd);
    if (!settings->rdma)
        bpsr_congestion_start(&connection->congestion, connection->fd, settings->congestion);
    /* A handshake also waits for processors, which a larger window would only keep busier. */
    int64_t path_ns = bpsr_socket_round_trip_ns(connection->fd);
    if (path_ns > 0)
        connection->round_trip_ns = bpsr_min(connection->round_trip_ns, path_ns);
}

static void log_opening(const struct bpsr_link *link) {
    const struct bpsr_log *log = &link->core->reactor->log;
    if (log->least > BPSR_LOG_INFO)
        return;
    struct bpsr_address peer;
    char host[64];
    bpsr_socket_peer_address(link->send.fd, &peer);
    bpsr_address_host(&peer, host, sizeof host);
    if (!bpsr_socket_is_abstract(link->send.fd))
        bpsr_text_append(host, sizeof host, " port %u", bpsr_address_port(&peer));
    bpsr_log(log, BPSR_LOG_INFO, "link %d connects reactor %u with %s", link->send.fd,
             link->core->index, host);
}

void bpsr_link_open(struct bpsr_link *link, struct bpsr_core *core,
                    const struct bpsr_connection *connection, int64_t timeout_ns,
                    const struct bpsr_link_handler *handler) {
    memset(link, 0, sizeof *link);
    link->core = core;
    link->handler = handler;
    link->number = connection->fd;
    link->congestion = connection->congestion;
    link->staging = link->own_staging;
    link->send = (struct bpsr_io){.kind = BPSR_IO_SEND, .fd = connection->fd, .done = sent};
    link->receive =
        (struct bpsr_io){.kind = BPSR_IO_RECEIVE, .fd = connection->fd, .done = received};
    bpsr_list_init(&link->queue);
    link->timeout_ns = timeout_ns;
    link->ping_ns = connection->peer_timeout_ns / 4;
    link->pulse_ns =
        bpsr_min(LONGEST_PULSE_NS, bpsr_min(timeout_ns, connection->peer_timeout_ns) / 8);
    if (connection->rdma_device != NULL) {
        /* A stopped peer can hold up a whole port, so its socket must be the first to time out. */
        link->timeout_ns += timeout_ns / 2;
        bpsr_channel_open(link, connection, timeout_ns);
    } else {
        log_opening(link);
    }
    if (connection->shares_memory)
        bpsr_sharing_start(link);
    if (link->state != BPSR_LINK_OPEN)
        return; /* It had no memory for its first frame, or no fabric. */
    schedule_pulse(link);
    if (link->channel == NULL)
        start_receiving(link);
}
