/* A survey in Prometheus's text format. bpsr-status(1) lists the metrics. Any thread. */
#ifndef BPSR_OBSERVER_EXPOSITION_H
#define BPSR_OBSERVER_EXPOSITION_H

#include "observer/survey.h"

/* Of so many surveys, of a scheduler that has job_count jobs. */
void bpsr_exposition_print(FILE *out, const struct bpsr_survey *surveys, uint32_t count,
                           uint32_t job_count);

#endif
