#include "server/ranks.h"

#include <stdlib.h>

static int by_machine_then_rank(const void *a, const void *b, void *context) {
    const uint32_t *machine_of = context;
    uint16_t first = *(const uint16_t *)a, second = *(const uint16_t *)b;
    if (machine_of[first] != machine_of[second])
        return machine_of[first] < machine_of[second] ? -1 : 1;
    return first < second ? -1 : 1;
}

void bpsr_ranks_sort(uint16_t *ranks, uint32_t count, const uint32_t *machine_of) {
    qsort_r(ranks, count, sizeof *ranks, by_machine_then_rank, (void *)machine_of);
}

bool bpsr_ranks_init(struct bpsr_ranks *ranks, const struct bpsr_roster *roster) {
    *ranks = (struct bpsr_ranks){
        .size = roster->size,
        .machine_count = roster->machine_count,
        .machine_of = calloc(roster->size, sizeof(uint32_t)),
        .summing_order = calloc(roster->size, sizeof(uint16_t)),
        .host_names = calloc(roster->machine_count, sizeof *ranks->host_names),
        .own_machine =
            roster->node < roster->size ? roster->machine_of[roster->node] : BPSR_NO_MACHINE};
    if (ranks->machine_of == NULL || ranks->summing_order == NULL || ranks->host_names == NULL)
        return false;
    memcpy(ranks->host_names, roster->host_names, ranks->machine_count * sizeof *ranks->host_names);
    for (uint32_t rank = 0; rank < ranks->size; rank++) {
        ranks->machine_of[rank] = roster->machine_of[rank];
        ranks->summing_order[rank] = (uint16_t)rank;
        ranks->local_size += roster->machine_of[rank] == ranks->own_machine;
    }
    bpsr_ranks_sort(ranks->summing_order, ranks->size, ranks->machine_of);
    return true;
}

void bpsr_ranks_destroy(struct bpsr_ranks *ranks) {
    free(ranks->machine_of);
    free(ranks->summing_order);
    free(ranks->host_names);
}
