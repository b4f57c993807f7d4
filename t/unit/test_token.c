/* Token files: what they may hold, and the making of the default one. */
#include "support.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/token.h"

#define READ(literal) read_bytes(literal, sizeof(literal) - 1)

enum {
    RACERS = 24
};

static char token[BPSR_TOKEN_BYTES];
static struct bpsr_fault fault;
static const struct bpsr_log quiet = {"test", BPSR_LOG_FATAL, false};

static int read_bytes(const void *content, size_t length) {
    char path[64];
    int fd = memfd_create("token", 0);
    REQUIRE(write(fd, content, length) == (ssize_t)length);
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    int status = bpsr_token_read(token, path, "the file", &fault);
    close(fd);
    return status;
}

static void test_any_bytes_make_a_token(void **state) {
    (void)state;
    REQUIRE(READ("\x9c\0\xff\nab\x80") == 0);
    assert_string_equal(token, "\x9c\377ab\x80");
    REQUIRE(READ("\xef\xbb\xbf'p\xc3\xa4ss word'\r\n") == 0);
    assert_string_equal(token, "p\xc3\xa4ssword");
}

static void test_a_file_without_a_token_is_refused_with_the_cause(void **state) {
    (void)state;
    static char large[16 * BPSR_TOKEN_BYTES];
    REQUIRE(READ("") == BPSR_ERR_CONFIG);
    REQUIRE_MENTION(fault.text, "empty");
    REQUIRE(READ("\xff\xfe\r\0\n\0") == BPSR_ERR_CONFIG);
    REQUIRE_MENTION(fault.text, "empty");
    REQUIRE(READ("\xff\xfep\0\xe4\0") == BPSR_ERR_CONFIG);
    REQUIRE_MENTION(fault.text, "UTF-16");
    REQUIRE(READ("\xfe\xff\0p\x01\x42") == BPSR_ERR_CONFIG);
    REQUIRE_MENTION(fault.text, "UTF-16");

    memset(large, 'x', BPSR_TOKEN_BYTES);
    REQUIRE(read_bytes(large, BPSR_TOKEN_BYTES - 1) == 0);
    REQUIRE(read_bytes(large, BPSR_TOKEN_BYTES) == BPSR_ERR_CONFIG);
    REQUIRE_MENTION(fault.text, "too long");
    assert_null(strstr(fault.text, "xxx"));
    /* What lies beyond the part that is read must not be left out in silence. */
    memset(large + 1, ' ', sizeof large - 2);
    REQUIRE(read_bytes(large, sizeof large) == BPSR_ERR_CONFIG);
}

static void test_where_the_default_file_is(void **state) {
    (void)state;
    static const char *const cases[][3] = {
        {"XDG_CONFIG_HOME=/etc/mine", "HOME=/home/me", "/etc/mine/bpsr/token"},
        {"XDG_CONFIG_HOME=", "HOME=/home/me", "/home/me/.config/bpsr/token"},
        {"XDG_CONFIG_HOME=relative", "HOME=/", "/.config/bpsr/token"},
        {"XDG_CONFIG_HOME=", "HOME=", ""},
    };
    static struct bpsr_settings settings;
    char path[BPSR_PATH_BYTES];
    for (size_t i = 0; i < sizeof cases / sizeof cases[0]; i++) {
        const char *environment[] = {cases[i][0], cases[i][1], NULL};
        REQUIRE(bpsr_settings_load(&settings, environment, NULL, &fault) == 0);
        bpsr_token_default_path(path, &settings);
        assert_string_equal(path, cases[i][2]);
    }
    /* A rank that ignores the environment must find the same file as its scheduler. */
    setenv("XDG_CONFIG_HOME", "/etc/mine", 1);
    REQUIRE(bpsr_settings_load(&settings, NULL, NULL, &fault) == 0);
    bpsr_token_default_path(path, &settings);
    assert_string_equal(path, "/etc/mine/bpsr/token");
}

/* Leaves the one token that all got in token, and removes what they made. */
static void race(void) {
    char folder[] = "/tmp/bpsr-token-XXXXXX", path[BPSR_PATH_BYTES];
    int gun[2];
    char(*got)[BPSR_TOKEN_BYTES] =
        mmap(NULL, RACERS * sizeof *got, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    REQUIRE(got != MAP_FAILED && mkdtemp(folder) != NULL && pipe(gun) == 0);
    snprintf(path, sizeof path, "%s/config/bpsr/token", folder);
    REQUIRE(bpsr_token_read_default(token, path, false, &quiet, &fault) == BPSR_ERR_CONFIG);
    for (int i = 0; i < RACERS; i++) {
        if (fork() != 0)
            continue;
        close(gun[1]);
        umask(0);
        _exit(read(gun[0], token, 1) != 0 ||
              bpsr_token_read_default(got[i], path, true, &quiet, &fault) != 0);
    }
    close(gun[0]);
    close(gun[1]);
    for (int i = 0, status; i < RACERS; i++)
        REQUIRE(wait(&status) > 0 && status == 0);

    struct stat file;
    REQUIRE(stat(path, &file) == 0 && (file.st_mode & ACCESSPERMS) == 0600);
    REQUIRE(bpsr_token_read(token, path, "the file", &fault) == 0);
    assert_int_equal(strlen(token), 64);
    for (int i = 0; i < RACERS; i++)
        assert_string_equal(got[i], token);
    munmap(got, RACERS * sizeof *got);
    /* A draft that was left behind would keep its folder from going. */
    for (; strlen(path) >= strlen(folder); *strrchr(path, '/') = '\0')
        REQUIRE(remove(path) == 0);
}

static void test_all_who_start_at_once_get_one_fresh_token(void **state) {
    (void)state;
    char before[BPSR_TOKEN_BYTES] = "";
    for (int round = 0; round < 3; round++) {
        race();
        assert_string_not_equal(token, before);
        memcpy(before, token, sizeof before);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_any_bytes_make_a_token),
        cmocka_unit_test(test_a_file_without_a_token_is_refused_with_the_cause),
        cmocka_unit_test(test_where_the_default_file_is),
        cmocka_unit_test(test_all_who_start_at_once_get_one_fresh_token),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
