/* A connection that carries frames, with heartbeats. It belongs to one core.
 *
 * Frames queued in one turn leave together, on a stream that suits the connection. A link that has
 * a name outlives that connection, and may have several: see resumption.h and widening.h. No
 * handler runs inside a call to the link. */
#ifndef BPSR_NET_LINK_H
#define BPSR_NET_LINK_H

#include "net/credentials.h"
#include "net/socket_stream.h"
#include "net/tls.h"
#include "reactor/socket.h"

enum bpsr_bundling {
    BPSR_UNBUNDLED,
    BPSR_STARTS_BUNDLE,
    BPSR_JOINS_BUNDLE, /* The one that was started with this attempt. */
};

/* What a dialer says of the link that it is opening. As it lies on the wire. */
struct bpsr_link_claim {
    uint64_t name;    /* From bpsr_link_new_name, or 0 for a link that ends with its connection. */
    uint32_t attempt; /* 0 for a new link; it grows with each dial that is to resume one. */
    /* The rest is zero on the scheduler's port. */
    uint32_t rank;
    uint16_t lane;    /* The server's core. */
    uint8_t relays;   /* The link carries all of the rank's machine. */
    uint8_t bundling; /* A bpsr_bundling. */
    uint32_t epoch;   /* A dial that was given up may arrive after the one that replaces it. */
};

uint64_t bpsr_link_new_name(void);

/* A socket after its handshake. */
struct bpsr_connection {
    int fd;
    struct bpsr_id job;      /* As the dialer named it, at the end that accepted. */
    struct bpsr_id team;     /* Likewise: whose token it has proved. */
    int64_t peer_timeout_ns; /* The silence after which the peer would give up on us. */
    int64_t round_trip_ns;   /* As the handshake saw it. */
    bool offers_cards;       /* At the end that accepted: it listens on all that it may use. */
    bool shares_memory;      /* It takes effect only if both ends set it. */
    /* NULL, or core 0's place for the descriptor of the machine's board, which comes with the
     * first bytes from the end that accepted. It is negative while there is none. */
    int *board;
    const char *rdma_device; /* BPSR_RDMA_DEVICE if both ends use RDMA; else NULL. */
    uint32_t rdma_turn;      /* The local rank, which spreads ranks over devices. */
    struct bpsr_congestion congestion;
    struct bpsr_link_claim claim;
    struct bpsr_address dialled; /* A socket that has been reset no longer knows. */
    /* These two must outlive a link that has a name. */
    const struct bpsr_credentials *credentials; /* NULL at the end that accepted. */
    const struct bpsr_settings *tuning;         /* NULL unless it is for tensors. */
    bool wants_receipts; /* A lent body is returned only once the peer has it, as with a name. */
    bool is_encrypted;
    struct bpsr_secrets socket_secrets, fabric_secrets; /* Good for one link. */
};

/* Prepares a connection for tensors. */
void bpsr_connection_tune(struct bpsr_connection *connection, const struct bpsr_settings *settings);

struct bpsr_link;

/* A body that lies in the peer's shared memory. It may outlive the link. */
struct bpsr_loan {
    const uint8_t *bytes;
    struct bpsr_sharing *sharing;
    uint32_t block;
};

void bpsr_loan_return(const struct bpsr_loan *loan);

struct bpsr_link_handler {
    /* Where a frame's body should go, lent until frame or closed runs. Either of the two may be
     * NULL, and the link then lends a buffer for the call to frame. */
    void *(*place)(struct bpsr_link *link, const struct bpsr_frame *frame);
    void (*frame)(struct bpsr_link *link, const struct bpsr_frame *frame, const void *body);
    /* The link has let go of the owner of a bpsr_link_lend. Unless it is closing, the bytes have
     * been sent and, if it wants receipts, have arrived. */
    void (*returned)(struct bpsr_link *link, void *owner);
    /* The last call. Everything lent has been returned, and the link's memory is free to go. */
    void (*closed)(struct bpsr_link *link);
    /* Only if the connection shares memory: in place of place and frame for a shared body. It takes
     * over loan. */
    void (*borrowed)(struct bpsr_link *link, const struct bpsr_frame *frame,
                     const struct bpsr_loan *loan);
};

enum {
    BPSR_LINK_STAGING_BYTES = 8192
};

struct bpsr_link {
    struct bpsr_core *core;
    const struct bpsr_link_handler *handler;
    enum {
        BPSR_LINK_OPEN,
        BPSR_LINK_FINISHING,
        BPSR_LINK_CLOSING,
    } state;
    /* Why it closed by itself, with a status of 0 if it was asked to. It speaks of the peer as
     * "it", and names no node: the link's owner knows who that is. */
    struct bpsr_fault fault;
    int number; /* In the log. */

