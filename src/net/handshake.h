/* What two ends of a new connection settle before any frame is read: that they speak the same
 * protocol, belong to the same job and hold the same token, and whether they encrypt. They exchange
 * greetings, and a TLS handshake then proves the token and the greetings. On one core. */
#ifndef BPSR_NET_HANDSHAKE_H
#define BPSR_NET_HANDSHAKE_H

#include "net/credentials.h"
#include "net/link.h"

/* token may be empty. The first call is not for a reactor. */
int bpsr_handshake_derive_key(uint8_t key[BPSR_KEY_BYTES], const char *token,
                              struct bpsr_fault *fault);

/* What a dialer names in place of a job, if it only wants to know that it can get through. */
#define BPSR_CHECK_JOB ((struct bpsr_id){1, 0})

enum bpsr_greeting_flag {
    BPSR_GREETING_HAS_TOKEN = 1,
    BPSR_GREETING_ENCRYPTS = 2,   /* BPSR_ENCRYPT. */
    BPSR_GREETING_STAYS_HERE = 4, /* As far as its sender can see, the peer is on its machine. */
};

enum bpsr_greeting_answer {
    BPSR_GREETING_ASKS, /* The dialer's. */
    BPSR_GREETING_ACCEPTS,
    BPSR_GREETING_DIFFERS, /* In the version or the flags. */
    BPSR_GREETING_OTHER_JOB,
    BPSR_GREETING_OTHER_USER,
    BPSR_GREETING_UNKNOWN_USER,
};

/* As it lies on the wire. */
struct bpsr_greeting {
    char magic[4];
    uint16_t version;
    uint8_t flags, answer;
    struct bpsr_id job, team; /* These and the claim are zero from the acceptor. */
    struct bpsr_link_claim claim;
    uint32_t timeout_ms, unused;
    uint64_t host;
};

enum {
    BPSR_HANDSHAKE_BUFFER_BYTES = 1024 /* For one record that arrives, or all that go at once. */
};

struct bpsr_handshake {
    /* Results. With BPSR_CAUSE_REFUSED, trying again is pointless. */
    struct bpsr_fault fault;
    enum bpsr_refusal refusal;
    bool is_stranger; /* The peer is no node of any job. */
    struct bpsr_connection connection;
    struct bpsr_greeting theirs;

    struct bpsr_core *core;
    const struct bpsr_credentials *credentials;
    void (*done)(struct bpsr_handshake *handshake);
    /* An acceptor may set it after starting, to take jobs other than its credentials'. */
    bool (*knows_job)(const struct bpsr_handshake *handshake, struct bpsr_id job);
    void (*next)(struct bpsr_handshake *handshake);
    bool dialing, is_aborted;
    bool is_unix_lane;
    int64_t asked_ns;
    struct bpsr_id job; /* As the dialer must name it. */
    struct bpsr_greeting ours, both[2];
    uint8_t key[BPSR_KEY_BYTES];
    struct bpsr_tls tls;
    uint8_t buffer[BPSR_HANDSHAKE_BUFFER_BYTES];
    struct iovec vector;
    struct bpsr_io io;
};

/* claim is NULL on the accepting side. done runs once, later; the caller keeps the descriptor. */
void bpsr_handshake_start(struct bpsr_handshake *handshake, struct bpsr_core *core, int fd,
                          const struct bpsr_credentials *credentials,
                          const struct bpsr_link_claim *claim,
                          void (*done)(struct bpsr_handshake *handshake));

/* Makes a running handshake fail soon, with this status and reason. */
void bpsr_handshake_abort(struct bpsr_handshake *handshake, enum bpsr_cause cause,
                          const char *reason);

/* How long a connection and its handshake may take. */
int64_t bpsr_handshake_timeout_ns(const struct bpsr_credentials *credentials);

#endif
