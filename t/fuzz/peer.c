#include "peer.h"

#include <errno.h>

#include "base/host.h"
#include "net/control.h"
#include "reactor/socket.h"

/* Many times what the node needs to answer. */
#define SETTLING_NS (2 * BPSR_MICROSECOND)

struct patch take_patch(struct input *input) {
    struct patch patch = {0};
    size_t length = take_byte(input);
    if (length > 0)
        patch.offset = take_byte(input);
    patch.bytes = take_bytes(input, length);
    return patch;
}

void apply_patch(struct patch patch, void *honest, size_t length) {
    for (size_t i = 0; i < patch.bytes.length && patch.offset + i < length; i++)
        ((uint8_t *)honest)[patch.offset + i] = patch.bytes.bytes[i];
}

/* ---- Connections ---- */

static struct bpsr_address address_of(const struct bpsr_endpoint *endpoint) {
    struct bpsr_address address;
    FUZZ_CHECK(bpsr_address_parse(&address, endpoint->host, endpoint->port));
    return address;
}

void peer_listen(struct peer *peer, const struct bpsr_endpoint *endpoint) {
    struct bpsr_address address = address_of(endpoint);
    int fd = peer->listeners[peer->listener_count++] = bpsr_socket_listen(&address);
    FUZZ_CHECK(fd >= 0);
}

static void add_end(struct peer *peer, int fd, struct bpsr_greeting greeting) {
    if (peer->end_count == MOST_ENDS) {
        bpsr_socket_close(fd);
        return;
    }
    struct end *end = &peer->ends[peer->end_count++];
    bool dialed = greeting.answer == BPSR_GREETING_ASKS;
    *end = (struct end){.fd = fd,
                        .state = dialed ? CONNECTING : AWAITING_GREETING,
                        .dialed = dialed,
                        .ours = greeting,
                        .patch = peer->next_patch};
    peer->next_patch = (struct patch){0};
}

void peer_dial(struct peer *peer, const struct bpsr_endpoint *endpoint, struct bpsr_id job,
               struct bpsr_link_claim claim) {
    struct bpsr_address address = address_of(endpoint);
    int fd = bpsr_socket_connect(&address, NULL);
    if (fd >= 0)
        add_end(peer, fd, (struct bpsr_greeting){.job = job, .claim = claim});
}

void peer_send(struct peer *peer, const struct end *end, const void *bytes, size_t length,
               bool shares) {
    struct iovec vector = {(void *)bytes, length};
    struct msghdr message = {.msg_iov = &vector, .msg_iovlen = 1};
    struct bpsr_attachment attachment;
    if (end->fd < 0)
        return;
    if (shares && bpsr_socket_is_abstract(end->fd) && bpsr_arena_open(&peer->arena) == 0)
        bpsr_attachment_give(&attachment, &message, &peer->arena.fd, 1);
    for (int sent; vector.iov_len > 0 && (sent = sim_send(end->fd, &message)) > 0;) {
        vector = (struct iovec){(char *)vector.iov_base + sent, vector.iov_len - sent};
        message.msg_controllen = 0;
    }
}

void peer_close(struct end *end) {
    if (end->fd >= 0)
        bpsr_socket_close(end->fd);
    end->fd = -1;
}

void peer_leave(struct peer *peer) {
    for (int i = 0; i < peer->end_count; i++)
        peer_close(&peer->ends[i]);
    for (int i = 0; i < peer->listener_count; i++)
        bpsr_socket_close(peer->listeners[i]);
    bpsr_arena_close(&peer->arena);
}

/* ---- Listening to the node ---- */

/* From the node's own machine, so that frames follow with no TLS unless the node has a token. */
static void greet(struct peer *peer, struct end *end) {
    struct bpsr_greeting *ours = &end->ours;
    memcpy(ours->magic, "bpsr", sizeof ours->magic);
    ours->version = BPSR_PROTOCOL_VERSION;
    ours->flags = BPSR_GREETING_ENCRYPTS | BPSR_GREETING_STAYS_HERE |
                  (peer->lacks_token ? BPSR_GREETING_HAS_TOKEN : 0);
    ours->timeout_ms = 5000;
    ours->host = bpsr_host_id().low;
    apply_patch(end->patch, ours, sizeof *ours);
    peer_send(peer, end, ours, sizeof *ours, false);
}

