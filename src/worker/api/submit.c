/* The calls that start operations. They run on the caller's thread, and check and hand on. */
#include "worker/api/abi.h"
#include "worker/api/call.h"
#include "worker/api/op.h"
#include "worker/api/queue.h"

static bool may_be_transient(const struct bpsr_call *call) {
    return call->collective <= BPSR_COLLECTIVE_ALL_TO_ALL;
}

static int check_options(const bpsr_options *options, const struct bpsr_call *call, bool has_handle,
                         struct bpsr_fault *fault) {
    if (options->refusal != NULL)
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT, "%.600s", options->refusal);
    if (options->timeout_from_wait && call->collective != BPSR_COLLECTIVE_MESSAGE)
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT,
                         "timeout_from_wait is only for sends and receives");
    if (options->transient && !may_be_transient(call))
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT,
                         "transient is only for collectives, and not for weights or state");
    if (options->name != NULL &&
        strnlen(options->name, BPSR_MAX_NAME_BYTES + 1) > BPSR_MAX_NAME_BYTES)
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT,
                         "the name is longer than %d bytes, which is the limit; shorten it",
                         BPSR_MAX_NAME_BYTES);
    if (!has_handle && options->queue == NULL)
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT,
                         "op is NULL and there is no queue, so nobody could wait for the result");
    if (has_handle && options->queue != NULL && !options->timeout_from_wait)
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT,
                         "op must be NULL when there is a queue, which gives the handle instead");
    if (options->memory != BPSR_MEMORY_CUDA &&
        (options->memory != BPSR_MEMORY_HOST || options->stream != NULL))
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT,
                         "memory must be a bpsr_memory, and host memory has no stream");
    return 0;
}

/* What becomes of a call that is refused. */
enum fate {
    COUNTED,  /* It goes out empty, to use up its count and to fail its peers' calls. */
    DECLINED, /* The same, but the caller has refused it, in its own words. */
    IGNORED,  /* It names no rank, or concerns no other, so none expects it. */
    FATAL, /* It can't be counted, and the next call would meet the peers' last: the job fails. */
};

static enum fate check_identity(const bpsr_job *job, const struct bpsr_op *op,
                                const struct bpsr_call *call, struct bpsr_fault *fault) {
    bool started = bpsr_job_has_started(job);
    if (op->group != NULL && !(started && bpsr_id_equal(op->group->job, job->context.roster.job))) {
        bpsr_fail(fault, BPSR_ERR_ARGUMENT, "the group belongs to another job");
        return FATAL;
    }
    if (call->collective != BPSR_COLLECTIVE_MESSAGE)
        return COUNTED;
    if (!started) {
        bpsr_fail(fault, BPSR_ERR_ARGUMENT, BPSR_NOT_ASSEMBLED);
        return FATAL;
    }
    if ((call->matching == BPSR_MATCH_RECEIVE && call->peer == BPSR_ANY_SOURCE) ||
        ((uint32_t)call->peer < bpsr_op_size(op) && (uint32_t)call->peer != bpsr_op_rank(op)))
        return COUNTED;
    bpsr_fail(fault, BPSR_ERR_ARGUMENT,
              "the peer is %d, but it must be one of the ranks 0 to %u, and not this one",
              call->peer, bpsr_op_size(op) - 1);
    return IGNORED;
}

/* Sets what the call is matched by. */
static void identify(struct bpsr_op *op, const struct bpsr_call *call,
                     const bpsr_options *options) {
    op->group = bpsr_group_retain(options->group);
    const char *name = options->name != NULL ? options->name : "";
    op->name_id = bpsr_id_of_text(name);
    bpsr_text_copy(op->name, sizeof op->name, name);
    op->is_transient = options->transient && may_be_transient(call);
    op->matching = call->matching;
    op->peer = call->peer;
    op->tag = call->tag;
    /* The matcher watches a join, whose wait starts again with each call of the others. */
    op->timeout_ms = options->timeout_ms != 0 || call->matching == BPSR_MATCH_JOIN
                         ? options->timeout_ms
                         : (uint32_t)(op->context->settings.op_timeout_ns / BPSR_MILLISECOND);
}

static void accept_call(struct bpsr_op *op, const bpsr_options *options, bpsr_op **handle) {
    op->description.layout = options->layout;
    op->priority = options->priority;
    if (options->staleness == 0)
        op->staleness = (uint32_t)op->context->settings.staleness;
    else
        op->staleness = options->staleness != UINT32_MAX ? options->staleness : 0;
    op->is_blocking = options->blocking;
    op->user = options->user;
    op->queue = options->queue;
    if (options->timeout_from_wait) {
        op->wait_timeout_ms = op->timeout_ms;
        op->timeout_ms = 0;
    }
    if (handle != NULL)
        *handle = op;
    if (op->queue != NULL)
        bpsr_queue_expect(op->queue);
    else
        atomic_store_explicit(&op->references, 2, memory_order_relaxed);
}

