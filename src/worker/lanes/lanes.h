/* All of a worker's lanes: dials those of a placement, reports the outcome to the scheduler, and
 * deals them out to the cores when the job starts. On core 0. */
#ifndef BPSR_WORKER_LANES_H
#define BPSR_WORKER_LANES_H

#include "net/member.h"
#include "worker/lanes/station.h"
#include "worker/objects/locale.h"

/* bpsr-doctor's view of every dial over the network that was not cancelled. The first failure to
 * reach the scheduler ends the dials of all ranks, so a watched rank holds its own back until
 * theirs have had their time. */
struct bpsr_dial_watcher {
    void (*dialed)(struct bpsr_dial_watcher *watcher, const struct bpsr_roster *roster,
                   uint32_t node, const struct bpsr_endpoint *endpoint,
                   const struct bpsr_dial *dial);
};

struct bpsr_lanes {
    /* The owner sets these first. */
    struct bpsr_member *member;
    const struct bpsr_seating *seating;
    void (*offered)(struct bpsr_lanes *lanes, struct bpsr_id address, uint32_t source);
    void (*quiet)(struct bpsr_lanes *lanes); /* It may have stopped being busy, or at a fence. */
    void (*slowed)(struct bpsr_lanes *lanes);
    struct bpsr_dial_watcher *watcher; /* May be NULL. */

    /* These never change within an epoch, so every core may read them. */
    struct bpsr_plan plan;
    uint32_t local_lanes;  /* To each local server; 0 if the job has no local stage. */
    struct bpsr_lane *all; /* The plan's, then the local ones, seat by seat. */
    struct bpsr_station *stations;
    uint32_t station_count;
    int64_t round_trip_ns; /* The longest. */

    struct bpsr_credentials credentials;
    struct bpsr_attempt *attempt; /* The dials of the current epoch. */
    uint32_t attempts_alive, stations_open, stations_at_fence;
    struct bpsr_list records; /* bpsr_handed ones. The owner makes it empty first. */
    bool left, dropped;
    _Atomic int64_t progress_ns; /* Any core's: when a join last heard of the others' calls. */
};

static inline uint32_t bpsr_local_lane(const struct bpsr_lanes *lanes, uint32_t seat,
                                       uint32_t number) {
    return lanes->plan.lane_count + seat * lanes->local_lanes + number;
}

/* Abandons any earlier epoch's connections. False if the placement doesn't fit the roster. */
bool bpsr_lanes_dial(struct bpsr_lanes *lanes, const struct bpsr_roster *roster,
                     const struct bpsr_placement *placement, uint32_t epoch);

/* False if the epoch's lanes aren't all connected. */
bool bpsr_lanes_start(struct bpsr_lanes *lanes, uint32_t epoch, bool passes_records_on);

/* Sends it on every lane. It has been passed once stations_at_fence is 0. */
void bpsr_lanes_fence(struct bpsr_lanes *lanes, enum bpsr_fence fence);

/* Once they have closed after a hand-over: makes room for the next epoch's. */
void bpsr_lanes_clear(struct bpsr_lanes *lanes);

/* Closes whatever is open, with a goodbye or without. May be called again. */
void bpsr_lanes_close(struct bpsr_lanes *lanes, bool goodbye);
bool bpsr_lanes_busy(const struct bpsr_lanes *lanes);

/* After the reactor has stopped. */
void bpsr_lanes_destroy(struct bpsr_lanes *lanes);

#endif
