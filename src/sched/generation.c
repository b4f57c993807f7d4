/* One generation of a job: who is in it, in which order and from which step, and what its nodes
 * say while it lasts. */
#include "sched/job.h"

#include <inttypes.h>

#include "reactor/random.h"

#define LEAVER_REMINDER_PERIOD_NS (60 * BPSR_SECOND)

static struct bpsr_node *node_of(const struct bpsr_seat *seat) {
    return BPSR_CONTAINER(seat, struct bpsr_node, seat);
}

/* ---- What the placer says ---- */

static void send_to_seat(struct bpsr_seat *seat, const struct bpsr_frame *frame, const void *body) {
    bpsr_node_send(node_of(seat), *frame, body);
}

static void started(struct bpsr_placer *placer) {
    struct bpsr_sched_job *job = BPSR_CONTAINER(placer, struct bpsr_sched_job, placer);
    struct bpsr_sched *sched = job->sched;
    job->state = BPSR_JOB_RUNNING;
    bpsr_timer_stop(sched->core, &job->deadline);
    if (!bpsr_sched_job_is_elastic(job))
        bpsr_timer_stop(sched->core, &job->reminder);
    sched->listener.expects_few = !sched->persists && job->worker_count == job->size;
    sched->listener.refusals = 0;
    if (!sched->embedded)
        bpsr_log(sched->log, BPSR_LOG_INFO, "started %u ranks on %u machines, for %s", job->size,
                 placer->roster.machine_count, bpsr_sched_job_label(job).text);
    BPSR_EACH_NODE (worker, &job->workers) {
        if (worker->state == BPSR_NODE_CHECKING)
            bpsr_checks_begin(worker);
    }
}

static void released(struct bpsr_seat *server, const struct bpsr_fault *why) {
    if (why != NULL) {
        bpsr_servers_turn_down(node_of(server), why);
        return;
    }
    bpsr_log(node_of(server)->job->sched->log, BPSR_LOG_INFO, "%s has retired",
             bpsr_node_name(node_of(server)).text);
    bpsr_node_dismiss(node_of(server), NULL);
}

static void unreachable(struct bpsr_seat *reporter, struct bpsr_seat *target,
                        const struct bpsr_fault *fault) {
    bpsr_verdict_inquire(node_of(reporter), node_of(target), fault, fault);
}

static void failed(struct bpsr_placer *placer, const struct bpsr_fault *fault) {
    bpsr_sched_job_end(BPSR_CONTAINER(placer, struct bpsr_sched_job, placer), fault);
}

/* ---- The ranks of an elastic job ---- */

/* Survivors keep their order, and newcomers follow in their launchers'. */
static int by_seniority(const void *a, const void *b) {
    int64_t keys[2][4];
    for (int i = 0; i < 2; i++) {
        const struct bpsr_node *node = *(struct bpsr_node *const *)(i == 0 ? a : b);
        const struct bpsr_application *application = &node->applicant.application;
        keys[i][0] = node->ticket.generation > 0 ? node->ticket.rank : BPSR_MAX_RANKS;
        keys[i][1] = application->rank != BPSR_UNSET ? application->rank : application->machine_id;
        keys[i][2] = application->local_rank;
        keys[i][3] = node->serial;
    }
    for (size_t k = 0; k < BPSR_COUNT(keys[0]); k++) {
        if (keys[0][k] != keys[1][k])
            return keys[0][k] < keys[1][k] ? -1 : 1;
    }
    return 0;
}

/* A replacement may claim the local rank of a survivor. Its machine's ranks are then counted. */
static void check_local_rank(struct bpsr_node *worker) {
    bool is_repeated = false;
    BPSR_LIST_EACH_OF (struct bpsr_node, on_machine, other, &worker->on_machine)
        is_repeated |=
            other->state == BPSR_NODE_READY &&
            other->applicant.application.local_rank == worker->applicant.application.local_rank;
    if (!is_repeated)
        return;
    BPSR_LIST_EACH_OF (struct bpsr_node, on_machine, other, &worker->on_machine) {
        if (other->state == BPSR_NODE_READY)
            other->applicant.application.local_size = BPSR_UNSET;
    }
}

/* The launchers' ranks and counts describe a job that is no more. */
static int renumber(struct bpsr_sched_job *job, struct bpsr_fault *fault) {
    uint32_t count = 0;
    BPSR_EACH_NODE (worker, &job->workers) {
        if (worker->state == BPSR_NODE_READY)
            job->ranks[count++] = worker;
    }
    qsort(job->ranks, count, sizeof(struct bpsr_node *), by_seniority);
    for (uint32_t rank = 0; rank < count; rank++) {
        struct bpsr_applicant *worker = &job->ranks[rank]->applicant;
        check_local_rank(job->ranks[rank]);
        worker->application.rank = (int32_t)rank;
        worker->application.size = (int32_t)count;
        if (bpsr_assembly_admit(&job->assembly, worker, fault) != 0)
            return fault->status;
    }
    return 0;
}

