/* The shares that traffic leads to, on modelled links. A trial may be under way at any moment, so
 * the tests look at averages. */
#include "fake_job.h"

enum {
    MACHINES = 4,
    TENSOR_BYTES = 32 << 20,
};

#define SPEEDS(...) ((const double[]){__VA_ARGS__, 0})

static void start_with(struct fake_job *job, const double *speeds) {
    add_ranks(job, MACHINES, 1);
    /* NOLINTNEXTLINE(clang-analyzer-core.UndefinedBinaryOperatorResult): SPEEDS ends with 0. */
    while (*speeds > 0)
        add_server(job, *speeds++);
    start_placer(job);
    job->tensor_bytes = TENSOR_BYTES;
    job->pause_ns = 50 * BPSR_MILLISECOND;
}

static struct fake_node *server_of(struct fake_job *job, uint32_t number) {
    return &job->nodes[MACHINES + number];
}

/* With every link equally busy. */
static double best_step_seconds(const struct fake_job *job) {
    double n = MACHINES, k = 0;
    for (uint32_t i = MACHINES; i < job->node_count; i++)
        k += job->nodes[i].speed;
    double load = k < n ? 2 * n * (n - 1) / (n * n + k * n - 2 * k) : 1;
    return load * TENSOR_BYTES / job->link_bytes_per_second;
}

struct outcome {
    double efficiency;
    double shares[MOST_FAKE_NODES]; /* Each server's, in percent. */
};

static struct outcome watch(struct fake_job *job, int seconds) {
    struct outcome outcome = {0};
    job->steps = job->remaps = 0;
    job->stepping_ns = job->longest_step_ns = 0;
    for (int i = 0; i < 10 * seconds; i++) {
        pass_time(job, 0.1);
        for (uint32_t server = 0; server < job->node_count - MACHINES; server++)
            outcome.shares[server] += server_of(job, server)->seat.speed.share / (10 * seconds);
    }
    REQUIRE(job->steps > 0 && job->fault.status == 0);
    outcome.efficiency = best_step_seconds(job) * job->steps / bpsr_seconds(job->stepping_ns);
    return outcome;
}

static void test_equal_servers_keep_whole_shares(struct fake_job *job) {
    start_with(job, SPEEDS(1, 1, 1, 1));
    REQUIRE_WITHIN(watch(job, 10).efficiency, 0.97, 1.01);
    struct outcome outcome = watch(job, 60);
    REQUIRE_WITHIN(outcome.efficiency, 0.98, 1.01);
    for (int i = 0; i < 4; i++)
        REQUIRE_WITHIN(outcome.shares[i], 98, 102);
}

static void test_stalls_cost_a_good_server_nothing(struct fake_job *job) {
    struct random random = random_stream(0);
    start_with(job, SPEEDS(1, 1, 1, 1));
    pass_time(job, 5);
    for (int round = 0; round < 20; round++) {
        server_of(job, random_below(&random, 4))->stall_end_ns =
            job->placer.core->now_ns + 200 * BPSR_MILLISECOND;
        struct outcome outcome = watch(job, 1);
        for (int i = 0; i < 4; i++)
            REQUIRE_WITHIN(outcome.shares[i], 100 - 1e-6, 100 + 1e-6);
    }
}

static void test_trials_grow_rare(struct fake_job *job) {
    start_with(job, SPEEDS(1, 1, 0.25));
    pass_time(job, 120);
    watch(job, 60);
    REQUIRE_WITHIN(job->remaps, 0, 8);
}

static void test_a_slower_server_gets_as_much_as_it_can_sum(struct fake_job *job) {
    start_with(job, SPEEDS(0.25, 1, 1, 1));
    pass_time(job, 3);
    struct outcome outcome = watch(job, 60);
    REQUIRE_WITHIN(outcome.shares[0], 20, 30);
    REQUIRE_WITHIN(outcome.shares[1], 95, 105);
    REQUIRE_WITHIN(outcome.efficiency, 0.92, 1.01);
}

static void test_a_crawling_server_gets_nothing(struct fake_job *job) {
    start_with(job, SPEEDS(0.01, 1));
    pass_time(job, 3);
    struct outcome outcome = watch(job, 60);
    REQUIRE_WITHIN(outcome.shares[0], 0, 0.2);
    REQUIRE_WITHIN(outcome.efficiency, 0.95, 1.01);
    REQUIRE(fraction_on(server_of(job, 0)) == 0 && is_listed(server_of(job, 0)));
}

static void test_a_faster_server_gets_more_than_a_whole_share(struct fake_job *job) {
    start_with(job, SPEEDS(4));
    pass_time(job, 15);
    REQUIRE_WITHIN(watch(job, 30).efficiency, 0.95, 1.01);
}

static void test_four_newcomers_soon_have_whole_shares(struct fake_job *job) {
    start_with(job, SPEEDS(0));
    pass_time(job, 5);
    for (int i = 0; i < 4; i++)
        add_server(job, 1);
    watch(job, 3);
    REQUIRE_WITHIN(bpsr_seconds(job->longest_step_ns), 0, 0.85);
    struct outcome outcome = watch(job, 20);
    REQUIRE(job->remaps == 0);
    REQUIRE_WITHIN(outcome.efficiency, 0.98, 1.01);
    for (int i = 0; i < 4; i++)
        REQUIRE_WITHIN(outcome.shares[i], 98, 102);
}

