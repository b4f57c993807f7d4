#include "support.h"

#include <math.h>

#include "sched/placement.h"

enum {
    MOST_SHARES = 8,
    MOST_LANES = 4 * MOST_SHARES,
};

struct layout {
    struct bpsr_share shares[MOST_SHARES];
    uint32_t share_count;
    struct bpsr_plan plan;
};

struct outcome {
    uint64_t lane_bytes[MOST_LANES];
    uint32_t home, cuts;
};

static void invent(struct layout *layout, struct random *random, uint32_t partition_bytes) {
    layout->share_count = 1 + random_below(random, MOST_SHARES);
    for (uint32_t i = 0; i < layout->share_count; i++) {
        struct bpsr_share *share = &layout->shares[i];
        share->node = i;
        share->machine = random_below(random, 2) ? i : BPSR_NO_MACHINE;
        share->weight = 1 + random_below(random, 14);
        share->service.lane_count = 1 + random_below(random, MOST_LANES / MOST_SHARES);
    }
    struct bpsr_placement placement = {.partition_bytes = partition_bytes,
                                       .share_count = layout->share_count,
                                       .shares = layout->shares};
    bpsr_placement_size_pieces(&placement);
    REQUIRE(bpsr_plan_init(&layout->plan, &placement));
}

static struct bpsr_id random_id(struct random *random) {
    return bpsr_id_with_number(bpsr_id_of_text("tensor"), random_next(random));
}

/* Also checks all that must hold for any tensor. */
static struct outcome cut_up(const struct bpsr_plan *plan, struct bpsr_id id, uint64_t bytes,
                             uint32_t spared_machine) {
    struct outcome outcome = {.home = UINT32_MAX};
    uint32_t ordinals[MOST_LANES] = {0};
    uint64_t covered = 0;
    struct bpsr_cutter cutter;
    struct bpsr_leaning leaning = {
        spared_machine != BPSR_NO_MACHINE ? BPSR_LEAN_AWAY : BPSR_LEAN_NOWHERE, spared_machine};
    bpsr_cutter_start(&cutter, plan, id, bytes, leaning, true);
    for (struct bpsr_cut cut; bpsr_cutter_next(&cutter, &cut); outcome.cuts++) {
        REQUIRE(cut.lane < plan->lane_count && cut.ordinal == ordinals[cut.lane]++);
        REQUIRE(cut.offset == covered && cut.bytes <= bytes - covered);
        REQUIRE(cut.bytes <= plan->partition_bytes);
        REQUIRE(cut.bytes == 0 ? cut.is_home : cut.offset % sizeof(double) == 0);
        if (cut.is_home) {
            REQUIRE(outcome.home == UINT32_MAX && cut.ordinal == 0);
            outcome.home = cut.lane;
        }
        covered += cut.bytes;
        outcome.lane_bytes[cut.lane] += cut.bytes;
    }
    REQUIRE(covered == bytes && outcome.home != UINT32_MAX);
    return outcome;
}

static double fraction_of(const struct layout *layout, uint32_t lane, uint32_t spared_machine) {
    double total = 0;
    for (uint32_t i = 0; i < layout->share_count; i++) {
        if (spared_machine == BPSR_NO_MACHINE || layout->shares[i].machine != spared_machine)
            total += layout->shares[i].weight;
    }
    const struct bpsr_share *share = &layout->shares[layout->plan.lanes[lane].share];
    if (total == 0)
        return 1.0 / share->service.lane_count;
    if (spared_machine != BPSR_NO_MACHINE && share->machine == spared_machine)
        return 0;
    return share->weight / total / share->service.lane_count;
}

static void test_weights_keep_every_link_equally_busy(void **state) {
    (void)state;
    for (uint32_t n = 2; n <= 40; n++) {
        for (uint32_t k = 1; k <= 50; k++) {
            uint64_t server = bpsr_server_weight(n, k * BPSR_WHOLE_SHARE, BPSR_WHOLE_SHARE),
                     machine = bpsr_machine_weight(n, k * BPSR_WHOLE_SHARE);
            uint64_t total = k * server + n * machine;
            REQUIRE(server > 0);
            /* A machine sends all that it doesn't sum, and its own sums to the others. */
            if (k < n)
                assert_int_equal(n * server, total - machine + (n - 1) * machine);
            else
                assert_int_equal(machine, 0);
        }
        assert_true(bpsr_machine_weight(n, 0) > 0);
    }
    assert_true(bpsr_machine_weight(1, 0) > 0 && bpsr_server_weight(1, 1, 1) > 0);
}

