/* One process that the supervisor starts. It is killed if the supervisor dies. */
#ifndef BPSR_RUN_CHILD_H
#define BPSR_RUN_CHILD_H

#include <signal.h>
#include <sys/resource.h>

#include "notices.h"
#include "plan.h"
#include "stream.h"

struct child {
    const struct child_plan *plan;
    pid_t pid; /* 0 unless it is running. */
    int wait_status;
    int64_t ended_ns;
    struct stream out, err;
    struct tail tail;
    struct notices notices;
};

/* What all children start from: the launcher's state before it changed that for its own needs. */
struct child_setup {
    const struct plan *plan;
    struct sink *out, *err;
    sigset_t signal_mask;
    struct rlimit descriptor_limit;
};

/* Starts child->plan. Returns 0, or the launcher's exit status with the cause in fault. */
int child_start(struct child *child, const struct child_setup *setup, struct bpsr_fault *fault);

static inline bool child_is_rank(const struct child *child) {
    return child->plan->rank != BPSR_UNSET;
}

/* An ended child's status as a shell would give it. */
int child_exit_status(const struct child *child);

#endif
