/* Properties of the window on a simulated link. None depends on the constants' exact values. */
#include "support.h"

#include "sched/placement.h"
#include "worker/lanes/credit.h"

enum {
    PIECE = 32768,
    MOST_PIECES = BPSR_MAX_WINDOW_BYTES / PIECE,
};

#define GIGABIT ((int64_t)125000000)

struct path {
    struct bpsr_credit credit;
    int64_t round_trip_ns, now_ns;
};

static struct path new_path(int64_t round_trip_ns) {
    return (struct path){{0}, round_trip_ns, BPSR_SECOND};
}

static int64_t window_of(const struct path *path) {
    return bpsr_credit_window(&path->credit, 1, 1, path->round_trip_ns);
}

/* Pushes pieces as the window allows, and returns the part of the link's rate that they got. */
static double push(struct path *path, int64_t bytes_per_second, int64_t pieces) {
    int64_t answer_ns[MOST_PIECES], sent = 0, link_free_ns = 0, start_ns = path->now_ns;
    int64_t piece_ns = PIECE * BPSR_SECOND / bytes_per_second;
    for (int64_t answered = 0; answered < pieces; answered++) {
        for (; sent < pieces && (sent - answered + 1) * PIECE <= window_of(path); sent++) {
            link_free_ns = bpsr_max(link_free_ns, path->now_ns) + piece_ns;
            answer_ns[sent % MOST_PIECES] = link_free_ns + path->round_trip_ns;
            bpsr_credit_spend(&path->credit, PIECE, path->now_ns);
        }
        REQUIRE(sent > answered);
        path->credit.exhausted |= sent < pieces;
        path->now_ns = answer_ns[answered % MOST_PIECES];
        bpsr_credit_answered(&path->credit, PIECE, path->round_trip_ns, path->now_ns);
        REQUIRE(path->credit.unanswered_bytes == (sent - answered - 1) * PIECE);
    }
    return (double)(pieces * piece_ns) / (double)(path->now_ns - start_ns);
}

static struct path settled(int64_t bytes_per_second, int64_t round_trip_ns) {
    struct path path = new_path(round_trip_ns);
    push(&path, bytes_per_second, 20000);
    return path;
}

static int64_t settled_window(int64_t bytes_per_second, int64_t round_trip_ns) {
    struct path path = settled(bytes_per_second, round_trip_ns);
    return window_of(&path);
}

static void test_the_window_grows_with_rate_and_delay(void **state) {
    (void)state;
    const int64_t delay_ns = 2 * BPSR_MILLISECOND;
    assert_true(settled_window(GIGABIT / 10, delay_ns) < settled_window(GIGABIT, delay_ns));
    assert_true(settled_window(GIGABIT, delay_ns) < settled_window(10 * GIGABIT, delay_ns));
    assert_true(settled_window(GIGABIT, delay_ns) < settled_window(GIGABIT, 20 * delay_ns));
}

static void test_the_window_fills_the_link_without_a_long_queue(void **state) {
    (void)state;
    struct random random = random_stream(0);
    for (int round = 0; round < 20; round++) {
        int64_t rate = GIGABIT / 10 << random_below(&random, 8);
        int64_t round_trip_ns = 20 * BPSR_MICROSECOND << random_below(&random, 9);
        struct path path = settled(rate, round_trip_ns);
        assert_true(push(&path, rate, 20000) > 0.97);
        double queue_seconds = (double)window_of(&path) / (double)rate;
        assert_true(queue_seconds < bpsr_seconds(4 * round_trip_ns) + 0.1);
    }
}

static void test_the_window_follows_a_link_that_slows(void **state) {
    (void)state;
    struct path path = settled(10 * GIGABIT, BPSR_MILLISECOND);
    int64_t before = window_of(&path);
    push(&path, GIGABIT / 10, 5000);
    assert_true(window_of(&path) < before / 2);
}

