/* An intrusive set of address ranges, each with a sequence number, that finds those which overlap a
 * range. It is an interval tree on a treap: it never allocates, and a step takes expected
 * logarithmic time. */
#ifndef BPSR_WORKER_SPANS_H
#define BPSR_WORKER_SPANS_H

#include <stdint.h>

/* A span of no bytes overlaps nothing, and adding or removing it does nothing. */
struct bpsr_span {
    uintptr_t start, end;
    uint64_t number; /* From 1. No two in a set have the same. */

    struct bpsr_span *left, *right;
    uint64_t weight;
    uintptr_t last_end; /* These two cover its subtree. */
    uint64_t least_number;
};

/* Zeroed, it is empty. */
struct bpsr_spans {
    struct bpsr_span *root;
};

void bpsr_spans_add(struct bpsr_spans *spans, struct bpsr_span *span);
void bpsr_spans_remove(struct bpsr_spans *spans, struct bpsr_span *span);

/* One that overlaps span and has a lower number, or a higher one; NULL if there is none. Of
 * several, which one is as good as random. The second may visit every span that overlaps. */
struct bpsr_span *bpsr_spans_find_earlier(const struct bpsr_spans *spans,
                                          const struct bpsr_span *span);
struct bpsr_span *bpsr_spans_find_later(const struct bpsr_spans *spans,
                                        const struct bpsr_span *span);

#endif
