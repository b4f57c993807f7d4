/* Finds each bpsr-server's share from the job's own traffic.
 *
 * A server that steadily answers more slowly than its weight demands, at the rate of a worker's
 * link, is cut to what it has shown. Nothing shows that one could take more, so that is tried, ever
 * more rarely. And servers that do most of the work may all be slow, so then the ranks are tried in
 * their place. Rates are upper quartiles, since a lost packet stalls a good link for a while. */
#include <math.h>

#include "sched/remap.h"

#define FIRST_SHARE 4.0 /* Below three quarters of it, a server is not worth its delays. */
#define FULL_PACE 0.88
#define FIRST_REST_NS (4 * BPSR_SECOND)
#define LONGEST_REST_NS (600 * BPSR_SECOND)
#define LEAST_STALL_NS (80 * BPSR_MILLISECOND)

enum {
    FEW_SAMPLES = 3,
    MANY_SAMPLES = 12,
    ALL_SAMPLES = BPSR_COUNT((struct bpsr_samples){0}.values),
};

static void add_sample(struct bpsr_samples *samples, double rate) {
    samples->values[samples->count++ % ALL_SAMPLES] = (float)rate;
}

static int by_value(const void *a, const void *b) {
    return (*(const float *)a > *(const float *)b) - (*(const float *)a < *(const float *)b);
}

/* Rounds down, so it is never the highest of several, which may be a burst. */
static double quartile(struct bpsr_samples samples, size_t number) {
    size_t count = (size_t)bpsr_min(samples.count, ALL_SAMPLES);
    qsort(samples.values, count, sizeof *samples.values, by_value);
    return count > 0 ? samples.values[(count - 1) * number / 4] : 0;
}

void bpsr_rates_forget(struct bpsr_placer *placer) {
    BPSR_EACH_SEAT (seat, placer)
        seat->speed.stalled_ns = seat->speed.rates.count = 0;
}

void bpsr_rates_start_small(struct bpsr_seat *server) {
    struct bpsr_speed_estimate *speed = &server->speed;
    if (!speed->is_measured)
        return;
    speed->share = FIRST_SHARE;
    speed->good_share = 0;
    speed->is_growing = true;
}

/* ---- A report ---- */

struct view {
    double on_machines, on_trial; /* Fractions of the job. */
    uint64_t machines_busy_ns;
    bool are_others_busy; /* Than those on trial. */
    double link_rate;
    double tensor_rate; /* That it allows, with the weights as they are. */
};

/* What a machine sums crosses its link once for each of the others, and not for itself. */
static double link_bytes_for_each(const struct bpsr_seat *seat) {
    double machines = seat->placer->roster.machine_count;
    return seat->machine != BPSR_NO_MACHINE ? 2 * (machines - 1) / machines : 1;
}

static int by_busy_time(const void *a, const void *b) {
    uint64_t one = (*(struct bpsr_seat *const *)a)->speed.latest.busy_ns;
    uint64_t other = (*(struct bpsr_seat *const *)b)->speed.latest.busy_ns;
    return (one > other) - (one < other);
}

/* The link is full until a third of the job, or the machines' part of it, is done. */
static void sample_link(struct bpsr_placer *placer, const struct view *view) {
    struct bpsr_seat **seats = calloc(placer->seat_count, sizeof(struct bpsr_seat *));
    uint32_t count = 0;
    double done = 0, full_ns = 0, early_rate = 0, mean_rate = 0;
    if (seats == NULL)
        return;
    BPSR_EACH_SEAT (seat, placer) {
        if (seat->weight > 0)
            seats[count++] = seat;
    }
    qsort(seats, count, sizeof(struct bpsr_seat *), by_busy_time);
    for (uint32_t i = 0; i < count && done < 0.33; done += bpsr_seat_fraction(seats[i++]))
        full_ns = (double)seats[i]->speed.latest.busy_ns;
    if (view->on_machines > 0.1)
        full_ns = fmin(full_ns, (double)view->machines_busy_ns);
    for (uint32_t i = 0; i < count && full_ns > 0; i++) {
        double bytes = link_bytes_for_each(seats[i]) * (double)seats[i]->speed.latest.bytes;
        early_rate += bytes / fmax((double)seats[i]->speed.latest.busy_ns, full_ns);
        mean_rate += bytes / (double)seats[count - 1]->speed.latest.busy_ns;
    }
    /* The first is too high, since the last lanes speed up once the others are done. */
    if (mean_rate > 0)
        add_sample(&placer->rates.link, fmax(0.92 * early_rate, mean_rate));
    free(seats);
}