static void test_idle_time_and_small_tensors_dont_shrink_the_window(void **state) {
    (void)state;
    struct path path = settled(GIGABIT, BPSR_MILLISECOND);
    int64_t before = window_of(&path);
    for (int step = 0; step < 2000; step++) {
        path.now_ns += BPSR_SECOND;
        push(&path, GIGABIT, step < 1000 ? 100 : 1);
        assert_true(window_of(&path) >= before / 2);
    }
}

static void test_the_window_is_always_whole_pieces_and_bounded(void **state) {
    (void)state;
    struct random random = random_stream(1);
    struct path path = new_path(0);
    for (int step = 0; step < 20000; step++) {
        int64_t bytes = random_below(&random, BPSR_MAX_PIECE_BYTES + 1) >> step / 1000;
        int64_t round_trip_ns = random_below(&random, UINT32_MAX) >> random_below(&random, 32);
        bpsr_credit_spend(&path.credit, bytes, path.now_ns);
        path.now_ns += random_below(&random, UINT32_MAX) >> random_below(&random, 32);
        path.credit.exhausted |= random_below(&random, 2);
        if (random_below(&random, 10) == 0)
            bpsr_credit_refund(&path.credit, bytes);
        else
            bpsr_credit_answered(&path.credit, bytes, round_trip_ns, path.now_ns);
        assert_int_equal(path.credit.unanswered_bytes, 0);
        double core_share = random_below(&random, 1001) / 1000.0;
        double fraction = random_below(&random, 1001) / 1000.0;
        int64_t window = bpsr_credit_window(&path.credit, core_share, fraction, round_trip_ns);
        REQUIRE(window >= BPSR_PIECE_BYTES && window <= BPSR_MAX_WINDOW_BYTES);
        REQUIRE(window % BPSR_PIECE_BYTES == 0);
        REQUIRE(window <= bpsr_credit_window(&path.credit, core_share, 1, round_trip_ns));
    }
}

static void test_a_lane_s_window_follows_its_part_of_the_core_s_traffic(void **state) {
    (void)state;
    struct path path = new_path(BPSR_MILLISECOND);
    push(&path, GIGABIT, 5000);
    assert_int_equal(bpsr_credit_window(&path.credit, 0.25, 0.25, path.round_trip_ns),
                     window_of(&path));
    double half = (double)bpsr_credit_window(&path.credit, 0.25, 0.125, path.round_trip_ns);
    REQUIRE_WITHIN(half / (double)window_of(&path), 0.48, 0.52);
}

static void test_light_lanes_keep_their_proportion_on_a_slow_link(void **state) {
    (void)state;
    struct path path = new_path(BPSR_MILLISECOND);
    push(&path, GIGABIT / 6, 5000);
    double light = (double)bpsr_credit_window(&path.credit, 1, 1.0 / 16, path.round_trip_ns);
    REQUIRE_WITHIN(light / (double)window_of(&path), 1.0 / 32, 1.0 / 10);
}

static void test_a_fixed_window_ignores_what_is_measured(void **state) {
    (void)state;
    struct path path = new_path(BPSR_MILLISECOND);
    path.credit.fixed_bytes = 4 * BPSR_MIB;
    push(&path, 10 * GIGABIT, 5000);
    assert_int_equal(window_of(&path), 4 * BPSR_MIB);
    assert_int_equal(bpsr_credit_window(&path.credit, 0.5, 0.25, BPSR_SECOND), BPSR_MIB);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_the_window_grows_with_rate_and_delay),
        cmocka_unit_test(test_the_window_fills_the_link_without_a_long_queue),
        cmocka_unit_test(test_the_window_follows_a_link_that_slows),
        cmocka_unit_test(test_idle_time_and_small_tensors_dont_shrink_the_window),
        cmocka_unit_test(test_the_window_is_always_whole_pieces_and_bounded),
        cmocka_unit_test(test_a_lane_s_window_follows_its_part_of_the_core_s_traffic),
        cmocka_unit_test(test_light_lanes_keep_their_proportion_on_a_slow_link),
        cmocka_unit_test(test_a_fixed_window_ignores_what_is_measured),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
