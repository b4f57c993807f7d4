#include "worker/session/identity.h"

#include <inttypes.h>
#include <unistd.h>

#include "base/host.h"
#include "base/parse.h"
#include "base/util.h"
#include "net/member.h"
#include "reactor/random.h"
#include "reactor/socket.h"
#include "worker/session/launchers.h"

static bool given(int64_t value) {
    return value != BPSR_UNSET;
}

static struct bpsr_id random_id(void) {
    struct bpsr_id id = bpsr_id_with_number(bpsr_host_id(), getpid());
    bpsr_random(&id, sizeof id);
    return id;
}

static void fill_application(struct bpsr_application *application, const struct bpsr_launch *launch,
                             const struct bpsr_settings *settings) {
    const struct bpsr_launcher_view *view = &launch->view;
    bpsr_application_init(application, BPSR_ROLE_WORKER, settings);
    application->rank = (int32_t)view->rank;
    application->size = (int32_t)view->size;
    application->local_rank =
        (int32_t)(given(view->size) ? view->local_rank : bpsr_max(view->local_rank, 0));
    application->local_size = (int32_t)view->local_size;
    application->machine_id = (int32_t)launch->machine_id;
    bpsr_text_copy(application->source, sizeof application->source, launch->source);
    application->may_serve = settings->embed_server != 0;
    if (given(launch->machine_id))
        application->machine = bpsr_id_with_number(bpsr_id_of_text("machine"), launch->machine_id);
    else if (!given(view->size) && view->local_size == 1)
        application->machine =
            random_id(); /* One of DMLC_NUM_WORKER, even if another shares its host. */
    else
        application->machine = bpsr_id_with_text(bpsr_host_id(), settings->launch_id);
}

static bool shows_one_machine(const struct bpsr_launch *launch,
                              const struct bpsr_settings *settings) {
    const struct bpsr_launcher_view *view = &launch->view;
    if (view->size == 1)
        return true;
    if (settings->machine_count > 1 || launch->machine_id > 0)
        return false;
    if (given(view->size) && given(view->local_size))
        return view->size == view->local_size;
    if (given(launch->node_count))
        return launch->node_count == 1;
    /* With no word of a job anywhere, this machine's ranks are all of it. */
    return settings->machine_count == 1 || (!given(view->size) && settings->root_host[0] == '\0');
}

static void name_job(struct bpsr_job_name *name, const struct bpsr_launch *launch,
                     const struct bpsr_settings *settings) {
    name->nonce = bpsr_name_part(settings->job_nonce);
    /* The ranks have agreed on a nonce, so it needs no help from what they might see differently.
     */
    if (bpsr_name_part_is_set(&name->nonce))
        return;
    name->launch = bpsr_name_part(launch->name);
    if (launch->has_master && given(settings->master_port))
        name->master.endpoint.port = (uint16_t)settings->master_port;
}

/* Only a bpsr-sched needs this. Ranks that reach an embedded scheduler have one master. */
static void name_master(struct bpsr_job_name *name, const struct bpsr_launch *launch,
                        const struct bpsr_settings *settings) {
    struct bpsr_master *master = &name->master;
    int64_t ignored_port;
    if (!launch->has_master || bpsr_name_part_is_set(&name->nonce) ||
        settings->master_host[0] == '\0')
        return;
    if (!bpsr_parse_endpoint(settings->master_host, master->endpoint.host,
                             sizeof master->endpoint.host, &ignored_port))
        bpsr_text_copy(master->endpoint.host, sizeof master->endpoint.host, "invalid");
    master->has_all_ranks =
        given(launch->view.size) && launch->view.size == launch->view.local_size;
    bpsr_master_presume_here(master);
}

static struct bpsr_id hash_name(const struct bpsr_job_name *name) {
    return bpsr_id_with_id(bpsr_id_with_id(name->id.hash, name->nonce.hash), name->launch.hash);
}

