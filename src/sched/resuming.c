/* Takes over the jobs of an earlier scheduler. Each rank brings the job's roster and its last
 * placement, and each server the names of its tenants. Once all are here, the newest placement is
 * sent again, and whatever was under way is done again. */
#include "sched/job.h"

/* For servers, when the ranks are all here and wait for one that they have lost. */
#define HURRIED_NS (200 * BPSR_MILLISECOND)

/* What a rank says of its job. */
struct account {
    struct bpsr_standing standing;
    struct bpsr_progress progress;
    struct bpsr_roster roster;
    struct bpsr_placement placement;
};

static struct bpsr_sched_job *find_job(const struct bpsr_sched *sched, struct bpsr_id id) {
    BPSR_EACH_JOB (job, sched) {
        if (job->state != BPSR_JOB_ENDED && job->seal.number > 0 &&
            bpsr_id_equal(job->placer.roster.job, id))
            return job;
    }
    return NULL;
}

/* ---- Servers ---- */

static struct bpsr_orphan *find_orphan(const struct bpsr_peer *server, struct bpsr_id job) {
    for (uint32_t i = 0; i < server->orphan_count; i++) {
        if (bpsr_id_equal(server->orphans[i].standing.job, job))
            return &server->orphans[i];
    }
    return NULL;
}

static void settle_orphan(struct bpsr_peer *server, struct bpsr_orphan *orphan,
                          enum bpsr_frame_kind kind) {
    bpsr_link_send(&server->link, &(struct bpsr_frame){.kind = kind, .slot = orphan->standing.job},
                   NULL);
    *orphan = server->orphans[--server->orphan_count];
}

/* The servers know whose job it is. */
static bool is_another_teams(const struct bpsr_peer *worker, struct bpsr_id job) {
    BPSR_EACH_PEER (server, &worker->sched->servers) {
        const struct bpsr_orphan *orphan = find_orphan(server, job);
        if (orphan != NULL && !bpsr_id_equal(orphan->standing.team, worker->team))
            return true;
    }
    return false;
}

static bool is_placed(const struct bpsr_sched_job *job, uint32_t node) {
    const struct bpsr_placement *placement = &job->resuming.placement;
    for (uint32_t i = 0; i < placement->share_count; i++) {
        if (placement->shares[i].node == node)
            return node >= job->size;
    }
    return false;
}

static bool has_its_servers(const struct bpsr_sched_job *job) {
    const struct bpsr_placement *placement = &job->resuming.placement;
    int32_t missing = 0;
    for (uint32_t i = 0; i < placement->share_count; i++)
        missing += placement->shares[i].node >= job->size;
    BPSR_EACH_PEER (server, &job->sched->servers) {
        const struct bpsr_orphan *orphan = find_orphan(server, job->placer.roster.job);
        missing -= orphan != NULL && is_placed(job, orphan->standing.node);
    }
    return missing <= 0;
}

static void seat_servers(struct bpsr_sched_job *job, struct bpsr_seat **seats) {
    BPSR_EACH_PEER (server, &job->sched->servers) {
        struct bpsr_orphan *orphan = find_orphan(server, job->placer.roster.job);
        if (orphan == NULL)
            continue;
        uint32_t number = orphan->standing.node;
        struct bpsr_node *node =
            is_placed(job, number) && seats[number] == NULL && bpsr_peer_is_open(server)
                ? bpsr_node_new(job, server)
                : NULL;
        settle_orphan(server, orphan, node != NULL ? BPSR_FRAME_RESUMED : BPSR_FRAME_END);
        if (node != NULL)
            seats[number] = bpsr_servers_seat(node);
    }
}

/* Those that came, or asked to drain, meanwhile. */
static void meet_other_servers(struct bpsr_sched_job *job) {
    BPSR_EACH_PEER (server, &job->sched->servers) {
        struct bpsr_node *place = NULL;
        BPSR_EACH_PLACE (node, server)
            place = node->job == job ? node : place;
        if (!bpsr_sched_job_has_generation(job))
            return;
        if (place == NULL)
            bpsr_servers_offer(job, server);
        else if (server->state == BPSR_PEER_RETIRING && place->state == BPSR_NODE_SEATED)
            bpsr_placer_drain(&place->seat);
    }
}

