#include "worker/pipeline/pipeline.h"

#include "worker/job.h"
#include "worker/pipeline/coding.h"
#include "worker/pipeline/route.h"
#include "worker/pipeline/state.h"

/* ---- Stages ---- */

static struct bpsr_core *first_core(const bpsr_job *job) {
    return &job->reactor.cores[0];
}

static void note_arrival(struct bpsr_partition *partition, struct bpsr_core *core) {
    core->counters.partitions_from_other_cores += core != partition->core;
    partition->core = core;
}

static struct bpsr_lane *lane_of(const struct bpsr_partition *partition) {
    return &partition->op->job->lanes.all[partition->visit.lane];
}

static struct bpsr_core *core_of_stage(const struct bpsr_partition *partition) {
    const struct bpsr_reactor *reactor = &partition->op->job->reactor;
    if (!bpsr_stage_has_slot(partition->stage))
        return &reactor->cores[partition->cut.ordinal % reactor->core_count];
    return lane_of(partition)->station->core;
}

static void run_stage(struct bpsr_mail *mail) {
    struct bpsr_partition *partition = BPSR_CONTAINER(mail, struct bpsr_partition, mail);
    note_arrival(partition, core_of_stage(partition));
    if (bpsr_stage_has_slot(partition->stage)) {
        bpsr_lane_add(lane_of(partition), partition);
        return;
    }
    if (partition->stage == BPSR_STAGE_COPY)
        memcpy(partition->out, partition->in, partition->cut.bytes);
    else if (!bpsr_coding_run(partition))
        partition->status = BPSR_ERR_RESOURCE;
    bpsr_partition_advance(partition);
}

/* 0, or why the stage can't begin. */
static int prepare_stage(struct bpsr_partition *partition) {
    struct bpsr_op *op = partition->op;
    op->encodings_away += partition->stage == BPSR_STAGE_ENCODE;
    if (op->recalled || bpsr_op_must_stop(op))
        return BPSR_ERR_CANCELLED;
    /* The fence has gone ahead, so the home has been found to lack this rank. */
    if (partition->cut.is_home && op->job->turns.paused && !op->is_probe)
        return BPSR_BOUNCED;
    if (partition->stage != BPSR_STAGE_ENCODE)
        return 0;
    partition->records.coded =
        bpsr_pool_get(&partition->core->pool, partition->records.coded_bytes);
    return partition->records.coded != NULL ? 0 : BPSR_ERR_RESOURCE;
}

/* Every stage begins from core 0, as do a recall and a station's closing. A partition is therefore
 * either ahead of those in the ring, or is stopped here. */
static void begin_stage(struct bpsr_partition *partition) {
    partition->begun_ns = partition->core->now_ns;
    if ((partition->status = prepare_stage(partition)) != 0) {
        bpsr_partition_advance(partition);
        return;
    }
    bpsr_route_aim(partition);
    bpsr_mail_send(partition->core, core_of_stage(partition), &partition->mail, run_stage);
}

static struct bpsr_partition *first_unsent(const struct bpsr_op *op) {
    return op->unsent.first != NULL
               ? BPSR_CONTAINER(op->unsent.first, struct bpsr_partition, queued)
               : NULL;
}

static bool must_wait(const struct bpsr_partition *partition) {
    const struct bpsr_op *op = partition->op;
    if (op->matching == BPSR_MATCH_JOIN)
        return op->sums_awaited > 0 && partition->stage == BPSR_STAGE_PUSH_PULL;
    /* A few at a time, so that the first are on the wire while the rest are encoded. */
    return partition->stage == BPSR_STAGE_ENCODE &&
           op->encodings_away > op->job->reactor.core_count;
}

static void begin_unsent(struct bpsr_op *op) {
    for (struct bpsr_partition *partition;
         (partition = first_unsent(op)) != NULL && !must_wait(partition);) {
        bpsr_heap_remove(&op->unsent, &partition->queued);
        partition->sequence = op->job->pipeline.partitions_made++;
        bpsr_journal_partition_begins(partition);
        begin_stage(partition);
    }
}

/* ---- Joins ---- */

/* Servers stop waiting for a rank once they hear of its join, so that has to follow every slot of
 * its earlier operations. Those in a local sum haven't opened theirs yet. */
static void hold_join(struct bpsr_op *join) {
    struct bpsr_pipeline *pipeline = &join->job->pipeline;
    BPSR_LIST_EACH (node, &pipeline->summing) {
        join->sums_awaited +=
            BPSR_CONTAINER(node, struct bpsr_op, in_pipeline)->circle == join->circle;
    }
    if (join->sums_awaited > 0)
        bpsr_list_append(&pipeline->joins, &join->in_pipeline);
}

