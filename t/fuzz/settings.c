/* The configuration parsers, and the search for the job that follows them.
 *
 * The input is lines. One that begins with a byte from 0x80 up sets the variable of that row of the
 * table to the rest of the line. One that begins with 1, 2, 3 or 4 is a caller's setting, the token
 * file, bpsr_config.address, or its numbers. Any other is an entry of the environment. */
#include "fuzz.h"

#include "base/log.h"
#include "base/parse.h"
#include "base/text.h"
#include "base/variables.h"
#include "worker/session/identity.h"

enum {
    MOST_LINES = 32,
    FIRST_ROW = 0x80,
};

enum {
    CALLERS_SETTING = 1,
    TOKEN_FILE,
    ADDRESS,
    NUMBERS,
};

struct given {
    const char *environment[MOST_LINES + 1], *overrides[MOST_LINES + 1];
    int environment_count, override_count;
    bpsr_config config;
};

/* With no room to spare, so that a read past its end shows. */
static char *join_text(const char *name, struct input rest) {
    size_t length = strlen(name);
    char *text = sim_allocate(length + rest.length + 1);
    memcpy(text, name, length + 1);
    memcpy(text + length, rest.bytes, rest.length);
    return text;
}

static void parse_as_everything(const char *text) {
    static struct bpsr_cpu_list cpus;
    char small[16];
    int64_t value, port = 1;
    bpsr_parse_integer(text, &value);
    FUZZ_CHECK(!bpsr_parse_boolean(text, &value) || value == 0 || value == 1);
    bpsr_parse_bytes(text, &value);
    bpsr_parse_duration(text, &value);
    FUZZ_CHECK(!bpsr_parse_trim(text, small, sizeof small) || strstr(text, small) != NULL);
    if (bpsr_parse_endpoint(text, small, sizeof small, &port))
        FUZZ_CHECK(strstr(text, small) != NULL && port >= 1 && port <= UINT16_MAX);
    FUZZ_CHECK(bpsr_parse_cpus(text, &cpus) == (cpus.count > 0));
    for (int i = 0; i < cpus.count; i++)
        FUZZ_CHECK(cpus.cpus[i] < BPSR_MAX_CPUS);
}

static const char *read_entry(struct input line) {
    char name[64] = "";
    if (line.length > 0 && line.bytes[0] >= FIRST_ROW)
        snprintf(name, sizeof name,
                 "%s=", bpsr_variables[(take_byte(&line) - FIRST_ROW) % bpsr_variable_count].name);
    const char *entry = join_text(name, line);
    parse_as_everything(entry + strlen(name));
    return entry;
}

static void read_line(struct given *given, struct input line) {
    struct input rest = line;
    switch (take_byte(&rest)) {
    case CALLERS_SETTING:
        given->overrides[given->override_count++] = read_entry(rest);
        break;
    case TOKEN_FILE:
        sim_provide_file(rest.bytes, rest.length);
        break;
    case ADDRESS:
        given->config.address = join_text("", rest);
        break;
    case NUMBERS:
        given->config.rank = (int32_t)take_number(&rest);
        given->config.size = (int32_t)take_number(&rest);
        given->config.external_scheduler = take_byte(&rest) % 2;
        break;
    default:
        given->environment[given->environment_count++] = read_entry(line);
    }
}

static void check_ranges(const struct bpsr_settings *settings) {
    for (size_t row = 0; row < bpsr_variable_count; row++) {
        const struct bpsr_variable *variable = &bpsr_variables[row];
        const char *field = (const char *)settings + variable->offset;
        int64_t value;
        if (variable->kind == BPSR_VARIABLE_INTEGER || variable->kind == BPSR_VARIABLE_BYTES ||
            variable->kind == BPSR_VARIABLE_DURATION) {
            memcpy(&value, field, sizeof value);
            FUZZ_CHECK(value == BPSR_UNSET ||
                       (value >= variable->least && value <= variable->most));
        } else if (variable->bytes > sizeof value) {
            FUZZ_CHECK(memchr(field, '\0', variable->bytes) != NULL);
        }
    }
}

static char *print(const struct bpsr_settings *settings) {
    char *text;
    size_t length;
    FILE *out = open_memstream(&text, &length);
    FUZZ_CHECK(out != NULL);
    bpsr_settings_print(settings, out);
    fclose(out);
    return text;
}

static void check_token_is_hidden(struct bpsr_settings settings) {
    if (settings.token[0] == '\0')
        return;
    char *with_theirs = print(&settings);
    bpsr_text_copy(settings.token, sizeof settings.token, "another");
    char *with_another = print(&settings);
    FUZZ_CHECK(strcmp(with_theirs, with_another) == 0);
    free(with_theirs);
    free(with_another);
}

static void check_identity(const struct bpsr_identity *identity) {
    uint8_t body[sizeof identity->application];
    struct bpsr_application application = identity->application;
    struct bpsr_codec codec = bpsr_writer(body, sizeof body);
    bpsr_code_application(&codec, &application);
    /* Otherwise the scheduler would take a bad setting for a broken protocol. */
    FUZZ_CHECK(!codec.bad);
    FUZZ_CHECK(application.size == BPSR_UNSET ||
               (application.rank >= 0 && application.rank < application.size));
    FUZZ_CHECK(identity->scheduler.host[0] != '\0');
}

static void run(void *argument) {
    struct input *input = argument;
    struct given given = {.config = BPSR_CONFIG_INIT};
    for (int i = 0; i < MOST_LINES && input->length > 0; i++) {
        const uint8_t *end = memchr(input->bytes, '\n', input->length);
        read_line(&given, take_bytes(input, end != NULL ? (size_t)(end - input->bytes) : SIZE_MAX));
        take_byte(input);
    }
    struct bpsr_settings settings;
    struct bpsr_identity identity;
    struct bpsr_fault fault = {0};
    int status = bpsr_settings_load(&settings, given.environment, given.overrides, &fault);
    if (status == 0) {
        struct bpsr_log log = bpsr_log_for(&settings, "fuzzer");
        check_ranges(&settings);
        check_token_is_hidden(settings);
        bpsr_settings_report(&settings, given.environment, &log);
        status = bpsr_identity_find(&identity, &given.config, &settings, &fault);
    }
    sim_say("%s", status == 0 ? "accepted" : fault.text);
    if (status == 0)
        check_identity(&identity);
    else
        FUZZ_CHECK((status == BPSR_ERR_CONFIG || status == BPSR_ERR_UNSUPPORTED) &&
                   fault.status == status && fault.text[0] != '\0');
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length) {
    return fuzz_alone(run, bytes, length);
}
