#include "net/fetch.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/util.h"
#include "reactor/wait.h"

/* The thread's own, since it may outlive the node. */
struct request {
    int fd;
    struct bpsr_log log;
    struct bpsr_fetched result;
};

static void *load(void *argument) {
    struct request *request = argument;
    bpsr_credentials_load(&request->result.credentials, true, &request->log,
                          &request->result.fault);
    send(request->fd, &request->result, sizeof request->result, MSG_NOSIGNAL);
    close(request->fd);
    explicit_bzero(request, sizeof *request);
    free(request);
    return NULL;
}

/* A descriptor from which one receive gives the result, or -errno. */
static int start_thread(const struct bpsr_credentials *credentials, const struct bpsr_log *log) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends) != 0)
        return -errno;
    struct request *request = malloc(sizeof *request);
    int error = ENOMEM;
    pthread_t thread;
    if (request != NULL) {
        *request = (struct request){ends[1], *log, {.credentials = *credentials}};
        error = bpsr_thread_start(&thread, load, request);
    }
    if (error == 0) {
        pthread_detach(thread);
        return ends[0];
    }
    free(request);
    close(ends[0]);
    close(ends[1]);
    return -error;
}

static int fail(struct bpsr_fetch *fetch, int error) {
    const char *shortage = bpsr_shortage_text(error);
    return bpsr_fail(&fetch->result.fault, BPSR_ERR_RESOURCE, "can't read the token file: %s",
                     shortage != NULL ? shortage : bpsr_errno_text(error));
}

static void received(struct bpsr_io *io, int result) {
    struct bpsr_fetch *fetch = BPSR_CONTAINER(io, struct bpsr_fetch, io);
    bpsr_io_release(fetch->core, io);
    close(io->fd);
    if (result != sizeof fetch->result)
        fail(fetch, result < 0 ? -result : EPIPE);
    fetch->done(fetch);
}

int bpsr_fetch_start(struct bpsr_fetch *fetch, struct bpsr_core *core,
                     const struct bpsr_credentials *credentials, const struct bpsr_log *log,
                     void (*done)(struct bpsr_fetch *fetch)) {
    int fd = start_thread(credentials, log);
    if (fd < 0)
        return fail(fetch, -fd);
    *fetch = (struct bpsr_fetch){.core = core,
                                 .done = done,
                                 .vector = {&fetch->result, sizeof fetch->result},
                                 .io = {.kind = BPSR_IO_RECEIVE,
                                        .fd = fd,
                                        .message = {.msg_iov = &fetch->vector, .msg_iovlen = 1},
                                        .done = received}};
    bpsr_io_submit(core, &fetch->io);
    return 0;
}
