/* A worker of an elastic job. It checks each sum, and what it is told of each generation. */
#include "elastic.h"

#include <inttypes.h>
#include <string.h>

/* Well under every timeout, and above what regrouping takes in any weather. */
#define LONGEST_REGROUP_NS (PEER_TIMEOUT_NS / 2)

static struct generation *generation_of(const struct member *member) {
    return &member->job->generations[member->generation];
}

static void take_place(struct member *member) {
    bpsr_job *handle = member->node.job;
    bpsr_generation facts = BPSR_GENERATION_INIT;
    if (bpsr_get_generation(handle, &facts) != 0 || facts.number <= member->generation ||
        facts.number >= MOST_GENERATIONS)
        sim_fail("wrong generation: %d follows %d", facts.number, member->generation);
    struct place place = {member, member->saved, NONE};
    if (member->generation > 0 && member->generation == facts.number - 1)
        place.old_rank = member->node.rank;
    member->job->tally->newcomers += member->generation == 0 && facts.number > 1;
    member->generation = facts.number;
    member->node.rank = bpsr_rank(handle);
    sim_say("is rank %d of %d in generation %d, from step %" PRId64, member->node.rank,
            bpsr_size(handle), facts.number, facts.step);

    struct generation *generation = generation_of(member);
    if (generation->size == 0) {
        generation->size = bpsr_size(handle);
        generation->facts = facts;
        member->job->tally->generations++;
    }
    const bpsr_generation *first = &generation->facts;
    if (generation->size != bpsr_size(handle) || generation->size < member->job->min_size ||
        first->step != facts.step || first->holder != facts.holder ||
        first->behind != facts.behind || generation->places[member->node.rank].member != NULL)
        sim_fail("wrong generation: its ranks disagree, or are too few");
    generation->places[member->node.rank] = place;
}

/* Once a collective has succeeded, every rank has taken its place. */
static void check_generation(const struct generation *generation) {
    int holder = 0, behind = 0, last_old_rank = NONE;
    for (int rank = 0; rank < generation->size; rank++) {
        const struct place *place = &generation->places[rank];
        if (place->member == NULL)
            sim_fail("wrong result: a call succeeded without rank %d", rank);
        if (place->old_rank != NONE && place->old_rank < last_old_rank)
            sim_fail("wrong generation: rank %d has overtaken another survivor", rank);
        last_old_rank = (int)bpsr_max(last_old_rank, place->old_rank);
        if (place->brought.step > generation->places[holder].brought.step)
            holder = rank;
    }
    int64_t step = generation->places[holder].brought.step;
    for (int rank = 0; rank < generation->size; rank++)
        behind += rank != holder &&
                  (step == BPSR_NO_STEP || generation->places[rank].brought.step < step);
    const bpsr_generation *facts = &generation->facts;
    if (facts->step != step || facts->holder != holder || facts->behind != behind)
        sim_fail("wrong generation: it goes on from step %" PRId64 " at rank %d with %d behind, "
                 "and not from %" PRId64 " at %d with %d",
                 facts->step, facts->holder, facts->behind, step, holder, behind);
}

static int catch_up(struct member *member) {
    const struct generation *generation = generation_of(member);
    struct progress given = member->saved;
    bpsr_op *op;
    int status = bpsr_broadcast(member->node.job, &given, sizeof given, BPSR_UINT8,
                                generation->facts.holder, NULL, &op);
    if (status != 0 || (status = bpsr_wait(op)) != 0)
        return status;
    check_generation(generation);
    if (memcmp(&given, &generation->places[generation->facts.holder].brought, sizeof given) != 0)
        sim_fail("wrong result: the state is not the holder's");
    member->saved = given.step == BPSR_NO_STEP ? (struct progress){0} : given;
    return 0;
}

/* A step that is taken again has the same names and sizes, but other values. So a frame of an
 * earlier generation, or a rank with another state, would spoil the sum. */
static uint32_t value_of(const struct member *giver, int generation, const struct progress *now,
                         int tensor, size_t index) {
    uint64_t salt = mix(now->digest, (uint64_t)giver->node.process->pid << 16 | generation);
    return (uint32_t)(salt >> tensor) * (uint32_t)(2 * index + 1);
}

static uint64_t check_sums(const struct member *member, const struct progress *now,
                           uint32_t *const *tensors) {
    const struct generation *generation = generation_of(member);
    uint64_t digest = now->digest;
    for (int tensor = 0; tensor < TENSORS_PER_STEP; tensor++) {
        uint32_t first = 0;
        for (int rank = 0; rank < generation->size; rank++)
            first += value_of(generation->places[rank].member, member->generation, now, tensor, 0);
        for (size_t i = 0; i < member->job->counts[tensor]; i++) {
            if (tensors[tensor][i] != first * (uint32_t)(2 * i + 1))
                sim_fail("wrong result: element %zu of tensor %d, in step %" PRId64, i, tensor,
                         now->step);
        }
        digest = mix(digest, first);
    }
    return digest;
}

