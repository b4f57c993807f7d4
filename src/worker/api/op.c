/* Callers' operations: their making, their end, and the calls on their handles. */
#include "worker/api/op.h"

#include "base/notify.h"
#include "worker/api/queue.h"
#include "worker/session/process.h"

static bpsr_job *job_of(const struct bpsr_op *op) {
    return BPSR_CONTAINER(op->context, bpsr_job, context);
}

void bpsr_op_release(struct bpsr_op *op) {
    if (atomic_fetch_sub(&op->references, 1) > 1)
        return;
    bpsr_job *job = job_of(op);
    bpsr_op_free(&job->calls.pool, op);
    bpsr_job_release(job);
}

static void complete(struct bpsr_op *op) {
    if (op->marker != NULL)
        bpsr_gpu_discard(op->marker);
    bpsr_gate_open(&op->done);
    if (op->queue != NULL)
        bpsr_queue_deliver(op->queue, op);
    else
        bpsr_op_release(op);
}

struct bpsr_op *bpsr_op_for_caller(bpsr_job *job) {
    struct bpsr_op *op = bpsr_calls_new(&job->calls, complete);
    if (op != NULL)
        atomic_fetch_add_explicit(&job->references, 1, memory_order_relaxed);
    return op;
}

static int refuse_null(void) {
    return bpsr_fail(bpsr_thread_fault(), BPSR_ERR_ARGUMENT,
                     "the operation is NULL; a call that was refused gives none");
}

int bpsr_wait_for(bpsr_op *op, int timeout_ms) {
    if (op == NULL)
        return refuse_null();
    if (bpsr_job_check_process(job_of(op)) != 0)
        return BPSR_ERR_ARGUMENT;
    if (timeout_ms != 0)
        bpsr_op_start_clock(op);
    bpsr_boarding_attend(op, timeout_ms < 0 || (timeout_ms > 0 && op->is_blocking));
    if (!bpsr_gate_is_open(&op->done) &&
        (timeout_ms == 0 || !bpsr_gate_wait(&op->done, bpsr_deadline_ns(timeout_ms))))
        return BPSR_PENDING;
    if (op->status == 0)
        return 0;
    bpsr_timeline_wait_briefly(&job_of(op)->calls.journal.timeline);
    /* Receiving from anyone until nobody is left is a proper way to end. */
    if (op->status == BPSR_ERR_LEFT && op->peer != BPSR_ANY_SOURCE)
        atomic_store(&job_of(op)->deserted, true);
    return bpsr_fault_deliver(
        &op->context->settings,
        op->fault != NULL
            ? op->fault
            : &(struct bpsr_fault){.status = op->status, .text = "out of memory while failing"});
}

int bpsr_test(bpsr_op *op) {
    return bpsr_wait_for(op, 0);
}

/* A stream that waited on the GPU for the network would be stuck if a peer died, and would go on
 * with garbage if it were let go. A result that is there is there for every stream. */
int bpsr_stream_wait(bpsr_op *op, void *stream) {
    (void)stream;
    return bpsr_wait_for(op, -1);
}

int bpsr_wait(bpsr_op *op) {
    int status = bpsr_wait_for(op, -1);
    if (op != NULL && job_of(op)->generation == bpsr_process_generation())
        bpsr_op_release(op);
    return status;
}

void *bpsr_op_user(const bpsr_op *op) {
    return op != NULL ? op->user : NULL;
}

int bpsr_op_peer(bpsr_op *op) {
    int status = bpsr_test(op);
    if (status == 0 && op->matching == BPSR_MATCH_COLLECTIVE)
        return bpsr_fail(bpsr_thread_fault(), BPSR_ERR_ARGUMENT,
                         "only a send, a receive and a join have a peer");
    if (status != 0)
        return status;
    return op->matching == BPSR_MATCH_JOIN ? op->last_to_join : op->peer;
}

int bpsr_op_late_ranks(bpsr_op *op, int *ranks, int capacity) {
    if (op == NULL)
        return refuse_null();
    if (bpsr_test(op) != BPSR_ERR_TIMEOUT || op->group_failure == NULL)
        return 0;
    int count = 0;
    for (uint32_t rank = 0; rank < bpsr_op_size(op); rank++) {
        if (!bpsr_rank_set_has(&op->group_failure->late, bpsr_job_rank_of(op->group, rank)))
            continue;
        if (ranks != NULL && count < capacity)
            ranks[count] = (int)rank;
        count++;
    }
    return count;
}
