/* Tells the launcher, if BPSR_NOTIFY_SOCKET names one, which node this process is and which node
 * has caused a failure. A notice that can't be sent at once is lost. Any thread. */
#ifndef BPSR_BASE_NOTIFY_H
#define BPSR_BASE_NOTIFY_H

#include "base/settings.h"

/* One datagram, to the abstract Unix socket of that name. */
struct bpsr_notice {
    int32_t status; /* A fault's, or 0 on joining a job. */
    uint32_t cause;
    struct bpsr_node_id node; /* The fault's culprit, or the sender. */
};

void bpsr_notify_joined(const struct bpsr_settings *settings, struct bpsr_node_id self);
void bpsr_notify_failed(const struct bpsr_settings *settings, const struct bpsr_fault *fault);

/* How a fault from a reactor reaches the caller of the API, who may exit at once: it becomes this
 * thread's, the launcher hears of it, and the log is flushed. Returns its status. */
int bpsr_fault_deliver(const struct bpsr_settings *settings, const struct bpsr_fault *fault);

#endif