static int fill(const bpsr_job *job, struct bpsr_op *op, const struct bpsr_call *call,
                const bpsr_options *given, bpsr_op **handle, enum fate *fate) {
    struct bpsr_fault *fault = bpsr_thread_fault();
    bpsr_options options;
    int status = bpsr_abi_read(&options, sizeof options, given, offsetof(bpsr_options, priority),
                               "bpsr_options", fault);
    identify(op, call, &options);
    *fate = check_identity(job, op, call, fault);
    if (*fate != COUNTED)
        return fault->status;
    /* Even an empty join would excuse this rank, and unreadable options hide the name. */
    if (call->matching == BPSR_MATCH_JOIN || status == BPSR_ERR_ARGUMENT)
        *fate = FATAL;
    else if (options.refusal != NULL)
        *fate = DECLINED;
    if (status != 0 || check_options(&options, call, handle != NULL, fault) != 0)
        return fault->status;
    if (!bpsr_job_has_started(job))
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT, BPSR_NOT_ASSEMBLED);
    if (bpsr_call_describe(call, &options, op, fault) != 0)
        return fault->status;
    accept_call(op, &options, handle);
    return 0;
}

static int submit(bpsr_job *job, const struct bpsr_call *call, const bpsr_options *options,
                  bpsr_op **handle) {
    struct bpsr_fault *fault = bpsr_thread_fault();
    if (handle != NULL)
        *handle = NULL;
    int status = bpsr_job_check(job);
    if (status != 0)
        return status;
    struct bpsr_op *op = bpsr_op_for_caller(job);
    if (op == NULL) {
        /* With nothing to carry the refusal, this rank's counts would fall behind its peers'. */
        bpsr_fail(fault, BPSR_ERR_RESOURCE,
                  "%d operations are in flight or unreleased, which is the limit; call bpsr_wait "
                  "on each",
                  BPSR_MAX_OPERATIONS);
        bpsr_job_abort(job, fault);
        return BPSR_ERR_RESOURCE;
    }
    enum fate fate;
    status = fill(job, op, call, options, handle, &fate);
    if (call->collective == BPSR_COLLECTIVE_UPDATE_WEIGHTS ||
        bpsr_collective_is_on_state(call->collective))
        fate = IGNORED;
    if (status != 0 && fate != DECLINED)
        bpsr_fault_reword(fault, "%s: %s", call->function, fault->text);
    if (status == 0 || fate == COUNTED || fate == DECLINED) {
        op->refusal = status != 0 ? strdup(fault->text) : NULL;
        bpsr_boarding_submit(op);
        return status;
    }
    if (fate == FATAL)
        bpsr_job_abort(job, fault);
    bpsr_op_release(op);
    return status;
}

int bpsr_push_pull(bpsr_job *job, const void *in, void *out, size_t count, bpsr_type type,
                   bpsr_rule rule, const bpsr_options *options, bpsr_op **op) {
    struct bpsr_call call = {
        __func__,    BPSR_COLLECTIVE_PUSH_PULL, .in = in, .out = out, .count = count, .type = type,
        .rule = rule};
    return submit(job, &call, options, op);
}

int bpsr_broadcast(bpsr_job *job, void *buffer, size_t count, bpsr_type type, int root,
                   const bpsr_options *options, bpsr_op **op) {
    struct bpsr_call call = {__func__,       BPSR_COLLECTIVE_BROADCAST,
                             .in = buffer,   .out = buffer,
                             .count = count, .type = type,
                             .root = root};
    return submit(job, &call, options, op);
}

int bpsr_barrier(bpsr_job *job, const bpsr_options *options, bpsr_op **op) {
    struct bpsr_call call = {__func__, BPSR_COLLECTIVE_BARRIER, .matching = BPSR_MATCH_COLLECTIVE};
    return submit(job, &call, options, op);
}

int bpsr_reduce(bpsr_job *job, const void *in, void *out, size_t count, bpsr_type type,
                bpsr_rule rule, int root, const bpsr_options *options, bpsr_op **op) {
    struct bpsr_call call = {__func__,       BPSR_COLLECTIVE_REDUCE, .in = in,     .out = out,
                             .count = count, .type = type,           .rule = rule, .root = root};
    return submit(job, &call, options, op);
}

int bpsr_all_gather(bpsr_job *job, const void *in, void *out, size_t count, const size_t *counts,
                    bpsr_type type, const bpsr_options *options, bpsr_op **op) {
    struct bpsr_call call = {
        __func__,     BPSR_COLLECTIVE_ALL_GATHER, .in = in, .out = out, .count = count,
        .type = type, .out_counts = counts};
    return submit(job, &call, options, op);
}

