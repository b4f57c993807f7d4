#include "net/handshake.h"

#include <errno.h>
#include <sodium.h>

#include "reactor/random.h"
#include "reactor/socket.h"

_Static_assert(sizeof(struct bpsr_greeting) == 64, "a greeting has no padding");

enum step {
    SEND_GREETING,
    RECEIVE_MAGIC, /* Apart, since a stranger may send less than a greeting and then wait. */
    RECEIVE_GREETING,
    SEND_PROOF,
    RECEIVE_PROOF,
    FINISHED,
};

/* The dialer proves itself first, so that a listener gives strangers nothing to guess against. */
static const enum step dialer_steps[] = {SEND_GREETING, RECEIVE_MAGIC, RECEIVE_GREETING,
                                         SEND_PROOF,    RECEIVE_PROOF, FINISHED};
static const enum step acceptor_steps[] = {SEND_GREETING, RECEIVE_MAGIC, RECEIVE_GREETING,
                                           RECEIVE_PROOF, SEND_PROOF,    FINISHED};

static const char magic[4] = {'b', 'p', 's', 'r'};

enum {
    MAGIC_BYTES = offsetof(struct bpsr_greeting, job),
    ZEROMQ_FIRST_BYTE = 0xff,
};

int bpsr_handshake_derive_key(uint8_t key[BPSR_KEY_BYTES], const char *token,
                              struct bpsr_fault *fault) {
    if (sodium_init() < 0)
        return bpsr_fail(fault, BPSR_ERR_RESOURCE, "libsodium failed to start");
    crypto_generichash(key, BPSR_KEY_BYTES, (const uint8_t *)token, strlen(token), NULL, 0);
    return 0;
}

int64_t bpsr_handshake_timeout_ns(const struct bpsr_credentials *credentials) {
    /* A dropped SYN is sent again after 1 s, and again after 3 s. */
    return bpsr_max(credentials->timeout_ns, 4 * BPSR_SECOND);
}

static void refuse(struct bpsr_handshake *handshake, int status, const char *reason) {
    if (handshake->status != 0)
        return;
    handshake->status = status;
    bpsr_text_copy(handshake->reason, sizeof handshake->reason, reason);
}

static void turn_away(struct bpsr_handshake *handshake, enum bpsr_refusal refusal) {
    if (handshake->status != 0 || refusal == BPSR_REFUSAL_NONE)
        return;
    handshake->refusal = refusal;
    refuse(handshake, BPSR_ERR_CONFIG, bpsr_refusal_text(refusal));
}

static void sign(const struct bpsr_handshake *handshake, bool as_dialer,
                 uint8_t mac[BPSR_KEY_BYTES]) {
    uint8_t transcript[1 + 2 * sizeof(struct bpsr_greeting)] = {as_dialer ? 'D' : 'A'};
    size_t each = sizeof(struct bpsr_greeting);
    memcpy(transcript + 1 + (handshake->dialing ? 0 : each), &handshake->ours, each);
    memcpy(transcript + 1 + (handshake->dialing ? each : 0), &handshake->theirs, each);
    crypto_generichash(mac, BPSR_KEY_BYTES, transcript, sizeof transcript,
                       handshake->credentials->key, BPSR_KEY_BYTES);
}

static void check_magic(struct bpsr_handshake *handshake) {
    const struct bpsr_greeting *theirs = &handshake->theirs;
    char reason[BPSR_LINK_REASON_BYTES];
    if ((uint8_t)theirs->magic[0] == ZEROMQ_FIRST_BYTE) {
        refuse(handshake, BPSR_ERR_CONFIG,
               "it speaks ZeroMQ, as BytePS and ps-lite do; all roles of a job must be bpsr");
    } else if (memcmp(theirs->magic, magic, sizeof magic) != 0) {
        refuse(handshake, BPSR_ERR_CONFIG, "it is not a bpsr node; check the address and the port");
    } else if (theirs->version != BPSR_PROTOCOL_VERSION) {
        snprintf(reason, sizeof reason,
                 "it speaks protocol %u and this node %u; install one version of bpsr everywhere",
                 theirs->version, BPSR_PROTOCOL_VERSION);
        refuse(handshake, BPSR_ERR_CONFIG, reason);
    }
}

static void check_greeting(struct bpsr_handshake *handshake) {
    const struct bpsr_greeting *ours = &handshake->ours, *theirs = &handshake->theirs;
    if (!bpsr_id_equal(ours->job, theirs->job))
        refuse(handshake, BPSR_ERR_CONFIG,
               "it belongs to another job, or has another role; check the address and the port");
    else if (ours->has_token != theirs->has_token)
        turn_away(handshake,
                  ours->has_token ? BPSR_REFUSAL_THEY_LACK_TOKEN : BPSR_REFUSAL_WE_LACK_TOKEN);
    else
        turn_away(handshake, bpsr_credentials_check_peer(handshake->credentials, handshake->io.fd));
    handshake->connection.peer_timeout_ns = bpsr_max(theirs->timeout_ms, 100) * BPSR_MILLISECOND;
}

