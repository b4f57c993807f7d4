/* Samples of speed, on a made-up clock. */
#include "support.h"

#include "worker/journal/speed.h"

static void test_a_sample_is_its_bytes_over_the_time_that_really_passed(void **state) {
    (void)state;
    struct bpsr_speed *speed = allocate(sizeof *speed);
    int64_t unix_ms;
    uint64_t rate;
    speed->unix_offset_ns = 1000 * BPSR_SECOND;
    bpsr_speed_count(speed, 3000, 50 * BPSR_SECOND, 60 * BPSR_SECOND);
    assert_false(bpsr_speed_take(speed, &unix_ms, &rate));
    bpsr_speed_count(speed, 2000, 60 * BPSR_SECOND, 75 * BPSR_SECOND);
    assert_true(bpsr_speed_take(speed, &unix_ms, &rate));
    assert_int_equal(unix_ms, 1075000);
    assert_int_equal(rate, 200);
    assert_false(bpsr_speed_take(speed, &unix_ms, &rate));
    free(speed);
}

static void test_the_newest_are_kept_and_the_oldest_comes_first(void **state) {
    (void)state;
    struct bpsr_speed *speed = allocate(sizeof *speed);
    int64_t unix_ms;
    uint64_t rate;
    for (int64_t i = 1; i <= BPSR_SPEED_SAMPLES + 7; i++)
        bpsr_speed_count(speed, 16 * i, 0, 16 * i * BPSR_SECOND);
    for (uint64_t i = 8; i <= BPSR_SPEED_SAMPLES + 7; i++) {
        assert_true(bpsr_speed_take(speed, &unix_ms, &rate));
        assert_int_equal(rate, i);
    }
    assert_false(bpsr_speed_take(speed, &unix_ms, &rate));
    free(speed);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_sample_is_its_bytes_over_the_time_that_really_passed),
        cmocka_unit_test(test_the_newest_are_kept_and_the_oldest_comes_first),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
