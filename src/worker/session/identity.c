#include "worker/session/identity.h"

#include <inttypes.h>
#include <unistd.h>

#include "base/host.h"
#include "base/parse.h"
#include "base/util.h"
#include "net/member.h"
#include "reactor/random.h"
#include "reactor/socket.h"

/* Whoever gave this process its place. */
struct launcher {
    const char *rank_name, *size_name;
    struct bpsr_launcher_view view;
    struct bpsr_id job; /* What its ranks share, and other jobs' don't. */
    bool is_slurm;
};

static bool given(int64_t value) {
    return value != BPSR_UNSET;
}

static struct launcher find_launcher(const bpsr_config *config,
                                     const struct bpsr_settings *settings) {
    struct bpsr_id job = bpsr_id_of_text(settings->job_id);
    struct bpsr_launcher_view byteps = settings->byteps;
    bool has_machine_id = given(settings->machine_id);
    if (config->size != 0)
        return (struct launcher){"bpsr_config.rank",
                                 "bpsr_config.size",
                                 {config->rank, config->size, BPSR_UNSET, BPSR_UNSET},
                                 job,
                                 false};
    bool byteps_first =
        has_machine_id && (given(byteps.local_rank) || !given(settings->torchrun.rank));
    if (!byteps_first && given(settings->torchrun.rank))
        return (struct launcher){"RANK", "WORLD_SIZE", settings->torchrun,
                                 bpsr_id_with_text(job, settings->torchrun_id), false};
    if (!byteps_first && given(settings->open_mpi.rank))
        return (struct launcher){"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", settings->open_mpi,
                                 bpsr_id_with_text(job, settings->pmix_namespace), false};
    /* srun sets PMI's variables too, and only its own say where the ranks are. A batch script has
     * SLURM_PROCID without being a step. */
    bool in_step = given(settings->slurm.rank) && given(settings->slurm.size);
    struct bpsr_id step =
        bpsr_id_with_number(bpsr_id_with_number(job, settings->slurm_job), settings->slurm_step);
    if (!byteps_first && given(settings->pmi.rank))
        return (struct launcher){"PMI_RANK", "PMI_SIZE", settings->pmi,
                                 bpsr_id_with_text(in_step ? step : job, settings->pmi_job),
                                 in_step};
    /* Under bpslaunch, a task of the step is a machine of several ranks. */
    if (!byteps_first && in_step && !given(byteps.local_rank))
        return (struct launcher){"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", settings->slurm, step,
                                 true};
    return (struct launcher){NULL, NULL, byteps, job, false};
}

static int check_launcher(struct launcher *launcher, struct bpsr_fault *fault) {
    struct bpsr_launcher_view *view = &launcher->view;
    if (launcher->rank_name == NULL) {
        if (view->local_size > 1 && !given(view->local_rank))
            return bpsr_fail(fault, BPSR_ERR_CONFIG,
                             "BYTEPS_LOCAL_SIZE is %" PRId64 ", but BYTEPS_LOCAL_RANK is not set; "
                             "start the ranks with bpslaunch",
                             view->local_size);
        view->local_size = bpsr_max(view->local_size, 1);
        if (view->local_rank >= view->local_size)
            return bpsr_fail(fault, BPSR_ERR_CONFIG,
                             "BYTEPS_LOCAL_RANK is %" PRId64 ", so BYTEPS_LOCAL_SIZE must be set, "
                             "and larger",
                             view->local_rank);
        return 0;
    }
    if (!given(view->size))
        return bpsr_fail(fault, BPSR_ERR_CONFIG, "%s is set without %s; set both, or neither",
                         launcher->rank_name, launcher->size_name);
    if (view->rank < 0 || view->size <= view->rank || view->size > BPSR_MAX_RANKS)
        return bpsr_fail(fault, BPSR_ERR_CONFIG,
                         "%s is %" PRId64 " and %s is %" PRId64 ", but a job has 1 "
                         "to %d ranks, which count from 0",
                         launcher->rank_name, view->rank, launcher->size_name, view->size,
                         BPSR_MAX_RANKS);
    if (view->local_size < 1 || view->local_size > view->size ||
        view->local_rank >= view->local_size)
        view->local_rank = view->local_size = BPSR_UNSET;
    return 0;
}

static struct bpsr_id random_id(void) {
    struct bpsr_id id = bpsr_id_with_number(bpsr_host_id(), getpid());
    bpsr_random(&id, sizeof id);
    return id;
}

static void fill_join(struct bpsr_join *join, const struct launcher *launcher,
                      const struct bpsr_settings *settings) {
    const struct bpsr_launcher_view *view = &launcher->view;
    bpsr_join_init(join, BPSR_ROLE_WORKER, settings);
    join->rank = (int32_t)view->rank;
    join->size = (int32_t)view->size;
    join->local_rank =
        (int32_t)(given(view->size) ? view->local_rank : bpsr_max(view->local_rank, 0));
    join->local_size = (int32_t)view->local_size;
    join->machine_id = (int32_t)settings->machine_id;
    join->may_serve = settings->embed_server != 0;
    if (given(settings->machine_id))
        join->machine = bpsr_id_with_number(bpsr_id_of_text("machine"), settings->machine_id);
    else if (!given(view->size) && view->local_size == 1)
        join->machine = random_id(); /* One of DMLC_NUM_WORKER, even if another shares its host. */
    else
        join->machine = bpsr_id_with_text(bpsr_host_id(), settings->launch_id);
}

