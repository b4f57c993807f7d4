#include "base/program.h"

#include <errno.h>
#include <getopt.h>
#include <signal.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>
#ifdef BPSR_JEMALLOC
#include <jemalloc/jemalloc.h>
#endif

#include "base/log.h"
#include "base/parse.h"
#include "base/spool.h"
#include "base/text.h"
#include "base/util.h"
#include "base/variables.h"

#ifdef BPSR_JEMALLOC
/* jemalloc crashes if it lacks the memory for a new thread's arena. Reactors have their pools. */
const char *malloc_conf = "narenas:1";

/* conda-forge's jemalloc replaces free but not this, so the C library's blocks would crash it. */
void *aligned_alloc(size_t alignment, size_t size) {
    void *block = NULL;
    int error = posix_memalign(&block, alignment > sizeof block ? alignment : sizeof block, size);
    if (error != 0)
        errno = error;
    return block;
}
#endif

/* getopt's value for a flag without a letter is this plus its index. */
enum {
    FIRST_LONG_FLAG = 256
};

static const struct bpsr_flag common_flags[] = {
    {"print-config", 0, NULL, NULL, "show every variable, its value and its source, and exit"},
    {"help", 'h', NULL, NULL, "show this help and exit"},
    {"version", 'V', NULL, NULL, "show the version and exit"},
};

struct parser {
    const struct bpsr_flag *flags[BPSR_MAX_FLAGS];
    struct option options[BPSR_MAX_FLAGS + 1];
    char letters[2 * BPSR_MAX_FLAGS + 3];
    int count;
};

static void add_flag(struct parser *parser, const struct bpsr_flag *flag) {
    int index = parser->count++;
    BPSR_ASSERT(index < BPSR_MAX_FLAGS);
    parser->flags[index] = flag;
    parser->options[index] =
        (struct option){flag->name, flag->argument != NULL ? required_argument : no_argument, NULL,
                        flag->letter != 0 ? flag->letter : FIRST_LONG_FLAG + index};
    if (flag->letter != 0)
        bpsr_text_append(parser->letters, sizeof parser->letters, "%c%s", flag->letter,
                         flag->argument != NULL ? ":" : "");
}

static void print_help(const struct bpsr_program *program, const struct parser *parser) {
    printf("Usage: %s %s\n\n%s\n\n", program->name, program->usage, program->summary);
    for (int i = 0; i < parser->count; i++) {
        const struct bpsr_flag *flag = parser->flags[i];
        const char *help = flag->help;
        if (help == NULL)
            help = bpsr_variable_find(flag->variable, strlen(flag->variable))->help;
        int width = flag->letter != 0 ? printf("  -%c, ", flag->letter) : printf("      ");
        width += printf("--%s %s", flag->name, flag->argument != NULL ? flag->argument : "");
        printf("%*s %s", width < 28 ? 28 - width : 0, "", help);
        if (flag->variable != NULL)
            printf(" [%s]", flag->variable);
        putchar('\n');
    }
    printf("\nSee %s(1) and bpsr-env(7).\n", program->name);
}

/* Asking jemalloc for its version also keeps an as-needed linker from dropping it. */
static void print_version(const struct bpsr_program *program) {
    printf("%s %s", program->name, bpsr_version());
#ifdef BPSR_JEMALLOC
    const char *version;
    size_t bytes = sizeof version;
    if (mallctl("version", &version, &bytes, NULL, 0) == 0)
        printf(" (jemalloc %.*s)", (int)strcspn(version, "-"), version);
#endif
    putchar('\n');
}

void bpsr_program_refuse(const struct bpsr_program *program, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fprintf(stderr, "%s: ", program->name);
    vfprintf(stderr, format, arguments);
    fprintf(stderr, "\nTry '%s --help'.\n", program->name);
    va_end(arguments);
    exit(BPSR_EXIT_USAGE);
}

/* The next flag, or NULL at the first operand. */
static const struct bpsr_flag *next_flag(const struct bpsr_program *program,
                                         const struct parser *parser, int argc, char **argv) {
    const char *typed = argv[optind];
    int value = getopt_long(argc, argv, parser->letters, parser->options, NULL);
    if (value == -1)
        return NULL;
    for (int i = 0; i < parser->count; i++) {
        if (parser->options[i].val == value)
            return parser->flags[i];
    }
    if (value == ':')
        bpsr_program_refuse(program, "%s needs a value", typed);
    bpsr_program_refuse(program, "%s is not a flag that it takes", typed);
}

/* The user may have set the variable through a flag. */
static _Noreturn void refuse_setting(const struct bpsr_program *program,
                                     const struct bpsr_settings *settings, char **assignments,
                                     const struct bpsr_fault *fault) {
    const char *name = settings->refused != NULL ? settings->refused : "";
    size_t length = strlen(name);
    bool is_assigned = false;
    for (; *assignments != NULL; assignments++)
        is_assigned |= strncmp(*assignments, name, length) == 0 && (*assignments)[length] == '=';
    for (const struct bpsr_flag *flag = program->flags; is_assigned && flag->name != NULL; flag++) {
        if (flag->variable != NULL && strcmp(flag->variable, name) == 0)
            bpsr_program_refuse(program, "--%s: %s", flag->name, fault->text);
    }
    bpsr_program_refuse(program, "%s", fault->text);
}

static unsigned readers_of(const struct bpsr_program *program) {
    return program->readers != 0 ? program->readers
                                 : BPSR_READ_BY_BENCH | BPSR_READ_BY_WORKER | BPSR_READ_BY_SERVER |
                                       BPSR_READ_BY_SCHEDULER;
}