static void test_every_byte_is_cut_once_and_the_home_follows_identity_alone(void **state) {
    (void)state;
    static const uint32_t partitions[] = {1, 4099, 65536, 1 << 20, 4096000, 1 << 30};
    struct random random = random_stream(0);
    struct layout layout;
    for (int round = 0; round < 300; round++) {
        invent(&layout, &random, partitions[round % BPSR_COUNT(partitions)]);
        struct bpsr_id id = random_id(&random);
        uint32_t home = cut_up(&layout.plan, id, 0, BPSR_NO_MACHINE).home;
        for (int shift = 0; shift <= 22; shift++) {
            uint64_t bytes = ((uint64_t)1 << shift) + random_below(&random, 3) - 1;
            if (random_below(&random, 2))
                bytes += random_below(&random, 1 << shift);
            uint32_t spared = random_below(&random, MOST_SHARES + 1) - 1;
            struct outcome outcome = cut_up(&layout.plan, id, bytes, spared);
            assert_int_equal(outcome.home, home);
            if (bytes <= BPSR_UNSPLIT_BYTES) {
                assert_int_equal(outcome.lane_bytes[home], bytes);
                REQUIRE(bytes > layout.plan.partition_bytes || outcome.cuts == 1);
            }
        }
        bpsr_plan_destroy(&layout.plan);
    }
}

static void test_one_large_tensor_is_shared_by_weight_without_the_root(void **state) {
    (void)state;
    static const uint64_t sizes[] = {64 * BPSR_MIB, 4 * BPSR_GIB, 5 * BPSR_GIB + 3,
                                     4096 * BPSR_GIB};
    struct random random = random_stream(1);
    struct layout layout;
    for (int round = 0; round < 200; round++) {
        uint64_t bytes = sizes[round % BPSR_COUNT(sizes)];
        invent(&layout, &random, bytes > 8 * BPSR_GIB ? 1 << 30 : BPSR_DEFAULT_PARTITION_BYTES);
        uint32_t spared = layout.shares[random_below(&random, layout.share_count)].machine;
        struct outcome outcome = cut_up(&layout.plan, random_id(&random), bytes, spared);
        for (uint32_t lane = 0; lane < layout.plan.lane_count; lane++) {
            double expected = fraction_of(&layout, lane, spared);
            REQUIRE(fabs((double)outcome.lane_bytes[lane] / (double)bytes - expected) < 0.001);
            REQUIRE(expected > 0 || outcome.lane_bytes[lane] == 0);
        }
        bpsr_plan_destroy(&layout.plan);
    }
}

static void test_many_small_tensors_are_shared_by_weight(void **state) {
    (void)state;
    static const uint64_t sizes[] = {4, BPSR_UNSPLIT_BYTES, BPSR_UNSPLIT_BYTES + 16384};
    const int tensors = 20000;
    struct random random = random_stream(2);
    struct layout layout;
    for (int round = 0; round < 6; round++) {
        double fractions[MOST_LANES] = {0};
        uint64_t bytes = sizes[round % BPSR_COUNT(sizes)];
        invent(&layout, &random, BPSR_DEFAULT_PARTITION_BYTES);
        for (int i = 0; i < tensors; i++) {
            struct outcome outcome =
                cut_up(&layout.plan, random_id(&random), bytes, BPSR_NO_MACHINE);
            for (uint32_t lane = 0; lane < layout.plan.lane_count; lane++)
                fractions[lane] += (double)outcome.lane_bytes[lane] / (double)bytes / tensors;
        }
        for (uint32_t lane = 0; lane < layout.plan.lane_count; lane++) {
            double expected = fraction_of(&layout, lane, BPSR_NO_MACHINE);
            /* Six standard deviations of throwing whole tensors at lanes. */
            REQUIRE(fabs(fractions[lane] - expected) < 6 * sqrt(expected / tensors));
        }
        bpsr_plan_destroy(&layout.plan);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_weights_keep_every_link_equally_busy),
        cmocka_unit_test(test_every_byte_is_cut_once_and_the_home_follows_identity_alone),
        cmocka_unit_test(test_one_large_tensor_is_shared_by_weight_without_the_root),
        cmocka_unit_test(test_many_small_tensors_are_shared_by_weight),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
