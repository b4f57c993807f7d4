/* Runs a plan: starts the children, carries their output, and ends the job. */
#ifndef BPSR_RUN_SUPERVISOR_H
#define BPSR_RUN_SUPERVISOR_H

#include "guard.h"
#include "plan.h"

/* Returns the launcher's exit status, once no descendant is left and the output is written. */
int supervise(const struct plan *plan, const struct guard *guard);

#endif
