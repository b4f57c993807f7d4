/* The placer's way to the start, and its remapping as servers and ranks come and go. */
#include "fake_job.h"

#define REQUIRE_FRACTION(found, due) REQUIRE_WITHIN(found, 0.99 * (due), 1.01 * (due))

static void start_with(struct fake_job *job, uint32_t machines, uint32_t ranks, uint32_t servers) {
    add_ranks(job, machines, ranks);
    while (servers-- > 0)
        add_server(job, 1);
    job->placer.default_share = BPSR_WHOLE_SHARE;
    start_placer(job);
    REQUIRE(job->is_started);
}

static struct fake_node *server_of(struct fake_job *job, uint32_t number) {
    return &job->nodes[job->placer.roster.size + number];
}

static bool hears(struct fake_node *node, struct bpsr_frame frame) {
    static const uint8_t zeros[64];
    struct bpsr_codec body = bpsr_reader(zeros, frame.length);
    return bpsr_placer_frame(&node->seat, &frame, &body);
}

/* ---- Starting ---- */

static void test_each_machine_s_first_rank_sums_without_servers(struct fake_job *job) {
    start_with(job, 3, 2, 0);
    for (uint32_t rank = 0; rank < 6; rank++) {
        const struct fake_node *node = &job->nodes[rank];
        REQUIRE(node->is_started && node->roster.node == rank && node->roster.size == 6);
        REQUIRE(node->roster.local_rank == rank / 3 && node->roster.serves == (rank < 3));
        REQUIRE_FRACTION(fraction_on(node), (rank < 3) / 3.0);
    }
    pass_time(job, 10);
    REQUIRE(job->epoch == 1 && job->placement.local_lanes == 1 && !job->placement.wants_rates);
}

static void test_servers_and_ranks_share_so_that_links_are_equally_busy(struct fake_job *job) {
    add_ranks(job, 4, 1);
    struct fake_node *whole = add_server(job, 1), *half = add_server(job, 1);
    half->application.share = BPSR_WHOLE_SHARE / 2;
    start_placer(job);
    REQUIRE(whole->is_started && half->is_started && job->placement.server_count == 2);
    REQUIRE_FRACTION(fraction_on(half), fraction_on(whole) / 2);
    REQUIRE_FRACTION(4 * fraction_on(whole), 1 + 2 * fraction_on(&job->nodes[0]));
}

static uint32_t lanes_on_large_servers(struct fake_job *job) {
    add_ranks(job, 2, 1);
    for (int i = 0; i < 8; i++)
        add_server(job, 1)->cores = 8;
    job->placer.default_share = BPSR_WHOLE_SHARE;
    start_placer(job);
    return server_of(job, 0)->seat.service.lane_count;
}

static void test_a_small_job_uses_only_some_of_many_reactors(struct fake_job *job) {
    assert_int_equal(lanes_on_large_servers(job), 4);
}

static void test_it_uses_all_of_a_pool_s(struct fake_job *job) {
    job->placer.shares_servers = true;
    assert_int_equal(lanes_on_large_servers(job), 8);
}

static void test_a_server_on_a_worker_s_host_takes_that_machine_s_part(struct fake_job *job) {
    add_ranks(job, 2, 1);
    struct fake_node *server = add_server(job, 1);
    server->application.host = job->nodes[1].application.host;
    start_placer(job);
    REQUIRE(server->seat.machine == 1 && !is_listed(&job->nodes[1]));
    REQUIRE(!server->seat.speed.is_measured);
    REQUIRE_FRACTION(fraction_on(server), 0.5);
}

static void test_a_job_in_which_nobody_would_sum_fails(struct fake_job *job) {
    add_ranks(job, 2, 1);
    job->nodes[0].application.may_serve = job->nodes[1].application.may_serve = false;
    start_placer(job);
    REQUIRE(!job->is_started && job->fault.status == BPSR_ERR_CONFIG);
    REQUIRE_MENTION(job->fault.text, "BPSR_EMBED_SERVER");
}

static void test_the_start_waits_for_every_dial(struct fake_job *job) {
    add_ranks(job, 2, 1);
    struct fake_node *server = add_server(job, 1);
    server->dials = DIALS_HANG;
    start_placer(job);
    REQUIRE(!job->is_started && !server->is_started && bpsr_placer_awaited(&job->placer) != NULL);
    server->dials = DIALS_SUCCEED;
    pass_time(job, 0.1);
    REQUIRE(job->is_started && server->is_started && bpsr_placer_awaited(&job->placer) == NULL);
}

static void test_a_first_server_that_is_unreachable_stops_the_start(struct fake_job *job) {
    add_ranks(job, 2, 1);
    add_server(job, 1)->dials = DIALS_FAIL;
    start_placer(job);
    REQUIRE(!job->is_started && job->unreachable == server_of(job, 0));
    REQUIRE(job->fault.cause == BPSR_CAUSE_UNREACHABLE);
}

