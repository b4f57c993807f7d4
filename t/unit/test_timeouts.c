/* A timeout fails its group, and nothing else. One thread plays all ranks. */
#include "base/util.h"
#include "cluster.h"

enum {
    LARGE = 700001,
    SHORT_MS = 30,
};

static void make_groups(struct cluster *cluster, const int *ranks, int count, const char *name,
                        bpsr_group **groups) {
    for (int i = 0; i < count; i++)
        REQUIRE_OK(bpsr_group_create(cluster->jobs[ranks[i]], ranks, count, name, &groups[i]));
}

static void destroy_groups(bpsr_group **groups, int count) {
    for (int i = 0; i < count; i++)
        bpsr_group_destroy(groups[i]);
}

/* Of all ranks, in the order of the job. */
static void check_sum(struct cluster *cluster, bpsr_group **groups, const bpsr_options *given) {
    uint32_t *tensors[MOST_RANKS];
    bpsr_op *ops[MOST_RANKS];
    for (uint32_t rank = 0; rank < cluster->size; rank++) {
        bpsr_options options = *given;
        options.group = groups != NULL ? groups[rank] : NULL;
        tensors[rank] = tensor_new(5, rank, LARGE);
        REQUIRE_OK(sum_in_place(cluster->jobs[rank], tensors[rank], LARGE, &options, &ops[rank]));
    }
    for (uint32_t rank = 0; rank < cluster->size; rank++) {
        REQUIRE_OK(finish(ops[rank]));
        tensor_check_sum(tensors[rank], 5, cluster->size, LARGE);
        free(tensors[rank]);
    }
}

static void require_late(bpsr_op *op, int first, int second) {
    int late[3] = {-1, -1, -1};
    REQUIRE_STATUS(bpsr_wait_for(op, PATIENCE_MS), BPSR_ERR_TIMEOUT);
    REQUIRE(bpsr_op_late_ranks(op, late, 3) == (first >= 0) + (second >= 0));
    REQUIRE(late[0] == first && late[1] == second && late[2] == -1);
    REQUIRE_STATUS(finish(op), BPSR_ERR_TIMEOUT);
}

static void test_a_timeout_fails_all_of_its_group_and_no_other(void **state) {
    static const char *const layouts[] = {"0123", SHARED_LAYOUTS};
    static const int ranks[MOST_RANKS] = {2, 0, 3, 1};
    for (size_t layout = 0; layout < BPSR_COUNT(layouts); layout++) {
        struct cluster cluster;
        bpsr_group *groups[MOST_RANKS];
        uint32_t *tensors[MOST_RANKS], word = 0;
        bpsr_op *sums[MOST_RANKS], *receive, *join, *chained, *barrier;
        cluster_open_on(&cluster, state, layouts[layout], layout % 2);
        make_groups(&cluster, ranks, MOST_RANKS, NULL, groups);
        for (int i = 0; i < MOST_RANKS; i++)
            tensors[i] = tensor_new(1, i, LARGE);
        const bpsr_options *second = BPSR_OPTIONS(.group = groups[1]);
        REQUIRE_OK(sum_in_place(cluster.jobs[0], tensors[1], LARGE, second, &sums[1]));
        REQUIRE_OK(sum_in_place(cluster.jobs[0], tensors[1], LARGE, second, &chained));
        REQUIRE_OK(bpsr_receive(cluster.jobs[3], &word, 1, BPSR_INT32, BPSR_ANY_SOURCE, 0,
                                BPSR_OPTIONS(.group = groups[2]), &receive));
        REQUIRE_OK(bpsr_join(cluster.jobs[0], second, &join));
        check_sum(&cluster, NULL, BPSR_OPTIONS(.name = NULL));
        REQUIRE_OK(sum_in_place(cluster.jobs[2], tensors[0], LARGE,
                                BPSR_OPTIONS(.group = groups[0], .timeout_ms = SHORT_MS),
                                &sums[0]));
        bpsr_op *const waiting[] = {sums[0], sums[1], chained, receive, join};
        for (size_t i = 0; i < BPSR_COUNT(waiting); i++) {
            require_late(waiting[i], 2, 3);
            REQUIRE_MENTION(bpsr_error(), "no matching*ranks 1, 3");
        }
        for (int i = 0; i < MOST_RANKS; i++) {
            REQUIRE_OK(sum_in_place(cluster.jobs[ranks[i]], tensors[i], LARGE,
                                    BPSR_OPTIONS(.group = groups[i]), &sums[i]));
            require_late(sums[i], 2, 3);
            free(tensors[i]);
        }
        REQUIRE_OK(bpsr_barrier(cluster.jobs[1], BPSR_OPTIONS(.group = groups[3]), &barrier));
        destroy_groups(groups, MOST_RANKS);
        require_late(barrier, 2, 3);
        check_sum(&cluster, NULL, BPSR_OPTIONS(.name = NULL));
        cluster_close(&cluster);
    }
}

