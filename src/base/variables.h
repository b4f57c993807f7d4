/* The one table of variables. Parsing, --print-config and the check of bpsr-env(7) read it. */
#ifndef BPSR_BASE_VARIABLES_H
#define BPSR_BASE_VARIABLES_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum bpsr_variable_kind {
    BPSR_VARIABLE_INTEGER,
    BPSR_VARIABLE_BOOLEAN,
    BPSR_VARIABLE_BYTES,
    BPSR_VARIABLE_DURATION,
    BPSR_VARIABLE_CHOICE,
    BPSR_VARIABLE_TEXT,
    BPSR_VARIABLE_SECRET,
    BPSR_VARIABLE_LABEL,     /* Another program's text: cut to fit, never refused. */
    BPSR_VARIABLE_NO_EFFECT, /* Tunes something that bpsr lacks. */
};

struct bpsr_variable {
    const char *name;
    const char *alias; /* Read when name is unset; may be NULL. */
    enum bpsr_variable_kind kind;
    unsigned readers;     /* Bits of bpsr_reader; 0 is all. A bad value stops only those. */
    size_t offset, bytes; /* Of its field in bpsr_settings. */
    int64_t least, most;
    const char *choices;   /* Separated by "|". A BOOLEAN may have some, which mean "on". */
    const char *off_words; /* Such a BOOLEAN's other words. */
    const char *initial;   /* Parsed like a given value; NULL or "auto" leaves it unset. */
    bool is_the_users;     /* Not a job's, so the process's counts even with no environment. */
    const char *help;
};

extern const struct bpsr_variable bpsr_variables[];
extern const size_t bpsr_variable_count;

/* By name or alias; NULL if there is none. */
const struct bpsr_variable *bpsr_variable_find(const char *name, size_t length);

#endif