static struct view take_in(struct bpsr_placer *placer, struct bpsr_codec *body) {
    struct view view = {0};
    double load = 0;
    for (uint32_t i = 0; i < placer->listed_count; i++) {
        struct bpsr_seat *seat = placer->listed[i];
        struct bpsr_lane_rate rate = {0};
        BPSR_CODE(body, rate);
        if (seat == NULL || seat->weight == 0)
            continue;
        struct bpsr_speed_estimate *speed = &seat->speed;
        speed->latest = rate;
        speed->stalled_ns += (int64_t)(rate.busy_ns % LONGEST_REST_NS);
        if (rate.bytes > 0 && speed->stalled_ns > 0) {
            add_sample(&speed->rates, (double)rate.bytes / (double)speed->stalled_ns);
            speed->stalled_ns = 0;
        }
        load += link_bytes_for_each(seat) * bpsr_seat_fraction(seat);
        view.are_others_busy |= !speed->is_growing && rate.busy_ns > 0;
        view.on_trial += speed->is_growing ? bpsr_seat_fraction(seat) : 0;
        if (seat->machine != BPSR_NO_MACHINE) {
            view.on_machines += bpsr_seat_fraction(seat);
            view.machines_busy_ns =
                (uint64_t)bpsr_max((int64_t)view.machines_busy_ns, (int64_t)rate.busy_ns);
        }
    }
    /* Servers that grow together can't be judged by one another. */
    if (view.on_machines > 0.1 || view.on_trial < 0.5)
        sample_link(placer, &view);
    view.link_rate = quartile(placer->rates.link, 3);
    view.tensor_rate = view.link_rate / load;
    return view;
}

/* ---- One server ---- */

static int64_t longer_rest_ns(int64_t rest_ns, int64_t least_ns) {
    return bpsr_clamp(4 * rest_ns, least_ns, LONGEST_REST_NS);
}

static void end_trial(struct bpsr_seat *seat, double share, int64_t rest_ns) {
    struct bpsr_speed_estimate *speed = &seat->speed;
    speed->share = speed->good_share = share;
    speed->is_growing = false;
    speed->rest_ns = rest_ns;
    speed->next_try_ns = seat->placer->core->now_ns + rest_ns;
}

static void cut(struct bpsr_seat *seat, double shown) {
    struct bpsr_speed_estimate *speed = &seat->speed;
    double last = speed->good_share;
    bool is_whole = shown > FULL_PACE * BPSR_WHOLE_SHARE && FULL_PACE * shown < BPSR_WHOLE_SHARE;
    /* Too large a share slows the whole job, and one that is too small only wastes a little. */
    shown = is_whole ? BPSR_WHOLE_SHARE : 0.97 * shown - 1.5;
    if (shown < FIRST_SHARE * 0.75)
        shown = 0;
    bool is_news = shown < FULL_PACE * last || FULL_PACE * shown > last || speed->rest_ns == 0;
    if (is_news && shown < BPSR_WHOLE_SHARE)
        bpsr_log(seat->placer->log, BPSR_LOG_NOTICE,
                 "%s sums more slowly than the others, so its share is %.0f%%",
                 bpsr_seat_name(seat).text, shown);
    end_trial(seat, shown, longer_rest_ns(is_news ? 0 : speed->rest_ns, FIRST_REST_NS));
}

/* It stops at a whole share, which is the usual one, and goes past that only after a rest. */
static void grow(struct bpsr_seat *seat, const struct view *view, double shown) {
    struct bpsr_speed_estimate *speed = &seat->speed;
    bool is_whole = speed->share == BPSR_WHOLE_SHARE;
    bool is_enough = speed->share >= BPSR_LARGEST_SHARE ||
                     (speed->share >= BPSR_WHOLE_SHARE && view->on_machines == 0);
    if (speed->is_growing)
        bpsr_log(seat->placer->log, BPSR_LOG_INFO, "%s keeps up, so its share is %.0f%%",
                 bpsr_seat_name(seat).text, speed->share);
    if (is_enough || (is_whole && (speed->is_growing || speed->rest_ns == 0))) {
        end_trial(seat, speed->share, 2 * FIRST_REST_NS);
        return;
    }
    speed->good_share = speed->share;
    if (speed->is_growing && speed->share < BPSR_WHOLE_SHARE)
        speed->share = fmax(3 * speed->share, 2 * shown);
    else
        speed->share *= 1.6;
    speed->share = fmin(speed->share, speed->good_share < BPSR_WHOLE_SHARE ? BPSR_WHOLE_SHARE
                                                                           : BPSR_LARGEST_SHARE);
    speed->is_growing = true;
}