static void test_groups_outlive_a_timeout_of_the_calls_that_have_none(void **state) {
    static const int ranks[] = {0, 1, 2};
    struct cluster cluster;
    bpsr_group *groups[3];
    bpsr_op *op;
    cluster_open(&cluster, state, 3);
    make_groups(&cluster, ranks, 3, NULL, groups);
    REQUIRE_OK(bpsr_barrier(cluster.jobs[0], BPSR_OPTIONS(.timeout_ms = 1), &op));
    require_late(op, 1, 2);
    check_sum(&cluster, groups, BPSR_OPTIONS(.name = NULL));
    destroy_groups(groups, 3);
    /* It hosts the scheduler, and still doesn't wait for ranks that may be stuck. */
    REQUIRE_STATUS(bpsr_shutdown(cluster.jobs[0]), BPSR_ERR_TIMEOUT);
    cluster.jobs[0] = NULL;
    cluster_end(&cluster);
    REQUIRE(cluster.statuses[1] == BPSR_ERR_TIMEOUT && cluster.statuses[2] == BPSR_ERR_TIMEOUT);
}

static void test_an_abort_in_the_middle_of_transfers_spares_other_groups(void **state) {
    static const int ranks[MOST_RANKS] = {0, 1, 2, 3};
    struct cluster cluster;
    cluster_open_on(&cluster, state, "0120", 1);
    for (int round = 0; round < 12; round++) {
        bpsr_group *groups[MOST_RANKS];
        uint32_t *tensors[MOST_RANKS];
        bpsr_op *ops[MOST_RANKS];
        make_groups(&cluster, ranks, MOST_RANKS, (char[]){(char)('a' + round), '\0'}, groups);
        for (int i = 0; i < MOST_RANKS; i++)
            tensors[i] = tensor_new(round, i, LARGE);
        for (int i = 0; i < MOST_RANKS; i++)
            REQUIRE_OK(sum_in_place(cluster.jobs[i], tensors[i], LARGE,
                                    BPSR_OPTIONS(.group = groups[i]), &ops[i]));
        sleep_ms(round / 3);
        REQUIRE_OK(bpsr_group_abort(cluster.jobs[round % 4], groups[round % 4], "enough"));
        check_sum(&cluster, NULL, BPSR_OPTIONS(.name = NULL));
        for (int i = 0; i < MOST_RANKS; i++) {
            int status = finish(ops[i]);
            if (status == 0) {
                tensor_check_sum(tensors[i], round, MOST_RANKS, LARGE);
            } else {
                REQUIRE_STATUS(status, BPSR_ERR_CANCELLED);
                REQUIRE_MENTION(bpsr_error(), "aborted the group: enough");
            }
            free(tensors[i]);
        }
        destroy_groups(groups, MOST_RANKS);
    }
    cluster_close(&cluster);
}

static void test_a_failure_lets_other_groups_have_the_memory_that_they_waited_for(void **state) {
    static const int ranks[] = {0, 1};
    struct cluster cluster;
    bpsr_group *groups[2];
    bpsr_op *running, *waiting, *sums[2];
    uint32_t first = 1, second = 2, ins[] = {3, 4}, theirs = 0;
    cluster_open(&cluster, state, 2);
    make_groups(&cluster, ranks, 2, NULL, groups);
    const bpsr_options *grouped = BPSR_OPTIONS(.group = groups[0]);
    bpsr_job *job = cluster.jobs[0];
    REQUIRE_OK(sum_in_place(job, &first, 1, grouped, &running));
    REQUIRE_OK(bpsr_push_pull(job, &first, &second, 1, BPSR_INT32, BPSR_SUM, grouped, &waiting));
    REQUIRE_OK(bpsr_push_pull(job, &ins[0], &second, 1, BPSR_INT32, BPSR_SUM, NULL, &sums[0]));
    REQUIRE_OK(bpsr_group_abort(job, groups[0], NULL));
    REQUIRE_OK(
        bpsr_push_pull(cluster.jobs[1], &ins[1], &theirs, 1, BPSR_INT32, BPSR_SUM, NULL, &sums[1]));
    REQUIRE_STATUS(finish(running), BPSR_ERR_CANCELLED);
    REQUIRE_STATUS(finish(waiting), BPSR_ERR_CANCELLED);
    REQUIRE_OK(finish(sums[0]));
    REQUIRE_OK(finish(sums[1]));
    REQUIRE(second == 7 && theirs == 7);
    destroy_groups(groups, 2);
    cluster_close(&cluster);
}

