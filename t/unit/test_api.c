/* Operations through the public API. */
#include "cluster.h"

#include <fenv.h>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

static void sum_sizes(void *context, uint32_t rank) {
    static const size_t counts[] = {0, 1, 1000, 16384, 16385, 300001};
    struct cluster *cluster = context;
    bpsr_job *job = cluster->jobs[rank];
    bpsr_op *op;
    REQUIRE(bpsr_rank(job) == (int)rank && bpsr_size(job) == (int)cluster->size);
    REQUIRE(bpsr_local_rank(job) == 0 && bpsr_local_size(job) == 1);
    uint64_t bytes = 0;
    for (size_t i = 0; i < BPSR_COUNT(counts); i++) {
        size_t count = counts[i];
        uint32_t *in = tensor_new(i, rank, count), *out = tensor_new(99, 0, count);
        REQUIRE_OK(bpsr_push_pull(job, in, out, count, BPSR_INT32, BPSR_SUM, NULL, &op));
        REQUIRE_OK(finish(op));
        tensor_check_sum(out, i, cluster->size, count);
        REQUIRE_OK(bpsr_broadcast(job, in, count, BPSR_INT32, 0, NULL, &op));
        REQUIRE_OK(finish(op));
        tensor_check_sum(in, i, 1, count);
        bytes += 2 * count * sizeof *in;
        free(in);
        free(out);
    }
    bpsr_info info = BPSR_INFO_INIT;
    REQUIRE_OK(bpsr_get_info(job, &info));
    REQUIRE(info.machines == (int)cluster->size && info.servers == 0);
    REQUIRE(info.embedded_servers == info.machines && info.reactors == (int)rank + 1);
    REQUIRE(strcmp(info.io, cluster->io == BPSR_IO_URING ? "uring" : "libevent") == 0);
    REQUIRE(info.operations == 2 * BPSR_COUNT(counts) && info.operation_bytes == bytes);
}

static void test_ranks_as_threads_sum_and_broadcast(void **state) {
    for (uint32_t size = 1; size <= MOST_RANKS; size++) {
        struct cluster cluster;
        cluster_open(&cluster, state, size);
        in_threads(size, sum_sizes, &cluster);
        cluster_close(&cluster);
    }
}

static void test_testing_and_timed_waits_dont_release(void **state) {
    struct cluster cluster;
    bpsr_op *early, *late;
    char name[] = "step";
    cluster_open(&cluster, state, 2);
    REQUIRE_OK(bpsr_barrier(cluster.jobs[0], BPSR_OPTIONS(.name = name, .user = name), &early));
    name[0] = 'X';
    REQUIRE_STATUS(bpsr_test(early), BPSR_PENDING);
    int64_t start_ns = bpsr_clock_ns();
    REQUIRE_STATUS(bpsr_wait_for(early, 30), BPSR_PENDING);
    assert_true(bpsr_clock_ns() - start_ns >= 30 * BPSR_MILLISECOND);
    REQUIRE_OK(bpsr_barrier(cluster.jobs[1], BPSR_OPTIONS(.name = "step"), &late));
    REQUIRE_OK(bpsr_wait_for(early, PATIENCE_MS));
    REQUIRE_OK(bpsr_wait_for(early, -1));
    REQUIRE_OK(bpsr_test(early));
    assert_ptr_equal(bpsr_op_user(early), name);
    assert_null(bpsr_op_user(late));
    REQUIRE_OK(bpsr_wait(early));
    REQUIRE_OK(finish(late));
    cluster_close(&cluster);
}

enum {
    SUBMITTERS = 3, /* On each rank. */
    TENSORS = 20,   /* For each submitter. */
};

