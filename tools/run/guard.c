#include "guard.h"

#include <errno.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/program.h"
#include "base/util.h"
#include "descendants.h"
#include "support.h"

enum {
    SWEEP_INTERVAL_MS = 10,
    MAX_SWEEPS = 500,
};

static void block_signals(struct guard *guard) {
    static const int endings[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM};
    sigemptyset(&guard->watched);
    for (size_t i = 0; i < BPSR_COUNT(endings); i++) {
        struct sigaction action;
        if (sigaction(endings[i], NULL, &action) == 0 && action.sa_handler != SIG_IGN)
            sigaddset(&guard->watched, endings[i]);
    }
    signal(SIGCHLD, SIG_DFL); /* If it stayed ignored, exit statuses would be lost. */
    sigaddset(&guard->watched, SIGCHLD);
    sigset_t blocked = guard->watched;
    sigaddset(&blocked, SIGPIPE);
    sigprocmask(SIG_BLOCK, &blocked, &guard->original_mask);
}

static void kill_orphans(const struct descendants *spared) {
    for (int sweep = 0; sweep < MAX_SWEEPS; sweep++) {
        while (waitpid(-1, NULL, WNOHANG) > 0) {
        }
        struct descendants orphans = descendants_find(spared);
        for (size_t i = 0; i < orphans.count; i++)
            kill(orphans.pids[i], SIGKILL);
        free(orphans.pids);
        if (orphans.count == 0)
            return;
        poll(NULL, 0, SWEEP_INTERVAL_MS);
    }
}

/* Returns the supervisor's wait status. */
static int relay_signals(const struct guard *guard, pid_t supervisor, bool *interrupted) {
    for (;;) {
        siginfo_t info;
        int status;
        if (sigwaitinfo(&guard->watched, &info) < 0)
            continue;
        if (is_from_keyboard(info.si_signo, info.si_code))
            *interrupted |= info.si_signo == SIGINT;
        else if (info.si_signo != SIGCHLD)
            kill(supervisor, info.si_signo);
        for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG)) > 0;) {
            if (pid == supervisor)
                return status;
        }
    }
}

static _Noreturn void stand_guard(const struct guard *guard, pid_t supervisor,
                                  struct descendants *inherited) {
    bool interrupted = false;
    int status = relay_signals(guard, supervisor, &interrupted);
    kill_orphans(inherited);
    free(inherited->pids);
    if (WIFSIGNALED(status))
        die(EXIT_SIGNAL_BASE + WTERMSIG(status),
            "its supervising process was killed by signal %d, so the job was killed too",
            WTERMSIG(status));
    if (interrupted && WEXITSTATUS(status) == EXIT_SIGNAL_BASE + SIGINT) {
        /* A shell abandons its script only if Ctrl-C really killed the program. */
        raise(SIGINT);
        sigprocmask(SIG_SETMASK, &guard->original_mask, NULL);
    }
    exit(WEXITSTATUS(status));
}

struct guard guard_start(void) {
    struct guard guard = {.pid = getpid()};
    block_signals(&guard);
    /* A shell may leave us children that aren't the job's: the tee of "bpsr-run > >(tee log)". */
    struct descendants inherited = descendants_find(NULL);
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    pid_t supervisor = fork();
    if (supervisor < 0)
        die(BPSR_EXIT_FAILED, "can't start a process: %s; check ulimit -u and free memory",
            bpsr_errno_text(errno));
    if (supervisor > 0)
        stand_guard(&guard, supervisor, &inherited);

    free(inherited.pids);
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    prctl(PR_SET_PDEATHSIG, SIGCHLD);
    if (getppid() != guard.pid)
        _exit(BPSR_EXIT_FAILED);
    return guard;
}
