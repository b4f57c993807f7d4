#include "worker/journal/journal.h"

#include <inttypes.h>

#include "worker/journal/sample.h"

static int64_t now_ns(const struct bpsr_journal *journal) {
    return journal->context->core->now_ns;
}

int bpsr_journal_init(struct bpsr_journal *journal, const struct bpsr_context *context,
                      struct bpsr_fault *fault) {
    journal->context = context;
    bpsr_list_init(&journal->unfinished);
    journal->speed.unix_offset_ns = bpsr_clock_unix_offset_ns();
    return bpsr_timeline_init(&journal->timeline, &context->settings, fault);
}

void bpsr_journal_destroy(struct bpsr_journal *journal) {
    bpsr_timeline_destroy(&journal->timeline);
}

/* ---- The log after a failure ---- */

static void log_operation(const struct bpsr_journal *journal, const struct bpsr_op_naming *naming,
                          const struct bpsr_description *description, const char *state,
                          int64_t since_ns) {
    char described[BPSR_DESCRIPTION_TEXT_BYTES];
    bpsr_description_format(description, described, sizeof described);
    bpsr_log(&journal->context->log, BPSR_LOG_ERROR,
             "rank %u's last operations: %s %.3f s ago: %s, %s", journal->context->roster.node,
             state, bpsr_seconds(bpsr_max(now_ns(journal) - since_ns, 0)),
             bpsr_op_naming_label(naming).text, described);
}

void bpsr_journal_log_last(const struct bpsr_journal *journal) {
    uint64_t count = journal->finished_count, shown = 0;
    for (uint64_t i = count - (uint64_t)bpsr_min((int64_t)count, BPSR_REMEMBERED_OPERATIONS);
         i < count; i++) {
        const struct bpsr_remembered *op = &journal->finished[i % BPSR_REMEMBERED_OPERATIONS];
        log_operation(journal, &op->naming, &op->description,
                      op->status == 0 ? "finished" : "failed", op->ended_ns);
    }
    BPSR_LIST_EACH (node, &journal->unfinished) {
        const struct bpsr_op *op = BPSR_CONTAINER(node, struct bpsr_op, in_journal);
        struct bpsr_op_naming naming;
        bpsr_op_name(op, &naming);
        if (op->is_own)
            continue;
        if (shown++ == BPSR_REMEMBERED_OPERATIONS) {
            bpsr_log(&journal->context->log, BPSR_LOG_ERROR,
                     "rank %u's last operations: and %llu more unfinished",
                     journal->context->roster.node,
                     (unsigned long long)(journal->unfinished_count - BPSR_REMEMBERED_OPERATIONS));
            return;
        }
        log_operation(journal, &naming, &op->description, "unfinished, begun", op->arrived_ns);
    }
}

/* ---- The timeline ---- */

static struct bpsr_traced_call traced_call(const struct bpsr_op *op) {
    return (struct bpsr_traced_call){op->series, op->track, op->call};
}

static struct bpsr_output_rank own_rank(const struct bpsr_roster *roster) {
    return (struct bpsr_output_rank){roster->job, roster->machine_of[roster->node], roster->node,
                                     roster->local_rank};
}

static void begin_trace(struct bpsr_journal *journal, struct bpsr_op *op) {
    char name[BPSR_SHOWN_NAME_BYTES + 32] = "join";
    if (op->matching == BPSR_MATCH_COLLECTIVE)
        bpsr_text_copy(name, sizeof name,
                       op->is_transient      ? "transient"
                       : op->name[0] != '\0' ? op->name
                                             : "unnamed");
    else if (op->matching != BPSR_MATCH_JOIN)
        bpsr_text_format(name, sizeof name, "%s.%d.tag.%" PRId64,
                         op->matching == BPSR_MATCH_SEND ? "send.to" : "receive.from", op->peer,
                         op->tag);
    if (op->group != NULL)
        bpsr_text_append(name, sizeof name, "@%04x", (uint16_t)op->group->id.low);
    struct bpsr_traced_call call = traced_call(op);
    op->is_traced = bpsr_timeline_begin(&journal->timeline, &call, name);
    op->track = call.track;
}