static void submit_in_any_order(void *context, uint32_t number) {
    struct cluster *cluster = context;
    uint32_t rank = number / SUBMITTERS, first = number % SUBMITTERS * TENSORS;
    struct random random = random_stream(number), sizes = random_stream(1000 + first);
    uint32_t order[TENSORS], counts[TENSORS], *tensors[TENSORS];
    bpsr_op *ops[TENSORS];
    for (int round = 0; round < 3; round++) {
        for (uint32_t i = 0; i < TENSORS; i++) {
            counts[i] = random_below(&sizes, i % 5 == 0 ? 60000 : 500);
            tensors[i] = tensor_new(first + i, rank, counts[i]);
        }
        random_order(&random, order, TENSORS);
        for (const uint32_t *i = order; i < order + TENSORS; i++) {
            char name[32];
            snprintf(name, sizeof name, "layer%u", first + *i);
            bpsr_options options = BPSR_OPTIONS_INIT;
            options.name = name;
            options.priority = (int32_t)random_next(&random);
            REQUIRE_OK(
                sum_in_place(cluster->jobs[rank], tensors[*i], counts[*i], &options, &ops[*i]));
        }
        for (uint32_t i = 0; i < TENSORS; i++) {
            REQUIRE_OK(finish(ops[i]));
            tensor_check_sum(tensors[i], first + i, cluster->size, counts[i]);
            free(tensors[i]);
        }
    }
}

static void test_several_threads_submit_to_one_job(void **state) {
    struct cluster cluster;
    cluster_open(&cluster, state, MOST_RANKS);
    in_threads(MOST_RANKS * SUBMITTERS, submit_in_any_order, &cluster);
    cluster_close(&cluster);
}

/* Rank 1's call is already made, with this status. Rank 0 makes a good one to match it. */
static void expect_refusal(struct cluster *cluster, int status, int expected, const char *cause) {
    REQUIRE_STATUS(status, expected);
    REQUIRE_MENTION(bpsr_error(), cause);
    uint32_t values[2] = {1, 2};
    bpsr_op *ops[2];
    REQUIRE_OK(sum_in_place(cluster->jobs[0], values, 1, NULL, ops));
    REQUIRE_STATUS(finish(ops[0]), BPSR_ERR_MISMATCH);
    REQUIRE_MENTION(bpsr_error(), cause);
    values[0] = 1;
    for (int rank = 0; rank < 2; rank++)
        REQUIRE_OK(sum_in_place(cluster->jobs[rank], &values[rank], 1, NULL, &ops[rank]));
    for (int rank = 0; rank < 2; rank++) {
        REQUIRE_OK(finish(ops[rank]));
        assert_int_equal(values[rank], 3);
    }
}

static void test_a_refused_call_fails_its_peers_and_the_next_works(void **state) {
    struct cluster cluster;
    uint32_t data[4] = {0};
    cluster_open(&cluster, state, 2);
    bpsr_job *job = cluster.jobs[1];
    bpsr_op *op = (bpsr_op *)&cluster;
    const int bad = BPSR_ERR_ARGUMENT;
    expect_refusal(&cluster, sum_in_place(job, NULL, 1, NULL, &op), bad, "NULL");
    assert_null(op);
    expect_refusal(&cluster, sum_in_place(job, data, 1, NULL, NULL), bad, "queue");
    expect_refusal(&cluster, sum_in_place(job, data, SIZE_MAX, NULL, &op), bad, "count");
    expect_refusal(&cluster, bpsr_broadcast(job, data, 1, BPSR_INT32, 2, NULL, &op), bad, "root");
    expect_refusal(&cluster, bpsr_broadcast(job, data, 1, 0, 0, NULL, &op), bad, "bpsr_type");
    expect_refusal(&cluster, bpsr_push_pull(job, data, data, 1, BPSR_FLOAT32, BPSR_BOR, NULL, &op),
                   bad, "float32");
    expect_refusal(&cluster,
                   bpsr_push_pull(job, data, data + 1, 2, BPSR_INT32, BPSR_SUM, NULL, &op), bad,
                   "overlap");
    cluster_close(&cluster);
}

