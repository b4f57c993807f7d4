/* The links that one core has dialled to servers, by number. A notice is sent on all of them, and
 * on each that is added while it stands. Each keeps its unconfirmed results. On that core, unless
 * noted. */
#ifndef BPSR_NET_UPLINKS_H
#define BPSR_NET_UPLINKS_H

#include "base/map.h"
#include "net/link.h"
#include "net/results.h"

struct bpsr_uplink {
    struct bpsr_map_node by_number;
    struct bpsr_list in_set;
    struct bpsr_uplinks *set;
    struct bpsr_mail mail;
    struct bpsr_connection connection;
    void *arriving; /* The handler's: what the body that is arriving goes to. */
    struct bpsr_list results;
    struct bpsr_kept_result *next_result; /* The one whose body is arriving. */
    uint32_t last_result;
    struct bpsr_uplink_order *cut;
    struct bpsr_link link;
};

/* On core 0. */
struct bpsr_uplink_watcher {
    /* Both ends can now send on it. */
    void (*welcomed)(struct bpsr_uplink_watcher *watcher, uint32_t number);
    /* It may take the link's unconfirmed results out of the list. */
    void (*broke)(struct bpsr_uplink_watcher *watcher, uint32_t number,
                  const struct bpsr_fault *fault, struct bpsr_list *results);
    void (*cut)(struct bpsr_uplink_watcher *watcher);
};

/* As a link's, but a body that isn't where place said is only lent for the call to frame. */
struct bpsr_uplink_handler {
    void *(*place)(struct bpsr_uplink *uplink, const struct bpsr_frame *frame);
    void (*frame)(struct bpsr_uplink *uplink, const struct bpsr_frame *frame, const void *body);
    void (*returned)(struct bpsr_uplink *uplink, void *owner);
    void (*closed)(struct bpsr_uplink *uplink);
    /* SALVAGED or EVACUATE, for the frame's lane. */
    void (*replay)(struct bpsr_uplinks *set, const struct bpsr_frame *frame, const void *body);
};

struct bpsr_uplinks {
    /* The owner sets these first. */
    struct bpsr_core *core;
    const struct bpsr_uplink_handler *handler;
    int64_t timeout_ns;
    void (*shrank)(struct bpsr_uplinks *set); /* A link is gone. */

    struct bpsr_uplink_watcher *watcher; /* Core 0's. */
    struct bpsr_map by_number;
    struct bpsr_list all, notices;
    enum {
        BPSR_UPLINKS_OPEN,
        BPSR_UPLINKS_LEAVING,
        BPSR_UPLINKS_DROPPED,
    } state;
};

static inline uint32_t bpsr_uplink_number(const struct bpsr_uplink *uplink) {
    return (uint32_t)uplink->by_number.id.low;
}

/* Any one thread. The second needs all links to be gone. */
void bpsr_uplinks_init(struct bpsr_uplinks *set);
void bpsr_uplinks_destroy(struct bpsr_uplinks *set);

/* These are called on core 0, and act by mail. They are false without the memory. The first takes
 * over the connection, and the second ends a link with a goodbye. */
bool bpsr_uplinks_add(struct bpsr_uplinks *set, uint32_t number,
                      const struct bpsr_connection *connection,
                      struct bpsr_uplink_watcher *watcher);
bool bpsr_uplinks_drop(struct bpsr_uplinks *set, uint32_t number);
bool bpsr_uplinks_post(struct bpsr_uplinks *set, const struct bpsr_frame *notice);

/* Likewise. The first breaks a link, if it is still there, and has the watcher's cut run after its
 * broke. The second takes the results out of the list, and has the handler replay them. */
bool bpsr_uplinks_cut(struct bpsr_uplinks *set, uint32_t number,
                      struct bpsr_uplink_watcher *watcher);
bool bpsr_uplinks_replay(struct bpsr_uplinks *set, uint32_t number, struct bpsr_list *results);

/* NULL if there is none. */
struct bpsr_uplink *bpsr_uplinks_find(const struct bpsr_uplinks *set, uint32_t number);

/* GONE and JOINED stand; JOIN_ENDED takes its JOINED back. Without the memory, the links break. */
void bpsr_uplinks_notify(struct bpsr_uplinks *set, const struct bpsr_frame *notice);

/* Each ends every link, also those still to come: with a goodbye, once its results are confirmed;
 * or at once, passing verdict on unless that is NULL. Either may be called again. */
void bpsr_uplinks_leave(struct bpsr_uplinks *set);
void bpsr_uplinks_close(struct bpsr_uplinks *set, const struct bpsr_fault *verdict);

static inline bool bpsr_uplinks_are_gone(const struct bpsr_uplinks *set) {
    return bpsr_list_empty(&set->all);
}

#endif
