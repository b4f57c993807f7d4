/* Decides how many connections a busy link for tensors has, and between which cards, and dials
 * them. There is one for each pair of cards that share a subnet, and more while either end finds
 * that losses starve them. The link first goes over to a bundle, as if it were resumed; after any
 * accident it has one plain connection again, and rests before it widens. On the link's core. */
#ifndef BPSR_NET_WIDENING_H
#define BPSR_NET_WIDENING_H

#include "net/dial.h"
#include "reactor/cards.h"

#ifndef BPSR_BUSY_LINK_BYTES
#define BPSR_BUSY_LINK_BYTES (1 << 20)
#endif

/* Part of a resumption. */
struct bpsr_widening {
    struct bpsr_resumption *resumption;
    uint64_t traffic_bytes;
    struct bpsr_task review;
    bool knows_cards, has_seen_losses;
    uint32_t wanted; /* Connections. */

    /* The rest is for the end that dialled. */
    struct bpsr_ip offers[BPSR_MOST_CARDS - 1]; /* The peer's other addresses. */
    uint32_t offer_count;
    struct bpsr_routes *routes; /* NULL unless there are several. */
    uint32_t dialled;           /* A bit for each of the bundle's connections. */
    struct bpsr_list dials;
    int64_t resting_ns, next_rest_ns;
};

void bpsr_widening_init(struct bpsr_widening *widening, struct bpsr_resumption *resumption);

void bpsr_widening_review_soon(struct bpsr_widening *widening);

/* For every frame, either way. */
static inline void bpsr_widening_count(struct bpsr_widening *widening, uint32_t bytes) {
    if (widening->traffic_bytes < BPSR_BUSY_LINK_BYTES &&
        (widening->traffic_bytes += bytes) >= BPSR_BUSY_LINK_BYTES)
        bpsr_widening_review_soon(widening);
}

/* After the stream's. */
void bpsr_widening_pulse(struct bpsr_widening *widening);

/* The link has been resumed, or has gone over to a bundle. */
void bpsr_widening_note_connected(struct bpsr_widening *widening);

/* A dial has failed, so the next is to wait. */
void bpsr_widening_rest(struct bpsr_widening *widening);

/* WIDEN. */
void bpsr_widening_take(struct bpsr_widening *widening, const struct bpsr_frame *frame,
                        const void *body);

/* Takes over a connection that is to join the link's bundle, at either end. */
void bpsr_widening_join(struct bpsr_widening *widening, const struct bpsr_connection *connection);

/* The link is closing. It may be destroyed once it is idle. */
void bpsr_widening_stop(struct bpsr_widening *widening);
void bpsr_widening_destroy(struct bpsr_widening *widening);

static inline bool bpsr_widening_is_idle(const struct bpsr_widening *widening) {
    return bpsr_list_empty(&widening->dials);
}

#endif
