/* Ranks that run out of data at different steps. */
#include "cluster.h"

enum {
    COUNT = 400001,
    EPOCHS = 4,
};

static uint32_t steps_of(uint32_t rank, uint32_t epoch) {
    return (rank + epoch) % MOST_RANKS;
}

/* The sum, or the floored average over all ranks, of those that still have data at step. */
UNSHARED static uint32_t *expected_new(uint32_t epoch, uint32_t step, bpsr_rule rule) {
    uint32_t *expected = allocate(COUNT * sizeof *expected);
    int64_t *sums = allocate(COUNT * sizeof *sums);
    for (uint32_t rank = 0; rank < MOST_RANKS; rank++) {
        if (step >= steps_of(rank, epoch))
            continue;
        uint32_t *part = tensor_new(epoch * MOST_RANKS + step, rank, COUNT);
        for (size_t i = 0; i < COUNT; i++)
            sums[i] += (int32_t)part[i];
        free(part);
    }
    for (size_t i = 0; i < COUNT; i++) {
        int64_t floored = sums[i] / MOST_RANKS - (sums[i] % MOST_RANKS < 0);
        expected[i] = (uint32_t)(rule == BPSR_AVG ? floored : sums[i]);
    }
    free(sums);
    return expected;
}

/* Nothing is waited for before the join, so it overtakes pushes that are still queued. */
static void train(void *context, uint32_t rank) {
    bpsr_job *job = ((struct cluster *)context)->jobs[rank];
    for (uint32_t epoch = 0; epoch < EPOCHS; epoch++) {
        uint32_t steps = steps_of(rank, epoch), *tensors[MOST_RANKS];
        bpsr_op *ops[MOST_RANKS], *join;
        bpsr_rule rule = epoch % 2 == 0 ? BPSR_AVG : BPSR_SUM;
        for (uint32_t step = 0; step < steps; step++) {
            tensors[step] = tensor_new(epoch * MOST_RANKS + step, rank, COUNT);
            REQUIRE_OK(bpsr_push_pull(job, tensors[step], tensors[step], COUNT, BPSR_INT32, rule,
                                      BPSR_OPTIONS(.name = "gradient"), &ops[step]));
        }
        REQUIRE_OK(bpsr_join(job, NULL, &join));
        for (uint32_t step = 0; step < steps; step++) {
            REQUIRE_OK(finish(ops[step]));
            uint32_t *expected = expected_new(epoch, step, rule);
            REQUIRE(memcmp(tensors[step], expected, COUNT * sizeof *expected) == 0);
            free(expected);
            free(tensors[step]);
        }
        REQUIRE_OK(finish(join));
    }
}

static void test_push_pulls_go_on_without_ranks_that_have_joined(void **state) {
    for (uint32_t servers = 0; servers <= 2; servers += 2) {
        struct cluster cluster;
        cluster_open_with_servers(&cluster, state, MOST_RANKS, servers);
        in_threads(MOST_RANKS, train, &cluster);
        cluster_close(&cluster);
    }
}

static void test_they_do_so_on_shared_machines(void **state) {
    static const char *const layouts[] = {SHARED_LAYOUTS};
    for (size_t i = 0; i < BPSR_COUNT(layouts); i++) {
        struct cluster cluster;
        cluster_open_on(&cluster, state, layouts[i], 0);
        in_threads(MOST_RANKS, train, &cluster);
        cluster_close(&cluster);
    }
}

static void test_other_collectives_fail_and_all_learn_who_was_last(void **state) {
    struct cluster cluster;
    bpsr_op *joins[2], *op;
    float value = -3;
    cluster_open(&cluster, state, 2);
    REQUIRE_OK(bpsr_barrier(cluster.jobs[0], NULL, &op));
    REQUIRE_OK(bpsr_join(cluster.jobs[1], NULL, &joins[1]));
    REQUIRE_STATUS(finish(op), BPSR_ERR_MISMATCH);
    REQUIRE_MENTION(bpsr_error(), "barrier*rank 1*bpsr_join");
    REQUIRE_OK(
        bpsr_push_pull(cluster.jobs[0], &value, &value, 1, BPSR_FLOAT32, BPSR_MAX, NULL, &op));
    REQUIRE_OK(finish(op));
    REQUIRE(value == -3);
    REQUIRE_OK(
        bpsr_push_pull(cluster.jobs[0], &value, &value, 1, BPSR_FLOAT32, BPSR_AVG, NULL, &op));
    REQUIRE_OK(finish(op));
    REQUIRE(value == -1.5F);
    REQUIRE_STATUS(bpsr_op_peer(joins[1]), BPSR_PENDING);
    REQUIRE_OK(bpsr_join(cluster.jobs[0], NULL, &joins[0]));
    for (uint32_t rank = 0; rank < 2; rank++) {
        REQUIRE_OK(bpsr_wait_for(joins[rank], PATIENCE_MS));
        REQUIRE(bpsr_op_peer(joins[rank]) == 0);
        REQUIRE_OK(finish(joins[rank]));
    }
    cluster_close(&cluster);
}

