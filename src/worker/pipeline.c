#include "worker/pipeline.h"

#include "worker/job.h"
#include "worker/partition.h"
#include "worker/transfer.h"

/* ---- Stages ---- */

static struct bpsr_core *first_core(const bpsr_job *job) {
    return &job->reactor.cores[0];
}

static struct bpsr_lane *lane_of(const struct bpsr_partition *partition) {
    return &partition->op->job->lanes.all[partition->cut.lane];
}

static struct bpsr_core *core_of_lane(const struct bpsr_partition *partition) {
    return lane_of(partition)->station->core;
}

static struct bpsr_core *core_of_op(const struct bpsr_partition *partition) {
    return first_core(partition->op->job);
}

static void push_pull(struct bpsr_partition *partition) {
    bpsr_lane_add(lane_of(partition), partition);
}

static struct bpsr_core *any_core(const struct bpsr_partition *partition) {
    const struct bpsr_reactor *reactor = &partition->op->job->reactor;
    return &reactor->cores[partition->sequence % reactor->core_count];
}

static void copy(struct bpsr_partition *partition) {
    memcpy(partition->out, partition->in, partition->cut.bytes);
    bpsr_partition_advance(partition);
}

static void finish(struct bpsr_partition *partition);

enum stage_name {
    COPY, /* A rank's block for itself. */
    PUSH_PULL,
    FINISH,
};

/* A stage runs on its owner's core, and calls bpsr_partition_advance when it is done. Work before
 * the network (a device copy, the local sum, encoding) is a row that leads to PUSH_PULL, and its
 * mirror a row that follows it. A recall and a station's closing follow partitions through one
 * ring, so a stage in front of the lanes must hand over what it holds before either reaches them.
 */
static const struct stage {
    struct bpsr_core *(*owner)(const struct bpsr_partition *partition);
    void (*run)(struct bpsr_partition *partition);
    enum stage_name next;
} stages[] = {
    [COPY] = {any_core, copy, FINISH},
    [PUSH_PULL] = {core_of_lane, push_pull, FINISH},
    [FINISH] = {core_of_op, finish, FINISH},
};

static void arrive(struct bpsr_mail *mail) {
    struct bpsr_partition *partition = BPSR_CONTAINER(mail, struct bpsr_partition, mail);
    const struct stage *stage = &stages[partition->stage];
    partition->stage = stage->next;
    struct bpsr_core *core = stage->owner(partition);
    core->counters.partitions_from_other_cores += core != partition->core;
    partition->core = core;
    stage->run(partition);
}

void bpsr_partition_advance(struct bpsr_partition *partition) {
    if (partition->status != 0)
        partition->stage = FINISH;
    bpsr_mail_send(partition->core, stages[partition->stage].owner(partition), &partition->mail,
                   arrive);
}

/* ---- Finishing ---- */

static void fail_with_job(struct bpsr_op *op) {
    const struct bpsr_fault *fault = &op->job->fault;
    if (fault->status != 0)
        bpsr_op_fail(op, fault->status, fault->text);
    else
        bpsr_op_fail(op, BPSR_ERR_CANCELLED, "this rank shut down before it had finished");
}

static void message_returned(struct bpsr_op *op) {
    if (--op->messages_away > 0)
        return;
    bpsr_job *job = op->job;
    bpsr_op_complete(op);
    job->pipeline.ops_away--;
    bpsr_session_advance(job);
}

void bpsr_pipeline_drop(struct bpsr_op *op, const struct bpsr_fault *fault) {
    if (fault != NULL)
        bpsr_op_fail(op, fault->status, fault->text);
    else
        fail_with_job(op);
    if (op->status == BPSR_ERR_TIMEOUT && fault != NULL && op->fault != NULL)
        bpsr_job_abort(op->job, op->fault);
    message_returned(op);
}

/* Asks one core's lanes to give up an operation's partitions, and comes back. */
struct recall {
    struct bpsr_mail mail;
    struct bpsr_op *op;
    struct bpsr_station *station;
};

static void recall_returned(struct bpsr_mail *mail) {
    struct recall *recall = BPSR_CONTAINER(mail, struct recall, mail);
    struct bpsr_op *op = recall->op;
    bpsr_pool_put(&first_core(op->job)->pool, recall, sizeof *recall);
    message_returned(op);
}

static void recall_arrived(struct bpsr_mail *mail) {
    struct recall *recall = BPSR_CONTAINER(mail, struct recall, mail);
    bpsr_station_recall(recall->station, recall->op);
    bpsr_mail_send(recall->station->core, first_core(recall->op->job), mail, recall_returned);
}

