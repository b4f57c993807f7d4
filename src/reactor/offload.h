/* A call that may block for long, made on a thread of its own for a reactor. Any thread. */
#ifndef BPSR_REACTOR_OFFLOAD_H
#define BPSR_REACTOR_OFFLOAD_H

#include <stddef.h>

/* Runs work with a copy of request, and a reply that starts zeroed. Both are wiped afterwards.
 * Returns a descriptor from which one receive gives the reply, or -errno. Closing it abandons the
 * call, so the request must point to nothing that may go away. */
int bpsr_offload(void (*work)(const void *request, void *reply), const void *request,
                 size_t request_bytes, size_t reply_bytes);

#endif
