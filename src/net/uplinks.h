/* The links that one core has dialled to servers, by number. A notice is sent on all of them, and
 * on each that is added while it stands. On that core, unless noted. */
#ifndef BPSR_NET_UPLINKS_H
#define BPSR_NET_UPLINKS_H

#include "base/map.h"
#include "net/link.h"

struct bpsr_uplink {
    struct bpsr_map_node by_number;
    struct bpsr_list in_set;
    struct bpsr_uplinks *set;
    struct bpsr_mail mail;
    struct bpsr_connection connection;
    void *arriving; /* The handler's: what the body that is arriving goes to. */
    struct bpsr_link link;
};

/* Hears, on core 0, of links that both ends can now send on, and of those that have broken. */
struct bpsr_uplink_watcher {
    void (*welcomed)(struct bpsr_uplink_watcher *watcher, uint32_t number);
    void (*broke)(struct bpsr_uplink_watcher *watcher, uint32_t number,
                  const struct bpsr_fault *fault);
};

struct bpsr_uplinks {
    /* The owner sets these first. The handler's closed must end with bpsr_uplink_closed. */
    struct bpsr_core *core;
    const struct bpsr_link_handler *handler;
    int64_t timeout_ns;
    void (*shrank)(struct bpsr_uplinks *set); /* A link is gone. */

    struct bpsr_uplink_watcher *watcher; /* Core 0's. */
    struct bpsr_map by_number;
    struct bpsr_list all, notices;
    bool is_closing;
};

static inline struct bpsr_uplink *bpsr_uplink_of(struct bpsr_link *link) {
    return BPSR_CONTAINER(link, struct bpsr_uplink, link);
}

/* Any one thread. The second needs all links to be gone. */
void bpsr_uplinks_init(struct bpsr_uplinks *set);
void bpsr_uplinks_destroy(struct bpsr_uplinks *set);

/* These three are called on core 0, and act by mail. They are false without the memory. The first
 * takes over the connection, and the second ends a link with a goodbye. */
bool bpsr_uplinks_add(struct bpsr_uplinks *set, uint32_t number,
                      const struct bpsr_connection *connection,
                      struct bpsr_uplink_watcher *watcher);
bool bpsr_uplinks_drop(struct bpsr_uplinks *set, uint32_t number);
bool bpsr_uplinks_post(struct bpsr_uplinks *set, const struct bpsr_frame *notice);

/* NULL if there is none. */
struct bpsr_uplink *bpsr_uplinks_find(const struct bpsr_uplinks *set, uint32_t number);

/* GONE and JOINED stand; JOIN_ENDED takes its JOINED back. Without the memory, the links break. */
void bpsr_uplinks_notify(struct bpsr_uplinks *set, const struct bpsr_frame *notice);

/* Ends every link, also those still to come, with a goodbye or at once. May be called again. */
void bpsr_uplinks_close(struct bpsr_uplinks *set, bool goodbye);

static inline bool bpsr_uplinks_are_gone(const struct bpsr_uplinks *set) {
    return bpsr_list_empty(&set->all);
}

/* For the handler. The first is false for a frame that is not about the link itself. */
bool bpsr_uplink_act_on(struct bpsr_uplink *uplink, const struct bpsr_frame *frame);
void bpsr_uplink_closed(struct bpsr_uplink *uplink);

#endif
