/* A job's life: waiting for its nodes, regrouping, and ending. */
#include "sched/job.h"

#include "net/team.h"

#include "sched/placement.h"

#define REMINDER_PERIOD_NS (10 * BPSR_SECOND)
#define FIRST_HOLD_NS (300 * BPSR_MILLISECOND)

/* ---- Terms ---- */

void bpsr_sched_job_reset_terms(struct bpsr_sched_job *job) {
    struct bpsr_application own = job->sched->own;
    if (job->sched->persists || bpsr_sched_job_is_elastic(job))
        own.machine_count = own.server_count = BPSR_UNSET;
    bpsr_assembly_init(&job->assembly, &own);
    memset(&job->expected, 0, sizeof job->expected);
}

int bpsr_sched_job_agree(const struct bpsr_sched_job *job, struct bpsr_terms *terms,
                         const struct bpsr_application *application, const char *origin,
                         struct bpsr_fault *fault) {
    if (job->seal.number == 0)
        return bpsr_terms_agree(terms, application, origin, fault);
    /* A latecomer may not settle what the job has left open. */
    struct bpsr_terms settled = *terms;
    if (settled.partition_bytes.value == BPSR_UNSET)
        settled.partition_bytes = (struct bpsr_agreed){BPSR_DEFAULT_PARTITION_BYTES, "by default"};
    return bpsr_terms_agree(&settled, application, origin, fault);
}

/* ---- Who is missing ---- */

struct bpsr_job_label bpsr_sched_job_label(const struct bpsr_sched_job *job) {
    struct bpsr_job_label label = bpsr_job_label(&job->name);
    if (!bpsr_id_equal(job->team, job->sched->credentials->team))
        bpsr_text_format(label.text, sizeof label.text, "job \"%s/%.260s\"",
                         bpsr_team_name(job->team).text, bpsr_job_name_text(&job->name).text);
    return label;
}

static void append_shortfall(char *out, size_t capacity, int32_t wanted, int32_t present,
                             const char *noun, const char *hint) {
    if (present < wanted)
        bpsr_text_append(out, capacity, "%s%d of %d %s%s%s", out[0] != '\0' ? " and " : "",
                         wanted - present, wanted, noun, bpsr_plural(wanted), hint);
}

static void append_missing_workers(const struct bpsr_sched_job *job, char *out, size_t capacity) {
    int32_t ranks = job->counts[BPSR_NODE_READY], least = (int32_t)job->min_size;
    if (!bpsr_sched_job_is_elastic(job))
        bpsr_assembly_append_missing(&job->assembly, out, capacity);
    else if (job->expected.size > least)
        append_shortfall(out, capacity, job->expected.size, ranks, "rank", "");
    else if (job->expected.machines > job->ready.machines)
        append_shortfall(out, capacity, job->expected.machines, job->ready.machines,
                         "worker machine", "");
    else
        append_shortfall(out, capacity, least, ranks, "rank", " (BPSR_MIN_SIZE)");
}

static bool has_workers(const struct bpsr_sched_job *job) {
    char missing[2] = "";
    if (!bpsr_sched_job_is_elastic(job))
        return bpsr_assembly_is_complete(&job->assembly);
    append_missing_workers(job, missing, sizeof missing);
    return missing[0] == '\0';
}

static void append_missing_servers(const struct bpsr_sched_job *job, struct bpsr_fault *misfit,
                                   char *out, size_t capacity) {
    struct bpsr_terms terms = job->assembly.terms;
    int32_t present = (int32_t)bpsr_servers_count(job, &terms, misfit);
    int32_t wanted = (int32_t)bpsr_max(terms.server_count.value, job->expected.servers);
    if (bpsr_sched_job_is_elastic(job) && job->counts[BPSR_NODE_READY] > 0)
        wanted = (int32_t)bpsr_max(wanted, job->ready.summers == 0);
    append_shortfall(out, capacity, wanted, present, "server", " (start bpsr-server)");
    if (present < wanted && misfit->status != 0)
        bpsr_text_append(out, capacity, "; a server was left out, because %s", misfit->text);
}

