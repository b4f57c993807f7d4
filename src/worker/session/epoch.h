/* A rank's part in starting each placement epoch, and in ending it while the job runs. On core 0.
 *
 * The rank begins no more operations and says so on every lane. Homes then bounce those that some
 * member hasn't begun, and the rest finish. Servers hand their records over to the ranks, all lanes
 * close, and the next epoch's are dialled. The records go to their new servers, and the operations
 * that were bounced or held begin. */
#ifndef BPSR_WORKER_EPOCH_H
#define BPSR_WORKER_EPOCH_H

#include "worker/objects/op.h"

struct bpsr_epoch {
    enum {
        BPSR_EPOCH_BETWEEN,
        BPSR_EPOCH_RESUMING,
        BPSR_EPOCH_STEADY,
        BPSR_EPOCH_MEASURING, /* In its place: only the scheduler's probes run. */
        BPSR_EPOCH_PROPOSED,
        BPSR_EPOCH_STOPPING,
        BPSR_EPOCH_DRAINING,
        BPSR_EPOCH_HANDING_OVER,
        BPSR_EPOCH_CLOSING,
    } state;
    uint32_t number;
    bool serves;      /* This rank's server has a share. */
    bool must_leave;  /* It shuts down once the change is over. */
    bool said_slowed; /* In this epoch. */
    uint32_t placed_servers, placed_embedded_servers;

    /* Any thread's. They describe the last epoch that operations ran in. */
    _Atomic uint32_t count, servers, embedded_servers, partition_bytes;
};

/* PLACEMENT, START, PROPOSE, WITHDRAW, PAUSE, SERVE or MEASURE. False if it is malformed or out of
 * turn. */
bool bpsr_epoch_frame(bpsr_job *job, const struct bpsr_frame *frame, struct bpsr_codec *body);

/* Takes a change as far as it can go now. */
void bpsr_epoch_advance(bpsr_job *job);

/* The links have been much slower for a while than they were. */
void bpsr_epoch_note_slowed(bpsr_job *job);

#endif
