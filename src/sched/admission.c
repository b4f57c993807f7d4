/* The one way into the pool and its jobs. */
#include "sched/job.h"

/* ---- What turns a node away ---- */

bool bpsr_admission_knows_id(const struct bpsr_peer *peer) {
    const struct bpsr_name_part *ours = &peer->sched->own.name.id;
    return bpsr_id_equal(ours->hash, peer->application.name.id.hash) ||
           (peer->application.role == BPSR_ROLE_WORKER && !bpsr_name_part_is_set(ours));
}

static int check_id(const struct bpsr_peer *peer, struct bpsr_fault *fault) {
    const struct bpsr_name_part *ours = &peer->sched->own.name.id,
                                *theirs = &peer->application.name.id;
    if (bpsr_admission_knows_id(peer))
        return 0;
    return bpsr_fail_because(
        fault, BPSR_CAUSE_REFUSED,
        "the scheduler is another job's: its BPSR_JOB_ID is \"%s\" and this node's is \"%s\"; "
        "check the address, and set that alike on both",
        ours->text, theirs->text);
}

static uint32_t min_size_of(const struct bpsr_peer *worker) {
    const struct bpsr_sched *sched = worker->sched;
    return sched->persists && worker->ticket.min_size > 0 ? worker->ticket.min_size
                                                          : sched->min_size;
}

static int check_minimum(const struct bpsr_peer *peer, struct bpsr_fault *fault) {
    uint32_t ours = peer->sched->min_size, theirs = peer->ticket.min_size;
    if (theirs == 0 || theirs == ours || peer->sched->persists)
        return 0;
    if (ours > 0)
        return bpsr_fail(fault, BPSR_ERR_CONFIG,
                         "BPSR_MIN_SIZE is %u on a worker (%s) but %u on the scheduler; set it to "
                         "%u on the worker",
                         theirs, peer->origin, ours, ours);
    return bpsr_fail(fault, BPSR_ERR_CONFIG,
                     "BPSR_MIN_SIZE is %u on a worker (%s) but unset on the scheduler; start "
                     "bpsr-sched with --min-size %u, or unset it on the worker",
                     theirs, peer->origin, theirs);
}

static int refuse_as_complete(const struct bpsr_sched_job *job, const char *remedy,
                              struct bpsr_fault *fault) {
    uint32_t servers = job->sched->server_count;
    return bpsr_fail(fault, BPSR_ERR_CONFIG,
                     "the job at this address is already complete, with %u rank%s and %u server%s; "
                     "%s",
                     job->size, bpsr_plural(job->size), servers, bpsr_plural(servers), remedy);
}

/* ---- Which job a worker belongs to ---- */

static struct bpsr_sched_job *only_job(const struct bpsr_sched *sched) {
    return BPSR_CONTAINER(sched->jobs.next, struct bpsr_sched_job, in_sched);
}

/* A plain job that has all its workers is closed: the same name then means its next run. */
static bool takes(const struct bpsr_sched_job *job, const struct bpsr_job_name *name,
                  struct bpsr_id team) {
    bool is_open = bpsr_sched_job_is_elastic(job) ? job->state != BPSR_JOB_ENDED
                                                  : job->state == BPSR_JOB_ASSEMBLING &&
                                                        !bpsr_assembly_is_complete(&job->assembly);
    return is_open && bpsr_id_equal(job->team, team) &&
           bpsr_job_names_match(&job->name, name, true);
}

/* No launcher spans a job whose workers come and go. */
static void name_job(struct bpsr_peer *worker) {
    struct bpsr_job_name *name = &worker->application.name;
    if (min_size_of(worker) > 0)
        *name = (struct bpsr_job_name){.id = name->id, .nonce = name->nonce};
}

struct bpsr_sched_job *bpsr_admission_find_job(struct bpsr_peer *worker, uint32_t *min_size) {
    name_job(worker);
    *min_size = min_size_of(worker);
    if (!worker->sched->persists)
        return only_job(worker->sched);
    BPSR_EACH_JOB (job, worker->sched) {
        if (takes(job, &worker->application.name, worker->team))
            return job;
    }
    return NULL;
}

