/* Argument lists, and finding the programs that they name. */
#ifndef BPSR_RUN_COMMAND_H
#define BPSR_RUN_COMMAND_H

#include <stdbool.h>
#include <stddef.h>

/* Starts zeroed. Owns its words, which end with NULL once there is one. */
struct command {
    char **words;
    size_t count;
};

void command_add(struct command *command, const char *word);

/* words ends with NULL. */
void command_add_all(struct command *command, char *const *words);

/* Adds the program of that name beside this one, or else the bare name, for PATH to resolve. */
void command_add_sibling(struct command *command, const char *name);

void command_free(struct command *command);

/* Whether path is a file that this user may execute. */
bool is_runnable(const char *path);

/* The exit status and the sentence for execvp's failure with that errno. */
int command_failure_status(int error);
void command_explain_failure(const char *program, int error, char *out, size_t capacity);

#endif
