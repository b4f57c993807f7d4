/* GROUP_FAULT: one group's failure, which is no failure of the job. */
#include "sched/node.h"

/* For a late rank's last results, which may still be on their way. */
#define GRACE_NS (2 * BPSR_SECOND)

static void keep_failure(struct bpsr_node *reporter, const struct bpsr_failure *failure) {
    struct bpsr_sched *sched = reporter->sched;
    static const struct bpsr_rank_set nobody;
    bool are_known = memcmp(&failure->late, &nobody, sizeof nobody) != 0;
    sched->world_fault = failure->fault;
    for (uint32_t rank = 0; rank < sched->assembly.worker_total; rank++) {
        struct bpsr_node *node = bpsr_node_at(sched, rank);
        node->is_late = are_known ? bpsr_rank_set_has(&failure->late, rank) : node != reporter;
    }
}

bool bpsr_groups_pass_fault_on(struct bpsr_node *reporter, const struct bpsr_frame *frame,
                               struct bpsr_codec *body) {
    struct bpsr_sched *sched = reporter->sched;
    struct bpsr_group_fault fault = {0};
    bpsr_code_group_fault(body, &fault);
    if (body->bad || !bpsr_node_is_worker(reporter) || sched->seats == NULL)
        return false;
    bool is_world = bpsr_id_equal(fault.group, (struct bpsr_id){0, 0});
    /* All the ranks that were waiting report at once. */
    bool is_repeat = is_world ? sched->world_fault.status != 0
                              : bpsr_id_equal(fault.group, sched->last_failed_group);
    if (is_repeat || sched->phase == BPSR_SCHED_ENDING)
        return true;
    if (is_world)
        keep_failure(reporter, &fault.failure);
    else
        sched->last_failed_group = fault.group;
    if (!sched->embedded)
        bpsr_log(sched->log, BPSR_LOG_WARNING, "%s", fault.failure.fault.text);
    for (uint32_t rank = 0; rank < sched->assembly.worker_total; rank++) {
        struct bpsr_node *member = bpsr_node_at(sched, rank);
        if (member != reporter && !member->left && bpsr_rank_set_has(&fault.members, rank))
            bpsr_link_send(&member->link, frame, body->bytes);
    }
    bpsr_groups_note_leaver(sched);
    return true;
}

static void give_up_on_late_ranks(struct bpsr_timer *timer) {
    struct bpsr_sched *sched = BPSR_CONTAINER(timer, struct bpsr_sched, reminder);
    bpsr_sched_fail(sched, &sched->world_fault);
}

void bpsr_groups_note_leaver(struct bpsr_sched *sched) {
    if (sched->world_fault.status == 0)
        return;
    for (uint32_t rank = 0; rank < sched->assembly.worker_total; rank++) {
        const struct bpsr_node *node = bpsr_node_at(sched, rank);
        if (!node->left && !node->is_late)
            return;
    }
    bpsr_timer_start(sched->core, &sched->reminder, GRACE_NS, give_up_on_late_ranks);
}
