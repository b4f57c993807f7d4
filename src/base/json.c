#include "base/json.h"

#include <errno.h>
#include <math.h>
#include <string.h>

#include "base/text.h"

enum {
    DIGITS = 16 /* Enough for microseconds of Unix time. One more would show rounding errors. */
};

json_t *bpsr_json_text(const char *text) {
    char *tamed = strdup(text);
    if (tamed == NULL)
        return NULL;
    bpsr_text_tame(tamed);
    json_t *string = json_string(tamed);
    free(tamed);
    return string;
}

json_t *bpsr_json_real(double value) {
    return isfinite(value) ? json_real(value) : json_null();
}

json_t *bpsr_json_count(uint64_t count) {
    return count <= INT64_MAX ? json_integer((json_int_t)count) : json_real((double)count);
}

void bpsr_json_append(json_t **array, json_t *item) {
    if (json_array_append_new(*array, item) == 0)
        return;
    json_decref(*array);
    *array = NULL;
}

void bpsr_json_set(json_t **object, const char *key, json_t *value) {
    if (json_object_set_new(*object, key, value) == 0)
        return;
    json_decref(*object);
    *object = NULL;
}

void bpsr_json_set_counters(json_t **object, const struct bpsr_counters *counters) {
#define SET_COUNTER(name) bpsr_json_set(object, #name, bpsr_json_count(counters->name));
    BPSR_COUNTERS(SET_COUNTER)
#undef SET_COUNTER
}

bool bpsr_json_print(FILE *out, json_t *document, size_t flags) {
    if (document == NULL) {
        errno = ENOMEM;
        return false;
    }
    int status = json_dumpf(document, out, flags | JSON_REAL_PRECISION(DIGITS));
    json_decref(document);
    return status == 0 && fputc('\n', out) != EOF;
}
