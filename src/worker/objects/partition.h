/* A range of a tensor on its way through the pipeline. It is a message: it belongs to the core of
 * its current stage, and goes back to core 0, whose pool it came from, after each. */
#ifndef BPSR_WORKER_PARTITION_H
#define BPSR_WORKER_PARTITION_H

#include "base/heap.h"
#include "base/list.h"
#include "base/map.h"
#include "sched/placement.h"
#include "worker/objects/op.h"

enum bpsr_stage {
    BPSR_STAGE_COPY,           /* From in to out, within this rank. */
    BPSR_STAGE_WITHIN_MACHINE, /* A slot whose members are all here. */
    BPSR_STAGE_LOCAL_SUM,      /* From this machine's members to their carrier. */
    BPSR_STAGE_ENCODE,
    BPSR_STAGE_PUSH_PULL,
    BPSR_STAGE_DECODE,
    BPSR_STAGE_LOCAL_SPREAD, /* From the carrier to the others. */
    BPSR_STAGE_DONE,
};

static inline bool bpsr_stage_has_slot(enum bpsr_stage stage) {
    return stage != BPSR_STAGE_COPY && stage != BPSR_STAGE_ENCODE && stage != BPSR_STAGE_DECODE;
}

/* What one stage does in one slot. */
struct bpsr_visit {
    uint32_t lane;
    struct bpsr_id slot;
    const uint8_t *in; /* NULL if this rank contributes nothing. */
    uint8_t *out;      /* NULL if it receives nothing. */
    uint32_t bytes, piece_bytes;
    uint32_t flags; /* BPSR_OPEN_PARTIAL, BPSR_OPEN_CARRIED or BPSR_OPEN_ANCHORED. */
    uint64_t circle;
    uint16_t member_count, pair[2];
    const uint16_t *members; /* As that server numbers them. */
};

struct bpsr_partition {
    struct bpsr_mail mail;
    struct bpsr_op *op;
    struct bpsr_errand *errand; /* Its transfer's, as are flags. */
    uint32_t flags;
    struct bpsr_cut cut;
    struct bpsr_id id;
    const uint8_t *in; /* Its first byte; NULL if this rank contributes nothing. */
    uint8_t *out;      /* NULL if it receives nothing. */
    uint32_t partner;  /* The slot's one other member, or BPSR_NO_NODE for the whole group. */
    uint64_t sequence; /* Breaks ties of priority. */
    enum bpsr_stage stage;
    struct bpsr_visit visit;
    struct bpsr_core *core;

    /* One member, the carrier, pushes and pulls for its whole machine. */
    struct {
        bool sums, spreads, is_carrier, needs_scratch;
        uint32_t lane;
        uint8_t *scratch; /* For the sum, where the output can't hold it. From core 0's pool. */
    } local;
    bool bypassed; /* There was no local sum after all. */

    /* For an anchored operation. */
    struct {
        uint64_t first;
        uint64_t block_count; /* If they are of one rank's block, its elements; else 0. */
        uint32_t coded_bytes; /* 0 unless they are compressed. */
        uint8_t *coded;       /* From core 0's pool. */
        bool are_present;
    } records;

    int status;           /* Once set, the remaining stages are skipped. */
    uint32_t last_opener; /* As the server saw it. */
    struct bpsr_agreement agreement;
    struct bpsr_failure *failure; /* The server's, if it gave one. From malloc. */

    /* For the journal. */
    uint32_t number; /* Among the operation's that aren't empty. */
    int64_t begun_ns, first_push_ns, last_push_ns;

    /* The lane's. */
    struct bpsr_map_node by_slot;
    struct bpsr_heap_node queued;
    struct bpsr_list in_lane, unopened;
    uint32_t piece_count, pushed, asked, answered;
    uint32_t borrowers; /* Sends and receives that are using the caller's buffers. */
    bool opened, over;
};

/* As BytePS calls it. */
static inline const char *bpsr_stage_name(enum bpsr_stage stage) {
    static const char *const names[BPSR_STAGE_DONE] = {
        [BPSR_STAGE_COPY] = "COPY",
        [BPSR_STAGE_WITHIN_MACHINE] = "REDUCE",
        [BPSR_STAGE_LOCAL_SUM] = "REDUCE",
        [BPSR_STAGE_PUSH_PULL] = "PULL",
        [BPSR_STAGE_ENCODE] = "COMPRESS",
        [BPSR_STAGE_DECODE] = "DECOMPRESS",
        [BPSR_STAGE_LOCAL_SPREAD] = "BROADCAST",
    };
    return names[stage];
}

/* Its stage is over: mails it to core 0, which sends it on to the next. */
void bpsr_partition_advance(struct bpsr_partition *partition);

#endif
