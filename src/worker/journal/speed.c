#include "worker/journal/speed.h"

#include "base/util.h"

#define PERIOD_NS (10 * BPSR_SECOND)

void bpsr_speed_count(struct bpsr_speed *speed, uint64_t bytes, int64_t begun_ns, int64_t now_ns) {
    if (!speed->has_begun)
        speed->since_ns = begun_ns;
    speed->has_begun = true;
    speed->bytes += bytes;
    if (now_ns - speed->since_ns <= PERIOD_NS)
        return;
    /* Dropping the oldest first makes a reader who is in the middle of it try again. */
    uint64_t made = speed->made, oldest = made - BPSR_SPEED_SAMPLES;
    atomic_compare_exchange_strong(&speed->taken, &oldest, oldest + 1);
    speed->samples[made % BPSR_SPEED_SAMPLES].unix_ms =
        (now_ns + speed->unix_offset_ns) / BPSR_MILLISECOND;
    speed->samples[made % BPSR_SPEED_SAMPLES].bytes_per_second =
        (uint64_t)((double)speed->bytes / bpsr_seconds(now_ns - speed->since_ns));
    speed->made = made + 1;
    speed->since_ns = now_ns;
    speed->bytes = 0;
}

bool bpsr_speed_take(struct bpsr_speed *speed, int64_t *unix_ms, uint64_t *bytes_per_second) {
    for (uint64_t taken = speed->taken; taken < speed->made;) {
        *unix_ms = speed->samples[taken % BPSR_SPEED_SAMPLES].unix_ms;
        *bytes_per_second = speed->samples[taken % BPSR_SPEED_SAMPLES].bytes_per_second;
        if (atomic_compare_exchange_weak(&speed->taken, &taken, taken + 1))
            return true;
    }
    return false;
}
