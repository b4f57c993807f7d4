/* Links over socket pairs with small buffers. The far end is another link, or the test itself. */
#include "support.h"

#include <poll.h>
#include <unistd.h>

#include "net/link.h"

enum {
    FRAMES = 400
};

#define LONG_NS (3600 * BPSR_SECOND)

struct message {
    struct bpsr_frame frame;
    uint8_t *body;
    bool lent;
};

struct end {
    struct bpsr_link link;
    struct bpsr_core *core;
    struct bpsr_connection connection;
    int64_t timeout_ns;
    struct message messages[FRAMES]; /* What it sends, and also what it expects. */
    uint32_t sent, burst, received, loans;
    uint8_t *placed;
    struct bpsr_gate received_all, closed;
};

static struct end *end_of(struct bpsr_link *link) {
    return BPSR_CONTAINER(link, struct end, link);
}

/* Exactly sized, so that AddressSanitizer sees a byte too many. */
static void *place(struct bpsr_link *link, const struct bpsr_frame *frame) {
    struct end *end = end_of(link);
    REQUIRE(end->placed == NULL);
    end->placed = frame->value % 2 == 0 ? allocate(frame->length) : NULL;
    return end->placed;
}

static void on_frame(struct bpsr_link *link, const struct bpsr_frame *frame, const void *body) {
    struct end *end = end_of(link);
    REQUIRE(end->received < FRAMES);
    const struct message *expected = &end->messages[end->received++];
    struct bpsr_frame sent = expected->frame;
    sent.receipt = frame->receipt; /* The link's own. */
    REQUIRE(memcmp(frame, &sent, sizeof *frame) == 0);
    REQUIRE(frame->length == 0 || memcmp(body, expected->body, frame->length) == 0);
    REQUIRE(end->placed == NULL || body == end->placed);
    free(end->placed);
    end->placed = NULL;
    if (end->received == FRAMES)
        bpsr_gate_open(&end->received_all);
}

static void on_returned(struct bpsr_link *link, void *owner) {
    struct message *message = owner;
    REQUIRE(message->lent);
    message->lent = false;
    end_of(link)->loans--;
}

static void on_closed(struct bpsr_link *link) {
    struct end *end = end_of(link);
    REQUIRE(end->loans == 0 && !bpsr_gate_is_open(&end->closed));
    bpsr_gate_open(&end->closed);
}

static void open_link(void *context) {
    static const struct bpsr_link_handler handler = {place, on_frame, on_returned, on_closed, NULL};
    struct end *end = context;
    bpsr_link_open(&end->link, end->core, &end->connection, end->timeout_ns, &handler);
}

static uint32_t random_length(struct random *random) {
    static const uint32_t bounds[] = {1, 1, 8, 64, 64, 300, 300, 2000, 20000, 70000};
    if (random_below(random, 20) == 0)
        return BPSR_LINK_STAGING_BYTES - 40 + random_below(random, 48);
    return random_below(random, bounds[random_below(random, BPSR_COUNT(bounds))]);
}

static struct end *make_end(struct bpsr_core *core, int fd, int64_t timeout_ns,
                            int64_t peer_timeout_ns) {
    struct end *end = allocate(sizeof *end);
    struct random random = random_stream(0);
    for (struct message *message = end->messages; message < end->messages + FRAMES; message++) {
        random_fill(&random, &message->frame, sizeof message->frame);
        message->frame.kind = BPSR_FRAME_PUSH;
        message->frame.length = random_length(&random);
        message->body = allocate(message->frame.length);
        random_fill(&random, message->body, message->frame.length);
    }
    end->core = core;
    end->connection = (struct bpsr_connection){.fd = fd, .peer_timeout_ns = peer_timeout_ns};
    end->timeout_ns = timeout_ns;
    return end;
}

static struct end *open_end(struct bpsr_core *core, int fd, int64_t timeout_ns,
                            int64_t peer_timeout_ns) {
    struct end *end = make_end(core, fd, timeout_ns, peer_timeout_ns);
    run_on(core, open_link, end);
    return end;
}

/* Its secrets are zeros, so any two such ends suit each other. */
static struct end *open_encrypted_end(struct bpsr_core *core, int fd, int64_t timeout_ns,
                                      int64_t peer_timeout_ns) {
    struct end *end = make_end(core, fd, timeout_ns, peer_timeout_ns);
    REQUIRE(bpsr_tls_library() != NULL);
    end->connection.is_encrypted = true;
    run_on(core, open_link, end);
    return end;
}

