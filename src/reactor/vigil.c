#include "reactor/vigil.h"

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "base/util.h"

enum {
    HAS_SLEEPERS = 1, /* The rest of the state counts the times that they were woken. */
    /* A few microseconds. No more, since the awaited thread may be queued on this processor. */
    MOST_SPINS = 256,
};

/* Several times what a sleep and a waking cost, or ranks would keep putting each other to sleep. */
#define YIELDING_NS (200 * BPSR_MICROSECOND)

void bpsr_event_count_notify(struct bpsr_event_count *count) {
    uint32_t state = atomic_load(&count->state);
    if ((state & HAS_SLEEPERS) && atomic_compare_exchange_strong(&count->state, &state, state + 1))
        syscall(SYS_futex, &count->state, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

/* It takes two calls, so that the caller looks once more after it has said that it will sleep. */
static void doze(struct bpsr_vigil *vigil, int64_t deadline_ns) {
    if (vigil->key == 0) {
        vigil->key = atomic_fetch_or(&vigil->count->state, HAS_SLEEPERS) | HAS_SLEEPERS;
        return;
    }
    struct timespec deadline = {deadline_ns / BPSR_SECOND, deadline_ns % BPSR_SECOND};
    syscall(SYS_futex, &vigil->count->state, FUTEX_WAIT_BITSET, vigil->key,
            deadline_ns != BPSR_NEVER ? &deadline : NULL, NULL, FUTEX_BITSET_MATCH_ANY);
    vigil->key = 0;
}

void bpsr_vigil_keep(struct bpsr_vigil *vigil, int64_t deadline_ns) {
    if (vigil->eagerness == BPSR_SPINS && vigil->spins < MOST_SPINS) {
        vigil->spins++;
        relax();
        return;
    }
    if (vigil->eagerness != BPSR_SLEEPS && vigil->now_ns - vigil->since_ns < YIELDING_NS)
        sched_yield();
    else
        doze(vigil, deadline_ns);
    vigil->now_ns = bpsr_clock_ns();
    if (vigil->since_ns == 0)
        vigil->since_ns = vigil->now_ns;
}
