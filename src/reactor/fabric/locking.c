#ifdef BPSR_HAS_RDMA

#include "reactor/fabric/locking.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/resource.h>

static _Atomic uint64_t locked_bytes;

/* CAP_IPC_LOCK exempts a process, but not if it has that in a user namespace only. So the kernel is
 * asked, with a mapping that takes no memory. */
uint64_t bpsr_lockable_bytes(void) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_MEMLOCK, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY)
        return UINT64_MAX;
    size_t too_much = limit.rlim_cur + 1;
    void *trial = mmap(NULL, too_much, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_LOCKED, -1, 0);
    if (trial == MAP_FAILED)
        return limit.rlim_cur;
    munmap(trial, too_much);
    return UINT64_MAX;
}

int bpsr_locking_check(uint64_t lockable_bytes, int64_t circuits, struct bpsr_fault *fault) {
    uint64_t needed_bytes = BPSR_PORTS_LOCK_BYTES + (uint64_t)circuits * BPSR_CIRCUIT_LOCK_BYTES;
    if (needed_bytes <= lockable_bytes)
        return 0;
    return bpsr_fail(fault, BPSR_ERR_RESOURCE,
                     "RDMA needs %" PRIu64 " KiB of locked memory for this job, but this node may "
                     "lock only %" PRIu64
                     " KiB; raise ulimit -l, or a container's --ulimit memlock",
                     needed_bytes >> 10, lockable_bytes >> 10);
}

void bpsr_locking_count(int64_t more_bytes) {
    atomic_fetch_add_explicit(&locked_bytes, (uint64_t)more_bytes, memory_order_relaxed);
}

bool bpsr_locking_can_spare(uint64_t lockable_bytes, size_t bytes) {
    return atomic_load_explicit(&locked_bytes, memory_order_relaxed) + bytes <= lockable_bytes / 2;
}

#endif
