/* Sockets' addresses, and the calls that make, connect and close them. Each host has an IPv4
 * address for each card, its loopback and its abstract names. No name resolves. */
#include "stream.h"

#include <arpa/inet.h>
#include <errno.h>
#include <netdb.h>

#include "reactor/cards.h"

enum {
    FIRST_HOST_ADDRESS = 0x0a000001,
    CARD_STEP = 0x10000, /* Each card is on a subnet of its own. */
    MOST_HOSTS = 1024,
    FIRST_EPHEMERAL_PORT = 32768,
    EPHEMERAL_PORTS = 28000,
};

static struct {
    struct bpsr_list listeners, dialers;
    uint32_t ports_given[MOST_HOSTS];
    int64_t cut_until_ns[MOST_HOSTS];
    bool has_firewall[MOST_HOSTS];
} network;

void network_begin(void) {
    memset(&network, 0, sizeof network);
    bpsr_list_init(&network.listeners);
    bpsr_list_init(&network.dialers);
}

/* ---- Addresses ---- */

struct sim_host_address sim_host_address(int host) {
    struct sim_host_address address;
    inet_ntop(AF_INET, &(struct in_addr){htonl(FIRST_HOST_ADDRESS + host)}, address.text,
              sizeof address.text);
    return address;
}

static struct sockaddr_in inet_of(const struct sim_socket *socket) {
    struct sockaddr_in inet;
    memcpy(&inet, &socket->address.storage, sizeof inet);
    return inet;
}

static uint32_t ip_of(const struct sim_socket *socket) {
    return ntohl(inet_of(socket).sin_addr.s_addr);
}

static bool is_loopback(uint32_t ip) {
    return ip >> 24 == 127;
}

/* Negative for none. */
static int host_of(uint32_t ip) {
    uint32_t offset = ip - FIRST_HOST_ADDRESS;
    bool exists = offset % CARD_STEP < MOST_HOSTS &&
                  offset / CARD_STEP <= (uint32_t)world.weather.further_cards;
    return exists ? (int)(offset % CARD_STEP) : -1;
}

static struct bpsr_ip mapped(uint32_t ip) {
    return bpsr_ip_of((struct sockaddr *)&(struct sockaddr_in){AF_INET, 0, {htonl(ip)}, {0}});
}

void bpsr_cards_find(struct bpsr_cards *cards, const struct bpsr_address *address,
                     const char *names) {
    (void)names;
    uint32_t first = FIRST_HOST_ADDRESS + sim_current_process()->host;
    bool is_first = bpsr_ip_equal(bpsr_ip_of((struct sockaddr *)&address->storage), mapped(first));
    cards->count = is_first ? 1 + world.weather.further_cards : 0;
    for (uint32_t i = 0; i < cards->count; i++)
        cards->cards[i] = (struct bpsr_card){mapped(first + i * CARD_STEP), mapped(-CARD_STEP)};
}

int bpsr_socket_queued_bytes(int fd) {
    const struct sim_socket *socket = file_find(fd, &socket_type);
    return (int)socket->peer->unread_bytes;
}

static void set_address(struct sim_socket *socket, const void *address, socklen_t length) {
    memcpy(&socket->address.storage, address, socket->address.length = length);
}

static void set_ephemeral_address(struct sim_socket *socket, uint32_t ip) {
    uint32_t port = FIRST_EPHEMERAL_PORT + network.ports_given[socket->host]++ % EPHEMERAL_PORTS;
    struct sockaddr_in inet = {AF_INET, htons((uint16_t)port), {htonl(ip)}, {0}};
    set_address(socket, &inet, sizeof inet);
}

static bool addresses_meet(const struct sim_socket *a, const struct sim_socket *b) {
    if (a->host != b->host || socket_is_unix(a) != socket_is_unix(b))
        return false;
    if (socket_is_unix(a))
        return a->address.length == b->address.length &&
               memcmp(&a->address.storage, &b->address.storage, a->address.length) == 0;
    return inet_of(a).sin_port == inet_of(b).sin_port &&
           (ip_of(a) == ip_of(b) || ip_of(a) == INADDR_ANY || ip_of(b) == INADDR_ANY);
}

static struct sim_socket *find_listener(const struct sim_socket *like) {
    BPSR_LIST_EACH (node, &network.listeners) {
        struct sim_socket *listener = BPSR_CONTAINER(node, struct sim_socket, in_network);
        if (addresses_meet(listener, like))
            return listener;
    }
    return NULL;
}

static int give_address(const struct sim_socket *socket, void *address, socklen_t *length) {
    memcpy(address, &socket->address.storage, bpsr_min(*length, socket->address.length));
    *length = socket->address.length;
    return 0;
}

LIBC(int, getsockname, (int fd, struct sockaddr *address, socklen_t *length)) {
    return give_address(file_find(fd, &socket_type), address, length);
}