static void local_sum_ended(struct bpsr_op *op) {
    if (--op->sums_awaited > 0)
        return;
    bpsr_list_remove(&op->in_pipeline);
    BPSR_LIST_EACH (node, &op->job->pipeline.joins) {
        struct bpsr_op *join = BPSR_CONTAINER(node, struct bpsr_op, in_pipeline);
        if (join->circle != op->circle || --join->sums_awaited > 0)
            continue;
        bpsr_list_remove(&join->in_pipeline);
        begin_unsent(join);
    }
}

/* ---- Finishing ---- */

static void fail_as_stopped(struct bpsr_op *op) {
    const struct bpsr_fault *fault =
        op->group_failure != NULL ? &op->group_failure->fault : &op->job->fault;
    if (op->status == BPSR_ERR_TIMEOUT)
        return;
    if (fault->status != 0)
        bpsr_op_fail(op, fault);
    else
        bpsr_op_fail(op,
                     &(struct bpsr_fault){.status = BPSR_ERR_CANCELLED,
                                          .text = "this rank shut down before it had finished"});
}

static void message_returned(struct bpsr_op *op) {
    if (--op->messages_away > 0)
        return;
    bpsr_job *job = op->job;
    if (op->status == BPSR_BOUNCED && !bpsr_op_must_stop(op)) {
        op->status = 0;
        op->recalled = false;
        op->messages_away = 1;
        op->partitions_numbered = 0;
        bpsr_turns_take_back(op);
        return;
    }
    if (op->status == BPSR_BOUNCED)
        fail_as_stopped(op);
    bpsr_timer_stop(first_core(job), &op->patience);
    bpsr_timer_stop(first_core(job), &op->wait_clock);
    bpsr_turns_end(op);
    bpsr_matcher_end(op);
    if (op->ended != NULL) {
        op->ended(op);
        bpsr_op_release(op);
    } else {
        bpsr_journal_ended(op);
        bpsr_op_complete(op);
    }
    job->pipeline.ops_away--;
    bpsr_session_advance(job);
}

void bpsr_pipeline_drop(struct bpsr_op *op, const struct bpsr_fault *fault) {
    if (fault != NULL)
        bpsr_op_fail(op, fault);
    else
        fail_as_stopped(op);
    message_returned(op);
}

/* Asks one core's lanes to give up an operation's partitions, and comes back. */
struct recall {
    struct bpsr_mail mail;
    struct bpsr_op *op;
    struct bpsr_station *station;
    bool with_homes;
};

static void recall_returned(struct bpsr_mail *mail) {
    struct recall *recall = BPSR_CONTAINER(mail, struct recall, mail);
    struct bpsr_op *op = recall->op;
    bpsr_pool_put(&first_core(op->job)->pool, recall, sizeof *recall);
    message_returned(op);
}

static void recall_arrived(struct bpsr_mail *mail) {
    struct recall *recall = BPSR_CONTAINER(mail, struct recall, mail);
    bpsr_station_recall(recall->station, recall->op, recall->with_homes);
    bpsr_mail_send(recall->station->core, first_core(recall->op->job), mail, recall_returned);
}

static void recall_partitions(struct bpsr_op *op, bool with_homes) {
    bpsr_job *job = op->job;
    op->recalled = true;
    for (uint32_t i = 0; i < job->lanes.station_count; i++) {
        struct recall *recall = bpsr_pool_get(&first_core(job)->pool, sizeof *recall);
        if (recall == NULL) {
            bpsr_member_report_no_memory(&job->member);
            return;
        }
        *recall =
            (struct recall){.op = op, .station = &job->lanes.stations[i], .with_homes = with_homes};
        op->messages_away++;
        bpsr_mail_send(first_core(job), recall->station->core, &recall->mail, recall_arrived);
    }
}

void bpsr_pipeline_withdraw(struct bpsr_op *op) {
    if (op->description.memory == BPSR_MEMORY_CUDA && bpsr_staging_withdraw(op))
        bpsr_pipeline_drop(op, NULL);
    else
        recall_partitions(op, true);
}

/* The home's sentence wins, since every rank hears that one. And only the home can know of a
 * mismatch, which leaves the other partitions waiting for ever unless they are recalled. */
