/* Membership: nodes joining, leaving and failing. */
#include "sched/elastic.h"
#include "sched/epochs.h"
#include "sched/jobs.h"

#include <stdlib.h>

#include "reactor/socket.h"

#define REMINDER_PERIOD_NS (10 * BPSR_SECOND)
#define LEAVER_REMINDER_PERIOD_NS (60 * BPSR_SECOND)
#define LINGER_NS (500 * BPSR_MILLISECOND)

enum {
    LARGEST_FIRST_BODY_BYTES = 4096
};

struct bpsr_node_id bpsr_node_id(const struct bpsr_node *node) {
    uint32_t number = node->applicant.number;
    if (!node->has_roster)
        return (struct bpsr_node_id){0};
    if (bpsr_node_is_worker(node))
        return (struct bpsr_node_id){BPSR_NODE_RANK, number};
    return (struct bpsr_node_id){BPSR_NODE_SERVER, number - node->sched->assembly.worker_total};
}

struct bpsr_node_name bpsr_node_name(const struct bpsr_node *node) {
    const struct bpsr_applicant *applicant = &node->applicant;
    struct bpsr_node_name name;
    bool worker = bpsr_node_is_worker(node);
    if (!node->has_roster)
        snprintf(name.text, sizeof name.text, "a %s (%s)", worker ? "worker" : "server",
                 applicant->origin);
    else
        snprintf(name.text, sizeof name.text, "%s %u (%s)", worker ? "rank" : "server",
                 bpsr_node_id(node).number, applicant->origin);
    return name;
}

/* ---- Ending ---- */

static void free_job(struct bpsr_sched *sched) {
    BPSR_LIST_EACH (each, &sched->nodes) {
        struct bpsr_node *node = BPSR_CONTAINER(each, struct bpsr_node, in_sched);
        if (node->linked)
            continue;
        bpsr_list_remove(each);
        free(node);
    }
    free(sched->seats);
    free(sched->machine_of);
}

void bpsr_sched_begin_job(struct bpsr_sched *sched, const struct bpsr_join *own) {
    free_job(sched);
    memset((char *)sched + offsetof(struct bpsr_sched, fault), 0,
           sizeof *sched - offsetof(struct bpsr_sched, fault));
    bpsr_assembly_init(&sched->assembly, own);
}

static void finish_if_closed(struct bpsr_sched *sched) {
    if (!sched->listener_closed || sched->links_open > 0)
        return;
    free_job(sched);
    sched->finished(sched);
}

void bpsr_node_release(struct bpsr_node *node) {
    bpsr_link_send(&node->link, &(struct bpsr_frame){.kind = BPSR_FRAME_END}, NULL);
    bpsr_link_finish(&node->link, LINGER_NS);
}

void bpsr_node_dismiss(struct bpsr_node *node, const struct bpsr_fault *fault) {
    bpsr_link_send_fault(&node->link, (struct bpsr_frame){.kind = BPSR_FRAME_ABORT}, fault);
    bpsr_link_finish(&node->link, LINGER_NS);
}

void bpsr_node_refuse(struct bpsr_node *node, const struct bpsr_fault *fault) {
    bpsr_link_send_fault(
        &node->link, (struct bpsr_frame){.kind = BPSR_FRAME_ABORT, .index = BPSR_ABORT_FOR_GOOD},
        fault);
    bpsr_link_finish(&node->link, LINGER_NS);
}

static void end_job(struct bpsr_sched *sched) {
    /* Those who come during a failed start should learn why; later ones want the next job. */
    bool tell_all = sched->phase == BPSR_SCHED_ASSEMBLING;
    bool all_left = sched->ranks_left == sched->assembly.worker_total;
    sched->phase = BPSR_SCHED_ENDING;
    bpsr_timer_stop(sched->core, &sched->reminder);
    bpsr_timer_stop(sched->core, &sched->join_deadline);
    bpsr_timer_stop(sched->core, &sched->inquiry.deadline);
    bpsr_timer_stop(sched->core, &sched->gauge.patience);
    bpsr_timer_stop(sched->core, &sched->gauge.repetition);
    sched->core->pool.may_use_reserve = true;
    bool goes_on = bpsr_lobby_outlives_job(sched);
    if (!goes_on)
        bpsr_listener_close(&sched->listener);
    BPSR_LIST_EACH (each, &sched->nodes) {
        struct bpsr_node *node = BPSR_CONTAINER(each, struct bpsr_node, in_sched);
        bool wants_next = goes_on && !node->admitted && !node->observes;
        if (!node->linked || wants_next || (node->admitted && bpsr_elastic_hold(node)))
            continue;
        if (sched->fault.status != 0 && (node->admitted || tell_all) && !(all_left && node->left))
            bpsr_link_send_fault(&node->link, (struct bpsr_frame){.kind = BPSR_FRAME_ABORT},
                                 &sched->fault);
        else if (node->admitted)
            bpsr_link_send(&node->link, &(struct bpsr_frame){.kind = BPSR_FRAME_END}, NULL);
        bpsr_link_finish(&node->link, LINGER_NS);
    }
    sched->core->pool.may_use_reserve = false;
}

