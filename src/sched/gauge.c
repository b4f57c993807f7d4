/* Measures servers on other hosts against one worker, the reference, while no operation runs. All
 * ranks push-pull zeros with one node at a time, so that its link or its processor is the limit. */
#include "sched/epochs.h"

#include "sched/placement.h"

#define LONG_ENOUGH_NS (40 * BPSR_MILLISECOND)
#define REFERENCE_DIAL_NS (2 * BPSR_SECOND)
#define FIRST_GAP_NS (10 * BPSR_SECOND)
#define LONGEST_GAP_NS (1280 * BPSR_SECOND)

enum {
    FIRST_PROBE_BYTES = 512 * 1024, /* Of all ranks together. */
    MOST_GROWTH = 16,
    ENOUGH_ROUND_TRIPS = 12,
    /* Other work can only lower a rate, so one that stands out is taken as the best of several. */
    MOST_PASSES = 3,
    /* A short probe is biased by bursts and by filling the windows, so later ones are longer. */
    CLOSER_LOOK = 5,
    /* Shares between these count as whole. */
    LEAST_WHOLE_SHARE = 92,
    MOST_WHOLE_SHARE = 125,
    /* A loss halves TCP's rate, and with such a round trip no probe outlasts the recovery. */
    FAR_US = 5000,
    LEAST_WHOLE_SHARE_IF_FAR = 50,
    MOST_WHOLE_SHARE_IF_FAR = 200,
};

static bool is_unknown(const struct bpsr_node *node) {
    return node->is_measured && node->share == 0 && !node->left && !node->is_retiring;
}

bool bpsr_gauge_is_due(const struct bpsr_sched *sched) {
    uint32_t unknown = 0, servers = 0;
    for (uint32_t number = 0; number < bpsr_node_count(sched); number++) {
        unknown += is_unknown(bpsr_node_at(sched, number));
        servers += bpsr_node_is_present_server(bpsr_node_at(sched, number));
    }
    return unknown > 0 && (sched->assembly.machine_total > 1 || servers > 1);
}

/* That may have the worker's port. */
static bool has_own_server(const struct bpsr_sched *sched, uint32_t rank) {
    for (uint32_t number = sched->assembly.worker_total; number < bpsr_node_count(sched);
         number++) {
        const struct bpsr_node *server = bpsr_node_at(sched, number);
        if (!server->left && server->machine == bpsr_node_at(sched, rank)->machine)
            return true;
    }
    return false;
}

static struct bpsr_node *find_reference(const struct bpsr_sched *sched) {
    if (sched->assembly.machine_total == 1 || sched->workers_are_unreachable ||
        sched->gauge.lacks_reference)
        return NULL;
    for (uint32_t rank = 0; rank < sched->assembly.worker_total; rank++) {
        if (sched->seats[rank]->join.may_serve && !has_own_server(sched, rank))
            return bpsr_node_at(sched, rank);
    }
    return NULL;
}

void bpsr_gauge_deal(struct bpsr_sched *sched) {
    sched->gauge.reference = find_reference(sched);
    for (uint32_t number = 0; number < bpsr_node_count(sched); number++) {
        struct bpsr_node *node = bpsr_node_at(sched, number);
        node->weight = is_unknown(node) || node == sched->gauge.reference;
    }
}

void bpsr_gauge_do_without_reference(struct bpsr_sched *sched) {
    sched->gauge.lacks_reference = true;
    bpsr_log(sched->log, BPSR_LOG_INFO,
             "%s can't be reached, so the fastest server counts as being as fast as a worker",
             bpsr_node_name(sched->gauge.reference).text);
    bpsr_epochs_place(sched);
}

static void reference_is_late(struct bpsr_timer *timer) {
    bpsr_gauge_do_without_reference(BPSR_CONTAINER(timer, struct bpsr_sched, gauge.patience));
}

/* A job with enough servers needs no way to its workers, so a firewall mustn't cost it long. */
void bpsr_gauge_await_lanes(struct bpsr_sched *sched) {
    if (sched->gauge.reference != NULL)
        bpsr_timer_start(sched->core, &sched->gauge.patience, REFERENCE_DIAL_NS, reference_is_late);
}

/* ---- Shares ---- */