static void recall_partitions(struct bpsr_op *op) {
    bpsr_job *job = op->job;
    for (uint32_t i = 0; i < job->lanes.station_count && op->messages_away > 1; i++) {
        struct recall *recall = bpsr_pool_get(&first_core(job)->pool, sizeof *recall);
        if (recall == NULL) {
            bpsr_member_report_no_memory(&job->member);
            return;
        }
        *recall = (struct recall){.op = op, .station = &job->lanes.stations[i]};
        op->messages_away++;
        bpsr_mail_send(first_core(job), recall->station->core, &recall->mail, recall_arrived);
    }
}

/* The home's sentence wins, since every rank hears that one. And only the home can know of a
 * mismatch, which leaves the other partitions waiting for ever unless they are recalled. */
static void note_failure(const struct bpsr_partition *partition) {
    struct bpsr_op *op = partition->op;
    if (partition->status == BPSR_ERR_CANCELLED) {
        if (op->status == 0)
            fail_with_job(op);
        return;
    }
    if (op->status == 0 || partition->cut.is_home)
        bpsr_op_fail(op, partition->status,
                     partition->fault != NULL ? partition->fault->text : "out of memory");
    /* A join has a home on every lane, and must stand on each until that one fails it. */
    if (partition->cut.is_home && op->matching != BPSR_MATCH_JOIN)
        recall_partitions(op);
    /* The late rank's call would otherwise meet nobody's, and it would wait as long again. */
    if (partition->status == BPSR_ERR_TIMEOUT && op->fault != NULL)
        bpsr_job_abort(op->job, op->fault);
}

static void finish(struct bpsr_partition *partition) {
    struct bpsr_op *op = partition->op;
    if (partition->status != 0)
        note_failure(partition);
    else if (op->matching == BPSR_MATCH_JOIN && partition->cut.lane == 0)
        op->last_to_join = bpsr_group_rank_of(op->group, partition->last_opener);
    free(partition->fault);
    bpsr_pool_put(&partition->core->pool, partition, sizeof *partition);
    message_returned(op);
}

/* ---- Starting ---- */

static bool send_partition(struct bpsr_op *op, const struct bpsr_transfer *transfer,
                           struct bpsr_cut cut) {
    bpsr_job *job = op->job;
    struct bpsr_partition *partition = bpsr_pool_get(&first_core(job)->pool, sizeof *partition);
    if (partition == NULL)
        return false;
    *partition = (struct bpsr_partition){
        .op = op,
        .cut = cut,
        .in = transfer->in != NULL && cut.bytes > 0 ? transfer->in + cut.offset : NULL,
        .out = transfer->out != NULL && cut.bytes > 0 ? transfer->out + cut.offset : NULL,
        .partner = transfer->partner,
        .sequence = job->pipeline.partitions_made++,
        .stage = transfer->route == BPSR_ROUTE_COPY ? COPY : PUSH_PULL,
        .core = first_core(job),
        .by_slot.id = {transfer->id.low + cut.ordinal, transfer->id.high}};
    op->messages_away++;
    bpsr_partition_advance(partition);
    return true;
}

static bool send_transfer(struct bpsr_op *op, const struct bpsr_transfer *transfer) {
    const struct bpsr_plan *plan = &op->job->lanes.plan;
    struct bpsr_cut cut = {.is_home = transfer->has_home};
    bool sent = true;
    if (transfer->route == BPSR_ROUTE_COPY) {
        for (; sent && cut.offset < transfer->bytes; cut.offset += cut.bytes) {
            cut.bytes = (uint32_t)bpsr_min((int64_t)(transfer->bytes - cut.offset),
                                           BPSR_DEFAULT_PARTITION_BYTES);
            sent = send_partition(op, transfer, cut);
        }
    } else if (transfer->route == BPSR_ROUTE_EVERY_LANE) {
        for (; sent && cut.lane < plan->lane_count; cut.lane++)
            sent = send_partition(op, transfer, cut);
    } else {
        struct bpsr_cutter cutter;
        bpsr_cutter_start(&cutter, plan, transfer->has_home ? op->address : transfer->id,
                          transfer->bytes, transfer->leaning, transfer->has_home);
        while (sent && bpsr_cutter_next(&cutter, &cut))
            sent = send_partition(op, transfer, cut);
    }
    return sent;
}

void bpsr_pipeline_run(struct bpsr_op *op) {
    if (!bpsr_op_each_transfer(op, send_transfer)) {
        bpsr_op_fail(op, BPSR_ERR_RESOURCE, "out of memory");
        bpsr_member_report_no_memory(&op->job->member);
    }
    message_returned(op);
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
    bpsr_matcher_match(op);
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
