/* A trainer: it follows its steps through the public API, and shows the oracle every outcome. */
#include "base/id.h"
#include "scenario.h"
#include "worker/session/job.h"

struct trainer {
    struct node *node;
    struct scenario *scenario;
    bpsr_group *groups[MOST_GROUPS];
    bpsr_queue *queue;
    int pause_odds;
    struct state *state;
};

static int begin_collective(bpsr_job *job, const struct call *call, const bpsr_options *options,
                            bpsr_op **op) {
    const struct buffer *in = &call->in, *out = &call->out;
    size_t count = tensors_block_count(call, call->member, call->member);
    bpsr_type type = call->terms.type;
    bpsr_rule rule = call->terms.rule;
    int root = call->terms.root;
    switch (call->terms.kind) {
    case PUSH_PULL:
        return bpsr_push_pull(job, in->start, out->start, count, type, rule, options, op);
    case BROADCAST:
        return bpsr_broadcast(job, out->start, count, type, root, options, op);
    case REDUCE:
        return bpsr_reduce(job, in->start, out->start, count, type, rule, root, options, op);
    case ALL_GATHER:
        return bpsr_all_gather(job, in->start, out->start, count, out->counts, type, options, op);
    case REDUCE_SCATTER:
        return bpsr_reduce_scatter(job, in->start, out->start, count, in->counts, type, rule,
                                   options, op);
    case GATHER:
        return bpsr_gather(job, in->start, out->start, count, out->counts, type, root, options, op);
    case SCATTER:
        return bpsr_scatter(job, in->start, out->start, count, in->counts, type, root, options, op);
    case ALL_TO_ALL:
        return bpsr_all_to_all(job, in->start, out->start, count, in->counts, out->counts, type,
                               options, op);
    default:
        return bpsr_barrier(job, options, op);
    }
}

/* A third of the names are. */
static bool is_transient(const struct call *call) {
    const char *name = call->operation->name;
    return name != NULL && call->terms.kind < COLLECTIVE_KINDS &&
           bpsr_id_of_text(name).low % 3 == 0;
}

static int begin(const struct trainer *trainer, struct call *call) {
    const struct operation *operation = call->operation;
    bpsr_job *job = trainer->node->job;
    call->is_queued &= trainer->queue != NULL;
    bpsr_op **op = call->is_queued ? NULL : &call->handle;
    const bpsr_options *options =
        BPSR_OPTIONS(.name = operation->name, .priority = call->priority,
                     .layout = call->terms.layout, .group = trainer->groups[operation->group],
                     .user = call, .queue = call->is_queued ? trainer->queue : NULL,
                     .memory = call->is_invalid ? -1 : 0, .transient = is_transient(call),
                     .blocking =
                         trainer->scenario->suits_board && dice_one_in(&trainer->node->dice, 2));
    size_t count = tensors_block_count(call, 0, 0);
    switch (call->terms.kind) {
    case SEND:
        return bpsr_send(job, call->in.start, count, call->terms.type, call->peer, operation->tag,
                         options, op);
    case RECEIVE:
        return bpsr_receive(job, call->out.start, count, call->terms.type, call->peer,
                            operation->tag, options, op);
    case JOIN:
        return bpsr_join(job, options, op);
    default:
        return begin_collective(job, call, options, op);
    }
}

static void conclude(const struct trainer *trainer, struct call *call) {
    call->finished = true;
    trainer->scenario->groups[call->operation->group].has_failed |=
        call->status == BPSR_ERR_TIMEOUT;
    oracle_check_call(trainer->scenario, call);
    tensors_retire(call);
}

static void *help(void *argument) {
    struct call *call = argument;
    bpsr_wait_for(call->handle, -1);
    call->has_helper = false;
    return NULL;
}

/* The trainer's later calls, and its shutdown, then meet this one on the board. */
static void vary_waiting(const struct trainer *trainer, struct call *call) {
    int way = dice_below(&trainer->node->dice, 100);
    if (way == 0) {
        bpsr_wait_for(call->handle, dice_below(&trainer->node->dice, 2));
    } else if (way < 16) {
        call->has_helper = true;
        sim_start_thread(help, call);
    }
}

static void make_call(const struct trainer *trainer, struct call *call) {
    tensors_prepare(trainer->scenario, call, &trainer->node->dice);
    sim_say("calls %s, priority %d%s", call_label(call).text, call->priority,
            call->is_invalid ? ", invalidly" : "");
    call->made = true;
    call->status = begin(trainer, call);
    if (call->status == 0 && call->is_invalid)
        sim_fail("%s is invalid, but wasn't refused", call_label(call).text);
    call->refused = call->status != 0;
    if (call->refused)
        conclude(trainer, call);
    else if (trainer->scenario->suits_board && call->handle != NULL)
        vary_waiting(trainer, call);
}

static void finish_call(const struct trainer *trainer, struct call *call) {
    if (!call->made || call->finished)
        return;
    trainer->node->awaited = call;
    for (bpsr_op *op; call->handle == NULL;) {
        if (bpsr_queue_reap(trainer->queue, &op, 1, -1) != 1)
            sim_fail("bpsr_queue_reap failed: %s", bpsr_error());
        ((struct call *)bpsr_op_user(op))->handle = op;
    }
    if (bpsr_wait_for(call->handle, -1) == 0 && call->terms.kind >= COLLECTIVE_KINDS)
        call->found_peer = bpsr_op_peer(call->handle);
    while (call->has_helper)
        sim_sleep(10 * BPSR_MICROSECOND);
    call->status = bpsr_wait(call->handle);
    trainer->node->awaited = NULL;
    conclude(trainer, call);
}

