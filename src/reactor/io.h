/* Requests on descriptors, and the back ends that carry them out. On the owning core only. */
#ifndef BPSR_REACTOR_IO_H
#define BPSR_REACTOR_IO_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/socket.h>

#include "base/list.h"

struct bpsr_core;

enum bpsr_io_kind {
    BPSR_IO_RECEIVE,  /* Gives the bytes moved, which may be fewer than asked; 0 at the end. */
    BPSR_IO_SEND,     /* Likewise. At most one may be in flight on a socket. */
    BPSR_IO_READABLE, /* Gives 0 or more when the descriptor is ready. */
    BPSR_IO_WRITABLE,
};

/* Zero it, then set the first four. It may be submitted again, also from its own done. */
struct bpsr_io {
    enum bpsr_io_kind kind;
    int fd; /* Non-blocking. */
    struct msghdr message;
    void (*done)(struct bpsr_io *io, int result); /* A negative result is -errno. */

    enum {
        BPSR_IO_IDLE,
        BPSR_IO_SUBMITTED,
        BPSR_IO_COMPLETED,
    } state;
    int result;
    struct bpsr_list completed;
    void *watch; /* The back end's. */
};

/* Lends io and its buffers until done runs: exactly once, and never inside this call. */
void bpsr_io_submit(struct bpsr_core *core, struct bpsr_io *io);

/* Hurries done along, with -ECANCELED or with the real result. Harmless for an idle io. */
void bpsr_io_cancel(struct bpsr_core *core, struct bpsr_io *io);

/* Call on an idle io before its descriptor is closed or changes core. */
void bpsr_io_release(struct bpsr_core *core, struct bpsr_io *io);

static inline bool bpsr_io_busy(const struct bpsr_io *io) {
    return io->state != BPSR_IO_IDLE;
}

struct bpsr_backend {
    const char *name;
    int (*open)(struct bpsr_core *core); /* 0 or an errno value. */
    void (*close)(struct bpsr_core *core);
    void (*submit)(struct bpsr_core *core, struct bpsr_io *io);
    void (*cancel)(struct bpsr_core *core, struct bpsr_io *io);
    void (*release)(struct bpsr_core *core, struct bpsr_io *io);
    /* Completes what is ready, blocking for the first for up to timeout_ns, or BPSR_NEVER. */
    void (*wait)(struct bpsr_core *core, int64_t timeout_ns);
};

extern const struct bpsr_backend bpsr_backend_uring, bpsr_backend_libevent;

/* For a thread with a libevent loop of its own. NULL with errno set. */
struct event_base *bpsr_event_base_new(void);

/* For back ends: queues io's done for the loop to run. */
void bpsr_io_complete(struct bpsr_core *core, struct bpsr_io *io, int result);

#endif
