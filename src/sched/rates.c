/* Finds each bpsr-server's share from the job's own traffic.
 *
 * A seat's cost is the time that it takes for its part of one byte of a tensor. In a balanced job
 * all costs are equal, so a server that costs more than most is cut in proportion. Nothing shows
 * that one could take more, so that is tried, ever more rarely. And if the servers do most of the
 * work they may all be slow, so the ranks are tried in their place. */
#include <math.h>

#include "sched/remap.h"

#define FIRST_SHARE 4.0 /* Below three quarters of it, a server is not worth its delays. */
#define FULL_PACE 0.9   /* Less is lagging. */
#define TRIAL_LAG_NS (40 * BPSR_MILLISECOND)
#define STEADY_LAG_NS (250 * BPSR_MILLISECOND)
#define TRIAL_NS (500 * BPSR_MILLISECOND)
#define WINDOW_NS (2 * BPSR_SECOND)
#define FIRST_REST_NS BPSR_SECOND
#define LONGEST_REST_NS (600 * BPSR_SECOND)

void bpsr_rates_forget(struct bpsr_placer *placer) {
    BPSR_EACH_SEAT (seat, placer) {
        seat->speed.moved = seat->speed.stalled = (struct bpsr_lane_rate){0};
        seat->speed.samples = 0;
    }
}

void bpsr_rates_start_small(struct bpsr_seat *server) {
    struct bpsr_speed_estimate *speed = &server->speed;
    if (!speed->is_measured)
        return;
    speed->share = FIRST_SHARE;
    speed->good_share = 0;
    speed->is_growing = speed->is_new = true;
}

/* ---- Costs ---- */

static double ns_per_byte(struct bpsr_lane_rate rate) {
    return rate.bytes > 0 ? (double)rate.busy_ns / (double)rate.bytes : 0;
}

static double cost_of(const struct bpsr_seat *seat) {
    return fmax(ns_per_byte(seat->speed.moved), ns_per_byte(seat->speed.stalled)) *
           bpsr_seat_fraction(seat);
}

struct view {
    double usual_cost, worst_cost; /* The first is 0 until a third of the job has been seen. */
    double load;                   /* The bytes on a worker's link, for each of a tensor. */
    double on_machines, on_trial;  /* Fractions of the job. */
    int64_t busy_ns;
    bool is_idle; /* But for the servers on trial. */
};

static int by_cost(const void *a, const void *b) {
    double one = cost_of(*(struct bpsr_seat *const *)a);
    double other = cost_of(*(struct bpsr_seat *const *)b);
    return (one > other) - (one < other);
}

static void find_usual_cost(const struct bpsr_placer *placer, struct view *view) {
    struct bpsr_seat **seen = calloc(placer->seat_count, sizeof(struct bpsr_seat *));
    uint32_t count = 0;
    double fraction = 0;
    if (seen == NULL)
        return;
    BPSR_EACH_SEAT (seat, placer) {
        if (seat->speed.samples > 0)
            seen[count++] = seat;
    }
    qsort(seen, count, sizeof(struct bpsr_seat *), by_cost);
    for (uint32_t i = 0; i < count && view->usual_cost == 0; i++) {
        if ((fraction += bpsr_seat_fraction(seen[i])) >= 0.33)
            view->usual_cost = cost_of(seen[i]);
    }
    free(seen);
}

static struct view take_in(struct bpsr_placer *placer, struct bpsr_codec *body) {
    struct view view = {.is_idle = true};
    for (uint32_t i = 0; i < placer->listed_count; i++) {
        struct bpsr_seat *seat = placer->listed[i];
        struct bpsr_lane_rate rate = {0};
        BPSR_CODE(body, rate);
        if (seat == NULL || seat->weight == 0)
            continue;
        struct bpsr_speed_estimate *speed = &seat->speed;
        speed->stalled = rate.is_bound ? rate : (struct bpsr_lane_rate){0};
        if (!rate.is_bound && rate.bytes > 0) {
            speed->moved.bytes += rate.bytes;
            speed->moved.busy_ns += rate.busy_ns;
            speed->samples++;
        }
        view.is_idle &= speed->is_growing || rate.bytes == 0;
        view.on_trial += speed->is_growing ? bpsr_seat_fraction(seat) : 0;
        view.on_machines += seat->machine != BPSR_NO_MACHINE ? bpsr_seat_fraction(seat) : 0;
        view.worst_cost = fmax(view.worst_cost, cost_of(seat));
        view.busy_ns = bpsr_max(view.busy_ns, (int64_t)speed->moved.busy_ns);
    }
    double machines = placer->roster.machine_count;
    view.load = 1 + (machines - 2) * view.on_machines / machines;
    find_usual_cost(placer, &view);
    return view;
}

