/* The calls that start operations. They run on the caller's thread, and only check and post. */
#include <inttypes.h>

#include "ops/reduce.h"
#include "worker/abi.h"
#include "worker/job.h"
#include "worker/queue.h"

/* A call, before it is known to be good. */
struct call {
    const char *function;
    struct bpsr_description description;
    bpsr_type type;
    bpsr_rule rule;
    const void *in;
    void *out;
    bpsr_options options;
};

static int check_options(const bpsr_options *options, bool has_handle, struct bpsr_fault *fault) {
    if (!has_handle && options->queue == NULL)
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT,
                         "op is NULL and there is no queue, so nobody could wait for the result");
    if (has_handle && options->queue != NULL)
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT,
                         "op must be NULL when there is a queue, which gives the handle instead");
    if (options->group != NULL)
        return bpsr_fail(fault, BPSR_ERR_UNSUPPORTED, "this version has no groups; leave it NULL");
    if (options->memory == BPSR_MEMORY_CUDA)
        return bpsr_fail(fault, BPSR_ERR_UNSUPPORTED,
                         "this build has no CUDA support; copy the tensor to host memory");
    if (options->memory != BPSR_MEMORY_HOST || options->stream != NULL)
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT,
                         "memory must be a bpsr_memory, and host memory has no stream");
    return 0;
}

static int check_tensor(const bpsr_job *job, const struct call *call, struct bpsr_fault *fault) {
    const struct bpsr_description *description = &call->description;
    size_t element_bytes = bpsr_type_size(call->type);
    if (element_bytes == 0)
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT, "%d is not a bpsr_type", (int)call->type);
    if (description->count > PTRDIFF_MAX / element_bytes / 1024)
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT, "a count of %" PRIu64 " can't fit in memory",
                         description->count);
    uint64_t bytes = description->count * element_bytes;
    if (bytes > 0 && (call->in == NULL || call->out == NULL))
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT, "a buffer is NULL, with a count of %" PRIu64,
                         description->count);
    if (description->collective == BPSR_COLLECTIVE_BROADCAST) {
        if (description->root < 0 || (uint32_t)description->root >= job->roster.size)
            return bpsr_fail(fault, BPSR_ERR_ARGUMENT, "the root is %d, but the ranks are 0 to %u",
                             description->root, job->roster.size - 1);
        return 0;
    }
    if (bpsr_rule_name(call->rule) == NULL)
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT, "%d is not a bpsr_rule", (int)call->rule);
    if (!bpsr_rule_applies(call->rule, call->type))
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT, "the rule %s needs an integer type, not %s",
                         bpsr_rule_name(call->rule), bpsr_type_name(call->type));
    uintptr_t in = (uintptr_t)call->in, out = (uintptr_t)call->out;
    if (in != out && in < out + bytes && out < in + bytes)
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT, "in and out overlap without being the same");
    return 0;
}

static int check(const bpsr_job *job, struct call *call, const bpsr_options *options,
                 bool has_handle, struct bpsr_fault *fault) {
    if (bpsr_abi_read(&call->options, sizeof call->options, options, "bpsr_options", fault) != 0 ||
        check_options(&call->options, has_handle, fault) != 0)
        return fault->status;
    if (!bpsr_job_has_started(job))
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT,
                         "the job hasn't assembled yet; call bpsr_init_wait first");
    return call->description.collective == BPSR_COLLECTIVE_BARRIER ? 0
                                                                   : check_tensor(job, call, fault);
}

static void fill_identity(struct bpsr_op *op, const bpsr_options *options) {
    const char *name = options->name != NULL ? options->name : "";
    op->series = bpsr_id_of_text(name);
    bpsr_text_copy(op->name, sizeof op->name, name);
    op->timeout_ms = options->timeout_ms != 0
                         ? options->timeout_ms
                         : (uint32_t)(op->job->settings.op_timeout_ns / BPSR_MILLISECOND);
}

static void fill_accepted(struct bpsr_op *op, const struct call *call) {
    op->description = call->description;
    op->description.type = (uint8_t)call->type;
    op->description.rule = (uint8_t)call->rule;
    op->description.layout = call->options.layout;
    op->bytes = call->description.count * bpsr_type_size(call->type);
    bool broadcast = call->description.collective == BPSR_COLLECTIVE_BROADCAST;
    bool is_root = (uint32_t)call->description.root == op->job->roster.node;
    op->in = !broadcast || is_root ? call->in : NULL;
    op->out = !broadcast || !is_root ? call->out : NULL;
    op->priority = call->options.priority;
    op->user = call->options.user;
    op->queue = call->options.queue;
    if (op->queue != NULL)
        bpsr_queue_expect(op->queue);
    else
        atomic_store_explicit(&op->references, 2, memory_order_relaxed);
}

static int submit(bpsr_job *job, struct call *call, const bpsr_options *options, bpsr_op **handle) {
    struct bpsr_fault *fault = bpsr_thread_fault();
    if (handle != NULL)
        *handle = NULL;
    int status = bpsr_job_check(job);
    if (status != 0)
        return status;
    if (options != NULL &&
        !bpsr_abi_is_readable(options->struct_size, offsetof(bpsr_options, priority))) {
        /* Without its name the call can't be counted, and the next would meet the peers' last. */
        bpsr_fail(fault, BPSR_ERR_ARGUMENT,
                  "%s: bpsr_options.struct_size is %zu; start from BPSR_OPTIONS_INIT",
                  call->function, options->struct_size);
        bpsr_job_abort(job, fault);
        return BPSR_ERR_ARGUMENT;
    }
    struct bpsr_op *op = bpsr_op_new(job);
    if (op == NULL) {
        /* With nothing to carry the refusal, this rank's counts would fall behind its peers'. */
        bpsr_fail(fault, BPSR_ERR_RESOURCE,
                  "%d operations are in flight or unreleased, which is the limit; call bpsr_wait "
                  "on each",
                  BPSR_MAX_OPERATIONS);
        bpsr_job_abort(job, fault);
        return BPSR_ERR_RESOURCE;
    }
    status = check(job, call, options, handle != NULL, fault);
    fill_identity(op, &call->options);
    if (status == 0) {
        fill_accepted(op, call);
        if (handle != NULL)
            *handle = op;
    } else {
        /* It still goes out, empty, to use up its count and to fail its peers' calls. */
        bpsr_fail(fault, status, "%s: %s", call->function, fault->text);
        op->refusal = strdup(fault->text);
    }
    bpsr_pipeline_post(op);
    return status;
}

int bpsr_push_pull(bpsr_job *job, const void *in, void *out, size_t count, bpsr_type type,
                   bpsr_rule rule, const bpsr_options *options, bpsr_op **op) {
    struct call call = {.function = __func__,
                        .description = {.collective = BPSR_COLLECTIVE_PUSH_PULL, .count = count},
                        .type = type,
                        .rule = rule,
                        .in = in,
                        .out = out};
    return submit(job, &call, options, op);
}

int bpsr_broadcast(bpsr_job *job, void *buffer, size_t count, bpsr_type type, int root,
                   const bpsr_options *options, bpsr_op **op) {
    struct call call = {
        .function = __func__,
        .description = {.collective = BPSR_COLLECTIVE_BROADCAST, .count = count, .root = root},
        .type = type,
        .in = buffer,
        .out = buffer};
    return submit(job, &call, options, op);
}

int bpsr_barrier(bpsr_job *job, const bpsr_options *options, bpsr_op **op) {
    struct call call = {.function = __func__, .description.collective = BPSR_COLLECTIVE_BARRIER};
    return submit(job, &call, options, op);
}
