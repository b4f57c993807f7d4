/* One frame's worth of a partition: a piece, or a run of them. Its bytes lie in its core's pool, in
 * that core's arena, or in the arena of the rank that pushed them. */
#ifndef BPSR_SERVER_PIECE_H
#define BPSR_SERVER_PIECE_H

#include "net/link.h"

struct bpsr_piece {
    uint8_t *data; /* Not to be written while it is a loan. */
    uint32_t bytes;
    uint32_t spent_bytes; /* Already combined with the shorter runs of other ranks. */
    int block;
    struct bpsr_loan loan;
    struct bpsr_piece *next; /* In its contributor's queue, or among its slot's answers. */

    /* Once it holds an answer. */
    struct bpsr_slot *slot;
    uint32_t last_index, borrowers;
    uint32_t credit_bytes; /* To give back when the receivers have it. */
    uint32_t result;       /* Its number, or 0. */
    enum {
        BPSR_PIECE_FOR_RECEIVERS,
        BPSR_PIECE_DELIVERED,   /* Those who only contribute are being told so. */
        BPSR_PIECE_FOR_PRESENT, /* It is no data, but the body of the frame that ends its slot. */
    } errand;
};

/* Each gives NULL without the memory. The second prefers the arena; the third takes over loan. */
struct bpsr_piece *bpsr_piece_new(struct bpsr_core *core, uint32_t bytes);
struct bpsr_piece *bpsr_piece_new_shared(struct bpsr_core *core, uint32_t bytes);
struct bpsr_piece *bpsr_piece_of_loan(struct bpsr_core *core, const struct bpsr_loan *loan,
                                      uint32_t bytes);

void bpsr_piece_free(struct bpsr_core *core, struct bpsr_piece *piece);

static inline bool bpsr_piece_is_loan(const struct bpsr_piece *piece) {
    return piece->loan.sharing != NULL;
}

#endif
