/* Chooses the congestion control for what one end of a lane sends, by BPSR_TCP_CONGESTION.
 *
 * Credit already bounds what is in flight, so on a short, clean path BBR's pacing and probing only
 * add gaps, in which every other rank waits for this one, and a quarter to a server's CPU time.
 * There "auto" replaces it with Reno, the one algorithm that is always allowed. But Reno's rate
 * falls with the round trip and with the root of the loss, so any other path keeps BBR. */
#ifndef BPSR_REACTOR_CONGESTION_H
#define BPSR_REACTOR_CONGESTION_H

#include <stdbool.h>
#include <stdint.h>

/* The kernel's account of a connection. Its counts wrap. */
struct bpsr_path {
    uint32_t round_trip_us; /* The shortest of late. */
    uint32_t sent, lost;    /* Segments. */
};

/* Zeroed, it leaves the socket alone. */
struct bpsr_congestion {
    char bbr[16]; /* The system's name for it, if "auto" has found it there. */
    bool uses_reno, is_lossy;
    struct bpsr_path sampled;
    uint64_t lossy_samples; /* A bit for each, with the newest lowest. */
};

/* Whether the kernel would accept the setting. */
bool bpsr_congestion_is_allowed(const char *setting);

void bpsr_congestion_start(struct bpsr_congestion *congestion, int fd, const char *setting);

/* For every half second in which data was sent. True if the algorithm has changed. */
bool bpsr_congestion_review(struct bpsr_congestion *congestion, int fd);

/* A review's decision, which makes no system call. */
bool bpsr_congestion_suits_reno(struct bpsr_congestion *congestion, struct bpsr_path path);

#endif
