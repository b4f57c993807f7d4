/* Makes each call twice, on the GPU and in host memory, and compares the results. With the argument
 * "exact" they must have the same bits; otherwise NCCL's sums of floats may be rounded its way. */
#include "base/util.h"
#include "cuda/trainer.h"
#include "trial.h"

enum collective {
    PUSH_PULL,
    BROADCAST,
    REDUCE,
    ALL_GATHER,
    REDUCE_SCATTER,
    GATHER,
    SCATTER,
    ALL_TO_ALL,
    RING, /* A send to the next rank, and a receive from any. */
};

struct call {
    enum collective collective;
    bpsr_type type;
    bpsr_rule rule;
    bpsr_group *group;
    int rank, size, root;
    size_t count;
    bool in_place;
    size_t blocks[MOST_RANKS], sent[MOST_RANKS], received[MOST_RANKS];
};

static size_t total(const size_t *counts, int ranks) {
    size_t sum = 0;
    for (int rank = 0; rank < ranks; rank++)
        sum += counts[rank];
    return sum;
}

static void run(struct trial *trial, const struct call *call, void *in, void *out, bool on_gpu) {
    bpsr_options *options = BPSR_OPTIONS(.group = call->group, .memory = on_gpu,
                                         .stream = on_gpu ? trial->stream : NULL);
    bpsr_job *job = trial->job;
    size_t count = call->count, own = call->blocks[call->rank];
    bpsr_type type = call->type;
    bpsr_op *op = NULL, *sending = NULL;
    switch (call->collective) {
    case PUSH_PULL:
        REQUIRE_OK(bpsr_push_pull(job, in, out, count, type, call->rule, options, &op));
        break;
    case BROADCAST:
        REQUIRE_OK(bpsr_broadcast(job, out, count, type, call->root, options, &op));
        break;
    case REDUCE:
        REQUIRE_OK(bpsr_reduce(job, in, out, count, type, call->rule, call->root, options, &op));
        break;
    case ALL_GATHER:
        REQUIRE_OK(bpsr_all_gather(job, in, out, own, call->blocks, type, options, &op));
        break;
    case REDUCE_SCATTER:
        REQUIRE_OK(
            bpsr_reduce_scatter(job, in, out, own, call->blocks, type, call->rule, options, &op));
        break;
    case GATHER:
        REQUIRE_OK(bpsr_gather(job, in, out, own, call->blocks, type, call->root, options, &op));
        break;
    case SCATTER:
        REQUIRE_OK(bpsr_scatter(job, in, out, own, call->blocks, type, call->root, options, &op));
        break;
    case ALL_TO_ALL:
        REQUIRE_OK(
            bpsr_all_to_all(job, in, out, 0, call->sent, call->received, type, options, &op));
        break;
    case RING:
        REQUIRE_OK(
            bpsr_send(job, in, count, type, (call->rank + 1) % call->size, 7, options, &sending));
        REQUIRE_OK(bpsr_receive(job, out, count, type, BPSR_ANY_SOURCE, 7, options, &op));
        REQUIRE_OK(finish(sending));
        break;
    }
    REQUIRE_OK(finish(op));
}

static void require_alike(const struct trial *trial, const struct call *call, const uint8_t *ours,
                          const uint8_t *reference, size_t count) {
    bool may_round = strcmp(trial->argument, "exact") != 0 && is_float(call->type) &&
                     (call->rule == BPSR_SUM || call->rule == BPSR_AVG || call->rule == BPSR_PROD);
    size_t width = bpsr_type_size(call->type);
    if (count == 0 || memcmp(ours, reference, count * width) == 0)
        return;
    /* Each of size steps may be off by a unit in the last place of the largest partial result. */
    double largest = call->rule == BPSR_PROD ? ldexp(1, call->size) : 2.0 * call->size;
    for (size_t i = 0; i < count; i++) {
        if (may_round
                ? !(fabs(load_float(ours, i, call->type) - load_float(reference, i, call->type)) <=
                    ldexp(call->size * largest / (call->rule == BPSR_AVG ? call->size : 1),
                          -fraction_bits(call->type)))
                : memcmp(ours + i * width, reference + i * width, width) != 0)
            give_up(__FILE__, __LINE__, "element %zu of %zu differs: collective %d, %s, rule %d", i,
                    count, (int)call->collective, bpsr_type_name(call->type), (int)call->rule);
    }
}

