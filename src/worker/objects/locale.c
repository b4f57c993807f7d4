#include "worker/objects/locale.h"

#include <stdlib.h>

#include "base/util.h"
#include "server/ranks.h"

bool bpsr_seating_init(struct bpsr_seating *seating, const struct bpsr_roster *roster) {
    uint16_t counts[BPSR_MAX_RANKS] = {0};
    *seating = (struct bpsr_seating){.ranks = calloc(roster->size, sizeof(uint32_t))};
    for (uint32_t rank = 0; seating->ranks != NULL && rank < roster->size; rank++) {
        seating->most = (uint32_t)bpsr_max(seating->most, ++counts[roster->machine_of[rank]]);
        if (rank == roster->node)
            seating->own_seat = seating->count;
        if (roster->machine_of[rank] == roster->machine_of[roster->node])
            seating->ranks[seating->count++] = rank;
    }
    return seating->ranks != NULL;
}

static int by_rank(const void *a, const void *b) {
    return (int)*(const uint32_t *)a - (int)*(const uint32_t *)b;
}

int32_t bpsr_seat_of(const struct bpsr_seating *seating, uint32_t rank) {
    const uint32_t *found = bsearch(&rank, seating->ranks, seating->count, sizeof rank, by_rank);
    return found != NULL ? (int32_t)(found - seating->ranks) : -1;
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

struct bpsr_locale *bpsr_locale_new(const struct bpsr_seating *seating,
                                    const struct bpsr_roster *roster, const uint16_t *ranks,
                                    uint32_t count, const struct bpsr_rank_set *excused) {
    struct bpsr_locale *locale =
        calloc(1, sizeof *locale + (count + seating->count) * sizeof(uint16_t));
    if (locale == NULL)
        return NULL;
    uint16_t *order = locale->order, *seats = locale->seats = order + count;
    for (uint32_t i = 0; i < count; i++) {
        order[i] = ranks != NULL ? ranks[i] : (uint16_t)i;
        if (roster->machine_of[order[i]] == roster->machine_of[roster->node] &&
            !is_excused(excused, order[i]))
            *seats++ = (uint16_t)bpsr_seat_of(seating, order[i]);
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
