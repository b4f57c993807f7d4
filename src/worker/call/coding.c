#include "worker/call/coding.h"

#include <math.h>

#include "worker/call/calls.h"

enum {
    SUSPICIOUS_SUMS = 100
};

static int check_numbers(const bpsr_options *options, struct bpsr_fault *fault) {
    if (!(options->momentum >= 0 && options->momentum < 1))
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT,
                         "momentum is %g, but it must be at least 0 and below 1",
                         options->momentum);
    if (!isfinite(options->learning_rate) || options->learning_rate < 0 ||
        !isfinite(options->loss_scale) || options->loss_scale < 0)
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT,
                         "learning_rate is %g and loss_scale %g, but each must be finite, and 0 or "
                         "more",
                         options->learning_rate, options->loss_scale);
    return 0;
}

static bool sums_floats(const struct bpsr_description *description) {
    return bpsr_collective_may_compress(description->collective) &&
           bpsr_type_is_float(description->type) &&
           (description->rule == BPSR_SUM || description->rule == BPSR_AVG);
}

static bool suits(const struct bpsr_context *context, bool may_keep_state) {
    return may_keep_state || !(context->compression.flags & BPSR_COMPRESSOR_FEEDBACK);
}

/* Why BPSR_COMPRESSION has left a sum alone. A later one explains more than an earlier. */
enum unheeded {
    UNHEEDED_NONE,
    UNHEEDED_UNMARKED,
    UNHEEDED_SMALL,
    UNHEEDED_OVERRIDDEN,
    UNHEEDED_FEEDBACK
};

static void warn_unheeded(struct bpsr_calls *calls) {
    static const char *const causes[] = {
        [UNHEEDED_UNMARKED] = ("no call is marked as a gradient; set the option gradient or, with "
                               "DDP, run under -m bpsr.torch or register "
                               "bpsr.torch.compression_hook. FSDP1 and DeepSpeed mark none"),
        [UNHEEDED_SMALL] = "every gradient is smaller than BYTEPS_MIN_COMPRESS_BYTES",
        [UNHEEDED_OVERRIDDEN] = "the program names its own compressor",
        [UNHEEDED_FEEDBACK] = "a reduce-scatter has no error feedback; use bf16, fp16 or int8"};
    if (calls->context->roster.node == 0)
        bpsr_log(&calls->context->log, BPSR_LOG_WARNING,
                 "BPSR_COMPRESSION has had no effect, because %s", causes[calls->unheeded_cause]);
}

/* own is the compressor that the call names, if it does. "none" says that the caller knows. */
static void watch_for_gradients(const bpsr_options *options, const struct bpsr_op *op,
                                const struct bpsr_compression *own, bool may_keep_state) {
    const struct bpsr_context *context = op->context;
    struct bpsr_calls *calls = op->calls;
    if (context->compression.method == BPSR_METHOD_NONE)
        return;
    bool is_large = op->bytes >= (uint64_t)context->settings.least_compressed_bytes;
    int cause = UNHEEDED_NONE;
    if (options->compression != NULL)
        cause = own->method == BPSR_METHOD_NONE ? UNHEEDED_NONE : UNHEEDED_OVERRIDDEN;
    else if (!options->gradient)
        cause = UNHEEDED_UNMARKED;
    else if (!suits(context, may_keep_state))
        cause = UNHEEDED_FEEDBACK;
    else if (!is_large)
        cause = UNHEEDED_SMALL;
    if (cause > calls->unheeded_cause)
        calls->unheeded_cause = cause;
    if (cause == UNHEEDED_NONE)
        calls->unheeded_sums = INT64_MIN;
    else if (is_large && ++calls->unheeded_sums == SUSPICIOUS_SUMS)
        warn_unheeded(calls);
}

void bpsr_coding_end(struct bpsr_calls *calls) {
    if (calls->unheeded_cause != UNHEEDED_NONE && calls->unheeded_sums >= 0 &&
        calls->unheeded_sums < SUSPICIOUS_SUMS)
        warn_unheeded(calls);
}

