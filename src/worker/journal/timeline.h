/* BytePS's timeline: some calls of every name, stage by stage, as a Chrome trace. On core 0. */
#ifndef BPSR_WORKER_TIMELINE_H
#define BPSR_WORKER_TIMELINE_H

#include "worker/objects/partition.h"

struct bpsr_timeline {
    const struct bpsr_settings *settings;
    char *folder; /* Absolute, since the trainer may change its own. */
    int64_t unix_offset_ns;
    bool recording, is_cut_short;
    uint64_t names_in_window, operations_in_flight;

    struct bpsr_traced_name *names; /* By the number of their series. */
    size_t name_capacity;
    struct bpsr_event *events;
    size_t event_count, event_capacity, events_written;

    /* While there is a writer, all of the above is only read. */
    struct bpsr_id run;
    uint32_t machine, rank, local_rank;
    const struct bpsr_log *log;
    bool has_writer;
    pthread_t writer;
};

/* Not on a reactor. Makes the folder, so that a bad one is an error at the start. */
int bpsr_timeline_init(struct bpsr_timeline *timeline, const struct bpsr_settings *settings,
                       int64_t unix_offset_ns, struct bpsr_fault *fault);
void bpsr_timeline_destroy(struct bpsr_timeline *timeline);

/* Decides whether the operation is traced. */
void bpsr_timeline_begin(struct bpsr_timeline *timeline, struct bpsr_op *op);
void bpsr_timeline_add_stage(struct bpsr_timeline *timeline, const struct bpsr_partition *partition,
                             int64_t now_ns);
void bpsr_timeline_add_step(struct bpsr_timeline *timeline, const struct bpsr_op *op,
                            const char *name, uint32_t number, int64_t begun_ns, int64_t now_ns);
void bpsr_timeline_add_unfinished(struct bpsr_timeline *timeline, struct bpsr_op *op,
                                  int64_t now_ns);

/* True if it is time to write: every name that entered the window has left it. */
bool bpsr_timeline_end(struct bpsr_timeline *timeline, const struct bpsr_op *op, int64_t now_ns);

/* Writes all that has been recorded, if any of it is new. A long timeline is left to a thread, for
 * which the second waits. */
void bpsr_timeline_write(struct bpsr_timeline *timeline, const struct bpsr_roster *roster,
                         const struct bpsr_log *log);
void bpsr_timeline_wait(struct bpsr_timeline *timeline);

/* BytePS's name for the stage that the partition is in. */
const char *bpsr_timeline_stage_name(const struct bpsr_partition *partition);

/* As BytePS numbers partitions. */
static inline uint64_t bpsr_partition_key(const struct bpsr_partition *partition) {
    return ((uint64_t)partition->op->series << 16) + partition->number;
}

#endif
