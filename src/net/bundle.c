#include "net/bundle.h"

#include <math.h>
#include <stdlib.h>

#include "net/socket_stream.h"
#include "reactor/socket.h"

enum {
    /* A chunk is about a millisecond's worth. Shorter ones cost calls, and longer ones come to a
     * slow strand in bursts that its window holds back. */
    CHUNKS_PER_PULSE = 512,
    SHORTEST_CHUNK_BYTES = 8 * 1024,
    LONGEST_CHUNK_BYTES = 256 * 1024,
};

/* On a longer path, a strand is busy for a round trip however little it carries. */
#define SHORT_PATH_NS BPSR_MILLISECOND
#define TELLING_BUSY_NS (20 * BPSR_MILLISECOND)
/* Of a slowness, for each pulse that doesn't confirm it. Every new trial may stall the link. */
#define FORGETTING 0.95

/* As it lies on the wire. One of no bytes is the greeting, with which an added strand begins. */
struct header {
    uint32_t number, bytes;
};

struct strand {
    struct bpsr_list in_bundle;
    struct bpsr_bundle *bundle;
    bool is_greeted, has_ended;

    struct bpsr_socket_account account; /* At the last pulse. */
    double rate;                        /* In that pulse, while it was busy. */
    bool was_busy;
    double slowness; /* Against the fastest; at least 1. */

    struct header out;
    size_t unsent_bytes; /* Of that header and its chunk. */

    struct header in, arriving;
    size_t header_bytes;    /* Of the second that have come. */
    uint32_t missing_bytes; /* Of the first one's chunk. */

    struct bpsr_socket_stream socket;
};

struct bpsr_bundle {
    struct bpsr_stream stream;
    struct bpsr_core *core;
    enum {
        OPEN,
        ENDING,
        ENDED,
        CLOSING,
    } state;
    struct bpsr_list strands;
    uint32_t width;

    struct bpsr_task deal;
    struct strand *sender; /* It has the chunk that is on its way into the kernel. */
    uint32_t chunks_sent;
    int64_t pulse_bytes, last_pulse_bytes;
    struct msghdr gathered;
    struct iovec gathered_vectors[BPSR_SEND_VECTORS];

    uint32_t chunks_received;
    /* The user's room goes to no other until this has its chunk, whatever their headers claim. */
    const struct strand *receiver;
    size_t room_bytes;
    struct msghdr room;
    struct iovec room_vectors[BPSR_RECEIVE_VECTORS];
};

#define EACH_STRAND(each, bundle)                                                                  \
    BPSR_LIST_EACH_OF (struct strand, in_bundle, each, &(bundle)->strands)

static struct bpsr_bundle *bundle_of(const struct bpsr_stream *stream) {
    return BPSR_CONTAINER(stream, struct bpsr_bundle, stream);
}

static void stir(struct strand *strand) {
    strand->socket.stream.type->flush(&strand->socket.stream);
}

/* Appends at most so many bytes, from skip on, and tells how many. */
static size_t append(struct msghdr *to, const struct msghdr *from, size_t skip, size_t most) {
    size_t added = 0;
    for (size_t i = 0; i < from->msg_iovlen && added < most; i++) {
        struct iovec vector = from->msg_iov[i];
        size_t skipped = bpsr_min((int64_t)skip, (int64_t)vector.iov_len);
        size_t bytes = bpsr_min((int64_t)(vector.iov_len - skipped), (int64_t)(most - added));
        if (bytes > 0)
            to->msg_iov[to->msg_iovlen++] =
                (struct iovec){(uint8_t *)vector.iov_base + skipped, bytes};
        skip -= skipped;
        added += bytes;
    }
    return added;
}

/* ---- Sending ---- */

static struct strand *soonest_done(const struct bpsr_bundle *bundle, int64_t chunk_bytes) {
    struct strand *best = NULL;
    double least = INFINITY;
    EACH_STRAND (strand, bundle) {
        if (!strand->is_greeted || strand->unsent_bytes > 0 || least <= (double)chunk_bytes)
            continue;
        int64_t bytes = chunk_bytes + bpsr_socket_queued_bytes(strand->socket.send.fd);
        if ((double)bytes * strand->slowness < least) {
            best = strand;
            least = (double)bytes * strand->slowness;
        }
    }
    return best;
}

