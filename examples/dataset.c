#include "dataset.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <zlib.h>

enum {
    IDX_OF_BYTES = 0x800, /* The first word is this plus the number of dimensions. */
    MAX_ITEMS = 1000000,
};

/* Big-endian; 0 at the end of the file. */
static uint32_t read_word(gzFile file) {
    uint8_t bytes[4];
    if (gzread(file, bytes, sizeof bytes) != sizeof bytes)
        return 0;
    return (uint32_t)bytes[0] << 24 | (uint32_t)bytes[1] << 16 | (uint32_t)bytes[2] << 8 | bytes[3];
}

/* A file of 1 dimension holds labels, and one of 3 holds images. NULL if it is damaged. */
static uint8_t *read_items(gzFile file, uint32_t dimensions, size_t *count) {
    if (read_word(file) != IDX_OF_BYTES + dimensions)
        return NULL;
    *count = read_word(file);
    if (*count == 0 || *count > MAX_ITEMS)
        return NULL;
    size_t bytes = *count;
    for (uint32_t i = 1; i < dimensions; i++) {
        if (read_word(file) != IMAGE_SIDE)
            return NULL;
        bytes *= IMAGE_SIDE;
    }
    uint8_t *items = malloc(bytes);
    if (items != NULL && gzread(file, items, (unsigned)bytes) == (int)bytes)
        return items;
    free(items);
    return NULL;
}

static uint8_t *read_file(const char *folder, const char *part, const char *kind,
                          uint32_t dimensions, size_t *count) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s-%s-idx%u-ubyte.gz", folder, part, kind, dimensions);
    gzFile file = gzopen(path, "rb");
    if (file == NULL) {
        fprintf(stderr,
                "fashion-mnist: can't open %s: %s\n"
                "Install the data (apt-get install dataset-fashion-mnist), or name its folder "
                "with --data.\n",
                path, strerror(errno));
        return NULL;
    }
    uint8_t *items = read_items(file, dimensions, count);
    gzclose(file);
    if (items == NULL)
        fprintf(stderr, "fashion-mnist: %s is cut short or holds no %s; get a new copy\n", path,
                kind);
    return items;
}

static bool labels_fit(const struct dataset *set, size_t label_count) {
    for (size_t i = 0; i < label_count; i++) {
        if (set->labels[i] >= CLASSES)
            return false;
    }
    return label_count == set->count;
}

bool dataset_load(struct dataset *set, const char *folder, const char *part) {
    size_t label_count = 0;
    *set = (struct dataset){0};
    set->images = read_file(folder, part, "images", 3, &set->count);
    if (set->images != NULL)
        set->labels = read_file(folder, part, "labels", 1, &label_count);
    if (set->labels != NULL && labels_fit(set, label_count))
        return true;
    if (set->labels != NULL)
        fprintf(stderr, "fashion-mnist: the %s labels in %s don't fit the images; get a new copy\n",
                part, folder);
    dataset_free(set);
    return false;
}

void dataset_free(struct dataset *set) {
    free(set->images);
    free(set->labels);
    *set = (struct dataset){0};
}