void bpsr_sched_fail(struct bpsr_sched *sched, const struct bpsr_fault *fault) {
    bool is_worse = bpsr_is_regrouping(sched) && fault->status != BPSR_ERR_REGROUP;
    if (sched->phase == BPSR_SCHED_ENDING && !is_worse)
        return;
    sched->fault = *fault;
    end_job(sched);
}

void bpsr_sched_fail_for_memory(struct bpsr_sched *sched) {
    bpsr_sched_fail(sched, &(struct bpsr_fault){.status = BPSR_ERR_RESOURCE,
                                                .text = "the scheduler ran out of memory"});
}

/* ---- Waiting for nodes ---- */

void bpsr_sched_describe_awaited(const struct bpsr_sched *sched, char *out, size_t capacity) {
    out[0] = '\0';
    if (sched->phase == BPSR_SCHED_ENDING && !bpsr_is_regrouping(sched))
        snprintf(out, capacity, "the next job");
    else if (sched->lobby.min_size > 0 && (sched->seats == NULL || bpsr_is_regrouping(sched)))
        bpsr_elastic_describe_awaited(sched, out, capacity);
    else if (sched->phase == BPSR_SCHED_ASSEMBLING)
        bpsr_assembly_describe_missing(&sched->assembly, out, capacity);
    for (uint32_t number = 0; out[0] == '\0' && number < bpsr_node_count(sched); number++) {
        if (bpsr_node_at(sched, number)->awaited)
            snprintf(out, capacity, "%s to connect",
                     bpsr_node_name(bpsr_node_at(sched, number)).text);
    }
}

static void remind(struct bpsr_timer *timer) {
    struct bpsr_sched *sched = BPSR_CONTAINER(timer, struct bpsr_sched, reminder);
    char awaited[384];
    struct bpsr_fault notice;
    bpsr_sched_describe_awaited(sched, awaited, sizeof awaited);
    bpsr_fail(&notice, BPSR_ERR_TIMEOUT, "the job is still waiting for %s", awaited);
    bpsr_jobs_append_turned_away(sched, &notice);
    if (!sched->embedded)
        bpsr_log(sched->log, BPSR_LOG_WARNING, "%s", notice.text);
    BPSR_LIST_EACH (each, &sched->nodes) {
        struct bpsr_node *node = BPSR_CONTAINER(each, struct bpsr_node, in_sched);
        if (node->admitted)
            bpsr_link_send_fault(&node->link, (struct bpsr_frame){.kind = BPSR_FRAME_WAITING},
                                 &notice);
    }
    bpsr_timer_start(sched->core, timer, REMINDER_PERIOD_NS, remind);
}

void bpsr_sched_fail_unassembled(struct bpsr_sched *sched, struct bpsr_fault *fault) {
    char awaited[384];
    bpsr_sched_describe_awaited(sched, awaited, sizeof awaited);
    bpsr_text_append(fault->text, sizeof fault->text, ": it was still waiting for %s", awaited);
    bpsr_jobs_append_turned_away(sched, fault);
    bpsr_sched_fail(sched, fault);
}

static void join_late(struct bpsr_timer *timer) {
    struct bpsr_sched *sched = BPSR_CONTAINER(timer, struct bpsr_sched, join_deadline);
    struct bpsr_fault fault;
    bpsr_fail(&fault, BPSR_ERR_TIMEOUT, "the job didn't assemble within %g s (%s)",
              bpsr_seconds(sched->settings->join_timeout_ns),
              bpsr_settings_join_limit(sched->settings));
    bpsr_sched_fail_unassembled(sched, &fault);
}

void bpsr_sched_start_clock(struct bpsr_sched *sched) {
    bpsr_timer_start(sched->core, &sched->reminder, REMINDER_PERIOD_NS, remind);
    bpsr_timer_start(sched->core, &sched->join_deadline,
                     sched->settings->join_timeout_ns - sched->settings->join_spent_ns, join_late);
}

/* ---- Frames ---- */