LIBC(int, getpeername, (int fd, struct sockaddr *address, socklen_t *length)) {
    const struct sim_socket *socket = file_find(fd, &socket_type);
    return socket->state != SOCKET_CONNECTED || (socket->was_reset && !socket_is_unix(socket))
               ? refuse_with(ENOTCONN)
               : give_address(socket->peer, address, length);
}

/* The engine resolves a name through a pair of sockets, so this keeps it from asking the real
 * network, and the next stand-in makes sure. */
LIBC(int, socketpair, (int family, int type, int protocol, int ends[2])) {
    (void)family;
    (void)type;
    (void)protocol;
    ends[0] = ends[1] = -1;
    return refuse_with(EOPNOTSUPP);
}

LIBC(int, getaddrinfo,
     (const char *host, const char *service, const struct addrinfo *hints,
      struct addrinfo **found)) {
    struct addrinfo numeric = *hints;
    numeric.ai_flags |= AI_NUMERICHOST;
    return getaddrinfo(host, service, &numeric, found);
}

/* ---- A socket's life ---- */

static bool is_ready(const struct sim_file *file, bool for_writing) {
    const struct sim_socket *socket = (const struct sim_socket *)file;
    if (socket->state == SOCKET_LISTENING)
        return !bpsr_list_empty(&socket->backlog);
    if (socket->was_reset || socket->state != SOCKET_CONNECTED)
        return socket->was_reset || socket->state != SOCKET_CONNECTING;
    return for_writing ? socket->peer->unread_bytes < world.weather.buffer_bytes
                       : socket->receiving_ended || !bpsr_list_empty(&socket->arrived);
}

static void close_socket(struct sim_file *file) {
    struct sim_socket *socket = (struct sim_socket *)file;
    if (socket->state == SOCKET_LISTENING) {
        for (struct bpsr_list *node; (node = bpsr_list_pop(&socket->backlog)) != NULL;) {
            struct sim_socket *unaccepted = BPSR_CONTAINER(node, struct sim_socket, backlog);
            stream_signal(unaccepted, PACKET_RESET);
            stream_close(unaccepted);
        }
    }
    if (socket->shares_with != NULL)
        file_release(&socket->shares_with->file);
    bpsr_list_remove(&socket->in_network);
    stream_close(socket);
}

const struct sim_file_type socket_type = {"socket", is_ready, close_socket};

static struct sim_socket *new_socket(int family, int host) {
    struct sim_socket *socket = file_new(&socket_type, sizeof *socket);
    socket->host = host;
    socket->address.storage.ss_family = (sa_family_t)family;
    socket->address.length = family == AF_UNIX ? sizeof(sa_family_t) : sizeof(struct sockaddr_in);
    bpsr_list_init(&socket->in_network);
    bpsr_list_init(&socket->backlog);
    bpsr_list_init(&socket->in_flight);
    bpsr_list_init(&socket->arrived);
    return socket;
}

LIBC(int, socket, (int family, int type, int protocol)) {
    (void)type;
    (void)protocol;
    if (family != AF_INET && family != AF_UNIX)
        return refuse_with(EAFNOSUPPORT);
    struct sim_socket *socket = new_socket(family, sim_current_process()->host);
    socket->process = sim_current_process();
    return file_install(&socket->file);
}

LIBC(int, bind, (int fd, const struct sockaddr *address, socklen_t length)) {
    struct sim_socket *socket = file_find(fd, &socket_type);
    set_address(socket, address, length);
    if (!socket_is_unix(socket)) {
        uint32_t ip = ip_of(socket);
        if (ip != INADDR_ANY && !is_loopback(ip) && host_of(ip) != socket->host)
            return refuse_with(EADDRNOTAVAIL);
        if (inet_of(socket).sin_port == 0)
            set_ephemeral_address(socket, ip);
    }
    return find_listener(socket) != NULL ? refuse_with(EADDRINUSE) : 0;
}

LIBC(int, listen, (int fd, int backlog)) {
    (void)backlog;
    struct sim_socket *socket = file_find(fd, &socket_type);
    socket->state = SOCKET_LISTENING;
    bpsr_list_append(&network.listeners, &socket->in_network);
    return 0;
}

void socket_share_backlog(int fd, int with) {
    struct sim_socket *socket = file_find(fd, &socket_type);
    socket->shares_with = file_find(with, &socket_type);
    socket->shares_with->file.references++;
}

void socket_meet_listener(struct sim_socket *socket) {
    bool is_barred = network.has_firewall[socket->host] && socket->peer->host != socket->host &&
                     ntohs(inet_of(socket).sin_port) >= FIRST_EPHEMERAL_PORT;
    struct sim_socket *listener = is_barred ? NULL : find_listener(socket);
    socket->state = listener != NULL ? SOCKET_CONNECTED : SOCKET_CLOSED;
    stream_signal(socket, listener != NULL ? PACKET_ACCEPT : PACKET_RESET);
    if (listener == NULL)
        return;
    listener = listener->shares_with != NULL ? listener->shares_with : listener;
    socket->process = listener->process;
    bpsr_list_append(&listener->backlog, &socket->backlog);
    file_notify(&listener->file);
}

