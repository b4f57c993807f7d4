#include "worker/pipeline.h"

#include "worker/job.h"
#include "worker/partition.h"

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

static void finish(struct bpsr_partition *partition);

/* A stage runs on its owner's core, and calls bpsr_partition_advance when it is done. Work before
 * the network (a device copy, the local sum, encoding) is a row above push_pull, and its mirror a
 * row below. A recall and a station's closing now follow partitions through one ring; a stage in
 * front of the lanes must hand over what it holds before either reaches them. */
static const struct stage {
    struct bpsr_core *(*owner)(const struct bpsr_partition *partition);
    void (*run)(struct bpsr_partition *partition);
} stages[] = {
    {core_of_lane, push_pull},
    {core_of_op, finish},
};

static void arrive(struct bpsr_mail *mail) {
    struct bpsr_partition *partition = BPSR_CONTAINER(mail, struct bpsr_partition, mail);
    const struct stage *stage = &stages[partition->stage++];
    struct bpsr_core *core = stage->owner(partition);
    core->counters.partitions_from_other_cores += core != partition->core;
    partition->core = core;
    stage->run(partition);
}

void bpsr_partition_advance(struct bpsr_partition *partition) {
    if (partition->status != 0)
        partition->stage = BPSR_COUNT(stages) - 1;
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
    if (partition->cut.is_home)
        recall_partitions(op);
    /* The late rank's call would otherwise meet nobody's, and it would wait as long again. */
    if (partition->status == BPSR_ERR_TIMEOUT && op->fault != NULL)
        bpsr_job_abort(op->job, op->fault);
}

static void finish(struct bpsr_partition *partition) {
    struct bpsr_op *op = partition->op;
    if (partition->status != 0)
        note_failure(partition);
    free(partition->fault);
    bpsr_pool_put(&partition->core->pool, partition, sizeof *partition);
    message_returned(op);
}

/* ---- Starting ---- */

struct call_count {
    struct bpsr_map_node by_series;
    uint64_t calls;
};

static int count_call(struct bpsr_op *op, struct bpsr_fault *fault) {
    struct bpsr_map *counts = &op->job->pipeline.call_counts;
    struct call_count *count = (struct call_count *)bpsr_map_find(counts, op->series);
    if (count == NULL) {
        if (counts->count == BPSR_MAX_NAMES)
            return bpsr_fail(fault, BPSR_ERR_RESOURCE,
                             "it has used %d different names, which is the limit; use a tensor's "
                             "name again in each step",
                             BPSR_MAX_NAMES);
        count = malloc(sizeof *count);
        if (count == NULL)
            return bpsr_fail(fault, BPSR_ERR_RESOURCE, BPSR_NO_MEMORY);
        *count = (struct call_count){.by_series.id = op->series};
        bpsr_map_insert(counts, &count->by_series);
    }
    op->call = ++count->calls;
    return 0;
}

static bool send_partitions(struct bpsr_op *op) {
    bpsr_job *job = op->job;
    struct bpsr_id id = bpsr_id_with_number(op->series, op->call);
    /* A root's link is full with its own push, so it sums no share. */
    uint32_t spared = op->description.collective == BPSR_COLLECTIVE_BROADCAST
                          ? job->roster.machine_of[op->description.root]
                          : BPSR_NO_MACHINE;
    struct bpsr_cutter cutter;
    bpsr_cutter_start(&cutter, &job->lanes.plan, id, op->bytes, spared);
    for (struct bpsr_cut cut; bpsr_cutter_next(&cutter, &cut);) {
        struct bpsr_partition *partition = bpsr_pool_get(&first_core(job)->pool, sizeof *partition);
        if (partition == NULL)
            return false;
        *partition = (struct bpsr_partition){.op = op,
                                             .cut = cut,
                                             .sequence = job->pipeline.partitions_made++,
                                             .core = first_core(job),
                                             .by_slot.id = {id.low + cut.ordinal, id.high}};
        op->messages_away++;
        bpsr_partition_advance(partition);
    }
    return true;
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
    struct bpsr_fault fault;
    if (count_call(op, &fault) != 0) {
        bpsr_op_fail(op, fault.status, fault.text);
        bpsr_member_report(&job->member, BPSR_NO_NODE, &fault);
    } else if (job->fault.status != 0 || job->leaving) {
        fail_with_job(op);
    } else if (!send_partitions(op)) {
        bpsr_op_fail(op, BPSR_ERR_RESOURCE, "out of memory");
        bpsr_member_report_no_memory(&job->member);
    }
    message_returned(op);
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

void bpsr_pipeline_init(struct bpsr_pipeline *pipeline) {
    bpsr_map_init(&pipeline->call_counts);
}

static void free_count(struct bpsr_map_node *node) {
    free(node);
}

void bpsr_pipeline_destroy(struct bpsr_pipeline *pipeline) {
    bpsr_map_destroy(&pipeline->call_counts, free_count);
}
