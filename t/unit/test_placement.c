/* Weights, the arcs that they give the lanes, and the cutting of tensors. */
#include "support.h"

#include <math.h>

#include "sched/placement.h"

enum {
    MOST_SHARES = 8,
    MOST_LANES = 4 * MOST_SHARES,
    MACHINES = 4,
};

struct layout {
    struct bpsr_share shares[MOST_SHARES];
    uint32_t share_count;
    struct bpsr_plan plan;
};

static const struct bpsr_leaning upright = {BPSR_LEAN_NOWHERE, 0};

static void plan(struct layout *layout) {
    struct bpsr_placement placement = {.share_count = layout->share_count,
                                       .shares = layout->shares};
    bpsr_plan_destroy(&layout->plan);
    REQUIRE(bpsr_plan_init(&layout->plan, &placement));
}

/* Some machines have several servers or none, and some servers have no weight. */
static void invent(struct layout *layout, struct random *random) {
    uint32_t machine = 0, unit = random_below(random, 2) ? 1 : UINT32_MAX / 16;
    layout->share_count = 1 + random_below(random, MOST_SHARES);
    for (uint32_t i = 0; i < layout->share_count; i++) {
        machine += random_below(random, 3);
        layout->shares[i] = (struct bpsr_share){
            .node = 100 - i,
            .machine = machine < MACHINES ? machine : BPSR_NO_MACHINE,
            .weight = random_below(random, 4) == 0 ? 0 : unit * (1 + random_below(random, 14)),
            .first_lane = 1 + 10 * i,
            .service.lane_count = 1 + random_below(random, MOST_LANES / MOST_SHARES)};
    }
    layout->shares[random_below(random, layout->share_count)].weight += unit;
    plan(layout);
}

static struct bpsr_leaning invent_leaning(const struct layout *layout, struct random *random) {
    struct bpsr_leaning leaning = {random_below(random, 4), random_below(random, MACHINES)};
    if (leaning.way == BPSR_LEAN_ONTO_NODE)
        leaning.target = 100 - random_below(random, layout->share_count + 1);
    return leaning;
}

static struct bpsr_id random_id(struct random *random) {
    return bpsr_id_with_number(bpsr_id_of_text("tensor"), random_next(random));
}

static double leaning_weight(const struct bpsr_share *share, struct bpsr_leaning leaning) {
    bool is_target =
        leaning.target == (leaning.way == BPSR_LEAN_ONTO_NODE ? share->node : share->machine);
    return leaning.way == BPSR_LEAN_NOWHERE || is_target != (leaning.way == BPSR_LEAN_AWAY)
               ? share->weight
               : 0;
}

static double total_weight(const struct layout *layout, struct bpsr_leaning leaning) {
    double total = 0;
    for (uint32_t i = 0; i < layout->share_count; i++)
        total += leaning_weight(&layout->shares[i], leaning);
    return total;
}

static double due_fraction(const struct layout *layout, uint32_t lane,
                           struct bpsr_leaning leaning) {
    const struct bpsr_share *share = &layout->shares[layout->plan.lanes[lane].share];
    if (total_weight(layout, leaning) == 0)
        leaning = upright;
    return leaning_weight(share, leaning) / total_weight(layout, leaning) /
           share->service.lane_count;
}

static uint32_t lane_of(const struct layout *layout, const struct bpsr_cut *cut, uint64_t partition,
                        struct bpsr_leaning leaning) {
    struct bpsr_virtual_lane lane = {bpsr_cut_position(cut, partition), leaning};
    return bpsr_plan_find(&layout->plan, lane);
}

static void count_partitions(const struct layout *layout, const struct bpsr_cut *cut,
                             uint64_t first, uint64_t end, struct bpsr_leaning leaning,
                             double *counts) {
    for (uint64_t partition = first; partition < end; partition++)
        counts[lane_of(layout, cut, partition, leaning)]++;
}

static struct bpsr_cut usual_cut(struct bpsr_id id, uint64_t bytes, uint32_t machines) {
    return bpsr_cut_bytes(id, bytes, bytes, machines, BPSR_DEFAULT_PARTITION_BYTES);
}

/* ---- Weights and arcs ---- */

