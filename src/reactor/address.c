/* Socket addresses: text, interfaces and name lookup. */
#include "reactor/socket.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/in.h>
#include <stdio.h>
#include <string.h>
#include <sys/un.h>

#include "base/parse.h"
#include "base/settings.h"
#include "base/text.h"
#include "reactor/offload.h"

static void set_address(struct bpsr_address *address, const struct sockaddr *from) {
    *address =
        (struct bpsr_address){.length = from->sa_family == AF_INET ? sizeof(struct sockaddr_in)
                                                                   : sizeof(struct sockaddr_in6)};
    memcpy(&address->storage, from, address->length);
}

static void resolve(const char *host, uint16_t port, int flags, struct bpsr_lookup *lookup) {
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = flags | AI_NUMERICSERV};
    struct addrinfo *found;
    char service[8];
    snprintf(service, sizeof service, "%u", port);
    memset(lookup, 0, sizeof *lookup);
    int error = getaddrinfo(host, service, &hints, &found);
    if (error != 0) {
        bpsr_text_copy(lookup->error, sizeof lookup->error, gai_strerror(error));
        return;
    }
    for (struct addrinfo *each = found; each != NULL && lookup->count < BPSR_LOOKUP_ADDRESSES;
         each = each->ai_next)
        set_address(&lookup->addresses[lookup->count++], each->ai_addr);
    freeaddrinfo(found);
}

bool bpsr_address_parse(struct bpsr_address *address, const char *host, uint16_t port) {
    if (host[0] == '@') {
        struct sockaddr_un abstract = {.sun_family = AF_UNIX};
        bpsr_text_copy(abstract.sun_path + 1, sizeof abstract.sun_path - 1, host + 1);
        *address = (struct bpsr_address){.length = offsetof(struct sockaddr_un, sun_path) + 1 +
                                                   strlen(abstract.sun_path + 1)};
        memcpy(&address->storage, &abstract, sizeof abstract);
        return true;
    }
    struct bpsr_lookup lookup;
    resolve(host, port, AI_NUMERICHOST, &lookup);
    *address = lookup.addresses[0];
    return lookup.count > 0;
}

/* An IPv4 peer of a "::" listener has a mapped address; this gives it its own back. */
static struct bpsr_address unmapped(const struct bpsr_address *address) {
    struct bpsr_address plain = *address;
    struct sockaddr_in6 v6;
    memcpy(&v6, &address->storage, sizeof v6);
    if (v6.sin6_family == AF_INET6 && IN6_IS_ADDR_V4MAPPED(&v6.sin6_addr)) {
        struct sockaddr_in v4 = {.sin_family = AF_INET, .sin_port = v6.sin6_port};
        memcpy(&v4.sin_addr, &v6.sin6_addr.s6_addr[12], sizeof v4.sin_addr);
        memcpy(&plain.storage, &v4, plain.length = sizeof v4);
    }
    return plain;
}

void bpsr_address_host(const struct bpsr_address *address, char *host, size_t capacity) {
    struct bpsr_address plain = unmapped(address);
    if (plain.storage.ss_family == AF_UNIX)
        bpsr_text_copy(host, capacity, "this machine");
    else if (getnameinfo((struct sockaddr *)&plain.storage, plain.length, host, capacity, NULL, 0,
                         NI_NUMERICHOST) != 0)
        bpsr_text_copy(host, capacity, "an unknown address");
}

uint16_t bpsr_address_port(const struct bpsr_address *address) {
    struct sockaddr_in v4; /* IPv6 keeps its port in the same place. */
    memcpy(&v4, &address->storage, sizeof v4);
    return v4.sin_family == AF_UNIX ? 0 : ntohs(v4.sin_port);
}

bool bpsr_address_is_loopback(const struct bpsr_address *address) {
    char host[64];
    bpsr_address_host(address, host, sizeof host);
    return strncmp(host, "127.", 4) == 0 || strcmp(host, "::1") == 0;
}

/* 0 for an entry that peers couldn't dial. */
static int suitability(const struct sockaddr *candidate, const struct bpsr_address *like) {
    if (candidate == NULL || (candidate->sa_family != AF_INET && candidate->sa_family != AF_INET6))
        return 0;
    if (candidate->sa_family == AF_INET6 &&
        IN6_IS_ADDR_LINKLOCAL(&((const struct sockaddr_in6 *)candidate)->sin6_addr))
        return 0;
    return candidate->sa_family == like->storage.ss_family ? 2 : 1;
}

static bool find_interface(struct bpsr_address *address, const char *name,
                           const struct bpsr_address *like, char *others, size_t capacity) {
    struct ifaddrs *interfaces;
    others[0] = '\0';
    if (getifaddrs(&interfaces) != 0)
        return false;
    int best = 0;
    for (struct ifaddrs *each = interfaces; each != NULL; each = each->ifa_next) {
        int score = suitability(each->ifa_addr, like);
        if (score == 0)
            continue;
        struct bpsr_address candidate;
        char host[64];
        set_address(&candidate, each->ifa_addr);
        bpsr_address_host(&candidate, host, sizeof host);
        bpsr_text_append(others, capacity, "%s%s (%s)", others[0] != '\0' ? ", " : "",
                         each->ifa_name, host);
        if (strcmp(each->ifa_name, name) == 0 && score > best) {
            best = score;
            *address = candidate;
        }
    }
    freeifaddrs(interfaces);
    return best > 0;
}

bool bpsr_address_of_interface(struct bpsr_address *address, const char *names,
                               const struct bpsr_address *like, char *others, size_t capacity) {
    char name[BPSR_TEXT_BYTES];
    bpsr_parse_next_name(&names, name, sizeof name);
    bool exist = find_interface(address, name, like, others, capacity);
    for (struct bpsr_address other; exist && bpsr_parse_next_name(&names, name, sizeof name);)
        exist = find_interface(&other, name, like, others, capacity);
    return exist;
}

struct request {
    uint16_t port;
    char host[BPSR_TEXT_BYTES];
};

static void look_up(const void *argument, void *lookup) {
    const struct request *request = argument;
    resolve(request->host, request->port, 0, lookup);
}

int bpsr_socket_look_up(const char *host, uint16_t port) {
    struct request request = {.port = port};
    bpsr_text_copy(request.host, sizeof request.host, host);
    return bpsr_offload(look_up, &request, sizeof request, sizeof(struct bpsr_lookup));
}
