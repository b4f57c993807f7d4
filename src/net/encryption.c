#include "net/encryption.h"

#include <errno.h>
#include <stdlib.h>

#include "net/records.h"

enum {
    /* Buffers come from the pool only while much is moving, since a server has many idle links. */
    OWN_SENDING_BYTES = 1024, /* A fault fits, so it can be told when memory has run out. */
    OWN_RECEIVING_BYTES = 8 * 1024,
    SMALL_BUFFER_BYTES = 32 * 1024,
    LARGE_BUFFER_BYTES = 256 * 1024,
    /* For each core. Among more busy links than this, each has little to move at once. */
    MOST_LARGE_BUFFERS = 16,
    /* On a slow link, part of a record is a sign of life. Heartbeats, which are shorter than this,
     * must not be one when a damaged length has made them look like such a part. */
    LIVELY_BYTES = 256,
};

struct buffer {
    uint8_t *bytes;
    size_t capacity, filled;
};

struct encryption {
    struct bpsr_filter filter;
    struct bpsr_core *core;
    bool closing;

    struct bpsr_cipher sealer;
    struct buffer sending;
    size_t sent_bytes;
    bool can_wait;

    struct bpsr_cipher opener;
    struct buffer receiving; /* Between reads, it holds the start of one record. */

    uint8_t own_sending[OWN_SENDING_BYTES], own_receiving[OWN_RECEIVING_BYTES];
};

static struct encryption *encryption_of(const void *filter) {
    return BPSR_CONTAINER(filter, struct encryption, filter);
}

static size_t capacity_for(const struct encryption *encryption, bool wants_large) {
    return wants_large && encryption->core->large_buffers < MOST_LARGE_BUFFERS ? LARGE_BUFFER_BYTES
                                                                               : SMALL_BUFFER_BYTES;
}

/* Its bytes are NULL for a lack of memory. */
static struct buffer borrow(struct encryption *encryption, size_t capacity) {
    struct buffer buffer = {bpsr_pool_get(&encryption->core->pool, capacity), capacity, 0};
    encryption->core->large_buffers += buffer.bytes != NULL && capacity == LARGE_BUFFER_BYTES;
    return buffer;
}

static void give_back(struct encryption *encryption, struct buffer buffer) {
    if (buffer.capacity < SMALL_BUFFER_BYTES)
        return;
    encryption->core->large_buffers -= buffer.capacity == LARGE_BUFFER_BYTES;
    bpsr_pool_put(&encryption->core->pool, buffer.bytes, buffer.capacity);
}

/* ---- Sending ---- */

static void empty_sending(struct encryption *encryption) {
    give_back(encryption, encryption->sending);
    encryption->sending = (struct buffer){encryption->own_sending, OWN_SENDING_BYTES, 0};
    encryption->sent_bytes = 0;
}

static void seal(struct encryption *encryption, struct bpsr_gathering *gathering) {
    struct bpsr_stream *stream = &encryption->filter.stream;
    struct buffer *sending = &encryption->sending;
    stream->handler->gather(stream->user, gathering);
    size_t plain_bytes = 0;
    for (size_t i = 0; i < gathering->message->msg_iovlen; i++)
        plain_bytes += gathering->message->msg_iov[i].iov_len;
    if (plain_bytes == 0)
        return;
    size_t wanted = bpsr_sealed_bytes(plain_bytes);
    if (gathering->room != NULL) {
        *sending = (struct buffer){gathering->room, 0, 0}; /* None of it is to be given back. */
    } else if (wanted > sending->capacity) {
        struct buffer larger =
            borrow(encryption, capacity_for(encryption, wanted > SMALL_BUFFER_BYTES));
        *sending = larger.bytes != NULL ? larger : *sending;
    }
    struct bpsr_sealed sealed;
    size_t capacity = gathering->room != NULL ? gathering->room_bytes : sending->capacity;
    if (!bpsr_cipher_seal(&encryption->sealer, gathering->message, sending->bytes, capacity,
                          &sealed)) {
        bpsr_stream_fail_for_result(stream, -ENOMEM);
        return;
    }
    sending->filled = sealed.bytes;
    encryption->can_wait = gathering->can_wait;
    stream->handler->sent(stream->user, sealed.plain_bytes);
}

static void gather(void *filter, struct bpsr_gathering *gathering) {
    struct encryption *encryption = encryption_of(filter);
    const struct buffer *sending = &encryption->sending;
    if (sending->filled == 0)
        seal(encryption, gathering);
    gathering->can_wait = encryption->can_wait;
    gathering->message->msg_iovlen = sending->filled > 0;
    gathering->message->msg_iov[0] = (struct iovec){sending->bytes + encryption->sent_bytes,
                                                    sending->filled - encryption->sent_bytes};
}

static void sent(void *filter, size_t bytes) {
    struct encryption *encryption = encryption_of(filter);
    encryption->sent_bytes += bytes;
    if (encryption->sent_bytes == encryption->sending.filled)
        empty_sending(encryption);
}

/* ---- Receiving ---- */

static void reject(struct encryption *encryption) {
    struct bpsr_fault fault;
    bpsr_fail_because(&fault, BPSR_CAUSE_NETWORK, "what came from it failed TLS's check");
    bpsr_fault_add_guess(&fault,
                         "something between the nodes has changed, dropped or repeated bytes");
    fault.error = EBADMSG;
    bpsr_stream_fail(&encryption->filter.stream, &fault);
}

