/* Transient names, and calls that their callers refuse. One thread plays all ranks. */
#include "cluster.h"
#include "worker/session/job.h"

enum {
    COUNT = 100001,
    CALLS = 6,
};

/* Rank 0 has all its calls in flight at once, and rank 1 one at a time. The third differs. */
static void sum_repeatedly(struct cluster *cluster, const char *name, bool with_mismatch) {
    const bpsr_options *options = BPSR_OPTIONS(.name = name, .transient = 1);
    uint32_t *tensors[CALLS];
    bpsr_op *ops[CALLS], *op;
    for (int i = 0; i < CALLS; i++) {
        tensors[i] = tensor_new(i, 0, COUNT);
        REQUIRE_OK(sum_in_place(cluster->jobs[0], tensors[i], COUNT, options, &ops[i]));
    }
    for (int i = 0; i < CALLS; i++) {
        bool differs = with_mismatch && i == 2;
        uint32_t *other = tensor_new(i, 1, COUNT);
        REQUIRE_OK(sum_in_place(cluster->jobs[1], other, COUNT - differs, options, &op));
        REQUIRE_STATUS(finish(op), differs ? BPSR_ERR_MISMATCH : BPSR_OK);
        REQUIRE_STATUS(finish(ops[i]), differs ? BPSR_ERR_MISMATCH : BPSR_OK);
        if (!differs) {
            tensor_check_sum(tensors[i], i, 2, COUNT);
            tensor_check_sum(other, i, 2, COUNT);
        }
        free(tensors[i]);
        free(other);
    }
}

static void test_a_transient_name_matches_in_order_and_is_forgotten(void **state) {
    struct cluster cluster;
    cluster_open(&cluster, state, 2);
    sum_repeatedly(&cluster, "first", false);
    size_t names = cluster.jobs[0]->calls.matcher.names.count;
    for (char name[] = "a"; name[0] < 'k'; name[0]++)
        sum_repeatedly(&cluster, name, false);
    REQUIRE(cluster.jobs[0]->calls.matcher.names.count == names);
    sum_repeatedly(&cluster, "first", true);
    sum_repeatedly(&cluster, "first", false);
    cluster_close(&cluster);
}

static void test_a_callers_refusal_counts_and_reaches_its_peers(void **state) {
    struct cluster cluster;
    uint32_t words[2] = {3, 4};
    bpsr_op *ops[2];
    cluster_open(&cluster, state, 2);
    REQUIRE_STATUS(bpsr_barrier(cluster.jobs[1], BPSR_OPTIONS(.refusal = "100%s no"), &ops[1]),
                   BPSR_ERR_ARGUMENT);
    REQUIRE_OK(sum_in_place(cluster.jobs[0], &words[0], 1, NULL, &ops[0]));
    REQUIRE_STATUS(finish(ops[0]), BPSR_ERR_MISMATCH);
    REQUIRE_MENTION(bpsr_error(), "rank 1*refused*100%s no");
    for (int rank = 0; rank < 2; rank++)
        REQUIRE_OK(sum_in_place(cluster.jobs[rank], &words[rank], 1, NULL, &ops[rank]));
    for (int rank = 0; rank < 2; rank++) {
        REQUIRE_OK(finish(ops[rank]));
        REQUIRE(words[rank] == 7);
    }
    cluster_close(&cluster);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_BOTH_BACKENDS(test_a_transient_name_matches_in_order_and_is_forgotten),
        ON_BOTH_BACKENDS(test_a_callers_refusal_counts_and_reaches_its_peers),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
