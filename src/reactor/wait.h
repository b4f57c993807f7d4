/* How threads that are not reactors tell the time, block and are woken. Any thread. */
#ifndef BPSR_REACTOR_WAIT_H
#define BPSR_REACTOR_WAIT_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#include "base/thread.h"

#define BPSR_NEVER INT64_MAX

int64_t bpsr_clock_ns(void);

/* What to add to that clock for Unix time. */
int64_t bpsr_clock_unix_offset_ns(void);

/* BPSR_NEVER for a negative timeout. */
int64_t bpsr_deadline_ns(int timeout_ms);

/* A one-way signal. Zeroed, it is closed. What was written before it opened is visible after. */
struct bpsr_gate {
    _Atomic uint32_t state;
};

/* A waiter may reuse the gate's memory before this returns, so that must stay mapped. */
void bpsr_gate_open(struct bpsr_gate *gate);
bool bpsr_gate_is_open(const struct bpsr_gate *gate);

/* False if the deadline came first. */
bool bpsr_gate_wait(struct bpsr_gate *gate, int64_t deadline_ns);

#endif
