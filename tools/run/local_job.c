/* Plans a whole job on this machine. */
#include "plan.h"

#include <errno.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/host.h"
#include "base/util.h"
#include "support.h"

#define LOOPBACK "127.0.0.1"

/* Inherited from a shell or an outer launcher, these would describe some other job. */
static const char *const foreign_variables[] = {
    "BPSR_JOB_NONCE",
    "BPSR_PORT",
    "BYTEPS_FORCE_DISTRIBUTED",
    "BYTEPS_GLOBAL_RANK",
    "BYTEPS_JOB_ID",
    "BYTEPS_LOCAL_RANK",
    "BYTEPS_LOCAL_SIZE",
    "DMLC_INTERFACE",
    "DMLC_NODE_HOST",
    "DMLC_NUM_SERVER",
    "DMLC_PORT",
    "DMLC_PS_ROOT_PORT",
    "DMLC_PS_ROOT_URI",
    "DMLC_ROLE",
    "DMLC_WORKER_ID",
    "GROUP_RANK",
    "LOCAL_RANK",
    "LOCAL_WORLD_SIZE",
    "RANK",
    "TORCHELASTIC_RUN_ID",
    "TORCHELASTIC_USE_AGENT_STORE",
    "WORLD_SIZE",
};

/* Exports a free port. While the returned socket is open the kernel hands that port to nobody
 * else, yet a listener that sets SO_REUSEADDR can bind it. */
static int reserve_port(const char *variable) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t length = sizeof address;
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0 || setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) != 0 ||
        bind(fd, (struct sockaddr *)&address, length) != 0 ||
        getsockname(fd, (struct sockaddr *)&address, &length) != 0)
        die(BPSR_EXIT_FAILED,
            "can't get a free port on " LOOPBACK ": %s; check that the loopback interface is up",
            bpsr_errno_text(errno));
    export_number(variable, ntohs(address.sin_port));
    return fd;
}

static void add_daemons(struct plan *plan, int server_count) {
    export_number("DMLC_NUM_SERVER", server_count);
    export_number("BYTEPS_FORCE_DISTRIBUTED", 1);
    export_text("DMLC_PS_ROOT_URI", LOOPBACK);
    reserve_port("DMLC_PS_ROOT_PORT"); /* Until this process exits. */
    plan_add_scheduler(plan);
    for (int number = 0; number < server_count; number++)
        plan_add_server(plan, number);
}

void plan_local_job(struct plan *plan, int rank_count, int server_count, bool has_token,
                    char *const *words) {
    bool distributed = server_count != BPSR_UNSET;
    int local_size = distributed ? 1 : rank_count;

    for (size_t i = 0; i < BPSR_COUNT(foreign_variables); i++)
        unsetenv(foreign_variables[i]);
    struct random_text token = random_text(), job_id = random_text();
    if (!has_token)
        export_text("BPSR_TOKEN", token.text);
    export_text("BPSR_JOB_ID", job_id.text);
    /* That the two are equal tells a rank that no outer launcher has a say in its size. */
    export_text("BPSR_LAUNCH_ID", job_id.text);
    export_number("DMLC_NUM_WORKER", rank_count / local_size);
    export_number("PYTHONUNBUFFERED", 1);
    /* Each rank's framework would start a thread for every processor, and they would all spin. */
    if (rank_count > 1 && getenv("OMP_NUM_THREADS") == NULL)
        export_number("OMP_NUM_THREADS", bpsr_host_cpus(rank_count));
    if (distributed)
        add_daemons(plan, server_count);
    export_text("MASTER_ADDR", LOOPBACK);
    /* Let go, since the user's listener may not set SO_REUSEADDR. */
    close(reserve_port("MASTER_PORT"));

    command_add_all(&plan->rank_command, words);
    for (int rank = 0; rank < rank_count; rank++) {
        struct child_plan *child = plan_add_rank(plan, rank);
        plan_give_variable(child, "DMLC_WORKER_ID", rank / local_size);
        plan_give_variable(child, "BYTEPS_LOCAL_RANK", rank % local_size);
        plan_give_variable(child, "BYTEPS_LOCAL_SIZE", local_size);
        plan_give_variable(child, "RANK", rank);
        plan_give_variable(child, "WORLD_SIZE", rank_count);
        plan_give_variable(child, "LOCAL_RANK", rank % local_size);
        plan_give_variable(child, "LOCAL_WORLD_SIZE", local_size);
    }
}