/* ---- Going on ---- */

static void seat_rank(struct bpsr_sched_job *job, struct bpsr_node *node, uint32_t rank) {
    node->seat = (struct bpsr_seat){.application = &node->applicant.application,
                                    .origin = node->applicant.origin,
                                    .number = rank,
                                    .service.lane_count = 1};
    node->first_generation = job->seal.number;
    job->ranks[rank] = node;
    bpsr_node_move(node, BPSR_NODE_SEATED);
}

/* These are false without the memory. */
static bool seat_absent_rank(struct bpsr_sched_job *job, uint32_t rank) {
    const struct bpsr_roster *roster = &job->placer.roster;
    struct bpsr_node *node =
        bpsr_node_new_absent(job, roster->host_names[roster->machine_of[rank]].text);
    if (node != NULL)
        seat_rank(job, node, rank);
    return node != NULL;
}

static bool seat_absent_ranks(struct bpsr_sched_job *job, struct bpsr_seat **seats) {
    for (uint32_t rank = 0; rank < job->size; rank++) {
        if (job->ranks[rank] == NULL && !seat_absent_rank(job, rank))
            return false;
        seats[rank] = &job->ranks[rank]->seat;
    }
    return true;
}

static void account_for_absent(struct bpsr_node *rank) {
    struct bpsr_sched_job *job = rank->job;
    if (bpsr_rank_set_has(&job->resuming.leavers, rank->seat.number) && !rank->seat.serves) {
        BPSR_EACH_NODE (other, &job->workers) {
            if (bpsr_node_is_seated(other))
                bpsr_node_send(
                    other,
                    (struct bpsr_frame){.kind = BPSR_FRAME_ABANDONED, .value = rank->seat.number},
                    NULL);
        }
        bpsr_placer_note_gone(&rank->seat);
        bpsr_generation_note_leaver(rank, false);
        return;
    }
    struct bpsr_fault fault;
    bpsr_fail(&fault, BPSR_ERR_PEER, "%s was lost: it didn't come to the restarted scheduler; %s",
              bpsr_node_name(rank).text, bpsr_remedy_for_loss(job->min_size));
    fault.culprit = bpsr_node_id(rank);
    bpsr_verdict_lose(rank, &fault);
}

static void note_losses(struct bpsr_sched_job *job, struct bpsr_seat *const *seats) {
    const struct bpsr_placement *placement = &job->resuming.placement;
    bpsr_sched_job_note_loss(job, BPSR_LOSS_OF_SCHEDULER, "its scheduler was restarted");
    for (const struct bpsr_share *share = placement->shares;
         share < placement->shares + placement->share_count; share++) {
        char text[sizeof job->losses.latest->text];
        bpsr_text_format(
            text, sizeof text, "server %u (%s) was lost: it didn't come to the restarted scheduler",
            share->node - job->size, bpsr_endpoint_text(&share->service.endpoint).text);
        if (seats[share->node] == NULL)
            bpsr_sched_job_note_loss(job, BPSR_LOSS_OF_SERVER, text);
    }
}

bool bpsr_resuming_have_all_left(struct bpsr_sched_job *job) {
    BPSR_EACH_PEER (server, &job->sched->servers) {
        const struct bpsr_orphan *orphan = find_orphan(server, job->placer.roster.job);
        if (orphan != NULL)
            bpsr_rank_set_merge(&job->resuming.leavers, &orphan->leavers);
    }
    for (uint32_t rank = 0; rank < job->size; rank++) {
        if (!bpsr_rank_set_has(&job->resuming.leavers, rank))
            return false;
    }
    return true;
}

static bool has_stayer(const struct bpsr_sched_job *job) {
    for (uint32_t rank = 0; rank < job->size; rank++) {
        if (job->ranks[rank] != NULL && !bpsr_rank_set_has(&job->resuming.leavers, rank))
            return true;
    }
    return false;
}

