/* One core's part of a rank's lanes: their links, their credit, and the partitions at them. */
#ifndef BPSR_WORKER_STATION_H
#define BPSR_WORKER_STATION_H

#include "worker/lanes/lane.h"

#define BPSR_WHOLE_WEIGHT (1 << 24) /* BPSR_POSITIONS, in 256s. */

/* A frame on its way between a station and core 0. From malloc. */
struct bpsr_letter {
    struct bpsr_mail mail;
    struct bpsr_station *station;
    uint32_t link; /* That it came by, or is to go by. */
    struct bpsr_frame frame;
    uint8_t body[];
};

/* They run on core 0. */
struct bpsr_station_handler {
    void (*returned)(struct bpsr_mail *partition);
    void (*heard)(
        struct bpsr_mail *letter); /* OFFER, WANTED or RECORDS. It takes the letter over. */
    void (*closed)(struct bpsr_mail *closing);
};

struct bpsr_station {
    /* The owner sets these first. */
    const struct bpsr_context *context;
    const struct bpsr_station_handler *handler;
    struct bpsr_lanes *owner;
    int64_t local_window_bytes;
    _Atomic uint32_t weight; /* Of all its lanes. Core 0 sets it. */

    struct bpsr_uplinks uplinks;
    struct bpsr_map by_slot;
    struct bpsr_list partitions;
    struct bpsr_list unopened; /* Those that their server hasn't heard of. */
    struct bpsr_credit credit, local_credit;
    uint32_t busy_weight; /* Of the lanes that have partitions. */
    /* Its lanes' longest, so that their windows keep them in step. Core 0 may read it. */
    _Atomic int64_t round_trip_ns;
    struct bpsr_timer announcement;
    int64_t next_warning_ns;
    bool is_closed;
    struct bpsr_mail leave, drop, closing;
};

/* These are called on core 0, and all but the first and the last act by mail. */
void bpsr_station_init(struct bpsr_station *station, struct bpsr_core *core);

/* CANCEL and MOVE act on the partition that has the frame's slot, if it is still there. Any other
 * is sent by the letter's link. NULL without the memory; otherwise post it. */
struct bpsr_letter *bpsr_letter_new(struct bpsr_station *station, uint32_t link,
                                    const struct bpsr_frame *frame, const void *body);
void bpsr_letter_post(struct bpsr_letter *letter);

/* Frees a lane that has no partitions. */
void bpsr_station_free_lane(struct bpsr_lane *lane);

/* Each at most once. Leaving withdraws from all slots and says goodbye; dropping doesn't, and may
 * follow to cut that short. Until then a link that breaks keeps its partitions, so that they fail
 * with the scheduler's verdict. */
void bpsr_station_leave(struct bpsr_station *station);
void bpsr_station_drop(struct bpsr_station *station);

/* After the reactor has stopped. */
void bpsr_station_destroy(struct bpsr_station *station);

/* For lanes, on the station's core. */
void bpsr_station_announce_soon(struct bpsr_station *station);
void bpsr_station_warn(struct bpsr_station *station, const struct bpsr_op *op, const char *text);

#endif
