/* Two real ends shake hands and then send frames, through a relay that does what the input says.
 *
 * The first byte gives the ends' settings and machines. Then comes an edit for each stretch of
 * bytes that the relay finds waiting; zeros pass it on as it is. */
#include "fuzz.h"

#include <errno.h>

#include "net/handshake.h"
#include "reactor/socket.h"

enum {
    FIRST_PORT = 9000,
    FRAMES = 5,
    STRETCH_BYTES = 1 << 17,
    QUIET_ROUNDS = 3,
};

#define SETTLING_NS (2 * BPSR_MICROSECOND)

static const uint32_t body_bytes[FRAMES] = {0, 20, 300, 40000, 7};

struct end {
    bool dials;
    int host; /* The relay's is 0, and is reached from there by loopback. */
    const char *settings[3];

    struct bpsr_credentials credentials;
    struct bpsr_core *core;
    struct bpsr_mail start;
    struct bpsr_handshake handshake;
    struct bpsr_link link;
    struct bpsr_gate ended;
    int fd;
    bool is_linked;
    uint32_t frames;
};

struct scene {
    struct input input;
    struct end ends[2];
    bool has_edited;
};

/* ---- An end ---- */

static uint8_t byte_of(bool from_dialer, uint32_t frame, size_t offset) {
    return (uint8_t)(from_dialer + 2 * frame + 7 * offset);
}

static void on_frame(struct bpsr_link *link, const struct bpsr_frame *frame, const void *body) {
    struct end *end = BPSR_CONTAINER(link, struct end, link);
    uint32_t number = end->frames++;
    if (!end->handshake.connection.is_encrypted)
        return;
    FUZZ_CHECK(number < FRAMES && frame->index == number && frame->length == body_bytes[number]);
    for (size_t i = 0; i < frame->length; i++)
        FUZZ_CHECK(((const uint8_t *)body)[i] == byte_of(!end->dials, number, i));
}

static void on_closed(struct bpsr_link *link) {
    bpsr_gate_open(&BPSR_CONTAINER(link, struct end, link)->ended);
}

static void shook_hands(struct bpsr_handshake *handshake) {
    static const struct bpsr_link_handler handler = {.frame = on_frame, .closed = on_closed};
    static uint8_t body[STRETCH_BYTES];
    struct end *end = BPSR_CONTAINER(handshake, struct end, handshake);
    end->is_linked = handshake->fault.status == 0;
    if (!end->is_linked) {
        sim_say("refuses: %s", handshake->fault.text);
        bpsr_socket_close(end->fd);
        bpsr_gate_open(&end->ended);
        return;
    }
    bpsr_link_open(&end->link, end->core, &handshake->connection, BPSR_SECOND, &handler);
    for (uint32_t number = 0; number < FRAMES; number++) {
        for (size_t i = 0; i < body_bytes[number]; i++)
            body[i] = byte_of(end->dials, number, i);
        struct bpsr_frame frame = {BPSR_FRAME_PUSH, body_bytes[number], .index = number};
        bpsr_link_send(&end->link, &frame, body);
    }
}

static void start(struct bpsr_mail *mail) {
    struct end *end = BPSR_CONTAINER(mail, struct end, start);
    bpsr_handshake_start(&end->handshake, end->core, end->fd, &end->credentials,
                         end->dials ? &(struct bpsr_link_claim){4, 0, 1, 2, 1, 0, 3} : NULL,
                         shook_hands);
}

static void run_end(void *argument) {
    struct end *end = argument;
    struct bpsr_settings settings;
    struct bpsr_reactor reactor;
    struct bpsr_address relay;
    struct bpsr_fault fault;
    FUZZ_CHECK(bpsr_settings_load(&settings, NULL, end->settings, &fault) == 0);
    FUZZ_CHECK(bpsr_credentials_init(&end->credentials, &settings, &fault) == 0);
    struct bpsr_log log = bpsr_log_for(&settings, "end");
    FUZZ_CHECK(bpsr_reactor_start(&reactor, 1, "", BPSR_IO_AUTO, &log, &fault) == 0);
    bpsr_address_parse(&relay, end->host == 0 ? "127.0.0.1" : sim_host_address(0).text,
                       FIRST_PORT + end->dials);
    FUZZ_CHECK((end->fd = bpsr_socket_connect(&relay, NULL)) >= 0);
    sim_sleep(SETTLING_NS);
    end->core = reactor.cores;
    bpsr_mail_post(end->core, &end->start, start);
    bpsr_gate_wait(&end->ended, BPSR_NEVER);
    bpsr_reactor_stop(&reactor);
    bpsr_reactor_destroy(&reactor);
}

/* ---- The relay ---- */

enum edit {
    PASS,
    FLIP,
    DROP,
    REPEAT,
    INSERT,
    REFLECT,
    COPY_HOST, /* Into a greeting, with the claim that it comes from that machine. */
    EDITS,
};

static void put(int fd, const uint8_t *bytes, size_t length) {
    struct iovec vector = {(void *)bytes, length};
    struct msghdr message = {.msg_iov = &vector, .msg_iovlen = 1};
    for (int sent; vector.iov_len > 0 && (sent = sim_send(fd, &message)) > 0;)
        vector = (struct iovec){(char *)vector.iov_base + sent, vector.iov_len - sent};
}

