/* Building sentences in fixed buffers. What doesn't fit is cut off. Any thread. */
#ifndef BPSR_BASE_TEXT_H
#define BPSR_BASE_TEXT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

#include "base/error.h"

void bpsr_text_copy(char *out, size_t capacity, const char *text);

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
