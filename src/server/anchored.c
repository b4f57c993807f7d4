/* Slots whose bytes are records: compressed gradients, and weights. */
#include "server/slot.h"

bool bpsr_anchored_is_valid(const struct bpsr_open *open) {
    const struct bpsr_description *description = &open->description;
    const struct bpsr_compressor *compressor = &description->compressor;
    const struct bpsr_anchor *anchor = &open->anchor;
    if (!bpsr_type_is_float(description->type) || open->bytes == 0 ||
        open->piece_bytes % BPSR_MAX_RECORD_BYTES != 0)
        return false;
    if (bpsr_collective_is_on_state(description->collective))
        return bpsr_residuals_are_valid(open);
    if (bpsr_collective_is_on_weights(description->collective))
        return anchor->record_bytes == BPSR_WEIGHT_RECORD_BYTES &&
               open->bytes % bpsr_type_size(description->type) == 0;
    if (compressor->method == BPSR_METHOD_NONE || !bpsr_compressor_is_valid(compressor) ||
        anchor->record_bytes != compressor->record_bytes || description->count == 0 ||
        open->bytes % compressor->record_bytes != 0)
        return false;
    uint64_t records = (description->count - 1) / compressor->record_elements + 1;
    return anchor->record < records &&
           open->bytes / compressor->record_bytes <= records - anchor->record;
}

static struct bpsr_anchor anchor_at(const struct bpsr_slot *slot, uint32_t offset) {
    struct bpsr_anchor anchor = slot->terms.anchor;
    anchor.record += offset / anchor.record_bytes;
    return anchor;
}

static struct bpsr_entry *need_entry(const struct bpsr_slot *slot, uint32_t offset,
                                     uint32_t bytes) {
    struct bpsr_anchor anchor = anchor_at(slot, offset);
    return bpsr_slots_free_bytes(slot->slots) < 0
               ? NULL
               : bpsr_store_need(&slot->slots->store, &anchor, bytes);
}

/* ---- Weights ---- */

static uint32_t weight_bytes(const struct bpsr_slot *slot, uint32_t offset) {
    return (uint32_t)bpsr_min(BPSR_WEIGHT_RECORD_BYTES, slot->terms.bytes - offset);
}

static struct bpsr_entry *find_weights(const struct bpsr_slot *slot, uint32_t offset) {
    struct bpsr_anchor anchor = anchor_at(slot, offset);
    struct bpsr_entry *entry = bpsr_store_find(&slot->slots->store, &anchor);
    return entry != NULL && entry->header.anchor.era == anchor.era &&
                   entry->header.bytes == weight_bytes(slot, offset)
               ? entry
               : NULL;
}

bool bpsr_anchored_lacks_weights(const struct bpsr_slot *slot) {
    if (slot->terms.description.collective != BPSR_COLLECTIVE_UPDATE_WEIGHTS)
        return false;
    for (uint32_t offset = bpsr_slot_span(slot, 0, slot->answered); offset < slot->terms.bytes;
         offset += BPSR_WEIGHT_RECORD_BYTES) {
        if (find_weights(slot, offset) == NULL)
            return true;
    }
    return false;
}

static bool keep_weights(const struct bpsr_slot *slot, uint32_t start, uint8_t *out,
                         uint32_t bytes) {
    memmove(out, slot->slots->inputs[0], bytes);
    for (uint32_t done = 0; done < bytes; done += BPSR_WEIGHT_RECORD_BYTES) {
        struct bpsr_entry *entry = need_entry(slot, start + done, weight_bytes(slot, start + done));
        if (entry == NULL)
            return false;
        bpsr_store_end_restoring(entry);
        memcpy(entry->data, out + done, entry->header.bytes);
    }
    return true;
}

/* A hand-over doesn't wait for a rank that has shut down, so it may have taken the records that the
 * rank's last update is for. Making them anew would have them replace the real ones. */
