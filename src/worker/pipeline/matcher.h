/* Gives each operation the identity that its peers' matching calls get, by counting calls. A
 * receive from any source waits here until a sender offers. On core 0. */
#ifndef BPSR_WORKER_MATCHER_H
#define BPSR_WORKER_MATCHER_H

#include "base/map.h"
#include "reactor/reactor.h"
#include "worker/objects/op.h"

enum {
    BPSR_MAX_NAMES = 1 << 21,
    BPSR_MAX_NAME_BYTES = 4096,
};

struct bpsr_matcher {
    struct bpsr_map series;
    uint32_t series_called;
    uint32_t transient_series; /* To the timeline, all transient names are one. */
    uint64_t transient_calls;
    struct bpsr_list unmatched;
    struct bpsr_timer reminder;
    uint32_t next_source; /* Where to look first, so that no sender is starved. */
    bool *has_left;       /* By rank; NULL until a receive from any source has had to wait. */
};

void bpsr_matcher_init(struct bpsr_matcher *matcher);
void bpsr_matcher_destroy(struct bpsr_matcher *matcher);

/* Hands op back to the pipeline, now or later. */
void bpsr_matcher_match(struct bpsr_op *op);

/* False while an earlier call of its transient name is in flight. After true, its identity is
 * settled. */
bool bpsr_matcher_is_turn(struct bpsr_op *op);

/* It has its outcome. */
void bpsr_matcher_end(struct bpsr_op *op);

/* source, a rank of the job, has submitted a send to this address. */
void bpsr_matcher_offer(bpsr_job *job, struct bpsr_id address, uint32_t source);

/* False if the scheduler had no reason to say so. */
bool bpsr_matcher_note_left(bpsr_job *job, uint32_t rank);

/* Drops the receives that must stop, and are still waiting. */
void bpsr_matcher_give_up(bpsr_job *job);

#endif