static void pass_on(struct scene *scene, const int fds[2], int to, uint8_t *bytes, size_t length) {
    struct input *input = &scene->input, given = {0};
    enum edit edit = take_byte(input) % EDITS;
    size_t start = 0, end = 0;
    scene->has_edited |= edit != PASS;
    if (edit == FLIP || edit == DROP || edit == REPEAT || edit == INSERT)
        start = end = take_number(input) % length;
    if (edit == DROP || edit == REPEAT)
        end += take_number(input) % (length - start + 1);
    if (edit == FLIP || edit == INSERT)
        given = take_bytes(input, take_byte(input));
    for (size_t i = 0; edit == FLIP && i < given.length && start + i < length; i++)
        bytes[start + i] ^= given.bytes[i];
    if (edit == COPY_HOST && length >= sizeof(struct bpsr_greeting)) {
        bytes[offsetof(struct bpsr_greeting, flags)] |= BPSR_GREETING_STAYS_HERE;
        memcpy(bytes + offsetof(struct bpsr_greeting, host), &scene->ends[to].credentials.host.low,
               sizeof(uint64_t));
    }
    if (edit == REFLECT)
        to = !to;
    put(fds[to], bytes, edit == REPEAT ? end : start);
    if (edit == INSERT)
        put(fds[to], given.bytes, given.length);
    start = edit == DROP ? end : start;
    put(fds[to], bytes + start, length - start);
}

/* True if anything came. */
static bool relay_from(struct scene *scene, const int fds[2], int from) {
    static uint8_t bytes[STRETCH_BYTES];
    size_t length = 0;
    for (int got = 1; got > 0 && length < sizeof bytes; length += bpsr_max(got, 0)) {
        struct iovec vector = {bytes + length, sizeof bytes - length};
        got = sim_receive(fds[from], &(struct msghdr){.msg_iov = &vector, .msg_iovlen = 1});
    }
    if (length > 0)
        pass_on(scene, fds, !from, bytes, length);
    return length > 0;
}

static void run_relay(void *argument) {
    struct scene *scene = argument;
    int fds[2];
    for (int i = 0; i < 2; i++) {
        struct bpsr_address address;
        bpsr_address_parse(&address, "0.0.0.0", FIRST_PORT + i);
        int listener = bpsr_socket_listen(&address);
        sim_spawn(i ? "dialer" : "acceptor", scene->ends[i].host, 0, run_end, &scene->ends[i]);
        while ((fds[i] = bpsr_socket_accept(listener)) == -EAGAIN)
            sim_sleep(SETTLING_NS);
        bpsr_socket_close(listener);
    }
    for (int quiet = 0; quiet < QUIET_ROUNDS; quiet++) {
        sim_sleep(SETTLING_NS);
        for (int from = 0; from < 2; from++)
            quiet = relay_from(scene, fds, from) ? 0 : quiet;
    }
    for (int i = 0; i < 2; i++)
        bpsr_socket_close(fds[i]);
}

/* ---- The promises ---- */

static void check(const struct scene *scene, const struct end *end, const struct end *other) {
    bool same_token = strcmp(end->settings[0], other->settings[0]) == 0;
    bool agree = same_token && end->credentials.encrypt == other->credentials.encrypt;
    bool is_encrypted = end->handshake.connection.is_encrypted;
    if (!scene->has_edited)
        FUZZ_CHECK(end->is_linked == agree && end->frames == (agree ? FRAMES : 0));
    if (!end->is_linked)
        return;
    FUZZ_CHECK(agree);
    FUZZ_CHECK(memcmp(&end->handshake.theirs, &other->handshake.ours, sizeof end->handshake.ours) ==
               0);
    FUZZ_CHECK(is_encrypted == (end->credentials.encrypt && (end->host != 0 || other->host != 0)));
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length) {
    static const char *const encrypt[] = {"BPSR_ENCRYPT=1", "BPSR_ENCRYPT=0"};
    static struct scene scene;
    scene = (struct scene){.input = {bytes, length}};
    uint8_t first = take_byte(&scene.input);
    bool other_token = (first & 0x30) == 0x10, other_choice = (first & 0x30) == 0x20;
    bool is_plain = (first & 0xc0) == 0xc0;
    scene.ends[0] =
        (struct end){.host = first & 1 ? 0 : 1, .settings = {"BPSR_TOKEN=ours", encrypt[is_plain]}};
    scene.ends[1] = (struct end){.dials = true,
                                 .host = first & 2 ? 0 : 2,
                                 .settings = {other_token ? "BPSR_TOKEN=theirs" : "BPSR_TOKEN=ours",
                                              encrypt[is_plain != other_choice]}};
    fuzz_begin(first & 4 ? 2 : 0);
    sim_spawn("relay", 0, 0, run_relay, &scene);
    fuzz_finish();
    check(&scene, &scene.ends[0], &scene.ends[1]);
    check(&scene, &scene.ends[1], &scene.ends[0]);
    return 0;
}