static void test_weights_keep_every_link_equally_busy(void **state) {
    (void)state;
    for (uint32_t n = 2; n <= 40; n++) {
        for (uint32_t k = 1; k <= 50; k++) {
            double server = bpsr_server_weight(n, k * BPSR_WHOLE_SHARE, BPSR_WHOLE_SHARE);
            double machine = bpsr_machine_weight(n, k * BPSR_WHOLE_SHARE);
            double total = k * server + n * machine;
            REQUIRE(server > 0);
            REQUIRE(server == 4 * bpsr_server_weight(n, k * BPSR_WHOLE_SHARE, 25));
            /* A machine sends all that it doesn't sum, and its own sums to the others. */
            REQUIRE(k < n ? n * server == total - machine + (n - 1) * machine : machine == 0);
        }
        REQUIRE(bpsr_machine_weight(n, 0) > 0);
    }
    REQUIRE(bpsr_machine_weight(1, 0) > 0 && bpsr_machine_weight(1, 1) == 0);
    REQUIRE(bpsr_server_weight(1, 1, 1) > 0);
}

static void test_arcs_tile_the_positions_by_weight(void **state) {
    (void)state;
    struct random random = random_stream(0);
    struct layout layout = {0};
    for (int round = 0; round < 500; round++) {
        uint64_t covered = 0;
        invent(&layout, &random);
        for (uint32_t i = 0; i < layout.plan.lane_count; i++) {
            const struct bpsr_planned_lane *lane = &layout.plan.lanes[i];
            const struct bpsr_share *share = &layout.shares[lane->share];
            struct bpsr_virtual_lane first = {(uint32_t)lane->arc.start, upright};
            struct bpsr_virtual_lane last = {(uint32_t)(lane->arc.end - 1), upright};
            double due = due_fraction(&layout, i, upright) * BPSR_POSITIONS;
            REQUIRE(lane->node == share->node && lane->machine == share->machine);
            REQUIRE(lane->number == share->first_lane + lane->core && lane->arc.start == covered);
            REQUIRE_WITHIN((double)(lane->arc.end - covered), due - (due > 0), due + (due > 0));
            REQUIRE(due == 0 || bpsr_plan_find(&layout.plan, first) == i);
            REQUIRE(due == 0 || bpsr_plan_find(&layout.plan, last) == i);
            covered = lane->arc.end;
        }
        assert_int_equal(covered, BPSR_POSITIONS);
    }
    bpsr_plan_destroy(&layout.plan);
}

static void test_a_placement_without_weight_has_no_plan(void **state) {
    (void)state;
    struct bpsr_share share = {.first_lane = 1, .service.lane_count = 1};
    struct bpsr_plan plan;
    assert_false(
        bpsr_plan_init(&plan, &(struct bpsr_placement){.share_count = 1, .shares = &share}));
    bpsr_plan_destroy(&plan);
}

static void test_a_server_without_weight_moves_no_virtual_lane(void **state) {
    (void)state;
    struct random random = random_stream(1);
    struct layout with = {0}, without = {0};
    for (int round = 0; round < 200; round++) {
        invent(&with, &random);
        without.share_count = 0;
        for (uint32_t i = 0; i < with.share_count; i++) {
            if (with.shares[i].weight > 0)
                without.shares[without.share_count++] = with.shares[i];
        }
        plan(&without);
        for (int i = 0; i < 200; i++) {
            uint32_t position = i < 2 ? (uint32_t)-i : (uint32_t)random_next(&random);
            struct bpsr_virtual_lane lane = {position, invent_leaning(&with, &random)};
            assert_int_equal(with.plan.lanes[bpsr_plan_find(&with.plan, lane)].number,
                             without.plan.lanes[bpsr_plan_find(&without.plan, lane)].number);
        }
    }
    bpsr_plan_destroy(&with.plan);
    bpsr_plan_destroy(&without.plan);
}

/* ---- Cuts ---- */

static void check_cut(const struct bpsr_cut *cut, uint64_t amount) {
    REQUIRE(cut->unit > 0 && cut->count == (amount + cut->unit - 1) / cut->unit);
}

