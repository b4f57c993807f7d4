/* What rank 0 makes of the introductions of a rendezvous: the job's name, its secret and where its
 * scheduler is. introductions has every rank's, its own first. Not on a reactor. */
#ifndef BPSR_WORKER_ARRANGEMENT_H
#define BPSR_WORKER_ARRANGEMENT_H

#include "worker/session/invitation.h"

struct bpsr_arrangement {
    char nonce[BPSR_TEXT_BYTES];
    bool uses_daemons;
    /* Port 0 is a free one. Without a host it listens on all of the machine's, which own lists. */
    struct bpsr_endpoint scheduler;
    struct bpsr_addresses own;
    bool has_secret; /* To hand out. */
    uint8_t secret[BPSR_SEALING_BYTES];
};

int bpsr_arrangement_make(struct bpsr_arrangement *arrangement,
                          const struct bpsr_introduction *introductions,
                          const struct bpsr_settings *settings, int64_t deadline_ns,
                          struct bpsr_fault *fault);

/* Writes one rank's invitation, once the arrangement has the scheduler's port. */
int bpsr_arrangement_invite(const struct bpsr_arrangement *arrangement,
                            const struct bpsr_introduction *introductions, uint32_t rank,
                            const struct bpsr_key_pair *keys, void *message,
                            struct bpsr_fault *fault);

#endif
