/* Times a push-pull on the GPU beside what bounds it: the copies, and the same in host memory. */
#include "base/util.h"
#include "reactor/wait.h"
#include "trial.h"

#define ROUNDS 7
#define TARGET 0.7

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

/* With the argument "judged", missing the target fails. */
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
    bool applies = copies <= host, is_met = gpu >= TARGET * copies;
    printf("%.0f MiB, GB/s a rank: two-way pinned copies %.2f, host push-pull %.2f, CUDA push-pull "
           "%.2f\n%.0f%% of the copies and %.0f%% of the host's rate; the target of %.0f%% of the "
           "copies %s\n",
           (double)race.tensor.bytes / (double)BPSR_MIB, copies, host, gpu, 100 * gpu / copies,
           100 * gpu / host, 100 * TARGET,
           is_met    ? "is met"
           : applies ? "is MISSED"
                     : "doesn't apply, since the host's sum is the bottleneck");
    fflush(stdout);
    REQUIRE(is_met || !applies || strcmp(trial->argument, "judged") != 0);
}
