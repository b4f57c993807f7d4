#include "reactor/arena.h"

#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "reactor/descriptors.h"

/* The portable wheel is built with headers from before Linux 5.1. */
#ifndef F_SEAL_FUTURE_WRITE
#define F_SEAL_FUTURE_WRITE 0x0010
#endif

#define ARENA_BYTES bpsr_block_offset(BPSR_ARENA_BLOCKS)

/* Address space is the process's, and under a limit most of it must stay the trainer's. */
static _Atomic uint64_t mapped_bytes;

static void *map(int fd, int protection) {
    struct rlimit limit = {RLIM_INFINITY, RLIM_INFINITY};
    getrlimit(RLIMIT_AS, &limit);
    errno = ENOMEM;
    void *memory = atomic_fetch_add(&mapped_bytes, ARENA_BYTES) + ARENA_BYTES <= limit.rlim_cur / 8
                       ? mmap(NULL, ARENA_BYTES, protection, MAP_SHARED, fd, 0)
                       : MAP_FAILED;
    if (memory == MAP_FAILED) {
        mapped_bytes -= ARENA_BYTES;
        return NULL;
    }
    madvise(memory, ARENA_BYTES, MADV_DONTFORK);
    madvise(memory, ARENA_BYTES, MADV_DONTDUMP);
    return memory;
}

/* Under strict overcommit, the first touch of a sparse file's page may raise SIGBUS. */
static int give_size(int fd) {
    FILE *setting = fopen("/proc/sys/vm/overcommit_memory", "re");
    bool is_strict = setting != NULL && fgetc(setting) == '2';
    if (setting != NULL)
        fclose(setting);
    return is_strict ? fallocate(fd, 0, 0, (off_t)ARENA_BYTES) : ftruncate(fd, (off_t)ARENA_BYTES);
}

int bpsr_arena_open(struct bpsr_arena *arena) {
    if (arena->memory != NULL)
        return 0;
    int fd = bpsr_descriptor_own(memfd_create("bpsr", MFD_CLOEXEC | MFD_ALLOW_SEALING));
    if (fd < 0)
        return -fd;
    if (give_size(fd) != 0 || fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK) != 0 ||
        (arena->memory = map(fd, PROT_READ | PROT_WRITE)) == NULL) {
        int error = errno;
        close(bpsr_descriptor_disown(fd));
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
    close(bpsr_descriptor_disown(arena->fd));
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
    /* Reading past the end of a file that is short, or that shrinks, would raise SIGBUS. */
    struct stat file;
    int seals = fcntl(fd, F_GET_SEALS), error = EPROTO;
    if (seals >= 0 && (seals & F_SEAL_SHRINK) && fstat(fd, &file) == 0 &&
        file.st_size == (off_t)ARENA_BYTES)
        error = (*memory = map(fd, PROT_READ)) != NULL ? 0 : errno;
    close(fd);
    return error;
}

void bpsr_arena_unmap(const uint8_t *memory) {
    munmap((void *)memory, ARENA_BYTES);
    mapped_bytes -= ARENA_BYTES;
}
