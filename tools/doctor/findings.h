/* What the checks have found, each with its remedy. */
#ifndef DOCTOR_FINDINGS_H
#define DOCTOR_FINDINGS_H

#include "net/control.h"

enum level {
    LEVEL_OK,
    LEVEL_NOTE,    /* Worth knowing, and harmless. */
    LEVEL_WARNING, /* A job may run worse, or not as meant. */
    LEVEL_PROBLEM, /* A job would fail, or be held back. */
};

/* It holds no pointer, so ranks can send it to one another. */
struct finding {
    uint32_t level;
    uint32_t node, peer; /* What it is about, and a link's other end; or BPSR_NO_NODE. */
    char check[20];
    char text[BPSR_FAULT_BYTES];
    char remedy[256]; /* Empty if none is needed, or the text has it. */
};

struct findings {
    struct finding *all;
    size_t count;
};

/* The result is valid until the next call. */
struct finding *findings_add(struct findings *findings, enum level level, const char *check,
                             const char *format, ...) BPSR_PRINTF(4, 5);
void finding_remedy(struct finding *finding, const char *format, ...) BPSR_PRINTF(2, 3);

size_t findings_count(const struct findings *findings, enum level level);
const char *level_name(enum level level);

/* realloc for an array, which ends the program if there is no memory. */
void *resize(void *array, size_t count, size_t item_bytes);

#endif