static void test_ranks_that_are_unreachable_leave_it_to_the_servers(struct fake_job *job) {
    add_ranks(job, 3, 1);
    job->nodes[2].dials = DIALS_FAIL;
    struct fake_node *server = add_server(job, 1);
    start_placer(job);
    pass_time(job, 10);
    REQUIRE(job->is_started && fraction_on(server) == 1 && job->nodes[0].warnings == 1);
}

static void test_neighbours_that_are_apart_use_the_network(struct fake_job *job) {
    add_ranks(job, 2, 2);
    job->nodes[1].dials = DIALS_FAIL_NEARBY;
    start_placer(job);
    REQUIRE(job->is_started && !job->placement.dials_near && job->placement.local_lanes == 0);
    REQUIRE(job->nodes[0].warnings == 1);
}

static void test_frames_that_are_malformed_or_out_of_turn_are_refused(struct fake_job *job) {
    static const struct bpsr_frame frames[] = {
        {.kind = BPSR_FRAME_READY, .index = 1},
        {.kind = BPSR_FRAME_HANDED_OVER, .index = 1},
        {.kind = BPSR_FRAME_CUT},
        {.kind = BPSR_FRAME_SERVING, .length = 16},
        {.kind = BPSR_FRAME_LINKED, .index = 2},
        {.kind = BPSR_FRAME_UNREACHABLE, .length = 3},
        {.kind = BPSR_FRAME_RATES, .length = 5, .index = 1},
        {.kind = BPSR_FRAME_PUSH},
    };
    start_with(job, 2, 1, 2);
    for (size_t i = 0; i < BPSR_COUNT(frames); i++)
        REQUIRE(!hears(&job->nodes[1], frames[i]) && !hears(server_of(job, 0), frames[i]));
    pass_time(job, 1);
    REQUIRE(job->epoch == 1 && job->fault.status == 0);
}

/* ---- Newcomers ---- */

static void test_a_newcomer_gets_a_weight_once_all_have_dialled_it(struct fake_job *job) {
    start_with(job, 2, 2, 1);
    struct fake_node *newcomer = add_server(job, 1);
    newcomer->dials = DIALS_HANG;
    pass_time(job, 5);
    REQUIRE(is_listed(newcomer) && job->remaps == 0 && job->placement.server_count == 1);
    newcomer->dials = DIALS_SUCCEED;
    pass_time(job, 0.2);
    REQUIRE_FRACTION(fraction_on(newcomer), 0.5);
    REQUIRE(job->remaps == 1 && job->placement.server_count == 2 && !is_listed(&job->nodes[0]));
}

static void test_a_newcomer_that_is_lost_at_any_moment_costs_nothing(struct fake_job *job) {
    start_with(job, 2, 2, 1);
    store_state(job, 64 * BPSR_MIB);
    for (int ticks = 0; ticks < 12; ticks++) {
        struct fake_node *newcomer = add_server(job, 1);
        newcomer->dials = DIALS_HANG;
        pass_ticks(job, ticks);
        REQUIRE(newcomer->seat.number == 5 && lose_server(newcomer));
        pass_time(job, 1);
        REQUIRE(!is_listed(newcomer) && !newcomer->is_released && job->is_settled);
    }
    REQUIRE(job->remaps == 0 && job->carried_bytes == 0 && job->fault.status == 0);
}

static void test_a_newcomer_that_is_unreachable_holds_no_other_up(struct fake_job *job) {
    start_with(job, 2, 2, 1);
    struct fake_node *bad = add_server(job, 1), *good = add_server(job, 1);
    bad->dials = DIALS_FAIL;
    pass_time(job, 1);
    REQUIRE(bad->is_released && !bad->is_started && !is_listed(bad));
    REQUIRE(bad->dismissal.cause == BPSR_CAUSE_UNREACHABLE && job->fault.status == 0);
    REQUIRE_FRACTION(fraction_on(good), 0.5);
    REQUIRE(job->remaps == 1);
}

static void test_a_newcomer_that_drains_at_once_is_released(struct fake_job *job) {
    start_with(job, 2, 1, 1);
    struct fake_node *newcomer = add_server(job, 1);
    pass_ticks(job, 2);
    bpsr_placer_drain(&newcomer->seat);
    pass_time(job, 1);
    REQUIRE(newcomer->is_released && newcomer->dismissal.status == 0 && !is_listed(newcomer));
    REQUIRE(job->remaps == 0);
}

static void test_a_newcomer_gets_no_more_state_than_it_has_room_for(struct fake_job *job) {
    start_with(job, 2, 1, 1);
    store_state(job, 128 * BPSR_MIB);
    struct fake_node *small = add_server(job, 1);
    small->memory_bytes = 16 * BPSR_MIB;
    pass_time(job, 30);
    REQUIRE(bytes_stored_on(small) > small->memory_bytes / 2);
    uint32_t remaps = job->remaps;
    pass_time(job, 30);
    REQUIRE(job->remaps == remaps);
}

