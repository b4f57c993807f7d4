/* Where bytes are summed. The scheduler weighs the servers; every worker then cuts each tensor
 * the same way from the weights and the operation's identity alone. Pure; any thread. */
#ifndef BPSR_SCHED_PLACEMENT_H
#define BPSR_SCHED_PLACEMENT_H

#include "net/control.h"

enum {
    BPSR_UNSPLIT_BYTES = 64 * 1024,
    BPSR_DEFAULT_PARTITION_BYTES = 1024 * 1024,
    BPSR_WHOLE_SHARE = 100, /* That of a server whose link is as fast as a worker's. */
};

/* The weights that keep every link equally busy, for so many worker machines and for bpsr-servers
 * whose shares add up to spare_share. A machine's is 0 once they are as fast as all the machines.
 */
uint32_t bpsr_server_weight(uint32_t machines, uint32_t spare_share, uint32_t share);
uint32_t bpsr_machine_weight(uint32_t machines, uint32_t spare_share);

/* Makes pieces proportional to weights, so that windows of equally many keep lanes in step. */
void bpsr_placement_size_pieces(struct bpsr_placement *placement);

/* A placement, lane by lane. */
struct bpsr_plan {
    uint32_t partition_bytes;
    uint32_t lane_count;
    struct bpsr_planned_lane {
        uint32_t share;  /* Its index in the placement. */
        uint32_t number; /* Among that server's lanes. */
        uint32_t node, machine;
        uint32_t piece_bytes;
        uint64_t weight;
    } * lanes;
    uint64_t total_weight;
};

/* False without the memory. Destroying a zeroed or a failed plan is harmless. */
bool bpsr_plan_init(struct bpsr_plan *plan, const struct bpsr_placement *placement);
void bpsr_plan_destroy(struct bpsr_plan *plan);

/* One partition of a tensor. */
struct bpsr_cut {
    uint32_t lane;
    uint32_t ordinal; /* Among the tensor's partitions on that lane. */
    bool is_home;     /* The first on the home lane, which always has one, if only an empty one. */
    uint64_t offset;
    uint32_t bytes;
};

/* A machine that should sum none of a tensor, or all of it, if the placement allows that. */
struct bpsr_leaning {
    enum {
        BPSR_LEAN_NOWHERE,
        BPSR_LEAN_AWAY,
        BPSR_LEAN_ONTO,
    } way;
    uint32_t machine;
};

struct bpsr_cutter {
    const struct bpsr_plan *plan;
    struct bpsr_leaning leaning;
    uint64_t bytes, dither, total_weight, weight_so_far;
    uint32_t home; /* UINT32_MAX if there is none. */
    uint32_t lane, ordinal;
    uint64_t offset, lane_end;
};

/* Of an operation's tensors, exactly one has the home. */
void bpsr_cutter_start(struct bpsr_cutter *cutter, const struct bpsr_plan *plan, struct bpsr_id id,
                       uint64_t bytes, struct bpsr_leaning leaning, bool has_home);

/* False after the last. */
bool bpsr_cutter_next(struct bpsr_cutter *cutter, struct bpsr_cut *cut);

/* Anchored tensors go by spans of about 1 MiB, which depend on nothing but the size of a record. */
uint64_t bpsr_span_records(const struct bpsr_anchor *anchor);

/* The lane of the anchor's record. *end gets the first record after it that may have another. */
uint32_t bpsr_plan_find_record(const struct bpsr_plan *plan, const struct bpsr_anchor *anchor,
                               uint64_t *end);

#endif