static void note_failure(const struct bpsr_partition *partition) {
    struct bpsr_op *op = partition->op;
    if (partition->status == BPSR_ERR_CANCELLED || op->group_failure != NULL) {
        if (op->status == 0)
            fail_as_stopped(op);
        return;
    }
    const struct bpsr_failure *failure = partition->failure;
    if (partition->status == BPSR_BOUNCED)
        op->status = op->status == BPSR_ERR_TIMEOUT ? op->status : BPSR_BOUNCED;
    else if (failure == NULL)
        bpsr_pipeline_fail_for_memory(op);
    else if (partition->status == BPSR_ERR_TIMEOUT)
        bpsr_timeouts_expire(op, &failure->fault, &failure->late);
    else if (op->status == 0 || partition->cut.is_home)
        bpsr_op_fail(op, &failure->fault);
    if (partition->cut.is_home && !op->recalled && op->messages_away > 1)
        recall_partitions(op, false);
}

static void errand_returned(struct bpsr_errand *errand) {
    if (--errand->partitions_away == 0)
        errand->done(errand);
}

static bool cut_transfer(struct bpsr_op *op, const struct bpsr_transfer *transfer);

static void go_on_as_agreed(struct bpsr_op *op, const struct bpsr_agreement *agreement) {
    bpsr_state_agree(op, agreement);
    op->has_agreed = true;
    if (op->awaits_home && !bpsr_op_each_transfer(op, cut_transfer))
        bpsr_pipeline_fail_for_memory(op);
    begin_unsent(op);
}

static void finish(struct bpsr_partition *partition) {
    struct bpsr_op *op = partition->op;
    struct bpsr_errand *errand = partition->errand;
    if (errand != NULL) {
        errand->status = errand->status != 0 ? errand->status : partition->status;
        errand->bypassed |= partition->bypassed;
    }
    if (partition->status != 0)
        note_failure(partition);
    else if (op->matching == BPSR_MATCH_JOIN && partition->cut.lane == 0)
        op->last_to_join = bpsr_group_rank_of(op->group, partition->last_opener);
    if (partition->cut.is_home)
        op->has_offered |= op->matching == BPSR_MATCH_SEND && partition->piece_count > 0;
    if (partition->cut.is_home && partition->status == 0 && bpsr_op_agrees(op))
        go_on_as_agreed(op, &partition->agreement);
    free(partition->failure);
    if (partition->records.coded != NULL)
        bpsr_pool_put(&partition->core->pool, partition->records.coded,
                      partition->records.coded_bytes);
    if (partition->local.scratch != NULL)
        bpsr_pool_put(&partition->core->pool, partition->local.scratch, partition->cut.bytes);
    bpsr_pool_put(&partition->core->pool, partition, sizeof *partition);
    if (errand != NULL)
        errand_returned(errand);
    message_returned(op);
}

static void stage_ended(struct bpsr_mail *mail) {
    struct bpsr_partition *partition = BPSR_CONTAINER(mail, struct bpsr_partition, mail);
    struct bpsr_op *op = partition->op;
    note_arrival(partition, first_core(op->job));
    bpsr_journal_stage_ended(partition);
    bool was_summing = partition->stage == BPSR_STAGE_LOCAL_SUM;
    bool was_encoding = partition->stage == BPSR_STAGE_ENCODE;
    if (was_summing && op->account != NULL && partition->status == 0)
        bpsr_state_note_local_sum(partition);
    partition->stage = bpsr_route_next_stage(partition);
    bool goes_on = partition->status == 0 && partition->stage != BPSR_STAGE_DONE;
    if (goes_on)
        begin_stage(partition);
    if (was_summing)
        local_sum_ended(op);
    if (was_encoding) {
        op->encodings_away--;
        begin_unsent(op);
    }
    if (!goes_on)
        finish(partition);
}

void bpsr_partition_advance(struct bpsr_partition *partition) {
    bpsr_mail_send(partition->core, first_core(partition->op->job), &partition->mail, stage_ended);
}

/* ---- Starting ---- */

/* They begin in order of their ordinals, so that every lane has work from the first. */
static bool keep_partition(const struct bpsr_partition *cut) {
    struct bpsr_op *op = cut->op;
    struct bpsr_core *core = first_core(op->job);
    struct bpsr_partition *partition = bpsr_pool_get(&core->pool, sizeof *partition);
    if (partition == NULL)
        return false;
    *partition = *cut;
    partition->number = op->partitions_numbered;
    op->partitions_numbered += cut->cut.bytes > 0;
    partition->core = core;
    if (partition->local.needs_scratch &&
        (partition->local.scratch = bpsr_pool_get(&core->pool, partition->cut.bytes)) == NULL) {
        bpsr_pool_put(&core->pool, partition, sizeof *partition);
        return false;
    }
    if (partition->stage == BPSR_STAGE_LOCAL_SUM && op->sums_awaited++ == 0)
        bpsr_list_append(&op->job->pipeline.summing, &op->in_pipeline);
    if (partition->errand != NULL)
        partition->errand->partitions_away++;
    bpsr_heap_insert(&op->unsent, &partition->queued, partition->cut.ordinal, op->messages_away++);
    return true;
}

