#include "reactor/wait.h"

#include <limits.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "base/util.h"

enum {
    CLOSED,
    AWAITED, /* Closed, and opening it takes a system call. */
    OPEN,
};

int64_t bpsr_clock_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * BPSR_SECOND + now.tv_nsec;
}

int64_t bpsr_clock_unix_offset_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return now.tv_sec * BPSR_SECOND + now.tv_nsec - bpsr_clock_ns();
}

int64_t bpsr_deadline_ns(int timeout_ms) {
    return timeout_ms < 0 ? BPSR_NEVER : bpsr_clock_ns() + timeout_ms * BPSR_MILLISECOND;
}

void bpsr_gate_open(struct bpsr_gate *gate) {
    if (atomic_exchange(&gate->state, OPEN) == AWAITED)
        syscall(SYS_futex, &gate->state, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

bool bpsr_gate_is_open(const struct bpsr_gate *gate) {
    return atomic_load_explicit(&gate->state, memory_order_acquire) == OPEN;
}

bool bpsr_gate_wait(struct bpsr_gate *gate, int64_t deadline_ns) {
    struct timespec deadline = {deadline_ns / BPSR_SECOND, deadline_ns % BPSR_SECOND};
    while (!bpsr_gate_is_open(gate)) {
        if (deadline_ns != BPSR_NEVER && bpsr_clock_ns() >= deadline_ns)
            return false;
        uint32_t closed = CLOSED;
        atomic_compare_exchange_strong(&gate->state, &closed, AWAITED);
        syscall(SYS_futex, &gate->state, FUTEX_WAIT_BITSET_PRIVATE, AWAITED,
                deadline_ns != BPSR_NEVER ? &deadline : NULL, NULL, FUTEX_BITSET_MATCH_ANY);
    }
    return true;
}