/* Half of a launcher's variables must not make a rank train alone, with every sum succeeding. */
static int check_size_is_known(const struct launcher *launcher,
                               const struct bpsr_settings *settings, struct bpsr_fault *fault) {
    if (given(launcher->view.size) || given(settings->machine_count))
        return 0;
    if (given(settings->machine_id))
        return bpsr_fail(fault, BPSR_ERR_CONFIG,
                         "DMLC_WORKER_ID is set, but nothing says how many machines there are; set "
                         "DMLC_NUM_WORKER");
    const char *half = NULL;
    if (settings->torchrun.size > launcher->view.local_size)
        half = "WORLD_SIZE is set without RANK";
    else if (settings->open_mpi.size > launcher->view.local_size)
        half = "OMPI_COMM_WORLD_SIZE is set without OMPI_COMM_WORLD_RANK";
    else if (settings->pmi.size > launcher->view.local_size)
        half = "PMI_SIZE is set without PMI_RANK";
    return half != NULL ? bpsr_fail(fault, BPSR_ERR_CONFIG, "%s; set both, or neither", half) : 0;
}

static bool shows_one_machine(const struct launcher *launcher,
                              const struct bpsr_settings *settings) {
    const struct bpsr_launcher_view *view = &launcher->view;
    if (view->size == 1)
        return true;
    if (settings->machine_count > 1 || settings->machine_id > 0)
        return false;
    if (given(view->size) && given(view->local_size))
        return view->size == view->local_size;
    if (launcher->is_slurm && given(settings->slurm_node_count))
        return settings->slurm_node_count == 1;
    /* With no word of a job anywhere, this machine's ranks are all of it. */
    return settings->machine_count == 1 || (!given(view->size) && settings->root_host[0] == '\0');
}

static void embed_locally(struct bpsr_identity *identity, const struct launcher *launcher,
                          const struct bpsr_settings *settings) {
    struct bpsr_join *join = &identity->join;
    struct bpsr_id id = bpsr_id_with_text(launcher->job, settings->launch_id);
    id = bpsr_id_with_number(bpsr_id_with_number(id, settings->master_port), settings->root_port);
    bool alone = given(join->size) ? join->size == 1 : join->local_size == 1;
    identity->job = alone ? random_id() : bpsr_id_with_number(id, geteuid());
    snprintf(identity->scheduler.host, sizeof identity->scheduler.host, "@bpsr-%016" PRIx64,
             identity->job.low);
    identity->hosts_scheduler = (given(join->size) ? join->rank : join->local_rank) == 0;
    join->machine = identity->job;
    join->machine_count = 1;
    join->machine_id = join->server_count = 0;
    join->may_serve = true;
}

/* "gpu[07-09,12]a,login" begins with "gpu07a". */
static void first_slurm_host(const char *list, char *host, size_t capacity) {
    host[0] = '\0';
    while (*list != '\0' && *list != ',') {
        bool ranges = *list == '[';
        int length = (int)strcspn(list + ranges, ranges ? ",-]" : ",[");
        bpsr_text_append(host, capacity, "%.*s", length, list + ranges);
        list += ranges ? strcspn(list, "]") : (size_t)length;
        list += *list == ']';
    }
}

/* Below the ephemeral range. Jobs with neighbouring numbers get distant ports, since 7919 and
 * 9973 are prime, and none lies near the ports that torch itself was given. */
static uint16_t derive_port(uint64_t number, int64_t avoided) {
    int64_t port = 10000 + (int64_t)(number % 9973 * 7919 % 9973);
    return (uint16_t)(llabs(port - avoided) <= 100 ? port + 10000 : port);
}

static int embed_in_rank_0(struct bpsr_identity *identity, const struct launcher *launcher,
                           const struct bpsr_settings *settings, struct bpsr_fault *fault) {
    struct bpsr_endpoint *endpoint = &identity->scheduler;
    int64_t ignored_port;
    if (settings->master_host[0] == '\0' && launcher->is_slurm)
        first_slurm_host(settings->slurm_nodes, endpoint->host, sizeof endpoint->host);
    else if (!bpsr_parse_endpoint(settings->master_host, endpoint->host, sizeof endpoint->host,
                                  &ignored_port))
        endpoint->host[0] = '\0';
    if (endpoint->host[0] == '\0')
        return bpsr_fail(fault, BPSR_ERR_CONFIG,
                         "the job may span machines, but nothing says where they meet: set "
                         "MASTER_ADDR to rank 0's host, or DMLC_PS_ROOT_URI to a bpsr-sched's");
    identity->job = bpsr_id_with_number(launcher->job, settings->master_port);
    uint64_t number = launcher->job.low;
    if (given(settings->master_port))
        number = settings->master_port;
    else if (launcher->is_slurm)
        number = settings->slurm_job * 101 + settings->slurm_step;
    endpoint->port = given(settings->embedded_port) ? (uint16_t)settings->embedded_port
                                                    : derive_port(number, settings->master_port);
    identity->join.server_count = 0;
    return 0;
}