static double standard_rate(const struct bpsr_sched *sched) {
    if (sched->gauge.reference != NULL)
        return sched->gauge.reference->rate;
    double fastest = 1;
    for (uint32_t number = sched->assembly.worker_total; number < bpsr_node_count(sched);
         number++) {
        const struct bpsr_node *node = bpsr_node_at(sched, number);
        fastest = !node->left && node->rate > fastest ? node->rate : fastest;
    }
    return fastest;
}

static uint32_t share_of(const struct bpsr_node *node) {
    double share = BPSR_WHOLE_SHARE * node->rate / standard_rate(node->sched);
    if (node->is_far ? share >= LEAST_WHOLE_SHARE_IF_FAR && share <= MOST_WHOLE_SHARE_IF_FAR
                     : share >= LEAST_WHOLE_SHARE && share <= MOST_WHOLE_SHARE)
        return BPSR_WHOLE_SHARE;
    return share < 1                    ? 1
           : share > BPSR_LARGEST_SHARE ? BPSR_LARGEST_SHARE
                                        : (uint32_t)(share + 0.5);
}

static bool stands_out(const struct bpsr_node *node) {
    return node->serves && node->is_measured && share_of(node) != BPSR_WHOLE_SHARE;
}

static void measure_again(struct bpsr_timer *timer) {
    struct bpsr_sched *sched = BPSR_CONTAINER(timer, struct bpsr_sched, gauge.repetition);
    if (sched->step != BPSR_STEP_STEADY) {
        bpsr_timer_start(sched->core, timer, BPSR_SECOND, measure_again);
        return;
    }
    for (uint32_t number = 0; number < bpsr_node_count(sched); number++) {
        struct bpsr_node *node = bpsr_node_at(sched, number);
        node->share = node->is_measured ? 0 : node->share;
    }
    sched->gauge.gap_ns = bpsr_min(2 * sched->gauge.gap_ns, LONGEST_GAP_NS);
    bpsr_epochs_review(sched);
}

void bpsr_gauge_repeat(struct bpsr_sched *sched) {
    struct bpsr_gauge *gauge = &sched->gauge;
    if (gauge->gap_ns > 0)
        bpsr_timer_start(sched->core, &gauge->repetition,
                         bpsr_max(gauge->ended_ns + gauge->gap_ns - sched->core->now_ns, 0),
                         measure_again);
}

static void conclude(struct bpsr_sched *sched) {
    struct bpsr_gauge *gauge = &sched->gauge;
    gauge->ended_ns = sched->core->now_ns;
    gauge->gap_ns = bpsr_max(gauge->gap_ns, FIRST_GAP_NS);
    for (uint32_t number = 0; number < bpsr_node_count(sched); number++) {
        struct bpsr_node *node = bpsr_node_at(sched, number);
        if (!node->serves || !node->is_measured)
            continue;
        node->share = share_of(node);
        node->is_negligible = BPSR_WHOLE_SHARE * node->rate < standard_rate(sched);
        bpsr_log(sched->log, node->share < BPSR_WHOLE_SHARE ? BPSR_LOG_NOTICE : BPSR_LOG_INFO,
                 "%s sums %.0f MB/s against a worker's %.0f, so its share is %u%%",
                 bpsr_node_name(node).text, node->rate / 1e6, standard_rate(sched) / 1e6,
                 node->share);
        /* Nothing else would show that it has recovered, or that other work spoiled a probe. */
        if (node->share != BPSR_WHOLE_SHARE)
            bpsr_timer_start(sched->core, &gauge->repetition,
                             bpsr_min(30 * gauge->gap_ns, LONGEST_GAP_NS), measure_again);
    }
}

/* ---- Probes ---- */

static void probe(struct bpsr_sched *sched, int64_t bytes) {
    struct bpsr_gauge *gauge = &sched->gauge;
    gauge->bytes = (uint32_t)bpsr_clamp(bytes - bytes % (4 * BPSR_KIB), 4 * BPSR_KIB,
                                        BPSR_LARGEST_PROBE_BYTES);
    gauge->taken_us = UINT32_MAX;
    gauge->round_trip_us = 0;
    struct bpsr_frame frame = {BPSR_FRAME_MEASURE, 0,
                               bpsr_id_with_number(sched->job, ++gauge->probes), gauge->bytes,
                               gauge->number};
    bpsr_epochs_ask_ranks(sched, BPSR_STEP_MEASURING, &frame, NULL);
}

