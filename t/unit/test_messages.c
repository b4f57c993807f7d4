/* Send and receive. One thread plays all ranks. */
#include "cluster.h"

static void expect_tensor(const uint32_t *received, uint64_t seed, uint32_t rank, size_t count) {
    uint32_t *sent = tensor_new(seed, rank, count);
    REQUIRE(memcmp(received, sent, count * sizeof *sent) == 0);
    free(sent);
}

static void test_messages_match_by_tag_and_then_in_order(void **state) {
    enum {
        MESSAGES = 6
    };
    static const size_t counts[MESSAGES] = {0, 1, 16385, 700001, 700001, 5};
    static const uint32_t receiving_order[MESSAGES] = {1, 3, 5, 0, 2, 4};
    struct cluster cluster;
    uint32_t *in[MESSAGES], *out[MESSAGES];
    bpsr_op *sends[MESSAGES], *receives[MESSAGES];
    cluster_open(&cluster, state, 3);
    for (uint32_t i = 0; i < MESSAGES; i++) {
        in[i] = tensor_new(i, 2, counts[i]);
        out[i] = tensor_new(i, 0, counts[i]);
        REQUIRE_OK(bpsr_send(cluster.jobs[2], in[i], counts[i], BPSR_INT32, 1, -(int64_t)(i % 2),
                             NULL, &sends[i]));
    }
    REQUIRE_STATUS(bpsr_wait_for(sends[1], 50), BPSR_PENDING);
    for (uint32_t turn = 0; turn < MESSAGES; turn++) {
        uint32_t i = receiving_order[turn];
        REQUIRE_OK(bpsr_receive(cluster.jobs[1], out[i], counts[i], BPSR_INT32, 2,
                                -(int64_t)(i % 2), NULL, &receives[i]));
        REQUIRE_OK(finish(receives[i]));
        REQUIRE_OK(finish(sends[i]));
        expect_tensor(out[i], i, 2, counts[i]);
        free(in[i]);
        free(out[i]);
    }
    cluster_close(&cluster);
}

enum {
    EACH = 20,
    COUNT = 30000,
    TAG = 7,
};

/* Half of the receives wait for offers and half find them waiting; one names its source. */
static void test_any_source_takes_each_message_once_and_in_its_senders_order(void **state) {
    enum {
        TOTAL = EACH * (MOST_RANKS - 1)
    };
    static const int ranks[MOST_RANKS] = {2, 0, 3, 1};
    struct cluster cluster;
    bpsr_group *groups[MOST_RANKS];
    uint32_t *in[TOTAL], *out[TOTAL], seen[MOST_RANKS] = {0};
    bpsr_op *sends[TOTAL], *receives[TOTAL];
    cluster_open_with_servers(&cluster, state, MOST_RANKS, 1);
    for (int i = 0; i < MOST_RANKS; i++)
        REQUIRE_OK(bpsr_group_create(cluster.jobs[ranks[i]], ranks, MOST_RANKS, NULL, &groups[i]));
    for (uint32_t i = 0; i < TOTAL; i++) {
        for (uint32_t j = 0; i == TOTAL / 2 && j < TOTAL; j++) {
            uint32_t source = 1 + j / EACH;
            in[j] = tensor_new(j % EACH, source, COUNT);
            REQUIRE_OK(bpsr_send(cluster.jobs[ranks[source]], in[j], COUNT, BPSR_INT32, 0, TAG,
                                 BPSR_OPTIONS(.group = groups[source]), &sends[j]));
        }
        if (i == TOTAL / 2)
            REQUIRE_OK(bpsr_wait_for(receives[i - 1], PATIENCE_MS));
        out[i] = allocate(COUNT * sizeof(uint32_t));
        REQUIRE_OK(bpsr_receive(cluster.jobs[ranks[0]], out[i], COUNT, BPSR_INT32,
                                i == 0 ? 2 : BPSR_ANY_SOURCE, TAG, BPSR_OPTIONS(.group = groups[0]),
                                &receives[i]));
    }
    for (uint32_t i = 0; i < TOTAL; i++) {
        REQUIRE_OK(bpsr_wait_for(receives[i], PATIENCE_MS));
        int source = bpsr_op_peer(receives[i]);
        REQUIRE(source > 0 && source < MOST_RANKS && seen[source] < EACH);
        expect_tensor(out[i], seen[source]++, source, COUNT);
        REQUIRE_OK(finish(receives[i]));
        free(out[i]);
    }
    for (uint32_t i = 0; i < TOTAL; i++) {
        REQUIRE_OK(finish(sends[i]));
        free(in[i]);
    }
    for (int i = 0; i < MOST_RANKS; i++)
        bpsr_group_destroy(groups[i]);
    cluster_close(&cluster);
}