static void go_on(struct bpsr_timer *timer) {
    struct bpsr_sched_job *job = BPSR_CONTAINER(timer, struct bpsr_sched_job, deadline);
    struct bpsr_sched *sched = job->sched;
    /* Ranks that know the job to be over don't come, and may be the only ones to know. */
    if (bpsr_resuming_have_all_left(job) ||
        (!has_stayer(job) && job->counts[BPSR_NODE_SEATED] < (int32_t)job->size)) {
        bpsr_sched_job_end(job, NULL);
        return;
    }
    struct bpsr_seat **seats = calloc(job->size + BPSR_MAX_SERVERS, sizeof(struct bpsr_seat *));
    if (seats == NULL || !seat_absent_ranks(job, seats)) {
        free(seats);
        bpsr_sched_job_end(job, &bpsr_sched_no_memory);
        return;
    }
    seat_servers(job, seats);
    note_losses(job, seats);
    for (uint32_t rank = 0; rank < job->size; rank++)
        bpsr_node_send(job->ranks[rank],
                       (struct bpsr_frame){.kind = BPSR_FRAME_RESUMED, .slot = sched->id}, NULL);
    job->state = BPSR_JOB_RUNNING;
    job->placer.must_restore = job->resuming.lacks_restoring;
    bpsr_reactor_note_run(sched->core->reactor, job->placer.roster.job);
    bpsr_placer_resume(&job->placer, seats, &job->resuming.placement, job->resuming.epoch);
    free(seats);
    for (uint32_t rank = 0; rank < job->size; rank++) {
        struct bpsr_node *node = job->ranks[rank];
        if (node != NULL && node->peer == NULL && job->state == BPSR_JOB_RUNNING)
            account_for_absent(node);
        else if (node != NULL && node->peer == NULL)
            bpsr_node_dismiss(node, NULL);
    }
    meet_other_servers(job);
    bpsr_sched_job_review_soon(job);
}

static void review(struct bpsr_sched_job *job) {
    bool has_its_ranks = job->counts[BPSR_NODE_SEATED] == (int32_t)job->size;
    if (bpsr_resuming_have_all_left(job) || (has_its_ranks && has_its_servers(job)))
        bpsr_timer_start(job->sched->core, &job->deadline, 0, go_on);
    else if (has_its_ranks && job->resuming.has_lost_lanes)
        bpsr_timer_start(job->sched->core, &job->deadline, HURRIED_NS, go_on);
}

/* ---- Workers ---- */

static bool read_account(struct account *account, struct bpsr_codec *body) {
    const struct bpsr_roster *roster = &account->roster;
    bpsr_code_standing(body, &account->standing);
    bpsr_code_progress(body, &account->progress);
    bpsr_code_roster(body, &account->roster);
    bpsr_code_placement(body, &account->placement);
    if (body->bad || roster->node >= roster->size || roster->node != account->standing.node ||
        !bpsr_id_equal(roster->job, account->standing.job) ||
        bpsr_id_equal(roster->job, (struct bpsr_id){0}) ||
        bpsr_id_equal(roster->job, BPSR_CHECK_JOB))
        return false;
    uint8_t is_listed[BPSR_MAX_RANKS + BPSR_MAX_SERVERS] = {0};
    for (uint32_t i = 0; i < account->placement.share_count; i++) {
        const struct bpsr_share *share = &account->placement.shares[i];
        if (share->node >= roster->size + BPSR_MAX_SERVERS || is_listed[share->node]++ ||
            (share->machine >= roster->machine_count &&
             (share->machine != BPSR_NO_MACHINE || share->node < roster->size)))
            return false;
    }
    return true;
}