static void test_a_posted_message_is_timed_from_the_wait(void **state) {
    static const int ranks[] = {1, 0};
    struct cluster cluster;
    bpsr_group *groups[2];
    bpsr_queue *queue;
    bpsr_op *ops[3], *op;
    uint32_t words[] = {0, 0, 7}, answers[] = {8, 9, 0};
    cluster_open(&cluster, state, 2);
    make_groups(&cluster, ranks, 2, NULL, groups);
    bpsr_options patient = {sizeof patient, .group = groups[1], .timeout_ms = SHORT_MS,
                            .timeout_from_wait = 1};
    const bpsr_options *peers = BPSR_OPTIONS(.group = groups[0]);
    REQUIRE_OK(bpsr_receive(cluster.jobs[0], &words[0], 1, BPSR_INT32, 0, 0, &patient, &ops[0]));
    REQUIRE_OK(bpsr_receive(cluster.jobs[0], &words[1], 1, BPSR_INT32, BPSR_ANY_SOURCE, 1, &patient,
                            &ops[1]));
    REQUIRE_OK(bpsr_send(cluster.jobs[0], &words[2], 1, BPSR_INT32, 0, 2, &patient, &ops[2]));
    sleep_ms(4 * SHORT_MS);
    for (int i = 0; i < 3; i++) {
        REQUIRE_STATUS(bpsr_test(ops[i]), BPSR_PENDING);
        REQUIRE_OK(
            i < 2 ? bpsr_send(cluster.jobs[1], &answers[i], 1, BPSR_INT32, 1, i, peers, &op)
                  : bpsr_receive(cluster.jobs[1], &answers[i], 1, BPSR_INT32, 1, i, peers, &op));
        REQUIRE_OK(finish(op));
        while (bpsr_test(ops[i]) == BPSR_PENDING)
            sleep_ms(1);
        REQUIRE_OK(finish(ops[i]));
        REQUIRE(words[i] == answers[i]);
    }
    REQUIRE_OK(bpsr_queue_create(&queue));
    patient.queue = queue;
    REQUIRE_OK(bpsr_receive(cluster.jobs[0], words, 1, BPSR_INT32, 0, 0, &patient, &ops[0]));
    REQUIRE(bpsr_queue_reap(queue, &op, 1, 3 * SHORT_MS) == 0);
    bpsr_op_start_clock(ops[0]);
    REQUIRE(bpsr_queue_reap(queue, &op, 1, PATIENCE_MS) == 1 && op == ops[0]);
    require_late(op, 0, -1);
    bpsr_queue_destroy(queue);
    destroy_groups(groups, 2);
    make_groups(&cluster, ranks, 2, "again", groups);
    patient.queue = NULL;
    patient.group = groups[1];
    for (int i = 0; i < 2; i++)
        REQUIRE_OK(bpsr_receive(cluster.jobs[0], words, 1, BPSR_INT32, 0, i,
                                i == 0 ? &patient : BPSR_OPTIONS(.group = groups[1]), &ops[i]));
    require_late(ops[1], 0, -1);
    require_late(ops[0], 0, -1);
    destroy_groups(groups, 2);
    check_sum(&cluster, NULL, BPSR_OPTIONS(.name = NULL));
    cluster_close(&cluster);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_BOTH_BACKENDS(test_a_timeout_fails_all_of_its_group_and_no_other),
        ON_BOTH_BACKENDS(test_groups_outlive_a_timeout_of_the_calls_that_have_none),
        ON_BOTH_BACKENDS(test_an_abort_in_the_middle_of_transfers_spares_other_groups),
        ON_BOTH_BACKENDS(test_a_failure_lets_other_groups_have_the_memory_that_they_waited_for),
        ON_BOTH_BACKENDS(test_a_posted_message_is_timed_from_the_wait),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