static int use_callers_address(struct bpsr_identity *identity, const bpsr_config *config,
                               const struct bpsr_settings *settings, struct bpsr_fault *fault) {
    struct bpsr_endpoint *endpoint = &identity->scheduler;
    int64_t port = settings->root_port;
    if (!bpsr_parse_endpoint(config->address, endpoint->host, sizeof endpoint->host, &port))
        return bpsr_fail(fault, BPSR_ERR_CONFIG,
                         "bpsr_config.address is \"%.100s\", but it must be like node1:9000 or "
                         "[2001:db8::1]:9000",
                         config->address);
    endpoint->port = (uint16_t)port;
    identity->scheduler_is_embedded = !config->external_scheduler;
    return 0;
}

static int choose_host_of_scheduler(struct bpsr_identity *identity, struct bpsr_fault *fault) {
    const struct bpsr_join *join = &identity->join;
    if (!given(join->rank) && !given(join->machine_id))
        return bpsr_fail(fault, BPSR_ERR_CONFIG,
                         "rank 0 would host the scheduler, but nothing says which process that is: "
                         "set RANK and WORLD_SIZE, or DMLC_WORKER_ID, or use a bpsr-sched");
    identity->hosts_scheduler =
        given(join->rank) ? join->rank == 0 : join->machine_id == 0 && join->local_rank == 0;
    return 0;
}

static const char *explain_unused_daemons(const struct bpsr_settings *settings) {
    if (settings->root_host[0] != '\0')
        return "the job has one machine, so it ignores DMLC_PS_ROOT_URI and any servers; "
               "BYTEPS_FORCE_DISTRIBUTED=1 uses them";
    if (settings->force_distributed)
        return "DMLC_PS_ROOT_URI is not set, so the job runs without daemons; " BPSR_FORCED_NEEDS;
    if (settings->server_count > 0)
        return "DMLC_NUM_SERVER is set, but servers can only join at a bpsr-sched; name one in "
               "DMLC_PS_ROOT_URI";
    return NULL;
}

static int refuse_elastic(struct bpsr_fault *fault) {
    return bpsr_fail(fault, BPSR_ERR_CONFIG,
                     "BPSR_MIN_SIZE is set, but a job can't outlive the rank that hosts its "
                     "scheduler; start bpsr-sched --min-size, and name it in DMLC_PS_ROOT_URI");
}

int bpsr_identity_find(struct bpsr_identity *identity, const bpsr_config *config,
                       const struct bpsr_settings *settings, struct bpsr_fault *fault) {
    struct launcher launcher = find_launcher(config, settings);
    if (check_launcher(&launcher, fault) != 0)
        return fault->status;
    *identity = (struct bpsr_identity){.job = bpsr_id_of_text(settings->job_id),
                                       .scheduler_is_embedded = true};
    fill_join(&identity->join, &launcher, settings);
    bool is_elastic = given(settings->min_size);
    /* Otherwise the id only names a machine, which a smaller job may have kept. */
    bool counts_from_id = !given(launcher.view.size) && !given(launcher.view.rank) && !is_elastic;
    if (counts_from_id && given(settings->machine_count) &&
        settings->machine_id >= settings->machine_count)
        return bpsr_fail(fault, BPSR_ERR_CONFIG,
                         "DMLC_WORKER_ID is %" PRId64 ", but DMLC_NUM_WORKER is %" PRId64
                         " and ids count from 0",
                         settings->machine_id, settings->machine_count);
    bool one_machine = shows_one_machine(&launcher, settings);
    bool forced = settings->force_distributed || config->external_scheduler || is_elastic;
    int status = 0;
    if (config->address != NULL && config->address[0] != '\0') {
        status = use_callers_address(identity, config, settings, fault);
    } else if (settings->root_host[0] != '\0' && (!one_machine || forced)) {
        bpsr_text_copy(identity->scheduler.host, BPSR_TEXT_BYTES, settings->root_host);
        identity->scheduler.port = (uint16_t)settings->root_port;
        identity->scheduler_is_embedded = false;
    } else if (config->external_scheduler) {
        status = bpsr_fail(fault, BPSR_ERR_CONFIG,
                           "bpsr_config.external_scheduler is set, but no address is given");
    } else if (is_elastic) {
        status = refuse_elastic(fault);
    } else if (check_size_is_known(&launcher, settings, fault) != 0) {
        status = fault->status;
    } else if (one_machine) {
        identity->warning = explain_unused_daemons(settings);
        embed_locally(identity, &launcher, settings);
        return 0;
    } else {
        identity->warning = explain_unused_daemons(settings);
        status = embed_in_rank_0(identity, &launcher, settings, fault);
    }
    if (status != 0 || !identity->scheduler_is_embedded)
        return status;
    return is_elastic ? refuse_elastic(fault) : choose_host_of_scheduler(identity, fault);
}
