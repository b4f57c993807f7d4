/* Calls that leave state at servers, made between a rank's other steps. Every value is a small
 * whole number, so whatever a change of servers loses or repeats shows in an exact total:
 *
 * - weights end as rank 0's, plus every rank's deltas;
 * - the results of a compressed gradient add up to its inputs, once zeros have flushed its
 *   residuals, although the ranks read its state and restore it on the way. Only a lost
 *   server takes some with it. */
#include "scenario.h"

#include <string.h>

enum {
    MOST_STEPS = 4,
    FLUSHING_STEPS = 4,
    FIRST_WEIGHTS = MOST_STEPS, /* The step whose values they are. */
};

struct state {
    const struct node *node;
    bpsr_group *group;
    int steps_made, status;
    bpsr_op *ops[2 * MOST_STEPS + FLUSHING_STEPS + 1];
    int op_count;
    float *results[MOST_STEPS + FLUSHING_STEPS];
};

void state_make(struct scenario *scenario) {
    struct dice *dice = &scenario->dice;
    if (scenario->leaver != NONE || scenario->size > MOST_USUAL_RANKS || !dice_one_in(dice, 3))
        return;
    scenario->state.count = (size_t)dice_spread(dice, 100, 24000);
    scenario->state.steps = (int)dice_between(dice, 1, MOST_STEPS);
    scenario->state.staleness = (uint32_t)dice_below(dice, 3);
    for (int rank = 0; rank < scenario->size; rank++)
        layout_set(&scenario->nodes[rank], "BYTEPS_MIN_COMPRESS_BYTES=0");
}

static float value_of(int rank, int step, size_t index) {
    return (float)((int)(mix(index, (uint64_t)rank << 8 | (uint64_t)step) % 201) - 100);
}

/* Zeros for the step NONE. */
static float *new_tensor(const struct state *state, int step) {
    size_t count = state->node->scenario->state.count;
    float *tensor = sim_allocate(count * sizeof *tensor);
    for (size_t i = 0; i < count && step != NONE; i++)
        tensor[i] = value_of(state->node->rank, step, i);
    return tensor;
}

static bool note(struct state *state, int status) {
    if (status != 0 && state->status == 0) {
        state->status = status;
        oracle_check_state(state->node->scenario, status);
    }
    return status == 0;
}

static void push_pull(struct state *state, int step, float *gradient) {
    state->results[step] = gradient;
    state->op_count +=
        note(state, bpsr_push_pull(state->node->job, gradient, gradient,
                                   state->node->scenario->state.count, BPSR_FLOAT32, BPSR_SUM,
                                   BPSR_OPTIONS(.name = "gradient", .group = state->group,
                                                .compression = "topk:0.5"),
                                   &state->ops[state->op_count]));
}

static void update(struct state *state, float *delta, uint32_t staleness) {
    const bpsr_options *options =
        BPSR_OPTIONS(.name = "weights", .group = state->group, .staleness = staleness);
    state->op_count +=
        note(state,
             bpsr_update_weights(state->node->job, delta, delta, state->node->scenario->state.count,
                                 BPSR_FLOAT32, options, &state->ops[state->op_count]));
}

struct state *state_begin(const struct node *node) {
    const struct scenario *scenario = node->scenario;
    if (scenario->state.count == 0)
        return NULL;
    struct state *state = sim_allocate(sizeof *state);
    state->node = node;
    /* In a group of their own, which no rank joins. */
    if (!note(state, bpsr_group_create(node->job, scenario->groups[0].ranks, scenario->size,
                                       "state", &state->group))) {
        bpsr_abort(node->job, bpsr_error());
        return state;
    }
    state->op_count +=
        note(state, bpsr_share_weights(node->job, new_tensor(state, FIRST_WEIGHTS),
                                       scenario->state.count, BPSR_FLOAT32,
                                       BPSR_OPTIONS(.name = "weights", .group = state->group),
                                       &state->ops[0]));
    return state;
}

void state_step(struct state *state) {
    if (state == NULL || state->status != 0 ||
        state->steps_made == state->node->scenario->state.steps)
        return;
    int step = state->steps_made++;
    push_pull(state, step, new_tensor(state, step));
    update(state, new_tensor(state, step), state->node->scenario->state.staleness);
}

/* With push-pulls in flight, and each rank in its own time. */
static void save_and_restore(struct state *state) {
    bpsr_job *job = state->node->job;
    const bpsr_options *options = BPSR_OPTIONS(.name = "gradient", .group = state->group);
    void *saved;
    size_t bytes;
    bpsr_op *op;
    if (note(state, bpsr_get_compression_state(job, &saved, &bytes, options, &op)) &&
        note(state, bpsr_wait(op)) &&
        note(state, bpsr_set_compression_state(job, saved, bytes, options, &op)))
        note(state, bpsr_wait(op));
    sim_free(saved);
}

static bool wait_for_all(struct state *state) {
    for (int i = 0; i < state->op_count; i++)
        note(state, bpsr_wait(state->ops[i]));
    state->op_count = 0;
    return state->status == 0;
}

static void check_totals(const struct state *state, const float *weights) {
    struct scenario *scenario = state->node->scenario;
    uint64_t hash = 1;
    bool may_lack_residuals =
        scenario->lost_servers + scenario->lost_schedulers + scenario->severe_faults > 0;
    for (size_t i = 0; i < scenario->state.count; i++) {
        float given = 0, received = 0;
        for (int step = 0; step < scenario->state.steps; step++) {
            for (int rank = 0; rank < scenario->size; rank++)
                given += value_of(rank, step, i);
        }
        for (int step = 0; step < scenario->state.steps + FLUSHING_STEPS; step++) {
            received += state->results[step][i];
            hash = hash * 31 + (uint64_t)(int64_t)state->results[step][i];
        }
        if ((received != given && !may_lack_residuals) ||
            weights[i] != value_of(0, FIRST_WEIGHTS, i) + given)
            sim_fail("wrong result: element %zu was given %g in all, but its gradients add up to "
                     "%g, and its weight moved by %g",
                     i, given, received, weights[i] - value_of(0, FIRST_WEIGHTS, i));
    }
    if (scenario->state.hash != 0 && scenario->state.hash != hash)
        sim_fail("wrong result: the ranks' compressed gradients differ");
    scenario->state.hash = hash;
    scenario->tally->exact_states++;
}

void state_end(struct state *state) {
    if (state == NULL)
        return;
    int steps = state->node->scenario->state.steps;
    while (state->status == 0 && state->steps_made < steps)
        state_step(state);
    if (state->status == 0)
        save_and_restore(state);
    for (int step = steps; state->status == 0 && step < steps + FLUSHING_STEPS; step++)
        push_pull(state, step, new_tensor(state, NONE));
    if (wait_for_all(state))
        state->op_count += note(
            state, bpsr_barrier(state->node->job, BPSR_OPTIONS(.group = state->group), state->ops));
    float *weights = new_tensor(state, NONE);
    if (wait_for_all(state))
        update(state, weights, 0);
    if (wait_for_all(state))
        check_totals(state, weights);
    else
        bpsr_abort(state->node->job, "a call with state failed");
    bpsr_group_destroy(state->group);
}
