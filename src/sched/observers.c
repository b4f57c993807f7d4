/* Those who ask how the job is doing. Each gets one overview and the nodes' next reports, so that
 * however many ask, a node owes at most one report, and the scheduler keeps none. */
#include "sched/jobs.h"

#include <stdlib.h>

#define OBSERVATION_NS (5 * BPSR_SECOND)

enum {
    MOST_OBSERVERS = 16
};

static struct bpsr_listed_node list_node(const struct bpsr_node *node) {
    struct bpsr_listed_node listed = {.role = (uint32_t)node->applicant.join.role,
                                      .machine = node->machine != NULL ? node->machine->machine
                                                                       : BPSR_NO_MACHINE,
                                      .serves = node->serves,
                                      .has_left = node->left,
                                      .process = node->applicant.join.process};
    bpsr_text_copy(listed.host_name, sizeof listed.host_name, node->applicant.join.host_name);
    bpsr_text_copy(listed.address, sizeof listed.address, node->address);
    return listed;
}

static void send_overview(struct bpsr_node *observer) {
    const struct bpsr_sched *sched = observer->sched;
    struct bpsr_overview overview = {
        .is_running = sched->phase == BPSR_SCHED_RUNNING,
        .nodes = calloc(bpsr_node_count(sched) + 1, sizeof *overview.nodes)};
    size_t capacity = sizeof overview + bpsr_node_count(sched) * sizeof *overview.nodes + 64;
    struct bpsr_codec codec = bpsr_writer(malloc(capacity), capacity);
    if (overview.nodes == NULL || codec.bytes == NULL) {
        bpsr_link_close(&observer->link);
    } else {
        bpsr_jobs_list(sched, &overview);
        if (!overview.is_running)
            bpsr_sched_describe_awaited(sched, overview.awaited, sizeof overview.awaited);
        for (; overview.is_running && overview.node_count < bpsr_node_count(sched);
             overview.node_count++)
            overview.nodes[overview.node_count] =
                list_node(bpsr_node_at(sched, overview.node_count));
        BPSR_LIST_EACH (each, &sched->nodes) {
            const struct bpsr_node *node = BPSR_CONTAINER(each, struct bpsr_node, in_sched);
            if (node->admitted && !node->left && overview.node_count < bpsr_node_count(sched))
                overview.nodes[overview.node_count++] = list_node(node);
        }
        bpsr_code_overview(&codec, &overview);
        bpsr_link_send(&observer->link,
                       &(struct bpsr_frame){.kind = BPSR_FRAME_OVERVIEW, .length = codec.used},
                       codec.bytes);
    }
    free(codec.bytes);
    free(overview.nodes);
}

static void end_observation(struct bpsr_timer *timer) {
    bpsr_link_close(&BPSR_CONTAINER(timer, struct bpsr_node, observation)->link);
}

bool bpsr_observers_admit(struct bpsr_node *observer) {
    struct bpsr_sched *sched = observer->sched;
    uint32_t count = 0;
    BPSR_LIST_EACH (each, &sched->observers) {
        count++;
    }
    if (count == MOST_OBSERVERS) {
        bpsr_link_send_fault(&observer->link, (struct bpsr_frame){.kind = BPSR_FRAME_ABORT},
                             &(struct bpsr_fault){.status = BPSR_ERR_RESOURCE,
                                                  .text = "too many are asking it at once"});
        bpsr_link_finish(&observer->link, BPSR_SECOND);
        return true;
    }
    observer->observes = true;
    bpsr_list_append(&sched->observers, &observer->among_observers);
    bpsr_timer_start(sched->core, &observer->observation, OBSERVATION_NS, end_observation);
    send_overview(observer);
    for (uint32_t number = 0; sched->phase == BPSR_SCHED_RUNNING && number < bpsr_node_count(sched);
         number++) {
        struct bpsr_node *node = bpsr_node_at(sched, number);
        if (!node->surveyed)
            bpsr_link_send(&node->link, &(struct bpsr_frame){.kind = BPSR_FRAME_SURVEY}, NULL);
        node->surveyed = true;
    }
    return true;
}

bool bpsr_observers_tell(struct bpsr_node *node, const struct bpsr_frame *frame, const void *body) {
    if (!node->surveyed || frame->length > 4 * sizeof(struct bpsr_report))
        return false;
    node->surveyed = false;
    struct bpsr_frame passed = {
        .kind = BPSR_FRAME_REPORT, .length = frame->length, .value = node->applicant.number};
    BPSR_LIST_EACH (each, &node->sched->observers) {
        bpsr_link_send(&BPSR_CONTAINER(each, struct bpsr_node, among_observers)->link, &passed,
                       body);
    }
    return true;
}

void bpsr_observers_forget(struct bpsr_node *observer) {
    if (!observer->observes)
        return;
    bpsr_timer_stop(observer->sched->core, &observer->observation);
    bpsr_list_remove(&observer->among_observers);
}
