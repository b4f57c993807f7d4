/* Failures that reach some calls on every rank, and not the job. The scheduler carries the word.
 *
 * After a timeout the late rank's call would meet nobody's, so the group's calls fail, those in
 * flight and all later ones. And a rank that leaves abandons the calls that it had begun. On core
 * 0, unless noted. */
#ifndef BPSR_WORKER_FAILURES_H
#define BPSR_WORKER_FAILURES_H

#include "worker/objects/op.h"

/* A caller's operation has come: notes if its group has failed, and watches for a wait. */
void bpsr_failures_enter(struct bpsr_op *op);

/* op has waited too long: gives it that outcome, and fails its group. It may end inside this call.
 */
void bpsr_failures_expire(struct bpsr_op *op, const struct bpsr_failure *failure);

/* For one that has been cut short on the board, by that rank of the job. */
void bpsr_failures_expire_stalled(struct bpsr_op *op, uint32_t rank);
void bpsr_failures_stop_for_leaver(struct bpsr_op *op, uint32_t rank);

/* Stops every operation that must. */
void bpsr_failures_stop_calls(struct bpsr_calls *calls);

/* This rank is leaving. Its lanes must stay open until no call is undecided. */
void bpsr_failures_abandon(struct bpsr_calls *calls);

/* The operation's home has come back. */
void bpsr_failures_note_home(struct bpsr_op *op, bool has_answered);

/* For an operation whose home has answered. True if it has been stopped. */
bool bpsr_failures_stop_if_abandoned(struct bpsr_op *op);

/* GROUP_FAULT or ABANDONED. False if it is malformed. */
bool bpsr_failures_hear(struct bpsr_calls *calls, const struct bpsr_frame *frame,
                        struct bpsr_codec *body);

/* Any thread. Fails group with fault, after this thread's earlier calls. False without the memory.
 */
bool bpsr_failures_abort(struct bpsr_calls *calls, bpsr_group *group,
                         const struct bpsr_fault *fault);

/* That of the calls that have no group, or NULL. Any thread, once the job has closed. */
const struct bpsr_fault *bpsr_failures_of_world(const struct bpsr_calls *calls);

#endif
