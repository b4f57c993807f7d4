/* Connections as Linux has them: bytes in order, bounded buffers, ends and resets. Packets take
 * time over TCP, and none over a Unix socket. */
#include "stream.h"

#include <errno.h>
#include <inttypes.h>
#include <xxhash.h>

#include "net/handshake.h"
#include "net/records.h"

struct packet {
    struct bpsr_list node;
    enum packet_kind kind;
    int64_t arrival_ns;
    struct attachment {
        struct sim_file *files[BPSR_MOST_ATTACHED];
        size_t count;
    } attachment;
    size_t length, taken;
    uint8_t bytes[];
};

static struct packet *first_packet(const struct bpsr_list *list) {
    return bpsr_list_empty(list) ? NULL : BPSR_CONTAINER(list->next, struct packet, node);
}

static struct packet *new_packet(enum packet_kind kind, size_t length) {
    struct packet *packet = sim_allocate(sizeof *packet + length);
    bpsr_list_init(&packet->node);
    packet->kind = kind;
    packet->length = length;
    return packet;
}

static void drop_packet(struct sim_socket *to, struct packet *packet) {
    to->unread_bytes -= (int64_t)(packet->length - packet->taken);
    for (size_t i = 0; i < packet->attachment.count; i++)
        file_release(packet->attachment.files[i]);
    bpsr_list_remove(&packet->node);
    sim_free(packet);
}

static void drop_packets(struct sim_socket *to, struct bpsr_list *list) {
    BPSR_LIST_EACH (node, list) {
        drop_packet(to, BPSR_CONTAINER(node, struct packet, node));
    }
}

/* ---- Delivery ---- */

static void suffer_reset(struct sim_socket *socket) {
    if (!socket->was_reset)
        socket->error = socket->state == SOCKET_CONNECTING ? ECONNREFUSED : ECONNRESET;
    socket->was_reset = true;
}

static void deliver(struct sim_socket *to, struct packet *packet) {
    enum packet_kind kind = packet->kind;
    bool is_open = to->state != SOCKET_CLOSED && !to->was_reset;
    bpsr_list_remove(&packet->node);
    if (is_open && kind == PACKET_DATA)
        bpsr_list_append(&to->arrived, &packet->node);
    else
        drop_packet(to, packet);
    if (!is_open && (kind == PACKET_DATA || kind == PACKET_ACCEPT))
        stream_signal(to, PACKET_RESET);
    else if (is_open && kind == PACKET_CONNECT)
        socket_meet_listener(to);
    else if (is_open && kind == PACKET_ACCEPT)
        to->state = SOCKET_CONNECTED;
    else if (is_open && kind == PACKET_END)
        to->receiving_ended = true;
    else if (is_open && kind == PACKET_RESET)
        suffer_reset(to);
    file_notify(&to->file);
}

static void arrive(struct sim_event *event) {
    struct sim_socket *to = BPSR_CONTAINER(event, struct sim_socket, arrival);
    for (struct packet *packet; (packet = first_packet(&to->in_flight)) != NULL;) {
        int64_t due_ns = bpsr_max(packet->arrival_ns, socket_cut_until_ns(to));
        if (due_ns > world.now_ns) {
            sim_schedule(event, due_ns, arrive);
            return;
        }
        deliver(to, packet);
    }
}

static void transmit(struct sim_socket *from, struct packet *packet) {
    struct sim_socket *to = from->peer;
    to->unread_bytes += (int64_t)packet->length;
    if (socket_is_unix(from)) {
        deliver(to, packet);
        return;
    }
    int64_t earliest_ns = world.now_ns + world_delay_ns(world.weather.latency_ns);
    packet->arrival_ns = to->last_arrival_ns =
        bpsr_max(earliest_ns, to->last_arrival_ns) +
        (int64_t)packet->length * BPSR_MICROSECOND / world.weather.bytes_per_microsecond;
    if (bpsr_list_empty(&to->in_flight))
        sim_schedule(&to->arrival, packet->arrival_ns, arrive);
    bpsr_list_append(&to->in_flight, &packet->node);
}

void stream_signal(struct sim_socket *from, enum packet_kind kind) {
    transmit(from, new_packet(kind, 0));
}

/* ---- Ending ---- */

void stream_end_sending(struct sim_socket *socket) {
    if (socket->state != SOCKET_CONNECTED || socket->sending_ended || socket->was_reset)
        return;
    socket->sending_ended = true;
    stream_signal(socket, PACKET_END);
}

