/* Stands in for ps-lite's test_benchmark, with which BytePS's users check a cluster's network. */
#ifndef BPSR_BENCH_PSLITE_H
#define BPSR_BENCH_PSLITE_H

#include "base/settings.h"
#include "options.h"

/* Plays the role that settings names, always over the network. Returns the exit status. */
int pslite_run(const struct options *options, const struct bpsr_settings *settings);

#endif
