/* One core's slots. A slot is a partition with contributors, receivers and a rule: its pieces are
 * combined as they become complete, and only the store's records outlast it.
 *
 * Workers push eagerly within their own windows, in their own orders, and so may each be waiting
 * for the other's choice. Once every member has opened a slot, the server therefore asks for its
 * pieces, in one order, against credit of its own. Those are always sent, so a job always moves. */
#ifndef BPSR_SERVER_SLOTS_H
#define BPSR_SERVER_SLOTS_H

#include "base/map.h"
#include "net/control.h"
#include "net/link.h"
#include "ops/reduce.h"
#include "server/store.h"

/* A server's ranks as every core sees them. It never changes. A local server has only those of its
 * machine, and numbers them by their seats. */
struct bpsr_ranks {
    uint32_t size;
    bool is_local;
    uint32_t *machine_of;
    uint32_t *node_of;                 /* Its rank in the job. */
    uint32_t *summing_order;           /* Machine by machine, in rank order within each. */
    struct bpsr_host_name *host_names; /* By machine. May be NULL. */
};

struct bpsr_piece;

struct bpsr_slots {
    struct bpsr_core *core;
    const struct bpsr_ranks *ranks;
    const struct bpsr_kernels *kernels;
    struct bpsr_client {
        struct bpsr_link *link; /* The owner keeps this up to date; NULL while there is none. */
        int64_t held_bytes;     /* Pushed, and not yet combined. */
        bool lost;              /* Its link broke. The owner sets this too. */
        bool is_at_fence;
    } * clients;
    uint32_t *leavers, leaver_count; /* In the order in which they left. */

    struct bpsr_map by_id;
    struct bpsr_list all;
    struct bpsr_heap askable;
    uint64_t slots_readied;
    int64_t asked_bytes, reserve_bytes;
    uint64_t answers_away;
    int64_t used_bytes;  /* By slots, the pieces that wait in them, and answers on their way. */
    int64_t limit_bytes; /* On that, the store and others_bytes. The owner sets both. */
    int64_t others_bytes;
    uint64_t summed_bytes;

    struct bpsr_store store;
    uint32_t fence, ranks_at_fence;
    uint32_t hand_overs; /* After each, the owner replaces every link. */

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

/* Each acts on a frame from rank, and returns 0, BPSR_ERR_PROTOCOL or BPSR_ERR_RESOURCE. */
int bpsr_slots_open(struct bpsr_slots *slots, uint32_t rank, const struct bpsr_frame *frame,
                    const struct bpsr_open *open);
/* Takes over piece. */
int bpsr_slots_push(struct bpsr_slots *slots, uint32_t rank, const struct bpsr_frame *frame,
                    struct bpsr_piece *piece);
void bpsr_slots_cancel(struct bpsr_slots *slots, uint32_t rank, const struct bpsr_frame *frame);
int bpsr_slots_fence(struct bpsr_slots *slots, uint32_t rank, uint32_t fence);
int bpsr_slots_keep(struct bpsr_slots *slots, const void *body, uint32_t length);

static inline bool bpsr_slots_are_past_limit(const struct bpsr_slots *slots) {
    return slots->used_bytes + slots->store.used_bytes + slots->others_bytes > slots->limit_bytes;
}

/* Breaks link for want of memory, naming the limit if that is the cause. */
void bpsr_slots_break_for_memory(const struct bpsr_slots *slots, struct bpsr_link *link);

/* Fails every slot of which rank is a member, now and later. */
void bpsr_slots_leave(struct bpsr_slots *slots, uint32_t rank);

/* Whether no slot is waiting for a piece, and no answer is on its way. */
bool bpsr_slots_are_drained(const struct bpsr_slots *slots);

/* A link has let go of an answer. */
void bpsr_slots_returned(struct bpsr_slots *slots, struct bpsr_piece *piece);

#endif