static void test_a_rank_may_leave_while_what_it_was_excused_from_runs_on(void **state) {
    enum {
        LARGE = 4000000
    };
    struct cluster cluster;
    bpsr_op *ops[2], *joins[3];
    uint32_t *tensors[2] = {tensor_new(9, 0, LARGE), tensor_new(9, 1, LARGE)};
    cluster_open_with_servers(&cluster, state, 3, 3);
    for (uint32_t rank = 0; rank < 3; rank++) {
        if (rank < 2)
            REQUIRE_OK(sum_in_place(cluster.jobs[rank], tensors[rank], LARGE, NULL, &ops[rank]));
        REQUIRE_OK(bpsr_join(cluster.jobs[rank], NULL, &joins[rank]));
    }
    REQUIRE_OK(finish(joins[2]));
    REQUIRE_OK(bpsr_shutdown(cluster.jobs[2]));
    cluster.jobs[2] = NULL;
    for (uint32_t rank = 0; rank < 2; rank++) {
        REQUIRE_OK(finish(joins[rank]));
        REQUIRE_OK(finish(ops[rank]));
        tensor_check_sum(tensors[rank], 9, 2, LARGE);
        free(tensors[rank]);
    }
    cluster_close(&cluster);
}

static void test_a_join_outlasts_its_timeout_only_while_the_others_go_on(void **state) {
    struct cluster cluster;
    bpsr_op *join, *op;
    cluster_prepare(&cluster, state, 2);
    cluster.setting = "BPSR_OP_TIMEOUT=2";
    for (uint32_t rank = 0; rank < 2; rank++)
        cluster_start_rank(&cluster, rank);
    for (uint32_t rank = 0; rank < 2; rank++)
        REQUIRE_OK(bpsr_init_wait(cluster.jobs[rank], PATIENCE_MS));
    REQUIRE_OK(bpsr_join(cluster.jobs[1], NULL, &join));
    for (uint32_t step = 0; step < 25; step++) {
        REQUIRE_OK(sum_in_place(cluster.jobs[0], &step, 1, NULL, &op));
        REQUIRE_OK(finish(op));
        sleep_ms(100);
    }
    REQUIRE_STATUS(finish(join), BPSR_ERR_TIMEOUT);
    REQUIRE_MENTION(bpsr_error(), "made no call in 2 s");
    cluster_end(&cluster);
}

static void test_a_refused_join_excuses_nobody(void **state) {
    struct cluster cluster;
    bpsr_op *op;
    uint32_t value = 1;
    cluster_open(&cluster, state, 2);
    REQUIRE_OK(sum_in_place(cluster.jobs[0], &value, 1, NULL, &op));
    REQUIRE_STATUS(bpsr_join(cluster.jobs[1], NULL, NULL), BPSR_ERR_ARGUMENT);
    REQUIRE_STATUS(finish(op), BPSR_ERR_PEER);
    REQUIRE_MENTION(bpsr_error(), "bpsr_join: op is NULL");
    cluster_end(&cluster);
    assert_int_equal(cluster.statuses[1], BPSR_ERR_ARGUMENT);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_BOTH_BACKENDS(test_push_pulls_go_on_without_ranks_that_have_joined),
        ON_BOTH_BACKENDS(test_they_do_so_on_shared_machines),
        ON_BOTH_BACKENDS(test_a_rank_may_leave_while_what_it_was_excused_from_runs_on),
        ON_BOTH_BACKENDS(test_a_refused_join_excuses_nobody),
        cmocka_unit_test_prestate(test_a_join_outlasts_its_timeout_only_while_the_others_go_on,
                                  &backends[1]),
        ON_BOTH_BACKENDS(test_other_collectives_fail_and_all_learn_who_was_last),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
