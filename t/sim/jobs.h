/* A seed of several jobs at one scheduler. */
#ifndef BPSR_T_SIM_JOBS_H
#define BPSR_T_SIM_JOBS_H

#include "scenario.h"

/* Runs them between sim_begin and sim_end. */
void jobs_run(struct dice dice, struct jobs_tally *tally);
void jobs_print(const struct jobs_tally *tally, uint64_t trace);

#endif
