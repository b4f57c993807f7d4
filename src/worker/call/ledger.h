/* What a rank keeps for a name from call to call: a compressed gradient's state, which is
 * state.h's, or its count of updates to weights. A name's calls run in turn. On core 0. */
#ifndef BPSR_WORKER_LEDGER_H
#define BPSR_WORKER_LEDGER_H

#include "base/map.h"
#include "worker/objects/partition.h"

struct bpsr_account {
    struct bpsr_map_node by_key;
    struct bpsr_list ops; /* The first has its turn. */
    uint64_t count, era;  /* The era is 0 while there is no state. */
    uint8_t type;

    struct bpsr_list in_group;
    struct bpsr_compressor compressor;
    struct bpsr_pace pace;
    uint64_t draw_name, draw_shift; /* The second is added to a call's count. */
    uint64_t newest_era;            /* That a residual at a server can have. */
    uint64_t first_record, records; /* This rank's share of those residuals. */
    /* For a state that began with momentum, so that rank 0's part has all of a machine's. */
    bool has_one_carrier;
    float *residual, *velocity; /* Lent, range by range, to the cores that encode. */
    /* Whether this call and the last have encoded ranges that another rank usually carries. */
    bool has_strays, had_strays;

    /* Applied in this era and circle: this rank's, and at least everyone's. */
    uint64_t circle, updates, updates_of_all;
    struct bpsr_list barriers; /* Those that are open. */
};

struct bpsr_ledger {
    struct bpsr_map accounts;
    struct bpsr_list groups; /* Those that have had accounts. */
    int64_t used_bytes;
    uint64_t calls_on_state;
    uint32_t open_barriers; /* Updates that this rank has made, and another hasn't yet. */
};

void bpsr_ledger_init(struct bpsr_ledger *ledger);
void bpsr_ledger_destroy(struct bpsr_ledger *ledger);

/* Sets a matched operation's anchor and, if it has state, puts it in line at its account. False
 * without the memory. */
bool bpsr_ledger_enter(struct bpsr_op *op);

/* The rest are for an operation with an account. */

/* False while it must wait: for its name's earlier calls, or for ranks that are too far behind. */
bool bpsr_ledger_is_turn(struct bpsr_op *op);

/* Makes the state ready, or fails the operation. */
bool bpsr_ledger_prepare(struct bpsr_op *op);

/* It has ended. Wakes the next in line, or closes an account that holds nothing. */
void bpsr_ledger_leave(struct bpsr_op *op);

#endif
