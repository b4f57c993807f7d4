#include "server/daemon.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/host.h"
#include "base/notify.h"
#include "base/program.h"
#include "net/locator.h"
#include "server/census.h"

/* So that a scheduler that turns it away isn't joined in a tight loop. */
#define FIRST_PAUSE_NS (100 * BPSR_MILLISECOND)
#define LONGEST_PAUSE_NS (30 * BPSR_SECOND)

#define DRAIN_WATCH_NS (50 * BPSR_MILLISECOND)

struct daemon {
    struct bpsr_log log;
    struct bpsr_reactor reactor;
    struct bpsr_mail start;
    struct bpsr_timer pause, drain_watch;
    int64_t pause_ns;
    bool is_draining;
    struct bpsr_member fresh_member; /* What member is before it dials a scheduler. */
    struct bpsr_member member;
    struct bpsr_listener listener;
    struct bpsr_tenancy tenancy;
    struct bpsr_list tenants;
    uint32_t parts_running; /* The listener and the tenants. */
    uint32_t number;        /* In the latest job, or BPSR_NO_NODE. */
    struct bpsr_fault fault;
    struct bpsr_gate finished;
};

struct tenant {
    struct bpsr_list node;
    struct bpsr_server server;
    struct bpsr_census census;
    struct bpsr_timer disposal;
    bool has_started;
    struct bpsr_standing standing;
    bool is_orphan; /* No scheduler knows of it, so it ends by itself. */
    uint32_t suspect;
    struct bpsr_fault fault; /* The first that it reported. */
};

static struct daemon *daemon_of(struct bpsr_member *member) {
    return BPSR_CONTAINER(member, struct daemon, member);
}

static void part_stopped(struct daemon *daemon);

/* ---- Tenants ---- */

static struct tenant *find_tenant(struct daemon *daemon, struct bpsr_id job) {
    BPSR_LIST_EACH_OF (struct tenant, node, tenant, &daemon->tenants) {
        if (bpsr_id_equal(tenant->server.credentials.job, job))
            return tenant;
    }
    return NULL;
}

static void review_listener(struct daemon *daemon) {
    daemon->listener.expects_few = true;
    BPSR_LIST_EACH_OF (struct tenant, node, tenant, &daemon->tenants)
        daemon->listener.expects_few &= tenant->has_started;
}

static void dispose(struct bpsr_timer *timer) {
    struct tenant *tenant = BPSR_CONTAINER(timer, struct tenant, disposal);
    struct daemon *daemon = daemon_of(tenant->server.member);
    if (tenant->census.running) {
        bpsr_timer_start(daemon->member.core, timer, BPSR_MILLISECOND, dispose);
        return;
    }
    free(tenant);
    part_stopped(daemon);
}

static void end_tenant(struct tenant *tenant) {
    bpsr_list_remove(&tenant->node);
    bpsr_server_stop(&tenant->server);
}

/* ---- Tenants without a scheduler ---- */

static void end_orphan(struct tenant *tenant, const struct bpsr_fault *fault) {
    struct daemon *daemon = daemon_of(tenant->server.member);
    end_tenant(tenant);
    if (daemon->member.is_patient && bpsr_member_is_linked(&daemon->member))
        bpsr_link_send(
            &daemon->member.link,
            &(struct bpsr_frame){.kind = BPSR_FRAME_ORPHAN_ENDED, .slot = tenant->standing.job},
            NULL);
    if (daemon->member.is_patient && fault != NULL)
        bpsr_log(&daemon->log, BPSR_LOG_ERROR, "a job failed: %s", fault->text);
    else if (fault != NULL)
        daemon->fault = *fault;
    if (!daemon->member.is_patient || (daemon->is_draining && bpsr_list_empty(&daemon->tenants)))
        bpsr_member_close(&daemon->member);
}

/* The job may outlive what has gone wrong here, but not a rank. */
static void judge_orphan(struct tenant *tenant) {
    const struct bpsr_ranks *ranks = &tenant->server.ranks;
    struct bpsr_fault *fault = &tenant->fault;
    const struct bpsr_slots *slots = bpsr_server_first_slots(&tenant->server);
    if (slots != NULL && slots->leaver_count == ranks->size) {
        end_orphan(tenant, NULL);
        return;
    }
    bool is_own = tenant->suspect >= ranks->size ||
                  (fault->status == BPSR_ERR_RESOURCE && !fault->is_verdict);
    if (!is_own)
        bpsr_fault_blame_rank(fault, tenant->suspect,
                              ranks->host_names[ranks->machine_of[tenant->suspect]].text);
    if (!is_own || fault->cause == BPSR_CAUSE_LIMIT)
        tenant->server.verdict = fault;
    end_orphan(tenant, fault);
}

