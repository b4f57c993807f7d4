#include "worker/call/partitions.h"

#include "worker/call/calls.h"
#include "worker/call/route.h"

enum {
    /* Every member starts an operation's partitions in one order, so the oldest can always end. */
    MOST_SCRATCHES = 16
};

static void copy(struct bpsr_mail *mail);

static void begin_stage(struct bpsr_partition *partition) {
    struct bpsr_op *op = partition->op;
    struct bpsr_core *core = op->context->core;
    partition->begun_ns = core->now_ns;
    partition->first_piece = partition->epoch = 0;
    bpsr_route_aim(partition);
    if (partition->stage != BPSR_STAGE_COPY) {
        bpsr_lanes_send(op->calls->lanes, partition);
        return;
    }
    partition->core = &core->reactor->cores[partition->number % core->reactor->core_count];
    bpsr_mail_send(core, partition->core, &partition->mail, copy);
}

static void copied(struct bpsr_mail *mail) {
    struct bpsr_partition *partition = BPSR_CONTAINER(mail, struct bpsr_partition, mail);
    partition->core = partition->op->context->core;
    partition->ended(partition);
}

static void copy(struct bpsr_mail *mail) {
    struct bpsr_partition *partition = BPSR_CONTAINER(mail, struct bpsr_partition, mail);
    memcpy(partition->out, partition->in, partition->bytes);
    bpsr_mail_send(partition->core, bpsr_first_core(partition->core), mail, copied);
}

static bool needs_scratch(const struct bpsr_partition *partition) {
    return partition->records.is_carrier && partition->out == NULL;
}

static void start(struct bpsr_partition *partition) {
    struct bpsr_op *op = partition->op;
    if (needs_scratch(partition)) {
        op->scratches++;
        if ((partition->records.scratch = malloc(partition->bytes)) == NULL) {
            bpsr_op_fail_for_memory(op);
            op->state = BPSR_OP_FAILING;
        }
    }
    bpsr_list_append(&op->partitions, &partition->in_op);
    bpsr_journal_partition_begins(partition);
    begin_stage(partition);
}

static void finish(struct bpsr_partition *partition) {
    struct bpsr_op *op = partition->op;
    struct bpsr_errand *errand = partition->errand;
    bpsr_list_remove(&partition->in_op);
    op->scratches -= needs_scratch(partition);
    if (needs_scratch(partition) && !bpsr_list_empty(&op->deferred))
        start(BPSR_CONTAINER(bpsr_list_pop(&op->deferred), struct bpsr_partition, in_op));
    bpsr_op_note_partition(op, partition);
    if (errand != NULL && errand->status == 0)
        errand->status = op->state == BPSR_OP_FAILING ? op->status : partition->status;
    free(partition->reply);
    free(partition->records.coded);
    free(partition->records.scratch);
    bpsr_pool_put(&op->context->core->pool, partition, sizeof *partition);
    if (errand != NULL)
        bpsr_errand_start(errand);
    bpsr_op_let_go(op);
}

static void stage_ended(struct bpsr_partition *partition) {
    bpsr_journal_stage_ended(&partition->op->calls->journal, partition);
    enum bpsr_stage next = bpsr_route_next_stage(partition);
    if (partition->status != 0 || next == BPSR_STAGE_DONE) {
        finish(partition);
        return;
    }
    partition->stage = next;
    begin_stage(partition);
}

static bool keep(const struct bpsr_partition *cut) {
    struct bpsr_op *op = cut->op;
    struct bpsr_partition *partition = bpsr_pool_get(&op->context->core->pool, sizeof *partition);
    if (partition == NULL)
        return false;
    *partition = *cut;
    partition->ended = stage_ended;
    partition->core = op->context->core;
    partition->sequence = op->calls->partitions_made++;
    partition->number = op->partitions_numbered;
    bpsr_list_init(&partition->in_lanes);
    op->partitions_numbered += partition->bytes > 0;
    op->holds++;
    if (partition->errand != NULL)
        partition->errand->holds++;
    if (needs_scratch(partition) && op->scratches == MOST_SCRATCHES)
        bpsr_list_append(&op->deferred, &partition->in_op);
    else
        start(partition);
    return true;
}

bool bpsr_partitions_cut(struct bpsr_op *op, const struct bpsr_transfer *transfer,
                         struct bpsr_errand *errand) {
    return bpsr_route_cut(&(struct bpsr_partition){.op = op, .errand = errand}, transfer, keep);
}

void bpsr_partitions_recall(struct bpsr_op *op) {
    BPSR_LIST_EACH_OF (struct bpsr_partition, in_op, partition, &op->partitions) {
        /* That one is being withdrawn, and must bring back whether the others are going on. */
        if (!(op->is_undecided && bpsr_partition_is_home(partition)))
            bpsr_lanes_recall(op->calls->lanes, partition);
    }
}

void bpsr_errand_prepare(struct bpsr_errand *errand, struct bpsr_op *op,
                         void (*done)(struct bpsr_errand *errand)) {
    *errand = (struct bpsr_errand){.op = op, .done = done, .holds = 1};
}

void bpsr_errand_add(struct bpsr_errand *errand, struct bpsr_transfer transfer) {
    if (bpsr_partitions_cut(errand->op, &transfer, errand))
        return;
    errand->status = BPSR_ERR_RESOURCE;
    bpsr_op_fail_for_memory(errand->op);
}

void bpsr_errand_start(struct bpsr_errand *errand) {
    if (--errand->holds == 0)
        errand->done(errand);
}