/* A node that comes as the job is ending probably wants the next one, and will dial again. */
static bool hang_up_if_early(struct bpsr_node *node) {
    if (node->sched->ranks_left > 0)
        bpsr_link_close(&node->link);
    return node->sched->ranks_left > 0;
}

/* Turns away a node that the job has no place for, and lets the job go on. */
static bool turn_away(struct bpsr_node *node) {
    struct bpsr_sched *sched = node->sched;
    const struct bpsr_assembly *assembly = &sched->assembly;
    struct bpsr_fault fault;
    if (hang_up_if_early(node))
        return true;
    if (sched->phase == BPSR_SCHED_ASSEMBLING ||
        (!bpsr_node_is_worker(node) && !sched->embedded && sched->phase != BPSR_SCHED_ENDING))
        return false;
    bpsr_fail(&fault, BPSR_ERR_CONFIG,
              "the job at this address is already complete, with %u rank%s and %u server%s; "
              "%s",
              assembly->worker_total, bpsr_plural(assembly->worker_total), assembly->server_total,
              bpsr_plural(assembly->server_total),
              sched->embedded && !bpsr_node_is_worker(node)
                  ? "only a job that meets at a bpsr-sched takes in servers later"
                  : "check DMLC_NUM_WORKER and DMLC_NUM_SERVER, or give another job its own port");
    bpsr_log(sched->log, BPSR_LOG_WARNING, "turned a node away (%s): %s", node->applicant.origin,
             fault.text);
    bpsr_node_dismiss(node, &fault);
    return true;
}

void bpsr_node_welcome(struct bpsr_node *node) {
    bpsr_link_send_fault(
        &node->link,
        (struct bpsr_frame){.kind = BPSR_FRAME_WAITING, .value = node->sched->listener.is_public},
        &(struct bpsr_fault){.status = BPSR_ERR_TIMEOUT});
}

void bpsr_sched_admit(struct bpsr_node *node) {
    struct bpsr_sched *sched = node->sched;
    struct bpsr_applicant *applicant = &node->applicant;
    struct bpsr_fault fault;
    if (turn_away(node))
        return;
    if (sched->phase != BPSR_SCHED_ASSEMBLING) {
        bpsr_spares_admit(node);
        return;
    }
    node->admitted = true;
    bpsr_node_welcome(node);
    bpsr_log(sched->log, BPSR_LOG_INFO, "%s joined", bpsr_node_name(node).text);
    if (bpsr_assembly_admit(&sched->assembly, applicant, &fault) != 0)
        bpsr_sched_fail(sched, &fault);
    else if (bpsr_assembly_is_complete(&sched->assembly))
        bpsr_startup_begin(sched);
}

static bool on_join(struct bpsr_node *node, bool has_ticket, struct bpsr_codec *body) {
    struct bpsr_applicant *applicant = &node->applicant;
    bpsr_code_join(body, &applicant->join);
    node->guest.ticket.step = BPSR_NO_STEP;
    if (has_ticket)
        bpsr_code_ticket(body, &node->guest.ticket);
    if (body->bad || (has_ticket && !bpsr_node_is_worker(node)))
        return false;
    snprintf(applicant->origin, sizeof applicant->origin, "%s, %s, pid %d",
             applicant->join.host_name, node->address, applicant->join.process);
    if (!bpsr_lobby_is_open(&node->sched->lobby) && hang_up_if_early(node))
        return true;
    if (!bpsr_jobs_turn_away(node) && !bpsr_lobby_receive(node))
        bpsr_sched_admit(node);
    return true;
}

static bool is_staying(const void *context, uint32_t rank) {
    return !bpsr_node_at(context, rank)->left;
}

void bpsr_sched_append_stayers(const struct bpsr_sched *sched, struct bpsr_fault *fault) {
    bpsr_text_append_set(fault->text, sizeof fault->text, "rank", sched->assembly.worker_total,
                         is_staying, sched);
}

/* Ranks that host a role are blocked in bpsr_shutdown meanwhile; the others have hung up. */
static void remind_leavers(struct bpsr_timer *timer) {
    struct bpsr_sched *sched = BPSR_CONTAINER(timer, struct bpsr_sched, reminder);
    struct bpsr_fault notice = {.status = BPSR_ERR_TIMEOUT,
                                .text = "this rank has shut down, but serves the job until "};
    uint32_t size = sched->assembly.worker_total;
    bpsr_sched_append_stayers(sched, &notice);
    bpsr_text_append(notice.text, sizeof notice.text, " shut down too");
    for (uint32_t rank = 0; rank < size; rank++) {
        if (bpsr_node_at(sched, rank)->left)
            bpsr_link_send_fault(&bpsr_node_at(sched, rank)->link,
                                 (struct bpsr_frame){.kind = BPSR_FRAME_WAITING}, &notice);
    }
    bpsr_timer_start(sched->core, timer, LEAVER_REMINDER_PERIOD_NS, remind_leavers);
}

