/* One rank's part in a benchmark: its job, its clock and keeping step with the other ranks.
 * A call that fails says why, fails the job and ends the process, so none returns a status. */
#ifndef BPSR_BENCH_BENCH_H
#define BPSR_BENCH_BENCH_H

#include <stddef.h>
#include <stdint.h>
#include <time.h>

#include "base/error.h"
#include "bpsr.h"
#include "options.h"

struct bench {
    const struct options *options;
    bpsr_job *job;
    struct device *device; /* NULL unless the tensors are on a GPU. */
    int rank, size;
    int64_t join_ns;   /* How long this rank waited for the job to assemble. */
    uint64_t fills;    /* Tensors filled so far. Equal on all ranks. */
    int64_t own_wrong; /* Wrong elements that this rank has seen. */
};

/* settings is as in bpsr_config, or NULL. */
void bench_join(struct bench *bench, const struct options *options, const char *const *settings);

/* Waits for all ranks and leaves the job. Returns the exit status, which is a failure on every
 * rank if any saw a wrong element. */
int bench_leave(struct bench *bench);

_Noreturn void bench_fail(const struct bench *bench, const char *format, ...) BPSR_PRINTF(2, 3);

/* Fails with bpsr_error() if status is negative. */
void bench_require(const struct bench *bench, int status);

/* Zeroed memory, for free(). */
void *bench_allocate(const struct bench *bench, size_t count, size_t item_bytes);

bpsr_info bench_info(const struct bench *bench);

/* Begins a timed part once every rank is ready, and returns the time. */
int64_t bench_start(const struct bench *bench);

/* Ends a timed part: waits until every rank has, and returns the longest elapsed_ns. */
int64_t bench_stop(const struct bench *bench, int64_t elapsed_ns);

/* Combines one number from each rank. */
int64_t bench_combine(const struct bench *bench, int64_t value, bpsr_rule rule);

/* Every rank's value in rank order, for free(). */
int64_t *bench_gather(const struct bench *bench, int64_t value);

int64_t clock_ns(clockid_t clock);
int64_t now_ns(void);
void sleep_until(int64_t deadline_ns);

#endif
