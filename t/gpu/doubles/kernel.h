/* What the files of NCCL's double share. Ranks may be processes, and talk over Unix sockets. */
#ifndef BPSR_TEST_GPU_KERNEL_H
#define BPSR_TEST_GPU_KERNEL_H

#include <nccl.h>
#include <stdatomic.h>

#include "bpsr.h"
#include "double.h"

struct ncclComm {
    int rank, size, gpu;
    int peers[DOUBLE_MOST_GPUS]; /* Sockets; -1 until connected. */
    int listener;
    ncclUniqueId id;
    bool is_connected, is_finalized;
    _Atomic ncclResult_t error;
    atomic_bool is_aborted;
    struct kernel *unlaunched; /* Of a group that has given ncclInProgress. */
    int polls_left;
    int scaling_count;
    struct scaling {
        ncclDataType_t type;
        double factor;
    } scalings[8];
};

/* What all ranks' calls must agree on. */
struct signature {
    enum verb {
        ALL_REDUCE,
        REDUCE,
        REDUCE_SCATTER,
        BROADCAST,
        ALL_GATHER,
        MESSAGE,
    } verb;
    int root; /* Or a message's sender. */
    size_t count;
    ncclDataType_t type;
    ncclRedOp_t rule;
    double factor; /* For each input. */
};

struct kernel {
    struct kernel *next;
    ncclComm_t comm;
    cudaStream_t stream;
    struct signature signature;
    int peer; /* Of a message. */
    struct double_access in, out;
};

/* Launched, and not over. */
extern atomic_int kernels_in_process;

size_t element_bytes(ncclDataType_t type);

/* 0 for an integer type. */
bpsr_type float_type(ncclDataType_t type);

/* On its stream's thread. Frees it. Like a real one, it waits for a dead peer until it is aborted.
 */
void run_kernel(void *kernel, bool alive);

#endif
