/* Samples of a rank's speed, as BytePS's get_pushpull_speed gives them. No I/O. */
#ifndef BPSR_WORKER_SPEED_H
#define BPSR_WORKER_SPEED_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

enum {
    BPSR_SPEED_SAMPLES = 1024
};

/* Zero it, then set the first. */
struct bpsr_speed {
    int64_t unix_offset_ns;
    bool has_begun;
    int64_t since_ns;
    uint64_t bytes;
    _Atomic uint64_t made, taken;
    struct {
        _Atomic int64_t unix_ms;
        _Atomic uint64_t bytes_per_second;
    } samples[BPSR_SPEED_SAMPLES];
};

/* On one thread. A sample ends with the first operation that ends over 10 s after it began. */
void bpsr_speed_count(struct bpsr_speed *speed, uint64_t bytes, int64_t begun_ns, int64_t now_ns);

/* On any thread. Removes the oldest; false if there is none. */
bool bpsr_speed_take(struct bpsr_speed *speed, int64_t *unix_ms, uint64_t *bytes_per_second);

#endif
