/* An operation, and the pool that any thread takes one from without a lock.
 *
 * The caller fills it and posts it. From then on its first part never changes, so every core may
 * read that; its second part is core 0's; and its outcome is anyone's once done is open. */
#ifndef BPSR_WORKER_OP_H
#define BPSR_WORKER_OP_H

#include "net/wire.h"
#include "reactor/reactor.h"
#include "worker/objects/spans.h"

enum {
    BPSR_MAX_OPERATIONS = 1 << 18,
    BPSR_SHOWN_NAME_BYTES = 120,
};

/* An operation or a partition that is to run again in the next epoch. Callers never see it. */
#define BPSR_BOUNCED 1

/* The memory that an operation uses, and its place among those that share it; see overlap.h. */
struct bpsr_claim {
    struct bpsr_span reads, writes; /* The caller sets their starts and ends. */
    struct bpsr_op *awaited;
    struct bpsr_list waiters, in_waiters;
    bool lacks_input;
};

struct bpsr_op {
    struct bpsr_mail mail; /* To core 0, and at the end into the completion queue. */
    bpsr_job *job;

    /* What the call is matched by. A refused call has these too. */
    bpsr_group *group; /* NULL: the whole job. */
    enum bpsr_matching {
        BPSR_MATCH_COLLECTIVE,
        BPSR_MATCH_SEND,
        BPSR_MATCH_RECEIVE,
        BPSR_MATCH_JOIN,
    } matching;
    bool is_transient;
    int64_t tag;
    struct bpsr_id name_id;
    char name[BPSR_SHOWN_NAME_BYTES]; /* For messages, so it may be cut short. */

    struct bpsr_description description;
    const uint8_t *in;
    uint8_t *out;
    uint64_t count;                   /* Of the tensor, or of a block where counts are NULL. */
    uint64_t *in_counts, *out_counts; /* Of each rank's block. From malloc. */
    uint64_t bytes;                   /* Of the larger buffer. */
    void **state;                     /* Where bpsr_get_compression_state leaves its result, */
    size_t *state_bytes;              /* and the size of that. */
    int32_t priority;
    uint32_t timeout_ms, staleness;
    uint32_t wait_timeout_ms; /* If it isn't 0, timeout_ms is, and this runs from waited_ns. */
    void *user;
    bpsr_queue *queue;
    char *refusal;                     /* Why the call was refused, if it was. */
    struct bpsr_gpu_marker *marker;    /* Of its stream, if it has bytes on a GPU. */
    void (*ended)(struct bpsr_op *op); /* Only for the engine's own, which no caller sees. */
    uint32_t pinned_node;
    bool is_pinned; /* To measure one link, all its bytes go to pinned_node. */
    bool is_probe;  /* It runs while all others are paused. */

    /* Set by core 0 before any other sees the operation. */
    uint64_t call, circle, balance;
    struct bpsr_id id;
    struct bpsr_id address;       /* Picks the home; a message's is the same from every source. */
    struct bpsr_anchor anchor;    /* Its record_count is 0 unless it moves records. */
    struct bpsr_account *account; /* NULL unless it has state. */
    /* With BPSR_OPEN_AGREES, its home changes these and the description's pace, while no other
     * partition exists. */
    struct bpsr_draw draw;
    bool has_one_carrier;
    int32_t peer; /* In the group. */

    struct bpsr_claim claim;
    struct bpsr_list in_turns, in_account;
    struct bpsr_series *line; /* With is_transient: the calls of its name. */
    struct bpsr_list in_line;
    const struct bpsr_failure *group_failure; /* It lasts as long as the job's memory. */
    bool has_begun, recalled;
    bool has_offered; /* A send, in an earlier epoch. */
    bool awaits_home; /* Its data is cut only once its home has answered, */
    bool has_agreed;  /* which it now has. */
    uint32_t encodings_away;

    uint64_t messages_away;
    uint64_t sums_awaited; /* Its partitions in the local sum; for a join, such operations. */
    struct bpsr_list in_pipeline; /* While there are any. */
    struct bpsr_heap unsent;      /* Partitions that are cut, but haven't begun. */
    struct bpsr_list unmatched;   /* A receive from any source, until one offers. */
    struct bpsr_timer patience, wait_clock;
    struct bpsr_passage *passage; /* For CUDA tensors. */

    /* The journal's. */
    struct bpsr_list in_journal;
    int64_t arrived_ns;
    uint32_t series; /* Counts the rank's names, in order of their first use. */
    uint32_t track, partitions_numbered;
    bool is_traced;

    int status;
    int32_t last_to_join;
    struct bpsr_fault *fault; /* May be NULL even with a status, if memory ran out. */
    struct bpsr_gate done;

    _Atomic uint32_t references; /* The engine's, and the handle's unless it goes to a queue. */
    _Atomic int64_t waited_ns;   /* When a caller first waited for it, or 0. */
};

/* What it adds to the job's throughput. */
static inline uint64_t bpsr_op_tensor_bytes(const struct bpsr_op *op) {
    return bpsr_collective_is_on_state(op->description.collective) ? 0 : op->bytes;
}

/* Whether it is a compressed push-pull with state. */
static inline bool bpsr_op_agrees(const struct bpsr_op *op) {
    return op->account != NULL && op->description.compressor.method != BPSR_METHOD_NONE;
}

/* Who carries its first records. Whoever carries a record keeps its residual, so that is part of
 * the state, and the same after a restoring under another name. */
static inline uint64_t bpsr_op_first_turn(const struct bpsr_op *op) {
    return op->account != NULL ? op->draw.name >> 32 : (uint32_t)op->anchor.key.high;
}

/* Zeroed, it may be destroyed. */
struct bpsr_op_pool {
    struct bpsr_op *ops;
    _Atomic uint32_t *next_free;
    _Atomic uint64_t free; /* A version above an index plus 1, so that a reused head is noticed. */
    _Atomic uint32_t used;
};

bool bpsr_op_pool_init(struct bpsr_op_pool *pool);
void bpsr_op_pool_destroy(struct bpsr_op_pool *pool);

/* A zeroed operation with one reference, which keeps job's memory alive. NULL at the limit. */
struct bpsr_op *bpsr_op_new(bpsr_job *job);
void bpsr_op_release(struct bpsr_op *op);

struct bpsr_op_label {
    char text[BPSR_SHOWN_NAME_BYTES + 48];
};

/* Such as "operation "fc1.weight" (call 3)". */
struct bpsr_op_label bpsr_op_label(const struct bpsr_op *op);

/* What a label is made from, which is cheaper to keep. */
struct bpsr_op_naming {
    enum bpsr_matching matching;
    int32_t peer; /* In the job. */
    int64_t tag;
    uint64_t call;
    char name[BPSR_SHOWN_NAME_BYTES];
};

struct bpsr_op_naming bpsr_op_naming(const struct bpsr_op *op);
struct bpsr_op_label bpsr_op_naming_label(const struct bpsr_op_naming *op);

/* On core 0: sets the outcome, replacing any earlier one. */
void bpsr_op_fail(struct bpsr_op *op, const struct bpsr_fault *fault);

/* On core 0: publishes the outcome, and gives up the engine's reference, or gives it to the queue.
 */
void bpsr_op_complete(struct bpsr_op *op);

#endif