/* ---- One server ---- */

static int64_t longer_rest_ns(int64_t rest_ns) {
    return bpsr_clamp(4 * rest_ns, FIRST_REST_NS, LONGEST_REST_NS);
}

static void cut(struct bpsr_seat *seat, double pace) {
    struct bpsr_speed_estimate *speed = &seat->speed;
    double last = speed->good_share, found = speed->share * pace;
    /* After a trial, what worked before it. Otherwise the cause may be a moment's stall. */
    if (speed->is_growing)
        speed->share = speed->is_new && speed->samples > 0 ? fmax(found, last) : last;
    else
        speed->share = fmax(found, speed->share / 4);
    speed->share = speed->good_share = speed->share >= FIRST_SHARE * 0.75 ? speed->share : 0;
    if (speed->share != last || (speed->is_new && speed->rest_ns == 0))
        bpsr_log(seat->placer->log, BPSR_LOG_NOTICE,
                 "%s sums more slowly than the others, so its share is %.0f%%",
                 bpsr_seat_name(seat).text, speed->share);
    bool is_repeat = speed->is_growing || speed->share == 0;
    speed->rest_ns = longer_rest_ns(is_repeat ? bpsr_max(speed->rest_ns, FIRST_REST_NS) : 0);
    speed->next_try_ns = seat->placer->core->now_ns + speed->rest_ns;
    speed->is_growing = speed->is_new = false;
}

/* It stops at a whole share, which is the usual one, and goes past that only after a rest. */
static void grow(struct bpsr_seat *seat, const struct view *view) {
    struct bpsr_speed_estimate *speed = &seat->speed;
    bool is_whole = speed->share == BPSR_WHOLE_SHARE;
    bool is_enough = speed->share >= BPSR_WHOLE_SHARE && view->on_machines == 0;
    if (speed->is_growing && speed->share != speed->good_share)
        bpsr_log(seat->placer->log, BPSR_LOG_INFO, "%s keeps up, so its share is %.0f%%",
                 bpsr_seat_name(seat).text, speed->share);
    speed->good_share = speed->share;
    if (is_enough || (is_whole && (speed->is_growing || speed->rest_ns == 0))) {
        speed->is_growing = speed->is_new = false;
        speed->rest_ns = FIRST_REST_NS;
        speed->next_try_ns = seat->placer->core->now_ns + 4 * FIRST_REST_NS;
        return;
    }
    speed->is_growing = true;
    speed->cost_before = view->worst_cost;
    speed->share *= speed->is_new ? 3 : 1.5;
    if (speed->good_share < BPSR_WHOLE_SHARE)
        speed->share = fmin(speed->share, BPSR_WHOLE_SHARE);
}

static void judge(struct bpsr_seat *seat, const struct view *view) {
    struct bpsr_speed_estimate *speed = &seat->speed;
    const struct bpsr_placer *placer = seat->placer;
    bool may_try = !speed->is_growing && placer->core->now_ns >= speed->next_try_ns;
    double due_cost = view->usual_cost, cost = cost_of(seat);
    /* Servers that grow together can't be judged by one another. */
    if (speed->is_growing && placer->rates.link_cost > 0 && view->on_trial > 0.5)
        due_cost = fmin(due_cost > 0 ? due_cost : INFINITY, 1.1 * view->load * placer->rates.link_cost);
    if (speed->share == 0 && may_try)
        bpsr_rates_start_small(seat);
    if (speed->is_new && speed->samples == 0 && view->is_idle && view->on_trial < 0.5 &&
        speed->stalled.busy_ns > 2 * TRIAL_LAG_NS) {
        cut(seat, 0);
        return;
    }
    if (cost == 0 || due_cost == 0)
        return;
    double pace = due_cost / cost;
    int64_t busy_ns = bpsr_max((int64_t)speed->moved.busy_ns, (int64_t)speed->stalled.busy_ns);
    bool is_small = speed->is_new && speed->share < BPSR_WHOLE_SHARE;
    bool is_timed = speed->is_growing && view->busy_ns >= TRIAL_NS;
    /* More than a whole share must speed the job up, or it would stay when others recover. */
    bool is_useless =
        is_timed && speed->share > BPSR_WHOLE_SHARE && view->worst_cost >= speed->cost_before;
    bool is_undecided = is_timed && view->busy_ns >= 2 * TRIAL_NS && pace < FULL_PACE;
    if (is_useless || is_undecided ||
        (double)busy_ns * (FULL_PACE - pace) > (speed->is_growing ? TRIAL_LAG_NS : STEADY_LAG_NS))
        cut(seat, pace);
    else if (pace >= FULL_PACE && speed->samples > 0 && (speed->is_growing || may_try) &&
             (is_small || view->busy_ns >= TRIAL_NS))
        grow(seat, view);
}

