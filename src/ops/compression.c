/* Reads a compressor as people type it: METHOD[:K][,OPTION=VALUE]... */
#include <string.h>

#include "base/parse.h"
#include "base/text.h"
#include "base/util.h"
#include "ops/methods.h"

enum {
    TEXT_BYTES = 200
};

#define ONLY(method) (1U << BPSR_METHOD_##method)
#define BIASED (ONLY(ONEBIT) | ONLY(TOPK) | ONLY(RANDOMK))
#define COUNTED (ONLY(TOPK) | ONLY(RANDOMK) | ONLY(DITHERING))

static const struct {
    const char *name;
    enum bpsr_method method;
} names[] = {
    {"none", BPSR_METHOD_NONE},       {"off", BPSR_METHOD_NONE},
    {"fp16", BPSR_METHOD_FLOAT16},    {"float16", BPSR_METHOD_FLOAT16},
    {"bf16", BPSR_METHOD_BFLOAT16},   {"bfloat16", BPSR_METHOD_BFLOAT16},
    {"int8", BPSR_METHOD_INT8},       {"onebit", BPSR_METHOD_ONEBIT},
    {"1bit", BPSR_METHOD_ONEBIT},     {"topk", BPSR_METHOD_TOPK},
    {"randomk", BPSR_METHOD_RANDOMK}, {"dithering", BPSR_METHOD_DITHERING},
};

const char *bpsr_method_name(enum bpsr_method method) {
    for (size_t i = 0; i < BPSR_COUNT(names); i++) {
        if (names[i].method == method)
            return names[i].name;
    }
    return NULL;
}

enum option {
    OPTION_K,
    OPTION_SEED,
    OPTION_FEEDBACK,
    OPTION_SCALING,
    OPTION_PARTITION,
    OPTION_NORMALIZE,
};

static const struct {
    const char *name;
    const char *users, *values; /* For sentences. */
    uint32_t methods, flag;
    const char *off, *on; /* Besides 0 and 1. */
} options[] = {
    [OPTION_K] = {"k", "topk, randomk and dithering",
                  "a number, such as 0.01 or 4, or a percentage below 100", .methods = COUNTED},
    [OPTION_SEED] = {"seed", "randomk and dithering", "a whole number from 0 to 4294967295",
                     .methods = ONLY(RANDOMK) | ONLY(DITHERING)},
    [OPTION_FEEDBACK] = {"ef", "a compressor", "0 or 1", ~ONLY(NONE), BPSR_COMPRESSOR_FEEDBACK,
                         "none", "vanilla"},
    [OPTION_SCALING] = {"scaling", "onebit", "0 or 1", ONLY(ONEBIT), BPSR_COMPRESSOR_UNSCALED, "0",
                        "1"},
    [OPTION_PARTITION] = {"partition", "dithering", "linear or natural", ONLY(DITHERING),
                          BPSR_COMPRESSOR_NATURAL, "linear", "natural"},
    [OPTION_NORMALIZE] = {"normalize", "dithering", "max or l2", ONLY(DITHERING),
                          BPSR_COMPRESSOR_L2, "max", "l2"},
};

struct reading {
    struct bpsr_compression compression;
    uint32_t given;                 /* A bit for each option. */
    char problem[BPSR_FAULT_BYTES]; /* Empty while there is none. */
};

#define COMPLAIN(reading, ...)                                                                     \
    (bpsr_text_append((reading)->problem, sizeof((reading)->problem), __VA_ARGS__), false)

/* "4", "0.01", "1e-2" or "1%". */
static bool read_k(struct reading *reading, const char *text) {
    double *k = &reading->compression.k;
    const char *rest;
    bool is_read = bpsr_parse_real(text, k, &rest) && *k >= 0;
    bool is_percent = strcmp(rest + strspn(rest, " "), "%") == 0;
    if (!is_read || (*rest != '\0' && !is_percent) || (is_percent && *k > 100))
        return COMPLAIN(reading, "k must be %s", options[OPTION_K].values);
    *k /= is_percent ? 100 : 1;
    /* As a share it is everything, and as BytePS's count next to nothing. */
    if (*k == 1 && (is_percent || (reading->compression.method != BPSR_METHOD_DITHERING &&
                                   strpbrk(text, ".eE") != NULL)))
        return COMPLAIN(reading, "a share must be below 1, or 100%%; to keep every element use "
                                 "none, and for a count of one write 1");
    return true;
}

static bool read_value(struct bpsr_compression *compression, enum option option, const char *text) {
    int64_t value;
    if (option == OPTION_SEED) {
        bool is_read = bpsr_parse_integer(text, &value) && value >= 0 && value <= UINT32_MAX;
        compression->seed = (uint32_t)value;
        return is_read;
    }
    if (bpsr_text_same(text, options[option].on) || bpsr_text_same(text, options[option].off))
        value = bpsr_text_same(text, options[option].on);
    else if (bpsr_parse_integer(text, &value) ? value != 0 && value != 1
                                              : !bpsr_parse_boolean(text, &value))
        return false;
    compression->flags &= ~options[option].flag;
    if ((value != 0) != (option == OPTION_SCALING))
        compression->flags |= options[option].flag;
    return true;
}

