/* Shows settings to people. */
#include "base/settings.h"

#include <inttypes.h>
#include <string.h>

#include "base/log.h"
#include "base/text.h"
#include "base/util.h"
#include "base/variables.h"

static void format_value(const struct bpsr_settings *settings, const struct bpsr_variable *variable,
                         char *out, size_t capacity) {
    const char *field = (const char *)settings + variable->offset;
    int64_t value = BPSR_UNSET;
    out[0] = '\0';
    switch (variable->kind) {
    case BPSR_VARIABLE_NO_EFFECT:
        return;
    case BPSR_VARIABLE_SECRET:
        bpsr_text_copy(out, capacity, field[0] != '\0' ? "(hidden)" : "");
        return;
    case BPSR_VARIABLE_TEXT:
    case BPSR_VARIABLE_LABEL:
        bpsr_text_copy(out, capacity, field);
        if (field == settings->node_host && settings->published_port != BPSR_UNSET)
            snprintf(out, capacity, strchr(field, ':') != NULL ? "[%s]:%" PRId64 : "%s:%" PRId64,
                     field, settings->published_port);
        return;
    default:
        memcpy(&value, field, sizeof value);
    }
    if (value == BPSR_UNSET) {
        bpsr_text_copy(out, capacity, variable->initial != NULL ? variable->initial : "");
    } else if (variable->kind == BPSR_VARIABLE_CHOICE) {
        const char *word = variable->choices;
        while (value-- > 0)
            word += strcspn(word, "|") + 1;
        snprintf(out, capacity, "%.*s", (int)strcspn(word, "|"), word);
    } else if (variable->kind == BPSR_VARIABLE_DURATION) {
        bpsr_text_format(out, capacity, "%.10g", bpsr_seconds(value));
    } else if (variable->kind == BPSR_VARIABLE_BYTES && value % BPSR_MIB == 0) {
        snprintf(out, capacity, "%" PRId64 "M", value / BPSR_MIB);
    } else {
        snprintf(out, capacity, "%" PRId64, value);
    }
}

void bpsr_settings_text(const struct bpsr_settings *settings, const char *name, char *out,
                        size_t capacity) {
    format_value(settings, bpsr_variable_find(name, strlen(name)), out, capacity);
}

void bpsr_settings_print(const struct bpsr_settings *settings, FILE *out) {
    static const char *const sources[] = {"default", "environment", "flag"};
    for (size_t row = 0; row < bpsr_variable_count; row++) {
        const struct bpsr_variable *variable = &bpsr_variables[row];
        char value[BPSR_PATH_BYTES];
        format_value(settings, variable, value, sizeof value);
        bpsr_text_tame(value);
        int width = fprintf(out, "%s=%s", variable->name, value);
        fprintf(out, "%*s # %s: %s", width < 36 ? 36 - width : 0, "",
                sources[settings->sources[row]], variable->help);
        if (variable->alias != NULL)
            fprintf(out, " (also %s)", variable->alias);
        fputc('\n', out);
    }
}

enum {
    LONGEST_NAME = 64,
    FARTHEST_TYPO = 3,
    LEAST_STEM = 7,
};

static int64_t edit_distance(const char *typed, size_t length, const char *known) {
    int64_t row[LONGEST_NAME + 1];
    for (size_t i = 0; i <= length; i++)
        row[i] = (int64_t)i;
    for (; *known != '\0'; known++) {
        int64_t diagonal = row[0]++;
        for (size_t i = 1; i <= length; i++) {
            int64_t replaced = diagonal + (typed[i - 1] != *known);
            diagonal = row[i];
            row[i] = bpsr_min(replaced, bpsr_min(row[i], row[i - 1]) + 1);
        }
    }
    return row[length];
}

/* With another prefix, or cut short by a few letters. */
static bool is_slip_for(const char *typed, size_t length, const char *known) {
    const char *rest = memchr(typed, '_', length), *known_rest = strchr(known, '_');
    if (rest == NULL || known_rest == NULL)
        return false;
    size_t rest_length = length - (size_t)(rest - typed);
    return rest_length > LEAST_STEM && strncmp(rest, known_rest, rest_length) == 0 &&
           strlen(known_rest) <= rest_length + FARTHEST_TYPO;
}

const char *bpsr_settings_nearest(const char *name, size_t length) {
    /* Those that keep BytePS's names. */
    static const char *const guesses[][2] = {
        {"BPSR_SCHEDULER", "DMLC_PS_ROOT_URI"}, {"BPSR_RDMA", "DMLC_ENABLE_RDMA"},
        {"BPSR_WORKERS", "DMLC_NUM_WORKER"},    {"BPSR_SERVERS", "DMLC_NUM_SERVER"},
        {"BPSR_ASYNC", "BYTEPS_ENABLE_ASYNC"},
    };
    for (size_t i = 0; i < BPSR_COUNT(guesses); i++) {
        if (strlen(guesses[i][0]) == length && memcmp(guesses[i][0], name, length) == 0)
            return guesses[i][1];
    }

    const char *nearest = NULL;
    int64_t least = FARTHEST_TYPO + 1;
    for (size_t row = 0; row < bpsr_variable_count && length <= LONGEST_NAME; row++) {
        int64_t distance = edit_distance(name, length, bpsr_variables[row].name);
        if (is_slip_for(name, length, bpsr_variables[row].name))
            distance = bpsr_min(distance, 2);
        if (distance < least) {
            least = distance;
            nearest = bpsr_variables[row].name;
        }
    }
    return nearest;
}

static void report_unknown(const char *name, size_t length, const struct bpsr_log *log) {
    const char *nearest = bpsr_settings_nearest(name, length);
    if (nearest != NULL)
        bpsr_log(log, BPSR_LOG_WARNING, "%.*s is not a bpsr variable; did you mean %s?",
                 (int)length, name, nearest);
    else
        bpsr_log(log, BPSR_LOG_INFO, "%.*s is not a bpsr variable; see bpsr-env(7)", (int)length,
                 name);
}

void bpsr_settings_report(const struct bpsr_settings *settings, const char *const *environment,
                          const struct bpsr_log *log) {
    for (size_t row = 0; row < bpsr_variable_count; row++) {
        if (bpsr_variables[row].kind == BPSR_VARIABLE_NO_EFFECT &&
            settings->sources[row] != BPSR_FROM_DEFAULT)
            bpsr_log(log, BPSR_LOG_INFO, "%s has no effect in bpsr", bpsr_variables[row].name);
    }
    for (; environment != NULL && *environment != NULL; environment++) {
        const char *name = *environment;
        size_t length = strcspn(name, "=");
        bool ours = strncmp(name, "BPSR_", 5) == 0 || strncmp(name, "BYTEPS_", 7) == 0 ||
                    strncmp(name, "DMLC_", 5) == 0;
        if (ours && bpsr_variable_find(name, length) == NULL)
            report_unknown(name, length, log);
    }
}
