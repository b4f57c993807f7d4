#include "reactor/memfd.h"

#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "reactor/descriptors.h"

/* Address space is the process's, and under a limit most of it must stay the trainer's. */
static _Atomic uint64_t mapped_bytes;

/* Under strict overcommit, the first touch of a sparse file's page may raise SIGBUS. */
static int give_size(int fd, off_t bytes) {
    FILE *setting = fopen("/proc/sys/vm/overcommit_memory", "re");
    bool is_strict = setting != NULL && fgetc(setting) == '2';
    if (setting != NULL)
        fclose(setting);
    return is_strict ? fallocate(fd, 0, 0, bytes) : ftruncate(fd, bytes);
}

int bpsr_memfd_create(size_t bytes) {
    int fd = bpsr_descriptor_own(memfd_create("bpsr", MFD_CLOEXEC | MFD_ALLOW_SEALING));
    if (fd < 0 || (give_size(fd, (off_t)bytes) == 0 && fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK) == 0))
        return fd;
    int error = errno;
    bpsr_memfd_close(fd);
    return -error;
}

void bpsr_memfd_close(int fd) {
    close(bpsr_descriptor_disown(fd));
}

/* Reading past the end of a file that is short, or that shrinks, would raise SIGBUS. */
static bool is_sound(int fd, size_t bytes) {
    struct stat file;
    int seals = fcntl(fd, F_GET_SEALS);
    return seals >= 0 && (seals & F_SEAL_SHRINK) && fstat(fd, &file) == 0 &&
           file.st_size == (off_t)bytes;
}

void *bpsr_memfd_map(int fd, size_t bytes, int protection) {
    if (!is_sound(fd, bytes)) {
        errno = EPROTO;
        return NULL;
    }
    struct rlimit limit = {RLIM_INFINITY, RLIM_INFINITY};
    getrlimit(RLIMIT_AS, &limit);
    errno = ENOMEM;
    void *memory = atomic_fetch_add(&mapped_bytes, bytes) + bytes <= limit.rlim_cur / 8
                       ? mmap(NULL, bytes, protection, MAP_SHARED, fd, 0)
                       : MAP_FAILED;
    if (memory == MAP_FAILED) {
        mapped_bytes -= bytes;
        return NULL;
    }
    madvise(memory, bytes, MADV_DONTFORK);
    madvise(memory, bytes, MADV_DONTDUMP);
    return memory;
}

void bpsr_memfd_unmap(const void *memory, size_t bytes) {
    munmap((void *)memory, bytes);
    mapped_bytes -= bytes;
}
