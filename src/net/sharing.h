/* The filter that lets a link use shared memory. Frames still cross the socket, so order,
 * heartbeats and closing are the same, but a large body stays in the sender's arena and the frame
 * names its block. While there is no mapping or no free block, bodies cross the socket too: shared
 * memory never makes anything wait. */
#ifndef BPSR_NET_SHARING_H
#define BPSR_NET_SHARING_H

#include "net/link.h"

/* Inserts it above the link's socket, if there is the memory. */
void bpsr_sharing_start(struct bpsr_link *link, const struct bpsr_connection *connection);

#endif
