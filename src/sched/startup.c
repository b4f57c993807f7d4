/* From a complete assembly to a running job: the roster, the placement, and the start. */
#include "sched/node.h"

#include <stdlib.h>

#include "reactor/socket.h"
#include "sched/placement.h"

enum {
    WEIGHT_SCALE = 64, /* So that a machine's weight can be divided among its servers. */
    ENOUGH_LOCAL_LANES = 32,
};

/* A bpsr-server belongs to a worker machine if that is the only one on its host. */
static struct bpsr_applicant *find_machine(const struct bpsr_sched *sched,
                                           const struct bpsr_node *node) {
    if (bpsr_node_is_worker(node))
        return node->applicant.first_on_machine;
    struct bpsr_applicant *found = NULL;
    for (uint32_t rank = 0; rank < sched->assembly.worker_total; rank++) {
        const struct bpsr_applicant *worker = sched->seats[rank];
        if (!bpsr_id_equal(worker->join.host, node->applicant.join.host))
            continue;
        if (found != NULL && found != worker->first_on_machine)
            return NULL;
        found = worker->first_on_machine;
    }
    return found;
}

/* A worker machine's share, while the weights give it one, goes to the bpsr-servers on it or else
 * to its first willing rank. Returns how many nodes serve. */
static uint32_t choose_servers(struct bpsr_sched *sched) {
    const struct bpsr_assembly *assembly = &sched->assembly;
    for (uint32_t number = 0; number < bpsr_node_count(sched); number++) {
        struct bpsr_node *node = bpsr_node_at(sched, number);
        node->awaited = true;
        node->machine = find_machine(sched, node);
        node->serves = !bpsr_node_is_worker(node);
        if (node->serves)
            ++*(node->machine != NULL ? &node->machine->servers_here : &sched->spare_servers);
    }
    uint32_t count = assembly->server_total;
    bool embed = bpsr_machine_weight(assembly->machine_total, sched->spare_servers) > 0;
    for (uint32_t rank = 0; embed && rank < assembly->worker_total; rank++) {
        struct bpsr_node *node = bpsr_node_at(sched, rank);
        BPSR_ASSERT(node->machine != NULL);
        node->serves = node->applicant.join.may_serve && node->machine->servers_here == 0;
        node->machine->servers_here += node->serves;
        count += node->serves;
    }
    return count;
}

static void send_rosters(struct bpsr_sched *sched) {
    const struct bpsr_assembly *assembly = &sched->assembly;
    struct bpsr_roster roster = {.size = assembly->worker_total,
                                 .machine_count = assembly->machine_total,
                                 .server_count = assembly->server_total,
                                 .machine_of = sched->machine_of};
    size_t capacity = sizeof roster + roster.size * sizeof(uint32_t) +
                      roster.machine_count * (sizeof(uint16_t) + BPSR_HOST_NAME_BYTES);
    roster.host_names = calloc(roster.machine_count, sizeof *roster.host_names);
    uint8_t *body = malloc(capacity);
    if (body == NULL || roster.host_names == NULL ||
        bpsr_random(&roster.job, sizeof roster.job) != 0) {
        free(body);
        free(roster.host_names);
        bpsr_sched_fail_for_memory(sched);
        return;
    }
    for (uint32_t rank = 0; rank < roster.size; rank++)
        bpsr_text_copy(roster.host_names[roster.machine_of[rank]].text, BPSR_HOST_NAME_BYTES,
                       sched->seats[rank]->join.host_name);
    for (roster.node = 0; roster.node < bpsr_node_count(sched); roster.node++) {
        struct bpsr_node *node = bpsr_node_at(sched, roster.node);
        roster.serves = node->serves;
        roster.local_rank = node->applicant.local_rank;
        roster.local_size = node->applicant.local_size;
        struct bpsr_codec codec = bpsr_writer(body, capacity);
        bpsr_code_roster(&codec, &roster);
        bpsr_link_send(&node->link,
                       &(struct bpsr_frame){.kind = BPSR_FRAME_ROSTER, .length = codec.used}, body);
    }
    free(body);
    free(roster.host_names);
}

