#include "net/sharing.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "reactor/descriptors.h"
#include "reactor/socket.h"

enum {
    SMALLEST_SHARED_BYTES = 8192, /* Less crosses the socket for less than a RELEASE costs. */
    BLOCK_SHIFT = 16,
};

/* It outlives its link for as long as a loan points into the peer's arena. */
struct bpsr_sharing {
    struct bpsr_filter filter;
    struct bpsr_link *link; /* NULL once that has closed. */
    uint32_t references;
    int *board;
    bool gives_board;

    const uint8_t *theirs;
    struct bpsr_attachment incoming;

    enum {
        ARENA_UNAVAILABLE,
        ARENA_DUE, /* Its descriptor goes with the next send. */
        ARENA_SENDING,
        ARENA_SENT,
        ARENA_DEFERRED, /* The kernel had too many descriptors in flight. */
        ARENA_MAPPED,
    } ours;
    struct bpsr_attachment outgoing;
    void *owners[BPSR_ARENA_BLOCKS]; /* Of the blocks that the peer is reading. */
};

static struct bpsr_sharing *sharing_of(const void *filter) {
    return BPSR_CONTAINER(filter, struct bpsr_sharing, filter);
}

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

/* ---- Passing the arenas ---- */

static void gather(void *filter, struct bpsr_gathering *gathering) {
    struct bpsr_sharing *sharing = sharing_of(filter);
    sharing->filter.stream.handler->gather(sharing->link, gathering);
    if (sharing->ours != ARENA_DUE || gathering->message->msg_iovlen == 0)
        return;
    int fds[] = {sharing->link->core->arena.fd, sharing->gives_board ? *sharing->board : -1};
    bpsr_attachment_give(&sharing->outgoing, gathering->message, fds, 1 + (fds[1] >= 0));
    sharing->ours = ARENA_SENDING;
}

static void sent(void *filter, size_t bytes) {
    struct bpsr_sharing *sharing = sharing_of(filter);
    if (sharing->ours == ARENA_SENDING)
        sharing->ours = bytes > 0 ? ARENA_SENT : ARENA_DEFERRED;
    sharing->filter.stream.handler->sent(sharing->link, bytes);
}

static void room(void *filter, struct msghdr *message) {
    struct bpsr_sharing *sharing = sharing_of(filter);
    sharing->filter.stream.handler->room(sharing->link, message);
    if (sharing->theirs == NULL)
        bpsr_attachment_expect(&sharing->incoming, message);
}

static void map_theirs(struct bpsr_sharing *sharing, int fd) {
    int error = fd < 0 ? -fd : bpsr_arena_map(fd, &sharing->theirs);
    if (error == 0)
        send_header(sharing->link, BPSR_FRAME_MAPPED, 0);
    else
        say_unavailable(sharing, error);
}

static void take_board(const struct bpsr_sharing *sharing, int fd) {
    if (sharing->board != NULL && !sharing->gives_board && *sharing->board < 0)
        *sharing->board = bpsr_descriptor_own(fd);
    else
        close(fd);
}

static void filled(void *filter, struct msghdr *message, size_t bytes) {
    struct bpsr_sharing *sharing = sharing_of(filter);
    int fds[BPSR_MOST_ATTACHED], count = bpsr_attachment_take(message, fds);
    if (count != 0)
        map_theirs(sharing, count > 0 ? fds[0] : count);
    if (count > 1)
        take_board(sharing, fds[1]);
    sharing->filter.stream.handler->filled(sharing->link, message, bytes);
}

/* ---- Our blocks ---- */

static bool divert(struct bpsr_stream *stream, struct bpsr_frame *frame, const void *body,
                   void *owner) {
    struct bpsr_sharing *sharing = sharing_of(stream);
    struct bpsr_core *core = sharing->link->core;
    uint32_t bytes = frame->length;
    if (sharing->ours == ARENA_DEFERRED)
        sharing->ours = ARENA_DUE;
    if (!bpsr_link_is_sharing(sharing->link, bytes))
        return false;
    int block = bpsr_arena_retain(&core->arena, body);
    /* A link has one loan of a block, though a relay's may carry one answer for several ranks. */
    if (block != BPSR_NO_BLOCK && sharing->owners[block] != NULL) {
        bpsr_arena_release(&core->arena, block);
        return false;
    }
    if (block == BPSR_NO_BLOCK) {
        if ((block = bpsr_arena_take(&core->arena)) == BPSR_NO_BLOCK)
            return false;
        memcpy(core->arena.memory + bpsr_block_offset(block), body, bytes);
    }
    BPSR_ASSERT(owner != NULL && sharing->owners[block] == NULL);
    sharing->owners[block] = owner;
    core->counters.shared_bytes += bytes;
    frame->kind |= (uint32_t)(block + 1) << BLOCK_SHIFT;
    return true;
}

