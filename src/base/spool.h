/* Carries lines to standard error, which may block for any time, through one bounded queue and one
 * thread for the whole process. Any thread.
 *
 * Lines keep their order, and are never split on a pipe. Those that find the queue full are
 * dropped, and a line in their place says how many. The queue is flushed before a fork and at exit.
 */
#ifndef BPSR_BASE_SPOOL_H
#define BPSR_BASE_SPOOL_H

#include <stddef.h>

enum {
    BPSR_SPOOL_BYTES = 4 * 1024 * 1024,
    BPSR_SPOOL_LINE_BYTES = 1024,
};

/* The thread runs while someone holds the spool, or lines are left. The first returns 0 or an errno
 * value, and the second flushes. */
int bpsr_spool_hold(void);
void bpsr_spool_release(void);

/* From now on no call of this thread's waits. The spool must be held for as long as it runs. */
void bpsr_spool_never_wait(void);

/* Queues a line, and flushes. Its only newline ends it, and it has no NUL. */
void bpsr_spool_write(const char *line, size_t length);

/* Waits until what is queued has been written, for at most a second. If that wasn't enough, nobody
 * waits again until the reader has caught up with it. */
void bpsr_spool_flush(void);

#endif
