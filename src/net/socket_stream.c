#include "net/socket_stream.h"

#include <errno.h>

#include "reactor/socket.h"

enum {
    REVIEW_BYTES = 8 * 1024, /* So that heartbeats alone cost no further system calls. */
};

static struct bpsr_socket_stream *socket_of(struct bpsr_stream *stream) {
    return BPSR_CONTAINER(stream, struct bpsr_socket_stream, stream);
}

static void settle(struct bpsr_task *task);

static void flush(struct bpsr_stream *stream) {
    bpsr_task_schedule(socket_of(stream)->core, &socket_of(stream)->settle, settle);
}

/* ---- Sending ---- */

static void start_sending(struct bpsr_socket_stream *socket) {
    struct msghdr *message = &socket->send.message;
    *message = (struct msghdr){.msg_iov = socket->send_vectors};
    struct bpsr_gathering gathering = {.message = message, .enough_bytes = SIZE_MAX};
    socket->stream.handler->gather(socket->stream.user, &gathering);
    if (socket->state != BPSR_SOCKET_CLOSING && message->msg_iovlen > 0)
        bpsr_io_submit(socket->core, &socket->send);
    else if (socket->state == BPSR_SOCKET_ENDING)
        bpsr_socket_end_sending(socket->send.fd);
}

static void sent(struct bpsr_io *io, int result) {
    struct bpsr_socket_stream *socket = BPSR_CONTAINER(io, struct bpsr_socket_stream, send);
    flush(&socket->stream);
    if (result == -EPIPE || result == -ECONNRESET) {
        socket->send_error = result;
        return;
    }
    /* The last is about a descriptor that was attached. */
    if (result < 0 && result != -EAGAIN && result != -EINTR && result != -ETOOMANYREFS) {
        bpsr_stream_fail_for_result(&socket->stream, result);
        return;
    }
    size_t bytes = (size_t)bpsr_max(result, 0);
    socket->unreviewed_bytes += bytes;
    socket->stream.handler->sent(socket->stream.user, bytes);
}

static void review_congestion(struct bpsr_stream *stream) {
    static const char *const findings[] = {"is short and clean", "is long", "loses packets",
                                           "loses packets"};
    struct bpsr_socket_stream *socket = socket_of(stream);
    struct bpsr_congestion *congestion = &socket->congestion;
    /* The kernel may take many pulses over what it was handed, if that keeps being lost. */
    bool is_due = socket->unreviewed_bytes >= REVIEW_BYTES || bpsr_io_busy(&socket->send);
    socket->unreviewed_bytes *= !is_due;
    if (is_due && bpsr_congestion_review(congestion, socket->send.fd))
        bpsr_log(&socket->core->reactor->log, BPSR_LOG_INFO, "link %d now uses %s, as its path %s",
                 socket->send.fd, congestion->current, findings[congestion->kind]);
    socket->is_starved = is_due && bpsr_congestion_wants_company(congestion);
}

/* ---- Receiving ---- */

static void start_receiving(struct bpsr_socket_stream *socket) {
    socket->receive.message = (struct msghdr){.msg_iov = socket->receive_vectors};
    socket->stream.handler->room(socket->stream.user, &socket->receive.message);
    if (socket->receive.message.msg_iovlen > 0)
        bpsr_io_submit(socket->core, &socket->receive);
}

static void received(struct bpsr_io *io, int result) {
    struct bpsr_socket_stream *socket = BPSR_CONTAINER(io, struct bpsr_socket_stream, receive);
    if (result > 0)
        socket->stream.handler->filled(socket->stream.user, &io->message, (size_t)result);
    else if (result != -EAGAIN && result != -EINTR)
        bpsr_stream_fail_for_result(&socket->stream,
                                    socket->send_error == -ECONNRESET ? -ECONNRESET : result);
    if (socket->state == BPSR_SOCKET_CLOSING)
        flush(&socket->stream);
    else
        start_receiving(socket);
}

static void explain_silence(const struct bpsr_stream *stream, double seconds,
                            struct bpsr_fault *fault) {
    (void)stream;
    bpsr_fail_because(fault, BPSR_CAUSE_SILENT, "it was silent for %g s (BPSR_PEER_TIMEOUT)",
                      seconds);
    bpsr_fault_add_guess(fault, "it is stopped or cut off");
}

/* ---- Its life ---- */

static void end(struct bpsr_stream *stream) {
    socket_of(stream)->state = BPSR_SOCKET_ENDING;
    flush(stream);
}

static void begin_closing(struct bpsr_stream *stream) {
    struct bpsr_socket_stream *socket = socket_of(stream);
    socket->state = BPSR_SOCKET_CLOSING;
    bpsr_io_cancel(socket->core, &socket->send);
    bpsr_io_cancel(socket->core, &socket->receive);
    flush(stream);
}

static void settle(struct bpsr_task *task) {
    struct bpsr_socket_stream *socket = BPSR_CONTAINER(task, struct bpsr_socket_stream, settle);
    if (socket->state != BPSR_SOCKET_CLOSING) {
        if (!bpsr_io_busy(&socket->receive))
            start_receiving(socket);
        if (!bpsr_io_busy(&socket->send) && socket->send_error == 0)
            start_sending(socket);
    } else if (!bpsr_io_busy(&socket->send) && !bpsr_io_busy(&socket->receive)) {
        /* The kernel may use buffers until their requests complete, so only now can they go. */
        bpsr_io_release(socket->core, &socket->send);
        bpsr_io_release(socket->core, &socket->receive);
        bpsr_socket_close(socket->send.fd);
        socket->stream.handler->closed(socket->stream.user);
    }
}

static void log_opening(const struct bpsr_core *core, int fd) {
    const struct bpsr_log *log = &core->reactor->log;
    if (log->least > BPSR_LOG_INFO)
        return;
    struct bpsr_address peer;
    char host[64];
    bpsr_socket_peer_address(fd, &peer);
    bpsr_address_host(&peer, host, sizeof host);
    if (!bpsr_socket_is_abstract(fd))
        bpsr_text_append(host, sizeof host, " port %u", bpsr_address_port(&peer));
    bpsr_log(log, BPSR_LOG_INFO, "link %d connects reactor %u with %s", fd, core->index, host);
}

struct bpsr_stream *bpsr_socket_stream_open(struct bpsr_socket_stream *socket,
                                            struct bpsr_core *core, int fd,
                                            const struct bpsr_congestion *congestion) {
    static const struct bpsr_stream_type type = {.flush = flush,
                                                 .end = end,
                                                 .close = begin_closing,
                                                 .pulse = review_congestion,
                                                 .explain_silence = explain_silence};
    *socket = (struct bpsr_socket_stream){
        .stream.type = &type,
        .core = core,
        .congestion = *congestion,
        .send = {.kind = BPSR_IO_SEND, .fd = fd, .done = sent},
        .receive = {.kind = BPSR_IO_RECEIVE, .fd = fd, .done = received},
    };
    log_opening(core, fd);
    flush(&socket->stream);
    return &socket->stream;
}
