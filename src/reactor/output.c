#include "reactor/output.h"

#include <dirent.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/text.h"

#define MARKER "run.txt"

enum {
    NAME_BYTES = 64,
    PATH_BYTES = PATH_MAX + NAME_BYTES,
};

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
        return bpsr_output_within(parent, owner);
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

struct bpsr_folder bpsr_output_within(const char *parent, const char *name) {
    struct bpsr_folder folder;
    bpsr_text_format(folder.path, sizeof folder.path, "%s/%s", parent, name);
    mkdir(folder.path, 0777);
    return folder;
}
