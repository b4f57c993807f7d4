#include "worker/session/addresses.h"

#include <errno.h>
#include <poll.h>
#include <unistd.h>

#include "base/host.h"
#include "base/settings.h"
#include "base/util.h"
#include "reactor/socket.h"
#include "reactor/wait.h"

#define LOOKUP_NS (5 * BPSR_SECOND)
/* A dropped SYN is sent again after 1 s, and must not send a job over a slower network. */
#define ANSWER_NS (1500 * BPSR_MILLISECOND)

void bpsr_code_addresses(struct bpsr_codec *codec, struct bpsr_addresses *addresses) {
    BPSR_CODE(codec, addresses->count);
    if (addresses->count > BPSR_MOST_ADDRESSES) {
        codec->bad = true;
        addresses->count = 0;
    }
    bpsr_code_bytes(codec, addresses->ips, addresses->count * sizeof *addresses->ips);
}

static bool is_among(const struct bpsr_ip *ip, const struct bpsr_ip *ips, uint32_t count) {
    for (uint32_t i = 0; i < count; i++) {
        if (IN6_ARE_ADDR_EQUAL(&ips[i].bits, &ip->bits))
            return true;
    }
    return false;
}

bool bpsr_addresses_have(const struct bpsr_addresses *addresses, const struct bpsr_ip *ip) {
    return is_among(ip, addresses->ips, addresses->count);
}

void bpsr_addresses_add(struct bpsr_addresses *addresses, const struct bpsr_ip *ip) {
    if (addresses->count < BPSR_MOST_ADDRESSES && !bpsr_addresses_have(addresses, ip) &&
        !bpsr_ip_is_local(ip) && !IN6_IS_ADDR_LINKLOCAL(&ip->bits))
        addresses->ips[addresses->count++] = *ip;
}

static bool await(int fd, short event, int64_t deadline_ns) {
    int ready;
    do {
        int64_t left_ms = bpsr_max(deadline_ns - bpsr_clock_ns(), 0) / BPSR_MILLISECOND;
        ready = poll(&(struct pollfd){.fd = fd, .events = event}, 1, (int)left_ms);
    } while (ready < 0 && errno == EINTR);
    return ready > 0;
}

static struct bpsr_ip ip_of(const struct bpsr_address *address) {
    return bpsr_ip_of((const struct sockaddr *)&address->storage);
}

static struct bpsr_address address_of(const struct bpsr_ip *ip, uint16_t port) {
    struct bpsr_address address;
    bpsr_address_parse(&address, bpsr_ip_text(ip).text, port);
    return address;
}

void bpsr_addresses_add_host(struct bpsr_addresses *addresses, const char *host,
                             int64_t deadline_ns) {
    struct bpsr_lookup lookup;
    int fd = bpsr_socket_look_up(host, 0);
    if (fd < 0)
        return;
    bool answered = await(fd, POLLIN, bpsr_min(deadline_ns, bpsr_clock_ns() + LOOKUP_NS)) &&
                    read(fd, &lookup, sizeof lookup) == sizeof lookup;
    bpsr_socket_close(fd);
    for (uint32_t i = 0; answered && i < lookup.count; i++) {
        struct bpsr_ip ip = ip_of(&lookup.addresses[i]);
        bpsr_addresses_add(addresses, &ip);
    }
}

/* Zero if there is no route. Connecting a datagram socket only asks the routing table. */
static struct bpsr_ip source_towards(const struct bpsr_ip *ip) {
    struct bpsr_address address = address_of(ip, 1), source = {0};
    int fd = socket(address.storage.ss_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return ip_of(&source);
    if (connect(fd, (const struct sockaddr *)&address.storage, address.length) == 0)
        bpsr_socket_local_address(fd, &source);
    close(fd);
    return ip_of(&source);
}

bool bpsr_ip_is_own(const struct bpsr_ip *ip) {
    struct bpsr_ip own[256];
    return is_among(ip, own, bpsr_host_addresses(own, BPSR_COUNT(own)));
}

void bpsr_addresses_add_own(struct bpsr_addresses *addresses, const struct bpsr_addresses *peer,
                            int64_t deadline_ns) {
    for (uint32_t i = 0; i < peer->count; i++) {
        struct bpsr_ip source = source_towards(&peer->ips[i]);
        bpsr_addresses_add(addresses, &source);
    }
    struct bpsr_addresses all, named = {0};
    all.count = bpsr_host_addresses(all.ips, BPSR_MOST_ADDRESSES);
    if (addresses->count == 0 && all.count > 1) {
        char name[BPSR_TEXT_BYTES];
        bpsr_host_name(name, sizeof name);
        bpsr_addresses_add_host(&named, name, deadline_ns);
    }
    /* In a container, the name may belong to another network namespace. */
    for (uint32_t i = 0; i < named.count; i++) {
        if (bpsr_ip_is_own(&named.ips[i]))
            bpsr_addresses_add(addresses, &named.ips[i]);
    }
    for (uint32_t i = 0; i < all.count; i++)
        bpsr_addresses_add(addresses, &all.ips[i]);
}

/* All are dialled at once. */
static const struct bpsr_ip *first_to_answer(const struct bpsr_ip *ips, uint32_t count,
                                             uint16_t port, int64_t deadline_ns) {
    const struct bpsr_ip *found = NULL;
    int fds[BPSR_MOST_ADDRESSES];
    deadline_ns = bpsr_min(deadline_ns, bpsr_clock_ns() + ANSWER_NS);
    for (uint32_t i = 0; i < count; i++) {
        struct bpsr_address address = address_of(&ips[i], port);
        fds[i] = bpsr_socket_connect(&address, NULL);
    }
    for (uint32_t i = 0; i < count; i++) {
        if (fds[i] < 0)
            continue;
        if (found == NULL && await(fds[i], POLLOUT, deadline_ns) &&
            bpsr_socket_connected(fds[i]) == 0)
            found = &ips[i];
        bpsr_socket_close(fds[i]);
    }
    return found;
}

const struct bpsr_ip *bpsr_addresses_try(const struct bpsr_addresses *addresses, uint16_t port,
                                         int64_t deadline_ns) {
    if (addresses->count == 0)
        return NULL;
    /* The likeliest goes alone, so that other networks see nothing as a rule. */
    const struct bpsr_ip *found = first_to_answer(addresses->ips, 1, port, deadline_ns);
    return found != NULL
               ? found
               : first_to_answer(addresses->ips + 1, addresses->count - 1, port, deadline_ns);
}
