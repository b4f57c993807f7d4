#include "reactor/socket.h"

#include <errno.h>
#include <linux/sockios.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "reactor/descriptors.h"

enum {
    BACKLOG = 4096,
    /* Bytes that wait in the kernel can't be overtaken by a more urgent tensor's. A quarter of this
     * starves the socket, and more gains no speed. */
    UNSENT_BYTES = 256 * 1024,
};

static void set_option(int fd, int level, int name, int value) {
    setsockopt(fd, level, name, &value, sizeof value);
}

static int open_socket(const struct bpsr_address *address) {
    int fd = bpsr_descriptor_own(
        socket(address->storage.ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    if (fd < 0)
        return fd;
    set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1); /* Accepted sockets inherit it. */
    return fd;
}

static int close_for_error(int fd) {
    int error = errno;
    close(bpsr_descriptor_disown(fd));
    return -error;
}

int bpsr_socket_listen(const struct bpsr_address *address) {
    int fd = open_socket(address);
    if (fd < 0)
        return fd;
    set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
    if (address->storage.ss_family == AF_INET6)
        set_option(fd, IPPROTO_IPV6, IPV6_V6ONLY, 0);
    if (bind(fd, (const struct sockaddr *)&address->storage, address->length) != 0 ||
        listen(fd, BACKLOG) != 0)
        return close_for_error(fd);
    return fd;
}

int bpsr_socket_accept(int listener) {
    return bpsr_descriptor_own(accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC));
}

int bpsr_socket_watch(int listener) {
    int fd = bpsr_descriptor_own(epoll_create1(EPOLL_CLOEXEC));
    return fd >= 0 && bpsr_socket_watch_too(fd, listener) != 0 ? close_for_error(fd) : fd;
}

int bpsr_socket_watch_too(int watch, int listener) {
    struct epoll_event event = {.events = EPOLLIN};
    return epoll_ctl(watch, EPOLL_CTL_ADD, listener, &event) == 0 ? 0 : -errno;
}

int bpsr_socket_connect(const struct bpsr_address *address, const struct bpsr_address *source) {
    int fd = open_socket(address);
    if (fd < 0)
        return fd;
    /* The port that this end gets may be the one that a listener is about to bind. */
    set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
    if (source != NULL && bind(fd, (const struct sockaddr *)&source->storage, source->length) != 0)
        return close_for_error(fd);
    if (connect(fd, (const struct sockaddr *)&address->storage, address->length) != 0 &&
        errno != EINPROGRESS)
        return close_for_error(fd);
    return fd;
}

int bpsr_socket_connected(int fd) {
    int error;
    if (getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error}) != 0)
        return -errno;
    /* TCP can connect a socket to itself when nothing listens on an ephemeral port. */
    struct bpsr_address local, peer;
    bpsr_socket_local_address(fd, &local);
    bpsr_socket_peer_address(fd, &peer);
    if (error == 0 && local.length == peer.length &&
        memcmp(&local.storage, &peer.storage, local.length) == 0)
        return -ECONNREFUSED;
    return -error;
}

void bpsr_socket_local_address(int fd, struct bpsr_address *address) {
    *address = (struct bpsr_address){.length = sizeof address->storage};
    getsockname(fd, (struct sockaddr *)&address->storage, &address->length);
}

void bpsr_socket_peer_address(int fd, struct bpsr_address *address) {
    *address = (struct bpsr_address){.length = sizeof address->storage};
    getpeername(fd, (struct sockaddr *)&address->storage, &address->length);
}

bool bpsr_socket_is_abstract(int fd) {
    struct bpsr_address local;
    bpsr_socket_local_address(fd, &local);
    return local.storage.ss_family == AF_UNIX;
}

void bpsr_socket_limit_unsent(int fd) {
    set_option(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, UNSENT_BYTES);
}

int bpsr_socket_queued_bytes(int fd) {
    int bytes = 0;
    ioctl(fd, SIOCOUTQ, &bytes);
    return bytes;
}

struct bpsr_socket_account bpsr_socket_account(int fd) {
    struct tcp_info info = {0};
    getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
    return (struct bpsr_socket_account){(int64_t)info.tcpi_min_rtt * 1000,
                                        (int64_t)info.tcpi_bytes_acked,
                                        (int64_t)info.tcpi_busy_time * 1000};
}

void bpsr_attachment_expect(struct bpsr_attachment *attachment, struct msghdr *message) {
    *attachment = (struct bpsr_attachment){0};
    message->msg_control = attachment->bytes;
    /* Without any padding, which might have room for another descriptor. */
    message->msg_controllen = CMSG_LEN(BPSR_MOST_ATTACHED * sizeof(int));
}

void bpsr_attachment_give(struct bpsr_attachment *attachment, struct msghdr *message,
                          const int *fds, int count) {
    bpsr_attachment_expect(attachment, message);
    struct cmsghdr *header = message->msg_control;
    header->cmsg_len = message->msg_controllen = CMSG_LEN(count * sizeof *fds);
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    memcpy(CMSG_DATA(header), fds, count * sizeof *fds);
}

int bpsr_attachment_take(struct msghdr *message, int fds[BPSR_MOST_ATTACHED]) {
    struct cmsghdr *header = message->msg_control;
    if (header == NULL)
        return 0;
    if (header->cmsg_type != SCM_RIGHTS)
        return message->msg_flags & MSG_CTRUNC ? -EMFILE : 0;
    size_t bytes = header->cmsg_len - CMSG_LEN(0);
    memcpy(fds, CMSG_DATA(header), bytes);
    return (int)(bytes / sizeof *fds);
}

void bpsr_socket_end_sending(int fd) {
    shutdown(fd, SHUT_WR);
}

void bpsr_socket_close(int fd) {
    /* A forked child's copy of the descriptor would keep the connection open. */
    shutdown(fd, SHUT_RDWR);
    close(bpsr_descriptor_disown(fd));
}
