#include "worker/objects/locale.h"

#include <stdlib.h>

bool bpsr_seating_init(struct bpsr_seating *seating, const struct bpsr_roster *roster) {
    *seating = (struct bpsr_seating){.ranks = calloc(roster->size, sizeof(uint32_t))};
    for (uint32_t rank = 0; seating->ranks != NULL && rank < roster->size; rank++) {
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

struct bpsr_locale bpsr_locale_of_job(const struct bpsr_seating *seating,
                                      const struct bpsr_roster *roster) {
    return (struct bpsr_locale){.count = seating->count,
                                .is_whole = roster->machine_count == 1,
                                .is_shared = roster->machine_count < roster->size};
}

struct bpsr_locale bpsr_locale_of_ranks(const struct bpsr_seating *seating,
                                        const struct bpsr_roster *roster, const uint16_t *ranks,
                                        uint32_t count, uint16_t *seats) {
    struct bpsr_locale locale = {.seats = seats};
    bool has_member[BPSR_MAX_RANKS] = {false};
    for (uint32_t i = 0; i < count; i++) {
        uint32_t machine = roster->machine_of[ranks[i]];
        locale.is_shared |= has_member[machine];
        has_member[machine] = true;
        int32_t seat = bpsr_seat_of(seating, ranks[i]);
        if (seat >= 0)
            seats[locale.count++] = (uint16_t)seat;
    }
    locale.is_whole = locale.count == count;
    return locale;
}