static void test_every_byte_is_cut_once_into_whole_elements(void **state) {
    (void)state;
    static const int32_t settings[] = {BPSR_UNSET, 1, 4099, 65536, 4096000, 1 << 30};
    struct random random = random_stream(2);
    for (int round = 0; round < 600; round++) {
        uint32_t most = bpsr_partition_bytes_for(settings[round % BPSR_COUNT(settings)]);
        uint32_t machines = 1 + random_below(&random, 1U << random_below(&random, 9));
        for (int shift = 0; shift <= 42; shift++) {
            uint64_t bytes = ((uint64_t)1 << shift) + random_below(&random, 3) - 1;
            if (random_below(&random, 2))
                bytes += random_next(&random) % ((uint64_t)1 << shift);
            uint64_t total_bytes = bytes * (random_below(&random, 2) ? 1 : machines);
            struct bpsr_cut cut =
                bpsr_cut_bytes(random_id(&random), bytes, total_bytes, machines, most);
            check_cut(&cut, bytes);
            REQUIRE(cut.unit % sizeof(double) == 0 && (cut.unit <= most || bytes <= most));
            REQUIRE(bytes > BPSR_UNSPLIT_BYTES || bytes > most || cut.count == (bytes > 0));
        }
    }
}

static int by_value(const void *a, const void *b) {
    uint32_t one = *(const uint32_t *)a, other = *(const uint32_t *)b;
    return (one > other) - (one < other);
}

static void test_positions_are_evenly_spaced_from_one_that_identity_gives(void **state) {
    (void)state;
    struct random random = random_stream(3);
    uint32_t positions[400];
    for (uint64_t count = 2; count <= BPSR_COUNT(positions); count++) {
        struct bpsr_id id = random_id(&random);
        struct bpsr_cut cut = bpsr_cut_bytes(id, 64 * count, 64 * count, 2, 64);
        struct bpsr_cut other = usual_cut(id, count << 16, 1 + count % 7);
        assert_int_equal(cut.count, count);
        assert_int_equal(bpsr_cut_position(&cut, 0), bpsr_cut_position(&other, 0));
        for (uint64_t i = 0; i < count; i++)
            positions[i] = bpsr_cut_position(&cut, i);
        qsort(positions, count, sizeof *positions, by_value);
        for (uint64_t i = 1; i < count; i++)
            assert_in_range(positions[i] - positions[i - 1], BPSR_POSITIONS / count,
                            BPSR_POSITIONS / count + 1);
    }
}

static void test_one_large_tensor_is_shared_by_weight_however_it_leans(void **state) {
    (void)state;
    static const uint64_t sizes[] = {BPSR_MIB, 64 * BPSR_MIB, 5 * BPSR_GIB + 3};
    struct random random = random_stream(4);
    struct layout layout = {0};
    for (int round = 0; round < 600; round++) {
        double counts[MOST_LANES] = {0};
        invent(&layout, &random);
        struct bpsr_leaning leaning = invent_leaning(&layout, &random);
        struct bpsr_cut cut =
            usual_cut(random_id(&random), sizes[round % BPSR_COUNT(sizes)], MACHINES);
        count_partitions(&layout, &cut, 0, cut.count, leaning, counts);
        for (uint32_t lane = 0; lane < layout.plan.lane_count; lane++) {
            double due = due_fraction(&layout, lane, leaning) * (double)cut.count;
            REQUIRE_WITHIN(counts[lane], due - 1, due > 0 ? due + 1 : 0);
        }
    }
    bpsr_plan_destroy(&layout.plan);
}

static void test_as_many_equal_servers_as_machines_get_equal_parts(void **state) {
    (void)state;
    struct random random = random_stream(5);
    struct layout layout = {0};
    for (int round = 0; round < 500; round++) {
        double counts[MOST_LANES] = {0};
        uint32_t machines = layout.share_count = 1 + round % MOST_SHARES;
        for (uint32_t i = 0; i < machines; i++)
            layout.shares[i] =
                (struct bpsr_share){i, BPSR_NO_MACHINE, 7, 1 + i, .service.lane_count = 1};
        plan(&layout);
        struct bpsr_cut cut =
            usual_cut(random_id(&random), BPSR_MIB + random_below(&random, 1 << 28), machines);
        count_partitions(&layout, &cut, 0, cut.count, upright, counts);
        for (uint32_t lane = 0; lane < machines; lane++)
            REQUIRE(counts[lane] * machines == (double)cut.count);
    }
    bpsr_plan_destroy(&layout.plan);
}

