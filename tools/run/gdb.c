/* gdb can follow a tree of processes itself, but now and then hangs when one of them exits. So the
 * tree is traced here, and gdb only attaches to a process that has crashed. */
#include "gdb.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/program.h"
#include "support.h"

struct watch {
    pid_t command;
    int start; /* The command waits for a byte on this pipe. */
    pid_t crashed_thread;
    int signal;
};

static long trace(long request, pid_t thread, long data) {
    return syscall(SYS_ptrace, request, (long)thread, 0L, data);
}

/* NULL for a signal that is no crash. */
static const char *crash_name(int signal) {
    static const char *const names[NSIG] = {
        [SIGABRT] = "ABRT", [SIGBUS] = "BUS",   [SIGFPE] = "FPE",
        [SIGILL] = "ILL",   [SIGSEGV] = "SEGV", [SIGSYS] = "SYS"};
    return names[signal];
}

static _Noreturn void give_up(int status, const char *what, const char *remedy) {
    dprintf(STDERR_FILENO, "can't %s: %s; %s, or do without BYTEPS_ENABLE_GDB and --gdb\n", what,
            bpsr_errno_text(errno), remedy);
    _exit(status);
}

/* A thread of its own, since its end lets go of all that it traces. */
static void *follow(void *argument) {
    struct watch *watch = argument;
    if (trace(PTRACE_SEIZE, watch->command,
              PTRACE_O_TRACEFORK | PTRACE_O_TRACEVFORK | PTRACE_O_TRACECLONE) != 0 ||
        write(watch->start, "", 1) != 1)
        give_up(BPSR_EXIT_FAILED, "trace the command", "allow ptrace");
    for (;;) {
        int status;
        pid_t thread = waitpid(-1, &status, __WALL);
        if (thread < 0 && errno != EINTR)
            give_up(BPSR_EXIT_FAILED, "wait for the command", "allow ptrace");
        if (thread == watch->command && !WIFSTOPPED(status))
            _exit(WIFEXITED(status) ? WEXITSTATUS(status) : EXIT_SIGNAL_BASE + WTERMSIG(status));
        if (thread < 0 || !WIFSTOPPED(status))
            continue;
        int event = status >> 16, signal = WSTOPSIG(status);
        if (event == 0 && crash_name(signal) != NULL) {
            trace(PTRACE_DETACH, thread, SIGSTOP);
            watch->crashed_thread = thread;
            watch->signal = signal;
            return NULL;
        }
        if (event == PTRACE_EVENT_STOP && signal != SIGTRAP)
            trace(PTRACE_LISTEN, thread, 0);
        else
            trace(PTRACE_CONT, thread, event == 0 ? signal : 0);
    }
}

/* It replaces this process, since many systems let only an ancestor attach. */
static _Noreturn void become_gdb(const struct watch *watch) {
    char thread[16], quit[32];
    snprintf(thread, sizeof thread, "%d", watch->crashed_thread);
    snprintf(quit, sizeof quit, "quit %d", EXIT_SIGNAL_BASE + watch->signal);
    dprintf(STDERR_FILENO, "thread %s crashed with SIG%s:\n", thread, crash_name(watch->signal));
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    dup2(STDERR_FILENO, STDOUT_FILENO);
    execlp("gdb", "gdb", "--batch", "--nx", "--pid", thread, "-ex", "backtrace 100", "-ex", "kill",
           "-ex", quit, NULL);
    give_up(EXIT_SIGNAL_BASE + watch->signal, "run gdb", "install it");
}

/* The launcher waits for some of them to close. */
static void close_as_exec_would(int kept) {
    DIR *folder = opendir("/proc/self/fd");
    if (folder == NULL)
        give_up(BPSR_EXIT_FAILED, "read /proc", "mount it");
    for (const struct dirent *entry; (entry = readdir(folder)) != NULL;) {
        int fd = (int)strtol(entry->d_name, NULL, 10);
        if (fd > STDERR_FILENO && fd != kept && fd != dirfd(folder) &&
            fcntl(fd, F_GETFD) == FD_CLOEXEC)
            close(fd);
    }
    closedir(folder);
}

static bool has_gdb(void) {
    const char *path = getenv("PATH");
    for (path = path != NULL ? path : "/usr/bin"; *path != '\0'; path += *path == ':') {
        char file[BPSR_PATH_BYTES];
        int length = (int)strcspn(path, ":");
        snprintf(file, sizeof file, "%.*s/gdb", length, path);
        if (access(file, X_OK) == 0)
            return true;
        path += length;
    }
    return false;
}

void gdb_watch(void) {
    int start[2];
    if (!has_gdb())
        give_up(EXIT_NOT_FOUND, "run gdb", "install it");
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    struct watch watch = {.command = pipe2(start, O_CLOEXEC) == 0 ? fork() : -1};
    if (watch.command < 0)
        give_up(BPSR_EXIT_FAILED, "start the command", "raise ulimit -n and ulimit -u");
    if (watch.command == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        close(start[1]);
        if (read(start[0], &(char){0}, 1) != 1)
            _exit(BPSR_EXIT_FAILED);
        return;
    }
    /* The launcher's signals stay blocked here: it sends them to the command itself. */
    watch.start = start[1];
    close_as_exec_would(watch.start);
    pthread_t follower;
    if ((errno = pthread_create(&follower, NULL, follow, &watch)) != 0)
        give_up(BPSR_EXIT_FAILED, "start a thread", "raise ulimit -u");
    pthread_join(follower, NULL);
    become_gdb(&watch);
}
