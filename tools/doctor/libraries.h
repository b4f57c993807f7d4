/* Looks for the CUDA driver, NCCL and libfabric. None is needed, so none is a problem. */
#ifndef DOCTOR_LIBRARIES_H
#define DOCTOR_LIBRARIES_H

#include "findings.h"

/* It forks, so call it before any thread starts. */
void libraries_check(struct findings *findings, const struct bpsr_settings *settings);

#endif
