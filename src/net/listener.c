#include "net/listener.h"

#include <errno.h>

#include "reactor/owner.h"
#include "reactor/socket.h"

enum {
    ACCEPTS_PER_TURN = 64,
    MOST_GREETERS = 4096,
    FEW_GREETERS = 64,
    DROPS_LOGGED = 10,
};

#define PAUSE_NS (100 * BPSR_MILLISECOND)

/* A connection that hasn't finished its handshake. */
struct greeter {
    struct bpsr_list node;
    struct bpsr_listener *listener;
    struct bpsr_timer deadline;
    char host[64];
    bool is_on_loopback;
    struct bpsr_handshake handshake;
};

static int listen_on(const char *host, uint16_t port) {
    struct bpsr_address address;
    return bpsr_address_parse(&address, host, port) ? bpsr_socket_listen(&address) : -EADDRNOTAVAIL;
}

int bpsr_listen_at(const struct bpsr_endpoint *endpoint, const struct bpsr_log *log) {
    struct bpsr_address address;
    bool numeric = bpsr_address_parse(&address, endpoint->host, 0);
    int fd = listen_on(endpoint->host, endpoint->port);
    if (bpsr_endpoint_is_loopback(endpoint)) {
        if (!numeric)
            fd = listen_on(strncmp(endpoint->host, "ip6", 3) == 0 ? "::1" : "127.0.0.1",
                           endpoint->port);
    } else if (fd == -EADDRNOTAVAIL) {
        fd = listen_on("::", endpoint->port);
        if (fd == -EAFNOSUPPORT || fd == -EADDRNOTAVAIL)
            fd = listen_on("0.0.0.0", endpoint->port);
        if (fd >= 0 && numeric && log != NULL)
            bpsr_log(log, BPSR_LOG_NOTICE,
                     "%s is not an address of this machine, so it listens on all of its own",
                     endpoint->host);
    }
    return fd;
}

int bpsr_listener_bind(struct bpsr_listener *listener, const struct bpsr_endpoint *endpoint,
                       const char *remedy, struct bpsr_fault *fault) {
    int fd = bpsr_listen_at(endpoint, listener->log);
    int signal_fd = fd >= 0 ? bpsr_socket_watch(fd) : fd;
    if (fd >= 0 && signal_fd < 0)
        bpsr_socket_close(fd);
    if (signal_fd < 0 && bpsr_shortage_text(-signal_fd) != NULL)
        remedy = bpsr_shortage_text(-signal_fd);
    if (signal_fd < 0)
        return bpsr_fail(fault, BPSR_ERR_RESOURCE, "can't listen on %s: %s; %s",
                         bpsr_endpoint_text(endpoint).text, bpsr_errno_text(-signal_fd), remedy);
    struct bpsr_address address;
    bpsr_socket_local_address(fd, &address);
    listener->port = bpsr_address_port(&address);
    listener->bound = true;
    listener->is_public =
        !bpsr_endpoint_is_loopback(endpoint) && !bpsr_endpoint_is_abstract(endpoint);
    listener->fds[0] = fd;
    listener->fd_count = 1;
    listener->io = (struct bpsr_io){.kind = BPSR_IO_READABLE, .fd = signal_fd};
    bpsr_list_init(&listener->greeters);
    return 0;
}

void bpsr_listener_bind_cards(struct bpsr_listener *listener, const char *names) {
    struct bpsr_address address;
    struct bpsr_cards cards;
    bpsr_socket_local_address(listener->fds[0], &address);
    bpsr_cards_find(&cards, &address, names);
    listener->offers_cards = true;
    for (uint32_t i = 1; i < cards.count; i++) {
        int fd = listen_on(bpsr_ip_text(&cards.cards[i].ip).text, listener->port);
        if (fd >= 0 && bpsr_socket_watch_too(listener->io.fd, fd) == 0) {
            listener->fds[listener->fd_count++] = fd;
            continue;
        }
        /* Whoever has that port is not to be dialled. */
        listener->offers_cards = false;
        bpsr_log(listener->log, BPSR_LOG_NOTICE,
                 "can't listen on %s too, so links keep to one card",
                 bpsr_ip_text(&cards.cards[i].ip).text);
        if (fd >= 0)
            bpsr_socket_close(fd);
    }
}

static struct bpsr_endpoint_text name_port(const struct bpsr_listener *listener) {
    struct bpsr_endpoint endpoint = {.port = listener->port};
    struct bpsr_address address;
    bpsr_socket_local_address(listener->fds[0], &address);
    bpsr_address_host(&address, endpoint.host, sizeof endpoint.host);
    if (listener->port == 0)
        return (struct bpsr_endpoint_text){"a Unix socket"};
    return bpsr_endpoint_text(&endpoint);
}

