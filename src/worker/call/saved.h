/* A gradient's state as callers hold it. They store these bytes, so every later release must read
 * them; bpsr_get_compression_state(3) is the specification. Any thread. */
#ifndef BPSR_WORKER_SAVED_H
#define BPSR_WORKER_SAVED_H

#include "net/wire.h"

struct bpsr_saved {
    char magic[4];
    uint32_t version;
    int32_t rank; /* Whose residuals they are. */
    uint8_t type, has_velocity, has_one_carrier, unused;
    uint64_t count;
    struct bpsr_compressor compressor;
    struct bpsr_pace pace;
    struct bpsr_draw draw;          /* Of the last call. */
    uint64_t first_record, records; /* Of the servers' residuals. */
};

_Static_assert(sizeof(struct bpsr_saved) == 80, "a saved state's header has no padding");

#define BPSR_SAVED_INIT .magic = {'b', 'p', 's', 'r'}, .version = 1

/* Where each part begins, after the header. One that is absent is empty. */
struct bpsr_saved_layout {
    uint64_t residual, velocity, records, end;
    uint32_t record_bytes;
};

struct bpsr_saved_layout bpsr_saved_lay_out(const struct bpsr_saved *saved);

/* Returns 0 or BPSR_ERR_ARGUMENT. bytes needs no alignment. */
int bpsr_saved_check(const void *bytes, size_t size, struct bpsr_fault *fault);

/* Sets the anchor's records to those of a compressed tensor. */
void bpsr_anchor_fit(struct bpsr_anchor *anchor, const struct bpsr_compressor *compressor,
                     bpsr_type type, uint64_t count);

#endif
