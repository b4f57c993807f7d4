#include "base/settings.h"

#include <inttypes.h>
#include <string.h>
#include <unistd.h>

#include "base/parse.h"
#include "base/text.h"
#include "base/token.h"
#include "base/util.h"
#include "base/variables.h"

static bool holds_text(const struct bpsr_variable *variable) {
    return variable->kind == BPSR_VARIABLE_TEXT || variable->kind == BPSR_VARIABLE_SECRET ||
           variable->kind == BPSR_VARIABLE_LABEL;
}

/* The position of word among choices, or BPSR_UNSET. */
static int64_t find_choice(const char *choices, const char *word) {
    for (int64_t index = 0; *choices != '\0'; index++) {
        size_t length = strcspn(choices, "|");
        if (bpsr_text_same_start(choices, word, length) && word[length] == '\0')
            return index;
        choices += length + (choices[length] == '|');
    }
    return BPSR_UNSET;
}

static bool parse_boolean(const struct bpsr_variable *variable, const char *text, int64_t *value) {
    if (bpsr_parse_boolean(text, value))
        return true;
    if (variable->choices == NULL)
        return false;
    *value = find_choice(variable->choices, text) != BPSR_UNSET;
    return *value == 1 || find_choice(variable->off_words, text) != BPSR_UNSET;
}

static bool parse_number(const struct bpsr_variable *variable, const char *text, int64_t *value) {
    bool readable;
    switch (variable->kind) {
    case BPSR_VARIABLE_CHOICE:
        *value = find_choice(variable->choices, text);
        return *value != BPSR_UNSET;
    case BPSR_VARIABLE_BOOLEAN:
        readable = parse_boolean(variable, text, value);
        break;
    case BPSR_VARIABLE_BYTES:
        readable = bpsr_parse_bytes(text, value);
        break;
    case BPSR_VARIABLE_DURATION:
        readable = bpsr_parse_duration(text, value);
        break;
    default:
        readable = bpsr_parse_integer(text, value);
    }
    if (readable)
        return *value >= variable->least && *value <= variable->most;
    *value = BPSR_UNSET;
    return variable->initial != NULL && strcmp(variable->initial, "auto") == 0 &&
           bpsr_text_same(text, "auto");
}

static int refuse(const struct bpsr_variable *variable, const char *name, const char *text,
                  struct bpsr_fault *fault) {
    char accepted[128];
    switch (variable->kind) {
    case BPSR_VARIABLE_CHOICE:
        snprintf(accepted, sizeof accepted, "one of %s", variable->choices);
        break;
    case BPSR_VARIABLE_BOOLEAN:
        snprintf(accepted, sizeof accepted, "1, true, yes or on, or their opposites");
        if (variable->choices != NULL)
            bpsr_text_append(accepted, sizeof accepted, ", or one of %s|%s", variable->choices,
                             variable->off_words);
        break;
    case BPSR_VARIABLE_BYTES:
        snprintf(accepted, sizeof accepted, "a size above 0, such as 4096000 or 4M");
        break;
    case BPSR_VARIABLE_DURATION:
        bpsr_text_format(accepted, sizeof accepted, "%g to %.0f seconds, such as 30, 500ms or 5min",
                         bpsr_seconds(variable->least), bpsr_seconds(variable->most));
        break;
    default:
        snprintf(accepted, sizeof accepted, "a whole number from %" PRId64 " to %" PRId64,
                 variable->least, variable->most);
    }
    bpsr_fail(fault, BPSR_ERR_CONFIG, "%s is \"%.80s\", but it must be %s", name, text, accepted);
    bpsr_text_tame(fault->text);
    return fault->status;
}

static int refuse_length(const struct bpsr_variable *variable, const char *name, const char *text,
                         size_t capacity, struct bpsr_fault *fault) {
    bpsr_fail(fault, BPSR_ERR_CONFIG, "%s is too long: it may have %zu bytes", name, capacity - 1);
    if (variable->kind != BPSR_VARIABLE_SECRET)
        bpsr_text_append(fault->text, sizeof fault->text, ", and \"%.40s...\" has %zu", text,
                         strlen(text));
    bpsr_text_tame(fault->text);
    return fault->status;
}

