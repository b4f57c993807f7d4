/* States each collective as transfers: tensors with contributors, receivers and a place. Those
 * are cut into slots, so nothing below this knows one collective from another.
 * On core 0. */
#ifndef BPSR_WORKER_TRANSFER_H
#define BPSR_WORKER_TRANSFER_H

#include "worker/objects/exchange.h"
#include "worker/objects/partition.h"

enum {
    /* Up to this, a second slot would cost more than the bytes that it keeps off the network. */
    BPSR_LARGEST_UNMERGED_BYTES = 4096
};

enum bpsr_route {
    BPSR_ROUTE_PLACED,
    BPSR_ROUTE_FOR_MACHINE, /* Placed, and this rank acts for all members on its machine. */
    BPSR_ROUTE_HOME,
    BPSR_ROUTE_COPY,      /* From in to out, within this rank. */
    BPSR_ROUTE_RESIDUALS, /* To or from the servers that keep them; offset is among them all. */
    /* One slot at one server core, so that all ranks hear the answers of empty ones in one order.
     * The second has only this machine's members, which must include its lowest rank unless the job
     * has no other machine. */
    BPSR_ROUTE_JOB_ORDER,
    BPSR_ROUTE_MACHINE_ORDER,
};

struct bpsr_transfer {
    enum bpsr_route route;
    struct bpsr_id id;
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
    bool is_vote; /* In one slot: each byte is the greatest of the members', whatever the call. */
    uint64_t
        offset; /* In the tensor or the block, if that is anchored: a whole number of records. */
    uint64_t block_count; /* The elements of a compressed block, which has records of its own. */
};

/* False for an operation that meets no other rank's. A home carries the tensor if that is small,
 * and there are then no other transfers. Sets the operation's balance. */
bool bpsr_op_find_home(struct bpsr_op *op, struct bpsr_transfer *home);

/* Calls take for each transfer of a matched operation's data, until it returns false. */
bool bpsr_op_each_transfer(struct bpsr_op *op,
                           bool (*take)(struct bpsr_op *op, const struct bpsr_transfer *transfer));

#endif