static void announce_seal(struct bpsr_sched_job *job, uint32_t servers) {
    struct bpsr_seal seal = {.step = BPSR_NO_STEP, .number = job->seal.number};
    for (uint32_t rank = 0; rank < job->size; rank++) {
        if (job->ranks[rank]->ticket.step > seal.step) {
            seal.step = job->ranks[rank]->ticket.step;
            seal.holder = rank;
        }
    }
    for (uint32_t rank = 0; rank < job->size; rank++) {
        int64_t step = job->ranks[rank]->ticket.step;
        seal.behind += rank != seal.holder && (step != seal.step || step == BPSR_NO_STEP);
    }
    job->partings = seal.step > job->seal.step ? 0 : job->partings;
    job->seal = seal;
    uint8_t body[sizeof seal];
    struct bpsr_codec codec = bpsr_writer(body, sizeof body);
    bpsr_code_seal(&codec, &seal);
    struct bpsr_frame frame = {.kind = BPSR_FRAME_GENERATION, .length = codec.used};
    for (; frame.value < job->size; frame.value++)
        bpsr_node_send(job->ranks[frame.value], frame, body);
    char from[48] = "";
    if (seal.step != BPSR_NO_STEP)
        snprintf(from, sizeof from, ", and goes on from step %" PRId64, seal.step);
    bpsr_log(&job->log, BPSR_LOG_NOTICE, "generation %u has %u rank%s and %u server%s%s",
             seal.number, job->size, bpsr_plural(job->size), servers, bpsr_plural(servers), from);
}

/* ---- Beginning and stopping ---- */

static void seat_rank(struct bpsr_sched_job *job, struct bpsr_applicant *worker) {
    struct bpsr_roster *roster = &job->placer.roster;
    struct bpsr_node *node = BPSR_CONTAINER(worker, struct bpsr_node, applicant);
    bpsr_text_copy(roster->host_names[roster->machine_of[job->size]].text, BPSR_HOST_NAME_BYTES,
                   worker->application.host_name);
    node->seat = (struct bpsr_seat){.application = &worker->application,
                                    .origin = worker->origin,
                                    .local_rank = worker->local_rank,
                                    .local_size = worker->local_size,
                                    .number = job->size};
    node->is_early = false;
    if (node->first_generation == 0)
        node->first_generation = job->seal.number;
    job->ranks[job->size++] = node;
    bpsr_node_move(node, BPSR_NODE_SEATED);
}

static int seat_ranks(struct bpsr_sched_job *job, struct bpsr_fault *fault) {
    struct bpsr_roster *roster = &job->placer.roster;
    uint32_t size = roster->size = (uint32_t)job->counts[BPSR_NODE_READY];
    struct bpsr_applicant **order = calloc(size, sizeof(struct bpsr_applicant *));
    free(job->ranks);
    job->ranks = calloc(size, sizeof(struct bpsr_node *));
    job->size = 0;
    roster->machine_of = calloc(size, sizeof *roster->machine_of);
    roster->host_names = calloc(size, sizeof *roster->host_names);
    int status = 0;
    if (order == NULL || job->ranks == NULL || roster->machine_of == NULL ||
        roster->host_names == NULL || bpsr_random(&roster->job, sizeof roster->job) != 0) {
        *fault = bpsr_sched_no_memory;
        status = BPSR_ERR_RESOURCE;
    }
    if (status == 0 && bpsr_sched_job_is_elastic(job))
        status = renumber(job, fault);
    if (status == 0)
        status = bpsr_assembly_seat(&job->assembly, order, roster->machine_of, fault);
    for (uint32_t rank = 0; status == 0 && rank < size; rank++)
        seat_rank(job, order[rank]);
    roster->machine_count = job->assembly.machine_total;
    bpsr_assembly_clear(&job->assembly);
    free(order);
    return status;
}

static void start_placer(struct bpsr_sched_job *job, struct bpsr_seat **seats) {
    uint32_t count = 0;
    for (; count < job->size; count++)
        seats[count] = &job->ranks[count]->seat;
    BPSR_EACH_NODE (server, &job->servers) {
        if (server->state == BPSR_NODE_READY)
            seats[count++] = bpsr_servers_seat(server);
    }
    if (bpsr_sched_job_is_elastic(job))
        announce_seal(job, count - job->size);
    bpsr_reactor_note_run(job->sched->core->reactor, job->placer.roster.job);
    job->state = BPSR_JOB_STARTING;
    bpsr_placer_start(&job->placer, seats, count);
    /* A drain that the last generation couldn't finish. */
    for (uint32_t i = job->size; i < count && bpsr_sched_job_has_generation(job); i++) {
        const struct bpsr_peer *peer = node_of(seats[i])->peer;
        if (peer != NULL && peer->state == BPSR_PEER_RETIRING)
            bpsr_placer_drain(seats[i]);
    }
}