static void finish_calls(const struct trainer *trainer, int last_round) {
    for (int i = 0; i < trainer->node->step_count; i++) {
        struct call *call = trainer->node->steps[i].call;
        if (call->operation->round <= last_round)
            finish_call(trainer, call);
    }
}

static void compute(const struct trainer *trainer) {
    struct node *node = trainer->node;
    faults_pass_milestone(trainer->scenario);
    int64_t longest_ns = (trainer->scenario->suits_board ? 300 : 50) * BPSR_MILLISECOND;
    if (dice_one_in(&node->dice, trainer->pause_odds))
        sim_sleep(dice_spread(&node->dice, BPSR_MICROSECOND, longest_ns));
    int64_t overslept_ns = node->overslept_ns;
    node->overslept_ns = 0;
    if (overslept_ns > 0)
        sim_sleep(overslept_ns);
    if (node->wants_abort)
        bpsr_abort(node->job, "the simulator said so");
    for (int i = 1; node->wants_group_abort && i < MOST_GROUPS; i++) {
        if (trainer->groups[i] == NULL || dice_one_in(&node->dice, 2))
            continue;
        trainer->scenario->groups[i].has_failed = true;
        if (bpsr_group_abort(node->job, trainer->groups[i], "the simulator said so") != 0)
            bpsr_abort(node->job, bpsr_error());
    }
    node->wants_group_abort = false;
}

static void follow_steps(const struct trainer *trainer) {
    const struct node *node = trainer->node;
    for (int i = 0; i < node->step_count; i++) {
        const struct step *step = &node->steps[i];
        compute(trainer);
        if (i == node->last_step) {
            if (node->leaves_gently)
                finish_calls(trainer, step->round - !step->waits);
            return;
        }
        if (i % 4 == 0)
            state_step(trainer->state);
        (step->waits ? finish_call : make_call)(trainer, step->call);
    }
}

static int make_groups(struct trainer *trainer) {
    const struct scenario *scenario = trainer->scenario;
    int status = 0;
    for (int i = 1; i < scenario->group_count && status == 0; i++) {
        const struct group *group = &scenario->groups[i];
        const char name[] = {(char)('0' + i), '\0'};
        for (int member = 0; member < group->size; member++) {
            if (group->ranks[member] == trainer->node->rank)
                status = bpsr_group_create(trainer->node->job, group->ranks, group->size, name,
                                           &trainer->groups[i]);
        }
    }
    return status;
}

static void train(struct trainer *trainer) {
    struct node *node = trainer->node;
    int status = bpsr_init_wait(node->job, -1);
    oracle_check_job(trainer->scenario, "bpsr_init_wait", status);
    if (status != 0)
        return;
    if (bpsr_rank(node->job) != node->rank || bpsr_size(node->job) != trainer->scenario->size)
        sim_fail("it became rank %d of %d", bpsr_rank(node->job), bpsr_size(node->job));
    trainer->scenario->has_assembled = true;
    trainer->scenario->ranks_started++;
    node->doing = "training";
    if ((status = make_groups(trainer)) != 0 ||
        (status = bpsr_queue_create(&trainer->queue)) != 0) {
        oracle_check_job(trainer->scenario, "setting up", status);
        bpsr_abort(node->job, bpsr_error());
        return;
    }
    trainer->state = state_begin(node);
    follow_steps(trainer);
    state_end(trainer->state);
    trainer->scenario->tally->board_calls += node->job->calls.boarding.calls_run;
    bpsr_info info = BPSR_INFO_INIT;
    if (node->rank == 0 && bpsr_get_info(node->job, &info) == 0)
        trainer->scenario->tally->changes_of_servers += info.epoch - 1;
}

void rank_main(void *argument) {
    struct node *node = argument;
    struct scenario *scenario = node->scenario;
    struct trainer trainer = {.node = node, .scenario = scenario};
    trainer.pause_odds = dice_below(&node->dice, 8) * (scenario->suits_board ? 8 : 1);
    bpsr_config config = {.struct_size = sizeof config,
                          .rank = node->rank,
                          .size = scenario->address[0] != '\0' ? scenario->size : 0,
                          .address = scenario->address,
                          .settings = node->settings,
                          .external_scheduler = scenario->has_daemon_scheduler,
                          .ignore_environment = true};
    node->doing = "joining";
    faults_pass_milestone(scenario);
    oracle_check_job(scenario, "bpsr_init_start", bpsr_init_start(&node->job, &config));
    if (node->job == NULL)
        return;
    train(&trainer);
    compute(&trainer);
    bpsr_job *job = node->job;
    node->job = NULL;
    node->doing = "shutting down";
    scenario->is_ending = true;
    sim_say("shuts down");
    oracle_check_job(scenario, "bpsr_shutdown", bpsr_shutdown(job));
    finish_calls(&trainer, INT32_MAX);
    bpsr_queue_destroy(trainer.queue);
    for (int i = 0; i < MOST_GROUPS; i++)
        bpsr_group_destroy(trainer.groups[i]);
}
