/* From a complete assembly to a running job: the roster, the placement, and the start. */
#include "sched/node.h"

#include <stdlib.h>

#include "reactor/socket.h"
#include "sched/placement.h"

static void fail_for_memory(struct bpsr_sched *sched) {
    struct bpsr_fault fault;
    bpsr_fail(&fault, BPSR_ERR_RESOURCE, "the scheduler ran out of memory");
    bpsr_sched_fail(sched, &fault);
}

/* Makes the first willing rank of each machine a server too, while the weights give it a share.
 * Returns how many nodes serve. */
static uint32_t choose_servers(struct bpsr_sched *sched) {
    const struct bpsr_assembly *assembly = &sched->assembly;
    bool embed = bpsr_machine_weight(assembly->machine_total, assembly->server_total) > 0;
    uint32_t count = 0;
    for (uint32_t number = 0; number < bpsr_node_count(sched); number++) {
        struct bpsr_node *node = bpsr_node_at(sched, number);
        struct bpsr_applicant *first = node->applicant.first_on_machine;
        node->serves = !bpsr_node_is_worker(node) ||
                       (embed && node->applicant.join.may_serve && !first->machine_serves);
        if (node->serves && first != NULL)
            first->machine_serves = true;
        node->awaited = node->serves;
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
    size_t capacity = sizeof roster + roster.size * sizeof(uint32_t);
    uint8_t *body = malloc(capacity);
    if (body == NULL || bpsr_random(&roster.job, sizeof roster.job) != 0) {
        free(body);
        fail_for_memory(sched);
        return;
    }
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
}

void bpsr_startup_begin(struct bpsr_sched *sched) {
    struct bpsr_fault fault;
    sched->seats = calloc(bpsr_node_count(sched), sizeof(struct bpsr_applicant *));
    sched->machine_of = calloc(sched->assembly.worker_total, sizeof(uint32_t));
    if (sched->seats == NULL || sched->machine_of == NULL) {
        fail_for_memory(sched);
        return;
    }
    if (bpsr_assembly_seat(&sched->assembly, sched->seats, sched->machine_of, &fault) != 0) {
        bpsr_sched_fail(sched, &fault);
        return;
    }
    sched->phase = BPSR_SCHED_AWAITING_SERVICES;
    sched->awaited = choose_servers(sched);
    if (sched->awaited > 0) {
        send_rosters(sched);
        return;
    }
    bpsr_fail(&fault, BPSR_ERR_CONFIG,
              "nobody would sum: BPSR_EMBED_SERVER is 0 on every worker, and the job has no "
              "server; unset it, or set DMLC_NUM_SERVER and start bpsr-server");
    bpsr_sched_fail(sched, &fault);
}

static void weigh_servers(const struct bpsr_sched *sched, struct bpsr_placement *placement) {
    uint32_t machines = sched->assembly.machine_total, servers = sched->assembly.server_total;
    for (uint32_t number = 0; number < bpsr_node_count(sched); number++) {
        const struct bpsr_node *node = bpsr_node_at(sched, number);
        bool worker = bpsr_node_is_worker(node);
        if (node->serves)
            placement->shares[placement->share_count++] = (struct bpsr_share){
                .node = number,
                .machine = worker ? sched->machine_of[number] : BPSR_NO_MACHINE,
                .weight = (worker ? bpsr_machine_weight : bpsr_server_weight)(machines, servers),
                .service = node->service};
    }
}

static void begin_epoch(struct bpsr_sched *sched) {
    int32_t asked_bytes = sched->assembly.partition_bytes.value;
    struct bpsr_placement placement = {
        .partition_bytes = asked_bytes != BPSR_UNSET ? asked_bytes : BPSR_DEFAULT_PARTITION_BYTES,
        .shares = calloc(bpsr_node_count(sched), sizeof(struct bpsr_share))};
    size_t capacity = sizeof placement + bpsr_node_count(sched) * sizeof(struct bpsr_share);
    struct bpsr_codec codec = bpsr_writer(malloc(capacity), capacity);
    if (placement.shares == NULL || codec.bytes == NULL) {
        fail_for_memory(sched);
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
        bpsr_sched_fail(sched, fault);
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

bool bpsr_startup_frame(struct bpsr_node *node, const struct bpsr_frame *frame,
                        struct bpsr_codec *body) {
    struct bpsr_sched *sched = node->sched;
    bool serving = frame->kind == BPSR_FRAME_SERVING;
    if (!serving && frame->index < sched->epoch)
        return true;
    if (!node->awaited ||
        sched->phase != (serving ? BPSR_SCHED_AWAITING_SERVICES : BPSR_SCHED_AWAITING_LANES))
        return false;
    if (frame->kind == BPSR_FRAME_UNREACHABLE) {
        struct bpsr_fault fault;
        bpsr_code_fault(body, &fault);
        if (body->bad || frame->value >= bpsr_node_count(sched) ||
            !bpsr_node_at(sched, frame->value)->serves)
            return false;
        route_around(node, bpsr_node_at(sched, frame->value), &fault);
        return true;
    }
    if (serving)
        bpsr_code_service(body, &node->service);
    if (body->bad)
        return false;
    node->awaited = false;
    if (--sched->awaited == 0)
        (serving ? begin_epoch : start_job)(sched);
    return true;
}
