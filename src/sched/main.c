#include "base/program.h"
#include "sched/daemon.h"

static int on_flag(void *team, const struct bpsr_flag *flag, const char *value,
                   struct bpsr_fault *fault) {
    (void)flag;
    (void)fault;
    *(const char **)team = value;
    return 0;
}

int main(int argc, char **argv) {
    static const struct bpsr_flag flags[] = {
        {"listen", 'l', "HOST[:PORT]", "DMLC_PS_ROOT_URI", "where to listen (default: everywhere)"},
        {"port", 'p', "PORT", "DMLC_PS_ROOT_PORT", "the port (default: 9000)"},
        {"workers", 'n', "N", "DMLC_NUM_WORKER", "worker machines (default: ask the workers)"},
        {"servers", 's', "K", "DMLC_NUM_SERVER", "servers to wait for"},
        {"min-size", 'm', "RANKS", "BPSR_MIN_SIZE", "go on after losses, with at least so many"},
        {"persist", 0, NULL, "BPSR_PERSIST", "serve any number of jobs, at once"},
        {"metrics-port", 0, "[HOST:]PORT", "BPSR_METRICS_PORT", "serve Prometheus metrics there"},
        {"team-token", 0, "TEAM", NULL,
         "print a token of its own for a team of the pool, and exit"},
        BPSR_DAEMON_FLAGS,
        {0},
    };
    const char *team = NULL;
    const struct bpsr_program program = {
        .name = "bpsr-sched",
        .usage = "[FLAG]...",
        .summary =
            "Brings the workers and servers of a training job together, watches them, and exits\n"
            "when the job ends. With --persist it stays, for any number of jobs.",
        .flags = flags,
        .on_flag = on_flag,
        .context = &team,
        .readers = BPSR_READ_BY_SCHEDULER,
    };
    struct bpsr_settings settings;
    bpsr_program_start_daemon(&program, argc, argv, &settings);
    return team != NULL ? bpsr_sched_print_token(&settings, team) : bpsr_sched_run(&settings);
}