/* Newcomers to an elastic job may have come before its ranks. */
static struct bpsr_sched_job *begin_resuming(struct bpsr_peer *worker, struct account *account,
                                             const char **obstacle) {
    struct bpsr_sched *sched = worker->sched;
    const struct bpsr_roster *theirs = &account->roster;
    uint32_t min_size;
    struct bpsr_sched_job *job = bpsr_admission_find_job(worker, &min_size);
    bool is_elastic = account->progress.seal.number > 0;
    *obstacle = "its job is elastic and the scheduler's are not, or the other way round";
    if (is_elastic != (min_size > 0))
        return NULL;
    if (sched->persists && (job == NULL || !is_elastic))
        job = bpsr_sched_job_open(sched, &worker->application.name, worker->team, min_size);
    *obstacle = "another job has taken its place";
    if (job == NULL || job->seal.number > 0 || job->state != BPSR_JOB_ASSEMBLING ||
        (!is_elastic && !bpsr_list_empty(&job->workers)))
        return NULL;
    bpsr_generation_prepare_placer(job);
    struct bpsr_roster *roster = &job->placer.roster;
    *roster = *theirs;
    roster->team = job->team;
    roster->machine_of = malloc(theirs->size * sizeof *roster->machine_of);
    roster->host_names = malloc(theirs->machine_count * sizeof *roster->host_names);
    job->ranks = calloc(theirs->size, sizeof(struct bpsr_node *));
    if (roster->machine_of == NULL || roster->host_names == NULL || job->ranks == NULL) {
        bpsr_sched_job_end(job, &bpsr_sched_no_memory);
        return NULL;
    }
    memcpy(roster->machine_of, theirs->machine_of, theirs->size * sizeof *roster->machine_of);
    memcpy(roster->host_names, theirs->host_names,
           theirs->machine_count * sizeof *roster->host_names);
    job->state = BPSR_JOB_RESUMING;
    job->name = worker->application.name;
    job->size = theirs->size;
    job->seal = is_elastic ? account->progress.seal : (struct bpsr_seal){BPSR_NO_STEP, 1, 0, 0};
    job->compression = worker->application.compression;
    memset(&job->expected, 0, sizeof job->expected);
    bpsr_timer_stop(sched->core, &job->reminder);
    /* By then, all have noticed the loss of the last. */
    bpsr_timer_start(sched->core, &job->deadline, sched->settings->peer_timeout_ns * 3 / 2, go_on);
    return job;
}

static void enter(struct bpsr_sched_job *job, struct bpsr_peer *worker, struct account *account) {
    struct bpsr_resuming *resuming = &job->resuming;
    struct bpsr_application *application = &worker->application;
    struct bpsr_fault ignored;
    application->size = application->machine_count = application->server_count = BPSR_UNSET;
    worker->ticket = (struct bpsr_ticket){.step = BPSR_NO_STEP};
    struct bpsr_node *node = bpsr_node_new(job, worker);
    if (node == NULL) {
        bpsr_link_close(&worker->link);
        return;
    }
    worker->state = BPSR_PEER_WORKER;
    bpsr_terms_agree(&job->assembly.terms, application, worker->origin, &ignored);
    seat_rank(job, node, account->roster.node);
    node->seat.service.lane_count = account->progress.cores;
    resuming->lacks_restoring |= account->progress.lacks_restoring != 0;
    if (account->progress.has_left)
        bpsr_rank_set_add(&resuming->leavers, account->roster.node);
    resuming->has_lost_lanes |= account->progress.has_lost_lanes != 0;
    if (account->progress.epoch > resuming->epoch) {
        struct bpsr_placement older = resuming->placement;
        resuming->epoch = account->progress.epoch;
        resuming->placement = account->placement;
        account->placement = older;
    }
    review(job);
}

/* One that is only hung up on goes on without a scheduler, and tries again. This scheduler may be
 * the one that it lost, and have given it up. A plain job needs all of its ranks, so it may be
 * resumed all the same; of an elastic one, a part would train alone. */
static void take_worker(struct bpsr_peer *worker, struct account *account) {
    static const struct bpsr_fault too_late = {
        .status = BPSR_ERR_PEER,
        .text = "this rank was cut off for too long, and has lost its place in the job; see the "
                "scheduler's log, and restart it"};
    struct bpsr_sched *sched = worker->sched;
    struct bpsr_sched_job *job = find_job(sched, account->standing.job);
    const char *obstacle = "the scheduler is another job's";
    uint32_t rank = account->roster.node;
    bool is_given_up = job != NULL ? job->state != BPSR_JOB_RESUMING
                                   : bpsr_id_equal(account->standing.scheduler, sched->id);
    if (job != NULL &&
        (!bpsr_id_equal(job->team, worker->team) || job->size != account->roster.size)) {
        job = NULL;
    } else if (is_given_up && account->progress.seal.number > 0) {
        bpsr_peer_dismiss(worker, &too_late);
        return;
    } else if (is_given_up && job != NULL) {
        obstacle = "the scheduler has yet to notice that it lost this rank";
        job = NULL;
    } else if (job == NULL && !sched->embedded && bpsr_admission_knows_id(worker) &&
               !is_another_teams(worker, account->standing.job)) {
        job = begin_resuming(worker, account, &obstacle);
    }
    if (job == NULL) {
        bpsr_listener_count_drop(&sched->listener, BPSR_ERR_CONFIG, worker->address, obstacle);
        bpsr_link_finish(&worker->link, BPSR_SECOND);
        return;
    }
    if (job->ranks[rank] != NULL)
        bpsr_node_dismiss(job->ranks[rank], &too_late);
    enter(job, worker, account);
}

