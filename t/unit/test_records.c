/* bpsr's records against OpenSSL's own SSL_read and SSL_write, after a real handshake. */
#include "support.h"

#include <errno.h>
#include <openssl/err.h>
#include <openssl/ssl.h>

#include "net/records.h"

enum {
    MOST_BYTES = 100000,
    MOST_RECORD_BYTES = BPSR_RECORD_CONTENT_BYTES + BPSR_RECORD_ADDED_BYTES,
};

static const uint8_t key[BPSR_SECRET_BYTES] = {1}, other_key[BPSR_SECRET_BYTES] = {2};

static struct bpsr_tls end_with(bool is_client, const uint8_t *its_key, const char *identity) {
    REQUIRE(bpsr_tls_library() != NULL);
    return (struct bpsr_tls){.is_client = is_client,
                             .key = its_key,
                             .identity = identity,
                             .identity_bytes = strlen(identity)};
}

/* The client is the first of each pair. */
static void shake_hands(struct bpsr_tls ends[2], enum bpsr_tls_outcome outcomes[2]) {
    uint8_t buffer[1024];
    size_t bytes = 0;
    int turn = 0;
    outcomes[0] = outcomes[1] = BPSR_TLS_CONTINUES;
    do {
        outcomes[turn] = bpsr_tls_advance(&ends[turn], buffer, sizeof buffer, &bytes);
        turn = !turn;
    } while (bytes > 0);
    assert_int_equal(ERR_peek_error(), 0);
}

/* The client's stream is bpsr's, and the server's stays OpenSSL's. */
struct pair {
    struct bpsr_tls ends[2];
    struct bpsr_cipher sealer, opener;
    SSL *reference;
};

static struct pair *connect_pair(void) {
    struct pair *pair = allocate(sizeof *pair);
    enum bpsr_tls_outcome outcomes[2];
    for (int i = 0; i < 2; i++)
        pair->ends[i] = end_with(i == 0, key, "greetings");
    shake_hands(pair->ends, outcomes);
    REQUIRE(outcomes[0] == BPSR_TLS_DONE && outcomes[1] == BPSR_TLS_DONE);
    REQUIRE(bpsr_cipher_start(&pair->sealer, pair->ends[0].socket.sending, true));
    REQUIRE(bpsr_cipher_start(&pair->opener, pair->ends[0].socket.receiving, false));
    pair->reference = pair->ends[1].ssl;
    return pair;
}

static void end_pair(struct pair *pair) {
    bpsr_cipher_end(&pair->sealer);
    bpsr_cipher_end(&pair->opener);
    for (int i = 0; i < 2; i++)
        bpsr_tls_end(&pair->ends[i]);
    free(pair);
}

/* False if OpenSSL has written none. */
static bool next_record(struct pair *pair, uint8_t record[MOST_RECORD_BYTES]) {
    BIO *written = SSL_get_wbio(pair->reference);
    if (BIO_read(written, record, BPSR_RECORD_HEADER_BYTES) <= 0)
        return false;
    REQUIRE(bpsr_record_is_plausible(record));
    int rest = (int)bpsr_record_bytes(record) - BPSR_RECORD_HEADER_BYTES;
    REQUIRE(BIO_read(written, record + BPSR_RECORD_HEADER_BYTES, rest) == rest);
    return true;
}

static void check_reference_reads(struct pair *pair, const struct msghdr *plain, size_t capacity,
                                  const uint8_t *expected, size_t *bytes) {
    static uint8_t got[MOST_BYTES];
    uint8_t *records = allocate(capacity);
    struct bpsr_sealed sealed;
    REQUIRE(bpsr_cipher_seal(&pair->sealer, plain, records, capacity, &sealed));
    BIO_write(SSL_get_rbio(pair->reference), records, (int)sealed.bytes);
    *bytes = 0;
    for (size_t more; SSL_read_ex(pair->reference, got + *bytes, sizeof got - *bytes, &more);)
        *bytes += more;
    REQUIRE(*bytes > 0 && *bytes == sealed.plain_bytes && memcmp(got, expected, *bytes) == 0);
    free(records);
}

static void test_openssl_reads_what_is_sealed_from_any_vectors(void **state) {
    (void)state;
    static const uint32_t bounds[] = {1, 20, 300, 17000};
    static uint8_t bytes[MOST_BYTES];
    struct pair *pair = connect_pair();
    struct random random = random_stream(0);
    random_fill(&random, bytes, sizeof bytes);
    for (int round = 0; round < 200; round++) {
        struct iovec vectors[5];
        size_t total = 0, taken;
        for (size_t i = 0; i < BPSR_COUNT(vectors); total += vectors[i++].iov_len)
            vectors[i] = (struct iovec){
                bytes + total, 1 + random_below(&random, bounds[random_below(&random, 4)])};
        size_t fitting = round % 2 ? total : 1 + random_below(&random, (uint32_t)total);
        check_reference_reads(pair, &(struct msghdr){.msg_iov = vectors, .msg_iovlen = 5},
                              bpsr_sealed_bytes(fitting), bytes, &taken);
        assert_in_range(taken, fitting, total);
    }
    end_pair(pair);
}

