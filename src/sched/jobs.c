#include "sched/jobs.h"

#include "sched/elastic.h"

#define TURN_REMINDER_PERIOD_NS (60 * BPSR_SECOND)

static struct bpsr_sched_job *job_at(const struct bpsr_list *in_lobby) {
    return BPSR_CONTAINER(in_lobby, struct bpsr_sched_job, in_lobby);
}

static bool is_elastic(const struct bpsr_sched *sched) {
    return sched->lobby.min_size > 0;
}

/* ---- Names ---- */

/* The master knows all its addresses, of which the others may each know a different one. */
static void learn_name(struct bpsr_job_name *name, const struct bpsr_job_name *workers) {
    if (bpsr_master_is_here(&workers->master))
        *name = *workers;
}

static int check_id(const struct bpsr_node *node, struct bpsr_fault *fault) {
    const struct bpsr_name_part *ours = &node->sched->own_id;
    const struct bpsr_name_part *theirs = &node->applicant.join.name.id;
    if (bpsr_id_equal(ours->hash, theirs->hash) ||
        (bpsr_node_is_worker(node) && !bpsr_name_part_is_set(ours)))
        return 0;
    return bpsr_fail(fault, BPSR_ERR_CONFIG,
                     "the scheduler is another job's: its BPSR_JOB_ID is \"%s\" and this node's is "
                     "\"%s\"; check the address, and set that alike on both",
                     ours->text, theirs->text);
}

static int check_only_job(struct bpsr_node *worker, struct bpsr_fault *fault) {
    struct bpsr_sched *sched = worker->sched;
    const struct bpsr_job_name *name = &worker->applicant.join.name;
    if (!sched->has_job)
        sched->name = *name;
    sched->has_job = true;
    if (bpsr_job_names_match(&sched->name, name, false)) {
        learn_name(&sched->name, name);
        return 0;
    }
    sched->turned_away = bpsr_job_label(name);
    return bpsr_fail(fault, BPSR_ERR_CONFIG,
                     "the scheduler serves %s, but this worker belongs to %s; if they are one job, "
                     "set those variables alike everywhere, and if not, give each its own port",
                     bpsr_job_label(&sched->name).text, sched->turned_away.text);
}

static int check_name(struct bpsr_node *node, struct bpsr_fault *fault) {
    struct bpsr_job_name *name = &node->applicant.join.name;
    if (check_id(node, fault) != 0)
        return fault->status;
    if (!bpsr_node_is_worker(node))
        return 0;
    /* No launcher spans a job whose workers come and go. */
    if (is_elastic(node->sched))
        *name = (struct bpsr_job_name){.id = name->id, .nonce = name->nonce};
    if (!node->sched->lobby.persists)
        return check_only_job(node, fault);
    if (!bpsr_job_name_is_empty(name))
        return 0;
    return bpsr_fail(
        fault, BPSR_ERR_CONFIG,
        "the scheduler serves many jobs, and this worker's has no name; set "
        "BPSR_JOB_ID to the same text on all its workers, and to another for each job");
}

bool bpsr_jobs_turn_away(struct bpsr_node *node) {
    struct bpsr_sched *sched = node->sched;
    struct bpsr_fault fault;
    if (check_name(node, &fault) == 0)
        return false;
    bpsr_log(sched->log, BPSR_LOG_WARNING, "turned a node away (%s): %s", node->applicant.origin,
             fault.text);
    bpsr_node_refuse(node, &fault);
    return true;
}

void bpsr_jobs_append_turned_away(const struct bpsr_sched *sched, struct bpsr_fault *fault) {
    if (sched->turned_away.text[0] != '\0')
        bpsr_text_append(fault->text, sizeof fault->text,
                         "; this is %s, and a worker of %s was turned away",
                         bpsr_job_label(&sched->name).text, sched->turned_away.text);
    bpsr_listener_append_refusals(&sched->listener, fault);
}

/* ---- What a job waits for ---- */

static uint32_t count_workers(const struct bpsr_sched_job *job) {
    uint32_t count = 0;
    BPSR_LIST_EACH (each, &job->sched->lobby.guests) {
        count += bpsr_guest_at(each)->guest.job == job;
    }
    return count;
}

/* Servers hang up after a job, and take a moment to come back. */
static bool is_busy(const struct bpsr_sched *sched) {
    uint32_t servers =
        is_elastic(sched) ? bpsr_muster_count(sched, NULL).servers : sched->assembly.server_total;
    return sched->has_job || sched->phase != BPSR_SCHED_ASSEMBLING ||
           bpsr_lobby_awaits_servers(&sched->lobby, servers);
}

