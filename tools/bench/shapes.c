#include "shapes.h"

#include <ctype.h>
#include <errno.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

#define MAX_ELEMENTS (UINT64_C(1) << 40)

static bool parse_shape(const char *text, uint64_t *count) {
    *count = 1;
    for (char *end; isdigit((unsigned char)*text); text = end + 1) {
        uint64_t extent = strtoull(text, &end, 10);
        if (extent > 0 && *count > MAX_ELEMENTS / extent)
            return false;
        *count *= extent;
        if (*end != 'x')
            return *end == '\0' || isspace((unsigned char)*end);
    }
    return false;
}

static int add_line(struct shapes *shapes, const char *text, const char *path, size_t number,
                    struct bpsr_fault *fault) {
    while (isspace((unsigned char)*text))
        text++;
    if (*text == '\0' || *text == '#')
        return 0;
    uint64_t count;
    if (!parse_shape(text, &count) || shapes->total + count > MAX_ELEMENTS)
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT,
                         "line %zu of %s can't be used; start it with a shape such as 1000 or "
                         "64x3x7x7, and keep the total within 2^40 elements",
                         number, path);
    /* The room doubles at each power of two. */
    if ((shapes->length & (shapes->length - 1)) == 0) {
        size_t *counts = realloc(shapes->counts, (2 * shapes->length + 1) * sizeof *counts);
        if (counts == NULL)
            return bpsr_fail(fault, BPSR_ERR_RESOURCE, "there is no memory for %s; shorten it",
                             path);
        shapes->counts = counts;
    }
    shapes->counts[shapes->length++] = count;
    shapes->total += count;
    return 0;
}

static int unreadable(const char *path, struct bpsr_fault *fault) {
    return bpsr_fail(fault, BPSR_ERR_ARGUMENT, "can't read %s: %s; check --list", path,
                     bpsr_errno_text(errno));
}

int shapes_read(struct shapes *shapes, const char *path, struct bpsr_fault *fault) {
    *shapes = (struct shapes){0};
    FILE *file = fopen(path, "re");
    if (file == NULL)
        return unreadable(path, fault);
    int status = 0;
    char *line = NULL;
    for (size_t number = 1, capacity = 0; status == 0 && getline(&line, &capacity, file) >= 0;)
        status = add_line(shapes, line, path, number++, fault);
    if (status == 0 && ferror(file))
        status = unreadable(path, fault);
    if (status == 0 && shapes->length == 0)
        status = bpsr_fail(fault, BPSR_ERR_ARGUMENT,
                           "%s lists no tensor; give it a line such as 64x3x7x7", path);
    free(line);
    fclose(file);
    if (status != 0) {
        free(shapes->counts);
        *shapes = (struct shapes){0};
    }
    return status;
}
