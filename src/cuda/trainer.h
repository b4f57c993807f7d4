/* Whether the trainer uses NCCL too. Any thread.
 *
 * The kernels of two communicators can deadlock if they start in different orders on two GPUs, and
 * the trainer's order is not bpsr's to choose. So bpsr gives way. No communicator is made without
 * listening on a socket, and there the trainer's first waits until every reservation is back. */
#ifndef BPSR_CUDA_TRAINER_H
#define BPSR_CUDA_TRAINER_H

#include <stdbool.h>

#define BPSR_NCCL_LIBRARY "libnccl.so.2"

/* Call it, once NCCL is loaded, on a thread of bpsr's own. What NCCL does on that thread and on
 * those that descend from it is bpsr's, and the rest the trainer's. False if the system doesn't
 * allow it: the trainer then counts as using NCCL, and no port is confined. */
bool bpsr_trainer_watch(void);

/* It has, or has begun to, at any time. False until it is watched. */
bool bpsr_trainer_uses_nccl(void);

/* False if the trainer uses NCCL. Otherwise it can't begin to until the release, which must not
 * depend on its threads. Neither call waits. */
bool bpsr_nccl_reserve(void);
void bpsr_nccl_release(void);

#endif
