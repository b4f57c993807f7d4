/* bpsr_credentials_load for a reactor, which must not wait for a file: it runs on a thread of its
 * own. On one core. */
#ifndef BPSR_NET_FETCH_H
#define BPSR_NET_FETCH_H

#include "net/credentials.h"
#include "reactor/reactor.h"

struct bpsr_fetch {
    struct bpsr_fetched {
        struct bpsr_fault fault;
        struct bpsr_credentials credentials; /* With the token, unless there is a fault. */
    } result;

    struct bpsr_core *core;
    void (*done)(struct bpsr_fetch *fetch);
    struct iovec vector;
    struct bpsr_io io; /* Busy until done runs. Cancelling it abandons the thread. */
};

/* Returns 0, and then done runs once, later; or the status of result's fault. */
int bpsr_fetch_start(struct bpsr_fetch *fetch, struct bpsr_core *core,
                     const struct bpsr_credentials *credentials, const struct bpsr_log *log,
                     void (*done)(struct bpsr_fetch *fetch));

#endif
