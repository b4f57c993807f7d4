#include "net/handshake.h"

#include <errno.h>
#include <stdarg.h>

#include "net/records.h"
#include "net/team.h"
#include "reactor/owner.h"
#include "reactor/socket.h"

_Static_assert(sizeof(struct bpsr_greeting) == 80, "a greeting has no padding");
_Static_assert((int)BPSR_KEY_BYTES == BPSR_SECRET_BYTES, "a node's key is TLS's pre-shared key");

static const char magic[4] = {'b', 'p', 's', 'r'};

enum {
    /* Every version begins alike. These are read apart, since a stranger may send less than a
     * greeting and then wait. */
    MAGIC_BYTES = offsetof(struct bpsr_greeting, job),
    ZEROMQ_FIRST_BYTE = 0xff,
};

int bpsr_handshake_derive_key(uint8_t key[BPSR_KEY_BYTES], const char *token,
                              struct bpsr_fault *fault) {
    static const char salt[] = "bpsr token";
    if (!bpsr_tls_mac(key, salt, sizeof salt - 1, token, strlen(token)))
        return bpsr_fail(fault, BPSR_ERR_RESOURCE,
                         "OpenSSL failed to start; it needs free memory, and TLS 1.3 with X25519");
    return 0;
}

int64_t bpsr_handshake_timeout_ns(const struct bpsr_credentials *credentials) {
    /* A dropped SYN is sent again after 1 s, and again after 3 s. */
    return bpsr_max(credentials->timeout_ns, 4 * BPSR_SECOND);
}

/* The first cause stands. */
BPSR_PRINTF(3, 4)
static void fail(struct bpsr_handshake *handshake, enum bpsr_cause cause, const char *format, ...) {
    if (handshake->fault.status != 0)
        return;
    char text[BPSR_FAULT_BYTES];
    va_list arguments;
    va_start(arguments, format);
    bpsr_text_vformat(text, sizeof text, format, arguments);
    va_end(arguments);
    bpsr_fail_because(&handshake->fault, cause, "%s", text);
}

static void refuse(struct bpsr_handshake *handshake, enum bpsr_refusal refusal) {
    if (handshake->fault.status != 0 || refusal == BPSR_REFUSAL_NONE)
        return;
    handshake->refusal = refusal;
    fail(handshake, BPSR_CAUSE_REFUSED, "%s", bpsr_refusal_text(refusal));
}

/* next runs when all the bytes have moved, unless something has failed by then. The handshake is
 * over when a step starts no transfer. */
static void transfer(struct bpsr_handshake *handshake, enum bpsr_io_kind kind, void *bytes,
                     size_t length, void (*next)(struct bpsr_handshake *handshake)) {
    handshake->next = next;
    handshake->vector = (struct iovec){bytes, length};
    handshake->io.kind = kind;
    handshake->io.message = (struct msghdr){.msg_iov = &handshake->vector, .msg_iovlen = 1};
    bpsr_io_submit(handshake->core, &handshake->io);
}

static void transferred(struct bpsr_io *io, int result) {
    struct bpsr_handshake *handshake = BPSR_CONTAINER(io, struct bpsr_handshake, io);
    struct iovec *vector = &handshake->vector;
    if (result <= 0)
        fail(handshake, result == 0 ? BPSR_CAUSE_HUNG_UP : BPSR_CAUSE_NETWORK, "%s",
             result == 0 ? "it hung up during the handshake" : bpsr_errno_text(-result));
    else if ((size_t)result < vector->iov_len && !handshake->is_aborted)
        transfer(handshake, io->kind, (char *)vector->iov_base + result, vector->iov_len - result,
                 handshake->next);
    else if (handshake->fault.status == 0 && handshake->next != NULL)
        handshake->next(handshake);
    if (bpsr_io_busy(io))
        return;
    bpsr_tls_end(&handshake->tls);
    explicit_bzero(handshake->key, sizeof handshake->key);
    bpsr_io_release(handshake->core, io);
    handshake->done(handshake);
}

/* ---- TLS ---- */

static void fail_tls(struct bpsr_handshake *handshake, const char *error) {
    fail(handshake, BPSR_CAUSE_PROTOCOL,
         "the TLS handshake failed (%s), so something between the nodes has changed it", error);
}

static void receive_record(struct bpsr_handshake *handshake);

