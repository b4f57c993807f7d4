/* A rank's way through a job: joining, embedding its roles, and failing. */
#include "worker/call/failures.h"
#include "worker/call/joins.h"
#include "worker/session/job.h"

/* ---- Ending ---- */

/* Without a scheduler, the ranks and the servers pass it on to one another. */
static const struct bpsr_fault *word_for_peers(bpsr_job *job, const struct bpsr_fault *fault) {
    const struct bpsr_roster *roster = &job->context.roster;
    struct bpsr_fault *verdict = &job->verdict;
    *verdict = *fault;
    if (!job->member.blames_itself)
        return verdict;
    verdict->status = BPSR_ERR_PEER;
    verdict->culprit = (struct bpsr_node_id){BPSR_NODE_RANK, roster->node};
    bpsr_fault_reword(verdict, "rank %u (%s) failed: %s", roster->node,
                      roster->host_names[roster->machine_of[roster->node]].text, verdict->text);
    return verdict;
}

static void on_failed(struct bpsr_member *member, const struct bpsr_fault *fault) {
    bpsr_job *job = BPSR_CONTAINER(member, bpsr_job, member);
    /* Its own scheduler may have lacked the memory to say why it hung up. */
    if (job->sched.fault.cause == BPSR_CAUSE_NO_MEMORY && fault->status == BPSR_ERR_PEER)
        fault = &job->sched.fault;
    job->server.verdict = member->is_away ? word_for_peers(job, fault) : NULL;
    /* Its work is done, and the others may have gone because the job has ended. */
    if (member->is_away && bpsr_job_has_withdrawn(job) && !member->blames_itself) {
        bpsr_lanes_drop(&job->lanes, job->server.verdict);
        bpsr_job_wind_down(job);
        return;
    }
    bpsr_boarding_evict(&job->calls);
    job->context.fault = *fault;
    if (fault->status != BPSR_ERR_REGROUP) {
        bpsr_boarding_log(&job->calls);
        bpsr_journal_job_failed(&job->calls.journal);
    }
    bpsr_gate_open(&job->failed);
    bpsr_gate_open(&job->joined);
    if (job->sched_running)
        bpsr_sched_fail(&job->sched, fault);
    bpsr_lanes_drop(&job->lanes, job->server.verdict);
    bpsr_calls_give_up(&job->calls);
    bpsr_calls_open(&job->calls);
    if (member->holds_place)
        bpsr_server_stop(&job->server);
    bpsr_job_wind_down(job);
}

static void on_member_closed(struct bpsr_member *member) {
    bpsr_job *job = BPSR_CONTAINER(member, bpsr_job, member);
    job->member_running = false;
    free(job->placement);
    bpsr_gate_open(&job->parted);
    bpsr_server_stop(&job->server);
    bpsr_job_wind_down(job);
}

static void on_server_failed(struct bpsr_server *server, uint32_t suspect,
                             const struct bpsr_fault *fault) {
    bpsr_member_report(server->member, suspect, fault);
}

static void on_leaver(struct bpsr_server *server) {
    bpsr_job *job = BPSR_CONTAINER(server, bpsr_job, server);
    const struct bpsr_local_ranks *local_ranks = &job->context.local_ranks;
    const struct bpsr_slots *slots = bpsr_server_first_slots(server);
    if (slots == NULL)
        return;
    /* A rank that fails doesn't say that it has left, but it does hang up. */
    job->has_job_left =
        slots->leaver_count == job->context.roster.size ||
        (job->placed.is_listed && bpsr_job_has_withdrawn(job) && bpsr_server_is_deserted(server));
    job->has_machine_left = true;
    for (uint32_t i = 0; i < local_ranks->count; i++)
        job->has_machine_left &= bpsr_rank_set_has(&slots->leavers, local_ranks->ranks[i]);
    if (job->member.is_away)
        bpsr_server_tell_leavers(server);
    bpsr_job_wind_down(job);
}

static void on_server_stopped(struct bpsr_server *server) {
    bpsr_job *job = BPSR_CONTAINER(server, bpsr_job, server);
    job->server_running = false;
    bpsr_job_wind_down(job);
}

static void on_sched_finished(struct bpsr_sched *sched) {
    bpsr_job *job = BPSR_CONTAINER(sched, bpsr_job, sched);
    job->sched_running = false;
    /* If it failed before this rank had joined it, there was no link to say so on. */
    if (sched->fault.status != 0)
        bpsr_member_report(&job->member, BPSR_NO_NODE, &sched->fault);
    bpsr_job_wind_down(job);
}

