#include "support.h"

#include <inttypes.h>

#include "base/parse.h"

typedef bool parser(const char *text, int64_t *value);

static void reads(parser *parse, const char *text, int64_t expected) {
    int64_t value = ~expected;
    if (!parse(text, &value) || value != expected)
        fail_msg("\"%s\" gave %" PRId64 ", not %" PRId64, text, value, expected);
}

static void refuses(parser *parse, const char *const *texts) {
    for (int64_t value; *texts != NULL; texts++) {
        if (parse(*texts, &value))
            fail_msg("\"%s\" was read as %" PRId64, *texts, value);
    }
}

static void test_trimming(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"", ""},       {" \t\r\n", ""},  {" a b \r\n", "a b"},
        {"\"a\"", "a"}, {" ' a' ", " a"}, {"\"a'", "\"a'"},
        {"\"", "\""},   {"''a''", "'a'"}, {"  1234567  ", "1234567"},
    };
    char out[8];
    for (size_t i = 0; i < BPSR_COUNT(cases); i++) {
        assert_true(bpsr_parse_trim(cases[i][0], out, sizeof out));
        assert_string_equal(out, cases[i][1]);
    }
    assert_false(bpsr_parse_trim("12345678", out, sizeof out));
}

static void test_integers(void **state) {
    (void)state;
    reads(bpsr_parse_integer, "+5", 5);
    reads(bpsr_parse_integer, "010", 10);
    reads(bpsr_parse_integer, "9223372036854775807", INT64_MAX);
    reads(bpsr_parse_integer, "-9223372036854775808", INT64_MIN);
    refuses(bpsr_parse_integer, STRINGS("", "-", "four", "4x", "0x10", "1.5", "1,000", "1 2",
                                        "9223372036854775808", "-9223372036854775809"));
}

static void test_reals(void **state) {
    (void)state;
    double value;
    const char *rest;
    assert_true(bpsr_parse_real("-1.25e2", &value, NULL) && value == -125);
    assert_true(bpsr_parse_real(".5 %", &value, &rest) && value == 0.5);
    assert_string_equal(rest, " %");
    for (const char *const *text = STRINGS("", ".", "0,5", "1%", "0x10", "inf", "nan", "1e999");
         *text != NULL; text++)
        assert_false(bpsr_parse_real(*text, &value, NULL));
}

static void test_booleans(void **state) {
    (void)state;
    for (const char *const *text = STRINGS("1", "true", "True", "YES", "on", "2", "-1");
         *text != NULL; text++)
        reads(bpsr_parse_boolean, *text, 1);
    for (const char *const *text = STRINGS("0", "00", "false", "FALSE", "No", "off"); *text != NULL;
         text++)
        reads(bpsr_parse_boolean, *text, 0);
    refuses(bpsr_parse_boolean, STRINGS("", "maybe", "tru", "onn", "1.0"));
}

static void test_bytes(void **state) {
    (void)state;
    reads(bpsr_parse_bytes, "4096000", 4096000);
    reads(bpsr_parse_bytes, "12 B", 12);
    reads(bpsr_parse_bytes, "64k", 65536);
    reads(bpsr_parse_bytes, "4 MiB", 4194304);
    reads(bpsr_parse_bytes, "4mb", 4194304);
    reads(bpsr_parse_bytes, ".5K", 512);
    reads(bpsr_parse_bytes, "2.5G", 2684354560);
    refuses(bpsr_parse_bytes, STRINGS("", "K", ".", "-1", "1.2.3", "4 X", "4MM", "1e6", "1,5M",
                                      "9999999999G", "99999999999999999999"));
}

static void test_durations(void **state) {
    (void)state;
    reads(bpsr_parse_duration, "30", 30000000000);
    reads(bpsr_parse_duration, "0.1", 100000000);
    reads(bpsr_parse_duration, "1.5 s", 1500000000);
    reads(bpsr_parse_duration, "500ms", 500000000);
    reads(bpsr_parse_duration, "5m", 300000000000);
    reads(bpsr_parse_duration, "5MIN", 300000000000);
    reads(bpsr_parse_duration, "2h", 7200000000000);
    refuses(bpsr_parse_duration, STRINGS("", "s", "-1", "inf", "nan", "1h30m", "9999999h"));
}

static void test_random_numbers_read_as_printed(void **state) {
    (void)state;
    struct random random = random_stream(0);
    char text[64];
    for (int i = 0; i < 5000; i++) {
        int64_t number = (int64_t)random_next(&random) >> random_below(&random, 64);
        snprintf(text, sizeof text, "%" PRId64, number);
        reads(bpsr_parse_integer, text, number);
        uint32_t whole = random_below(&random, 4000000), part = random_below(&random, 1000);
        snprintf(text, sizeof text, "%u.%03u", whole, part);
        reads(bpsr_parse_duration, text, ((int64_t)whole * 1000 + part) * 1000000);
        snprintf(text, sizeof text, "%u.%02u MiB", whole, part % 4 * 25);
        reads(bpsr_parse_bytes, text, ((int64_t)whole * 4 + part % 4) * 262144);
    }
}

static void test_endpoints(void **state) {
    (void)state;
    static const struct {
        const char *text, *host;
        int64_t port;
    } cases[] = {
        {"node1", "node1", 7},
        {"node1:1", "node1", 1},
        {"tcp://192.0.2.1:65535", "192.0.2.1", 65535},
        {"[2001:db8::1]:9000", "2001:db8::1", 9000},
        {"[::1]", "::1", 7},
        {"2001:db8::1", "2001:db8::1", 7},
        {"fe80::1%eth0", "fe80::1%eth0", 7},
    };
    char host[16];
    int64_t port;
    for (size_t i = 0; i < BPSR_COUNT(cases); i++) {
        port = 7;
        assert_true(bpsr_parse_endpoint(cases[i].text, host, sizeof host, &port));
        assert_string_equal(host, cases[i].host);
        assert_int_equal(port, cases[i].port);
    }
    const char *const *bad = STRINGS("", ":9000", "a:", "a:0", "a:65536", "a:http", "[::1", "[]",
                                     "[::1]9000", "a b", "a,b", "@name", "sixteen-letters-");
    for (; *bad != NULL; bad++) {
        if (bpsr_parse_endpoint(*bad, host, sizeof host, &port))
            fail_msg("\"%s\" was read as the host \"%s\"", *bad, host);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_trimming),  cmocka_unit_test(test_integers),
        cmocka_unit_test(test_booleans),  cmocka_unit_test(test_bytes),
        cmocka_unit_test(test_durations), cmocka_unit_test(test_random_numbers_read_as_printed),
        cmocka_unit_test(test_endpoints), cmocka_unit_test(test_reals),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