void bpsr_startup_begin(struct bpsr_sched *sched) {
    struct bpsr_fault fault;
    sched->seats = calloc(bpsr_node_count(sched), sizeof(struct bpsr_applicant *));
    sched->machine_of = calloc(sched->assembly.worker_total, sizeof(uint32_t));
    if (sched->seats == NULL || sched->machine_of == NULL) {
        bpsr_sched_fail_for_memory(sched);
        return;
    }
    if (bpsr_assembly_seat(&sched->assembly, sched->seats, sched->machine_of, &fault) != 0) {
        bpsr_sched_fail(sched, &fault);
        return;
    }
    sched->phase = BPSR_SCHED_AWAITING_SERVICES;
    sched->awaited = bpsr_node_count(sched);
    sched->dials_near = true;
    /* A job of one machine has servers only if it asked for them to be used. */
    sched->has_local_stage = sched->assembly.machine_total > 1 || sched->assembly.server_total == 0;
    if (choose_servers(sched) > 0) {
        send_rosters(sched);
        return;
    }
    bpsr_fail(&fault, BPSR_ERR_CONFIG,
              "nobody would sum: BPSR_EMBED_SERVER is 0 on every worker, and the job has no "
              "server; unset it, or set DMLC_NUM_SERVER and start bpsr-server");
    bpsr_sched_fail(sched, &fault);
}

static uint32_t weigh(const struct bpsr_sched *sched, const struct bpsr_node *node) {
    uint32_t machines = sched->assembly.machine_total;
    if (node->machine == NULL)
        return WEIGHT_SCALE * bpsr_server_weight(machines, sched->spare_servers);
    uint32_t weight = WEIGHT_SCALE * bpsr_machine_weight(machines, sched->spare_servers);
    return (weight + node->machine->servers_here - 1) / node->machine->servers_here;
}

static void weigh_servers(const struct bpsr_sched *sched, struct bpsr_placement *placement) {
    for (uint32_t number = 0; number < bpsr_node_count(sched); number++) {
        const struct bpsr_node *node = bpsr_node_at(sched, number);
        if (node->serves && weigh(sched, node) > 0)
            placement->shares[placement->share_count++] = (struct bpsr_share){
                .node = number,
                .machine = node->machine != NULL ? node->machine->machine : BPSR_NO_MACHINE,
                .weight = weigh(sched, node),
                .service = node->service};
    }
}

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

static void begin_epoch(struct bpsr_sched *sched) {
    int32_t asked_bytes = sched->assembly.partition_bytes.value;
    struct bpsr_placement placement = {
        .partition_bytes = asked_bytes != BPSR_UNSET ? asked_bytes : BPSR_DEFAULT_PARTITION_BYTES,
        .local_lanes = count_local_lanes(sched),
        .dials_near = sched->dials_near,
        .shares = calloc(bpsr_node_count(sched), sizeof(struct bpsr_share))};
    size_t capacity = sizeof placement + bpsr_node_count(sched) * sizeof(struct bpsr_share);
    struct bpsr_codec codec = bpsr_writer(malloc(capacity), capacity);
    if (placement.shares == NULL || codec.bytes == NULL) {
        bpsr_sched_fail_for_memory(sched);
    } else {
        weigh_servers(sched, &placement);
        bpsr_placement_size_pieces(&placement);
        bpsr_code_placement(&codec, &placement);
        struct bpsr_frame frame = {
            .kind = BPSR_FRAME_PLACEMENT, .length = codec.used, .index = ++sched->epoch};
        sched->phase = BPSR_SCHED_AWAITING_LANES;
        sched->awaited = sched->assembly.worker_total;
        for (uint32_t rank = 0; rank < sched->assembly.worker_total; rank++) {
            bpsr_node_at(sched, rank)->awaited = true;
            bpsr_link_send(&bpsr_node_at(sched, rank)->link, &frame, codec.bytes);
        }
    }
    free(codec.bytes);
    free(placement.shares);
}

static void start_job(struct bpsr_sched *sched) {
    sched->phase = BPSR_SCHED_RUNNING;
    sched->listener.expects_few = true;
    bpsr_timer_stop(sched->core, &sched->reminder);
    bpsr_timer_stop(sched->core, &sched->join_deadline);
    for (uint32_t number = 0; number < bpsr_node_count(sched); number++)
        bpsr_link_send(&bpsr_node_at(sched, number)->link,
                       &(struct bpsr_frame){.kind = BPSR_FRAME_START, .index = sched->epoch}, NULL);
    if (!sched->embedded)
        bpsr_log(sched->log, BPSR_LOG_INFO, "started %u ranks on %u machines, with %u servers",
                 sched->assembly.worker_total, sched->assembly.machine_total,
                 sched->assembly.server_total);
}

