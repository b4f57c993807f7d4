#include "options.h"

#include <inttypes.h>
#include <string.h>
#include <strings.h>

#include "base/parse.h"
#include "base/program.h"
#include "base/text.h"
#include "base/util.h"
#include "pattern.h"

#define MAX_BYTES (1024 * BPSR_GIB)

static const struct bpsr_flag flags[] = {
    {"workload", 'W', "NAME", NULL,
     "sweep (default), list, latency, priority, shuffle, late, idle, kernels or codecs"},
    {"min-bytes", 'b', "SIZE", NULL, "the sweep's first size (4K)"},
    {"max-bytes", 'e', "SIZE", NULL, "its last size (64M)"},
    {"factor", 'f', "N", NULL, "the ratio of each size to the one before (4)"},
    {"size", 's', "SIZE", NULL, "the only size, in any workload (64M; latency: 4K)"},
    {"type", 'd', "TYPE", NULL, "an element type, or all (float32)"},
    {"rule", 'o', "RULE", NULL, "a combining rule, or all (sum)"},
    {"iterations", 'n', "N", NULL, "timed iterations (10; late: 1)"},
    {"warm-up", 'w', "N", NULL, "untimed iterations before them (2; late: 0)"},
    {"op", 0, "NAME", NULL,
     "what to sweep: push-pull (the default), or a collective such as all-gather"},
    {"device", 0, "NAME", NULL, "where the tensors are: cpu (default) or cuda"},
    {"root", 'r', "RANK", NULL, "the root of a broadcast or a reduce (0)"},
    {"in-place", 'i', NULL, NULL, "use one buffer for input and output"},
    {"compression", 0, "METHOD", NULL,
     "sweep, list, codecs: a compressor, such as topk:0.01 (none)"},
    {"urgent-size", 0, "SIZE", NULL, "priority: the small tensor's size (256K)"},
    {"tensors", 0, "N", NULL, "shuffle, latency: how many tensors (200)"},
    {"list", 0, "FILE", NULL, "list: the tensors' shapes, one on each line"},
    {"inputs", 0, "N", NULL, "kernels, codecs: how many buffers to combine (4)"},
    {"delay", 0, "TIME", NULL, "how late the small tensor (100ms) or the last rank (5s) is"},
    {"idle-time", 0, "TIME", NULL, "idle: how long to do nothing (5s)"},
    {"seed", 0, "N", NULL, "picks the values and the random orders; ranks must agree (0)"},
    {"spoil", 0, NULL, NULL, "test the checker: the last rank flips a bit in each result"},
    {"json", 'j', NULL, NULL, "print one JSON document in place of the table"},
    {"io", 0, "NAME", "BPSR_IO", NULL},
    {"cores", 0, "N", "BPSR_CORES", NULL},
    {"partition-bytes", 0, "SIZE", "BYTEPS_PARTITION_BYTES", NULL},
    {"credit", 0, "N", "BYTEPS_SCHEDULING_CREDIT", NULL},
    {"join-timeout", 0, "TIME", "BPSR_JOIN_TIMEOUT", NULL},
    {"token-file", 0, "FILE", "BPSR_TOKEN_FILE", NULL},
    {"log-level", 0, "LEVEL", "BPSR_LOG_LEVEL", NULL},
    {NULL, 0, NULL, NULL, NULL},
};

static const char *const workload_names[] = {"sweep", "priority", "shuffle", "late",   "idle",
                                             "list",  "latency",  "kernels", "codecs", NULL};
static const char *const operation_names[] = {"push-pull",  "broadcast",  "barrier",
                                              "reduce",     "all-gather", "reduce-scatter",
                                              "all-to-all", NULL};

const char *workload_name(enum workload workload) {
    return workload_names[workload];
}

const char *operation_name(enum operation operation) {
    return operation_names[operation];
}

bool operation_combines(enum operation operation) {
    return operation == OPERATION_PUSH_PULL || operation == OPERATION_REDUCE ||
           operation == OPERATION_REDUCE_SCATTER;
}

bool operation_has_blocks(enum operation operation) {
    return operation == OPERATION_ALL_GATHER || operation == OPERATION_REDUCE_SCATTER ||
           operation == OPERATION_ALL_TO_ALL;
}

/* A flag's or an operand's value, and where to say what is wrong with it. */
struct argument {
    const char *label;
    const char *text;
    struct bpsr_fault *fault;
};

