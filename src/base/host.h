/* Facts about this machine and this process's share of it. They read files: not for reactors. */
#ifndef BPSR_BASE_HOST_H
#define BPSR_BASE_HOST_H

#include <stdbool.h>

#include "base/id.h"
#include "base/ip.h"
#include "base/parse.h"

/* This thread's part of the processors, when so many processes share its cgroup: an equal part of
 * the cpuset and the quota, or its affinity mask if that is smaller. At least 1. */
int bpsr_host_cpus(int64_t sharers);

/* Where this thread may run, and for how long. */
struct bpsr_allowance {
    uint64_t cpus[BPSR_MAX_CPUS / 64]; /* A bit for each in its affinity mask. */
    int64_t quota;                     /* Its cgroup's, in processors; INT64_MAX without one. */
};

void bpsr_host_allowance(struct bpsr_allowance *allowance);

/* Whether so many threads could run all the time without using up the quota. */
bool bpsr_host_has_time_for(int64_t threads);

/* Whether this thread's affinity mask holds the CPU, which is below BPSR_MAX_CPUS. */
bool bpsr_host_allows_cpu(int cpu);

/* The same for any CPU that a file of sysfs lists, which never waits. False without the file. */
bool bpsr_host_allows_any_cpu_in(const char *path);

/* Confines this thread to the CPU. Returns 0 or an errno. */
int bpsr_host_pin_thread(int cpu);

/* How many reactors each of so many processes needs, to keep this machine's link full while it
 * encrypts. interface lists its cards; if it is empty, that is the fastest with an address. */
int64_t bpsr_host_cipher_reactors(const char *interface, int64_t sharers);

/* The default numbers of reactors in a process with so many processors. for_cipher is the number
 * above, or 0 if the process won't encrypt. */
int64_t bpsr_worker_reactors_for(int64_t cpus, int64_t for_cipher);
int64_t bpsr_server_reactors_for(int64_t cpus, int64_t for_cipher);

/* Equal for processes on one running kernel and in one network namespace. */
struct bpsr_id bpsr_host_id(void);

void bpsr_host_name(char *out, size_t capacity);

/* Those by which other machines may know this one, with IPv4 first. Returns how many. */
uint32_t bpsr_host_addresses(struct bpsr_ip *addresses, uint32_t capacity);

#endif
