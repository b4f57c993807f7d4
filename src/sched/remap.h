/* The parts of the placer. On the scheduler's core. */
#ifndef BPSR_SCHED_REMAP_H
#define BPSR_SCHED_REMAP_H

#include "sched/placement.h"
#include "sched/placer.h"

#define BPSR_WHOLE_JOB (1 << 24)

#define BPSR_EACH_SEAT(seat, placer)                                                               \
    for (struct bpsr_seat **seat##_at = (placer)->seats, *(seat);                                  \
         seat##_at < (placer)->seats + (placer)->seat_count; seat##_at++)                          \
        if (((seat) = *seat##_at) != NULL)

static inline bool bpsr_seat_is_rank(const struct bpsr_seat *seat) {
    return seat->application->role == BPSR_ROLE_WORKER;
}

static inline double bpsr_seat_fraction(const struct bpsr_seat *seat) {
    return (double)seat->weight / BPSR_WHOLE_JOB;
}

static inline void bpsr_seat_send(struct bpsr_seat *seat, struct bpsr_frame frame,
                                  const void *body) {
    if (!seat->is_lost)
        seat->placer->handler->send(seat, &frame, body);
}

/* placer.c: for the node's log. */
void bpsr_seat_warn(struct bpsr_seat *seat, struct bpsr_fault fault);

/* shares.c: finds a new seat's machine, and its first share. */
void bpsr_shares_locate(struct bpsr_seat *seat);

/* Sets what each seat is due, so that all links are equally busy, and no store overflows. Gives
 * NULL, or why that can't be done. Without heeds_drains, servers that would drain count as staying.
 */
const char *bpsr_shares_deal(struct bpsr_placer *placer, bool heeds_drains);

/* remap.c: lists a seat that is listening, under lane numbers that are new. */
void bpsr_remap_list(struct bpsr_seat *seat);

/* Sends the ranks a new epoch's placement, and awaits them. The placer may have failed by then. */
void bpsr_remap_place(struct bpsr_placer *placer);

/* Looks for something to change, soon. */
void bpsr_remap_review(struct bpsr_placer *placer);

/* For READY and HANDED_OVER. False if that is malformed or out of turn. */
bool bpsr_remap_frame(struct bpsr_seat *rank, const struct bpsr_frame *frame,
                      struct bpsr_codec *body);
void bpsr_remap_note_leaver(struct bpsr_seat *rank);

/* losses.c: puts a copy of the seat in its place, as a lost one. NULL without the memory.
 */
struct bpsr_seat *bpsr_losses_add(struct bpsr_placer *placer, const struct bpsr_seat *server);

/* Has the ranks gather a lost server's results, unless they are at that. */
void bpsr_losses_flush(struct bpsr_placer *placer);

/* For RESULT and CUT. False if that is malformed or out of turn. */
bool bpsr_losses_frame(struct bpsr_seat *rank, const struct bpsr_frame *frame,
                       struct bpsr_codec *body);
void bpsr_losses_note_gone(struct bpsr_seat *rank);

/* Whether a lost server has a weight; and whether nobody that could take it has been dialled. */
bool bpsr_losses_have_weight(const struct bpsr_placer *placer);
bool bpsr_losses_lack_heir(const struct bpsr_placer *placer);

/* Between epochs, and after dealing: gives their weights away, and forgets those without one. */
void bpsr_losses_mend(struct bpsr_placer *placer);
void bpsr_losses_stop(struct bpsr_placer *placer);

/* Once a rank has left, the others' lanes change only to make up for a loss. */
static inline bool bpsr_placer_is_frozen(const struct bpsr_placer *placer) {
    return placer->has_leavers && !bpsr_losses_lack_heir(placer);
}

/* rates.c: changes the measured servers' shares by RATES. False if that is malformed. */
bool bpsr_rates_hear(struct bpsr_placer *placer, const struct bpsr_frame *frame,
                     struct bpsr_codec *body);

/* The weights have changed. */
void bpsr_rates_forget(struct bpsr_placer *placer);

/* For a server that comes to a running job. */
void bpsr_rates_start_small(struct bpsr_seat *server);

#endif
