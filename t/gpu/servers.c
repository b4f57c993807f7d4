/* Scenarios in which servers come, drain and die while CUDA tensors move. */
#include <signal.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include "trial.h"

enum {
    VISITS = 2,
    IN_FLIGHT = 8,
};

static pid_t start_daemon(const char *program, const char *flag, const char *address) {
    char *const words[] = {(char *)program, (char *)flag, (char *)address,
                           (char *)"--log-level=fatal", NULL};
    pid_t daemon;
    REQUIRE(posix_spawn(&daemon, program, NULL, NULL, words, environ) == 0);
    return daemon;
}

void start_scheduler(const struct trial *trial) {
    start_daemon("./bpsr-sched", "--listen", trial->address);
}

static bpsr_info info_of(const struct trial *trial) {
    bpsr_info info = BPSR_INFO_INIT;
    REQUIRE_OK(bpsr_get_info(trial->job, &info));
    return info;
}

static void work_until_there_are(struct trial *trial, int32_t servers) {
    for (int32_t all_see_it = 0; !all_see_it;) {
        bpsr_op *op;
        try_load(trial);
        all_see_it = info_of(trial).servers == servers;
        REQUIRE_OK(bpsr_push_pull(trial->job, &all_see_it, &all_see_it, 1, BPSR_INT32, BPSR_MIN,
                                  NULL, &op));
        REQUIRE_OK(finish(op));
    }
}

void try_servers(struct trial *trial) {
    uint32_t first_epoch = info_of(trial).epoch;
    for (int visit = 0; visit < VISITS; visit++) {
        pid_t server =
            trial->rank == 0 ? start_daemon("./bpsr-server", "--scheduler", trial->address) : 0;
        work_until_there_are(trial, 1);
        int status = 0;
        REQUIRE(server == 0 || kill(server, SIGTERM) == 0);
        work_until_there_are(trial, 0);
        REQUIRE(server == 0 || (waitpid(server, &status, 0) == server && status == 0));
    }
    REQUIRE(info_of(trial).epoch >= first_epoch + 2 * VISITS);
}

/* One of two servers is killed with sums in flight, all of which must still be exact. */
void try_servers_dying(struct trial *trial) {
    pid_t servers[2] = {0};
    struct tensor tensors[IN_FLIGHT];
    bpsr_op *ops[IN_FLIGHT];
    int status = 0;
    for (int i = 0; trial->rank == 0 && i < 2; i++)
        servers[i] = start_daemon("./bpsr-server", "--scheduler", trial->address);
    work_until_there_are(trial, 2);
    for (int i = 0; i < IN_FLIGHT; i++)
        tensors[i] = addend_new(trial, (uint64_t)i, 32 * trial->scale, trial->stream);
    for (int i = 0; i < IN_FLIGHT; i++)
        ops[i] = start_sum(trial, tensors[i], ON_GPU(.stream = trial->stream));
    for (int i = 0; i < IN_FLIGHT; i++) {
        REQUIRE_OK(finish(ops[i]));
        REQUIRE(i > 0 || trial->rank != 0 || kill(servers[0], SIGKILL) == 0);
    }
    for (int i = 0; i < IN_FLIGHT; i++)
        addend_check(trial, tensors[i], (uint64_t)i, ~0u, trial->stream);
    work_until_there_are(trial, 1);
    REQUIRE(trial->rank != 0 || kill(servers[1], SIGTERM) == 0);
    work_until_there_are(trial, 0);
    REQUIRE(trial->rank != 0 || (waitpid(servers[1], &status, 0) == servers[1] && status == 0));
}
