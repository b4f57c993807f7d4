#include "sink.h"

#include <errno.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "support.h"

enum {
    FULL_BYTES = 256 * 1024
};

void sink_open(struct sink *sink, int fd) {
    *sink = (struct sink){.fd = fd, .terminal = isatty(fd)};
}

void sink_close(struct sink *sink) {
    free(sink->queue);
}

void sink_put(struct sink *sink, const char *bytes, size_t length) {
    if (sink->error != 0 || length == 0)
        return;
    if (sink->end + length > sink->capacity) {
        size_t queued = sink->end - sink->start;
        if (queued > 0)
            memmove(sink->queue, sink->queue + sink->start, queued);
        sink->start = 0;
        sink->end = queued;
        if (2 * (queued + length) > sink->capacity) {
            sink->capacity = 2 * (queued + length);
            sink->queue = allocated(realloc(sink->queue, sink->capacity));
        }
    }
    memcpy(sink->queue + sink->end, bytes, length);
    sink->end += length;
}

void sink_end_line(struct sink *sink) {
    if (sink->line_author != NULL)
        sink_put(sink, "\n", 1);
    sink->line_author = NULL;
}

void sink_say(struct sink *sink, const char *format, ...) {
    char line[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    sink_end_line(sink);
    sink_put(sink, line, strlen(line));
    sink_put(sink, "\n", 1);
}

bool sink_is_empty(const struct sink *sink) {
    return sink->start == sink->end;
}

bool sink_is_full(const struct sink *sink) {
    return sink->end - sink->start >= FULL_BYTES;
}

struct pollfd sink_interest(const struct sink *sink) {
    return (struct pollfd){.fd = sink->error == 0 ? sink->fd : -1,
                           .events = sink_is_empty(sink) ? 0 : POLLOUT};
}

static void fail(struct sink *sink, int error) {
    sink->error = error;
    sink->start = sink->end;
}

/* O_NONBLOCK would also change the descriptor for the shell, which shares it. But a pipe that polls
 * writable takes PIPE_BUF bytes, and takes them whole, so lines survive its other writers too. */
static size_t next_write_bytes(const struct sink *sink) {
    const char *first = sink->queue + sink->start;
    if (sink->end - sink->start <= PIPE_BUF)
        return sink->end - sink->start;
    const char *newline = memrchr(first, '\n', PIPE_BUF);
    return newline != NULL ? (size_t)(newline + 1 - first) : PIPE_BUF;
}

void sink_flush(struct sink *sink) {
    for (;;) {
        struct pollfd state = sink_interest(sink);
        if (poll(&state, 1, 0) <= 0)
            return;
        if ((state.revents & ~POLLOUT) != 0) {
            fail(sink, EPIPE);
            return;
        }
        ssize_t written = write(sink->fd, sink->queue + sink->start, next_write_bytes(sink));
        if (written < 0 && errno != EAGAIN && errno != EINTR)
            fail(sink, errno);
        if (written <= 0)
            return;
        sink->start += (size_t)written;
    }
}
