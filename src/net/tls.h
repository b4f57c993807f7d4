/* OpenSSL's TLS 1.3 handshake, with an external pre-shared key and a fresh X25519 exchange. It does
 * no I/O. What it leaves is plain data, for records.h. */
#ifndef BPSR_NET_TLS_H
#define BPSR_NET_TLS_H

#include <openssl/types.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    BPSR_SECRET_BYTES = 32
};

/* bpsr's own library context, so that its host's use of OpenSSL and its own can't affect each
 * other. The first call reads files, so a node makes it before its reactors start. NULL if OpenSSL
 * can't start. */
OSSL_LIB_CTX *bpsr_tls_library(void);

/* HMAC-SHA256. On any thread. False for a lack of memory. */
bool bpsr_tls_mac(uint8_t mac[BPSR_SECRET_BYTES], const void *key, size_t key_bytes,
                  const void *text, size_t text_bytes);

/* One end's traffic secrets for one stream. */
struct bpsr_secrets {
    uint8_t sending[BPSR_SECRET_BYTES], receiving[BPSR_SECRET_BYTES];
};

/* Zeroed, it has not started. On a reactor. */
struct bpsr_tls {
    /* The owner sets these first, and they must last. The identity is the key's, in TLS. Unless
     * both ends have the same, the handshake fails. */
    bool is_client;
    const uint8_t *key; /* BPSR_SECRET_BYTES. */
    const void *identity;
    size_t identity_bytes;

    /* Results. */
    struct bpsr_secrets socket; /* Those of TLS itself. */
    struct bpsr_secrets fabric; /* Exported, for a second stream. */
    const char *error;          /* With BPSR_TLS_FAILED: a few static words. */

    SSL *ssl;
    int secrets_known;
};

enum bpsr_tls_outcome {
    BPSR_TLS_CONTINUES,
    BPSR_TLS_DONE,
    BPSR_TLS_KEY_DIFFERS,
    BPSR_TLS_FAILED,
    BPSR_TLS_NO_MEMORY,
};

/* Takes the *bytes in buffer, which are none at first, and puts there what is to be sent, whatever
 * the outcome. */
enum bpsr_tls_outcome bpsr_tls_advance(struct bpsr_tls *tls, uint8_t *buffer, size_t capacity,
                                       size_t *bytes);

/* Frees it, and wipes the results. */
void bpsr_tls_end(struct bpsr_tls *tls);

#endif
