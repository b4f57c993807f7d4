#include "sched/job.h"

#define LINGER_NS (500 * BPSR_MILLISECOND)

void bpsr_peer_dismiss(struct bpsr_peer *peer, const struct bpsr_fault *why) {
    peer->is_dismissed = true;
    if (why != NULL)
        bpsr_link_send_fault(&peer->link, (struct bpsr_frame){.kind = BPSR_FRAME_ABORT}, why);
    else
        bpsr_link_send(&peer->link, &(struct bpsr_frame){.kind = BPSR_FRAME_END}, NULL);
    bpsr_link_finish(&peer->link, LINGER_NS);
}

void bpsr_node_send(struct bpsr_node *node, struct bpsr_frame frame, const void *body) {
    if (!bpsr_node_is_worker(node))
        frame.slot = node->job->placer.roster.job;
    if (node->peer != NULL)
        bpsr_link_send(&node->peer->link, &frame, body);
}

void bpsr_node_tell(struct bpsr_node *node, uint32_t kind, const struct bpsr_fault *fault) {
    if (node->peer != NULL)
        bpsr_link_send_fault(&node->peer->link, (struct bpsr_frame){.kind = kind}, fault);
}

struct bpsr_node_id bpsr_node_id(const struct bpsr_node *node) {
    if (!bpsr_node_is_seated(node) && node->state != BPSR_NODE_HELD)
        return (struct bpsr_node_id){0};
    if (bpsr_node_is_worker(node))
        return (struct bpsr_node_id){BPSR_NODE_RANK, node->seat.number};
    return (struct bpsr_node_id){BPSR_NODE_SERVER, node->seat.number - node->job->size};
}

struct bpsr_seat_name bpsr_node_name(const struct bpsr_node *node) {
    struct bpsr_node_id id = bpsr_node_id(node);
    struct bpsr_seat_name name;
    bool is_worker = bpsr_node_is_worker(node);
    if (id.kind == BPSR_NODE_NONE)
        snprintf(name.text, sizeof name.text, "a %s (%s)", is_worker ? "worker" : "server",
                 node->applicant.origin);
    else
        snprintf(name.text, sizeof name.text, "%s %u (%s)", is_worker ? "rank" : "server",
                 id.number, node->applicant.origin);
    return name;
}

struct bpsr_node *bpsr_node_new(struct bpsr_sched_job *job, struct bpsr_peer *peer) {
    struct bpsr_node *node = malloc(sizeof *node);
    if (node == NULL)
        return NULL;
    *node = (struct bpsr_node){.job = job,
                               .peer = peer,
                               .applicant.application = peer->application,
                               .ticket = peer->ticket,
                               .serial = ++job->sched->serial,
                               .by_machine.id = peer->application.machine};
    memcpy(node->applicant.origin, peer->origin, sizeof peer->origin);
    memcpy(node->address, peer->address, sizeof peer->address);
    bpsr_list_append(&peer->nodes, &node->in_peer);
    bpsr_list_append(bpsr_node_is_worker(node) ? &job->workers : &job->servers, &node->in_job);
    bpsr_list_init(&node->among_watchers);
    bpsr_list_init(&node->on_machine);
    if (!bpsr_node_is_worker(node))
        return node;
    job->worker_count++;
    struct bpsr_node *neighbour = bpsr_sched_job_worker_on(job, node->by_machine.id);
    if (neighbour != NULL)
        bpsr_list_append(&neighbour->on_machine, &node->on_machine);
    else
        bpsr_map_insert(&job->machines, &node->by_machine);
    return node;
}

struct bpsr_node *bpsr_node_new_absent(struct bpsr_sched_job *job, const char *host_name) {
    struct bpsr_node *node = calloc(1, sizeof *node);
    if (node == NULL)
        return NULL;
    node->job = job;
    node->applicant.application.role = BPSR_ROLE_WORKER;
    bpsr_text_copy(node->applicant.origin, sizeof node->applicant.origin, host_name);
    bpsr_list_append(&job->workers, &node->in_job);
    bpsr_list_init(&node->in_peer);
    bpsr_list_init(&node->among_watchers);
    bpsr_list_init(&node->on_machine);
    job->worker_count++;
    return node;
}

static void unlink_node(struct bpsr_node *node) {
    struct bpsr_sched_job *job = node->job;
    struct bpsr_node *next = BPSR_CONTAINER(node->on_machine.next, struct bpsr_node, on_machine);
    if (bpsr_sched_job_worker_on(job, node->by_machine.id) == node) {
        bpsr_map_remove(&job->machines, &node->by_machine);
        if (next != node)
            bpsr_map_insert(&job->machines, &next->by_machine);
    }
    if (node->seat.number < job->size && job->ranks[node->seat.number] == node)
        job->ranks[node->seat.number] = NULL;
    job->worker_count -= bpsr_node_is_worker(node);
    bpsr_verdict_forget(node);
    node->peer = NULL;
    bpsr_list_remove(&node->on_machine);
    bpsr_list_remove(&node->in_peer);
    bpsr_list_remove(&node->in_job);
    bpsr_list_append(&job->gone, &node->in_job);
}

static void count_worker(const struct bpsr_node *worker, int sign) {
    struct bpsr_sched_job *job = worker->job;
    job->counts[worker->state] += sign;
    if (worker->state != BPSR_NODE_READY)
        return;
    job->ready.machines += sign * (worker->applicant.application.local_rank <= 0);
    job->ready.summers += sign * (worker->applicant.application.may_serve != 0);
    job->ready.survivors += sign * (worker->ticket.generation > 0);
    job->ready.holders += sign * (worker->ticket.step != BPSR_NO_STEP);
}

void bpsr_node_move(struct bpsr_node *node, enum bpsr_node_state state) {
    bool is_worker = bpsr_node_is_worker(node);
    if (node->state == BPSR_NODE_CHECKING)
        bpsr_node_send(node, (struct bpsr_frame){.kind = BPSR_FRAME_CHECKED}, NULL);
    if (node->state == BPSR_NODE_SEATED && !is_worker)
        bpsr_node_send(node, (struct bpsr_frame){.kind = BPSR_FRAME_END}, NULL);
    bpsr_timer_stop(node->job->sched->core, &node->retry);
    free(node->complaint);
    node->complaint = NULL;
    bpsr_list_remove(&node->among_watchers);
    count_worker(node, -is_worker);
    node->state = state;
    count_worker(node, is_worker);
    if (state == BPSR_NODE_GONE)
        unlink_node(node);
    bpsr_sched_job_review_soon(node->job);
}

void bpsr_node_dismiss(struct bpsr_node *node, const struct bpsr_fault *why) {
    struct bpsr_peer *peer = node->peer;
    if (node->state == BPSR_NODE_GONE)
        return;
    bool stays = peer != NULL && peer->persists && !peer->sched->is_ending;
    if (stays && why != NULL)
        bpsr_node_tell(node, BPSR_FRAME_WAITING, why);
    if (peer != NULL && !stays)
        bpsr_peer_dismiss(peer, why);
    bpsr_node_move(node, BPSR_NODE_GONE);
    if (stays && peer->state == BPSR_PEER_RETIRING && bpsr_list_empty(&peer->nodes) &&
        peer->orphan_count == 0)
        bpsr_peer_dismiss(peer, NULL);
}