static bool proof_holds(const struct bpsr_handshake *handshake) {
    uint8_t expected[BPSR_KEY_BYTES];
    sign(handshake, !handshake->dialing, expected);
    return handshake->their_proof.accepted &&
           sodium_memcmp(expected, handshake->their_proof.mac, sizeof expected) == 0;
}

static enum step current_step(const struct bpsr_handshake *handshake) {
    return (handshake->dialing ? dialer_steps : acceptor_steps)[handshake->step];
}

static void transfer(struct bpsr_handshake *handshake, enum bpsr_io_kind kind, void *bytes,
                     size_t length) {
    handshake->vector = (struct iovec){bytes, length};
    handshake->io.kind = kind;
    handshake->io.message = (struct msghdr){.msg_iov = &handshake->vector, .msg_iovlen = 1};
    bpsr_io_submit(handshake->core, &handshake->io);
}

/* Starts the current step, and tells whether there was one. */
static bool begin_step(struct bpsr_handshake *handshake) {
    uint8_t *theirs = (uint8_t *)&handshake->theirs;
    switch (current_step(handshake)) {
    case SEND_GREETING:
        transfer(handshake, BPSR_IO_SEND, &handshake->ours, sizeof handshake->ours);
        return true;
    case RECEIVE_MAGIC:
        transfer(handshake, BPSR_IO_RECEIVE, theirs, MAGIC_BYTES);
        return true;
    case RECEIVE_GREETING:
        transfer(handshake, BPSR_IO_RECEIVE, theirs + MAGIC_BYTES,
                 sizeof handshake->theirs - MAGIC_BYTES);
        return true;
    case SEND_PROOF:
        handshake->our_proof.accepted = handshake->dialing || proof_holds(handshake);
        if (handshake->our_proof.accepted)
            sign(handshake, handshake->dialing, handshake->our_proof.mac);
        transfer(handshake, BPSR_IO_SEND, &handshake->our_proof, sizeof handshake->our_proof);
        return true;
    case RECEIVE_PROOF:
        handshake->asked_ns = handshake->core->now_ns;
        transfer(handshake, BPSR_IO_RECEIVE, &handshake->their_proof,
                 sizeof handshake->their_proof);
        return true;
    default:
        if (!proof_holds(handshake))
            turn_away(handshake, BPSR_REFUSAL_TOKEN_DIFFERS);
        return false;
    }
}

static void end_step(struct bpsr_handshake *handshake) {
    enum step step = current_step(handshake);
    if (step == RECEIVE_MAGIC)
        check_magic(handshake);
    else if (step == RECEIVE_GREETING)
        check_greeting(handshake);
    else if (step == RECEIVE_PROOF)
        handshake->connection.round_trip_ns = handshake->core->now_ns - handshake->asked_ns;
    handshake->step++;
}

static void transferred(struct bpsr_io *io, int result) {
    struct bpsr_handshake *handshake = BPSR_CONTAINER(io, struct bpsr_handshake, io);
    struct iovec *vector = &handshake->vector;
    if (result <= 0)
        refuse(handshake, BPSR_ERR_PEER,
               result == 0 ? "it hung up during the handshake" : bpsr_errno_text(-result));
    if (handshake->status == 0 && (size_t)result < vector->iov_len) {
        transfer(handshake, io->kind, (char *)vector->iov_base + result, vector->iov_len - result);
        return;
    }
    if (handshake->status == 0)
        end_step(handshake);
    if (handshake->status == 0 && begin_step(handshake))
        return;
    bpsr_io_release(handshake->core, io);
    handshake->done(handshake);
}

void bpsr_handshake_start(struct bpsr_handshake *handshake, struct bpsr_core *core, int fd,
                          const struct bpsr_credentials *credentials,
                          const struct bpsr_lane_claim *claim,
                          void (*done)(struct bpsr_handshake *handshake)) {
    *handshake = (struct bpsr_handshake){
        .connection.fd = fd,
        .core = core,
        .credentials = credentials,
        .done = done,
        .dialing = claim != NULL,
        .ours = {.version = BPSR_PROTOCOL_VERSION,
                 .has_token = credentials->has_token,
                 .job = credentials->job,
                 .timeout_ms = (uint32_t)(credentials->timeout_ns / BPSR_MILLISECOND)},
        .io = {.fd = fd, .done = transferred},
    };
    memcpy(handshake->ours.magic, magic, sizeof magic);
    if (claim != NULL)
        handshake->ours.claim = *claim;
    if (bpsr_random(handshake->ours.nonce, sizeof handshake->ours.nonce) != 0)
        refuse(handshake, BPSR_ERR_CONFIG, "this node's kernel gives no random numbers");
    begin_step(handshake);
}

void bpsr_handshake_abort(struct bpsr_handshake *handshake, int status, const char *reason) {
    refuse(handshake, status, reason);
    bpsr_io_cancel(handshake->core, &handshake->io);
}
