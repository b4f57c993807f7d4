/* Building documents with Jansson. Any thread.
 *
 * Every call takes over the value that it is given. A value is NULL if memory ran out, and so
 * becomes whatever it is added to. So only the whole document needs a check. */
#ifndef BPSR_BASE_JSON_H
#define BPSR_BASE_JSON_H

#include <jansson.h>
#include <stdbool.h>

#include "base/counters.h"

/* For a user's or a peer's text, which it tames. json_string refuses what isn't UTF-8. */
json_t *bpsr_json_text(const char *text);

/* JSON has no NaN or infinity, so those become null. json_real refuses them. */
json_t *bpsr_json_real(double value);

/* Jansson's integers are signed, so a count of 2^63 or more becomes a real. */
json_t *bpsr_json_count(uint64_t count);

void bpsr_json_append(json_t **array, json_t *item);
void bpsr_json_set(json_t **object, const char *key, json_t *value);

/* Sets a member for each counter. */
void bpsr_json_set_counters(json_t **object, const struct bpsr_counters *counters);

/* Writes the document and a newline. flags are Jansson's; with 0, that makes one line. False if the
 * document is NULL or can't be written, and errno then says why. */
bool bpsr_json_print(FILE *out, json_t *document, size_t flags);

#endif
