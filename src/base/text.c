#include "base/text.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "base/c_locale.h"

void bpsr_text_copy(char *out, size_t capacity, const char *text) {
    size_t length = strnlen(text, capacity - 1);
    memcpy(out, text, length);
    out[length] = '\0';
}

bool bpsr_text_same(const char *a, const char *b) {
    return strcasecmp_l(a, b, bpsr_c_locale()) == 0;
}

bool bpsr_text_same_start(const char *a, const char *b, size_t length) {
    return strncasecmp_l(a, b, length, bpsr_c_locale()) == 0;
}

void bpsr_text_vformat(char *out, size_t capacity, const char *format, va_list arguments) {
    locale_t hosts = uselocale(bpsr_c_locale());
    vsnprintf(out, capacity, format, arguments);
    uselocale(hosts);
}

void bpsr_text_format(char *out, size_t capacity, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    bpsr_text_vformat(out, capacity, format, arguments);
    va_end(arguments);
}

void bpsr_text_append(char *out, size_t capacity, const char *format, ...) {
    size_t used = strlen(out);
    va_list arguments;
    va_start(arguments, format);
    bpsr_text_vformat(out + used, capacity - used, format, arguments);
    va_end(arguments);
}

static bool is_printable(uint32_t point) {
    bool is_control = point < ' ' || (point >= 0x7f && point <= 0x9f);
    bool moves_text = (point >= 0x2028 && point <= 0x202e) || (point >= 0x2066 && point <= 0x2069);
    return !is_control && !moves_text && (point < 0xd800 || point > 0xdfff) && point <= 0x10ffff;
}

/* The bytes of the printable character at the start of text, or 0. */
static size_t printable_bytes(const char *text) {
    static const uint32_t least[] = {0, 0, 0x80, 0x800, 0x10000};
    uint32_t point = (unsigned char)text[0];
    if (point < 0x80)
        return is_printable(point);
    if (point < 0xc0 || point > 0xf4)
        return 0;
    size_t length = 2 + (point >= 0xe0) + (point >= 0xf0);
    point &= 0x7fU >> length;
    for (size_t i = 1; i < length; i++) {
        if (((unsigned char)text[i] & 0xc0) != 0x80)
            return 0;
        point = point << 6 | ((unsigned char)text[i] & 0x3f);
    }
    return point >= least[length] && is_printable(point) ? length : 0;
}

void bpsr_text_tame(char *text) {
    while (*text != '\0') {
        size_t length = printable_bytes(text);
        if (length == 0)
            *text++ = '?';
        text += length;
    }
}

void bpsr_text_print_quoted(FILE *out, const char *text) {
    fputc('"', out);
    while (*text != '\0') {
        size_t plain = 0;
        for (size_t more; text[plain] != '"' && text[plain] != '\\' &&
                          (more = printable_bytes(text + plain)) > 0;)
            plain += more;
        fwrite(text, 1, plain, out);
        text += plain;
        if (*text == '"' || *text == '\\')
            fprintf(out, "\\%c", *text);
        else if (*text != '\0')
            fputc('?', out);
        text += *text != '\0';
    }
    fputc('"', out);
}

void bpsr_text_append_set(char *out, size_t capacity, const char *noun, uint32_t count,
                          bool (*chosen)(const void *context, uint32_t number),
                          const void *context) {
    enum {
        MOST_SHOWN = 12
    };
    char numbers[MOST_SHOWN * 12] = "";
    uint32_t found = 0;
    for (uint32_t number = 0; number < count; number++) {
        if (chosen(context, number) && ++found <= MOST_SHOWN)
            bpsr_text_append(numbers, sizeof numbers, "%s%u", found > 1 ? ", " : "", number);
    }
    bpsr_text_append(out, capacity, "%s%s %s", noun, bpsr_plural(found), numbers);
    if (found > MOST_SHOWN)
        bpsr_text_append(out, capacity, " and %u more", found - MOST_SHOWN);
}