/* Loads the settings with the flags' assignments on top, and exports those. */
static void apply(const struct bpsr_program *program, unsigned readers, char **assignments,
                  struct bpsr_settings *settings) {
    struct bpsr_fault fault;
    if (bpsr_settings_load_for(readers, settings, (const char *const *)environ,
                               (const char *const *)assignments, &fault) != 0)
        refuse_setting(program, settings, assignments, &fault);
    for (; *assignments != NULL; assignments++) {
        char *name = *assignments, *value = strchr(name, '=');
        *value++ = '\0';
        setenv(name, value, 1);
        /* In the environment a flag would lose its precedence over these. */
        if (strcmp(name, "BPSR_TOKEN_FILE") == 0)
            unsetenv("BPSR_TOKEN");
        if (strcmp(name, "DMLC_PS_ROOT_URI") == 0 || strcmp(name, "DMLC_PS_ROOT_PORT") == 0) {
            char port[24];
            snprintf(port, sizeof port, "%d", (int)settings->root_port);
            setenv("DMLC_PS_ROOT_PORT", port, 1);
            setenv("DMLC_PS_ROOT_URI", settings->root_host, 1);
        }
        free(name);
    }
}

/* What a script with DOS line ends, or a value read from a file, leaves behind a number. */
static void drop_line_end(char *value) {
    for (size_t length = strlen(value); length > 0 && strchr(" \t\r\n", value[length - 1]) != NULL;)
        value[--length] = '\0';
}

int bpsr_program_start(const struct bpsr_program *program, int argc, char **argv,
                       struct bpsr_settings *settings) {
    struct parser parser = {.letters = "+:"};
    for (const struct bpsr_flag *flag = program->flags; flag->name != NULL; flag++)
        add_flag(&parser, flag);
    for (size_t i = 0; i < BPSR_COUNT(common_flags); i++)
        add_flag(&parser, &common_flags[i]);

    char *assignments[argc + 1];
    int assignment_count = 0;
    bool print_config = false;
    struct bpsr_fault fault;
    for (const struct bpsr_flag *flag; (flag = next_flag(program, &parser, argc, argv)) != NULL;) {
        const char *value = flag->argument != NULL ? optarg : NULL;
        if (flag == &common_flags[0]) {
            print_config = true;
        } else if (flag == &common_flags[1]) {
            print_help(program, &parser);
            exit(EXIT_SUCCESS);
        } else if (flag == &common_flags[2]) {
            print_version(program);
            exit(EXIT_SUCCESS);
        } else if (flag->variable == NULL) {
            if (value != NULL)
                drop_line_end(optarg);
            if (program->on_flag(program->context, flag, value, &fault) != 0)
                bpsr_program_refuse(program, "%s", fault.text);
        } else if (value != NULL && bpsr_parse_trim(value, (char[1]){0}, 1)) {
            bpsr_program_refuse(program, "--%s was given an empty value", flag->name);
        } else if (assignment_count == argc ||
                   asprintf(&assignments[assignment_count++], "%s=%s", flag->variable,
                            value != NULL ? value : "1") < 0) {
            bpsr_program_refuse(program, "too many flags");
        }
    }
    assignments[assignment_count] = NULL;
    /* What it shows is meant for other programs too. */
    apply(program, print_config ? ~0U : readers_of(program), assignments, settings);
    if (print_config) {
        struct bpsr_log log = bpsr_log_for(settings, program->name);
        bpsr_settings_report(settings, (const char *const *)environ, &log);
        bpsr_settings_print(settings, stdout);
        exit(EXIT_SUCCESS);
    }
    return optind;
}

static char last_words[2][128];

/* Peers will send the user to this log. */
static void say_why_and_end(int number) {
    const char *line = last_words[number == SIGINT];
    bpsr_spool_write(line, strlen(line));
    sigset_t own;
    sigemptyset(&own);
    sigaddset(&own, number);
    pthread_sigmask(SIG_UNBLOCK, &own, NULL);
    raise(number);
    _exit(128 + number); /* A container's first process doesn't die of its own signal. */
}

static void end_on(int number) {
    snprintf(last_words[number == SIGINT], sizeof *last_words, "%.64s: ended on %s\n",
             program_invocation_short_name, number == SIGINT ? "SIGINT" : "SIGTERM");
    struct sigaction action = {.sa_handler = say_why_and_end, .sa_flags = SA_RESETHAND}, before;
    if (sigaction(number, NULL, &before) == 0 && before.sa_handler != SIG_IGN)
        sigaction(number, &action, NULL);
}

/* jemalloc's first call crashes if it can't map its 8 MiB. No daemon could run in so little. */
static void check_memory(const struct bpsr_program *program) {
    const size_t bytes = 12 * BPSR_MIB;
    void *trial = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (trial == MAP_FAILED) {
        fprintf(stderr, "%s: fatal: " BPSR_NO_MEMORY "\n", program->name);
        exit(BPSR_EXIT_FAILED);
    }
    munmap(trial, bytes);
}

void bpsr_program_start_daemon(const struct bpsr_program *program, int argc, char **argv,
                               struct bpsr_settings *settings) {
    check_memory(program);
    int operand = bpsr_program_start(program, argc, argv, settings);
    if (operand < argc)
        bpsr_program_refuse(program,
                            "it takes no operand, but got \"%s\"; an address needs its flag",
                            argv[operand]);
    signal(SIGPIPE, SIG_IGN);
    /* For good, since a signal handler must start no thread. */
    if (bpsr_spool_hold() == 0) {
        end_on(SIGINT);
        end_on(SIGTERM);
    }
    bpsr_program_raise_descriptor_limit();
}

void bpsr_program_raise_descriptor_limit(void) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0) {
        limit.rlim_cur = limit.rlim_max;
        setrlimit(RLIMIT_NOFILE, &limit);
    }
}
