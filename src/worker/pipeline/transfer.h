/* States each collective as transfers: tensors with contributors, receivers and a place. The
 * pipeline cuts those into slots, so nothing below this knows one collective from another.
 * On core 0. */
#ifndef BPSR_WORKER_TRANSFER_H
#define BPSR_WORKER_TRANSFER_H

#include "sched/placement.h"
#include "worker/objects/op.h"

enum bpsr_route {
    BPSR_ROUTE_PLACED,
    BPSR_ROUTE_DIRECT,     /* Placed, and with no local stage. */
    BPSR_ROUTE_EVERY_LANE, /* An empty slot on each. */
    BPSR_ROUTE_COPY,       /* From in to out, within this rank. */
    BPSR_ROUTE_RESIDUALS,  /* To or from the servers that keep them; offset is among them all. */
    /* One slot at one server core, so that all ranks hear the answers of empty ones in one order.
     * The second has only this machine's members, which must include its lowest rank unless the job
     * has no other machine. */
    BPSR_ROUTE_JOB_ORDER,
    BPSR_ROUTE_MACHINE_ORDER,
};

struct bpsr_transfer {
    enum bpsr_route route;
    uint32_t flags;             /* For its slots: BPSR_OPEN_PARTIAL or BPSR_OPEN_CARRIED. */
    struct bpsr_errand *errand; /* NULL: it is the operation's own. */
    struct bpsr_id id;
    bool has_home;
    uint32_t partner; /* The one other member, as a rank of the job; BPSR_NO_NODE: the group. */
    struct bpsr_leaning leaning;
    /* For the whole group: who contributes and who receives. */
    enum bpsr_shape {
        BPSR_ALL_TO_ALL,
        BPSR_ONE_TO_ALL,
        BPSR_ALL_TO_ONE,
    } shape;
    uint32_t pivot;    /* The one, as a rank of the job. */
    const uint8_t *in; /* NULL if this rank contributes nothing. */
    uint8_t *out;      /* NULL if it receives nothing. */
    uint64_t bytes;
    uint64_t
        offset; /* In the tensor or the block, if that is anchored: a whole number of records. */
    uint64_t block_count; /* The elements of a compressed block, which has records of its own. */
};

/* For data whose home is an empty slot of its own. */
static inline struct bpsr_transfer bpsr_transfer_without_home(struct bpsr_transfer transfer) {
    transfer.has_home = false;
    transfer.id = bpsr_id_with_number(transfer.id, UINT64_MAX);
    return transfer;
}

/* Calls take for each of a matched operation's transfers, until it returns false. Sets the
 * operation's balance first. */
bool bpsr_op_each_transfer(struct bpsr_op *op,
                           bool (*take)(struct bpsr_op *op, const struct bpsr_transfer *transfer));

#endif
