/* The calls that make, describe and end a job. They run on callers' threads. */
#include <unistd.h>

#include "base/host.h"
#include "base/notify.h"
#include "base/parse.h"
#include "worker/api/abi.h"
#include "worker/api/start.h"
#include "worker/call/coding.h"
#include "worker/call/failures.h"
#include "worker/session/process.h"

void bpsr_job_release(bpsr_job *job) {
    if (atomic_fetch_sub(&job->references, 1) > 1)
        return;
    bpsr_calls_free(&job->calls);
    free(job->context.locale);
    explicit_bzero(&job->context.settings, sizeof job->context.settings);
    free(job);
}

static uint32_t choose_cores(const bpsr_job *job) {
    if (job->context.settings.cores != BPSR_UNSET)
        return (uint32_t)job->context.settings.cores;
    int64_t own_cpus = bpsr_host_cpus(job->identity.application.local_size);
    struct bpsr_endpoint port = bpsr_identity_listens_at(&job->identity);
    bool encrypts = job->context.settings.encrypt && !bpsr_endpoint_is_abstract(&port) &&
                    !bpsr_endpoint_is_loopback(&port);
    int64_t for_cipher = encrypts ? bpsr_host_cipher_reactors(job->context.settings.interface,
                                                              job->identity.application.local_size)
                                  : 0;
    return bpsr_reactor_count(job->context.settings.reactor_cpus,
                              bpsr_worker_reactors_for(own_cpus, for_cipher));
}

int bpsr_config_load(bpsr_config *config, struct bpsr_settings *settings, const bpsr_config *given,
                     struct bpsr_fault *fault) {
    if (bpsr_abi_read(config, sizeof *config, given, sizeof(size_t), "bpsr_config", fault) != 0)
        return fault->status;
    const char *const *environment =
        config->ignore_environment ? NULL : (const char *const *)environ;
    if (bpsr_settings_load(settings, environment, config->settings, fault) != 0)
        return fault->status;
    if (config->token != NULL &&
        !bpsr_parse_trim(config->token, settings->token, sizeof settings->token))
        return bpsr_fail(fault, BPSR_ERR_CONFIG,
                         "bpsr_config.token is too long: it may have %zu characters",
                         sizeof settings->token - 1);
    struct bpsr_log log = bpsr_log_for(settings, "bpsr");
    bpsr_settings_report(settings, environment, &log);
    return bpsr_server_check_settings(settings, fault);
}

/* A successor has its predecessor's, since the token file may have changed or gone by now. */
static int take_credentials(bpsr_job *job, struct bpsr_fault *fault) {
    struct bpsr_credentials *credentials = &job->member.credentials;
    if (job->member.is_returning)
        return 0;
    int status = bpsr_credentials_init(credentials, &job->context.settings, fault);
    if (status != 0 || !job->identity.hosts_scheduler)
        return status;
    struct bpsr_endpoint port = bpsr_identity_listens_at(&job->identity);
    return bpsr_credentials_guard(credentials, &port, &job->context.log, fault);
}

/* All that follows from the settings belongs here, since a successor has only those. */
static int equip(bpsr_job *job, struct bpsr_fault *fault) {
    const struct bpsr_settings *settings = &job->context.settings;
    if (bpsr_job_prepare(job, fault) != 0)
        return fault->status;
    if (bpsr_compression_parse(&job->context.compression, settings->compression, "BPSR_COMPRESSION",
                               fault) != 0)
        return fault->status = BPSR_ERR_CONFIG;
    job->context.kernels = bpsr_kernels_find(settings->kernels);
    if (take_credentials(job, fault) != 0)
        return fault->status;
    return bpsr_reactor_start(&job->reactor, choose_cores(job), settings->reactor_cpus,
                              settings->io, &job->context.log, fault);
}

/* The ways in for those who watch the job. */
static int open_to_observers(bpsr_job *job, const struct bpsr_credentials *credentials,
                             struct bpsr_fault *fault) {
    struct bpsr_locator locator = {job->identity.scheduler, *credentials};
    struct bpsr_endpoint port = bpsr_identity_listens_at(&job->identity);
    if (job->identity.hosts_scheduler &&
        bpsr_metrics_start(&job->metrics, &job->context.settings, &job->reactor.cores[0], &port,
                           &locator, fault) != 0)
        return fault->status;
    job->locator = bpsr_locator_publish(&locator.scheduler, &locator.credentials);
    return 0;
}

struct port_inquiry {
    struct bpsr_mail mail;
    bpsr_job *job;
    struct bpsr_fault fault;
    struct bpsr_gate answered;
};