static void test_a_sender_renews_its_key_and_openssl_follows(void **state) {
    (void)state;
    struct pair *pair = connect_pair();
    struct bpsr_cipher first = pair->sealer;
    for (uint32_t i = 0; i < BPSR_RECORDS_PER_KEY + 3; i++) {
        size_t taken;
        struct iovec vector = {&i, sizeof i};
        check_reference_reads(pair, &(struct msghdr){.msg_iov = &vector, .msg_iovlen = 1},
                              bpsr_sealed_bytes(sizeof i), (uint8_t *)&i, &taken);
    }
    assert_int_equal(pair->sealer.sequence, 3);
    assert_memory_not_equal(pair->sealer.secret, first.secret, sizeof first.secret);
    end_pair(pair);
}

static void test_what_openssl_writes_is_opened_through_renewals_and_padding(void **state) {
    (void)state;
    static uint8_t bytes[MOST_BYTES], record[MOST_RECORD_BYTES];
    static uint8_t content[BPSR_RECORD_CONTENT_BYTES + 1];
    struct pair *pair = connect_pair();
    struct random random = random_stream(1);
    for (int round = 0; round < 30; round++) {
        int length = 1 + (int)random_below(&random, round % 2 ? 100 : MOST_BYTES), opened = 0;
        random_fill(&random, bytes, length);
        bytes[length - 1] = 0;
        REQUIRE(SSL_set_block_padding(pair->reference, round % 5 == 0 ? 512 : 0));
        REQUIRE(round % 3 != 0 || SSL_key_update(pair->reference, SSL_KEY_UPDATE_NOT_REQUESTED));
        REQUIRE(SSL_write(pair->reference, bytes, length) == length);
        for (int more; next_record(pair, record); opened += more) {
            more = bpsr_cipher_open(&pair->opener, record, content);
            REQUIRE(more >= 0 && memcmp(content, bytes + opened, more) == 0);
        }
        assert_int_equal(opened, length);
    }
    end_pair(pair);
}

static void test_a_record_with_any_bit_changed_or_out_of_turn_is_refused(void **state) {
    (void)state;
    static uint8_t records[2][MOST_RECORD_BYTES], content[BPSR_RECORD_CONTENT_BYTES + 1];
    struct pair *pair = connect_pair();
    for (int i = 0; i < 2; i++)
        REQUIRE(SSL_write(pair->reference, "gradient", 8) == 8 && next_record(pair, records[i]));
    for (size_t bit = 0; bit < 8 * bpsr_record_bytes(records[1]); bit++) {
        records[0][bit / 8] ^= 1 << bit % 8;
        pair->opener.sequence = 0;
        REQUIRE(!bpsr_record_is_plausible(records[0]) ||
                bpsr_cipher_open(&pair->opener, records[0], content) == -EBADMSG);
        records[0][bit / 8] ^= 1 << bit % 8;
    }
    pair->opener.sequence = 0;
    assert_int_equal(bpsr_cipher_open(&pair->opener, records[1], content), -EBADMSG);
    pair->opener.sequence = 0;
    assert_int_equal(bpsr_cipher_open(&pair->opener, records[0], content), 8);
    assert_int_equal(bpsr_cipher_open(&pair->opener, records[0], content), -EBADMSG);
    end_pair(pair);
}

static void test_each_stream_and_direction_of_each_handshake_has_its_own_secret(void **state) {
    (void)state;
    struct pair *pairs[] = {connect_pair(), connect_pair()};
    const uint8_t *secrets[8];
    for (size_t i = 0; i < 2; i++) {
        const struct bpsr_tls *client = &pairs[i]->ends[0], *server = &pairs[i]->ends[1];
        assert_memory_equal(client->fabric.sending, server->fabric.receiving, BPSR_SECRET_BYTES);
        assert_memory_equal(client->fabric.receiving, server->fabric.sending, BPSR_SECRET_BYTES);
        assert_int_equal(SSL_get_negotiated_group(server->ssl), NID_X25519);
        secrets[4 * i] = client->socket.sending;
        secrets[4 * i + 1] = client->socket.receiving;
        secrets[4 * i + 2] = client->fabric.sending;
        secrets[4 * i + 3] = client->fabric.receiving;
    }
    for (size_t i = 0; i < BPSR_COUNT(secrets); i++) {
        for (size_t j = 0; j < i; j++)
            assert_memory_not_equal(secrets[i], secrets[j], BPSR_SECRET_BYTES);
    }
    end_pair(pairs[0]);
    end_pair(pairs[1]);
}

static void test_both_ends_tell_another_key_from_other_greetings(void **state) {
    (void)state;
    for (int keys_differ = 0; keys_differ < 2; keys_differ++) {
        struct bpsr_tls ends[] = {end_with(true, key, "ours"),
                                  keys_differ ? end_with(false, other_key, "ours")
                                              : end_with(false, key, "hers")};
        enum bpsr_tls_outcome outcomes[2];
        shake_hands(ends, outcomes);
        for (int i = 0; i < 2; i++) {
            assert_int_equal(outcomes[i], keys_differ ? BPSR_TLS_KEY_DIFFERS : BPSR_TLS_FAILED);
            bpsr_tls_end(&ends[i]);
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_openssl_reads_what_is_sealed_from_any_vectors),
        cmocka_unit_test(test_a_sender_renews_its_key_and_openssl_follows),
        cmocka_unit_test(test_what_openssl_writes_is_opened_through_renewals_and_padding),
        cmocka_unit_test(test_a_record_with_any_bit_changed_or_out_of_turn_is_refused),
        cmocka_unit_test(test_each_stream_and_direction_of_each_handshake_has_its_own_secret),
        cmocka_unit_test(test_both_ends_tell_another_key_from_other_greetings),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