/* ---- Drains ---- */

static void test_a_drain_moves_state_in_bounded_steps(struct fake_job *job) {
    add_ranks(job, 2, 1);
    for (int i = 0; i < 3; i++)
        add_server(job, 1)->cores = 2;
    start_placer(job);
    store_state(job, 512 * BPSR_MIB);
    struct fake_node *server = server_of(job, 0);
    bpsr_placer_drain(&server->seat);
    pass_time(job, 40);
    REQUIRE(server->is_released && server->dismissal.status == 0 && server->warnings == 0);
    REQUIRE(!is_listed(server) && job->placement.server_count == 2);
    REQUIRE_FRACTION(fraction_on(server_of(job, 1)), 0.5);
    /* What the two couriers carry in 0.15 s. */
    REQUIRE(job->most_carried_bytes < 0.3 * job->link_bytes_per_second);
}

static void test_the_ranks_take_over_from_the_last_server(struct fake_job *job) {
    start_with(job, 2, 2, 2);
    store_state(job, 16 * BPSR_MIB);
    REQUIRE(!job->nodes[0].roster.serves);
    bpsr_placer_drain(&server_of(job, 0)->seat);
    bpsr_placer_drain(&server_of(job, 1)->seat);
    pass_time(job, 5);
    REQUIRE(server_of(job, 0)->is_released && server_of(job, 1)->is_released);
    REQUIRE(bytes_stored_on(&job->nodes[0]) + bytes_stored_on(&job->nodes[1]) == 16 * BPSR_MIB);
}

static void test_the_only_node_that_may_sum_is_refused_a_drain(struct fake_job *job) {
    add_ranks(job, 2, 1);
    job->nodes[0].application.may_serve = job->nodes[1].application.may_serve = false;
    struct fake_node *server = add_server(job, 1);
    start_placer(job);
    bpsr_placer_drain(&server->seat);
    pass_time(job, 10);
    REQUIRE(!server->is_released && server->warnings == 1 && job->epoch == 1);
}

static void test_a_drain_that_would_not_fit_waits_for_a_roomy_server(struct fake_job *job) {
    add_ranks(job, 2, 1);
    job->nodes[0].application.may_serve = job->nodes[1].application.may_serve = false;
    struct fake_node *server = add_server(job, 1), *small = add_server(job, 1);
    small->memory_bytes = 48 * BPSR_MIB;
    job->placer.default_share = BPSR_WHOLE_SHARE;
    start_placer(job);
    store_state(job, 64 * BPSR_MIB);
    bpsr_placer_drain(&server->seat);
    pass_time(job, 10);
    REQUIRE(!server->is_released && job->carried_bytes == 0 && job->remaps == 0);
    REQUIRE(server->warnings == 1 && server->warning.status == BPSR_ERR_RESOURCE);
    REQUIRE_MENTION(server->warning.text, "BPSR_SERVER_MEMORY");
    struct fake_node *roomy = add_server(job, 1);
    pass_time(job, 10);
    REQUIRE(server->is_released && server->dismissal.status == 0);
    REQUIRE(bytes_stored_on(small) + bytes_stored_on(roomy) == 64 * BPSR_MIB);
}

static void test_a_drain_that_leaves_no_room_for_the_windows_is_refused(struct fake_job *job) {
    add_ranks(job, 2, 1);
    job->nodes[0].application.may_serve = job->nodes[1].application.may_serve = false;
    for (int i = 0; i < 3; i++)
        add_server(job, 1)->memory_bytes = 8 * BPSR_MIB;
    job->placer.default_share = BPSR_WHOLE_SHARE;
    start_placer(job);
    store_state(job, 9 * BPSR_MIB);
    job->busiest_bytes = 4 * BPSR_MIB;
    bpsr_placer_drain(&server_of(job, 0)->seat);
    pass_time(job, 10);
    REQUIRE(!server_of(job, 0)->is_released && server_of(job, 0)->warnings == 1 &&
            job->remaps == 0);
}

/* ---- Leavers ---- */

/* The placer then settles, with every record in its place, and the server stays to the end. */
static void leave_during_drain(struct fake_job *job, struct fake_node *rank) {
    leave(rank);
    pass_time(job, 5);
    REQUIRE(job->is_settled && job->fault.status == 0 && bpsr_placer_awaited(&job->placer) == NULL);
    REQUIRE(!server_of(job, 0)->is_released && server_of(job, 0)->warnings == 1);
}

static void begin_drain(struct fake_job *job) {
    start_with(job, 2, 2, 3);
    store_state(job, 64 * BPSR_MIB);
    bpsr_placer_drain(&server_of(job, 0)->seat);
}

