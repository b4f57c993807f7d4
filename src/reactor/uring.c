/* The io_uring back end. */
#include "reactor/reactor.h"

#include <errno.h>
#include <liburing.h>
#include <poll.h>
#include <stdlib.h>

#include "reactor/descriptors.h"

/* Ubuntu 22.04 has liburing 2.1, and may have a newer kernel. */
#ifndef IORING_SETUP_SINGLE_ISSUER
#define IORING_SETUP_SINGLE_ISSUER (1U << 12)
#endif
#ifndef IORING_SETUP_DEFER_TASKRUN
#define IORING_SETUP_DEFER_TASKRUN (1U << 13)
#endif

enum {
    SUBMISSION_ENTRIES = 256,
    COMPLETION_ENTRIES = 2048, /* The kernel keeps any more in an overflow list. */
};

static int uring_open(struct bpsr_core *core) {
    struct io_uring *ring = malloc(sizeof *ring);
    if (ring == NULL)
        return ENOMEM;
    struct io_uring_params parameters = {
        .flags = IORING_SETUP_SINGLE_ISSUER | IORING_SETUP_DEFER_TASKRUN | IORING_SETUP_CQSIZE,
        .cq_entries = COMPLETION_ENTRIES,
    };
    int result = io_uring_queue_init_params(SUBMISSION_ENTRIES, ring, &parameters);
    /* A seccomp filter may allow the ring and forbid its use. */
    if (result == 0) {
        struct io_uring_sqe *sqe = io_uring_get_sqe(ring);
        io_uring_prep_nop(sqe);
        io_uring_sqe_set_data(sqe, NULL);
        result = io_uring_submit(ring);
        if (result < 0)
            io_uring_queue_exit(ring);
    }
    if (result < 0) {
        free(ring);
        return -result;
    }
    io_uring_ring_dontfork(ring);
    bpsr_descriptor_own(ring->ring_fd);
    core->backend_state = ring;
    return 0;
}

static void uring_close(struct bpsr_core *core) {
    struct io_uring *ring = core->backend_state;
    bpsr_descriptor_disown(ring->ring_fd);
    io_uring_queue_exit(ring);
    free(ring);
}

static void uring_wait(struct bpsr_core *core, int64_t timeout_ns) {
    struct io_uring *ring = core->backend_state;
    struct io_uring_cqe *cqe;
    struct __kernel_timespec timeout = {timeout_ns / BPSR_SECOND, timeout_ns % BPSR_SECOND};
    /* Deferred completions appear only in a call that asks for events. Its errors (the timeout, a
     * signal, a full queue) all mean the same: reap, and come back. */
    if (timeout_ns == BPSR_NEVER) {
        io_uring_submit_and_wait(ring, 1);
#ifdef HAVE_IO_URING_SUBMIT_AND_GET_EVENTS
    } else if (timeout_ns == 0) {
        /* Even a timeout of zero sets the processor's timer, which is dear in a virtual machine. */
        io_uring_submit_and_get_events(ring);
#endif
    } else {
#ifdef HAVE_IO_URING_SUBMIT_AND_WAIT_TIMEOUT
        io_uring_submit_and_wait_timeout(ring, &cqe, 1, &timeout, NULL);
#else
        io_uring_submit(ring);
        io_uring_wait_cqe_timeout(ring, &cqe, &timeout);
#endif
    }
    unsigned head, count = 0;
    io_uring_for_each_cqe(ring, head, cqe) {
        struct bpsr_io *io = io_uring_cqe_get_data(cqe);
        if (io != NULL)
            bpsr_io_complete(core, io, cqe->res);
        count++;
    }
    io_uring_cq_advance(ring, count);
}

static struct io_uring_sqe *next_entry(struct bpsr_core *core) {
    struct io_uring_sqe *sqe;
    while ((sqe = io_uring_get_sqe(core->backend_state)) == NULL)
        uring_wait(core, 0);
    return sqe;
}

static void uring_submit(struct bpsr_core *core, struct bpsr_io *io) {
    struct io_uring_sqe *sqe = next_entry(core);
    if (io->kind == BPSR_IO_RECEIVE)
        io_uring_prep_recvmsg(sqe, io->fd, &io->message, MSG_CMSG_CLOEXEC);
    else if (io->kind == BPSR_IO_SEND)
        io_uring_prep_sendmsg(sqe, io->fd, &io->message, MSG_NOSIGNAL);
    else
        io_uring_prep_poll_add(sqe, io->fd, io->kind == BPSR_IO_READABLE ? POLLIN : POLLOUT);
    io_uring_sqe_set_data(sqe, io);
}

/* Entries run in order, so this can't hit a later request at the same address. */
static void uring_cancel(struct bpsr_core *core, struct bpsr_io *io) {
    struct io_uring_sqe *sqe = next_entry(core);
    io_uring_prep_cancel(sqe, io, 0);
    io_uring_sqe_set_data(sqe, NULL);
}

static void uring_release(struct bpsr_core *core, struct bpsr_io *io) {
    (void)core;
    (void)io;
}

const struct bpsr_backend bpsr_backend_uring = {
    "uring", uring_open, uring_close, uring_submit, uring_cancel, uring_release, uring_wait,
};
