/* The two halves of bpsr_init_start, between which a rendezvous comes. On callers' threads. */
#ifndef BPSR_WORKER_START_H
#define BPSR_WORKER_START_H

#include "worker/session/job.h"

/* Fills config from given, which may be NULL, and settings from that and the environment. */
int bpsr_config_load(bpsr_config *config, struct bpsr_settings *settings, const bpsr_config *given,
                     struct bpsr_fault *fault);

/* Begins to join. If the identity announces a port, the job's own has it on return. A failure
 * becomes this thread's error. */
int bpsr_job_create(bpsr_job **job, const struct bpsr_settings *settings,
                    const struct bpsr_identity *identity, struct bpsr_dial_watcher *watcher);

/* Shuts down and clears *job, which may be NULL. Keeps this thread's error, and returns status. */
int bpsr_job_abandon(bpsr_job **job, int status);

#endif
