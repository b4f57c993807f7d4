/* A stream over several sockets, its strands. It is cut into numbered chunks, and each goes to the
 * strand that would be done with it first. The receiver reads a strand only
 * when its chunk is due, so nothing is copied or held outside the kernel.
 *
 * It fails with any strand that has been in use. On one core. */
#ifndef BPSR_NET_BUNDLE_H
#define BPSR_NET_BUNDLE_H

#include "net/stream.h"
#include "reactor/congestion.h"

enum {
    BPSR_MOST_STRANDS = 16
};

struct bpsr_bundle;

/* Takes over the descriptor, unless it gives NULL for a lack of memory. It frees itself when its
 * stream has closed. */
struct bpsr_bundle *bpsr_bundle_open(struct bpsr_core *core, int fd,
                                     const struct bpsr_congestion *congestion);
struct bpsr_stream *bpsr_bundle_stream(struct bpsr_bundle *bundle);

/* Takes over the descriptor. It is used once the peer has added its end, and is otherwise closed.
 */
void bpsr_bundle_add(struct bpsr_bundle *bundle, int fd, const struct bpsr_congestion *congestion);

uint32_t bpsr_bundle_width(const struct bpsr_bundle *bundle);

/* Whether a quarter of its strands were starved at the last pulse; see bpsr_socket_stream. */
bool bpsr_bundle_is_starved(const struct bpsr_bundle *bundle);

#endif
