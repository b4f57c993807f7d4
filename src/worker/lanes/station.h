/* The lanes that one core owns, with the credit and the timer that they share. */
#ifndef BPSR_WORKER_STATION_H
#define BPSR_WORKER_STATION_H

#include "worker/lanes/credit.h"
#include "worker/lanes/lane.h"

/* A server's record, on its way to the next epoch's. From malloc. */
struct bpsr_handed {
    struct bpsr_list node;
    uint32_t length;
    uint8_t body[]; /* Of a KEEP. */
};

void bpsr_handed_free_all(struct bpsr_list *records);

struct bpsr_station {
    /* Set before it starts. The handlers run on core 0; the last three at most once. */
    struct bpsr_core *core;
    const struct bpsr_log *log;

    int64_t timeout_ns;
    int64_t round_trip_ns; /* Its lanes' longest, so that their windows keep them in step. */
    struct bpsr_lane *first_lane, *lanes_end;
    uint32_t lane_stride; /* Lanes are dealt out to the stations in turn. */
    struct bpsr_lanes *owner;
    void (*offered)(struct bpsr_lanes *owner, struct bpsr_id address, uint32_t source);
    void (*fenced)(struct bpsr_station *station);
    void (*slowed)(struct bpsr_station *station);
    void (*failed)(struct bpsr_station *station);
    void (*closed)(struct bpsr_station *station);

    struct bpsr_fault fault;
    uint32_t suspect;

    struct bpsr_credit credit, local_credit;
    struct bpsr_timer announcement;
    int64_t next_warning_ns;
    uint32_t lanes_linked;
    bool closing, emptied, said_slowed;
    uint32_t next_fence, fence, lanes_at_fence; /* The first is core 0's word to it. */
    struct bpsr_list records; /* Those handed over. Core 0's once it has closed. */
    struct bpsr_mail start, leave, drop, fence_mail, slowed_report, fault_report, closed_report;
};

/* Called on core 0, each at most once, and carried out by mail. Leaving says goodbye on every
 * lane; dropping doesn't, and may follow leaving to cut it short. Until one of them is called, a
 * lane that breaks keeps its partitions, so that they fail with the scheduler's verdict. */
void bpsr_station_start(struct bpsr_station *station);
void bpsr_station_leave(struct bpsr_station *station);
void bpsr_station_drop(struct bpsr_station *station);

/* Likewise, but it may be called again once fenced has run. */
void bpsr_station_fence(struct bpsr_station *station, enum bpsr_fence fence);

/* The rest are called on the station's core. */
void bpsr_station_recall(struct bpsr_station *station, const struct bpsr_op *op, bool with_homes);

/* For lanes. */
void bpsr_station_announce_soon(struct bpsr_station *station);
void bpsr_station_note_slowed(struct bpsr_station *station);
/* For FENCED and KEEP. */
void bpsr_station_act_on(struct bpsr_station *station, struct bpsr_lane *lane,
                         const struct bpsr_frame *frame, const void *body);
bool bpsr_station_pass_offer(struct bpsr_station *station, struct bpsr_id address, uint32_t source);
void bpsr_station_warn(struct bpsr_station *station, const struct bpsr_op *op, const char *text);
void bpsr_station_lane_closed(struct bpsr_station *station, const struct bpsr_lane *lane);

#endif
