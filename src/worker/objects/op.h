/* An operation.
 *
 * The caller fills it and posts it. From then on its first part never changes, so every core may
 * read that; its second part is core 0's; and its outcome is anyone's once done is open. */
#ifndef BPSR_WORKER_OP_H
#define BPSR_WORKER_OP_H

#include "base/map.h"
#include "worker/objects/group.h"
#include "worker/objects/spans.h"

enum {
    BPSR_MAX_OPERATIONS = 1 << 18,
    BPSR_SHOWN_NAME_BYTES = 120,
};

/* It only ever moves down this list. */
enum bpsr_op_state {
    BPSR_OP_NEW,
    BPSR_OP_UNMATCHED, /* A receive from any source, or one behind that, until a send is offered. */
    BPSR_OP_WAITING,   /* For earlier calls that share its memory, its state or its name. */
    BPSR_OP_READY,     /* It begins at the end of this turn. */
    BPSR_OP_AT_HOME,   /* Its data is cut once its home has answered. */
    BPSR_OP_RUNNING,   /* Its data is on its way, and its home hasn't answered yet. */
    BPSR_OP_RECUTTING, /* Some ranks are excused, so its data is being recalled. */
    BPSR_OP_AGREED,
    BPSR_OP_FAILING, /* It ends as soon as its partitions are back. */
};

/* The memory that an operation uses, and its place among those that share it; see overlap.h. */
struct bpsr_claim {
    struct bpsr_span reads, writes; /* The caller sets their starts and ends. */
    struct bpsr_op *awaited;
    struct bpsr_list waiters, in_waiters;
    bool lacks_input;
};

struct bpsr_op {
    struct bpsr_mail mail; /* To core 0, and at the end into the completion queue. */
    struct bpsr_context *context;
    struct bpsr_calls *calls;
    /* On core 0, with its outcome. It takes over the engine's reference. */
    void (*ended)(struct bpsr_op *op);
    bool is_own;      /* The engine has made it, and no caller sees it. */
    bool is_blocking; /* Its caller is about to wait for it. */
    bool has_boarded; /* It had the board from arrived_ns on. */

    /* What the call is matched by. A refused call has these too. */
    bool is_transient;
    enum bpsr_matching {
        BPSR_MATCH_COLLECTIVE,
        BPSR_MATCH_SEND,
        BPSR_MATCH_RECEIVE,
        BPSR_MATCH_JOIN,
    } matching;
    bpsr_group *group; /* NULL: the whole job. */
    int64_t tag;
    struct bpsr_id name_id;

    struct bpsr_description description;
    const uint8_t *in;
    uint8_t *out;
    uint64_t count;                   /* Of the tensor, or of a block where counts are NULL. */
    uint64_t *in_counts, *out_counts; /* Of each rank's block. From malloc. */
    uint64_t bytes;                   /* Of the larger buffer. */
    void **saved;                     /* Where bpsr_get_compression_state leaves its result, */
    size_t *saved_bytes;              /* and the size of that. */
    int32_t priority;
    uint32_t timeout_ms, staleness;
    uint32_t wait_timeout_ms; /* If it isn't 0, timeout_ms is, and this runs from waited_ns. */
    void *user;
    bpsr_queue *queue;
    char *refusal;                  /* Why the call was refused, if it was. */
    struct bpsr_gpu_marker *marker; /* Of its stream, if it has bytes on a GPU. */

    /* Set by core 0 before any other sees the operation. */
    uint64_t call, circle, balance;
    struct bpsr_id id;
    struct bpsr_id address;       /* Picks the home; a message's is the same from every source. */
    struct bpsr_anchor anchor;    /* Its record_count is 0 unless it moves records. */
    struct bpsr_account *account; /* NULL unless it has state. */
    int64_t begun_ns;
    /* With BPSR_OPEN_AGREES, its home changes these and the description's pace, while no other
     * partition exists. */
    struct bpsr_draw draw;
    bool has_one_carrier;
    int32_t peer; /* In the group. */

    enum bpsr_op_state state;
    struct bpsr_list in_state; /* Among the unmatched, or the ready. */
    struct bpsr_map_node by_id;
    struct bpsr_claim claim;
    struct bpsr_series *line; /* The calls of a transient name, or the receives of one address. */
    struct bpsr_list in_line; /* There, at its account, or among the joins. */
    const struct bpsr_failure *group_failure; /* It lasts as long as the job's memory. */
    struct bpsr_locale *own_locale;           /* If some of its group are excused. */
    uint32_t holds;                           /* It ends when the last is let go. */
    uint32_t awaited;                         /* By a join: the earlier calls of its circle. */
    uint32_t awaited_updates;                 /* Those of them that have a staleness. */
    uint32_t scratches;
    struct bpsr_list partitions, deferred; /* The second wait for scratch. */
    struct bpsr_timer patience;
    struct bpsr_passage *passage; /* For CUDA tensors. */
    int64_t agreed_ns;
    bool is_undecided; /* This rank is leaving, and its home may have answered the others. */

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
    char name[BPSR_SHOWN_NAME_BYTES]; /* For messages, so it may be cut short. */
};

/* This rank's number in the operation's group, and that group's size. */
static inline uint32_t bpsr_op_rank(const struct bpsr_op *op) {
    return op->group != NULL ? op->group->rank : op->context->roster.node;
}

static inline uint32_t bpsr_op_size(const struct bpsr_op *op) {
    return op->group != NULL ? op->group->size : op->context->roster.size;
}

/* Of its group. The second is for core 0, and leaves out those that are excused. */
static inline const struct bpsr_locale *bpsr_op_group_locale(const struct bpsr_op *op) {
    return op->group != NULL ? op->group->locale : op->context->locale;
}

static inline const struct bpsr_locale *bpsr_op_locale(const struct bpsr_op *op) {
    return op->own_locale != NULL ? op->own_locale : bpsr_op_group_locale(op);
}

/* On core 0: the job or the operation's group has failed, or this rank is leaving. */
static inline bool bpsr_op_must_stop(const struct bpsr_op *op) {
    return bpsr_context_is_ending(op->context) || op->group_failure != NULL;
}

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

/* Any thread takes from it without a lock. Zeroed, it may be destroyed. */
struct bpsr_op_pool {
    struct bpsr_op *ops;
    _Atomic uint32_t *next_free;
    _Atomic uint64_t free; /* A version above an index plus 1, so that a reused head is noticed. */
    _Atomic uint32_t used;
};

bool bpsr_op_pool_init(struct bpsr_op_pool *pool);
void bpsr_op_pool_destroy(struct bpsr_op_pool *pool);

/* A zeroed operation with one reference, or NULL at the limit. */
struct bpsr_op *bpsr_op_new(struct bpsr_op_pool *pool);
void bpsr_op_free(struct bpsr_op_pool *pool, struct bpsr_op *op);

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

void bpsr_op_name(const struct bpsr_op *op, struct bpsr_op_naming *naming);
struct bpsr_op_label bpsr_op_naming_label(const struct bpsr_op_naming *op);

/* On core 0: sets the outcome, replacing any earlier one. */
void bpsr_op_fail(struct bpsr_op *op, const struct bpsr_fault *cause);

#endif
