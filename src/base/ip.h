/* IP addresses in one form, for comparing. Any thread. */
#ifndef BPSR_BASE_IP_H
#define BPSR_BASE_IP_H

#include <netinet/in.h>
#include <stdbool.h>
#include <string.h>

/* IPv4 is mapped into IPv6. */
struct bpsr_ip {
    struct in6_addr bits;
};

/* Zero for an address of any other family. */
struct bpsr_ip bpsr_ip_of(const struct sockaddr *address);

/* Whether it means this machine wherever it is used: loopback, or unspecified. */
bool bpsr_ip_is_local(const struct bpsr_ip *ip);

/* Whether it is from a range that the internet doesn't route. */
bool bpsr_ip_is_private(const struct bpsr_ip *ip);

static inline bool bpsr_ip_equal(struct bpsr_ip a, struct bpsr_ip b) {
    return memcmp(&a, &b, sizeof a) == 0;
}

struct bpsr_ip_text {
    char text[INET6_ADDRSTRLEN];
};

struct bpsr_ip_text bpsr_ip_text(const struct bpsr_ip *ip);

#endif
