/* Decides when a matched operation may begin: after the earlier calls with which it shares memory
 * or state or a transient name, a join after its circle's slots have all been opened, and none
 * while the epoch changes. On core 0. */
#ifndef BPSR_WORKER_TURNS_H
#define BPSR_WORKER_TURNS_H

#include "worker/objects/op.h"

struct bpsr_turns {
    struct bpsr_list ready; /* Only a pause holds these back. */
    struct bpsr_list late;  /* Not yet in turn, or running but with slots still to open. */
    struct bpsr_list joins;
    struct bpsr_list *last_bounced; /* In ready, whose front they take. */
    struct bpsr_task review;
    uint64_t running;
    bool paused;
};

void bpsr_turns_init(struct bpsr_turns *turns);

/* Gives op to bpsr_pipeline_begin or bpsr_pipeline_drop, now or later. */
void bpsr_turns_request(struct bpsr_op *op);

/* Its turn may have come. Harmless for one that isn't waiting for that. */
void bpsr_turns_wake(struct bpsr_op *op);

/* It has begun, but will open slots to its very end. */
void bpsr_turns_note_late(struct bpsr_op *op);

/* While it waits for its stream, a change of epoch doesn't wait for it. The second is false if it
 * must now be bounced. */
void bpsr_turns_stand_aside(const struct bpsr_op *op);
bool bpsr_turns_step_in(const struct bpsr_op *op);

/* It has been bounced, and begins again after the pause. */
void bpsr_turns_take_back(struct bpsr_op *op);

/* It has its outcome, whether or not it ever began. */
void bpsr_turns_end(struct bpsr_op *op);

void bpsr_turns_pause(bpsr_job *job);
void bpsr_turns_resume(bpsr_job *job);

/* Drops those that must stop, and haven't begun. */
void bpsr_turns_give_up(bpsr_job *job);

#endif
