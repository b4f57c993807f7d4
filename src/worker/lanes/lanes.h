/* All of a rank's lanes. Follows the scheduler's placements, takes each partition to the lane that
 * its virtual lane is mapped to, and moves it when that changes. On core 0. */
#ifndef BPSR_WORKER_LANES_H
#define BPSR_WORKER_LANES_H

#include "server/server.h"
#include "worker/lanes/station.h"

/* bpsr-doctor's view of every dial over the network that was not cancelled. The first failure to
 * reach the scheduler ends the dials of all ranks, so a watched rank holds its own back until
 * theirs have had their time. */
struct bpsr_dial_watcher {
    void (*dialed)(struct bpsr_dial_watcher *watcher, const struct bpsr_roster *roster,
                   uint32_t node, const struct bpsr_endpoint *endpoint,
                   const struct bpsr_dial *dial);
};

struct bpsr_lanes_handler {
    /* source has submitted a send to address; call is the low half of its count. */
    void (*offered)(struct bpsr_lanes *lanes, struct bpsr_id address, uint32_t source,
                    uint32_t call);
    /* A home lacks this rank, which has joined. True if the rank will never come. */
    bool (*wanted)(struct bpsr_lanes *lanes, struct bpsr_id operation, uint32_t circle);
    void (*quiet)(struct bpsr_lanes *lanes); /* It may have stopped being busy, or carrying. */
};

struct bpsr_lanes {
    /* The owner sets these first. */
    struct bpsr_context *context;
    struct bpsr_server *relay;
    const struct bpsr_lanes_handler *handler;
    struct bpsr_dial_watcher *watcher; /* May be NULL. */
    int *board;                        /* See bpsr_connection. */

    enum {
        BPSR_LANES_DIALLING,
        BPSR_LANES_OPEN,
        BPSR_LANES_FOLLOWING, /* The rank has left, but still does its part in remappings. */
        BPSR_LANES_LEAVING,
        BPSR_LANES_DROPPED,
    } state;
    uint32_t epoch;
    uint32_t ready_epoch, linked_epoch; /* The last that the scheduler has been told of. */
    struct bpsr_plan plan;
    struct bpsr_plan last_plan; /* Until the servers' state has followed the change. */
    struct bpsr_lane **planned; /* By the plan's index. */
    struct bpsr_map by_number;
    struct bpsr_list all;
    struct bpsr_list parked; /* Partitions that wait for an epoch, or for it to settle. */
    uint64_t misplaced;      /* Those that are at another lane than the plan's. */
    uint32_t unlinked, dials_running;
    struct bpsr_station *stations; /* By core. */
    uint32_t station_count, stations_open;
    struct bpsr_credentials credentials;
    struct bpsr_uplink_watcher uplink_watcher;

    bool has_weights;  /* It has made a call on some. */
    bool is_repeating; /* It can't tell which state has moved, until the epoch settles. */
    struct bpsr_recovery {
        bool has_lost;     /* A server, since the last placement that restores weights. */
        bool is_restoring; /* That hasn't settled. */
        uint32_t first_lane, lane_count; /* The server's whose results are being gathered. */
        uint32_t cuts_running;
    } recovery;

    struct bpsr_courier {
        bool is_busy;
        bool restores; /* It carries this rank's contributions, and not servers' records. */
        uint32_t epoch;
        uint32_t index,
            step;        /* Of the plan's lane or the station that it is at, and to the next. */
        uint32_t sector; /* That station's next. */
        const struct bpsr_lane *awaited;
        struct bpsr_letter *records;
        uint32_t delivered_bytes;
        struct bpsr_lane_stock *stocks;
        uint32_t stock_count;
    } courier;

    struct bpsr_meter {
        bool is_wanted, is_bulk;
        int64_t away_bytes;
        uint32_t epoch; /* In which the lanes' counts began. */
        struct bpsr_timer report;
    } meter;
};

void bpsr_lanes_init(struct bpsr_lanes *lanes);

/* Dials the lanes that are new, drops those that have gone, and moves partitions. False if it is
 * out of turn. */
bool bpsr_lanes_place(struct bpsr_lanes *lanes, const struct bpsr_placement *placement,
                      uint32_t epoch);

/* For START and SETTLED. False if that is out of turn. */
bool bpsr_lanes_settle(struct bpsr_lanes *lanes);

/* Makes the partition's visit, and then calls its ended: never inside this call. */
void bpsr_lanes_send(struct bpsr_lanes *lanes, struct bpsr_partition *partition);

/* Has one that was sent come back soon. Harmless if it is on its way already. */
void bpsr_lanes_recall(struct bpsr_lanes *lanes, struct bpsr_partition *partition);

