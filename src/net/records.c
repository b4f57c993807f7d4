#include "net/records.h"

#include <errno.h>
#include <openssl/core_names.h>
#include <openssl/evp.h>
#include <openssl/kdf.h>
#include <string.h>

#include "base/util.h"

enum {
    KEY_BYTES = 16,
    TAG_BYTES = 16,
    HANDSHAKE = 22,
    APPLICATION_DATA = 23,
};

static const uint8_t header_start[] = {APPLICATION_DATA, 3, 3};
static const uint8_t key_update[] = {24, 0, 0, 1, 0}; /* It asks for none in return. */

/* ---- Keys ---- */

/* HKDF-Expand-Label, with no context. */
static bool expand(const uint8_t *secret, const char *label, uint8_t *out, size_t bytes) {
    static const char prefix[] = "tls13 ";
    int mode = EVP_KDF_HKDF_MODE_EXPAND_ONLY;
    const OSSL_PARAM parameters[] = {
        OSSL_PARAM_int(OSSL_KDF_PARAM_MODE, &mode),
        OSSL_PARAM_utf8_string(OSSL_KDF_PARAM_DIGEST, (char *)"SHA256", sizeof "SHA256" - 1),
        OSSL_PARAM_octet_string(OSSL_KDF_PARAM_KEY, (void *)secret, BPSR_SECRET_BYTES),
        OSSL_PARAM_octet_string(OSSL_KDF_PARAM_PREFIX, (void *)prefix, sizeof prefix - 1),
        OSSL_PARAM_octet_string(OSSL_KDF_PARAM_LABEL, (void *)label, strlen(label)),
        OSSL_PARAM_END,
    };
    EVP_KDF *method = EVP_KDF_fetch(bpsr_tls_library(), OSSL_KDF_NAME_TLS1_3_KDF, NULL);
    EVP_KDF_CTX *context = EVP_KDF_CTX_new(method);
    bool made = context != NULL && EVP_KDF_derive(context, out, bytes, parameters) == 1;
    EVP_KDF_CTX_free(context);
    EVP_KDF_free(method);
    return made;
}

static bool use_secret(struct bpsr_cipher *cipher, const uint8_t *secret) {
    uint8_t key[KEY_BYTES];
    memcpy(cipher->secret, secret, BPSR_SECRET_BYTES);
    cipher->sequence = 0;
    bool is_set = expand(secret, "key", key, sizeof key) &&
                  expand(secret, "iv", cipher->iv, sizeof cipher->iv) &&
                  EVP_CipherInit_ex2(cipher->context, NULL, key, NULL, -1, NULL);
    OPENSSL_cleanse(key, sizeof key);
    return is_set;
}

static bool renew(struct bpsr_cipher *cipher) {
    uint8_t next[BPSR_SECRET_BYTES];
    bool renewed =
        expand(cipher->secret, "traffic upd", next, sizeof next) && use_secret(cipher, next);
    OPENSSL_cleanse(next, sizeof next);
    return renewed;
}

bool bpsr_cipher_start(struct bpsr_cipher *cipher, const uint8_t secret[BPSR_SECRET_BYTES],
                       bool seals) {
    *cipher = (struct bpsr_cipher){.context = EVP_CIPHER_CTX_new()};
    EVP_CIPHER *method = EVP_CIPHER_fetch(bpsr_tls_library(), "AES-128-GCM", NULL);
    bool started = cipher->context != NULL && method != NULL &&
                   EVP_CipherInit_ex2(cipher->context, method, NULL, NULL, seals, NULL) &&
                   use_secret(cipher, secret);
    EVP_CIPHER_free(method);
    return started;
}

void bpsr_cipher_end(struct bpsr_cipher *cipher) {
    EVP_CIPHER_CTX_free(cipher->context);
    OPENSSL_cleanse(cipher, sizeof *cipher);
}

/* ---- One record ---- */

static bool transform(struct bpsr_cipher *cipher, uint8_t *out, const void *in, size_t bytes) {
    int written;
    return EVP_CipherUpdate(cipher->context, out, &written, in, (int)bytes);
}

static bool begin_record(struct bpsr_cipher *cipher, const uint8_t *header) {
    uint8_t nonce[sizeof cipher->iv];
    memcpy(nonce, cipher->iv, sizeof nonce);
    for (size_t i = 0; i < sizeof cipher->sequence; i++)
        nonce[sizeof nonce - 1 - i] ^= (uint8_t)(cipher->sequence >> 8 * i);
    cipher->sequence++;
    return EVP_CipherInit_ex2(cipher->context, NULL, NULL, nonce, -1, NULL) &&
           transform(cipher, NULL, header, BPSR_RECORD_HEADER_BYTES);
}

static bool end_record(struct bpsr_cipher *cipher) {
    uint8_t none[EVP_MAX_BLOCK_LENGTH];
    int written;
    return EVP_CipherFinal_ex(cipher->context, none, &written);
}

/* ---- Sealing ---- */

struct cursor {
    const struct iovec *vector;
    size_t offset;
};

