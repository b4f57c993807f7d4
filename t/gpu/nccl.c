/* Scenarios on how bpsr uses NCCL: how often it launches, for which ranks, and beside a trainer
 * that has a communicator of its own. */
#include <nccl.h>
#include <unistd.h>

#include "base/util.h"
#include "cuda/trainer.h"
#include "trial.h"

#define EVERYONE (~0u)

static long calls_of(const struct trial *trial, const char *call) {
    return trial->doubles.calls != NULL ? trial->doubles.calls(call) : 0;
}

/* ---- Groups ---- */

/* NULL for a rank that is not in the mask. */
static bpsr_group *group_of(struct trial *trial, unsigned mask) {
    int ranks[MOST_RANKS], count = 0;
    bpsr_group *group = NULL;
    for (int rank = 0; rank < trial->size; rank++) {
        if (mask >> rank & 1)
            ranks[count++] = rank;
    }
    if (mask >> trial->rank & 1)
        REQUIRE_OK(bpsr_group_create(trial->job, ranks, count, NULL, &group));
    return group;
}

/* Those of the mask on this machine, if they are this rank and some other; else 0. */
static unsigned clique_in(const struct trial *trial, unsigned mask) {
    for (int rank = 0; rank < trial->size; rank++) {
        if (trial->layout[rank] != trial->layout[trial->rank])
            mask &= ~(1u << rank);
    }
    return mask >> trial->rank & 1 && mask != 1u << trial->rank ? mask : 0;
}

/* The first scenario of four ranks. Groups that overlap sum at once, each rank starting with
 * another. Those that differ only on other machines share a communicator. */
void try_groups(struct trial *trial) {
    static const unsigned masks[] = {0x3, 0x6, 0x5, 0xe, 0xb, 0xc};
    bpsr_group *groups[BPSR_COUNT(masks)];
    struct tensor tensors[BPSR_COUNT(masks)];
    bpsr_op *ops[BPSR_COUNT(masks)];
    unsigned cliques = 0;
    for (size_t i = 0; i < BPSR_COUNT(masks); i++)
        groups[i] = group_of(trial, masks[i]);
    for (uint64_t round = 0; round < 3; round++) {
        for (size_t turn = 0; turn < BPSR_COUNT(masks); turn++) {
            size_t i = (turn + 2 * (size_t)trial->rank) % BPSR_COUNT(masks);
            if (groups[i] == NULL)
                continue;
            tensors[i] = addend_new(trial, round + i, 9 * trial->scale + i, trial->stream);
            ops[i] =
                start_sum(trial, tensors[i], ON_GPU(.stream = trial->stream, .group = groups[i]));
        }
        for (size_t i = 0; i < BPSR_COUNT(masks); i++) {
            if (groups[i] == NULL)
                continue;
            REQUIRE_OK(finish(ops[i]));
            addend_check(trial, tensors[i], round + i, masks[i], trial->stream);
        }
    }
    for (size_t i = 0; i < BPSR_COUNT(masks); i++) {
        cliques |= 1u << clique_in(trial, masks[i]);
        bpsr_group_destroy(groups[i]);
    }
    REQUIRE(trial->doubles.calls == NULL ||
            calls_of(trial, "ncclCommInitRankConfig") == __builtin_popcount(cliques >> 1));
}

/* The argument is a mask of ranks, which sum with NCCL while the rest shut down. */
void try_remaining(struct trial *trial) {
    unsigned mask = (unsigned)strtoul(trial->argument, NULL, 0);
    bpsr_group *group = group_of(trial, mask);
    if (group == NULL)
        return;
    long before = calls_of(trial, "ncclLaunch");
    for (uint64_t seed = 0; seed < 5; seed++) {
        struct tensor tensor = addend_new(trial, seed, 3 * trial->scale, trial->stream);
        usleep(20 * 1000);
        REQUIRE_OK(
            finish(start_sum(trial, tensor, ON_GPU(.stream = trial->stream, .group = group))));
        addend_check(trial, tensor, seed, mask, trial->stream);
    }
    bpsr_group_destroy(group);
    REQUIRE(trial->doubles.calls != NULL);
    REQUIRE((calls_of(trial, "ncclLaunch") > before) == (clique_in(trial, mask) != 0));
}

/* ---- The trainer's own communicator ---- */

#define OWN_NCCL(X)                                                                                \
    X(ncclGetUniqueId)                                                                             \
    X(ncclCommInitRankConfig)                                                                      \
    X(ncclCommGetAsyncError)                                                                       \
    X(ncclAllReduce)                                                                               \
    X(ncclCommFinalize)                                                                            \
    X(ncclCommDestroy)

struct own_nccl {
    struct {
        OWN_NCCL(BPSR_SYMBOL_FIELD)
    } calls;
    ncclComm_t comm;
    CUstream stream;
};

static void settle(const struct own_nccl *own, ncclResult_t state) {
    while (state == ncclInProgress)
        REQUIRE(own->calls.ncclCommGetAsyncError(own->comm, &state) == ncclSuccess);
    REQUIRE(state == ncclSuccess);
}