static void on_lanes_quiet(struct bpsr_lanes *lanes) {
    bpsr_job_wind_down(BPSR_CONTAINER(lanes, bpsr_job, lanes));
}

static void on_calls_quiet(struct bpsr_calls *calls) {
    bpsr_job_wind_down(BPSR_CONTAINER(calls, bpsr_job, calls));
}

static void deliver_abort(struct bpsr_mail *mail) {
    bpsr_job *job = BPSR_CONTAINER(mail, bpsr_job, abort_mail);
    job->member.fails_alone = job->drops_out;
    bpsr_member_give_up(&job->member, &job->abort_fault);
    bpsr_job_wind_down(job);
}

static void post_abort(bpsr_job *job, const struct bpsr_fault *fault, bool drops_out) {
    if (atomic_exchange(&job->abort_posted, true))
        return;
    job->calls.is_aborted = true;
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

/* ---- Without the scheduler ---- */

/* One that rank 0 embeds can't come back, but its last word may have been lost. */
static bool goes_on(struct bpsr_member *member) {
    const bpsr_job *job = BPSR_CONTAINER(member, bpsr_job, member);
    return !member->scheduler_is_embedded ||
           (job->said_leave && bpsr_job_is_well(job) && !job->sched_running && job->has_job_left);
}

static void stand(struct bpsr_member *member) {
    bpsr_job *job = BPSR_CONTAINER(member, bpsr_job, member);
    struct bpsr_roster *roster = &job->context.roster;
    struct bpsr_standing standing = {roster->job, member->scheduler_id, roster->node, roster->team};
    struct bpsr_progress progress = {job->lanes.epoch,
                                     job->reactor.core_count,
                                     bpsr_lanes_lack_weights(&job->lanes),
                                     bpsr_recovery_has_trouble(&job->lanes),
                                     bpsr_job_has_withdrawn(job),
                                     member->seal};
    size_t capacity =
        sizeof standing + 2 * sizeof progress + bpsr_roster_bytes(roster) + job->placement_bytes;
    struct bpsr_codec codec = bpsr_writer(malloc(capacity), capacity);
    if (codec.bytes == NULL) {
        bpsr_member_report_no_memory(member);
        return;
    }
    bpsr_code_standing(&codec, &standing);
    bpsr_code_progress(&codec, &progress);
    bpsr_code_roster(&codec, roster);
    bpsr_code_bytes(&codec, job->placement, job->placement_bytes);
    bpsr_member_apply(member, codec.bytes, codec.used, 1);
    free(codec.bytes);
    bpsr_server_tell_leavers(&job->server);
}

static void on_member_moved(struct bpsr_member *member) {
    bpsr_job *job = BPSR_CONTAINER(member, bpsr_job, member);
    bpsr_recovery_repeat(&job->lanes);
    bpsr_job_wind_down(job);
}

/* ---- The scheduler's frames ---- */

static bool on_roster(bpsr_job *job, struct bpsr_codec *body) {
    struct bpsr_context *context = &job->context;
    struct bpsr_roster *roster = &context->roster;
    if (roster->machine_of != NULL)
        return false;
    bpsr_code_roster(body, roster);
    if (body->bad || roster->node >= roster->size)
        return false;
    if (bpsr_local_ranks_init(&context->local_ranks, roster))
        context->locale = bpsr_locale_new(&context->local_ranks, roster, NULL, roster->size, NULL);
    if (context->locale == NULL) {
        bpsr_member_report_no_memory(&job->member);
        return true;
    }
    bpsr_board_make(&job->calls.boarding.board);
    job->server.board = context->local_ranks.own_index == 0 ? job->lanes.board : NULL;
    if (roster->serves)
        bpsr_server_serve(&job->server, roster);
    else if (context->local_ranks.count == 1 || bpsr_server_prepare(&job->server, roster))
        bpsr_member_send_service(&job->member,
                                 (struct bpsr_service){.lane_count = job->reactor.core_count});
    return true;
}

static bool keep_placement(bpsr_job *job, struct bpsr_codec *body) {
    uint8_t *copy = malloc(body->used);
    body->lacks_memory = copy == NULL;
    if (copy == NULL)
        return false;
    free(job->placement);
    job->placement = memcpy(copy, body->bytes, body->used);
    job->placement_bytes = body->used;
    return true;
}

static bool on_placement(bpsr_job *job, uint32_t epoch, struct bpsr_codec *body) {
    const struct bpsr_roster *roster = &job->context.roster;
    struct bpsr_placement placement = {0};
    bpsr_code_placement(body, &placement);
    bool is_good = !body->bad && job->context.locale != NULL && keep_placement(job, body) &&
                   bpsr_lanes_place(&job->lanes, &placement, epoch);
    job->placed = (struct bpsr_division){.servers = placement.server_count};
    for (uint32_t i = 0; is_good && i < placement.share_count; i++) {
        const struct bpsr_share *share = &placement.shares[i];
        job->placed.is_listed |= share->node == roster->node;
        job->placed.lists_daemons |= share->node >= roster->size;
        if (share->weight == 0)
            continue;
        job->placed.sums |= share->node == roster->node;
        job->placed.embedded_servers += share->node < roster->size;
        job->placed.shares = bpsr_id_with_number(job->placed.shares,
                                                 (uint64_t)share->first_lane << 32 | share->weight);
    }
    free(placement.shares);
    bpsr_job_wind_down(job);
    return is_good;
}

static void log_start(const bpsr_job *job) {
    const struct bpsr_roster *roster = &job->context.roster;
    char embedded[48] = "";
    uint32_t servers = job->placed.servers;
    if (job->placed.embedded_servers > 0)
        snprintf(embedded, sizeof embedded, " (and %u embedded)", job->placed.embedded_servers);
    bpsr_log(&job->context.log, BPSR_LOG_NOTICE,
             "%u machine%s, %u rank%s, %u server%s%s, back end %s; %s, with rank and size from %s",
             roster->machine_count, bpsr_plural(roster->machine_count), roster->size,
             bpsr_plural(roster->size), servers, bpsr_plural(servers), embedded,
             job->member.core->backend->name, bpsr_job_label(&job->member.application.name).text,
             job->member.application.source);
}

/* For START too. */
static bool on_settled(bpsr_job *job, bool is_start) {
    const struct bpsr_division *placed = &job->placed;
    if (is_start == bpsr_job_has_started(job) || !bpsr_lanes_settle(&job->lanes))
        return false;
    bpsr_server_expect_lanes(&job->server, placed->is_listed && !placed->sums);
    job->servers = placed->servers;
    job->embedded_servers = placed->embedded_servers;
    job->epoch += placed->servers != job->settled.servers ||
                  !bpsr_id_equal(placed->shares, job->settled.shares);
    job->settled = *placed;
    bpsr_job_wind_down(job);
    if (!is_start)
        return true;
    if (job->context.roster.node == 0)
        log_start(job);
    bpsr_board_attend(&job->calls.boarding.board);
    bpsr_gate_open(&job->started);
    bpsr_gate_open(&job->joined);
    bpsr_calls_open(&job->calls);
    return true;
}

static bool on_frame(struct bpsr_member *member, const struct bpsr_frame *frame,
                     struct bpsr_codec *body) {
    bpsr_job *job = BPSR_CONTAINER(member, bpsr_job, member);
    switch (frame->kind) {
    case BPSR_FRAME_ROSTER:
        return on_roster(job, body);
    case BPSR_FRAME_PLACEMENT:
        return on_placement(job, frame->index, body);
    case BPSR_FRAME_START:
    case BPSR_FRAME_SETTLED:
        return on_settled(job, frame->kind == BPSR_FRAME_START);
    case BPSR_FRAME_HAND_OVER:
    case BPSR_FRAME_RESTORE:
        return bpsr_courier_start(&job->lanes, frame);
    case BPSR_FRAME_LOST:
    case BPSR_FRAME_RESULT:
    case BPSR_FRAME_FLUSHED:
        return bpsr_recovery_frame(&job->lanes, frame, body);
    case BPSR_FRAME_LEAVERS:
        return bpsr_server_hear_leavers(&job->server, body);
    case BPSR_FRAME_SERVE:
        if (bpsr_lanes_follow(&job->lanes))
            bpsr_server_serve(&job->server, &job->context.roster);
        return bpsr_job_has_started(job);
    case BPSR_FRAME_LEFT:
        return bpsr_matcher_note_left(&job->calls, frame->value);
    case BPSR_FRAME_GROUP_FAULT:
    case BPSR_FRAME_ABANDONED:
        return bpsr_failures_hear(&job->calls, frame, body);
    case BPSR_FRAME_SURVEY:
        bpsr_census_take(&job->census);
        return true;
    case BPSR_FRAME_END:
        if (!bpsr_job_has_withdrawn(job))
            return false;
        bpsr_lanes_drop(&job->lanes, NULL);
        bpsr_member_close(member);
        return true;
    default:
        return false;
    }
}

/* ---- The others' news ---- */

static void on_census(struct bpsr_census *census) {
    struct bpsr_calls *calls = &BPSR_CONTAINER(census, bpsr_job, census)->calls;
    census->report.operations = calls->operations;
    census->report.operation_bytes = calls->operation_bytes;
    bpsr_boarding_report(calls, &census->report);
    bpsr_journal_report(&calls->journal, &census->report);
}

static void on_offer(struct bpsr_lanes *lanes, struct bpsr_id address, uint32_t source,
                     uint32_t call) {
    bpsr_matcher_offer(&BPSR_CONTAINER(lanes, bpsr_job, lanes)->calls, address, source, call);
}

static bool on_wanted(struct bpsr_lanes *lanes, struct bpsr_id operation, uint32_t circle) {
    return bpsr_joins_excuse(&BPSR_CONTAINER(lanes, bpsr_job, lanes)->calls, operation, circle);
}

static void on_gpu_failed(void *job, const struct bpsr_fault *fault) {
    bpsr_job_abort(job, fault);
}

/* ---- Starting ---- */

static void host_scheduler(bpsr_job *job) {
    job->sched = (struct bpsr_sched){.core = job->member.core,
                                     .settings = &job->context.settings,
                                     .log = &job->context.log,
                                     .credentials = &job->member.credentials,
                                     .embedded = true,
                                     .finished = on_sched_finished};
    job->sched_running = true;
    struct bpsr_endpoint bound = bpsr_identity_listens_at(&job->identity);
    bpsr_sched_start(&job->sched, &bound, &job->identity.application,
                     bpsr_endpoint_is_abstract(&job->identity.scheduler)
                         ? "another job on this machine looks the same, so give each a BPSR_JOB_ID"
                         : "end the program that has the port, or choose another with BPSR_PORT or "
                           "in bpsr_config.address");
    /* It may have taken a free one. */
    if (job->sched.listener.bound)
        job->member.scheduler.port = job->sched.listener.port;
}

static uint32_t hash_compression(const struct bpsr_context *context) {
    const struct bpsr_compression *compression = &context->compression;
    uint64_t facts[] = {compression->method, compression->flags, compression->seed,
                        (uint64_t)(compression->k * 1e9),
                        (uint64_t)context->settings.least_compressed_bytes};
    struct bpsr_id id = {0};
    for (size_t i = 0; compression->method != BPSR_METHOD_NONE && i < BPSR_COUNT(facts); i++)
        id = bpsr_id_with_number(id, facts[i]);
    return (uint32_t)id.low | 1;
}

static void deliver_start(struct bpsr_mail *mail) {
    static const struct bpsr_member_handler handler = {
        NULL, on_frame, on_failed, on_member_closed, goes_on, stand, on_member_moved};
    static const struct bpsr_server_handler server_handler = {on_server_failed, on_leaver,
                                                              on_server_stopped};
    bpsr_job *job = BPSR_CONTAINER(mail, bpsr_job, start_mail);
    struct bpsr_member *member = &job->member;
    member->settings = &job->context.settings;
    member->log = &job->context.log;
    member->handler = &handler;
    member->roster = &job->context.roster;
    member->scheduler = job->identity.scheduler;
    member->scheduler_is_embedded = job->identity.scheduler_is_embedded;
    member->hosts_scheduler = job->identity.hosts_scheduler;
    member->application = job->identity.application;
    member->application.compression = hash_compression(&job->context);
    bpsr_server_init(&job->server, member, &server_handler);
    job->census.server = &job->server;
    job->census.complete = on_census;
    job->member_running = job->server_running = true;
    if (job->identity.hosts_scheduler)
        host_scheduler(job);
    /* Whoever has the port is not this job's scheduler, so don't dial it. */
    if (job->sched.fault.status == 0)
        bpsr_member_start(member);
}

int bpsr_job_prepare(bpsr_job *job, struct bpsr_fault *fault) {
    static const struct bpsr_lanes_handler handler = {on_offer, on_wanted, on_lanes_quiet};
    job->context.member = &job->member;
    job->lanes.context = job->calls.context = &job->context;
    job->lanes.relay = &job->server;
    job->lanes.board = &job->calls.boarding.board.fd;
    job->lanes.handler = &handler;
    job->calls.lanes = &job->lanes;
    job->calls.device = &job->staging.way;
    job->calls.quiet = on_calls_quiet;
    bpsr_lanes_init(&job->lanes);
    return bpsr_calls_init(&job->calls, fault);
}

void bpsr_job_start(bpsr_job *job) {
    struct bpsr_context *context = &job->context;
    context->core = job->member.core = &job->reactor.cores[0];
    bpsr_staging_init(
        &job->staging, context,
        (struct bpsr_gpu_owner){context->core, &context->settings, on_gpu_failed, job});
    bpsr_mail_post(job->member.core, &job->start_mail, deliver_start);
}