/* Closing with bytes unread is a reset, and what hadn't left this host by then never does. */
void stream_close(struct sim_socket *socket) {
    if (bpsr_list_empty(&socket->arrived)) {
        stream_end_sending(socket);
    } else {
        if (socket->state == SOCKET_CONNECTED && dice_one_in(&world.dice, 2))
            drop_packets(socket->peer, &socket->peer->in_flight);
        stream_signal(socket, PACKET_RESET);
    }
    drop_packets(socket, &socket->arrived);
    socket->state = SOCKET_CLOSED;
    if (socket->peer != NULL)
        file_notify(&socket->peer->file);
}

void stream_reset(struct sim_socket *socket) {
    drop_packets(socket, &socket->in_flight);
    drop_packets(socket->peer, &socket->peer->in_flight);
    suffer_reset(socket);
    file_notify(&socket->file);
    stream_signal(socket, PACKET_RESET);
}

static int take_error(struct sim_socket *socket) {
    int error = socket->error;
    socket->error = 0;
    return error;
}

/* ---- Bytes ---- */

static size_t split(size_t bytes) {
    if (bytes < 2 || !dice_one_in(&world.dice, world.weather.split_odds))
        return bytes;
    /* As often near the end as near the start. */
    size_t part = (size_t)dice_spread(&world.dice, 1, (int64_t)bytes - 1);
    return dice_one_in(&world.dice, 2) ? part : bytes - part;
}

static size_t length_of(const struct msghdr *message) {
    size_t length = 0;
    for (size_t i = 0; i < message->msg_iovlen; i++)
        length += message->msg_iov[i].iov_len;
    return length;
}

/* Copies between bytes and the message's vectors, from offset in those. */
static void copy(const struct msghdr *message, size_t offset, uint8_t *bytes, size_t length,
                 bool into_message) {
    for (const struct iovec *vector = message->msg_iov; length > 0; vector++) {
        size_t skipped = offset < vector->iov_len ? offset : vector->iov_len;
        size_t part = length < vector->iov_len - skipped ? length : vector->iov_len - skipped;
        uint8_t *theirs = (uint8_t *)vector->iov_base + skipped;
        memcpy(into_message ? theirs : bytes, into_message ? bytes : theirs, part);
        offset -= skipped;
        bytes += part;
        length -= part;
    }
}

static const char *name_of_peer(const struct sim_socket *socket) {
    return socket->peer->process != NULL ? socket->peer->process->name : "nobody";
}

static void show_frames(struct sim_socket *socket, const struct packet *packet) {
    const struct bpsr_frame *frame = &socket->header;
    uint8_t *header = (uint8_t *)&socket->header;
    if (!socket->has_greeted)
        socket->bytes_to_skip = sizeof(struct bpsr_greeting);
    socket->has_greeted = true;
    for (size_t i = 0; i < packet->length; i++) {
        if (socket->bytes_to_skip > 0) {
            socket->bytes_to_skip--;
            continue;
        }
        header[socket->header_bytes++] = packet->bytes[i];
        /* A record has TLS's major version where a frame has 0. */
        if (socket->header_bytes == BPSR_RECORD_HEADER_BYTES && header[1] != 0) {
            socket->header_bytes = 0;
            socket->bytes_to_skip = bpsr_record_bytes(header) - BPSR_RECORD_HEADER_BYTES;
            sim_say("  to %s: a TLS record of %zu bytes", name_of_peer(socket),
                    socket->bytes_to_skip);
        }
        if (socket->header_bytes < sizeof *frame)
            continue;
        socket->header_bytes = 0;
        bool is_shared = (frame->kind & ~(BPSR_RECEIPT_SOON | BPSR_RECEIPT_NOW)) >> 16;
        socket->bytes_to_skip = is_shared ? 0 : frame->length;
        if (frame->kind != BPSR_FRAME_PING)
            sim_say("  to %s%s: kind %u, %u bytes%s, slot %08" PRIx32 ", index %u, value %u",
                    name_of_peer(socket), socket_is_unix(socket) ? " (near)" : "",
                    frame->kind & 0xffff, frame->length, is_shared ? " shared" : "",
                    (uint32_t)frame->slot.low, frame->index, frame->value);
    }
}

