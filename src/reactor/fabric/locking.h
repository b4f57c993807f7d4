/* The memory that a device pins counts against the process's limit, ulimit -l. Buffers that only
 * add speed stay within half of it, so the rest is there for circuits yet to open. Any thread. */
#ifndef BPSR_REACTOR_LOCKING_H
#define BPSR_REACTOR_LOCKING_H

#include <stdbool.h>

#include "base/error.h"

enum {
    /* The limit that is enough: twice the fewest and smallest buffers, with their queues. */
    BPSR_CIRCUIT_LOCK_BYTES = 256 * 1024,
    BPSR_PORTS_LOCK_BYTES = 1024 * 1024,
};

/* UINT64_MAX if there is no limit, or the process is exempt. */
uint64_t bpsr_lockable_bytes(void);

/* Fails, with the amount needed, unless that is enough for so many circuits. */
int bpsr_locking_check(uint64_t lockable_bytes, int64_t circuits, struct bpsr_fault *fault);

void bpsr_locking_count(int64_t more_bytes);
bool bpsr_locking_can_spare(uint64_t lockable_bytes, size_t bytes);

#endif
