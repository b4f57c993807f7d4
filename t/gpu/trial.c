/* Forks a job's ranks, which run scenarios on CUDA tensors. The status is 0 if all went well. */
#include "trial.h"

#include <netinet/in.h>
#include <signal.h>
#include <stdarg.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/util.h"

#define LIMIT_SECONDS 200
#define NO_GPU 77

static const char usage[] =
    "Usage: trial LAYOUT GPUS [[RANK:]NAME=VALUE]... SCENARIO[:ARGUMENT]...\n"
    "LAYOUT has a digit for each rank's machine, and GPUS one for its GPU.\n"
    "With no argument, prints the number of GPUs; the status is 77 if there is none.\n";

static const struct scenario {
    const char *name;
    void (*run)(struct trial *trial);
} scenarios[] = {
    {"types", try_types},
    {"collectives", try_collectives},
    {"launches", try_launches},
    {"groups", try_groups},
    {"remaining", try_remaining},
    {"trainer", try_trainer},
    {"one-trainer", try_one_trainer},
    {"extremes", try_extremes},
    {"empty-start", try_empty_start},
    {"compression", try_compression},
    {"load", try_load},
    {"held", try_held},
    {"overtaking", try_overtaking},
    {"chain", try_chain},
    {"priority", try_priority},
    {"join", try_join},
    {"threads", try_threads},
    {"servers", try_servers},
    {"servers-dying", try_servers_dying},
    {"refusals", try_refusals},
    {"failure", try_failure},
    {"death", try_death},
    {"leaving", try_leaving},
    {"stuck", try_stuck},
    {"all-slow", try_all_slow},
    {"all-stuck", try_all_stuck},
    {"stale", try_stale},
    {"failed-blocks", try_failed_blocks},
    {"error", try_error},
    {"misuse", try_misuse},
    {"calls", try_calls},
    {"listeners", try_listeners},
    {"speed", try_speed},
};

void give_up(const char *file, int line, const char *format, ...) {
    char text[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fprintf(stderr, "%s:%d: rank %s: %s\n", file, line, getenv("RANK"), text);
    _exit(1);
}

static void open_gpu(struct trial *trial) {
    static const char *const names[] = {"double_fail", "double_calls", "double_pinned_bytes",
                                        "double_objects"};
    CUcontext context;
    REQUIRE_OK(bpsr_driver_load(&trial->driver, bpsr_thread_fault()));
    bpsr_symbols_find(dlopen(BPSR_DRIVER_LIBRARY, RTLD_NOW), names, BPSR_COUNT(names),
                      &trial->doubles);
    CUDA(cuDeviceGet, &trial->device, trial->gpu);
    CUDA(cuDevicePrimaryCtxRetain, &context, trial->device);
    CUDA(cuCtxPushCurrent, context);
    trial->stream = stream_new(trial);
}

static void set_variables(const struct trial *trial, char **words) {
    setenv("RANK", (char[]){(char)('0' + trial->rank), 0}, 1);
    setenv("DMLC_WORKER_ID", (char[]){trial->layout[trial->rank], 0}, 1);
    setenv("BPSR_LOG_LEVEL", "fatal", 0);
    for (; *words != NULL; words++) {
        bool is_one_ranks = (*words)[0] <= '9';
        if (!is_one_ranks && (*words)[0] <= 'Z')
            putenv(*words);
        else if (is_one_ranks && (*words)[0] == '0' + trial->rank)
            putenv(*words + 2);
    }
}

static void run_scenario(struct trial *trial, const char *word) {
    size_t length = strcspn(word, ":");
    for (size_t i = 0; i < BPSR_COUNT(scenarios); i++) {
        if (strlen(scenarios[i].name) == length && strncmp(scenarios[i].name, word, length) == 0) {
            trial->argument = word + length + (word[length] == ':');
            scenarios[i].run(trial);
            return;
        }
    }
    give_up(__FILE__, __LINE__, "there is no scenario \"%s\"", word);
}

static void run_rank(struct trial *trial, char **words) {
    set_variables(trial, words);
    const char *scale = getenv("BYTEPS_PARTITION_BYTES"), *seed = getenv("TEST_SEED");
    trial->scale = scale != NULL ? strtoul(scale, NULL, 10) : 1 << 20;
    trial->random = (seed != NULL ? strtoull(seed, NULL, 10) : 1) * MOST_RANKS + trial->rank;
    open_gpu(trial);
    REQUIRE_OK(bpsr_init(&trial->job, BPSR_CONFIG(.rank = trial->rank, .size = trial->size,
                                                  .address = trial->address,
                                                  .external_scheduler = trial->has_daemons)));
    for (; *words != NULL; words++) {
        if ((*words)[0] >= 'a')
            run_scenario(trial, *words);
    }
    if (trial->job == NULL)
        return;
    REQUIRE_OK(bpsr_shutdown(trial->job));
    CUDA(cuStreamDestroy, trial->stream);
    CUDA(cuDevicePrimaryCtxRelease, trial->device);
    if (trial->doubles.objects != NULL)
        REQUIRE(trial->doubles.objects() == 0 && trial->doubles.calls("ncclCommAbort") == 0);
}

/* Bound but not listening, the socket keeps other programs off the port. */
static void hold_port(char *address, size_t capacity) {
    struct sockaddr_in bound = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t length = sizeof bound;
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    REQUIRE(fd >= 0 && setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) == 0);
    REQUIRE(bind(fd, (struct sockaddr *)&bound, length) == 0);
    REQUIRE(getsockname(fd, (struct sockaddr *)&bound, &length) == 0);
    snprintf(address, capacity, "127.0.0.1:%u", ntohs(bound.sin_port));
}

