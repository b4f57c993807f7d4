/* Carries servers' records to their new lanes, a batch at a time, since servers never dial one
 * another. The scheduler deals the lanes out among the ranks. */
#include "worker/lanes/lanes.h"

void bpsr_courier_stop(struct bpsr_courier *courier) {
    free(courier->records);
    free(courier->stocks);
    *courier = (struct bpsr_courier){0};
}

static void fetch(struct bpsr_lanes *lanes) {
    struct bpsr_courier *courier = &lanes->courier;
    while (courier->index < lanes->plan.lane_count && !lanes->planned[courier->index]->had_weight)
        courier->index += courier->step;
    if (courier->index < lanes->plan.lane_count) {
        bpsr_lanes_post(
            lanes, lanes->planned[courier->index],
            (struct bpsr_frame){.kind = BPSR_FRAME_TAKE_RECORDS, .length = sizeof(struct bpsr_arc)},
            &lanes->plan.lanes[courier->index].arc);
        return;
    }
    bpsr_member_send(lanes->context->member,
                     &(struct bpsr_frame){.kind = BPSR_FRAME_HANDED_OVER,
                                          .length = courier->stock_count * sizeof *courier->stocks},
                     courier->stocks);
    bpsr_courier_stop(courier);
    lanes->handler->quiet(lanes);
}

bool bpsr_courier_start(struct bpsr_lanes *lanes, const struct bpsr_frame *frame) {
    struct bpsr_courier *courier = &lanes->courier;
    if (lanes->state != BPSR_LANES_OPEN)
        return lanes->state != BPSR_LANES_DIALLING;
    if (courier->is_busy || frame->index >= frame->value || frame->value > BPSR_MAX_RANKS)
        return false;
    *courier = (struct bpsr_courier){
        .is_busy = true,
        .index = frame->index,
        .step = frame->value,
        .stocks = calloc(lanes->plan.lane_count / frame->value + 1, sizeof *courier->stocks)};
    if (courier->stocks != NULL)
        fetch(lanes);
    else
        bpsr_member_report_no_memory(lanes->context->member);
    return true;
}

/* Sends the next records that go to one lane. */
static bool deliver(struct bpsr_lanes *lanes) {
    struct bpsr_courier *courier = &lanes->courier;
    const struct bpsr_letter *records = courier->records;
    uint32_t start = courier->delivered_bytes, end = start, index = 0;
    for (struct bpsr_kept kept; end < records->frame.length; end += sizeof kept + kept.bytes) {
        if (!bpsr_kept_read(&kept, records->body + end, records->frame.length - end))
            return false;
        uint32_t its = bpsr_plan_find(
            &lanes->plan, (struct bpsr_virtual_lane){.position = (uint32_t)kept.anchor.position});
        if (end > start && its != index)
            break;
        index = its;
    }
    courier->delivered_bytes = end;
    bpsr_lanes_post(lanes, lanes->planned[index],
                    (struct bpsr_frame){.kind = BPSR_FRAME_KEEP_RECORDS, .length = end - start},
                    records->body + start);
    return true;
}

bool bpsr_courier_take(struct bpsr_lanes *lanes, struct bpsr_letter *letter) {
    struct bpsr_courier *courier = &lanes->courier;
    struct bpsr_stock stock;
    if (courier->stocks == NULL || letter->frame.length < sizeof stock) {
        free(letter);
        return false;
    }
    memcpy(&stock, letter->body, sizeof stock);
    if (courier->records != NULL) {
        free(letter); /* The last delivery has been kept. */
    } else if (letter->frame.length > sizeof stock) {
        courier->records = letter;
        courier->delivered_bytes = sizeof stock;
    } else {
        free(letter);
        courier->stocks[courier->stock_count++] =
            (struct bpsr_lane_stock){lanes->planned[courier->index]->node, stock};
        courier->index += courier->step;
    }
    if (courier->records != NULL && courier->delivered_bytes < courier->records->frame.length)
        return deliver(lanes);
    free(courier->records);
    courier->records = NULL;
    fetch(lanes);
    return true;
}