static struct bpsr_sched_job *find_job(struct bpsr_peer *worker, struct bpsr_fault *fault) {
    const struct bpsr_job_name *name = &worker->application.name;
    uint32_t min_size;
    struct bpsr_sched_job *job = bpsr_admission_find_job(worker, &min_size);
    if (bpsr_job_name_is_empty(name)) {
        bpsr_fail(fault, BPSR_ERR_CONFIG,
                  "the scheduler serves many jobs, and this worker's has no name; set BPSR_JOB_ID "
                  "to the same text on all its workers, and to another for each job");
        return NULL;
    }
    if (job != NULL && job->min_size != min_size) {
        bpsr_fail(fault, BPSR_ERR_CONFIG,
                  "BPSR_MIN_SIZE is %u for %s but %u on this worker, where 0 means unset; give all "
                  "its workers the same",
                  job->min_size, bpsr_job_label(name).text, min_size);
        return NULL;
    }
    *fault = bpsr_sched_no_memory;
    return job != NULL ? job : bpsr_sched_job_open(worker->sched, name, worker->team, min_size);
}

static struct bpsr_sched_job *find_only_job(struct bpsr_peer *worker, struct bpsr_fault *fault) {
    struct bpsr_sched *sched = worker->sched;
    struct bpsr_sched_job *job = only_job(sched);
    const struct bpsr_job_name *name = &worker->application.name;
    name_job(worker);
    if (!sched->embedded && job->seal.number == 0 && bpsr_list_empty(&job->workers))
        job->name = *name;
    if (bpsr_job_names_match(&job->name, name, false))
        return job;
    sched->turned_away = bpsr_job_label(name);
    bpsr_fail(fault, BPSR_ERR_CONFIG,
              "the scheduler serves %s, but this worker belongs to %s; if they are one job, set "
              "those variables alike everywhere, and if not, give each its own port",
              bpsr_sched_job_label(job).text, sched->turned_away.text);
    return NULL;
}

/* The master knows all its addresses, of which the others may each know a different one. So jobs
 * that seemed apart may turn out to be one, and their workers are admitted again. */
static void learn_name(struct bpsr_sched_job *job, const struct bpsr_job_name *name) {
    if (!bpsr_master_is_here(&name->master))
        return;
    job->name = *name;
    BPSR_EACH_JOB (other, job->sched) {
        if (other == job || !takes(other, &job->name, job->team) ||
            !takes(job, &other->name, other->team))
            continue;
        BPSR_EACH_NODE (worker, &other->workers)
            worker->is_early = true;
        bpsr_sched_job_end(other, NULL);
    }
}

/* ---- Workers of an elastic job ---- */

/* A rank admitted ahead of its machine's others would get one of their local ranks, and with it
 * their device. */
void bpsr_admission_pass(struct bpsr_node *worker) {
    int32_t present = 1;
    BPSR_LIST_EACH_OF (struct bpsr_node, on_machine, other, &worker->on_machine)
        present += other->state != BPSR_NODE_CHECKING && bpsr_peer_is_open(other->peer);
    bool is_complete = present >= worker->applicant.application.local_size;
    bpsr_node_move(worker, is_complete ? BPSR_NODE_READY : BPSR_NODE_WAITING);
    BPSR_LIST_EACH_OF (struct bpsr_node, on_machine, other, &worker->on_machine) {
        if (is_complete && other->state == BPSR_NODE_WAITING)
            bpsr_node_move(other, BPSR_NODE_READY);
    }
}

/* The node by which a survivor belongs to the last generation, or NULL. */
static struct bpsr_node *find_place(const struct bpsr_sched_job *job,
                                    const struct bpsr_peer *survivor) {
    const struct bpsr_ticket *ticket = &survivor->ticket;
    if (ticket->generation != job->seal.number || ticket->rank >= job->size ||
        job->state == BPSR_JOB_RESUMING)
        return NULL;
    struct bpsr_node *place = job->ranks[ticket->rank];
    if (place == NULL || !bpsr_peer_is_open(place->peer) || place->state == BPSR_NODE_LEFT)
        return NULL;
    const struct bpsr_application *before = &place->applicant.application,
                                  *now = &survivor->application;
    return before->process == now->process && bpsr_id_equal(before->host, now->host) ? place : NULL;
}

