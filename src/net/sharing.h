/* A link's use of shared memory, for link.c. Frames still cross the socket, so order, heartbeats
 * and closing are the same, but a large body stays in the sender's arena and the frame names its
 * block. While there is no mapping or no free block, bodies cross the socket too: shared memory
 * never makes anything wait. */
#ifndef BPSR_NET_SHARING_H
#define BPSR_NET_SHARING_H

#include "net/link.h"
#include "reactor/socket.h"

/* It outlives its link for as long as a loan points into the peer's arena. */
struct bpsr_sharing {
    struct bpsr_link *link; /* NULL once that has closed. */

    uint32_t references;

    const uint8_t *theirs;
    struct bpsr_attachment incoming;

    enum {
        BPSR_ARENA_UNAVAILABLE,
        BPSR_ARENA_DUE, /* Its descriptor goes with the next send. */
        BPSR_ARENA_SENT,
        BPSR_ARENA_DEFERRED, /* The kernel had too many descriptors in flight. */
        BPSR_ARENA_MAPPED,
    } ours;
    struct bpsr_attachment outgoing;
    void *owners[BPSR_ARENA_BLOCKS]; /* Of the blocks that the peer is reading. */
};

/* Sets link->sharing, if there is the memory. */
void bpsr_sharing_start(struct bpsr_link *link);

/* Each is called around the socket's send or receive. False if the send should be repeated. */
void bpsr_sharing_before_send(struct bpsr_sharing *sharing, struct msghdr *message);
bool bpsr_sharing_after_send(struct bpsr_sharing *sharing, int result);
void bpsr_sharing_before_receive(struct bpsr_sharing *sharing, struct msghdr *message);
void bpsr_sharing_after_receive(struct bpsr_sharing *sharing, struct msghdr *message);

/* The block that now holds body on the peer's behalf, or BPSR_NO_BLOCK. */
int bpsr_sharing_lend(struct bpsr_sharing *sharing, const void *body, uint32_t bytes, void *owner);

/* False if the frame names no block that it could. */
bool bpsr_sharing_borrow(struct bpsr_sharing *sharing, uint32_t block, uint32_t bytes,
                         struct bpsr_loan *loan);

/* For MAPPED and RELEASE. False if the frame is out of turn. */
bool bpsr_sharing_act_on(struct bpsr_sharing *sharing, const struct bpsr_frame *frame);

/* The link has closed. Returns the owners of all that was lent. */
void bpsr_sharing_end(struct bpsr_sharing *sharing);

#endif
