/* The library itself: loading it, keeping it from the host's signals, and choosing a provider.
 * Any thread, once bpsr_libfabric_find has succeeded. */
#ifndef BPSR_REACTOR_LIBFABRIC_H
#define BPSR_REACTOR_LIBFABRIC_H

#include <rdma/fabric.h>
#include <rdma/fi_errno.h>
#include <signal.h>

#include "reactor/fabric/fabric.h"

/* The rest of its interface is inline. */
struct bpsr_libfabric {
    __typeof__(&fi_version) version;
    __typeof__(&fi_getinfo) getinfo;
    __typeof__(&fi_dupinfo) dupinfo;
    __typeof__(&fi_freeinfo) freeinfo;
    __typeof__(&fi_fabric) fabric;
    __typeof__(&fi_strerror) strerror;
};

/* Loads it, once, and describes the device that would be chosen. It may block. */
int bpsr_libfabric_find(struct bpsr_fabric_device *device, const char *wanted,
                        struct bpsr_fault *fault);

const struct bpsr_libfabric *bpsr_libfabric(void);

/* near may be NULL. The caller frees *chosen with freeinfo. */
int bpsr_libfabric_choose(struct fi_info **chosen, const char *wanted,
                          const struct bpsr_address *near, struct bpsr_fault *fault);

struct bpsr_signals {
    struct sigaction actions[NSIG];
};

/* Around calls in which a provider may install handlers. Only libfabric's are undone, so the host
 * and other reactors may be at work meanwhile. */
void bpsr_signals_save(struct bpsr_signals *saved);
void bpsr_signals_take_back(const struct bpsr_signals *saved);

#endif
