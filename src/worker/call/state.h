/* A compressed gradient's state: a rank's residual and velocity, its place in the random draws, and
 * the servers' residuals. On core 0, for an operation that has its turn at an account.
 *
 * Each rank of a group answers for one share of the servers' residuals. No call of the name can go
 * on without that rank, so it reads, restores and frees its share without waiting for any other. */
#ifndef BPSR_WORKER_STATE_H
#define BPSR_WORKER_STATE_H

#include "worker/call/ledger.h"
#include "worker/call/transfer.h"

/* Makes the state ready, or fails the operation. */
bool bpsr_state_prepare(struct bpsr_op *op);

/* A push-pull's home has answered. */
void bpsr_state_agree(struct bpsr_op *op, const struct bpsr_agreement *agreement);

/* Discards what a join or a restoring left in a range that another rank carries, or the next join
 * would use it. */
void bpsr_state_note_carried(const struct bpsr_partition *partition);

/* As bpsr_op_each_transfer, for a call on the state itself. */
bool bpsr_state_each_transfer(struct bpsr_op *op,
                              bool (*take)(struct bpsr_op *op,
                                           const struct bpsr_transfer *transfer));

/* The operation has ended, whether or not it was ever prepared. */
void bpsr_state_leave(struct bpsr_op *op);

/* Leaves the account with no state. The servers free theirs in the background. */
void bpsr_state_free(struct bpsr_calls *calls, struct bpsr_account *account);

#endif