/* Workers that can't reach one another can still use the servers alone. */
static void route_around(struct bpsr_node *reporter, struct bpsr_node *target,
                         struct bpsr_fault *fault) {
    struct bpsr_sched *sched = reporter->sched;
    bpsr_fail(fault, fault->status, "%s can't reach %s at %s: %s", bpsr_node_name(reporter).text,
              bpsr_node_name(target).text, bpsr_endpoint_text(&target->service.endpoint).text,
              fault->text);
    if (!bpsr_node_is_worker(target) || sched->assembly.server_total == 0) {
        bpsr_text_append(fault->text, sizeof fault->text,
                         "; open that port (DMLC_PORT fixes it), or correct the address with "
                         "DMLC_NODE_HOST%s",
                         bpsr_node_is_worker(target) ? ", or add a bpsr-server" : "");
        bpsr_verdict_inquire(reporter, target, fault, fault);
        return;
    }
    bpsr_text_append(fault->text, sizeof fault->text,
                     "; only the servers will sum (BPSR_EMBED_SERVER=0 skips this attempt)");
    bpsr_link_send_fault(&bpsr_node_at(sched, 0)->link,
                         (struct bpsr_frame){.kind = BPSR_FRAME_WAITING}, fault);
    for (uint32_t rank = 0; rank < sched->assembly.worker_total; rank++)
        bpsr_node_at(sched, rank)->serves = false;
    begin_epoch(sched);
}

/* Nodes that count as one machine may be different users, or in different containers. */
static void route_apart(struct bpsr_node *reporter, struct bpsr_node *target,
                        struct bpsr_fault *fault) {
    struct bpsr_sched *sched = reporter->sched;
    sched->dials_near = false;
    sched->has_local_stage &= !bpsr_node_is_worker(target);
    bpsr_fail(fault, fault->status,
              "%s can't share memory with %s, which counts as on its machine: %s; the job uses the "
              "network instead, which is slower; run them as one user in one network namespace",
              bpsr_node_name(reporter).text, bpsr_node_name(target).text, fault->text);
    bpsr_link_send_fault(&bpsr_node_at(sched, 0)->link,
                         (struct bpsr_frame){.kind = BPSR_FRAME_WAITING}, fault);
    begin_epoch(sched);
}

static bool on_failed_dial(struct bpsr_node *node, const struct bpsr_frame *frame,
                           struct bpsr_codec *body) {
    const struct bpsr_sched *sched = node->sched;
    struct bpsr_fault fault;
    bpsr_code_fault(body, &fault);
    if (body->bad || frame->value >= bpsr_node_count(sched))
        return false;
    struct bpsr_node *target = bpsr_node_at(sched, frame->value);
    bool apart = frame->kind == BPSR_FRAME_APART;
    if (apart ? !sched->dials_near && !(sched->has_local_stage && bpsr_node_is_worker(target))
              : !target->serves)
        return false;
    (apart ? route_apart : route_around)(node, target, &fault);
    return true;
}

bool bpsr_startup_frame(struct bpsr_node *node, const struct bpsr_frame *frame,
                        struct bpsr_codec *body) {
    struct bpsr_sched *sched = node->sched;
    bool serving = frame->kind == BPSR_FRAME_SERVING;
    if (!serving && frame->index < sched->epoch)
        return true;
    if (!node->awaited ||
        sched->phase != (serving ? BPSR_SCHED_AWAITING_SERVICES : BPSR_SCHED_AWAITING_LANES))
        return false;
    if (frame->kind == BPSR_FRAME_UNREACHABLE || frame->kind == BPSR_FRAME_APART)
        return on_failed_dial(node, frame, body);
    if (serving)
        bpsr_code_service(body, &node->service);
    if (body->bad)
        return false;
    node->awaited = false;
    if (--sched->awaited == 0)
        (serving ? begin_epoch : start_job)(sched);
    return true;
}