/* Leaves out empty if only its turn is missing. A busy scheduler's servers are taken to do. */
static void describe_missing(const struct bpsr_sched_job *job, char *out, size_t capacity) {
    const struct bpsr_sched *sched = job->sched;
    out[0] = '\0';
    if (is_elastic(sched)) {
        if (!is_busy(sched))
            bpsr_elastic_describe_missing(sched, job, !job->is_overdue, out, capacity);
        return;
    }
    bpsr_assembly_describe_missing_with(
        &job->assembly, is_busy(sched) ? BPSR_MAX_SERVERS : sched->assembly.server_total, out,
        capacity);
}

static bool lacks_nobody(const struct bpsr_sched_job *job) {
    char missing[2];
    describe_missing(job, missing, sizeof missing);
    return missing[0] == '\0';
}

/* Two halves of one job under two names would wait for each other, so each is shown the other. */
static void append_missing(const struct bpsr_sched_job *job, struct bpsr_fault *fault) {
    char missing[192];
    describe_missing(job, missing, sizeof missing);
    bpsr_text_append(fault->text, sizeof fault->text, "waiting for %s of %s", missing,
                     bpsr_job_label(&job->name).text);
    BPSR_LIST_EACH (each, &job->sched->lobby.jobs) {
        if (job_at(each) != job && !lacks_nobody(job_at(each))) {
            bpsr_text_append(fault->text, sizeof fault->text, "; %s is incomplete too",
                             bpsr_job_label(&job_at(each)->name).text);
            break;
        }
    }
}

static void tell(struct bpsr_sched_job *job, uint32_t index, const struct bpsr_fault *notice) {
    struct bpsr_sched *sched = job->sched;
    job->reminded_ns = sched->core->now_ns;
    bpsr_log(sched->log, BPSR_LOG_WARNING, "%s", notice->text);
    BPSR_LIST_EACH (each, &sched->lobby.guests) {
        if (bpsr_guest_at(each)->guest.job == job)
            bpsr_link_send_fault(&bpsr_guest_at(each)->link,
                                 (struct bpsr_frame){.kind = BPSR_FRAME_WAITING, .index = index},
                                 notice);
    }
}

static void tell_to_wait(struct bpsr_sched_job *job) {
    struct bpsr_fault notice;
    job->knows_it_waits = true;
    bpsr_fail(&notice, BPSR_ERR_TIMEOUT, "%s waits its turn, as the scheduler is serving %s",
              bpsr_job_label(&job->name).text, bpsr_job_label(&job->sched->name).text);
    tell(job, BPSR_WAITING_ITS_TURN, &notice);
}

void bpsr_jobs_remind(struct bpsr_sched *sched) {
    BPSR_LIST_EACH (each, &sched->lobby.jobs) {
        struct bpsr_sched_job *job = job_at(each);
        struct bpsr_fault notice = {.status = BPSR_ERR_TIMEOUT, .text = "the job is still "};
        if (job == sched->lobby.elastic_job)
            continue;
        if (!lacks_nobody(job)) {
            append_missing(job, &notice);
            tell(job, 0, &notice);
        } else if (sched->has_job &&
                   sched->core->now_ns - job->reminded_ns >= TURN_REMINDER_PERIOD_NS) {
            tell_to_wait(job);
        }
    }
}

/* ---- Failing before its turn ---- */

static void forget(struct bpsr_sched_job *job) {
    BPSR_LIST_EACH (each, &job->sched->nodes) {
        struct bpsr_guest *guest = &BPSR_CONTAINER(each, struct bpsr_node, in_sched)->guest;
        if (guest->job == job)
            guest->job = NULL;
    }
    bpsr_timer_stop(job->sched->core, &job->deadline);
    bpsr_list_remove(&job->in_lobby);
    free(job);
}

static void dismiss_workers(struct bpsr_sched_job *job, const struct bpsr_fault *fault) {
    BPSR_LIST_EACH (each, &job->sched->lobby.guests) {
        if (bpsr_guest_at(each)->guest.job == job)
            bpsr_lobby_dismiss(bpsr_guest_at(each), fault);
    }
}

static void fail(struct bpsr_sched_job *job, const struct bpsr_fault *fault) {
    bpsr_log(job->sched->log, BPSR_LOG_ERROR, "%s failed before its turn: %s",
             bpsr_job_label(&job->name).text, fault->text);
    dismiss_workers(job, fault);
    forget(job);
}