void bpsr_sched_job_describe_awaited(const struct bpsr_sched_job *job, char *out, size_t capacity) {
    struct bpsr_fault misfit;
    out[0] = '\0';
    if (job->state == BPSR_JOB_ASSEMBLING) {
        append_missing_workers(job, out, capacity);
        append_missing_servers(job, &misfit, out, capacity);
    } else if (job->state == BPSR_JOB_RESUMING) {
        bpsr_text_append(out, capacity, "its nodes to come from the last scheduler");
    } else if (job->state == BPSR_JOB_REGROUPING) {
        bpsr_generation_append_ranks(job, BPSR_NODE_HELD, out, capacity);
        bpsr_text_append(out, capacity, " to regroup");
    } else if (job->state == BPSR_JOB_STARTING && bpsr_placer_awaited(&job->placer) != NULL) {
        bpsr_text_append(out, capacity, "%s to connect",
                         bpsr_seat_name(bpsr_placer_awaited(&job->placer)).text);
    }
}

/* Two halves of one job under two names would wait for each other, so each is shown the other. */
static void append_awaited(const struct bpsr_sched_job *job, struct bpsr_fault *fault) {
    const struct bpsr_sched *sched = job->sched;
    const struct bpsr_sched_job *incomplete = NULL;
    char awaited[384];
    bpsr_sched_job_describe_awaited(job, awaited, sizeof awaited);
    bpsr_text_append(fault->text, sizeof fault->text, "%s", awaited);
    if (sched->persists || sched->turned_away.text[0] != '\0')
        bpsr_text_append(fault->text, sizeof fault->text, "; this is %s",
                         bpsr_sched_job_label(job).text);
    if (sched->turned_away.text[0] != '\0')
        bpsr_text_append(fault->text, sizeof fault->text, ", and a worker of %s was turned away",
                         sched->turned_away.text);
    BPSR_EACH_JOB (other, sched) {
        if (other != job && other->state == BPSR_JOB_ASSEMBLING && !has_workers(other) &&
            bpsr_id_equal(other->team, job->team))
            incomplete = other;
    }
    if (incomplete != NULL)
        bpsr_text_append(fault->text, sizeof fault->text, ", and %s is incomplete too",
                         bpsr_job_label(&incomplete->name).text);
    bpsr_listener_append_refusals(&sched->listener, fault);
}

static void remind(struct bpsr_timer *timer) {
    struct bpsr_sched_job *job = BPSR_CONTAINER(timer, struct bpsr_sched_job, reminder);
    struct bpsr_fault notice;
    bpsr_timer_start(job->sched->core, timer, REMINDER_PERIOD_NS, remind);
    if (job->state == BPSR_JOB_RUNNING) {
        bpsr_fail(&notice, BPSR_ERR_TIMEOUT,
                  "still waiting to be admitted, which takes the job's next commit (bpsr_admit) "
                  "and all of this machine's ranks");
    } else {
        bpsr_fail(&notice, BPSR_ERR_TIMEOUT, "the job is still waiting for ");
        append_awaited(job, &notice);
    }
    if (job->state != BPSR_JOB_RUNNING && !job->sched->embedded)
        bpsr_log(job->sched->log, BPSR_LOG_WARNING, "%s", notice.text);
    BPSR_EACH_NODE (worker, &job->workers) {
        if (job->state == BPSR_JOB_RUNNING ? !bpsr_node_is_seated(worker)
                                           : worker->state != BPSR_NODE_HELD)
            bpsr_node_tell(worker, BPSR_FRAME_WAITING, &notice);
    }
    if (job != bpsr_sched_strict_job(job->sched))
        return;
    BPSR_EACH_PEER (server, &job->sched->servers)
        bpsr_link_send_fault(&server->link, (struct bpsr_frame){.kind = BPSR_FRAME_WAITING},
                             &notice);
}

void bpsr_sched_job_give_up(struct bpsr_sched_job *job, struct bpsr_fault *fault) {
    bpsr_text_append(fault->text, sizeof fault->text, ": it was still waiting for ");
    append_awaited(job, fault);
    bpsr_sched_job_end(job, fault);
}

/* ---- Assembling ---- */

