/* The pool's connections: from accepting one to losing it. */
#include "sched/job.h"

#include "net/resumption.h"
#include "reactor/random.h"

enum {
    LARGEST_FIRST_BODY_BYTES = 4096
};

const struct bpsr_fault bpsr_sched_no_memory = {.status = BPSR_ERR_RESOURCE,
                                                .cause = BPSR_CAUSE_NO_MEMORY,
                                                .culprit.kind = BPSR_NODE_SCHEDULER,
                                                .text = "the scheduler ran out of memory"};

struct bpsr_sched_job *bpsr_sched_strict_job(const struct bpsr_sched *sched) {
    if (sched->persists || sched->min_size > 0 || sched->is_ending)
        return NULL;
    struct bpsr_sched_job *job = BPSR_CONTAINER(sched->jobs.next, struct bpsr_sched_job, in_sched);
    return job->state == BPSR_JOB_ASSEMBLING ? job : NULL;
}

static void fail_if_strict(struct bpsr_sched *sched, const struct bpsr_fault *fault) {
    if (bpsr_sched_strict_job(sched) != NULL)
        bpsr_sched_fail(sched, fault);
}

/* ---- Ending ---- */

void bpsr_sched_begin_ending(struct bpsr_sched *sched) {
    sched->is_ending = true;
    if (bpsr_list_empty(&sched->peers))
        bpsr_listener_close(&sched->listener);
}

void bpsr_sched_finish_if_closed(struct bpsr_sched *sched) {
    if (sched->is_ending)
        bpsr_sched_begin_ending(sched);
    if (sched->listener_closed && bpsr_list_empty(&sched->peers) && bpsr_list_empty(&sched->jobs))
        sched->finished(sched);
}

void bpsr_sched_fail(struct bpsr_sched *sched, const struct bpsr_fault *fault) {
    if (sched->is_ending)
        return;
    sched->fault = *fault;
    BPSR_EACH_JOB (job, sched)
        bpsr_sched_job_end(job, fault);
    bpsr_sched_begin_ending(sched);
}

/* ---- Frames ---- */

static bool on_application(struct bpsr_peer *peer, const struct bpsr_frame *frame,
                           struct bpsr_codec *body) {
    bpsr_code_application(body, &peer->application);
    bool is_worker = peer->application.role == BPSR_ROLE_WORKER, has_ticket = frame->value != 0;
    peer->persists = !is_worker && frame->index != 0;
    peer->ticket.step = BPSR_NO_STEP;
    if (has_ticket)
        bpsr_code_ticket(body, &peer->ticket);
    if (body->bad || (has_ticket && !is_worker))
        return false;
    snprintf(peer->origin, sizeof peer->origin, "%s, %s, pid %d", peer->application.host_name,
             peer->address, peer->application.process);
    if (is_worker && frame->lane > 0)
        return bpsr_resuming_take_worker(peer, body);
    if (frame->lane > 0 && !bpsr_resuming_read_orphans(peer, frame->lane, body))
        return false;
    bpsr_sched_admit(peer);
    return true;
}

/* The whole server has failed, and not just one of its tenants. */
static void on_server_fault(struct bpsr_peer *server, struct bpsr_fault *fault) {
    struct bpsr_sched_job *strict = bpsr_sched_strict_job(server->sched);
    if (strict != NULL && fault->status == BPSR_ERR_TIMEOUT) {
        bpsr_sched_job_give_up(strict, fault);
        return;
    }
    server->persists = false;
    BPSR_EACH_PLACE (node, server)
        bpsr_verdict_confess(node, *fault, true);
    bpsr_fault_reword(fault, "a server (%s) failed: %s", server->origin, fault->text);
    if (!server->sched->follows_another)
        fail_if_strict(server->sched, fault);
    bpsr_peer_dismiss(server, fault);
}

/* A job's own ranks can put a tenant out of step, which must not cost other jobs the server. */
static bool on_tenant_frame(struct bpsr_node *node, const struct bpsr_frame *frame,
                            struct bpsr_codec *body) {
    struct bpsr_fault fault;
    if (bpsr_generation_frame(node, frame, body))
        return true;
    if (!node->peer->persists)
        return false;
    bpsr_fail_because(&fault, BPSR_CAUSE_PROTOCOL, "%s is out of step, with a frame of kind %u",
                      bpsr_node_name(node).text, frame->kind);
    bpsr_verdict_lose(node, &fault);
    return true;
}

