/* The scheduler as a process of its own. */
#ifndef BPSR_SCHED_DAEMON_H
#define BPSR_SCHED_DAEMON_H

#include "base/settings.h"

/* Runs a scheduler to its end, and logs its failure, if any. Returns the exit status.
 * Not on a reactor. */
int bpsr_sched_run(const struct bpsr_settings *settings);

/* Prints the token of the team with that name, and returns the exit status. */
int bpsr_sched_print_token(const struct bpsr_settings *settings, const char *name);

#endif
