#include "base/ip.h"

#include <arpa/inet.h>

enum {
    IPV4_OFFSET = 12
};

struct bpsr_ip bpsr_ip_of(const struct sockaddr *address) {
    struct bpsr_ip ip = {0};
    if (address->sa_family == AF_INET6) {
        ip.bits = ((const struct sockaddr_in6 *)address)->sin6_addr;
    } else if (address->sa_family == AF_INET) {
        memset(&ip.bits.s6_addr[IPV4_OFFSET - 2], 0xff, 2);
        memcpy(&ip.bits.s6_addr[IPV4_OFFSET], &((const struct sockaddr_in *)address)->sin_addr,
               sizeof(struct in_addr));
    }
    return ip;
}

bool bpsr_ip_is_local(const struct bpsr_ip *ip) {
    uint8_t network = ip->bits.s6_addr[IPV4_OFFSET];
    if (IN6_IS_ADDR_V4MAPPED(&ip->bits))
        return network == IN_LOOPBACKNET || network == 0;
    return IN6_IS_ADDR_LOOPBACK(&ip->bits) || IN6_IS_ADDR_UNSPECIFIED(&ip->bits);
}

bool bpsr_ip_is_private(const struct bpsr_ip *ip) {
    if (!IN6_IS_ADDR_V4MAPPED(&ip->bits))
        return (ip->bits.s6_addr[0] & 0xfe) == 0xfc;
    uint8_t first = ip->bits.s6_addr[IPV4_OFFSET], second = ip->bits.s6_addr[IPV4_OFFSET + 1];
    /* RFC 1918's three, the carriers' of RFC 6598, and RFC 2544's for benchmarks. */
    return first == 10 || (first == 172 && (second & 0xf0) == 16) ||
           (first == 192 && second == 168) || (first == 100 && (second & 0xc0) == 64) ||
           (first == 198 && (second & 0xfe) == 18);
}

struct bpsr_ip_text bpsr_ip_text(const struct bpsr_ip *ip) {
    struct bpsr_ip_text out;
    bool is_ipv4 = IN6_IS_ADDR_V4MAPPED(&ip->bits);
    inet_ntop(is_ipv4 ? AF_INET : AF_INET6, &ip->bits.s6_addr[is_ipv4 ? IPV4_OFFSET : 0], out.text,
              sizeof out.text);
    return out;
}
