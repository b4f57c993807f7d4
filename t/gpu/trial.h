/* One rank of t/gpu/trial, and what its scenarios share. They use the public API alone, and the
 * same code runs on the doubles and on a real GPU. */
#ifndef BPSR_TEST_GPU_TRIAL_H
#define BPSR_TEST_GPU_TRIAL_H

#include <stdio.h>

#include "cuda/driver.h"
#include "doubles/double.h"
#include "numbers.h"

#define PATIENCE_MS 60000

enum {
    MOST_RANKS = 8
};

struct trial {
    int rank, size, gpu;
    const char *layout, *gpus; /* A digit for each rank. */
    const char *address;       /* The scheduler's. */
    bool has_daemons;
    bpsr_job *job;        /* NULL once a scenario has ended it. */
    const char *argument; /* What follows the scenario's colon. */
    size_t scale;         /* Bytes in a partition, to which tensors are sized. */
    uint64_t random;

    struct bpsr_driver driver;
    CUdevice device;
    CUstream stream;
    struct {
        __typeof__(&double_fail) fail; /* All NULL on a real driver. */
        __typeof__(&double_calls) calls;
        __typeof__(&double_pinned_bytes) pinned_bytes;
        __typeof__(&double_objects) objects;
    } doubles;
};

_Noreturn void give_up(const char *file, int line, const char *format, ...) BPSR_PRINTF(3, 4);
void require_status(int status, int expected, const char *mention, const char *file, int line);

#define REQUIRE(condition) ((condition) ? (void)0 : give_up(__FILE__, __LINE__, "%s", #condition))
#define REQUIRE_OK(call) require_status(call, 0, NULL, __FILE__, __LINE__)
#define REQUIRE_ERROR(call, status, mention)                                                       \
    require_status(call, status, mention, __FILE__, __LINE__)
#define CUDA(function, ...)                                                                        \
    REQUIRE_OK(                                                                                    \
        BPSR_DRIVER_CALL(&trial->driver, trial->gpu, bpsr_thread_fault(), function, __VA_ARGS__))

#define ON_GPU(...) BPSR_OPTIONS(.memory = BPSR_MEMORY_CUDA, __VA_ARGS__)

/* Releases op and gives its status, or gives up if it never finishes. */
int finish(bpsr_op *op);
void meet(struct trial *trial);

uint64_t next_random(uint64_t *state);

/* Floats between -2 and 2, and any bits for the other types. */
void fill_randomly(uint64_t *state, void *elements, size_t count, bpsr_type type);

/* The same bytes twice: on the GPU, and in pinned memory. Both are NULL if there are none. */
struct tensor {
    uint8_t *gpu, *host;
    size_t bytes;
};

struct tensor tensor_new(struct trial *trial, size_t bytes);
void tensor_free(struct trial *trial, struct tensor tensor);

/* Neither waits. */
void tensor_upload(struct trial *trial, struct tensor tensor, CUstream stream);
void tensor_download(struct trial *trial, struct tensor tensor, CUstream stream);

/* A tensor of int32 that follows from seed and the rank, on its way to the GPU in stream. */
struct tensor addend_new(struct trial *trial, uint64_t seed, size_t count, CUstream stream);

/* Checks it against the sum over the ranks in the mask, and frees it. */
void addend_check(struct trial *trial, struct tensor tensor, uint64_t seed, unsigned ranks,
                  CUstream stream);

bpsr_op *start_sum(struct trial *trial, struct tensor tensor, const bpsr_options *options);

/* A whole push-pull, checked. */
void sum_once(struct trial *trial, uint64_t seed, size_t count);

CUstream stream_new(struct trial *trial);

/* Stops a stream until hold_release, which frees the hold. */
struct hold *hold_stream(struct trial *trial, CUstream stream);
void hold_release(struct hold *hold);

/* results.c */
void try_types(struct trial *trial), try_collectives(struct trial *trial);
void try_launches(struct trial *trial);
void try_extremes(struct trial *trial), try_empty_start(struct trial *trial);

/* compression.c */
void try_compression(struct trial *trial);

/* order.c */
void try_load(struct trial *trial), try_held(struct trial *trial),
    try_overtaking(struct trial *trial);
void try_join(struct trial *trial), try_threads(struct trial *trial),
    try_priority(struct trial *trial);
void try_chain(struct trial *trial);

/* servers.c. It runs the daemons of the current folder. */
void start_scheduler(const struct trial *trial);
void try_servers(struct trial *trial), try_servers_dying(struct trial *trial);

/* failures.c */
void try_refusals(struct trial *trial), try_failure(struct trial *trial),
    try_death(struct trial *trial);
void try_all_slow(struct trial *trial), try_all_stuck(struct trial *trial);
void try_stale(struct trial *trial), try_failed_blocks(struct trial *trial);
void try_leaving(struct trial *trial), try_stuck(struct trial *trial),
    try_error(struct trial *trial);
void try_misuse(struct trial *trial), try_calls(struct trial *trial);

/* nccl.c */
void try_groups(struct trial *trial), try_remaining(struct trial *trial);
void try_trainer(struct trial *trial), try_one_trainer(struct trial *trial);
void call_nccl_out_of_order(struct trial *trial, struct tensor tensor);

/* listeners.c */
void try_listeners(struct trial *trial);

/* speed.c */
void try_speed(struct trial *trial);

#endif