static void note_open(struct peer *peer, const struct end *end) {
    struct slot slot = {.id = end->frame.slot, .rank = end->frame.rank, .part = end->frame.part};
    struct bpsr_codec codec =
        bpsr_reader(end->start, bpsr_min(end->frame.length, sizeof end->start));
    bpsr_code_open(&codec, &slot.open);
    slot.open.members = NULL;
    if (!codec.bad && peer->slots_seen < MOST_SLOTS)
        peer->slots[peer->slots_seen++] = slot;
}

static void note_placement(struct end *end) {
    end->epoch = end->frame.index;
    memcpy(&end->share_count, end->start + offsetof(struct bpsr_placement, share_count),
           sizeof end->share_count);
}

static size_t awaited_bytes(const struct end *end) {
    if (end->state == AWAITING_GREETING)
        return sizeof(struct bpsr_greeting);
    return end->state == AWAITING_BODY ? end->frame.length : BPSR_FRAME_BYTES;
}

static void digest(struct peer *peer, struct end *end) {
    end->received = 0;
    /* A record has TLS's major version where a frame has 0. */
    if (end->state == AWAITING_HEADER && end->start[1] == 3)
        end->state = IGNORING_TLS;
    switch (end->state) {
    case AWAITING_GREETING:
        if (!end->dialed)
            greet(peer, end);
        end->state = AWAITING_HEADER;
        break;
    case IGNORING_TLS:
        break;
    case AWAITING_HEADER:
        FUZZ_CHECK(!peer->lacks_token);
        memcpy(&end->frame, end->start, sizeof end->frame);
        end->frame.kind &= ~(BPSR_RECEIPT_SOON | BPSR_RECEIPT_NOW);
        end->frames++;
        FUZZ_CHECK(end->frame.length <= BPSR_MAX_BODY_BYTES);
        /* A shared body stays in the node's arena. */
        if (end->frame.length > 0 && end->frame.kind <= UINT16_MAX)
            end->state = AWAITING_BODY;
        break;
    default:
        if (end->frame.kind == BPSR_FRAME_OPEN)
            note_open(peer, end);
        if (end->frame.kind == BPSR_FRAME_PLACEMENT)
            note_placement(end);
        if (end->frame.kind == BPSR_FRAME_ROSTER)
            end->tenant = end->frame.slot;
        end->state = AWAITING_HEADER;
    }
}

/* True if anything came. */
static bool drain(struct peer *peer, struct end *end) {
    static uint8_t bin[65536];
    bool came = end->state == CONNECTING;
    if (came) {
        greet(peer, end);
        end->state = AWAITING_GREETING;
    }
    while (end->fd >= 0) {
        bool kept = end->received < sizeof end->start;
        size_t room = kept ? sizeof end->start - end->received : sizeof bin;
        size_t missing = awaited_bytes(end) - end->received;
        struct iovec vector = {kept ? end->start + end->received : bin,
                               missing < room ? missing : room};
        int result = sim_receive(end->fd, &(struct msghdr){.msg_iov = &vector, .msg_iovlen = 1});
        if (result == -EAGAIN)
            break;
        came = true;
        if (result <= 0)
            peer_close(end);
        else if ((end->received += result) == awaited_bytes(end))
            digest(peer, end);
    }
    return came;
}

void peer_settle(struct peer *peer) {
    for (bool busy = true; busy;) {
        sim_sleep(SETTLING_NS);
        busy = false;
        for (int i = 0; i < peer->listener_count; i++) {
            for (int fd; (fd = bpsr_socket_accept(peer->listeners[i])) >= 0;)
                add_end(peer, fd, (struct bpsr_greeting){.answer = BPSR_GREETING_ACCEPTS});
        }
        for (int i = 0; i < peer->end_count; i++)
            busy |= drain(peer, &peer->ends[i]);
    }
}