/* name is the spelling that the user chose. */
static int assign(struct bpsr_settings *settings, const struct bpsr_variable *variable,
                  const char *name, const char *given, struct bpsr_fault *fault) {
    char *field = (char *)settings + variable->offset;
    char text[BPSR_PATH_BYTES];
    int64_t value;
    if (variable->kind == BPSR_VARIABLE_NO_EFFECT)
        return 0;
    size_t capacity = holds_text(variable) ? variable->bytes : sizeof text;
    if (!bpsr_parse_trim(given, text, capacity)) {
        if (variable->kind != BPSR_VARIABLE_LABEL)
            return refuse_length(variable, name, given, capacity, fault);
        bpsr_text_copy(text, capacity, given);
    }
    if (holds_text(variable)) {
        bpsr_text_copy(field, capacity, text);
    } else if (parse_number(variable, text, &value)) {
        memcpy(field, &value, sizeof value);
    } else {
        return refuse(variable, name, text, fault);
    }
    return 0;
}

/* The last value that entries give to name, or NULL if that is blank. */
static const char *look_up(const char *const *entries, const char *name) {
    const char *value = NULL;
    size_t length = name != NULL ? strlen(name) : 0;
    for (; name != NULL && entries != NULL && *entries != NULL; entries++) {
        if (strncmp(*entries, name, length) == 0 && (*entries)[length] == '=')
            value = *entries + length + 1;
    }
    char nothing[1];
    return value == NULL || bpsr_parse_trim(value, nothing, sizeof nothing) ? NULL : value;
}

static int blame(struct bpsr_settings *settings, const char *name, const struct bpsr_fault *fault) {
    settings->refused = name;
    return fault->status;
}

static int load_variable(struct bpsr_settings *settings, size_t row, unsigned readers,
                         const char *const *environment, const char *const *overrides,
                         struct bpsr_fault *fault) {
    const struct bpsr_variable *variable = &bpsr_variables[row];
    bool is_read = variable->readers == 0 || (variable->readers & readers) != 0;
    if (environment == NULL && variable->is_the_users)
        environment = (const char *const *)environ;
    for (int attempt = 0; attempt < 4; attempt++) {
        bool is_callers = attempt < 2;
        const char *name = attempt % 2 == 0 ? variable->name : variable->alias;
        const char *given = look_up(is_callers ? overrides : environment, name);
        if (given == NULL)
            continue;
        struct bpsr_fault refusal;
        if (assign(settings, variable, name, given, &refusal) == 0) {
            settings->sources[row] = is_callers ? BPSR_FROM_CALLER : BPSR_FROM_ENVIRONMENT;
            return 0;
        }
        if (is_read || is_callers) {
            *fault = refusal;
            return blame(settings, name, fault);
        }
    }
    if (variable->initial != NULL)
        return assign(settings, variable, variable->name, variable->initial, fault);
    if (variable->bytes > 0 && !holds_text(variable))
        memcpy((char *)settings + variable->offset, &(int64_t){BPSR_UNSET}, sizeof(int64_t));
    return 0;
}

enum bpsr_source bpsr_settings_source(const struct bpsr_settings *settings, const char *name) {
    return settings->sources[bpsr_variable_find(name, strlen(name)) - bpsr_variables];
}

