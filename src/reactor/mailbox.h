/* Messages between cores. Each ordered pair of cores has a single-producer ring, and each core an
 * inbox for other threads. Sending never fails or blocks, and one sender's mail stays in order. */
#ifndef BPSR_REACTOR_MAILBOX_H
#define BPSR_REACTOR_MAILBOX_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

struct bpsr_core;

/* Embedded in what it carries, which belongs to the receiver from the moment that it is sent. */
struct bpsr_mail {
    struct bpsr_mail *next;
    void (*deliver)(struct bpsr_mail *mail);
};

/* On from's thread. to may be from; deliver never runs inside this call. */
void bpsr_mail_send(struct bpsr_core *from, struct bpsr_core *to, struct bpsr_mail *mail,
                    void (*deliver)(struct bpsr_mail *mail));

/* On any thread. */
void bpsr_mail_post(struct bpsr_core *to, struct bpsr_mail *mail,
                    void (*deliver)(struct bpsr_mail *mail));

/* A lock-free stack that any thread may push to, or empty. Zeroed, it is empty. */
struct bpsr_inbox {
    _Atomic(struct bpsr_mail *) newest;
};

/* True if the inbox was empty. */
bool bpsr_inbox_push(struct bpsr_inbox *inbox, struct bpsr_mail *mail);

/* Everything, as a chain with the oldest first. */
struct bpsr_mail *bpsr_inbox_take(struct bpsr_inbox *inbox);

/* ---- For the loop ---- */

struct bpsr_mailbox {
    _Alignas(64) struct bpsr_inbox inbox;
    atomic_bool dozing;
    int doorbell;                      /* An eventfd. */
    struct bpsr_ring *rings;           /* Into this core, one from each. */
    _Alignas(64) uint64_t unannounced; /* A bit for each core sent to since the last flush. */
};

/* Returns 0 or an errno value. Closing is safe either way. */
int bpsr_mailbox_open(struct bpsr_mailbox *mailbox, uint32_t core_count);
void bpsr_mailbox_close(struct bpsr_mailbox *mailbox);

bool bpsr_mailbox_deliver(struct bpsr_core *core); /* True if there was any. */

/* Wakes the sleepers that core has sent to. False while a full ring holds mail back. */
bool bpsr_mailbox_flush(struct bpsr_core *core);

/* Brackets a blocking wait. False if mail has come, so that the core must not block. */
bool bpsr_mailbox_doze(struct bpsr_core *core);
void bpsr_mailbox_wake(struct bpsr_core *core);

#endif