static bool on_server_frame(struct bpsr_peer *server, const struct bpsr_frame *frame,
                            struct bpsr_codec *body) {
    BPSR_EACH_PLACE (node, server) {
        if (bpsr_node_is_seated(node) && bpsr_id_equal(frame->slot, node->job->placer.roster.job))
            return on_tenant_frame(node, frame, body);
    }
    if (frame->kind == BPSR_FRAME_ORPHAN_ENDED)
        bpsr_resuming_forget_orphan(server, frame->slot);
    if (!bpsr_id_equal(frame->slot, (struct bpsr_id){0}))
        return true; /* It was on its way when its tenant ended. */
    if (frame->kind == BPSR_FRAME_RETIRE && server->state == BPSR_PEER_SERVER) {
        bpsr_servers_retire(server);
        return true;
    }
    struct bpsr_fault fault;
    bpsr_code_fault(body, &fault);
    if (frame->kind != BPSR_FRAME_FAULT || frame->value != BPSR_NO_NODE || body->bad)
        return false;
    on_server_fault(server, &fault);
    return true;
}

static bool on_worker_frame(struct bpsr_node *worker, const struct bpsr_frame *frame,
                            struct bpsr_codec *body) {
    if (frame->kind == BPSR_FRAME_LISTENING || frame->kind == BPSR_FRAME_DIALED)
        return bpsr_checks_frame(worker, frame, body);
    if (worker->job->state == BPSR_JOB_RESUMING && bpsr_node_is_seated(worker)) {
        if (frame->kind == BPSR_FRAME_LEAVE)
            bpsr_resuming_note_leaver(worker);
        return true;
    }
    if (bpsr_node_is_seated(worker))
        return bpsr_generation_frame(worker, frame, body);
    if (frame->kind == BPSR_FRAME_LEAVE && worker->state == BPSR_NODE_HELD) {
        worker->job->has_leavers = true;
        bpsr_node_dismiss(worker, NULL);
        return true;
    }
    /* What else a held rank sends was on its way when the generation ended. */
    if (frame->kind != BPSR_FRAME_FAULT || frame->value != BPSR_NO_NODE)
        return worker->state == BPSR_NODE_HELD;
    struct bpsr_fault fault;
    bpsr_code_fault(body, &fault);
    if (!body->bad)
        bpsr_verdict_confess(worker, fault, frame->index != 0);
    return !body->bad;
}

static bool act_on(struct bpsr_peer *peer, const struct bpsr_frame *frame,
                   struct bpsr_codec *body) {
    if (frame->kind == BPSR_FRAME_LEAVERS && peer->state != BPSR_PEER_NEW)
        return bpsr_resuming_hear(peer, frame, body);
    switch (peer->state) {
    case BPSR_PEER_NEW:
        bpsr_timer_stop(peer->sched->core, &peer->deadline);
        if (frame->kind == BPSR_FRAME_SURVEY)
            return bpsr_observers_admit(peer, body);
        return frame->kind == BPSR_FRAME_APPLY && on_application(peer, frame, body);
    case BPSR_PEER_WORKER:
        return on_worker_frame(BPSR_CONTAINER(peer->nodes.next, struct bpsr_node, in_peer), frame,
                               body);
    case BPSR_PEER_OBSERVER:
        return false;
    default:
        return on_server_frame(peer, frame, body);
    }
}

/* Only a job that runs already has much to say before it is admitted. */
static void *place(struct bpsr_link *link, const struct bpsr_frame *frame) {
    const struct bpsr_peer *peer = BPSR_CONTAINER(link, struct bpsr_peer, link);
    if ((peer->state == BPSR_PEER_NEW || peer->state == BPSR_PEER_OBSERVER) &&
        frame->length > LARGEST_FIRST_BODY_BYTES &&
        (frame->kind != BPSR_FRAME_APPLY || frame->lane == 0))
        bpsr_link_reject(link, frame);
    return NULL;
}

