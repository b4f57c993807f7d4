#include "net/endpoint.h"

#include <inttypes.h>
#include <string.h>

#include "base/text.h"
#include "reactor/socket.h"

struct bpsr_endpoint_text bpsr_endpoint_text(const struct bpsr_endpoint *endpoint) {
    struct bpsr_endpoint_text out;
    if (bpsr_endpoint_is_abstract(endpoint))
        snprintf(out.text, sizeof out.text, "%s", endpoint->host);
    else if (endpoint->host[0] == '\0')
        snprintf(out.text, sizeof out.text, "*:%u", endpoint->port);
    else if (strchr(endpoint->host, ':') != NULL)
        snprintf(out.text, sizeof out.text, "[%s]:%u", endpoint->host, endpoint->port);
    else
        snprintf(out.text, sizeof out.text, "%s:%u", endpoint->host, endpoint->port);
    return out;
}

bool bpsr_endpoint_is_loopback(const struct bpsr_endpoint *endpoint) {
    struct bpsr_address address;
    if (bpsr_address_parse(&address, endpoint->host, 0))
        return bpsr_address_is_loopback(&address);
    return bpsr_text_same(endpoint->host, "localhost") ||
           bpsr_text_same(endpoint->host, "localhost.localdomain") ||
           bpsr_text_same(endpoint->host, "ip6-localhost") ||
           bpsr_text_same(endpoint->host, "ip6-loopback");
}

struct bpsr_endpoint bpsr_near_endpoint(struct bpsr_id job, uint32_t node, uint16_t port) {
    /* Every user can list the names, and the job's identity is part of the handshake. */
    struct bpsr_endpoint endpoint = {0};
    snprintf(endpoint.host, sizeof endpoint.host, "@bpsr-%016" PRIx64 "-near",
             bpsr_id_with_number(job, (uint64_t)port << 32 | node).low);
    return endpoint;
}
