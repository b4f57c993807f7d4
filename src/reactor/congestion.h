/* Chooses the congestion control for what one end of a connection sends, by BPSR_TCP_CONGESTION.
 *
 * Credit already bounds what is in flight, so on a short, clean path BBR's pacing and probing only
 * add gaps, in which every other rank waits for this one, and a quarter to a server's CPU time.
 * There "auto" replaces it with Reno, the one algorithm that is always allowed. But the rates of
 * Reno and Cubic fall with the round trip and with the root of the loss, so a lossy path gets BBR.
 * Where that isn't allowed, only more connections help. */
#ifndef BPSR_REACTOR_CONGESTION_H
#define BPSR_REACTOR_CONGESTION_H

#include <stdbool.h>
#include <stdint.h>

/* The kernel's account of a connection. Its counts wrap. */
struct bpsr_path {
    uint32_t round_trip_us; /* The shortest of late. */
    uint32_t sent, lost;    /* Segments. */
    uint32_t queueing_us;   /* What a round trip now takes beyond the shortest. */
    bool has_unsent;
};

enum bpsr_path_kind {
    BPSR_PATH_SHORT, /* And clean, as the next is. */
    BPSR_PATH_LONG,
    BPSR_PATH_LOSSY,
    BPSR_PATH_STARVED, /* Long and lossy, and bytes wait for TCP's window though it has room.
                        */
};

/* Zeroed, it leaves the socket alone. */
struct bpsr_congestion {
    char system[16], current[16]; /* Algorithms. The first is empty unless the setting is "auto". */
    enum bpsr_path_kind kind;
    bool is_lossy;
    struct bpsr_path sampled;
    uint64_t lossy_samples; /* A bit for each, with the newest lowest. */
};

/* Whether the kernel would accept the setting. */
bool bpsr_congestion_is_allowed(const char *setting);

void bpsr_congestion_start(struct bpsr_congestion *congestion, int fd, const char *setting);

/* For every half second in which data was sent. True if the algorithm has changed. */
bool bpsr_congestion_review(struct bpsr_congestion *congestion, int fd);

/* Whether the last review found that more connections would carry more. */
bool bpsr_congestion_wants_company(const struct bpsr_congestion *congestion);

/* A review's finding, which makes no system call. */
enum bpsr_path_kind bpsr_congestion_judge(struct bpsr_congestion *congestion,
                                          struct bpsr_path path);

#endif
