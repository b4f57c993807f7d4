#include "reactor/congestion.h"

#include <linux/tcp.h>
#include <netinet/in.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/text.h"
#include "base/util.h"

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

static bool is_bbr(const char *algorithm) {
    return strncmp(algorithm, "bbr", 3) == 0;
}

static void sample_losses(struct bpsr_congestion *congestion, struct bpsr_path path) {
    int64_t sent = (uint32_t)(path.sent - congestion->sampled.sent);
    int64_t lost = (int32_t)(path.lost - congestion->sampled.lost);
    if (sent < SAMPLE_SEGMENTS && lost < SAMPLE_LOSSES)
        return;
    congestion->sampled = path;
    uint64_t samples = congestion->lossy_samples << 1 | (lost * SAMPLE_SEGMENTS >= sent);
    congestion->lossy_samples = samples;
    /* Slow to go back, since Reno gains far less on a clean path than it loses on another. */
    congestion->is_lossy = congestion->is_lossy
                               ? samples != 0
                               : __builtin_popcountll(samples & RECENT_SAMPLES) >= LOSSY_SAMPLES;
}

enum bpsr_path_kind bpsr_congestion_judge(struct bpsr_congestion *congestion,
                                          struct bpsr_path path) {
    bool is_far = path.round_trip_us >= FAR_US;
    /* A short path's queue is too brief to show, and its losses may well be from a full one.
     * BBR holds bytes back on any path, to pace them. */
    bool is_held_back = !is_bbr(congestion->current) && is_far && path.has_unsent &&
                        path.queueing_us <= path.round_trip_us / 4 + FAR_US;
    sample_losses(congestion, path);
    /* At the rate to which losses hold a far path, its samples would take a minute. */
    if (is_held_back && (int32_t)(path.lost - congestion->sampled.lost) > 0) {
        congestion->is_lossy = true;
        congestion->lossy_samples |= 1;
    }
    if (congestion->is_lossy)
        return is_held_back ? BPSR_PATH_STARVED : BPSR_PATH_LOSSY;
    return is_far ? BPSR_PATH_LONG : BPSR_PATH_SHORT;
}

static const char *best_algorithm(const struct bpsr_congestion *congestion) {
    if (is_bbr(congestion->system))
        return congestion->kind == BPSR_PATH_SHORT ? "reno" : congestion->system;
    /* Any other is somebody's choice. */
    bool is_usual =
        strcmp(congestion->system, "cubic") == 0 || strcmp(congestion->system, "reno") == 0;
    return is_usual && congestion->is_lossy ? "bbr" : congestion->system;
}

bool bpsr_congestion_review(struct bpsr_congestion *congestion, int fd) {
    struct tcp_info info = {0};
    if (congestion->system[0] == '\0' ||
        getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info}) != 0)
        return false;
    /* What arrived twice was only late, as when the peer's processors are busy. */
    struct bpsr_path path = {info.tcpi_min_rtt, info.tcpi_data_segs_out,
                             info.tcpi_total_retrans - info.tcpi_dsack_dups,
                             (uint32_t)bpsr_max((int64_t)info.tcpi_rtt - info.tcpi_min_rtt, 0),
                             info.tcpi_notsent_bytes > 0};
    congestion->kind = bpsr_congestion_judge(congestion, path);
    const char *best = best_algorithm(congestion);
    if (strcmp(best, congestion->current) == 0 || !set_algorithm(fd, best))
        return false;
    bpsr_text_copy(congestion->current, sizeof congestion->current, best);
    return true;
}

bool bpsr_congestion_wants_company(const struct bpsr_congestion *congestion) {
    return congestion->kind == BPSR_PATH_STARVED && !is_bbr(congestion->current);
}

void bpsr_congestion_start(struct bpsr_congestion *congestion, int fd, const char *setting) {
    *congestion = (struct bpsr_congestion){0};
    if (names_algorithm(setting))
        set_algorithm(fd, setting);
    if (strcmp(setting, "auto") != 0)
        return;
    getsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, congestion->system,
               &(socklen_t){sizeof congestion->system - 1});
    memcpy(congestion->current, congestion->system, sizeof congestion->current);
    bpsr_congestion_review(congestion, fd);
}
