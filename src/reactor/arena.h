/* One core's shared memory: blocks that it writes, and that peers on this machine read in place.
 * It is a memfd that they can't write. On the owning core only. */
#ifndef BPSR_REACTOR_ARENA_H
#define BPSR_REACTOR_ARENA_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    BPSR_BLOCK_BYTES = 256 * 1024,
    BPSR_ARENA_BLOCKS = 256, /* Only as many become resident as are in use at once. */
    BPSR_NO_BLOCK = -1,
};

/* Zeroed, it is closed and has no free block. */
struct bpsr_arena {
    uint8_t *memory;
    int fd;
    uint32_t free_count;
    uint16_t free[BPSR_ARENA_BLOCKS]; /* A stack, so that the next block is still in the cache. */
    uint32_t references[BPSR_ARENA_BLOCKS];
};

/* 0 or an errno value. Does nothing if it is open. */
int bpsr_arena_open(struct bpsr_arena *arena);
void bpsr_arena_close(struct bpsr_arena *arena);

/* A block with one reference, or BPSR_NO_BLOCK. */
int bpsr_arena_take(struct bpsr_arena *arena);
void bpsr_arena_release(struct bpsr_arena *arena, int block);

/* Adds a reference to the block that starts at bytes. BPSR_NO_BLOCK if none does. */
int bpsr_arena_retain(struct bpsr_arena *arena, const void *bytes);

static inline size_t bpsr_block_offset(int block) {
    return (size_t)block * BPSR_BLOCK_BYTES;
}

/* Maps a peer's arena for reading, and closes fd. 0 or an errno value. */
int bpsr_arena_map(int fd, const uint8_t **memory);
void bpsr_arena_unmap(const uint8_t *memory);

#endif