int bpsr_reduce_scatter(bpsr_job *job, const void *in, void *out, size_t count,
                        const size_t *counts, bpsr_type type, bpsr_rule rule,
                        const bpsr_options *options, bpsr_op **op) {
    struct bpsr_call call = {__func__,
                             BPSR_COLLECTIVE_REDUCE_SCATTER,
                             .in = in,
                             .out = out,
                             .count = count,
                             .type = type,
                             .in_counts = counts,
                             .rule = rule};
    return submit(job, &call, options, op);
}

int bpsr_gather(bpsr_job *job, const void *in, void *out, size_t count, const size_t *counts,
                bpsr_type type, int root, const bpsr_options *options, bpsr_op **op) {
    struct bpsr_call call = {
        __func__,     BPSR_COLLECTIVE_GATHER, .in = in,    .out = out, .count = count,
        .type = type, .out_counts = counts,   .root = root};
    return submit(job, &call, options, op);
}

int bpsr_scatter(bpsr_job *job, const void *in, void *out, size_t count, const size_t *counts,
                 bpsr_type type, int root, const bpsr_options *options, bpsr_op **op) {
    struct bpsr_call call = {
        __func__,     BPSR_COLLECTIVE_SCATTER, .in = in,    .out = out, .count = count,
        .type = type, .in_counts = counts,     .root = root};
    return submit(job, &call, options, op);
}

int bpsr_all_to_all(bpsr_job *job, const void *in, void *out, size_t count, const size_t *in_counts,
                    const size_t *out_counts, bpsr_type type, const bpsr_options *options,
                    bpsr_op **op) {
    struct bpsr_call call = {__func__,
                             BPSR_COLLECTIVE_ALL_TO_ALL,
                             .in = in,
                             .out = out,
                             .count = count,
                             .type = type,
                             .in_counts = in_counts,
                             .out_counts = out_counts};
    return submit(job, &call, options, op);
}

int bpsr_send(bpsr_job *job, const void *in, size_t count, bpsr_type type, int destination,
              int64_t tag, const bpsr_options *options, bpsr_op **op) {
    struct bpsr_call call = {__func__,
                             BPSR_COLLECTIVE_MESSAGE,
                             .matching = BPSR_MATCH_SEND,
                             .in = in,
                             .count = count,
                             .type = type,
                             .peer = destination,
                             .tag = tag};
    return submit(job, &call, options, op);
}

int bpsr_receive(bpsr_job *job, void *out, size_t count, bpsr_type type, int source, int64_t tag,
                 const bpsr_options *options, bpsr_op **op) {
    struct bpsr_call call = {__func__,
                             BPSR_COLLECTIVE_MESSAGE,
                             .matching = BPSR_MATCH_RECEIVE,
                             .out = out,
                             .count = count,
                             .type = type,
                             .peer = source,
                             .tag = tag};
    return submit(job, &call, options, op);
}

int bpsr_join(bpsr_job *job, const bpsr_options *options, bpsr_op **op) {
    struct bpsr_call call = {__func__, BPSR_COLLECTIVE_JOIN, .matching = BPSR_MATCH_JOIN};
    return submit(job, &call, options, op);
}

int bpsr_share_weights(bpsr_job *job, void *weights, size_t count, bpsr_type type,
                       const bpsr_options *options, bpsr_op **op) {
    struct bpsr_call call = {__func__,       BPSR_COLLECTIVE_SHARE_WEIGHTS,
                             .in = weights,  .out = weights,
                             .count = count, .type = type};
    return submit(job, &call, options, op);
}

int bpsr_update_weights(bpsr_job *job, const void *delta, void *weights, size_t count,
                        bpsr_type type, const bpsr_options *options, bpsr_op **op) {
    struct bpsr_call call = {__func__,       BPSR_COLLECTIVE_UPDATE_WEIGHTS,
                             .in = delta,    .out = weights,
                             .count = count, .type = type};
    return submit(job, &call, options, op);
}

int bpsr_get_compression_state(bpsr_job *job, void **state, size_t *bytes,
                               const bpsr_options *options, bpsr_op **op) {
    struct bpsr_call call = {__func__, BPSR_COLLECTIVE_GET_STATE, .state = state,
                             .state_bytes = bytes};
    if (state != NULL && bytes != NULL) {
        *state = NULL;
        *bytes = 0;
    }
    return submit(job, &call, options, op);
}

int bpsr_set_compression_state(bpsr_job *job, const void *state, size_t bytes,
                               const bpsr_options *options, bpsr_op **op) {
    struct bpsr_call call = {__func__,
                             bytes > 0 ? BPSR_COLLECTIVE_SET_STATE : BPSR_COLLECTIVE_FREE_STATE,
                             .in = bytes > 0 ? state : NULL, .count = bytes};
    return submit(job, &call, options, op);
}

int bpsr_free_compression_state(bpsr_job *job, const bpsr_options *options, bpsr_op **op) {
    struct bpsr_call call = {__func__, BPSR_COLLECTIVE_FREE_STATE,
                             .matching = BPSR_MATCH_COLLECTIVE};
    return submit(job, &call, options, op);
}
