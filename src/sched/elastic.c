/* When a generation ends, and when the next may begin. */
#include "sched/elastic.h"

#include "sched/epochs.h"
#include "sched/jobs.h"

/* ---- Ending a generation ---- */

static void end_generation(struct bpsr_sched *sched, const char *cause) {
    struct bpsr_fault fault;
    bpsr_fail(&fault, BPSR_ERR_REGROUP, "the job is regrouping, because %s", cause);
    bpsr_sched_fail(sched, &fault);
}

/* Between the jobs of a scheduler that persists, there is none to fail. */
static bool forget_idle_server(struct bpsr_node *node, const struct bpsr_fault *fault) {
    struct bpsr_sched *sched = node->sched;
    if (!sched->lobby.persists || !node->admitted || sched->phase != BPSR_SCHED_ASSEMBLING ||
        sched->assembly.worker_total > 0)
        return false;
    bpsr_log(sched->log, BPSR_LOG_WARNING, "%s is gone, between jobs", bpsr_node_name(node).text);
    bpsr_assembly_remove_server(&sched->assembly, &node->applicant);
    node->left = true;
    bpsr_node_dismiss(node, fault);
    return true;
}

void bpsr_elastic_lose(struct bpsr_node *node, const struct bpsr_fault *fault) {
    struct bpsr_sched *sched = node->sched;
    if (bpsr_spares_forget(node, fault) || forget_idle_server(node, fault))
        return;
    if (sched->lobby.min_size == 0) {
        bpsr_sched_fail(sched, fault);
        return;
    }
    if (node->guest.waits) {
        bpsr_lobby_dismiss(node, fault);
        return;
    }
    if (node->linked)
        bpsr_node_dismiss(node, fault);
    if (sched->phase == BPSR_SCHED_ENDING)
        return;
    /* Ranks that give up after a timeout would leave the job to those that are stuck. */
    if (sched->world_fault.status == BPSR_ERR_TIMEOUT)
        bpsr_sched_fail(sched, &sched->world_fault);
    else
        end_generation(sched, fault->text);
}

/* A link that breaks time after time would make the job regroup for ever, so the younger of its
 * ends has to go. */
void bpsr_elastic_part(struct bpsr_node *one, struct bpsr_node *other,
                       const struct bpsr_fault *fault) {
    struct bpsr_sched *sched = one->sched;
    struct bpsr_lineage *lineage = &sched->lobby.lineage;
    if (sched->lobby.min_size == 0 || lineage->is_stuck) {
        bpsr_elastic_lose(one->applicant.number > other->applicant.number ? one : other, fault);
        return;
    }
    lineage->was_parted = true;
    end_generation(sched, fault->text);
}

bool bpsr_elastic_hold(struct bpsr_node *node) {
    if (!bpsr_is_regrouping(node->sched) || !bpsr_node_is_worker(node))
        return false;
    if (node->left) {
        bpsr_node_release(node);
        return true;
    }
    node->guest.is_held = true;
    bpsr_link_send_fault(&node->link, (struct bpsr_frame){.kind = BPSR_FRAME_ABORT},
                         &node->sched->fault);
    return true;
}

static void dismiss_laggards(struct bpsr_timer *timer) {
    struct bpsr_sched *sched = BPSR_CONTAINER(timer, struct bpsr_sched, lobby.deadline);
    BPSR_LIST_EACH (each, &sched->nodes) {
        struct bpsr_node *node = BPSR_CONTAINER(each, struct bpsr_node, in_sched);
        if (!node->guest.is_held || !bpsr_node_is_open(node))
            continue;
        struct bpsr_fault fault;
        bpsr_fail(&fault, BPSR_ERR_TIMEOUT,
                  "%s didn't regroup within %g s (the scheduler's BPSR_OP_TIMEOUT), so the job "
                  "goes on without it",
                  bpsr_node_name(node).text, bpsr_seconds(sched->settings->op_timeout_ns));
        bpsr_log(sched->log, BPSR_LOG_WARNING, "%s", fault.text);
        bpsr_node_dismiss(node, &fault);
    }
}

