/* Sizes the lanes' windows from the rate at which one core's pushes are answered. No I/O.
 *
 * A window holds the round trip and a little more. Less would leave the link idle whenever a
 * process is slow to wake; more would only queue in front of an urgent tensor. */
#ifndef BPSR_WORKER_CREDIT_H
#define BPSR_WORKER_CREDIT_H

#include <stdbool.h>
#include <stdint.h>

enum {
    BPSR_RATE_SAMPLES = 8
};

/* Zero it, then set the first. */
struct bpsr_credit {
    int64_t fixed_bytes; /* Non-zero: the rank's whole window, whatever is measured. */
    int64_t unanswered_bytes;
    bool exhausted; /* Lanes set it when a piece has to wait for credit. */
    int64_t sample_bytes, sample_ns, counted_until_ns;
    int64_t samples[BPSR_RATE_SAMPLES];
    uint32_t samples_taken;
    int64_t bytes_per_second; /* The best of the recent samples: waiting for a peer lowers one. */
};

void bpsr_credit_spend(struct bpsr_credit *credit, int64_t bytes, int64_t now_ns);

/* For bytes that were answered, and for bytes that never will be. */
void bpsr_credit_answered(struct bpsr_credit *credit, int64_t bytes, int64_t round_trip_ns,
                          int64_t now_ns);
void bpsr_credit_refund(struct bpsr_credit *credit, int64_t bytes);

/* For a lane that carries lane_share of the rank's bytes, on a core that carries core_share. */
int64_t bpsr_credit_window(const struct bpsr_credit *credit, double core_share, double lane_share,
                           int64_t round_trip_ns);

#endif