/* Fills fault if no wait would bring the job back. */
static int check_survivors(const struct bpsr_sched_job *job, struct bpsr_fault *fault) {
    if (job->ready.survivors == 0) {
        *fault = job->cause;
        fault->status = BPSR_ERR_PEER;
        return bpsr_fault_reword(fault, "no rank came back when told that %s", job->cause.text);
    }
    if (job->ready.holders == 0 && job->seal.step != BPSR_NO_STEP)
        return bpsr_fail(fault, BPSR_ERR_PEER,
                         "every rank that held the job's state was lost before the newcomers had "
                         "it; restart the job from a checkpoint");
    if (job->has_leavers && job->counts[BPSR_NODE_READY] < (int32_t)job->min_size)
        return bpsr_fail(fault, BPSR_ERR_LEFT,
                         "ranks have shut down, leaving fewer than %u (BPSR_MIN_SIZE); one that is "
                         "to be replaced should call bpsr_drop_out",
                         job->min_size);
    return 0;
}

static void start_clock(struct bpsr_sched_job *job);

static void hold_is_over(struct bpsr_timer *timer) {
    bpsr_sched_job_review_soon(BPSR_CONTAINER(timer, struct bpsr_sched_job, hold));
}

/* Its workers may be newcomers to a job of that name whose ranks are about to come from the last
 * scheduler, and must not train alone. */
static bool is_held(struct bpsr_sched_job *job) {
    struct bpsr_core *core = job->sched->core;
    int64_t left_ns = job->sched->started_ns + FIRST_HOLD_NS - core->now_ns;
    if (!bpsr_sched_job_is_elastic(job) || left_ns <= 0)
        return false;
    bpsr_timer_start(core, &job->hold, left_ns, hold_is_over);
    return true;
}

static void begin_if_complete(struct bpsr_sched_job *job) {
    struct bpsr_fault fault;
    char missing[2] = "";
    if (job->seal.number > 0 && check_survivors(job, &fault) != 0) {
        bpsr_sched_job_end(job, &fault);
        return;
    }
    if (job->sched->persists && bpsr_list_empty(&job->workers))
        bpsr_sched_job_end(job, NULL);
    if (job->state != BPSR_JOB_ASSEMBLING || !has_workers(job) || is_held(job))
        return;
    append_missing_servers(job, &fault, missing, sizeof missing);
    if (fault.status != 0 && job == bpsr_sched_strict_job(job->sched)) {
        bpsr_sched_job_end(job, &fault);
    } else if (missing[0] == '\0') {
        if (bpsr_sched_job_is_elastic(job))
            start_clock(job);
        memset(&job->expected, 0, sizeof job->expected);
        bpsr_generation_begin(job);
    }
}

static void time_is_up(struct bpsr_timer *timer) {
    struct bpsr_sched_job *job = BPSR_CONTAINER(timer, struct bpsr_sched_job, deadline);
    const struct bpsr_settings *settings = job->sched->settings;
    /* An elastic job now settles for its minimum. */
    memset(&job->expected, 0, sizeof job->expected);
    if (job->state == BPSR_JOB_ASSEMBLING && bpsr_sched_job_is_elastic(job))
        begin_if_complete(job);
    if (job->state == BPSR_JOB_ENDED || bpsr_timer_running(timer))
        return;
    struct bpsr_fault fault;
    bpsr_fail(&fault, BPSR_ERR_TIMEOUT, "the job didn't %s within %g s (%s)",
              job->cause.status != 0 ? "regroup" : "assemble",
              bpsr_seconds(settings->join_timeout_ns), bpsr_settings_join_limit(settings));
    bpsr_sched_job_give_up(job, &fault);
}

static void start_clock(struct bpsr_sched_job *job) {
    const struct bpsr_sched *sched = job->sched;
    bpsr_timer_start(sched->core, &job->reminder, REMINDER_PERIOD_NS, remind);
    bpsr_timer_start(sched->core, &job->deadline,
                     sched->settings->join_timeout_ns - sched->settings->join_spent_ns, time_is_up);
}

struct bpsr_sched_job *bpsr_sched_job_open(struct bpsr_sched *sched,
                                           const struct bpsr_job_name *name, struct bpsr_id team,
                                           uint32_t min_size) {
    struct bpsr_sched_job *job = calloc(1, sizeof *job);
    if (job == NULL)
        return NULL;
    job->sched = sched;
    job->name = *name;
    job->team = team;
    job->serial = ++sched->serial;
    job->min_size = min_size;
    job->log = *sched->log;
    bpsr_text_format(job->log_source, sizeof job->log_source, "%s: %s", job->log.source,
                     bpsr_sched_job_label(job).text);
    job->log.source = sched->persists ? job->log_source : job->log.source;
    bpsr_list_init(&job->workers);
    bpsr_list_init(&job->servers);
    bpsr_list_init(&job->gone);
    bpsr_list_init(&job->watchers);
    bpsr_map_init(&job->machines);
    bpsr_list_append(&sched->jobs, &job->in_sched);
    bpsr_sched_job_reset_terms(job);
    start_clock(job);
    return job;
}

