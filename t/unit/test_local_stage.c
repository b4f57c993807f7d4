/* What is particular to ranks that share a machine: each may be a relay for the others, and a sum
 * that one of them carries meets leavers, joins and messages. */
#include "cluster.h"

enum {
    COUNT = 300001,
};

static const char *const layouts[] = {SHARED_LAYOUTS};

static void leave(struct cluster *cluster, uint32_t rank) {
    REQUIRE_OK(bpsr_shutdown(cluster->jobs[rank]));
    cluster->jobs[rank] = NULL;
}

static void sum_and_leave(void *context, uint32_t rank) {
    struct cluster *cluster = context;
    uint32_t *tensor = tensor_new(1, rank, COUNT), *spread = tensor_new(2, rank, COUNT);
    bpsr_op *ops[2];
    REQUIRE_OK(sum_in_place(cluster->jobs[rank], tensor, COUNT, NULL, &ops[0]));
    REQUIRE_OK(bpsr_broadcast(cluster->jobs[rank], spread, COUNT, BPSR_INT32, 0, NULL, &ops[1]));
    REQUIRE_OK(finish(ops[0]));
    REQUIRE_OK(finish(ops[1]));
    leave(cluster, rank);
    tensor_check_sum(tensor, 1, MOST_RANKS, COUNT);
    tensor_check_sum(spread, 2, 1, COUNT);
    free(tensor);
    free(spread);
}

static void test_a_rank_that_leaves_at_once_takes_nothing_from_the_others(void **state) {
    for (size_t i = 0; i < BPSR_COUNT(layouts); i++) {
        struct cluster cluster;
        cluster_open_on(&cluster, state, layouts[i], 0);
        in_threads(MOST_RANKS, sum_and_leave, &cluster);
        cluster_close(&cluster);
    }
}

/* A relay's shutdown waits for the other ranks of its machine. */
static void *leave_meanwhile(void *job) {
    REQUIRE_OK(bpsr_shutdown(job));
    return NULL;
}

static pthread_t begin_leaving(struct cluster *cluster, uint32_t rank) {
    pthread_t thread;
    REQUIRE(pthread_create(&thread, NULL, leave_meanwhile, cluster->jobs[rank]) == 0);
    cluster->jobs[rank] = NULL;
    return thread;
}

static void await_leaving(bpsr_job *job, int leaver) {
    uint32_t word;
    bpsr_op *op;
    REQUIRE_OK(bpsr_receive(job, &word, 1, BPSR_INT32, leaver, 0, NULL, &op));
    REQUIRE_STATUS(finish(op), BPSR_ERR_LEFT);
}

static void shut_down(void *context, uint32_t rank) {
    struct cluster *cluster = context;
    bpsr_shutdown(cluster->jobs[rank]);
    cluster->jobs[rank] = NULL;
}

static void check_leaver(void **state, const char *layout, bool leaves_first) {
    struct cluster cluster;
    bpsr_group *groups[3];
    bpsr_op *ops[3];
    uint32_t *tensors[3];
    cluster_open_on(&cluster, state, layout, 0);
    pthread_t leaver = leaves_first ? begin_leaving(&cluster, 3) : pthread_self();
    for (uint32_t rank = 0; leaves_first && rank < 3; rank++)
        await_leaving(cluster.jobs[rank], 3);
    for (uint32_t rank = 0; rank < 3; rank++) {
        tensors[rank] = tensor_new(3, rank, COUNT);
        REQUIRE_OK(sum_in_place(cluster.jobs[rank], tensors[rank], COUNT, NULL, &ops[rank]));
    }
    if (!leaves_first)
        leaver = begin_leaving(&cluster, 3);
    for (uint32_t rank = 0; rank < 3; rank++) {
        REQUIRE_STATUS(finish(ops[rank]), BPSR_ERR_LEFT);
        REQUIRE_MENTION(bpsr_error(), "rank 3*left*this call");
        free(tensors[rank]);
        tensors[rank] = tensor_new(4, rank, COUNT);
        REQUIRE_OK(bpsr_group_create(cluster.jobs[rank], (int[]){2, 0, 1}, 3, NULL, &groups[rank]));
        REQUIRE_OK(sum_in_place(cluster.jobs[rank], tensors[rank], COUNT,
                                BPSR_OPTIONS(.group = groups[rank]), &ops[rank]));
    }
    for (uint32_t rank = 0; rank < 3; rank++) {
        REQUIRE_OK(finish(ops[rank]));
        tensor_check_sum(tensors[rank], 4, 3, COUNT);
        bpsr_group_destroy(groups[rank]);
        free(tensors[rank]);
    }
    in_threads(3, shut_down, &cluster);
    pthread_join(leaver, NULL);
    cluster_end(&cluster);
}

