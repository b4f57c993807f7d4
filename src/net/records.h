/* TLS 1.3's records after the handshake (RFC 8446, sections 5 and 7), in one direction, with
 * OpenSSL's AES-128-GCM. SSL_write and SSL_read would copy every byte three more times than this.
 * It does no I/O. */
#ifndef BPSR_NET_RECORDS_H
#define BPSR_NET_RECORDS_H

#include <sys/socket.h>

#include "net/tls.h"

/* A GiB at most, which is far below what AES-GCM allows. The simulator sets its own. */
#ifndef BPSR_RECORDS_PER_KEY
#define BPSR_RECORDS_PER_KEY 65536
#endif

enum {
    BPSR_RECORD_HEADER_BYTES = 5,
    BPSR_RECORD_CONTENT_BYTES = 16384,
    BPSR_RECORD_ADDED_BYTES = BPSR_RECORD_HEADER_BYTES + 1 + 16, /* The content's type, the tag. */
};

/* Zeroed, it can be ended. */
struct bpsr_cipher {
    EVP_CIPHER_CTX *context;
    uint64_t sequence;
    uint8_t secret[BPSR_SECRET_BYTES], iv[12];
};

/* False for a lack of memory. It must be ended either way. */
bool bpsr_cipher_start(struct bpsr_cipher *cipher, const uint8_t secret[BPSR_SECRET_BYTES],
                       bool seals);
void bpsr_cipher_end(struct bpsr_cipher *cipher);

/* The room that so many bytes need, with a renewal of the key among them. */
size_t bpsr_sealed_bytes(size_t plain_bytes);

struct bpsr_sealed {
    size_t plain_bytes, bytes;
};

/* Makes records of plain's first bytes: as many as fit, and at least one if capacity is that of
 * bpsr_sealed_bytes(1). False for a lack of memory, which leaves the cipher useless. */
bool bpsr_cipher_seal(struct bpsr_cipher *cipher, const struct msghdr *plain, uint8_t *records,
                      size_t capacity, struct bpsr_sealed *sealed);

/* The whole length of the record that begins with this header, in a handshake too. */
static inline size_t bpsr_record_bytes(const uint8_t header[BPSR_RECORD_HEADER_BYTES]) {
    return BPSR_RECORD_HEADER_BYTES + ((size_t)header[3] << 8 | header[4]);
}

/* Whether a peer could have sealed a record with this header. */
bool bpsr_record_is_plausible(const uint8_t header[BPSR_RECORD_HEADER_BYTES]);

/* Takes a whole, plausible record, and gives the number of the stream's bytes that it has put in
 * content. Otherwise -EBADMSG or -ENOMEM; content is then junk, and the cipher useless. */
int bpsr_cipher_open(struct bpsr_cipher *cipher, const uint8_t *record,
                     uint8_t content[BPSR_RECORD_CONTENT_BYTES + 1]);

#endif
