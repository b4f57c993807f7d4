/* An intrusive priority queue (a pairing heap): it never allocates, so it never fails.
 * The smallest key comes first, and equal keys come in order of their tie. */
#ifndef BPSR_BASE_HEAP_H
#define BPSR_BASE_HEAP_H

#include <stdbool.h>
#include <stdint.h>

/* Zeroed, a node is in no heap and a heap is empty. */
struct bpsr_heap_node {
    int64_t key;
    uint64_t tie;
    struct bpsr_heap_node *child, *sibling;
    struct bpsr_heap_node **holder; /* The pointer that leads here. */
};

struct bpsr_heap {
    struct bpsr_heap_node *newest; /* NULL once it has been removed. */
    struct bpsr_heap_node *first;
};

void bpsr_heap_insert(struct bpsr_heap *heap, struct bpsr_heap_node *node, int64_t key,
                      uint64_t tie);

/* Harmless for a node that is in no heap. */
void bpsr_heap_remove(struct bpsr_heap *heap, struct bpsr_heap_node *node);

static inline bool bpsr_heap_holds(const struct bpsr_heap_node *node) {
    return node->holder != 0;
}

#endif
