/* Reads and fills the public structs, which may come from a program built against an older or a
 * newer header. Any thread. */
#ifndef BPSR_WORKER_ABI_H
#define BPSR_WORKER_ABI_H

#include <stdbool.h>
#include <string.h>

#include "base/error.h"

/* Copies given, or the defaults for NULL, into ours. BPSR_ERR_ARGUMENT means that nothing could be
 * read; BPSR_ERR_UNSUPPORTED, that ours is filled but given sets more. */
static inline int bpsr_abi_read(void *ours, size_t our_bytes, const void *given, size_t least_bytes,
                                const char *name, struct bpsr_fault *fault) {
    memset(ours, 0, our_bytes);
    if (given == NULL)
        return 0;
    size_t bytes = *(const size_t *)given;
    if (bytes < least_bytes || bytes > 4096 || bytes % sizeof(void *) != 0)
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT, "%s.struct_size is %zu; set it to sizeof(%s)",
                         name, bytes, name);
    memcpy(ours, given, bytes < our_bytes ? bytes : our_bytes);
    for (size_t i = our_bytes; i < bytes; i++) {
        if (((const unsigned char *)given)[i] != 0)
            return bpsr_fail(fault, BPSR_ERR_UNSUPPORTED,
                             "%s sets a field that libbpsr %s doesn't know; upgrade the library",
                             name, bpsr_version());
    }
    return 0;
}

static inline bool bpsr_abi_can_write(const void *given) {
    return given != NULL && *(const size_t *)given >= sizeof(size_t);
}

/* Copies as much of ours as given has room for, and leaves that size in its struct_size. */
static inline void bpsr_abi_write(void *given, const void *ours, size_t our_bytes) {
    size_t bytes = *(size_t *)given < our_bytes ? *(size_t *)given : our_bytes;
    memcpy(given, ours, bytes);
    *(size_t *)given = bytes;
}

#endif
