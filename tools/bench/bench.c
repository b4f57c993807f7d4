#include "bench.h"

#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/program.h"
#include "base/text.h"
#include "base/util.h"
#include "device.h"

void bench_join(struct bench *bench, const struct options *options, const char *const *settings) {
    *bench = (struct bench){.options = options};
    int64_t start_ns = now_ns();
    bench_require(bench, bpsr_init(&bench->job, BPSR_CONFIG(.settings = settings)));
    bench->join_ns = now_ns() - start_ns;
    bench->rank = bpsr_rank(bench->job);
    bench->size = bpsr_size(bench->job);
    if (options->memory == BPSR_MEMORY_CUDA)
        device_open(bench);
}

int bench_leave(struct bench *bench) {
    /* A launcher ends the other ranks when one fails, so all is said before any can leave. */
    if (bench->own_wrong > 0)
        fprintf(stderr,
                "bpsr-bench: rank %d got %" PRId64 " wrong element%s; unless the ranks' flags "
                "differ or --spoil is given, the fault is in bpsr or the hardware\n",
                bench->rank, bench->own_wrong, bpsr_plural(bench->own_wrong));
    if (fflush(stdout) != 0 || ferror(stdout))
        bench_fail(bench, "the report could not be written; check where standard output goes");
    int64_t all_wrong = bench_combine(bench, bench->own_wrong, BPSR_SUM);

    int status = bpsr_shutdown(bench->job);
    bench->job = NULL;
    bench_require(bench, status);
    if (bench->device != NULL)
        device_close(bench);
    /* all_wrong came through the library under test, so it can't clear this rank. */
    return all_wrong != 0 || bench->own_wrong != 0 ? BPSR_EXIT_FAILED : EXIT_SUCCESS;
}

void bench_fail(const struct bench *bench, const char *format, ...) {
    char reason[BPSR_FAULT_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(reason, sizeof reason, format, arguments);
    va_end(arguments);
    fflush(stdout);
    fprintf(stderr, "bpsr-bench: %s\n", reason);
    if (bench->job != NULL) {
        bpsr_abort(bench->job, reason);
        bpsr_shutdown(bench->job);
    }
    /* Not exit: a leak checker would report the callers' buffers, and hide the cause. */
    _exit(BPSR_EXIT_FAILED);
}

void bench_require(const struct bench *bench, int status) {
    if (status < 0)
        bench_fail(bench, "%s", bpsr_error());
}

void *bench_allocate(const struct bench *bench, size_t count, size_t item_bytes) {
    void *memory = calloc(count > 0 ? count : 1, item_bytes);
    if (memory == NULL)
        bench_fail(bench, "there is no memory for %.0f MiB; choose a smaller size",
                   (double)count * (double)item_bytes / BPSR_MIB);
    return memory;
}

bpsr_info bench_info(const struct bench *bench) {
    bpsr_info info = BPSR_INFO_INIT;
    bench_require(bench, bpsr_get_info(bench->job, &info));
    return info;
}

static void combine(const struct bench *bench, int64_t *values, size_t count, bpsr_rule rule) {
    bpsr_op *op;
    bench_require(bench,
                  bpsr_push_pull(bench->job, values, values, count, BPSR_INT64, rule, NULL, &op));
    bench_require(bench, bpsr_wait(op));
}

int64_t bench_combine(const struct bench *bench, int64_t value, bpsr_rule rule) {
    combine(bench, &value, 1, rule);
    return value;
}

int64_t *bench_gather(const struct bench *bench, int64_t value) {
    int64_t *values = bench_allocate(bench, (size_t)bench->size, sizeof *values);
    values[bench->rank] = value;
    combine(bench, values, (size_t)bench->size, BPSR_SUM);
    return values;
}

int64_t bench_start(const struct bench *bench) {
    bpsr_op *op;
    bench_require(bench, bpsr_barrier(bench->job, NULL, &op));
    bench_require(bench, bpsr_wait(op));
    return now_ns();
}

int64_t bench_stop(const struct bench *bench, int64_t elapsed_ns) {
    return bench_combine(bench, elapsed_ns, BPSR_MAX);
}

int64_t clock_ns(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * BPSR_SECOND + time.tv_nsec;
}

int64_t now_ns(void) {
    return clock_ns(CLOCK_MONOTONIC);
}

void sleep_until(int64_t deadline_ns) {
    const struct timespec deadline = {deadline_ns / BPSR_SECOND, deadline_ns % BPSR_SECOND};
    while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &deadline, NULL) == EINTR)
        continue;
}
