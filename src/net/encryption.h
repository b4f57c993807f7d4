/* The filter that carries a stream in TLS records. It encrypts straight from its user's memory, and
 * hands over a record's bytes only when the whole record has been verified. */
#ifndef BPSR_NET_ENCRYPTION_H
#define BPSR_NET_ENCRYPTION_H

#include "net/stream.h"
#include "net/tls.h"

/* Inserts it above *top. It frees itself when that has closed. False for a lack of memory. */
bool bpsr_encryption_start(struct bpsr_stream **top, struct bpsr_core *core,
                           const struct bpsr_secrets *secrets);

#endif