static bool seal_record(struct bpsr_cipher *cipher, uint8_t type, struct cursor *content,
                        size_t bytes, uint8_t *record) {
    size_t length = bytes + BPSR_RECORD_ADDED_BYTES - BPSR_RECORD_HEADER_BYTES;
    memcpy(record, header_start, sizeof header_start);
    record[3] = (uint8_t)(length >> 8);
    record[4] = (uint8_t)length;
    bool works = begin_record(cipher, record);
    uint8_t *out = record + BPSR_RECORD_HEADER_BYTES;
    for (size_t part; works && bytes > 0; bytes -= part, out += part) {
        part = bpsr_min((int64_t)bytes, (int64_t)(content->vector->iov_len - content->offset));
        works =
            transform(cipher, out, (uint8_t *)content->vector->iov_base + content->offset, part);
        content->offset += part;
        if (content->offset == content->vector->iov_len)
            *content = (struct cursor){content->vector + 1, 0};
    }
    OSSL_PARAM tag[] = {OSSL_PARAM_octet_string(OSSL_CIPHER_PARAM_AEAD_TAG, out + 1, TAG_BYTES),
                        OSSL_PARAM_END};
    return works && transform(cipher, out, &type, 1) && end_record(cipher) &&
           EVP_CIPHER_CTX_get_params(cipher->context, tag);
}

static bool seal_key_update(struct bpsr_cipher *cipher, uint8_t *record) {
    struct iovec message = {(void *)key_update, sizeof key_update};
    return seal_record(cipher, HANDSHAKE, &(struct cursor){&message, 0}, sizeof key_update,
                       record) &&
           renew(cipher);
}

size_t bpsr_sealed_bytes(size_t plain_bytes) {
    return plain_bytes + sizeof key_update +
           (plain_bytes / BPSR_RECORD_CONTENT_BYTES + 2) * BPSR_RECORD_ADDED_BYTES;
}

bool bpsr_cipher_seal(struct bpsr_cipher *cipher, const struct msghdr *plain, uint8_t *records,
                      size_t capacity, struct bpsr_sealed *sealed) {
    struct cursor cursor = {plain->msg_iov, 0};
    int64_t left = 0;
    for (size_t i = 0; i < plain->msg_iovlen; i++)
        left += (int64_t)plain->msg_iov[i].iov_len;
    *sealed = (struct bpsr_sealed){0};
    if (cipher->sequence >= BPSR_RECORDS_PER_KEY) {
        if (!seal_key_update(cipher, records))
            return false;
        sealed->bytes = sizeof key_update + BPSR_RECORD_ADDED_BYTES;
    }
    while (left > 0 && sealed->bytes + BPSR_RECORD_ADDED_BYTES < capacity) {
        size_t room = capacity - sealed->bytes - BPSR_RECORD_ADDED_BYTES;
        size_t bytes = bpsr_min(bpsr_min(left, BPSR_RECORD_CONTENT_BYTES), (int64_t)room);
        if (!seal_record(cipher, APPLICATION_DATA, &cursor, bytes, records + sealed->bytes))
            return false;
        left -= (int64_t)bytes;
        sealed->plain_bytes += bytes;
        sealed->bytes += bytes + BPSR_RECORD_ADDED_BYTES;
    }
    return true;
}

/* ---- Opening ---- */

bool bpsr_record_is_plausible(const uint8_t header[BPSR_RECORD_HEADER_BYTES]) {
    size_t bytes = bpsr_record_bytes(header);
    return memcmp(header, header_start, sizeof header_start) == 0 &&
           bytes >= BPSR_RECORD_ADDED_BYTES &&
           bytes <= BPSR_RECORD_ADDED_BYTES + BPSR_RECORD_CONTENT_BYTES;
}

int bpsr_cipher_open(struct bpsr_cipher *cipher, const uint8_t *record,
                     uint8_t content[BPSR_RECORD_CONTENT_BYTES + 1]) {
    const uint8_t *body = record + BPSR_RECORD_HEADER_BYTES;
    size_t bytes = bpsr_record_bytes(record) - BPSR_RECORD_ADDED_BYTES;
    OSSL_PARAM tag[] = {
        OSSL_PARAM_octet_string(OSSL_CIPHER_PARAM_AEAD_TAG, (void *)(body + bytes + 1), TAG_BYTES),
        OSSL_PARAM_END};
    if (!begin_record(cipher, record) || !transform(cipher, content, body, bytes + 1) ||
        !EVP_CIPHER_CTX_set_params(cipher->context, tag) || !end_record(cipher))
        return -EBADMSG;
    while (bytes > 0 && content[bytes] == 0) /* Padding. */
        bytes--;
    if (content[bytes] == APPLICATION_DATA)
        return (int)bytes;
    if (content[bytes] != HANDSHAKE || bytes != sizeof key_update ||
        memcmp(content, key_update, bytes) != 0)
        return -EBADMSG;
    return renew(cipher) ? 0 : -ENOMEM;
}
