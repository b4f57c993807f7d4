#include "command.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/text.h"
#include "support.h"

void command_add(struct command *command, const char *word) {
    command->words = allocated(reallocarray(command->words, command->count + 2, sizeof(char *)));
    command->words[command->count++] = allocated(strdup(word));
    command->words[command->count] = NULL;
}

void command_add_all(struct command *command, char *const *words) {
    for (; *words != NULL; words++)
        command_add(command, *words);
}

void command_add_sibling(struct command *command, const char *name) {
    char path[PATH_MAX] = "";
    char *slash = readlink("/proc/self/exe", path, sizeof path - 1) > 0 ? strrchr(path, '/') : NULL;
    if (slash != NULL) {
        *slash = '\0';
        bpsr_text_append(path, sizeof path, "/%s", name);
    }
    command_add(command, slash != NULL && is_runnable(path) ? path : name);
}

void command_free(struct command *command) {
    for (size_t i = 0; i < command->count; i++)
        free(command->words[i]);
    free(command->words);
    *command = (struct command){0};
}

bool is_runnable(const char *path) {
    struct stat file;
    return stat(path, &file) == 0 && S_ISREG(file.st_mode) && access(path, X_OK) == 0;
}

int command_failure_status(int error) {
    return error == ENOENT || error == ENOTDIR ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN;
}

static const char *remedy(const char *program, int error) {
    bool searched = strchr(program, '/') == NULL;
    if (error == EACCES)
        return "; it must be an executable file (chmod +x), or come after its interpreter";
    if (error != ENOENT)
        return "";
    if (strcmp(program, "bpsr-sched") == 0 || strcmp(program, "bpsr-server") == 0)
        return "; install it beside this program, or put its folder on PATH";
    if (access(program, F_OK) == 0)
        return searched ? "; put ./ before a program in the current folder"
                        : "; the file is there, so check the interpreter on its #! line";
    return searched ? "; check its spelling and PATH" : "; check its path";
}

void command_explain_failure(const char *program, int error, char *out, size_t capacity) {
    snprintf(out, capacity, "can't run \"%.300s\": %s%s", program, bpsr_errno_text(error),
             remedy(program, error));
    bpsr_text_tame(out);
}
