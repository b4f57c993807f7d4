/* Times a push-pull on the GPU beside what bounds it: the copies, and the same in host memory. */
#include "base/util.h"
#include "reactor/wait.h"
#include "trial.h"

#define ROUNDS 7
#define TARGET 0.9

struct race {
    struct tensor tensor, other;
    CUstream second;
};

static void copy_both_ways(struct trial *trial, const struct race *race) {
    tensor_upload(trial, race->tensor, trial->stream);
    tensor_download(trial, race->other, race->second);
    CUDA(cuStreamSynchronize, trial->stream);
    CUDA(cuStreamSynchronize, race->second);
}

static void sum_on_host(struct trial *trial, const struct race *race) {
    REQUIRE_OK(finish(start_sum(
        trial, (struct tensor){.gpu = race->other.host, .bytes = race->other.bytes}, NULL)));
}

static void sum_on_gpu(struct trial *trial, const struct race *race) {
    REQUIRE_OK(finish(start_sum(trial, race->tensor, ON_GPU(.stream = trial->stream))));
}

static int by_time(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* The median, in GB of one rank's tensor a second, with all ranks at it at once. */
static double rate_of(struct trial *trial, const struct race *race,
                      void (*round)(struct trial *trial, const struct race *race)) {
    double seconds[ROUNDS];
    for (int i = 0; i < ROUNDS; i++) {
        meet(trial);
        int64_t start_ns = bpsr_clock_ns();
        round(trial, race);
        meet(trial);
        seconds[i] = bpsr_seconds(bpsr_clock_ns() - start_ns);
    }
    qsort(seconds, ROUNDS, sizeof *seconds, by_time);
    return (double)race->tensor.bytes / seconds[ROUNDS / 2] / 1e9;
}

/* It can't beat the slower of its bounds, so the target is a share of that. With the argument
 * "judged", missing it fails. */
void try_speed(struct trial *trial) {
    size_t count = 256 * trial->scale / sizeof(uint32_t);
    sum_once(trial, 1, count);
    struct race race = {addend_new(trial, 1, count, trial->stream),
                        addend_new(trial, 2, count, trial->stream), stream_new(trial)};
    CUDA(cuStreamSynchronize, trial->stream);
    double copies = rate_of(trial, &race, copy_both_ways);
    double host = rate_of(trial, &race, sum_on_host), gpu = rate_of(trial, &race, sum_on_gpu);
    tensor_free(trial, race.tensor);
    tensor_free(trial, race.other);
    CUDA(cuStreamDestroy, race.second);
    if (trial->rank != 0)
        return;
    double share = gpu / fmin(copies, host);
    printf("= %.0f%% of its bound, target %.0f%%: %.2f GB/s, two-way pinned copies %.2f, host "
           "memory %.2f\n",
           100 * share, 100 * TARGET, gpu, copies, host);
    fflush(stdout);
    REQUIRE(share >= TARGET || strcmp(trial->argument, "judged") != 0);
}
