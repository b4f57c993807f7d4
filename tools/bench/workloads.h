/* What bpsr-bench can time. Each runs on every rank with one type and rule, and reports its rows.
 *
 * An iteration is fill, bench_start, the operations, bench_stop, check. The two barriers keep one
 * rank's filling and checking out of another's time, which matters where ranks share cores. */
#ifndef BPSR_BENCH_WORKLOADS_H
#define BPSR_BENCH_WORKLOADS_H

#include "bench.h"
#include "pattern.h"
#include "report.h"

typedef void workload_run(struct bench *bench, const struct pattern *pattern,
                          struct report *report);

/* One operation at each size. */
workload_run run_sweep;

/* The named tensors of a list, all in flight at once. */
workload_run run_list;

/* A series of small push-pulls, each waited for before the next. Reports the mean of one. */
workload_run run_latency;

/* The reduction kernel and memcpy, on the calling thread. */
workload_run run_kernels;

/* A compressor's work at a worker and at a server, on the calling thread. */
workload_run run_codecs;

/* A small tensor of higher priority, submitted while a large one is under way. */
workload_run run_priority;

/* Many named tensors: in one order everywhere, and in each rank's own order and priorities. */
workload_run run_shuffle;

/* One tensor, with the last rank late. Reports each rank's peak memory. */
workload_run run_late;

/* One push-pull, then nothing. Reports the processor time that each rank uses meanwhile. */
workload_run run_idle;

#endif