static void own_open(struct trial *trial, struct own_nccl *own) {
    static const char *const names[] = {OWN_NCCL(BPSR_SYMBOL_TEXT)};
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ncclUniqueId id = {0};
    bpsr_op *op;
    config.blocking = 0;
    void *library = dlopen(BPSR_NCCL_LIBRARY, RTLD_NOW);
    REQUIRE(library != NULL);
    REQUIRE(bpsr_symbols_find(library, names, BPSR_COUNT(names), &own->calls) == NULL);
    REQUIRE(trial->rank != 0 || own->calls.ncclGetUniqueId(&id) == ncclSuccess);
    REQUIRE_OK(bpsr_broadcast(trial->job, &id, sizeof id, BPSR_UINT8, 0,
                              BPSR_OPTIONS(.name = "the trainer's id"), &op));
    REQUIRE_OK(finish(op));
    settle(own,
           own->calls.ncclCommInitRankConfig(&own->comm, trial->size, id, trial->rank, &config));
    own->stream = stream_new(trial);
}

static void own_sum(const struct own_nccl *own, struct tensor tensor) {
    settle(own, own->calls.ncclAllReduce(tensor.gpu, tensor.gpu, tensor.bytes / 4, ncclInt32,
                                         ncclSum, own->comm, own->stream));
}

static void own_close(struct trial *trial, const struct own_nccl *own) {
    settle(own, own->calls.ncclCommFinalize(own->comm));
    REQUIRE(own->calls.ncclCommDestroy(own->comm) == ncclSuccess);
    CUDA(cuStreamDestroy, own->stream);
}

/* The trainer's sum goes first on some ranks and last on the others, while bpsr's are in flight.
 * With the argument "later", it makes its communicator only once bpsr's kernels are running. With
 * "waiting", some ranks wait for bpsr before they launch theirs, so copies must pass a spinning
 * kernel. */
void try_trainer(struct trial *trial) {
    bool is_later = strcmp(trial->argument, "later") == 0;
    /* A double's kernel holds up no copy, so there the order can always be made certain. */
    bool waits = strcmp(trial->argument, "waiting") == 0 || trial->doubles.calls != NULL;
    struct own_nccl own;
    if (is_later)
        sum_once(trial, 1, trial->scale);
    else
        own_open(trial, &own);
    REQUIRE(!is_later || !bpsr_trainer_uses_nccl());
    for (uint64_t step = 0; step < 4; step++) {
        bool opens = is_later && step == 0;
        struct tensor ours =
            addend_new(trial, step, (opens ? 99 : 9) * trial->scale, trial->stream);
        struct tensor theirs = addend_new(trial, 10 + step, trial->scale, trial->stream);
        CUDA(cuStreamSynchronize, trial->stream);
        long launches = calls_of(trial, "ncclLaunch");
        bool goes_first = !opens && (trial->rank + step) % 2 == 0;
        if (goes_first)
            own_sum(&own, theirs);
        bpsr_op *op = start_sum(trial, ours, ON_GPU(.stream = trial->stream));
        if (opens) {
            while (trial->doubles.calls != NULL && calls_of(trial, "ncclLaunch") == launches)
                usleep(50);
            own_open(trial, &own);
            launches = calls_of(trial, "ncclLaunch");
        }
        if (!goes_first && !opens && waits)
            REQUIRE_OK(bpsr_wait_for(op, PATIENCE_MS));
        if (!goes_first)
            own_sum(&own, theirs);
        REQUIRE_OK(finish(op));
        addend_check(trial, theirs, 10 + step, EVERYONE, own.stream);
        addend_check(trial, ours, step, EVERYONE, trial->stream);
        REQUIRE(trial->doubles.calls == NULL || calls_of(trial, "ncclLaunch") == launches + 1);
    }
    REQUIRE(bpsr_trainer_uses_nccl());
    own_close(trial, &own);
}

/* Only the last rank's trainer uses NCCL, and only from now on. No rank of its machine may. */
void try_one_trainer(struct trial *trial) {
    static const char *const names[] = {"ncclGetUniqueId"};
    __typeof__(&ncclGetUniqueId) get_unique_id;
    ncclUniqueId id;
    int last = trial->size - 1;
    REQUIRE(bpsr_symbols_find(dlopen(BPSR_NCCL_LIBRARY, RTLD_NOW), names, 1,
                              (void *)&get_unique_id) == NULL);
    REQUIRE(trial->rank != last || get_unique_id(&id) == ncclSuccess);
    long launches = calls_of(trial, "ncclLaunch");
    sum_once(trial, 1, 3 * trial->scale);
    REQUIRE((calls_of(trial, "ncclLaunch") == launches) ==
            (trial->layout[trial->rank] == trial->layout[last]));
}

void call_nccl_out_of_order(struct trial *trial, struct tensor tensor) {
    struct own_nccl own;
    CUDA(cuStreamSynchronize, trial->stream);
    own_open(trial, &own);
    for (size_t call = 0; call < 2; call++)
        own_sum(&own, (struct tensor){.gpu = tensor.gpu, .bytes = 4 << (call + trial->rank) % 2});
    CUDA(cuStreamSynchronize, own.stream);
}