void bpsr_listener_warn_if_open(const struct bpsr_listener *listener) {
    if (listener->is_public && !listener->credentials->has_token)
        bpsr_log(listener->log, BPSR_LOG_WARNING,
                 "BPSR_OPEN is set, so anyone who can reach %s can join the job or fail it",
                 name_port(listener).text);
}

static void settle(struct bpsr_task *task) {
    struct bpsr_listener *listener = BPSR_CONTAINER(task, struct bpsr_listener, settle);
    if (bpsr_io_busy(&listener->io) || listener->greeter_count > 0)
        return;
    if (listener->bound) {
        bpsr_io_release(listener->core, &listener->io);
        bpsr_socket_close(listener->io.fd);
        for (uint32_t i = 0; i < listener->fd_count; i++)
            bpsr_socket_close(listener->fds[i]);
    }
    listener->closed(listener);
}

/* A peer that merely hangs up is a health probe, or a dial that was given up. Only the first few
 * of the rest are logged, or a port scan would fill the disk. */
void bpsr_listener_count_drop(struct bpsr_listener *listener, int status, const char *host,
                              const char *reason) {
    listener->core->counters.connections_dropped++;
    bool warn = status != BPSR_ERR_PEER && listener->drops_logged++ < DROPS_LOGGED;
    bpsr_log(listener->log, warn ? BPSR_LOG_WARNING : BPSR_LOG_DEBUG,
             "dropped a connection from %s to %s: %s%s", host, name_port(listener).text, reason,
             warn && listener->drops_logged == DROPS_LOGGED ? " (more will not be logged)" : "");
}

static void note_failed_accept(struct bpsr_listener *listener, int error) {
    const char *shortage = bpsr_shortage_text(error);
    /* Greeters may be strangers, who will soon have to give back what they hold. */
    if (shortage != NULL && listener->greeter_count > 0)
        return;
    if (shortage != NULL && listener->starved != NULL && !listener->expects_few) {
        struct bpsr_fault fault = *bpsr_shortage(error);
        bpsr_fault_reword(&fault, "can't accept a connection: %s", shortage);
        listener->starved(listener, &fault);
        return;
    }
    bpsr_listener_count_drop(listener, BPSR_ERR_RESOURCE, "a peer",
                             shortage != NULL ? shortage : bpsr_errno_text(error));
}

static void note_failed_handshake(const struct greeter *greeter) {
    const struct bpsr_handshake *handshake = &greeter->handshake;
    struct bpsr_listener *listener = greeter->listener;
    enum bpsr_refusal refusal = handshake->refusal;
    /* That is how a node on this machine learns that the job has a token. It comes again. */
    if (refusal == BPSR_REFUSAL_THEY_LACK_TOKEN && greeter->is_on_loopback)
        return;
    bool is_unknown = refusal == BPSR_REFUSAL_UNKNOWN_USER;
    if (is_unknown && bpsr_socket_is_ours(handshake->connection.fd) == -EMFILE) {
        note_failed_accept(listener, EMFILE);
        return;
    }
    char reason[BPSR_FAULT_BYTES];
    bpsr_text_copy(reason, sizeof reason,
                   refusal != BPSR_REFUSAL_NONE ? bpsr_refusal_text(refusal)
                                                : handshake->fault.text);
    if (handshake->fault.status == BPSR_ERR_CONFIG && !handshake->is_stranger && !is_unknown &&
        !listener->expects_few) {
        listener->refusals++;
        bpsr_text_format(listener->last_refusal, sizeof listener->last_refusal, "%s, because %s",
                         greeter->host, reason);
    }
    bpsr_credentials_advise(listener->credentials, refusal, false, reason, sizeof reason);
    bpsr_listener_count_drop(listener, is_unknown ? BPSR_ERR_PEER : handshake->fault.status,
                             greeter->host, reason);
}

void bpsr_listener_append_refusals(const struct bpsr_listener *listener, struct bpsr_fault *fault) {
    if (listener->refusals > 0)
        bpsr_text_append(fault->text, sizeof fault->text,
                         "; the scheduler refused %u connection%s, the last from %s",
                         listener->refusals, bpsr_plural(listener->refusals),
                         listener->last_refusal);
}