static void tenant_heard_of_leaver(struct bpsr_server *server) {
    struct tenant *tenant = BPSR_CONTAINER(server, struct tenant, server);
    const struct bpsr_slots *slots = bpsr_server_first_slots(server);
    if (!tenant->is_orphan || slots == NULL)
        return;
    bpsr_server_tell_leavers(server);
    if (bpsr_server_is_deserted(server))
        bpsr_server_retire(server);
}

static void tenant_failed(struct bpsr_server *server, uint32_t suspect,
                          const struct bpsr_fault *fault) {
    struct tenant *tenant = BPSR_CONTAINER(server, struct tenant, server);
    if (tenant->fault.status == 0) {
        tenant->fault = *fault;
        tenant->suspect = suspect;
    }
    if (tenant->is_orphan)
        judge_orphan(tenant);
    else
        bpsr_member_report_tenant(server->member, server->credentials.job, suspect, fault);
}

static void tenant_stopped(struct bpsr_server *server) {
    struct tenant *tenant = BPSR_CONTAINER(server, struct tenant, server);
    if (!bpsr_list_empty(&tenant->node))
        end_orphan(tenant, NULL);
    bpsr_timer_start(server->member->core, &tenant->disposal, 0, dispose);
}

static bool goes_on(struct bpsr_member *member) {
    bool has_job = false;
    BPSR_LIST_EACH_OF (struct tenant, node, tenant, &daemon_of(member)->tenants)
        has_job |= tenant->has_started;
    return has_job;
}

static void on_member_moved(struct bpsr_member *member) {
    struct daemon *daemon = daemon_of(member);
    if (!member->is_away && daemon->is_draining)
        bpsr_member_send(member, &(struct bpsr_frame){.kind = BPSR_FRAME_RETIRE}, NULL);
    BPSR_LIST_EACH_OF (struct tenant, node, tenant, &daemon->tenants) {
        tenant->is_orphan |= member->is_away;
        if (!member->is_away)
            continue;
        if (!tenant->has_started)
            end_tenant(tenant);
        else if (tenant->fault.status != 0)
            judge_orphan(tenant);
        else
            tenant_heard_of_leaver(&tenant->server);
    }
}

static void stand(struct bpsr_member *member) {
    struct daemon *daemon = daemon_of(member);
    uint32_t count = 0;
    BPSR_LIST_EACH (node, &daemon->tenants)
        count++;
    size_t capacity = (count + 1) * sizeof(struct bpsr_standing);
    struct bpsr_codec codec = bpsr_writer(malloc(capacity), capacity);
    if (codec.bytes == NULL) {
        bpsr_member_report_no_memory(member);
        return;
    }
    BPSR_LIST_EACH_OF (struct tenant, node, tenant, &daemon->tenants)
        bpsr_code_standing(&codec, &tenant->standing);
    bpsr_member_apply(member, codec.bytes, codec.used, count);
    free(codec.bytes);
    BPSR_LIST_EACH_OF (struct tenant, node, tenant, &daemon->tenants)
        bpsr_server_tell_leavers(&tenant->server);
}

/* ---- The scheduler's frames for tenants ---- */

static void add_tenant(struct daemon *daemon, const struct bpsr_roster *roster) {
    static const struct bpsr_server_handler handler = {tenant_failed, tenant_heard_of_leaver,
                                                       tenant_stopped};
    struct tenant *tenant = calloc(1, sizeof *tenant);
    if (tenant == NULL) {
        bpsr_member_report_tenant(&daemon->member, roster->job, BPSR_NO_NODE, &bpsr_no_memory);
        return;
    }
    daemon->parts_running++;
    daemon->number = roster->node - roster->size;
    bpsr_notify_joined(daemon->member.settings,
                       (struct bpsr_node_id){BPSR_NODE_SERVER, daemon->number});
    bpsr_list_append(&daemon->tenants, &tenant->node);
    bpsr_reactor_note_run(&daemon->reactor, roster->job);
    tenant->standing = (struct bpsr_standing){roster->job, daemon->member.scheduler_id,
                                              roster->node, roster->team};
    tenant->census.server = &tenant->server;
    bpsr_server_init(&tenant->server, &daemon->member, &handler);
    bpsr_server_serve_tenant(&tenant->server, roster, &daemon->tenancy);
    bpsr_log(&daemon->log, BPSR_LOG_INFO, "server %u sums for %u ranks on %s, with %u reactors",
             daemon->number, roster->size, bpsr_endpoint_text(&daemon->tenancy.endpoint).text,
             daemon->reactor.core_count);
}

