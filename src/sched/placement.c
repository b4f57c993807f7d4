#include "sched/placement.h"

#include <stdlib.h>

#include "base/util.h"

enum {
    GRAIN_BYTES = 8192, /* Lanes' ranges meet on multiples of this. */
    /* Filling and draining the pipeline takes the time of one piece on every lane. */
    ROUND_BYTES = 384 * 1024,
    LARGEST_PIECE_BYTES = 32 * 1024,
    LEAST_OF_LARGEST_BYTES = 16 * 1024,
    SMALLEST_PIECE_BYTES = 4 * 1024,
    MOST_STRIPE_SPANS = 16,
};

__extension__ typedef unsigned __int128 wide;

uint32_t bpsr_machine_weight(uint32_t machines, uint32_t spare_share) {
    if (machines == 1 && spare_share > 0)
        return 0;
    return (uint32_t)bpsr_max((int64_t)machines * BPSR_WHOLE_SHARE - spare_share, 0);
}

uint32_t bpsr_server_weight(uint32_t machines, uint32_t spare_share, uint32_t share) {
    return bpsr_machine_weight(machines, spare_share) > 0 ? 2 * (machines - 1) * share : share;
}

static uint32_t round_up(uint64_t bytes) {
    return (uint32_t)((bytes + BPSR_ALIGNMENT_BYTES - 1) / BPSR_ALIGNMENT_BYTES *
                      BPSR_ALIGNMENT_BYTES);
}

static uint64_t weight_per_lane(const struct bpsr_share *share) {
    return ((uint64_t)share->weight << 16) / share->service.lane_count;
}

void bpsr_placement_size_pieces(struct bpsr_placement *placement) {
    int64_t heaviest = 1, total = 1;
    for (uint32_t i = 0; i < placement->share_count; i++) {
        heaviest = bpsr_max(heaviest, (int64_t)weight_per_lane(&placement->shares[i]));
        total += (int64_t)placement->shares[i].weight << 16;
    }
    uint64_t largest_bytes = round_up(
        bpsr_clamp(ROUND_BYTES * heaviest / total, LEAST_OF_LARGEST_BYTES, LARGEST_PIECE_BYTES));
    for (uint32_t i = 0; i < placement->share_count; i++) {
        struct bpsr_share *share = &placement->shares[i];
        share->piece_bytes = (uint32_t)bpsr_max(
            round_up(largest_bytes * weight_per_lane(share) / heaviest), SMALLEST_PIECE_BYTES);
    }
}

bool bpsr_plan_init(struct bpsr_plan *plan, const struct bpsr_placement *placement) {
    *plan = (struct bpsr_plan){.partition_bytes = round_up(placement->partition_bytes)};
    size_t count = 0;
    for (uint32_t i = 0; i < placement->share_count; i++)
        count += placement->shares[i].service.lane_count;
    plan->lanes = count > 0 ? calloc(count, sizeof *plan->lanes) : NULL;
    if (plan->lanes == NULL)
        return false;
    for (uint32_t i = 0; i < placement->share_count; i++) {
        const struct bpsr_share *share = &placement->shares[i];
        for (uint32_t number = 0; number < share->service.lane_count; number++) {
            uint64_t weight = weight_per_lane(share);
            plan->lanes[plan->lane_count++] = (struct bpsr_planned_lane){
                i, number, share->node, share->machine, share->piece_bytes, weight};
            plan->total_weight += weight;
        }
    }
    return true;
}

void bpsr_plan_destroy(struct bpsr_plan *plan) {
    free(plan->lanes);
    *plan = (struct bpsr_plan){0};
}

static uint64_t lane_weight(const struct bpsr_cutter *cutter, uint32_t lane) {
    const struct bpsr_planned_lane *planned = &cutter->plan->lanes[lane];
    bool there = planned->machine == cutter->leaning.machine;
    bool shunned = cutter->leaning.way == (there ? BPSR_LEAN_AWAY : BPSR_LEAN_ONTO);
    return shunned ? 0 : planned->weight;
}

/* One lane, chosen by the identity in proportion to the weights. */
static uint32_t draw_lane(const struct bpsr_cutter *cutter) {
    uint32_t lane = 0;
    for (uint64_t point = cutter->dither % cutter->total_weight;
         point >= lane_weight(cutter, lane);)
        point -= lane_weight(cutter, lane++);
    return lane;
}

