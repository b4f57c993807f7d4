/* The system calls on sockets other than moving bytes, so that protocol code makes none.
 * None blocks. Descriptors are non-blocking and close on exec. Failures are -errno. */
#ifndef BPSR_REACTOR_SOCKET_H
#define BPSR_REACTOR_SOCKET_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/socket.h>

struct bpsr_address {
    struct sockaddr_storage storage;
    socklen_t length;
};

/* host is a numeric IPv4 or IPv6 address, or "@name" for an abstract socket. False otherwise. */
bool bpsr_address_parse(struct bpsr_address *address, const char *host, uint16_t port);

/* The host in the form that bpsr_address_parse takes; "this machine" for an abstract socket. */
void bpsr_address_host(const struct bpsr_address *address, char *host, size_t capacity);
uint16_t bpsr_address_port(const struct bpsr_address *address);
bool bpsr_address_is_loopback(const struct bpsr_address *address);

/* An address of the first interface in a list of names, in the family of like if it has one. False
 * if any has no address, with the interfaces that do have one listed in others. */
bool bpsr_address_of_interface(struct bpsr_address *address, const char *names,
                               const struct bpsr_address *like, char *others, size_t capacity);

/* "::" listens on IPv4 too. */
int bpsr_socket_listen(const struct bpsr_address *address);
int bpsr_socket_accept(int listener);

/* A descriptor that is readable when listener is. A request on the listener itself would keep its
 * port taken until the kernel had torn down a dead process's ring, and so fail a prompt restart. */
int bpsr_socket_watch(int listener);
int bpsr_socket_watch_too(int watch, int listener);

/* Once the descriptor is writable, bpsr_socket_connected gives the outcome. source may be NULL. */
int bpsr_socket_connect(const struct bpsr_address *address, const struct bpsr_address *source);
int bpsr_socket_connected(int fd);

void bpsr_socket_local_address(int fd, struct bpsr_address *address);
void bpsr_socket_peer_address(int fd, struct bpsr_address *address);

bool bpsr_socket_is_abstract(int fd);

/* For a socket that carries tensors. */
void bpsr_socket_limit_unsent(int fd);

/* What it has been given and the peer has not acknowledged. */
int bpsr_socket_queued_bytes(int fd);

/* All 0 if the kernel keeps no account. */
struct bpsr_socket_account {
    int64_t round_trip_ns; /* The shortest. */
    int64_t acknowledged_bytes;
    int64_t busy_ns; /* For which it had others. It is counted in the kernel's ticks. */
};

struct bpsr_socket_account bpsr_socket_account(int fd);

enum {
    BPSR_MOST_ATTACHED = 2
};

/* Room for descriptors to travel with a message on an abstract socket. */
struct bpsr_attachment {
    _Alignas(struct cmsghdr) char bytes[CMSG_SPACE(BPSR_MOST_ATTACHED * sizeof(int))];
};

void bpsr_attachment_give(struct bpsr_attachment *attachment, struct msghdr *message,
                          const int *fds, int count);
void bpsr_attachment_expect(struct bpsr_attachment *attachment, struct msghdr *message);

/* How many descriptors came with a message, or -EMFILE if there was room for none. */
int bpsr_attachment_take(struct msghdr *message, int fds[BPSR_MOST_ATTACHED]);

void bpsr_socket_end_sending(int fd);
void bpsr_socket_close(int fd);

enum {
    BPSR_LOOKUP_ADDRESSES = 8
};

struct bpsr_lookup {
    uint32_t count;
    char error[128]; /* When count is 0. */
    struct bpsr_address addresses[BPSR_LOOKUP_ADDRESSES];
};

/* Resolves a name on a thread of its own, since that may block. Returns a descriptor from which
 * one receive gives a bpsr_lookup. Closing it abandons the lookup. */
int bpsr_socket_look_up(const char *host, uint16_t port);

#endif