bool bpsr_link_is_sharing(const struct bpsr_link *link, uint32_t bytes) {
    return link->stream != NULL && link->stream->type->divert == divert &&
           sharing_of(link->stream)->ours == ARENA_MAPPED && bytes >= SMALLEST_SHARED_BYTES &&
           bytes <= BPSR_BLOCK_BYTES;
}

static void return_owner(struct bpsr_sharing *sharing, uint32_t block) {
    void *owner = sharing->owners[block];
    sharing->owners[block] = NULL;
    sharing->link->handler->returned(sharing->link, owner);
}

/* For MAPPED and RELEASE. False if the frame is out of turn. */
static bool act_on(struct bpsr_sharing *sharing, const struct bpsr_frame *frame) {
    if (frame->length != 0)
        return false;
    if (frame->kind == BPSR_FRAME_MAPPED) {
        /* The send's own completion may come after the reply to it. */
        if (sharing->ours != ARENA_SENT && sharing->ours != ARENA_SENDING)
            return false;
        sharing->ours = ARENA_MAPPED;
        return true;
    }
    if (frame->index >= BPSR_ARENA_BLOCKS || sharing->owners[frame->index] == NULL)
        return false;
    bpsr_arena_release(&sharing->link->core->arena, (int)frame->index);
    return_owner(sharing, frame->index);
    return true;
}

/* ---- The peer's blocks ---- */

/* False if the frame names no block that it could. */
static bool borrow(struct bpsr_sharing *sharing, struct bpsr_frame *frame) {
    uint32_t block = (frame->kind >> BLOCK_SHIFT) - 1;
    if (sharing->theirs == NULL || block >= BPSR_ARENA_BLOCKS || frame->length == 0 ||
        frame->length > BPSR_BLOCK_BYTES)
        return false;
    sharing->references++;
    frame->kind &= (1 << BLOCK_SHIFT) - 1;
    sharing->link->handler->borrowed(
        sharing->link, frame,
        &(struct bpsr_loan){sharing->theirs + bpsr_block_offset((int)block), sharing, block});
    return true;
}

static bool intercept(struct bpsr_stream *stream, struct bpsr_frame *frame) {
    struct bpsr_sharing *sharing = sharing_of(stream);
    bool is_shared = frame->kind >> BLOCK_SHIFT != 0;
    if (!is_shared && frame->kind != BPSR_FRAME_MAPPED && frame->kind != BPSR_FRAME_RELEASE)
        return false;
    if (!(is_shared ? borrow(sharing, frame) : act_on(sharing, frame)))
        bpsr_link_reject(sharing->link, frame);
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

/* ---- Its life ---- */

/* The blocks themselves are never used again. A peer that was only stopped may yet read them, and
 * would sum whatever it found. */
static void closed(void *filter) {
    struct bpsr_sharing *sharing = sharing_of(filter);
    struct bpsr_stream stream = sharing->filter.stream;
    for (uint32_t block = 0; block < BPSR_ARENA_BLOCKS; block++) {
        if (sharing->owners[block] != NULL)
            return_owner(sharing, block);
    }
    sharing->link = NULL;
    release(sharing);
    stream.handler->closed(stream.user);
}

void bpsr_sharing_start(struct bpsr_link *link, const struct bpsr_connection *connection) {
    static const struct bpsr_stream_type type = {.flush = bpsr_filter_flush,
                                                 .end = bpsr_filter_end,
                                                 .close = bpsr_filter_close,
                                                 .explain_silence = bpsr_filter_explain_silence,
                                                 .divert = divert,
                                                 .intercept = intercept};
    static const struct bpsr_stream_handler handler = {.gather = gather,
                                                       .sent = sent,
                                                       .room = room,
                                                       .filled = filled,
                                                       .failed = bpsr_filter_failed,
                                                       .closed = closed};
    struct bpsr_sharing *sharing = calloc(1, sizeof *sharing);
    if (sharing == NULL)
        return;
    sharing->link = link;
    sharing->references = 1;
    sharing->board = connection->board;
    sharing->gives_board = connection->credentials == NULL && connection->board != NULL;
    bpsr_filter_insert(&sharing->filter, &link->stream, &type, &handler);
    int error = bpsr_arena_open(&link->core->arena);
    if (error != 0) {
        say_unavailable(sharing, error);
        return;
    }
    sharing->ours = ARENA_DUE;
    send_header(link, BPSR_FRAME_PING, 0);
}
