#include "net/tls.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <pthread.h>
#include <string.h>

/* Made once, and then only read. */
static OSSL_LIB_CTX *library;
static SSL_CTX *context;

/* ---- OpenSSL's callbacks ---- */

static SSL_SESSION *make_session(SSL *ssl) {
    static const unsigned char aes_128_gcm_sha256[] = {0x13, 0x01};
    const struct bpsr_tls *tls = SSL_get_app_data(ssl);
    SSL_SESSION *session = SSL_SESSION_new();
    if (session != NULL && SSL_SESSION_set1_master_key(session, tls->key, BPSR_SECRET_BYTES) &&
        SSL_SESSION_set_cipher(session, SSL_CIPHER_find(ssl, aes_128_gcm_sha256)) &&
        SSL_SESSION_set_protocol_version(session, TLS1_3_VERSION))
        return session;
    SSL_SESSION_free(session);
    return NULL;
}

static int offer_key(SSL *ssl, const EVP_MD *digest, const unsigned char **identity,
                     size_t *identity_bytes, SSL_SESSION **session) {
    (void)digest;
    const struct bpsr_tls *tls = SSL_get_app_data(ssl);
    *identity = tls->identity;
    *identity_bytes = tls->identity_bytes;
    *session = make_session(ssl);
    return *session != NULL;
}

static int find_key(SSL *ssl, const unsigned char *identity, size_t identity_bytes,
                    SSL_SESSION **session) {
    struct bpsr_tls *tls = SSL_get_app_data(ssl);
    if (identity_bytes != tls->identity_bytes ||
        memcmp(identity, tls->identity, identity_bytes) != 0) {
        tls->error = "the two ends saw different greetings";
        return 0;
    }
    *session = make_session(ssl);
    return *session != NULL;
}

/* OpenSSL gives traffic secrets only as lines of a key log: a label, a nonce and the secret. */
static void note_secret(const SSL *ssl, const char *line) {
    static const char client[] = "CLIENT_TRAFFIC_SECRET_0 ", server[] = "SERVER_TRAFFIC_SECRET_0 ";
    struct bpsr_tls *tls = SSL_get_app_data(ssl);
    bool is_clients = strncmp(line, client, sizeof client - 1) == 0;
    if (!is_clients && strncmp(line, server, sizeof server - 1) != 0)
        return;
    uint8_t *secret = is_clients == tls->is_client ? tls->socket.sending : tls->socket.receiving;
    size_t bytes;
    if (OPENSSL_hexstr2buf_ex(secret, BPSR_SECRET_BYTES, &bytes, strrchr(line, ' ') + 1, '\0'))
        tls->secrets_known += bytes == BPSR_SECRET_BYTES;
}

/* ---- The library ---- */

/* The system's openssl.cnf has been applied to it, so nothing is left to a default. */
static bool configure(SSL_CTX *fresh) {
    SSL_CTX_clear_options(fresh, SSL_CTX_get_options(fresh));
    SSL_CTX_set_options(fresh, SSL_OP_NO_TICKET | SSL_OP_NO_COMPRESSION);
    SSL_CTX_set_mode(fresh, SSL_MODE_RELEASE_BUFFERS); /* A node has many handshakes at once. */
    SSL_CTX_set_session_cache_mode(fresh, SSL_SESS_CACHE_OFF);
    SSL_CTX_set_psk_use_session_callback(fresh, offer_key);
    SSL_CTX_set_psk_find_session_callback(fresh, find_key);
    SSL_CTX_set_keylog_callback(fresh, note_secret);
    return SSL_CTX_set_min_proto_version(fresh, TLS1_3_VERSION) &&
           SSL_CTX_set_max_proto_version(fresh, TLS1_3_VERSION) &&
           SSL_CTX_set_ciphersuites(fresh, "TLS_AES_128_GCM_SHA256") &&
           SSL_CTX_set1_groups_list(fresh, "X25519") && SSL_CTX_set_num_tickets(fresh, 0) &&
           SSL_CTX_set_block_padding(fresh, 0);
}

static void start_library(void) {
    /* Its handler would free what the reactors, or an offloaded call, are still using. */
    OPENSSL_init_ssl(OPENSSL_INIT_NO_ATEXIT, NULL);
    ERR_set_mark();
    library = OSSL_LIB_CTX_new();
    context = library != NULL ? SSL_CTX_new_ex(library, NULL, TLS_method()) : NULL;
    if (context == NULL || !configure(context)) {
        SSL_CTX_free(context);
        OSSL_LIB_CTX_free(library);
        library = NULL;
    }
    ERR_pop_to_mark();
}

