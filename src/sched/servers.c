/* Which of the pool's servers a job has. */
#include "sched/job.h"

#define FIRST_REST_NS BPSR_SECOND

enum {
    MOST_DOUBLINGS = 9
};

static bool is_free(const struct bpsr_peer *server) {
    return server->state == BPSR_PEER_SERVER && bpsr_peer_is_open(server) &&
           (server->persists || (bpsr_list_empty(&server->nodes) && server->orphan_count == 0));
}

uint32_t bpsr_servers_count(const struct bpsr_sched_job *job, struct bpsr_terms *terms,
                            struct bpsr_fault *misfit) {
    uint32_t count = 0;
    misfit->status = 0;
    BPSR_EACH_NODE (server, &job->servers)
        count += server->state == BPSR_NODE_READY;
    if (job->seal.number > 0)
        return count;
    BPSR_EACH_PEER (server, &job->sched->servers)
        count += is_free(server) &&
                 bpsr_terms_agree(terms, &server->application, server->origin, misfit) == 0;
    return count;
}

struct bpsr_seat *bpsr_servers_seat(struct bpsr_node *server) {
    server->seat = (struct bpsr_seat){.application = &server->applicant.application,
                                      .origin = server->applicant.origin};
    server->owes_report = false;
    if (server->first_generation == 0)
        server->first_generation = server->job->seal.number;
    bpsr_node_move(server, BPSR_NODE_SEATED);
    return &server->seat;
}

static void try_out(struct bpsr_node *server) {
    bpsr_node_move(server, BPSR_NODE_READY);
    if (bpsr_sched_job_has_generation(server->job))
        bpsr_placer_add(&server->job->placer, bpsr_servers_seat(server));
}

void bpsr_servers_offer(struct bpsr_sched_job *job, struct bpsr_peer *server) {
    struct bpsr_fault fault = bpsr_sched_no_memory;
    struct bpsr_node *node = NULL;
    if (!is_free(server))
        return;
    if (bpsr_sched_job_agree(job, &job->assembly.terms, &server->application, server->origin,
                             &fault) == 0)
        node = bpsr_node_new(job, server);
    if (node != NULL) {
        try_out(node);
        return;
    }
    bpsr_log(job->sched->log, BPSR_LOG_WARNING, "%s goes without a server (%s): %s",
             bpsr_sched_job_label(job).text, server->origin, fault.text);
    if (job->sched->persists || server->persists)
        bpsr_link_send_fault(&server->link, (struct bpsr_frame){.kind = BPSR_FRAME_WAITING},
                             &fault);
    else
        bpsr_peer_dismiss(server, &fault);
}

static void rest_is_over(struct bpsr_timer *timer) {
    try_out(BPSR_CONTAINER(timer, struct bpsr_node, retry));
}

static void rest(struct bpsr_node *server, int64_t rest_ns) {
    bpsr_node_move(server, BPSR_NODE_RESTING);
    bpsr_timer_start(server->job->sched->core, &server->retry, rest_ns, rest_is_over);
}

void bpsr_servers_turn_down(struct bpsr_node *server, const struct bpsr_fault *why) {
    struct bpsr_fault complaint;
    /* It hung up for a reason, which only it knows. */
    if (why->cause == BPSR_CAUSE_HUNG_UP && server->complaint != NULL &&
        server->complaint->cause != BPSR_CAUSE_HUNG_UP)
        why = memcpy(&complaint, server->complaint, sizeof complaint);
    if (server->state == BPSR_NODE_SEATED && !server->seat.serves)
        bpsr_log(&server->job->log, BPSR_LOG_WARNING, "the job goes on without a new server: %s",
                 why->text);
    else if (server->state == BPSR_NODE_SEATED &&
             bpsr_placer_seat(&server->job->placer, server->seat.number) == NULL)
        bpsr_sched_job_note_loss(server->job, BPSR_LOSS_OF_SERVER, why->text);
    if (!bpsr_peer_is_open(server->peer) || !server->peer->persists ||
        server->peer->state == BPSR_PEER_RETIRING) {
        bpsr_node_dismiss(server, why);
        return;
    }
    bpsr_node_tell(server, BPSR_FRAME_WAITING, why);
    server->seat.serves = false;
    rest(server, FIRST_REST_NS << bpsr_min(server->failures++, MOST_DOUBLINGS));
}

/* It has been tried, and was turned down or hadn't got a share yet. */
static bool is_in_doubt(const struct bpsr_node *server) {
    return server->first_generation > 0 && !server->seat.serves;
}

void bpsr_servers_release_spare(struct bpsr_sched_job *job) {
    bool has_other = job->ready.summers > 0;
    BPSR_EACH_NODE (server, &job->servers)
        has_other |= server->state == BPSR_NODE_READY && server->peer->state == BPSR_PEER_SERVER &&
                     !is_in_doubt(server);
    if (!has_other)
        return;
    BPSR_EACH_NODE (server, &job->servers) {
        if (server->peer->state == BPSR_PEER_RETIRING)
            bpsr_node_dismiss(server, NULL);
        else if (server->state == BPSR_NODE_READY && is_in_doubt(server))
            rest(server, 0);
    }
}

void bpsr_servers_retire(struct bpsr_peer *server) {
    server->state = BPSR_PEER_RETIRING;
    if (bpsr_list_empty(&server->nodes) && server->orphan_count == 0)
        bpsr_peer_dismiss(server, NULL);
    BPSR_EACH_PLACE (node, server) {
        if (node->state == BPSR_NODE_SEATED)
            bpsr_placer_drain(&node->seat);
        else if (node->state == BPSR_NODE_RESTING)
            bpsr_node_dismiss(node, NULL);
        else
            bpsr_servers_release_spare(node->job);
    }
}
