/* One core's slots. A slot is a partition with contributors, receivers and a rule: its pieces are
 * combined as they become complete, and only the store's records outlast it.
 *
 * Ranks push eagerly within their own windows, in their own orders, and so may each be waiting for
 * the other's choice. Once every member has opened a slot, the server therefore asks for its
 * pieces, in one order, against credit of its own. Those are always sent, so a job always moves. */
#ifndef BPSR_SERVER_SLOTS_H
#define BPSR_SERVER_SLOTS_H

#include "net/uplinks.h"
#include "ops/reduce.h"
#include "server/piece.h"
#include "server/ranks.h"
#include "server/store.h"

struct bpsr_slots {
    struct bpsr_core *core;
    const struct bpsr_ranks *ranks;
    const struct bpsr_kernels *kernels;
    /* The owner keeps these up to date. A rank with no link of its own is behind its machine's. */
    struct bpsr_link **rank_links, **machine_links;
    bool has_lost_link;
    /* NULL unless the job can outlive this server: see results.h. Tells a link of one, soon. */
    void (*confirm)(struct bpsr_link *link, uint32_t result);
    uint32_t last_result;
    int64_t busiest_bytes;       /* The most that used_bytes has been. */
    struct bpsr_uplinks uplinks; /* The relay's. */

    struct bpsr_rank_set leavers;
    uint32_t leaver_count;
    int64_t *awaited_ns; /* By rank: how long homes here have lacked only that one. */
    int64_t *awaited_until_ns;
    struct bpsr_list joiners;

    struct bpsr_map by_id;
    struct bpsr_list all;
    struct bpsr_heap askable;
    struct bpsr_task asking;
    uint64_t slots_readied;
    int64_t asked_bytes, reserve_bytes;
    uint64_t answers_away;
    int64_t held_bytes; /* Pushed, and not yet combined. */
    int64_t used_bytes; /* By those, slots, and answers on their way. */
    /* The owner sets these. Its lanes have equal weights, and so equal parts of its memory. */
    int64_t memory_bytes, limit_bytes; /* The second is on used_bytes, the store and the next. */
    int64_t others_bytes;              /* Other tenants', as far as they count against this one. */
    bool is_quota;                     /* The memory is BPSR_JOB_MEMORY, and not the server's. */
    uint64_t summed_bytes;
    struct bpsr_store store;

    const void **inputs;
    uint32_t *machine_sizes;
    bool *is_partial;
    float *weights;
    void *zeros; /* A piece of them, to stand in for a rank that has joined. */
};

/* False without the memory. Destroying is safe either way, once all links have closed. */
bool bpsr_slots_init(struct bpsr_slots *slots, struct bpsr_core *core,
                     const struct bpsr_ranks *ranks, const struct bpsr_kernels *kernels);
void bpsr_slots_destroy(struct bpsr_slots *slots);

/* Acts on a rank's frame, and takes over piece, which is a PUSH's body. Returns 0,
 * BPSR_ERR_PROTOCOL or BPSR_ERR_RESOURCE. */
int bpsr_slots_act_on(struct bpsr_slots *slots, const struct bpsr_frame *frame, const void *body,
                      struct bpsr_piece *piece);

/* The rank has left, and sends nothing more. */
void bpsr_slots_note_leaver(struct bpsr_slots *slots, uint16_t rank);

/* A link has let go of a piece. */
void bpsr_slots_returned(struct bpsr_slots *slots, struct bpsr_piece *piece);

/* That on which a frame's rank is reached, or NULL. */
struct bpsr_link *bpsr_slots_link_to(const struct bpsr_slots *slots, uint16_t rank);

static inline int64_t bpsr_slots_free_bytes(const struct bpsr_slots *slots) {
    return slots->limit_bytes - slots->used_bytes - slots->store.used_bytes - slots->others_bytes;
}

/* Breaks link for want of memory, naming the limit if that is the cause. */
void bpsr_slots_break_for_memory(const struct bpsr_slots *slots, struct bpsr_link *link);

#endif