static void await_survivors(struct bpsr_sched *sched) {
    struct bpsr_lobby *lobby = &sched->lobby;
    bpsr_log(sched->log, lobby->lineage.makes_way ? BPSR_LOG_NOTICE : BPSR_LOG_WARNING, "%s",
             sched->fault.text);
    lobby->lineage.cause = sched->fault;
    lobby->lineage.has_leavers = sched->ranks_left > 0;
    bpsr_timer_start(sched->core, &lobby->deadline, sched->settings->op_timeout_ns,
                     dismiss_laggards);
}

void bpsr_elastic_job_ends(struct bpsr_sched *sched) {
    static const struct bpsr_fault too_late = {
        .status = BPSR_ERR_LEFT, .text = "the job ended before this worker was admitted to it"};
    struct bpsr_lobby *lobby = &sched->lobby;
    if (bpsr_is_regrouping(sched)) {
        await_survivors(sched);
        return;
    }
    BPSR_LIST_EACH (each, &lobby->guests) {
        struct bpsr_node *guest = bpsr_guest_at(each);
        if (!bpsr_guest_is_for(guest, lobby->elastic_job))
            continue;
        if (lobby->persists && guest->guest.is_early && guest->guest.ticket.generation == 0)
            continue;
        if (sched->fault.status != 0 || bpsr_node_is_worker(guest)) {
            bpsr_lobby_dismiss(guest, sched->fault.status != 0 ? &sched->fault : &too_late);
        } else {
            bpsr_lobby_call(guest);
            bpsr_node_release(guest);
        }
    }
    lobby->lineage = (struct bpsr_lineage){0};
    bpsr_timer_stop(sched->core, &lobby->deadline);
}

/* ---- Arrivals ---- */

/* The link by which a survivor belongs to the last generation, or NULL. */
static struct bpsr_node *find_place(const struct bpsr_node *guest) {
    const struct bpsr_sched *sched = guest->sched;
    const struct bpsr_ticket *ticket = &guest->guest.ticket;
    if (guest->guest.job != sched->lobby.elastic_job ||
        ticket->generation != sched->lobby.lineage.seal.number || sched->seats == NULL ||
        ticket->rank >= sched->assembly.worker_total)
        return NULL;
    struct bpsr_node *place = bpsr_node_at(sched, ticket->rank);
    const struct bpsr_join *before = &place->applicant.join, *now = &guest->applicant.join;
    bool is_same = before->process == now->process && bpsr_id_equal(before->host, now->host);
    return is_same && bpsr_node_is_open(place) && !place->left ? place : NULL;
}

void bpsr_elastic_receive(struct bpsr_node *guest) {
    struct bpsr_sched *sched = guest->sched;
    bpsr_link_send(&guest->link, &(struct bpsr_frame){.kind = BPSR_FRAME_ELASTIC}, NULL);
    if (!bpsr_node_is_worker(guest))
        return;
    if (guest->guest.ticket.generation == 0) {
        bpsr_log(sched->log, BPSR_LOG_INFO, "%s wants to join", bpsr_node_name(guest).text);
        bpsr_muster_note(guest);
        return;
    }
    struct bpsr_node *place = find_place(guest);
    if (place == NULL) {
        bpsr_lobby_dismiss(guest,
                           &(struct bpsr_fault){.status = BPSR_ERR_PEER,
                                                .text = "this rank has lost its place in the job; "
                                                        "see the scheduler's log, and restart it"});
        return;
    }
    if (sched->phase != BPSR_SCHED_ENDING) {
        char cause[sizeof(struct bpsr_node_name) + 64];
        snprintf(cause, sizeof cause, "%s asked for that", bpsr_node_name(place).text);
        sched->lobby.lineage.makes_way = sched->lobby.lineage.newcomers_told > 0;
        end_generation(sched, sched->lobby.lineage.makes_way ? "workers want to join" : cause);
    }
    guest->guest.is_ready = true;
    bpsr_node_release(place);
}