LIBC(int, connect, (int fd, const struct sockaddr *address, socklen_t length)) {
    struct sim_socket *socket = file_find(fd, &socket_type);
    struct sim_socket *peer = new_socket(address->sa_family, socket->host);
    set_address(peer, address, length);
    if (!socket_is_unix(socket) && is_loopback(ip_of(peer))) {
        set_ephemeral_address(socket, INADDR_LOOPBACK);
    } else if (!socket_is_unix(socket)) {
        if (host_of(ip_of(peer)) < 0)
            return refuse_with(ENETUNREACH);
        peer->host = host_of(ip_of(peer));
        set_ephemeral_address(socket, FIRST_HOST_ADDRESS + socket->host);
    }
    socket->peer = peer;
    peer->peer = socket;
    socket->state = SOCKET_CONNECTING;
    bpsr_list_append(&network.dialers, &socket->in_network);
    stream_signal(socket, PACKET_CONNECT);
    if (!socket_is_unix(socket))
        return refuse_with(EINPROGRESS);
    return socket->was_reset ? refuse_with(ECONNREFUSED) : 0;
}

LIBC(int, accept4, (int fd, struct sockaddr *address, socklen_t *length, int flags)) {
    (void)flags;
    struct sim_socket *listener = file_find(fd, &socket_type);
    if (bpsr_list_empty(&listener->backlog))
        return refuse_with(EAGAIN);
    struct sim_socket *socket = BPSR_CONTAINER(listener->backlog.next, struct sim_socket, backlog);
    /* Without a descriptor for it, the connection goes on waiting. */
    socket->file.references++;
    int accepted = file_install(&socket->file);
    if (accepted < 0)
        return accepted;
    sim_current_process()->accepted++;
    socket->file.references--;
    bpsr_list_remove(&socket->backlog);
    if (address != NULL)
        give_address(socket->peer, address, length);
    return accepted;
}

LIBC(int, shutdown, (int fd, int how)) {
    struct sim_socket *socket = file_find(fd, NULL);
    if (socket->file.type != &socket_type)
        return refuse_with(ENOTSOCK);
    if (how != SHUT_RD)
        stream_end_sending(socket);
    return 0;
}

LIBC(int, setsockopt, (int fd, int level, int name, const void *value, socklen_t length)) {
    (void)level;
    (void)name;
    (void)value;
    (void)length;
    file_find(fd, &socket_type);
    return 0;
}

LIBC(int, getsockopt, (int fd, int level, int name, void *value, socklen_t *length)) {
    struct sim_socket *socket = file_find(fd, &socket_type);
    if (level != SOL_SOCKET || name != SO_ERROR)
        return refuse_with(ENOPROTOOPT);
    memcpy(value, &socket->error, *length = sizeof socket->error);
    socket->error = 0;
    return 0;
}

/* ---- Faults ---- */

int64_t socket_cut_until_ns(const struct sim_socket *socket) {
    if (socket->host == socket->peer->host)
        return 0;
    return bpsr_max(socket->cut_until_ns, bpsr_max(network.cut_until_ns[socket->host],
                                                   network.cut_until_ns[socket->peer->host]));
}

/* Either end of one. */
static struct sim_socket *pick_connection(void) {
    struct sim_socket *picked = NULL;
    int seen = 0;
    BPSR_LIST_EACH (node, &network.dialers) {
        struct sim_socket *socket = BPSR_CONTAINER(node, struct sim_socket, in_network);
        if (socket->state == SOCKET_CONNECTED && socket->host != socket->peer->host &&
            dice_one_in(&world.dice, ++seen))
            picked = socket;
    }
    if (picked == NULL)
        return NULL;
    sim_say("the victim is a connection from %s to %s", picked->process->name,
            picked->peer->process->name);
    return dice_one_in(&world.dice, 2) ? picked : picked->peer;
}

bool sim_reset_connection(void) {
    struct sim_socket *socket = pick_connection();
    if (socket != NULL)
        stream_reset(socket);
    return socket != NULL;
}

bool sim_damage_connection(void) {
    struct sim_socket *socket = pick_connection();
    if (socket != NULL)
        socket->damages_next = true;
    return socket != NULL;
}

bool sim_cut_connection(int64_t until_ns) {
    struct sim_socket *socket = pick_connection();
    if (socket == NULL)
        return false;
    socket->cut_until_ns = bpsr_max(socket->cut_until_ns, until_ns);
    /* The other half of the time, it works in one direction. */
    if (dice_one_in(&world.dice, 2))
        socket->peer->cut_until_ns = bpsr_max(socket->peer->cut_until_ns, until_ns);
    return true;
}

void sim_cut_host(int host, int64_t until_ns) {
    network.cut_until_ns[host] = bpsr_max(network.cut_until_ns[host], until_ns);
}

void sim_raise_firewall(int host) {
    network.has_firewall[host] = true;
}