static void expect_closed(struct end *end, enum bpsr_cause cause) {
    await(&end->closed);
    assert_int_equal(end->link.fault.cause, cause);
    assert_int_equal(end->link.fault.status, cause == BPSR_CAUSE_NONE       ? 0
                                             : cause == BPSR_CAUSE_PROTOCOL ? BPSR_ERR_PROTOCOL
                                                                            : BPSR_ERR_PEER);
    for (int i = 0; i < FRAMES; i++)
        free(end->messages[i].body);
    free(end->placed);
    free(end);
}

static void make_pair(int fds[2], int buffer_bytes) {
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds) == 0);
    for (int i = 0; i < 2; i++)
        REQUIRE(setsockopt(fds[i], SOL_SOCKET, SO_SNDBUF, &buffer_bytes, sizeof(int)) == 0);
}

static void send_burst(void *context) {
    struct end *end = context;
    for (uint32_t i = 0; i < end->burst && end->sent < FRAMES; i++) {
        struct message *message = &end->messages[end->sent++];
        if (message->frame.index % 2 == 0) {
            bpsr_link_send(&end->link, &message->frame, message->body);
        } else {
            message->lent = bpsr_link_lend(&end->link, &message->frame, message->body, message);
            end->loans += message->lent;
            REQUIRE(message->lent);
        }
    }
}

static void send_frames(struct end *end, uint32_t count) {
    end->burst = count;
    run_on(end->core, send_burst, end);
}

static void close_link(void *context) {
    struct end *end = context;
    bpsr_link_close(&end->link);
    bpsr_link_close(&end->link);
    struct message *message = end->messages;
    REQUIRE(!bpsr_link_lend(&end->link, &message->frame, message->body, message));
    REQUIRE(!bpsr_gate_is_open(&end->closed));
}

static void finish_link(void *context) {
    bpsr_link_finish(&((struct end *)context)->link, LONG_NS);
}

static void finish_link_soon(void *context) {
    bpsr_link_finish(&((struct end *)context)->link, 10 * BPSR_MILLISECOND);
}

static void write_all(int fd, const void *bytes, size_t length) {
    for (size_t done = 0; done < length;) {
        REQUIRE(poll(&(struct pollfd){.fd = fd, .events = POLLOUT}, 1, PATIENCE_MS) == 1);
        done += (size_t)bpsr_max(send(fd, (char *)bytes + done, length - done, MSG_NOSIGNAL), 0);
    }
}

/* The bytes of all end's frames, laid out by the rules of the wire rather than by a link. */
static uint8_t *lay_out(const struct end *end, size_t *length) {
    char *bytes;
    FILE *out = open_memstream(&bytes, length);
    for (int i = 0; i < FRAMES; i++) {
        const struct bpsr_frame *frame = &end->messages[i].frame;
        const uint64_t words[] = {frame->kind | (uint64_t)frame->length << 32,
                                  frame->slot.low,
                                  frame->slot.high,
                                  frame->index | (uint64_t)frame->value << 32,
                                  frame->lane | (uint64_t)frame->rank << 32 |
                                      (uint64_t)frame->part << 48,
                                  (uint64_t)frame->result << 32};
        for (int byte = 0; byte < BPSR_FRAME_BYTES; byte++)
            fputc((uint8_t)(words[byte / 8] >> byte % 8 * 8), out);
        fwrite(end->messages[i].body, 1, frame->length, out);
    }
    fclose(out);
    return (uint8_t *)bytes;
}

static void cross(void **state, struct end *(*open)(struct bpsr_core *, int, int64_t, int64_t)) {
    struct bpsr_reactor *reactor = start_reactor(state, 2);
    struct random random = random_stream(1);
    for (int buffer_bytes = 2048; buffer_bytes <= 131072; buffer_bytes *= 8) {
        int fds[2];
        make_pair(fds, buffer_bytes);
        struct end *a = open(&reactor->cores[0], fds[0], LONG_NS, LONG_NS);
        struct end *b = open(&reactor->cores[1], fds[1], LONG_NS, LONG_NS);
        while (a->sent < FRAMES || b->sent < FRAMES)
            send_frames(random_below(&random, 2) ? a : b, random_below(&random, 20));
        await(&a->received_all);
        await(&b->received_all);
        run_on(a->core, close_link, a);
        expect_closed(a, BPSR_CAUSE_NONE);
        expect_closed(b, BPSR_CAUSE_HUNG_UP);
    }
    stop_reactor(reactor);
}

