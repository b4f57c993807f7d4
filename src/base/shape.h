/* A process's place in its job before that has assembled: as far as the variables show it, and if
 * the other nodes are like this one. For what must be sized or checked at the start. */
#ifndef BPSR_BASE_SHAPE_H
#define BPSR_BASE_SHAPE_H

#include "base/settings.h"

struct bpsr_shape {
    int64_t local_size;
    int64_t lanes; /* Its ends of those between machines. */
};

/* It reads files, so not on a reactor. */
struct bpsr_shape bpsr_shape_guess(const struct bpsr_settings *settings);

/* 0 if no variable gives one. */
uint32_t bpsr_shape_local_rank(const struct bpsr_settings *settings);

#endif
