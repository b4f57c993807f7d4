/* The ordered bytes under a link's frames. A socket, a bundle and a channel each carry one;
 * shared memory and encryption are filters, which stand between a stream and its user. On one core.
 *
 * A stream asks its user for bytes when it can send them. No handler runs inside a call to it. */
#ifndef BPSR_NET_STREAM_H
#define BPSR_NET_STREAM_H

#include <sys/uio.h>

#include "net/wire.h"
#include "reactor/reactor.h"

enum {
    BPSR_SEND_VECTORS = 128,
    BPSR_RECEIVE_VECTORS = 2,
};

/* Bytes to send. */
struct bpsr_gathering {
    struct msghdr *message; /* It comes empty, with room for BPSR_SEND_VECTORS. */
    size_t enough_bytes;    /* Nothing should be put behind a vector of this length. */
    bool can_wait;          /* The user sets it if they are only a heartbeat. */
    /* A stream that would copy them offers the place. A user that makes its bytes may make them
     * there, as one vector, which is then sent whole. */
    uint8_t *room;
    size_t room_bytes;
};

struct bpsr_stream_handler {
    /* Gives the next bytes, if there are any. They stay lent, and are given again, until sent has
     * counted them, which it may also do with 0. */
    void (*gather)(void *user, struct bpsr_gathering *gathering);
    void (*sent)(void *user, size_t bytes);

    /* Bytes arrive in one of two ways. The user lends room, in an empty message that can hold
     * BPSR_RECEIVE_VECTORS, and hears how much was filled. Or the stream lends them for the call to
     * take, where none at all are still a sign of life. */
    void (*room)(void *user, struct msghdr *message);
    void (*filled)(void *user, struct msghdr *message, size_t bytes);
    void (*take)(void *user, const uint8_t *bytes, size_t count);

    /* The fault speaks of the peer as "it". The user must close the stream at once. */
    void (*failed)(void *user, const struct bpsr_fault *fault);
    /* The last call. Nothing is lent any more, and the stream is gone. */
    void (*closed)(void *user);
};

struct bpsr_stream;

struct bpsr_stream_type {
    void (*flush)(struct bpsr_stream *stream); /* The user has more to send. */
    void (*end)(struct bpsr_stream *stream);   /* When that has gone, the peer is to see the end. */
    void (*close)(struct bpsr_stream *stream); /* Once, and no other call follows. */
    void (*pulse)(struct bpsr_stream *stream); /* At least twice a second. May be NULL. */
    /* Makes the fault for so long a silence. */
    void (*explain_silence)(const struct bpsr_stream *stream, double seconds,
                            struct bpsr_fault *fault);

    /* Only a stream that has a way round itself for bodies has these, and no filter is above it.
     * The first may take over a body, and then says in frame where it went. The second sees each
     * header that arrives, and tells whether it has dealt with it; no body follows such a one. */
    bool (*divert)(struct bpsr_stream *stream, struct bpsr_frame *frame, const void *body,
                   void *owner);
    bool (*intercept)(struct bpsr_stream *stream, struct bpsr_frame *frame);
};

struct bpsr_stream {
    const struct bpsr_stream_type *type;
    /* Whoever opens it sets these two in the same turn. */
    const struct bpsr_stream_handler *handler;
    void *user;
};

void bpsr_stream_fail(struct bpsr_stream *stream, const struct bpsr_fault *fault);

/* For the result of a socket's call: 0 at the end, or -errno. */
void bpsr_stream_fail_for_result(struct bpsr_stream *stream, int result);

/* ---- Filters ---- */

/* It is the user of the stream below it. */
struct bpsr_filter {
    struct bpsr_stream stream;
    struct bpsr_stream *below;
};

/* Puts the filter between *top and its user, and makes it the new *top. */
void bpsr_filter_insert(struct bpsr_filter *filter, struct bpsr_stream **top,
                        const struct bpsr_stream_type *type,
                        const struct bpsr_stream_handler *handler);

/* For what a filter only passes on. */
void bpsr_filter_flush(struct bpsr_stream *stream);
void bpsr_filter_end(struct bpsr_stream *stream);
void bpsr_filter_close(struct bpsr_stream *stream);
void bpsr_filter_pulse(struct bpsr_stream *stream);
void bpsr_filter_explain_silence(const struct bpsr_stream *stream, double seconds,
                                 struct bpsr_fault *fault);
void bpsr_filter_failed(void *filter, const struct bpsr_fault *fault);

#endif
