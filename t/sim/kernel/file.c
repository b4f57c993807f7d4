/* Descriptors, and the calls on those that aren't sockets or memory. */
#include "internal.h"

#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/spool.h"

enum {
    /* Above any real one, so that a call without a stand-in fails with EBADF. */
    FIRST_FD = 1 << 30
};

void *file_new(const struct sim_file_type *type, size_t bytes) {
    struct sim_file *file = sim_allocate(bytes);
    file->type = type;
    file->references = 1;
    bpsr_list_init(&file->watches);
    return file;
}

void file_release(struct sim_file *file) {
    if (--file->references == 0 && file->type->close != NULL)
        file->type->close(file);
}

void file_notify(struct sim_file *file) {
    BPSR_LIST_EACH (node, &file->watches) {
        struct sim_watch *watch = BPSR_CONTAINER(node, struct sim_watch, in_file);
        watch->notify(watch);
    }
}

static void grow_table(struct sim_process *process) {
    int capacity = 2 * process->file_capacity + 32;
    struct sim_file **files = sim_allocate(capacity * sizeof(struct sim_file *));
    for (int i = 0; i < process->file_capacity; i++)
        files[i] = process->files[i];
    sim_free(process->files);
    process->files = files;
    process->file_capacity = capacity;
}

/* The lowest free number, as on Linux, so that a stale one soon names something else. */
int file_install(struct sim_file *file) {
    struct sim_process *process = sim_current_process();
    if (shortage_strikes(&process->descriptor_shortage)) {
        sim_say("is refused a descriptor");
        file_release(file);
        return refuse_with(EMFILE);
    }
    int index = process->first_free_file;
    while (index < process->file_capacity && process->files[index] != NULL)
        index++;
    if (index == process->file_capacity)
        grow_table(process);
    process->files[index] = file;
    process->first_free_file = index + 1;
    return FIRST_FD + index;
}

static struct sim_file **entry_of(int fd) {
    struct sim_process *process = sim_current_process();
    if (fd < FIRST_FD || fd - FIRST_FD >= process->file_capacity ||
        process->files[fd - FIRST_FD] == NULL)
        sim_fail("descriptor %d is used, but isn't open", fd);
    return &process->files[fd - FIRST_FD];
}

void *file_find(int fd, const struct sim_file_type *type) {
    struct sim_file *file = *entry_of(fd);
    if (type != NULL && file->type != type)
        sim_fail("descriptor %d is used as a %s, but is a %s", fd, type->name, file->type->name);
    return file;
}

int files_close(struct sim_process *process) {
    int count = 0;
    for (int i = 0; i < process->file_capacity; i++) {
        if (process->files[i] != NULL) {
            file_release(process->files[i]);
            count++;
        }
    }
    process->file_capacity = 0;
    return count;
}

LIBC(int, close, (int fd)) {
    struct sim_process *process = sim_current_process();
    struct sim_file **entry = entry_of(fd);
    BPSR_LIST_EACH (node, &(*entry)->watches) {
        if (BPSR_CONTAINER(node, struct sim_watch, in_file)->fd == fd)
            sim_fail("a %s is closed with a request in flight", (*entry)->type->name);
    }
    file_release(*entry);
    *entry = NULL;
    process->first_free_file = (int)bpsr_min(process->first_free_file, fd - FIRST_FD);
    return 0;
}

/* ---- The log, which here needs no thread ---- */

int bpsr_spool_hold(void) {
    return 0;
}

void bpsr_spool_release(void) {
}

void bpsr_spool_never_wait(void) {
}

void bpsr_spool_flush(void) {
}

void bpsr_spool_write(const char *line, size_t length) {
    sim_record(XXH3_64bits(line, length));
    sim_say("%.*s", (int)length - 1, line);
}

/* ---- Files ---- */

LIBC(ssize_t, write, (int fd, const void *bytes, size_t length)) {
    (void)bytes;
    (void)length;
    sim_fail("the simulator can't write to descriptor %d", fd);
}

void sim_provide_file(const void *bytes, size_t length) {
    world.file = bytes;
    world.file_bytes = length;
}

LIBC(FILE *, fopen, (const char *path, const char *mode)) {
    (void)path;
    if (mode[0] == 'r' && world.file != NULL)
        return fmemopen((void *)world.file, world.file_bytes, "r");
    errno = mode[0] == 'r' ? ENOENT : EROFS;
    return NULL;
}

/* ---- eventfd ---- */

struct counter {
    struct sim_file file;
    eventfd_t value;
};

static bool counter_is_ready(const struct sim_file *file, bool for_writing) {
    return for_writing || ((const struct counter *)file)->value > 0;
}

static const struct sim_file_type counter_type = {.name = "eventfd", .is_ready = counter_is_ready};

LIBC(int, eventfd, (unsigned value, int flags)) {
    (void)flags;
    struct counter *counter = file_new(&counter_type, sizeof *counter);
    counter->value = value;
    return file_install(&counter->file);
}

LIBC(int, eventfd_read, (int fd, eventfd_t *value)) {
    thread_maybe_yield();
    struct counter *counter = file_find(fd, &counter_type);
    if (counter->value == 0)
        return refuse_with(EAGAIN);
    *value = counter->value;
    counter->value = 0;
    return 0;
}

LIBC(int, eventfd_write, (int fd, eventfd_t value)) {
    thread_maybe_yield();
    struct counter *counter = file_find(fd, &counter_type);
    counter->value += value;
    file_notify(&counter->file);
    return 0;
}

/* ---- Waiting for one descriptor ---- */

LIBC(int, epoll_create1, (int flags)) {
    return libc_eventfd(0, flags);
}

/* A set of one is ready exactly when that one is, so it becomes another name for it. Any more are
 * listeners, which then share its backlog. */
LIBC(int, epoll_ctl, (int set, int operation, int fd, struct epoll_event *event)) {
    if (operation != EPOLL_CTL_ADD || event->events != EPOLLIN)
        sim_fail("the simulator's epoll only waits to read one descriptor");
    if ((*entry_of(set))->type != &counter_type) {
        socket_share_backlog(fd, set);
        return 0;
    }
    file_release(file_find(set, &counter_type));
    struct sim_file *file = *entry_of(set) = *entry_of(fd);
    file->references++;
    return 0;
}

struct poller {
    struct sim_watch watch;
    struct sim_thread *thread;
};

static void wake_poller(struct sim_watch *watch) {
    thread_wake(BPSR_CONTAINER(watch, struct poller, watch)->thread);
}

LIBC(int, ppoll,
     (struct pollfd * fds, nfds_t count, const struct timespec *timeout, const void *mask)) {
    (void)mask;
    if (count != 1 || fds->events != POLLIN)
        sim_fail("the simulator's ppoll only waits to read one descriptor");
    struct sim_file *file = file_find(fds->fd, NULL);
    if (!file->type->is_ready(file, false)) {
        /* Not on the stack, which a kill gives to another thread. */
        struct poller *poller = sim_allocate(sizeof *poller);
        *poller = (struct poller){{.fd = fds->fd, .notify = wake_poller}, thread_current()};
        bpsr_list_append(&file->watches, &poller->watch.in_file);
        thread_park(timeout != NULL
                        ? world.now_ns + timeout->tv_sec * BPSR_SECOND + timeout->tv_nsec
                        : BPSR_NEVER);
        bpsr_list_remove(&poller->watch.in_file);
        sim_free(poller);
    }
    fds->revents = file->type->is_ready(file, false) ? POLLIN : 0;
    return fds->revents != 0;
}