OSSL_LIB_CTX *bpsr_tls_library(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_library);
    return library;
}

bool bpsr_tls_mac(uint8_t mac[BPSR_SECRET_BYTES], const void *key, size_t key_bytes,
                  const void *text, size_t text_bytes) {
    if (bpsr_tls_library() == NULL)
        return false;
    ERR_set_mark();
    bool made = EVP_Q_mac(library, "HMAC", NULL, "SHA256", NULL, key, key_bytes, text, text_bytes,
                          mac, BPSR_SECRET_BYTES, NULL) != NULL;
    ERR_pop_to_mark();
    return made;
}

/* ---- A handshake ---- */

static bool start(struct bpsr_tls *tls) {
    if (bpsr_tls_library() == NULL || (tls->ssl = SSL_new(context)) == NULL)
        return false;
    SSL_set_bio(tls->ssl, BIO_new(BIO_s_mem()), BIO_new(BIO_s_mem()));
    (tls->is_client ? SSL_set_connect_state : SSL_set_accept_state)(tls->ssl);
    /* No certificate is trusted, so a server without the key gets nowhere. */
    SSL_set_verify(tls->ssl, tls->is_client ? SSL_VERIFY_PEER : SSL_VERIFY_NONE, NULL);
    return SSL_get_rbio(tls->ssl) != NULL && SSL_get_wbio(tls->ssl) != NULL &&
           SSL_set_app_data(tls->ssl, tls);
}

static bool export_secrets(struct bpsr_tls *tls) {
    static const char label[] = "EXPERIMENTAL bpsr fabric";
    uint8_t both[2][BPSR_SECRET_BYTES];
    bool exported = SSL_export_keying_material(tls->ssl, (uint8_t *)both, sizeof both, label,
                                               sizeof label - 1, NULL, 0, 0) == 1;
    memcpy(tls->fabric.sending, both[!tls->is_client], BPSR_SECRET_BYTES);
    memcpy(tls->fabric.receiving, both[tls->is_client], BPSR_SECRET_BYTES);
    OPENSSL_cleanse(both, sizeof both);
    return exported;
}

static enum bpsr_tls_outcome conclude(struct bpsr_tls *tls) {
    if (!SSL_session_reused(tls->ssl) || tls->secrets_known != 2) {
        tls->error = "it didn't use the token";
        return BPSR_TLS_FAILED;
    }
    return export_secrets(tls) ? BPSR_TLS_DONE : BPSR_TLS_NO_MEMORY;
}

static enum bpsr_tls_outcome explain(struct bpsr_tls *tls, unsigned long error) {
    switch (ERR_GET_REASON(error)) {
    case SSL_R_BINDER_DOES_NOT_VERIFY:
    /* OpenSSL's versions tell the client of that with different alerts. */
    case SSL_R_SSLV3_ALERT_ILLEGAL_PARAMETER:
    case SSL_R_TLSV1_ALERT_DECRYPT_ERROR:
        return BPSR_TLS_KEY_DIFFERS;
    case ERR_R_MALLOC_FAILURE:
        return BPSR_TLS_NO_MEMORY;
    default:
        if (tls->error == NULL)
            tls->error = ERR_reason_error_string(error);
        if (tls->error == NULL)
            tls->error = "OpenSSL gives no reason";
        return BPSR_TLS_FAILED;
    }
}

enum bpsr_tls_outcome bpsr_tls_advance(struct bpsr_tls *tls, uint8_t *buffer, size_t capacity,
                                       size_t *bytes) {
    enum bpsr_tls_outcome outcome = BPSR_TLS_NO_MEMORY;
    int arrived = (int)*bytes;
    *bytes = 0;
    if ((tls->ssl != NULL || start(tls)) &&
        BIO_write(SSL_get_rbio(tls->ssl), buffer, arrived) == arrived) {
        int result = SSL_do_handshake(tls->ssl);
        if (result == 1)
            outcome = conclude(tls);
        else if (SSL_get_error(tls->ssl, result) == SSL_ERROR_WANT_READ)
            outcome = BPSR_TLS_CONTINUES;
        else
            outcome = explain(tls, ERR_peek_error());
        BIO_read_ex(SSL_get_wbio(tls->ssl), buffer, capacity, bytes);
    }
    ERR_clear_error();
    return outcome;
}

void bpsr_tls_end(struct bpsr_tls *tls) {
    SSL_free(tls->ssl);
    OPENSSL_cleanse(tls, sizeof *tls);
}