/* The call's name is unknown, so it can't be counted, and later calls would be mismatched. */
static void test_unreadable_options_fail_the_job(void **state) {
    struct cluster cluster;
    bpsr_op *op, *refused;
    cluster_open(&cluster, state, 2);
    REQUIRE_OK(bpsr_barrier(cluster.jobs[0], NULL, &op));
    REQUIRE_STATUS(bpsr_barrier(cluster.jobs[1], &(bpsr_options){0}, &refused), BPSR_ERR_ARGUMENT);
    REQUIRE_STATUS(finish(op), BPSR_ERR_PEER);
    REQUIRE_MENTION(bpsr_error(), "struct_size");
    cluster_end(&cluster);
    assert_true(cluster.statuses[0] == BPSR_ERR_PEER && cluster.statuses[1] == BPSR_ERR_ARGUMENT);
}

/* Exactly sized, so that AddressSanitizer sees the library reach past it. */
static void *resized(const void *original, size_t original_bytes, size_t bytes) {
    void *copy = memcpy(allocate(bytes), original, bytes < original_bytes ? bytes : original_bytes);
    return memcpy(copy, &bytes, sizeof bytes);
}

static void test_options_and_info_may_be_older_or_newer(void **state) {
    struct cluster cluster;
    bpsr_op *ops[2];
    cluster_open(&cluster, state, 2);
    bpsr_options options = {.name = "same", .user = &cluster}, unnamed = {0};
    bpsr_options *older = resized(&options, sizeof options, offsetof(bpsr_options, user));
    bpsr_options *newer = resized(&options, sizeof options, sizeof options + 16);
    REQUIRE_OK(bpsr_barrier(cluster.jobs[0], older, &ops[0]));
    REQUIRE_OK(bpsr_barrier(cluster.jobs[1], newer, &ops[1]));
    assert_true(bpsr_op_user(ops[0]) == NULL && bpsr_op_user(ops[1]) == &cluster);
    REQUIRE_OK(finish(ops[0]));
    REQUIRE_OK(finish(ops[1]));
    free(older);
    free(newer);
    char *unknown = resized(&unnamed, sizeof unnamed, sizeof unnamed + 16);
    unknown[sizeof unnamed + 15] = 1;
    expect_refusal(&cluster, bpsr_barrier(cluster.jobs[1], (void *)unknown, ops),
                   BPSR_ERR_UNSUPPORTED, "bpsr_options");
    free(unknown);

    bpsr_info infos[2] = {{.struct_size = offsetof(bpsr_info, servers), .servers = 77}};
    REQUIRE_OK(bpsr_get_info(cluster.jobs[0], infos));
    assert_true(infos[0].machines == 2 && infos[0].servers == 77 && infos[0].io == NULL);
    infos[0].struct_size = sizeof infos;
    REQUIRE_OK(bpsr_get_info(cluster.jobs[0], infos));
    assert_true(infos[0].servers == 0 && infos[0].struct_size == sizeof infos[0]);
    REQUIRE_STATUS(bpsr_get_info(cluster.jobs[0], &infos[1]), BPSR_ERR_ARGUMENT);
    cluster_close(&cluster);
}

static void test_the_configuration_may_be_older_or_newer(void **state) {
    (void)state;
    bpsr_config config = {.size = 1, .ignore_environment = 1};
    bpsr_job *job;
    char *newer = resized(&config, sizeof config, sizeof config + 8);
    REQUIRE_OK(bpsr_init(&job, (void *)newer));
    REQUIRE_OK(bpsr_shutdown(job));
    newer[sizeof config] = 1;
    REQUIRE_STATUS(bpsr_init(&job, (void *)newer), BPSR_ERR_UNSUPPORTED);
    assert_null(job);
    free(newer);
    REQUIRE_STATUS(bpsr_init(&job, &config), BPSR_ERR_ARGUMENT);

    /* Too old to have ignore_environment. */
    REQUIRE(clearenv() == 0);
    config.address = "not an address";
    bpsr_config *older = resized(&config, sizeof config, offsetof(bpsr_config, address));
    REQUIRE_OK(bpsr_init(&job, older));
    REQUIRE(bpsr_size(job) == 1);
    REQUIRE_OK(bpsr_shutdown(job));
    free(older);
}

