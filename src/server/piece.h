/* A buffer for one frame's worth of a partition, from its core's pool. */
#ifndef BPSR_SERVER_PIECE_H
#define BPSR_SERVER_PIECE_H

#include "reactor/reactor.h"

struct bpsr_piece {
    uint8_t *data;
    uint32_t bytes;
    struct bpsr_piece *next; /* In its contributor's queue. */

    /* Once it holds an answer. */
    struct bpsr_slot *slot;
    uint32_t index, borrowers;
    uint32_t credit_bytes; /* To give back when the last borrower does. */
};

/* NULL without the memory. */
static inline struct bpsr_piece *bpsr_piece_new(struct bpsr_core *core, uint32_t bytes) {
    struct bpsr_piece *piece = bpsr_pool_get(&core->pool, sizeof *piece);
    if (piece == NULL)
        return NULL;
    *piece = (struct bpsr_piece){.data = bpsr_pool_get(&core->pool, bytes), .bytes = bytes};
    if (piece->data != NULL)
        return piece;
    bpsr_pool_put(&core->pool, piece, sizeof *piece);
    return NULL;
}

static inline void bpsr_piece_free(struct bpsr_core *core, struct bpsr_piece *piece) {
    bpsr_pool_put(&core->pool, piece->data, piece->bytes);
    bpsr_pool_put(&core->pool, piece, sizeof *piece);
}

#endif