    bool is_alive; /* From opening until just before closed runs. */

    struct bpsr_stream *stream; /* The topmost; NULL between connections. */
    struct bpsr_socket_stream socket;
    struct bpsr_bundle *bundle;         /* NULL unless it has taken the socket's place. */
    struct bpsr_resumption *resumption; /* NULL without a name. */

    struct bpsr_list queue;
    size_t first_sent_bytes;
    bool wants_receipts;
    struct bpsr_list unreceipted;
    /* Of frames, modulo 2^32: ours, and then the peer's. */
    uint32_t queued, dropped, receipted, received;
    /* What it holds for the peer. The owner may set a limit, beyond which the link breaks. */
    size_t copied_bytes, most_copied_bytes;
    uint32_t receipt_asked, receipt_due; /* Flags: of the frame that is arriving, and unmet. */

    struct bpsr_frame frame; /* The one whose body is arriving, if body is set. */
    uint8_t *body;
    size_t body_bytes;
    bool body_is_ours;
    size_t staged_bytes;
    uint8_t *staging; /* own_staging, or more from the pool while small frames pour in. */
    uint8_t own_staging[BPSR_LINK_STAGING_BYTES];

    int64_t round_trip_ns;
    struct bpsr_timer pulse, linger, receipt;
    int64_t pulse_ns, timeout_ns, ping_ns, unheard_ns, unspoken_ns;
};

/* Takes over the connection. The peer counts as dead after timeout_ns of silence. */
void bpsr_link_open(struct bpsr_link *link, struct bpsr_core *core,
                    const struct bpsr_connection *connection, int64_t timeout_ns,
                    const struct bpsr_link_handler *handler);

/* What a window has to allow for. That is more where packets are lost: each loss holds up all that
 * is behind it, and a window without room for that would shrink with the rate that it has caused.
 */
int64_t bpsr_link_round_trip_ns(const struct bpsr_link *link);

/* Whether a lent body of this size would go through shared memory. One that is already in a block
 * of the core's arena then isn't even copied. */
bool bpsr_link_is_sharing(const struct bpsr_link *link, uint32_t bytes);

/* Both queue a frame and its frame->length bytes. A link that isn't open drops them, and one that
 * runs out of memory breaks. The first copies the body. The second borrows it until returned is
 * called with owner; false means that nothing was lent. */
void bpsr_link_send(struct bpsr_link *link, const struct bpsr_frame *frame, const void *body);
bool bpsr_link_lend(struct bpsr_link *link, const struct bpsr_frame *frame, const void *body,
                    void *owner);

/* Has the peer send its receipt for the frame that was just lent at once, not within a few ms. */
void bpsr_link_hurry(struct bpsr_link *link);

/* Sends frame with a fault as its body. */
void bpsr_link_send_fault(struct bpsr_link *link, struct bpsr_frame frame,
                          const struct bpsr_fault *fault);

/* Sends what is queued and waits for the peer to close, for at most linger_ns. Delivers no more. */
void bpsr_link_finish(struct bpsr_link *link, int64_t linger_ns);

/* Ends it with ABORT, for a job that has no scheduler to tell its nodes. The second is for that
 * frame at the other end, and breaks the link with the verdict. */
void bpsr_link_pass_verdict(struct bpsr_link *link, const struct bpsr_fault *verdict);
void bpsr_link_take_verdict(struct bpsr_link *link, const struct bpsr_frame *frame,
                            const void *body);

/* Closes without sending the rest. All three may be called again until closed has run. */
void bpsr_link_close(struct bpsr_link *link);
void bpsr_link_break(struct bpsr_link *link, const struct bpsr_fault *fault);

/* Breaks the link over a frame that is malformed or out of turn. */
void bpsr_link_reject(struct bpsr_link *link, const struct bpsr_frame *frame);

/* ---- For resumption.c ---- */

/* Makes the stream. The link breaks without the memory. */
void bpsr_link_connect(struct bpsr_link *link, const struct bpsr_connection *connection);

/* A position is a RESUME: the frames that have come, and the bytes of the next. The second sends on
 * from the peer's, and is false if that can't be. */
struct bpsr_frame bpsr_link_position(const struct bpsr_link *link);
bool bpsr_link_rewind(struct bpsr_link *link, const struct bpsr_frame *position);

/* Ends a link that is closing, once it has neither a stream nor a dial. */
void bpsr_link_settle(struct bpsr_link *link);

#endif
