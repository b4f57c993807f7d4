/* All that nccl.h needs of CUDA's runtime. configure falls back on this folder where the real
 * headers are incomplete, as in the wheels that come with torch. */
#ifndef BPSR_CUDA_BARE_RUNTIME_H
#define BPSR_CUDA_BARE_RUNTIME_H

#include <cuda.h>

typedef CUstream cudaStream_t;
typedef CUevent cudaEvent_t;

#endif
