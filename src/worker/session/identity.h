/* Finds the job: who this process is, and where the scheduler is. bpsr(7) gives the rules. */
#ifndef BPSR_WORKER_IDENTITY_H
#define BPSR_WORKER_IDENTITY_H

#include "net/control.h"

struct bpsr_identity {
    struct bpsr_application application;
    struct bpsr_endpoint scheduler;
    bool scheduler_is_embedded, hosts_scheduler;
    bool listens_everywhere; /* Its scheduler does, on this machine, and it dials loopback. */
    bool announces_port;     /* Its peers learn that scheduler's port from it. */
    const char *warning;     /* Static text, if the settings ask for daemons that won't be used. */
};

/* Where the scheduler that this rank hosts is to listen. Port 0 is a free one. */
static inline struct bpsr_endpoint bpsr_identity_listens_at(const struct bpsr_identity *identity) {
    return identity->listens_everywhere ? (struct bpsr_endpoint){.port = identity->scheduler.port}
                                        : identity->scheduler;
}

/* Not on a reactor. Returns 0 or BPSR_ERR_CONFIG. */
int bpsr_identity_find(struct bpsr_identity *identity, const bpsr_config *config,
                       const struct bpsr_settings *settings, struct bpsr_fault *fault);

/* The same after a rendezvous, which has put the scheduler in rank 0 at embedded or, for NULL, at
 * DMLC_PS_ROOT_URI. An empty host is all of this machine's, and port 0 a free one. */
int bpsr_identity_agree(struct bpsr_identity *identity, const bpsr_config *config,
                        const struct bpsr_settings *settings, const struct bpsr_endpoint *embedded,
                        struct bpsr_fault *fault);

#endif
