/* From a complete assembly to its first epoch: seats, rosters, and ways round failed dials. */
#include "sched/epochs.h"

#include <stdlib.h>

#include "reactor/random.h"
#include "reactor/socket.h"

bool bpsr_startup_send_roster(struct bpsr_node *node) {
    const struct bpsr_sched *sched = node->sched;
    const struct bpsr_assembly *assembly = &sched->assembly;
    struct bpsr_roster roster = {.job = sched->job,
                                 .node = node->applicant.number,
                                 .serves = node->listens,
                                 .local_rank = node->applicant.local_rank,
                                 .local_size = node->applicant.local_size,
                                 .size = assembly->worker_total,
                                 .machine_count = assembly->machine_total,
                                 .server_count = assembly->server_total,
                                 .machine_of = sched->machine_of};
    size_t capacity = sizeof roster + roster.size * sizeof(uint32_t) +
                      roster.machine_count * (sizeof(uint16_t) + BPSR_HOST_NAME_BYTES);
    roster.host_names = calloc(roster.machine_count, sizeof *roster.host_names);
    struct bpsr_codec codec = bpsr_writer(malloc(capacity), capacity);
    bool has_memory = codec.bytes != NULL && roster.host_names != NULL;
    for (uint32_t rank = 0; has_memory && rank < roster.size; rank++)
        bpsr_text_copy(roster.host_names[roster.machine_of[rank]].text, BPSR_HOST_NAME_BYTES,
                       sched->seats[rank]->join.host_name);
    if (has_memory) {
        bpsr_code_roster(&codec, &roster);
        bpsr_link_send(&node->link,
                       &(struct bpsr_frame){.kind = BPSR_FRAME_ROSTER, .length = codec.used},
                       codec.bytes);
    }
    free(codec.bytes);
    free(roster.host_names);
    return has_memory;
}

void bpsr_startup_begin(struct bpsr_sched *sched) {
    struct bpsr_fault fault;
    sched->seats = calloc(bpsr_node_count(sched), sizeof(struct bpsr_applicant *));
    sched->machine_of = calloc(sched->assembly.worker_total, sizeof(uint32_t));
    if (sched->seats == NULL || sched->machine_of == NULL ||
        bpsr_random(&sched->job, sizeof sched->job) != 0) {
        bpsr_sched_fail_for_memory(sched);
        return;
    }
    bpsr_reactor_note_run(sched->core->reactor, sched->job);
    if (bpsr_assembly_seat(&sched->assembly, sched->seats, sched->machine_of, &fault) != 0) {
        bpsr_sched_fail(sched, &fault);
        return;
    }
    sched->phase = BPSR_SCHED_STARTING;
    sched->dials_near = true;
    /* A job of one machine has servers only if it asked for them to be used. */
    sched->has_local_stage = sched->assembly.machine_total > 1 || sched->assembly.server_total == 0;
    for (uint32_t number = 0; number < bpsr_node_count(sched); number++)
        bpsr_shares_locate(bpsr_node_at(sched, number));
    bpsr_epochs_place(sched);
}

static bool has_server(const struct bpsr_sched *sched) {
    for (uint32_t number = 0; number < bpsr_node_count(sched); number++) {
        if (bpsr_node_is_present_server(bpsr_node_at(sched, number)))
            return true;
    }
    return false;
}

/* Workers that can't reach one another can still use the servers alone. */
static void route_around(struct bpsr_node *reporter, struct bpsr_node *target,
                         struct bpsr_fault *fault) {
    struct bpsr_sched *sched = reporter->sched;
    bpsr_fault_reword(fault, "%s can't reach %s at %s: %s", bpsr_node_name(reporter).text,
                      bpsr_node_name(target).text,
                      bpsr_endpoint_text(&target->service.endpoint).text, fault->text);
    if (!bpsr_node_is_worker(target) || !has_server(sched)) {
        bpsr_text_append(fault->text, sizeof fault->text,
                         "; open that port (DMLC_PORT fixes it), or correct the address with "
                         "DMLC_NODE_HOST%s",
                         bpsr_node_is_worker(target) ? ", or add a bpsr-server" : "");
        if (!bpsr_spares_forget(target, fault))
            bpsr_verdict_inquire(reporter, target, fault, fault);
        return;
    }
    bpsr_text_append(fault->text, sizeof fault->text,
                     "; only the servers will sum (BPSR_EMBED_SERVER=0 skips this attempt)");
    bpsr_link_send_fault(&bpsr_node_at(sched, 0)->link,
                         (struct bpsr_frame){.kind = BPSR_FRAME_WAITING}, fault);
    sched->workers_are_unreachable = true;
    bpsr_epochs_place(sched);
}

/* Nodes that count as one machine may be different users, or in different containers. */
static void route_apart(struct bpsr_node *reporter, struct bpsr_node *target,
                        struct bpsr_fault *fault) {
    struct bpsr_sched *sched = reporter->sched;
    sched->dials_near = false;
    sched->has_local_stage &= !bpsr_node_is_worker(target);
    bpsr_fault_reword(
        fault,
        "%s can't share memory with %s, which counts as on its machine: %s; the job uses the "
        "network instead, which is slower; run them as one user in one network namespace",
        bpsr_node_name(reporter).text, bpsr_node_name(target).text, fault->text);
    bpsr_link_send_fault(&bpsr_node_at(sched, 0)->link,
                         (struct bpsr_frame){.kind = BPSR_FRAME_WAITING}, fault);
    bpsr_epochs_place(sched);
}

bool bpsr_startup_route_round(struct bpsr_node *node, const struct bpsr_frame *frame,
                              struct bpsr_codec *body) {
    struct bpsr_sched *sched = node->sched;
    struct bpsr_fault fault;
    bpsr_code_fault(body, &fault);
    if (body->bad || frame->value >= bpsr_node_count(sched))
        return false;
    struct bpsr_node *target = bpsr_node_at(sched, frame->value);
    bool apart = frame->kind == BPSR_FRAME_APART;
    if (apart ? !sched->dials_near && !(sched->has_local_stage && bpsr_node_is_worker(target))
              : !target->serves)
        return false;
    if (!apart && sched->measures && target == sched->gauge.reference)
        bpsr_gauge_do_without_reference(sched);
    else
        (apart ? route_apart : route_around)(node, target, &fault);
    return true;
}
