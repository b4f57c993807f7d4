#include "reactor/arena.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/error.h"
#include "reactor/memfd.h"

/* The portable wheel is built with headers from before Linux 5.1. */
#ifndef F_SEAL_FUTURE_WRITE
#define F_SEAL_FUTURE_WRITE 0x0010
#endif

#define ARENA_BYTES bpsr_block_offset(BPSR_ARENA_BLOCKS)

int bpsr_arena_open(struct bpsr_arena *arena) {
    if (arena->memory != NULL)
        return 0;
    int fd = bpsr_memfd_create(ARENA_BYTES);
    if (fd < 0)
        return -fd;
    if ((arena->memory = bpsr_memfd_map(fd, ARENA_BYTES, PROT_READ | PROT_WRITE)) == NULL) {
        int error = errno;
        bpsr_memfd_close(fd);
        return error;
    }
    /* Kernels before 5.1 lack this seal, and lose only the protection. */
    fcntl(fd, F_ADD_SEALS, F_SEAL_FUTURE_WRITE);
    arena->fd = fd;
    for (int block = BPSR_ARENA_BLOCKS - 1; block >= 0; block--)
        arena->free[arena->free_count++] = (uint16_t)block;
    return 0;
}

void bpsr_arena_close(struct bpsr_arena *arena) {
    if (arena->memory == NULL)
        return;
    bpsr_arena_unmap(arena->memory);
    bpsr_memfd_close(arena->fd);
    *arena = (struct bpsr_arena){0};
}

int bpsr_arena_take(struct bpsr_arena *arena) {
    if (arena->free_count == 0)
        return BPSR_NO_BLOCK;
    int block = arena->free[--arena->free_count];
    arena->references[block] = 1;
    return block;
}

void bpsr_arena_release(struct bpsr_arena *arena, int block) {
    BPSR_ASSERT(arena->references[block] > 0);
    if (--arena->references[block] == 0)
        arena->free[arena->free_count++] = (uint16_t)block;
}

int bpsr_arena_retain(struct bpsr_arena *arena, const void *bytes) {
    uintptr_t offset = (uintptr_t)bytes - (uintptr_t)arena->memory;
    if (arena->memory == NULL || offset >= ARENA_BYTES || offset % BPSR_BLOCK_BYTES != 0)
        return BPSR_NO_BLOCK;
    arena->references[offset / BPSR_BLOCK_BYTES]++;
    return (int)(offset / BPSR_BLOCK_BYTES);
}

int bpsr_arena_map(int fd, const uint8_t **memory) {
    int error = (*memory = bpsr_memfd_map(fd, ARENA_BYTES, PROT_READ)) != NULL ? 0 : errno;
    close(fd);
    return error;
}

void bpsr_arena_unmap(const uint8_t *memory) {
    bpsr_memfd_unmap(memory, ARENA_BYTES);
}