static void compare_strands(struct bpsr_bundle *bundle) {
    double fastest = 0;
    EACH_STRAND (strand, bundle) {
        struct bpsr_socket_account now = bpsr_socket_account(strand->socket.send.fd);
        int64_t busy_ns = now.busy_ns - strand->account.busy_ns;
        strand->was_busy = busy_ns >= TELLING_BUSY_NS && now.round_trip_ns < SHORT_PATH_NS;
        strand->rate = (double)(now.acknowledged_bytes - strand->account.acknowledged_bytes + 1) /
                       (double)bpsr_max(busy_ns, TELLING_BUSY_NS / 4);
        strand->account = now;
        fastest = fmax(fastest, strand->rate);
    }
    EACH_STRAND (strand, bundle) {
        strand->slowness =
            strand->was_busy ? fastest / strand->rate : fmax(strand->slowness * FORGETTING, 1);
        /* Queues even out a smaller difference, which may be noise. */
        if (strand->slowness < 2)
            strand->slowness = 1;
    }
}

static void deal(struct bpsr_task *task) {
    struct bpsr_bundle *bundle = BPSR_CONTAINER(task, struct bpsr_bundle, deal);
    struct msghdr *gathered = &bundle->gathered;
    if (bundle->sender != NULL || bundle->state >= ENDED)
        return;
    *gathered = (struct msghdr){.msg_iov = bundle->gathered_vectors};
    bundle->stream.handler->gather(
        bundle->stream.user,
        &(struct bpsr_gathering){.message = gathered, .enough_bytes = SIZE_MAX});
    gathered->msg_iovlen = bpsr_min((int64_t)gathered->msg_iovlen, BPSR_SEND_VECTORS - 1);
    int64_t bytes = 0;
    for (size_t i = 0; i < gathered->msg_iovlen; i++)
        bytes += (int64_t)gathered->msg_iov[i].iov_len;
    if (bundle->state == ENDING && bytes == 0) {
        bundle->state = ENDED;
        EACH_STRAND (strand, bundle) {
            if (strand->socket.state == BPSR_SOCKET_OPEN)
                strand->socket.stream.type->end(&strand->socket.stream);
        }
    }
    if (bundle->state == CLOSING || bytes == 0)
        return;
    int64_t usual_bytes =
        bpsr_clamp(bpsr_max(bundle->pulse_bytes, bundle->last_pulse_bytes) / CHUNKS_PER_PULSE,
                   SHORTEST_CHUNK_BYTES, LONGEST_CHUNK_BYTES);
    /* A scrap that is left over goes along. */
    bytes = bytes < usual_bytes * 5 / 4 ? bytes : usual_bytes;
    struct strand *strand = bundle->sender = soonest_done(bundle, bytes);
    if (strand == NULL)
        return;
    strand->out = (struct header){bundle->chunks_sent++, (uint32_t)bytes};
    strand->unsent_bytes = sizeof strand->out + (size_t)bytes;
    bundle->pulse_bytes += bytes;
    /* Idle strands take turns, so that each keeps its window. */
    bpsr_list_remove(&strand->in_bundle);
    bpsr_list_append(&bundle->strands, &strand->in_bundle);
    stir(strand);
}

static void flush(struct bpsr_stream *stream) {
    bpsr_task_schedule(bundle_of(stream)->core, &bundle_of(stream)->deal, deal);
}

static void gather(void *user, struct bpsr_gathering *gathering) {
    struct strand *strand = user;
    struct msghdr *message = gathering->message;
    size_t bytes = bpsr_min((int64_t)strand->unsent_bytes, strand->out.bytes);
    size_t header_bytes = strand->unsent_bytes - bytes;
    if (header_bytes > 0)
        message->msg_iov[message->msg_iovlen++] =
            (struct iovec){(uint8_t *)(&strand->out + 1) - header_bytes, header_bytes};
    append(message, &strand->bundle->gathered, strand->out.bytes - bytes, bytes);
}

