#include "worker/journal/journal.h"

#include <inttypes.h>

#include "worker/job.h"
#include "worker/journal/sample.h"

static int64_t now_ns(const bpsr_job *job) {
    return job->reactor.cores[0].now_ns;
}

int bpsr_journal_init(struct bpsr_journal *journal, const struct bpsr_settings *settings,
                      struct bpsr_fault *fault) {
    bpsr_list_init(&journal->unfinished);
    journal->speed.unix_offset_ns = bpsr_clock_unix_offset_ns();
    return bpsr_timeline_init(&journal->timeline, settings, fault);
}

void bpsr_journal_destroy(struct bpsr_journal *journal) {
    bpsr_timeline_destroy(&journal->timeline);
}

/* ---- The log after a failure ---- */

static void log_operation(const bpsr_job *job, const struct bpsr_op_naming *naming,
                          const struct bpsr_description *description, const char *state,
                          int64_t since_ns) {
    char described[BPSR_DESCRIPTION_TEXT_BYTES];
    bpsr_description_format(description, described, sizeof described);
    bpsr_log(&job->log, BPSR_LOG_ERROR, "rank %u's last operations: %s %.3f s ago: %s, %s",
             job->roster.node, state, bpsr_seconds(now_ns(job) - since_ns),
             bpsr_op_naming_label(naming).text, described);
}

