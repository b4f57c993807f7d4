/* Tensors whose servers keep something from call to call: residuals, or weights. They are arrays
 * of records, and a record's virtual lane follows from its anchor alone. All of these lie on the
 * wire as they are. */
#ifndef BPSR_NET_ANCHOR_H
#define BPSR_NET_ANCHOR_H

#include <string.h>

#include "base/id.h"

enum {
    BPSR_WEIGHT_RECORD_BYTES = 1024
};

struct bpsr_anchor {
    struct bpsr_id key; /* The same in every call of a name. */
    uint64_t era;       /* Grows when the name's state starts afresh. */
    uint64_t record, record_count;
    uint32_t record_bytes;        /* On the wire. */
    uint32_t tensor_record_bytes; /* Of the elements that one stands for. */
    uint64_t position;            /* Of its virtual lane. */
};

/* What a step does with its gradients. 0 means as the other ranks say, or else as in the last. */
struct bpsr_pace {
    float learning_rate, loss_scale;
};

/* What a call's random choices follow from. They begin as its name's hash and its call count, and
 * are part of the name's state, so that a run that is resumed goes on with the same choices. */
struct bpsr_draw {
    uint64_t name, call;
};

/* What precedes a record's state in RECORDS and KEEP_RECORDS. */
struct bpsr_kept {
    uint64_t bytes;
    struct bpsr_anchor anchor;
    union {
        struct bpsr_pace pace; /* A residual's: of the step that made it. */
        struct {
            uint32_t type;  /* Of weights that a rank has contributed. */
            uint32_t epoch; /* In which a server's were last restored. */
        } weights;
    };
};

_Static_assert(sizeof(struct bpsr_kept) == 72, "a kept record's header has no padding");

/* False unless so many bytes begin with a whole record. */
static inline bool bpsr_kept_read(struct bpsr_kept *header, const uint8_t *record, size_t bytes) {
    if (bytes < sizeof *header)
        return false;
    memcpy(header, record, sizeof *header);
    return header->bytes <= bytes - sizeof *header;
}

/* Virtual lanes have positions from 0 up to this. */
#define BPSR_POSITIONS ((uint64_t)1 << 32)

/* The positions that one lane has. The body of TAKE_RECORDS, which asks for those outside it. */
struct bpsr_arc {
    uint64_t start, end;
};

/* What a lane's store holds once the records that follow this in RECORDS have left it. */
struct bpsr_stock {
    uint64_t stored_bytes, free_bytes;
    uint64_t busiest_bytes; /* The most that its slots have held. */
};

/* A server's residual of one record, as it is read and restored: its pace, and then a float for
 * each element. A tensor's last is padded. */
static inline uint32_t bpsr_residual_bytes(const struct bpsr_anchor *anchor, size_t element_bytes) {
    return (uint32_t)(sizeof(struct bpsr_pace) +
                      anchor->tensor_record_bytes / element_bytes * sizeof(float));
}

static inline double bpsr_pace_ratio(float numerator, float denominator) {
    return numerator != 0 && denominator != 0 ? (double)numerator / denominator : 1;
}

/* What makes the last step's residual move the weights as far now as it would have then. */
static inline float bpsr_residual_factor(struct bpsr_pace last, struct bpsr_pace now) {
    return (float)(bpsr_pace_ratio(last.learning_rate, now.learning_rate) *
                   bpsr_pace_ratio(now.loss_scale, last.loss_scale));
}

static inline void bpsr_pace_follow(struct bpsr_pace *last, struct bpsr_pace now) {
    last->learning_rate = now.learning_rate != 0 ? now.learning_rate : last->learning_rate;
    last->loss_scale = now.loss_scale != 0 ? now.loss_scale : last->loss_scale;
}

#endif
