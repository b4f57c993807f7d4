#include "worker/call/saved.h"

#include <inttypes.h>
#include <math.h>

/* Low enough that no offset overflows. */
#define MOST_ELEMENTS ((uint64_t)1 << 47)

void bpsr_anchor_fit(struct bpsr_anchor *anchor, const struct bpsr_compressor *compressor,
                     bpsr_type type, uint64_t count) {
    anchor->record_bytes = compressor->record_bytes;
    anchor->tensor_record_bytes = compressor->record_elements * (uint32_t)bpsr_type_size(type);
    anchor->record_count = (count - 1) / compressor->record_elements + 1;
}

static struct bpsr_anchor anchor_of(const struct bpsr_saved *saved) {
    struct bpsr_anchor anchor = {0};
    bpsr_anchor_fit(&anchor, &saved->compressor, saved->type, saved->count);
    return anchor;
}

struct bpsr_saved_layout bpsr_saved_lay_out(const struct bpsr_saved *saved) {
    struct bpsr_anchor anchor = anchor_of(saved);
    uint64_t bytes = saved->count * sizeof(float);
    struct bpsr_saved_layout layout = {
        .residual = sizeof *saved,
        .record_bytes = bpsr_residual_bytes(&anchor, bpsr_type_size(saved->type))};
    layout.velocity =
        layout.residual + (saved->compressor.flags & BPSR_COMPRESSOR_FEEDBACK ? bytes : 0);
    layout.records = layout.velocity + (saved->has_velocity ? bytes : 0);
    layout.end = layout.records + saved->records * layout.record_bytes;
    return layout;
}

static bool is_factor(float value) {
    return isfinite(value) && value >= 0;
}

static bool is_sound(const struct bpsr_saved *saved) {
    if (!bpsr_type_is_float(saved->type) || saved->count == 0 || saved->count > MOST_ELEMENTS ||
        saved->compressor.method == BPSR_METHOD_NONE ||
        !bpsr_compressor_is_valid(&saved->compressor))
        return false;
    uint64_t records =
        saved->compressor.flags & BPSR_COMPRESSOR_FEEDBACK ? anchor_of(saved).record_count : 0;
    return is_factor(saved->pace.learning_rate) && is_factor(saved->pace.loss_scale) &&
           saved->first_record <= records && saved->records <= records - saved->first_record;
}

int bpsr_saved_check(const void *bytes, size_t size, struct bpsr_fault *fault) {
    static const struct bpsr_saved known = {BPSR_SAVED_INIT};
    struct bpsr_saved saved;
    if (bytes == NULL || size < sizeof saved || memcmp(bytes, known.magic, sizeof known.magic) != 0)
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT,
                         "these %zu bytes are not a state of compression that bpsr has saved",
                         size);
    memcpy(&saved, bytes, sizeof saved);
    if (saved.version != known.version)
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT,
                         "the state has format %u, and this bpsr reads %u; install a later one",
                         saved.version, known.version);
    if (!is_sound(&saved))
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT, "the state's header is damaged");
    if (bpsr_saved_lay_out(&saved).end != size)
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT,
                         "the state has %zu bytes, but it was saved with %" PRIu64, size,
                         bpsr_saved_lay_out(&saved).end);
    return 0;
}
