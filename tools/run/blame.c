#include "blame.h"

#include <regex.h>
#include <string.h>
#include <sys/wait.h>

#include "base/text.h"
#include "support.h"

#define LATE_WORDS "no matching call from rank"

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

/* The last of bpsr's errors among a child's last lines. bpsr-troubleshooting(7) has these. */
static struct accusation find_accusation(const struct tail *tail) {
    static const char pattern[] =
        "(rank|server) ([0-9]+) \\([^()]*, pid ([0-9]+)\\) "
        "(was lost|failed:|aborted the job|exited with status|shut down before)|"
        "rank ([0-9]+)('s call was refused| left the job without)|"
        "lost rank (0)(,|'s scheduler)|lost the scheduler at|because a rank left early";
    enum {
        NUMBER = 2,
        PID = 3,
        RANK = 5,
        HOST_RANK = 7,
        PARTS
    };
    struct accusation found = {.rank = BPSR_UNSET, .pid = BPSR_UNSET};
    regex_t regex;
    regmatch_t parts[PARTS];
    if (regcomp(&regex, pattern, REG_EXTENDED) != 0)
        return found;
    for (uint64_t back = 1; back <= tail->count && back <= TAIL_LINES && !found.made; back++) {
        const char *line = tail->lines[(tail->count - back) % TAIL_LINES];
        if (regexec(&regex, line, PARTS, parts, 0) != 0)
            continue;
        found.made = true;
        found.is_ending = strstr(line, "was silent") == NULL;
        if (parts[PID].rm_so >= 0)
            found.pid = strtol(line + parts[PID].rm_so, NULL, 10);
        int part = parts[PID].rm_so >= 0 ? NUMBER : parts[RANK].rm_so >= 0 ? RANK : HOST_RANK;
        if (parts[part].rm_so >= 0 && line[parts[0].rm_so] != 's')
            found.rank = strtol(line + parts[part].rm_so, NULL, 10);
        const char *late = strstr(line, LATE_WORDS);
        if (late != NULL)
            found = (struct accusation){.made = true,
                                        .pid = BPSR_UNSET,
                                        .rank = strtol(late + strlen(LATE_WORDS) + 1, NULL, 10)};
    }
    regfree(&regex);
    return found;
}

/* By rank too, since the process may be a script's child. */
static bool accuses(const struct accusation *accusation, const struct child *child, pid_t pid) {
    return accusation->made && (accusation->pid == pid ||
                                (child_is_rank(child) && accusation->rank == child->plan->rank));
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

void blame_consider(struct blame *blame, const struct child *failed, pid_t pid) {
    blame->failures =
        allocated(realloc(blame->failures, (blame->failure_count + 1) * sizeof *blame->failures));
    blame->failures[blame->failure_count++] = (struct failure){failed, pid};
    struct accusation own = find_accusation(&failed->tail);
    bool followed = own.made && !accuses(&own, failed, pid);
    if (!blame->accusation.made)
        blame->accusation = own;
    if (blame->culprit == NULL)
        blame->first_failure_ns = failed->ended_ns;
    if (blame->culprit == NULL || is_likelier(blame, failed, followed)) {
        blame->culprit = failed;
        blame->culprit_followed = followed;
    }
    for (int i = 0; i < blame->failure_count; i++) {
        if (accuses(&blame->accusation, blame->failures[i].child, blame->failures[i].pid))
            blame->culprit = blame->failures[i].child;
    }
}

bool blame_awaits(const struct blame *blame, const struct child *running) {
    return blame->accusation.is_ending && accuses(&blame->accusation, running, running->pid);
}

void blame_clear(struct blame *blame) {
    free(blame->failures);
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
    const struct accusation *accusation = &blame->accusation;
    if (accusation->made && accusation->rank != BPSR_UNSET &&
        accusation->rank != culprit->plan->rank)
        sink_say(sink, "%s: the cause lies with rank %d, which didn't fail by itself",
                 launcher_name(), (int)accusation->rank);
}
