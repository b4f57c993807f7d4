#include "worker/session/launchers.h"

#include <inttypes.h>
#include <string.h>

#include "base/ancestry.h"
#include "base/text.h"
#include "base/util.h"

static const struct launcher_kind {
    const char *rank, *size; /* The variables. Some launchers have none for the size. */
    const char *names[3];    /* Those that tell its jobs apart. */
    bool is_manager;         /* Of a cluster. Other launchers run inside it, and not it in them. */
} kinds[BPSR_LAUNCHERS] = {
    [BPSR_TORCHRUN] = {"RANK", "WORLD_SIZE", {"TORCHELASTIC_RUN_ID"}, false},
    [BPSR_HOROVOD] = {"HOROVOD_RANK",
                      "HOROVOD_SIZE",
                      {"HOROVOD_GLOO_RENDEZVOUS_ADDR", "HOROVOD_GLOO_RENDEZVOUS_PORT"},
                      false},
    [BPSR_OPEN_MPI] = {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", {"PMIX_NAMESPACE"}, false},
    [BPSR_MVAPICH] = {"MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", {"PMI_JOBID"}, false},
    [BPSR_PMI] = {"PMI_RANK", "PMI_SIZE", {"PMI_JOBID", "PALS_APID"}, false},
    [BPSR_JSRUN] = {"JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE", {"PMIX_NAMESPACE"}, true},
    [BPSR_FLUX] = {"FLUX_TASK_RANK", "FLUX_JOB_SIZE", {"FLUX_JOB_ID"}, true},
    [BPSR_SLURM] = {"SLURM_PROCID",
                    "SLURM_STEP_NUM_TASKS",
                    {"SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"},
                    true},
    [BPSR_PALS] = {"PALS_RANKID", NULL, {"PALS_APID"}, true},
    [BPSR_PMIX] = {"PMIX_RANK", NULL, {"PMIX_NAMESPACE"}, false},
};

/* A launcher whose variables this process has. */
struct launcher {
    enum bpsr_launcher kind;
    struct bpsr_launcher_view view;
    const char *size_name;
};

struct search {
    const struct bpsr_settings *settings;
    struct bpsr_fault *fault;
    struct launcher present[BPSR_LAUNCHERS]; /* In order of precedence. */
    int count;
};

#define EACH_LAUNCHER(each, search)                                                                \
    for (const struct launcher *(each) = (search)->present;                                        \
         (each) < (search)->present + (search)->count; (each)++)

static bool given(int64_t value) {
    return value != BPSR_UNSET;
}

/* ---- Who is there ---- */

/* Launchers that have a size set the variables of some that haven't. */
static bool repeats_a_rank(const struct search *search, int64_t rank) {
    EACH_LAUNCHER (other, search) {
        if (other->kind != BPSR_TORCHRUN && other->view.rank == rank)
            return true;
    }
    return false;
}

static bool is_present(const struct search *search, enum bpsr_launcher kind) {
    const struct bpsr_settings *settings = search->settings;
    const struct bpsr_launcher_view *view = &settings->launchers[kind];
    if (!given(view->rank))
        return false;
    /* A batch script has a rank of 0 without being a step, and so has an interactive shell. */
    if (kind == BPSR_SLURM && view->rank == 0 &&
        (!given(view->size) || (view->size == 1 && settings->slurm_terminal[0] != '\0')))
        return false;
    /* MPI_Init sets this in a process that no launcher has started. */
    if (kind == BPSR_PMIX && view->rank == 0 && bpsr_ancestor_who_set(kinds[kind].rank) == 0)
        return false;
    if (kinds[kind].size == NULL)
        return !repeats_a_rank(search, view->rank);
    /* srun and its kin also start the workers of a job one by one. */
    return kind == BPSR_TORCHRUN || view->size != 1 || settings->machine_count <= 1;
}

static void find_launchers(struct search *search) {
    const struct bpsr_launcher_view *torchrun = &search->settings->launchers[BPSR_TORCHRUN];
    for (enum bpsr_launcher kind = 0; kind < BPSR_LAUNCHERS; kind++) {
        if (!is_present(search, kind))
            continue;
        struct launcher *launcher = &search->present[search->count++];
        *launcher = (struct launcher){kind, search->settings->launchers[kind], kinds[kind].size};
        if (launcher->size_name == NULL || (!given(launcher->view.size) && given(torchrun->size))) {
            launcher->size_name = kinds[BPSR_TORCHRUN].size;
            launcher->view.size = given(torchrun->rank) ? BPSR_UNSET : torchrun->size;
        }
    }
}

static const struct launcher *find(const struct search *search, enum bpsr_launcher kind) {
    EACH_LAUNCHER (each, search) {
        if (each->kind == kind)
            return each;
    }
    return NULL;
}

/* People export RANK and WORLD_SIZE themselves, but not what a launcher adds to those. */
static bool is_genuine(const struct search *search, const struct launcher *launcher) {
    return launcher->kind != BPSR_TORCHRUN || search->settings->torchrun_id[0] != '\0';
}

static bool is_under_bpsr_run(const struct bpsr_settings *settings) {
    return settings->launch_id[0] != '\0' && strcmp(settings->launch_id, settings->job_id) == 0;
}

/* How many processes up it is. Of two launchers, the nearer is the inner one. */
static int distance(const struct launcher *launcher) {
    const struct launcher_kind *kind = &kinds[launcher->kind];
    return (int)bpsr_min(bpsr_ancestor_who_set(kind->rank), bpsr_ancestor_who_set(kind->size));
}

/* ---- Sizes that disagree ---- */

static int refuse_both(const struct search *search, const char *name, int64_t size,
                       const struct launcher *other) {
    bool has_size = given(other->view.size);
    return bpsr_fail(search->fault, BPSR_ERR_CONFIG,
                     "%s is %" PRId64 " but %s is %" PRId64 ", and it isn't certain which launcher "
                     "started this process; unset the variables of the one that didn't",
                     name, size, has_size ? other->size_name : kinds[other->kind].rank,
                     has_size ? other->view.size : other->view.rank);
}

/* Whether each of outer's processes has started one machine's part of inner's. */
static bool multiplies(const struct launcher *inner, const struct launcher *outer) {
    const struct bpsr_launcher_view *view = &inner->view;
    if (outer->view.size < 1 || view->size % outer->view.size != 0)
        return false;
    return given(view->local_size) ? view->size / outer->view.size == view->local_size
                                   : given(view->local_rank);
}

/* A wrong guess with a size above 1 makes ranks collide or wait, which is seen. With a size of 1
 * every sum would succeed, so that takes proof. */
static bool runs_inside(const struct search *search, const struct launcher *inner,
                        const struct launcher *outer) {
    if (outer->view.size == inner->view.size || outer->view.size == 1)
        return true;
    bool is_alone = inner->view.size == 1, genuine = is_genuine(search, inner);
    if (!is_alone && (multiplies(inner, outer) || !given(outer->view.size)))
        return true;
    if (!is_alone && genuine && (inner->kind == BPSR_TORCHRUN || kinds[outer->kind].is_manager))
        return true;
    return (genuine || !is_alone) && distance(inner) < distance(outer);
}

static const struct launcher *choose(const struct search *search) {
    const struct launcher *chosen = search->present;
    EACH_LAUNCHER (other, search) {
        bool may_be_stale = other->view.size != chosen->view.size || !is_genuine(search, chosen);
        if (other->view.size > 1 && may_be_stale && distance(other) < distance(chosen))
            chosen = other;
    }
    return chosen;
}

static int check_place(const char *rank_name, const char *size_name,
                       const struct bpsr_launcher_view *view, struct bpsr_fault *fault) {
    if (!given(view->size))
        return bpsr_fail(fault, BPSR_ERR_CONFIG,
                         "%s is set without %s; set that to the number of ranks, or unset both",
                         rank_name, size_name);
    if (view->rank < 0 || view->size <= view->rank || view->size > BPSR_MAX_RANKS)
        return bpsr_fail(fault, BPSR_ERR_CONFIG,
                         "%s is %" PRId64 " and %s is %" PRId64 ", but a job has 1 "
                         "to %d ranks, which count from 0",
                         rank_name, view->rank, size_name, view->size, BPSR_MAX_RANKS);
    return 0;
}

static int check_others(const struct search *search, const struct launcher *chosen) {
    const struct bpsr_settings *settings = search->settings;
    EACH_LAUNCHER (other, search) {
        if (!runs_inside(search, chosen, other))
            return refuse_both(search, chosen->size_name, chosen->view.size, other);
    }
    /* An elastic job may start smaller than it was planned. */
    if (settings->machine_count > chosen->view.size && !given(settings->min_size))
        return refuse_both(search, "DMLC_NUM_WORKER", settings->machine_count, chosen);
    if (settings->byteps.local_size > chosen->view.size)
        return refuse_both(search, "BYTEPS_LOCAL_SIZE", settings->byteps.local_size, chosen);
    return 0;
}

/* ---- Names ---- */

static void append_name(struct bpsr_launch *launch, const struct search *search,
                        const char *variable) {
    char value[BPSR_PATH_BYTES];
    bpsr_settings_text(search->settings, variable, value, sizeof value);
    /* The second is torchrun's default. */
    if (value[0] != '\0' && strcmp(value, "none") != 0)
        bpsr_text_append(launch->name, sizeof launch->name, "%s%s=%s",
                         launch->name[0] != '\0' ? " " : "", variable, value);
}

static void name_after(struct bpsr_launch *launch, const struct search *search,
                       const struct launcher *launcher) {
    for (size_t i = 0; i < BPSR_COUNT(kinds->names) && kinds[launcher->kind].names[i] != NULL; i++)
        append_name(launch, search, kinds[launcher->kind].names[i]);
    launch->has_master |= launcher->kind == BPSR_TORCHRUN;
    if (launcher->view.size != launcher->view.local_size)
        return;
    /* Each of torchrun's agents counts only the restarts that its own ranks have caused. */
    if (launcher->kind == BPSR_TORCHRUN && search->settings->torchrun_restarts > 0)
        append_name(launch, search, "TORCHELASTIC_RESTART_COUNT");
    /* Hydra names no job, but a machine's ranks share the process behind their PMI sockets. */
    int64_t fd = search->settings->pmi_fd;
    int proxy = launch->name[0] == '\0' && fd >= 0 ? bpsr_ancestor_behind((int)fd) : 0;
    if (proxy != 0)
        bpsr_text_format(launch->name, sizeof launch->name, "PMI server %d", proxy);
}

/* By the first launcher that has started as many processes as the job has ranks, and has a name.
 * Nodes may join torchrun's job from other launches, so none stands in for that. */
static void name_by_size(struct bpsr_launch *launch, const struct search *search) {
    EACH_LAUNCHER (each, search) {
        if (each->view.size != launch->view.size)
            continue;
        name_after(launch, search, each);
        if (launch->name[0] != '\0' || (each->kind == BPSR_TORCHRUN && is_genuine(search, each)))
            return;
    }
}

/* ---- Who gives the rank ---- */

static int take_from_caller(struct bpsr_launch *launch, const struct search *search,
                            const bpsr_config *config) {
    launch->view = (struct bpsr_launcher_view){config->rank, config->size, BPSR_UNSET, BPSR_UNSET};
    bpsr_text_copy(launch->source, sizeof launch->source, "the caller");
    if (check_place("bpsr_config.rank", "bpsr_config.size", &launch->view, search->fault) != 0)
        return search->fault->status;
    name_by_size(launch, search);
    /* torch reads WORLD_SIZE whoever set it. */
    const struct launcher *torchrun = find(search, BPSR_TORCHRUN);
    bool is_torchs = search->settings->job_nonce[0] != '\0' && torchrun != NULL;
    return is_torchs && config->size == 1 && torchrun->view.size == 1
               ? check_others(search, torchrun)
               : 0;
}

/* A cluster's manager gives a size of 1 to whatever it starts by itself. */
static bool is_one_of_unknown_many(const struct bpsr_settings *settings,
                                   const struct launcher *launcher) {
    return kinds[launcher->kind].is_manager && launcher->view.size == 1 &&
           settings->root_host[0] != '\0' && !given(settings->machine_count) &&
           !settings->force_distributed;
}

static int take_from_launcher(struct bpsr_launch *launch, const struct search *search) {
    const struct launcher *chosen = choose(search), *slurm = find(search, BPSR_SLURM);
    struct bpsr_launcher_view *view = &launch->view;
    *view = chosen->view;
    bpsr_text_format(launch->source, sizeof launch->source, "%s and %s", kinds[chosen->kind].rank,
                     chosen->size_name);
    if (check_place(kinds[chosen->kind].rank, chosen->size_name, view, search->fault) != 0 ||
        check_others(search, chosen) != 0)
        return search->fault->status;
    if (is_one_of_unknown_many(search->settings, chosen))
        return bpsr_fail(search->fault, BPSR_ERR_CONFIG,
                         "%s is 1 but DMLC_PS_ROOT_URI names a scheduler, so this process may be "
                         "one worker of several; set DMLC_NUM_WORKER, to 1 if it is alone",
                         chosen->size_name);
    if (view->local_size < 1 || view->local_size > view->size ||
        view->local_rank >= view->local_size)
        view->local_rank = view->local_size = BPSR_UNSET;
    name_by_size(launch, search);
    /* srun and flux run set PMI's variables too, and only their own say where the ranks are. */
    bool speaks_pmi = chosen->kind == BPSR_PMI || chosen->kind == BPSR_MVAPICH;
    launch->is_slurm_step = slurm != NULL && (chosen == slurm || speaks_pmi);
    if (launch->is_slurm_step)
        launch->node_count = search->settings->slurm_node_count;
    else if (find(search, BPSR_FLUX) != NULL && (chosen->kind == BPSR_FLUX || speaks_pmi))
        launch->node_count = search->settings->flux_node_count;
    if (launch->is_slurm_step && strstr(launch->name, "SLURM_JOB_ID") == NULL)
        name_after(launch, search, slurm);
    return 0;
}

/* Whether BytePS's variables may describe a job of one machine, whatever other has started. */
static bool counts_inside(const struct search *search, const struct launcher *other,
                          int64_t local_size) {
    const struct bpsr_settings *settings = search->settings;
    if (other->view.size == 1)
        return true;
    /* bpslaunch takes its size from whoever set DMLC_NUM_WORKER, but bpsr-run sets its own. */
    if (!is_under_bpsr_run(settings))
        return settings->launch_id[0] == '\0' && other->view.size == local_size;
    return !is_genuine(search, other) || bpsr_ancestor_who_set("BPSR_LAUNCH_ID") < distance(other);
}

static int check_counted(const struct search *search, const struct bpsr_launcher_view *view) {
    const struct bpsr_settings *settings = search->settings;
    if (settings->byteps.local_size > 1 && !given(view->local_rank))
        return bpsr_fail(search->fault, BPSR_ERR_CONFIG,
                         "BYTEPS_LOCAL_SIZE is %" PRId64 ", but BYTEPS_LOCAL_RANK is not set; "
                         "start the ranks with bpslaunch",
                         view->local_size);
    if (view->local_rank >= view->local_size)
        return bpsr_fail(search->fault, BPSR_ERR_CONFIG,
                         "BYTEPS_LOCAL_RANK is %" PRId64 ", so BYTEPS_LOCAL_SIZE must be set, "
                         "and larger",
                         view->local_rank);
    /* These wait for other machines, or have been renumbered, and so can't be alone by mistake. */
    if (given(settings->min_size) || given(view->rank) || settings->machine_count > 1 ||
        (!given(settings->machine_count) &&
         (settings->root_host[0] != '\0' || given(settings->machine_id))))
        return 0;
    EACH_LAUNCHER (other, search) {
        if (!counts_inside(search, other, view->local_size))
            return given(settings->machine_count)
                       ? refuse_both(search, "DMLC_NUM_WORKER", 1, other)
                       : refuse_both(search, "BYTEPS_LOCAL_SIZE", view->local_size, other);
    }
    return 0;
}

/* A launcher that has started something on each of the machines names their job. */
static void name_counted(struct bpsr_launch *launch, const struct search *search) {
    const struct bpsr_settings *settings = search->settings;
    bool is_launched = settings->launch_id[0] != '\0';
    if (is_under_bpsr_run(settings) || given(launch->view.rank))
        return;
    if (settings->machine_count <= 1) {
        if (settings->machine_count == 1)
            append_name(launch, search, "BPSR_LAUNCH_ID");
        return;
    }
    EACH_LAUNCHER (outer, search) {
        if (outer->view.size < settings->machine_count ||
            (!is_launched && outer->view.size <= launch->view.local_size))
            continue;
        if (launch->name[0] == '\0' && !launch->has_master)
            name_after(launch, search, outer);
        if (!given(launch->machine_id) && outer->view.size == settings->machine_count &&
            outer->view.rank < outer->view.size)
            launch->machine_id = outer->view.rank;
    }
}

static int let_scheduler_count(struct bpsr_launch *launch, const struct search *search) {
    const struct bpsr_settings *settings = search->settings;
    launch->view = settings->byteps;
    launch->view.local_size = bpsr_max(launch->view.local_size, 1);
    const char *source = "no launcher";
    if (given(launch->view.rank))
        source = "BYTEPS_GLOBAL_RANK";
    else if (given(settings->machine_id) && given(launch->view.local_rank))
        source = "DMLC_WORKER_ID and BYTEPS_LOCAL_RANK";
    else if (given(settings->machine_id) || given(launch->view.local_rank))
        source = given(settings->machine_id) ? "DMLC_WORKER_ID" : "BYTEPS_LOCAL_RANK";
    else if (settings->root_host[0] != '\0')
        source = "the scheduler";
    bpsr_text_format(launch->source, sizeof launch->source, "%s%s", source,
                     given(settings->machine_count) ? " with DMLC_NUM_WORKER" : "");
    name_counted(launch, search);
    return check_counted(search, &launch->view);
}

static bool has_byteps_first(const struct search *search) {
    const struct bpsr_settings *settings = search->settings;
    bool has_local_rank = given(settings->byteps.local_rank);
    if (has_local_rank && (given(settings->machine_id) || settings->launch_id[0] != '\0'))
        return true;
    /* Beside RANK, the id only names a machine. */
    if (search->count == 0 || (given(settings->machine_id) && find(search, BPSR_TORCHRUN) == NULL))
        return true;
    return has_local_rank && search->present[0].kind == BPSR_SLURM;
}

int bpsr_launch_find(struct bpsr_launch *launch, const bpsr_config *config,
                     const struct bpsr_settings *settings, struct bpsr_fault *fault) {
    struct search search = {.settings = settings, .fault = fault};
    *launch = (struct bpsr_launch){.machine_id = settings->machine_id, .node_count = BPSR_UNSET};
    find_launchers(&search);
    if (config->size != 0)
        return take_from_caller(launch, &search, config);
    return has_byteps_first(&search) ? let_scheduler_count(launch, &search)
                                     : take_from_launcher(launch, &search);
}

/* ---- Peers that no launcher has numbered ---- */

/* Strings that end with a port, as the tasks of TF_CONFIG's cluster do. */
static int count_addresses(const char *json) {
    int count = 0;
    for (const char *colon = json; (colon = strchr(colon, ':')) != NULL;) {
        size_t digits = strspn(++colon, "0123456789");
        count += digits > 0 && colon[digits] == '"';
    }
    return count;
}

static const char *find_cluster(const struct bpsr_settings *settings) {
    if (count_addresses(settings->tf_config) > 1)
        return "TF_CONFIG";
    if (strchr(settings->sagemaker_hosts, ',') != NULL)
        return "SM_HOSTS";
    return settings->batch_node_count > 1 ? "AWS_BATCH_JOB_NUM_NODES" : NULL;
}

int bpsr_launch_check_alone(const struct bpsr_launch *launch, const struct bpsr_settings *settings,
                            struct bpsr_fault *fault) {
    bool has_size = given(launch->view.size);
    int64_t size = has_size ? launch->view.size : launch->view.local_size;
    if (has_size ? size > 1 : given(settings->machine_count))
        return 0;
    if (!has_size && given(settings->machine_id))
        return bpsr_fail(fault, BPSR_ERR_CONFIG,
                         "DMLC_WORKER_ID is set, but nothing says how many machines there are; set "
                         "DMLC_NUM_WORKER");
    for (enum bpsr_launcher kind = 0; kind < BPSR_LAUNCHERS; kind++) {
        const struct bpsr_launcher_view *view = &settings->launchers[kind];
        if (view->size > size && !given(view->rank))
            return bpsr_fail(fault, BPSR_ERR_CONFIG, "%s is set without %s; set both, or neither",
                             kinds[kind].size, kinds[kind].rank);
    }
    const struct bpsr_launcher_view *torchrun = &settings->launchers[BPSR_TORCHRUN];
    if (!given(torchrun->rank) && bpsr_max(torchrun->local_size, torchrun->local_rank + 1) > size)
        return bpsr_fail(fault, BPSR_ERR_CONFIG,
                         "%s is set without RANK and WORLD_SIZE; set those too, or unset it",
                         torchrun->local_size > 1 ? "LOCAL_WORLD_SIZE" : "LOCAL_RANK");
    const char *cluster = find_cluster(settings);
    if (cluster == NULL || settings->torchrun_id[0] != '\0')
        return 0;
    return bpsr_fail(
        fault, BPSR_ERR_CONFIG,
        "%s shows a job of several machines, but no launcher has given this process "
        "peers; start it with torchrun, or set RANK, WORLD_SIZE and MASTER_ADDR, or unset %s",
        cluster, cluster);
}
