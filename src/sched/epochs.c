/* Takes the job from one epoch to the next, step by step. */
#include "sched/epochs.h"

#include <stdlib.h>

#include "sched/placement.h"

enum {
    ENOUGH_LOCAL_LANES = 32
};

static void tell_servers(const struct bpsr_sched *sched, const struct bpsr_frame *frame) {
    for (uint32_t number = sched->assembly.worker_total; number < bpsr_node_count(sched); number++)
        bpsr_link_send(&bpsr_node_at(sched, number)->link, frame, NULL);
}

void bpsr_epochs_ask_ranks(struct bpsr_sched *sched, enum bpsr_epoch_step step,
                           const struct bpsr_frame *frame, const void *body) {
    sched->step = step;
    sched->awaited = step != BPSR_STEP_STEADY ? sched->assembly.worker_total : 0;
    for (uint32_t rank = 0; rank < sched->assembly.worker_total; rank++) {
        bpsr_node_at(sched, rank)->awaited = step != BPSR_STEP_STEADY;
        if (!bpsr_node_at(sched, rank)->left)
            bpsr_link_send(&bpsr_node_at(sched, rank)->link, frame, body);
    }
}

/* ---- Placing ---- */

/* As many as every worker has cores, unless a machine's ranks are enough to keep those busy. */
static uint32_t count_local_lanes(const struct bpsr_sched *sched) {
    int64_t lanes = BPSR_MAX_CORES;
    for (uint32_t rank = 0; rank < sched->assembly.worker_total; rank++) {
        const struct bpsr_node *node = bpsr_node_at(sched, rank);
        lanes = bpsr_clamp(ENOUGH_LOCAL_LANES / node->applicant.local_size, 1,
                           bpsr_min(lanes, node->service.lane_count));
    }
    return sched->has_local_stage ? (uint32_t)lanes : 0;
}

static void list_shares(const struct bpsr_sched *sched, struct bpsr_placement *placement) {
    for (uint32_t number = 0; number < bpsr_node_count(sched); number++) {
        struct bpsr_node *node = bpsr_node_at(sched, number);
        node->serves = node->weight > 0;
        placement->server_count +=
            bpsr_node_is_present_server(node) && (node->serves || !node->is_retiring);
        if (node->serves)
            placement->shares[placement->share_count++] = (struct bpsr_share){
                .node = number,
                .machine = node->machine != NULL ? node->machine->machine : BPSR_NO_MACHINE,
                .weight = node->weight,
                .service = node->service};
    }
}

static void send_placement(struct bpsr_sched *sched) {
    size_t most_shares = (size_t)bpsr_max(bpsr_node_count(sched), 1);
    int32_t asked_bytes = sched->assembly.partition_bytes.value;
    struct bpsr_placement placement = {
        .partition_bytes = asked_bytes != BPSR_UNSET ? asked_bytes : BPSR_DEFAULT_PARTITION_BYTES,
        .local_lanes = count_local_lanes(sched),
        .dials_near = sched->dials_near,
        .shares = calloc(most_shares, sizeof(struct bpsr_share))};
    size_t capacity = sizeof placement + most_shares * sizeof(struct bpsr_share);
    struct bpsr_codec codec = bpsr_writer(malloc(capacity), capacity);
    if (placement.shares == NULL || codec.bytes == NULL) {
        bpsr_sched_fail_for_memory(sched);
    } else {
        list_shares(sched, &placement);
        bpsr_placement_size_pieces(&placement);
        bpsr_code_placement(&codec, &placement);
        struct bpsr_frame frame = {
            .kind = BPSR_FRAME_PLACEMENT, .length = codec.used, .index = ++sched->epoch};
        sched->server_count = placement.server_count;
        bpsr_epochs_ask_ranks(sched, BPSR_STEP_LINKING, &frame, codec.bytes);
        if (sched->measures)
            bpsr_gauge_await_lanes(sched);
    }
    free(codec.bytes);
    free(placement.shares);
}

/* A worker listens only once it has a share. False without the memory. */
static bool ask_for_service(struct bpsr_node *node) {
    bool must_listen = node->weight > 0 || !bpsr_node_is_worker(node);
    if (node->left || (node->has_roster && (node->listens || !must_listen)))
        return true;
    /* Its answer to the roster must come first. */
    if (node->awaited)
        return true;
    node->listens = must_listen;
    node->awaited = true;
    if (node->has_roster) {
        bpsr_link_send(&node->link, &(struct bpsr_frame){.kind = BPSR_FRAME_SERVE}, NULL);
        return true;
    }
    node->has_roster = true;
    return bpsr_startup_send_roster(node);
}

