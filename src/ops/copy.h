/* Any thread. */
#ifndef BPSR_OPS_COPY_H
#define BPSR_OPS_COPY_H

#include <stddef.h>

/* memcpy for a destination that won't be read soon, and so should not push the rest out of the
 * cache. */
void bpsr_copy_past_cache(void *to, const void *from, size_t bytes);

#endif
