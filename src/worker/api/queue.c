#include "worker/api/queue.h"

#include <errno.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/util.h"
#include "worker/api/op.h"
#include "worker/session/process.h"

struct bpsr_queue {
    struct bpsr_inbox arrivals;
    _Atomic(struct bpsr_mail *) leftovers; /* What a reaper had no room for, oldest first. */
    _Atomic uint32_t references;           /* The owner's, and one for each expected operation. */
    int fd;
    uint32_t generation;
};

static struct bpsr_mail *take_all(bpsr_queue *queue) {
    struct bpsr_mail *first = atomic_exchange(&queue->leftovers, NULL);
    return first != NULL ? first : bpsr_inbox_take(&queue->arrivals);
}

static void release(bpsr_queue *queue) {
    if (atomic_fetch_sub(&queue->references, 1) > 1)
        return;
    for (struct bpsr_mail *mail; (mail = take_all(queue)) != NULL;) {
        while (mail != NULL) {
            struct bpsr_op *op = BPSR_CONTAINER(mail, struct bpsr_op, mail);
            mail = mail->next;
            bpsr_op_release(op);
        }
    }
    close(queue->fd);
    free(queue);
}

void bpsr_queue_expect(bpsr_queue *queue) {
    atomic_fetch_add(&queue->references, 1);
}

void bpsr_queue_deliver(bpsr_queue *queue, struct bpsr_op *op) {
    if (bpsr_inbox_push(&queue->arrivals, &op->mail))
        eventfd_write(queue->fd, 1);
    release(queue);
}

static void put_back(bpsr_queue *queue, struct bpsr_mail *rest) {
    struct bpsr_mail *none = NULL;
    if (!atomic_compare_exchange_strong(&queue->leftovers, &none, rest)) {
        for (struct bpsr_mail *next; rest != NULL; rest = next) {
            next = rest->next;
            bpsr_inbox_push(&queue->arrivals, rest);
        }
    }
}

/* The descriptor is cleared before looking, and set again unless the queue was seen empty. */
static int reap_ready(bpsr_queue *queue, bpsr_op **ops, int capacity) {
    eventfd_t signals;
    eventfd_read(queue->fd, &signals);
    int count = 0;
    struct bpsr_mail *mail = NULL;
    while ((mail != NULL || (mail = take_all(queue)) != NULL) && count < capacity) {
        ops[count++] = BPSR_CONTAINER(mail, struct bpsr_op, mail);
        mail = mail->next;
    }
    if (mail != NULL) {
        put_back(queue, mail);
        eventfd_write(queue->fd, 1);
    }
    return count;
}

int bpsr_queue_reap(bpsr_queue *queue, bpsr_op **ops, int capacity, int timeout_ms) {
    if (queue == NULL || ops == NULL || capacity < 1)
        return bpsr_fail(bpsr_thread_fault(), BPSR_ERR_ARGUMENT,
                         "bpsr_queue_reap needs a queue, and room for at least one operation");
    if (queue->generation != bpsr_process_generation())
        return bpsr_fail(bpsr_thread_fault(), BPSR_ERR_ARGUMENT,
                         "the queue belongs to the process that this one was forked from");
    int64_t deadline_ns = bpsr_deadline_ns(timeout_ms);
    for (;;) {
        int count = reap_ready(queue, ops, capacity);
        int64_t left_ns = deadline_ns - bpsr_clock_ns();
        if (count > 0 || left_ns <= 0)
            return count;
        struct timespec left = {left_ns / BPSR_SECOND, left_ns % BPSR_SECOND};
        ppoll(&(struct pollfd){.fd = queue->fd, .events = POLLIN}, 1, timeout_ms < 0 ? NULL : &left,
              NULL);
    }
}

int bpsr_queue_create(bpsr_queue **queue) {
    if (queue == NULL)
        return bpsr_fail(bpsr_thread_fault(), BPSR_ERR_ARGUMENT,
                         "bpsr_queue_create was given NULL");
    *queue = malloc(sizeof **queue);
    int fd = *queue != NULL ? eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK) : -1;
    if (fd >= 0) {
        **queue =
            (struct bpsr_queue){.references = 1, .fd = fd, .generation = bpsr_process_generation()};
        return 0;
    }
    bpsr_fail(bpsr_thread_fault(), BPSR_ERR_RESOURCE, "can't make a completion queue: %s",
              bpsr_errno_text(errno));
    free(*queue);
    *queue = NULL;
    return BPSR_ERR_RESOURCE;
}

int bpsr_queue_fd(const bpsr_queue *queue) {
    return queue != NULL ? queue->fd
                         : bpsr_fail(bpsr_thread_fault(), BPSR_ERR_ARGUMENT, "the queue is NULL");
}

void bpsr_queue_destroy(bpsr_queue *queue) {
    if (queue != NULL)
        release(queue);
}
