#include "server/daemon.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/host.h"
#include "base/notify.h"
#include "base/program.h"
#include "net/locator.h"
#include "server/census.h"

/* So that a job that fails as soon as it is joined isn't joined in a tight loop. */
#define PAUSE_AFTER_FAILURE_NS (100 * BPSR_MILLISECOND)

#define DRAIN_WATCH_NS (50 * BPSR_MILLISECOND)

struct daemon {
    struct bpsr_log log;
    struct bpsr_reactor reactor;
    struct bpsr_mail start;
    struct bpsr_timer pause, drain_watch;
    bool is_draining;
    struct bpsr_member fresh_member; /* What member is at the start of each job. */
    struct bpsr_member member;
    struct bpsr_server server;
    struct bpsr_census census;
    bool enrolled;
    uint32_t number;
    struct bpsr_fault fault;
    struct bpsr_gate finished;
};

static struct daemon *daemon_of(struct bpsr_member *member) {
    return BPSR_CONTAINER(member, struct daemon, member);
}

static void on_connected(struct bpsr_member *member) {
    bpsr_server_listen(&daemon_of(member)->server);
}

static bool enrol(struct daemon *daemon, struct bpsr_codec *body) {
    struct bpsr_roster roster = {0};
    bpsr_code_roster(body, &roster);
    if (!body->bad) {
        daemon->enrolled = true;
        bpsr_reactor_note_run(&daemon->reactor, roster.job);
        daemon->number = roster.node - roster.size;
        bpsr_notify_joined(daemon->member.settings,
                           (struct bpsr_node_id){BPSR_NODE_SERVER, daemon->number});
        bpsr_server_serve(&daemon->server, &roster);
        bpsr_log(&daemon->log, BPSR_LOG_INFO, "server %u sums for %u ranks on %s, with %u reactors",
                 daemon->number, roster.size,
                 bpsr_endpoint_text(&daemon->server.service.endpoint).text,
                 daemon->reactor.core_count);
    }
    free(roster.machine_of);
    return !body->bad;
}

static bool on_frame(struct bpsr_member *member, const struct bpsr_frame *frame,
                     struct bpsr_codec *body) {
    struct daemon *daemon = daemon_of(member);
    switch (frame->kind) {
    case BPSR_FRAME_ROSTER:
        return !daemon->enrolled && enrol(daemon, body);
    case BPSR_FRAME_START:
        return bpsr_server_start(&daemon->server, frame->index);
    case BPSR_FRAME_PAUSE:
        bpsr_server_expect_lanes(&daemon->server);
        return true;
    case BPSR_FRAME_SURVEY:
        bpsr_census_take(&daemon->census);
        return true;
    case BPSR_FRAME_END:
        bpsr_member_close(member);
        return true;
    default:
        return false;
    }
}

static void on_failed(struct bpsr_member *member, const struct bpsr_fault *fault) {
    daemon_of(member)->fault = *fault;
}

static void on_closed(struct bpsr_member *member) {
    bpsr_server_stop(&daemon_of(member)->server);
}

/* ---- Draining ---- */

/* Without a link, no job relies on this server. */
static void leave_if_unlinked(struct bpsr_timer *timer) {
    struct daemon *daemon = BPSR_CONTAINER(timer, struct daemon, drain_watch);
    if (daemon->member.linked)
        bpsr_timer_start(daemon->member.core, timer, DRAIN_WATCH_NS, leave_if_unlinked);
    else
        bpsr_member_close(&daemon->member);
}

static void deliver_drain(struct bpsr_mail *mail) {
    struct daemon *daemon = BPSR_CONTAINER(mail, struct bpsr_drain, mail)->daemon;
    daemon->is_draining = true;
    bpsr_log(&daemon->log, BPSR_LOG_NOTICE, "draining");
    bpsr_member_send(&daemon->member, &(struct bpsr_frame){.kind = BPSR_FRAME_RETIRE}, NULL);
    leave_if_unlinked(&daemon->drain_watch);
}

