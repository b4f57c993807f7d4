#include "reactor/output.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/text.h"

#define MARKER "run.txt"

enum {
    NAME_BYTES = 64,
    PATH_BYTES = PATH_MAX + NAME_BYTES,
};

/* parent/name, made if need be. */
static struct bpsr_folder within(const char *parent, const char *name) {
    struct bpsr_folder folder;
    bpsr_text_format(folder.path, sizeof folder.path, "%s/%s", parent, name);
    mkdir(folder.path, 0777);
    return folder;
}

/* The marker is linked into place, so nobody sees it empty, and of several exactly one succeeds. */
static void mark(const char *parent, const char *owner) {
    char draft[PATH_BYTES], path[PATH_BYTES];
    bpsr_text_format(draft, sizeof draft, "%s/." MARKER ".XXXXXX", parent);
    bpsr_text_format(path, sizeof path, "%s/" MARKER, parent);
    int fd = mkostemp(draft, O_CLOEXEC);
    if (fd < 0)
        return;
    bool is_written = fchmod(fd, 0644) == 0 && dprintf(fd, "%s\n", owner) > 0;
    if (close(fd) == 0 && is_written)
        (void)!link(draft, path);
    unlink(draft);
}

static struct bpsr_folder folder_of(const char *parent, const char *owner) {
    char path[PATH_BYTES], found[NAME_BYTES] = "";
    bpsr_text_format(path, sizeof path, "%s/" MARKER, parent);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd >= 0) {
        (void)!read(fd, found, sizeof found - 1);
        close(fd);
    }
    found[strcspn(found, "\n")] = '\0';
    if (strcmp(found, owner) != 0)
        return within(parent, owner);
    struct bpsr_folder folder;
    bpsr_text_copy(folder.path, sizeof folder.path, parent);
    return folder;
}

/* Files with no marker: BytePS's, or a run's whose marker has been lost. */
static bool holds_output(const char *parent) {
    DIR *entries = opendir(parent);
    if (entries == NULL)
        return false;
    bool found = faccessat(dirfd(entries), "0/comm.json", F_OK, 0) == 0;
    for (struct dirent *entry; !found && (entry = readdir(entries)) != NULL;)
        found = fnmatch("rank-*.json", entry->d_name, 0) == 0 ||
                fnmatch("server-*.json", entry->d_name, 0) == 0;
    closedir(entries);
    return found;
}

struct bpsr_folder bpsr_output_of_run(const char *parent, const char *kind, struct bpsr_id run) {
    char owner[NAME_BYTES];
    bpsr_text_format(owner, sizeof owner, "%s-%012" PRIx64, kind,
                     bpsr_id_with_text(run, kind).low >> 16); /* Lanes prove the identity itself. */
    if (!holds_output(parent))
        mark(parent, owner);
    return folder_of(parent, owner);
}

char *bpsr_output_prepare(const char *path) {
    char part[PATH_BYTES];
    for (const char *slash = strchr(path + 1, '/'); slash != NULL; slash = strchr(slash + 1, '/')) {
        bpsr_text_format(part, sizeof part, "%.*s", (int)(slash - path), path);
        mkdir(part, 0777);
    }
    bpsr_text_format(part, sizeof part, "%s/.", path);
    bool exists = mkdir(path, 0777) == 0 || errno == EEXIST;
    return exists && access(part, W_OK) == 0 ? realpath(path, NULL) : NULL;
}

/* ---- A timeline's files ---- */

/* BytePS's LOCAL-RANK/comm.json is one path for all machines that share the folder. So it is
 * machine 0's, and the others have folders of their own, to which they link from there if it is
 * free, as it stays on a disk of their own. */
static struct bpsr_folder folder_for_byteps(const char *run, struct bpsr_output_rank rank) {
    char local_rank[16], machine[32], path[PATH_BYTES], target[96];
    bpsr_text_format(local_rank, sizeof local_rank, "%u", rank.local_rank);
    struct bpsr_folder usual = within(run, local_rank);
    if (rank.machine == 0)
        return usual;
    bpsr_text_format(machine, sizeof machine, "machine-%u", rank.machine);
    bpsr_text_format(path, sizeof path, "%s/comm.json", usual.path);
    bpsr_text_format(target, sizeof target, "../%s/%s/comm.json", machine, local_rank);
    (void)!symlink(target, path);
    return within(within(run, machine).path, local_rank);
}

static void note(struct bpsr_output_trace *trace, bool went_well) {
    if (!went_well && trace->error == 0)
        trace->error = errno;
}

void bpsr_output_trace_open(struct bpsr_output_trace *trace, const char *parent,
                            struct bpsr_output_rank rank) {
    struct bpsr_folder run = bpsr_output_of_run(parent, "timeline", rank.run);
    *trace = (struct bpsr_output_trace){0};
    bpsr_text_format(trace->paths[0], sizeof *trace->paths, "%s/rank-%u.json", run.path, rank.rank);
    bpsr_text_format(trace->paths[1], sizeof *trace->paths, "%s/comm.json",
                     folder_for_byteps(run.path, rank).path);
    for (int i = 0; i < 2; i++) {
        bpsr_text_format(trace->drafts[i], sizeof *trace->drafts, "%s/.rank-%u.%d", run.path,
                         rank.rank, i);
        trace->fds[i] = open(trace->drafts[i], O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
        note(trace, trace->fds[i] >= 0);
    }
}

static void flush(struct bpsr_output_trace *trace) {
    for (int i = 0; i < 2; i++) {
        for (size_t done = 0; done < trace->buffered && trace->error == 0;) {
            ssize_t written = write(trace->fds[i], trace->buffer + done, trace->buffered - done);
            note(trace, written >= 0);
            done += (size_t)written;
        }
    }
    trace->buffered = 0;
}

void bpsr_output_trace_add(struct bpsr_output_trace *trace, const char *text) {
    size_t length = strlen(text);
    if (trace->buffered + length > sizeof trace->buffer)
        flush(trace);
    memcpy(trace->buffer + trace->buffered, text, length);
    trace->buffered += length;
}

int bpsr_output_trace_close(struct bpsr_output_trace *trace) {
    flush(trace);
    for (int i = 0; i < 2; i++) {
        if (trace->fds[i] >= 0)
            note(trace, close(trace->fds[i]) == 0);
        if (trace->error == 0)
            note(trace, rename(trace->drafts[i], trace->paths[i]) == 0);
        unlink(trace->drafts[i]);
    }
    return trace->error;
}