static int refuse(const struct argument *argument, const char *accepted) {
    return bpsr_fail(argument->fault, BPSR_ERR_ARGUMENT, "%s is \"%s\"; give %s", argument->label,
                     argument->text, accepted);
}

static int read_integer(const struct argument *argument, int64_t least, int64_t most,
                        int64_t *value) {
    if (bpsr_parse_integer(argument->text, value) && *value >= least && *value <= most)
        return 0;
    char accepted[80];
    snprintf(accepted, sizeof accepted, "a whole number from %" PRId64 " to %" PRId64, least, most);
    return refuse(argument, accepted);
}

static int read_bytes(const struct argument *argument, int64_t *bytes) {
    if (bpsr_parse_bytes(argument->text, bytes) && *bytes <= MAX_BYTES)
        return 0;
    return refuse(argument, "a size up to 1024G, such as 4096, 256K or 2.5G");
}

static int read_duration(const struct argument *argument, int64_t *nanoseconds) {
    if (bpsr_parse_duration(argument->text, nanoseconds) && *nanoseconds <= 86400 * BPSR_SECOND)
        return 0;
    return refuse(argument, "a time up to 24h, such as 5, 100ms or 2min");
}

/* The argument's index in words, which ends with NULL, or a negative status. */
static int read_word(const struct argument *argument, const char *const *words) {
    char accepted[256] = "one of";
    for (int i = 0; words[i] != NULL; i++) {
        if (strcasecmp(argument->text, words[i]) == 0)
            return i;
        bpsr_text_append(accepted, sizeof accepted, "%s %s", i > 0 ? "," : "", words[i]);
    }
    return refuse(argument, accepted);
}

static int read_workload(const struct argument *argument, struct options *options) {
    int index = read_word(argument, workload_names);
    if (index < 0)
        return index;
    options->workload = (enum workload)index;
    return 0;
}

static int read_operation(const struct argument *argument, struct options *options) {
    int index = read_word(argument, operation_names);
    if (index < 0)
        return index;
    options->operation = (enum operation)index;
    return 0;
}

static int read_device(const struct argument *argument, struct options *options) {
    int index = read_word(argument, (const char *[]){"cpu", "cuda", NULL});
    if (index < 0)
        return index;
    options->memory = (bpsr_memory)index;
    return 0;
}

static int read_types(const struct argument *argument, struct options *options) {
    const char *words[BPSR_BOOL + 2] = {"all"};
    for (bpsr_type type = BPSR_FLOAT16; type <= BPSR_BOOL; type++)
        words[type] = bpsr_type_name(type);
    int index = read_word(argument, words);
    if (index < 0)
        return index;
    options->first_type = index == 0 ? BPSR_FLOAT16 : (bpsr_type)index;
    options->last_type = index == 0 ? BPSR_BOOL : (bpsr_type)index;
    return 0;
}

static int read_rules(const struct argument *argument, struct options *options) {
    const char *words[BPSR_BXOR + 2] = {"all"};
    for (bpsr_rule rule = BPSR_SUM; rule <= BPSR_BXOR; rule++)
        words[rule] = bpsr_rule_name(rule);
    int index = read_word(argument, words);
    if (index < 0)
        return index;
    options->first_rule = index == 0 ? BPSR_SUM : (bpsr_rule)index;
    options->last_rule = index == 0 ? BPSR_BXOR : (bpsr_rule)index;
    return 0;
}

static int read_compression(const struct argument *argument, struct options *options) {
    int status = bpsr_compression_parse(&options->compression, argument->text, argument->label,
                                        argument->fault);
    options->compression_text =
        options->compression.method != BPSR_METHOD_NONE ? argument->text : NULL;
    return status;
}

static bool is(const struct bpsr_flag *flag, const char *name) {
    return strcmp(flag->name, name) == 0;
}