static void embed_locally(struct bpsr_identity *identity, const struct bpsr_settings *settings) {
    struct bpsr_application *application = &identity->application;
    struct bpsr_id id = bpsr_id_with_text(hash_name(&application->name), settings->launch_id);
    id = bpsr_id_with_number(bpsr_id_with_number(id, settings->master_port), settings->root_port);
    bool alone = given(application->size) ? application->size == 1 : application->local_size == 1;
    id = alone ? random_id() : bpsr_id_with_number(id, geteuid());
    snprintf(identity->scheduler.host, sizeof identity->scheduler.host, "@bpsr-%016" PRIx64,
             id.low);
    identity->hosts_scheduler =
        (given(application->size) ? application->rank : application->local_rank) == 0;
    application->machine = id;
    application->machine_count = 1;
    application->machine_id = application->server_count = 0;
    application->may_serve = true;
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

static int embed_in_rank_0(struct bpsr_identity *identity, const struct bpsr_launch *launch,
                           const struct bpsr_settings *settings, struct bpsr_fault *fault) {
    struct bpsr_endpoint *endpoint = &identity->scheduler;
    int64_t ignored_port;
    if (settings->master_host[0] == '\0' && launch->is_slurm_step)
        first_slurm_host(settings->slurm_nodes, endpoint->host, sizeof endpoint->host);
    else if (!bpsr_parse_endpoint(settings->master_host, endpoint->host, sizeof endpoint->host,
                                  &ignored_port))
        endpoint->host[0] = '\0';
    if (endpoint->host[0] == '\0')
        return bpsr_fail(fault, BPSR_ERR_CONFIG,
                         "the job may span machines, but nothing says where they meet: set "
                         "MASTER_ADDR to rank 0's host, or DMLC_PS_ROOT_URI to a bpsr-sched's");
    uint64_t number = hash_name(&identity->application.name).low;
    if (given(settings->master_port)) {
        number = settings->master_port;
        identity->application.name.master.endpoint.port = (uint16_t)number;
    } else if (launch->is_slurm_step) {
        number = settings->slurm_job * 101 + settings->slurm_step;
    }
    endpoint->port = given(settings->embedded_port) ? (uint16_t)settings->embedded_port
                                                    : derive_port(number, settings->master_port);
    identity->application.server_count = 0;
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
    const struct bpsr_application *application = &identity->application;
    if (!given(application->rank) && !given(application->machine_id))
        return bpsr_fail(fault, BPSR_ERR_CONFIG,
                         "rank 0 would host the scheduler, but nothing says which process that is: "
                         "set RANK and WORLD_SIZE, or DMLC_WORKER_ID, or use a bpsr-sched");
    identity->hosts_scheduler = given(application->rank)
                                    ? application->rank == 0
                                    : application->machine_id == 0 && application->local_rank == 0;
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

static int identify_rank(struct bpsr_identity *identity, struct bpsr_launch *launch,
                         const bpsr_config *config, const struct bpsr_settings *settings,
                         struct bpsr_fault *fault) {
    if (bpsr_launch_find(launch, config, settings, fault) != 0)
        return fault->status;
    *identity = (struct bpsr_identity){.scheduler_is_embedded = true};
    fill_application(&identity->application, launch, settings);
    name_job(&identity->application.name, launch, settings);
    return 0;
}

static void use_daemons(struct bpsr_identity *identity, const struct bpsr_settings *settings) {
    bpsr_text_copy(identity->scheduler.host, BPSR_TEXT_BYTES, settings->root_host);
    identity->scheduler.port = (uint16_t)settings->root_port;
    identity->scheduler_is_embedded = false;
}

int bpsr_identity_find(struct bpsr_identity *identity, const bpsr_config *config,
                       const struct bpsr_settings *settings, struct bpsr_fault *fault) {
    struct bpsr_launch launch;
    if (identify_rank(identity, &launch, config, settings, fault) != 0)
        return fault->status;
    bool is_elastic = given(settings->min_size);
    /* Otherwise the id only names a machine, which a smaller job may have kept. */
    bool counts_from_id = !given(launch.view.size) && !given(launch.view.rank) && !is_elastic;
    if (counts_from_id && given(settings->machine_count) &&
        launch.machine_id >= settings->machine_count)
        return bpsr_fail(fault, BPSR_ERR_CONFIG,
                         "DMLC_WORKER_ID is %" PRId64 ", but DMLC_NUM_WORKER is %" PRId64
                         " and ids count from 0",
                         launch.machine_id, settings->machine_count);
    bool one_machine = shows_one_machine(&launch, settings);
    bool forced = settings->force_distributed || config->external_scheduler || is_elastic;
    int status = 0;
    if (config->address != NULL && config->address[0] != '\0') {
        status = use_callers_address(identity, config, settings, fault);
    } else if (settings->root_host[0] != '\0' && (!one_machine || forced)) {
        use_daemons(identity, settings);
    } else if (config->external_scheduler) {
        status = bpsr_fail(fault, BPSR_ERR_CONFIG,
                           "bpsr_config.external_scheduler is set, but no address is given");
    } else if (is_elastic) {
        status = refuse_elastic(fault);
    } else if (config->size == 0 && bpsr_launch_check_alone(&launch, settings, fault) != 0) {
        status = fault->status;
    } else if (one_machine) {
        identity->warning = explain_unused_daemons(settings);
        embed_locally(identity, settings);
        return 0;
    } else {
        identity->warning = explain_unused_daemons(settings);
        status = embed_in_rank_0(identity, &launch, settings, fault);
    }
    if (status != 0)
        return status;
    if (!identity->scheduler_is_embedded) {
        name_master(&identity->application.name, &launch, settings);
        return 0;
    }
    return is_elastic ? refuse_elastic(fault) : choose_host_of_scheduler(identity, fault);
}

int bpsr_identity_agree(struct bpsr_identity *identity, const bpsr_config *config,
                        const struct bpsr_settings *settings, const struct bpsr_endpoint *embedded,
                        struct bpsr_fault *fault) {
    struct bpsr_launch launch;
    if (identify_rank(identity, &launch, config, settings, fault) != 0)
        return fault->status;
    if (embedded == NULL && settings->root_host[0] == '\0')
        return bpsr_fail(fault, BPSR_ERR_CONFIG,
                         "rank 0 goes to a bpsr-sched, but DMLC_PS_ROOT_URI is not set here");
    if (embedded == NULL) {
        use_daemons(identity, settings);
        return 0;
    }
    if (given(settings->min_size))
        return refuse_elastic(fault);
    identity->scheduler = *embedded;
    identity->hosts_scheduler = identity->announces_port = config->rank == 0;
    identity->listens_everywhere = embedded->host[0] == '\0';
    if (identity->listens_everywhere)
        bpsr_text_copy(identity->scheduler.host, BPSR_TEXT_BYTES, "127.0.0.1");
    identity->warning = explain_unused_daemons(settings);
    identity->application.server_count = 0;
    return 0;
}
