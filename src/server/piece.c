#include "server/piece.h"

static void free_data(struct bpsr_core *core, const struct bpsr_piece *piece) {
    if (bpsr_piece_is_loan(piece))
        bpsr_loan_return(&piece->loan);
    else if (piece->block != BPSR_NO_BLOCK)
        bpsr_arena_release(&core->arena, piece->block);
    else
        bpsr_pool_put(&core->pool, piece->data, piece->bytes);
}

static struct bpsr_piece *keep(struct bpsr_core *core, struct bpsr_piece filled) {
    struct bpsr_piece *piece = bpsr_pool_get(&core->pool, sizeof *piece);
    if (piece != NULL)
        *piece = filled;
    else
        free_data(core, &filled);
    return piece;
}

struct bpsr_piece *bpsr_piece_new(struct bpsr_core *core, uint32_t bytes) {
    uint8_t *data = bpsr_pool_get(&core->pool, bytes);
    return data != NULL
               ? keep(core,
                      (struct bpsr_piece){.data = data, .bytes = bytes, .block = BPSR_NO_BLOCK})
               : NULL;
}

struct bpsr_piece *bpsr_piece_new_shared(struct bpsr_core *core, uint32_t bytes) {
    int block = bpsr_arena_take(&core->arena);
    if (block == BPSR_NO_BLOCK)
        return bpsr_piece_new(core, bytes);
    return keep(core, (struct bpsr_piece){.data = core->arena.memory + bpsr_block_offset(block),
                                          .bytes = bytes,
                                          .block = block});
}

struct bpsr_piece *bpsr_piece_of_loan(struct bpsr_core *core, const struct bpsr_loan *loan,
                                      uint32_t bytes) {
    return keep(core,
                (struct bpsr_piece){.data = (uint8_t *)loan->bytes, .bytes = bytes, .loan = *loan});
}

void bpsr_piece_free(struct bpsr_core *core, struct bpsr_piece *piece) {
    free_data(core, piece);
    bpsr_pool_put(&core->pool, piece, sizeof *piece);
}
