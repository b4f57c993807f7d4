#include <signal.h>

#include "base/program.h"
#include "server/daemon.h"

static struct bpsr_drain drain;

static void on_termination(int number) {
    (void)number;
    bpsr_server_drain(&drain);
}

int main(int argc, char **argv) {
    static const struct bpsr_flag flags[] = {
        {"scheduler", 'S', "HOST[:PORT]", "DMLC_PS_ROOT_URI", NULL},
        {"persist", 0, NULL, "BPSR_PERSIST", "serve any number of jobs, at once"},
        {"host", 0, "ADDRESS", "DMLC_NODE_HOST", NULL},
        {"interface", 'i', "NAME", "DMLC_INTERFACE", NULL},
        {"port", 'p', "PORT", "DMLC_PORT", NULL},
        {"cores", 'c', "N", "BPSR_CORES", NULL},
        {"share", 0, "PERCENT", "BPSR_SERVER_SHARE", NULL},
        BPSR_DAEMON_FLAGS,
        {0},
    };
    static const struct bpsr_program program = {
        .name = "bpsr-server",
        .usage = "[FLAG]...",
        .summary =
            "Sums tensors for a training job, and exits when the job ends. With --persist it\n"
            "stays, for all of its scheduler's jobs.",
        .flags = flags,
        .readers = BPSR_READ_BY_SERVER,
    };
    struct bpsr_settings settings;
    /* A notice that comes this early must drain too. */
    sigset_t notice;
    sigemptyset(&notice);
    sigaddset(&notice, SIGTERM);
    sigprocmask(SIG_BLOCK, &notice, NULL);
    bpsr_program_start_daemon(&program, argc, argv, &settings);
    /* Without SA_RESTART, since ThreadSanitizer runs a handler only once the wait has returned. */
    sigaction(SIGTERM, &(struct sigaction){.sa_handler = on_termination}, NULL);
    sigprocmask(SIG_UNBLOCK, &notice, NULL);
    return bpsr_server_run(&settings, &drain);
}
