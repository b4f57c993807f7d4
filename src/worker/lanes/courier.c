/* Carries records to their lanes, a batch at a time: servers' to their new ones, since servers
 * never dial one another, or this rank's contributions to weights that are being restored. The
 * scheduler deals the servers' lanes out among the ranks. */
#include "worker/lanes/lanes.h"

void bpsr_courier_stop(struct bpsr_courier *courier) {
    free(courier->records);
    free(courier->stocks);
    *courier = (struct bpsr_courier){0};
}

static void finish(struct bpsr_lanes *lanes) {
    struct bpsr_courier *courier = &lanes->courier;
    bpsr_member_send(lanes->context->member,
                     &(struct bpsr_frame){.kind = BPSR_FRAME_HANDED_OVER,
                                          .length = courier->stock_count * sizeof *courier->stocks,
                                          .index = courier->epoch},
                     courier->stocks);
    bpsr_courier_stop(courier);
    bpsr_lanes_say_if_ready(lanes);
    lanes->handler->quiet(lanes);
}

static void fetch_from_server(struct bpsr_lanes *lanes) {
    struct bpsr_courier *courier = &lanes->courier;
    for (; courier->index < lanes->plan.lane_count; courier->index += courier->step) {
        courier->awaited = lanes->planned[courier->index];
        if (courier->awaited->had_weight && !courier->awaited->is_lost) {
            bpsr_lanes_post(lanes, courier->awaited,
                            (struct bpsr_frame){.kind = BPSR_FRAME_TAKE_RECORDS,
                                                .length = sizeof(struct bpsr_arc)},
                            &lanes->plan.lanes[courier->index].arc);
            return;
        }
    }
    finish(lanes);
}

static void fetch_from_station(struct bpsr_lanes *lanes) {
    struct bpsr_courier *courier = &lanes->courier;
    courier->awaited = NULL;
    courier->index += courier->sector / BPSR_STORE_SECTORS;
    courier->sector %= BPSR_STORE_SECTORS;
    if (!lanes->has_weights || courier->index == lanes->station_count) {
        finish(lanes);
        return;
    }
    struct bpsr_letter *letter = bpsr_letter_new(
        &lanes->stations[courier->index], 0,
        &(struct bpsr_frame){.kind = BPSR_FRAME_RESTORE, .index = courier->sector}, NULL);
    if (letter != NULL)
        bpsr_letter_post(letter);
    else
        bpsr_member_report_no_memory(lanes->context->member);
}

/* Sends the next records that go to one lane, unless that is lost. False if they are malformed. */
static bool deliver(struct bpsr_lanes *lanes) {
    struct bpsr_courier *courier = &lanes->courier;
    const struct bpsr_letter *records = courier->records;
    uint32_t start = courier->delivered_bytes, end = start, index = 0;
    for (struct bpsr_kept kept; end < records->frame.length && end - start < BPSR_HAND_OVER_BYTES;
         end += sizeof kept + kept.bytes) {
        if (!bpsr_kept_read(&kept, records->body + end, records->frame.length - end))
            return false;
        uint32_t its = bpsr_plan_find(
            &lanes->plan, (struct bpsr_virtual_lane){.position = (uint32_t)kept.anchor.position});
        if (end > start && its != index)
            break;
        index = its;
    }
    courier->delivered_bytes = end;
    courier->awaited = lanes->planned[index];
    if (!courier->awaited->is_lost)
        bpsr_lanes_post(lanes, courier->awaited,
                        (struct bpsr_frame){.kind = courier->restores ? BPSR_FRAME_ADD_RECORDS
                                                                      : BPSR_FRAME_KEEP_RECORDS,
                                            .length = end - start,
                                            .value = courier->epoch},
                        records->body + start);
    return true;
}

static bool go_on(struct bpsr_lanes *lanes) {
    struct bpsr_courier *courier = &lanes->courier;
    while (courier->records != NULL && courier->delivered_bytes < courier->records->frame.length) {
        if (!deliver(lanes))
            return false;
        if (!courier->awaited->is_lost)
            return true;
    }
    free(courier->records);
    courier->records = NULL;
    (courier->restores ? fetch_from_station : fetch_from_server)(lanes);
    return true;
}

bool bpsr_courier_start(struct bpsr_lanes *lanes, const struct bpsr_frame *frame) {
    static const struct bpsr_fault incomplete = {
        .status = BPSR_ERR_PEER,
        .text = "a lost server's weights can't be restored, because a rank left while the job had "
                "no scheduler; restart the job from a checkpoint"};
    struct bpsr_courier *courier = &lanes->courier;
    bool restores = frame->kind == BPSR_FRAME_RESTORE;
    uint32_t first = restores ? 0 : frame->index, step = restores ? 1 : frame->value;
    if (!bpsr_lanes_follow(lanes))
        return lanes->state != BPSR_LANES_DIALLING;
    if (courier->is_busy || first >= step || step > BPSR_MAX_RANKS)
        return false;
    if (restores && frame->value != 0 && lanes->has_weights) {
        bpsr_member_report(lanes->context->member, BPSR_NO_NODE, &incomplete);
        return true;
    }
    *courier = (struct bpsr_courier){
        .is_busy = true,
        .restores = restores,
        .epoch = lanes->epoch,
        .index = first,
        .step = step,
        .stocks = calloc(lanes->plan.lane_count / step + 1, sizeof *courier->stocks)};
    if (courier->stocks != NULL)
        return go_on(lanes);
    bpsr_member_report_no_memory(lanes->context->member);
    return true;
}

bool bpsr_courier_take(struct bpsr_lanes *lanes, struct bpsr_letter *letter) {
    struct bpsr_courier *courier = &lanes->courier;
    struct bpsr_stock stock;
    if (courier->stocks == NULL || letter->frame.length < sizeof stock) {
        free(letter);
        return false;
    }
    if (courier->records != NULL) {
        free(letter); /* The last delivery has been kept. */
    } else if (letter->frame.length > sizeof stock || courier->restores) {
        courier->records = letter;
        courier->delivered_bytes = sizeof stock;
        courier->sector = letter->frame.index;
    } else {
        memcpy(&stock, letter->body, sizeof stock);
        free(letter);
        courier->stocks[courier->stock_count++] =
            (struct bpsr_lane_stock){courier->awaited->node, stock};
        courier->index += courier->step;
    }
    return go_on(lanes);
}

void bpsr_courier_note_loss(struct bpsr_lanes *lanes) {
    if (lanes->courier.awaited != NULL && lanes->courier.awaited->is_lost)
        go_on(lanes);
}
