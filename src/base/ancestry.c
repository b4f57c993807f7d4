#include "base/ancestry.h"

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

enum {
    MOST_ANCESTORS = 64
};

/* Whether one of the records of a process's file in /proc begins with name and separator. If so,
 * *rest is the record's remainder, for free. */
static bool find_record(int process, const char *file_name, int end, const char *name,
                        char separator, char **rest) {
    char path[64], *record = NULL;
    size_t capacity = 0, length = strlen(name);
    snprintf(path, sizeof path, "/proc/%d/%s", process, file_name);
    FILE *file = fopen(path, "re");
    *rest = NULL;
    while (file != NULL && *rest == NULL && getdelim(&record, &capacity, end, file) > 0) {
        if (strncmp(record, name, length) == 0 && record[length] == separator)
            *rest = strdup(record + length + 1);
    }
    free(record);
    if (file != NULL)
        fclose(file);
    return *rest != NULL;
}

static bool started_with(int process, const char *name, const char *value) {
    char *theirs;
    bool same = find_record(process, "environ", '\0', name, '=', &theirs) && !strcmp(theirs, value);
    free(theirs);
    return same;
}

static int parent_of(int process) {
    char *number;
    bool found = find_record(process, "status", '\n', "PPid", ':', &number);
    int parent = found ? (int)strtol(number, NULL, 10) : 0;
    free(number);
    return parent;
}

int bpsr_ancestor_who_set(const char *name) {
    const char *value = name != NULL ? getenv(name) : NULL;
    if (value == NULL)
        return BPSR_UNKNOWN_ANCESTOR;
    int ancestor = 0;
    for (int process = getpid(); ancestor < MOST_ANCESTORS && started_with(process, name, value);
         process = parent_of(process))
        ancestor++;
    return ancestor;
}

int bpsr_ancestor_behind(int fd) {
    struct ucred peer;
    socklen_t length = sizeof peer;
    if (getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &length) != 0)
        return 0;
    int process = getppid();
    for (int ancestor = 1; ancestor < MOST_ANCESTORS && process != peer.pid; ancestor++)
        process = parent_of(process);
    return process == peer.pid ? process : 0;
}