/* ---- All servers against the ranks ---- */

static void scale_shares(const struct bpsr_placer *placer) {
    double total = 0, enough = (double)placer->roster.machine_count * BPSR_WHOLE_SHARE;
    BPSR_EACH_SEAT (seat, placer)
        total += seat->machine == BPSR_NO_MACHINE && seat->weight > 0 ? seat->speed.share : 0;
    BPSR_EACH_SEAT (seat, placer) {
        if (seat->speed.is_measured && !seat->speed.is_growing)
            seat->speed.share *= 0.7 * fmin(enough / total, 1);
    }
}

static void end_trial_of_ranks(struct bpsr_placer *placer, const struct view *view) {
    struct bpsr_rates *rates = &placer->rates;
    bool is_better = view->on_machines > 0 && view->worst_cost < 0.9 * rates->cost_before;
    rates->cost_before = 0;
    rates->rest_ns = is_better ? 0 : longer_rest_ns(bpsr_max(rates->rest_ns, 8 * FIRST_REST_NS));
    rates->next_try_ns = placer->core->now_ns + rates->rest_ns;
    BPSR_EACH_SEAT (seat, placer) {
        struct bpsr_speed_estimate *speed = &seat->speed;
        if (!speed->is_measured || speed->is_growing)
            continue;
        if (is_better)
            bpsr_log(placer->log, BPSR_LOG_NOTICE,
                     "%s sums more slowly than the ranks, so its share is %.0f%%",
                     bpsr_seat_name(seat).text, speed->share);
        speed->share = speed->good_share = is_better ? speed->share : speed->good_share;
        speed->next_try_ns = bpsr_max(speed->next_try_ns, placer->core->now_ns + 4 * FIRST_REST_NS);
    }
}

static bool is_time_to_try_ranks(const struct bpsr_placer *placer, const struct view *view) {
    return view->on_machines < 0.33 && view->on_trial == 0 && view->busy_ns >= TRIAL_NS &&
           placer->core->now_ns >= placer->rates.next_try_ns && placer->roster.machine_count > 1 &&
           placer->seats[0]->join->may_serve && !placer->avoids_workers && !placer->has_leavers;
}

bool bpsr_rates_hear(struct bpsr_placer *placer, const struct bpsr_frame *frame,
                     struct bpsr_codec *body) {
    struct bpsr_rates *rates = &placer->rates;
    if (frame->index != placer->epoch || !placer->is_on_target)
        return true;
    if (frame->length != placer->listed_count * sizeof(struct bpsr_lane_rate))
        return false;
    struct view view = take_in(placer, body);
    if (view.on_trial <= 0.5 && view.usual_cost > 0)
        rates->link_cost += (view.usual_cost / view.load - rates->link_cost) /
                            (rates->link_cost > 0 ? 4 : 1);
    if (rates->cost_before > 0) {
        if (view.busy_ns >= TRIAL_NS)
            end_trial_of_ranks(placer, &view);
    } else if (is_time_to_try_ranks(placer, &view) && view.worst_cost < 1.5 * view.usual_cost) {
        rates->cost_before = view.worst_cost;
        scale_shares(placer);
        bpsr_rates_forget(placer);
    } else {
        BPSR_EACH_SEAT (seat, placer) {
            if (seat->speed.is_measured && !seat->is_newcomer && !seat->is_draining)
                judge(seat, &view);
        }
    }
    if (view.busy_ns >= WINDOW_NS)
        bpsr_rates_forget(placer);
    bpsr_remap_review(placer);
    return true;
}
