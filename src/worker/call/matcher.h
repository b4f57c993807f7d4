/* Gives each operation the identity that its peers' matching calls get, by counting calls. A
 * receive from any source waits here until a sender offers. On core 0. */
#ifndef BPSR_WORKER_MATCHER_H
#define BPSR_WORKER_MATCHER_H

#include "worker/objects/op.h"

enum {
    BPSR_MAX_NAMES = 1 << 21,
    BPSR_MAX_NAME_BYTES = 4096,
};

struct bpsr_matcher {
    /* The series of collectives, which go with the board, and those of messages. */
    struct bpsr_map names, tags;
    struct bpsr_foreseen {
        struct bpsr_id group, name;
        struct bpsr_series *series, *joins;
    } foreseen;            /* The last, since the next call is likely to be of the same. */
    struct bpsr_map calls; /* The unfinished ones that meet other ranks', by identity. */
    uint32_t series_called;
    uint32_t transient_series; /* To the timeline, all transient names are one. */
    uint64_t transient_calls;
    struct bpsr_list unmatched;
    struct bpsr_timer reminder;
    uint32_t next_source;  /* Where to look first, so that no sender is starved. */
    bool hears_of_leavers; /* Once a receive from any source has had to wait. */
    struct bpsr_rank_set leavers;
};

void bpsr_matcher_init(struct bpsr_matcher *matcher);
void bpsr_matcher_destroy(struct bpsr_matcher *matcher);

/* Gives op to bpsr_op_matched or bpsr_op_stop, now or later. */
void bpsr_matcher_match(struct bpsr_op *op);

/* For the thread that has the board. The first gives a collective's count, or 0 for a transient
 * name, and is false if it would begin a series, which is core 0's work. The second takes that
 * count. */
bool bpsr_matcher_foresee(const struct bpsr_op *op, uint64_t *call);
void bpsr_matcher_count_foreseen(struct bpsr_op *op);

/* For one of the engine's own. */
void bpsr_matcher_identify(struct bpsr_op *op, struct bpsr_id id);

/* False while an earlier call of its transient name is in flight, and it has no identity yet. */
bool bpsr_matcher_is_turn(const struct bpsr_op *op);

/* Whether an unfinished call has this identity, or may come to have it. */
bool bpsr_matcher_has_call(const struct bpsr_calls *calls, struct bpsr_id id);

/* It has its outcome. */
void bpsr_matcher_end(struct bpsr_op *op);

/* source, a rank of the job, has submitted a send to this address. */
void bpsr_matcher_offer(struct bpsr_calls *calls, struct bpsr_id address, uint32_t source,
                        uint32_t call);

/* False if the scheduler had no reason to say so. */
bool bpsr_matcher_note_left(struct bpsr_calls *calls, uint32_t rank);

#endif
