/* The kernel's random numbers, for secrets and identities. Any thread. */
#ifndef BPSR_REACTOR_RANDOM_H
#define BPSR_REACTOR_RANDOM_H

#include <stddef.h>

/* At most 256 bytes. Returns 0 or -errno. */
int bpsr_random(void *bytes, size_t length);

#endif
