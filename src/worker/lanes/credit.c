#include "worker/lanes/credit.h"

#include "base/util.h"
#include "net/wire.h"

#define SLACK_NS (8 * BPSR_MILLISECOND)
#define SAMPLE_NS (20 * BPSR_MILLISECOND)
#define FIRST_GUESS_BYTES_PER_SECOND 125000000 /* 1 Gbit/s. */
#define FEWEST_PIECES 2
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

static void end_period(struct bpsr_credit *credit) {
    bool is_slow = credit->period_sum < credit->best_period_sum / 4 * 3;
    credit->has_slowed |= is_slow && credit->was_slow;
    credit->was_slow = is_slow;
    credit->best_period_sum = bpsr_max(credit->best_period_sum, credit->period_sum);
    credit->period_sum = 0;
}

static void add_sample(struct bpsr_credit *credit, int64_t bytes_per_second) {
    credit->samples[credit->samples_taken++ % BPSR_RATE_SAMPLES] = bytes_per_second;
    credit->bytes_per_second = 0;
    for (int i = 0; i < BPSR_RATE_SAMPLES; i++)
        credit->bytes_per_second = bpsr_max(credit->bytes_per_second, credit->samples[i]);
    credit->period_sum += credit->bytes_per_second;
    if (credit->samples_taken % BPSR_PERIOD_SAMPLES == 0)
        end_period(credit);
}

static double rate_of(const struct bpsr_credit *credit) {
    return credit->samples_taken > 0 ? (double)credit->bytes_per_second
                                     : FIRST_GUESS_BYTES_PER_SECOND * credit->share;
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
    if (credit->exhausted || rate > rate_of(credit))
        add_sample(credit, (int64_t)rate);
    credit->sample_bytes = credit->sample_ns = 0;
    credit->exhausted = false;
}

int64_t bpsr_credit_window(const struct bpsr_credit *credit, double fraction, int64_t round_trip_ns,
                           int64_t piece_bytes) {
    if (credit->samples_taken == 0)
        round_trip_ns = bpsr_min(round_trip_ns, LONGEST_GUESSED_ROUND_TRIP_NS);
    /* Twice the round trip, so that a window that is the bottleneck grows. */
    double bytes = credit->fixed_bytes != 0
                       ? (double)credit->fixed_bytes * credit->share
                       : rate_of(credit) * bpsr_seconds(2 * round_trip_ns + SLACK_NS);
    int64_t pieces = (int64_t)(bytes * fraction / (double)piece_bytes + 0.5);
    return piece_bytes * bpsr_clamp(pieces, credit->fixed_bytes != 0 ? 1 : FEWEST_PIECES,
                                    BPSR_MAX_WINDOW_BYTES / piece_bytes);
}
