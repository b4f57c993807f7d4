#include "net/channel.h"

#include <errno.h>

#include "reactor/fabric/fabric.h"

enum {
    WINDOW = BPSR_FABRIC_MOST_WINDOW,
    /* A message is read only once it is whole, so one that has this much isn't made to wait. */
    ENOUGH_BYTES = 24 * 1024,
    LONG_BYTES = 8 * 1024, /* Shorter ones that wait for credit only go better together. */
};

#define DROWSY_NS BPSR_MILLISECOND

enum kind {
    MORE = 1,
    END,
    RECEIPT, /* It only brings credit. */
};

enum flag {
    CAN_WAIT = 1,
    WANTS_MORE = 2, /* It is long, and took the last credit that the stream had. */
};

/* As it lies on the wire. */
struct header {
    struct bpsr_id key;
    uint32_t kind, number, allowed, flags;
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
    /* Counts of messages of all kinds, and of those that the receiving end has had buffers for. */
    uint32_t sent, allowed;
    uint32_t taken, granted;
    bool has_greeted;
    bool owes_urgently; /* An urgent message has come since the last credit went. */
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

/* The last credit is kept for a receipt, or two ends that had used theirs up could give no more. */
static uint8_t *find_room(struct bpsr_channel *channel, enum kind kind) {
    if (!channel->connected || channel->allowed - channel->sent < (kind == RECEIPT ? 1 : 2))
        return NULL;
    return bpsr_circuit_buffer(&channel->circuit);
}

static void post(struct bpsr_channel *channel, uint8_t *room, enum kind kind, size_t bytes,
                 bool can_wait) {
    /* Or the next tensor would wait for the credit of a peer that polls slowly. */
    bool exhausts = channel->allowed - channel->sent <= 2;
    can_wait &= !exhausts;
    bool wants_more = exhausts && bytes >= LONG_BYTES;
    channel->granted = channel->taken + channel->circuit.window;
    struct header header = {channel->theirs.key, kind, channel->sent++, channel->granted,
                            (can_wait ? CAN_WAIT : 0) | (wants_more ? WANTS_MORE : 0)};
    memcpy(room, &header, sizeof header);
    channel->has_greeted = true;
    channel->owes_urgently = false;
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
    size_t used = 0, capacity = gathering->room_bytes;
    for (size_t i = 0; i < gathering->message->msg_iovlen && used < capacity; i++) {
        const struct iovec *vector = &gathering->message->msg_iov[i];
        size_t bytes = vector->iov_len < capacity - used ? vector->iov_len : capacity - used;
        if (vector->iov_base != gathering->room)
            memcpy(gathering->room + used, vector->iov_base, bytes);
        used += bytes;
    }
    post(channel, room, MORE, used, gathering->can_wait);
    flush(&channel->stream);
    channel->stream.handler->sent(channel->stream.user, used);
}

/* One at a time, so that the links of a core take turns. */
static void send_message(struct bpsr_channel *channel) {
    uint8_t *room = channel->state != ENDED ? find_room(channel, MORE) : NULL;
    if (room == NULL)
        return;
    struct iovec vectors[BPSR_SEND_VECTORS];
    struct msghdr message = {.msg_iov = vectors};
    struct bpsr_gathering gathering = {
        .message = &message,
        .enough_bytes = ENOUGH_BYTES,
        .room = room + sizeof(struct header),
        .room_bytes = bpsr_min(channel->circuit.card.message_bytes, channel->theirs.message_bytes) -
                      sizeof(struct header),
    };
    channel->stream.handler->gather(channel->stream.user, &gathering);
    if (channel->state != CLOSING && message.msg_iovlen > 0) {
        send_bytes(channel, room, &gathering);
    } else if (channel->state == ENDING) {
        channel->state = ENDED;
        post(channel, room, END, 0, false);
    }
}

static void end(struct bpsr_stream *stream) {
    BPSR_CONTAINER(stream, struct bpsr_channel, stream)->state = ENDING;
    flush(stream);
}

/* Each brings at least two credits and takes one, so receipts don't answer each other for ever. A
 * provider may connect on the first message, which shouldn't be a tensor's. */
static void send_receipt_if_due(struct bpsr_channel *channel) {
    uint32_t window = channel->circuit.window, credits = channel->taken + window - channel->granted;
    if (channel->state == CLOSING || (channel->has_greeted && credits < bpsr_max(window / 4, 2)))
        return;
    uint8_t *room = find_room(channel, RECEIPT);
    if (room != NULL)
        post(channel, room, RECEIPT, 0, channel->has_greeted && !channel->owes_urgently);
}

static void on_ready(struct bpsr_circuit *circuit) {
    flush(&channel_of(circuit)->stream);
}

/* ---- Receiving ---- */

static void take(struct bpsr_channel *channel, const uint8_t *message, size_t bytes) {
    struct header header;
    memcpy(&header, message, sizeof header);
    channel->taken++;
    if (header.kind == END)
        bpsr_stream_fail_for_result(&channel->stream, 0);
    else if (header.kind == MORE)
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
    return header->kind >= MORE && header->kind <= RECEIPT &&
           (int32_t)(header->allowed - channel->sent) <= WINDOW &&
           header->number - channel->taken < channel->granted - channel->taken &&
           channel->early[header->number % WINDOW].message == NULL;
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
    if (!(header.flags & CAN_WAIT)) {
        channel->owes_urgently = true;
        bpsr_circuit_stir(circuit);
    }
    if (header.flags & WANTS_MORE)
        bpsr_circuit_widen(circuit);
    if ((int32_t)(header.allowed - channel->allowed) > 0)
        channel->allowed = header.allowed;
    flush(&channel->stream);
    if (header.number != channel->taken) {
        keep_early(channel, &channel->early[header.number % WINDOW], message, bytes);
        return;
    }
    take(channel, message, bytes);
    for (struct early *early; (early = &channel->early[channel->taken % WINDOW])->message != NULL;
         drop_early(early))
        take(channel, early->message, early->bytes);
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
    /* The peer may have given up waiting, a moment before this end would have. */
    if (socket->fault.cause == BPSR_CAUSE_HUNG_UP && channel->taken == 0) {
        bpsr_fail_because(&socket->fault, BPSR_CAUSE_HUNG_UP,
                          "its connection closed before anything came by RDMA");
        bpsr_fault_add_guess(&socket->fault, "it has probably died");
    }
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
    if (channel->state != CLOSING && channel->circuit_open) {
        send_message(channel);
        send_receipt_if_due(channel);
    } else if (channel->state != CLOSING) {
        bpsr_stream_fail(&channel->stream, &channel->unopened);
    } else if (!channel->socket_open && !channel->circuit_open) {
        destroy(channel);
    }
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
    flush(&channel->stream);
    return true;
}

static void on_socket_frame(struct bpsr_link *socket, const struct bpsr_frame *frame,
                            const void *body) {
    struct bpsr_channel *channel = BPSR_CONTAINER(socket, struct bpsr_channel, socket);
    struct bpsr_codec card = bpsr_reader(body, frame->length);
    if (!channel->circuit_open)
        return;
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
    channel->allowed = channel->granted = BPSR_FABRIC_LEAST_WINDOW;
    struct bpsr_connection beside = *connection;
    beside.rdma_device = NULL;
    bpsr_link_open(&channel->socket, core, &beside, timeout_ns, &socket_handler);

    struct bpsr_fabric_wish wish = {.names = connection->rdma_device,
                                    .turn = connection->rdma_turn};
    bpsr_socket_local_address(connection->fd, &wish.address);
    if (bpsr_circuit_open(&channel->circuit, core, &wish, &handler, &channel->unopened) != 0) {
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