static void test_any_long_range_of_a_tensor_keeps_all_lanes_busy(void **state) {
    (void)state;
    struct random random = random_stream(6);
    struct layout layout = {0};
    for (int round = 0; round < 500; round++) {
        double counts[MOST_LANES] = {0};
        invent(&layout, &random);
        struct bpsr_cut cut =
            usual_cut(random_id(&random), 64 * BPSR_MIB + random_below(&random, 1 << 30), MACHINES);
        uint64_t length = cut.count / 4, first = random_below(&random, (uint32_t)(3 * length));
        count_partitions(&layout, &cut, first, first + length, upright, counts);
        for (uint32_t lane = 0; lane < layout.plan.lane_count; lane++) {
            double due = due_fraction(&layout, lane, upright);
            REQUIRE_WITHIN(counts[lane] / (double)length, due - 0.1, due + 0.1);
        }
    }
    bpsr_plan_destroy(&layout.plan);
}

static void test_many_small_tensors_are_shared_by_weight(void **state) {
    (void)state;
    static const uint64_t sizes[] = {4, BPSR_UNSPLIT_BYTES, BPSR_UNSPLIT_BYTES + 16384};
    const int tensors = 20000;
    struct random random = random_stream(7);
    struct layout layout = {0};
    for (int round = 0; round < 6; round++) {
        double counts[MOST_LANES] = {0}, total = 0;
        invent(&layout, &random);
        for (int i = 0; i < tensors; i++) {
            struct bpsr_cut cut =
                usual_cut(random_id(&random), sizes[round % BPSR_COUNT(sizes)], MACHINES);
            count_partitions(&layout, &cut, 0, cut.count, upright, counts);
            total += (double)cut.count;
        }
        for (uint32_t lane = 0; lane < layout.plan.lane_count; lane++) {
            double due = due_fraction(&layout, lane, upright);
            /* Six standard deviations of throwing whole tensors at lanes. */
            double error = 6 * sqrt(due / tensors);
            REQUIRE_WITHIN(counts[lane] / total, due - error, due + error);
        }
    }
    bpsr_plan_destroy(&layout.plan);
}

static void test_records_are_cut_by_their_key_and_shape_alone(void **state) {
    (void)state;
    struct random random = random_stream(8);
    for (int round = 0; round < 2000; round++) {
        uint32_t tensor_bytes = 1024U << random_below(&random, 9);
        struct bpsr_anchor anchor = {.key = random_id(&random),
                                     .record_count =
                                         1 + random_below(&random, 1U << random_below(&random, 24)),
                                     .record_bytes = tensor_bytes >> random_below(&random, 8),
                                     .tensor_record_bytes = tensor_bytes};
        struct bpsr_cut cut = bpsr_cut_records(&anchor);
        check_cut(&cut, anchor.record_count);
        REQUIRE(cut.unit * tensor_bytes <= BPSR_DEFAULT_PARTITION_BYTES);
        anchor.era = anchor.record = anchor.position = random_next(&random);
        struct bpsr_cut later = bpsr_cut_records(&anchor);
        REQUIRE(later.unit == cut.unit && later.count == cut.count);
        assert_int_equal(bpsr_cut_position(&later, cut.count - 1),
                         bpsr_cut_position(&cut, cut.count - 1));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_weights_keep_every_link_equally_busy),
        cmocka_unit_test(test_arcs_tile_the_positions_by_weight),
        cmocka_unit_test(test_a_placement_without_weight_has_no_plan),
        cmocka_unit_test(test_a_server_without_weight_moves_no_virtual_lane),
        cmocka_unit_test(test_every_byte_is_cut_once_into_whole_elements),
        cmocka_unit_test(test_positions_are_evenly_spaced_from_one_that_identity_gives),
        cmocka_unit_test(test_one_large_tensor_is_shared_by_weight_however_it_leans),
        cmocka_unit_test(test_as_many_equal_servers_as_machines_get_equal_parts),
        cmocka_unit_test(test_any_long_range_of_a_tensor_keeps_all_lanes_busy),
        cmocka_unit_test(test_many_small_tensors_are_shared_by_weight),
        cmocka_unit_test(test_records_are_cut_by_their_key_and_shape_alone),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