void bpsr_server_drain(struct bpsr_drain *drain) {
    drain->is_asked = true;
    struct bpsr_core *core = atomic_exchange(&drain->core, NULL);
    if (core != NULL)
        bpsr_mail_post(core, &drain->mail, deliver_drain);
}

/* ---- From job to job ---- */

static void start(struct bpsr_mail *mail);

static void finish(struct daemon *daemon) {
    bpsr_timer_stop(daemon->member.core, &daemon->drain_watch);
    /* It was leaving anyway, and its scheduler may have been told to stop at the same time. */
    bool was_idle = daemon->fault.status == BPSR_ERR_PEER && !daemon->member.started;
    if (daemon->is_draining && (daemon->fault.status == BPSR_ERR_REGROUP || was_idle))
        daemon->fault.status = 0;
    bpsr_gate_open(&daemon->finished);
}

static void join_next(struct bpsr_timer *timer) {
    struct daemon *daemon = BPSR_CONTAINER(timer, struct daemon, pause);
    if (daemon->is_draining) {
        finish(daemon);
        return;
    }
    if (daemon->census.running) {
        bpsr_timer_start(daemon->member.core, timer, BPSR_MILLISECOND, join_next);
        return;
    }
    /* Its scheduler keeps the token that it has, whatever becomes of the file. */
    daemon->fresh_member.credentials = daemon->member.credentials;
    daemon->fresh_member.is_returning = !daemon->member.is_patient;
    daemon->enrolled = false;
    daemon->fault.status = 0;
    start(&daemon->start);
}

/* A failure that comes of this server's own settings would only come again. */
static bool serves_next(const struct daemon *daemon) {
    const struct bpsr_member *member = &daemon->member;
    return daemon->fault.status == BPSR_ERR_REGROUP ||
           (member->is_patient && member->heard && (member->started || !member->blames_itself));
}

static void on_stopped(struct bpsr_server *server) {
    struct daemon *daemon = BPSR_CONTAINER(server, struct daemon, server);
    if (daemon->is_draining || !serves_next(daemon)) {
        finish(daemon);
        return;
    }
    bool failed = daemon->fault.status != 0 && daemon->fault.status != BPSR_ERR_REGROUP;
    if (failed)
        bpsr_log(&daemon->log, BPSR_LOG_ERROR, "the job failed: %s; waiting for the next",
                 daemon->fault.text);
    bpsr_timer_start(daemon->member.core, &daemon->pause,
                     failed && !daemon->member.started ? PAUSE_AFTER_FAILURE_NS : 0, join_next);
}

static void start(struct bpsr_mail *mail) {
    struct daemon *daemon = BPSR_CONTAINER(mail, struct daemon, start);
    daemon->member = daemon->fresh_member;
    bpsr_server_init(&daemon->server, &daemon->member, on_stopped);
    daemon->census.server = &daemon->server;
    bpsr_member_start(&daemon->member);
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
    static const struct bpsr_member_handler handler = {on_connected, on_frame, on_failed,
                                                       on_closed};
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
    bpsr_join_init(&member->join, BPSR_ROLE_SERVER, settings);
    if (bpsr_server_check_settings(settings, fault) != 0 ||
        bpsr_credentials_init(&member->credentials, settings, fault) != 0)
        return fault->status;
    return bpsr_reactor_start(&daemon->reactor, choose_cores(settings), settings->reactor_cpus,
                              settings->io, &daemon->log, fault);
}

static void serve(struct daemon *daemon, struct bpsr_drain *drain) {
    struct bpsr_core *core = daemon->fresh_member.core = &daemon->reactor.cores[0];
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
    struct daemon daemon = {.log = bpsr_log_for(settings, "bpsr-server")};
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
    if (daemon.enrolled)
        bpsr_reactor_write_counters(&daemon.reactor, settings->counters_dir, "server",
                                    daemon.number, &daemon.log);
    bpsr_reactor_destroy(&daemon.reactor);
    if (daemon.fault.status == 0)
        return EXIT_SUCCESS;
    bpsr_log(&daemon.log, BPSR_LOG_FATAL, "%s", daemon.fault.text);
    bpsr_notify_failed(settings, &daemon.fault);
    return BPSR_EXIT_FAILED;
}