static void tell_if_left(struct bpsr_node *watcher, const struct bpsr_node *other) {
    if (watcher->watches && !watcher->left && other->left)
        bpsr_link_send(
            &watcher->link,
            &(struct bpsr_frame){.kind = BPSR_FRAME_LEFT, .value = other->applicant.number}, NULL);
}

static bool on_watch(struct bpsr_node *node) {
    struct bpsr_sched *sched = node->sched;
    if (sched->phase != BPSR_SCHED_RUNNING || node->watches)
        return false;
    node->watches = true;
    for (uint32_t rank = 0; rank < sched->assembly.worker_total; rank++)
        tell_if_left(node, bpsr_node_at(sched, rank));
    return true;
}

static bool on_leave(struct bpsr_node *node, bool was_deserted) {
    struct bpsr_sched *sched = node->sched;
    if (sched->phase != BPSR_SCHED_RUNNING || !bpsr_node_is_worker(node) || node->left)
        return false;
    node->left = true;
    for (uint32_t rank = 0; rank < sched->assembly.worker_total; rank++)
        tell_if_left(bpsr_node_at(sched, rank), node);
    if (sched->ranks_left++ == 0) {
        sched->first_leaver = node->applicant.number;
        bpsr_timer_start(sched->core, &sched->reminder, LEAVER_REMINDER_PERIOD_NS, remind_leavers);
    }
    bpsr_epochs_note_leaver(sched);
    bpsr_groups_note_leaver(sched);
    sched->deserted |= was_deserted;
    if (sched->ranks_left < sched->assembly.worker_total || sched->inquiry.suspect != NULL)
        return true;
    if (sched->world_fault.status != 0) {
        sched->fault = sched->world_fault;
    } else if (sched->deserted) {
        bpsr_fail(&sched->fault, BPSR_ERR_LEFT,
                  "operations failed because a rank left early; the first to leave was %s",
                  bpsr_node_name(bpsr_node_at(sched, sched->first_leaver)).text);
        sched->fault.culprit = bpsr_node_id(bpsr_node_at(sched, sched->first_leaver));
    }
    end_job(sched);
    return true;
}

static bool act_on(struct bpsr_node *node, const struct bpsr_frame *frame,
                   struct bpsr_codec *body) {
    if (node->guest.waits || node->guest.is_held)
        return bpsr_lobby_frame(node, frame, body);
    if (node->observes ||
        node->admitted == (frame->kind == BPSR_FRAME_JOIN || frame->kind == BPSR_FRAME_SURVEY))
        return false;
    switch (frame->kind) {
    case BPSR_FRAME_JOIN:
        return on_join(node, frame->value != 0, body);
    case BPSR_FRAME_SURVEY:
        return bpsr_observers_admit(node);
    case BPSR_FRAME_REPORT:
        return bpsr_observers_tell(node, frame, body->bytes);
    case BPSR_FRAME_WATCH:
        return on_watch(node);
    case BPSR_FRAME_GROUP_FAULT:
        return bpsr_groups_pass_fault_on(node, frame, body);
    case BPSR_FRAME_LEAVE:
        return on_leave(node, frame->value != 0);
    case BPSR_FRAME_FAULT:
    case BPSR_FRAME_ALIVE:
        return bpsr_verdict_frame(node, frame, body);
    default:
        return bpsr_epochs_frame(node, frame, body);
    }
}

/* Nobody who is not yet in the job can make the scheduler hold a large body. */
static void *place(struct bpsr_link *link, const struct bpsr_frame *frame) {
    if (!BPSR_CONTAINER(link, struct bpsr_node, link)->admitted &&
        frame->length > LARGEST_FIRST_BODY_BYTES)
        bpsr_link_reject(link, frame);
    return NULL;
}

static void on_frame(struct bpsr_link *link, const struct bpsr_frame *frame, const void *body) {
    struct bpsr_node *node = BPSR_CONTAINER(link, struct bpsr_node, link);
    struct bpsr_codec codec = bpsr_reader(body, frame->length);
    bpsr_timer_stop(link->core, &node->first_frame_deadline);
    if (!act_on(node, frame, &codec))
        bpsr_link_reject(link, frame);
}

