/* What bpsr's programs share: flags, --help, --version, --print-config and exit statuses.
 * For main() only; never part of libbpsr. */
#ifndef BPSR_BASE_PROGRAM_H
#define BPSR_BASE_PROGRAM_H

#include "base/settings.h"

enum {
    BPSR_EXIT_FAILED = 1, /* The job failed. */
    BPSR_EXIT_USAGE = 2,  /* A bad flag or setting. */
    BPSR_MAX_FLAGS = 48,
};

/* A flag either sets a variable of bpsr-env(7), or goes to the program's on_flag. */
struct bpsr_flag {
    const char *name;     /* Without the dashes; NULL ends the list. */
    char letter;          /* The short form, or 0. */
    const char *argument; /* Its placeholder in the help; NULL if it takes none. */
    const char *variable; /* A flag without an argument sets it to 1. */
    const char *help;     /* NULL: the variable's own. */
};

/* Those that the server and the scheduler both take. */
/* clang-format off */
#define BPSR_DAEMON_FLAGS                                   \
    {"token-file", 't', "FILE", "BPSR_TOKEN_FILE", NULL},   \
    {"job-id", 0, "NAME", "BPSR_JOB_ID", NULL},             \
    {"io", 0, "BACK-END", "BPSR_IO", NULL},                 \
    {"join-timeout", 0, "TIME", "BPSR_JOIN_TIMEOUT", NULL}, \
    {"peer-timeout", 0, "TIME", "BPSR_PEER_TIMEOUT", NULL}, \
    {"log-level", 0, "LEVEL", "BPSR_LOG_LEVEL", NULL}
/* clang-format on */

struct bpsr_program {
    const char *name;
    const char *usage;   /* What follows the name on the usage line. */
    const char *summary; /* A paragraph for --help. */
    const struct bpsr_flag *flags;
    /* Returns 0, or fills fault. value is NULL for a flag without an argument. */
    int (*on_flag)(void *context, const struct bpsr_flag *flag, const char *value,
                   struct bpsr_fault *fault);
    void *context;
    unsigned readers; /* Bits of bpsr_reader. 0 is bpsr-bench, which plays every role. */
};

/* Parses the flags up to the first operand, whose index it returns, and loads settings.
 * Flags that set variables are also put in the environment, for libbpsr and for children.
 * Exits for --help, --version, --print-config and every error. */
int bpsr_program_start(const struct bpsr_program *program, int argc, char **argv,
                       struct bpsr_settings *settings);

/* The same for a daemon, which takes no operand and must outlive the reader of its log. */
void bpsr_program_start_daemon(const struct bpsr_program *program, int argc, char **argv,
                               struct bpsr_settings *settings);

/* Prints "NAME: message" and a pointer to --help, and exits with BPSR_EXIT_USAGE. */
_Noreturn void bpsr_program_refuse(const struct bpsr_program *program, const char *format, ...)
    BPSR_PRINTF(2, 3);

/* Lifts the soft limit on descriptors to the hard one: a daemon needs one for each link. */
void bpsr_program_raise_descriptor_limit(void);

#endif
