/* The two messages of a rendezvous: each rank's introduction to rank 0, and its invitation in
 * return. Both have BPSR_RENDEZVOUS_BYTES, and come by a way that anyone may write to. Any thread.
 */
#ifndef BPSR_WORKER_INVITATION_H
#define BPSR_WORKER_INVITATION_H

#include "net/endpoint.h"
#include "worker/session/addresses.h"
#include "worker/session/sealing.h"

struct bpsr_introduction {
    uint32_t rank, size;
    struct bpsr_id host;
    uint8_t counts_other_machines; /* Its launcher does, even if they share a host. */
    uint8_t names_scheduler, has_secret, is_open, encrypts;
    uint8_t public_key[BPSR_SEALING_BYTES];
    struct bpsr_addresses store; /* As this rank resolves the store's host. */
};

struct bpsr_invitation {
    struct bpsr_fault refusal; /* With a status, nothing else is set. */
    uint8_t guest_key[BPSR_SEALING_BYTES], host_key[BPSR_SEALING_BYTES];
    char nonce[BPSR_TEXT_BYTES];
    uint8_t uses_daemons;             /* Then nothing below is set. */
    struct bpsr_endpoint scheduler;   /* Without a host, it listens everywhere. */
    struct bpsr_addresses candidates; /* In that case, for a rank of another machine. */
    uint8_t has_secret;
    uint8_t sealed_secret[BPSR_SEALING_BYTES];
};

void bpsr_introduction_write(void *message, struct bpsr_introduction *introduction);
void bpsr_invitation_write(void *message, struct bpsr_invitation *invitation);

/* rank is the one that should have written it. The second gives a refusal as its own failure. */
int bpsr_introduction_read(struct bpsr_introduction *introduction, const void *message,
                           uint32_t rank, struct bpsr_fault *fault);
int bpsr_invitation_read(struct bpsr_invitation *invitation, const void *message,
                         struct bpsr_fault *fault);

#endif
