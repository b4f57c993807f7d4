#include <stdio.h>
#include <stdlib.h>

#include "random.h"
#include "workloads.h"

/* A stretch of the one buffer, submitted as a tensor of its own. */
struct part {
    char name[32];
    size_t first, count;
    int32_t priority;
    bpsr_op *op;
};

/* Spread over nine octaves, as a network has both biases and weights. */
static double part_weight(uint64_t seed, size_t index) {
    uint64_t random = random_at(seed, index);
    return (double)((256 + random % 256) << (random >> 8) % 9);
}

/* Cuts the tensor into parts, in the order that all ranks share. */
static void lay_out(struct part *parts, size_t part_count, const struct tensor *tensor) {
    uint64_t seed = tensor->pattern->spec.seed;
    double total_weight = 0, weight_so_far = 0;
    for (size_t i = 0; i < part_count; i++)
        total_weight += part_weight(seed, i);
    size_t first = 0;
    for (size_t i = 0; i < part_count; i++) {
        weight_so_far += part_weight(seed, i);
        size_t end = (size_t)(weight_so_far / total_weight * (double)tensor->count);
        parts[i] = (struct part){.first = first, .count = end - first};
        snprintf(parts[i].name, sizeof parts[i].name, "tensor.%zu", i);
        first = end;
    }
}

static void shuffle(struct part *parts, size_t part_count, uint64_t key) {
    for (size_t i = 0; i < part_count; i++) {
        uint64_t random = random_at(key, i);
        size_t place = (random >> 32) % (i + 1);
        struct part part = parts[i];
        part.priority = (int32_t)((uint32_t)random % part_count);
        parts[i] = parts[place];
        parts[place] = part;
    }
}

static int64_t time_parts(const struct tensor *tensor, struct part *parts, size_t part_count) {
    int64_t start_ns = bench_start(tensor->bench);
    for (struct part *part = parts; part < parts + part_count; part++)
        part->op = tensor_submit(tensor, part->first, part->count,
                                 BPSR_OPTIONS(.name = part->name, .priority = part->priority));
    for (size_t i = 0; i < part_count; i++)
        bench_require(tensor->bench, bpsr_wait(parts[i].op));
    return bench_stop(tensor->bench, now_ns() - start_ns);
}

void run_shuffle(struct bench *bench, const struct pattern *pattern, struct report *report) {
    const struct options *options = bench->options;
    size_t part_count = (size_t)options->tensor_count;
    struct part *parts = bench_allocate(bench, part_count, sizeof *parts);
    struct tensor tensor = tensor_create(bench, pattern, options->max_bytes);
    struct row in_order = row_create("in-order", &tensor);
    struct row shuffled = row_create("shuffled", &tensor);
    uint64_t rank_key = random_at(pattern->spec.seed, (uint64_t)bench->rank);

    /* The two alternate, so that a drift in the machine's speed touches both alike. */
    for (int64_t i = -options->warm_ups; i < options->iterations; i++) {
        lay_out(parts, part_count, &tensor);
        tensor_fill(&tensor);
        int64_t time_ns = time_parts(&tensor, parts, part_count);
        row_add(&in_order, i, time_ns, tensor_check(&tensor));

        shuffle(parts, part_count, random_at(rank_key, bench->fills));
        tensor_fill(&tensor);
        time_ns = time_parts(&tensor, parts, part_count);
        row_add(&shuffled, i, time_ns, tensor_check(&tensor));
    }
    report_row(report, &in_order);
    report_row(report, &shuffled);
    tensor_destroy(&tensor);
    free(parts);
}