static int on_flag(void *context, const struct bpsr_flag *flag, const char *value,
                   struct bpsr_fault *fault) {
    struct options *options = context;
    char label[32];
    snprintf(label, sizeof label, "--%s", flag->name);
    const struct argument argument = {label, value, fault};

    if (is(flag, "workload"))
        return read_workload(&argument, options);
    if (is(flag, "op"))
        return read_operation(&argument, options);
    if (is(flag, "device"))
        return read_device(&argument, options);
    if (is(flag, "compression"))
        return read_compression(&argument, options);
    if (is(flag, "type"))
        return read_types(&argument, options);
    if (is(flag, "rule"))
        return read_rules(&argument, options);
    if (is(flag, "min-bytes"))
        return read_bytes(&argument, &options->min_bytes);
    if (is(flag, "max-bytes"))
        return read_bytes(&argument, &options->max_bytes);
    if (is(flag, "size")) {
        int status = read_bytes(&argument, &options->max_bytes);
        options->min_bytes = options->max_bytes;
        return status;
    }
    if (is(flag, "urgent-size"))
        return read_bytes(&argument, &options->urgent_bytes);
    if (is(flag, "factor"))
        return read_integer(&argument, 2, 1 << 20, &options->factor);
    if (is(flag, "iterations"))
        return read_integer(&argument, 1, 10000000, &options->iterations);
    if (is(flag, "warm-up"))
        return read_integer(&argument, 0, 10000000, &options->warm_ups);
    if (is(flag, "root"))
        return read_integer(&argument, 0, BPSR_MAX_RANKS - 1, &options->root);
    if (is(flag, "tensors"))
        return read_integer(&argument, 1, 1000000, &options->tensor_count);
    if (is(flag, "inputs"))
        return read_integer(&argument, 2, MAX_INPUTS, &options->input_count);
    if (is(flag, "seed"))
        return read_integer(&argument, 0, INT64_MAX, &options->seed);
    if (is(flag, "delay"))
        return read_duration(&argument, &options->delay_ns);
    if (is(flag, "idle-time"))
        return read_duration(&argument, &options->idle_ns);
    if (is(flag, "list"))
        options->list_path = value;
    options->in_place |= is(flag, "in-place");
    options->spoil |= is(flag, "spoil");
    options->json |= is(flag, "json");
    return 0;
}

static int read_operands(struct options *options, const struct bpsr_settings *settings,
                         char **operands, int count, struct bpsr_fault *fault) {
    options->pslite.wanted =
        count > 0 || settings->role == BPSR_ROLE_SERVER || settings->role == BPSR_ROLE_SCHEDULER;
    if (count > 0 && settings->role == BPSR_UNSET)
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT,
                         "the operands LEN REPEAT MODE need DMLC_ROLE; set it to worker, server or "
                         "scheduler, or give a size with --size");
    if (count > 3)
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT,
                         "\"%s\" follows LEN REPEAT MODE; put flags before them", operands[3]);
    if (count > 0 && options->json)
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT,
                         "ps-lite's report has no JSON form; drop --json or the operands");
    if (count > 0 && options->compression_text != NULL)
        return bpsr_fail(
            fault, BPSR_ERR_ARGUMENT,
            "ps-lite's benchmark is not compressed; drop --compression or the operands");
    int status = 0;
    if (count > 0)
        status = read_bytes(&(struct argument){"LEN", operands[0], fault}, &options->pslite.bytes);
    if (count > 1 && status == 0)
        status = read_integer(&(struct argument){"REPEAT", operands[1], fault}, 1, INT32_MAX,
                              &options->pslite.repeat);
    if (count > 2 && status == 0)
        status = read_integer(&(struct argument){"MODE", operands[2], fault}, 0, PSLITE_PULL_ONLY,
                              &options->pslite.mode);
    return status;
}

static void default_to(int64_t *value, int64_t fallback) {
    if (*value == BPSR_UNSET)
        *value = fallback;
}

static void resolve_defaults(struct options *options) {
    bool late = options->workload == WORKLOAD_LATE;
    int64_t usual_bytes = options->workload == WORKLOAD_LATENCY ? 4 * BPSR_KIB : 64 * BPSR_MIB;
    default_to(&options->max_bytes, bpsr_max(usual_bytes, options->min_bytes));
    default_to(&options->min_bytes, bpsr_min(4 * BPSR_KIB, options->max_bytes));
    default_to(&options->iterations, late ? 1 : 10);
    default_to(&options->warm_ups, late ? 0 : 2);
    default_to(&options->delay_ns, late ? 5 * BPSR_SECOND : 100 * BPSR_MILLISECOND);
    options->in_place |= late || options->operation == OPERATION_BROADCAST;
    if (!operation_combines(options->operation))
        options->first_rule = options->last_rule = BPSR_SUM;
    if (options->operation == OPERATION_BARRIER) {
        options->last_type = options->first_type;
        options->min_bytes = options->max_bytes = 0;
    }
}

