/* A socket as a stream. Bytes go between the kernel and the user's memory with no copy in between.
 * Sends are not zero-copy, which costs more than it saves on a virtual link.
 *
 * Its user may give no room, and is asked again after a flush. One that does so from then on need
 * not close it at once when the peer has ended it. */
#ifndef BPSR_NET_SOCKET_STREAM_H
#define BPSR_NET_SOCKET_STREAM_H

#include "net/stream.h"
#include "reactor/congestion.h"

struct bpsr_socket_stream {
    struct bpsr_stream stream;
    struct bpsr_core *core;
    enum {
        BPSR_SOCKET_OPEN,
        BPSR_SOCKET_ENDING,
        BPSR_SOCKET_CLOSING,
    } state;
    int send_error; /* The peer has gone. What it had sent is still read. */
    struct bpsr_task settle;
    struct bpsr_congestion congestion;
    size_t unreviewed_bytes; /* Sent since congestion was last reviewed. */
    bool is_starved;         /* At the last pulse, more connections would have carried more. */
    struct bpsr_io send, receive;
    struct iovec send_vectors[BPSR_SEND_VECTORS], receive_vectors[BPSR_RECEIVE_VECTORS + 1];
};

/* Takes over the descriptor. */
struct bpsr_stream *bpsr_socket_stream_open(struct bpsr_socket_stream *socket,
                                            struct bpsr_core *core, int fd,
                                            const struct bpsr_congestion *congestion);

#endif
