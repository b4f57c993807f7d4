#include "worker/session/sealing.h"

#include <openssl/err.h>
#include <openssl/evp.h>
#include <stdbool.h>
#include <string.h>

#include "net/tls.h"
#include "reactor/random.h"

_Static_assert((int)BPSR_SEALING_BYTES == (int)BPSR_SECRET_BYTES, "a MAC masks a secret");

static int refuse(struct bpsr_fault *fault) {
    return bpsr_fail(fault, BPSR_ERR_RESOURCE,
                     "OpenSSL refused the X25519 exchange that hands out the job's secret; give "
                     "every rank BPSR_TOKEN_FILE");
}

static EVP_PKEY *private_key_of(const struct bpsr_key_pair *pair) {
    return EVP_PKEY_new_raw_private_key_ex(bpsr_tls_library(), "X25519", NULL, pair->private_key,
                                           BPSR_SEALING_BYTES);
}

int bpsr_key_pair_make(struct bpsr_key_pair *pair, struct bpsr_fault *fault) {
    if (bpsr_random(pair->private_key, BPSR_SEALING_BYTES) != 0)
        return bpsr_fail(fault, BPSR_ERR_RESOURCE, "the system gives no random numbers");
    if (bpsr_tls_library() == NULL)
        return refuse(fault);
    /* The thread's queue of errors may be the host's too. */
    ERR_set_mark();
    size_t bytes = BPSR_SEALING_BYTES;
    EVP_PKEY *key = private_key_of(pair);
    bool made = key != NULL && EVP_PKEY_get_raw_public_key(key, pair->public_key, &bytes) == 1;
    EVP_PKEY_free(key);
    ERR_pop_to_mark();
    return made ? 0 : refuse(fault);
}

static bool agree(uint8_t *shared, const struct bpsr_key_pair *own, const uint8_t *theirs) {
    size_t bytes = BPSR_SEALING_BYTES;
    EVP_PKEY *key = private_key_of(own);
    EVP_PKEY *peer =
        EVP_PKEY_new_raw_public_key_ex(bpsr_tls_library(), "X25519", NULL, theirs, bytes);
    EVP_PKEY_CTX *context = key != NULL && peer != NULL
                                ? EVP_PKEY_CTX_new_from_pkey(bpsr_tls_library(), key, NULL)
                                : NULL;
    bool agreed = context != NULL && EVP_PKEY_derive_init(context) == 1 &&
                  EVP_PKEY_derive_set_peer(context, peer) == 1 &&
                  EVP_PKEY_derive(context, shared, &bytes) == 1;
    EVP_PKEY_CTX_free(context);
    EVP_PKEY_free(peer);
    EVP_PKEY_free(key);
    return agreed;
}

int bpsr_secret_mask(uint8_t secret[BPSR_SEALING_BYTES], const struct bpsr_key_pair *own,
                     const uint8_t their_public_key[BPSR_SEALING_BYTES], struct bpsr_fault *fault) {
    /* The mask is a MAC of both public keys, the lesser first, under what they agree on. */
    uint8_t shared[BPSR_SEALING_BYTES], keys[2][BPSR_SEALING_BYTES], mask[BPSR_SEALING_BYTES];
    bool is_lesser = memcmp(own->public_key, their_public_key, BPSR_SEALING_BYTES) < 0;
    memcpy(keys[is_lesser ? 0 : 1], own->public_key, BPSR_SEALING_BYTES);
    memcpy(keys[is_lesser ? 1 : 0], their_public_key, BPSR_SEALING_BYTES);
    ERR_set_mark();
    bool masked = agree(shared, own, their_public_key) &&
                  bpsr_tls_mac(mask, shared, sizeof shared, keys, sizeof keys);
    ERR_pop_to_mark();
    for (size_t i = 0; masked && i < BPSR_SEALING_BYTES; i++)
        secret[i] ^= mask[i];
    explicit_bzero(shared, sizeof shared);
    explicit_bzero(mask, sizeof mask);
    return masked ? 0 : refuse(fault);
}
