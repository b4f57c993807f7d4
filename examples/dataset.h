/* Reads Fashion-MNIST: grey pictures of ten kinds of clothing, in gzipped IDX files. */
#ifndef DATASET_H
#define DATASET_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    IMAGE_SIDE = 28,
    PIXELS = IMAGE_SIDE * IMAGE_SIDE,
    CLASSES = 10,
};

struct dataset {
    size_t count;
    uint8_t *images; /* count rows of PIXELS. */
    uint8_t *labels; /* Each below CLASSES. */
};

/* part is "train" or "t10k". A failure is explained on stderr, and leaves nothing to free. */
bool dataset_load(struct dataset *set, const char *folder, const char *part);

void dataset_free(struct dataset *set);

#endif
