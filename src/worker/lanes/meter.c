/* Tells the scheduler how fast each server takes rank 0's own traffic, while there is enough of it
 * to keep them all busy. A slot moves at the pace of its slowest member, so one rank sees all. */
#include "worker/lanes/lanes.h"

#define REPORT_PERIOD_NS (50 * BPSR_MILLISECOND)
#define BULK_BYTES_PER_MACHINE (512 * BPSR_KIB)

static bool is_metered(const struct bpsr_lanes *lanes, const struct bpsr_partition *partition) {
    return lanes->context->roster.node == 0 && partition->stage == BPSR_STAGE_PUSH_PULL &&
           partition->visit.bytes > 0 && partition->virtual_lane.leaning.way <= BPSR_LEAN_AWAY;
}

/* The wait for a rank that was late with its call is not the server's doing. */
static int64_t busy_ns(const struct bpsr_lane *lane, const struct bpsr_op *op) {
    return op->context->core->now_ns - bpsr_max(lane->meter.since_ns, op->agreed_ns);
}

static void add_lane(struct bpsr_lane_rate *rate, const struct bpsr_lanes *lanes,
                     struct bpsr_lane *lane) {
    struct bpsr_lane_meter seen = lane->meter;
    lane->meter.bytes = lane->meter.busy_ns = 0;
    if (seen.bytes == 0 && !bpsr_list_empty(&lane->partitions)) {
        const struct bpsr_partition *oldest =
            BPSR_CONTAINER(lane->partitions.next, struct bpsr_partition, in_lanes);
        if (oldest->op->state != BPSR_OP_AGREED || !is_metered(lanes, oldest))
            return;
        seen = (struct bpsr_lane_meter){oldest->visit.bytes, busy_ns(lane, oldest->op), 0};
        rate->is_bound = true;
    }
    rate->bytes += seen.bytes;
    rate->busy_ns = (uint64_t)bpsr_max((int64_t)rate->busy_ns, seen.busy_ns);
}

static void report(struct bpsr_timer *timer) {
    struct bpsr_lanes *lanes = BPSR_CONTAINER(timer, struct bpsr_lanes, meter.report);
    uint32_t count = lanes->plan.lanes[lanes->plan.lane_count - 1].share + 1;
    struct bpsr_lane_rate *rates = calloc(count, sizeof *rates);
    if (rates == NULL)
        return;
    for (uint32_t i = 0; i < lanes->plan.lane_count; i++)
        add_lane(&rates[lanes->plan.lanes[i].share], lanes, lanes->planned[i]);
    bpsr_member_send(lanes->context->member,
                     &(struct bpsr_frame){.kind = BPSR_FRAME_RATES,
                                          .length = count * sizeof *rates,
                                          .index = lanes->epoch},
                     rates);
    free(rates);
    if (lanes->meter.is_bulk && lanes->meter.is_wanted)
        bpsr_timer_start(lanes->context->core, timer, REPORT_PERIOD_NS, report);
}

void bpsr_meter_depart(struct bpsr_lanes *lanes, const struct bpsr_partition *partition) {
    struct bpsr_meter *meter = &lanes->meter;
    const struct bpsr_context *context = lanes->context;
    if (bpsr_list_empty(&partition->lane->partitions))
        partition->lane->meter.since_ns = context->core->now_ns;
    if (!is_metered(lanes, partition))
        return;
    meter->away_bytes += partition->visit.bytes;
    meter->is_bulk |= meter->away_bytes >= BULK_BYTES_PER_MACHINE * context->roster.machine_count;
    if (meter->is_bulk && meter->is_wanted && !bpsr_timer_running(&meter->report))
        bpsr_timer_start(context->core, &meter->report, REPORT_PERIOD_NS, report);
}

void bpsr_meter_return(struct bpsr_lanes *lanes, const struct bpsr_partition *partition) {
    struct bpsr_lane *lane = partition->lane;
    const struct bpsr_visit *visit = &partition->visit;
    if (!is_metered(lanes, partition))
        return;
    if (lanes->meter.is_bulk && partition->status == 0 && partition->op->agreed_ns != 0) {
        lane->meter.bytes += bpsr_piece_span(visit->bytes, visit->piece_bytes,
                                             partition->first_piece, partition->piece_count);
        lane->meter.busy_ns += busy_ns(lane, partition->op);
    }
    if (partition->status == 0)
        lane->meter.since_ns = lanes->context->core->now_ns;
    lanes->meter.away_bytes -= visit->bytes;
    lanes->meter.is_bulk &= lanes->meter.away_bytes > 0;
}
