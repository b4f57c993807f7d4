#include "reactor/offload.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/thread.h"

/* The thread's own, since it may outlive the node. */
struct call {
    void (*work)(const void *request, void *reply);
    int fd;
    void *reply;
    size_t bytes, reply_bytes;
    max_align_t request[]; /* And then the reply. */
};

static void discard(struct call *call) {
    close(call->fd);
    explicit_bzero(call, call->bytes);
    free(call);
}

static void *run(void *argument) {
    struct call *call = argument;
    call->work(call->request, call->reply);
    send(call->fd, call->reply, call->reply_bytes, MSG_NOSIGNAL);
    discard(call);
    return NULL;
}

int bpsr_offload(void (*work)(const void *request, void *reply), const void *request,
                 size_t request_bytes, size_t reply_bytes) {
    size_t request_units = request_bytes / sizeof(max_align_t) + 1;
    size_t bytes = sizeof(struct call) + request_units * sizeof(max_align_t) + reply_bytes;
    struct call *call = calloc(1, bytes);
    if (call == NULL)
        return -ENOMEM;
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends) != 0) {
        int error = errno;
        free(call);
        return -error;
    }
    *call = (struct call){work, ends[1], call->request + request_units, bytes, reply_bytes};
    memcpy(call->request, request, request_bytes);
    pthread_t thread;
    int error = bpsr_thread_start(&thread, run, call);
    if (error != 0) {
        discard(call);
        close(ends[0]);
        return -error;
    }
    pthread_detach(thread);
    return ends[0];
}
