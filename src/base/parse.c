#include "base/parse.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/c_locale.h"
#include "base/text.h"
#include "base/util.h"

static const char blanks[] = " \t\r\n\v\f";

struct unit {
    const char *suffix;
    int64_t factor;
};

static bool copy_span(const char *text, size_t length, char *out, size_t capacity) {
    if (length >= capacity)
        return false;
    memmove(out, text, length);
    out[length] = '\0';
    return true;
}

bool bpsr_parse_trim(const char *text, char *out, size_t capacity) {
    text += strspn(text, blanks);
    size_t length = strlen(text);
    while (length > 0 && strchr(blanks, text[length - 1]) != NULL)
        length--;
    if (length >= 2 && (text[0] == '"' || text[0] == '\'') && text[length - 1] == text[0]) {
        text++;
        length -= 2;
    }
    return copy_span(text, length, out, capacity);
}

bool bpsr_parse_integer(const char *text, int64_t *value) {
    char *end;
    errno = 0;
    *value = strtoll(text, &end, 10);
    return end != text && *end == '\0' && errno == 0;
}

bool bpsr_parse_real(const char *text, double *value, const char **rest) {
    char *end;
    *value = strtod_l(text, &end, bpsr_c_locale());
    if (rest != NULL)
        *rest = end;
    bool is_decimal = end != text && end <= text + strspn(text, "+-.0123456789eE");
    return is_decimal && isfinite(*value) && (rest != NULL || *end == '\0');
}

bool bpsr_parse_boolean(const char *text, int64_t *value) {
    static const char *const words[] = {"false", "true", "no", "yes", "off", "on", "n", "y"};
    for (size_t i = 0; i < BPSR_COUNT(words); i++) {
        if (bpsr_text_same(text, words[i])) {
            *value = (int64_t)(i % 2);
            return true;
        }
    }
    bool readable = bpsr_parse_integer(text, value);
    *value = *value != 0;
    return readable;
}

/* Not through a double, which would round large sizes and long times. */
static bool parse_scaled(const char *text, const struct unit *units, size_t unit_count,
                         int64_t *value) {
    long double number = 0, divisor = 1;
    int digits = 0;
    for (bool fraction = false;; text++) {
        if (*text >= '0' && *text <= '9') {
            number = number * 10 + (*text - '0');
            divisor *= fraction ? 10 : 1;
            digits++;
        } else if (*text == '.' && !fraction) {
            fraction = true;
        } else {
            break;
        }
    }
    text += strspn(text, blanks);
    for (size_t i = 0; i < unit_count && digits > 0 && digits < 40; i++) {
        if (!bpsr_text_same(text, units[i].suffix))
            continue;
        number = number * units[i].factor / divisor + 0.5L;
        if (number >= 9e18L)
            return false;
        *value = (int64_t)number;
        return true;
    }
    return false;
}

bool bpsr_parse_bytes(const char *text, int64_t *bytes) {
    static const struct unit units[] = {
        {"", 1},           {"B", 1},         {"K", BPSR_KIB},  {"KB", BPSR_KIB},  {"KiB", BPSR_KIB},
        {"Ki", BPSR_KIB},  {"Mi", BPSR_MIB}, {"Gi", BPSR_GIB}, {"M", BPSR_MIB},   {"MB", BPSR_MIB},
        {"MiB", BPSR_MIB}, {"G", BPSR_GIB},  {"GB", BPSR_GIB}, {"GiB", BPSR_GIB},
    };
    return parse_scaled(text, units, BPSR_COUNT(units), bytes);
}

bool bpsr_parse_duration(const char *text, int64_t *nanoseconds) {
    static const struct unit units[] = {
        {"", BPSR_SECOND},       {"s", BPSR_SECOND},        {"ms", BPSR_MILLISECOND},
        {"m", 60 * BPSR_SECOND}, {"min", 60 * BPSR_SECOND}, {"h", 3600 * BPSR_SECOND},
    };
    return parse_scaled(text, units, BPSR_COUNT(units), nanoseconds);
}

bool bpsr_parse_endpoint(const char *text, char *host, size_t capacity, int64_t *port) {
    if (bpsr_text_same_start(text, "tcp://", 6))
        text += 6;
    const char *host_end = text + strlen(text), *colon = strchr(text, ':');
    if (text[0] == '[') {
        host_end = strchr(++text, ']');
        if (host_end == NULL || (host_end[1] != '\0' && host_end[1] != ':'))
            return false;
        colon = host_end[1] == ':' ? host_end + 1 : NULL;
    } else if (colon != NULL && strchr(colon + 1, ':') != NULL) {
        colon = NULL; /* A bare IPv6 address. */
    } else if (colon != NULL) {
        host_end = colon;
    }
    if (colon != NULL && !(bpsr_parse_integer(colon + 1, port) && *port >= 1 && *port <= 65535))
        return false;
    return host_end != text && copy_span(text, (size_t)(host_end - text), host, capacity) &&
           strpbrk(host, " \t/,;@\"'[]") == NULL;
}

/* Moves text past a CPU's number and the blanks around it. Negative if there is none. */
static long take_cpu(const char **text) {
    char *end;
    *text += strspn(*text, blanks);
    if (**text < '0' || **text > '9')
        return -1;
    long cpu = strtol(*text, &end, 10);
    *text = end + strspn(end, blanks);
    return cpu < BPSR_MAX_CPUS ? cpu : -1;
}

bool bpsr_parse_next_name(const char **list, char *name, size_t capacity) {
    *list += strspn(*list, ", \t");
    size_t length = strcspn(*list, ", \t");
    snprintf(name, capacity, "%.*s", (int)length, *list);
    *list += length;
    return length > 0;
}

bool bpsr_parse_cpus(const char *text, struct bpsr_cpu_list *list) {
    list->count = 0;
    for (int count = 0;; text++) {
        long first = take_cpu(&text), last = first;
        if (*text == '-') {
            text++;
            last = take_cpu(&text);
        }
        if (first < 0 || last < first || last - first >= BPSR_MAX_CPUS - count)
            return false;
        while (first <= last)
            list->cpus[count++] = (uint16_t)first++;
        if (*text != ',') {
            list->count = *text == '\0' ? count : 0;
            return list->count > 0;
        }
    }
}
