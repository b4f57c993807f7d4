/* One core's memory: free lists of power-of-two sizes, cut from mapped slabs. Blocks go back to
 * the pool that they came from, on its core, so a steady state allocates nothing. */
#ifndef BPSR_REACTOR_POOL_H
#define BPSR_REACTOR_POOL_H

#include <stdbool.h>
#include <stddef.h>

enum {
    BPSR_POOL_CLASSES = 15, /* 64 bytes to 1 MiB. Larger blocks come from malloc. */
    BPSR_POOL_RESERVE_BYTES = 16384,
};

/* Zeroed, it is empty. */
struct bpsr_pool {
    struct bpsr_pool_class {
        void *free;
        char *fresh, *fresh_end; /* The untouched rest of the newest slab. */
    } classes[BPSR_POOL_CLASSES];
    struct bpsr_slab *slabs;
    size_t mapped_bytes, blocks_lent;

    /* Set while sending a failure's cause, which may be that memory has run out. */
    bool may_use_reserve;
    size_t reserve_used_bytes;
    _Alignas(max_align_t) char reserve[BPSR_POOL_RESERVE_BYTES];
};

/* NULL when memory has run out. The block is not zeroed. */
void *bpsr_pool_get(struct bpsr_pool *pool, size_t bytes);

/* bytes is the size that was asked for. */
void bpsr_pool_put(struct bpsr_pool *pool, void *block, size_t bytes);

void bpsr_pool_destroy(struct bpsr_pool *pool);

#endif