static void advance_tls(struct bpsr_handshake *handshake, size_t bytes) {
    struct bpsr_tls *tls = &handshake->tls;
    enum bpsr_tls_outcome outcome =
        bpsr_tls_advance(tls, handshake->buffer, sizeof handshake->buffer, &bytes);
    if (outcome == BPSR_TLS_DONE && handshake->connection.is_encrypted) {
        handshake->connection.socket_secrets = tls->socket;
        handshake->connection.fabric_secrets = tls->fabric;
    } else if (outcome == BPSR_TLS_KEY_DIFFERS) {
        refuse(handshake, BPSR_REFUSAL_TOKEN_DIFFERS);
    } else if (outcome == BPSR_TLS_FAILED) {
        fail_tls(handshake, tls->error);
    } else if (outcome == BPSR_TLS_NO_MEMORY) {
        fail(handshake, BPSR_CAUSE_NO_MEMORY, BPSR_NO_MEMORY);
    }
    bool continues = outcome == BPSR_TLS_CONTINUES;
    if (bytes > 0)
        transfer(handshake, BPSR_IO_SEND, handshake->buffer, bytes,
                 continues ? receive_record : NULL);
    else if (continues)
        receive_record(handshake);
}

static void on_record(struct bpsr_handshake *handshake) {
    advance_tls(handshake, bpsr_record_bytes(handshake->buffer));
}

static void on_record_header(struct bpsr_handshake *handshake) {
    size_t bytes = bpsr_record_bytes(handshake->buffer);
    if (bytes == BPSR_RECORD_HEADER_BYTES || bytes > sizeof handshake->buffer)
        fail_tls(handshake, "a record has a wrong length");
    else
        transfer(handshake, BPSR_IO_RECEIVE, handshake->buffer + BPSR_RECORD_HEADER_BYTES,
                 bytes - BPSR_RECORD_HEADER_BYTES, on_record);
}

/* One at a time, since what follows the last is the link's. */
static void receive_record(struct bpsr_handshake *handshake) {
    transfer(handshake, BPSR_IO_RECEIVE, handshake->buffer, BPSR_RECORD_HEADER_BYTES,
             on_record_header);
}

/* A relay or a tunnel can look like loopback to either end, or to both. What a peer claims can't
 * take the cipher from an end that sees otherwise, and TLS fails unless both heard the same. */
static bool leaves_machine(const struct bpsr_handshake *handshake) {
    const struct bpsr_greeting *ours = &handshake->ours, *theirs = &handshake->theirs;
    return !bpsr_socket_is_abstract(handshake->io.fd) &&
           (!(ours->flags & theirs->flags & BPSR_GREETING_STAYS_HERE) ||
            ours->host != theirs->host);
}

/* A team that isn't taken gets our own key, and so hears that its token differs. */
static void choose_key(struct bpsr_handshake *handshake) {
    const struct bpsr_credentials *credentials = handshake->credentials;
    struct bpsr_id team = handshake->theirs.team;
    memcpy(handshake->key, credentials->key, sizeof handshake->key);
    handshake->connection.team = credentials->team;
    if (handshake->dialing || !credentials->takes_teams || !credentials->has_token ||
        handshake->is_unix_lane || bpsr_team_is_none(team) || !bpsr_team_is_none(credentials->team))
        return;
    handshake->connection.team = team;
    bpsr_team_key(handshake->key, credentials, team, &handshake->fault);
}

static void on_agreement(struct bpsr_handshake *handshake) {
    const struct bpsr_credentials *credentials = handshake->credentials;
    struct bpsr_connection *connection = &handshake->connection;
    connection->peer_timeout_ns = bpsr_max(handshake->theirs.timeout_ms, 100) * BPSR_MILLISECOND;
    connection->is_encrypted = credentials->encrypt && leaves_machine(handshake);
    choose_key(handshake);
    if (handshake->fault.status != 0)
        return;
    if (!connection->is_encrypted && (!credentials->has_token || handshake->is_unix_lane))
        return;
    handshake->both[!handshake->dialing] = handshake->ours;
    handshake->both[handshake->dialing] = handshake->theirs;
    handshake->tls = (struct bpsr_tls){.is_client = handshake->dialing,
                                       .key = handshake->key,
                                       .identity = handshake->both,
                                       .identity_bytes = sizeof handshake->both};
    advance_tls(handshake, 0);
}

/* ---- Greetings ---- */

static void answer(struct bpsr_handshake *handshake, enum bpsr_greeting_answer answer) {
    handshake->ours.answer = answer;
    transfer(handshake, BPSR_IO_SEND, &handshake->ours, sizeof handshake->ours, on_agreement);
}

