#include "base/spool.h"

#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <poll.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "base/thread.h"

enum {
    FLUSH_SECONDS = 1,
    GAP_BYTES = 128,
    /* Of state. */
    HAS_WRITER = 1,
    HOLDER = 2,
};

/* A line's first byte is stored last, and the writer leaves zeros behind it. So a byte other than
 * zero at the front means that a whole line is there. */
static _Atomic char ring[BPSR_SPOOL_BYTES];

/* Positions count bytes, and wrap. */
static _Atomic uint32_t reserved, written;
static _Atomic uint32_t overdue; /* The end of what a flush last gave up on. */
static _Atomic uint64_t dropped;
static _Atomic uint32_t state, writer_sleeps;
static _Thread_local bool never_waits;

static _Atomic char *at(uint32_t position) {
    return &ring[position % BPSR_SPOOL_BYTES];
}

static void wake_all(_Atomic uint32_t *word) {
    syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

/* False if the deadline, which may be NULL, has passed. */
static bool sleep_while(_Atomic uint32_t *word, uint32_t value, const struct timespec *deadline) {
    return syscall(SYS_futex, word, FUTEX_WAIT_BITSET_PRIVATE, value, deadline, NULL,
                   FUTEX_BITSET_MATCH_ANY) == 0 ||
           errno != ETIMEDOUT;
}

static void wake_writer(void) {
    if (atomic_exchange(&writer_sleeps, false))
        wake_all(&writer_sleeps);
}

/* ---- Queueing ---- */

static bool put(const char *text, size_t length) {
    uint32_t start;
    do {
        uint32_t front = atomic_load(&written);
        start = atomic_load(&reserved);
        if (start - front + length > BPSR_SPOOL_BYTES)
            return false;
    } while (!atomic_compare_exchange_weak(&reserved, &start, start + (uint32_t)length));
    for (uint32_t i = 1; i < length; i++)
        atomic_store_explicit(at(start + i), text[i], memory_order_relaxed);
    atomic_store(at(start), text[0]);
    return true;
}

/* Queues the notice of any gap, and then line, which may be empty: both or neither. */
static void enqueue(const char *line, size_t length) {
    char text[GAP_BYTES + BPSR_SPOOL_LINE_BYTES];
    unsigned long long gap = atomic_exchange(&dropped, 0);
    size_t used = 0;
    if (gap > 0)
        used = (size_t)snprintf(
            text, GAP_BYTES,
            "bpsr: warning: dropped %llu log line%s here, as standard error didn't keep up\n", gap,
            gap == 1 ? "" : "s");
    memcpy(text + used, line, length);
    if (used + length > 0 && !put(text, used + length))
        atomic_fetch_add(&dropped, gap + (length > 0));
}

/* ---- The writer ---- */

/* On an error the text is lost, since there is nowhere else to report it. */
static void write_fully(const char *text, size_t length) {
    while (length > 0) {
        ssize_t count = write(STDERR_FILENO, text, length);
        if (count > 0) {
            text += count;
            length -= (size_t)count;
        } else if (count < 0 && errno == EAGAIN) {
            poll(&(struct pollfd){.fd = STDERR_FILENO, .events = POLLOUT}, 1, -1);
        } else if (count == 0 || errno != EINTR) {
            return;
        }
    }
}

/* As many lines as a pipe takes in one piece, since other processes may share it. */
static void write_batch(uint32_t front) {
    char batch[PIPE_BUF];
    uint32_t length = 0;
    while (length + BPSR_SPOOL_LINE_BYTES <= sizeof batch && atomic_load(at(front + length)) != 0) {
        do {
            batch[length] = atomic_load_explicit(at(front + length), memory_order_relaxed);
            atomic_store_explicit(at(front + length), 0, memory_order_relaxed);
        } while (batch[length++] != '\n');
    }
    write_fully(batch, length);
    /* No line may come to tell of a gap. A flush that wakes below must find the notice queued. */
    if (front + length == atomic_load(&reserved))
        enqueue("", 0);
    atomic_store(&written, front + length);
    wake_all(&written);
}

/* Whoever queues a line holds the spool. So with no holder, an empty queue stays empty until
 * somebody has seen that there is no writer. */
static bool retire(void) {
    uint32_t unheld = HAS_WRITER, none = 0;
    if (!atomic_compare_exchange_strong(&state, &unheld, 0))
        return false;
    if (atomic_load(&written) == atomic_load(&reserved))
        return true;
    /* A holder came and went since the last look. A present one starts a writer of its own. */
    return !atomic_compare_exchange_strong(&state, &none, HAS_WRITER);
}

static void *run_writer(void *unused) {
    pthread_setname_np(pthread_self(), "bpsr-log");
    for (;;) {
        /* Set before looking, so that whatever comes after the look clears it. */
        atomic_store(&writer_sleeps, true);
        uint32_t front = atomic_load(&written);
        if (atomic_load(at(front)) != 0) {
            atomic_store(&writer_sleeps, false);
            write_batch(front);
        } else if (atomic_load(&dropped) > 0 && front == atomic_load(&reserved)) {
            enqueue("", 0);
        } else if (retire()) {
            return unused;
        } else {
            sleep_while(&writer_sleeps, true, NULL);
        }
    }
}

/* ---- Waiting for it ---- */

static bool is_unwritten(uint32_t end, uint32_t front) {
    return end - front - 1 < BPSR_SPOOL_BYTES;
}

static bool wait_for_queued(const struct timespec *deadline) {
    uint32_t end = atomic_load(&reserved);
    for (uint32_t front; is_unwritten(end, front = atomic_load(&written));) {
        if (!sleep_while(&written, front, deadline)) {
            atomic_store(&overdue, end);
            return false;
        }
    }
    atomic_store(&overdue, end);
    return true;
}

__attribute__((destructor)) void bpsr_spool_flush(void) {
    uint32_t front = atomic_load(&written);
    if (never_waits || front == atomic_load(&reserved) ||
        is_unwritten(atomic_load(&overdue), front))
        return;
    int error = errno;
    struct timespec deadline;
    clock_gettime(CLOCK_MONOTONIC, &deadline);
    deadline.tv_sec += FLUSH_SECONDS;
    if (wait_for_queued(&deadline))
        wait_for_queued(&deadline); /* For the notice of a gap at the end. */
    errno = error;
}

/* ---- Its life ---- */

/* The queued lines are the parent's to write, and none of its threads is here. */
static void in_forked_child(void) {
    for (uint32_t position = written; position != reserved; position++)
        atomic_store_explicit(at(position), 0, memory_order_relaxed);
    written = overdue = reserved;
    dropped = 0;
    state = writer_sleeps = 0;
}

static void watch_forks(void) {
    pthread_atfork(bpsr_spool_flush, NULL, in_forked_child);
}

int bpsr_spool_hold(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    atomic_fetch_add(&state, HOLDER);
    if (atomic_fetch_or(&state, HAS_WRITER) & HAS_WRITER)
        return 0;
    pthread_t thread;
    int error = bpsr_thread_start(&thread, run_writer, NULL);
    if (error == 0)
        pthread_detach(thread);
    else
        atomic_fetch_sub(&state, HOLDER + HAS_WRITER);
    return error;
}

void bpsr_spool_release(void) {
    bpsr_spool_flush();
    atomic_fetch_sub(&state, HOLDER);
    wake_writer();
}

void bpsr_spool_never_wait(void) {
    never_waits = true;
}

void bpsr_spool_write(const char *line, size_t length) {
    /* A process that can have no more threads must still be able to say so. */
    if (!never_waits && bpsr_spool_hold() != 0) {
        write_fully(line, length);
        return;
    }
    enqueue(line, length);
    wake_writer();
    if (!never_waits)
        bpsr_spool_release();
}