static void test_a_rank_may_leave_before_it_is_ready(struct fake_job *job) {
    begin_drain(job);
    while (job->remaps < 3)
        pass_ticks(job, 1);
    REQUIRE(job->nodes[2].owes_ready);
    leave_during_drain(job, &job->nodes[2]);
}

static void test_a_courier_may_leave_before_it_has_handed_over(struct fake_job *job) {
    begin_drain(job);
    while (job->remaps < 3 || job->nodes[0].handed_over_ns == 0)
        pass_ticks(job, 1);
    leave_during_drain(job, &job->nodes[0]);
}

static void test_a_whole_machine_may_leave_during_a_hand_over(struct fake_job *job) {
    begin_drain(job);
    while (job->remaps < 3 || job->nodes[1].handed_over_ns == 0)
        pass_ticks(job, 1);
    leave(&job->nodes[3]);
    leave_during_drain(job, &job->nodes[1]);
}

/* ---- Anything ---- */

static void test_servers_that_come_and_go_at_random_end_as_they_should(struct fake_job *job) {
    struct random random = random_stream(0);
    start_with(job, 3, 2, 2);
    store_state(job, 16 * BPSR_MIB);
    while (job->node_count < MOST_FAKE_NODES) {
        struct fake_node *server = add_server(job, 1);
        server->cores = 1 + random_below(&random, 3);
        server->dials = random_below(&random, 4) == 0 ? DIALS_FAIL : DIALS_SUCCEED;
        pass_ticks(job, (int)random_below(&random, 1U << random_below(&random, 9)));
        server = server_of(job, random_below(&random, job->node_count - job->placer.roster.size));
        if (!server->is_released)
            bpsr_placer_drain(&server->seat);
    }
    pass_time(job, 10);
    double fraction = 0;
    for (struct fake_node *server = server_of(job, 0); server < job->nodes + MOST_FAKE_NODES;
         server++) {
        REQUIRE(server->is_released == (server->seat.is_draining || server->dials == DIALS_FAIL));
        REQUIRE(is_listed(server) != server->is_released);
        fraction = fraction > 0 ? fraction : fraction_on(server);
        REQUIRE_FRACTION(fraction_on(server), server->is_released ? 0 : fraction);
    }
    REQUIRE(job->is_settled && job->fault.status == 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        WITH_FAKE_JOB(test_each_machine_s_first_rank_sums_without_servers),
        WITH_FAKE_JOB(test_servers_and_ranks_share_so_that_links_are_equally_busy),
        WITH_FAKE_JOB(test_a_small_job_uses_only_some_of_many_reactors),
        WITH_FAKE_JOB(test_it_uses_all_of_a_pool_s),
        WITH_FAKE_JOB(test_a_server_on_a_worker_s_host_takes_that_machine_s_part),
        WITH_FAKE_JOB(test_a_job_in_which_nobody_would_sum_fails),
        WITH_FAKE_JOB(test_the_start_waits_for_every_dial),
        WITH_FAKE_JOB(test_a_first_server_that_is_unreachable_stops_the_start),
        WITH_FAKE_JOB(test_ranks_that_are_unreachable_leave_it_to_the_servers),
        WITH_FAKE_JOB(test_neighbours_that_are_apart_use_the_network),
        WITH_FAKE_JOB(test_frames_that_are_malformed_or_out_of_turn_are_refused),
        WITH_FAKE_JOB(test_a_newcomer_gets_a_weight_once_all_have_dialled_it),
        WITH_FAKE_JOB(test_a_newcomer_that_is_lost_at_any_moment_costs_nothing),
        WITH_FAKE_JOB(test_a_newcomer_that_is_unreachable_holds_no_other_up),
        WITH_FAKE_JOB(test_a_newcomer_that_drains_at_once_is_released),
        WITH_FAKE_JOB(test_a_newcomer_gets_no_more_state_than_it_has_room_for),
        WITH_FAKE_JOB(test_a_drain_moves_state_in_bounded_steps),
        WITH_FAKE_JOB(test_the_ranks_take_over_from_the_last_server),
        WITH_FAKE_JOB(test_the_only_node_that_may_sum_is_refused_a_drain),
        WITH_FAKE_JOB(test_a_drain_that_would_not_fit_waits_for_a_roomy_server),
        WITH_FAKE_JOB(test_a_drain_that_leaves_no_room_for_the_windows_is_refused),
        WITH_FAKE_JOB(test_a_rank_may_leave_before_it_is_ready),
        WITH_FAKE_JOB(test_a_courier_may_leave_before_it_has_handed_over),
        WITH_FAKE_JOB(test_a_whole_machine_may_leave_during_a_hand_over),
        WITH_FAKE_JOB(test_servers_that_come_and_go_at_random_end_as_they_should),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
