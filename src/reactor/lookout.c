#include "reactor/lookout.h"

#include <sched.h>

#include "base/util.h"
#include "reactor/wait.h"

/* Enough for a call on a local network, and for the next to be made. */
#define LOOKOUT_NS (400 * BPSR_MICROSECOND)

/* A thread that computes keeps a processor that it was yielded for its whole slice, though it would
 * have given way to one that woke. Each time costs so many calls their lookout, after the first. */
#define LONG_YIELD_NS BPSR_MILLISECOND
enum {
    CALLS_PER_LONG_YIELD = 100
};

void bpsr_lookout_begin(struct bpsr_lookout *lookout, int64_t now_ns) {
    if (now_ns + LOOKOUT_NS == lookout->until_ns)
        return;
    lookout->distrust -= lookout->distrust > 0;
    lookout->until_ns = now_ns + LOOKOUT_NS;
}

bool bpsr_lookout_keep(struct bpsr_lookout *lookout, int64_t now_ns) {
    if (now_ns >= lookout->until_ns || lookout->distrust > CALLS_PER_LONG_YIELD)
        return false;
    if (lookout->found_nothing) {
        sched_yield();
        if (bpsr_clock_ns() - now_ns > LONG_YIELD_NS)
            lookout->distrust += CALLS_PER_LONG_YIELD;
    }
    return true;
}
