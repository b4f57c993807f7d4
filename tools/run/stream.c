#include "stream.h"

#include <errno.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "base/text.h"
#include "base/util.h"
#include "support.h"

#define HOLD_NS (100 * BPSR_MILLISECOND)

enum {
    READ_BYTES = 64 * 1024,
    MAX_HELD_BYTES = 1024 * 1024,
};

static void note_text(struct stream *stream, const char *text, size_t length) {
    size_t used = stream->column == COLUMN_MID_LINE ? strlen(stream->last_piece) : 0;
    size_t room = sizeof stream->last_piece - 1 - used;
    size_t kept = length < room ? length : room;
    BPSR_ASSERT(text != NULL);
    memcpy(stream->last_piece + used, text, kept);
    stream->last_piece[used + kept] = '\0';
}

static void note_line_end(struct stream *stream) {
    /* These would crowd the error itself out. */
    if (strstr(stream->last_piece, "'s last operations: ") != NULL)
        stream->last_piece[0] = '\0';
    if (stream->last_piece[0] == '\0')
        return;
    char *line = stream->tail->lines[stream->tail->count++ % TAIL_LINES];
    bpsr_text_copy(line, TAIL_LINE_BYTES, stream->last_piece);
    for (char *tab = line; (tab = strchr(tab, '\t')) != NULL;)
        *tab = ' ';
    bpsr_text_tame(line);
    stream->last_piece[0] = '\0';
}

static void show(struct stream *stream, const char *text, size_t length, char ending) {
    struct sink *sink = stream->sink;
    bool continues = sink->line_author == stream;
    bool blank_line = ending == '\n' && stream->column == COLUMN_NEW_LINE;
    /* The stream that cut in has ended this line already. */
    if (length == 0 && !continues && stream->column != COLUMN_NEW_LINE)
        return;
    if (!continues)
        sink_end_line(sink);
    if ((length > 0 || blank_line) && (!continues || stream->column != COLUMN_MID_LINE))
        sink_put(sink, stream->prefix, strlen(stream->prefix));
    sink_put(sink, text, length);
    sink_put(sink, &ending, ending != '\0');
    sink->line_author = ending == '\n' ? NULL : stream;
}

/* ending is a newline, a carriage return, or 0 for an unfinished piece. */
static void pass_on(struct stream *stream, const char *text, size_t length, char ending) {
    if (!stream->muted)
        show(stream, text, length, ending);
    if (length > 0)
        note_text(stream, text, length);
    if (ending == '\n') {
        note_line_end(stream);
        stream->column = COLUMN_NEW_LINE;
        stream->redrawn = false;
    } else if (ending == '\r') {
        stream->column = COLUMN_RETURNED;
        stream->redrawn = true;
    } else {
        stream->column = COLUMN_MID_LINE;
    }
}

static void release_held(struct stream *stream, char ending) {
    pass_on(stream, stream->held, stream->held_bytes, ending);
    stream->held_bytes = 0;
}

static void hold(struct stream *stream, const char *text, size_t length) {
    if (stream->held_bytes == 0)
        stream->held_since_ns = now_ns();
    if (stream->held_bytes + length > stream->capacity) {
        stream->capacity = 2 * (stream->held_bytes + length);
        stream->held = allocated(realloc(stream->held, stream->capacity));
    }
    memcpy(stream->held + stream->held_bytes, text, length);
    stream->held_bytes += length;
}

static void split(struct stream *stream, const char *bytes, size_t length) {
    size_t start = 0;
    for (size_t i = 0; i < length; i++) {
        if (bytes[i] != '\n' && bytes[i] != '\r')
            continue;
        if (i > start)
            hold(stream, bytes + start, i - start);
        release_held(stream, bytes[i]);
        start = i + 1;
    }
    if (length > start)
        hold(stream, bytes + start, length - start);
    if (stream->held_bytes > MAX_HELD_BYTES)
        release_held(stream, '\0');
}

static ssize_t read_once(struct stream *stream) {
    char bytes[READ_BYTES];
    ssize_t length = read(stream->fd, bytes, sizeof bytes);
    if (length > 0)
        split(stream, bytes, (size_t)length);
    else if (length == 0 || (errno != EAGAIN && errno != EINTR))
        stream_close(stream);
    return length;
}

struct pollfd stream_interest(const struct stream *stream) {
    return (struct pollfd){.fd = sink_is_full(stream->sink) ? -1 : stream->fd, .events = POLLIN};
}

int64_t stream_deadline_ns(const struct stream *stream) {
    bool watched = stream->sink->terminal || stream->redrawn;
    if (stream->held_bytes == 0 || !watched || sink_is_full(stream->sink))
        return NEVER;
    return stream->held_since_ns + HOLD_NS;
}

void stream_pump(struct stream *stream, bool readable) {
    if (!readable && stream_deadline_ns(stream) == NEVER)
        return;
    /* Read even at the deadline: the rest may have come while the sink was full. */
    read_once(stream);
    if (stream_deadline_ns(stream) <= now_ns())
        release_held(stream, '\0');
}

void stream_drain(struct stream *stream) {
    int waiting;
    if (stream->fd < 0 || ioctl(stream->fd, FIONREAD, &waiting) != 0)
        return;
    /* Bounded, because a grandchild may still be writing. */
    for (ssize_t left = waiting, length = 0; left >= 0; left -= length) {
        length = read_once(stream);
        if (length <= 0)
            return;
    }
}

void stream_close(struct stream *stream) {
    if (stream->fd < 0)
        return;
    close(stream->fd);
    stream->fd = -1;
    if (stream->held_bytes > 0)
        release_held(stream, '\0');
    note_line_end(stream);
    /* Without prefixes, one child's output comes through byte for byte. */
    if (stream->prefix[0] != '\0' && stream->sink->line_author == stream)
        sink_end_line(stream->sink);
    free(stream->held);
    stream->held = NULL;
}
