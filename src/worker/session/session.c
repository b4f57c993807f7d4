/* A rank's way through a job: joining, embedding its roles, failing and leaving. */
#include "worker/job.h"

/* ---- Ending ---- */

void bpsr_session_advance(bpsr_job *job) {
    bool failed = job->fault.status != 0;
    bool keeps_place = job->member.holds_place && !job->member.blames_itself;
    if (!job->leaving || bpsr_lanes_busy(&job->lanes) || job->pipeline.ops_away > 0)
        return;
    if (!failed && !job->member.reported)
        bpsr_server_retire(&job->local_server);
    if (job->local_server_running)
        return;
    if (!job->said_leave && (keeps_place || (!failed && !job->member.reported))) {
        job->said_leave = true;
        bpsr_member_send(
            &job->member,
            &(struct bpsr_frame){.kind = BPSR_FRAME_LEAVE, .value = atomic_load(&job->deserted)},
            NULL);
        /* A rank that hosts a role stays until the scheduler says that all have left. */
        if (!job->epoch.serves && !job->sched_running)
            bpsr_member_close(&job->member);
    }
    if (!job->member_running && !job->server_running && !job->sched_running) {
        bpsr_journal_job_left(job);
        bpsr_gate_open(&job->closed);
    }
}

static void leave_if_due(bpsr_job *job);

static void on_failed(struct bpsr_member *member, const struct bpsr_fault *fault) {
    bpsr_job *job = BPSR_CONTAINER(member, bpsr_job, member);
    job->fault = *fault;
    if (fault->status != BPSR_ERR_REGROUP)
        bpsr_journal_job_failed(job);
    bpsr_gate_open(&job->failed);
    bpsr_gate_open(&job->joined);
    if (job->sched_running)
        bpsr_sched_fail(&job->sched, fault);
    bpsr_lanes_close(&job->lanes, false);
    bpsr_pipeline_give_up(job);
    bpsr_pipeline_open(job);
    leave_if_due(job);
    if (!member->holds_place)
        return;
    bpsr_server_stop(&job->server);
    bpsr_server_stop(&job->local_server);
    bpsr_session_advance(job);
}

static void on_member_closed(struct bpsr_member *member) {
    bpsr_job *job = BPSR_CONTAINER(member, bpsr_job, member);
    job->member_running = false;
    bpsr_gate_open(&job->parted);
    bpsr_server_stop(&job->server);
    bpsr_server_stop(&job->local_server);
    bpsr_session_advance(job);
}

static void on_server_stopped(struct bpsr_server *server) {
    bpsr_job *job = BPSR_CONTAINER(server, bpsr_job, server);
    job->server_running = false;
    bpsr_session_advance(job);
}

static void on_local_server_stopped(struct bpsr_server *server) {
    bpsr_job *job = BPSR_CONTAINER(server, bpsr_job, local_server);
    job->local_server_running = false;
    bpsr_session_advance(job);
}

static void on_sched_finished(struct bpsr_sched *sched) {
    bpsr_job *job = BPSR_CONTAINER(sched, bpsr_job, sched);
    job->sched_running = false;
    /* If it failed before this rank had joined it, there was no link to say so on. */
    if (sched->fault.status != 0)
        bpsr_member_report(&job->member, BPSR_NO_NODE, &sched->fault);
    bpsr_session_advance(job);
}

static void on_lanes_quiet(struct bpsr_lanes *lanes) {
    bpsr_job *job = BPSR_CONTAINER(lanes, bpsr_job, lanes);
    bpsr_epoch_advance(job);
    bpsr_session_advance(job);
}

static void on_lanes_slowed(struct bpsr_lanes *lanes) {
    bpsr_epoch_note_slowed(BPSR_CONTAINER(lanes, bpsr_job, lanes));
}

static void on_offer(struct bpsr_lanes *lanes, struct bpsr_id address, uint32_t source) {
    bpsr_matcher_offer(BPSR_CONTAINER(lanes, bpsr_job, lanes), address, source);
}