static bool read_option(struct reading *reading, const char *name, const char *value) {
    for (enum option option = 0; option < BPSR_COUNT(options); option++) {
        if (!bpsr_text_same(name, options[option].name))
            continue;
        name = options[option].name;
        if (!(options[option].methods & (1U << reading->compression.method)))
            return COMPLAIN(reading, "%s is only for %s", name, options[option].users);
        if (reading->given & (1U << option))
            return COMPLAIN(reading, "it gives %s twice", name);
        reading->given |= 1U << option;
        if (option == OPTION_K)
            return read_k(reading, value);
        return read_value(&reading->compression, option, value) ||
               COMPLAIN(reading, "%s must be %s", name, options[option].values);
    }
    if (bpsr_text_same(name, "momentum"))
        return COMPLAIN(reading, "momentum is an option of the call, not of the compressor");
    if (*name >= '0' && *name <= '9')
        return COMPLAIN(reading, "k follows a colon and has a decimal point, as in topk:0.01");
    return COMPLAIN(reading, "the options are ef, seed, scaling, partition and normalize, "
                             "as in topk:0.01,ef=0");
}

static bool read_method(struct reading *reading, char *name) {
    char *end = name;
    for (const char *from = name; *from != '\0'; from++)
        if (strchr("-_ ", *from) == NULL)
            *end++ = *from;
    *end = '\0';
    for (size_t i = 0; i < BPSR_COUNT(names); i++) {
        if (bpsr_text_same(name, names[i].name)) {
            reading->compression.method = names[i].method;
            if (BIASED & (1U << names[i].method))
                reading->compression.flags = BPSR_COMPRESSOR_FEEDBACK;
            return true;
        }
    }
    return COMPLAIN(reading, "the compressors are none, bf16, fp16, int8, onebit, topk:K, "
                             "randomk:K and dithering:K");
}

static bool check_whole(struct reading *reading) {
    const struct bpsr_compression *compression = &reading->compression;
    double k = compression->k;
    bool is_whole = k >= 1 && k <= UINT32_MAX && k == (uint32_t)k;
    if (compression->method == BPSR_METHOD_DITHERING) {
        int most = compression->flags & BPSR_COMPRESSOR_NATURAL ? BPSR_MAX_NATURAL_LEVELS
                                                                : BPSR_MAX_LINEAR_LEVELS;
        if (!is_whole || k > most)
            return COMPLAIN(reading, "it needs from 1 to %d levels, as in dithering:4", most);
        if ((compression->flags & BPSR_COMPRESSOR_L2) &&
            (compression->flags & BPSR_COMPRESSOR_FEEDBACK))
            return COMPLAIN(reading, "error feedback diverges with the l2 norm; "
                                     "use ef=0 or normalize=max");
    } else if ((COUNTED & (1U << compression->method)) && !is_whole && !(k > 0 && k < 1)) {
        return COMPLAIN(reading, "it needs a share between 0 and 1 or a whole count, as in %s:0.01",
                        compression->method == BPSR_METHOD_TOPK ? "topk" : "randomk");
    }
    return true;
}

static bool read_items(struct reading *reading, char *text) {
    for (bool is_first = true; text != NULL; is_first = false) {
        char *value = strsep(&text, ",;"), *name = strsep(&value, ":=");
        bpsr_parse_trim(name, name, TEXT_BYTES);
        if (value != NULL)
            bpsr_parse_trim(value, value, TEXT_BYTES);
        if (*name == '\0' && value == NULL && (!is_first || text == NULL))
            continue;
        if (is_first ? !read_method(reading, name) ||
                           (value != NULL && !read_option(reading, "k", value))
                     : !read_option(reading, name, value != NULL ? value : ""))
            return false;
    }
    return check_whole(reading);
}

int bpsr_compression_parse(struct bpsr_compression *compression, const char *text, const char *what,
                           struct bpsr_fault *fault) {
    struct reading reading = {0};
    char copy[TEXT_BYTES];
    if (bpsr_parse_trim(text, copy, sizeof(copy)) ? read_items(&reading, copy)
                                                  : COMPLAIN(&reading, "that is too long")) {
        *compression = reading.compression;
        return 0;
    }
    bpsr_text_copy(copy, sizeof(copy), text);
    bpsr_text_tame(copy);
    return bpsr_fail(fault, BPSR_ERR_ARGUMENT, "%s is \"%s\", but %s", what, copy, reading.problem);
}
