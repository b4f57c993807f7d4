/* The lead that a rank may have when its staleness allows more than bpsr can keep count of. */
#include "cluster.h"

enum {
    NAMES = 512,
    MOST_STEPS = 131072 / NAMES,
};

struct model {
    bpsr_job *job;
    float weights[NAMES];
    bpsr_op *ops[NAMES];
};

/* Without a delta, it shares the weights. */
static void start_step(struct model *model, const float *delta) {
    for (int i = 0; i < NAMES; i++) {
        char name[16];
        snprintf(name, sizeof name, "%d", i);
        const bpsr_options *options = BPSR_OPTIONS(.name = name, .staleness = 1000000);
        float *weight = &model->weights[i];
        REQUIRE_OK(delta == NULL ? bpsr_share_weights(model->job, weight, 1, BPSR_FLOAT32, options,
                                                      &model->ops[i])
                                 : bpsr_update_weights(model->job, delta, weight, 1, BPSR_FLOAT32,
                                                       options, &model->ops[i]));
    }
}

static void finish_step(struct model *model) {
    for (int i = 0; i < NAMES; i++)
        REQUIRE_OK(finish(model->ops[i]));
}

static void test_a_rank_that_is_far_ahead_waits_and_then_goes_on(void **state) {
#ifdef __SANITIZE_THREAD__
    print_message("ThreadSanitizer is too slow for so many operations\n");
    skip();
#endif
    struct cluster cluster;
    cluster_open(&cluster, state, 2);
    struct model fast = {.job = cluster.jobs[0]}, slow = {.job = cluster.jobs[1]};
    for (int i = 0; i < NAMES; i++)
        fast.weights[i] = (float)i;
    start_step(&fast, NULL);
    start_step(&slow, NULL);
    finish_step(&fast);
    finish_step(&slow);
    const float one = 1, half = 0.5F;
    for (int step = 0; step < MOST_STEPS; step++) {
        start_step(&fast, &one);
        finish_step(&fast);
    }
    start_step(&fast, &one);
    REQUIRE_STATUS(bpsr_wait_for(fast.ops[0], 200), BPSR_PENDING);
    /* Each of these makes room for a step's updates. */
    for (int step = 0; step < 2; step++) {
        start_step(&slow, &half);
        finish_step(&slow);
    }
    finish_step(&fast);
    start_step(&slow, &half);
    finish_step(&slow);
    for (int i = 0; i < NAMES; i++)
        REQUIRE(slow.weights[i] == (float)(i + MOST_STEPS + 1) + 3 * half);
    cluster_close(&cluster);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_prestate(test_a_rank_that_is_far_ahead_waits_and_then_goes_on,
                                  &backends[1]),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
