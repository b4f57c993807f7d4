#include "net/channel.h"

#include <errno.h>

#include "reactor/fabric/fabric.h"

enum {
    /* The messages that a peer can make this end, or its provider, hold. */
    WINDOW = 32,
    TAKEN_PER_RECEIPT = 8,
    /* A message is read only once it is whole, so one that has this much isn't made to wait. */
    ENOUGH_BYTES = 24 * 1024,
};

#define DROWSY_NS BPSR_MILLISECOND

enum kind {
    MORE = 1,
    END,
    RECEIPT, /* Outside the stream, and the window. */
};

/* As it lies on the wire. */
struct header {
    struct bpsr_id key;
    uint32_t kind, number, taken, can_wait;
};

struct bpsr_channel {
    struct bpsr_stream stream;
    struct bpsr_core *core;
    enum {
        OPEN,
        ENDING,
        ENDED,
        CLOSING,
    } state;
    struct bpsr_task settle;
    struct bpsr_fault unopened; /* Why there is no circuit. */
    struct bpsr_link socket;
    struct bpsr_circuit circuit;
    bool socket_open, circuit_open, connected;

    struct bpsr_fabric_card theirs;
    int64_t urgent_ns; /* When the peer was last sent something that it must not sleep through. */
    uint32_t sent, known_taken;
    uint32_t taken, told_taken;
    struct early {
        uint8_t *message;
        size_t bytes;
    } early[WINDOW]; /* Copies of those that overtook another, by number. */
};

static struct bpsr_channel *channel_of(struct bpsr_circuit *circuit) {
    return BPSR_CONTAINER(circuit, struct bpsr_channel, circuit);
}

static void settle(struct bpsr_task *task);

static void flush(struct bpsr_stream *stream) {
    struct bpsr_channel *channel = BPSR_CONTAINER(stream, struct bpsr_channel, stream);
    bpsr_task_schedule(channel->core, &channel->settle, settle);
}

/* ---- Sending ---- */

static uint8_t *find_room(struct bpsr_channel *channel, enum kind kind) {
    if (!channel->connected || (kind != RECEIPT && channel->sent - channel->known_taken >= WINDOW))
        return NULL;
    return bpsr_circuit_buffer(&channel->circuit);
}

static void post(struct bpsr_channel *channel, uint8_t *room, enum kind kind, size_t bytes,
                 bool can_wait) {
    struct header header = {channel->theirs.key, kind, channel->sent, channel->taken, can_wait};
    memcpy(room, &header, sizeof header);
    channel->sent += kind != RECEIPT;
    channel->told_taken = channel->taken;
    bpsr_circuit_send(&channel->circuit, sizeof header + bytes, !can_wait);
    if (can_wait)
        return;
    struct bpsr_core *core = channel->core;
    if (channel->theirs.polls && core->now_ns - channel->urgent_ns >= DROWSY_NS)
        bpsr_link_send(&channel->socket, &(struct bpsr_frame){.kind = BPSR_FRAME_WAKE}, NULL);
    channel->urgent_ns = core->now_ns;
    core->counters.rdma_bytes += bytes;
}

static void send_bytes(struct bpsr_channel *channel, uint8_t *room,
                       const struct bpsr_gathering *gathering) {
    size_t capacity = bpsr_min(channel->circuit.card.message_bytes, channel->theirs.message_bytes) -
                      sizeof(struct header);
    size_t used = 0;
    for (size_t i = 0; i < gathering->message->msg_iovlen && used < capacity; i++) {
        const struct iovec *vector = &gathering->message->msg_iov[i];
        size_t bytes = vector->iov_len < capacity - used ? vector->iov_len : capacity - used;
        memcpy(room + sizeof(struct header) + used, vector->iov_base, bytes);
        used += bytes;
    }
    post(channel, room, MORE, used, gathering->can_wait);
    flush(&channel->stream);
    channel->stream.handler->sent(channel->stream.user, used);
}

/* One at a time, so that the links of a port take turns at its buffers. */
static void send_message(struct bpsr_channel *channel) {
    struct iovec vectors[BPSR_SEND_VECTORS];
    struct msghdr message = {.msg_iov = vectors};
    struct bpsr_gathering gathering = {&message, ENOUGH_BYTES, false};
    channel->stream.handler->gather(channel->stream.user, &gathering);
    bool has_bytes = message.msg_iovlen > 0;
    if (channel->state == CLOSING || (!has_bytes && channel->state != ENDING))
        return;
    uint8_t *room = find_room(channel, has_bytes ? MORE : END);
    if (room != NULL && has_bytes) {
        send_bytes(channel, room, &gathering);
    } else if (room != NULL) {
        channel->state = ENDED;
        post(channel, room, END, 0, false);
    }
}