void bpsr_generation_prepare_placer(struct bpsr_sched_job *job) {
    static const struct bpsr_placer_handler handler = {.send = send_to_seat,
                                                       .started = started,
                                                       .released = released,
                                                       .unreachable = unreachable,
                                                       .failed = failed};
    const struct bpsr_sched *sched = job->sched;
    job->placer = (struct bpsr_placer){.core = sched->core,
                                       .log = &job->log,
                                       .handler = &handler,
                                       .roster.team = job->team,
                                       .default_share = job->assembly.default_share,
                                       .patience_ns = sched->settings->join_timeout_ns,
                                       .shares_servers = sched->persists};
}

void bpsr_generation_begin(struct bpsr_sched_job *job) {
    struct bpsr_sched *sched = job->sched;
    if (job->seal.number == 0) {
        BPSR_EACH_PEER (server, &sched->servers)
            bpsr_servers_offer(job, server);
    }
    if (job->seal.number == 0 && sched->persists)
        bpsr_log(sched->log, BPSR_LOG_NOTICE, "serving %s", bpsr_sched_job_label(job).text);
    bpsr_servers_release_spare(job);
    job->seal.number++;
    job->newcomers_told = 0;
    job->has_leavers = job->deserted = false;
    job->world_fault.status = 0;
    job->last_failed_group = (struct bpsr_id){0};
    bpsr_generation_prepare_placer(job);
    struct bpsr_fault fault = bpsr_sched_no_memory;
    struct bpsr_seat **seats =
        calloc(job->counts[BPSR_NODE_READY] + sched->server_count, sizeof(struct bpsr_seat *));
    if (seats == NULL || seat_ranks(job, &fault) != 0) {
        bpsr_sched_job_end(job, &fault);
    } else {
        job->placer.partition_bytes = job->assembly.terms.partition_bytes.value;
        job->compression = job->ranks[0]->applicant.application.compression;
        start_placer(job, seats);
    }
    free(seats);
}

void bpsr_generation_stop(struct bpsr_sched_job *job) {
    struct bpsr_roster *roster = &job->placer.roster;
    if (bpsr_sched_job_has_generation(job))
        bpsr_placer_stop(&job->placer);
    free(roster->machine_of);
    free(roster->host_names);
    roster->machine_of = NULL;
    roster->host_names = NULL;
    bpsr_timer_stop(job->sched->core, &job->reminder);
    bpsr_timer_stop(job->sched->core, &job->deadline);
    bpsr_timer_stop(job->sched->core, &job->inquiry.deadline);
}

/* ---- Ranks that leave ---- */

struct selection {
    const struct bpsr_sched_job *job;
    enum bpsr_node_state state;
};

static bool is_selected(const void *context, uint32_t rank) {
    const struct selection *selection = context;
    const struct bpsr_node *node = selection->job->ranks[rank];
    return node != NULL && node->state == selection->state;
}

void bpsr_generation_append_ranks(const struct bpsr_sched_job *job, enum bpsr_node_state state,
                                  char *out, size_t capacity) {
    bpsr_text_append_set(out, capacity, "rank", job->size, is_selected,
                         &(struct selection){job, state});
}

/* Ranks that host a role are blocked in bpsr_shutdown meanwhile; the others have hung up. */
static void remind_leavers(struct bpsr_timer *timer) {
    struct bpsr_sched_job *job = BPSR_CONTAINER(timer, struct bpsr_sched_job, reminder);
    struct bpsr_fault notice;
    bpsr_fail(&notice, BPSR_ERR_TIMEOUT, "this rank has shut down, but serves the job until ");
    bpsr_generation_append_ranks(job, BPSR_NODE_SEATED, notice.text, sizeof notice.text);
    bpsr_text_append(notice.text, sizeof notice.text, " shut down too");
    BPSR_EACH_NODE (worker, &job->workers) {
        if (worker->state == BPSR_NODE_LEFT)
            bpsr_node_tell(worker, BPSR_FRAME_WAITING, &notice);
    }
    bpsr_timer_start(job->sched->core, timer, LEAVER_REMINDER_PERIOD_NS, remind_leavers);
}

