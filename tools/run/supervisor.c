#include "supervisor.h"

#include <errno.h>
#include <sys/signalfd.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "blame.h"
#include "descendants.h"
#include "support.h"

/* For daemons to finish after the ranks, or for survivors to print their own error. */
#define WIND_DOWN_NS (2 * BPSR_SECOND)
/* For the child that the others blame: a trainer can take long to unwind, or to dump core. */
#define CULPRIT_NS (10 * BPSR_SECOND)
/* For what the children left in the background, such as a tee, to finish. */
#define STRAY_NS (250 * BPSR_MILLISECOND)
/* A signal to the process group comes twice: directly, and through the guard. */
#define ECHO_NS (500 * BPSR_MILLISECOND)
#define KILL_INTERVAL_NS (50 * BPSR_MILLISECOND)
#define UNKILLABLE_NS (30 * BPSR_SECOND)
/* For a stalled reader, once the launcher has been told to end. */
#define LAST_WRITE_NS BPSR_SECOND

/* A job only moves down this list, at the latest when a phase's deadline passes. */
enum phase {
    RUNNING,
    WINDING_DOWN, /* The children may still end by themselves. */
    TERMINATING,  /* They have been told to. */
    KILLING,
    FINISHED,
};

enum {
    POLLED_SIGNALS,
    POLLED_OUT,
    POLLED_ERR,
    POLLED_STREAMS, /* Two for each child from here on, and then each one's notices. */
};

struct supervisor {
    const struct plan *plan;
    const struct guard *guard;
    int signal_fd;
    struct sink sinks[2], *out, *err;
    struct pollfd *polled;

    struct child *children;
    int started, running, ranks_running;

    enum phase phase;
    int64_t phase_began_ns, deadline_ns;
    int64_t told_to_end_ns; /* NEVER unless a signal came or the guard died. */
    struct blame blame;
    struct bpsr_fault fault; /* A reason to end other than a child; holds an exit status. */
};

static void signal_everyone(const struct supervisor *self, int signal) {
    struct descendants all = descendants_find(NULL);
    for (size_t i = 0; i < all.count; i++)
        kill(all.pids[i], signal);
    /* Without a usable /proc, the children at least are known. */
    for (int i = 0; all.count == 0 && i < self->started; i++) {
        if (self->children[i].pid != 0)
            kill(self->children[i].pid, signal);
    }
    free(all.pids);
}

static bool enter(struct supervisor *self, enum phase phase, int64_t duration_ns) {
    if (self->phase >= phase)
        return false;
    self->phase = phase;
    self->phase_began_ns = now_ns();
    self->deadline_ns = self->phase_began_ns + duration_ns;
    return true;
}

/* signal is 0 if the children have it already. */
static void terminate(struct supervisor *self, int signal) {
    if (!enter(self, TERMINATING, self->plan->kill_after_ns))
        return;
    /* All that a daemon can say now is that it was interrupted. */
    for (int i = 0; i < self->started; i++) {
        struct child *child = &self->children[i];
        if (!child_is_rank(child) && child->pid != 0) {
            stream_drain(&child->out);
            stream_drain(&child->err);
            child->out.muted = child->err.muted = true;
        }
    }
    if (signal != 0)
        signal_everyone(self, signal);
    signal_everyone(self, SIGCONT); /* A stopped process would not see the signal. */
}

static bool awaits_culprit(const struct supervisor *self) {
    for (int i = 0; i < self->started && now_ns() - self->phase_began_ns < CULPRIT_NS; i++) {
        if (self->children[i].pid != 0 && blame_awaits(&self->blame, &self->children[i]))
            return true;
    }
    return false;
}

static void pass_deadline(struct supervisor *self) {
    if (self->phase == WINDING_DOWN) {
        if (awaits_culprit(self))
            self->deadline_ns = now_ns() + KILL_INTERVAL_NS;
        else
            terminate(self, SIGTERM);
        return;
    }
    enter(self, KILLING, 0);
    /* Again and again, for those that were being forked during the last sweep. */
    signal_everyone(self, SIGKILL);
    self->deadline_ns = now_ns() + KILL_INTERVAL_NS;
    if (now_ns() - self->phase_began_ns > UNKILLABLE_NS) {
        sink_say(self->err,
                 "%s: some of the job's processes outlive SIGKILL; look for another user's, or "
                 "for state D in ps",
                 launcher_name());
        enter(self, FINISHED, 0);
    }
}

static bool has_failed(const struct supervisor *self) {
    return self->fault.status != 0 || self->blame.culprit != NULL;
}

