/* Short lists of the addresses at which other machines might reach one, the likeliest first. The
 * calls ask the system and may block, so not on a reactor. */
#ifndef BPSR_WORKER_ADDRESSES_H
#define BPSR_WORKER_ADDRESSES_H

#include "base/ip.h"
#include "net/codec.h"

enum {
    BPSR_MOST_ADDRESSES = 16
};

struct bpsr_addresses {
    uint32_t count;
    struct bpsr_ip ips[BPSR_MOST_ADDRESSES];
};

void bpsr_code_addresses(struct bpsr_codec *codec, struct bpsr_addresses *addresses);

bool bpsr_addresses_have(const struct bpsr_addresses *addresses, const struct bpsr_ip *ip);

/* Leaves out a repeat, one that means something else on another machine, and one too many. */
void bpsr_addresses_add(struct bpsr_addresses *addresses, const struct bpsr_ip *ip);

/* Adds those of host, if it resolves in time. */
void bpsr_addresses_add_host(struct bpsr_addresses *addresses, const char *host,
                             int64_t deadline_ns);

/* Adds this machine's: those from which it reaches peer, then its name's, then the rest. */
void bpsr_addresses_add_own(struct bpsr_addresses *addresses, const struct bpsr_addresses *peer,
                            int64_t deadline_ns);

bool bpsr_ip_is_own(const struct bpsr_ip *ip);

/* The first that accepts a connection to port, or NULL. It sends no data, and takes 3 s at most. */
const struct bpsr_ip *bpsr_addresses_try(const struct bpsr_addresses *addresses, uint16_t port,
                                         int64_t deadline_ns);

#endif