/* ---- Beginning the next ---- */

static bool is_still_held(const void *context, uint32_t rank) {
    return bpsr_node_is_open(bpsr_node_at(context, rank));
}

static void append_shortfall(char *out, size_t capacity, uint32_t wanted, uint32_t present,
                             const char *noun) {
    if (present < wanted)
        bpsr_text_append(out, capacity, "%s%u of %u %s%s", out[0] != '\0' ? " and " : "",
                         wanted - present, wanted, noun, bpsr_plural(wanted));
}

/* Only the first generation waits for more than the minimum. */
static bool wants_all(const struct bpsr_lobby *lobby) {
    return lobby->lineage.seal.number == 0 && !lobby->lineage.is_overdue;
}

static void describe_missing(const struct bpsr_lobby *lobby, const struct bpsr_turnout *turnout,
                             bool all, char *out, size_t capacity) {
    uint32_t ranks = turnout->survivors + turnout->newcomers;
    out[0] = '\0';
    if (all && turnout->full_size > lobby->min_size) {
        append_shortfall(out, capacity, turnout->full_size, ranks, "rank");
    } else if (all && turnout->full_machines > turnout->machines) {
        append_shortfall(out, capacity, turnout->full_machines, turnout->machines,
                         "worker machine");
    } else if (all && ranks == 0) {
        bpsr_text_append(out, capacity, "all the workers");
    } else if (ranks < lobby->min_size) {
        append_shortfall(out, capacity, lobby->min_size, ranks, "rank");
        bpsr_text_append(out, capacity, " (BPSR_MIN_SIZE)");
    }
    uint32_t servers = all ? turnout->full_servers : 0;
    append_shortfall(out, capacity, servers > 0 ? servers : ranks > 0 && !turnout->can_sum,
                     turnout->servers, "server");
}

void bpsr_elastic_describe_missing(const struct bpsr_sched *sched, const struct bpsr_sched_job *job,
                                   bool all, char *out, size_t capacity) {
    struct bpsr_turnout turnout = bpsr_muster_count(sched, job);
    describe_missing(&sched->lobby, &turnout, all, out, capacity);
}

void bpsr_elastic_describe_awaited(const struct bpsr_sched *sched, char *out, size_t capacity) {
    out[0] = '\0';
    if (bpsr_is_regrouping(sched)) {
        bpsr_text_append_set(out, capacity, "rank", sched->assembly.worker_total, is_still_held,
                             sched);
        bpsr_text_append(out, capacity, " to regroup");
    } else {
        bpsr_elastic_describe_missing(sched, sched->lobby.elastic_job, wants_all(&sched->lobby),
                                      out, capacity);
        if (out[0] == '\0')
            snprintf(out, capacity, "its servers to come back");
    }
}

void bpsr_elastic_remind(struct bpsr_sched *sched) {
    struct bpsr_fault notice = {
        .status = BPSR_ERR_TIMEOUT,
        .text = "still waiting to be admitted, which takes the job's next commit "
                "(bpsr_admit) and all of this machine's ranks"};
    if (bpsr_timer_running(&sched->lobby.deadline)) {
        char awaited[384];
        bpsr_elastic_describe_awaited(sched, awaited, sizeof awaited);
        bpsr_fail(&notice, BPSR_ERR_TIMEOUT, "the job is still waiting for %s", awaited);
        bpsr_log(sched->log, BPSR_LOG_WARNING, "%s", notice.text);
    }
    BPSR_LIST_EACH (each, &sched->lobby.guests) {
        struct bpsr_node *guest = bpsr_guest_at(each);
        if (bpsr_node_is_worker(guest) && bpsr_guest_is_for(guest, sched->lobby.elastic_job))
            bpsr_link_send_fault(&guest->link, (struct bpsr_frame){.kind = BPSR_FRAME_WAITING},
                                 &notice);
    }
}