static void handle_ending_signal(struct supervisor *self, int signal, bool from_keyboard) {
    int64_t now = now_ns();
    if (self->told_to_end_ns != NEVER) {
        if (now - self->told_to_end_ns > ECHO_NS)
            enter(self, KILLING, 0);
        return;
    }
    self->told_to_end_ns = now;
    /* A signal to the whole group can show in a child's death before it shows here. */
    const struct child *culprit = self->blame.culprit;
    if (culprit != NULL && child_exit_status(culprit) == EXIT_SIGNAL_BASE + signal &&
        now - culprit->ended_ns <= NEARLY_TOGETHER_NS)
        blame_clear(&self->blame);
    struct signal_name name = signal_name(signal);
    if (!has_failed(self))
        bpsr_fail(&self->fault, EXIT_SIGNAL_BASE + signal, "ended the job on %s", name.text);
    terminate(self, from_keyboard ? 0 : signal);
}

/* A job that runs outlives its daemons. One that fails with the job names a rank, or a limit. */
static bool is_spared(struct supervisor *self, const struct child *dead) {
    bool runs = false;
    for (struct child *child = self->children; child < self->children + self->started; child++) {
        notices_read(&child->notices);
        runs |= child_is_rank(child) && child->notices.has_joined;
    }
    return runs && !child_is_rank(dead) && WIFSIGNALED(dead->wait_status) && self->running > 0;
}

static void handle_exit(struct supervisor *self, struct child *child, int wait_status) {
    child->pid = 0;
    child->wait_status = wait_status;
    child->ended_ns = now_ns();
    self->running--;
    self->ranks_running -= child_is_rank(child);
    stream_drain(&child->out);
    stream_drain(&child->err);
    notices_read(&child->notices);
    if (self->phase >= TERMINATING)
        return;
    bool failed = child_exit_status(child) != 0 && !is_spared(self, child);
    if (failed)
        blame_consider(&self->blame, child);
    else if (self->plan->announces_exits && child_is_rank(child))
        sink_say(self->out, "BytePS launcher: joined local rank  %d", child->plan->rank);
    bool last_rank = child_is_rank(child) && self->ranks_running == 0;
    if (failed || last_rank || self->running == 0)
        enter(self, WINDING_DOWN, WIND_DOWN_NS);
    if (self->running == 0)
        self->deadline_ns = child->ended_ns + STRAY_NS;
}

/* Returns what waitpid did. */
static pid_t reap(struct supervisor *self, pid_t wanted) {
    int wait_status;
    pid_t pid = waitpid(wanted, &wait_status, WNOHANG);
    for (int i = 0; pid > 0 && i < self->started; i++) {
        if (self->children[i].pid == pid)
            handle_exit(self, &self->children[i], wait_status);
    }
    return pid;
}

static void read_signals(struct supervisor *self) {
    struct signalfd_siginfo info;
    while (read(self->signal_fd, &info, sizeof info) == sizeof info) {
        int signal = (int)info.ssi_signo;
        if (signal != SIGCHLD)
            handle_ending_signal(self, signal, is_from_keyboard(signal, info.ssi_code));
        else if (info.ssi_pid > 0)
            reap(self, (pid_t)info.ssi_pid); /* The first to exit; waitpid keeps no such order. */
    }
    if (getppid() != self->guard->pid) {
        self->told_to_end_ns = bpsr_min(self->told_to_end_ns, now_ns());
        enter(self, KILLING, 0);
    }
}

static void write_output(struct supervisor *self) {
    sink_flush(self->out);
    sink_flush(self->err);
    int error = self->out->error;
    /* A reader that leaves after the last line has missed nothing. */
    if (error == 0 || has_failed(self) ||
        (error == EPIPE && self->ranks_running == 0 && self->phase != RUNNING))
        return;
    if (error == EPIPE)
        bpsr_fail(&self->fault, EXIT_SIGNAL_BASE + SIGPIPE,
                  "ended the job, because its standard output was closed");
    else
        bpsr_fail(&self->fault, BPSR_EXIT_FAILED, "can't write the job's standard output: %s",
                  bpsr_errno_text(error));
    terminate(self, SIGTERM);
}

static struct stream *stream_at(struct supervisor *self, int index) {
    struct child *child = &self->children[index / 2];
    return index % 2 == 0 ? &child->out : &child->err;
}

