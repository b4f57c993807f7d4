#include "child.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "gdb.h"
#include "support.h"

enum {
    PIPE_OUT,
    PIPE_ERR,
    PIPE_EXEC_ERROR, /* Carries an errno, or is closed by a successful exec. */
    PIPE_COUNT,
};

struct pipes {
    int reading[PIPE_COUNT], writing[PIPE_COUNT];
};

static void close_all(const int *fds, int count) {
    for (int i = 0; i < count; i++)
        close(fds[i]);
}

/* Each returns 0 or an errno. */
static int open_pipes(struct pipes *pipes) {
    for (int i = 0; i < PIPE_COUNT; i++) {
        int ends[2];
        if (pipe2(ends, O_CLOEXEC) != 0) {
            int error = errno;
            close_all(pipes->reading, i);
            close_all(pipes->writing, i);
            return error;
        }
        pipes->reading[i] = ends[0];
        pipes->writing[i] = ends[1];
    }
    return 0;
}

static int execute(const struct child *child, const struct child_setup *setup,
                   const struct pipes *pipes) {
    const struct child_plan *plan = child->plan;
    if (!plan->gets_stdin) {
        close(STDIN_FILENO);
        if (open("/dev/null", O_RDONLY) != STDIN_FILENO)
            return errno;
    }
    if (dup2(pipes->writing[PIPE_OUT], STDOUT_FILENO) < 0 ||
        dup2(pipes->writing[PIPE_ERR], STDERR_FILENO) < 0)
        return errno;
    for (int i = 0; i < plan->variable_count; i++)
        export_number(plan->variables[i].name, plan->variables[i].value);
    export_text("BPSR_NOTIFY_SOCKET", child->notices.name.text);
    binding_apply(&plan->binding, &setup->plan->topology, plan->name);
    if (setup->plan->under_gdb)
        gdb_watch();
    setrlimit(RLIMIT_NOFILE, &setup->descriptor_limit);
    sigprocmask(SIG_SETMASK, &setup->signal_mask, NULL);
    execvp(plan->command->words[0], plan->command->words);
    return errno;
}

static int spawn(struct child *child, const struct child_setup *setup, struct pipes *pipes) {
    pid_t supervisor = getpid(), pid = fork();
    if (pid == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        int error = getppid() == supervisor ? execute(child, setup, pipes) : ESRCH;
        ssize_t written = write(pipes->writing[PIPE_EXEC_ERROR], &error, sizeof error);
        _exit(written > 0 ? EXIT_CANNOT_RUN : BPSR_EXIT_FAILED);
    }
    int error = pid < 0 ? errno : 0;
    close_all(pipes->writing, PIPE_COUNT);
    if (pid < 0)
        close_all(pipes->reading, PIPE_COUNT);
    else
        child->pid = pid;
    return error;
}

static struct stream stream_for(struct child *child, const struct child_setup *setup, int fd,
                                struct sink *sink) {
    fcntl(fd, F_SETFL, O_NONBLOCK);
    return (struct stream){.fd = fd,
                           .sink = sink,
                           .prefix = setup->plan->prefixes ? child->plan->prefix : "",
                           .tail = &child->tail};
}

int child_start(struct child *child, const struct child_setup *setup, struct bpsr_fault *fault) {
    struct pipes pipes = {0};
    int error = notices_open(&child->notices, child->plan->rank);
    if (error == 0)
        error = open_pipes(&pipes);
    if (error == 0)
        error = spawn(child, setup, &pipes);
    if (error != 0)
        return bpsr_fail(fault, BPSR_EXIT_FAILED,
                         "can't start %s: %s; start fewer ranks, or raise ulimit -n and ulimit -u",
                         child->plan->name, bpsr_errno_text(error));

    /* Without prefixes, a daemon's line could not be told from a rank's. */
    bool keeps_stdout = setup->plan->prefixes || child_is_rank(child);
    child->out =
        stream_for(child, setup, pipes.reading[PIPE_OUT], keeps_stdout ? setup->out : setup->err);
    child->err = stream_for(child, setup, pipes.reading[PIPE_ERR], setup->err);

    ssize_t length = read(pipes.reading[PIPE_EXEC_ERROR], &error, sizeof error);
    close(pipes.reading[PIPE_EXEC_ERROR]);
    if (length != sizeof error)
        return 0;
    command_explain_failure(child->plan->command->words[0], error, fault->text, sizeof fault->text);
    return fault->status = command_failure_status(error);
}

int child_exit_status(const struct child *child) {
    return WIFSIGNALED(child->wait_status) ? EXIT_SIGNAL_BASE + WTERMSIG(child->wait_status)
                                           : WEXITSTATUS(child->wait_status);
}