static void flush_subnormals_to_zero(void) {
#if defined(__x86_64__)
    _mm_setcsr(_mm_getcsr() | 0x8040);
#elif defined(__aarch64__)
    uint64_t control;
    __asm__ volatile("mrs %0, fpcr" : "=r"(control));
    __asm__ volatile("msr fpcr, %0" : : "r"(control | 1 << 24));
#else
    print_message("this test can't set flush-to-zero on this processor\n");
    skip();
#endif
}

static void test_sums_ignore_the_callers_floating_point_modes(void **state) {
    enum {
        COUNT = 50000
    };
    static uint32_t bits[2][COUNT];
    const uint32_t one = 0x3f800000, far_below_one = 0x30000000;
    struct cluster cluster;
    bpsr_op *ops[2];
    backend_of(state);
    flush_subnormals_to_zero();
    fesetround(FE_UPWARD);
    cluster_open(&cluster, state, 2);
    for (uint32_t rank = 0; rank < 2; rank++) {
        /* Subnormals add like the integers that their bits spell. */
        for (uint32_t i = 1; i < COUNT; i++)
            bits[rank][i] = i << rank;
        bits[rank][0] = rank == 0 ? one : far_below_one;
        REQUIRE_OK(bpsr_push_pull(cluster.jobs[rank], bits[rank], bits[rank], COUNT, BPSR_FLOAT32,
                                  BPSR_SUM, NULL, &ops[rank]));
    }
    REQUIRE_OK(finish(ops[0]));
    REQUIRE_OK(finish(ops[1]));
    cluster_close(&cluster);
    volatile float tiny = 1e-40F;
    bool modes_kept = tiny + tiny == 0 && fegetround() == FE_UPWARD;
    fesetenv(FE_DFL_ENV);
    assert_true(modes_kept);
    for (uint32_t i = 0; i < COUNT; i++)
        REQUIRE(bits[0][i] == (i == 0 ? one : 3 * i) && bits[1][i] == bits[0][i]);
}

static void fail_differently(void *context, uint32_t number) {
    (void)context;
    (void)number;
    REQUIRE_STATUS(bpsr_queue_create(NULL), BPSR_ERR_ARGUMENT);
}

static void test_null_handles_are_refused_and_errors_stay_with_their_thread(void **state) {
    (void)state;
    bpsr_op *op;
    const int statuses[] = {
        bpsr_init(NULL, NULL),     bpsr_init_wait(NULL, 0), bpsr_abort(NULL, NULL),
        bpsr_rank(NULL),           bpsr_size(NULL),         bpsr_local_rank(NULL),
        bpsr_local_size(NULL),     bpsr_test(NULL),         bpsr_wait(NULL),
        bpsr_get_info(NULL, NULL), bpsr_queue_fd(NULL),     bpsr_queue_reap(NULL, &op, 1, 0),
    };
    for (size_t i = 0; i < BPSR_COUNT(statuses); i++)
        REQUIRE_STATUS(statuses[i], BPSR_ERR_ARGUMENT);
    REQUIRE_OK(bpsr_shutdown(NULL));
    bpsr_queue_destroy(NULL);
    REQUIRE_STATUS(bpsr_barrier(NULL, NULL, &op), BPSR_ERR_ARGUMENT);
    in_threads(1, fail_differently, NULL);
    REQUIRE_MENTION(bpsr_error(), "job is NULL");
}

/* As when a program frees, after it has regrouped, what it had under the last generation. */
static void test_calls_of_one_rank_with_another_jobs_group_harm_nobody(void **state) {
    struct cluster cluster;
    bpsr_group *stale;
    bpsr_op *op;
    float weight = 0;
    cluster_open(&cluster, state, 1);
    REQUIRE_OK(bpsr_group_create(cluster.jobs[0], (int[]){0}, 1, NULL, &stale));
    cluster_close(&cluster);
    cluster_open(&cluster, state, 1);
    bpsr_job *job = cluster.jobs[0];
    const bpsr_options *options = BPSR_OPTIONS(.name = "w", .group = stale);
    REQUIRE_STATUS(bpsr_free_compression_state(job, options, &op), BPSR_ERR_ARGUMENT);
    REQUIRE_MENTION(bpsr_error(), "another job");
    REQUIRE_STATUS(bpsr_update_weights(job, &weight, &weight, 1, BPSR_FLOAT32, options, &op),
                   BPSR_ERR_ARGUMENT);
    REQUIRE_OK(bpsr_barrier(job, NULL, &op));
    REQUIRE_OK(finish(op));
    bpsr_group_destroy(stale);
    cluster_close(&cluster);
}

