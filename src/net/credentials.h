/* What a node proves to its peers, and whom it admits.
 *
 * A node has the token that it was given or, once it needs one, the default file's. Without any it
 * deals only with its own user's processes on this machine, unless BPSR_OPEN is set. */
#ifndef BPSR_NET_CREDENTIALS_H
#define BPSR_NET_CREDENTIALS_H

#include "base/log.h"
#include "net/endpoint.h"

enum {
    BPSR_KEY_BYTES = 32
};

/* Plain data. Cores may share it, since it changes only before a node has joined. */
struct bpsr_credentials {
    struct bpsr_id job;  /* The roster's, on a lane. Zero at a scheduler, which goes by names. */
    struct bpsr_id team; /* Zero unless the token is a team's. */
    struct bpsr_id host; /* bpsr_host_id. */
    bool has_token;
    bool is_given;   /* The token is not the default file's. */
    bool hides_file; /* It was given in another way, although BPSR_TOKEN_FILE is set. */
    bool
        takes_teams; /* It is a daemon of a pool, and admits the tokens that follow from its own. */
    bool is_open;    /* BPSR_OPEN. */
    bool encrypt;    /* BPSR_ENCRYPT. */
    uint8_t key[BPSR_KEY_BYTES];
    int64_t timeout_ns;               /* BPSR_PEER_TIMEOUT. */
    char token_file[BPSR_PATH_BYTES]; /* The default one, as far as it is known. */
};

/* Why two nodes may not deal with each other, as one of them sees it. */
enum bpsr_refusal {
    BPSR_REFUSAL_NONE,
    BPSR_REFUSAL_WE_LACK_TOKEN,
    BPSR_REFUSAL_THEY_LACK_TOKEN,
    BPSR_REFUSAL_TOKEN_DIFFERS,
    BPSR_REFUSAL_OTHER_USER,
    BPSR_REFUSAL_UNKNOWN_USER,
};

/* Takes the token that was given, if any. These three are not for a reactor, and return 0 or a
 * status. */
int bpsr_credentials_init(struct bpsr_credentials *credentials,
                          const struct bpsr_settings *settings, struct bpsr_fault *fault);

/* Takes the default file's token. Only for credentials that may load one, or have done. */
int bpsr_credentials_load(struct bpsr_credentials *credentials, bool may_make,
                          const struct bpsr_log *log, struct bpsr_fault *fault);

/* For a scheduler that is to listen at port: does that if other machines could reach it. */
int bpsr_credentials_guard(struct bpsr_credentials *credentials, const struct bpsr_endpoint *port,
                           const struct bpsr_log *log, struct bpsr_fault *fault);

/* Whether it has no token so far, and so keeps to its own user on this machine. */
static inline bool bpsr_credentials_may_load(const struct bpsr_credentials *credentials) {
    return !credentials->has_token && !credentials->is_open;
}

/* Whether the user at the other end will do. The peer must have sent something, and be waiting. */
enum bpsr_refusal bpsr_credentials_check_peer(const struct bpsr_credentials *credentials, int fd);

/* Static text, such as "its token differs". */
const char *bpsr_refusal_text(enum bpsr_refusal refusal);

/* Appends "; " and the remedy, if there is one, to out. */
void bpsr_credentials_advise(const struct bpsr_credentials *credentials, enum bpsr_refusal refusal,
                             bool dialing, char *out, size_t capacity);

#endif
