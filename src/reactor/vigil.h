/* How a caller's thread waits for what may be microseconds away, in this process or in another: it
 * spins, then yields its processor, and then sleeps on an event count. Any thread. */
#ifndef BPSR_REACTOR_VIGIL_H
#define BPSR_REACTOR_VIGIL_H

#include "reactor/wait.h"

/* Zeroed, it is ready. It may lie in shared memory. */
struct bpsr_event_count {
    _Atomic uint32_t state;
};

/* After a sequentially consistent change to what a vigil may be waiting for. It makes a system call
 * only if one is asleep. */
void bpsr_event_count_notify(struct bpsr_event_count *count);

/* The most eager way of waiting that is allowed. */
enum bpsr_eagerness {
    BPSR_SLEEPS,
    BPSR_YIELDS,
    BPSR_SPINS,
};

/* Zero it, then set the first two. */
struct bpsr_vigil {
    struct bpsr_event_count *count;
    enum bpsr_eagerness eagerness;

    int64_t since_ns, now_ns; /* 0 while it spins, which reads no clock. */
    uint32_t spins, key;
};

/* Lets some time pass, and at most until deadline_ns. The caller looks at its condition after each
 * call, with sequentially consistent loads. */
void bpsr_vigil_keep(struct bpsr_vigil *vigil, int64_t deadline_ns);

#endif