static void answer_with_port(struct bpsr_mail *mail) {
    struct port_inquiry *inquiry = BPSR_CONTAINER(mail, struct port_inquiry, mail);
    bpsr_job *job = inquiry->job;
    if (job->sched.listener.bound)
        job->identity.scheduler.port = job->sched.listener.port;
    else
        inquiry->fault = job->sched.fault;
    bpsr_gate_open(&inquiry->answered);
}

/* This mail follows the one that starts the scheduler. */
static int learn_port(bpsr_job *job, struct bpsr_fault *fault) {
    struct port_inquiry inquiry = {.job = job};
    bpsr_mail_post(&job->reactor.cores[0], &inquiry.mail, answer_with_port);
    bpsr_gate_wait(&inquiry.answered, BPSR_NEVER);
    return inquiry.fault.status != 0 ? (*fault = inquiry.fault).status : 0;
}

int bpsr_init_start(bpsr_job **job, const bpsr_config *config) {
    return bpsr_init_watched(job, config, NULL);
}

static bpsr_job *allocate(void) {
    bpsr_job *job = calloc(1, sizeof *job);
    if (job == NULL) {
        bpsr_fail(bpsr_thread_fault(), BPSR_ERR_RESOURCE, "out of memory while joining the job");
        return NULL;
    }
    job->references = 1;
    job->locator = -1;
    job->generation = bpsr_process_generation();
    return job;
}

int bpsr_job_abandon(bpsr_job **job, int status) {
    struct bpsr_fault cause = *bpsr_thread_fault();
    bpsr_shutdown(*job);
    *bpsr_thread_fault() = cause;
    *job = NULL;
    return status;
}

/* Takes over fresh, which has its settings and its identity. */
static int launch(bpsr_job **job, bpsr_job *fresh) {
    struct bpsr_fault *fault = bpsr_thread_fault();
    int status = equip(fresh, fault);
    if (status != 0) {
        bpsr_calls_destroy(&fresh->calls);
        bpsr_job_release(fresh);
        return status;
    }
    fresh->reactor.may_poll =
        bpsr_max(fresh->identity.application.local_size, 1) * fresh->reactor.core_count <=
        bpsr_host_cpus(1);
    fresh->reactor.may_look_out = bpsr_host_has_time_for(
        bpsr_max(fresh->identity.application.local_size, 1) * fresh->reactor.core_count);
    /* The member's may change as soon as it starts. */
    struct bpsr_credentials credentials = fresh->member.credentials;
    bpsr_job_start(fresh);
    fresh->enrolment = bpsr_process_enrol(fresh);
    *job = fresh;
    if (fresh->identity.announces_port)
        status = learn_port(fresh, fault);
    if (status == 0)
        status = open_to_observers(fresh, &credentials, fault);
    return status == 0 ? 0 : bpsr_job_abandon(job, status);
}

int bpsr_job_create(bpsr_job **job, const struct bpsr_settings *settings,
                    const struct bpsr_identity *identity, struct bpsr_dial_watcher *watcher) {
    bpsr_job *fresh = allocate();
    if (fresh == NULL)
        return BPSR_ERR_RESOURCE;
    fresh->context.settings = *settings;
    fresh->context.log = bpsr_log_for(settings, "bpsr");
    fresh->identity = *identity;
    fresh->lanes.watcher = watcher;
    fresh->member.ticket = (struct bpsr_ticket){
        .step = BPSR_NO_STEP, .min_size = (uint32_t)bpsr_max(settings->min_size, 0)};
    if (identity->hosts_scheduler && identity->warning != NULL)
        bpsr_log(&fresh->context.log, BPSR_LOG_WARNING, "%s", identity->warning);
    return launch(job, fresh);
}

int bpsr_init_watched(bpsr_job **job, const bpsr_config *config,
                      struct bpsr_dial_watcher *watcher) {
    struct bpsr_fault *fault = bpsr_thread_fault();
    if (job == NULL)
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT, "bpsr_init needs somewhere to put the job");
    *job = NULL;
    bpsr_config ours;
    struct bpsr_settings settings = {0};
    struct bpsr_identity identity = {0};
    int status = bpsr_config_load(&ours, &settings, config, fault);
    if (status == 0)
        status = bpsr_identity_find(&identity, &ours, &settings, fault);
    if (status == 0)
        status = bpsr_job_create(job, &settings, &identity, watcher);
    explicit_bzero(&settings, sizeof settings);
    return status;
}

int bpsr_job_succeed(bpsr_job **next, const bpsr_job *job, const struct bpsr_ticket *ticket) {
    bpsr_job *fresh = allocate();
    if (fresh == NULL)
        return BPSR_ERR_RESOURCE;
    fresh->context.settings = job->context.settings;
    fresh->context.log = job->context.log;
    fresh->identity = job->identity;
    fresh->member.ticket = *ticket;
    fresh->member.ticket.min_size = job->member.ticket.min_size;
    fresh->member.credentials = job->member.credentials;
    fresh->member.is_returning = true;
    return launch(next, fresh);
}

