#include "server/store.h"

#include <stdlib.h>

_Static_assert(offsetof(struct bpsr_entry, data) ==
                   offsetof(struct bpsr_entry, header) + sizeof(struct bpsr_kept),
               "an entry ends with a frame's body");

static struct bpsr_id id_of(const struct bpsr_anchor *anchor) {
    return (struct bpsr_id){anchor->key.low + anchor->record, anchor->key.high};
}

struct bpsr_entry *bpsr_store_find(const struct bpsr_store *store,
                                   const struct bpsr_anchor *anchor) {
    return (struct bpsr_entry *)bpsr_map_find(&store->by_id, id_of(anchor));
}

void bpsr_store_remove(struct bpsr_store *store, struct bpsr_entry *entry) {
    store->used_bytes -= (int64_t)(sizeof *entry + entry->bytes);
    bpsr_map_remove(&store->by_id, &entry->by_id);
    bpsr_list_remove(&entry->all);
    free(entry);
}

struct bpsr_entry *bpsr_store_need(struct bpsr_store *store, const struct bpsr_anchor *anchor,
                                   uint32_t bytes) {
    struct bpsr_entry *entry = bpsr_store_find(store, anchor);
    if (entry != NULL && entry->header.anchor.era >= anchor->era && entry->bytes == bytes)
        return entry;
    if (entry != NULL)
        bpsr_store_remove(store, entry);
    if ((entry = calloc(1, sizeof *entry + bytes)) == NULL)
        return NULL;
    entry->by_id.id = id_of(anchor);
    entry->bytes = bytes;
    entry->header.anchor = *anchor;
    bpsr_map_insert(&store->by_id, &entry->by_id);
    bpsr_list_append(&store->all, &entry->all);
    store->used_bytes += (int64_t)(sizeof *entry + bytes);
    return entry;
}

void bpsr_store_init(struct bpsr_store *store) {
    store->used_bytes = 0;
    bpsr_map_init(&store->by_id);
    bpsr_list_init(&store->all);
}

static void free_entry(struct bpsr_map_node *node) {
    free(node);
}

void bpsr_store_destroy(struct bpsr_store *store) {
    bpsr_map_destroy(&store->by_id, free_entry);
}
