#include "sched/placement.h"

#include <stdlib.h>

#include "base/util.h"

enum {
    /* Partitions for each machine. More balance the lanes better, and larger ones cost less. */
    FEW_PARTITIONS = 8,
    MANY_PARTITIONS = 60,
    CHEAP_PARTITION_BYTES = 256 * 1024,
    RECORD_PARTITIONS = 4 * MANY_PARTITIONS,
    SMALLEST_CODED_BYTES = 16 * 1024,
    CACHE_LINE_BYTES = 64,
};

__extension__ typedef unsigned __int128 wide;

double bpsr_machine_weight(uint32_t machines, double spare_share) {
    double rest = (double)machines * BPSR_WHOLE_SHARE - spare_share;
    return rest < 0 || (machines == 1 && spare_share > 0) ? 0 : rest;
}

double bpsr_server_weight(uint32_t machines, double spare_share, double share) {
    return bpsr_machine_weight(machines, spare_share) > 0 ? 2.0 * (machines - 1) * share : share;
}

/* ---- Mapping ---- */

bool bpsr_plan_init(struct bpsr_plan *plan, const struct bpsr_placement *placement) {
    uint64_t count = 0, total = 0, before = 0, start = 0;
    for (uint32_t i = 0; i < placement->share_count; i++) {
        count += placement->shares[i].service.lane_count;
        total += placement->shares[i].weight;
    }
    *plan = (struct bpsr_plan){0};
    if (total == 0 || (plan->lanes = calloc(count, sizeof *plan->lanes)) == NULL)
        return false;
    for (uint32_t i = 0; i < placement->share_count; i++) {
        const struct bpsr_share *share = &placement->shares[i];
        uint32_t cores = share->service.lane_count;
        for (uint32_t core = 0; core < cores; core++) {
            wide weight = (wide)before * cores + (wide)share->weight * (core + 1);
            uint64_t end = (uint64_t)(weight * BPSR_POSITIONS / total / cores);
            plan->lanes[plan->lane_count++] = (struct bpsr_planned_lane){
                share->first_lane + core, i, core, share->node, share->machine, {start, end}};
            start = end;
        }
        before += share->weight;
    }
    return true;
}

void bpsr_plan_destroy(struct bpsr_plan *plan) {
    free(plan->lanes);
    *plan = (struct bpsr_plan){0};
}

/* Where the arcs of this machine, or else of the next, begin. */
static uint64_t start_of_machine(const struct bpsr_plan *plan, uint32_t machine) {
    uint32_t low = 0, high = plan->lane_count;
    while (low < high) {
        uint32_t middle = (low + high) / 2;
        if (plan->lanes[middle].machine < machine)
            low = middle + 1;
        else
            high = middle;
    }
    return low < plan->lane_count ? plan->lanes[low].arc.start : BPSR_POSITIONS;
}

static struct bpsr_arc arc_of_target(const struct bpsr_plan *plan, struct bpsr_leaning leaning) {
    if (leaning.way != BPSR_LEAN_ONTO_NODE)
        return (struct bpsr_arc){start_of_machine(plan, leaning.target),
                                 start_of_machine(plan, leaning.target + 1)};
    struct bpsr_arc arc = {0};
    for (const struct bpsr_planned_lane *lane = plan->lanes; lane < plan->lanes + plan->lane_count;
         lane++) {
        if (lane->node == leaning.target)
            arc = (struct bpsr_arc){lane->core == 0 ? lane->arc.start : arc.start, lane->arc.end};
    }
    return arc;
}

/* Leaning squeezes all positions into the target's arc, or into the rest. */
static uint64_t lean(const struct bpsr_plan *plan, struct bpsr_virtual_lane lane) {
    if (lane.leaning.way == BPSR_LEAN_NOWHERE)
        return lane.position;
    struct bpsr_arc arc = arc_of_target(plan, lane.leaning);
    uint64_t length = arc.end - arc.start;
    if (length == 0 || length == BPSR_POSITIONS)
        return lane.position;
    if (lane.leaning.way != BPSR_LEAN_AWAY)
        return arc.start + lane.position * length / BPSR_POSITIONS;
    uint64_t position = lane.position * (BPSR_POSITIONS - length) / BPSR_POSITIONS;
    return position < arc.start ? position : position + length;
}

uint32_t bpsr_plan_find(const struct bpsr_plan *plan, struct bpsr_virtual_lane lane) {
    uint64_t position = lean(plan, lane);
    uint32_t low = 0, high = plan->lane_count - 1;
    while (low < high) {
        uint32_t middle = (low + high) / 2;
        if (plan->lanes[middle].arc.end <= position)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* ---- Cutting ---- */

static uint64_t divide_up(uint64_t amount, uint64_t by) {
    return (amount + by - 1) / by;
}

uint32_t bpsr_partition_bytes_for(int32_t setting) {
    if (setting == BPSR_UNSET)
        return BPSR_DEFAULT_PARTITION_BYTES;
    return (uint32_t)(divide_up((uint64_t)setting, BPSR_KIB) * BPSR_KIB);
}

/* The identity turns the positions, so that over many tensors every lane's error cancels. */
static struct bpsr_cut cut_into(struct bpsr_id id, uint64_t amount, uint64_t unit) {
    struct bpsr_cut cut = {unit, divide_up(amount, unit), 0, (uint32_t)id.high};
    for (cut.stride = cut.count * 618 / 1000;
         cut.count > 1 && !bpsr_are_coprime(cut.stride, cut.count);)
        cut.stride++;
    return cut;
}

struct bpsr_cut bpsr_cut_bytes(struct bpsr_id id, uint64_t bytes, uint64_t total_bytes,
                               uint32_t machines, uint32_t partition_bytes) {
    if (bytes <= BPSR_UNSPLIT_BYTES && bytes <= partition_bytes)
        return cut_into(id, bytes, BPSR_UNSPLIT_BYTES);
    int64_t each_bytes = (int64_t)(total_bytes / machines);
    int64_t wanted =
        bpsr_max(bpsr_clamp(each_bytes / FEW_PARTITIONS, BPSR_UNSPLIT_BYTES, CHEAP_PARTITION_BYTES),
                 each_bytes / MANY_PARTITIONS + 1);
    uint64_t count = divide_up(bytes, (uint64_t)bpsr_min(wanted, partition_bytes));
    /* So that as many equal servers as machines get exactly equal parts. */
    uint64_t even = divide_up(count, machines) * machines;
    count = (uint64_t)bpsr_clamp((int64_t)bytes / BPSR_PIECE_BYTES, (int64_t)count, (int64_t)even);
    return cut_into(id, bytes, divide_up(bytes, count * CACHE_LINE_BYTES) * CACHE_LINE_BYTES);
}

struct bpsr_cut bpsr_cut_records(const struct bpsr_anchor *anchor) {
    int64_t least = bpsr_max(SMALLEST_CODED_BYTES / anchor->record_bytes,
                             BPSR_UNSPLIT_BYTES / anchor->tensor_record_bytes);
    int64_t most = BPSR_DEFAULT_PARTITION_BYTES / anchor->tensor_record_bytes;
    int64_t unit = (int64_t)divide_up(anchor->record_count, RECORD_PARTITIONS);
    return cut_into(anchor->key, anchor->record_count,
                    (uint64_t)bpsr_max(bpsr_min(bpsr_max(unit, least), most), 1));
}

uint32_t bpsr_cut_position(const struct bpsr_cut *cut, uint64_t partition) {
    wide step = (wide)partition * cut->stride % cut->count;
    return cut->first_position + (uint32_t)(step * BPSR_POSITIONS / cut->count);
}
