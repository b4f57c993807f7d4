/* Where a node can be reached, as people and the scheduler name it. */
#ifndef BPSR_NET_ENDPOINT_H
#define BPSR_NET_ENDPOINT_H

#include "base/id.h"
#include "base/settings.h"

struct bpsr_endpoint {
    char host[BPSR_TEXT_BYTES]; /* A name, a numeric address, or "@name" for an abstract socket. */
    uint16_t port;
};

struct bpsr_endpoint_text {
    char text[BPSR_TEXT_BYTES + 8];
};

/* "host:port", "[v6]:port" or "@name". */
struct bpsr_endpoint_text bpsr_endpoint_text(const struct bpsr_endpoint *endpoint);

/* True for a loopback address, or a name that means one everywhere. Not for a machine's own name,
 * which many systems map to loopback although other machines can reach it. */
bool bpsr_endpoint_is_loopback(const struct bpsr_endpoint *endpoint);

/* The abstract socket on which a node's server meets its machine's ranks. port is 0 for a rank. A
 * bpsr-server gives its own, since it may have the number of one that is gone from the job but not
 * from the machine. */
struct bpsr_endpoint bpsr_near_endpoint(struct bpsr_id job, uint32_t node, uint16_t port);

static inline bool bpsr_endpoint_is_abstract(const struct bpsr_endpoint *endpoint) {
    return endpoint->host[0] == '@';
}

#endif
