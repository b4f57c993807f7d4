#include "support.h"

#include <inttypes.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/variables.h"

static struct bpsr_settings settings;
static struct bpsr_fault fault;

static void load(const char *const *environment, const char *const *overrides) {
    if (bpsr_settings_load(&settings, environment, overrides, &fault) != 0)
        fail_msg("%s", fault.text);
}

static void refuses(const char *const *environment, int status, const char *part) {
    assert_int_equal(bpsr_settings_load(&settings, environment, NULL, &fault), status);
    assert_int_equal(fault.status, status);
    REQUIRE_MENTION(fault.text, part);
}

static void test_defaults(void **state) {
    (void)state;
    load(NULL, NULL);
    assert_int_equal(settings.root_port, 9000);
    assert_int_equal(settings.io, BPSR_IO_AUTO);
    assert_int_equal(settings.cores, BPSR_UNSET);
    assert_int_equal(settings.machine_count, BPSR_UNSET);
    assert_int_equal(settings.join_timeout_ns, 300 * BPSR_SECOND);
    assert_int_equal(settings.peer_timeout_ns, 10 * BPSR_SECOND);
    assert_int_equal(settings.op_timeout_ns, 1800 * BPSR_SECOND);
    assert_string_equal(settings.token, "");
}

static void test_values_as_people_type_them(void **state) {
    (void)state;
    load(STRINGS("DMLC_NUM_WORKER= 4\r", "DMLC_ROLE=Server", "BPSR_IO=\"libevent\"",
                 "BYTEPS_FORCE_DISTRIBUTED=True", "BYTEPS_PARTITION_BYTES=4 MiB", "BPSR_CORES=AUTO",
                 "BPSR_PEER_TIMEOUT=500ms", "DMLC_PS_ROOT_URI=tcp://[2001:db8::1]:1234",
                 "DMLC_NUM_SERVER=", "BPSR_OP_TIMEOUT=''", "LOCAL_RANK=-1", "DMLC_ENABLE_RDMA=0",
                 "PS_RESEND=anything", "BPSR_CORES_EXTRA=x", "no equals sign"),
         NULL);
    assert_int_equal(settings.machine_count, 4);
    assert_int_equal(settings.role, BPSR_ROLE_SERVER);
    assert_int_equal(settings.io, BPSR_IO_LIBEVENT);
    assert_int_equal(settings.force_distributed, 1);
    assert_int_equal(settings.partition_bytes, 4194304);
    assert_int_equal(settings.cores, BPSR_UNSET);
    assert_int_equal(settings.peer_timeout_ns, 500000000);
    assert_string_equal(settings.root_host, "2001:db8::1");
    assert_int_equal(settings.root_port, 1234);
    assert_int_equal(settings.server_count, BPSR_UNSET);
    assert_int_equal(settings.op_timeout_ns, 1800 * BPSR_SECOND);
    assert_int_equal(settings.launchers[BPSR_TORCHRUN].local_rank, BPSR_UNSET);
}

static void test_the_caller_beats_the_environment_and_a_name_its_alias(void **state) {
    (void)state;
    for (unsigned given = 1; given < 16; given++) {
        const char *caller[] = {given & 1 ? "BPSR_JOB_ID=0" : "BPSR_JOB_ID=",
                                given & 2 ? "BYTEPS_JOB_ID=1" : NULL, NULL};
        const char *environment[] = {
            given & 8 ? "BYTEPS_JOB_ID=3" : "OTHER=", given & 4 ? "BPSR_JOB_ID=2" : NULL, NULL};
        load(environment, caller);
        assert_int_equal(settings.job_id[0], '0' + __builtin_ctz(given));
    }
}

static void test_the_port_may_come_with_the_host(void **state) {
    (void)state;
    load(STRINGS("DMLC_PS_ROOT_PORT=2"), STRINGS("DMLC_PS_ROOT_URI=a:1"));
    assert_int_equal(settings.root_port, 1);
    load(STRINGS("DMLC_PS_ROOT_URI=a:1"), STRINGS("DMLC_PS_ROOT_PORT=2"));
    assert_int_equal(settings.root_port, 2);
    load(STRINGS("DMLC_PS_ROOT_URI=a:2", "DMLC_PS_ROOT_PORT=2"), NULL);
    refuses(STRINGS("DMLC_PS_ROOT_URI=a:1", "DMLC_PS_ROOT_PORT=2"), BPSR_ERR_CONFIG, "once");
}