static void lean(struct bpsr_cutter *cutter, struct bpsr_leaning leaning) {
    cutter->leaning = leaning;
    cutter->total_weight = 0;
    for (uint32_t lane = 0; leaning.way != BPSR_LEAN_NOWHERE && lane < cutter->plan->lane_count;
         lane++)
        cutter->total_weight += lane_weight(cutter, lane);
    if (cutter->total_weight == 0) {
        cutter->leaning.way = BPSR_LEAN_NOWHERE;
        cutter->total_weight = cutter->plan->total_weight;
    }
}

/* Each lane takes one range. Its end is rounded up or down by the operation's identity, in
 * proportion, so that over many tensors every lane's error cancels. */
static void enter_lane(struct bpsr_cutter *cutter, uint32_t lane) {
    cutter->lane = lane;
    cutter->ordinal = 0;
    cutter->weight_so_far += lane_weight(cutter, lane);
    if (cutter->bytes <= BPSR_UNSPLIT_BYTES) {
        cutter->lane_end = cutter->bytes;
        return;
    }
    uint64_t grains = (cutter->bytes - 1) / GRAIN_BYTES + 1;
    wide end = ((wide)grains * cutter->weight_so_far + cutter->dither % cutter->total_weight) /
               cutter->total_weight * GRAIN_BYTES;
    cutter->lane_end = end < cutter->bytes ? (uint64_t)end : cutter->bytes;
}

void bpsr_cutter_start(struct bpsr_cutter *cutter, const struct bpsr_plan *plan, struct bpsr_id id,
                       uint64_t bytes, struct bpsr_leaning leaning, bool has_home) {
    *cutter = (struct bpsr_cutter){
        .plan = plan, .bytes = bytes, .dither = id.high, .total_weight = plan->total_weight};
    cutter->home = has_home ? draw_lane(cutter) : UINT32_MAX;
    lean(cutter, leaning);
    if (bytes > BPSR_UNSPLIT_BYTES)
        enter_lane(cutter, 0);
    else
        enter_lane(cutter, has_home ? cutter->home : draw_lane(cutter));
}

bool bpsr_cutter_next(struct bpsr_cutter *cutter, struct bpsr_cut *cut) {
    while (cutter->offset == cutter->lane_end &&
           !(cutter->lane == cutter->home && cutter->ordinal == 0)) {
        if (cutter->lane + 1 == cutter->plan->lane_count || cutter->bytes <= BPSR_UNSPLIT_BYTES)
            return false;
        enter_lane(cutter, cutter->lane + 1);
    }
    /* Whole pieces, so that only a lane's last partition ends in a short one. */
    uint32_t piece_bytes = cutter->plan->lanes[cutter->lane].piece_bytes;
    uint64_t most = cutter->plan->partition_bytes, rest = cutter->lane_end - cutter->offset;
    if (most > piece_bytes && rest > most)
        most -= most % piece_bytes;
    *cut = (struct bpsr_cut){.lane = cutter->lane,
                             .ordinal = cutter->ordinal,
                             .is_home = cutter->lane == cutter->home && cutter->ordinal == 0,
                             .offset = cutter->offset,
                             .bytes = (uint32_t)(rest < most ? rest : most)};
    cutter->ordinal++;
    cutter->offset += cut->bytes;
    return true;
}

uint64_t bpsr_span_records(const struct bpsr_anchor *anchor) {
    return (uint64_t)bpsr_max(BPSR_DEFAULT_PARTITION_BYTES / anchor->tensor_record_bytes, 1);
}

/* Each stripe is shared out like a tensor, so that any long range of records keeps all lanes busy.
 */
uint32_t bpsr_plan_find_record(const struct bpsr_plan *plan, const struct bpsr_anchor *anchor,
                               uint64_t *end) {
    uint64_t stripe = bpsr_span_records(anchor) * bpsr_min(plan->lane_count, MOST_STRIPE_SPANS);
    uint64_t start = anchor->record - anchor->record % stripe;
    uint64_t count = anchor->record_count - start < stripe ? anchor->record_count - start : stripe;
    uint64_t grain = count * anchor->tensor_record_bytes <= BPSR_UNSPLIT_BYTES
                         ? count
                         : (uint64_t)bpsr_max(BPSR_ALIGNMENT_BYTES / anchor->record_bytes, 1);
    uint64_t grains = (count - 1) / grain + 1, weight_so_far = 0;
    uint64_t dither = bpsr_id_with_number(anchor->key, start).high % plan->total_weight;
    for (uint32_t lane = 0;; lane++) {
        weight_so_far += plan->lanes[lane].weight;
        uint64_t taken = (uint64_t)(((wide)grains * weight_so_far + dither) / plan->total_weight);
        *end = start + (taken * grain < count ? taken * grain : count);
        if (*end > anchor->record)
            return lane;
    }
}
