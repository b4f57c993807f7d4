/* One core's part of a rank's lanes: their links, their credit, and the partitions at them. */
#ifndef BPSR_WORKER_STATION_H
#define BPSR_WORKER_STATION_H

#include "server/store.h"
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
    /* OFFER, WANTED, RECORDS or EVACUATE. It takes the letter over. */
    void (*heard)(struct bpsr_mail *letter);
    void (*failed)(struct bpsr_mail *failure); /* At most once: see fault. */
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
    struct bpsr_store contributions; /* To weights, once they have been answered. */
    bool is_closed;
    const struct bpsr_fault *fault;
    const struct bpsr_fault *verdict;
    struct bpsr_mail withdraw, leave, drop, closing, failure;
};

/* These are called on core 0, and all but the first and the last act by mail. */
void bpsr_station_init(struct bpsr_station *station, struct bpsr_core *core);

/* CANCEL, MOVE and EVACUATE act on the partition that has the frame's slot, if it is still there.
 * RESTORE asks for RECORDS of contributions, from the sector in its index; the reply's index is the
 * next. Any other is sent by the letter's link. NULL without the memory; otherwise post it. */
struct bpsr_letter *bpsr_letter_new(struct bpsr_station *station, uint32_t link,
                                    const struct bpsr_frame *frame, const void *body);
void bpsr_letter_post(struct bpsr_letter *letter);

/* Frees a lane that has no partitions. */
void bpsr_station_free_lane(struct bpsr_lane *lane);

/* Each at most once. Withdrawing ends all visits, and tells the servers that this rank has gone.
 * Leaving follows that, and says goodbye. Dropping does neither, and may follow to cut that short;
 * it passes verdict on unless that is NULL. Until then a link that breaks keeps its partitions. */
void bpsr_station_withdraw(struct bpsr_station *station);
void bpsr_station_leave(struct bpsr_station *station);
void bpsr_station_drop(struct bpsr_station *station, const struct bpsr_fault *verdict);

/* After the reactor has stopped. */
void bpsr_station_destroy(struct bpsr_station *station);

/* For lanes, on the station's core. */
void bpsr_station_announce_soon(struct bpsr_station *station);
void bpsr_station_warn(struct bpsr_station *station, const struct bpsr_op *op, const char *text);

#endif