static void sent(void *user, size_t bytes) {
    struct strand *strand = user;
    struct bpsr_bundle *bundle = strand->bundle;
    strand->unsent_bytes -= bytes;
    if (strand->unsent_bytes > 0 || strand != bundle->sender)
        return;
    bundle->sender = NULL;
    flush(&bundle->stream);
    bundle->stream.handler->sent(bundle->stream.user, strand->out.bytes);
}

/* ---- Receiving ---- */

static bool is_due(const struct strand *strand) {
    const struct bpsr_bundle *bundle = strand->bundle;
    return strand->missing_bytes > 0 && strand->in.number == bundle->chunks_received &&
           (bundle->receiver == NULL || bundle->receiver == strand);
}

static void give_room(void *user, struct msghdr *message) {
    struct strand *strand = user;
    struct bpsr_bundle *bundle = strand->bundle;
    if (strand->has_ended || (strand->missing_bytes > 0 && !is_due(strand)))
        return;
    if (is_due(strand)) {
        bundle->receiver = strand;
        bundle->room = (struct msghdr){.msg_iov = bundle->room_vectors};
        bundle->stream.handler->room(bundle->stream.user, &bundle->room);
        bundle->room_bytes = append(message, &bundle->room, 0, strand->missing_bytes);
        if (bundle->room_bytes < strand->missing_bytes)
            return;
    }
    message->msg_iov[message->msg_iovlen++] =
        (struct iovec){(uint8_t *)&strand->arriving + strand->header_bytes,
                       sizeof strand->in - strand->header_bytes};
}

/* The peer ends all strands together, but what it sent before may still be on its way in any. */
static void fail_if_spent(struct bpsr_bundle *bundle) {
    bool has_ended = false;
    EACH_STRAND (strand, bundle) {
        if (!strand->has_ended && (strand->missing_bytes == 0 || is_due(strand)))
            return;
        has_ended |= strand->has_ended;
    }
    if (has_ended && bundle->state != CLOSING)
        bpsr_stream_fail_for_result(&bundle->stream, 0);
}

static void take_header(struct strand *strand) {
    strand->in = strand->arriving;
    strand->header_bytes = 0;
    strand->missing_bytes = strand->in.bytes;
    strand->is_greeted = true;
}

static void on_filled(void *user, struct msghdr *message, size_t bytes) {
    (void)message;
    struct strand *strand = user;
    struct bpsr_bundle *bundle = strand->bundle;
    if (strand->socket.state == BPSR_SOCKET_CLOSING)
        return;
    size_t chunk_bytes = is_due(strand) ? bpsr_min((int64_t)bytes, (int64_t)bundle->room_bytes) : 0;
    strand->missing_bytes -= chunk_bytes;
    if (chunk_bytes > 0 && strand->missing_bytes == 0) {
        bundle->chunks_received++;
        bundle->receiver = NULL;
    }
    if ((strand->header_bytes += bytes - chunk_bytes) == sizeof strand->in)
        take_header(strand);
    if (chunk_bytes > 0)
        bundle->stream.handler->filled(bundle->stream.user, &bundle->room, chunk_bytes);
    EACH_STRAND (other, bundle) {
        if (is_due(other) && other != strand)
            stir(other);
    }
    fail_if_spent(bundle);
}

/* ---- Its life ---- */

static void close_strand(struct strand *strand) {
    if (strand->socket.state != BPSR_SOCKET_CLOSING)
        strand->socket.stream.type->close(&strand->socket.stream);
}

static void on_failed(void *user, const struct bpsr_fault *fault) {
    struct strand *strand = user;
    if (strand->socket.state == BPSR_SOCKET_CLOSING)
        return;
    strand->has_ended = true;
    if (!strand->is_greeted)
        close_strand(strand);
    else if (fault->error != 0 || strand->missing_bytes > 0)
        bpsr_stream_fail(&strand->bundle->stream, fault);
    fail_if_spent(strand->bundle);
}

