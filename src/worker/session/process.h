/* What happens to a process's jobs when it exits or forks. Any thread. */
#ifndef BPSR_WORKER_PROCESS_H
#define BPSR_WORKER_PROCESS_H

#include <stdbool.h>
#include <stdint.h>

#include "bpsr.h"

/* Differs in a forked child from what it was in the parent. */
uint32_t bpsr_process_generation(void);

/* From now on exit() ends the job in good order. NULL without the memory; exit() then doesn't. */
struct bpsr_enrolment *bpsr_process_enrol(bpsr_job *job);

/* False if exit() is using the job on another thread, so that it must not be freed. */
bool bpsr_process_withdraw(struct bpsr_enrolment *enrolment, bpsr_job *job);

#endif
