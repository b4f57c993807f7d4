/* bpsr-run, also installed as bpslaunch: reads the flags, makes a plan and has it run. */
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "base/log.h"
#include "base/parse.h"
#include "base/util.h"
#include "gpus.h"
#include "supervisor.h"
#include "support.h"

#define DEFAULT_KILL_AFTER_NS (5 * BPSR_SECOND)
#define MAX_KILL_AFTER_NS (86400 * BPSR_SECOND)

struct options {
    int rank_count, server_count; /* BPSR_UNSET if not given. */
    bool prefixes, prints_bindings;
    int64_t kill_after_ns;
};

static const struct bpsr_flag flags[] = {
    {"ranks", 'n', "N", NULL, "start a whole job of N ranks on this machine"},
    {"servers", 's', "K", NULL, "add a scheduler and K servers; each rank counts as a machine"},
    {"no-prefix", 0, NULL, NULL, "don't put \"[RANK] \" before each line of output"},
    {"kill-after", 0, "SECONDS", NULL, "time from SIGTERM to SIGKILL when ending the job (5)"},
    {"bind", 0, "WHEN", "BYTEPS_NUMA_ON", "give each rank its own cores: auto, on or off"},
    {"print-bindings", 0, NULL, NULL, "show where each process would run, and exit"},
    {"io", 0, "BACKEND", "BPSR_IO", NULL},
    {"cores", 0, "N", "BPSR_CORES", "reactors in each process"},
    {"log-level", 0, "LEVEL", "BPSR_LOG_LEVEL", NULL},
    {"partition-bytes", 0, "SIZE", "BYTEPS_PARTITION_BYTES", NULL},
    {"join-timeout", 0, "SECONDS", "BPSR_JOIN_TIMEOUT", NULL},
    {"peer-timeout", 0, "SECONDS", "BPSR_PEER_TIMEOUT", NULL},
    {"op-timeout", 0, "SECONDS", "BPSR_OP_TIMEOUT", NULL},
    {"counters-dir", 0, "DIR", "BPSR_COUNTERS_DIR", NULL},
    {"gdb", 0, NULL, "BYTEPS_ENABLE_GDB", "run under gdb, for a backtrace of what crashes"},
    {NULL, 0, NULL, NULL, NULL},
};

static int parse_count(const struct bpsr_flag *flag, const char *text, int least, int most,
                       int *count, struct bpsr_fault *fault) {
    int64_t value;
    if (!bpsr_parse_integer(text, &value) || value < least || value > most)
        return bpsr_fail(fault, BPSR_ERR_CONFIG,
                         "-%c is \"%.80s\", but it must be a whole number from %d to %d",
                         flag->letter, text, least, most);
    *count = (int)value;
    return 0;
}

static int on_flag(void *context, const struct bpsr_flag *flag, const char *value,
                   struct bpsr_fault *fault) {
    struct options *options = context;
    if (flag->letter == 'n' && strcmp(value, "p") == 0)
        return bpsr_fail(fault, BPSR_ERR_CONFIG, "-np is mpirun's and horovodrun's flag; write -n");
    if (flag->letter == 'n')
        return parse_count(flag, value, 1, BPSR_MAX_RANKS, &options->rank_count, fault);
    if (flag->letter == 's')
        return parse_count(flag, value, 0, BPSR_MAX_SERVERS, &options->server_count, fault);
    if (strcmp(flag->name, "no-prefix") == 0) {
        options->prefixes = false;
        return 0;
    }
    if (strcmp(flag->name, "print-bindings") == 0) {
        options->prints_bindings = true;
        return 0;
    }
    if (!bpsr_parse_duration(value, &options->kill_after_ns) || options->kill_after_ns < 0 ||
        options->kill_after_ns > MAX_KILL_AFTER_NS)
        return bpsr_fail(fault, BPSR_ERR_CONFIG,
                         "--kill-after is \"%.80s\", but it must be a time of at most a day, such "
                         "as 30, 500ms or 5min",
                         value);
    return 0;
}

/* Otherwise a socket or a pipe would take the number of a closed one. */
static void open_standard_descriptors(void) {
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++) {
        if (fcntl(fd, F_GETFD) < 0 && open("/dev/null", O_RDWR) != fd)
            die(BPSR_EXIT_FAILED, "can't open /dev/null: %s", bpsr_errno_text(errno));
    }
}

/* RANK and WORLD_SIZE don't count, since people leave those in their shells. */
static int64_t count_outer_processes(const struct bpsr_settings *settings) {
    int64_t most = 1;
    for (enum bpsr_launcher kind = 0; kind < BPSR_LAUNCHERS; kind++) {
        if (kind != BPSR_TORCHRUN && settings->launchers[kind].rank != BPSR_UNSET)
            most = bpsr_max(most, settings->launchers[kind].size);
    }
    return most;
}

