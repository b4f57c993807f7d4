#include "base/util.h"
#include "workloads.h"

struct times {
    int64_t large_ns, urgent_ns;
};

/* Notes when the next operation finishes, where its user pointer says. False on a timeout. */
static bool reap(const struct bench *bench, bpsr_queue *queue, int timeout_ms) {
    bpsr_op *op;
    int count = bpsr_queue_reap(queue, &op, 1, timeout_ms);
    bench_require(bench, count);
    if (count == 0)
        return false;
    *(int64_t *)bpsr_op_user(op) = now_ns();
    bench_require(bench, bpsr_wait(op));
    return true;
}

/* Either tensor may finish first, so both go through a queue. */
static struct times race(const struct bench *bench, bpsr_queue *queue, const struct tensor *large,
                         const struct tensor *urgent) {
    int64_t delay_ns = bench->options->delay_ns, large_end_ns = 0, urgent_end_ns = 0;
    int64_t start_ns = bench_start(bench);
    tensor_submit(large, 0, large->count,
                  BPSR_OPTIONS(.name = "large", .queue = queue, .user = &large_end_ns));
    int finished = reap(bench, queue, (int)(delay_ns / BPSR_MILLISECOND));
    sleep_until(start_ns + delay_ns);

    int64_t urgent_start_ns = now_ns();
    tensor_submit(
        urgent, 0, urgent->count,
        BPSR_OPTIONS(.name = "urgent", .priority = 1, .queue = queue, .user = &urgent_end_ns));
    while (finished < 2)
        finished += reap(bench, queue, -1);

    struct times slowest;
    slowest.large_ns = bench_stop(bench, large_end_ns - start_ns);
    slowest.urgent_ns = bench_combine(bench, urgent_end_ns - urgent_start_ns, BPSR_MAX);
    return slowest;
}

void run_priority(struct bench *bench, const struct pattern *pattern, struct report *report) {
    const struct options *options = bench->options;
    struct tensor large = tensor_create(bench, pattern, options->max_bytes);
    struct tensor urgent = tensor_create(bench, pattern, options->urgent_bytes);
    struct row large_row = row_create("large", &large), urgent_row = row_create("urgent", &urgent);
    bpsr_queue *queue;
    bench_require(bench, bpsr_queue_create(&queue));
    for (int64_t i = -options->warm_ups; i < options->iterations; i++) {
        tensor_fill(&large);
        tensor_fill(&urgent);
        struct times times = race(bench, queue, &large, &urgent);
        row_add(&large_row, i, times.large_ns, tensor_check(&large));
        row_add(&urgent_row, i, times.urgent_ns, tensor_check(&urgent));
    }
    bpsr_queue_destroy(queue);
    report_row(report, &large_row);
    report_row(report, &urgent_row);
    tensor_destroy(&large);
    tensor_destroy(&urgent);
}
