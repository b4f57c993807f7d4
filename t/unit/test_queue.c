/* Completion queues. Rank 0 uses one; rank 1 decides when its barriers finish. */
#include "cluster.h"

#include <poll.h>

enum {
    OPERATIONS = 2000,
    REAPERS = 3,
};

struct fixture {
    struct cluster cluster;
    bpsr_queue *queue;
    atomic_int reaped[OPERATIONS], total;
};

static struct fixture *set_up(void **state) {
    static struct fixture fixture;
    memset(&fixture, 0, sizeof fixture);
    cluster_open(&fixture.cluster, state, 2);
    REQUIRE_OK(bpsr_queue_create(&fixture.queue));
    return &fixture;
}

static void tear_down(struct fixture *fixture) {
    bpsr_queue_destroy(fixture->queue);
    cluster_close(&fixture->cluster);
}

static void submit(struct fixture *fixture, int number) {
    bpsr_options *options = BPSR_OPTIONS(.queue = fixture->queue, .user = &fixture->reaped[number]);
    REQUIRE_OK(bpsr_barrier(fixture->cluster.jobs[0], options, NULL));
}

static void answer(struct fixture *fixture, int count) {
    static bpsr_op *ops[OPERATIONS];
    for (int i = 0; i < count; i++)
        REQUIRE_OK(bpsr_barrier(fixture->cluster.jobs[1], NULL, &ops[i]));
    for (int i = 0; i < count; i++)
        REQUIRE_OK(finish(ops[i]));
}

static bool readable(const struct fixture *fixture, int timeout_ms) {
    struct pollfd watch = {.fd = bpsr_queue_fd(fixture->queue), .events = POLLIN};
    return poll(&watch, 1, timeout_ms) == 1;
}

static int reap(struct fixture *fixture, int capacity, int timeout_ms, int status) {
    bpsr_op **ops = allocate(capacity * sizeof(bpsr_op *));
    int count = bpsr_queue_reap(fixture->queue, ops, capacity, timeout_ms);
    REQUIRE(count >= 0 && count <= capacity);
    for (int i = 0; i < count; i++) {
        REQUIRE(atomic_fetch_add((atomic_int *)bpsr_op_user(ops[i]), 1) == 0);
        REQUIRE_STATUS(bpsr_test(ops[i]), status);
        REQUIRE_STATUS(bpsr_wait(ops[i]), status);
    }
    free(ops);
    fixture->total += count;
    return count;
}

static void test_the_descriptor_is_readable_while_anything_is_left(void **state) {
    struct fixture *fixture = set_up(state);
    for (int i = 0; i < 50; i++)
        submit(fixture, i);
    assert_false(readable(fixture, 0));
    int64_t start_ns = bpsr_clock_ns();
    assert_int_equal(reap(fixture, 8, 20, BPSR_OK), 0);
    assert_true(bpsr_clock_ns() - start_ns >= 20 * BPSR_MILLISECOND);
    answer(fixture, 50);
    while (fixture->total < 50) {
        REQUIRE(readable(fixture, PATIENCE_MS));
        reap(fixture, 3, 0, BPSR_OK);
    }
    /* A late signal may leave it readable once, but an event loop must not spin. */
    for (int spurious = 0; readable(fixture, 10); spurious++)
        REQUIRE(spurious < 3 && reap(fixture, 3, 0, BPSR_OK) == 0);
    bpsr_op *op;
    REQUIRE_STATUS(bpsr_queue_reap(fixture->queue, &op, 0, 0), BPSR_ERR_ARGUMENT);
    REQUIRE_STATUS(bpsr_queue_reap(fixture->queue, NULL, 1, 0), BPSR_ERR_ARGUMENT);
    tear_down(fixture);
}

static void test_batches_are_full_and_outlive_the_job(void **state) {
    struct fixture *fixture = set_up(state);
    bpsr_op *last;
    for (int i = 0; i < 20; i++)
        submit(fixture, i);
    REQUIRE_OK(bpsr_barrier(fixture->cluster.jobs[0], NULL, &last));
    /* The queue's own descriptor is still open. */
    fixture->cluster.descriptors_before++;
    REQUIRE_OK(bpsr_abort(fixture->cluster.jobs[0], NULL));
    REQUIRE_STATUS(finish(last), BPSR_ERR_CANCELLED);
    cluster_end(&fixture->cluster);
    assert_int_equal(reap(fixture, 8, 0, BPSR_ERR_CANCELLED), 8);
    assert_int_equal(reap(fixture, 8, -1, BPSR_ERR_CANCELLED), 8);
    assert_int_equal(reap(fixture, 8, 0, BPSR_ERR_CANCELLED), 4);
    assert_false(readable(fixture, 0));
    bpsr_queue_destroy(fixture->queue);
}

static void test_a_handle_goes_to_the_caller_or_the_queue_but_not_both(void **state) {
    struct fixture *fixture = set_up(state);
    bpsr_job **jobs = fixture->cluster.jobs;
    bpsr_op *op;
    REQUIRE_STATUS(bpsr_barrier(jobs[0], BPSR_OPTIONS(.queue = fixture->queue), &op),
                   BPSR_ERR_ARGUMENT);
    assert_null(op);
    REQUIRE_OK(bpsr_barrier(jobs[1], NULL, &op));
    REQUIRE_STATUS(finish(op), BPSR_ERR_MISMATCH);
    submit(fixture, 0);
    answer(fixture, 1);
    assert_int_equal(reap(fixture, 2, PATIENCE_MS, BPSR_OK), 1);
    tear_down(fixture);
}

static void play_a_part(void *context, uint32_t number) {
    struct fixture *fixture = context;
    struct random random = random_stream(number);
    int64_t deadline_ns = bpsr_deadline_ns(PATIENCE_MS);
    if (number == REAPERS) {
        answer(fixture, OPERATIONS);
    } else if (number == REAPERS + 1) {
        for (int i = 0; i < OPERATIONS; i++)
            submit(fixture, i);
    }
    while (number < REAPERS && fixture->total < OPERATIONS) {
        REQUIRE(bpsr_clock_ns() < deadline_ns);
        /* Only when told to, so that a lost signal shows as a hang. */
        if (readable(fixture, 10))
            reap(fixture, 1 + (int)random_below(&random, 7), 0, BPSR_OK);
    }
}

static void test_several_reapers_get_each_operation_once(void **state) {
    struct fixture *fixture = set_up(state);
    in_threads(REAPERS + 2, play_a_part, fixture);
    assert_int_equal(fixture->total, OPERATIONS);
    tear_down(fixture);
}

static void test_operations_run_on_after_their_queue_is_destroyed(void **state) {
    struct fixture *fixture = set_up(state);
    /* Two finish before the queue goes, two after, and the last only at shutdown. */
    for (int i = 0; i < 5; i++)
        submit(fixture, i);
    answer(fixture, 2);
    REQUIRE(readable(fixture, PATIENCE_MS));
    bpsr_queue_destroy(fixture->queue);
    answer(fixture, 2);
    cluster_close(&fixture->cluster);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_BOTH_BACKENDS(test_the_descriptor_is_readable_while_anything_is_left),
        ON_BOTH_BACKENDS(test_batches_are_full_and_outlive_the_job),
        ON_BOTH_BACKENDS(test_a_handle_goes_to_the_caller_or_the_queue_but_not_both),
        ON_BOTH_BACKENDS(test_several_reapers_get_each_operation_once),
        ON_BOTH_BACKENDS(test_operations_run_on_after_their_queue_is_destroyed),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
