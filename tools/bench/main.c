/* bpsr-bench: times bpsr's operations and checks every result. See bpsr-bench(1). */
#include <stdlib.h>

#include "options.h"
#include "pslite.h"
#include "workloads.h"

static void run_workload(struct bench *bench, struct report *report, bpsr_type type,
                         bpsr_rule rule) {
    static workload_run *const workloads[] = {
        [WORKLOAD_SWEEP] = run_sweep,     [WORKLOAD_PRIORITY] = run_priority,
        [WORKLOAD_SHUFFLE] = run_shuffle, [WORKLOAD_LATE] = run_late,
        [WORKLOAD_IDLE] = run_idle,       [WORKLOAD_LIST] = run_list,
        [WORKLOAD_LATENCY] = run_latency, [WORKLOAD_KERNELS] = run_kernels,
        [WORKLOAD_CODECS] = run_codecs,
    };
    const struct options *options = bench->options;
    const struct pattern_spec spec = {
        .type = type,
        .rule = rule,
        .rank = bench->rank,
        .size = bench->size,
        .root = operation_combines(options->operation) ? PATTERN_COMBINED : (int)options->root,
        .seed = (uint64_t)options->seed,
    };
    struct pattern pattern;
    pattern_init(&pattern, &spec);
    workloads[options->workload](bench, &pattern, report);
}

int main(int argc, char **argv) {
    struct options options;
    struct bpsr_settings settings;
    options_parse(&options, &settings, argc, argv);
    if (options.pslite.wanted)
        return pslite_run(&options, &settings);

    struct bench bench;
    bench_join(&bench, &options, NULL);
    if (options.root >= bench.size)
        bench_fail(&bench, "--root is %d; give a rank from 0 to %d", (int)options.root,
                   bench.size - 1);
    struct report report;
    report_begin(&report, &bench);
    for (bpsr_type type = options.first_type; type <= options.last_type; type++) {
        for (bpsr_rule rule = options.first_rule; rule <= options.last_rule; rule++) {
            if (pattern_exists(type, rule))
                run_workload(&bench, &report, type, rule);
        }
    }
    report_end(&report);
    free(options.shapes.counts);
    return bench_leave(&bench);
}