void bpsr_journal_trace(struct bpsr_journal *journal, const struct bpsr_op *op, const char *stage,
                        uint32_t partition, int64_t begun_ns, int64_t ended_ns) {
    if (op->is_traced)
        bpsr_timeline_add(&journal->timeline, traced_call(op), stage, partition, begun_ns,
                          ended_ns);
}

static void trace_stage(struct bpsr_journal *journal, const struct bpsr_partition *partition,
                        int64_t ended_ns) {
    const struct bpsr_op *op = partition->op;
    int64_t begun_ns = partition->begun_ns;
    const int64_t(*coding)[2] = partition->records.times_ns;
    bool is_coded = partition->stage == BPSR_STAGE_PUSH_PULL && partition->records.code != NULL;
    bool has_pushed = partition->stage == BPSR_STAGE_PUSH_PULL && partition->pushed > 0;
    const struct {
        const char *name; /* NULL if it had no such step. */
        int64_t ended_ns;
    } steps[] = {
        {is_coded && coding[0][1] != 0 ? "COMPRESS" : NULL, coding[0][1]},
        {has_pushed ? "COORDINATE_PUSH" : NULL, partition->first_push_ns},
        {has_pushed ? "PUSH" : NULL, partition->last_push_ns},
        {bpsr_stage_name(partition->stage),
         is_coded && coding[1][0] != 0 ? coding[1][0] : ended_ns},
        {is_coded && coding[1][0] != 0 ? "DECOMPRESS" : NULL, ended_ns},
    };
    if (steps[0].name != NULL)
        begun_ns = bpsr_clamp(coding[0][0], begun_ns, ended_ns);
    for (size_t i = 0; i < BPSR_COUNT(steps); i++) {
        /* Each core reads its clock once a turn, so theirs may lag one another. */
        int64_t until_ns = bpsr_clamp(steps[i].ended_ns, begun_ns, ended_ns);
        if (steps[i].name == NULL)
            continue;
        bpsr_journal_trace(journal, op, steps[i].name, partition->number, begun_ns, until_ns);
        begun_ns = until_ns;
    }
}

/* This rank's part stays within the machine, like that of one that doesn't carry. */
static void trace_handing_on(struct bpsr_journal *journal, const struct bpsr_partition *partition,
                             int64_t ended_ns) {
    bool receives = partition->visit.out != NULL;
    int64_t handed_ns = partition->begun_ns;
    if (partition->visit.in != NULL) {
        handed_ns = receives ? bpsr_clamp(partition->last_push_ns, handed_ns, ended_ns) : ended_ns;
        bpsr_journal_trace(journal, partition->op, bpsr_stage_name(BPSR_STAGE_LOCAL_SUM),
                           partition->number, partition->begun_ns, handed_ns);
    }
    if (receives)
        bpsr_journal_trace(journal, partition->op, bpsr_stage_name(BPSR_STAGE_LOCAL_SPREAD),
                           partition->number, handed_ns, ended_ns);
}

/* The window may not have begun, and what was under way matters most. */
static void end_timeline(struct bpsr_journal *journal) {
    struct bpsr_timeline *timeline = &journal->timeline;
    if (!timeline->recording || journal->context->member->state != BPSR_MEMBER_STARTED)
        return;
    BPSR_LIST_EACH (node, &journal->unfinished) {
        struct bpsr_op *op = BPSR_CONTAINER(node, struct bpsr_op, in_journal);
        if (!op->is_traced && op->call > 0)
            begin_trace(journal, op);
        if (op->is_traced)
            bpsr_timeline_end(timeline, traced_call(op), "unfinished", op->arrived_ns,
                              now_ns(journal));
        op->is_traced = false;
    }
    bpsr_timeline_finish(timeline, own_rank(&journal->context->roster), now_ns(journal));
}

/* ---- The job ---- */

void bpsr_journal_job_failed(struct bpsr_journal *journal) {
    end_timeline(journal);
}