static void test_errors_name_the_variable_and_what_it_takes(void **state) {
    (void)state;
    refuses(STRINGS("DMLC_NUM_WORKER=two"), BPSR_ERR_CONFIG, "DMLC_NUM_WORKER is \"two\"");
    refuses(STRINGS("DMLC_NUM_WORKER=auto"), BPSR_ERR_CONFIG, "DMLC_NUM_WORKER");
    refuses(STRINGS("DMLC_PS_ROOT_PORT=65536"), BPSR_ERR_CONFIG, "1 to 65535");
    refuses(STRINGS("BPSR_IO=epoll"), BPSR_ERR_CONFIG, "libevent");
    refuses(STRINGS("BPSR_IO=ur"), BPSR_ERR_CONFIG, "BPSR_IO");
    refuses(STRINGS("BYTEPS_LOG_LEVEL=loud"), BPSR_ERR_CONFIG, "BYTEPS_LOG_LEVEL");
    refuses(STRINGS("BPSR_PEER_TIMEOUT=0"), BPSR_ERR_CONFIG, "seconds");
    refuses(STRINGS("BYTEPS_PARTITION_BYTES=0"), BPSR_ERR_CONFIG, "BYTEPS_PARTITION_BYTES");
    refuses(STRINGS("DMLC_PS_ROOT_URI=a b"), BPSR_ERR_CONFIG, "DMLC_PS_ROOT_URI");
    refuses(STRINGS("DMLC_ENABLE_RDMA=multivan"), BPSR_ERR_CONFIG, "ibverbs");
    refuses(STRINGS("BPSR_CORES=\033[2J"), BPSR_ERR_CONFIG, "BPSR_CORES");
    assert_null(strchr(fault.text, '\033'));
    for (const char *const *bad = STRINGS("BPSR_CORE=1", "BPSR_CORES"); *bad != NULL; bad++)
        REQUIRE_STATUS(bpsr_settings_load(&settings, NULL, STRINGS(*bad), &fault), BPSR_ERR_CONFIG);
}

static void test_long_text_is_refused_unless_it_is_another_programs(void **state) {
    (void)state;
    char entry[4096];
    snprintf(entry, sizeof entry, "BPSR_TOKEN=%0*d", BPSR_TOKEN_BYTES - 1, 0);
    load(STRINGS(entry), NULL);
    assert_int_equal(strlen(settings.token), BPSR_TOKEN_BYTES - 1);
    snprintf(entry, sizeof entry, "BPSR_TOKEN=%0*d", BPSR_TOKEN_BYTES, 0);
    refuses(STRINGS(entry), BPSR_ERR_CONFIG, "too long");
    assert_null(strstr(fault.text, "0000"));
    snprintf(entry, sizeof entry, "SLURM_STEP_NODELIST=%04000d", 0);
    load(STRINGS(entry), NULL);
}

static int load_number(const struct bpsr_variable *variable, int64_t number) {
    char entry[128];
    snprintf(entry, sizeof entry, "%s=%" PRId64, variable->name, number);
    int status = bpsr_settings_load_for(~0U, &settings, STRINGS(entry), NULL, &fault);
    if (status == 0)
        assert_memory_equal((char *)&settings + variable->offset, &number, sizeof number);
    else
        REQUIRE_MENTION(fault.text, variable->name);
    return status;
}