static void test_a_leaver_is_named_and_a_group_without_it_goes_on(void **state) {
    for (size_t i = 0; i < 2 * BPSR_COUNT(layouts); i++)
        check_leaver(state, layouts[i / 2], i % 2);
}

/* Small whole numbers, whose sums and quarters are exact. */
static float *floats_new(uint64_t seed, uint32_t rank) {
    uint32_t *numbers = tensor_new(seed, rank, COUNT);
    float *floats = allocate(COUNT * sizeof *floats);
    for (size_t i = 0; i < COUNT; i++)
        floats[i] = (float)(numbers[i] % 100000);
    free(numbers);
    return floats;
}

static void check_average(const float *result, uint64_t seed, uint32_t contributors) {
    float *sum = allocate(COUNT * sizeof *sum);
    for (uint32_t rank = 0; rank < contributors; rank++) {
        float *part = floats_new(seed, rank);
        for (size_t i = 0; i < COUNT; i++)
            sum[i] += part[i];
        free(part);
    }
    for (size_t i = 0; i < COUNT; i++)
        REQUIRE(result[i] == sum[i] / MOST_RANKS);
    free(sum);
}

static bpsr_op *average(bpsr_job *job, float *tensor, const char *name) {
    bpsr_op *op;
    REQUIRE_OK(bpsr_push_pull(job, tensor, tensor, COUNT, BPSR_FLOAT32, BPSR_AVG,
                              BPSR_OPTIONS(.name = name), &op));
    return op;
}

/* Rank 3 joins with a call in flight that the others make only after one that it never makes. */
static void average_around_a_join(void *context, uint32_t rank) {
    bpsr_job *job = ((struct cluster *)context)->jobs[rank];
    float *without = floats_new(5, rank), *with = floats_new(6, rank);
    bpsr_op *join;
    if (rank != 3) {
        REQUIRE_OK(finish(average(job, without, "without")));
        check_average(without, 5, 3);
    }
    bpsr_op *op = average(job, with, "with");
    REQUIRE_OK(bpsr_join(job, NULL, &join));
    REQUIRE_OK(finish(op));
    check_average(with, 6, MOST_RANKS);
    REQUIRE_OK(finish(join));
    free(without);
    free(with);
}

static void test_a_join_never_waits_for_a_local_sum_that_waits_for_it(void **state) {
    for (size_t i = 0; i < BPSR_COUNT(layouts); i++) {
        struct cluster cluster;
        cluster_open_on(&cluster, state, layouts[i], 0);
        in_threads(MOST_RANKS, average_around_a_join, &cluster);
        cluster_close(&cluster);
    }
}

static void test_messages_arrive_within_a_machine_and_across(void **state) {
    struct cluster cluster;
    cluster_open_on(&cluster, state, "0010", 0);
    for (uint32_t source = 1; source < MOST_RANKS; source++) {
        uint32_t *sent = tensor_new(source, 0, COUNT), *received = allocate(COUNT * sizeof *sent);
        bpsr_op *send, *receive;
        REQUIRE_OK(bpsr_send(cluster.jobs[source], sent, COUNT, BPSR_INT32, 0, 7, NULL, &send));
        REQUIRE_OK(bpsr_receive(cluster.jobs[0], received, COUNT, BPSR_INT32, BPSR_ANY_SOURCE, 7,
                                NULL, &receive));
        REQUIRE_OK(finish(send));
        REQUIRE_OK(finish(receive));
        tensor_check_sum(received, source, 1, COUNT);
        free(sent);
        free(received);
    }
    cluster_close(&cluster);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_BOTH_BACKENDS(test_a_rank_that_leaves_at_once_takes_nothing_from_the_others),
        ON_BOTH_BACKENDS(test_a_leaver_is_named_and_a_group_without_it_goes_on),
        ON_BOTH_BACKENDS(test_a_join_never_waits_for_a_local_sum_that_waits_for_it),
        ON_BOTH_BACKENDS(test_messages_arrive_within_a_machine_and_across),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
