/* What a rank's operations have done, for people: the unfinished ones for bpsr-status, the last
 * ones for the log after a failure, samples of speed, and the timeline. It is told of each
 * step. On core 0, unless noted. */
#ifndef BPSR_WORKER_JOURNAL_H
#define BPSR_WORKER_JOURNAL_H

#include "net/report.h"
#include "worker/journal/speed.h"
#include "worker/journal/timeline.h"
#include "worker/objects/partition.h"

enum {
    BPSR_REMEMBERED_OPERATIONS = 4
};

struct bpsr_journal {
    const struct bpsr_context *context;
    struct bpsr_list unfinished; /* The oldest first. The engine's own are listed, but not shown. */
    uint64_t unfinished_count, finished_count;
    struct bpsr_remembered {
        struct bpsr_op_naming naming;
        struct bpsr_description description;
        int status;
        int64_t ended_ns;
    } finished[BPSR_REMEMBERED_OPERATIONS];
    bool told_of_operation; /* One failure is usually followed by hundreds. */
    struct bpsr_speed speed;
    struct bpsr_timeline timeline;
};

/* Before the reactors run the job, and after they have stopped. */
int bpsr_journal_init(struct bpsr_journal *journal, const struct bpsr_context *context,
                      struct bpsr_fault *fault);
void bpsr_journal_destroy(struct bpsr_journal *journal);

/* An operation has reached core 0; has been given its identity; is about to be completed. */
void bpsr_journal_arrived(struct bpsr_journal *journal, struct bpsr_op *op);
void bpsr_journal_matched(struct bpsr_journal *journal, struct bpsr_op *op);
void bpsr_journal_ended(struct bpsr_journal *journal, struct bpsr_op *op);

void bpsr_journal_partition_begins(const struct bpsr_partition *partition);
void bpsr_journal_stage_ended(struct bpsr_journal *journal, const struct bpsr_partition *partition);

/* A stage of a partition, for the timeline, if the operation is traced. stage is static text. */
void bpsr_journal_trace(struct bpsr_journal *journal, const struct bpsr_op *op, const char *stage,
                        uint32_t partition, int64_t begun_ns, int64_t ended_ns);

/* Each comes before any caller hears of it, since that caller then waits for the timeline. */
void bpsr_journal_job_failed(struct bpsr_journal *journal);
void bpsr_journal_job_left(struct bpsr_journal *journal);

/* These two go with the board. The first is all that is told of a call that has run there. */
void bpsr_journal_remember(struct bpsr_journal *journal, const struct bpsr_op *op,
                           int64_t ended_ns);
void bpsr_journal_log_last(const struct bpsr_journal *journal);

/* Adds the unfinished operations. */
void bpsr_journal_report(const struct bpsr_journal *journal, struct bpsr_report *report);

#endif