static void test_frames_cross_both_ways_in_order(void **state) {
    cross(state, open_end);
}

static void test_encrypted_frames_cross_both_ways_in_order(void **state) {
    cross(state, open_encrypted_end);
}

/* The test sends what looks like the start of a long record, and then the peer only pings. */
static void test_heartbeats_that_a_damaged_length_swallows_are_no_sign_of_life(void **state) {
    const int64_t short_ns = 100 * BPSR_MILLISECOND;
    struct bpsr_reactor *reactor = start_reactor(state, 1);
    int fds[2];
    make_pair(fds, 4096);
    write_all(fds[0], (uint8_t[]){23, 3, 3, 64, 0}, 5);
    struct end *patient = open_encrypted_end(reactor->cores, fds[0], LONG_NS, short_ns);
    struct end *hasty = open_encrypted_end(reactor->cores, fds[1], short_ns, LONG_NS);
    await(&hasty->closed);
    REQUIRE_MENTION(hasty->link.fault.text, "has changed or dropped bytes");
    expect_closed(hasty, BPSR_CAUSE_SILENT);
    expect_closed(patient, BPSR_CAUSE_HUNG_UP);
    stop_reactor(reactor);
}

static void test_frames_may_arrive_split_anywhere_or_batched(void **state) {
    static const uint32_t bounds[] = {1, 31, 33, 500, 500, 40000};
    struct bpsr_reactor *reactor = start_reactor(state, 1);
    struct random random = random_stream(2);
    int fds[2];
    make_pair(fds, 65536);
    struct end *end = open_end(reactor->cores, fds[0], LONG_NS, LONG_NS);
    size_t length, done = 0;
    uint8_t *bytes = lay_out(end, &length);
    while (done < length) {
        uint32_t bound = bounds[random_below(&random, BPSR_COUNT(bounds))];
        size_t part = (size_t)bpsr_min(1 + random_below(&random, bound), (int64_t)(length - done));
        write_all(fds[1], bytes + done, part);
        done += part;
        /* A turn of the loop, so that the next part comes in a read of its own. */
        send_frames(end, 0);
    }
    await(&end->received_all);
    close(fds[1]);
    expect_closed(end, BPSR_CAUSE_HUNG_UP);
    free(bytes);
    stop_reactor(reactor);
}

static void test_finishing_sends_everything_first(void **state) {
    struct bpsr_reactor *reactor = start_reactor(state, 1);
    int fds[2];
    make_pair(fds, 4096);
    struct end *end = open_end(reactor->cores, fds[0], LONG_NS, LONG_NS);
    size_t length, done = 0;
    uint8_t *expected = lay_out(end, &length), part[3000];
    send_frames(end, FRAMES);
    run_on(end->core, finish_link, end);
    write_all(fds[1], expected, BPSR_FRAME_BYTES + end->messages[0].frame.length);
    for (ssize_t got = 1; got > 0; done += (size_t)got) {
        REQUIRE(poll(&(struct pollfd){.fd = fds[1], .events = POLLIN}, 1, PATIENCE_MS) == 1);
        got = read(fds[1], part, sizeof part);
        REQUIRE(got >= 0 && done + got <= length && memcmp(part, expected + done, got) == 0);
    }
    assert_int_equal(done, length);
    close(fds[1]);
    await(&end->closed);
    assert_int_equal(end->received, 0);
    expect_closed(end, BPSR_CAUSE_NONE);
    free(expected);
    stop_reactor(reactor);
}

static void test_an_oversize_frame_breaks_the_link(void **state) {
    static const uint32_t lengths[] = {BPSR_MAX_BODY_BYTES + 1, INT32_MAX, UINT32_MAX};
    struct bpsr_reactor *reactor = start_reactor(state, 1);
    for (size_t i = 0; i < BPSR_COUNT(lengths); i++) {
        int fds[2];
        make_pair(fds, 4096);
        struct end *end = open_end(reactor->cores, fds[0], LONG_NS, LONG_NS);
        struct bpsr_frame frames[2] = {{.kind = BPSR_FRAME_PUSH, .length = lengths[i]}};
        write_all(fds[1], frames, sizeof frames);
        expect_closed(end, BPSR_CAUSE_PROTOCOL);
        close(fds[1]);
    }
    stop_reactor(reactor);
}

