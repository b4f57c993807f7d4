/* How many GPUs the environment gives this machine's ranks. */
#ifndef BPSR_RUN_GPUS_H
#define BPSR_RUN_GPUS_H

/* By CUDA_VISIBLE_DEVICES, or else NVIDIA_VISIBLE_DEVICES. 0 if neither is set. */
int count_gpus(void);

#endif