static void test_a_restored_state_does_not_count_as_throughput(void **state) {
    struct cluster cluster;
    cluster_open(&cluster, state, 1);
    bpsr_job *job = cluster.jobs[0];
    const bpsr_options *options = BPSR_OPTIONS(.name = "w", .momentum = 0.5f);
    float gradient = 1;
    void *saved;
    size_t bytes;
    bpsr_op *op;
    REQUIRE_OK(bpsr_push_pull(job, &gradient, &gradient, 1, BPSR_FLOAT32, BPSR_SUM, options, &op));
    REQUIRE_OK(finish(op));
    REQUIRE_OK(bpsr_get_compression_state(job, &saved, &bytes, options, &op));
    REQUIRE_OK(finish(op));
    REQUIRE_OK(bpsr_set_compression_state(job, saved, bytes, options, &op));
    REQUIRE_OK(finish(op));
    bpsr_info info = BPSR_INFO_INIT;
    REQUIRE_OK(bpsr_get_info(job, &info));
    REQUIRE(bytes > 0 && info.operation_bytes == sizeof gradient);
    free(saved);
    cluster_close(&cluster);
}

static void test_a_compressor_is_described_without_a_job(void **state) {
    (void)state;
    static const struct {
        const char *text, *method;
        int32_t feedback, unscaled;
    } cases[] = {
        {"", "none", 0, 0},
        {"Float16", "fp16", 0, 0},
        {"int8,ef=yes", "int8", 1, 0},
        {" 'Top-K:1%' ", "topk", 1, 0},
        {"1bit;scaling=off;ef=0", "onebit", 0, 1},
    };
    bpsr_compression_info info = BPSR_COMPRESSION_INFO_INIT;
    for (size_t i = 0; i < BPSR_COUNT(cases); i++) {
        REQUIRE_OK(bpsr_describe_compression(cases[i].text, &info));
        assert_string_equal(info.method, cases[i].method);
        REQUIRE(info.feedback == cases[i].feedback && info.unscaled == cases[i].unscaled);
    }
    REQUIRE_STATUS(bpsr_describe_compression(NULL, &info), BPSR_ERR_ARGUMENT);
    REQUIRE_STATUS(bpsr_describe_compression("int8", NULL), BPSR_ERR_ARGUMENT);
    REQUIRE_STATUS(bpsr_describe_compression("topk:0", &info), BPSR_ERR_ARGUMENT);
    REQUIRE_MENTION(bpsr_error(), "a share between 0 and 1");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_BOTH_BACKENDS(test_ranks_as_threads_sum_and_broadcast),
        ON_BOTH_BACKENDS(test_testing_and_timed_waits_dont_release),
        ON_BOTH_BACKENDS(test_several_threads_submit_to_one_job),
        ON_BOTH_BACKENDS(test_a_refused_call_fails_its_peers_and_the_next_works),
        ON_BOTH_BACKENDS(test_unreadable_options_fail_the_job),
        ON_BOTH_BACKENDS(test_options_and_info_may_be_older_or_newer),
        ON_BOTH_BACKENDS(test_sums_ignore_the_callers_floating_point_modes),
        ON_BOTH_BACKENDS(test_calls_of_one_rank_with_another_jobs_group_harm_nobody),
        ON_BOTH_BACKENDS(test_a_restored_state_does_not_count_as_throughput),
        cmocka_unit_test(test_null_handles_are_refused_and_errors_stay_with_their_thread),
        cmocka_unit_test(test_a_compressor_is_described_without_a_job),
        cmocka_unit_test(test_the_configuration_may_be_older_or_newer),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