static void end(struct bpsr_stream *stream) {
    BPSR_CONTAINER(stream, struct bpsr_channel, stream)->state = ENDING;
    flush(stream);
}

static void send_receipt_if_due(struct bpsr_channel *channel) {
    if (channel->state == CLOSING || channel->taken - channel->told_taken < TAKEN_PER_RECEIPT)
        return;
    uint8_t *room = find_room(channel, RECEIPT);
    if (room != NULL)
        post(channel, room, RECEIPT, 0, false);
}

static void on_ready(struct bpsr_circuit *circuit) {
    struct bpsr_channel *channel = channel_of(circuit);
    send_receipt_if_due(channel);
    flush(&channel->stream);
}

/* ---- Receiving ---- */

static void take(struct bpsr_channel *channel, const uint8_t *message, size_t bytes) {
    struct header header;
    memcpy(&header, message, sizeof header);
    channel->taken++;
    if (header.kind == END)
        bpsr_stream_fail_for_result(&channel->stream, 0);
    else
        channel->stream.handler->take(channel->stream.user, message + sizeof header,
                                      bytes - sizeof header);
}

static void drop_early(struct early *early) {
    free(early->message);
    early->message = NULL;
}

/* A copy, so that no buffer of the port's ever waits for a peer. Not from the pool, which would
 * keep a slab for every size that had come early once. */
static void keep_early(struct bpsr_channel *channel, struct early *early, const uint8_t *message,
                       size_t bytes) {
    *early = (struct early){malloc(bytes), bytes};
    if (early->message != NULL)
        memcpy(early->message, message, bytes);
    else
        bpsr_stream_fail_for_result(&channel->stream, -ENOMEM);
}

static bool is_in_turn(const struct bpsr_channel *channel, const struct header *header) {
    if ((int32_t)(header->taken - channel->sent) > 0)
        return false;
    return header->kind == RECEIPT || ((header->kind == MORE || header->kind == END) &&
                                       header->number - channel->taken < WINDOW &&
                                       channel->early[header->number % WINDOW].message == NULL);
}

static void on_arrived(struct bpsr_circuit *circuit, const uint8_t *message, size_t bytes) {
    struct bpsr_channel *channel = channel_of(circuit);
    struct header header = {0};
    if (bytes >= sizeof header)
        memcpy(&header, message, sizeof header);
    if (!is_in_turn(channel, &header)) {
        struct bpsr_fault fault;
        bpsr_fail_because(&fault, BPSR_CAUSE_PROTOCOL,
                          "it broke the protocol with an RDMA message of kind %u and length %zu",
                          header.kind, bytes);
        bpsr_stream_fail(&channel->stream, &fault);
        return;
    }
    if (!header.can_wait)
        bpsr_circuit_stir(circuit);
    if ((int32_t)(header.taken - channel->known_taken) > 0) {
        channel->known_taken = header.taken;
        flush(&channel->stream);
    }
    if (header.kind == RECEIPT)
        return;
    if (header.number != channel->taken) {
        keep_early(channel, &channel->early[header.number % WINDOW], message, bytes);
        return;
    }
    take(channel, message, bytes);
    for (struct early *early; (early = &channel->early[channel->taken % WINDOW])->message != NULL;
         drop_early(early))
        take(channel, early->message, early->bytes);
    send_receipt_if_due(channel);
}

static void explain_silence(const struct bpsr_stream *stream, double seconds,
                            struct bpsr_fault *fault) {
    (void)stream;
    bpsr_fail_because(fault, BPSR_CAUSE_SILENT,
                      "nothing came from it by RDMA for %g s (1.5 times BPSR_PEER_TIMEOUT)",
                      seconds);
    bpsr_fault_add_guess(fault, "the fabric is down");
}

/* ---- Closing ---- */

static void on_failed(struct bpsr_circuit *circuit, const struct bpsr_fault *fault) {
    bpsr_stream_fail(&channel_of(circuit)->stream, fault);
}

static void on_circuit_closed(struct bpsr_circuit *circuit) {
    channel_of(circuit)->circuit_open = false;
    flush(&channel_of(circuit)->stream);
}

static void on_socket_closed(struct bpsr_link *socket) {
    struct bpsr_channel *channel = BPSR_CONTAINER(socket, struct bpsr_channel, socket);
    channel->socket_open = false;
    bpsr_stream_fail(&channel->stream, &socket->fault);
    flush(&channel->stream);
}

