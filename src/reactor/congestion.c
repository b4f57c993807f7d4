#include "reactor/congestion.h"

#include <linux/tcp.h>
#include <netinet/in.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

enum {
    FAR_US = 1000,
    /* A sample ends with either of these, and is lossy from one loss in so many segments. */
    SAMPLE_SEGMENTS = 2000,
    SAMPLE_LOSSES = 4,
    /* A full queue drops a burst now and then, even on a sound path. */
    RECENT_SAMPLES = 0xff,
    LOSSY_SAMPLES = 3,
};

static bool set_algorithm(int fd, const char *name) {
    return setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, name, strlen(name)) == 0;
}

static bool names_algorithm(const char *setting) {
    return strcmp(setting, "auto") != 0 && strcmp(setting, "system") != 0;
}

bool bpsr_congestion_is_allowed(const char *setting) {
    int fd = names_algorithm(setting) ? socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0) : -1;
    if (fd < 0)
        return true;
    bool allowed = set_algorithm(fd, setting);
    close(fd);
    return allowed;
}

bool bpsr_congestion_suits_reno(struct bpsr_congestion *congestion, struct bpsr_path path) {
    int64_t sent = (uint32_t)(path.sent - congestion->sampled.sent);
    int64_t lost = (int32_t)(path.lost - congestion->sampled.lost);
    if (sent >= SAMPLE_SEGMENTS || lost >= SAMPLE_LOSSES) {
        congestion->sampled = path;
        uint64_t samples = congestion->lossy_samples << 1 | (lost * SAMPLE_SEGMENTS >= sent);
        congestion->lossy_samples = samples;
        /* Slow to go back, since Reno gains far less on a clean path than it loses on another. */
        congestion->is_lossy =
            congestion->is_lossy ? samples != 0
                                 : __builtin_popcountll(samples & RECENT_SAMPLES) >= LOSSY_SAMPLES;
    }
    return path.round_trip_us < FAR_US && !congestion->is_lossy;
}

bool bpsr_congestion_review(struct bpsr_congestion *congestion, int fd) {
    struct tcp_info info = {0};
    if (congestion->bbr[0] == '\0' ||
        getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info}) != 0)
        return false;
    /* What arrived twice was only late, as when the peer's processors are busy. */
    struct bpsr_path path = {info.tcpi_min_rtt, info.tcpi_data_segs_out,
                             info.tcpi_total_retrans - info.tcpi_dsack_dups};
    bool suits_reno = bpsr_congestion_suits_reno(congestion, path);
    if (suits_reno == congestion->uses_reno ||
        !set_algorithm(fd, suits_reno ? "reno" : congestion->bbr))
        return false;
    congestion->uses_reno = suits_reno;
    return true;
}

void bpsr_congestion_start(struct bpsr_congestion *congestion, int fd, const char *setting) {
    *congestion = (struct bpsr_congestion){0};
    if (names_algorithm(setting))
        set_algorithm(fd, setting);
    if (strcmp(setting, "auto") != 0)
        return;
    getsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, congestion->bbr,
               &(socklen_t){sizeof congestion->bbr - 1});
    if (strncmp(congestion->bbr, "bbr", 3) != 0)
        congestion->bbr[0] = '\0';
    bpsr_congestion_review(congestion, fd);
}
