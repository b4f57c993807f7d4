/* A rank's part in outliving a bpsr-server. Every machine cuts its links to it, and gives the
 * scheduler its unconfirmed results. It gets all machines' back, so a slot's members have all come
 * equally far, and have the rest of their inputs. They go on at another lane. */
#include "worker/lanes/lanes.h"

struct bpsr_lane_trouble {
    bool was_linked;
    struct bpsr_fault fault;
};

#define EACH_LANE(lane, lanes) BPSR_LIST_EACH_OF (struct bpsr_lane, in_lanes, lane, &(lanes)->all)

static bool is_being_flushed(const struct bpsr_lanes *lanes, const struct bpsr_lane *lane) {
    return lane->number - lanes->recovery.first_lane < lanes->recovery.lane_count;
}

/* NULL unless this rank has its machine's link for the lane, and its core can still be told. */
static struct bpsr_uplinks *uplinks_of(const struct bpsr_lanes *lanes,
                                       const struct bpsr_lane *lane) {
    bool is_running =
        lane->way == BPSR_LANE_DIRECT ? lanes->stations_open > 0 : !lanes->relay->stopping;
    return is_running && lanes->state != BPSR_LANES_DROPPED ? lane->dialled_into : NULL;
}

/* ---- Telling the scheduler ---- */

static void say_unreachable(const struct bpsr_lanes *lanes, const struct bpsr_lane *lane) {
    static const struct bpsr_lane_trouble given_up = {
        true, {.status = BPSR_ERR_PEER, .text = "the last scheduler had given it up"}};
    const struct bpsr_lane_trouble *trouble = lane->trouble != NULL ? lane->trouble : &given_up;
    struct bpsr_member *member = lanes->context->member;
    if (member->is_away && trouble->fault.is_verdict && !lane->is_lost)
        bpsr_member_report(member, lane->node, &trouble->fault);
    else if (member->is_away && lane->had_weight)
        bpsr_member_need_scheduler(member, "a server has been lost");
    bpsr_member_send_fault(
        member,
        (struct bpsr_frame){.kind = BPSR_FRAME_UNREACHABLE,
                            .index = trouble->was_linked,
                            .value = lane->node,
                            .lane = lane->way == BPSR_LANE_LOCAL ? 0 : lane->number},
        &trouble->fault);
}

void bpsr_recovery_note_trouble(struct bpsr_lanes *lanes, struct bpsr_lane *lane,
                                const struct bpsr_fault *fault, struct bpsr_list *results) {
    if (lane->is_forgotten || lane->trouble != NULL)
        return;
    if (results != NULL)
        bpsr_list_take(&lane->results, results);
    if ((lane->trouble = malloc(sizeof *lane->trouble)) == NULL) {
        bpsr_member_report_no_memory(lanes->context->member);
        return;
    }
    *lane->trouble = (struct bpsr_lane_trouble){results != NULL && lane->had_weight, *fault};
    if (!lane->is_lost)
        say_unreachable(lanes, lane);
}

void bpsr_recovery_repeat(struct bpsr_lanes *lanes) {
    /* Some ranks may not have heard of the last placement, and only a scheduler can settle it. */
    if (lanes->last_plan.lanes != NULL || lanes->recovery.has_lost)
        bpsr_member_need_scheduler(lanes->context->member, "the servers' shares were changing");
    lanes->recovery.lane_count = 0;
    EACH_LANE(lane, lanes) {
        bpsr_results_free(&lane->salvaged);
        if (!lane->is_forgotten && (lane->trouble != NULL || lane->is_lost))
            say_unreachable(lanes, lane);
    }
}

/* ---- Flushing ---- */

static void give_results(struct bpsr_lanes *lanes) {
    struct bpsr_member *member = lanes->context->member;
    uint32_t numbers[BPSR_MAX_CORES], count = 0;
    EACH_LANE(lane, lanes) {
        if (!is_being_flushed(lanes, lane) || lane->dialled_into == NULL)
            continue;
        numbers[count++] = lane->number;
        BPSR_LIST_EACH_OF (struct bpsr_result, node, result, &lane->results) {
            struct bpsr_frame frame = bpsr_result_frame(result);
            bpsr_member_send(member, &frame, &result->frame);
        }
    }
    bpsr_member_send(
        member, &(struct bpsr_frame){.kind = BPSR_FRAME_CUT, .length = count * sizeof *numbers},
        numbers);
}

