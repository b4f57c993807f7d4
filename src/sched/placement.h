/* Where bytes are summed. Every rank cuts a tensor in the same way, whatever the servers, and gives
 * each partition a virtual lane. The placement maps those to lanes. Pure; any thread. */
#ifndef BPSR_SCHED_PLACEMENT_H
#define BPSR_SCHED_PLACEMENT_H

#include "net/control.h"

enum {
    BPSR_UNSPLIT_BYTES = 64 * 1024,
    BPSR_PIECE_BYTES = 8 * 1024,
    BPSR_DEFAULT_PARTITION_BYTES = 1024 * 1024,
    BPSR_WHOLE_SHARE = 100, /* That of a server whose link is as fast as a worker's. */
};

/* The weights that keep every link equally busy, for so many worker machines and for bpsr-servers
 * whose shares add up to spare_share. A machine's is 0 once they are as fast as all the machines.
 */
double bpsr_server_weight(uint32_t machines, double spare_share, double share);
double bpsr_machine_weight(uint32_t machines, double spare_share);

/* A machine that should sum none of a tensor, or all of it, if the placement allows that. */
struct bpsr_leaning {
    enum {
        BPSR_LEAN_NOWHERE,
        BPSR_LEAN_AWAY,
        BPSR_LEAN_ONTO,
        BPSR_LEAN_ONTO_NODE,
    } way;
    uint32_t target;
};

struct bpsr_virtual_lane {
    uint32_t position;
    struct bpsr_leaning leaning;
};

/* A placement, lane by lane. Each has an arc of the positions, as long as its weight. */
struct bpsr_plan {
    uint32_t lane_count;
    struct bpsr_planned_lane {
        uint32_t number;
        uint32_t share, core; /* Its index in the placement, and among that server's lanes. */
        uint32_t node, machine;
        struct bpsr_arc arc;
    } * lanes;
};

/* False without the memory. Destroying a zeroed or a failed plan is harmless. */
bool bpsr_plan_init(struct bpsr_plan *plan, const struct bpsr_placement *placement);
void bpsr_plan_destroy(struct bpsr_plan *plan);

/* An index of the plan's lanes. */
uint32_t bpsr_plan_find(const struct bpsr_plan *plan, struct bpsr_virtual_lane lane);

/* BYTEPS_PARTITION_BYTES, which may be BPSR_UNSET, rounded up. */
uint32_t bpsr_partition_bytes_for(int32_t setting);

/* A tensor as equal partitions, whose positions are evenly spaced. Neighbours lie far apart, so
 * that any long range keeps all lanes busy. */
struct bpsr_cut {
    uint64_t unit; /* The bytes, or the records, of each but the last. */
    uint64_t count, stride;
    uint32_t first_position;
};

/* For a tensor that moves together with others, of total_bytes in all. */
struct bpsr_cut bpsr_cut_bytes(struct bpsr_id id, uint64_t bytes, uint64_t total_bytes,
                               uint32_t machines, uint32_t partition_bytes);

/* For one that is anchored. It depends on nothing that a job may have otherwise after a restart. */
struct bpsr_cut bpsr_cut_records(const struct bpsr_anchor *anchor);

uint32_t bpsr_cut_position(const struct bpsr_cut *cut, uint64_t partition);

#endif