static int check_compression(const struct options *options, struct bpsr_fault *fault) {
    bool is_codecs = options->workload == WORKLOAD_CODECS;
    if (options->compression_text == NULL)
        return !is_codecs ? 0
                          : bpsr_fail(fault, BPSR_ERR_ARGUMENT,
                                      "the codecs workload needs a compressor; give --compression");
    if (options->operation != OPERATION_PUSH_PULL ||
        !(is_codecs || options->workload == WORKLOAD_SWEEP || options->workload == WORKLOAD_LIST))
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT,
                         "--compression is for sweeps of push-pulls, list and codecs; drop it");
    if (options->last_type > BPSR_FLOAT64 || options->last_rule > BPSR_AVG)
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT,
                         "only sums and averages of floats are compressed; set --type and --rule");
    if (is_codecs && options->max_bytes < (int64_t)bpsr_type_size(options->last_type))
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT, "there is nothing to encode; raise --size");
    return 0;
}

static int check_combination(const struct options *options, struct bpsr_fault *fault) {
    if (options->min_bytes > options->max_bytes)
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT, "--min-bytes is above --max-bytes; swap them");
    if (options->operation != OPERATION_PUSH_PULL && options->workload != WORKLOAD_SWEEP)
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT, "the %s workload is of push-pulls; drop --op",
                         workload_name(options->workload));
    if (options->memory == BPSR_MEMORY_CUDA &&
        (options->workload == WORKLOAD_KERNELS || options->workload == WORKLOAD_CODECS))
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT,
                         "the kernels are the processor's; drop --device");
    if (options->in_place && operation_has_blocks(options->operation))
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT, "%s is timed with two buffers; drop --in-place",
                         operation_name(options->operation));
    if ((options->workload == WORKLOAD_LIST) != (options->list_path != NULL))
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT,
                         "--workload list and --list go together; give both or neither");
    if (options->first_type == options->last_type && options->first_rule == options->last_rule &&
        !pattern_exists(options->first_type, options->first_rule))
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT, "%s is a rule for integers, not %s; set --type",
                         bpsr_rule_name(options->first_rule), bpsr_type_name(options->first_type));
    return check_compression(options, fault);
}

static int load_workload(struct options *options, const struct bpsr_settings *settings,
                         struct bpsr_fault *fault) {
    if (options->workload == WORKLOAD_LIST)
        return shapes_read(&options->shapes, options->list_path, fault);
    /* NULL for a set that the processor lacks, which bpsr_init then refuses. */
    options->kernels = bpsr_kernels_find(settings->kernels[0] != '\0' ? settings->kernels : "auto");
    return 0;
}

void options_parse(struct options *options, struct bpsr_settings *settings, int argc, char **argv) {
    *options = (struct options){
        .first_type = BPSR_FLOAT32,
        .last_type = BPSR_FLOAT32,
        .first_rule = BPSR_SUM,
        .last_rule = BPSR_SUM,
        .min_bytes = BPSR_UNSET,
        .max_bytes = BPSR_UNSET,
        .factor = 4,
        .iterations = BPSR_UNSET,
        .warm_ups = BPSR_UNSET,
        .urgent_bytes = 256 * BPSR_KIB,
        .tensor_count = 200,
        .input_count = 4,
        .delay_ns = BPSR_UNSET,
        .idle_ns = 5 * BPSR_SECOND,
        .pslite = {.bytes = 1024000, .repeat = 10, .mode = PSLITE_PUSH_PULL},
    };
    const struct bpsr_program program = {
        .name = "bpsr-bench",
        .usage = "[FLAGS] [LEN [REPEAT [MODE]]]",
        .summary =
            "Times bpsr's operations and checks every result. Run it as each rank of a job:\n"
            "  bpsr-run -n 4 -s 2 bpsr-bench\n"
            "With DMLC_ROLE and the operands it stands in for ps-lite's test_benchmark.",
        .flags = flags,
        .on_flag = on_flag,
        .context = options,
    };
    int first_operand = bpsr_program_start(&program, argc, argv, settings);
    resolve_defaults(options);
    struct bpsr_fault fault;
    if (read_operands(options, settings, argv + first_operand, argc - first_operand, &fault) != 0 ||
        check_combination(options, &fault) != 0 || load_workload(options, settings, &fault) != 0)
        bpsr_program_refuse(&program, "%s", fault.text);
}