/* Gives the length of those that were whole. */
static size_t open_records(struct encryption *encryption, const uint8_t *bytes, size_t count) {
    struct bpsr_stream *stream = &encryption->filter.stream;
    _Alignas(64) uint8_t content[BPSR_RECORD_CONTENT_BYTES + 1];
    size_t used = 0;
    while (!encryption->closing && count - used >= BPSR_RECORD_HEADER_BYTES) {
        const uint8_t *record = bytes + used;
        int result = -EBADMSG;
        if (bpsr_record_is_plausible(record)) {
            if (bpsr_record_bytes(record) > count - used)
                break;
            used += bpsr_record_bytes(record);
            result = bpsr_cipher_open(&encryption->opener, record, content);
        }
        if (result >= 0)
            stream->handler->take(stream->user, content, (size_t)result);
        else if (result == -EBADMSG)
            reject(encryption);
        else
            bpsr_stream_fail_for_result(stream, result);
    }
    return used;
}

/* Drops the first bytes, and moves the rest to the start of a buffer of this capacity. */
static void keep_rest(struct encryption *encryption, size_t used, size_t capacity) {
    struct buffer old = encryption->receiving, fresh = old;
    if (capacity == OWN_RECEIVING_BYTES)
        fresh = (struct buffer){encryption->own_receiving, capacity, 0};
    else if (capacity != old.capacity)
        fresh = borrow(encryption, capacity);
    if (fresh.bytes == NULL) {
        bpsr_stream_fail_for_result(&encryption->filter.stream, -ENOMEM);
        return;
    }
    fresh.filled = old.filled - used;
    memmove(fresh.bytes, old.bytes + used, fresh.filled);
    if (fresh.bytes != old.bytes)
        give_back(encryption, old);
    encryption->receiving = fresh;
}

static void absorb(struct encryption *encryption, size_t bytes) {
    struct bpsr_stream *stream = &encryption->filter.stream;
    struct buffer *receiving = &encryption->receiving;
    receiving->filled += bytes;
    if (bytes >= LIVELY_BYTES)
        stream->handler->take(stream->user, receiving->bytes, 0);
    size_t used = open_records(encryption, receiving->bytes, receiving->filled);
    size_t capacity = receiving->capacity;
    if (used == receiving->filled && used < LIVELY_BYTES)
        capacity = OWN_RECEIVING_BYTES;
    else if (receiving->filled == capacity && capacity < LARGE_BUFFER_BYTES)
        capacity = capacity_for(encryption, capacity == SMALL_BUFFER_BYTES);
    if (!encryption->closing)
        keep_rest(encryption, used, capacity);
}

static void room(void *filter, struct msghdr *message) {
    const struct buffer *receiving = &encryption_of(filter)->receiving;
    message->msg_iov[message->msg_iovlen++] = (struct iovec){
        receiving->bytes + receiving->filled, receiving->capacity - receiving->filled};
}

static void filled(void *filter, struct msghdr *message, size_t bytes) {
    (void)message;
    absorb(encryption_of(filter), bytes);
}

static void take(void *filter, const uint8_t *bytes, size_t count) {
    struct encryption *encryption = encryption_of(filter);
    const struct buffer *receiving = &encryption->receiving;
    size_t whole = receiving->filled == 0 ? open_records(encryption, bytes, count) : 0;
    bytes += whole;
    count -= whole;
    for (size_t part; count > 0 && !encryption->closing; bytes += part, count -= part) {
        part = bpsr_min((int64_t)count, (int64_t)(receiving->capacity - receiving->filled));
        memcpy(receiving->bytes + receiving->filled, bytes, part);
        absorb(encryption, part);
    }
}

static void explain_silence(const struct bpsr_stream *stream, double seconds,
                            struct bpsr_fault *fault) {
    bpsr_filter_explain_silence(stream, seconds, fault);
    if (encryption_of(stream)->receiving.filled > 0)
        bpsr_text_append(fault->text, sizeof fault->text,
                         ", or something between the nodes has changed or dropped bytes");
}

/* ---- Its life ---- */

static void begin_closing(struct bpsr_stream *stream) {
    encryption_of(stream)->closing = true;
    bpsr_filter_close(stream);
}

static void destroy(struct encryption *encryption) {
    give_back(encryption, encryption->sending);
    give_back(encryption, encryption->receiving);
    bpsr_cipher_end(&encryption->sealer);
    bpsr_cipher_end(&encryption->opener);
    free(encryption);
}

static void closed(void *filter) {
    struct bpsr_stream stream = encryption_of(filter)->filter.stream;
    destroy(encryption_of(filter));
    stream.handler->closed(stream.user);
}

bool bpsr_encryption_start(struct bpsr_stream **top, struct bpsr_core *core,
                           const struct bpsr_secrets *secrets) {
    static const struct bpsr_stream_type type = {.flush = bpsr_filter_flush,
                                                 .end = bpsr_filter_end,
                                                 .close = begin_closing,
                                                 .pulse = bpsr_filter_pulse,
                                                 .explain_silence = explain_silence};
    static const struct bpsr_stream_handler handler = {
        gather, sent, room, filled, take, bpsr_filter_failed, closed};
    struct encryption *encryption = calloc(1, sizeof *encryption);
    if (encryption == NULL)
        return false;
    encryption->core = core;
    encryption->sending = (struct buffer){encryption->own_sending, OWN_SENDING_BYTES, 0};
    encryption->receiving = (struct buffer){encryption->own_receiving, OWN_RECEIVING_BYTES, 0};
    if (!bpsr_cipher_start(&encryption->sealer, secrets->sending, true) ||
        !bpsr_cipher_start(&encryption->opener, secrets->receiving, false)) {
        destroy(encryption);
        return false;
    }
    bpsr_filter_insert(&encryption->filter, top, &type, &handler);
    return true;
}
