/* Who shares this rank's machine, and how a group lies across machines. Neither changes once it is
 * made, so any thread may read it. */
#ifndef BPSR_WORKER_LOCALE_H
#define BPSR_WORKER_LOCALE_H

#include "net/control.h"

/* A rank's seat is its place among its machine's ranks. */
struct bpsr_seating {
    uint32_t count, own_seat;
    uint32_t *ranks; /* By seat. From malloc. */
};

/* False without the memory. */
bool bpsr_seating_init(struct bpsr_seating *seating, const struct bpsr_roster *roster);

/* -1 for a rank of another machine. */
int32_t bpsr_seat_of(const struct bpsr_seating *seating, uint32_t rank);

struct bpsr_locale {
    uint32_t count;        /* Of its members on this machine. */
    const uint16_t *seats; /* Theirs. NULL: every seat. */
    bool is_whole;         /* It has no others. */
    bool is_shared;        /* Some machine has several, so all members agree on this. */
};

struct bpsr_locale bpsr_locale_of_job(const struct bpsr_seating *seating,
                                      const struct bpsr_roster *roster);

/* seats has room for count, and must outlive the result. */
struct bpsr_locale bpsr_locale_of_ranks(const struct bpsr_seating *seating,
                                        const struct bpsr_roster *roster, const uint16_t *ranks,
                                        uint32_t count, uint16_t *seats);

static inline uint32_t bpsr_locale_seat(const struct bpsr_locale *locale, uint32_t member) {
    return locale->seats != NULL ? locale->seats[member] : member;
}

#endif
