#include "net/locator.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/host.h"
#include "net/codec.h"
#include "reactor/descriptors.h"

#define NAME "bpsr-locator-3"

static void code_flag(struct bpsr_codec *codec, bool *flag) {
    uint8_t byte = *flag;
    BPSR_CODE(codec, byte);
    *flag = byte != 0;
}

static void code_locator(struct bpsr_codec *codec, struct bpsr_locator *locator) {
    struct bpsr_credentials *credentials = &locator->credentials;
    code_flag(codec, &credentials->has_token);
    code_flag(codec, &credentials->is_given);
    code_flag(codec, &credentials->is_open);
    code_flag(codec, &credentials->encrypt);
    BPSR_CODE(codec, credentials->team);
    BPSR_CODE(codec, credentials->key);
    BPSR_CODE_TEXT(codec, credentials->token_file);
    BPSR_CODE(codec, locator->scheduler.port);
    BPSR_CODE_TEXT(codec, locator->scheduler.host);
}

int bpsr_locator_publish(const struct bpsr_endpoint *scheduler,
                         const struct bpsr_credentials *credentials) {
    uint8_t bytes[sizeof(struct bpsr_locator)];
    struct bpsr_codec codec = bpsr_writer(bytes, sizeof bytes);
    code_locator(&codec, &(struct bpsr_locator){*scheduler, *credentials});
    struct rlimit limit;
    /* Writing past it would kill the caller with SIGXFSZ. */
    if (getrlimit(RLIMIT_FSIZE, &limit) != 0 || limit.rlim_cur < codec.used)
        return -1;
    int fd = bpsr_descriptor_own(memfd_create(NAME, MFD_CLOEXEC));
    if (fd >= 0 &&
        (fchmod(fd, S_IRUSR) != 0 || write(fd, bytes, codec.used) != (ssize_t)codec.used)) {
        bpsr_locator_withdraw(fd);
        return -1;
    }
    return fd;
}

void bpsr_locator_withdraw(int fd) {
    if (fd >= 0)
        close(bpsr_descriptor_disown(fd));
}

static bool read_locator(int folder, const char *name, struct bpsr_locator *locator) {
    char target[64] = "";
    if (readlinkat(folder, name, target, sizeof target - 1) < 0 ||
        strcmp(target, "/memfd:" NAME " (deleted)") != 0)
        return false;
    int fd = openat(folder, name, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0)
        return false;
    uint8_t bytes[sizeof *locator];
    struct stat facts;
    ssize_t length = read(fd, bytes, sizeof bytes);
    bool is_ours = fstat(fd, &facts) == 0 && facts.st_uid == geteuid();
    close(fd);
    struct bpsr_codec codec = bpsr_reader(bytes, length > 0 ? (size_t)length : 0);
    *locator = (struct bpsr_locator){.credentials.host = bpsr_host_id()};
    code_locator(&codec, locator);
    /* Root sees every user's, and must not read or change a file that one of them names. */
    if (!is_ours)
        locator->credentials.token_file[0] = '\0';
    return !codec.bad;
}

/* Nodes may know their scheduler by different names, so only an abstract socket's counts. And only
 * the scheduler has read the default token by the time that it publishes. */
static bool is_same_job(const struct bpsr_locator *a, const struct bpsr_locator *b) {
    return a->scheduler.port == b->scheduler.port &&
           (!bpsr_endpoint_is_abstract(&a->scheduler) ||
            strcmp(a->scheduler.host, b->scheduler.host) == 0) &&
           ((!a->credentials.is_given && !b->credentials.is_given) ||
            memcmp(a->credentials.key, b->credentials.key, BPSR_KEY_BYTES) == 0);
}

/* Takes found[count] into account, and returns the new count. */
static size_t add(struct bpsr_locator *found, size_t count) {
    for (size_t i = 0; i < count; i++) {
        if (!is_same_job(&found[i], &found[count]))
            continue;
        if (!found[i].credentials.has_token && found[count].credentials.has_token)
            found[i] = found[count];
        return count;
    }
    return count + 1;
}

static size_t search_process(int process, struct bpsr_locator *found, size_t count,
                             size_t capacity) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd", process);
    DIR *folder = opendir(path);
    if (folder == NULL)
        return count;
    for (const struct dirent *entry; count < capacity && (entry = readdir(folder)) != NULL;) {
        if (read_locator(dirfd(folder), entry->d_name, &found[count]))
            count = add(found, count);
    }
    closedir(folder);
    return count;
}

static ino_t network_of(int process) {
    char path[64];
    struct stat network;
    snprintf(path, sizeof path, "/proc/%d/ns/net", process);
    return stat(path, &network) == 0 ? network.st_ino : 0;
}

size_t bpsr_locator_find(int process, struct bpsr_locator *found, size_t capacity) {
    if (process != 0)
        return search_process(process, found, 0, capacity);
    DIR *folder = opendir("/proc");
    if (folder == NULL)
        return 0;
    size_t count = 0;
    ino_t network = network_of(getpid());
    for (const struct dirent *entry; (entry = readdir(folder)) != NULL;) {
        process = (int)strtol(entry->d_name, NULL, 10);
        if (process > 0 && network_of(process) == network)
            count = search_process(process, found, count, capacity);
    }
    closedir(folder);
    return count;
}