/* Both buffers lie in one tensor with gaps around them, so a stray write shows too. */
static void compare(struct trial *trial, const struct call *call) {
    size_t all = total(call->blocks, call->size), own = call->blocks[call->rank];
    size_t in_count = call->count, out_count = call->count, width = bpsr_type_size(call->type);
    enum collective collective = call->collective;
    if (collective == ALL_GATHER || collective == GATHER)
        in_count = own, out_count = all;
    else if (collective == REDUCE_SCATTER || collective == SCATTER)
        in_count = all, out_count = own;
    else if (collective == ALL_TO_ALL)
        in_count = total(call->sent, call->size), out_count = total(call->received, call->size);
    size_t in = 1, out = in_count + 3, count = in_count + out_count + 5;
    if (call->in_place && collective <= REDUCE)
        out = in;
    else if (call->in_place && (collective == ALL_GATHER || collective == GATHER))
        in = out + total(call->blocks, call->rank);
    else if (call->in_place && collective < ALL_TO_ALL)
        out = in + total(call->blocks, call->rank);

    struct tensor tensor = tensor_new(trial, count * width);
    uint8_t *reference = malloc(tensor.bytes);
    REQUIRE(reference != NULL);
    fill_randomly(&trial->random, tensor.host, count, call->type);
    memcpy(reference, tensor.host, tensor.bytes);
    tensor_upload(trial, tensor, trial->stream);
    run(trial, call, tensor.gpu + in * width, tensor.gpu + out * width, true);
    tensor_download(trial, tensor, trial->stream);
    run(trial, call, reference + in * width, reference + out * width, false);
    CUDA(cuStreamSynchronize, trial->stream);
    require_alike(trial, call, tensor.host, reference, count);
    tensor_free(trial, tensor);
    free(reference);
}

void try_types(struct trial *trial) {
    uint64_t shared = 1;
    for (bpsr_type type = BPSR_FLOAT16; type <= BPSR_BOOL; type++) {
        for (bpsr_rule rule = BPSR_SUM; rule <= (is_float(type) ? BPSR_PROD : BPSR_BXOR); rule++) {
            size_t most =
                (rule <= BPSR_AVG ? (rule == BPSR_SUM ? 10 : 3) * trial->scale : trial->scale / 2) /
                bpsr_type_size(type);
            compare(trial,
                    &(struct call){PUSH_PULL, type, rule, .rank = trial->rank, .size = trial->size,
                                   .count = most - next_random(&shared) % (most / 4),
                                   .in_place = next_random(&shared) % 2});
        }
    }
}

static void try_in_group(struct trial *trial, bpsr_group *group, size_t most, uint64_t shared) {
    static const bpsr_type types[] = {BPSR_INT32, BPSR_FLOAT32, BPSR_INT16, BPSR_FLOAT64};
    struct call call = {.group = group,
                        .rank = group != NULL ? bpsr_group_rank(group) : trial->rank,
                        .size = group != NULL ? bpsr_group_size(group) : trial->size};
    for (; call.collective <= (call.size > 1 ? RING : ALL_TO_ALL); call.collective++) {
        bool combines = call.collective == PUSH_PULL || call.collective == REDUCE ||
                        call.collective == REDUCE_SCATTER;
        call.type = types[next_random(&shared) % BPSR_COUNT(types)];
        call.rule = !combines ? 0 : next_random(&shared) % 2 ? BPSR_SUM : BPSR_AVG;
        call.root = (int)(next_random(&shared) % (uint64_t)call.size);
        call.in_place = next_random(&shared) % 2;
        call.count = most - next_random(&shared) % (most / 2 + 1);
        for (int from = 0; from < call.size; from++) {
            call.blocks[from] =
                next_random(&shared) % 5 ? next_random(&shared) % (most / 2 + 1) : 0;
            for (int to = 0; to < call.size; to++) {
                size_t count = next_random(&shared) % 5 ? next_random(&shared) % (most / 3 + 1) : 0;
                call.sent[to] = from == call.rank ? count : call.sent[to];
                call.received[from] = to == call.rank ? count : call.received[from];
            }
        }
        compare(trial, &call);
    }
}

void try_collectives(struct trial *trial) {
    const size_t sizes[] = {0, 9, 5 * trial->scale};
    for (size_t i = 0; i < BPSR_COUNT(sizes); i++)
        try_in_group(trial, NULL, sizes[i], i);
    /* All ranks backwards, all but the first, the first two, and the first alone. */
    const int firsts[] = {trial->size - 1, trial->size - 1, 1, 0};
    const int counts[] = {trial->size, trial->size - 1, 2, 1};
    for (size_t i = 0; trial->size > 1 && i < BPSR_COUNT(firsts); i++) {
        int ranks[MOST_RANKS];
        bpsr_group *group;
        for (int member = 0; member < counts[i]; member++)
            ranks[member] = firsts[i] - member;
        if (trial->rank > firsts[i] || trial->rank <= firsts[i] - counts[i])
            continue;
        REQUIRE_OK(bpsr_group_create(trial->job, ranks, counts[i], NULL, &group));
        try_in_group(trial, group, trial->scale, 100 + i);
        bpsr_group_destroy(group);
    }
}