static void deliver_abort(struct bpsr_mail *mail) {
    bpsr_job *job = BPSR_CONTAINER(mail, bpsr_job, abort_mail);
    job->member.fails_alone = job->drops_out;
    bpsr_member_give_up(&job->member, &job->abort_fault);
}

static void post_abort(bpsr_job *job, const struct bpsr_fault *fault, bool drops_out) {
    if (atomic_exchange(&job->abort_posted, true))
        return;
    job->abort_fault = *fault;
    job->drops_out = drops_out;
    bpsr_mail_post(job->member.core, &job->abort_mail, deliver_abort);
}

void bpsr_job_abort(bpsr_job *job, const struct bpsr_fault *fault) {
    post_abort(job, fault, false);
}

void bpsr_job_drop_out(bpsr_job *job, const struct bpsr_fault *fault) {
    post_abort(job, fault, true);
}

/* A change of epoch needs every rank to its end. */
static void leave_if_due(bpsr_job *job) {
    bool is_changing = bpsr_job_has_started(job) && job->epoch.state != BPSR_EPOCH_STEADY;
    if (!job->epoch.must_leave || job->leaving || (is_changing && job->fault.status == 0))
        return;
    job->leaving = true;
    bpsr_member_limit_stay(&job->member);
    if (bpsr_job_has_started(job)) {
        /* After a report, a goodbye could reach peers before the verdict and hide the cause. */
        if (!job->member.reported)
            bpsr_lanes_close(&job->lanes, true);
        bpsr_pipeline_give_up(job);
    } else if (job->fault.status == 0 && !job->member.reported) {
        struct bpsr_fault fault;
        bpsr_fail(&fault, BPSR_ERR_CANCELLED, "shut down before the job had assembled");
        job->member.fails_alone = true;
        bpsr_member_report(&job->member, BPSR_NO_NODE, &fault);
        job->join_cancelled = true;
    }
    bpsr_session_advance(job);
}

static void deliver_leave(struct bpsr_mail *mail) {
    bpsr_job *job = BPSR_CONTAINER(mail, bpsr_job, leave_mail);
    job->epoch.must_leave = true;
    leave_if_due(job);
}

void bpsr_job_leave(bpsr_job *job) {
    if (!atomic_exchange(&job->leave_posted, true))
        bpsr_mail_post(job->member.core, &job->leave_mail, deliver_leave);
}

/* ---- Joining ---- */

static bool on_roster(bpsr_job *job, struct bpsr_codec *body) {
    if (job->roster.machine_of != NULL)
        return false;
    bpsr_code_roster(body, &job->roster);
    if (body->bad || job->roster.node >= job->roster.size)
        return false;
    if (!bpsr_seating_init(&job->seating, &job->roster)) {
        bpsr_member_report_no_memory(&job->member);
        return true;
    }
    job->locale = bpsr_locale_of_job(&job->seating, &job->roster);
    if (job->seating.count > 1)
        bpsr_server_serve_locally(&job->local_server, &job->roster, job->seating.ranks,
                                  job->seating.count);
    if (job->roster.serves) {
        bpsr_server_serve(&job->server, &job->roster);
    } else {
        bpsr_member_send_service(&job->member,
                                 (struct bpsr_service){.lane_count = job->reactor.core_count});
    }
    return true;
}

static void log_start(const bpsr_job *job) {
    const struct bpsr_roster *roster = &job->roster;
    char embedded[48] = "";
    uint32_t servers = job->epoch.servers;
    if (job->epoch.embedded_servers > 0)
        snprintf(embedded, sizeof embedded, " (and %u embedded)", job->epoch.embedded_servers);
    bpsr_log(&job->log, BPSR_LOG_NOTICE,
             "%u machine%s, %u rank%s, %u server%s%s, back end %s; %s, with rank and size from %s",
             roster->machine_count, bpsr_plural(roster->machine_count), roster->size,
             bpsr_plural(roster->size), servers, bpsr_plural(servers), embedded,
             job->member.core->backend->name, bpsr_job_label(&job->member.join.name).text,
             job->member.join.source);
}