int bpsr_job_check_process(const bpsr_job *job) {
    if (job != NULL && job->generation == bpsr_process_generation())
        return 0;
    bpsr_fail(bpsr_thread_fault(), BPSR_ERR_ARGUMENT, "%s",
              job == NULL
                  ? "the job is NULL; did bpsr_init fail?"
                  : "the job belongs to the process that this one was forked from; make the "
                    "call there, or join after forking");
    return BPSR_ERR_ARGUMENT;
}

int bpsr_job_check(const bpsr_job *job) {
    if (bpsr_job_check_process(job) != 0)
        return BPSR_ERR_ARGUMENT;
    if (!bpsr_gate_is_open(&job->failed))
        return 0;
    bpsr_timeline_wait_briefly(&job->calls.journal.timeline);
    return bpsr_fault_deliver(&job->context.settings, &job->context.fault);
}

int bpsr_init_wait(bpsr_job *job, int timeout_ms) {
    if (bpsr_job_check_process(job) != 0)
        return BPSR_ERR_ARGUMENT;
    if (!bpsr_gate_wait(&job->joined, bpsr_deadline_ns(timeout_ms)))
        return BPSR_PENDING;
    if (!bpsr_job_has_started(job))
        return bpsr_job_check(job);
    bpsr_notify_joined(&job->context.settings,
                       (struct bpsr_node_id){BPSR_NODE_RANK, job->context.roster.node});
    return 0;
}

int bpsr_init(bpsr_job **job, const bpsr_config *config) {
    int status = bpsr_init_start(job, config);
    if (status != 0)
        return status;
    if ((status = bpsr_init_wait(*job, -1)) == BPSR_ERR_REGROUP)
        status = bpsr_regroup(job, BPSR_NO_STEP);
    return status == 0 ? 0 : bpsr_job_abandon(job, status);
}

/* The scheduler hangs up once the successor has its place, which leaving sooner would give away. */
static int pass_place_on(bpsr_job *job) {
    int64_t patience_ns = 2 * bpsr_handshake_timeout_ns(&job->member.credentials);
    if (!bpsr_gate_wait(&job->parted, bpsr_clock_ns() + patience_ns))
        return 0;
    if (bpsr_gate_is_open(&job->member.evicted))
        return bpsr_fault_deliver(&job->context.settings, &job->member.eviction);
    return job->context.fault.status != BPSR_ERR_REGROUP ? bpsr_job_check(job) : 0;
}

int bpsr_shutdown(bpsr_job *job) {
    /* A forked child has a copy of the job, but none of its threads. */
    if (job == NULL || job->generation != bpsr_process_generation())
        return 0;
    bool has_successor = atomic_load(&job->has_successor);
    int status = has_successor ? pass_place_on(job) : 0;
    bpsr_job_leave(job);
    bpsr_gate_wait(&job->closed, BPSR_NEVER);
    bpsr_boarding_await_vacancy(&job->calls);
    bpsr_timeline_wait(&job->calls.journal.timeline);
    if (!has_successor && !job->join_cancelled)
        status = bpsr_job_check(job);
    if (status == 0 && !has_successor && bpsr_failures_of_world(&job->calls) != NULL)
        status = bpsr_fault_deliver(&job->context.settings, bpsr_failures_of_world(&job->calls));
    if (status == 0 && !has_successor)
        bpsr_coding_end(&job->calls);
    /* Only now, so that an exit with an error can still fail a job that this rank was serving. */
    if (!bpsr_process_withdraw(job->enrolment, job))
        return status;
    bpsr_metrics_stop(job->metrics);
    bpsr_locator_withdraw(job->locator);
    bpsr_staging_close(&job->staging, status == 0 && !has_successor);
    bpsr_reactor_stop(&job->reactor);
    job->reactor.cores[0].counters.board_calls = job->calls.boarding.calls_run;
    if (bpsr_job_has_started(job))
        bpsr_reactor_write_counters(&job->reactor, job->context.settings.counters_dir, "rank",
                                    job->context.roster.node, &job->context.log);
    bpsr_reactor_destroy(&job->reactor);
    bpsr_lanes_destroy(&job->lanes);
    bpsr_calls_destroy(&job->calls);
    free(job->context.roster.machine_of);
    free(job->context.local_ranks.ranks);
    bpsr_job_release(job);
    return status;
}

int bpsr_abort(bpsr_job *job, const char *reason) {
    if (bpsr_job_check_process(job) != 0)
        return BPSR_ERR_ARGUMENT;
    struct bpsr_fault fault;
    bpsr_fail(&fault, BPSR_ERR_CANCELLED, "aborted the job: %.400s",
              reason != NULL ? reason : "no reason was given");
    bpsr_job_abort(job, &fault);
    return 0;
}

