/* Keeps other machines from the ports that NCCL opens for bpsr, which uses it within one. Any
 * thread.
 *
 * NCCL_SOCKET_IFNAME can't do that. A process has one copy of NCCL, which chooses its interface
 * once, so loopback would also cut off a communicator that the trainer makes later. Instead the
 * addresses stay, and each of bpsr's listeners gets a filter that drops all but local packets. */
#ifndef BPSR_CUDA_LISTENERS_H
#define BPSR_CUDA_LISTENERS_H

/* Before the socket listens. */
void bpsr_listeners_confine(int fd);

/* For good, since the trainer's communicators share one of those ports. */
void bpsr_listeners_open(void);

#endif