void bpsr_epochs_place(struct bpsr_sched *sched) {
    bool has_memory = bpsr_spares_seat(sched);
    bpsr_timer_stop(sched->core, &sched->gauge.patience);
    sched->measures = bpsr_gauge_is_due(sched);
    if (sched->measures) {
        bpsr_gauge_deal(sched);
    } else if (!bpsr_shares_deal(sched)) {
        bpsr_sched_fail(sched,
                        &(struct bpsr_fault){
                            .status = BPSR_ERR_CONFIG,
                            .text = "nobody would sum: BPSR_EMBED_SERVER is 0 on every worker, and "
                                    "the job has no server; unset it, or set DMLC_NUM_SERVER and "
                                    "start bpsr-server"});
        return;
    }
    sched->awaited = 0;
    for (uint32_t number = 0; has_memory && number < bpsr_node_count(sched); number++) {
        struct bpsr_node *node = bpsr_node_at(sched, number);
        node->awaited &= sched->step == BPSR_STEP_SERVING && !node->left;
        has_memory = ask_for_service(node);
        sched->awaited += node->awaited;
    }
    sched->step = BPSR_STEP_SERVING;
    if (!has_memory)
        bpsr_sched_fail_for_memory(sched);
    else if (sched->awaited == 0)
        send_placement(sched);
}

/* ---- Starting ---- */

static void become_steady(struct bpsr_sched *sched) {
    sched->step = BPSR_STEP_STEADY;
    sched->listener.expects_few = true;
    sched->listener.refusals = 0;
    bpsr_timer_stop(sched->core, &sched->join_deadline);
    bpsr_epochs_review(sched);
}

static void start_job(struct bpsr_sched *sched) {
    sched->phase = BPSR_SCHED_RUNNING;
    bpsr_timer_stop(sched->core, &sched->reminder);
    if (!sched->embedded)
        bpsr_log(sched->log, BPSR_LOG_INFO, "started %u ranks on %u machines, with %u servers",
                 sched->assembly.worker_total, sched->assembly.machine_total, sched->server_count);
    become_steady(sched);
}

static void start_epoch(struct bpsr_sched *sched) {
    struct bpsr_frame frame = {.kind = BPSR_FRAME_START,
                               .index = sched->epoch,
                               .value = sched->measures ? BPSR_START_MEASURES : 0};
    bool resumes = sched->phase == BPSR_SCHED_RUNNING && !sched->measures;
    for (uint32_t number = 0; number < bpsr_node_count(sched); number++)
        bpsr_node_at(sched, number)->is_new = false;
    tell_servers(sched, &frame);
    bpsr_epochs_ask_ranks(sched, resumes ? BPSR_STEP_RESUMING : BPSR_STEP_STEADY, &frame, NULL);
    if (sched->measures) {
        bpsr_gauge_begin(sched);
    } else if (resumes) {
        bpsr_spares_release(sched);
        bpsr_log(sched->log, BPSR_LOG_NOTICE, "the job goes on with %u server%s",
                 sched->server_count, bpsr_plural(sched->server_count));
    } else {
        start_job(sched);
    }
}

/* ---- Ending ---- */

static void change_is_late(struct bpsr_timer *timer) {
    struct bpsr_sched *sched = BPSR_CONTAINER(timer, struct bpsr_sched, join_deadline);
    struct bpsr_fault fault;
    bpsr_fail(&fault, BPSR_ERR_TIMEOUT,
              "a change of servers didn't end within %g s (the scheduler's BPSR_OP_TIMEOUT)",
              bpsr_seconds(sched->settings->op_timeout_ns));
    if (sched->step == BPSR_STEP_SERVING || sched->step == BPSR_STEP_LINKING) {
        bpsr_sched_fail_unassembled(sched, &fault);
        return;
    }
    /* Every rank waits for the slowest node, so those that haven't answered say nothing of it. */
    bpsr_text_append(fault.text, sizeof fault.text,
                     ": %s; look for a very slow node or link, or raise it",
                     sched->step == BPSR_STEP_MEASURING
                         ? "a server was being measured"
                         : "operations and the servers' state were still on their way");
    bpsr_sched_fail(sched, &fault);
}

