#include "base/text.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

void bpsr_text_copy(char *out, size_t capacity, const char *text) {
    size_t length = strnlen(text, capacity - 1);
    memcpy(out, text, length);
    out[length] = '\0';
}

void bpsr_text_append(char *out, size_t capacity, const char *format, ...) {
    size_t used = strlen(out);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(out + used, capacity - used, format, arguments);
    va_end(arguments);
}

void bpsr_text_tame(char *text) {
    for (; *text != '\0'; text++) {
        if ((unsigned char)*text < ' ' || *text == '\x7f')
            *text = '?';
    }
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
