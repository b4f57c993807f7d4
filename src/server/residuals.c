/* Slots in which one rank reads, restores or frees some of a tensor's residuals. */
#include "server/slot.h"

_Static_assert(offsetof(struct bpsr_kept, pace) + sizeof(struct bpsr_pace) ==
                   sizeof(struct bpsr_kept),
               "an entry's pace lies just before its data");

static uint32_t stride_of(const struct bpsr_open *open) {
    return bpsr_residual_bytes(&open->anchor, bpsr_type_size(open->description.type));
}

static uint64_t record_elements(const struct bpsr_open *open) {
    return open->anchor.tensor_record_bytes / bpsr_type_size(open->description.type);
}

bool bpsr_residuals_are_valid(const struct bpsr_open *open) {
    uint64_t elements = record_elements(open), count = open->description.count;
    if (elements == 0 || elements > BPSR_MAX_RECORD_ELEMENTS || count == 0 ||
        open->anchor.record_bytes == 0 || open->bytes % stride_of(open) != 0)
        return false;
    uint64_t records = (count - 1) / elements + 1;
    return open->anchor.record_count == records && open->anchor.record < records &&
           open->bytes / stride_of(open) <= records - open->anchor.record;
}

static uint32_t data_bytes(const struct bpsr_open *open, uint64_t record) {
    uint64_t elements = record_elements(open), rest = open->description.count - record * elements;
    return (uint32_t)((rest < elements ? rest : elements) * sizeof(float));
}

static uint8_t *bytes_of(struct bpsr_entry *entry) {
    return (uint8_t *)entry + offsetof(struct bpsr_entry, header.pace);
}

bool bpsr_residuals_move(const struct bpsr_slot *slot, uint32_t start, uint8_t *out,
                         uint32_t bytes) {
    const struct bpsr_open *terms = &slot->terms;
    struct bpsr_store *store = &slot->slots->store;
    const uint8_t *in = slot->slots->inputs[0];
    bool restores = terms->description.collective == BPSR_COLLECTIVE_SET_STATE;
    if (!restores || out != in)
        memset(out, 0, bytes);
    for (uint32_t done = 0, stride = stride_of(terms); done < bytes;) {
        struct bpsr_anchor anchor = terms->anchor;
        anchor.record += (start + done) / stride;
        uint32_t offset = (start + done) % stride, size = data_bytes(terms, anchor.record);
        uint32_t step = (uint32_t)bpsr_min(stride - offset, bytes - done);
        size_t used =
            (size_t)bpsr_clamp((int64_t)sizeof(struct bpsr_pace) + size - offset, 0, step);
        struct bpsr_entry *entry = bpsr_store_find(store, &anchor);
        if (restores && used > 0) {
            if (bpsr_slots_free_bytes(slot->slots) < 0 ||
                (entry = bpsr_store_need(store, &anchor, size)) == NULL)
                return false;
            memcpy(bytes_of(entry) + offset, in + done, used);
        } else if (used > 0 && entry != NULL && entry->header.anchor.era >= anchor.era &&
                   entry->header.bytes == size) {
            memcpy(out + done, bytes_of(entry) + offset, used);
        }
        done += step;
    }
    return true;
}

void bpsr_residuals_free(const struct bpsr_slot *slot) {
    struct bpsr_anchor anchor = slot->terms.anchor;
    for (uint32_t left = slot->terms.bytes / stride_of(&slot->terms); left > 0; left--) {
        struct bpsr_entry *entry = bpsr_store_find(&slot->slots->store, &anchor);
        if (entry != NULL && entry->header.anchor.era < anchor.era)
            bpsr_store_remove(&slot->slots->store, entry);
        anchor.record++;
    }
}
