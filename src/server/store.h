/* What one core keeps from call to call: its records' residuals, and weights. */
#ifndef BPSR_SERVER_STORE_H
#define BPSR_SERVER_STORE_H

#include "base/list.h"
#include "base/map.h"
#include "net/anchor.h"

struct bpsr_entry {
    struct bpsr_map_node by_id;
    struct bpsr_list all;
    uint32_t bytes;
    struct bpsr_kept header; /* With data, the body of a KEEP. */
    float data[];
};

struct bpsr_store {
    struct bpsr_map by_id;
    struct bpsr_list all;
    int64_t used_bytes;
};

void bpsr_store_init(struct bpsr_store *store);
void bpsr_store_destroy(struct bpsr_store *store);

/* The anchor's record, of whatever era and size, or NULL. */
struct bpsr_entry *bpsr_store_find(const struct bpsr_store *store,
                                   const struct bpsr_anchor *anchor);

/* Zeros take the place of an entry that is missing, or of an older era or another size. NULL
 * without the memory. */
struct bpsr_entry *bpsr_store_need(struct bpsr_store *store, const struct bpsr_anchor *anchor,
                                   uint32_t bytes);

void bpsr_store_remove(struct bpsr_store *store, struct bpsr_entry *entry);

#endif