/* place stays held until its link closes, by when its rank has given up its port. */
static void take_place(struct bpsr_node *survivor, struct bpsr_node *place) {
    struct bpsr_fault cause;
    if (survivor->job->newcomers_told > 0)
        bpsr_fail(&cause, BPSR_ERR_REGROUP, "workers want to join");
    else
        bpsr_fail(&cause, BPSR_ERR_PEER, "%s asked for that", bpsr_node_name(place).text);
    survivor->first_generation = place->first_generation;
    bpsr_node_move(survivor, BPSR_NODE_READY);
    bpsr_sched_job_regroup(survivor->job, &cause);
    bpsr_peer_dismiss(place->peer, NULL);
}

/* It would make the next sum of gradients a mismatch on every rank. */
static int check_compression(const struct bpsr_sched_job *job,
                             const struct bpsr_application *application, struct bpsr_fault *fault) {
    if (application->compression == job->compression)
        return 0;
    return bpsr_fail(fault, BPSR_ERR_CONFIG,
                     "this worker's BPSR_COMPRESSION or BYTEPS_MIN_COMPRESS_BYTES differs from the "
                     "job's; give it the same");
}

/* Its launcher's counts only say what the first generation waits for. */
static int check_elastic(struct bpsr_sched_job *job, struct bpsr_node *worker,
                         struct bpsr_fault *fault) {
    struct bpsr_application *application = &worker->applicant.application, stated = *application;
    application->size = application->machine_count = application->server_count = BPSR_UNSET;
    if (worker->ticket.generation > 0)
        return find_place(job, worker->peer) != NULL
                   ? 0
                   : bpsr_fail(fault, BPSR_ERR_PEER,
                               "this rank has lost its place in the job; see the scheduler's log, "
                               "and restart it");
    if (job->worker_count > BPSR_MAX_RANKS)
        return bpsr_fail(fault, BPSR_ERR_CONFIG, "the job has no room for a rank");
    if (bpsr_sched_job_agree(job, &job->assembly.terms, application, worker->applicant.origin,
                             fault) != 0)
        return fault->status;
    if (job->seal.number > 0)
        return check_compression(job, application, fault);
    job->expected.size = (int32_t)bpsr_max(job->expected.size, stated.size);
    job->expected.servers = (int32_t)bpsr_max(job->expected.servers, stated.server_count);
    if (stated.size == BPSR_UNSET)
        job->expected.machines = (int32_t)bpsr_max(job->expected.machines, stated.machine_count);
    return 0;
}

static void enter_elastic(struct bpsr_node *worker) {
    struct bpsr_sched_job *job = worker->job;
    if (worker->ticket.generation > 0) {
        take_place(worker, find_place(job, worker->peer));
    } else if (bpsr_sched_job_has_generation(job)) {
        job->sched->listener.expects_few = false;
        worker->is_early = job->counts[BPSR_NODE_LEFT] > 0;
        bpsr_node_move(worker, BPSR_NODE_CHECKING);
        bpsr_checks_begin(worker);
    } else {
        bpsr_admission_pass(worker);
    }
}

/* ---- Admitting ---- */

static void welcome(struct bpsr_peer *peer, const char *role, const char *place, bool is_elastic) {
    const struct bpsr_sched *sched = peer->sched;
    bpsr_link_send_fault(&peer->link,
                         (struct bpsr_frame){.kind = BPSR_FRAME_WAITING,
                                             .slot = sched->id,
                                             .value = sched->listener.is_public},
                         &(struct bpsr_fault){.status = BPSR_ERR_TIMEOUT});
    if (is_elastic)
        bpsr_link_send(&peer->link, &(struct bpsr_frame){.kind = BPSR_FRAME_ELASTIC}, NULL);
    bpsr_log(sched->log, BPSR_LOG_INFO, "a %s (%s) joined %s", role, peer->origin, place);
}

