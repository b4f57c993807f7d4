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
                                        uint32_t input_count) {
    if (has_sharing_receiver(slot, first->bytes))
        return bpsr_piece_new_shared(slot->slots->core, first->bytes);
    return input_count > 1 && bpsr_piece_is_loan(first)
               ? bpsr_piece_new(slot->slots->core, first->bytes)
               : first;
}

struct bpsr_piece *bpsr_slot_combine(struct bpsr_slot *slot) {
    struct bpsr_slots *slots = slot->slots;
    struct bpsr_reduction reduction = lay_out(slot);
    struct bpsr_piece *first = NULL, **end = &first;
    uint32_t count = 0;
    for (uint32_t position = 0; position < slot->size; position++) {
        uint32_t rank = slots->ranks->summing_order[position];
        if (!slot->parts[rank].contributes)
            continue;
        *end = bpsr_slot_take_piece(slot, rank);
        slots->inputs[count++] = (*end)->data;
        end = &(*end)->next;
    }
    *end = NULL;
    BPSR_ASSERT(first != NULL);
    for (uint32_t i = 0; reduction.rule == BPSR_AVG && i < slot->excused; i++) {
        slots->inputs[count++] = slots->zeros;
        slots->is_partial[reduction.machine_count] = false;
        slots->machine_sizes[reduction.machine_count++] = 1;
    }
    struct bpsr_piece *result = choose_output(slot, first, count);
    if (result != NULL && count > 1)
        (bpsr_slot_is_partial(slot) ? bpsr_combine_partial : bpsr_combine)(
            slots->kernels, &reduction, result->data, slots->inputs,
            result->bytes / bpsr_type_size(reduction.type));
    else if (result != NULL && result != first)
        memcpy(result->data, first->data, first->bytes);
    for (struct bpsr_piece *spent = first, *next; spent != NULL; spent = next) {
        next = spent->next;
        if (spent != result)
            bpsr_piece_free(slots->core, spent);
    }
    return result;
}
