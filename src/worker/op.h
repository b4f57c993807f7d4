/* An operation, and the pool that any thread takes one from without a lock.
 *
 * The caller fills it and posts it. From then on its first part never changes, so every core may
 * read that; its second part is core 0's; and its outcome is anyone's once done is open. */
#ifndef BPSR_WORKER_OP_H
#define BPSR_WORKER_OP_H

#include "net/wire.h"
#include "reactor/mailbox.h"
#include "reactor/wait.h"

enum {
    BPSR_MAX_OPERATIONS = 1 << 18,
    BPSR_SHOWN_NAME_BYTES = 120,
};

struct bpsr_op {
    struct bpsr_mail mail; /* To core 0, and at the end into the completion queue. */
    bpsr_job *job;

    struct bpsr_description description;
    const uint8_t *in; /* NULL if this rank contributes nothing. */
    uint8_t *out;      /* NULL if it receives nothing. */
    uint64_t bytes;
    int32_t priority;
    uint32_t timeout_ms;
    void *user;
    bpsr_queue *queue;
    struct bpsr_id series;            /* Of the name; operations match by this and call. */
    char name[BPSR_SHOWN_NAME_BYTES]; /* For messages, so it may be cut short. */
    char *refusal;                    /* Why the call was refused, if it was. */
    uint64_t call;                    /* Set by core 0 before any other sees the operation. */

    uint64_t messages_away;

    int status;
    struct bpsr_fault *fault; /* May be NULL even with a status, if memory ran out. */
    struct bpsr_gate done;

    _Atomic uint32_t references; /* The engine's, and the handle's unless it goes to a queue. */
};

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

/* On core 0: sets the outcome, replacing any earlier one. */
void bpsr_op_fail(struct bpsr_op *op, int status, const char *cause);

/* On core 0: publishes the outcome, and gives up the engine's reference, or gives it to the queue.
 */
void bpsr_op_complete(struct bpsr_op *op);

#endif