static void greeted(struct bpsr_handshake *handshake) {
    struct greeter *greeter = BPSR_CONTAINER(handshake, struct greeter, handshake);
    struct bpsr_listener *listener = greeter->listener;
    bpsr_timer_stop(listener->core, &greeter->deadline);
    bpsr_list_remove(&greeter->node);
    listener->greeter_count--;
    if (listener->closing) {
        bpsr_socket_close(handshake->connection.fd);
        bpsr_task_schedule(listener->core, &listener->settle, settle);
    } else if (handshake->fault.status != 0) {
        note_failed_handshake(greeter);
        bpsr_socket_close(handshake->connection.fd);
    } else if (bpsr_id_equal(handshake->connection.job, BPSR_CHECK_JOB)) {
        bpsr_socket_close(handshake->connection.fd);
    } else {
        handshake->connection.offers_cards = listener->offers_cards;
        listener->accepted(listener, &handshake->connection);
    }
    bpsr_pool_put(&listener->core->pool, greeter, sizeof *greeter);
}

static void greeter_late(struct bpsr_timer *timer) {
    bpsr_handshake_abort(&BPSR_CONTAINER(timer, struct greeter, deadline)->handshake,
                         BPSR_CAUSE_SILENT, "it didn't finish the handshake in time");
}

static bool knows_job(const struct bpsr_handshake *handshake, struct bpsr_id job) {
    struct bpsr_listener *listener = BPSR_CONTAINER(handshake, struct greeter, handshake)->listener;
    return listener->knows_job(listener, job);
}

static int accept_one(struct bpsr_listener *listener) {
    struct greeter *greeter = bpsr_pool_get(&listener->core->pool, sizeof *greeter);
    if (greeter == NULL)
        return -ENOMEM;
    int fd = -EAGAIN;
    for (uint32_t i = 0; i < listener->fd_count && fd == -EAGAIN; i++) {
        int port = listener->fds[listener->turn++ % listener->fd_count];
        fd = bpsr_credentials_may_load(listener->credentials) ? bpsr_socket_accept_sparing_one(port)
                                                              : bpsr_socket_accept(port);
    }
    if (fd < 0) {
        bpsr_pool_put(&listener->core->pool, greeter, sizeof *greeter);
        return fd;
    }
    *greeter = (struct greeter){.listener = listener};
    struct bpsr_address peer;
    bpsr_socket_peer_address(fd, &peer);
    bpsr_address_host(&peer, greeter->host, sizeof greeter->host);
    greeter->is_on_loopback = bpsr_address_is_loopback(&peer);
    bpsr_list_append(&listener->greeters, &greeter->node);
    listener->greeter_count++;
    bpsr_timer_start(listener->core, &greeter->deadline,
                     bpsr_handshake_timeout_ns(listener->credentials), greeter_late);
    bpsr_handshake_start(&greeter->handshake, listener->core, fd, listener->credentials, NULL,
                         greeted);
    if (listener->knows_job != NULL)
        greeter->handshake.knows_job = knows_job;
    return 0;
}

static void resume(struct bpsr_timer *timer) {
    struct bpsr_listener *listener = BPSR_CONTAINER(timer, struct bpsr_listener, pause);
    bpsr_io_submit(listener->core, &listener->io);
}

static void readable(struct bpsr_io *io, int result) {
    struct bpsr_listener *listener = BPSR_CONTAINER(io, struct bpsr_listener, io);
    if (listener->closing) {
        bpsr_task_schedule(listener->core, &listener->settle, settle);
        return;
    }
    uint32_t most = listener->expects_few ? FEW_GREETERS : MOST_GREETERS;
    for (int i = 0; i < ACCEPTS_PER_TURN && result >= 0; i++)
        result = listener->greeter_count < most ? accept_one(listener) : -EBUSY;
    if (result >= 0 || result == -EAGAIN || result == -ECONNABORTED) {
        bpsr_io_submit(listener->core, io);
        return;
    }
    /* The port stays readable, so trying again at once would spin. */
    bpsr_timer_start(listener->core, &listener->pause, PAUSE_NS, resume);
    if (result != -EBUSY)
        note_failed_accept(listener, -result);
}

void bpsr_listener_accept(struct bpsr_listener *listener,
                          const struct bpsr_credentials *credentials) {
    listener->credentials = credentials;
    listener->io.done = readable;
    bpsr_io_submit(listener->core, &listener->io);
}

void bpsr_listener_close(struct bpsr_listener *listener) {
    if (listener->closing)
        return;
    listener->closing = true;
    bpsr_task_schedule(listener->core, &listener->settle, settle);
    if (!listener->bound)
        return;
    bpsr_timer_stop(listener->core, &listener->pause);
    bpsr_io_cancel(listener->core, &listener->io);
    BPSR_LIST_EACH (node, &listener->greeters) {
        bpsr_handshake_abort(&BPSR_CONTAINER(node, struct greeter, node)->handshake,
                             BPSR_CAUSE_NONE, "the listener closed");
    }
}
