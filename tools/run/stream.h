/* Carries one pipe of a child to a sink, line by line, so that children's lines never mix.
 *
 * A carriage return ends a piece as a newline does, so progress bars redraw behind their prefix.
 * An unfinished piece is held back, but only briefly if someone may be watching it: on a terminal,
 * or after a carriage return. One over 1 MiB goes out in parts. If another stream then cuts in, the
 * line is broken there and continues behind a new prefix. */
#ifndef BPSR_RUN_STREAM_H
#define BPSR_RUN_STREAM_H

#include <stdint.h>

#include "sink.h"

enum {
    TAIL_LINES = 10,
    TAIL_LINE_BYTES = 400,
};

/* A child's last lines that aren't blank, cut short and made printable. Starts zeroed. */
struct tail {
    char lines[TAIL_LINES][TAIL_LINE_BYTES]; /* Line i is at i % TAIL_LINES. */
    uint64_t count;
};

enum stream_column {
    COLUMN_NEW_LINE,
    COLUMN_RETURNED, /* Back at the start of a line, after a carriage return. */
    COLUMN_MID_LINE,
};

/* The opener fills the first four fields and zeroes the rest. */
struct stream {
    int fd; /* Non-blocking; -1 once closed. */
    struct sink *sink;
    const char *prefix;
    struct tail *tail;

    bool muted; /* Set it to drop all further output. */
    enum stream_column column;
    bool redrawn; /* This line has had a carriage return. */
    char *held;
    size_t held_bytes, capacity;
    int64_t held_since_ns;
    char last_piece[TAIL_LINE_BYTES];
};

/* What to poll for, and until when, before stream_pump. Nothing while the sink is full. */
struct pollfd stream_interest(const struct stream *stream);
int64_t stream_deadline_ns(const struct stream *stream);

void stream_pump(struct stream *stream, bool readable);

/* Passes on what the pipe holds now, even if the sink is full. */
void stream_drain(struct stream *stream);

/* Passes on the unfinished line, and closes the pipe. May be repeated. */
void stream_close(struct stream *stream);

#endif