static bool on_roster(struct daemon *daemon, struct bpsr_id job, struct bpsr_codec *body) {
    struct bpsr_roster roster = {0};
    bpsr_code_roster(body, &roster);
    bool is_good = !body->bad && bpsr_id_equal(roster.job, job);
    if (is_good)
        add_tenant(daemon, &roster);
    else if (body->lacks_memory)
        bpsr_member_report_tenant(&daemon->member, job, BPSR_NO_NODE, &bpsr_no_memory);
    free(roster.machine_of);
    return is_good || body->lacks_memory;
}

static bool on_tenant_frame(struct tenant *tenant, const struct bpsr_frame *frame,
                            struct bpsr_codec *body) {
    switch (frame->kind) {
    case BPSR_FRAME_START:
        tenant->has_started = true;
        bpsr_server_expect_lanes(&tenant->server, false);
        return true;
    case BPSR_FRAME_RESUMED:
        tenant->is_orphan = false;
        tenant->standing.scheduler = tenant->server.member->scheduler_id;
        return true;
    case BPSR_FRAME_LEAVERS:
        return bpsr_server_hear_leavers(&tenant->server, body);
    case BPSR_FRAME_SURVEY:
        bpsr_census_take(&tenant->census);
        return true;
    case BPSR_FRAME_END:
        end_tenant(tenant);
        return true;
    default:
        return false;
    }
}

/* ---- The port ---- */

static bool knows_job(struct bpsr_listener *listener, struct bpsr_id job) {
    return find_tenant(BPSR_CONTAINER(listener, struct daemon, listener), job) != NULL;
}

static void accepted(struct bpsr_listener *listener, const struct bpsr_connection *connection) {
    struct tenant *tenant =
        find_tenant(BPSR_CONTAINER(listener, struct daemon, listener), connection->job);
    if (tenant != NULL)
        bpsr_server_take_lane(&tenant->server, *connection);
    else
        bpsr_socket_close(connection->fd);
}

/* The jobs that run have the descriptors that they need. */
static void starved(struct bpsr_listener *listener, const struct bpsr_fault *fault) {
    struct daemon *daemon = BPSR_CONTAINER(listener, struct daemon, listener);
    BPSR_LIST_EACH_OF (struct tenant, node, tenant, &daemon->tenants) {
        if (!tenant->has_started)
            bpsr_member_report_tenant(&daemon->member, tenant->server.credentials.job, BPSR_NO_NODE,
                                      fault);
    }
}

static void listener_closed(struct bpsr_listener *listener) {
    part_stopped(BPSR_CONTAINER(listener, struct daemon, listener));
}

/* ---- The scheduler ---- */

static void retire(struct daemon *daemon) {
    bpsr_member_send(&daemon->member, &(struct bpsr_frame){.kind = BPSR_FRAME_RETIRE}, NULL);
}

static void on_connected(struct bpsr_member *member) {
    struct daemon *daemon = daemon_of(member);
    struct bpsr_fault fault;
    if (daemon->is_draining)
        retire(daemon);
    if (bpsr_reach_listen(member, &daemon->listener, false, &daemon->tenancy.endpoint, &fault) !=
        0) {
        bpsr_member_report(member, BPSR_NO_NODE, &fault);
        return;
    }
    bpsr_listener_accept(&daemon->listener, &member->credentials);
    bpsr_listener_warn_if_open(&daemon->listener);
}

/* A frame's slot names a tenant's job. One that has none is for the whole server. */
static bool on_frame(struct bpsr_member *member, const struct bpsr_frame *frame,
                     struct bpsr_codec *body) {
    struct daemon *daemon = daemon_of(member);
    struct tenant *tenant = find_tenant(daemon, frame->slot);
    bool is_good = true; /* There may have been no memory for its tenant. */
    if (tenant != NULL)
        is_good = on_tenant_frame(tenant, frame, body);
    else if (bpsr_id_equal(frame->slot, (struct bpsr_id){0}) && frame->kind == BPSR_FRAME_END)
        bpsr_member_close(member);
    else if (frame->kind == BPSR_FRAME_ROSTER)
        is_good = on_roster(daemon, frame->slot, body);
    review_listener(daemon);
    return is_good;
}

