/* An intrusive, circular, doubly linked list. A head is a node that is in no object. */
#ifndef BPSR_BASE_LIST_H
#define BPSR_BASE_LIST_H

#include <stdbool.h>

#include "base/util.h"

struct bpsr_list {
    struct bpsr_list *next, *previous;
};

/* Declares node. The body may remove node, but no other. */
#define BPSR_LIST_EACH(node, head)                                                                 \
    for (struct bpsr_list * (node) = (head)->next, *node##_after = (node)->next; (node) != (head); \
         (node) = node##_after, node##_after = (node)->next)

/* Likewise, but declares a pointer to each object, whose member is in the list. The body must not
 * break. */
#define BPSR_LIST_EACH_OF(type, member, object, head)                                              \
    BPSR_LIST_EACH (object##_node, head)                                                           \
        /* NOLINTNEXTLINE(bugprone-macro-parentheses): a type can have none. */                    \
        for (type * (object) = BPSR_CONTAINER(object##_node, type, member); (object) != NULL;      \
             (object) = NULL)

static inline void bpsr_list_init(struct bpsr_list *node) {
    node->next = node->previous = node;
}

/* Also tells whether a node is in no list. */
static inline bool bpsr_list_empty(const struct bpsr_list *head) {
    return head->next == head;
}

static inline void bpsr_list_append(struct bpsr_list *head, struct bpsr_list *node) {
    node->previous = head->previous;
    node->next = head;
    head->previous->next = node;
    head->previous = node;
}

/* Harmless for a node that is in no list. */
static inline void bpsr_list_remove(struct bpsr_list *node) {
    node->previous->next = node->next;
    node->next->previous = node->previous;
    bpsr_list_init(node);
}

/* The first node, removed, or NULL. */
static inline struct bpsr_list *bpsr_list_pop(struct bpsr_list *head) {
    struct bpsr_list *node = head->next;
    if (node == head)
        return NULL;
    head->next = node->next;
    node->next->previous = head;
    bpsr_list_init(node);
    return node;
}

/* Makes head a list of all of from's nodes, and empties from. */
static inline void bpsr_list_take(struct bpsr_list *head, struct bpsr_list *from) {
    bpsr_list_append(from, head);
    bpsr_list_remove(from);
}

#endif