void bpsr_sched_job_note_loss(struct bpsr_sched_job *job, enum bpsr_loss_kind kind,
                              const char *text) {
    struct bpsr_losses *losses = &job->losses;
    const struct bpsr_sched *sched = job->sched;
    bpsr_log(sched->log, BPSR_LOG_WARNING, "%s goes on, although %s",
             sched->persists ? bpsr_sched_job_label(job).text : "the job", text);
    losses->counts[kind]++;
    if (losses->listed == BPSR_COUNT(losses->latest))
        memmove(losses->latest, losses->latest + 1, --losses->listed * sizeof *losses->latest);
    struct bpsr_loss *loss = &losses->latest[losses->listed++];
    loss->clock_ns = sched->core->now_ns;
    bpsr_text_copy(loss->text, sizeof loss->text, text);
}

/* ---- Regrouping ---- */

static void dismiss_laggards(struct bpsr_timer *timer) {
    struct bpsr_sched_job *job = BPSR_CONTAINER(timer, struct bpsr_sched_job, deadline);
    BPSR_EACH_NODE (rank, &job->workers) {
        if (rank->state != BPSR_NODE_HELD || !bpsr_peer_is_open(rank->peer))
            continue;
        struct bpsr_fault fault;
        bpsr_fail(&fault, BPSR_ERR_TIMEOUT,
                  "%s didn't regroup within %g s (the scheduler's BPSR_OP_TIMEOUT), so the job "
                  "goes on without it",
                  bpsr_node_name(rank).text, bpsr_seconds(job->sched->settings->op_timeout_ns));
        bpsr_log(job->sched->log, BPSR_LOG_WARNING, "%s", fault.text);
        bpsr_node_dismiss(rank, &fault);
    }
}

void bpsr_sched_job_regroup(struct bpsr_sched_job *job, const struct bpsr_fault *cause) {
    struct bpsr_sched *sched = job->sched;
    if (!bpsr_sched_job_is_elastic(job))
        bpsr_sched_job_end(job, cause);
    if (!bpsr_sched_job_has_generation(job))
        return;
    job->cause = *cause;
    job->cause.status = BPSR_ERR_REGROUP;
    bpsr_fault_reword(&job->cause, "the job is regrouping, because %s", cause->text);
    bpsr_log(&job->log, cause->status == BPSR_ERR_REGROUP ? BPSR_LOG_NOTICE : BPSR_LOG_WARNING,
             "%s", job->cause.text);
    bpsr_generation_stop(job);
    job->state = BPSR_JOB_REGROUPING;
    sched->listener.expects_few = false;
    sched->core->pool.may_use_reserve = true;
    BPSR_EACH_NODE (worker, &job->workers) {
        if (worker->state == BPSR_NODE_LEFT) {
            bpsr_node_dismiss(worker, NULL);
        } else if (worker->state == BPSR_NODE_CHECKING) {
            bpsr_admission_pass(worker); /* Nothing is left for it to disturb. */
        } else if (worker->state == BPSR_NODE_SEATED) {
            bpsr_node_move(worker, BPSR_NODE_HELD);
            bpsr_node_tell(worker, BPSR_FRAME_ABORT, &job->cause);
        }
    }
    BPSR_EACH_NODE (server, &job->servers) {
        if (server->state == BPSR_NODE_SEATED)
            bpsr_node_move(server, BPSR_NODE_READY);
    }
    sched->core->pool.may_use_reserve = false;
    bpsr_timer_start(sched->core, &job->reminder, REMINDER_PERIOD_NS, remind);
    bpsr_timer_start(sched->core, &job->deadline, sched->settings->op_timeout_ns, dismiss_laggards);
    bpsr_sched_job_review_soon(job);
}

/* ---- Ending ---- */

