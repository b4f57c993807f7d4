/* The library itself: loading it, and keeping it from the host's signals and memory. Any thread,
 * once bpsr_libfabric_load has succeeded. */
#ifndef BPSR_REACTOR_LIBFABRIC_H
#define BPSR_REACTOR_LIBFABRIC_H

#include <rdma/fabric.h>
#include <rdma/fi_errno.h>
#include <signal.h>

#include "base/error.h"

/* The rest of its interface is inline. */
struct bpsr_libfabric {
    __typeof__(&fi_version) version;
    __typeof__(&fi_getinfo) getinfo;
    __typeof__(&fi_dupinfo) dupinfo;
    __typeof__(&fi_freeinfo) freeinfo;
    __typeof__(&fi_fabric) fabric;
    __typeof__(&fi_strerror) strerror;
};

/* Only the first call does anything. It may block. */
int bpsr_libfabric_load(struct bpsr_fault *fault);

const struct bpsr_libfabric *bpsr_libfabric(void);

/* For getinfo. */
uint32_t bpsr_libfabric_version(void);

struct bpsr_signals {
    struct sigaction actions[NSIG];
};

/* Around calls in which a provider may install handlers. Only libfabric's are undone, so the host
 * and other reactors may be at work meanwhile. */
void bpsr_signals_save(struct bpsr_signals *saved);
void bpsr_signals_take_back(const struct bpsr_signals *saved);

#endif
