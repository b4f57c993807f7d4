#include "base/heap.h"

#include <stddef.h>

static void attach(struct bpsr_heap_node **holder, struct bpsr_heap_node *node) {
    *holder = node;
    if (node != NULL)
        node->holder = holder;
}

static bool precedes(const struct bpsr_heap_node *a, const struct bpsr_heap_node *b) {
    return a->key != b->key ? a->key < b->key : a->tie <= b->tie;
}

/* Joins two trees, either of which may be NULL, and returns the root. */
static struct bpsr_heap_node *meld(struct bpsr_heap_node *a, struct bpsr_heap_node *b) {
    if (a == NULL || b == NULL)
        return a != NULL ? a : b;
    bool a_first = precedes(a, b);
    struct bpsr_heap_node *root = a_first ? a : b, *other = a_first ? b : a;
    attach(&other->sibling, root->child);
    attach(&root->child, other);
    return root;
}

/* Pairs the siblings from the left, then folds the pairs from the right: that keeps it shallow. */
static struct bpsr_heap_node *meld_siblings(struct bpsr_heap_node *next) {
    struct bpsr_heap_node *pairs = NULL, *root = NULL;
    while (next != NULL) {
        struct bpsr_heap_node *a = next, *b = a->sibling;
        next = b != NULL ? b->sibling : NULL;
        struct bpsr_heap_node *pair = meld(a, b);
        pair->sibling = pairs;
        pairs = pair;
    }
    while (pairs != NULL) {
        struct bpsr_heap_node *pair = pairs;
        pairs = pair->sibling;
        pair->sibling = NULL;
        root = meld(root, pair);
    }
    return root;
}

void bpsr_heap_insert(struct bpsr_heap *heap, struct bpsr_heap_node *node, int64_t key,
                      uint64_t tie) {
    *node = (struct bpsr_heap_node){.key = key, .tie = tie};
    /* Nodes mostly come in order, and then make a list, whose first is quick to remove. */
    if (heap->newest != NULL && precedes(heap->newest, node))
        meld(heap->newest, node);
    else
        attach(&heap->first, meld(heap->first, node));
    heap->newest = node;
}

void bpsr_heap_remove(struct bpsr_heap *heap, struct bpsr_heap_node *node) {
    if (node->holder == NULL)
        return;
    heap->newest = heap->newest != node ? heap->newest : NULL;
    attach(node->holder, node->sibling);
    node->holder = NULL;
    attach(&heap->first, meld(heap->first, meld_siblings(node->child)));
}
