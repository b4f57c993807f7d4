/* OpenSSL is the real one, but its random numbers follow the seed. What the engine keeps of it
 * counts as the process's memory, so that it can leak or be refused, and a crash leaves nothing. */
#define OPENSSL_SUPPRESS_DEPRECATED
#include "internal.h"

#include <openssl/rand.h>
#include <openssl/ssl.h>

#include "net/tls.h"

static struct dice dice;

static int give_bytes(unsigned char *bytes, int count) {
    for (int i = 0; i < count; i++)
        bytes[i] = (unsigned char)dice_roll(&dice);
    return 1;
}

void openssl_begin(uint64_t seed) {
    static const RAND_METHOD method = {.bytes = give_bytes};
    /* Starting it draws numbers too, which only the first run would do. */
    if (!RAND_set_rand_method(&method) || bpsr_tls_library() == NULL)
        sim_fail("OpenSSL can't start");
    dice.state = seed;
}

static void free_ssl(void *ssl) {
    SSL_free(ssl);
}

LIBC(SSL *, SSL_new, (SSL_CTX * context)) {
    return memory_is_refused() ? NULL : memory_lend_object(SSL_new(context), free_ssl);
}

LIBC(void, SSL_free, (SSL * ssl)) {
    memory_forget(ssl);
    SSL_free(ssl);
}

static void free_cipher(void *cipher) {
    EVP_CIPHER_CTX_free(cipher);
}

LIBC(EVP_CIPHER_CTX *, EVP_CIPHER_CTX_new, (void)) {
    return memory_is_refused() ? NULL : memory_lend_object(EVP_CIPHER_CTX_new(), free_cipher);
}

LIBC(void, EVP_CIPHER_CTX_free, (EVP_CIPHER_CTX * cipher)) {
    memory_forget(cipher);
    EVP_CIPHER_CTX_free(cipher);
}
