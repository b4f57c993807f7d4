/* The launcher is two processes, so that either can clean up when the other is killed: the guard,
 * which the user started, and its child the supervisor, which runs the job.
 *
 * They and the job stay in the caller's process group. The terminal's keys and input therefore
 * work as they do for a single program. */
#ifndef BPSR_RUN_GUARD_H
#define BPSR_RUN_GUARD_H

#include <signal.h>
#include <stdbool.h>
#include <sys/types.h>

struct guard {
    pid_t pid;
    /* Blocked, for the supervisor to read: SIGCHLD, which also comes when the guard dies, and the
     * signals that end the job. Those that the caller ignores, as nohup does, are left out. */
    sigset_t watched;
    sigset_t original_mask;
};

/* Returns in the supervisor only, which is a subreaper. The guard passes signals on to it and
 * exits with its status. */
struct guard guard_start(void);

/* Whether the terminal sent this signal, in which case the whole process group has it already. */
static inline bool is_from_keyboard(int signal, int code) {
    return code == SI_KERNEL && (signal == SIGINT || signal == SIGQUIT);
}

#endif