static void test_a_truncated_frame_is_never_delivered(void **state) {
    static const size_t cuts[] = {0, 1, 39, 40, 41, 139};
    struct bpsr_reactor *reactor = start_reactor(state, 1);
    for (uint32_t i = 0; i < 2 * BPSR_COUNT(cuts); i++) {
        int fds[2];
        make_pair(fds, 4096);
        struct end *end = open_end(reactor->cores, fds[0], LONG_NS, LONG_NS);
        struct bpsr_frame frames[5] = {{.kind = BPSR_FRAME_PUSH, .length = 100, .value = i % 2}};
        write_all(fds[1], frames, cuts[i / 2]);
        close(fds[1]);
        await(&end->closed);
        assert_int_equal(end->received, 0);
        expect_closed(end, BPSR_CAUSE_HUNG_UP);
    }
    stop_reactor(reactor);
}

/* The peer reads nothing, so a send is in the kernel's hands and the rest are queued. */
static void test_lent_buffers_return_however_the_link_ends(void **state) {
    enum {
        CLOSED,
        LINGERED,
        PEER_CLOSED,
        PEER_SILENT
    };
    struct bpsr_reactor *reactor = start_reactor(state, 1);
    for (int way = CLOSED; way <= PEER_SILENT; way++) {
        int fds[2];
        make_pair(fds, 4096);
        int64_t timeout_ns = way == PEER_SILENT ? 300 * BPSR_MILLISECOND : LONG_NS;
        int64_t start_ns = bpsr_clock_ns();
        struct end *end = open_end(reactor->cores, fds[0], timeout_ns, LONG_NS);
        send_frames(end, FRAMES);
        if (way == PEER_CLOSED)
            shutdown(fds[1], SHUT_RDWR);
        else if (way != PEER_SILENT)
            run_on(end->core, way == CLOSED ? close_link : finish_link_soon, end);
        expect_closed(end, way == PEER_SILENT   ? BPSR_CAUSE_SILENT
                           : way == PEER_CLOSED ? BPSR_CAUSE_HUNG_UP
                                                : BPSR_CAUSE_NONE);
        assert_true(way != PEER_SILENT || bpsr_clock_ns() - start_ns >= timeout_ns);
        close(fds[1]);
    }
    stop_reactor(reactor);
}

/* On one core, so that a stall of the machine stops both ends alike. */
static void test_heartbeats_follow_the_peers_timeout(void **state) {
    const int64_t short_ns = 100 * BPSR_MILLISECOND;
    struct bpsr_reactor *reactor = start_reactor(state, 1);
    int fds[2];
    make_pair(fds, 4096);
    struct end *patient = open_end(reactor->cores, fds[0], LONG_NS, short_ns);
    struct end *hasty = open_end(reactor->cores, fds[1], short_ns, LONG_NS);
    assert_false(bpsr_gate_wait(&hasty->closed, bpsr_clock_ns() + 3 * short_ns));
    run_on(hasty->core, close_link, hasty);
    expect_closed(hasty, BPSR_CAUSE_NONE);
    expect_closed(patient, BPSR_CAUSE_HUNG_UP);
    stop_reactor(reactor);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_BOTH_BACKENDS(test_frames_cross_both_ways_in_order),
        ON_BOTH_BACKENDS(test_encrypted_frames_cross_both_ways_in_order),
        ON_BOTH_BACKENDS(test_heartbeats_that_a_damaged_length_swallows_are_no_sign_of_life),
        ON_BOTH_BACKENDS(test_frames_may_arrive_split_anywhere_or_batched),
        ON_BOTH_BACKENDS(test_finishing_sends_everything_first),
        ON_BOTH_BACKENDS(test_an_oversize_frame_breaks_the_link),
        ON_BOTH_BACKENDS(test_a_truncated_frame_is_never_delivered),
        ON_BOTH_BACKENDS(test_lent_buffers_return_however_the_link_ends),
        ON_BOTH_BACKENDS(test_heartbeats_follow_the_peers_timeout),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
