#include "blame.h"

#include <string.h>
#include <sys/wait.h>

#include "base/text.h"
#include "support.h"

#define RECENT_NS (60 * BPSR_SECOND)

/* From the likeliest to have merely followed, to the likeliest to be the cause. */
enum suspicion {
    DAEMON_GAVE_UP, /* Status 1 is how a daemon says that the job failed. */
    RANK_GAVE_UP,   /* And how most programs end when a peer is lost. */
    UNUSUAL_STATUS,
    KILLED,
};

/* The signal that killed it, or that a shell's status says killed the shell's command; else 0. */
static int fatal_signal(const struct child *child) {
    int signal = child_exit_status(child) - EXIT_SIGNAL_BASE;
    return signal > 0 && signal <= SIGRTMAX ? signal : 0;
}

static enum suspicion suspicion(const struct child *child) {
    if (fatal_signal(child) != 0)
        return KILLED;
    if (child_exit_status(child) != BPSR_EXIT_FAILED)
        return UNUSUAL_STATUS;
    return child_is_rank(child) ? RANK_GAVE_UP : DAEMON_GAVE_UP;
}

static bool is_same(struct bpsr_node_id a, struct bpsr_node_id b) {
    return a.kind == b.kind && a.number == b.number;
}

static bool is_made(const struct bpsr_notice *accusation) {
    return accusation->node.kind != BPSR_NODE_NONE;
}

static bool accuses(const struct bpsr_notice *accusation, const struct child *child) {
    return is_made(accusation) && is_same(accusation->node, child->notices.self);
}

/* A program that ran on for long after an error has dealt with it. */
static struct bpsr_notice accusation_of(const struct child *failed) {
    bool is_recent = failed->ended_ns - failed->notices.failure_ns <= RECENT_NS;
    return is_recent ? failed->notices.failure : (struct bpsr_notice){0};
}

static bool is_likelier(struct blame *blame, const struct child *failed, bool followed) {
    if (followed != blame->culprit_followed) {
        if (!followed)
            blame->first_failure_ns = failed->ended_ns;
        return !followed && (suspicion(failed) != DAEMON_GAVE_UP || !child_is_rank(blame->culprit));
    }
    /* An interpreter can take a second from dropping its links to exiting, so a daemon that
     * merely gave up yields to a rank however late. */
    if (suspicion(blame->culprit) == DAEMON_GAVE_UP)
        blame->first_failure_ns = failed->ended_ns;
    return failed->ended_ns - blame->first_failure_ns <= NEARLY_TOGETHER_NS &&
           suspicion(failed) > suspicion(blame->culprit);
}

void blame_consider(struct blame *blame, const struct child *failed) {
    blame->failures = allocated(
        realloc((void *)blame->failures, (blame->failure_count + 1) * sizeof(struct child *)));
    blame->failures[blame->failure_count++] = failed;
    struct bpsr_notice own = accusation_of(failed);
    bool followed = is_made(&own) && !accuses(&own, failed);
    /* The others know only that this one gave up, and not that it waited for a third in vain. */
    bool passes_on =
        followed && own.status == BPSR_ERR_TIMEOUT && accuses(&blame->accusation, failed);
    if (!is_made(&blame->accusation) || passes_on)
        blame->accusation = own;
    if (blame->culprit == NULL)
        blame->first_failure_ns = failed->ended_ns;
    if (blame->culprit == NULL || is_likelier(blame, failed, followed)) {
        blame->culprit = failed;
        blame->culprit_followed = followed;
    }
    for (int i = 0; i < blame->failure_count; i++) {
        if (accuses(&blame->accusation, blame->failures[i]))
            blame->culprit = blame->failures[i];
    }
}

bool blame_awaits(const struct blame *blame, const struct child *running) {
    const struct bpsr_notice *accusation = &blame->accusation;
    bool is_stuck =
        accusation->cause == BPSR_CAUSE_SILENT || accusation->status == BPSR_ERR_TIMEOUT;
    return !is_stuck && accuses(accusation, running);
}

void blame_clear(struct blame *blame) {
    free((void *)blame->failures);
    *blame = (struct blame){0};
}

struct signal_name signal_name(int signal) {
    static const char *const names[] = {
        [SIGABRT] = "ABRT", [SIGALRM] = "ALRM", [SIGBUS] = "BUS",   [SIGFPE] = "FPE",
        [SIGHUP] = "HUP",   [SIGILL] = "ILL",   [SIGINT] = "INT",   [SIGKILL] = "KILL",
        [SIGPIPE] = "PIPE", [SIGQUIT] = "QUIT", [SIGSEGV] = "SEGV", [SIGSYS] = "SYS",
        [SIGTERM] = "TERM", [SIGTRAP] = "TRAP", [SIGUSR1] = "USR1", [SIGUSR2] = "USR2",
        [SIGXCPU] = "XCPU", [SIGXFSZ] = "XFSZ",
    };
    struct signal_name name;
    if ((size_t)signal < BPSR_COUNT(names) && names[signal] != NULL)
        snprintf(name.text, sizeof name.text, "SIG%s", names[signal]);
    else
        snprintf(name.text, sizeof name.text, "signal %d", signal);
    return name;
}

static void describe_end(const struct child *child, char *out, size_t capacity) {
    int signal = fatal_signal(child);
    struct signal_name name = signal_name(signal);
    if (WIFSIGNALED(child->wait_status)) {
        snprintf(out, capacity, "was killed by %s", name.text);
    } else {
        snprintf(out, capacity, "exited with status %d", child_exit_status(child));
        if (signal != 0)
            bpsr_text_append(out, capacity, ", which stands for %s", name.text);
    }
    if (signal == SIGKILL)
        bpsr_text_append(out, capacity, " (if nobody sent that, dmesg may show a lack of memory)");
}

void blame_report(const struct blame *blame, struct sink *sink) {
    const struct child *culprit = blame->culprit;
    const struct tail *tail = &culprit->tail;
    char how[256];
    describe_end(culprit, how, sizeof how);
    int others = blame->failure_count - 1;
    if (others > 0)
        bpsr_text_append(how, sizeof how, ", and %d other process%s failed with it", others,
                         others == 1 ? "" : "es");
    sink_say(sink, "%s: %s %s; %s", launcher_name(), culprit->plan->name, how,
             tail->count > 0 ? "its last lines were:" : "it printed nothing");
    uint64_t first = tail->count > TAIL_LINES ? tail->count - TAIL_LINES : 0;
    for (uint64_t i = first; i < tail->count; i++)
        sink_say(sink, "    %s", tail->lines[i % TAIL_LINES]);
    const struct bpsr_notice *accusation = &blame->accusation;
    if (accusation->node.kind == BPSR_NODE_RANK && !accuses(accusation, culprit))
        sink_say(sink, "%s: the cause lies with rank %d, which didn't fail by itself",
                 launcher_name(), (int)accusation->node.number);
}
