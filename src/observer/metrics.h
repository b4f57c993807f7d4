/* Serves a job's metrics over HTTP, from the process that has its scheduler. It has a thread and a
 * libevent loop of its own, and surveys the job for each request. Not on a reactor. */
#ifndef BPSR_OBSERVER_METRICS_H
#define BPSR_OBSERVER_METRICS_H

#include "net/locator.h"

struct bpsr_core;
struct bpsr_metrics;

/* Does nothing, and gives NULL, without BPSR_METRICS_PORT. core must run until it is stopped.
 * listens_at is where the scheduler binds, and job how to reach it. */
int bpsr_metrics_start(struct bpsr_metrics **metrics, const struct bpsr_settings *settings,
                       struct bpsr_core *core, const struct bpsr_endpoint *listens_at,
                       const struct bpsr_locator *job, struct bpsr_fault *fault);

/* NULL is ignored. */
void bpsr_metrics_stop(struct bpsr_metrics *metrics);

#endif