static void on_frame(struct bpsr_link *link, const struct bpsr_frame *frame, const void *body) {
    struct bpsr_codec codec = bpsr_reader(body, frame->length);
    if (!act_on(BPSR_CONTAINER(link, struct bpsr_peer, link), frame, &codec))
        bpsr_link_reject(link, frame);
}

/* ---- Losses ---- */

static struct bpsr_fault explain_loss(const struct bpsr_peer *peer, const char *name,
                                      struct bpsr_node_id culprit, const char *remedy) {
    struct bpsr_fault fault = peer->link.fault;
    if (fault.status == BPSR_ERR_RESOURCE)
        return bpsr_sched_no_memory;
    fault.status = fault.status != 0 ? fault.status : BPSR_ERR_PEER;
    fault.culprit = culprit;
    bpsr_fault_reword(&fault, "%s was lost: %s; %s", name, fault.text, remedy);
    bpsr_core_mention_stall(peer->sched->core, &fault);
    return fault;
}

static void lose_idle_server(const struct bpsr_peer *server) {
    char name[sizeof server->origin + 16];
    snprintf(name, sizeof name, "a server (%s)", server->origin);
    struct bpsr_fault fault =
        explain_loss(server, name, (struct bpsr_node_id){0}, bpsr_remedy_for_loss(0));
    if (!server->sched->follows_another)
        fail_if_strict(server->sched, &fault);
    if (!server->sched->is_ending)
        bpsr_log(server->sched->log, BPSR_LOG_WARNING, "%s is gone, and no job needed it", name);
}

static void on_closed(struct bpsr_link *link) {
    struct bpsr_peer *peer = BPSR_CONTAINER(link, struct bpsr_peer, link);
    struct bpsr_sched *sched = peer->sched;
    sched->server_count -= peer->state == BPSR_PEER_SERVER || peer->state == BPSR_PEER_RETIRING;
    bpsr_timer_stop(sched->core, &peer->deadline);
    bpsr_list_remove(&peer->in_role);
    bpsr_list_remove(&peer->in_sched);
    if (link->fault.status == BPSR_ERR_RESOURCE)
        fail_if_strict(sched, &bpsr_sched_no_memory);
    else if (peer->state == BPSR_PEER_SERVER && link->fault.status != 0 && !peer->is_dismissed &&
             bpsr_list_empty(&peer->nodes))
        lose_idle_server(peer);
    else if (peer->state != BPSR_PEER_SERVER && bpsr_list_empty(&peer->nodes) &&
             link->fault.status == BPSR_ERR_PROTOCOL && !sched->is_ending)
        bpsr_listener_count_drop(&sched->listener, link->fault.status, peer->address,
                                 link->fault.text);
    BPSR_EACH_PLACE (node, peer) {
        bool is_spare = !bpsr_node_is_worker(node) && node->job->state == BPSR_JOB_RUNNING;
        struct bpsr_fault fault =
            explain_loss(peer, bpsr_node_name(node).text, bpsr_node_id(node),
                         bpsr_remedy_for_loss(is_spare ? 1 : node->job->min_size));
        node->peer = NULL;
        bpsr_list_remove(&node->in_peer);
        if (node->state == BPSR_NODE_LEFT && bpsr_resuming_have_all_left(node->job))
            bpsr_sched_job_end(node->job, NULL);
        else if (node->state != BPSR_NODE_LEFT || node->seat.serves || !node->seat.has_left)
            bpsr_verdict_lose(node, &fault);
        else if (bpsr_sched_job_has_generation(node->job))
            bpsr_placer_note_gone(&node->seat);
    }
    free(peer->orphans);
    free(peer);
    bpsr_sched_finish_if_closed(sched);
}

/* ---- Listening ---- */

static void first_frame_late(struct bpsr_timer *timer) {
    struct bpsr_fault fault;
    bpsr_fail_because(&fault, BPSR_CAUSE_PROTOCOL, "it passed the handshake, and then didn't join");
    bpsr_link_break(&BPSR_CONTAINER(timer, struct bpsr_peer, deadline)->link, &fault);
}

static void resume_link(struct bpsr_sched *sched, const struct bpsr_connection *connection) {
    BPSR_LIST_EACH_OF (struct bpsr_peer, in_sched, peer, &sched->peers) {
        if (bpsr_id_equal(peer->team, connection->team) &&
            bpsr_link_resume(&peer->link, connection))
            return;
    }
    bpsr_socket_close(connection->fd);
}