static void tell_of_leaver(struct bpsr_node *watcher, uint32_t rank) {
    bpsr_node_send(watcher, (struct bpsr_frame){.kind = BPSR_FRAME_LEFT, .value = rank}, NULL);
}

static void on_watch(struct bpsr_node *watcher) {
    struct bpsr_sched_job *job = watcher->job;
    bpsr_list_append(&job->watchers, &watcher->among_watchers);
    for (uint32_t rank = 0; job->has_leavers && rank < job->size; rank++) {
        if (job->ranks[rank]->state == BPSR_NODE_LEFT)
            tell_of_leaver(watcher, rank);
    }
}

static void end_if_all_have_left(struct bpsr_sched_job *job) {
    if (job->state != BPSR_JOB_RUNNING || job->counts[BPSR_NODE_SEATED] > 0 ||
        bpsr_timer_running(&job->inquiry.deadline))
        return;
    struct bpsr_fault fault = job->world_fault;
    if (fault.status == 0 && job->deserted) {
        bpsr_fail(&fault, BPSR_ERR_LEFT,
                  "operations failed because a rank left early; the first to leave was %s",
                  bpsr_node_name(job->ranks[job->first_leaver]).text);
        fault.culprit = bpsr_node_id(job->ranks[job->first_leaver]);
    }
    bpsr_sched_job_end(job, fault.status != 0 ? &fault : NULL);
}

void bpsr_generation_note_leaver(struct bpsr_node *rank, bool was_deserted) {
    struct bpsr_sched_job *job = rank->job;
    bpsr_node_move(rank, BPSR_NODE_LEFT);
    BPSR_LIST_EACH_OF (struct bpsr_node, among_watchers, watcher, &job->watchers)
        tell_of_leaver(watcher, rank->seat.number);
    if (!job->has_leavers) {
        job->first_leaver = rank->seat.number;
        bpsr_timer_start(job->sched->core, &job->reminder, LEAVER_REMINDER_PERIOD_NS,
                         remind_leavers);
    }
    job->has_leavers = true;
    job->deserted |= was_deserted;
    bpsr_groups_note_leaver(rank);
    bpsr_placer_note_leaver(&rank->seat);
    end_if_all_have_left(job);
}

/* ---- Frames ---- */

static void pass_to_other_ranks(struct bpsr_node *sender, struct bpsr_frame frame,
                                const void *body) {
    frame.value = sender->seat.number;
    BPSR_EACH_NODE (rank, &sender->job->workers) {
        if (rank != sender && rank->state == BPSR_NODE_SEATED)
            bpsr_node_send(rank, frame, body);
    }
}

static bool on_fault(struct bpsr_node *node, const struct bpsr_frame *frame,
                     struct bpsr_codec *body) {
    struct bpsr_fault fault;
    bpsr_code_fault(body, &fault);
    if (body->bad)
        return false;
    if (frame->value != BPSR_NO_NODE)
        return bpsr_verdict_accuse(node, frame->value, &fault);
    bpsr_verdict_confess(node, fault, frame->index != 0);
    return true;
}

bool bpsr_generation_frame(struct bpsr_node *node, const struct bpsr_frame *frame,
                           struct bpsr_codec *body) {
    struct bpsr_sched_job *job = node->job;
    bool is_running_rank = job->state == BPSR_JOB_RUNNING && bpsr_node_is_worker(node);
    bool may_call = is_running_rank && node->state == BPSR_NODE_SEATED;
    switch (frame->kind) {
    case BPSR_FRAME_FAULT:
        return on_fault(node, frame, body);
    case BPSR_FRAME_ALIVE:
        job->inquiry.answered |= node == job->inquiry.suspect;
        return true;
    case BPSR_FRAME_REPORT:
        return bpsr_observers_tell(node, frame, body->bytes);
    case BPSR_FRAME_GROUP_FAULT:
        return bpsr_groups_pass_fault_on(node, frame, body);
    case BPSR_FRAME_ABANDONED:
        if (is_running_rank)
            pass_to_other_ranks(node, *frame, body->bytes);
        return is_running_rank;
    case BPSR_FRAME_WATCH:
        if (may_call && bpsr_list_empty(&node->among_watchers))
            on_watch(node);
        return is_running_rank;
    case BPSR_FRAME_LEAVE:
        if (may_call)
            bpsr_generation_note_leaver(node, frame->value != 0);
        return may_call;
    case BPSR_FRAME_PARTED:
        job->placer.may_lack_contributions |= frame->value != 0;
        if (node->state == BPSR_NODE_LEFT)
            bpsr_placer_note_parted(&node->seat);
        return node->state == BPSR_NODE_LEFT;
    default:
        return bpsr_placer_frame(&node->seat, frame, body);
    }
}