static void fail_for_job(struct bpsr_handshake *handshake) {
    fail(handshake, BPSR_CAUSE_REFUSED,
         "it belongs to another job, or has another role; check the address and the port");
}

static void fail_for_stranger(struct bpsr_handshake *handshake) {
    handshake->is_stranger = true;
    fail(handshake, BPSR_CAUSE_REFUSED, "it is not a bpsr node; check the address and the port");
}

static void compare_flags(struct bpsr_handshake *handshake) {
    const struct bpsr_credentials *credentials = handshake->credentials;
    uint8_t differences = handshake->ours.flags ^ handshake->theirs.flags;
    if (differences & BPSR_GREETING_HAS_TOKEN)
        refuse(handshake,
               credentials->has_token ? BPSR_REFUSAL_THEY_LACK_TOKEN : BPSR_REFUSAL_WE_LACK_TOKEN);
    else if (differences & BPSR_GREETING_ENCRYPTS)
        fail(handshake, BPSR_CAUSE_REFUSED,
             "it has BPSR_ENCRYPT=%d and this node BPSR_ENCRYPT=%d; give every node the same",
             !credentials->encrypt, credentials->encrypt);
}

static void check_user(struct bpsr_handshake *handshake) {
    if (handshake->fault.status == 0)
        refuse(handshake, bpsr_credentials_check_peer(handshake->credentials, handshake->io.fd));
}

/* Another user's socket may be a relay's, at a port that the dialer took for this one. Once the
 * token was proved through it, it would have the connection, unless that is encrypted. */
static void doubt_other_users(struct bpsr_handshake *handshake) {
    const struct bpsr_credentials *credentials = handshake->credentials;
    if (credentials->has_token && credentials->encrypt && !leaves_machine(handshake) &&
        bpsr_socket_is_ours(handshake->io.fd) != 1)
        handshake->ours.flags &= ~BPSR_GREETING_STAYS_HERE;
}

static void on_question(struct bpsr_handshake *handshake) {
    struct bpsr_id job = handshake->connection.job = handshake->theirs.job;
    handshake->connection.claim = handshake->theirs.claim;
    bool is_known = handshake->knows_job != NULL ? handshake->knows_job(handshake, job)
                                                 : bpsr_id_equal(job, handshake->job);
    /* On a Unix socket, naming the job is what shows the token. */
    is_known |= !handshake->is_unix_lane && bpsr_id_equal(job, BPSR_CHECK_JOB);
    if (handshake->theirs.answer != BPSR_GREETING_ASKS || !is_known) {
        fail_for_job(handshake);
        answer(handshake, BPSR_GREETING_OTHER_JOB);
        return;
    }
    compare_flags(handshake);
    check_user(handshake);
    doubt_other_users(handshake);
    if (handshake->refusal == BPSR_REFUSAL_OTHER_USER)
        answer(handshake, BPSR_GREETING_OTHER_USER);
    else if (handshake->refusal == BPSR_REFUSAL_UNKNOWN_USER)
        answer(handshake, BPSR_GREETING_UNKNOWN_USER);
    else
        answer(handshake,
               handshake->fault.status != 0 ? BPSR_GREETING_DIFFERS : BPSR_GREETING_ACCEPTS);
}

static void on_answer(struct bpsr_handshake *handshake) {
    enum bpsr_greeting_answer theirs = handshake->theirs.answer;
    handshake->connection.round_trip_ns = handshake->core->now_ns - handshake->asked_ns;
    if (theirs == BPSR_GREETING_OTHER_JOB)
        fail_for_job(handshake);
    compare_flags(handshake);
    if (theirs == BPSR_GREETING_OTHER_USER)
        refuse(handshake, BPSR_REFUSAL_OTHER_USER);
    else if (theirs == BPSR_GREETING_UNKNOWN_USER)
        refuse(handshake, BPSR_REFUSAL_UNKNOWN_USER);
    else if (theirs == BPSR_GREETING_DIFFERS)
        fail_tls(handshake, "the two ends saw different greetings");
    else if (theirs != BPSR_GREETING_ACCEPTS)
        fail_for_stranger(handshake);
    check_user(handshake);
    if (handshake->fault.status == 0)
        on_agreement(handshake);
}

