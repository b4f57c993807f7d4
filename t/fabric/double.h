/* A stand-in for libfabric that plays EFA, and aborts when one of hardware's rules is broken.
 * Messages are datagrams between abstract sockets.
 *
 * It has four devices if FABRIC_DOUBLE is set. They have no connections, no wait descriptor, and
 * small messages. They need registered memory, which counts against ulimit -l, read it late, send
 * out of order, and refuse the first sends to a peer. With FABRIC_DOUBLE=broken no endpoint opens.
 *
 * While the working directory has a file "fabric-down", messages vanish. While it has
 * "fabric-failing", sends complete with an error. */
#ifndef FABRIC_DOUBLE_H
#define FABRIC_DOUBLE_H

#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/list.h"

#define RULE(condition) ((condition) ? (void)0 : broken(#condition))

static inline _Noreturn void broken(const char *rule) {
    fprintf(stderr, "libfabric's double: this must hold: %s\n", rule);
    abort();
}

/* Zeroed. */
static inline void *allocate(size_t bytes) {
    void *memory = calloc(1, bytes);
    RULE(memory != NULL);
    return memory;
}

enum {
    LARGEST_MESSAGE = 8928
};

bool forks_are_safe(void);

/* As several real providers do. */
void take_over_signal(int number);

int open_domain(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **opened,
                void *context);

#endif