bool bpsr_resuming_take_worker(struct bpsr_peer *worker, struct bpsr_codec *body) {
    struct account account = {0};
    bool is_good = read_account(&account, body);
    if (is_good)
        take_worker(worker, &account);
    free(account.roster.machine_of);
    free(account.placement.shares);
    return is_good;
}

/* ---- The others' frames ---- */

bool bpsr_resuming_read_orphans(struct bpsr_peer *server, uint32_t count, struct bpsr_codec *body) {
    if (!bpsr_id_equal(server->team, server->sched->credentials->team))
        return true; /* It will be refused. */
    if (count > body->capacity / (3 * sizeof(struct bpsr_id)) ||
        (server->orphans = calloc(count, sizeof *server->orphans)) == NULL)
        return false;
    server->sched->follows_another = true;
    for (; server->orphan_count < count; server->orphan_count++)
        bpsr_code_standing(body, &server->orphans[server->orphan_count].standing);
    return !body->bad;
}

void bpsr_resuming_note_leaver(struct bpsr_node *rank) {
    struct bpsr_sched_job *job = rank->job;
    bpsr_rank_set_add(&job->resuming.leavers, rank->seat.number);
    bpsr_node_dismiss(rank, NULL);
    seat_absent_rank(job, rank->seat.number);
    review(job);
}

void bpsr_resuming_forget_orphan(struct bpsr_peer *server, struct bpsr_id job) {
    struct bpsr_orphan *orphan = find_orphan(server, job);
    if (orphan == NULL)
        return;
    *orphan = server->orphans[--server->orphan_count];
    if (server->state == BPSR_PEER_RETIRING)
        bpsr_servers_retire(server);
}

void bpsr_resuming_note_server(struct bpsr_peer *server) {
    static const struct bpsr_fault not_its_own = {
        .status = BPSR_ERR_CONFIG, .text = "it has the identity of another team's job"};
    const struct bpsr_sched *sched = server->sched;
    for (uint32_t i = server->orphan_count; i-- > 0;) {
        struct bpsr_orphan *orphan = &server->orphans[i];
        struct bpsr_sched_job *job = find_job(sched, orphan->standing.job);
        if (job != NULL && !bpsr_id_equal(job->team, orphan->standing.team))
            bpsr_sched_job_end(job, &not_its_own);
        else if (job != NULL && job->state == BPSR_JOB_RESUMING)
            review(job);
        else if (job != NULL || bpsr_id_equal(orphan->standing.scheduler, sched->id))
            settle_orphan(server, orphan, BPSR_FRAME_END);
    }
}

bool bpsr_resuming_hear(struct bpsr_peer *peer, const struct bpsr_frame *frame,
                        struct bpsr_codec *body) {
    struct bpsr_orphan *orphan = find_orphan(peer, frame->slot);
    struct bpsr_rank_set leavers = {0};
    BPSR_CODE(body, leavers);
    if (orphan != NULL)
        bpsr_rank_set_merge(&orphan->leavers, &leavers);
    BPSR_EACH_PLACE (node, peer) {
        if (peer->state == BPSR_PEER_WORKER)
            bpsr_rank_set_merge(&node->job->resuming.leavers, &leavers);
    }
    struct bpsr_sched_job *job = find_job(peer->sched, frame->slot);
    if (job != NULL && job->state == BPSR_JOB_RESUMING && bpsr_resuming_have_all_left(job))
        review(job);
    return !body->bad;
}
