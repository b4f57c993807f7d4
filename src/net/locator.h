/* How bpsr-status finds the jobs on a machine, whose tokens a launcher may have made. Each node
 * keeps the way to its scheduler in a memfd, which /proc shows only to those who could read its
 * environment anyway, and which goes with the process. Not on a reactor. */
#ifndef BPSR_NET_LOCATOR_H
#define BPSR_NET_LOCATOR_H

#include "net/endpoint.h"
#include "net/handshake.h"

struct bpsr_locator {
    struct bpsr_endpoint scheduler;
    struct bpsr_credentials credentials;
};

/* A descriptor for bpsr_locator_withdraw. If it is negative, the job just can't be found so. */
int bpsr_locator_publish(const struct bpsr_endpoint *scheduler,
                         const struct bpsr_credentials *credentials);
void bpsr_locator_withdraw(int fd);

/* Fills found with the different jobs of one process, or for 0 of all in this network namespace.
 * Returns how many. One that another user published names no token file. */
size_t bpsr_locator_find(int process, struct bpsr_locator *found, size_t capacity);

#endif
