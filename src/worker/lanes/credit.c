#include "worker/lanes/credit.h"

#include <math.h>

#include "base/util.h"
#include "net/wire.h"

#define SLACK_NS (8 * BPSR_MILLISECOND)
/* For a core. More would leave the cache on its way, and is still a millisecond at a core's best.
 */
#define MOST_SLACK_BYTES (4 * BPSR_MIB)
#define SAMPLE_NS (20 * BPSR_MILLISECOND)
#define FIRST_GUESS_BYTES_PER_SECOND 125000000 /* 1 Gbit/s. */
#define WINDOW_STEP_BYTES (8 * BPSR_KIB)
/* A long round trip may be a slow link's, or a machine's that is busy starting processes. */
#define LONGEST_GUESSED_ROUND_TRIP_NS (2 * BPSR_MILLISECOND)

void bpsr_credit_spend(struct bpsr_credit *credit, int64_t bytes, int64_t now_ns) {
    /* Idle time would measure the trainer, not the link. */
    if (credit->unanswered_bytes == 0)
        credit->counted_until_ns = now_ns;
    credit->unanswered_bytes += bytes;
}

void bpsr_credit_refund(struct bpsr_credit *credit, int64_t bytes) {
    credit->unanswered_bytes -= bytes;
}

static void add_sample(struct bpsr_credit *credit, int64_t bytes_per_second) {
    credit->samples[credit->samples_taken++ % BPSR_RATE_SAMPLES] = bytes_per_second;
    credit->bytes_per_second = 0;
    for (int i = 0; i < BPSR_RATE_SAMPLES; i++)
        credit->bytes_per_second = bpsr_max(credit->bytes_per_second, credit->samples[i]);
}

void bpsr_credit_answered(struct bpsr_credit *credit, int64_t bytes, int64_t round_trip_ns,
                          int64_t now_ns) {
    credit->unanswered_bytes -= bytes;
    credit->sample_bytes += bytes;
    credit->sample_ns += now_ns - credit->counted_until_ns;
    credit->counted_until_ns = now_ns;
    if (credit->sample_ns < bpsr_max(SAMPLE_NS, round_trip_ns))
        return;
    /* Small tensors that never filled a window show only that the link is at least so fast. */
    double rate = (double)credit->sample_bytes / bpsr_seconds(credit->sample_ns);
    if (credit->exhausted || (credit->samples_taken > 0 && rate > (double)credit->bytes_per_second))
        add_sample(credit, (int64_t)rate);
    credit->sample_bytes = credit->sample_ns = 0;
    credit->exhausted = false;
}

int64_t bpsr_credit_window(const struct bpsr_credit *credit, double core_share, double lane_share,
                           int64_t round_trip_ns) {
    double rate = FIRST_GUESS_BYTES_PER_SECOND;
    if (credit->samples_taken > 0 && core_share > 0)
        rate = (double)credit->bytes_per_second / core_share;
    else
        round_trip_ns = bpsr_min(round_trip_ns, LONGEST_GUESSED_ROUND_TRIP_NS);
    /* Twice the round trip, so that a window that is the bottleneck grows. */
    double slack_bytes = fmin(rate * bpsr_seconds(SLACK_NS), MOST_SLACK_BYTES / core_share);
    double bytes = credit->fixed_bytes != 0 ? (double)credit->fixed_bytes
                                            : rate * bpsr_seconds(2 * round_trip_ns) + slack_bytes;
    double steps = bytes * lane_share / WINDOW_STEP_BYTES + 0.5;
    if (steps * WINDOW_STEP_BYTES >= BPSR_MAX_WINDOW_BYTES)
        return BPSR_MAX_WINDOW_BYTES;
    /* Larger runs cost less, but light lanes with too much credit would crowd the heavy ones out.
     */
    int64_t least_steps = bpsr_clamp((int64_t)(bytes / 64 / WINDOW_STEP_BYTES), 1, 4);
    return bpsr_max((int64_t)steps, least_steps) * WINDOW_STEP_BYTES;
}
