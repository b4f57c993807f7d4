/* bpsr-servers that come to a job that has assembled, and those that retire from it. */
#include "sched/epochs.h"

#include <stdlib.h>

#include "sched/placement.h"

static bool is_unseated(const struct bpsr_node *node) {
    return node->is_new && !node->has_roster && !node->left;
}

void bpsr_spares_admit(struct bpsr_node *server) {
    struct bpsr_sched *sched = server->sched;
    struct bpsr_fault fault = {0};
    /* It may not settle what the job has left open. */
    struct bpsr_assembly terms = sched->assembly;
    if (terms.partition_bytes.value == BPSR_UNSET)
        terms.partition_bytes.value = BPSR_DEFAULT_PARTITION_BYTES;
    if (bpsr_assembly_check_terms(&terms, &server->applicant, &fault) == 0 &&
        sched->server_count + sched->unseated >= BPSR_MAX_SERVERS / 2)
        bpsr_fail(&fault, BPSR_ERR_CONFIG, "a running job takes in at most %d servers",
                  BPSR_MAX_SERVERS / 2);
    if (fault.status != 0) {
        bpsr_log(sched->log, BPSR_LOG_WARNING, "turned a node away (%s): %s",
                 server->applicant.origin, fault.text);
        bpsr_node_dismiss(server, &fault);
        return;
    }
    server->admitted = server->is_new = true;
    sched->unseated++;
    bpsr_node_welcome(server);
    if (sched->lobby.min_size > 0)
        bpsr_link_send(&server->link, &(struct bpsr_frame){.kind = BPSR_FRAME_ELASTIC}, NULL);
    bpsr_log(sched->log, BPSR_LOG_INFO, "%s joined", bpsr_node_name(server).text);
    bpsr_epochs_review(sched);
}

/* That of a server that has gone, or else a new one. */
static bool take_seat(struct bpsr_node *server) {
    struct bpsr_sched *sched = server->sched;
    uint32_t number = sched->assembly.worker_total;
    while (number < bpsr_node_count(sched) && !bpsr_node_at(sched, number)->left)
        number++;
    if (number == bpsr_node_count(sched)) {
        void *seats = realloc(sched->seats, (number + 1) * sizeof(struct bpsr_applicant *));
        if (seats == NULL)
            return false;
        sched->seats = seats;
        sched->assembly.server_total++;
    }
    sched->seats[number] = &server->applicant;
    server->applicant.number = number;
    sched->unseated--;
    bpsr_shares_locate(server);
    return true;
}

bool bpsr_spares_seat(struct bpsr_sched *sched) {
    BPSR_LIST_EACH (each, &sched->nodes) {
        struct bpsr_node *node = BPSR_CONTAINER(each, struct bpsr_node, in_sched);
        if (sched->unseated > 0 && is_unseated(node) && !take_seat(node))
            return false;
    }
    return true;
}

static void let_go(struct bpsr_node *server) {
    server->sched->unseated -= is_unseated(server);
    server->left = true;
    server->serves = false;
    server->weight = 0;
}

static void release(struct bpsr_node *server) {
    bpsr_log(server->sched->log, BPSR_LOG_INFO, "%s has retired", bpsr_node_name(server).text);
    let_go(server);
    bpsr_node_release(server);
}

void bpsr_spares_release(struct bpsr_sched *sched) {
    for (uint32_t number = 0; number < bpsr_node_count(sched); number++) {
        struct bpsr_node *node = bpsr_node_at(sched, number);
        if (node->is_retiring && !node->left && !node->serves)
            release(node);
    }
}

void bpsr_spares_explain_delay(struct bpsr_sched *sched) {
    for (uint32_t number = 0; number < bpsr_node_count(sched); number++) {
        struct bpsr_node *server = bpsr_node_at(sched, number);
        if (!server->is_retiring || server->left || server->knows_delay)
            continue;
        struct bpsr_fault notice;
        server->knows_delay = true;
        bpsr_fail(&notice, BPSR_ERR_TIMEOUT,
                  "this server can't drain yet, because %s; SIGINT ends it, and the job with it",
                  sched->ranks_left > 0 ? "some ranks have shut down, and the others need it"
                                        : "nobody else could sum until another server starts");
        bpsr_link_send_fault(&server->link, (struct bpsr_frame){.kind = BPSR_FRAME_WAITING},
                             &notice);
    }
}

bool bpsr_spares_retire(struct bpsr_node *server) {
    struct bpsr_sched *sched = server->sched;
    if (bpsr_node_is_worker(server) || server->is_retiring)
        return false;
    server->is_retiring = true;
    if (sched->phase == BPSR_SCHED_ASSEMBLING)
        bpsr_assembly_remove_server(&sched->assembly, &server->applicant);
    if (sched->phase == BPSR_SCHED_ASSEMBLING || is_unseated(server)) {
        release(server);
        return true;
    }
    bpsr_epochs_review(sched);
    return true;
}

bool bpsr_spares_forget(struct bpsr_node *node, const struct bpsr_fault *fault) {
    struct bpsr_sched *sched = node->sched;
    if (!node->is_new || sched->phase == BPSR_SCHED_ENDING)
        return false;
    if (node->left)
        return true;
    bool was_seated = !is_unseated(node);
    bpsr_log(sched->log, BPSR_LOG_WARNING, "the job goes on without a new server: %s", fault->text);
    let_go(node);
    bpsr_node_dismiss(node, fault);
    if (was_seated)
        bpsr_epochs_place(sched);
    return true;
}