/* From gauge.number on. False if this pass has no more. */
static bool probe_next_node(struct bpsr_sched *sched) {
    struct bpsr_gauge *gauge = &sched->gauge;
    for (; gauge->number < bpsr_node_count(sched); gauge->number++) {
        const struct bpsr_node *node = bpsr_node_at(sched, gauge->number);
        if (gauge->pass == 0 ? node->serves : node == gauge->reference || stands_out(node)) {
            gauge->is_warm = gauge->pass > 0;
            double bytes = gauge->is_warm
                               ? node->rate * bpsr_seconds(CLOSER_LOOK * LONG_ENOUGH_NS * 3 / 2)
                               : FIRST_PROBE_BYTES;
            probe(sched, (int64_t)bytes / sched->assembly.worker_total);
            return true;
        }
    }
    return false;
}

void bpsr_gauge_begin(struct bpsr_sched *sched) {
    bpsr_timer_stop(sched->core, &sched->gauge.patience);
    for (uint32_t number = 0; number < bpsr_node_count(sched); number++) {
        if (bpsr_node_at(sched, number)->serves)
            bpsr_node_at(sched, number)->rate = 0;
    }
    sched->gauge.pass = sched->gauge.number = 0;
    probe_next_node(sched);
}

/* The last rank to begin has the truest time, since the others waited for it. */
void bpsr_gauge_note(struct bpsr_sched *sched, const struct bpsr_frame *measured) {
    struct bpsr_gauge *gauge = &sched->gauge;
    gauge->taken_us = (uint32_t)bpsr_clamp(measured->value, 1, gauge->taken_us);
    gauge->round_trip_us = (uint32_t)bpsr_max(gauge->round_trip_us, measured->index);
}

static bool begin_next_pass(struct bpsr_sched *sched) {
    bool any_stands_out = false;
    for (uint32_t number = 0; number < bpsr_node_count(sched); number++)
        any_stands_out |= stands_out(bpsr_node_at(sched, number));
    sched->gauge.number = 0;
    return any_stands_out && ++sched->gauge.pass < MOST_PASSES && probe_next_node(sched);
}

/* Later servers whose short probes came out like this one's had the same bias. */
static void correct_those_alike(const struct bpsr_sched *sched, double first_rate, double rate) {
    for (uint32_t number = sched->gauge.number + 1; number < bpsr_node_count(sched); number++) {
        struct bpsr_node *node = bpsr_node_at(sched, number);
        if (stands_out(node) && node->rate > 0.85 * first_rate && node->rate < first_rate / 0.85)
            node->rate *= rate / first_rate;
    }
}

bool bpsr_gauge_go_on(struct bpsr_sched *sched) {
    struct bpsr_gauge *gauge = &sched->gauge;
    struct bpsr_node *node = bpsr_node_at(sched, gauge->number);
    int64_t taken_ns = gauge->taken_us * BPSR_MICROSECOND;
    int64_t enough_ns =
        bpsr_clamp(gauge->round_trip_us * BPSR_MICROSECOND * ENOUGH_ROUND_TRIPS,
                   LONG_ENOUGH_NS * (gauge->pass > 0 ? CLOSER_LOOK : 1), 2 * BPSR_SECOND);
    bool is_largest = gauge->bytes == BPSR_LARGEST_PROBE_BYTES;
    if (!gauge->is_warm || (taken_ns < enough_ns && !is_largest)) {
        gauge->is_warm = taken_ns >= enough_ns / 4 || is_largest;
        int64_t aimed_bytes =
            gauge->bytes * (enough_ns / 2 + gauge->is_warm * enough_ns) / taken_ns;
        probe(sched, bpsr_min(aimed_bytes + 4 * BPSR_KIB, (int64_t)gauge->bytes * MOST_GROWTH));
        return true;
    }
    uint32_t senders =
        sched->assembly.worker_total - (node->machine != NULL ? node->machine->ranks_here : 0);
    double rate = (double)senders * gauge->bytes / bpsr_seconds(taken_ns);
    if (gauge->pass == 1 && node != gauge->reference)
        correct_those_alike(sched, node->rate, rate);
    node->rate = gauge->pass == 1 || rate > node->rate ? rate : node->rate;
    node->is_far = gauge->round_trip_us >= FAR_US;
    gauge->number++;
    if (probe_next_node(sched) || begin_next_pass(sched))
        return true;
    conclude(sched);
    return false;
}