static void on_magic(struct bpsr_handshake *handshake) {
    struct bpsr_greeting *theirs = &handshake->theirs;
    if ((uint8_t)theirs->magic[0] == ZEROMQ_FIRST_BYTE) {
        fail(handshake, BPSR_CAUSE_REFUSED,
             "it speaks ZeroMQ, as BytePS and ps-lite do; all roles of a job must be bpsr");
    } else if (memcmp(theirs->magic, magic, sizeof magic) != 0) {
        fail_for_stranger(handshake);
    } else if (theirs->version != BPSR_PROTOCOL_VERSION) {
        fail(handshake, BPSR_CAUSE_REFUSED,
             "it speaks protocol %u and this node %u; install one version of bpsr everywhere",
             theirs->version, BPSR_PROTOCOL_VERSION);
        if (!handshake->dialing)
            answer(handshake, BPSR_GREETING_DIFFERS);
    } else {
        transfer(handshake, BPSR_IO_RECEIVE, (char *)theirs + MAGIC_BYTES,
                 sizeof *theirs - MAGIC_BYTES, handshake->dialing ? on_answer : on_question);
    }
}

static void receive_greeting(struct bpsr_handshake *handshake) {
    handshake->asked_ns = handshake->core->now_ns;
    transfer(handshake, BPSR_IO_RECEIVE, &handshake->theirs, MAGIC_BYTES, on_magic);
}

static bool seems_to_stay_here(int fd) {
    struct bpsr_address ours, theirs;
    char our_host[64], their_host[64];
    bpsr_socket_local_address(fd, &ours);
    bpsr_socket_peer_address(fd, &theirs);
    bpsr_address_host(&ours, our_host, sizeof our_host);
    bpsr_address_host(&theirs, their_host, sizeof their_host);
    return strcmp(our_host, their_host) == 0 || bpsr_address_is_loopback(&theirs);
}

/* n ranks of a machine have n * n lanes, too many for TLS. Nobody can overhear a Unix socket, and
 * the kernel vouches for its user, so there the dialer shows the token by how it names the job. */
static void name_job(struct bpsr_handshake *handshake) {
    const struct bpsr_credentials *credentials = handshake->credentials;
    uint8_t mac[BPSR_SECRET_BYTES] = {0};
    handshake->job = credentials->job;
    handshake->is_unix_lane = !bpsr_id_equal(credentials->job, (struct bpsr_id){0}) &&
                              bpsr_socket_is_abstract(handshake->io.fd);
    if (!handshake->is_unix_lane || !credentials->has_token)
        return;
    if (!bpsr_tls_mac(mac, credentials->key, BPSR_KEY_BYTES, &credentials->job,
                      sizeof credentials->job))
        fail(handshake, BPSR_CAUSE_NO_MEMORY, BPSR_NO_MEMORY);
    memcpy(&handshake->job, mac, sizeof handshake->job);
}

void bpsr_handshake_start(struct bpsr_handshake *handshake, struct bpsr_core *core, int fd,
                          const struct bpsr_credentials *credentials,
                          const struct bpsr_link_claim *claim,
                          void (*done)(struct bpsr_handshake *handshake)) {
    *handshake = (struct bpsr_handshake){
        .connection.fd = fd,
        .core = core,
        .credentials = credentials,
        .done = done,
        .dialing = claim != NULL,
        .ours = {.version = BPSR_PROTOCOL_VERSION,
                 .flags = (credentials->has_token ? BPSR_GREETING_HAS_TOKEN : 0) |
                          (credentials->encrypt ? BPSR_GREETING_ENCRYPTS : 0) |
                          (seems_to_stay_here(fd) ? BPSR_GREETING_STAYS_HERE : 0),
                 .timeout_ms = (uint32_t)(credentials->timeout_ns / BPSR_MILLISECOND),
                 .host = credentials->host.low},
        .io = {.fd = fd, .done = transferred},
    };
    memcpy(handshake->ours.magic, magic, sizeof magic);
    name_job(handshake);
    if (claim == NULL) {
        receive_greeting(handshake);
        return;
    }
    handshake->ours.job = handshake->job;
    handshake->ours.team = credentials->team;
    handshake->ours.claim = handshake->connection.claim = *claim;
    /* A Unix socket's name is anyone's to take, and the greeting is not for them. */
    if (bpsr_socket_is_abstract(fd))
        check_user(handshake);
    transfer(handshake, BPSR_IO_SEND, &handshake->ours,
             handshake->fault.status == 0 ? sizeof handshake->ours : MAGIC_BYTES, receive_greeting);
}

void bpsr_handshake_abort(struct bpsr_handshake *handshake, enum bpsr_cause cause,
                          const char *reason) {
    handshake->is_aborted = true;
    fail(handshake, cause, "%s", reason);
    bpsr_io_cancel(handshake->core, &handshake->io);
}