static void on_failed(struct bpsr_member *member, const struct bpsr_fault *fault) {
    daemon_of(member)->fault = *fault;
}

static void on_closed(struct bpsr_member *member) {
    struct daemon *daemon = daemon_of(member);
    bpsr_listener_close(&daemon->listener);
    BPSR_LIST_EACH_OF (struct tenant, node, tenant, &daemon->tenants)
        end_tenant(tenant);
}

/* ---- Draining ---- */

/* Without a link, no job relies on this server, unless it has outlived its scheduler. */
static void leave_if_unlinked(struct bpsr_timer *timer) {
    struct daemon *daemon = BPSR_CONTAINER(timer, struct daemon, drain_watch);
    if (bpsr_member_is_linked(&daemon->member) || goes_on(&daemon->member))
        bpsr_timer_start(daemon->member.core, timer, DRAIN_WATCH_NS, leave_if_unlinked);
    else
        bpsr_member_close(&daemon->member);
}

static void deliver_drain(struct bpsr_mail *mail) {
    struct daemon *daemon = BPSR_CONTAINER(mail, struct bpsr_drain, mail)->daemon;
    daemon->is_draining = true;
    bpsr_log(&daemon->log, BPSR_LOG_NOTICE, "draining");
    /* Until it is admitted it may be hung up on, and dial again. */
    if (daemon->member.state >= BPSR_MEMBER_WAITING)
        retire(daemon);
    leave_if_unlinked(&daemon->drain_watch);
    if (bpsr_timer_running(&daemon->pause))
        bpsr_timer_start(daemon->member.core, &daemon->pause, 0, daemon->pause.fire);
}

void bpsr_server_drain(struct bpsr_drain *drain) {
    drain->is_asked = true;
    struct bpsr_core *core = atomic_exchange(&drain->core, NULL);
    if (core != NULL)
        bpsr_mail_post(core, &drain->mail, deliver_drain);
}

/* ---- From one scheduler to the next ---- */

static void start(struct bpsr_mail *mail) {
    struct daemon *daemon = BPSR_CONTAINER(mail, struct daemon, start);
    daemon->member = daemon->fresh_member;
    daemon->listener = (struct bpsr_listener){.core = daemon->member.core,
                                              .log = &daemon->log,
                                              .accepted = accepted,
                                              .closed = listener_closed,
                                              .starved = starved,
                                              .knows_job = knows_job,
                                              .expects_few = true};
    daemon->parts_running = 1;
    bpsr_member_start(&daemon->member);
}

static void finish(struct daemon *daemon) {
    bpsr_timer_stop(daemon->member.core, &daemon->drain_watch);
    /* It was leaving anyway, and its scheduler may have been told to stop at the same time. */
    if (daemon->is_draining && daemon->fault.status == BPSR_ERR_PEER &&
        daemon->member.state != BPSR_MEMBER_STARTED)
        daemon->fault.status = 0;
    bpsr_gate_open(&daemon->finished);
}

static void join_next(struct bpsr_timer *timer) {
    struct daemon *daemon = BPSR_CONTAINER(timer, struct daemon, pause);
    /* Its scheduler keeps the token that it has, whatever becomes of the file. */
    daemon->fresh_member.credentials = daemon->member.credentials;
    daemon->fault.status = 0;
    if (daemon->is_draining)
        finish(daemon);
    else
        start(&daemon->start);
}

static void part_stopped(struct daemon *daemon) {
    const struct bpsr_member *member = &daemon->member;
    bool has_served = member->state == BPSR_MEMBER_STARTED;
    if (--daemon->parts_running > 0)
        return;
    /* A failure that comes of this server's own settings would only come again. */
    if (daemon->is_draining || !member->is_patient || member->state < BPSR_MEMBER_WAITING ||
        (member->blames_itself && !has_served)) {
        finish(daemon);
        return;
    }
    if (daemon->fault.status != 0)
        bpsr_log(&daemon->log, BPSR_LOG_ERROR, "the job failed: %s; waiting for the next",
                 daemon->fault.text);
    bool was_of_use = daemon->fault.status == 0 || has_served;
    daemon->pause_ns =
        was_of_use ? 0 : bpsr_clamp(2 * daemon->pause_ns, FIRST_PAUSE_NS, LONGEST_PAUSE_NS);
    bpsr_timer_start(member->core, &daemon->pause, daemon->pause_ns, join_next);
}