static void begin_closing(struct bpsr_stream *stream) {
    struct bpsr_channel *channel = BPSR_CONTAINER(stream, struct bpsr_channel, stream);
    channel->state = CLOSING;
    if (channel->socket_open)
        bpsr_link_close(&channel->socket);
    if (channel->circuit_open)
        bpsr_circuit_close(&channel->circuit);
}

static void destroy(struct bpsr_channel *channel) {
    struct bpsr_stream stream = channel->stream;
    for (int i = 0; i < WINDOW; i++)
        drop_early(&channel->early[i]);
    free(channel);
    stream.handler->closed(stream.user);
}

static void settle(struct bpsr_task *task) {
    struct bpsr_channel *channel = BPSR_CONTAINER(task, struct bpsr_channel, settle);
    if (channel->state != CLOSING && channel->circuit_open)
        send_message(channel);
    else if (channel->state != CLOSING)
        bpsr_stream_fail(&channel->stream, &channel->unopened);
    else if (!channel->socket_open && !channel->circuit_open)
        destroy(channel);
}

/* ---- The socket ---- */

static void code_card(struct bpsr_codec *codec, struct bpsr_fabric_card *card) {
    BPSR_CODE(codec, card->key);
    BPSR_CODE(codec, card->message_bytes);
    BPSR_CODE(codec, card->polls);
    BPSR_CODE_TEXT(codec, card->provider);
    BPSR_CODE(codec, card->address_bytes);
    codec->bad |= card->address_bytes > BPSR_FABRIC_ADDRESS_BYTES ||
                  card->message_bytes < BPSR_FABRIC_SMALLEST_MESSAGE_BYTES;
    if (!codec->bad)
        bpsr_code_bytes(codec, card->address, card->address_bytes);
}

static bool connect_to(struct bpsr_channel *channel, struct bpsr_codec *card) {
    struct bpsr_fault fault;
    code_card(card, &channel->theirs);
    if (card->bad)
        return false;
    if (bpsr_circuit_connect(&channel->circuit, &channel->theirs, &fault) != 0) {
        bpsr_stream_fail(&channel->stream, &fault);
        return true;
    }
    channel->connected = true;
    /* A provider connects on the first message, which shouldn't be a tensor's. */
    channel->told_taken = channel->taken - TAKEN_PER_RECEIPT;
    on_ready(&channel->circuit);
    return true;
}

static void on_socket_frame(struct bpsr_link *socket, const struct bpsr_frame *frame,
                            const void *body) {
    struct bpsr_channel *channel = BPSR_CONTAINER(socket, struct bpsr_channel, socket);
    struct bpsr_codec card = bpsr_reader(body, frame->length);
    if (frame->kind == BPSR_FRAME_WAKE)
        bpsr_circuit_stir(&channel->circuit);
    else if (frame->kind != BPSR_FRAME_FABRIC || channel->connected || !connect_to(channel, &card))
        bpsr_link_reject(socket, frame);
}

struct bpsr_stream *bpsr_channel_open(struct bpsr_core *core,
                                      const struct bpsr_connection *connection,
                                      int64_t timeout_ns) {
    static const struct bpsr_stream_type type = {
        .flush = flush, .end = end, .close = begin_closing, .explain_silence = explain_silence};
    static const struct bpsr_link_handler socket_handler = {.frame = on_socket_frame,
                                                            .closed = on_socket_closed};
    static const struct bpsr_circuit_handler handler = {on_arrived, on_ready, on_failed,
                                                        on_circuit_closed};
    struct bpsr_channel *channel = calloc(1, sizeof *channel);
    if (channel == NULL)
        return NULL;
    channel->stream.type = &type;
    channel->core = core;
    channel->socket_open = true;
    struct bpsr_connection beside = *connection;
    beside.rdma_device = NULL;
    bpsr_link_open(&channel->socket, core, &beside, timeout_ns, &socket_handler);

    struct bpsr_address near;
    bpsr_socket_local_address(connection->fd, &near);
    if (bpsr_circuit_open(&channel->circuit, core, connection->rdma_device, &near, &handler,
                          &channel->unopened) != 0) {
        channel->unopened.status = BPSR_ERR_RESOURCE; /* Whatever it is, the peer isn't to blame. */
        flush(&channel->stream);
        return &channel->stream;
    }
    channel->circuit_open = true;
    uint8_t body[sizeof(struct bpsr_fabric_card) + 8];
    struct bpsr_codec codec = bpsr_writer(body, sizeof body);
    code_card(&codec, &channel->circuit.card);
    bpsr_link_send(&channel->socket,
                   &(struct bpsr_frame){.kind = BPSR_FRAME_FABRIC, .length = (uint32_t)codec.used},
                   body);
    return &channel->stream;
}