static void test_a_named_receive_does_not_overtake_one_from_any_source(void **state) {
    struct cluster cluster;
    uint32_t in[3] = {21, 22, 23}, out[3] = {0};
    bpsr_op *send, *receives[3];
    cluster_open(&cluster, state, 2);
    for (int i = 0; i < 3; i++)
        REQUIRE_OK(bpsr_receive(cluster.jobs[0], &out[i], 1, BPSR_INT32,
                                i == 0 ? BPSR_ANY_SOURCE : 1, TAG, NULL, &receives[i]));
    REQUIRE_STATUS(bpsr_wait_for(receives[0], 20), BPSR_PENDING);
    for (int i = 0; i < 3; i++) {
        REQUIRE_OK(bpsr_send(cluster.jobs[1], &in[i], 1, BPSR_INT32, 0, TAG, NULL, &send));
        REQUIRE_OK(finish(send));
        REQUIRE_OK(finish(receives[i]));
        REQUIRE(out[i] == in[i]);
    }
    cluster_close(&cluster);
}

static void test_a_message_that_differs_or_is_refused_fails_both_ends(void **state) {
    struct cluster cluster;
    uint32_t in[2] = {11, 12}, out[2] = {0};
    bpsr_op *send, *receive;
    cluster_open(&cluster, state, 2);
    bpsr_job *sender = cluster.jobs[0], *receiver = cluster.jobs[1];
    REQUIRE_STATUS(bpsr_send(sender, in, 2, BPSR_INT32, 0, 0, NULL, &send), BPSR_ERR_ARGUMENT);
    REQUIRE_STATUS(bpsr_send(sender, in, 2, BPSR_INT32, BPSR_ANY_SOURCE, 0, NULL, &send),
                   BPSR_ERR_ARGUMENT);
    REQUIRE_STATUS(bpsr_receive(receiver, out, 2, BPSR_INT32, 2, 0, NULL, &receive),
                   BPSR_ERR_ARGUMENT);
    REQUIRE_STATUS(bpsr_send(sender, NULL, 2, BPSR_INT32, 1, 0, NULL, &send), BPSR_ERR_ARGUMENT);
    REQUIRE_OK(bpsr_receive(receiver, out, 2, BPSR_INT32, BPSR_ANY_SOURCE, 0, NULL, &receive));
    REQUIRE_STATUS(finish(receive), BPSR_ERR_MISMATCH);
    REQUIRE_MENTION(bpsr_error(), "rank 0*refused");
    for (size_t count = 1; count <= 2; count++) {
        int status = count == 2 ? BPSR_OK : BPSR_ERR_MISMATCH;
        REQUIRE_OK(bpsr_send(sender, in, 2, BPSR_INT32, 1, 0, NULL, &send));
        REQUIRE_OK(bpsr_receive(receiver, out, count, BPSR_INT32, 0, 0, NULL, &receive));
        REQUIRE_STATUS(finish(send), status);
        REQUIRE_STATUS(finish(receive), status);
    }
    REQUIRE_MENTION(bpsr_error(), "2 int32*rank 1*1 int32");
    REQUIRE(out[0] == 11 && out[1] == 12);
    cluster_close(&cluster);
}

static void test_a_receive_from_any_source_never_waits_for_ever(void **state) {
    struct cluster cluster;
    bpsr_op *op;
    cluster_open(&cluster, state, 2);
    REQUIRE_OK(bpsr_receive(cluster.jobs[0], NULL, 0, BPSR_INT8, BPSR_ANY_SOURCE, TAG,
                            BPSR_OPTIONS(.timeout_ms = 20), &op));
    REQUIRE_STATUS(finish(op), BPSR_ERR_TIMEOUT);
    REQUIRE_MENTION(bpsr_error(), "receive*any rank*tag 7*no rank");
    cluster_end(&cluster);

    cluster_open_with_servers(&cluster, state, 3, 3);
    REQUIRE_OK(bpsr_receive(cluster.jobs[2], NULL, 0, BPSR_INT8, BPSR_ANY_SOURCE, TAG, NULL, &op));
    REQUIRE_OK(bpsr_shutdown(cluster.jobs[2]));
    REQUIRE_STATUS(finish(op), BPSR_ERR_CANCELLED);
    REQUIRE_OK(bpsr_receive(cluster.jobs[0], NULL, 0, BPSR_INT8, BPSR_ANY_SOURCE, TAG, NULL, &op));
    REQUIRE_STATUS(bpsr_wait_for(op, 50), BPSR_PENDING);
    REQUIRE_OK(bpsr_shutdown(cluster.jobs[1]));
    REQUIRE_STATUS(finish(op), BPSR_ERR_LEFT);
    cluster.jobs[1] = cluster.jobs[2] = NULL;
    cluster_end(&cluster);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_BOTH_BACKENDS(test_messages_match_by_tag_and_then_in_order),
        ON_BOTH_BACKENDS(test_any_source_takes_each_message_once_and_in_its_senders_order),
        ON_BOTH_BACKENDS(test_a_named_receive_does_not_overtake_one_from_any_source),
        ON_BOTH_BACKENDS(test_a_message_that_differs_or_is_refused_fails_both_ends),
        ON_BOTH_BACKENDS(test_a_receive_from_any_source_never_waits_for_ever),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
