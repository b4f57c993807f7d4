/* Facts about this machine and this process's share of it. They read files: not for reactors. */
#ifndef BPSR_BASE_HOST_H
#define BPSR_BASE_HOST_H

#include "base/id.h"

/* Processors that this thread may use: its affinity mask, cut to the cgroup's quota. At least 1. */
int bpsr_host_cpus(void);

/* Equal for processes on one running kernel and in one network namespace. */
struct bpsr_id bpsr_host_id(void);

void bpsr_host_name(char *out, size_t capacity);

#endif
