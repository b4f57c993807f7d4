/* What one core keeps from call to call. A server's has its records' residuals, and weights. A
 * rank's has the sum of what it has contributed to those weights, from which they can be restored.
 */
#ifndef BPSR_SERVER_STORE_H
#define BPSR_SERVER_STORE_H

#include "base/list.h"
#include "base/map.h"
#include "net/anchor.h"
#include "ops/reduce.h"

enum {
    BPSR_STORE_SECTORS = 1024,
    BPSR_HAND_OVER_BYTES = 512 * 1024, /* The most that is taken at once. */
};

struct bpsr_entry {
    struct bpsr_map_node by_id;
    struct bpsr_list in_sector;
    double
        *tally; /* Of weights that are being restored: data, before it is rounded. From malloc. */
    struct bpsr_kept header; /* With data, the record as it is handed over. */
    float data[];
};

struct bpsr_store {
    struct bpsr_map by_id;
    struct bpsr_list sectors[BPSR_STORE_SECTORS]; /* By position. */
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

/* Moves entries from outside arc into records, which has room for BPSR_HAND_OVER_BYTES. Returns the
 * bytes of those, and so 0 if there are no more. */
size_t bpsr_store_take(struct bpsr_store *store, struct bpsr_arc arc, uint8_t *records);

/* Adds what another store gave. Returns 0, BPSR_ERR_PROTOCOL or BPSR_ERR_RESOURCE. */
int bpsr_store_keep(struct bpsr_store *store, const uint8_t *records, size_t bytes);

/* For weights that are about to change. */
void bpsr_store_end_restoring(struct bpsr_entry *entry);

/* Adds so many bytes of weights to the accounts from anchor's on. Those are in float64, since the
 * ranks' may grow far beyond their sum. False without the memory. */
bool bpsr_store_add(struct bpsr_store *store, const struct bpsr_kernels *kernels,
                    struct bpsr_anchor anchor, bpsr_type type, const uint8_t *values,
                    uint32_t bytes);

/* Writes the entries of a sector to records, unless that is NULL, and returns their bytes. */
size_t bpsr_store_copy(const struct bpsr_store *store, uint32_t sector, uint8_t *records);

/* Adds such accounts to our weights, which start from zeros in each epoch. Returns as
 * bpsr_store_keep. */
int bpsr_store_restore(struct bpsr_store *store, const struct bpsr_kernels *kernels,
                       const uint8_t *records, size_t bytes, uint32_t epoch);

#endif