void bpsr_session_run(bpsr_job *job) {
    if (!bpsr_job_has_started(job)) {
        if (job->roster.node == 0)
            log_start(job);
        bpsr_gate_open(&job->started);
        bpsr_gate_open(&job->joined);
        bpsr_pipeline_open(job);
    }
    leave_if_due(job);
}

static bool on_frame(struct bpsr_member *member, const struct bpsr_frame *frame,
                     struct bpsr_codec *body) {
    bpsr_job *job = BPSR_CONTAINER(member, bpsr_job, member);
    switch (frame->kind) {
    case BPSR_FRAME_ROSTER:
        return on_roster(job, body);
    case BPSR_FRAME_LEFT:
        return bpsr_matcher_note_left(job, frame->value);
    case BPSR_FRAME_GROUP_FAULT:
        return bpsr_timeouts_hear(job, body);
    case BPSR_FRAME_SURVEY:
        bpsr_census_take(&job->census);
        return true;
    case BPSR_FRAME_END:
        if (job->said_leave)
            bpsr_member_close(member);
        return job->said_leave;
    default:
        return bpsr_epoch_frame(job, frame, body);
    }
}

static void on_census(struct bpsr_census *census) {
    bpsr_journal_report(BPSR_CONTAINER(census, bpsr_job, census), &census->report);
}

static void host_scheduler(bpsr_job *job) {
    job->sched = (struct bpsr_sched){.core = job->member.core,
                                     .settings = &job->settings,
                                     .log = &job->log,
                                     .credentials = &job->member.credentials,
                                     .embedded = true,
                                     .finished = on_sched_finished};
    job->sched_running = true;
    struct bpsr_endpoint bound = bpsr_identity_listens_at(&job->identity);
    bpsr_sched_start(&job->sched, &bound, &job->identity.join,
                     bpsr_endpoint_is_abstract(&job->identity.scheduler)
                         ? "another job on this machine looks the same, so give each a BPSR_JOB_ID"
                         : "end the program that has the port, or choose another with BPSR_PORT or "
                           "in bpsr_config.address");
    /* It may have taken a free one. */
    if (job->sched.listener.bound)
        job->member.scheduler.port = job->sched.listener.port;
}

static void deliver_start(struct bpsr_mail *mail) {
    static const struct bpsr_member_handler handler = {NULL, on_frame, on_failed, on_member_closed};
    bpsr_job *job = BPSR_CONTAINER(mail, bpsr_job, start_mail);
    struct bpsr_member *member = &job->member;
    member->settings = &job->settings;
    member->log = &job->log;
    member->handler = &handler;
    member->scheduler = job->identity.scheduler;
    member->scheduler_is_embedded = job->identity.scheduler_is_embedded;
    member->hosts_scheduler = job->identity.hosts_scheduler;
    member->join = job->identity.join;
    job->lanes.member = member;
    job->lanes.seating = &job->seating;
    job->lanes.offered = on_offer;
    job->lanes.quiet = on_lanes_quiet;
    job->lanes.slowed = on_lanes_slowed;
    bpsr_list_init(&job->lanes.records);
    bpsr_server_init(&job->server, member, on_server_stopped);
    bpsr_server_init(&job->local_server, member, on_local_server_stopped);
    job->census.server = &job->server;
    job->census.local_server = &job->local_server;
    job->census.complete = on_census;
    job->member_running = job->server_running = job->local_server_running = true;
    if (job->identity.hosts_scheduler)
        host_scheduler(job);
    /* Whoever has the port is not this job's scheduler, so don't dial it. */
    if (job->sched.fault.status == 0)
        bpsr_member_start(member);
}

void bpsr_job_start(bpsr_job *job) {
    job->member.core = &job->reactor.cores[0];
    bpsr_mail_post(job->member.core, &job->start_mail, deliver_start);
}