/* A driver that is there but fails is no sign that there is no GPU. */
static int print_gpu_count(void) {
    struct bpsr_driver driver = {0};
    int count = 0;
    if (bpsr_driver_load(&driver, bpsr_thread_fault()) != 0 ||
        BPSR_DRIVER_CALL(&driver, -1, bpsr_thread_fault(), cuDeviceGetCount, &count) != 0) {
        fprintf(stderr, "%s\n", bpsr_error());
        if (dlopen(BPSR_DRIVER_LIBRARY, RTLD_NOW) == NULL)
            return strstr(dlerror(), BPSR_DRIVER_LIBRARY ": cannot open") != NULL ? NO_GPU : 1;
        return driver.cuInit != NULL && driver.cuInit(0) == CUDA_ERROR_NO_DEVICE ? NO_GPU : 1;
    }
    printf("%d\n", count);
    return count > 0 ? 0 : NO_GPU;
}

int main(int argc, char **argv) {
    if (argc == 1)
        return print_gpu_count();
    if (argc < 4 || strlen(argv[1]) != strlen(argv[2]) || strlen(argv[1]) > MOST_RANKS) {
        fputs(usage, stderr);
        return 2;
    }
    struct trial trial = {.size = (int)strlen(argv[1]), .layout = argv[1], .gpus = argv[2]};
    char address[32];
    hold_port(address, sizeof address);
    trial.address = address;
    trial.has_daemons = strncmp(argv[argc - 1], "servers", strlen("servers")) == 0;
    if (trial.has_daemons)
        start_scheduler(&trial);
    alarm(LIMIT_SECONDS);
    for (; trial.rank < trial.size; trial.rank++) {
        pid_t child = fork();
        REQUIRE(child >= 0);
        if (child == 0) {
            prctl(PR_SET_PDEATHSIG, SIGKILL);
            trial.gpu = trial.gpus[trial.rank] - '0';
            run_rank(&trial, argv + 3);
            return 0;
        }
    }
    bool expects_death = strncmp(argv[argc - 1], "death", strlen("death")) == 0;
    for (int status; wait(&status) > 0;) {
        if (expects_death && WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL)
            expects_death = false;
        else if (status != 0)
            return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
    }
    return expects_death;
}
