/* Building sentences in fixed buffers. What doesn't fit is cut off. Nothing here depends on the
 * host program's locale: a decimal point is a point, and I is the capital of i. Any thread. */
#ifndef BPSR_BASE_TEXT_H
#define BPSR_BASE_TEXT_H

#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

#include "base/error.h"

void bpsr_text_copy(char *out, size_t capacity, const char *text);

/* Whether a and b, or their first length bytes, differ at most in the case of ASCII letters. */
bool bpsr_text_same(const char *a, const char *b);
bool bpsr_text_same_start(const char *a, const char *b, size_t length);

/* In place of snprintf and vsnprintf, wherever a fraction may be printed. */
void bpsr_text_format(char *out, size_t capacity, const char *format, ...) BPSR_PRINTF(3, 4);
void bpsr_text_vformat(char *out, size_t capacity, const char *format, va_list arguments)
    BPSR_PRINTF(3, 0);

/* Adds to the string that out already holds. */
void bpsr_text_append(char *out, size_t capacity, const char *format, ...) BPSR_PRINTF(3, 4);

/* Replaces control characters and bytes that are not UTF-8, so that a user's or a peer's text can
 * neither drive a terminal nor spoil a document. */
void bpsr_text_tame(char *text);

/* Writes text, tamed, between double quotes, as JSON and Prometheus both read them. */
void bpsr_text_print_quoted(FILE *out, const char *text);

/* Adds "rank 2", or "ranks 1, 4, 5 and 30 more": those below count that chosen picks. */
void bpsr_text_append_set(char *out, size_t capacity, const char *noun, uint32_t count,
                          bool (*chosen)(const void *context, uint32_t number),
                          const void *context);

/* "s" unless count is 1. */
static inline const char *bpsr_plural(long long count) {
    return count == 1 ? "" : "s";
}

#endif