/* A bit is flipped, or a stretch is dropped or comes twice. */
static struct packet *damage(struct packet *packet) {
    size_t start = (size_t)dice_between(&world.dice, 0, (int64_t)packet->length - 1);
    size_t rest = packet->length - start;
    size_t bytes = (size_t)dice_spread(&world.dice, 1, (int64_t)rest);
    int way = dice_below(&world.dice, 3);
    if (way == 0) {
        packet->bytes[start] ^= 1 << dice_below(&world.dice, 8);
        return packet;
    }
    bool drops = way == 1 && bytes < packet->length;
    size_t head = drops ? start : start + bytes, tail = drops ? rest - bytes : rest;
    struct packet *damaged = new_packet(PACKET_DATA, head + tail);
    memcpy(damaged->bytes, packet->bytes, head);
    memcpy(damaged->bytes + head, packet->bytes + packet->length - tail, tail);
    sim_free(packet);
    return damaged;
}

int sim_send(int fd, const struct msghdr *message) {
    struct sim_socket *socket = file_find(fd, &socket_type);
    if (socket->error != 0)
        return -take_error(socket);
    if (socket->state == SOCKET_CONNECTING && !socket->was_reset)
        return -EAGAIN;
    if (socket->was_reset || socket->sending_ended ||
        (socket_is_unix(socket) && socket->peer->state == SOCKET_CLOSED))
        return -EPIPE;
    int64_t room = world.weather.buffer_bytes - socket->peer->unread_bytes;
    if (room <= 0)
        return -EAGAIN;
    const struct cmsghdr *control = CMSG_FIRSTHDR(message);
    if (control != NULL && dice_one_in(&world.dice, world.weather.hiccup_odds / 10))
        return -ETOOMANYREFS;
    size_t length = split((size_t)bpsr_min(room, (int64_t)length_of(message)));
    struct packet *packet = new_packet(PACKET_DATA, length);
    copy(message, 0, packet->bytes, length, false);
    for (size_t i = 0; control != NULL && CMSG_LEN(i * sizeof(int)) < control->cmsg_len; i++) {
        int attached;
        memcpy(&attached, CMSG_DATA(control) + i * sizeof attached, sizeof attached);
        packet->attachment.files[packet->attachment.count++] = file_find(attached, NULL);
        packet->attachment.files[i]->references++;
    }
    sim_record(XXH3_64bits(packet->bytes, length));
    if (world.verbose)
        show_frames(socket, packet);
    transmit(socket, socket->damages_next ? damage(packet) : packet);
    socket->damages_next = false;
    return (int)length;
}

/* Those after the first that finds no room are lost. */
static void hand_over(const struct attachment *attachment, struct msghdr *message, size_t room) {
    struct cmsghdr *control = message->msg_control;
    for (size_t i = 0; i < attachment->count; i++) {
        int fd = -1;
        if ((message->msg_flags & MSG_CTRUNC) || room < CMSG_LEN((i + 1) * sizeof fd))
            file_release(attachment->files[i]);
        else
            fd = file_install(attachment->files[i]);
        if (fd < 0) {
            message->msg_flags |= MSG_CTRUNC;
            continue;
        }
        control->cmsg_len = message->msg_controllen = CMSG_LEN((i + 1) * sizeof fd);
        control->cmsg_level = SOL_SOCKET;
        control->cmsg_type = SCM_RIGHTS;
        memcpy(CMSG_DATA(control) + i * sizeof fd, &fd, sizeof fd);
    }
}

int sim_receive(int fd, struct msghdr *message) {
    struct sim_socket *socket = file_find(fd, &socket_type);
    if (bpsr_list_empty(&socket->arrived))
        return socket->receiving_ended ? 0 : socket->was_reset ? -take_error(socket) : -EAGAIN;
    size_t wanted = split((size_t)bpsr_min(socket->unread_bytes, (int64_t)length_of(message)));
    size_t length = 0, control_room = message->msg_controllen;
    struct attachment attachment = {0};
    message->msg_controllen = 0;
    message->msg_flags = 0;
    BPSR_LIST_EACH (node, &socket->arrived) {
        if (length == wanted || attachment.count > 0)
            break;
        struct packet *packet = BPSR_CONTAINER(node, struct packet, node);
        size_t part = packet->length - packet->taken;
        part = part < wanted - length ? part : wanted - length;
        copy(message, length, packet->bytes + packet->taken, part, true);
        attachment = packet->attachment;
        packet->attachment.count = 0;
        packet->taken += part;
        socket->unread_bytes -= (int64_t)part;
        length += part;
        if (packet->taken == packet->length)
            drop_packet(socket, packet);
    }
    hand_over(&attachment, message, control_room);
    file_notify(&socket->peer->file);
    sim_current_process()->received_bytes += (int64_t)length;
    return (int)length;
}