static void on_closed(void *user) {
    struct strand *strand = user;
    struct bpsr_bundle *bundle = strand->bundle;
    bpsr_list_remove(&strand->in_bundle);
    free(strand);
    if (--bundle->width > 0)
        return;
    struct bpsr_stream stream = bundle->stream;
    bpsr_task_cancel(&bundle->deal);
    free(bundle);
    stream.handler->closed(stream.user);
}

static void end(struct bpsr_stream *stream) {
    if (bundle_of(stream)->state == OPEN)
        bundle_of(stream)->state = ENDING;
    flush(stream);
}

static void begin_closing(struct bpsr_stream *stream) {
    bundle_of(stream)->state = CLOSING;
    EACH_STRAND (strand, bundle_of(stream))
        close_strand(strand);
}

static void pulse(struct bpsr_stream *stream) {
    struct bpsr_bundle *bundle = bundle_of(stream);
    /* A pause between steps says nothing of the rate. */
    bundle->last_pulse_bytes = bpsr_max(bundle->pulse_bytes, bundle->last_pulse_bytes * 7 / 8);
    if (bundle->pulse_bytes >= SHORTEST_CHUNK_BYTES)
        compare_strands(bundle);
    bundle->pulse_bytes = 0;
    EACH_STRAND (strand, bundle)
        strand->socket.stream.type->pulse(&strand->socket.stream);
}

static void explain_silence(const struct bpsr_stream *stream, double seconds,
                            struct bpsr_fault *fault) {
    const struct bpsr_stream *any =
        &BPSR_CONTAINER(bundle_of(stream)->strands.next, struct strand, in_bundle)->socket.stream;
    any->type->explain_silence(any, seconds, fault);
}

/* NULL without the memory. */
static struct strand *add_strand(struct bpsr_bundle *bundle, int fd,
                                 const struct bpsr_congestion *congestion) {
    static const struct bpsr_stream_handler handler = {gather, sent,      give_room, on_filled,
                                                       NULL,   on_failed, on_closed};
    struct strand *strand = calloc(1, sizeof *strand);
    if (strand == NULL)
        return NULL;
    strand->bundle = bundle;
    strand->slowness = 1;
    bpsr_list_append(&bundle->strands, &strand->in_bundle);
    bundle->width++;
    struct bpsr_stream *stream =
        bpsr_socket_stream_open(&strand->socket, bundle->core, fd, congestion);
    stream->handler = &handler;
    stream->user = strand;
    return strand;
}

void bpsr_bundle_add(struct bpsr_bundle *bundle, int fd, const struct bpsr_congestion *congestion) {
    bool has_room = bundle->state == OPEN && bundle->width < BPSR_MOST_STRANDS;
    struct strand *strand = has_room ? add_strand(bundle, fd, congestion) : NULL;
    if (strand != NULL)
        strand->unsent_bytes = sizeof strand->out;
    else
        bpsr_socket_close(fd);
}

struct bpsr_bundle *bpsr_bundle_open(struct bpsr_core *core, int fd,
                                     const struct bpsr_congestion *congestion) {
    static const struct bpsr_stream_type type = {.flush = flush,
                                                 .end = end,
                                                 .close = begin_closing,
                                                 .pulse = pulse,
                                                 .explain_silence = explain_silence};
    struct bpsr_bundle *bundle = calloc(1, sizeof *bundle);
    if (bundle == NULL)
        return NULL;
    bundle->stream.type = &type;
    bundle->core = core;
    bpsr_list_init(&bundle->strands);
    struct strand *first = add_strand(bundle, fd, congestion);
    if (first == NULL) {
        free(bundle);
        return NULL;
    }
    first->is_greeted = true;
    return bundle;
}

struct bpsr_stream *bpsr_bundle_stream(struct bpsr_bundle *bundle) {
    return &bundle->stream;
}

uint32_t bpsr_bundle_width(const struct bpsr_bundle *bundle) {
    return bundle->width;
}

bool bpsr_bundle_is_starved(const struct bpsr_bundle *bundle) {
    uint32_t starved = 0;
    EACH_STRAND (strand, bundle)
        starved += strand->socket.is_starved;
    return 4 * starved >= bundle->width;
}