static int split_root_address(struct bpsr_settings *settings, struct bpsr_fault *fault) {
    char given[BPSR_TEXT_BYTES];
    int64_t port = BPSR_UNSET;
    bpsr_text_copy(given, sizeof given, settings->root_host);
    if (!bpsr_parse_endpoint(given, settings->root_host, sizeof settings->root_host, &port) ||
        given[strspn(given, "0123456789")] == '\0')
        return bpsr_fail(fault, BPSR_ERR_CONFIG,
                         "DMLC_PS_ROOT_URI is \"%s\", but it must be a host, with or without a "
                         "port from 1 to 65535, "
                         "such as node1, 192.0.2.1:9000 or [2001:db8::1]:9000",
                         given);
    enum bpsr_source host_source = bpsr_settings_source(settings, "DMLC_PS_ROOT_URI");
    enum bpsr_source port_source = bpsr_settings_source(settings, "DMLC_PS_ROOT_PORT");
    if (port == BPSR_UNSET || port == settings->root_port || port_source > host_source)
        return 0;
    if (port_source == host_source)
        return bpsr_fail(fault, BPSR_ERR_CONFIG,
                         "DMLC_PS_ROOT_URI is \"%s\", but DMLC_PS_ROOT_PORT is %" PRId64
                         "; give the port once",
                         given, settings->root_port);
    settings->root_port = port;
    return 0;
}

static int split_node_address(struct bpsr_settings *settings, struct bpsr_fault *fault) {
    char given[BPSR_TEXT_BYTES];
    bpsr_text_copy(given, sizeof given, settings->node_host);
    if (bpsr_parse_endpoint(given, settings->node_host, sizeof settings->node_host,
                            &settings->published_port))
        return 0;
    bpsr_fail(fault, BPSR_ERR_CONFIG,
              "DMLC_NODE_HOST is \"%s\", but it must be a host, with or without a port from 1 to "
              "65535, such as node1 or 192.0.2.1:9001",
              given);
    bpsr_text_tame(fault->text);
    return fault->status;
}

int bpsr_settings_load_for(unsigned readers, struct bpsr_settings *settings,
                           const char *const *environment, const char *const *overrides,
                           struct bpsr_fault *fault) {
    memset(settings, 0, sizeof *settings);
    settings->byteps.size = settings->published_port = BPSR_UNSET;
    for (size_t i = 0; i < BPSR_LAUNCHERS; i++)
        settings->launchers[i] =
            (struct bpsr_launcher_view){BPSR_UNSET, BPSR_UNSET, BPSR_UNSET, BPSR_UNSET};
    for (const char *const *entry = overrides; entry != NULL && *entry != NULL; entry++) {
        size_t length = strcspn(*entry, "=");
        if ((*entry)[length] != '=' || bpsr_variable_find(*entry, length) == NULL)
            return bpsr_fail(fault, BPSR_ERR_CONFIG,
                             "the setting \"%.*s\" is not NAME=value with a name from bpsr-env(7)",
                             (int)length, *entry);
    }
    for (size_t row = 0; row < bpsr_variable_count; row++) {
        if (load_variable(settings, row, readers, environment, overrides, fault) != 0)
            return fault->status;
    }
    settings->rdma |= settings->ucx;
    if (settings->root_host[0] != '\0' && split_root_address(settings, fault) != 0)
        return blame(settings, "DMLC_PS_ROOT_URI", fault);
    bool may_serve = (readers & (BPSR_READ_BY_WORKER | BPSR_READ_BY_SERVER)) != 0;
    if (may_serve && settings->node_host[0] != '\0' && split_node_address(settings, fault) != 0)
        return blame(settings, "DMLC_NODE_HOST", fault);
    if (bpsr_settings_source(settings, "BPSR_TOKEN_FILE") >
            bpsr_settings_source(settings, "BPSR_TOKEN") &&
        bpsr_token_read(settings->token, settings->token_file, "BPSR_TOKEN_FILE", fault) != 0)
        return blame(settings, "BPSR_TOKEN_FILE", fault);
    return 0;
}

int bpsr_settings_load(struct bpsr_settings *settings, const char *const *environment,
                       const char *const *overrides, struct bpsr_fault *fault) {
    return bpsr_settings_load_for(BPSR_READ_BY_WORKER, settings, environment, overrides, fault);
}
