/* What two ends of a new connection prove before any frame is read: that they speak the same
 * protocol, belong to the same job and hold the same token. On one core. */
#ifndef BPSR_NET_HANDSHAKE_H
#define BPSR_NET_HANDSHAKE_H

#include "net/credentials.h"
#include "net/link.h"

/* token may be empty. Not on a reactor. */
int bpsr_handshake_derive_key(uint8_t key[BPSR_KEY_BYTES], const char *token,
                              struct bpsr_fault *fault);

/* Which lane a worker is opening. Zero on the scheduler's port. */
struct bpsr_lane_claim {
    uint32_t rank, lane, epoch;
};

/* As they lie on the wire. */
struct bpsr_greeting {
    char magic[4];
    uint16_t version, has_token;
    struct bpsr_id job;
    struct bpsr_lane_claim claim;
    uint32_t timeout_ms;
    uint8_t nonce[24];
};

struct bpsr_proof {
    uint32_t accepted;
    uint8_t mac[BPSR_KEY_BYTES];
};

struct bpsr_handshake {
    /* Results. A status of BPSR_ERR_CONFIG means that trying again is pointless. */
    int status;
    enum bpsr_refusal refusal;
    char reason[BPSR_LINK_REASON_BYTES];
    struct bpsr_connection connection;
    struct bpsr_greeting theirs;

    struct bpsr_core *core;
    const struct bpsr_credentials *credentials;
    void (*done)(struct bpsr_handshake *handshake);
    bool dialing;
    int step;
    int64_t asked_ns;
    struct bpsr_greeting ours;
    struct bpsr_proof our_proof, their_proof;
    struct iovec vector;
    struct bpsr_io io;
};

/* claim is NULL on the accepting side. done runs once, later; the caller keeps the descriptor. */
void bpsr_handshake_start(struct bpsr_handshake *handshake, struct bpsr_core *core, int fd,
                          const struct bpsr_credentials *credentials,
                          const struct bpsr_lane_claim *claim,
                          void (*done)(struct bpsr_handshake *handshake));

/* Makes a running handshake fail soon, with this status and reason. */
void bpsr_handshake_abort(struct bpsr_handshake *handshake, int status, const char *reason);

/* How long a connection and its handshake may take. */
int64_t bpsr_handshake_timeout_ns(const struct bpsr_credentials *credentials);

#endif
