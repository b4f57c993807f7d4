/* All the other nodes of a job, as one real node sees them: their connections and handshakes. */
#ifndef BPSR_T_FUZZ_PEER_H
#define BPSR_T_FUZZ_PEER_H

#include "fuzz.h"
#include "net/endpoint.h"
#include "net/handshake.h"

enum {
    MOST_ENDS = 12,
    MOST_LISTENERS = 3,
    MOST_SLOTS = 16,
};

/* A change that the input makes to something honest. Zeroed, it makes none. */
struct patch {
    size_t offset;
    struct input bytes;
};

struct patch take_patch(struct input *input);
void apply_patch(struct patch patch, void *honest, size_t length);

/* The peer's end of a connection. */
struct end {
    int fd; /* -1 once closed. */
    bool dialed;
    enum {
        CONNECTING,
        AWAITING_GREETING,
        AWAITING_HEADER,
        AWAITING_BODY,
        IGNORING_TLS,
    } state;
    struct bpsr_greeting ours;
    struct patch patch; /* For the greeting. */
    struct bpsr_frame frame;
    struct bpsr_id tenant;       /* As the last ROSTER named it. */
    uint32_t epoch, share_count; /* Of the last PLACEMENT. */
    uint32_t frames;
    size_t received;
    uint8_t start[256]; /* Of what is arriving. */
    uint32_t next_piece[MOST_SLOTS];
};

/* A slot that either side has opened. */
struct slot {
    struct bpsr_id id;
    struct bpsr_open open;
    uint16_t rank, part; /* The node's, in one that it has opened. */
};

struct peer {
    bool lacks_token; /* The node has one, so no handshake may succeed. */
    int listeners[MOST_LISTENERS], listener_count;
    struct end ends[MOST_ENDS];
    int end_count;
    struct patch next_patch; /* For the next connection, whoever dials. */
    struct slot slots[MOST_SLOTS];
    int slots_seen;
    struct bpsr_arena arena;
};

void peer_listen(struct peer *peer, const struct bpsr_endpoint *endpoint);
void peer_dial(struct peer *peer, const struct bpsr_endpoint *endpoint, struct bpsr_id job,
               struct bpsr_link_claim claim);

/* Accepts, shakes hands and reads until the node has nothing more to say. */
void peer_settle(struct peer *peer);

/* With shares, the peer's arena travels too. Whatever can't be sent is dropped. */
void peer_send(struct peer *peer, const struct end *end, const void *bytes, size_t length,
               bool shares);
void peer_close(struct end *end);
void peer_leave(struct peer *peer);

#endif
