/* One attempt to reach a node: looks its name up, tries each address, and shakes hands. On one
 * core. */
#ifndef BPSR_NET_DIAL_H
#define BPSR_NET_DIAL_H

#include "net/endpoint.h"
#include "net/handshake.h"
#include "reactor/socket.h"

struct bpsr_dial {
    /* Results. If the fault's status is 0, the connection is the caller's. With BPSR_CAUSE_REFUSED,
     * trying again is pointless. */
    struct bpsr_fault fault;
    enum bpsr_refusal refusal; /* Without a token, nothing beyond this machine is even tried. */
    struct bpsr_connection connection;
    struct bpsr_address route; /* This end's address, if anything answered. */

    void *owner; /* The caller may set it after starting. */

    struct bpsr_core *core;
    const struct bpsr_credentials *credentials;
    struct bpsr_link_claim claim;
    void (*done)(struct bpsr_dial *dial);
    bool running, cancelled;
    struct bpsr_address source; /* Zero for any. */
    struct bpsr_lookup lookup;
    uint32_t tried;
    struct iovec vector;
    struct bpsr_io io;
    struct bpsr_timer deadline;
    struct bpsr_task report;
    struct bpsr_handshake handshake;
};

/* done runs once, never inside this call. credentials must outlive the dial. */
void bpsr_dial_start(struct bpsr_dial *dial, struct bpsr_core *core,
                     const struct bpsr_endpoint *endpoint,
                     const struct bpsr_credentials *credentials, struct bpsr_link_claim claim,
                     void (*done)(struct bpsr_dial *dial));

/* Likewise, from one address of this machine to another's. source may be NULL. */
void bpsr_dial_between(struct bpsr_dial *dial, struct bpsr_core *core,
                       const struct bpsr_address *source, const struct bpsr_address *address,
                       const struct bpsr_credentials *credentials, struct bpsr_link_claim claim,
                       void (*done)(struct bpsr_dial *dial));

/* Only the first step. Its result is lookup. */
void bpsr_dial_look_up(struct bpsr_dial *dial, struct bpsr_core *core,
                       const struct bpsr_endpoint *endpoint, void (*done)(struct bpsr_dial *dial));

/* Makes done run soon, with BPSR_ERR_CANCELLED. Harmless unless the dial is running. */
void bpsr_dial_cancel(struct bpsr_dial *dial);

#endif