void bpsr_journal_job_left(struct bpsr_journal *journal) {
    bpsr_reactor_note_run(journal->context->core->reactor, journal->context->roster.job);
    end_timeline(journal);
}

/* ---- Operations ---- */

void bpsr_journal_arrived(struct bpsr_journal *journal, struct bpsr_op *op) {
    if (!op->has_boarded)
        op->arrived_ns = now_ns(journal);
    journal->unfinished_count += !op->is_own;
    bpsr_list_append(&journal->unfinished, &op->in_journal);
}

void bpsr_journal_matched(struct bpsr_journal *journal, struct bpsr_op *op) {
    if (!bpsr_collective_is_on_state(op->description.collective) &&
        bpsr_timeline_wants(&journal->timeline, traced_call(op)))
        begin_trace(journal, op);
}

/* Not for the caller's own doing, nor for the way that a receive from anyone properly ends. */
static bool is_worth_telling(const struct bpsr_journal *journal, const struct bpsr_op *op) {
    return journal->context->fault.status == 0 && !journal->told_of_operation &&
           (op->status == BPSR_ERR_MISMATCH ||
            (op->status == BPSR_ERR_LEFT && op->peer != BPSR_ANY_SOURCE));
}

void bpsr_journal_remember(struct bpsr_journal *journal, const struct bpsr_op *op,
                           int64_t ended_ns) {
    struct bpsr_remembered *entry =
        &journal->finished[journal->finished_count++ % BPSR_REMEMBERED_OPERATIONS];
    bpsr_op_name(op, &entry->naming);
    entry->description = op->description;
    entry->status = op->status;
    entry->ended_ns = ended_ns;
    if (op->status == 0 && journal->context->settings.telemetry_on)
        bpsr_speed_count(&journal->speed, bpsr_op_tensor_bytes(op), op->arrived_ns, ended_ns);
}

void bpsr_journal_ended(struct bpsr_journal *journal, struct bpsr_op *op) {
    bpsr_list_remove(&op->in_journal);
    if (op->is_own)
        return;
    journal->unfinished_count--;
    bpsr_journal_remember(journal, op, now_ns(journal));
    if (is_worth_telling(journal, op)) {
        journal->told_of_operation = true;
        bpsr_journal_log_last(journal);
    }
    if (op->is_traced &&
        bpsr_timeline_end(&journal->timeline, traced_call(op), op->status == 0 ? NULL : "failed",
                          op->arrived_ns, now_ns(journal)))
        bpsr_timeline_write(&journal->timeline, own_rank(&journal->context->roster));
}

void bpsr_journal_partition_begins(const struct bpsr_partition *partition) {
    if (partition->bytes > 0)
        bpsr_sample_log(partition, false);
}

void bpsr_journal_stage_ended(struct bpsr_journal *journal,
                              const struct bpsr_partition *partition) {
    if (partition->bytes == 0)
        return;
    if (partition->op->is_traced)
        (partition->is_handed_on ? trace_handing_on : trace_stage)(journal, partition,
                                                                   now_ns(journal));
    if (partition->status == 0)
        bpsr_sample_log(partition, true);
}

void bpsr_journal_report(const struct bpsr_journal *journal, struct bpsr_report *report) {
    report->operations_in_flight = journal->unfinished_count;
    BPSR_LIST_EACH (node, &journal->unfinished) {
        const struct bpsr_op *op = BPSR_CONTAINER(node, struct bpsr_op, in_journal);
        if (report->call_count == BPSR_MOST_REPORTED)
            return;
        if (op->is_own)
            continue;
        struct bpsr_reported_call *call = &report->calls[report->call_count++];
        *call =
            (struct bpsr_reported_call){.operation = op->call > 0 ? op->id : op->address,
                                        .waited_ns = bpsr_max(now_ns(journal) - op->arrived_ns, 0),
                                        .description = op->description};
        bpsr_text_copy(call->label, sizeof call->label, bpsr_op_label(op).text);
    }
}
