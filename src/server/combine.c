/* Lays a slot's waiting pieces out machine by machine, and combines them. */
#include "server/slot.h"

static struct bpsr_reduction lay_out(const struct bpsr_slot *slot) {
    struct bpsr_slots *slots = slot->slots;
    struct bpsr_reduction reduction = {slot->terms.description.type, slot->terms.description.rule,
                                       0, slots->machine_sizes, slots->is_partial};
    uint32_t last_machine = BPSR_NO_MACHINE;
    BPSR_EACH_PART (part, slot) {
        uint32_t machine = slots->ranks->machine_of[part->rank & ~BPSR_MERGED];
        if (!part->contributes)
            continue;
        if (machine != last_machine || part->summands > 1 ||
            slots->is_partial[reduction.machine_count - 1]) {
            slots->is_partial[reduction.machine_count] = part->summands > 1;
            slots->machine_sizes[reduction.machine_count++] = 0;
        }
        slots->machine_sizes[reduction.machine_count - 1] += part->summands;
        last_machine = machine;
    }
    return reduction;
}

static bool is_read_in_place(const struct bpsr_slot *slot, uint32_t bytes) {
    if (slot->lane != 0)
        return bpsr_relay_link(slot) != NULL && bpsr_link_is_sharing(bpsr_relay_link(slot), bytes);
    BPSR_EACH_PART (part, slot) {
        const struct bpsr_link *link = bpsr_slots_link_to(slot->slots, part->rank);
        if (part->receives && link != NULL && bpsr_link_is_sharing(link, bytes))
            return true;
    }
    return false;
}

/* Where the result goes: to shared memory if a peer can read it there, or else over first. */
static struct bpsr_piece *choose_output(const struct bpsr_slot *slot, struct bpsr_piece *first,
                                        uint32_t bytes, bool is_copy) {
    if (is_read_in_place(slot, bytes))
        return bpsr_piece_new_shared(slot->slots->core, bytes);
    bool fits = bytes == first->bytes && (is_copy || !bpsr_piece_is_loan(first));
    return fits ? first : bpsr_piece_new(slot->slots->core, bytes);
}

static void spend(struct bpsr_slot *slot, const struct bpsr_piece *result) {
    BPSR_EACH_PART (part, slot) {
        struct bpsr_piece *piece = part->oldest;
        if (piece == NULL || (piece->spent_bytes += result->bytes) < piece->bytes)
            continue;
        bpsr_slot_take_piece(slot, part);
        if (piece != result)
            bpsr_piece_free(slot->slots->core, piece);
    }
}

static struct bpsr_piece *combine_records(struct bpsr_slot *slot,
                                          const struct bpsr_reduction *reduction,
                                          struct bpsr_piece *first, uint32_t bytes) {
    struct bpsr_piece *result = choose_output(slot, first, bytes, false);
    if (result != NULL && bpsr_anchored_combine(slot, reduction, result->data, bytes)) {
        spend(slot, result);
        return result;
    }
    if (result != NULL && result != first)
        bpsr_piece_free(slot->slots->core, result);
    return NULL;
}

struct bpsr_piece *bpsr_slot_combine(struct bpsr_slot *slot) {
    struct bpsr_slots *slots = slot->slots;
    struct bpsr_reduction reduction = lay_out(slot);
    bool is_partial = slot->terms.flags & BPSR_OPEN_PARTIAL;
    struct bpsr_piece *first = NULL;
    uint32_t count = 0, bytes = UINT32_MAX;
    BPSR_EACH_PART (part, slot) {
        struct bpsr_piece *piece = part->oldest;
        if (piece == NULL)
            continue;
        first = first != NULL ? first : piece;
        slots->inputs[count++] = piece->data + piece->spent_bytes;
        bytes = (uint32_t)bpsr_min(bytes, piece->bytes - piece->spent_bytes);
    }
    BPSR_ASSERT(count > 0 && count == slot->contributors);
    if (bpsr_slot_is_anchored(slot))
        return combine_records(slot, &reduction, first, bytes);
    for (uint32_t i = 0; reduction.rule == BPSR_AVG && !is_partial && i < slot->terms.excused;
         i++) {
        slots->inputs[count++] = slots->zeros;
        slots->is_partial[reduction.machine_count] = false;
        slots->machine_sizes[reduction.machine_count++] = 1;
    }
    struct bpsr_piece *result = choose_output(slot, first, bytes, count == 1);
    if (result == NULL)
        return NULL;
    if (count > 1)
        (is_partial ? bpsr_combine_partial : bpsr_combine)(slots->kernels, &reduction, result->data,
                                                           slots->inputs,
                                                           bytes / bpsr_type_size(reduction.type));
    else if (result != first)
        memcpy(result->data, slots->inputs[0], bytes);
    spend(slot, result);
    return result;
}