static void dismiss_workers(struct bpsr_sched_job *job, const struct bpsr_fault *fault) {
    static const struct bpsr_fault too_late = {
        .status = BPSR_ERR_LEFT, .text = "the job ended before this worker was admitted to it"};
    bool have_all_left = job->counts[BPSR_NODE_LEFT] == (int32_t)job->size;
    BPSR_EACH_NODE (worker, &job->workers) {
        struct bpsr_peer *peer = worker->peer;
        if (bpsr_node_is_seated(worker)) {
            bpsr_node_dismiss(worker, have_all_left ? NULL : fault);
        } else if (worker->is_early && job->sched->persists && bpsr_peer_is_open(peer)) {
            bpsr_node_move(worker, BPSR_NODE_GONE);
            bpsr_sched_admit(peer);
        } else {
            bpsr_node_dismiss(worker, fault != NULL ? fault : &too_late);
        }
    }
}

/* Those who come during a failed start should learn why; later ones want the next job. */
static void dismiss_others(struct bpsr_sched *sched, bool tells_all,
                           const struct bpsr_fault *fault) {
    BPSR_LIST_EACH_OF (struct bpsr_peer, in_sched, peer, &sched->peers) {
        if (tells_all || peer->state == BPSR_PEER_SERVER)
            bpsr_peer_dismiss(peer, fault);
        else
            bpsr_link_finish(&peer->link, BPSR_SECOND / 2);
    }
}

void bpsr_sched_job_end(struct bpsr_sched_job *job, const struct bpsr_fault *fault) {
    struct bpsr_sched *sched = job->sched;
    bool was_assembling = job->state == BPSR_JOB_ASSEMBLING;
    if (job->state == BPSR_JOB_ENDED)
        return;
    bpsr_generation_stop(job);
    job->state = BPSR_JOB_ENDED;
    if (!sched->persists) {
        sched->fault = fault != NULL ? *fault : (struct bpsr_fault){0};
        bpsr_sched_begin_ending(sched);
    } else if (fault != NULL) {
        bpsr_log(sched->log, BPSR_LOG_ERROR, "%s failed: %s", bpsr_sched_job_label(job).text,
                 fault->text);
    } else if (!was_assembling) {
        bpsr_log(sched->log, BPSR_LOG_NOTICE, "%s has ended", bpsr_sched_job_label(job).text);
    }
    sched->core->pool.may_use_reserve = true;
    dismiss_workers(job, fault);
    BPSR_EACH_NODE (server, &job->servers)
        bpsr_node_dismiss(server, fault);
    if (!sched->persists)
        dismiss_others(sched, was_assembling, fault);
    sched->core->pool.may_use_reserve = false;
    bpsr_sched_job_review_soon(job);
}

static void destroy(struct bpsr_sched_job *job) {
    struct bpsr_sched *sched = job->sched;
    bpsr_task_cancel(&job->review);
    bpsr_timer_stop(sched->core, &job->hold);
    free(job->resuming.placement.shares);
    bpsr_assembly_clear(&job->assembly);
    bpsr_map_destroy(&job->machines, NULL);
    bpsr_list_remove(&job->in_sched);
    free(job->ranks);
    free(job);
    bpsr_sched_finish_if_closed(sched);
}

/* ---- Reviewing ---- */

static void tell_of_newcomers(struct bpsr_sched_job *job) {
    uint32_t count = (uint32_t)job->counts[BPSR_NODE_READY];
    for (uint32_t rank = 0; count != job->newcomers_told && rank < job->size; rank++)
        bpsr_node_send(job->ranks[rank],
                       (struct bpsr_frame){.kind = BPSR_FRAME_ELASTIC, .value = count}, NULL);
    job->newcomers_told = count;
}

static void review(struct bpsr_task *task) {
    struct bpsr_sched_job *job = BPSR_CONTAINER(task, struct bpsr_sched_job, review);
    if (job->state == BPSR_JOB_REGROUPING && job->counts[BPSR_NODE_HELD] == 0) {
        job->state = BPSR_JOB_ASSEMBLING;
        start_clock(job);
    }
    if (job->state == BPSR_JOB_ASSEMBLING)
        begin_if_complete(job);
    else if (bpsr_sched_job_has_generation(job))
        tell_of_newcomers(job);
    BPSR_EACH_NODE (node, &job->gone)
        free(node);
    bpsr_list_init(&job->gone);
    if (job->state == BPSR_JOB_ENDED)
        destroy(job);
}

void bpsr_sched_job_review_soon(struct bpsr_sched_job *job) {
    bpsr_task_schedule(job->sched->core, &job->review, review);
}
