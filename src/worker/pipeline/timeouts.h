/* A timeout fails its group and not the job. The late rank's call would meet nobody's, so the
 * group's calls fail on every member, those in flight and all later ones. The scheduler carries the
 * word. On core 0, unless noted. */
#ifndef BPSR_WORKER_TIMEOUTS_H
#define BPSR_WORKER_TIMEOUTS_H

#include "base/map.h"
#include "worker/objects/op.h"

struct bpsr_timeouts {
    struct bpsr_map failed_groups;
};

void bpsr_timeouts_init(struct bpsr_timeouts *timeouts);

/* Any thread, once the last operation has been released. Harmless if it is only zeroed. */
void bpsr_timeouts_destroy(struct bpsr_timeouts *timeouts);

/* A caller's operation has come: notes if its group has failed, and watches for a wait. */
void bpsr_timeouts_enter(struct bpsr_op *op);

/* op has waited too long: gives it that outcome, and fails its group. It may end inside this
 * call, unless it has begun. late may be NULL. */
void bpsr_timeouts_expire(struct bpsr_op *op, const struct bpsr_fault *cause,
                          const struct bpsr_rank_set *late);

/* GROUP_FAULT. False if it is malformed. */
bool bpsr_timeouts_hear(bpsr_job *job, struct bpsr_codec *body);

/* Any thread. Fails group with fault, after this thread's earlier calls. False without the memory.
 */
bool bpsr_timeouts_abort(bpsr_job *job, bpsr_group *group, const struct bpsr_fault *fault);

/* That of the calls that have no group, or NULL. Any thread, once the job has closed. */
const struct bpsr_fault *bpsr_timeouts_world_fault(const bpsr_job *job);

#endif
