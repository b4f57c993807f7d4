#include "worker/objects/locale.h"

#include <stdlib.h>

#include "base/util.h"
#include "server/ranks.h"

bool bpsr_local_ranks_init(struct bpsr_local_ranks *local_ranks, const struct bpsr_roster *roster) {
    uint16_t counts[BPSR_MAX_RANKS] = {0};
    *local_ranks = (struct bpsr_local_ranks){.ranks = calloc(roster->size, sizeof(uint32_t))};
    for (uint32_t rank = 0; local_ranks->ranks != NULL && rank < roster->size; rank++) {
        local_ranks->most =
            (uint32_t)bpsr_max(local_ranks->most, ++counts[roster->machine_of[rank]]);
        if (rank == roster->node)
            local_ranks->own_index = local_ranks->count;
        if (roster->machine_of[rank] == roster->machine_of[roster->node])
            local_ranks->ranks[local_ranks->count++] = rank;
    }
    return local_ranks->ranks != NULL;
}

static int by_rank(const void *a, const void *b) {
    return (int)*(const uint32_t *)a - (int)*(const uint32_t *)b;
}

int32_t bpsr_local_index_of(const struct bpsr_local_ranks *local_ranks, uint32_t rank) {
    const uint32_t *found =
        bsearch(&rank, local_ranks->ranks, local_ranks->count, sizeof rank, by_rank);
    return found != NULL ? (int32_t)(found - local_ranks->ranks) : -1;
}

static bool is_excused(const struct bpsr_rank_set *excused, uint32_t rank) {
    return excused != NULL && bpsr_rank_set_has(excused, rank);
}

/* Adds the ranks of one machine. */
static void add_machine(struct bpsr_locale *locale, uint32_t own_rank, const uint16_t *ranks,
                        uint32_t count, const struct bpsr_rank_set *excused) {
    uint16_t present = 0;
    int32_t own = -1;
    for (uint32_t i = 0; i < count; i++) {
        own = ranks[i] == own_rank ? present : own;
        present += !is_excused(excused, ranks[i]);
    }
    bool merges = present == count;
    if (own >= 0) {
        locale->merges = merges;
        locale->local = (struct bpsr_place){(uint16_t)own, present};
        locale->by_rank.part = (uint16_t)(locale->by_rank.part_count + own);
        locale->by_machine.part = (uint16_t)(locale->by_machine.part_count + (merges ? 0 : own));
    }
    locale->by_rank.part_count += present;
    locale->by_machine.part_count += merges ? 1 : present;
    locale->excused += count - present;
    locale->is_shared |= count > 1;
}

struct bpsr_locale *bpsr_locale_new(const struct bpsr_local_ranks *local_ranks,
                                    const struct bpsr_roster *roster, const uint16_t *ranks,
                                    uint32_t count, const struct bpsr_rank_set *excused) {
    struct bpsr_locale *locale =
        calloc(1, sizeof *locale + (count + local_ranks->count) * sizeof(uint16_t));
    if (locale == NULL)
        return NULL;
    uint16_t *order = locale->order, *local_indices = locale->local_indices = order + count;
    for (uint32_t i = 0; i < count; i++) {
        order[i] = ranks != NULL ? ranks[i] : (uint16_t)i;
        if (roster->machine_of[order[i]] == roster->machine_of[roster->node] &&
            !is_excused(excused, order[i]))
            *local_indices++ = (uint16_t)bpsr_local_index_of(local_ranks, order[i]);
    }
    bpsr_ranks_sort(order, count, roster->machine_of);
    for (uint32_t first = 0, end = 1; first < count; first = end++) {
        while (end < count && roster->machine_of[order[end]] == roster->machine_of[order[first]])
            end++;
        add_machine(locale, roster->node, order + first, end - first, excused);
    }
    locale->is_whole = locale->local.part_count == count;
    return locale;
}