int bpsr_group_create(bpsr_job *job, const int *ranks, int count, const char *name,
                      bpsr_group **group) {
    struct bpsr_fault *fault = bpsr_thread_fault();
    if (group == NULL)
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT, "bpsr_group_create was given NULL");
    *group = NULL;
    int status = bpsr_job_check(job);
    if (status != 0)
        return status;
    if (!bpsr_job_has_started(job))
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT, BPSR_NOT_ASSEMBLED);
    if (bpsr_group_new(&job->context, ranks, count, name, group, fault) != 0)
        return fault->status;
    if (bpsr_board_lay_table(&job->calls.boarding.board, *group))
        return 0;
    bpsr_group_destroy(*group);
    *group = NULL;
    return bpsr_fail(fault, BPSR_ERR_RESOURCE, "out of memory for a group");
}

int bpsr_group_abort(bpsr_job *job, bpsr_group *group, const char *reason) {
    struct bpsr_fault *fault = bpsr_thread_fault(), cause;
    if (bpsr_job_check_process(job) != 0)
        return BPSR_ERR_ARGUMENT;
    if (!bpsr_job_has_started(job))
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT, BPSR_NOT_ASSEMBLED);
    if (group != NULL && !bpsr_id_equal(group->job, job->context.roster.job))
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT, "the group belongs to another job");
    bpsr_fail(&cause, BPSR_ERR_CANCELLED, "rank %u aborted the group%s: %.400s",
              job->context.roster.node, group != NULL ? "" : " of all ranks",
              reason != NULL ? reason : "no reason was given");
    if (!bpsr_failures_abort(&job->calls, group, &cause))
        return bpsr_fail(fault, BPSR_ERR_RESOURCE, "out of memory while aborting a group");
    return 0;
}

int bpsr_built_with(const char *feature) {
    static const char *const features[] = {
#ifdef BPSR_HAS_CUDA
        "cuda",
#endif
#ifdef BPSR_HAS_NCCL
        "nccl",
#endif
#ifdef BPSR_HAS_RDMA
        "rdma",
#endif
        NULL};
    for (const char *const *each = features; feature != NULL && *each != NULL; each++) {
        if (strcmp(feature, *each) == 0)
            return 1;
    }
    return 0;
}

/* 0 once the roster may be read. */
static int check_started(const bpsr_job *job) {
    if (job != NULL && bpsr_job_has_started(job))
        return 0;
    int status = bpsr_job_check(job);
    return status != 0 ? status : BPSR_PENDING;
}

int bpsr_rank(const bpsr_job *job) {
    int status = check_started(job);
    return status != 0 ? status : (int)job->context.roster.node;
}

int bpsr_size(const bpsr_job *job) {
    int status = check_started(job);
    return status != 0 ? status : (int)job->context.roster.size;
}

int bpsr_local_rank(const bpsr_job *job) {
    int status = check_started(job);
    return status != 0 ? status : (int)job->context.roster.local_rank;
}

int bpsr_local_size(const bpsr_job *job) {
    int status = check_started(job);
    return status != 0 ? status : (int)job->context.roster.local_size;
}

int bpsr_get_info(const bpsr_job *job, bpsr_info *info) {
    int status = check_started(job);
    if (status != 0)
        return status;
    if (!bpsr_abi_can_write(info))
        return bpsr_fail(bpsr_thread_fault(), BPSR_ERR_ARGUMENT,
                         "bpsr_get_info needs a bpsr_info that starts as BPSR_INFO_INIT");
    bpsr_info ours = {
        .machines = (int32_t)job->context.roster.machine_count,
        .servers = (int32_t)job->servers,
        .embedded_servers = (int32_t)job->embedded_servers,
        .reactors = (int32_t)job->reactor.core_count,
        .io = job->reactor.cores[0].backend->name,
        .operations = atomic_load(&job->calls.operations),
        .operation_bytes = atomic_load(&job->calls.operation_bytes),
        .asynchronous = job->context.settings.asynchronous == 1,
        .epoch = job->epoch,
        .machine = job->context.roster.machine_of[job->context.roster.node],
    };
    bpsr_abi_write(info, &ours, sizeof ours);
    return 0;
}

int bpsr_take_speed(bpsr_job *job, int64_t *unix_ms, uint64_t *bytes_per_second) {
    int status = check_started(job);
    if (status != 0)
        return status;
    if (unix_ms == NULL || bytes_per_second == NULL)
        return bpsr_fail(bpsr_thread_fault(), BPSR_ERR_ARGUMENT, "bpsr_take_speed was given NULL");
    return bpsr_speed_take(&job->calls.journal.speed, unix_ms, bytes_per_second) ? 0 : BPSR_PENDING;
}