static void tell_of_newcomers(struct bpsr_sched *sched, uint32_t count) {
    if (count == sched->lobby.lineage.newcomers_told)
        return;
    sched->lobby.lineage.newcomers_told = count;
    for (uint32_t rank = 0; rank < sched->assembly.worker_total; rank++)
        bpsr_link_send(&bpsr_node_at(sched, rank)->link,
                       &(struct bpsr_frame){.kind = BPSR_FRAME_ELASTIC, .value = count}, NULL);
}

static void time_is_up(struct bpsr_timer *timer) {
    struct bpsr_sched *sched = BPSR_CONTAINER(timer, struct bpsr_sched, lobby.deadline);
    sched->lobby.lineage.is_overdue = true;
    bpsr_lobby_review_soon(sched);
}

/* Fills fault if no wait would bring the job back. */
static int check_lineage(const struct bpsr_lobby *lobby, const struct bpsr_turnout *turnout,
                         struct bpsr_fault *fault) {
    const struct bpsr_lineage *lineage = &lobby->lineage;
    if (lineage->seal.number == 0)
        return 0;
    if (turnout->survivors == 0)
        return bpsr_fail(fault, BPSR_ERR_PEER, "no rank came back when told that %s",
                         lineage->cause.text);
    if (turnout->step == BPSR_NO_STEP && lineage->seal.step != BPSR_NO_STEP)
        return bpsr_fail(fault, BPSR_ERR_PEER,
                         "every rank that held the job's state was lost before the newcomers had "
                         "it; restart the job from a checkpoint");
    if (lineage->has_leavers && turnout->survivors + turnout->newcomers < lobby->min_size)
        return bpsr_fail(fault, BPSR_ERR_LEFT,
                         "ranks have shut down, leaving fewer than %u (BPSR_MIN_SIZE); one that is "
                         "to be replaced should call bpsr_drop_out",
                         lobby->min_size);
    return 0;
}

static void await_quorum(struct bpsr_sched *sched, const struct bpsr_turnout *turnout) {
    struct bpsr_lobby *lobby = &sched->lobby;
    struct bpsr_fault fault;
    char missing[384];
    describe_missing(lobby, turnout, wants_all(lobby), missing, sizeof missing);
    if (check_lineage(lobby, turnout, &fault) != 0) {
        bpsr_sched_fail(sched, &fault);
    } else if (missing[0] == '\0') {
        bpsr_timer_stop(sched->core, &lobby->deadline);
        bpsr_timer_stop(sched->core, &lobby->server_grace);
        bpsr_muster(sched);
    } else if (lobby->lineage.is_overdue) {
        bpsr_fail(&fault, BPSR_ERR_TIMEOUT,
                  "the job didn't %s within %g s (BPSR_JOIN_TIMEOUT): it was still waiting for %s",
                  lobby->lineage.seal.number > 0 ? "regroup" : "assemble",
                  bpsr_seconds(sched->settings->join_timeout_ns), missing);
        bpsr_jobs_append_turned_away(sched, &fault);
        bpsr_sched_fail(sched, &fault);
    } else if (!bpsr_timer_running(&lobby->deadline) || lobby->deadline.fire != time_is_up) {
        bpsr_timer_start(sched->core, &lobby->deadline, sched->settings->join_timeout_ns,
                         time_is_up);
    }
}

void bpsr_elastic_review(struct bpsr_sched *sched) {
    const struct bpsr_lobby *lobby = &sched->lobby;
    if (sched->phase == BPSR_SCHED_ENDING)
        return;
    struct bpsr_turnout turnout = bpsr_muster_count(sched, lobby->elastic_job);
    if (sched->phase != BPSR_SCHED_ASSEMBLING)
        tell_of_newcomers(sched, turnout.newcomers);
    else if (!bpsr_lobby_awaits_servers(lobby, turnout.servers))
        await_quorum(sched, &turnout);
}
