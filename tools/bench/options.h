/* bpsr-bench's command line. */
#ifndef BPSR_BENCH_OPTIONS_H
#define BPSR_BENCH_OPTIONS_H

#include <stdbool.h>
#include <stdint.h>

#include "base/settings.h"
#include "ops/compress.h"
#include "shapes.h"

enum workload {
    WORKLOAD_SWEEP,
    WORKLOAD_PRIORITY,
    WORKLOAD_SHUFFLE,
    WORKLOAD_LATE,
    WORKLOAD_IDLE,
    WORKLOAD_LIST,
    WORKLOAD_LATENCY,
    WORKLOAD_KERNELS,
    WORKLOAD_CODECS,
};

enum {
    MAX_INPUTS = 1024
};

enum operation {
    OPERATION_PUSH_PULL,
    OPERATION_BROADCAST,
    OPERATION_BARRIER,
    OPERATION_REDUCE,
    OPERATION_ALL_GATHER,
    OPERATION_REDUCE_SCATTER,
    OPERATION_ALL_TO_ALL,
};

/* ps-lite's numbering. */
enum pslite_mode {
    PSLITE_PUSH_THEN_PULL,
    PSLITE_PUSH_PULL,
    PSLITE_PUSH_ONLY,
    PSLITE_PULL_ONLY,
};

struct options {
    enum workload workload;
    enum operation operation;
    bpsr_memory memory;
    bpsr_type first_type, last_type;
    bpsr_rule first_rule, last_rule;
    int64_t min_bytes, max_bytes, factor; /* Workloads of one size use max_bytes. */
    int64_t iterations, warm_ups;
    int64_t root;
    int64_t urgent_bytes, tensor_count, input_count;
    int64_t delay_ns, idle_ns;
    int64_t seed;
    const char *list_path;
    struct shapes shapes;               /* Read from list_path. */
    const struct bpsr_kernels *kernels; /* For WORKLOAD_KERNELS and WORKLOAD_CODECS. */
    const char *compression_text;       /* NULL for none. */
    struct bpsr_compression compression;
    bool in_place, spoil, json;

    struct {
        bool wanted;
        int64_t bytes, repeat, mode;
    } pslite;
};

/* Fills options, with every default resolved, and settings. Exits for --help and for errors. */
void options_parse(struct options *options, struct bpsr_settings *settings, int argc, char **argv);

const char *workload_name(enum workload workload);
const char *operation_name(enum operation operation);

/* Whether the operation applies a rule, and whether its tensor is a block for each rank. */
bool operation_combines(enum operation operation);
bool operation_has_blocks(enum operation operation);

#endif