static void wait_and_serve(struct supervisor *self, int64_t deadline_ns) {
    struct pollfd *polled = self->polled;
    int stream_count = 2 * self->started;
    polled[POLLED_SIGNALS] = (struct pollfd){.fd = self->signal_fd, .events = POLLIN};
    polled[POLLED_OUT] = sink_interest(self->out);
    polled[POLLED_ERR] = sink_interest(self->err);
    for (int i = 0; i < stream_count; i++) {
        polled[POLLED_STREAMS + i] = stream_interest(stream_at(self, i));
        deadline_ns = bpsr_min(deadline_ns, stream_deadline_ns(stream_at(self, i)));
    }
    struct pollfd *notices = polled + POLLED_STREAMS + stream_count;
    for (int i = 0; i < self->started; i++)
        notices[i] = (struct pollfd){.fd = self->children[i].notices.fd, .events = POLLIN};
    poll(polled, POLLED_STREAMS + stream_count + self->started, milliseconds_until(deadline_ns));
    for (int i = 0; i < self->started; i++) {
        if (notices[i].revents != 0)
            notices_read(&self->children[i].notices);
    }
    for (int i = 0; i < stream_count; i++)
        stream_pump(stream_at(self, i), polled[POLLED_STREAMS + i].revents != 0);
    read_signals(self);
    write_output(self);
}

static void start_children(struct supervisor *self) {
    struct child_setup setup = {.plan = self->plan,
                                .out = self->out,
                                .err = self->err,
                                .signal_mask = self->guard->original_mask};
    getrlimit(RLIMIT_NOFILE, &setup.descriptor_limit);
    bpsr_program_raise_descriptor_limit();
    while (self->started < self->plan->child_count && self->phase == RUNNING) {
        struct child *child = &self->children[self->started];
        child->plan = &self->plan->children[self->started];
        int status = child_start(child, &setup, &self->fault);
        if (child->pid != 0) {
            self->started++;
            self->running++;
            self->ranks_running += child_is_rank(child);
        }
        if (status != 0)
            terminate(self, SIGTERM);
    }
}

static void run_job(struct supervisor *self) {
    /* So that the first exit is still known as the first, though others are waiting by now. */
    read_signals(self);
    while (self->phase != FINISHED) {
        pid_t reaped = reap(self, -1);
        if (reaped < 0)
            enter(self, FINISHED, 0); /* A subreaper without children has no descendants. */
        else if (reaped == 0)
            wait_and_serve(self, self->deadline_ns);
        if (reaped == 0 && now_ns() >= self->deadline_ns)
            pass_deadline(self);
    }
}

static void finish_output(struct supervisor *self) {
    for (int i = 0; i < 2 * self->started; i++) {
        stream_drain(stream_at(self, i));
        stream_close(stream_at(self, i));
    }
    write_output(self);
    if (self->blame.culprit != NULL)
        blame_report(&self->blame, self->err);
    else if (self->fault.status != 0)
        sink_say(self->err, "%s: %s", launcher_name(), self->fault.text);
    int64_t deadline_ns = NEVER;
    while (!(sink_is_empty(self->out) && sink_is_empty(self->err)) && now_ns() < deadline_ns) {
        if (self->told_to_end_ns != NEVER && deadline_ns == NEVER)
            deadline_ns = now_ns() + LAST_WRITE_NS;
        wait_and_serve(self, deadline_ns);
    }
}

/* On one terminal, file or pipe, the two must share their queue and their unfinished line. */
static bool outputs_are_one(void) {
    struct stat out, err;
    return fstat(STDOUT_FILENO, &out) == 0 && fstat(STDERR_FILENO, &err) == 0 &&
           out.st_dev == err.st_dev && out.st_ino == err.st_ino;
}

int supervise(const struct plan *plan, const struct guard *guard) {
    struct supervisor self = {
        .plan = plan, .guard = guard, .deadline_ns = NEVER, .told_to_end_ns = NEVER};
    self.signal_fd = signalfd(-1, &guard->watched, SFD_NONBLOCK | SFD_CLOEXEC);
    if (self.signal_fd < 0)
        die(BPSR_EXIT_FAILED, "can't watch for signals: %s", bpsr_errno_text(errno));
    sink_open(&self.sinks[0], STDOUT_FILENO);
    sink_open(&self.sinks[1], STDERR_FILENO);
    self.out = &self.sinks[0];
    self.err = outputs_are_one() ? self.out : &self.sinks[1];
    self.children = allocated(calloc(plan->child_count, sizeof *self.children));
    self.polled = allocated(calloc(POLLED_STREAMS + 3 * plan->child_count, sizeof *self.polled));

    start_children(&self);
    run_job(&self);
    finish_output(&self);

    const struct child *culprit = self.blame.culprit;
    int status = culprit != NULL ? child_exit_status(culprit) : self.fault.status;
    blame_clear(&self.blame);
    free(self.polled);
    free(self.children);
    sink_close(&self.sinks[0]);
    sink_close(&self.sinks[1]);
    return status;
}
