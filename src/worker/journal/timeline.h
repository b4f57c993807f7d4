/* BytePS's timeline: some calls of every name, stage by stage, as a Chrome trace. One reactor
 * records, in memory, and a thread of the timeline's own writes the files. On that reactor, unless
 * noted. Times are the monotonic clock's. */
#ifndef BPSR_WORKER_TIMELINE_H
#define BPSR_WORKER_TIMELINE_H

#include "base/map.h"
#include "base/settings.h"
#include "reactor/output.h"
#include "reactor/wait.h"

/* The calls of one name are a series, and are counted from 1. */
struct bpsr_traced_call {
    uint32_t series, track;
    uint64_t call;
};

struct bpsr_timeline {
    const struct bpsr_settings *settings;
    char *folder; /* Absolute, since the trainer may change its own. */
    int64_t unix_offset_ns;
    atomic_bool has_writer; /* Until it is joined, which exit and a shutdown may both try. */
    bool recording;
    struct bpsr_map names;
    uint64_t names_in_window, calls_in_flight;
    /* They never move or change, so the writer reads the early ones while more are added. */
    struct bpsr_event *events;
    size_t event_count;

    /* What the writer is told. */
    struct bpsr_output_rank rank;
    _Atomic int64_t events_to_write; /* Below 0 until there is a rank. */
    _Atomic int64_t finished_ns;     /* 0 until then. */
    atomic_bool is_cut_short;
    int doorbell;
    pthread_t writer;
    struct bpsr_gate written;
};

/* Not on a reactor. The first makes the folder, so that a bad one is an error at the start. */
int bpsr_timeline_init(struct bpsr_timeline *timeline, const struct bpsr_settings *settings,
                       struct bpsr_fault *fault);
void bpsr_timeline_destroy(struct bpsr_timeline *timeline);

/* Whether the call is in the window of steps that the user asked for. */
bool bpsr_timeline_wants(const struct bpsr_timeline *timeline, struct bpsr_traced_call call);

/* Gives the call its track. If this returns true, the call is traced, and must be ended. */
bool bpsr_timeline_begin(struct bpsr_timeline *timeline, struct bpsr_traced_call *call,
                         const char *name);

/* stage is static text. */
void bpsr_timeline_add(struct bpsr_timeline *timeline, struct bpsr_traced_call call,
                       const char *stage, uint32_t partition, int64_t begun_ns, int64_t ended_ns);

/* outcome is static text, or NULL for a success. True if it is time to write: every name that
 * entered the window has left it. */
bool bpsr_timeline_end(struct bpsr_timeline *timeline, struct bpsr_traced_call call,
                       const char *outcome, int64_t begun_ns, int64_t ended_ns);

/* Each has all that is recorded written, without waiting. The second also ends the recording. */
void bpsr_timeline_write(struct bpsr_timeline *timeline, struct bpsr_output_rank rank);
void bpsr_timeline_finish(struct bpsr_timeline *timeline, struct bpsr_output_rank rank,
                          int64_t now_ns);

/* On callers' threads. Each waits for the files of a finished timeline. The second is for one that
 * is about to hear of an error, and may then abort; it gives up a few seconds after the finish. */
void bpsr_timeline_wait(struct bpsr_timeline *timeline);
void bpsr_timeline_wait_briefly(const struct bpsr_timeline *timeline);

/* As BytePS numbers partitions. */
static inline uint64_t bpsr_timeline_key(uint32_t series, uint32_t partition) {
    return ((uint64_t)series << 16) + partition;
}

#endif