void bpsr_recovery_note_cut(struct bpsr_uplink_watcher *watcher) {
    struct bpsr_lanes *lanes = BPSR_CONTAINER(watcher, struct bpsr_lanes, uplink_watcher);
    if (--lanes->recovery.cuts_running > 0)
        return;
    if (lanes->recovery.lane_count > 0 && !lanes->context->member->reported)
        give_results(lanes);
    lanes->handler->quiet(lanes);
}

static bool on_lost(struct bpsr_lanes *lanes, uint32_t first_lane, uint32_t count) {
    struct bpsr_recovery *recovery = &lanes->recovery;
    if (recovery->lane_count > 0 || count == 0 || count > BPSR_MAX_CORES || first_lane == 0 ||
        first_lane > BPSR_FIRST_LOCAL_LANE - count)
        return false;
    recovery->first_lane = first_lane;
    recovery->lane_count = count;
    recovery->has_lost = true;
    recovery->cuts_running++;
    EACH_LANE(lane, lanes) {
        if (!is_being_flushed(lanes, lane))
            continue;
        lane->is_lost = true;
        bpsr_dialler_give_up(lanes, lane);
        if (uplinks_of(lanes, lane) == NULL)
            continue;
        if (bpsr_uplinks_cut(lane->dialled_into, lane->number, &lanes->uplink_watcher))
            recovery->cuts_running++;
        else
            bpsr_member_report_no_memory(lanes->context->member);
    }
    bpsr_courier_note_loss(lanes);
    bpsr_recovery_note_cut(&lanes->uplink_watcher);
    return true;
}

static bool on_result(struct bpsr_lanes *lanes, struct bpsr_codec *body) {
    struct bpsr_result *result = bpsr_result_read(body);
    struct bpsr_lane *lane = result != NULL ? bpsr_lanes_find(lanes, result->frame.lane) : NULL;
    if (lane == NULL || !is_being_flushed(lanes, lane)) {
        free(result);
        return false;
    }
    bpsr_list_append(&lane->salvaged, &result->node);
    return true;
}

static bool on_flushed(struct bpsr_lanes *lanes) {
    if (lanes->recovery.lane_count == 0 || lanes->recovery.cuts_running > 0)
        return false;
    EACH_LANE(lane, lanes) {
        bool is_awaited = lane->way != BPSR_LANE_DIRECT || lanes->state == BPSR_LANES_OPEN;
        if (is_being_flushed(lanes, lane) && is_awaited && uplinks_of(lanes, lane) != NULL &&
            !bpsr_uplinks_replay(lane->dialled_into, lane->number, &lane->salvaged))
            bpsr_member_report_no_memory(lanes->context->member);
        bpsr_results_free(&lane->salvaged);
    }
    lanes->recovery.lane_count = 0;
    return true;
}

bool bpsr_recovery_frame(struct bpsr_lanes *lanes, const struct bpsr_frame *frame,
                         struct bpsr_codec *body) {
    if (lanes->state == BPSR_LANES_DIALLING)
        return false;
    if (frame->kind == BPSR_FRAME_LOST)
        return on_lost(lanes, frame->index, frame->value);
    return frame->kind == BPSR_FRAME_RESULT ? on_result(lanes, body) : on_flushed(lanes);
}

void bpsr_recovery_evacuate(struct bpsr_lanes *lanes, uint32_t number) {
    const struct bpsr_lane *lane = bpsr_lanes_find(lanes, number);
    if (lane == NULL || !lane->is_lost)
        return;
    BPSR_LIST_EACH_OF (struct bpsr_partition, in_lanes, partition, &lane->partitions)
        bpsr_lanes_post(
            lanes, lane,
            (struct bpsr_frame){.kind = BPSR_FRAME_EVACUATE, .slot = partition->by_slot.id}, NULL);
}

/* ---- Afterwards. A scheduler that is lost on the way may have the results gathered again. ---- */

bool bpsr_recovery_has_trouble(const struct bpsr_lanes *lanes) {
    EACH_LANE(lane, lanes) {
        if (!lane->is_forgotten && (lane->trouble != NULL || lane->is_lost))
            return true;
    }
    return false;
}

bool bpsr_recovery_is_needed(const struct bpsr_lanes *lanes) {
    EACH_LANE(lane, lanes) {
        if (!bpsr_list_empty(&lane->results))
            return true;
    }
    return false;
}

void bpsr_recovery_forget(struct bpsr_lane *lane) {
    bpsr_results_free(&lane->results);
    bpsr_results_free(&lane->salvaged);
    free(lane->trouble);
    lane->trouble = NULL;
    lane->is_forgotten = true;
}
