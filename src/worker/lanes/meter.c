/* Tells the scheduler how fast each server takes rank 0's own traffic, while there is enough of it
 * to keep them all busy. A slot moves at the pace of its slowest member, so one rank sees all. */
#include "worker/lanes/lanes.h"

#define REPORT_PERIOD_NS (50 * BPSR_MILLISECOND)
#define ROUND_TRIPS_PER_REPORT 8
#define BULK_BYTES_PER_MACHINE (512 * BPSR_KIB)

/* On a far link, answers come in bursts, a round trip apart. */
static int64_t period_ns(const struct bpsr_lanes *lanes) {
    int64_t longest_ns = REPORT_PERIOD_NS;
    for (uint32_t i = 0; i < lanes->station_count; i++)
        longest_ns =
            bpsr_max(longest_ns, ROUND_TRIPS_PER_REPORT * lanes->stations[i].round_trip_ns);
    return longest_ns;
}

/* The wait for a rank that was late with its call is not the server's doing. */
static void count_time(struct bpsr_lane *lane, const struct bpsr_partition *partition) {
    const struct bpsr_op *op = partition->op;
    int64_t now_ns = op->context->core->now_ns;
    if (partition->is_metered && op->agreed_ns != 0)
        lane->meter.busy_ns += now_ns - bpsr_max(lane->meter.since_ns, op->agreed_ns);
    lane->meter.since_ns = now_ns;
}

static struct bpsr_lane_rate take_rate(struct bpsr_lane *lane) {
    BPSR_LIST_EACH_OF (struct bpsr_partition, in_lanes, partition, &lane->partitions) {
        if (partition->is_metered) {
            count_time(lane, partition);
            break;
        }
    }
    struct bpsr_lane_rate rate = {atomic_exchange(&lane->meter.bytes, 0),
                                  (uint64_t)lane->meter.busy_ns};
    lane->meter.busy_ns = 0;
    return rate;
}

static void report(struct bpsr_timer *timer) {
    struct bpsr_lanes *lanes = BPSR_CONTAINER(timer, struct bpsr_lanes, meter.report);
    uint32_t count = lanes->plan.lanes[lanes->plan.lane_count - 1].share + 1;
    struct bpsr_lane_rate *rates = calloc(count, sizeof *rates);
    if (rates == NULL)
        return;
    for (uint32_t i = 0; i < lanes->plan.lane_count; i++) {
        struct bpsr_lane_rate *all = &rates[lanes->plan.lanes[i].share];
        struct bpsr_lane_rate own = take_rate(lanes->planned[i]);
        all->bytes += own.bytes;
        all->busy_ns = own.busy_ns > all->busy_ns ? own.busy_ns : all->busy_ns;
    }
    if (lanes->meter.epoch == lanes->epoch)
        bpsr_member_send(lanes->context->member,
                         &(struct bpsr_frame){.kind = BPSR_FRAME_RATES,
                                              .length = count * sizeof *rates,
                                              .index = lanes->epoch},
                         rates);
    lanes->meter.epoch = lanes->epoch;
    free(rates);
    if (lanes->meter.is_bulk && lanes->meter.is_wanted)
        bpsr_timer_start(lanes->context->core, timer, period_ns(lanes), report);
}

void bpsr_meter_depart(struct bpsr_lanes *lanes, struct bpsr_partition *partition) {
    struct bpsr_meter *meter = &lanes->meter;
    const struct bpsr_context *context = lanes->context;
    bool is_load = partition->stage == BPSR_STAGE_PUSH_PULL &&
                   partition->virtual_lane.leaning.way <= BPSR_LEAN_AWAY;
    if (bpsr_list_empty(&partition->lane->partitions))
        partition->lane->meter.since_ns = context->core->now_ns;
    partition->is_metered = is_load && context->roster.node == 0 &&
                            partition->op->bytes > BPSR_UNSPLIT_BYTES && partition->visit.bytes > 0;
    if (!partition->is_metered)
        return;
    meter->away_bytes += partition->visit.bytes;
    meter->is_bulk |= meter->away_bytes >= BULK_BYTES_PER_MACHINE * context->roster.machine_count;
    if (meter->is_bulk && meter->is_wanted && !bpsr_timer_running(&meter->report))
        bpsr_timer_start(context->core, &meter->report, period_ns(lanes), report);
}

void bpsr_meter_return(struct bpsr_lanes *lanes, const struct bpsr_partition *partition) {
    if (!partition->is_metered)
        return;
    count_time(partition->lane, partition);
    lanes->meter.away_bytes -= partition->visit.bytes;
    lanes->meter.is_bulk &= lanes->meter.away_bytes > 0;
}
