/* A socket's state. socket.c names and connects sockets, and stream.c moves their bytes. */
#ifndef BPSR_T_SIM_KERNEL_STREAM_H
#define BPSR_T_SIM_KERNEL_STREAM_H

#include "internal.h"
#include "net/wire.h"
#include "reactor/socket.h"

enum packet_kind {
    PACKET_CONNECT,
    PACKET_ACCEPT,
    PACKET_DATA,
    PACKET_END,
    PACKET_RESET,
};

/* Lasts until the end of the run, so its peer may always point to it. */
struct sim_socket {
    struct sim_file file;
    struct bpsr_list in_network;
    enum {
        SOCKET_FRESH,
        SOCKET_LISTENING,
        SOCKET_CONNECTING,
        SOCKET_CONNECTED,
        SOCKET_CLOSED,
    } state;
    int host;
    struct bpsr_address address;
    struct sim_socket *shares_with; /* The listener in whose backlog its connections wait. */
    struct sim_socket *peer;
    const struct sim_process *process; /* Its last user, for the trace. */
    struct bpsr_list backlog;          /* A listener's head, or an accepted socket's node. */

    struct bpsr_list in_flight, arrived; /* Packets towards this socket. */
    struct sim_event arrival;
    int64_t last_arrival_ns, cut_until_ns;
    int64_t unread_bytes; /* In both lists. */
    bool sending_ended, receiving_ended, was_reset, damages_next;
    int error; /* Reported once. */

    /* How far the trace has got in what it sends. */
    bool has_greeted;
    size_t bytes_to_skip, header_bytes;
    struct bpsr_frame header;
};

extern const struct sim_file_type socket_type;

static inline bool socket_is_unix(const struct sim_socket *socket) {
    return socket->address.storage.ss_family == AF_UNIX;
}

/* Sends a packet without data to the socket's peer. */
void stream_signal(struct sim_socket *from, enum packet_kind kind);
void stream_end_sending(struct sim_socket *socket);
void stream_close(struct sim_socket *socket);

/* As if a router had sent both ends a reset. */
void stream_reset(struct sim_socket *socket);

/* For stream.c: a dial has reached the host of the socket that would be accepted. */
void socket_meet_listener(struct sim_socket *socket);

/* Nothing passes between the socket and its peer before this time. */
int64_t socket_cut_until_ns(const struct sim_socket *socket);

#endif