static void on_closed(struct bpsr_link *link) {
    struct bpsr_node *node = BPSR_CONTAINER(link, struct bpsr_node, link);
    struct bpsr_sched *sched = node->sched;
    node->linked = false;
    sched->links_open--;
    bpsr_observers_forget(node);
    bpsr_lobby_forget(node);
    bpsr_timer_stop(sched->core, &node->first_frame_deadline);
    if (link->fault.status == BPSR_ERR_RESOURCE && sched->phase == BPSR_SCHED_ASSEMBLING)
        bpsr_sched_fail_for_memory(sched);
    if (!node->admitted) {
        if (link->fault.status == BPSR_ERR_PROTOCOL && sched->phase != BPSR_SCHED_ENDING)
            bpsr_listener_count_drop(&sched->listener, link->fault.status, node->address,
                                     link->fault.text);
        bpsr_list_remove(&node->in_sched);
        free(node);
    } else if (link->fault.status == BPSR_ERR_RESOURCE) {
        bpsr_sched_fail_for_memory(sched);
    } else if (!node->left || node->serves) {
        struct bpsr_fault fault = link->fault;
        fault.status = fault.status != 0 ? fault.status : BPSR_ERR_PEER;
        fault.culprit = bpsr_node_id(node);
        bpsr_fault_reword(&fault, "%s was lost: %s; %s", bpsr_node_name(node).text,
                          link->fault.text, bpsr_remedy_for_loss(sched));
        bpsr_core_mention_stall(sched->core, &fault);
        bpsr_elastic_lose(node, &fault);
    }
    finish_if_closed(sched);
}

/* ---- Listening ---- */

static void first_frame_late(struct bpsr_timer *timer) {
    struct bpsr_fault fault;
    bpsr_fail_because(&fault, BPSR_CAUSE_PROTOCOL, "it passed the handshake, and then didn't join");
    bpsr_link_break(&BPSR_CONTAINER(timer, struct bpsr_node, first_frame_deadline)->link, &fault);
}

static void accepted(struct bpsr_listener *listener, const struct bpsr_connection *connection,
                     struct bpsr_lane_claim claim) {
    (void)claim;
    static const struct bpsr_link_handler handler = {
        .place = place, .frame = on_frame, .closed = on_closed};
    struct bpsr_sched *sched = BPSR_CONTAINER(listener, struct bpsr_sched, listener);
    struct bpsr_node *node = calloc(1, sizeof *node);
    if (node == NULL) {
        bpsr_socket_close(connection->fd);
        if (sched->phase == BPSR_SCHED_ASSEMBLING)
            bpsr_sched_fail_for_memory(sched);
        return;
    }
    struct bpsr_address peer;
    bpsr_socket_peer_address(connection->fd, &peer);
    bpsr_address_host(&peer, node->address, sizeof node->address);
    node->sched = sched;
    node->linked = true;
    sched->links_open++;
    bpsr_list_append(&sched->nodes, &node->in_sched);
    bpsr_link_open(&node->link, sched->core, connection, sched->settings->peer_timeout_ns,
                   &handler);
    bpsr_timer_start(sched->core, &node->first_frame_deadline,
                     bpsr_handshake_timeout_ns(sched->credentials), first_frame_late);
}

static void starved(struct bpsr_listener *listener, const struct bpsr_fault *cause) {
    struct bpsr_sched *sched = BPSR_CONTAINER(listener, struct bpsr_sched, listener);
    struct bpsr_fault fault = *cause;
    bpsr_fault_reword(&fault, "the scheduler failed: %s", cause->text);
    if (sched->phase == BPSR_SCHED_ASSEMBLING)
        bpsr_sched_fail(sched, &fault);
}

static void listener_closed(struct bpsr_listener *listener) {
    struct bpsr_sched *sched = BPSR_CONTAINER(listener, struct bpsr_sched, listener);
    sched->listener_closed = true;
    finish_if_closed(sched);
}

void bpsr_sched_start(struct bpsr_sched *sched, const struct bpsr_endpoint *endpoint,
                      const struct bpsr_join *own, const char *remedy) {
    struct bpsr_fault fault;
    bpsr_list_init(&sched->nodes);
    bpsr_list_init(&sched->observers);
    sched->own_id = own->name.id;
    sched->name = own->name;
    sched->has_job = sched->embedded;
    bpsr_assembly_init(&sched->assembly, own);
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
    if (bpsr_lobby_is_open(&sched->lobby))
        bpsr_lobby_start(sched, own);
    else
        bpsr_sched_start_clock(sched);
}