static int admit_worker(struct bpsr_peer *peer, struct bpsr_fault *fault) {
    struct bpsr_sched *sched = peer->sched;
    struct bpsr_application *application = &peer->application;
    *fault = bpsr_sched_no_memory;
    struct bpsr_sched_job *job = (sched->persists ? find_job : find_only_job)(peer, fault);
    if (job == NULL)
        return fault->status;
    bool is_elastic = bpsr_sched_job_is_elastic(job);
    if (!is_elastic && job->state != BPSR_JOB_ASSEMBLING)
        return refuse_as_complete(
            job, "check DMLC_NUM_WORKER and DMLC_NUM_SERVER, or give another job its own port",
            fault);
    if (job->seal.number == 0 && bpsr_list_empty(&job->workers))
        bpsr_sched_job_reset_terms(job);
    struct bpsr_node *worker = bpsr_node_new(job, peer);
    if (worker == NULL)
        return (*fault = bpsr_sched_no_memory).status;
    if (is_elastic && check_elastic(job, worker, fault) != 0) {
        bpsr_node_move(worker, BPSR_NODE_GONE);
        return fault->status;
    }
    peer->state = BPSR_PEER_WORKER;
    welcome(peer, "worker", bpsr_job_label(&application->name).text, is_elastic);
    if (is_elastic) {
        enter_elastic(worker);
        return 0;
    }
    /* A plain job can't do without any of its workers, so it can't just turn one away. */
    bpsr_node_move(worker, BPSR_NODE_READY);
    if (bpsr_assembly_admit(&job->assembly, &worker->applicant, fault) != 0)
        bpsr_sched_job_end(job, fault);
    else
        learn_name(job, &application->name);
    return 0;
}

static int admit_server(struct bpsr_peer *peer, struct bpsr_fault *fault) {
    struct bpsr_sched *sched = peer->sched;
    struct bpsr_sched_job *strict = bpsr_sched_strict_job(sched);
    if (!bpsr_id_equal(peer->team, sched->credentials->team))
        return bpsr_fail_because(fault, BPSR_CAUSE_REFUSED,
                                 "a server sees every team's tensors, so it needs the pool's own "
                                 "token, not a team's");
    if (sched->embedded && strict == NULL)
        return refuse_as_complete(
            only_job(sched), "only a job that meets at a bpsr-sched takes in servers later", fault);
    if (sched->server_count == BPSR_MAX_SERVERS)
        return bpsr_fail(fault, BPSR_ERR_CONFIG, "a scheduler takes at most %d servers",
                         BPSR_MAX_SERVERS);
    peer->state = BPSR_PEER_SERVER;
    sched->server_count++;
    bpsr_list_append(&sched->servers, &peer->in_role);
    welcome(peer, "server", "the pool", sched->min_size > 0);
    bpsr_resuming_note_server(peer);
    if (strict != NULL) {
        struct bpsr_terms terms = strict->assembly.terms;
        if (bpsr_terms_agree(&terms, &peer->application, peer->origin, fault) != 0)
            bpsr_sched_job_end(strict, fault);
    }
    BPSR_EACH_JOB (job, sched) {
        if (job->seal.number > 0 && job->state != BPSR_JOB_ENDED && job->state != BPSR_JOB_RESUMING)
            bpsr_servers_offer(job, peer);
        bpsr_sched_job_review_soon(job);
    }
    return 0;
}

/* Where counts bind no job, a server's mean nothing, and the scheduler's are defaults. */
static void use_counts_as_defaults(struct bpsr_application *application,
                                   const struct bpsr_application *own) {
    if (application->role != BPSR_ROLE_WORKER) {
        application->machine_count = application->server_count = BPSR_UNSET;
        return;
    }
    if (application->machine_count == BPSR_UNSET && application->size == BPSR_UNSET)
        application->machine_count = own->machine_count;
    if (application->server_count == BPSR_UNSET)
        application->server_count = own->server_count;
}

void bpsr_sched_admit(struct bpsr_peer *peer) {
    struct bpsr_sched *sched = peer->sched;
    struct bpsr_fault fault;
    /* One that comes as the only job is ending probably wants the next, and will dial again. */
    if (!sched->persists && sched->min_size == 0 && only_job(sched)->has_leavers) {
        bpsr_link_close(&peer->link);
        return;
    }
    if (bpsr_sched_strict_job(sched) == NULL)
        use_counts_as_defaults(&peer->application, &sched->own);
    if (check_id(peer, &fault) == 0 && check_minimum(peer, &fault) == 0 &&
        (peer->application.role == BPSR_ROLE_WORKER ? admit_worker : admit_server)(peer, &fault) ==
            0)
        return;
    bpsr_log(sched->log, BPSR_LOG_WARNING, "turned a node away (%s): %s", peer->origin, fault.text);
    bpsr_peer_dismiss(peer, &fault);
    if (fault.status == BPSR_ERR_RESOURCE && bpsr_sched_strict_job(sched) != NULL)
        bpsr_sched_fail(sched, &fault);
}