static void log_last_operations(const bpsr_job *job) {
    const struct bpsr_journal *journal = &job->journal;
    uint64_t count = journal->finished_count, shown = 0;
    for (uint64_t i = count - (uint64_t)bpsr_min((int64_t)count, BPSR_REMEMBERED_OPERATIONS);
         i < count; i++) {
        const struct bpsr_remembered *op = &journal->finished[i % BPSR_REMEMBERED_OPERATIONS];
        log_operation(job, &op->naming, &op->description, op->status == 0 ? "finished" : "failed",
                      op->ended_ns);
    }
    BPSR_LIST_EACH (node, &journal->unfinished) {
        const struct bpsr_op *op = BPSR_CONTAINER(node, struct bpsr_op, in_journal);
        struct bpsr_op_naming naming = bpsr_op_naming(op);
        if (shown++ == BPSR_REMEMBERED_OPERATIONS) {
            bpsr_log(&job->log, BPSR_LOG_ERROR,
                     "rank %u's last operations: and %llu more unfinished", job->roster.node,
                     (unsigned long long)(journal->unfinished_count - BPSR_REMEMBERED_OPERATIONS));
            return;
        }
        log_operation(job, &naming, &op->description, "unfinished, begun", op->arrived_ns);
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

static void begin_trace(struct bpsr_op *op) {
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
    op->is_traced = bpsr_timeline_begin(&op->job->journal.timeline, &call, name);
    op->track = call.track;
}

void bpsr_journal_trace(const struct bpsr_op *op, const char *stage, uint32_t partition,
                        int64_t begun_ns, int64_t ended_ns) {
    if (op->is_traced)
        bpsr_timeline_add(&op->job->journal.timeline, traced_call(op), stage, partition, begun_ns,
                          ended_ns);
}

static void trace_stage(const struct bpsr_partition *partition, int64_t ended_ns) {
    const struct bpsr_op *op = partition->op;
    int64_t begun_ns = partition->begun_ns;
    if (partition->stage == BPSR_STAGE_PUSH_PULL && partition->pushed > 0) {
        /* Each core reads its clock once a turn, so theirs may lag one another. */
        int64_t first_ns = bpsr_clamp(partition->first_push_ns, begun_ns, ended_ns);
        int64_t last_ns = bpsr_clamp(partition->last_push_ns, first_ns, ended_ns);
        bpsr_journal_trace(op, "COORDINATE_PUSH", partition->number, begun_ns, first_ns);
        bpsr_journal_trace(op, "PUSH", partition->number, first_ns, last_ns);
        begun_ns = last_ns;
    }
    bpsr_journal_trace(op, bpsr_stage_name(partition->stage), partition->number, begun_ns,
                       ended_ns);
}

/* The window may not have begun, and what was under way matters most. */
static void end_timeline(bpsr_job *job) {
    struct bpsr_timeline *timeline = &job->journal.timeline;
    if (!timeline->recording || !bpsr_job_has_started(job))
        return;
    BPSR_LIST_EACH (node, &job->journal.unfinished) {
        struct bpsr_op *op = BPSR_CONTAINER(node, struct bpsr_op, in_journal);
        if (!op->is_traced && op->call > 0)
            begin_trace(op);
        if (op->is_traced)
            bpsr_timeline_end(timeline, traced_call(op), "unfinished", op->arrived_ns, now_ns(job));
        op->is_traced = false;
    }
    bpsr_timeline_finish(timeline, own_rank(&job->roster), now_ns(job));
}

/* ---- The job ---- */

void bpsr_journal_job_failed(bpsr_job *job) {
    log_last_operations(job);
    end_timeline(job);
}

void bpsr_journal_group_failed(bpsr_job *job, const struct bpsr_fault *fault) {
    bpsr_log(&job->log, BPSR_LOG_ERROR, "%s", fault->text);
    log_last_operations(job);
}

void bpsr_journal_job_left(bpsr_job *job) {
    bpsr_reactor_note_run(&job->reactor, job->roster.job);
    end_timeline(job);
}

/* ---- Operations ---- */

void bpsr_journal_arrived(struct bpsr_op *op) {
    struct bpsr_journal *journal = &op->job->journal;
    op->arrived_ns = now_ns(op->job);
    journal->unfinished_count++;
    bpsr_list_append(&journal->unfinished, &op->in_journal);
}

void bpsr_journal_matched(struct bpsr_op *op) {
    if (bpsr_timeline_wants(&op->job->journal.timeline, traced_call(op)))
        begin_trace(op);
}

/* Not for the caller's own doing, nor for the way that a receive from anyone properly ends. */
static bool is_worth_telling(const struct bpsr_op *op) {
    return op->job->fault.status == 0 && !op->job->journal.told_of_operation &&
           (op->status == BPSR_ERR_MISMATCH ||
            (op->status == BPSR_ERR_LEFT && op->peer != BPSR_ANY_SOURCE));
}

void bpsr_journal_ended(struct bpsr_op *op) {
    bpsr_job *job = op->job;
    struct bpsr_journal *journal = &job->journal;
    bpsr_list_remove(&op->in_journal);
    journal->unfinished_count--;
    journal->finished[journal->finished_count++ % BPSR_REMEMBERED_OPERATIONS] =
        (struct bpsr_remembered){bpsr_op_naming(op), op->description, op->status, now_ns(job)};
    if (op->status == 0 && job->settings.telemetry_on)
        bpsr_speed_count(&journal->speed, bpsr_op_tensor_bytes(op), op->arrived_ns, now_ns(job));
    if (is_worth_telling(op)) {
        journal->told_of_operation = true;
        log_last_operations(job);
    }
    if (op->is_traced &&
        bpsr_timeline_end(&journal->timeline, traced_call(op), op->status == 0 ? NULL : "failed",
                          op->arrived_ns, now_ns(job)))
        bpsr_timeline_write(&journal->timeline, own_rank(&job->roster));
}

void bpsr_journal_partition_begins(const struct bpsr_partition *partition) {
    const bpsr_job *job = partition->op->job;
    if (job->settings.sampled[0] != '\0' && partition->cut.bytes > 0)
        bpsr_sample_log(partition, job->settings.sampled, false, &job->log);
}

void bpsr_journal_stage_ended(const struct bpsr_partition *partition) {
    bpsr_job *job = partition->op->job;
    if (partition->cut.bytes == 0)
        return;
    if (partition->op->is_traced)
        trace_stage(partition, now_ns(job));
    if (job->settings.sampled[0] != '\0' && partition->status == 0)
        bpsr_sample_log(partition, job->settings.sampled, true, &job->log);
}

void bpsr_journal_report(const bpsr_job *job, struct bpsr_report *report) {
    report->operations = atomic_load(&job->operations);
    report->operation_bytes = atomic_load(&job->operation_bytes);
    report->operations_in_flight = job->journal.unfinished_count;
    BPSR_LIST_EACH (node, &job->journal.unfinished) {
        const struct bpsr_op *op = BPSR_CONTAINER(node, struct bpsr_op, in_journal);
        if (report->call_count == BPSR_MOST_REPORTED)
            return;
        struct bpsr_reported_call *call = &report->calls[report->call_count++];
        *call = (struct bpsr_reported_call){.operation = op->call > 0 ? op->id : op->address,
                                            .waited_ns = now_ns(job) - op->arrived_ns,
                                            .description = op->description};
        bpsr_text_copy(call->label, sizeof call->label, bpsr_op_label(op).text);
    }
}
