/* Takes a link that has a name from one connection to the next, after a reset or in a silence. The
 * end that dialled dials again, and the other waits for that. Each then says how far it had got, so
 * the link's owner sees nothing. On the link's core. */
#ifndef BPSR_NET_RESUMPTION_H
#define BPSR_NET_RESUMPTION_H

#include "net/widening.h"

/* For the end that accepts, and a connection whose claim has an attempt. Takes it over and gives
 * true if it is this link's. */
bool bpsr_link_resume(struct bpsr_link *link, const struct bpsr_connection *connection);

/* For that end too, when another node has found the peer gone: if the connection has just failed,
 * or does within a moment and before another frame, no other is waited for. */
void bpsr_link_doubt(struct bpsr_link *link);

/* ---- For link.c ---- */

struct bpsr_resumption {
    struct bpsr_link *link;
    enum {
        BPSR_CONNECTED,
        BPSR_DISCONNECTING, /* The stream is closing. */
        BPSR_DISCONNECTED,
        BPSR_RECONNECTING, /* It waits for the peer's position. */
    } state;
    bool is_over;            /* The peer has sent LAST. */
    struct bpsr_fault fault; /* What the link breaks with, if it isn't resumed. */

    struct bpsr_connection connection; /* The latest. */
    bool has_next;                     /* That one waits for the stream to close. */
    bool is_switching; /* The peer may be about to end the stream, for the bundle that was dialled.
                        */
    struct bpsr_endpoint peer;
    struct bpsr_dial *dial;
    uint32_t attempts, rebuffs, slow_handshakes;
    struct bpsr_timer tick;
    int64_t waited_ns, grace_ns; /* The first is for the dial, or for the peer's. */
    int64_t shaky_ns;            /* For so much longer, a recent silence may explain a hang-up. */
    int64_t doubted_until_ns;
    uint32_t received_at_doubt;

    struct bpsr_frame ours, theirs; /* Positions. */
    size_t unsent_bytes, missing_bytes;

    struct bpsr_widening widening;
};

/* NULL without the memory. Freeing takes that too. */
struct bpsr_resumption *bpsr_resumption_new(struct bpsr_link *link,
                                            const struct bpsr_connection *connection);
void bpsr_resumption_free(struct bpsr_resumption *resumption);

/* The stream has failed. False if the link has too. */
bool bpsr_resumption_survive(struct bpsr_resumption *resumption, const struct bpsr_fault *fault);
void bpsr_resumption_note_closed(struct bpsr_resumption *resumption);
void bpsr_resumption_pulse(struct bpsr_resumption *resumption);

/* For widening.c. The first dials a connection that is to start a bundle, unless it is busy. The
 * second is for the end of a dial, and may free it. */
void bpsr_resumption_switch_to_bundle(struct bpsr_resumption *resumption);
void bpsr_resumption_note_idle(struct bpsr_resumption *resumption);

/* The link is closing. bpsr_link_settle runs later. */
void bpsr_resumption_stop(struct bpsr_resumption *resumption);

/* Each is true if it has dealt with the stream's call, which is then not about frames. */
bool bpsr_resumption_gather(struct bpsr_resumption *resumption, struct msghdr *message);
bool bpsr_resumption_sent(struct bpsr_resumption *resumption, size_t bytes);

/* Unless it is connected. The second gives how many bytes are not frames. */
struct iovec bpsr_resumption_room(struct bpsr_resumption *resumption);
size_t bpsr_resumption_take(struct bpsr_resumption *resumption, const uint8_t *bytes, size_t count);

#endif