static int take_step(struct member *member, struct progress *now) {
    static const char *const names[TENSORS_PER_STEP] = {"weights", "biases", NULL};
    uint32_t *tensors[TENSORS_PER_STEP];
    bpsr_op *ops[TENSORS_PER_STEP] = {0};
    int status = 0;
    for (int tensor = 0; tensor < TENSORS_PER_STEP; tensor++) {
        size_t count = member->job->counts[tensor];
        uint32_t *values = tensors[tensor] = sim_allocate(count * sizeof *values);
        for (size_t i = 0; i < count; i++)
            values[i] = value_of(member, member->generation, now, tensor, i);
        if (status == 0)
            status = bpsr_push_pull(member->node.job, values, values, count, BPSR_INT32, BPSR_SUM,
                                    BPSR_OPTIONS(.name = names[tensor]), &ops[tensor]);
    }
    for (int tensor = 0; tensor < TENSORS_PER_STEP && ops[tensor] != NULL; tensor++) {
        int outcome = bpsr_wait(ops[tensor]);
        status = status != 0 ? status : outcome;
    }
    if (status == 0) {
        *now = (struct progress){now->step + 1, check_sums(member, now, tensors)};
        member->job->tally->exact_steps++;
    }
    for (int tensor = 0; tensor < TENSORS_PER_STEP; tensor++)
        sim_free(tensors[tensor]);
    return status;
}

static int train(struct member *member) {
    struct elastic_job *job = member->job;
    take_place(member);
    member->node.doing = "training";
    int status = catch_up(member);
    struct progress now = member->saved;
    while (status == 0 && now.step < job->steps) {
        elastic_pass_milestone(job);
        if (dice_one_in(&member->node.dice, 4))
            sim_sleep(dice_spread(&member->node.dice, BPSR_MICROSECOND, 100 * BPSR_MILLISECOND));
        if (member->wants_out)
            return BPSR_ERR_CANCELLED;
        status = take_step(member, &now);
        if (status == 0 && (now.step % job->steps_per_commit == 0 || now.step == job->steps)) {
            member->saved = now;
            status = bpsr_admit(member->node.job);
        }
    }
    bpsr_op *op;
    if (status != 0 || (status = bpsr_barrier(member->node.job, NULL, &op)) != 0)
        return status;
    return bpsr_wait(op);
}

static int regroup(struct member *member) {
    sim_say("regroups from step %" PRId64 ": %s", member->saved.step, bpsr_error());
    member->node.doing = "regrouping";
    int64_t start_ns = sim_now_ns();
    int status = bpsr_regroup(&member->node.job, member->saved.step);
    if (member->job->must_survive && sim_now_ns() - start_ns > LONGEST_REGROUP_NS)
        sim_fail("needless wait: regrouping took %g s", bpsr_seconds(sim_now_ns() - start_ns));
    return status;
}

static void check_failure(const struct member *member, int status) {
    struct elastic_job *job = member->job;
    job->is_over |= job->members[0].saved.step == BPSR_NO_STEP &&
                    strstr(bpsr_error(), "held the job's state") != NULL;
    if (status == BPSR_ERR_PROTOCOL || status == BPSR_ERR_MISMATCH || status == BPSR_ERR_CONFIG ||
        status == BPSR_ERR_ARGUMENT || status == BPSR_ERR_REGROUP ||
        (job->must_survive && !member->is_harmed && !job->is_over))
        sim_fail("needless failure: %s: %s", bpsr_status_name(status), bpsr_error());
}

void elastic_rank_main(void *argument) {
    struct member *member = argument;
    struct node *node = &member->node;
    node->doing = "joining";
    elastic_pass_milestone(member->job);
    int status =
        bpsr_init(&node->job, BPSR_CONFIG(.settings = node->settings, .ignore_environment = true));
    while (status == 0 && ((status = train(member)) == BPSR_ERR_REGROUP || status == BPSR_ERR_LEFT))
        status = regroup(member);
    sim_record(mix(member->saved.digest, (uint64_t)status));
    sim_say("ends its training: %s", status == 0 ? "ok" : bpsr_error());
    member->job->is_over |= status == 0;
    if (status != 0)
        check_failure(member, status);
    if (status != 0 && node->job != NULL)
        bpsr_drop_out(node->job, "the simulator said so");
    node->doing = "shutting down";
    bpsr_shutdown(node->job);
}
