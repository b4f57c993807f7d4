/* A whole job in this process, through the public API alone. Unless a layout says otherwise, each
 * rank is a machine of its own on loopback, with its own embedded server; rank r has r + 1
 * reactors. With TEST_RDMA set, its lanes use libfabric.
 */
#ifndef BPSR_TEST_CLUSTER_H
#define BPSR_TEST_CLUSTER_H

#include "support.h"

enum {
    MOST_RANKS = 4
};

struct cluster {
    bpsr_job *jobs[MOST_RANKS];
    uint32_t size, server_count;
    const char *setting; /* One more for every rank, or NULL. */
    const char *layout;  /* A digit for each rank's machine, or NULL. */
    pthread_t servers[MOST_RANKS], scheduler;
    bool has_scheduler;
    enum bpsr_io_choice io;
    char address[32];
    int port_holder, descriptors_before;
    int statuses[MOST_RANKS]; /* Of bpsr_shutdown. */
};

/* Starts no rank. */
void cluster_prepare(struct cluster *cluster, void **state, uint32_t size);

/* Doesn't wait for the job to assemble. */
void cluster_start_rank(struct cluster *cluster, uint32_t rank);

/* Both of the above, with a thread for each rank, and waits. */
void cluster_open(struct cluster *cluster, void **state, uint32_t size);

/* The same, with so many bpsr-servers as threads. */
void cluster_open_with_servers(struct cluster *cluster, void **state, uint32_t size,
                               uint32_t server_count);

/* The same, on the machines of a layout such as "0011". */
void cluster_open_on(struct cluster *cluster, void **state, const char *layout,
                     uint32_t server_count);

/* With a bpsr-sched as a thread. Only such a job can add a server, which waits until rank 0 uses
 * it. */
void cluster_open_at_scheduler(struct cluster *cluster, void **state, uint32_t size);
void cluster_add_server(struct cluster *cluster);

/* Ways for four ranks to share machines. */
#define SHARED_LAYOUTS "0000", "0011", "0100", "0120"

/* Shuts down the ranks that are left, and fails if that leaves a descriptor open. */
void cluster_end(struct cluster *cluster);

/* The same, for a job that must not have failed. */
void cluster_close(struct cluster *cluster);

/* Releases op and gives its status, or fails the test if it never finishes. */
int finish(bpsr_op *op);

/* Random integers that follow from seed and rank, and the check of their sum over all ranks. */
uint32_t *tensor_new(uint64_t seed, uint32_t rank, size_t count);
void tensor_check_sum(const uint32_t *tensor, uint64_t seed, uint32_t size, size_t count);

static inline int sum_in_place(bpsr_job *job, uint32_t *tensor, size_t count,
                               const bpsr_options *options, bpsr_op **op) {
    return bpsr_push_pull(job, tensor, tensor, count, BPSR_INT32, BPSR_SUM, options, op);
}

#endif