static int choose(const bpsr_options *options, const struct bpsr_op *op,
                  struct bpsr_compression *chosen, struct bpsr_fault *fault) {
    *chosen = (struct bpsr_compression){0};
    if (options->compression != NULL &&
        bpsr_compression_parse(chosen, options->compression, "compression", fault) != 0)
        return fault->status;
    if (!sums_floats(&op->description))
        return chosen->method == BPSR_METHOD_NONE && options->momentum == 0
                   ? 0
                   : bpsr_fail(
                         fault, BPSR_ERR_ARGUMENT,
                         "compression and momentum are only for a push-pull or a reduce-scatter "
                         "that sums or averages a floating-point type");
    bool may_keep_state =
        op->description.collective == BPSR_COLLECTIVE_PUSH_PULL && !op->is_transient;
    if (!may_keep_state && ((chosen->flags & BPSR_COMPRESSOR_FEEDBACK) || options->momentum != 0))
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT,
                         "a reduce-scatter or a transient name has no error feedback or momentum; "
                         "use bf16, fp16 or int8, or add ef=0");
    watch_for_gradients(options, op, chosen, may_keep_state);
    if (options->compression == NULL && options->gradient && suits(op->context, may_keep_state))
        *chosen = op->context->compression;
    if (chosen->method == BPSR_METHOD_NONE ||
        op->bytes < (uint64_t)op->context->settings.least_compressed_bytes)
        *chosen = (struct bpsr_compression){.method = options->momentum != 0 ? BPSR_METHOD_FLOAT32
                                                                             : BPSR_METHOD_NONE};
    return 0;
}

int bpsr_coding_describe(const bpsr_options *options, struct bpsr_op *op,
                         struct bpsr_fault *fault) {
    struct bpsr_description *description = &op->description;
    struct bpsr_compression chosen;
    if (check_numbers(options, fault) != 0 || choose(options, op, &chosen, fault) != 0)
        return fault->status;
    if (chosen.method == BPSR_METHOD_NONE || description->count == 0)
        return 0;
    uint32_t blocks =
        description->collective == BPSR_COLLECTIVE_REDUCE_SCATTER ? bpsr_op_size(op) : 1;
    description->compressor = bpsr_compressor_for(&chosen, (description->count - 1) / blocks + 1);
    description->momentum = fabsf(options->momentum);
    if (!bpsr_description_has_state(description))
        return 0;
    if (op->name[0] == '\0')
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT,
                         "error feedback and momentum are kept by name, so the call needs one");
    description->pace.loss_scale = fabsf(options->loss_scale);
    if (description->compressor.flags & BPSR_COMPRESSOR_FEEDBACK)
        description->pace.learning_rate = fabsf(options->learning_rate);
    return 0;
}

static void add_state(struct bpsr_coding *coding, const struct bpsr_op *op) {
    const struct bpsr_account *account = op->account;
    const struct bpsr_description *description = &op->description;
    size_t first = coding->first_record * coding->compressor.record_elements;
    if (account->residual != NULL) {
        coding->residual = account->residual + first;
        coding->residual_factor = bpsr_residual_factor(account->pace, description->pace);
    }
    if (description->momentum != 0) {
        coding->velocity = account->velocity + first;
        coding->momentum = description->momentum;
        coding->velocity_factor =
            (float)(description->momentum *
                    bpsr_pace_ratio(description->pace.loss_scale, account->pace.loss_scale));
    }
}

static bool encode(struct bpsr_partition *partition, struct bpsr_coding *coding) {
    const struct bpsr_op *op = partition->op;
    if ((partition->records.coded = malloc(partition->visit.bytes)) == NULL)
        return false;
    partition->visit.in = partition->visit.out = partition->records.coded;
    if (op->account != NULL)
        add_state(coding, op);
    bpsr_encode(coding, partition->records.coded,
                partition->records.is_carried ? bpsr_coding_local_sum(partition) : partition->in,
                op->description.type);
    return true;
}

bool bpsr_coding_run(struct bpsr_partition *partition, bool decodes) {
    const struct bpsr_op *op = partition->op;
    struct bpsr_pool *pool = &partition->core->pool;
    bpsr_type type = op->description.type;
    struct bpsr_coding coding = {.kernels = op->context->kernels,
                                 .compressor = op->description.compressor,
                                 .scratch = bpsr_pool_get(pool, BPSR_CODING_SCRATCH_BYTES),
                                 .count = partition->bytes / bpsr_type_size(type),
                                 .first_record = partition->records.first,
                                 .name = op->draw.name,
                                 .call = op->draw.call,
                                 .stream = partition->records.stream};
    if (coding.scratch == NULL)
        return false;
    int64_t *times_ns = partition->records.times_ns[decodes];
    times_ns[0] = op->is_traced ? bpsr_clock_ns() : 0;
    bool is_done = decodes || encode(partition, &coding);
    if (decodes) {
        if (partition->out != NULL)
            bpsr_decode(&coding, partition->out, type, partition->records.coded);
        free(partition->records.coded);
        partition->records.coded = NULL;
    }
    times_ns[1] = op->is_traced ? bpsr_clock_ns() : 0;
    bpsr_pool_put(pool, coding.scratch, BPSR_CODING_SCRATCH_BYTES);
    return is_done;
}
