#include "server/store.h"

#include <stdlib.h>
#include <string.h>

#include "ops/tally.h"

#define SECTOR_POSITIONS (BPSR_POSITIONS / BPSR_STORE_SECTORS)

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
    store->used_bytes -= (int64_t)(sizeof *entry + entry->header.bytes);
    bpsr_map_remove(&store->by_id, &entry->by_id);
    bpsr_list_remove(&entry->in_sector);
    free(entry->tally);
    free(entry);
}

struct bpsr_entry *bpsr_store_need(struct bpsr_store *store, const struct bpsr_anchor *anchor,
                                   uint32_t bytes) {
    struct bpsr_entry *entry = bpsr_store_find(store, anchor);
    if (entry != NULL && entry->header.anchor.era >= anchor->era && entry->header.bytes == bytes)
        return entry;
    if (entry != NULL)
        bpsr_store_remove(store, entry);
    if ((entry = calloc(1, sizeof *entry + bytes)) == NULL)
        return NULL;
    entry->by_id.id = id_of(anchor);
    entry->header.bytes = bytes;
    entry->header.anchor = *anchor;
    bpsr_map_insert(&store->by_id, &entry->by_id);
    bpsr_list_append(&store->sectors[anchor->position % BPSR_POSITIONS / SECTOR_POSITIONS],
                     &entry->in_sector);
    store->used_bytes += (int64_t)(sizeof *entry + bytes);
    return entry;
}

size_t bpsr_store_take(struct bpsr_store *store, struct bpsr_arc arc, uint8_t *records) {
    size_t used = 0;
    for (uint64_t sector = 0; sector < BPSR_STORE_SECTORS; sector++) {
        if (sector * SECTOR_POSITIONS >= arc.start && (sector + 1) * SECTOR_POSITIONS <= arc.end)
            continue;
        BPSR_LIST_EACH (node, &store->sectors[sector]) {
            struct bpsr_entry *entry = BPSR_CONTAINER(node, struct bpsr_entry, in_sector);
            uint64_t position = entry->header.anchor.position;
            size_t bytes = sizeof entry->header + entry->header.bytes;
            if (position >= arc.start && position < arc.end)
                continue;
            if (used + bytes > BPSR_HAND_OVER_BYTES)
                return used;
            memcpy(records + used, (const uint8_t *)entry + offsetof(struct bpsr_entry, header),
                   bytes);
            used += bytes;
            bpsr_store_remove(store, entry);
        }
    }
    return used;
}

int bpsr_store_keep(struct bpsr_store *store, const uint8_t *records, size_t bytes) {
    struct bpsr_kept header;
    for (size_t used = 0; used < bytes; used += sizeof header + header.bytes) {
        if (!bpsr_kept_read(&header, records + used, bytes - used) ||
            sizeof header + header.bytes > BPSR_HAND_OVER_BYTES)
            return BPSR_ERR_PROTOCOL;
        /* A name that has changed its size has left older records on other servers. */
        struct bpsr_entry *entry = bpsr_store_find(store, &header.anchor);
        if (entry != NULL && entry->header.anchor.era > header.anchor.era)
            continue;
        if (entry != NULL)
            bpsr_store_remove(store, entry);
        if ((entry = bpsr_store_need(store, &header.anchor, (uint32_t)header.bytes)) == NULL)
            return BPSR_ERR_RESOURCE;
        entry->header = header;
        memcpy(entry->data, records + used + sizeof header, header.bytes);
    }
    return 0;
}

/* ---- Weights ---- */

void bpsr_store_end_restoring(struct bpsr_entry *entry) {
    free(entry->tally);
    entry->tally = NULL;
}

/* A newer era has no use for the values. */
static bool is_outdated(const struct bpsr_store *store, const struct bpsr_anchor *anchor) {
    const struct bpsr_entry *entry = bpsr_store_find(store, anchor);
    return entry != NULL && entry->header.anchor.era > anchor->era;
}

