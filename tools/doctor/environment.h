/* Checks the variables of bpsr-env(7). */
#ifndef DOCTOR_ENVIRONMENT_H
#define DOCTOR_ENVIRONMENT_H

#include "findings.h"
#include "worker/session/identity.h"

/* Reports every variable that a trainer would refuse, where it would name only the first, and
 * unsets each, so that the other checks can run. Before any thread starts. */
void environment_drop_refused(struct findings *findings);

/* The rest. Returns whether a trainer would go on to join a job, which identity then describes. */
bool environment_check(struct findings *findings, const struct bpsr_settings *settings,
                       struct bpsr_identity *identity);

/* Whether the job is this process and nothing else. */
bool environment_is_alone(const struct bpsr_identity *identity);

#endif