static uint32_t choose_cores(const struct bpsr_settings *settings) {
    if (settings->cores != BPSR_UNSET)
        return (uint32_t)settings->cores;
    if (settings->server_cores != BPSR_UNSET)
        return (uint32_t)settings->server_cores;
    int64_t for_cipher = settings->encrypt ? bpsr_host_cipher_reactors(settings->interface, 1) : 0;
    return bpsr_reactor_count(settings->reactor_cpus,
                              bpsr_server_reactors_for(bpsr_host_cpus(1), for_cipher));
}

static int prepare(struct daemon *daemon, const struct bpsr_settings *settings) {
    static const struct bpsr_member_handler handler = {
        on_connected, on_frame, on_failed, on_closed, goes_on, stand, on_member_moved};
    struct bpsr_member *member = &daemon->fresh_member;
    struct bpsr_fault *fault = &daemon->fault;
    if (settings->root_host[0] == '\0')
        return bpsr_fail(fault, BPSR_ERR_CONFIG,
                         "a server needs the scheduler's address: give --scheduler HOST:PORT, or "
                         "set DMLC_PS_ROOT_URI");
    member->settings = settings;
    member->log = &daemon->log;
    member->handler = &handler;
    member->is_patient = settings->persist;
    member->scheduler.port = (uint16_t)settings->root_port;
    bpsr_text_copy(member->scheduler.host, sizeof member->scheduler.host, settings->root_host);
    bpsr_application_init(&member->application, BPSR_ROLE_SERVER, settings);
    if (bpsr_server_check_settings(settings, fault) != 0 ||
        bpsr_credentials_init(&member->credentials, settings, fault) != 0)
        return fault->status;
    member->credentials.takes_teams = true;
    int status = bpsr_reactor_start(&daemon->reactor, choose_cores(settings),
                                    settings->reactor_cpus, settings->io, &daemon->log, fault);
    daemon->reactor.may_look_out = bpsr_host_has_time_for(daemon->reactor.core_count);
    return status;
}

static void serve(struct daemon *daemon, struct bpsr_drain *drain) {
    struct bpsr_core *core = daemon->fresh_member.core = &daemon->reactor.cores[0];
    bpsr_list_init(&daemon->tenants);
    for (uint32_t i = 0; i < daemon->reactor.core_count; i++)
        bpsr_list_init(&daemon->tenancy.shards[i]);
    bpsr_mail_post(core, &daemon->start, start);
    drain->daemon = daemon;
    drain->core = core;
    if (drain->is_asked)
        bpsr_server_drain(drain);
    bpsr_gate_wait(&daemon->finished, BPSR_NEVER);
    drain->core = NULL;
}

int bpsr_server_run(const struct bpsr_settings *settings, struct bpsr_drain *drain) {
    struct bpsr_drain unused = {0};
    struct daemon daemon = {.log = bpsr_log_for(settings, "bpsr-server"), .number = BPSR_NO_NODE};
    bpsr_settings_report(settings, (const char *const *)environ, &daemon.log);
    if (prepare(&daemon, settings) != 0) {
        bpsr_log(&daemon.log, BPSR_LOG_FATAL, "%s", daemon.fault.text);
        return daemon.fault.status == BPSR_ERR_CONFIG ? BPSR_EXIT_USAGE : BPSR_EXIT_FAILED;
    }
    struct bpsr_member *member = &daemon.fresh_member;
    int locator = bpsr_locator_publish(&member->scheduler, &member->credentials);
    serve(&daemon, drain != NULL ? drain : &unused);
    bpsr_locator_withdraw(locator);
    bpsr_reactor_stop(&daemon.reactor);
    if (daemon.number != BPSR_NO_NODE)
        bpsr_reactor_write_counters(&daemon.reactor, settings->counters_dir, "server",
                                    daemon.number, &daemon.log);
    bpsr_reactor_destroy(&daemon.reactor);
    if (daemon.fault.status == 0)
        return EXIT_SUCCESS;
    bpsr_log(&daemon.log, BPSR_LOG_FATAL, "%s", daemon.fault.text);
    bpsr_notify_failed(settings, &daemon.fault);
    return BPSR_EXIT_FAILED;
}