static void fail_unassembled(struct bpsr_sched_job *job, struct bpsr_fault *fault) {
    bpsr_text_append(fault->text, sizeof fault->text, ": it was still ");
    append_missing(job, fault);
    bpsr_listener_append_refusals(&job->sched->listener, fault);
    fail(job, fault);
}

static void start_deadline(struct bpsr_sched_job *job);

static void deadline_passed(struct bpsr_timer *timer) {
    struct bpsr_sched_job *job = BPSR_CONTAINER(timer, struct bpsr_sched_job, deadline);
    struct bpsr_sched *sched = job->sched;
    job->is_overdue = !is_busy(sched);
    if (lacks_nobody(job)) {
        start_deadline(job);
        bpsr_lobby_review_soon(sched);
        return;
    }
    struct bpsr_fault fault;
    bpsr_fail(&fault, BPSR_ERR_TIMEOUT, "the job didn't assemble within %g s (BPSR_JOIN_TIMEOUT)",
              bpsr_seconds(sched->settings->join_timeout_ns));
    fail_unassembled(job, &fault);
}

static void start_deadline(struct bpsr_sched_job *job) {
    bpsr_timer_start(job->sched->core, &job->deadline, job->sched->settings->join_timeout_ns,
                     deadline_passed);
}

void bpsr_jobs_hear_fault(struct bpsr_node *guest, struct bpsr_fault *fault) {
    struct bpsr_sched_job *job = guest->guest.job;
    if (fault->status != BPSR_ERR_TIMEOUT) {
        bpsr_lobby_dismiss(guest, fault);
        bpsr_fail(fault, BPSR_ERR_PEER, "%s failed: %s", bpsr_node_name(guest).text, fault->text);
        fail(job, fault);
    } else if (lacks_nobody(job)) {
        bpsr_fail(fault, BPSR_ERR_TIMEOUT,
                  "the job had all its workers, but BPSR_JOIN_TIMEOUT passed while the scheduler "
                  "was still serving another job; raise that, or unset it to wait for %s to end",
                  bpsr_job_label(&guest->sched->name).text);
        fail(job, fault);
    } else {
        fail_unassembled(job, fault);
    }
}

void bpsr_jobs_lose(struct bpsr_node *guest) {
    struct bpsr_fault fault;
    bpsr_fail(&fault, BPSR_ERR_PEER, "%s was lost: %s; %s", bpsr_node_name(guest).text,
              guest->link.fault.text, bpsr_remedy_for_loss(guest->sched));
    fail(guest->guest.job, &fault);
}

/* ---- Arrivals ---- */

/* A plain job that has all its workers is closed: the same name then means its next run. */
static bool takes(const struct bpsr_sched_job *job, const struct bpsr_job_name *name) {
    return bpsr_job_names_match(&job->name, name, true) &&
           (is_elastic(job->sched) || !bpsr_assembly_has_all_workers(&job->assembly));
}

static struct bpsr_sched_job *find_or_open(struct bpsr_sched *sched,
                                           const struct bpsr_job_name *name) {
    BPSR_LIST_EACH (each, &sched->lobby.jobs) {
        if (takes(job_at(each), name))
            return job_at(each);
    }
    struct bpsr_sched_job *job = calloc(1, sizeof *job);
    if (job == NULL)
        return NULL;
    job->sched = sched;
    job->name = *name;
    bpsr_assembly_init(&job->assembly, &sched->lobby.terms);
    bpsr_list_append(&sched->lobby.jobs, &job->in_lobby);
    start_deadline(job);
    return job;
}

static int add_worker(struct bpsr_sched_job *job, struct bpsr_node *guest,
                      struct bpsr_fault *fault) {
    guest->guest.job = job;
    return is_elastic(job->sched) ? 0
                                  : bpsr_assembly_admit(&job->assembly, &guest->applicant, fault);
}

/* Workers that knew their master by different addresses turn out to be one job when it comes. */
static int absorb_namesakes(struct bpsr_sched_job *job, struct bpsr_fault *fault) {
    struct bpsr_lobby *lobby = &job->sched->lobby;
    int status = 0;
    BPSR_LIST_EACH (each, &lobby->jobs) {
        struct bpsr_sched_job *other = job_at(each);
        if (other == job || !takes(other, &job->name) || !takes(job, &other->name))
            continue;
        BPSR_LIST_EACH (waiting, &lobby->guests) {
            struct bpsr_node *guest = bpsr_guest_at(waiting);
            if (guest->guest.job != other)
                continue;
            guest->guest.job = job;
            status = status != 0 ? status : add_worker(job, guest, fault);
        }
        forget(other);
    }
    return status;
}

