/* What each reactor has done. Its own thread writes them; others read after it has stopped. */
#ifndef BPSR_BASE_COUNTERS_H
#define BPSR_BASE_COUNTERS_H

#include <stdint.h>

/* bpsr(7) explains each. */
#define BPSR_COUNTERS(X)                                                                           \
    X(turns)                                                                                       \
    X(mail_from_other_cores)                                                                       \
    X(pool_bytes)                                                                                  \
    X(board_calls)                                                                                 \
    X(partitions)                                                                                  \
    X(partitions_from_other_cores)                                                                 \
    X(partitions_announced)                                                                        \
    X(pushed_bytes)                                                                                \
    X(pulled_bytes)                                                                                \
    X(asked_bytes)                                                                                 \
    X(shared_bytes)                                                                                \
    X(rdma_bytes)                                                                                  \
    X(staged_bytes)                                                                                \
    X(nccl_bytes)                                                                                  \
    X(slots)                                                                                       \
    X(slots_abandoned)                                                                             \
    X(summed_bytes)                                                                                \
    X(local_summed_bytes)                                                                          \
    X(handed_over_bytes)                                                                           \
    X(connections_resumed)                                                                         \
    X(salvaged_bytes)                                                                              \
    X(connections_dropped)

struct bpsr_counters {
#define BPSR_DECLARE_COUNTER(name) uint64_t name;
    BPSR_COUNTERS(BPSR_DECLARE_COUNTER)
#undef BPSR_DECLARE_COUNTER
};

#endif
