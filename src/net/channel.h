/* A link's use of RDMA, for link.c: an ordered stream of bytes, made of a fabric's messages.
 *
 * The link's socket stays open as a link of its own. It brings the peer's address, wakes a peer
 * that polls, and tells at once of a death, which a fabric never would. */
#ifndef BPSR_NET_CHANNEL_H
#define BPSR_NET_CHANNEL_H

#include "net/link.h"

/* Takes over the connection and sets link->channel, or else breaks the link. */
void bpsr_channel_open(struct bpsr_link *link, const struct bpsr_connection *connection,
                       int64_t timeout_ns);

/* Copies the first bytes of message, and gives their number. After 0, bpsr_link_resume follows. */
size_t bpsr_channel_send(struct bpsr_channel *channel, const struct msghdr *message,
                         bool is_heartbeat);

/* Ends the stream, so that the peer closes. Call it again after each bpsr_link_resume. */
void bpsr_channel_end(struct bpsr_channel *channel);

/* Once. Later it frees itself, clears link->channel and calls bpsr_link_resume. */
void bpsr_channel_close(struct bpsr_channel *channel);

/* ---- The link's side ---- */

/* Sends what it can, or goes on closing. */
void bpsr_link_resume(struct bpsr_link *link);

/* The next bytes of the stream, and the result of a socket's call that would have ended it. */
void bpsr_link_take(struct bpsr_link *link, const uint8_t *bytes, size_t count);
void bpsr_link_break_for_result(struct bpsr_link *link, int result);

#endif