static void count_launches(struct trial *trial, struct call call, bool is_even) {
    call.type = BPSR_FLOAT32;
    call.rule = call.collective == REDUCE_SCATTER ? BPSR_AVG : 0;
    call.root = call.size - 1;
    /* A block is more than the largest batch. */
    for (int rank = 0; rank < call.size; rank++) {
        call.blocks[rank] = 9 * trial->scale + (is_even ? 0 : 3 * (size_t)rank);
        call.sent[rank] = call.blocks[rank] + (is_even ? 0 : (size_t)call.rank);
        call.received[rank] = call.blocks[0] + (is_even ? 0 : (size_t)(3 * call.rank + rank));
    }
    const char *own_call = call.collective == ALL_GATHER ? "ncclAllGather" : "ncclReduceScatter";
    __typeof__(&double_calls) calls = trial->doubles.calls;
    long launches = calls != NULL ? calls("ncclLaunch") : 0;
    long own_calls = calls != NULL ? calls(own_call) : 0;
    compare(trial, &call);
    if (calls != NULL && (launches = calls("ncclLaunch") - launches) != 1)
        give_up(__FILE__, __LINE__, "collective %d of %d ranks took %ld launches",
                (int)call.collective, call.size, launches);
    REQUIRE(calls == NULL ||
            calls(own_call) - own_calls == (is_even && call.collective <= REDUCE_SCATTER));
}

/* Each collective of blocks is one launch: among a machine's ranks, and backwards among all but the
 * first of them. Only the doubles count. */
void try_launches(struct trial *trial) {
    int ranks[MOST_RANKS], count = 0;
    for (int rank = trial->size - 1; rank >= 0; rank--) {
        if (trial->layout[rank] == trial->layout[trial->rank])
            ranks[count++] = rank;
    }
    for (int size = count; size >= count - 1 && size > 1 && trial->rank >= ranks[size - 1];
         size--) {
        struct call call = {.collective = ALL_GATHER, .rank = trial->rank, .size = size};
        if (size < trial->size) {
            REQUIRE_OK(bpsr_group_create(trial->job, ranks, size, NULL, &call.group));
            call.rank = bpsr_group_rank(call.group);
        }
        for (; call.collective <= ALL_TO_ALL; call.collective++) {
            for (int form = 0; form < 4; form++) {
                call.in_place = form / 2;
                count_launches(trial, call, form % 2);
            }
        }
        bpsr_group_destroy(call.group);
    }
    /* None of the threads that NCCL started for bpsr was taken for the trainer's. */
    REQUIRE(!bpsr_trainer_uses_nccl());
}

/* The first operation finds a rank that has no buffer, and so no GPU to give NCCL. */
void try_empty_start(struct trial *trial) {
    compare(trial, &(struct call){GATHER, BPSR_INT32, .rank = trial->rank, .size = trial->size});
    struct tensor tensor = addend_new(trial, 1, trial->rank == 0 ? 10 : 0, trial->stream);
    bpsr_op *op;
    REQUIRE_OK(bpsr_scatter(trial->job, tensor.gpu, tensor.gpu, tensor.bytes / 4,
                            (size_t[MOST_RANKS]){10}, BPSR_INT32, 0,
                            ON_GPU(.stream = trial->stream), &op));
    REQUIRE_OK(finish(op));
    addend_check(trial, tensor, 1, 1, trial->stream);
}

/* What bpsr promises and NCCL's plain rules would break. */
void try_extremes(struct trial *trial) {
    struct tensor tensor = tensor_new(trial, trial->scale);
    size_t count = tensor.bytes / sizeof(float);
    const struct call halves = {
        .type = BPSR_FLOAT16, .rule = BPSR_AVG, .rank = 0, .count = 2 * count};
    for (size_t i = 0; i < halves.count; i++)
        store_float(tensor.host, i, BPSR_FLOAT16, i % 2 ? 60000 : 0x1p-24);
    tensor_upload(trial, tensor, trial->stream);
    run(trial, &halves, tensor.gpu, tensor.gpu, true);
    tensor_download(trial, tensor, trial->stream);
    CUDA(cuStreamSynchronize, trial->stream);
    for (size_t i = 0; i < halves.count; i++)
        REQUIRE(load_float(tensor.host, i, BPSR_FLOAT16) == (i % 2 ? 60000 : 0x1p-24));

    float *floats = (float *)tensor.host;
    for (size_t i = 0; i < count; i++)
        floats[i] = i % (size_t)trial->size == (size_t)trial->rank ? NAN : 1;
    tensor_upload(trial, tensor, trial->stream);
    run(trial, &(struct call){.type = BPSR_FLOAT32, .rule = BPSR_MAX, .count = count}, tensor.gpu,
        tensor.gpu, true);
    tensor_download(trial, tensor, trial->stream);
    CUDA(cuStreamSynchronize, trial->stream);
    for (size_t i = 0; i < count; i++)
        REQUIRE(isnan(floats[i]));
    tensor_free(trial, tensor);
}
