#include "reactor/mailbox.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "reactor/reactor.h"

enum {
    RING_SLOTS = 512
};

/* The sender's half and the receiver's sit on separate cache lines. */
struct bpsr_ring {
    _Alignas(64) _Atomic uint32_t sent;
    struct bpsr_mail *held_first, *held_last; /* What didn't fit; only the sender sees it. */
    _Alignas(64) _Atomic uint32_t taken;
    _Alignas(64) struct bpsr_mail *slots[RING_SLOTS];
};

bool bpsr_inbox_push(struct bpsr_inbox *inbox, struct bpsr_mail *mail) {
    struct bpsr_mail *newest = atomic_load_explicit(&inbox->newest, memory_order_relaxed);
    do
        mail->next = newest;
    while (!atomic_compare_exchange_weak(&inbox->newest, &newest, mail));
    return newest == NULL;
}

struct bpsr_mail *bpsr_inbox_take(struct bpsr_inbox *inbox) {
    if (atomic_load(&inbox->newest) == NULL)
        return NULL;
    struct bpsr_mail *oldest = NULL;
    for (struct bpsr_mail *mail = atomic_exchange(&inbox->newest, NULL), *next; mail != NULL;
         mail = next) {
        next = mail->next;
        mail->next = oldest;
        oldest = mail;
    }
    return oldest;
}

int bpsr_mailbox_open(struct bpsr_mailbox *mailbox, uint32_t core_count) {
    mailbox->doorbell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (mailbox->doorbell < 0)
        return errno;
    size_t bytes = core_count * sizeof(struct bpsr_ring);
    mailbox->rings = aligned_alloc(_Alignof(struct bpsr_ring), bytes);
    if (mailbox->rings == NULL)
        return ENOMEM;
    memset(mailbox->rings, 0, bytes);
    return 0;
}

void bpsr_mailbox_close(struct bpsr_mailbox *mailbox) {
    if (mailbox->doorbell >= 0)
        close(mailbox->doorbell);
    free(mailbox->rings);
}

/* No wake-up is lost because both sides use sequentially consistent operations: a sender publishes
 * and then reads dozing here, while bpsr_mailbox_doze sets dozing and then looks for mail. */
static void nudge(struct bpsr_mailbox *mailbox) {
    if (atomic_load(&mailbox->dozing) && atomic_exchange(&mailbox->dozing, false))
        eventfd_write(mailbox->doorbell, 1);
}

/* Moves held mail into the ring. True if it all fitted. */
static bool publish(struct bpsr_ring *ring) {
    uint32_t sent = atomic_load_explicit(&ring->sent, memory_order_relaxed);
    uint32_t taken = atomic_load_explicit(&ring->taken, memory_order_acquire);
    for (; ring->held_first != NULL && sent - taken < RING_SLOTS; sent++) {
        ring->slots[sent % RING_SLOTS] = ring->held_first;
        ring->held_first = ring->held_first->next;
    }
    atomic_store(&ring->sent, sent);
    return ring->held_first == NULL;
}

void bpsr_mail_send(struct bpsr_core *from, struct bpsr_core *to, struct bpsr_mail *mail,
                    void (*deliver)(struct bpsr_mail *mail)) {
    BPSR_ASSERT(bpsr_core_is_current(from));
    struct bpsr_ring *ring = &to->mailbox.rings[from->index];
    *mail = (struct bpsr_mail){.deliver = deliver};
    if (ring->held_first == NULL)
        ring->held_first = mail;
    else
        ring->held_last->next = mail;
    ring->held_last = mail;
    from->mailbox.unannounced |= (uint64_t)1 << to->index;
}

void bpsr_mail_post(struct bpsr_core *to, struct bpsr_mail *mail,
                    void (*deliver)(struct bpsr_mail *mail)) {
    mail->deliver = deliver;
    bpsr_inbox_push(&to->mailbox.inbox, mail);
    nudge(&to->mailbox);
}

bool bpsr_mailbox_flush(struct bpsr_core *core) {
    for (uint64_t peers = core->mailbox.unannounced; peers != 0; peers &= peers - 1) {
        int index = __builtin_ctzll(peers);
        struct bpsr_mailbox *peer = &core->reactor->cores[index].mailbox;
        if (publish(&peer->rings[core->index]))
            core->mailbox.unannounced &= ~((uint64_t)1 << index);
        nudge(peer);
    }
    return core->mailbox.unannounced == 0;
}

bool bpsr_mailbox_deliver(struct bpsr_core *core) {
    bool had_mail = false;
    for (struct bpsr_mail *mail = bpsr_inbox_take(&core->mailbox.inbox), *next; mail != NULL;
         mail = next) {
        next = mail->next;
        mail->deliver(mail);
        had_mail = true;
    }
    /* What a core has just mailed to itself needn't wait for the next turn. */
    if (core->mailbox.unannounced & (uint64_t)1 << core->index)
        publish(&core->mailbox.rings[core->index]);
    for (uint32_t sender = 0; sender < core->reactor->core_count; sender++) {
        struct bpsr_ring *ring = &core->mailbox.rings[sender];
        uint32_t taken = atomic_load_explicit(&ring->taken, memory_order_relaxed);
        uint32_t sent = atomic_load_explicit(&ring->sent, memory_order_acquire);
        if (taken == sent)
            continue;
        if (sender != core->index)
            core->counters.mail_from_other_cores += sent - taken;
        for (; taken != sent; taken++)
            ring->slots[taken % RING_SLOTS]->deliver(ring->slots[taken % RING_SLOTS]);
        atomic_store_explicit(&ring->taken, taken, memory_order_release);
        had_mail = true;
    }
    return had_mail;
}

bool bpsr_mailbox_doze(struct bpsr_core *core) {
    struct bpsr_mailbox *mailbox = &core->mailbox;
    atomic_store(&mailbox->dozing, true); /* Partner: nudge. */
    for (uint32_t sender = 0; sender < core->reactor->core_count; sender++) {
        struct bpsr_ring *ring = &mailbox->rings[sender];
        if (atomic_load(&ring->sent) != atomic_load_explicit(&ring->taken, memory_order_relaxed))
            return false;
    }
    return atomic_load(&mailbox->inbox.newest) == NULL;
}

void bpsr_mailbox_wake(struct bpsr_core *core) {
    atomic_store_explicit(&core->mailbox.dozing, false, memory_order_relaxed);
}