void bpsr_jobs_enter(struct bpsr_node *guest) {
    const struct bpsr_job_name *name = &guest->applicant.join.name;
    struct bpsr_sched_job *job = find_or_open(guest->sched, name);
    struct bpsr_fault fault = {.status = BPSR_ERR_RESOURCE,
                               .text = "the scheduler ran out of memory"};
    if (job == NULL) {
        bpsr_lobby_dismiss(guest, &fault);
        return;
    }
    bpsr_log(guest->sched->log, BPSR_LOG_INFO, "%s came for %s", bpsr_node_name(guest).text,
             bpsr_job_label(name).text);
    learn_name(&job->name, name);
    if (add_worker(job, guest, &fault) != 0 || absorb_namesakes(job, &fault) != 0)
        fail(job, &fault);
}

/* ---- Turns ---- */

static void begin_turn(struct bpsr_sched_job *job) {
    struct bpsr_sched *sched = job->sched;
    sched->name = job->name;
    bpsr_lobby_review_soon(sched); /* For those that it has overtaken. */
    bpsr_log(sched->log, BPSR_LOG_NOTICE, "serving %s", bpsr_job_label(&job->name).text);
    if (is_elastic(sched)) {
        sched->lobby.elastic_job = job;
        bpsr_muster(sched);
        /* The muster may have dismissed a worker instead. */
        sched->has_job = sched->lobby.lineage.seal.number > 0;
        sched->lobby.elastic_job = sched->has_job ? job : NULL;
        return;
    }
    sched->has_job = true;
    bpsr_sched_start_clock(sched);
    BPSR_LIST_EACH (each, &sched->lobby.guests) {
        struct bpsr_node *guest = bpsr_guest_at(each);
        if (guest->guest.job == job && sched->phase == BPSR_SCHED_ASSEMBLING) {
            bpsr_lobby_call(guest);
            bpsr_sched_admit(guest);
        }
    }
    dismiss_workers(job, &sched->fault); /* If a server's settings have failed it on the way. */
    forget(job);
}

void bpsr_jobs_review(struct bpsr_sched *sched) {
    BPSR_LIST_EACH (each, &sched->lobby.jobs) {
        struct bpsr_sched_job *job = job_at(each);
        if (job == sched->lobby.elastic_job)
            continue;
        if (is_elastic(sched) && count_workers(job) == 0)
            forget(job);
        else if (!is_busy(sched) && lacks_nobody(job))
            begin_turn(job);
        else if (sched->has_job && !job->knows_it_waits && lacks_nobody(job))
            tell_to_wait(job);
    }
}

void bpsr_jobs_end_turn(struct bpsr_sched *sched) {
    struct bpsr_sched_job *job = sched->lobby.elastic_job;
    sched->has_job = false;
    sched->lobby.elastic_job = NULL;
    /* Only now can they tell whether their servers are there. */
    BPSR_LIST_EACH (each, &sched->lobby.jobs) {
        if (job_at(each)->knows_it_waits)
            start_deadline(job_at(each));
    }
    if (job == NULL)
        return;
    /* Those who came early for its next run. */
    job->is_overdue = job->knows_it_waits = false;
    bpsr_list_remove(&job->in_lobby);
    bpsr_list_append(&sched->lobby.jobs, &job->in_lobby);
    start_deadline(job);
}

void bpsr_jobs_list(const struct bpsr_sched *sched, struct bpsr_overview *overview) {
    if (sched->has_job)
        overview->job = (struct bpsr_listed_job){.id = sched->name.id.hash,
                                                 .workers = sched->assembly.worker_total,
                                                 .name = bpsr_job_name_text(&sched->name)};
    if (!sched->lobby.persists)
        return;
    BPSR_LIST_EACH (each, &sched->lobby.jobs) {
        const struct bpsr_sched_job *job = job_at(each);
        if (job == sched->lobby.elastic_job || overview->waiting_count++ >= BPSR_MOST_REPORTED)
            continue;
        struct bpsr_listed_job *listed = &overview->waiting[overview->waiting_count - 1];
        *listed = (struct bpsr_listed_job){.id = job->name.id.hash,
                                           .workers = count_workers(job),
                                           .name = bpsr_job_name_text(&job->name)};
        describe_missing(job, listed->awaited, sizeof listed->awaited);
    }
}