static void accepted(struct bpsr_listener *listener, const struct bpsr_connection *connection) {
    static const struct bpsr_link_handler handler = {
        .place = place, .frame = on_frame, .closed = on_closed};
    struct bpsr_sched *sched = BPSR_CONTAINER(listener, struct bpsr_sched, listener);
    if (connection->claim.attempt > 0 || sched->is_ending) {
        resume_link(sched, connection);
        return;
    }
    struct bpsr_peer *peer = calloc(1, sizeof *peer);
    if (peer == NULL) {
        bpsr_socket_close(connection->fd);
        fail_if_strict(sched, &bpsr_sched_no_memory);
        return;
    }
    struct bpsr_address address;
    bpsr_socket_peer_address(connection->fd, &address);
    bpsr_address_host(&address, peer->address, sizeof peer->address);
    peer->sched = sched;
    peer->team = connection->team;
    bpsr_list_init(&peer->nodes);
    bpsr_list_init(&peer->in_role);
    bpsr_list_append(&sched->peers, &peer->in_sched);
    bpsr_link_open(&peer->link, sched->core, connection, sched->settings->peer_timeout_ns,
                   &handler);
    peer->link.most_copied_bytes = 2 * BPSR_MOST_GATHERED_BYTES;
    bpsr_timer_start(sched->core, &peer->deadline, bpsr_handshake_timeout_ns(sched->credentials),
                     first_frame_late);
}

/* A rank that regroups dials again while it still holds its place. */
static void evict_a_newcomer(struct bpsr_sched *sched, const struct bpsr_fault *fault) {
    struct bpsr_node *last = NULL;
    BPSR_EACH_JOB (job, sched) {
        BPSR_EACH_NODE (worker, &job->workers) {
            if (job->seal.number > 0 && worker->first_generation == 0)
                last = worker;
        }
    }
    if (last != NULL)
        bpsr_node_dismiss(last, fault);
}

static void starved(struct bpsr_listener *listener, const struct bpsr_fault *cause) {
    struct bpsr_sched *sched = BPSR_CONTAINER(listener, struct bpsr_sched, listener);
    struct bpsr_fault fault = *cause;
    fault.culprit.kind = BPSR_NODE_SCHEDULER;
    bpsr_fault_reword(&fault, "the scheduler failed: %s", cause->text);
    if (bpsr_sched_strict_job(sched) != NULL) {
        bpsr_sched_fail(sched, &fault);
        return;
    }
    bpsr_listener_count_drop(listener, cause->status, "a peer", cause->text);
    evict_a_newcomer(sched, &fault);
}

static void listener_closed(struct bpsr_listener *listener) {
    struct bpsr_sched *sched = BPSR_CONTAINER(listener, struct bpsr_sched, listener);
    sched->listener_closed = true;
    bpsr_sched_finish_if_closed(sched);
}

void bpsr_sched_start(struct bpsr_sched *sched, const struct bpsr_endpoint *endpoint,
                      const struct bpsr_application *own, const char *remedy) {
    struct bpsr_fault fault;
    sched->own = *own;
    sched->started_ns = sched->core->now_ns;
    bpsr_random(&sched->id, sizeof sched->id);
    bpsr_list_init(&sched->jobs);
    bpsr_list_init(&sched->peers);
    bpsr_list_init(&sched->servers);
    bpsr_list_init(&sched->observers);
    sched->listener = (struct bpsr_listener){.core = sched->core,
                                             .log = sched->log,
                                             .accepted = accepted,
                                             .closed = listener_closed,
                                             .starved = starved};
    if (bpsr_listener_bind(&sched->listener, endpoint, remedy, &fault) != 0) {
        bpsr_sched_fail(sched, &fault);
        return;
    }
    bpsr_listener_accept(&sched->listener, sched->credentials);
    bpsr_listener_warn_if_open(&sched->listener);
    if (!sched->persists &&
        bpsr_sched_job_open(sched, &own->name, sched->credentials->team, sched->min_size) == NULL)
        bpsr_sched_fail(sched, &bpsr_sched_no_memory);
}
