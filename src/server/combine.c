/* Lays a slot's waiting pieces out machine by machine, and combines them. */
#include "server/slot.h"

#include "server/slots.h"

/* One machine's ranks in a slot. */
struct tally {
    uint32_t contributors, carried;
};

/* Counts the machine that begins at *position in the summing order, and moves past it. */
static struct tally tally_machine(const struct bpsr_slot *slot, uint32_t *position) {
    const struct bpsr_ranks *ranks = slot->slots->ranks;
    uint32_t machine = ranks->machine_of[ranks->summing_order[*position]];
    struct tally tally = {0};
    for (; *position < slot->size && ranks->machine_of[ranks->summing_order[*position]] == machine;
         ++*position) {
        const struct bpsr_part *part = &slot->parts[ranks->summing_order[*position]];
        tally.contributors += part->contributes;
        tally.carried += part->is_carried;
    }
    return tally;
}

bool bpsr_slot_has_carriers(const struct bpsr_slot *slot) {
    for (uint32_t position = 0; position < slot->size;) {
        struct tally tally = tally_machine(slot, &position);
        if (tally.carried > 0 && tally.contributors != 1)
            return false;
    }
    return true;
}

static struct bpsr_reduction lay_out(const struct bpsr_slot *slot) {
    struct bpsr_slots *slots = slot->slots;
    struct bpsr_reduction reduction = {slot->terms.description.type, slot->terms.description.rule,
                                       0, slots->machine_sizes, slots->is_partial};
    for (uint32_t position = 0; position < slot->size;) {
        struct tally tally = tally_machine(slot, &position);
        if (tally.contributors == 0)
            continue;
        slots->is_partial[reduction.machine_count] = tally.carried > 0;
        slots->machine_sizes[reduction.machine_count++] = tally.contributors + tally.carried;
    }
    return reduction;
}

static bool has_sharing_receiver(const struct bpsr_slot *slot, uint32_t bytes) {
    for (uint32_t rank = 0; rank < slot->size; rank++) {
        const struct bpsr_link *link = slot->slots->clients[rank].link;
        if (slot->parts[rank].receives && link != NULL && bpsr_link_is_sharing(link, bytes))
            return true;
    }
    return false;
}

/* Where the result goes: to shared memory if a receiver can read it there, or else over first. */
static struct bpsr_piece *choose_output(const struct bpsr_slot *slot, struct bpsr_piece *first,
                                        uint32_t bytes, bool is_copy) {
    if (has_sharing_receiver(slot, bytes))
        return bpsr_piece_new_shared(slot->slots->core, bytes);
    bool fits = bytes == first->bytes && (is_copy || !bpsr_piece_is_loan(first));
    return fits ? first : bpsr_piece_new(slot->slots->core, bytes);
}

static void spend(struct bpsr_slot *slot, const struct bpsr_piece *result) {
    for (uint32_t rank = 0; rank < slot->size; rank++) {
        struct bpsr_piece *piece = slot->parts[rank].oldest;
        if (piece == NULL || (piece->spent_bytes += result->bytes) < piece->bytes)
            continue;
        bpsr_slot_take_piece(slot, rank);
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
    struct bpsr_piece *first = NULL;
    uint32_t count = 0, bytes = UINT32_MAX;
    for (uint32_t position = 0; position < slot->size; position++) {
        struct bpsr_piece *piece = slot->parts[slots->ranks->summing_order[position]].oldest;
        if (piece == NULL)
            continue;
        first = first != NULL ? first : piece;
        slots->inputs[count++] = piece->data + piece->spent_bytes;
        bytes = (uint32_t)bpsr_min(bytes, piece->bytes - piece->spent_bytes);
    }
    BPSR_ASSERT(count > 0 && count == slot->contributors);
    if (bpsr_slot_is_anchored(slot))
        return combine_records(slot, &reduction, first, bytes);
    for (uint32_t i = 0; reduction.rule == BPSR_AVG && i < slot->excused; i++) {
        slots->inputs[count++] = slots->zeros;
        slots->is_partial[reduction.machine_count] = false;
        slots->machine_sizes[reduction.machine_count++] = 1;
    }
    struct bpsr_piece *result = choose_output(slot, first, bytes, count == 1);
    if (result == NULL)
        return NULL;
    if (count > 1)
        (bpsr_slot_is_partial(slot) ? bpsr_combine_partial : bpsr_combine)(
            slots->kernels, &reduction, result->data, slots->inputs,
            bytes / bpsr_type_size(reduction.type));
    else if (result != first)
        memcpy(result->data, slots->inputs[0], bytes);
    spend(slot, result);
    return result;
}
