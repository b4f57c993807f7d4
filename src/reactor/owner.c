#include "reactor/owner.h"

#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/nsfs.h>
#include <linux/sock_diag.h>

#include "base/ip.h"
#include "base/util.h"
#include "reactor/socket.h"

enum {
    OVERFLOW_UID = 65534, /* How the kernel shows any user that a namespace has no number for. */
    IPV4_WORD = 3,
};

struct end {
    struct bpsr_ip ip;
    uint16_t port;
};

static struct end end_of(const struct bpsr_address *address) {
    return (struct end){bpsr_ip_of((const struct sockaddr *)&address->storage),
                        bpsr_address_port(address)};
}

/* A socket that no process holds has no inode, and may be shown as root's. */
static int judge(unsigned long uid, unsigned long inode) {
    return inode == 0 ? -ENOTCONN : uid == geteuid();
}

static int ask_sock_diag(const struct end *theirs, const struct end *ours) {
    bool is_ipv4 = IN6_IS_ADDR_V4MAPPED(&theirs->ip.bits);
    size_t first = is_ipv4 ? IPV4_WORD : 0, bytes = sizeof theirs->ip - first * sizeof(uint32_t);
    struct {
        struct nlmsghdr header;
        struct inet_diag_req_v2 body;
    } request = {{sizeof request, SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST, 0, 0},
                 {.sdiag_family = is_ipv4 ? AF_INET : AF_INET6,
                  .sdiag_protocol = IPPROTO_TCP,
                  .id = {.idiag_sport = htons(theirs->port),
                         .idiag_dport = htons(ours->port),
                         .idiag_cookie = {INET_DIAG_NOCOOKIE, INET_DIAG_NOCOOKIE}}}};
    memcpy(request.body.id.idiag_src, &theirs->ip.bits.s6_addr32[first], bytes);
    memcpy(request.body.id.idiag_dst, &ours->ip.bits.s6_addr32[first], bytes);
    struct {
        struct nlmsghdr header;
        struct inet_diag_msg body;
    } reply;
    int fd = socket(AF_NETLINK, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, NETLINK_SOCK_DIAG);
    bool answered = fd >= 0 && send(fd, &request, sizeof request, 0) == sizeof request &&
                    recv(fd, &reply, sizeof reply, 0) == sizeof reply &&
                    reply.header.nlmsg_type == SOCK_DIAG_BY_FAMILY;
    if (fd >= 0)
        close(fd);
    if (!answered)
        return -ENOSYS;
    /* Where no connection fits, the kernel answers with a listener that does. */
    if (reply.body.idiag_state == TCP_LISTEN)
        return -ENOTCONN;
    return judge(reply.body.idiag_uid, reply.body.idiag_inode);
}

/* As the tables show it: each word of the address in this machine's order, and the port. */
static void spell(char *out, size_t capacity, const struct end *end, bool as_ipv4) {
    const uint32_t *words = end->ip.bits.s6_addr32;
    if (as_ipv4)
        snprintf(out, capacity, "%08X:%04X", words[IPV4_WORD], end->port);
    else
        snprintf(out, capacity, "%08X%08X%08X%08X:%04X", words[0], words[1], words[2], words[3],
                 end->port);
}

static int search_table(const struct end *theirs, const struct end *ours, bool as_ipv4) {
    char local[48], remote[48], line[256];
    spell(local, sizeof local, theirs, as_ipv4);
    spell(remote, sizeof remote, ours, as_ipv4);
    FILE *table = fopen(as_ipv4 ? "/proc/net/tcp" : "/proc/net/tcp6", "re");
    if (table == NULL)
        return -errno;
    int verdict = -ENOTCONN;
    while (verdict < 0 && fgets(line, sizeof line, table) != NULL) {
        char from[48], to[48], uid[24], inode[24];
        if (sscanf(line, "%*s %47s %47s %*s %*s %*s %*s %23s %*s %23s", from, to, uid, inode) ==
                4 &&
            strcmp(from, local) == 0 && strcmp(to, remote) == 0)
            verdict = judge(strtoul(uid, NULL, 10), strtoul(inode, NULL, 10));
    }
    fclose(table);
    return verdict;
}

int bpsr_socket_is_ours(int fd) {
    struct bpsr_address local, peer;
    bpsr_socket_local_address(fd, &local);
    if (local.storage.ss_family == AF_UNIX) {
        struct ucred user;
        if (getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &user, &(socklen_t){sizeof user}) != 0)
            return -errno;
        return user.uid == geteuid();
    }
    bpsr_socket_peer_address(fd, &peer);
    if (peer.storage.ss_family == AF_UNSPEC)
        return -ENOTCONN;
    struct end theirs = end_of(&peer), ours = end_of(&local);
    int verdict = ask_sock_diag(&theirs, &ours);
    if (verdict != -ENOSYS)
        return verdict;
    /* gVisor lacks sock_diag, and a service's sandbox may forbid it. The tables are slower. */
    verdict =
        IN6_IS_ADDR_V4MAPPED(&theirs.ip.bits) ? search_table(&theirs, &ours, true) : -ENOTCONN;
    return verdict == -ENOTCONN ? search_table(&theirs, &ours, false) : verdict;
}

int bpsr_socket_accept_sparing_one(int listener) {
    int spare = open("/", O_PATH | O_CLOEXEC);
    if (spare < 0 && errno == EMFILE)
        return -EMFILE;
    int fd = bpsr_socket_accept(listener);
    if (spare >= 0)
        close(spare);
    return fd;
}

bool bpsr_users_look_alike(void) {
    int network = geteuid() == OVERFLOW_UID ? open("/proc/self/ns/net", O_RDONLY | O_CLOEXEC) : -1;
    if (network < 0)
        return false;
    /* Only on a network that belongs to an outer namespace can there be users without a number. */
    int owner = ioctl(network, NS_GET_USERNS);
    bool is_outer = owner < 0 && errno == EPERM;
    if (owner >= 0)
        close(owner);
    close(network);
    return is_outer;
}
