/* Keeps other machines from the ports that NCCL opens for bpsr, which uses it within one.
 *
 * NCCL_SOCKET_IFNAME can't do that. A process has one copy of NCCL, which chooses its interface
 * once, so loopback would also cut off a communicator that the trainer makes later. Instead the
 * addresses stay, and each of bpsr's listeners gets a filter that drops all but local packets. */
#ifndef BPSR_CUDA_LISTENERS_H
#define BPSR_CUDA_LISTENERS_H

#include <stdbool.h>

#define BPSR_NCCL_LIBRARY "libnccl.so.2"

/* Call it, once NCCL is loaded, on a thread of bpsr's own. It covers what NCCL does on that thread
 * and on those that descend from it, until NCCL listens on any other: then the trainer uses it too,
 * shares one of those ports, and every filter goes. False if the system doesn't allow it. */
bool bpsr_listeners_confine(void);

#endif
