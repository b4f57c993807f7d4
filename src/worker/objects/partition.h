/* A range of a tensor on its way. It is a message: it belongs to the core of its current stage, and
 * goes back to core 0, whose pool it came from, after each. */
#ifndef BPSR_WORKER_PARTITION_H
#define BPSR_WORKER_PARTITION_H

#include "worker/objects/op.h"

/* Only compressed partitions have more than one. */
enum bpsr_stage {
    BPSR_STAGE_COPY,           /* From in to out, within this rank. */
    BPSR_STAGE_WITHIN_MACHINE, /* A slot whose members are all here. */
    BPSR_STAGE_LOCAL_SUM,      /* From this machine's members to the one that encodes for them. */
    BPSR_STAGE_PUSH_PULL,      /* A slot on its virtual lane. */
    BPSR_STAGE_LOCAL_SPREAD,   /* From that member to the others. */
    BPSR_STAGE_DONE,
};

/* As BytePS calls it. */
static inline const char *bpsr_stage_name(enum bpsr_stage stage) {
    static const char *const names[BPSR_STAGE_DONE] = {"COPY", "REDUCE", "REDUCE", "PULL",
                                                       "BROADCAST"};
    return names[stage];
}

/* A status of a partition's visit: it goes on at another lane. */
#define BPSR_MOVED 1

/* What one stage does in one slot. */
struct bpsr_visit {
    const uint8_t *in;
    uint8_t *out;
    uint32_t bytes, piece_bytes;
    uint16_t flags; /* Of its OPEN. */
    uint16_t summands, excused;
    bool is_vote; /* As a transfer's. */
    struct bpsr_place place;
    struct bpsr_place machine; /* If it has parts, the relay merges this machine's members. */
};

struct bpsr_partition {
    struct bpsr_mail mail;
    struct bpsr_op *op;
    struct bpsr_errand *errand;                      /* NULL: it is the operation's own. */
    void (*ended)(struct bpsr_partition *partition); /* On core 0, after each stage. */
    struct bpsr_core *core;

    enum bpsr_stage stage;
    struct bpsr_id id;
    const uint8_t *in; /* Its first byte; NULL if this rank contributes nothing. */
    uint8_t *out;      /* NULL if it receives nothing. */
    uint32_t bytes;
    uint32_t partner;  /* The slot's one other member, or BPSR_NO_NODE for the whole group. */
    uint64_t sequence; /* Breaks ties of priority. */
    struct bpsr_virtual_lane virtual_lane;
    uint32_t local_lane; /* For the stages within the machine. */
    /* No slot of it may run at a new lane until every rank has done with the old one. */
    bool awaits_settling;
    bool is_metered;
    struct bpsr_visit visit;

    /* For an anchored operation. */
    struct {
        uint64_t first;
        uint64_t block_count; /* If they are of one rank's block, its elements; else 0. */
        /* For compressed ones. Its lane encodes them just before the first push, and decodes them
         * at the end. False without the memory. */
        bool (*code)(struct bpsr_partition *partition, bool decodes);
        uint32_t stream;
        bool is_carried, is_carrier;
        uint8_t *coded, *scratch; /* From malloc. The second is for a sum that out can't hold. */
        int64_t times_ns[2][2];   /* Of the encoding and the decoding, if it is traced. */
    } records;

    int status;
    void *reply; /* A bpsr_failure, or the body of AGREED. From malloc. */

    /* Core 0's at all times. */
    struct bpsr_list in_op, in_lanes;
    struct bpsr_lane *lane; /* NULL unless it is at one. */
    bool is_misplaced;
    bool is_handed_on; /* For the journal: another rank's relay merges it, and pushes the sum. */
    uint32_t number;   /* For the journal: among the operation's that aren't empty. */
    int64_t begun_ns;

    /* The lane's. */
    struct bpsr_map_node by_slot; /* Core 0 sets the identity. */
    struct bpsr_heap_node queued;
    struct bpsr_list in_station, unopened;
    uint32_t first_piece, epoch; /* Where it goes on after a move, and from when. */
    uint32_t opened_after;       /* The last result that its lane had by then. */
    uint32_t piece_count, pushed, asked, answered;
    uint32_t borrowers; /* The lane itself, and sends and receives that use the buffers. */
    bool is_moving;     /* What it pushed now would be thrown away. */
    int64_t first_push_ns, last_push_ns;
};

static inline bool bpsr_partition_is_home(const struct bpsr_partition *partition) {
    return partition->visit.flags & BPSR_OPEN_HOME;
}

static inline bool bpsr_partition_is_small_call(const struct bpsr_partition *partition) {
    return bpsr_partition_is_home(partition) && partition->op->bytes <= BPSR_UNSPLIT_BYTES;
}

#endif