static void update_weights(const struct bpsr_slot *slot, uint32_t start, uint8_t *out,
                           uint32_t bytes) {
    const struct bpsr_reduction sum = {slot->terms.description.type, BPSR_SUM, 1, &(uint32_t){2},
                                       NULL};
    const uint8_t *in = slot->slots->inputs[0];
    for (uint32_t done = 0; done < bytes; done += BPSR_WEIGHT_RECORD_BYTES) {
        struct bpsr_entry *entry = find_weights(slot, start + done);
        if (entry == NULL) {
            memset(out + done, 0, weight_bytes(slot, start + done));
            continue;
        }
        bpsr_store_end_restoring(entry);
        bpsr_combine(slot->slots->kernels, &sum, entry->data,
                     (const void *[]){entry->data, in + done},
                     entry->header.bytes / bpsr_type_size(sum.type));
        memcpy(out + done, entry->data, entry->header.bytes);
    }
}

/* ---- Compressed gradients ---- */

/* A machine's partial average has been divided by a power of two, as reduce.h says. */
static void weigh_inputs(const struct bpsr_slot *slot, const struct bpsr_reduction *reduction) {
    uint32_t ranks = slot->terms.excused, input = 0;
    for (uint32_t machine = 0; machine < reduction->machine_count; machine++)
        ranks += reduction->machine_sizes[machine];
    for (uint32_t machine = 0; machine < reduction->machine_count; machine++) {
        uint32_t size = reduction->machine_sizes[machine], divisor = 1;
        bool is_partial = reduction->is_partial[machine];
        while (is_partial && divisor < size)
            divisor *= 2;
        for (uint32_t i = 0; i < (is_partial ? 1 : size); i++)
            slot->slots->weights[input++] =
                reduction->rule == BPSR_AVG ? (float)divisor / (float)ranks : 1;
    }
}

/* With error feedback, record by record, since each has an entry of its own. */
static bool recode(const struct bpsr_slot *slot, uint32_t start, uint8_t *out, uint32_t bytes,
                   void *scratch) {
    struct bpsr_slots *slots = slot->slots;
    const struct bpsr_description *description = &slot->terms.description;
    struct bpsr_coding coding = {.kernels = slots->kernels,
                                 .compressor = description->compressor,
                                 .scratch = scratch,
                                 .name = slot->terms.draw.name,
                                 .call = slot->terms.draw.call};
    bool has_feedback = coding.compressor.flags & BPSR_COMPRESSOR_FEEDBACK;
    uint32_t step = has_feedback ? coding.compressor.record_bytes : bytes;
    size_t most = (size_t)step / coding.compressor.record_bytes * coding.compressor.record_elements;
    for (uint32_t done = 0; done < bytes; done += step) {
        coding.first_record = anchor_at(slot, start + done).record;
        size_t rest = description->count - coding.first_record * coding.compressor.record_elements;
        coding.count = rest < most ? rest : most;
        if (has_feedback) {
            struct bpsr_entry *entry =
                need_entry(slot, start + done, (uint32_t)(coding.count * sizeof(float)));
            if (entry == NULL)
                return false;
            coding.residual = entry->data;
            coding.residual_factor = bpsr_residual_factor(entry->header.pace, description->pace);
            bpsr_pace_follow(&entry->header.pace, description->pace);
        }
        bpsr_recode(&coding, out + done, slots->inputs, slots->weights, slot->contributors);
        for (uint32_t i = 0; i < slot->contributors; i++)
            slots->inputs[i] = (const uint8_t *)slots->inputs[i] + step;
    }
    return true;
}

bool bpsr_anchored_combine(const struct bpsr_slot *slot, const struct bpsr_reduction *reduction,
                           uint8_t *out, uint32_t bytes) {
    struct bpsr_pool *pool = &slot->slots->core->pool;
    uint32_t start = bpsr_slot_span(slot, 0, slot->answered);
    if (slot->terms.description.collective == BPSR_COLLECTIVE_SHARE_WEIGHTS)
        return keep_weights(slot, start, out, bytes);
    if (slot->terms.description.collective == BPSR_COLLECTIVE_UPDATE_WEIGHTS) {
        update_weights(slot, start, out, bytes);
        return true;
    }
    if (bpsr_collective_is_on_state(slot->terms.description.collective))
        return bpsr_residuals_move(slot, start, out, bytes);
    void *scratch = bpsr_pool_get(pool, BPSR_CODING_SCRATCH_BYTES);
    if (scratch == NULL)
        return false;
    weigh_inputs(slot, reduction);
    bool recoded = recode(slot, start, out, bytes, scratch);
    bpsr_pool_put(pool, scratch, BPSR_CODING_SCRATCH_BYTES);
    return recoded;
}
