/* A job's placement epochs, as its scheduler sees them. The first starts the job. A server that
 * comes, retires or has slowed begins another, which the ranks' callers don't notice. Private to
 * this folder. */
#ifndef BPSR_SCHED_EPOCHS_H
#define BPSR_SCHED_EPOCHS_H

#include "sched/node.h"

/* A bpsr-server that has a seat, and hasn't gone. */
static inline bool bpsr_node_is_present_server(const struct bpsr_node *node) {
    return !bpsr_node_is_worker(node) && !node->left;
}

/* ---- epochs.c ---- */

/* Begins the next epoch, in place of any that hasn't started. No rank may have lanes open. */
void bpsr_epochs_place(struct bpsr_sched *sched);

/* Ends the epoch if there is a reason to, and the job can. */
void bpsr_epochs_review(struct bpsr_sched *sched);

/* False if it is malformed or out of turn. */
bool bpsr_epochs_frame(struct bpsr_node *node, const struct bpsr_frame *frame,
                       struct bpsr_codec *body);

void bpsr_epochs_note_leaver(struct bpsr_sched *sched);

/* Sends frame to every rank, and awaits a reply from each. */
void bpsr_epochs_ask_ranks(struct bpsr_sched *sched, enum bpsr_epoch_step step,
                           const struct bpsr_frame *frame, const void *body);

/* ---- spares.c ---- */

/* For a server that joins a job that has assembled. */
void bpsr_spares_admit(struct bpsr_node *server);
bool bpsr_spares_retire(struct bpsr_node *server);

/* True if the job doesn't rely on this node yet, and has let it go with fault. */
bool bpsr_spares_forget(struct bpsr_node *node, const struct bpsr_fault *fault);

/* Gives the newcomers seats. False without the memory. */
bool bpsr_spares_seat(struct bpsr_sched *sched);

/* Lets the retiring ones go that have no share. */
void bpsr_spares_release(struct bpsr_sched *sched);

/* While no change can begin: tells each retiring server why, once. */
void bpsr_spares_explain_delay(struct bpsr_sched *sched);

/* ---- shares.c ---- */

/* A bpsr-server belongs to a worker machine if that is the only one on its host. */
void bpsr_shares_locate(struct bpsr_node *node);

/* Whether the job could go on without its retiring servers. */
bool bpsr_shares_can_spare(const struct bpsr_sched *sched);

/* Sets every node's weight. False if nobody would sum. */
bool bpsr_shares_deal(struct bpsr_sched *sched);

/* ---- gauge.c ---- */

bool bpsr_gauge_is_due(const struct bpsr_sched *sched);

/* In place of bpsr_shares_deal, for an epoch that measures. */
void bpsr_gauge_deal(struct bpsr_sched *sched);

/* Its lanes are being dialled; it has started; a rank has finished a probe. */
void bpsr_gauge_await_lanes(struct bpsr_sched *sched);
void bpsr_gauge_begin(struct bpsr_sched *sched);
void bpsr_gauge_note(struct bpsr_sched *sched, const struct bpsr_frame *measured);

/* All have. False if that was the last, and the servers' shares are now known. */
bool bpsr_gauge_go_on(struct bpsr_sched *sched);

/* The worker that servers are compared with can't be reached. */
void bpsr_gauge_do_without_reference(struct bpsr_sched *sched);

/* Has all servers measured again, once enough time has passed since the last. */
void bpsr_gauge_repeat(struct bpsr_sched *sched);

/* ---- startup.c ---- */

/* False without the memory. */
bool bpsr_startup_send_roster(struct bpsr_node *node);

/* For UNREACHABLE and APART. False if it is malformed or out of turn. */
bool bpsr_startup_route_round(struct bpsr_node *node, const struct bpsr_frame *frame,
                              struct bpsr_codec *body);

#endif
