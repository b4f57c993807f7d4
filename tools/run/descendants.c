#include "descendants.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "support.h"

struct process {
    pid_t pid, parent;
};

/* 0 if the process is gone. */
static pid_t read_parent(pid_t pid) {
    char path[32], line[256] = "";
    snprintf(path, sizeof path, "/proc/%d/stat", pid);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return 0;
    ssize_t length = read(fd, line, sizeof line - 1);
    close(fd);
    /* "PID (NAME) STATE PARENT ...", where the name may hold anything. */
    const char *rest = length > 0 ? strrchr(line, ')') : NULL;
    return rest != NULL && strlen(rest) > 4 ? (pid_t)strtol(rest + 4, NULL, 10) : 0;
}

/* In a new PID namespace that kept its parent's /proc, the numbers there mean other processes. */
static bool proc_is_ours(void) {
    char self[16] = "";
    return readlink("/proc/self", self, sizeof self - 1) > 0 && strtol(self, NULL, 10) == getpid();
}

static size_t list_processes(struct process **processes) {
    size_t count = 0, capacity = 0;
    DIR *proc = proc_is_ours() ? opendir("/proc") : NULL;
    if (proc == NULL)
        return 0;
    for (const struct dirent *entry; (entry = readdir(proc)) != NULL;) {
        pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
        if (pid <= 0)
            continue;
        if (count == capacity) {
            capacity = 2 * capacity + 256;
            *processes = allocated(reallocarray(*processes, capacity, sizeof **processes));
        }
        (*processes)[count++] = (struct process){pid, read_parent(pid)};
    }
    closedir(proc);
    return count;
}

static bool contains(const struct descendants *list, pid_t pid) {
    for (size_t i = 0; list != NULL && i < list->count; i++) {
        if (list->pids[i] == pid)
            return true;
    }
    return false;
}

struct descendants descendants_find(const struct descendants *spared) {
    struct process *processes = NULL;
    size_t process_count = list_processes(&processes);
    struct descendants found = {allocated(calloc(process_count + 1, sizeof(pid_t))), 0};
    for (size_t visited = 0; visited <= found.count; visited++) {
        pid_t parent = visited == 0 ? getpid() : found.pids[visited - 1];
        for (size_t i = 0; i < process_count && found.count < process_count; i++) {
            if (processes[i].parent == parent && !contains(spared, processes[i].pid))
                found.pids[found.count++] = processes[i].pid;
        }
    }
    free(processes);
    return found;
}