bool bpsr_store_add(struct bpsr_store *store, const struct bpsr_kernels *kernels,
                    struct bpsr_anchor anchor, bpsr_type type, const uint8_t *values,
                    uint32_t bytes) {
    for (uint32_t done = 0; done < bytes; done += BPSR_WEIGHT_RECORD_BYTES, anchor.record++) {
        size_t count = bpsr_min(BPSR_WEIGHT_RECORD_BYTES, bytes - done) / bpsr_type_size(type);
        if (is_outdated(store, &anchor))
            continue;
        struct bpsr_entry *account = bpsr_store_need(store, &anchor, count * sizeof(double));
        if (account == NULL)
            return false;
        account->header.weights.type = type;
        bpsr_tally_add(kernels, (void *)account->data, values + done, type, count);
    }
    return true;
}

/* False without the memory. */
static bool add_account(struct bpsr_store *store, const struct bpsr_kernels *kernels,
                        const struct bpsr_kept *header, const uint8_t *sums) {
    bpsr_type type = header->weights.type;
    size_t count = header->bytes / sizeof(double);
    struct bpsr_entry *entry = bpsr_store_find(store, &header->anchor);
    if (entry != NULL && (entry->header.weights.epoch < header->weights.epoch ||
                          (entry->tally != NULL && entry->header.weights.type != type &&
                           !is_outdated(store, &header->anchor))))
        bpsr_store_remove(store, entry);
    if (is_outdated(store, &header->anchor))
        return true;
    if ((entry = bpsr_store_need(store, &header->anchor, count * bpsr_type_size(type))) == NULL)
        return false;
    entry->header.weights = header->weights;
    if (entry->tally == NULL) {
        if ((entry->tally = calloc(count, sizeof(double))) == NULL)
            return false;
        bpsr_tally_add(kernels, entry->tally, entry->data, type, count);
    }
    bpsr_tally_add(kernels, entry->tally, sums, BPSR_FLOAT64, count);
    bpsr_tally_round(kernels, entry->data, type, entry->tally, count);
    return true;
}

size_t bpsr_store_copy(const struct bpsr_store *store, uint32_t sector, uint8_t *records) {
    size_t used = 0;
    BPSR_LIST_EACH_OF (struct bpsr_entry, in_sector, entry, &store->sectors[sector]) {
        size_t bytes = sizeof entry->header + entry->header.bytes;
        if (records != NULL)
            memcpy(records + used, (const uint8_t *)entry + offsetof(struct bpsr_entry, header),
                   bytes);
        used += bytes;
    }
    return used;
}

int bpsr_store_restore(struct bpsr_store *store, const struct bpsr_kernels *kernels,
                       const uint8_t *records, size_t bytes, uint32_t epoch) {
    struct bpsr_kept header;
    for (size_t used = 0; used < bytes; used += sizeof header + header.bytes) {
        if (!bpsr_kept_read(&header, records + used, bytes - used) ||
            header.weights.type > UINT8_MAX || !bpsr_type_is_float(header.weights.type) ||
            header.bytes < sizeof(double) ||
            header.bytes / sizeof(double) >
                BPSR_WEIGHT_RECORD_BYTES / bpsr_type_size(header.weights.type))
            return BPSR_ERR_PROTOCOL;
        header.weights.epoch = epoch;
        if (!add_account(store, kernels, &header, records + used + sizeof header))
            return BPSR_ERR_RESOURCE;
    }
    return 0;
}

/* ---- Its life ---- */

void bpsr_store_init(struct bpsr_store *store) {
    store->used_bytes = 0;
    bpsr_map_init(&store->by_id);
    for (uint32_t sector = 0; sector < BPSR_STORE_SECTORS; sector++)
        bpsr_list_init(&store->sectors[sector]);
}

static void free_entry(struct bpsr_map_node *node) {
    free(((struct bpsr_entry *)node)->tally);
    free(node);
}

void bpsr_store_destroy(struct bpsr_store *store) {
    bpsr_map_destroy(&store->by_id, free_entry);
}
