/* A survey in Prometheus's text format. bpsr-status(1) lists the metrics. Any thread. */
#ifndef BPSR_OBSERVER_EXPOSITION_H
#define BPSR_OBSERVER_EXPOSITION_H

#include "observer/survey.h"

void bpsr_exposition_print(FILE *out, const struct bpsr_survey *survey);

#endif