static void test_slow_newcomers_delay_no_step_much(struct fake_job *job) {
    static const double speeds[] = {0.01, 0.001, 0.1, 0.25, 0.5};
    start_with(job, SPEEDS(1));
    for (size_t i = 0; i < BPSR_COUNT(speeds); i++) {
        double usual_seconds = best_step_seconds(job);
        pass_time(job, 2);
        struct fake_node *newcomer = add_server(job, speeds[i]);
        watch(job, 10);
        REQUIRE_WITHIN(bpsr_seconds(job->longest_step_ns), 0, usual_seconds + 0.25);
        bpsr_placer_drain(&newcomer->seat);
        pass_time(job, 1);
        REQUIRE(newcomer->is_released);
        newcomer->speed = 0;
    }
}

static void test_crawling_newcomers_are_all_cut_within_one_step(struct fake_job *job) {
    start_with(job, SPEEDS(0));
    pass_time(job, 5);
    double usual_seconds = best_step_seconds(job);
    for (int i = 0; i < 4; i++)
        add_server(job, 0.01);
    REQUIRE_WITHIN(watch(job, 30).efficiency, 0.95, 1.01);
    REQUIRE_WITHIN(bpsr_seconds(job->longest_step_ns), 0, usual_seconds + 0.5);
}

static void test_servers_that_are_all_slow_hand_work_to_the_ranks(struct fake_job *job) {
    start_with(job, SPEEDS(0.25, 0.25, 0.25, 0.25));
    pass_time(job, 10);
    REQUIRE_WITHIN(watch(job, 30).efficiency, 0.9, 1.01);
    REQUIRE_WITHIN(fraction_on_ranks(job), 0.5, 0.8);
}

static void test_servers_that_all_crawl_are_cut_within_the_first_step(struct fake_job *job) {
    start_with(job, SPEEDS(0.05, 0.05, 0.05, 0.05));
    watch(job, 4);
    REQUIRE_WITHIN(fraction_on_ranks(job), 0.8, 1);
}

static void test_a_newcomer_on_a_slow_network_is_not_taken_for_slow(struct fake_job *job) {
    job->link_bytes_per_second = 50e6 / 8;
    start_with(job, SPEEDS(0));
    job->tensor_bytes = 8 * BPSR_MIB;
    for (int round = 0; round < 16; round++) {
        pass_time(job, 1.3);
        struct fake_node *newcomer = add_server(job, 1);
        for (int tenth = 0; tenth < 50; tenth++) {
            pass_time(job, 0.1);
            REQUIRE(newcomer->seat.speed.share > 0);
        }
        bpsr_placer_drain(&newcomer->seat);
    }
}

static void test_a_server_that_slows_and_recovers_regains_its_share(struct fake_job *job) {
    start_with(job, SPEEDS(1, 1, 1, 1));
    pass_time(job, 5);
    server_of(job, 0)->speed = 0.1;
    pass_time(job, 3);
    REQUIRE_WITHIN(watch(job, 15).shares[0], 5, 15);
    server_of(job, 0)->speed = 1;
    pass_time(job, 70);
    struct outcome outcome = watch(job, 20);
    REQUIRE_WITHIN(outcome.efficiency, 0.97, 1.01);
    for (int i = 0; i < 4; i++)
        REQUIRE_WITHIN(outcome.shares[i], 98, 102);
}

static void test_a_share_that_was_given_is_never_changed(struct fake_job *job) {
    job->placer.default_share = BPSR_WHOLE_SHARE;
    start_with(job, SPEEDS(0.25, 1));
    watch(job, 20);
    REQUIRE(job->remaps == 0 && !job->placement.wants_rates);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        WITH_FAKE_JOB(test_equal_servers_keep_whole_shares),
        WITH_FAKE_JOB(test_stalls_cost_a_good_server_nothing),
        WITH_FAKE_JOB(test_trials_grow_rare),
        WITH_FAKE_JOB(test_a_slower_server_gets_as_much_as_it_can_sum),
        WITH_FAKE_JOB(test_a_crawling_server_gets_nothing),
        WITH_FAKE_JOB(test_a_faster_server_gets_more_than_a_whole_share),
        WITH_FAKE_JOB(test_four_newcomers_soon_have_whole_shares),
        WITH_FAKE_JOB(test_slow_newcomers_delay_no_step_much),
        WITH_FAKE_JOB(test_crawling_newcomers_are_all_cut_within_one_step),
        WITH_FAKE_JOB(test_servers_that_are_all_slow_hand_work_to_the_ranks),
        WITH_FAKE_JOB(test_servers_that_all_crawl_are_cut_within_the_first_step),
        WITH_FAKE_JOB(test_a_newcomer_on_a_slow_network_is_not_taken_for_slow),
        WITH_FAKE_JOB(test_a_server_that_slows_and_recovers_regains_its_share),
        WITH_FAKE_JOB(test_a_share_that_was_given_is_never_changed),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
