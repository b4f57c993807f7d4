/* A survey in Prometheus's text format. bpsr-status(1) lists the metrics. Any thread. */
#ifndef BPSR_SCHED_EXPOSITION_H
#define BPSR_SCHED_EXPOSITION_H

#include "sched/survey.h"

void bpsr_exposition_print(FILE *out, const struct bpsr_survey *survey);

#endif
