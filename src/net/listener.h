/* A port that hands over only connections that have passed the handshake. On one core. */
#ifndef BPSR_NET_LISTENER_H
#define BPSR_NET_LISTENER_H

#include "net/endpoint.h"
#include "net/handshake.h"
#include "reactor/cards.h"

struct bpsr_listener {
    /* The owner sets these first. */
    struct bpsr_core *core;
    const struct bpsr_log *log;
    /* Takes over the connection. */
    void (*accepted)(struct bpsr_listener *listener, const struct bpsr_connection *connection);
    void (*closed)(struct bpsr_listener *listener);
    /* May be NULL. A peer can't be accepted for a shortage that no stranger has caused. */
    void (*starved)(struct bpsr_listener *listener, const struct bpsr_fault *fault);
    /* May be NULL. Whether to accept a job's lanes, whatever job the credentials name. */
    bool (*knows_job)(struct bpsr_listener *listener, struct bpsr_id job);

    uint16_t port; /* The one that was bound. */
    bool bound, closing;
    bool is_public;   /* Other machines may reach it. */
    bool expects_few; /* The owner sets it once the job runs, to spare its descriptors. */
    const struct bpsr_credentials *credentials;
    bool offers_cards;
    int fds[BPSR_MOST_CARDS];
    uint32_t fd_count, turn;
    struct bpsr_io io;
    uint64_t drops_logged;
    uint32_t refusals; /* Of nodes, for their settings. The owner may zero it. */
    char last_refusal[192];
    struct bpsr_timer pause;
    struct bpsr_task settle;
    struct bpsr_list greeters;
    uint32_t greeter_count;
};

/* Binds the endpoint if it is loopback, abstract or an address of this machine, and otherwise
 * every address. An empty host means every address, and port 0 a free one. Returns a listening
 * descriptor or -errno. log may be NULL. */
int bpsr_listen_at(const struct bpsr_endpoint *endpoint, const struct bpsr_log *log);

/* Binds likewise. remedy ends the sentence if the port is taken. */
int bpsr_listener_bind(struct bpsr_listener *listener, const struct bpsr_endpoint *endpoint,
                       const char *remedy, struct bpsr_fault *fault);

/* Also binds its port on the cards that go with the address that it has; see bpsr_cards_find. */
void bpsr_listener_bind_cards(struct bpsr_listener *listener, const char *names);

/* Until this call, connections wait in the kernel. credentials must outlive the listener. */
void bpsr_listener_accept(struct bpsr_listener *listener,
                          const struct bpsr_credentials *credentials);

/* Logs a warning if it is public and, for BPSR_OPEN, has no token. */
void bpsr_listener_warn_if_open(const struct bpsr_listener *listener);

/* Counts, and perhaps logs, a connection that the owner dropped after its handshake. */
void bpsr_listener_count_drop(struct bpsr_listener *listener, int status, const char *host,
                              const char *reason);

/* Appends how many nodes it has refused, and why it refused the last, if there were any. */
void bpsr_listener_append_refusals(const struct bpsr_listener *listener, struct bpsr_fault *fault);

/* closed runs once, later, even if the listener was never bound. May be called again. */
void bpsr_listener_close(struct bpsr_listener *listener);

#endif
