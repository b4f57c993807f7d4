/* The launcher's own stdout or stderr. Writes are queued, so that a slow reader holds up the
 * children's output but never the handling of a signal or a failure. */
#ifndef BPSR_RUN_SINK_H
#define BPSR_RUN_SINK_H

#include <poll.h>
#include <stdbool.h>
#include <stddef.h>

#include "base/error.h"

struct sink {
    int fd;
    bool terminal;
    int error;               /* An errno once writing has failed; output is dropped after that. */
    const void *line_author; /* Whose unfinished line is showing, or NULL. */
    char *queue;
    size_t start, end, capacity;
};

void sink_open(struct sink *sink, int fd);
void sink_close(struct sink *sink);

void sink_put(struct sink *sink, const char *bytes, size_t length);

/* Ends the unfinished line, if there is one. */
void sink_end_line(struct sink *sink);

/* Queues a line of its own; the newline is added. */
void sink_say(struct sink *sink, const char *format, ...) BPSR_PRINTF(2, 3);

bool sink_is_empty(const struct sink *sink);

/* Whether its writers should pause. It still accepts everything. */
bool sink_is_full(const struct sink *sink);

/* What to poll for before sink_flush, which writes as much as it can without blocking. */
struct pollfd sink_interest(const struct sink *sink);
void sink_flush(struct sink *sink);

#endif
