/* A stream over RDMA, made of a fabric's messages. Its bytes are copied once at each end, into and
 * out of registered buffers. A message leaves only when the peer has a buffer for it.
 *
 * The connection's socket stays open as a link of its own. It brings the peer's address, wakes a
 * peer that polls, and tells at once of a death, which a fabric never would. */
#ifndef BPSR_NET_CHANNEL_H
#define BPSR_NET_CHANNEL_H

#include "net/link.h"

/* Takes over the connection, unless it gives NULL for a lack of memory. It frees itself when it has
 * closed. timeout_ns is for the socket. */
struct bpsr_stream *bpsr_channel_open(struct bpsr_core *core,
                                      const struct bpsr_connection *connection, int64_t timeout_ns);

#endif
