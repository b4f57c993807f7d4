/* Takes a secret from rank 0 to another rank by a way that strangers can read, with an X25519
 * exchange. It proves nobody's identity. Any thread. */
#ifndef BPSR_WORKER_SEALING_H
#define BPSR_WORKER_SEALING_H

#include <stdint.h>

#include "base/error.h"

enum {
    BPSR_SEALING_BYTES = 32
};

struct bpsr_key_pair {
    uint8_t private_key[BPSR_SEALING_BYTES], public_key[BPSR_SEALING_BYTES];
};

int bpsr_key_pair_make(struct bpsr_key_pair *pair, struct bpsr_fault *fault);

/* Seals secret in place, and at the other end unseals it. Two pairs may carry only one secret. */
int bpsr_secret_mask(uint8_t secret[BPSR_SEALING_BYTES], const struct bpsr_key_pair *own,
                     const uint8_t their_public_key[BPSR_SEALING_BYTES], struct bpsr_fault *fault);

#endif