static void test_every_row_is_distinct_and_holds_its_range(void **state) {
    (void)state;
    for (size_t row = 0; row < bpsr_variable_count; row++) {
        const struct bpsr_variable *variable = &bpsr_variables[row];
        assert_ptr_equal(bpsr_variable_find(variable->name, strlen(variable->name)), variable);
        if (variable->alias != NULL)
            assert_ptr_equal(bpsr_variable_find(variable->alias, strlen(variable->alias)),
                             variable);
        for (size_t other = 0; other < row && variable->bytes > 0; other++)
            REQUIRE(bpsr_variables[other].bytes == 0 ||
                    bpsr_variables[other].offset != variable->offset);
        if (variable->kind != BPSR_VARIABLE_INTEGER)
            continue;
        assert_int_equal(load_number(variable, variable->least), 0);
        assert_int_equal(load_number(variable, variable->most), 0);
        assert_int_equal(load_number(variable, variable->least - 1), BPSR_ERR_CONFIG);
        if (variable->most < INT64_MAX)
            assert_int_equal(load_number(variable, variable->most + 1), BPSR_ERR_CONFIG);
    }
}

/* Gives "BPSR_TOKEN_FILE=..." for a file in memory. */
static const char *token_file(int fd, const void *content, size_t length) {
    static char entry[64];
    REQUIRE(ftruncate(fd, 0) == 0 && pwrite(fd, content, length, 0) == (ssize_t)length);
    snprintf(entry, sizeof entry, "BPSR_TOKEN_FILE=/proc/self/fd/%d", fd);
    return entry;
}

static void test_the_token_file(void **state) {
    (void)state;
    int fd = memfd_create("token", 0);
    const char *entry = token_file(fd, "stored\n", 7);
    load(STRINGS(entry), NULL);
    assert_string_equal(settings.token, "stored");
    load(STRINGS("BPSR_TOKEN=given"), STRINGS(entry));
    assert_string_equal(settings.token, "stored");
    load(STRINGS(entry), STRINGS("BPSR_TOKEN=given"));
    assert_string_equal(settings.token, "given");
    load(STRINGS(entry, "BPSR_TOKEN=given"), NULL);
    assert_string_equal(settings.token, "given");

    refuses(STRINGS("BPSR_TOKEN_FILE=/nonexistent/token"), BPSR_ERR_CONFIG, "/nonexistent/token");
    refuses(STRINGS("BPSR_TOKEN_FILE=/"), BPSR_ERR_CONFIG, "directory");
    close(fd);
}

static void test_printing_shows_every_variable_but_hides_the_token(void **state) {
    (void)state;
    char *text;
    size_t length;
    load(STRINGS("BPSR_TOKEN=swordfish", "BPSR_IO=URING"), STRINGS("BPSR_PEER_TIMEOUT=1500ms"));
    FILE *out = open_memstream(&text, &length);
    bpsr_settings_print(&settings, out);
    fclose(out);
    assert_null(strstr(text, "swordfish"));
    REQUIRE_MENTION(text, "\nBPSR_TOKEN=(hidden) ");
    REQUIRE_MENTION(text, "\nBPSR_IO=uring ");
    REQUIRE_MENTION(text, "\nBPSR_PEER_TIMEOUT=1.5 ");
    char *rest = text;
    for (size_t row = 0; row < bpsr_variable_count; row++) {
        const char *name = bpsr_variables[row].name, *line = strsep(&rest, "\n");
        REQUIRE(line != NULL && strncmp(line, name, strlen(name)) == 0);
        bool inherited = strcmp(name, "BPSR_TOKEN") == 0 || strcmp(name, "BPSR_IO") == 0;
        bool flagged = strcmp(name, "BPSR_PEER_TIMEOUT") == 0;
        REQUIRE_MENTION(line, inherited ? "# environment" : flagged ? "# flag" : "# default");
    }
    free(text);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_defaults),
        cmocka_unit_test(test_values_as_people_type_them),
        cmocka_unit_test(test_the_caller_beats_the_environment_and_a_name_its_alias),
        cmocka_unit_test(test_the_port_may_come_with_the_host),
        cmocka_unit_test(test_errors_name_the_variable_and_what_it_takes),
        cmocka_unit_test(test_long_text_is_refused_unless_it_is_another_programs),
        cmocka_unit_test(test_every_row_is_distinct_and_holds_its_range),
        cmocka_unit_test(test_the_token_file),
        cmocka_unit_test(test_printing_shows_every_variable_but_hides_the_token),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
