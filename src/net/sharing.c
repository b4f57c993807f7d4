#include "net/sharing.h"

#include <errno.h>
#include <stdlib.h>

enum {
    SMALLEST_SHARED_BYTES = 8192 /* Less crosses the socket for less than a RELEASE costs. */
};

static void say_unavailable(const struct bpsr_sharing *sharing, int error) {
    struct bpsr_reactor *reactor = sharing->link->core->reactor;
    if (!atomic_exchange(&reactor->said_no_sharing, true))
        bpsr_log(&reactor->log, BPSR_LOG_WARNING,
                 "shared memory is unavailable (%s), so this machine's tensors cross sockets, "
                 "which is slower; allow memfd_create and raise ulimit -f, -n and -v, or set "
                 "BPSR_SHM=0",
                 bpsr_errno_text(error));
}

static void send_header(struct bpsr_link *link, enum bpsr_frame_kind kind, uint32_t index) {
    bpsr_link_send(link, &(struct bpsr_frame){.kind = kind, .index = index}, NULL);
}

void bpsr_sharing_start(struct bpsr_link *link) {
    struct bpsr_sharing *sharing = link->sharing = calloc(1, sizeof *sharing);
    if (sharing == NULL)
        return;
    sharing->link = link;

    sharing->references = 1;
    int error = bpsr_arena_open(&link->core->arena);
    if (error != 0) {
        say_unavailable(sharing, error);
        return;
    }
    sharing->ours = BPSR_ARENA_DUE;
    send_header(link, BPSR_FRAME_PING, 0);
}

bool bpsr_link_is_sharing(const struct bpsr_link *link, uint32_t bytes) {
    return link->sharing != NULL && link->sharing->ours == BPSR_ARENA_MAPPED &&
           bytes >= SMALLEST_SHARED_BYTES && bytes <= BPSR_BLOCK_BYTES;
}

/* ---- Passing the arenas ---- */

void bpsr_sharing_before_send(struct bpsr_sharing *sharing, struct msghdr *message) {
    if (sharing->ours == BPSR_ARENA_DUE)
        bpsr_attachment_give(&sharing->outgoing, message, sharing->link->core->arena.fd);
}

bool bpsr_sharing_after_send(struct bpsr_sharing *sharing, int result) {
    if (sharing->ours != BPSR_ARENA_DUE || sharing->link->send.message.msg_control == NULL)
        return true;
    if (result > 0)
        sharing->ours = BPSR_ARENA_SENT;
    else if (result == -ETOOMANYREFS)
        sharing->ours = BPSR_ARENA_DEFERRED;
    return result != -ETOOMANYREFS;
}

void bpsr_sharing_before_receive(struct bpsr_sharing *sharing, struct msghdr *message) {
    if (sharing->theirs == NULL)
        bpsr_attachment_expect(&sharing->incoming, message);
}

void bpsr_sharing_after_receive(struct bpsr_sharing *sharing, struct msghdr *message) {
    int fd = bpsr_attachment_take(message);
    if (fd == -ENOENT)
        return;
    int error = fd < 0 ? -fd : bpsr_arena_map(fd, &sharing->theirs);
    if (error == 0)
        send_header(sharing->link, BPSR_FRAME_MAPPED, 0);
    else
        say_unavailable(sharing, error);
}

/* ---- Our blocks ---- */

int bpsr_sharing_lend(struct bpsr_sharing *sharing, const void *body, uint32_t bytes, void *owner) {
    struct bpsr_core *core = sharing->link->core;
    if (sharing->ours == BPSR_ARENA_DEFERRED)
        sharing->ours = BPSR_ARENA_DUE;
    if (!bpsr_link_is_sharing(sharing->link, bytes))
        return BPSR_NO_BLOCK;
    int block = bpsr_arena_retain(&core->arena, body);
    if (block == BPSR_NO_BLOCK) {
        if ((block = bpsr_arena_take(&core->arena)) == BPSR_NO_BLOCK)
            return BPSR_NO_BLOCK;
        memcpy(core->arena.memory + bpsr_block_offset(block), body, bytes);
    }
    BPSR_ASSERT(owner != NULL && sharing->owners[block] == NULL);
    sharing->owners[block] = owner;
    core->counters.shared_bytes += bytes;
    return block;
}

static void return_owner(struct bpsr_sharing *sharing, uint32_t block) {
    void *owner = sharing->owners[block];
    sharing->owners[block] = NULL;
    sharing->link->handler->returned(sharing->link, owner);
}

bool bpsr_sharing_act_on(struct bpsr_sharing *sharing, const struct bpsr_frame *frame) {
    if (frame->kind == BPSR_FRAME_MAPPED) {
        /* The send's own completion may come after the reply to it. */
        if (sharing->ours != BPSR_ARENA_SENT && sharing->ours != BPSR_ARENA_DUE)
            return false;
        sharing->ours = BPSR_ARENA_MAPPED;
        return true;
    }
    if (frame->index >= BPSR_ARENA_BLOCKS || sharing->owners[frame->index] == NULL)
        return false;
    bpsr_arena_release(&sharing->link->core->arena, (int)frame->index);
    return_owner(sharing, frame->index);
    return true;
}

/* ---- The peer's blocks ---- */

bool bpsr_sharing_borrow(struct bpsr_sharing *sharing, uint32_t block, uint32_t bytes,
                         struct bpsr_loan *loan) {
    if (sharing->theirs == NULL || block >= BPSR_ARENA_BLOCKS || bytes == 0 ||
        bytes > BPSR_BLOCK_BYTES)
        return false;
    sharing->references++;
    *loan = (struct bpsr_loan){sharing->theirs + bpsr_block_offset((int)block), sharing, block};
    return true;
}

static void release(struct bpsr_sharing *sharing) {
    if (--sharing->references > 0)
        return;
    if (sharing->theirs != NULL)
        bpsr_arena_unmap(sharing->theirs);
    free(sharing);
}

void bpsr_loan_return(const struct bpsr_loan *loan) {
    if (loan->sharing->link != NULL)
        send_header(loan->sharing->link, BPSR_FRAME_RELEASE, loan->block);
    release(loan->sharing);
}

/* The blocks themselves are never used again. A peer that was only stopped may yet read them, and
 * would sum whatever it found. */
void bpsr_sharing_end(struct bpsr_sharing *sharing) {
    for (uint32_t block = 0; block < BPSR_ARENA_BLOCKS; block++) {
        if (sharing->owners[block] != NULL)
            return_owner(sharing, block);
    }
    sharing->link->sharing = NULL;
    sharing->link = NULL;
    release(sharing);
}
