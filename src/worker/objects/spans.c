#include "worker/objects/spans.h"

#include "base/id.h"

static bool precedes(const struct bpsr_span *a, const struct bpsr_span *b) {
    return a->start != b->start ? a->start < b->start : a->number < b->number;
}

static void cover(struct bpsr_span *tree, const struct bpsr_span *child) {
    if (child != NULL && child->last_end > tree->last_end)
        tree->last_end = child->last_end;
    if (child != NULL && child->least_number < tree->least_number)
        tree->least_number = child->least_number;
}

static struct bpsr_span *summarize(struct bpsr_span *tree) {
    tree->last_end = tree->end;
    tree->least_number = tree->number;
    cover(tree, tree->left);
    cover(tree, tree->right);
    return tree;
}

static void split(struct bpsr_span *tree, const struct bpsr_span *at, struct bpsr_span **before,
                  struct bpsr_span **after) {
    if (tree == NULL) {
        *before = *after = NULL;
    } else if (precedes(tree, at)) {
        split(tree->right, at, &tree->right, after);
        *before = summarize(tree);
    } else {
        split(tree->left, at, before, &tree->left);
        *after = summarize(tree);
    }
}

static struct bpsr_span *merge(struct bpsr_span *before, struct bpsr_span *after) {
    if (before == NULL || after == NULL)
        return before != NULL ? before : after;
    if (before->weight > after->weight) {
        before->right = merge(before->right, after);
        return summarize(before);
    }
    after->left = merge(before, after->left);
    return summarize(after);
}

static struct bpsr_span *with(struct bpsr_span *tree, struct bpsr_span *span) {
    if (tree == NULL || span->weight > tree->weight) {
        split(tree, span, &span->left, &span->right);
        return summarize(span);
    }
    struct bpsr_span **side = precedes(span, tree) ? &tree->left : &tree->right;
    *side = with(*side, span);
    cover(tree, *side);
    return tree;
}

static struct bpsr_span *without(struct bpsr_span *tree, const struct bpsr_span *span) {
    if (tree == span)
        return merge(tree->left, tree->right);
    struct bpsr_span **side = precedes(span, tree) ? &tree->left : &tree->right;
    *side = without(*side, span);
    return summarize(tree);
}

void bpsr_spans_add(struct bpsr_spans *spans, struct bpsr_span *span) {
    if (span->start == span->end)
        return;
    span->weight = bpsr_id_with_number((struct bpsr_id){0, 0}, span->number).low;
    spans->root = with(spans->root, span);
}

void bpsr_spans_remove(struct bpsr_spans *spans, struct bpsr_span *span) {
    if (span->start != span->end)
        spans->root = without(spans->root, span);
}

/* Among those whose numbers are above `above` and below `below`. */
static struct bpsr_span *find(struct bpsr_span *tree, const struct bpsr_span *span, uint64_t above,
                              uint64_t below) {
    if (tree == NULL || tree->last_end <= span->start || tree->least_number >= below)
        return NULL;
    if (tree->start >= span->end)
        return find(tree->left, span, above, below);
    if (tree->end > span->start && tree->number > above && tree->number < below)
        return tree;
    struct bpsr_span *found = find(tree->right, span, above, below);
    return found != NULL ? found : find(tree->left, span, above, below);
}

struct bpsr_span *bpsr_spans_find_earlier(const struct bpsr_spans *spans,
                                          const struct bpsr_span *span) {
    return span->start != span->end ? find(spans->root, span, 0, span->number) : NULL;
}

struct bpsr_span *bpsr_spans_find_later(const struct bpsr_spans *spans,
                                        const struct bpsr_span *span) {
    return span->start != span->end ? find(spans->root, span, span->number, UINT64_MAX) : NULL;
}
