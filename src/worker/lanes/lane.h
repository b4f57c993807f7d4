/* A rank's way to one core of one server, by a link of its own or through a relay. It pushes
 * partitions, piece by piece and in order of priority, and receives their results straight into the
 * caller's memory. On its station's core, unless noted. */
#ifndef BPSR_WORKER_LANE_H
#define BPSR_WORKER_LANE_H

#include "net/uplinks.h"
#include "worker/lanes/credit.h"
#include "worker/objects/partition.h"

struct bpsr_lane {
    /* Fixed. */
    struct bpsr_map_node by_number;
    struct bpsr_station *station;
    uint32_t number, node;
    uint32_t link; /* The number of the station's that it uses. */
    enum {
        BPSR_LANE_DIRECT,
        BPSR_LANE_RELAYED,
        BPSR_LANE_AT_RELAY, /* The server is its own relay, so only sums are passed on. */
        BPSR_LANE_LOCAL,    /* To a rank of this machine. No placement has it. */
    } way;
    _Atomic uint32_t weight; /* Its arc's length, in 256s. Core 0 sets it. */

    /* Core 0's. */
    struct bpsr_list in_lanes;
    struct bpsr_list partitions;
    struct bpsr_uplinks *dialled_into; /* NULL unless this rank has the link to the server. */
    struct bpsr_lane_dial *dial;
    uint32_t epoch; /* The last that listed it. */
    bool is_linked, had_weight;
    bool is_lost;                       /* The scheduler has said so. */
    bool is_forgotten;                  /* By the job, after this rank had stopped following it. */
    struct bpsr_lane_trouble *trouble;  /* NULL unless its link has broken, or its dial failed. */
    struct bpsr_list results, salvaged; /* After that: this machine's, and all machines'. */
    struct bpsr_lane_meter {
        _Atomic uint64_t bytes; /* Its station adds to it. */
        int64_t busy_ns, since_ns;
    } meter;
    struct bpsr_mail farewell;

    struct bpsr_heap queued; /* Partitions with pieces still to push. */
    struct bpsr_task pump;
    int64_t eager_bytes, asked_bytes; /* Unanswered: pushed by choice, and on request. */
    int32_t asked_priority;
    uint32_t last_result;
    uint32_t visits, busy_weight; /* The second is its part of the station's. */
};

/* Makes the partition's visit, and gives it back once that is over and its buffers are free. */
void bpsr_lane_add(struct bpsr_partition *partition);

/* Tells the server of a partition that is still waiting for credit. */
void bpsr_lane_announce(struct bpsr_partition *partition);

/* Ends its visit with BPSR_ERR_CANCELLED. The server hears of that if withdraws is set. */
void bpsr_lane_cancel(struct bpsr_partition *partition, bool withdraws);

/* Has the server end its visit with BPSR_MOVED, unless it is over before. */
void bpsr_lane_move(struct bpsr_partition *partition, uint32_t epoch);

/* For a lane that is lost. The first takes a SALVAGED, and is false if that is malformed. The
 * second follows the last of those, and ends the visit with BPSR_MOVED. */
bool bpsr_lane_salvage(struct bpsr_partition *partition, const struct bpsr_frame *frame,
                       const void *body);
void bpsr_lane_evacuate(struct bpsr_partition *partition);

/* Sends a frame to the server. */
void bpsr_lane_send(const struct bpsr_lane *lane, struct bpsr_frame frame, const void *body);

/* For the station's links. The first may lend the place of an answer until the second. The last
 * copies one that lies elsewhere, and is false if the frame is malformed or out of turn. */
void *bpsr_lane_place(struct bpsr_partition *partition, const struct bpsr_frame *frame);
void bpsr_lane_returned(struct bpsr_partition *partition);
bool bpsr_lane_act_on(struct bpsr_partition *partition, const struct bpsr_frame *frame,
                      const void *body);

#endif
