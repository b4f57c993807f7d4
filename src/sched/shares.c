/* Who sums how much, so that every link is equally busy. */
#include <math.h>

#include "sched/remap.h"

#define MACHINE_WINDOW_BYTES (2.0 * BPSR_MAX_WINDOW_BYTES) /* Pushed by choice, and on request. */
#define FULLEST 0.9 /* Of a server's memory, for its state. */

void bpsr_shares_locate(struct bpsr_seat *seat) {
    const struct bpsr_placer *placer = seat->placer;
    const uint32_t *machine_of = placer->roster.machine_of;
    bool is_local = false, is_ambiguous = false;
    seat->machine = bpsr_seat_is_rank(seat) ? machine_of[seat->number] : BPSR_NO_MACHINE;
    if (bpsr_seat_is_rank(seat))
        return;
    for (uint32_t rank = 0; rank < placer->roster.size; rank++) {
        if (!bpsr_id_equal(placer->seats[rank]->application->host, seat->application->host))
            continue;
        is_ambiguous |= is_local && seat->machine != machine_of[rank];
        is_local = true;
        seat->machine = is_ambiguous ? BPSR_NO_MACHINE : machine_of[rank];
    }
    int32_t given =
        seat->application->share != BPSR_UNSET ? seat->application->share : placer->default_share;
    /* On a worker's host there is no link to measure. */
    seat->speed.is_measured = given == BPSR_UNSET && !is_local;
    seat->speed.share = seat->speed.good_share = given != BPSR_UNSET ? given : BPSR_WHOLE_SHARE;
}

static bool may_sum(const struct bpsr_seat *seat, bool heeds_drains, bool lacks_heir) {
    const struct bpsr_placer *placer = seat->placer;
    if (!bpsr_seat_is_rank(seat))
        return !seat->is_newcomer && !seat->has_drained && !seat->is_lost &&
               !(seat->is_draining && heeds_drains);
    /* A rank that has left dials no more. */
    return seat->application->may_serve && !seat->is_unreachable && !seat->is_unasked &&
           (seat->state == BPSR_SEAT_LINKED || !(placer->avoids_workers || placer->has_leavers) ||
            (lacks_heir && !seat->has_left));
}

/* A worker machine's part goes to the bpsr-servers on it, or else to its first willing rank. */
static double weigh(const struct bpsr_placer *placer, bool heeds_drains, double least_share,
                    double most_spare_share) {
    uint32_t machines = placer->roster.machine_count;
    uint16_t servers_on[BPSR_MAX_RANKS] = {0};
    double spare_share = 0, total = 0;
    bool lacks_heir = bpsr_losses_lack_heir(placer);
    for (uint32_t i = 0; i < placer->seat_count; i++) {
        struct bpsr_seat *seat = placer->seats[(placer->roster.size + i) % placer->seat_count];
        if (seat == NULL)
            continue;
        seat->due = may_sum(seat, heeds_drains, lacks_heir) &&
                    !(bpsr_seat_is_rank(seat) && servers_on[seat->machine] > 0);
        if (seat->machine != BPSR_NO_MACHINE)
            servers_on[seat->machine] += seat->due > 0;
        else
            spare_share += seat->due *= fmax(seat->speed.share, least_share);
    }
    spare_share = fmin(spare_share, most_spare_share * machines);
    BPSR_EACH_SEAT (seat, placer) {
        if (seat->machine == BPSR_NO_MACHINE)
            seat->due = bpsr_server_weight(machines, spare_share, seat->due);
        else if (seat->due > 0)
            seat->due = bpsr_machine_weight(machines, spare_share) / servers_on[seat->machine];
        total += seat->due;
    }
    return total;
}

/* A share that grows must not fail the job, so it leaves room for the windows too. */
static double most_fraction(const struct bpsr_seat *seat, double stored_bytes, double busy_bytes) {
    double capacity = (double)seat->capacity_bytes, most = 1;
    bool may_fill = seat->is_late || stored_bytes > 0;
    if (capacity > 0)
        most = capacity / fmax(stored_bytes / FULLEST, stored_bytes + may_fill * busy_bytes + 1);
    return fmax(most, bpsr_seat_fraction(seat));
}

/* The room that the job's windows have really taken. */
static double count_busiest(const struct bpsr_placer *placer) {
    double bytes = 0;
    BPSR_EACH_SEAT (seat, placer)
        bytes += (double)seat->busiest_bytes;
    return bytes;
}

/* Those that are full stay so, and the others make up for them in proportion. */
static bool fit(const struct bpsr_placer *placer, double total, double busy_bytes) {
    double stored_bytes = 0, scale = 1 / total, full, open;
    BPSR_EACH_SEAT (seat, placer)
        stored_bytes += (double)seat->stored_bytes;
    for (;;) {
        full = open = 0;
        BPSR_EACH_SEAT (seat, placer) {
            double most = most_fraction(seat, stored_bytes, busy_bytes);
            full += seat->due * scale > most ? most : 0;
            open += seat->due * scale > most ? 0 : seat->due;
        }
        if (open == 0 || (1 - full) / open <= scale)
            break;
        scale = (1 - full) / open;
    }
    if (open == 0 && full < 0.999)
        return false;
    BPSR_EACH_SEAT (seat, placer)
        seat->due = fmin(seat->due * scale, most_fraction(seat, stored_bytes, busy_bytes));
    return true;
}

const char *bpsr_shares_deal(struct bpsr_placer *placer, bool heeds_drains) {
    double total = weigh(placer, heeds_drains, 0, INFINITY);
    if (total == 0)
        total = weigh(placer, heeds_drains, 1, INFINITY); /* Too slow, but all there is. */
    if (total == 0)
        return "nobody else can sum; start another bpsr-server";
    double busy_bytes = MACHINE_WINDOW_BYTES * placer->roster.machine_count;
    if (fit(placer, total, busy_bytes))
        return NULL;
    /* What doesn't fit goes to those that would otherwise have no part. */
    total = weigh(placer, heeds_drains, 1, BPSR_WHOLE_SHARE - 1);
    if (fit(placer, total, busy_bytes) ||
        fit(placer, total, fmin(busy_bytes, count_busiest(placer))))
        return NULL;
    return "its state wouldn't fit in the others' BPSR_SERVER_MEMORY or BPSR_JOB_MEMORY; start "
           "another bpsr-server";
}