static bool wants_change(const struct bpsr_sched *sched) {
    bool has_retirer = false;
    for (uint32_t number = 0; number < bpsr_node_count(sched); number++)
        has_retirer |=
            bpsr_node_at(sched, number)->is_retiring && !bpsr_node_at(sched, number)->left;
    return sched->unseated > 0 || bpsr_gauge_is_due(sched) ||
           (has_retirer && bpsr_shares_can_spare(sched));
}

void bpsr_epochs_review(struct bpsr_sched *sched) {
    if (sched->phase != BPSR_SCHED_RUNNING || sched->step != BPSR_STEP_STEADY)
        return;
    bpsr_spares_release(sched);
    if (sched->ranks_left > 0 || !wants_change(sched)) {
        bpsr_spares_explain_delay(sched);
        return;
    }
    bpsr_epochs_ask_ranks(sched, BPSR_STEP_PROPOSING,
                          &(struct bpsr_frame){.kind = BPSR_FRAME_PROPOSE}, NULL);
    bpsr_timer_start(sched->core, &sched->join_deadline, sched->settings->op_timeout_ns,
                     change_is_late);
}

/* A rank that has agreed to a change stays until it is over, so only a proposal can be upset. */
void bpsr_epochs_note_leaver(struct bpsr_sched *sched) {
    if (sched->step != BPSR_STEP_PROPOSING)
        return;
    bpsr_epochs_ask_ranks(sched, BPSR_STEP_STEADY,
                          &(struct bpsr_frame){.kind = BPSR_FRAME_WITHDRAW}, NULL);
    become_steady(sched);
}

static void pause_ranks(struct bpsr_sched *sched) {
    struct bpsr_frame frame = {.kind = BPSR_FRAME_PAUSE};
    tell_servers(sched, &frame);
    bpsr_epochs_ask_ranks(sched, BPSR_STEP_DRAINING, &frame, NULL);
}

/* ---- Replies ---- */

static void take_next_step(struct bpsr_sched *sched) {
    switch (sched->step) {
    case BPSR_STEP_LINKING:
        start_epoch(sched);
        break;
    case BPSR_STEP_RESUMING:
        become_steady(sched);
        break;
    case BPSR_STEP_MEASURING:
        if (!bpsr_gauge_go_on(sched))
            pause_ranks(sched);
        break;
    case BPSR_STEP_PROPOSING:
        pause_ranks(sched);
        break;
    default:
        bpsr_epochs_place(sched);
    }
}

bool bpsr_epochs_frame(struct bpsr_node *node, const struct bpsr_frame *frame,
                       struct bpsr_codec *body) {
    static const uint32_t replies[] = {
        [BPSR_STEP_SERVING] = BPSR_FRAME_SERVING,    [BPSR_STEP_LINKING] = BPSR_FRAME_LINKED,
        [BPSR_STEP_MEASURING] = BPSR_FRAME_MEASURED, [BPSR_STEP_RESUMING] = BPSR_FRAME_READY,
        [BPSR_STEP_PROPOSING] = BPSR_FRAME_READY,    [BPSR_STEP_DRAINING] = BPSR_FRAME_DRAINED};
    struct bpsr_sched *sched = node->sched;
    bool failed_dial = frame->kind == BPSR_FRAME_UNREACHABLE || frame->kind == BPSR_FRAME_APART;
    if (frame->kind == BPSR_FRAME_RETIRE)
        return bpsr_spares_retire(node);
    if (frame->kind == BPSR_FRAME_SLOWED && sched->phase == BPSR_SCHED_RUNNING) {
        bpsr_gauge_repeat(sched);
        return true;
    }
    /* These answer a placement that has been replaced, or a proposal that has been withdrawn. */
    if ((failed_dial || frame->kind == BPSR_FRAME_LINKED) && sched->epoch > 0 &&
        (frame->index < sched->epoch || sched->step == BPSR_STEP_SERVING))
        return true;
    if (frame->kind == BPSR_FRAME_READY && sched->step == BPSR_STEP_STEADY)
        return sched->ranks_left > 0;
    if (!node->awaited || (failed_dial ? BPSR_FRAME_LINKED : frame->kind) != replies[sched->step])
        return false;
    if (failed_dial)
        return bpsr_startup_route_round(node, frame, body);
    if (frame->kind == BPSR_FRAME_SERVING)
        bpsr_code_service(body, &node->service);
    else if (frame->kind == BPSR_FRAME_MEASURED)
        bpsr_gauge_note(sched, frame);
    if (body->bad)
        return false;
    node->awaited = false;
    if (--sched->awaited == 0)
        take_next_step(sched);
    return true;
}