static bool cut_transfer(struct bpsr_op *op, const struct bpsr_transfer *transfer) {
    return bpsr_route_cut(op, transfer, keep_partition);
}

void bpsr_pipeline_fail_for_memory(struct bpsr_op *op) {
    bpsr_op_fail(op, &bpsr_no_memory);
    bpsr_member_report_no_memory(&op->job->member);
}

void bpsr_errand_prepare(struct bpsr_errand *errand, struct bpsr_op *op,
                         void (*done)(struct bpsr_errand *errand)) {
    *errand = (struct bpsr_errand){.op = op, .done = done, .partitions_away = 1};
}

void bpsr_errand_add(struct bpsr_errand *errand, struct bpsr_transfer transfer) {
    transfer.errand = errand;
    if (cut_transfer(errand->op, &transfer))
        return;
    errand->status = BPSR_ERR_RESOURCE;
    bpsr_pipeline_fail_for_memory(errand->op);
}

void bpsr_errand_start(struct bpsr_errand *errand) {
    begin_unsent(errand->op);
    errand_returned(errand);
}

void bpsr_pipeline_end(struct bpsr_op *op) {
    message_returned(op);
}

void bpsr_pipeline_run(struct bpsr_op *op) {
    if (!bpsr_collective_is_on_state(op->description.collective))
        bpsr_journal_matched(op);
    if (bpsr_ledger_enter(op)) {
        bpsr_turns_request(op);
        return;
    }
    bpsr_pipeline_fail_for_memory(op);
    message_returned(op);
}

void bpsr_pipeline_begin(struct bpsr_op *op) {
    bool is_coded = op->description.compressor.method != BPSR_METHOD_NONE;
    if (op->account != NULL && !bpsr_ledger_prepare(op)) {
        message_returned(op);
        return;
    }
    if (is_coded || op->account != NULL || op->description.memory == BPSR_MEMORY_CUDA)
        bpsr_turns_note_late(op);
    if (op->description.memory == BPSR_MEMORY_CUDA) {
        bpsr_staging_run(op);
        return;
    }
    /* A call that is bounced, or is a mismatch, must leave the state as it was. */
    op->awaits_home = bpsr_op_agrees(op);
    bool is_on_state = bpsr_collective_is_on_state(op->description.collective);
    if (!(is_on_state ? bpsr_state_each_transfer : bpsr_op_each_transfer)(op, cut_transfer))
        bpsr_pipeline_fail_for_memory(op);
    if (op->matching == BPSR_MATCH_JOIN)
        hold_join(op);
    begin_unsent(op);
    message_returned(op);
}

struct bpsr_op *bpsr_pipeline_new_own(bpsr_job *job, void (*ended)(struct bpsr_op *op)) {
    struct bpsr_op *op = bpsr_op_new(job);
    if (op == NULL) {
        bpsr_member_report_no_memory(&job->member);
        return NULL;
    }
    op->ended = ended;
    op->messages_away = 1;
    job->pipeline.ops_away++;
    return op;
}

static void start(struct bpsr_mail *mail) {
    struct bpsr_op *op = BPSR_CONTAINER(mail, struct bpsr_op, mail);
    bpsr_job *job = op->job;
    /* After a report a call may have gone uncounted, and only the verdict can say why. */
    if (!job->pipeline.open || (job->member.reported && job->fault.status == 0)) {
        bpsr_inbox_push(&job->pipeline.held, mail);
        return;
    }
    job->pipeline.ops_away++;
    op->messages_away = 1;
    bpsr_journal_arrived(op);
    bpsr_timeouts_enter(op);
    bpsr_overlap_enter(op);
    bpsr_matcher_match(op);
}

void bpsr_pipeline_init(struct bpsr_pipeline *pipeline) {
    *pipeline = (struct bpsr_pipeline){0};
    bpsr_list_init(&pipeline->summing);
    bpsr_list_init(&pipeline->joins);
}

void bpsr_pipeline_post(struct bpsr_op *op) {
    bpsr_mail_post(first_core(op->job), &op->mail, start);
}

void bpsr_pipeline_open(bpsr_job *job) {
    job->pipeline.open = true;
    for (struct bpsr_mail *mail = bpsr_inbox_take(&job->pipeline.held), *next; mail != NULL;
         mail = next) {
        next = mail->next;
        start(mail);
    }
}

void bpsr_pipeline_give_up(bpsr_job *job) {
    bpsr_staging_give_up(job);
    bpsr_matcher_give_up(job);
    bpsr_turns_give_up(job);
}