static void judge(struct bpsr_seat *seat, const struct view *view) {
    struct bpsr_speed_estimate *speed = &seat->speed;
    const struct bpsr_placer *placer = seat->placer;
    bool may_try = !speed->is_growing && placer->core->now_ns >= speed->next_try_ns;
    if (speed->share == 0 && may_try)
        bpsr_rates_start_small(seat);
    if (seat->weight == 0 || placer->rates.link.count == 0)
        return;
    double rate = quartile(speed->rates, 3), due = bpsr_seat_fraction(seat) * view->tensor_rate;
    double shown = BPSR_WHOLE_SHARE * quartile(speed->rates, 2) * placer->roster.machine_count /
                   view->link_rate;
    /* The longer that it has been trusted, and the less that it lags, the more evidence it takes.
     */
    uint32_t count = speed->rates.count / (speed->is_growing ? 1 : 2);
    double least_pace = count >= MANY_SAMPLES ? FULL_PACE : count >= FEW_SAMPLES ? 0.7 : 0;
    /* One that has shown nothing yet is holding a step up. */
    if (speed->good_share == 0 && !view->are_others_busy && count > 0 &&
        speed->latest.busy_ns > LEAST_STALL_NS / 2)
        least_pace = fmax(least_pace, 0.5);
    bool knows_link = placer->rates.link.count >= FEW_SAMPLES;
    least_pace /= knows_link ? 1 : 4;
    bool is_stalled = speed->is_growing && speed->good_share == 0 &&
                      (double)speed->stalled_ns > fmax(LEAST_STALL_NS, BPSR_USUAL_RUN_BYTES / due);
    /* The ranks' new lanes crowd it at first, and its old share will be judged again. */
    double good_pace = speed->share < speed->good_share ? 0.75 : FULL_PACE;
    if (is_stalled || rate < least_pace * due)
        cut(seat, is_stalled ? 0 : shown);
    else if (knows_link && rate >= good_pace * due && (speed->is_growing || may_try) &&
             count >= (speed->share < BPSR_WHOLE_SHARE ? 2 : MANY_SAMPLES))
        grow(seat, view, shown);
}

/* ---- All servers against the ranks ---- */

static bool is_time_to_try_ranks(const struct bpsr_placer *placer, const struct view *view) {
    return view->on_machines <= 0.1 && view->on_trial == 0 &&
           placer->rates.link.count >= MANY_SAMPLES &&
           placer->core->now_ns >= placer->rates.next_try_ns && placer->roster.machine_count > 1 &&
           placer->seats[0]->application->may_serve && !placer->avoids_workers &&
           !placer->has_leavers;
}

/* The link's rate then shows, and servers that keep up with it grow back at once. */
static void try_ranks(struct bpsr_placer *placer) {
    double total = 0, enough = (double)placer->roster.machine_count * BPSR_WHOLE_SHARE;
    BPSR_EACH_SEAT (seat, placer)
        total += seat->machine == BPSR_NO_MACHINE && seat->weight > 0 ? seat->speed.share : 0;
    BPSR_EACH_SEAT (seat, placer) {
        if (!seat->speed.is_measured || seat->weight == 0)
            continue;
        seat->speed.share *= 0.7 * fmin(enough / total, 1);
        seat->speed.is_growing = true;
    }
    placer->rates.link.count = 0;
    placer->rates.rest_ns = longer_rest_ns(placer->rates.rest_ns, 8 * FIRST_REST_NS);
}

bool bpsr_rates_hear(struct bpsr_placer *placer, const struct bpsr_frame *frame,
                     struct bpsr_codec *body) {
    struct bpsr_rates *rates = &placer->rates;
    if (frame->index != placer->epoch || !placer->is_on_target)
        return true;
    if (frame->length != placer->listed_count * sizeof(struct bpsr_lane_rate))
        return false;
    struct view view = take_in(placer, body);
    bool tries_ranks = is_time_to_try_ranks(placer, &view);
    if (tries_ranks)
        try_ranks(placer);
    if (tries_ranks || view.on_machines > 0.1)
        rates->next_try_ns = placer->core->now_ns + bpsr_max(rates->rest_ns, 8 * FIRST_REST_NS);
    BPSR_EACH_SEAT (seat, placer) {
        if (seat->speed.is_measured && !seat->is_newcomer && !seat->is_draining)
            judge(seat, &view);
    }
    bpsr_remap_review(placer);
    return true;
}
