#include "pslite.h"

#include <inttypes.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>

#include "base/program.h"
#include "base/util.h"
#include "sched/daemon.h"
#include "server/daemon.h"
#include "tensor.h"

/* ps-lite's keys, as equal stretches of one buffer. */
struct keys {
    struct tensor tensor;
    int64_t count;
    size_t key_elements;
};

/* Sums over rounds: of the slowest rank's time, and of this rank's keys' latencies. */
struct tally {
    int64_t rounds, elapsed_ns, latency_ns;
};

/* One line on standard error, after a prefix like ps-lite's. */
BPSR_PRINTF(1, 2) static void say(const char *format, ...) {
    char text[256], clock_text[16];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    time_t now = time(NULL);
    struct tm local;
    strftime(clock_text, sizeof clock_text, "%H:%M:%S", localtime_r(&now, &local));
    fprintf(stderr, "[%s] bpsr-bench: %s\n", clock_text, text);
}

static bpsr_op *submit_key(const struct keys *keys, int64_t key, bpsr_queue *queue) {
    char name[32];
    snprintf(name, sizeof name, "key.%" PRId64, key);
    return tensor_submit(&keys->tensor, (size_t)key * keys->key_elements, keys->key_elements,
                         BPSR_OPTIONS(.name = name, .queue = queue));
}

/* One key after another. */
static void blocking_round(struct keys *keys, struct tally *tally) {
    const struct bench *bench = keys->tensor.bench;
    tensor_fill(&keys->tensor);
    int64_t start_ns = bench_start(bench);
    for (int64_t key = 0; key < keys->count; key++)
        bench_require(bench, bpsr_wait(submit_key(keys, key, NULL)));
    tally->elapsed_ns += bench_stop(bench, now_ns() - start_ns);
    tally->rounds++;
    tensor_check(&keys->tensor);
}

/* All keys at once. The sum of their latencies is their ends less their starts, in any pairing. */
static void pipelined_round(struct keys *keys, bpsr_queue *queue, struct tally *tally) {
    const struct bench *bench = keys->tensor.bench;
    tensor_fill(&keys->tensor);
    int64_t start_ns = bench_start(bench);
    for (int64_t key = 0; key < keys->count; key++) {
        tally->latency_ns -= now_ns() - start_ns;
        submit_key(keys, key, queue);
    }
    for (int64_t finished = 0; finished < keys->count;) {
        bpsr_op *ops[64];
        int count = bpsr_queue_reap(queue, ops, (int)BPSR_COUNT(ops), -1);
        bench_require(bench, count);
        tally->latency_ns += count * (now_ns() - start_ns);
        for (int i = 0; i < count; i++)
            bench_require(bench, bpsr_wait(ops[i]));
        finished += count;
    }
    tally->elapsed_ns += bench_stop(bench, now_ns() - start_ns);
    tally->rounds++;
    tensor_check(&keys->tensor);
}

static void push_then_pull(struct keys *keys, const struct options *options) {
    static const char *const phases[] = {"push", "pull"};
    for (size_t phase = 0; phase < BPSR_COUNT(phases); phase++) {
        struct tally tally = {0};
        while (tally.rounds < options->pslite.repeat)
            blocking_round(keys, &tally);
        say("%s %" PRId64 " bytes to each server, repeat=%" PRId64 ", total_time=%.3fms",
            phases[phase], options->pslite.bytes, tally.rounds, (double)tally.elapsed_ns / 1e6);
    }
}

static void report_goodput(struct keys *keys, const struct options *options,
                           const struct bpsr_settings *settings) {
    static const char *const banners[] = {[PSLITE_PUSH_PULL] = "PUSH_PULL",
                                          [PSLITE_PUSH_ONLY] = "PUSH_ONLY",
                                          [PSLITE_PULL_ONLY] = "PULL_ONLY"};
    const struct bench *bench = keys->tensor.bench;
    say("========= %s mode =========", banners[options->pslite.mode]);
    say("========= msg_size=%" PRId64 " bytes =========", options->pslite.bytes);
    bpsr_queue *queue;
    bench_require(bench, bpsr_queue_create(&queue));
    for (int64_t left = settings->bench_total_rounds; left > 0;) {
        struct tally tally = {0};
        while (tally.rounds < bpsr_min(settings->bench_log_rounds, left))
            pipelined_round(keys, queue, &tally);
        left -= tally.rounds;
        double exchanges = (double)keys->count * (double)tally.rounds;
        say("[0]\tApplication goodput: %.6f Gbps.\tAvg latency = %.0f ns per key",
            8 * (double)options->pslite.bytes * exchanges / (double)tally.elapsed_ns,
            (double)tally.latency_ns / exchanges);
        /* The run is all but endless, so a wrong result can't wait for its end. */
        if (bench_combine(bench, bench->own_wrong, BPSR_SUM) != 0)
            break;
    }
    bpsr_queue_destroy(queue);
}

static int run_worker(const struct options *options, const struct bpsr_settings *settings) {
    const char *const overrides[] = {
        "BYTEPS_FORCE_DISTRIBUTED=1",
        "BPSR_SHM=0",
        settings->server_count > 0 ? "BPSR_EMBED_SERVER=0" : NULL,
        NULL,
    };
    struct bench bench;
    bench_join(&bench, options, overrides);

    int64_t key_bytes = options->pslite.bytes;
    bpsr_type type = key_bytes % sizeof(float) == 0 ? BPSR_FLOAT32 : BPSR_UINT8;
    struct pattern pattern;
    pattern_init(&pattern, &(struct pattern_spec){type, BPSR_SUM, bench.rank, bench.size,
                                                  PATTERN_COMBINED, (uint64_t)options->seed});
    bool blocking = options->pslite.mode == PSLITE_PUSH_THEN_PULL;
    struct keys keys = {
        .count = bpsr_max(bench_info(&bench).servers, 1) *
                 (blocking ? 1 : settings->bench_keys_per_server),
        .key_elements = (size_t)key_bytes / pattern.element_bytes,
    };
    if (key_bytes > INT64_MAX / keys.count)
        bench_fail(&bench, "the keys can't fit in memory; lower LEN or NUM_KEY_PER_SERVER");
    keys.tensor = tensor_create(&bench, &pattern, keys.count * key_bytes);

    blocking_round(&keys, &(struct tally){0}); /* ps-lite's untimed first push. */
    if (blocking)
        push_then_pull(&keys, options);
    else
        report_goodput(&keys, options, settings);
    tensor_destroy(&keys.tensor);
    return bench_leave(&bench);
}

int pslite_run(const struct options *options, const struct bpsr_settings *settings) {
    if (settings->role == BPSR_ROLE_WORKER)
        return run_worker(options, settings);
    signal(SIGPIPE, SIG_IGN); /* As in the daemons: a closed log must not end the job. */
    bpsr_program_raise_descriptor_limit();
    return settings->role == BPSR_ROLE_SERVER ? bpsr_server_run(settings, NULL)
                                              : bpsr_sched_run(settings);
}