static void check_local_job(const struct bpsr_program *program,
                            const struct bpsr_settings *settings) {
    const struct options *options = program->context;
    if (settings->min_size > 0 && options->server_count == BPSR_UNSET)
        bpsr_program_refuse(program, "BPSR_MIN_SIZE is set, and an elastic job needs a scheduler "
                                     "of its own; add -s 0, or unset it");
    if (options->rank_count == BPSR_UNSET && count_outer_processes(settings) > 1)
        bpsr_program_refuse(program,
                            "a launcher has started %d of these, and each would be a job of its "
                            "own; give -n if that is meant, or let it start the trainer itself",
                            (int)count_outer_processes(settings));
    if (settings->root_host[0] == '\0' && settings->machine_count <= 1)
        return;
    if (options->rank_count == BPSR_UNSET && settings->machine_count > 1)
        bpsr_program_refuse(program,
                            "DMLC_NUM_WORKER is %d, but DMLC_ROLE is not set; set it to worker to "
                            "join the other machines, or give -n for a job on this one alone",
                            (int)settings->machine_count);
    struct bpsr_log log = bpsr_log_for(settings, program->name);
    log.show_time = false;
    bpsr_log(&log, BPSR_LOG_WARNING,
             "%s is ignored, so these ranks train apart from any other machine's; to join those, "
             "set DMLC_ROLE=worker and leave out -n",
             settings->root_host[0] != '\0' ? "DMLC_PS_ROOT_URI" : "DMLC_NUM_WORKER");
}

static void make_plan(struct plan *plan, const struct bpsr_program *program,
                      const struct bpsr_settings *settings, char *const *words) {
    const struct options *options = program->context;
    *plan = (struct plan){.prefixes = options->prefixes,
                          .under_gdb = settings->enable_gdb != 0,
                          .kill_after_ns = options->kill_after_ns};
    static char placeholder[] = "true", *const no_command[] = {placeholder, NULL};
    if (options->prints_bindings && words[0] == NULL)
        words = no_command;
    bool as_bpslaunch = settings->role != BPSR_UNSET || strcmp(program->name, "bpslaunch") == 0;
    int rank_count = options->rank_count;
    if (rank_count == BPSR_UNSET && !as_bpslaunch && options->server_count == BPSR_UNSET)
        rank_count = count_gpus();
    if (rank_count > 0) {
        if (words[0] == NULL)
            bpsr_program_refuse(program, "give a command for the ranks to run");
        check_local_job(program, settings);
        plan_local_job(plan, rank_count, options->server_count, settings->token[0] != '\0', words);
    } else if (as_bpslaunch && options->server_count == BPSR_UNSET) {
        plan_bpslaunch(plan, program, settings, words);
    } else {
        bpsr_program_refuse(program, "give the number of ranks, such as: %s -n 4 python3 train.py",
                            program->name);
    }
}

static void print_bindings(const struct plan *plan, const char *why_unbound) {
    for (int i = 0; i < plan->child_count; i++)
        binding_print(&plan->children[i].binding, plan->children[i].name, stdout);
    if (why_unbound != NULL)
        printf("No process gets cores of its own: %s.\n", why_unbound);
}

static _Noreturn void become(const struct command *command) {
    char sentence[BPSR_FAULT_BYTES];
    execvp(command->words[0], command->words);
    int error = errno;
    command_explain_failure(command->words[0], error, sentence, sizeof sentence);
    die(command_failure_status(error), "%s", sentence);
}

int main(int argc, char **argv) {
    struct options options = {.rank_count = BPSR_UNSET,
                              .server_count = BPSR_UNSET,
                              .prefixes = true,
                              .kill_after_ns = DEFAULT_KILL_AFTER_NS};
    const struct bpsr_program program = {
        .name = launcher_name(),
        .usage = "[-n N [-s K]] [FLAG]... COMMAND [ARGUMENT]...",
        .summary =
            "With -n, runs a whole job on this machine: N copies of COMMAND, with free ports and\n"
            "a fresh token. The first failure ends the job and gives its exit status.\n"
            "Without -n, starts the role that DMLC_ROLE names, as BytePS's bpslaunch does, or "
            "else\n"
            "a rank for each GPU in CUDA_VISIBLE_DEVICES or NVIDIA_VISIBLE_DEVICES.",
        .flags = flags,
        .on_flag = on_flag,
        .context = &options,
        .readers = BPSR_READ_BY_LAUNCHER,
    };
    struct bpsr_settings settings;
    struct plan plan;
    open_standard_descriptors();
    int first_operand = bpsr_program_start(&program, argc, argv, &settings);
    make_plan(&plan, &program, &settings, argv + first_operand);
    const char *why_unbound = plan_affinity(&plan, &settings);
    if (options.prints_bindings) {
        print_bindings(&plan, why_unbound);
        plan_free(&plan);
        return EXIT_SUCCESS;
    }

    int status = EXIT_SUCCESS;
    bool lone_daemon = plan.child_count == 1 && plan.children[0].rank == BPSR_UNSET;
    if (lone_daemon && !plan.under_gdb)
        become(plan.children[0].command);
    if (plan.child_count > 0) {
        struct guard guard = guard_start();
        status = supervise(&plan, &guard);
    }
    plan_free(&plan);
    return status;
}
