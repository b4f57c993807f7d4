/* Which paths are left to Reno, given what the kernel has counted. */
#include "support.h"

#include "reactor/congestion.h"

struct watch {
    struct bpsr_congestion congestion;
    struct bpsr_path path;
};

/* Its counts are about to wrap. */
static struct watch short_path(void) {
    struct bpsr_path path = {100, UINT32_MAX - 5000, UINT32_MAX - 2, 0, false};
    return (struct watch){{.sampled = path}, path};
}

/* How many of so many alike reviews chose Reno. */
static int review(struct watch *watch, int times, uint32_t sent, int32_t lost) {
    int chosen = 0;
    for (int i = 0; i < times; i++) {
        watch->path.sent += sent;
        watch->path.lost += (uint32_t)lost;
        chosen += bpsr_congestion_judge(&watch->congestion, watch->path) == BPSR_PATH_SHORT;
    }
    return chosen;
}

static void test_only_a_short_path_has_reno(void **state) {
    (void)state;
    struct watch watch = short_path();
    assert_int_equal(review(&watch, 100, 40000, 0), 100);
    watch.path.round_trip_us = 50000;
    assert_int_equal(review(&watch, 100, 40000, 0), 0);
    watch.path.round_trip_us = UINT32_MAX; /* The kernel has no sample. */
    assert_int_equal(review(&watch, 1, 0, 0), 0);
}

static void test_steady_loss_is_found_at_any_rate_of_sending(void **state) {
    (void)state;
    const uint32_t rounds[][2] = {{4000000, 4000}, {40000, 40}, {1000, 1}, {100, 1}, {10, 2}};
    for (size_t i = 0; i < BPSR_COUNT(rounds); i++) {
        struct watch watch = short_path();
        assert_int_equal(review(&watch, 100, rounds[i][0], 0), 100);
        assert_in_range(review(&watch, 1000, rounds[i][0], (int32_t)rounds[i][1]), 2, 20);
    }
}

static void test_bursts_rare_losses_and_late_segments_change_nothing(void **state) {
    (void)state;
    struct watch watch = short_path();
    assert_int_equal(review(&watch, 100, 40000, 5), 100);
    for (int i = 0; i < 10; i++)
        assert_int_equal(review(&watch, 1, 40000, 900) + review(&watch, 1, 40000, -30) +
                             review(&watch, 8, 40000, 0),
                         10);
}

static void test_reno_is_back_only_after_a_long_clean_spell(void **state) {
    (void)state;
    struct watch watch = short_path();
    review(&watch, 3, 40000, 400);
    assert_int_equal(review(&watch, 1000, 1, 0) + review(&watch, 60, 40000, 0), 0);
    review(&watch, 10, 40000, 0);
    assert_int_equal(review(&watch, 10, 40000, 0), 10);
}

static void test_a_path_is_starved_only_if_losses_keep_bytes_from_room_that_it_has(void **state) {
    (void)state;
    const struct {
        struct bpsr_path path;
        enum bpsr_path_kind kind;
    } cases[] = {
        {{50000, 500, 1, 2000, true}, BPSR_PATH_STARVED},
        {{50000, 500, 0, 2000, true}, BPSR_PATH_LONG},  /* Slow start. */
        {{50000, 500, 1, 2000, false}, BPSR_PATH_LONG}, /* It has nothing to send. */
        {{50000, 500, 1, 20000, true}, BPSR_PATH_LONG}, /* A full queue has dropped one. */
        {{100, 500, 1, 0, true}, BPSR_PATH_SHORT},
    };
    struct bpsr_congestion incast = {.is_lossy = true, .lossy_samples = 1};
    assert_int_equal(bpsr_congestion_judge(&incast, (struct bpsr_path){100, 500, 9, 0, true}),
                     BPSR_PATH_LOSSY);
    for (size_t i = 0; i < BPSR_COUNT(cases); i++)
        assert_int_equal(bpsr_congestion_judge(&(struct bpsr_congestion){0}, cases[i].path),
                         cases[i].kind);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_only_a_short_path_has_reno),
        cmocka_unit_test(test_steady_loss_is_found_at_any_rate_of_sending),
        cmocka_unit_test(test_bursts_rare_losses_and_late_segments_change_nothing),
        cmocka_unit_test(test_reno_is_back_only_after_a_long_clean_spell),
        cmocka_unit_test(test_a_path_is_starved_only_if_losses_keep_bytes_from_room_that_it_has),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
