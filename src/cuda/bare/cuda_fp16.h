/* nccl.h includes this, and uses nothing from it. See cuda_runtime.h. */
