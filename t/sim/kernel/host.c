/* What a process would learn from its machine: the time, its identity and random bytes. */
#include "internal.h"

#include <stdio.h>
#include <sys/resource.h>
#include <time.h>

#include "base/host.h"
#include "worker/objects/process.h"

LIBC(int, clock_gettime, (clockid_t clock, struct timespec *now)) {
    (void)clock;
    *now = (struct timespec){world.now_ns / BPSR_SECOND, world.now_ns % BPSR_SECOND};
    return 0;
}

LIBC(int, getentropy, (void *bytes, size_t length)) {
    for (size_t i = 0; i < length; i++)
        ((uint8_t *)bytes)[i] = (uint8_t)dice_roll(&world.dice);
    return 0;
}

LIBC(pid_t, getpid, (void)) {
    return sim_current_process()->pid;
}

LIBC(uid_t, geteuid, (void)) {
    return 0;
}

LIBC(int, getrlimit, (int resource, struct rlimit *limit)) {
    (void)resource;
    *limit = (struct rlimit){RLIM_INFINITY, RLIM_INFINITY};
    return 0;
}

struct bpsr_id bpsr_host_id(void) {
    return bpsr_id_with_number(bpsr_id_of_text("host"), sim_current_process()->host);
}

void bpsr_host_name(char *out, size_t capacity) {
    snprintf(out, capacity, "host%d", sim_current_process()->host);
}

/* The exit hook and its list belong to the real process. */
struct bpsr_enrolment *bpsr_process_enrol(bpsr_job *job) {
    (void)job;
    return NULL;
}