/* Likewise, but it comes back with its answer if its server has given that already. */
void bpsr_lanes_withdraw(struct bpsr_lanes *lanes, struct bpsr_partition *partition);

/* Sends JOINED or JOIN_ENDED to every server. */
void bpsr_lanes_notify(struct bpsr_lanes *lanes, const struct bpsr_frame *notice);

/* As for a station, in this order. Each may be called again. */
void bpsr_lanes_withdraw_all(struct bpsr_lanes *lanes);
void bpsr_lanes_leave(struct bpsr_lanes *lanes);
void bpsr_lanes_drop(struct bpsr_lanes *lanes, const struct bpsr_fault *verdict);

/* LOST, RESULT or FLUSHED. False if that is malformed or out of turn. */
bool bpsr_recovery_frame(struct bpsr_lanes *lanes, const struct bpsr_frame *frame,
                         struct bpsr_codec *body);

/* The scheduler has gone, or another has come: says again which lanes are of no use. */
void bpsr_recovery_repeat(struct bpsr_lanes *lanes);

bool bpsr_recovery_has_trouble(const struct bpsr_lanes *lanes);

/* Whether it may be the only one to have some result of a lane that broke. */
bool bpsr_recovery_is_needed(const struct bpsr_lanes *lanes);

static inline bool bpsr_lanes_lack_weights(const struct bpsr_lanes *lanes) {
    return lanes->recovery.has_lost || lanes->recovery.is_restoring;
}

static inline bool bpsr_lanes_follow(const struct bpsr_lanes *lanes) {
    return lanes->state == BPSR_LANES_OPEN || lanes->state == BPSR_LANES_FOLLOWING;
}

static inline bool bpsr_lanes_are_moving(const struct bpsr_lanes *lanes) {
    return lanes->state == BPSR_LANES_OPEN &&
           (lanes->last_plan.lanes != NULL || !bpsr_list_empty(&lanes->parked));
}

static inline bool bpsr_lanes_are_busy(const struct bpsr_lanes *lanes) {
    return lanes->dials_running > 0 || lanes->stations_open > 0 || lanes->recovery.cuts_running > 0;
}

/* After the reactor has stopped. */
void bpsr_lanes_destroy(struct bpsr_lanes *lanes);

/* ---- Within this folder ---- */

/* Local lanes are numbered rank by rank, from here. */
#define BPSR_FIRST_LOCAL_LANE 0x80000000U

struct bpsr_lane *bpsr_lanes_find(const struct bpsr_lanes *lanes, uint32_t number);

/* Sends frame to the lane's station; see bpsr_letter_new. Without the memory, the job fails. */
void bpsr_lanes_post(struct bpsr_lanes *lanes, const struct bpsr_lane *lane,
                     struct bpsr_frame frame, const void *body);

/* Sends READY, if that is due. */
void bpsr_lanes_say_if_ready(struct bpsr_lanes *lanes);

/* recovery.c: the lane's link has broken, or its dial has failed. Takes the results out of the
 * list, which may be NULL. */
void bpsr_recovery_note_trouble(struct bpsr_lanes *lanes, struct bpsr_lane *lane,
                                const struct bpsr_fault *fault, struct bpsr_list *results);
void bpsr_recovery_note_cut(struct bpsr_uplink_watcher *watcher);
void bpsr_recovery_evacuate(struct bpsr_lanes *lanes, uint32_t number);
void bpsr_recovery_forget(struct bpsr_lane *lane);

/* dialler.c: makes the lanes those of the plan, and of the machine. False without the memory. */
bool bpsr_dialler_follow(struct bpsr_lanes *lanes, const struct bpsr_placement *placement);
void bpsr_dialler_stop(struct bpsr_lanes *lanes);
void bpsr_dialler_give_up(struct bpsr_lanes *lanes, struct bpsr_lane *lane);

/* courier.c: for HAND_OVER or RESTORE, and for RECORDS, whose letter it takes over. False if that
 * is malformed or out of turn. */
bool bpsr_courier_start(struct bpsr_lanes *lanes, const struct bpsr_frame *frame);
bool bpsr_courier_take(struct bpsr_lanes *lanes, struct bpsr_letter *letter);
void bpsr_courier_note_loss(struct bpsr_lanes *lanes);
void bpsr_courier_stop(struct bpsr_courier *courier);

/* meter.c: a partition goes to its lane, or has come back from it. */
void bpsr_meter_depart(struct bpsr_lanes *lanes, struct bpsr_partition *partition);
void bpsr_meter_return(struct bpsr_lanes *lanes, const struct bpsr_partition *partition);

#endif
