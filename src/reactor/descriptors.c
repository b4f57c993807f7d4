#include "reactor/descriptors.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdint.h>
#include <sys/resource.h>
#include <unistd.h>

enum {
    MOST_DESCRIPTORS = 1 << 20 /* The kernel's default limit. */
};

static _Atomic uint64_t owned[MOST_DESCRIPTORS / 64];

int bpsr_descriptor_own(int fd) {
    if (fd < 0)
        return -errno;
    if (fd < MOST_DESCRIPTORS)
        atomic_fetch_or(&owned[fd / 64], (uint64_t)1 << fd % 64);
    return fd;
}

int bpsr_descriptor_disown(int fd) {
    if (fd >= 0 && fd < MOST_DESCRIPTORS)
        atomic_fetch_and(&owned[fd / 64], ~((uint64_t)1 << fd % 64));
    return fd;
}

void bpsr_descriptors_close_inherited(void) {
    for (int word = 0; word < MOST_DESCRIPTORS / 64; word++) {
        for (uint64_t bits = atomic_load(&owned[word]); bits != 0; bits &= bits - 1)
            close(bpsr_descriptor_disown(word * 64 + __builtin_ctzll(bits)));
    }
}

bool bpsr_descriptor_can_be_spared(int fd) {
    struct rlimit limit;
    return getrlimit(RLIMIT_NOFILE, &limit) == 0 && (rlim_t)fd < limit.rlim_cur / 2;
}
