#include "worker/call/boarding.h"

#include <sched.h>

#include "worker/call/calls.h"
#include "worker/call/failures.h"
#include "worker/objects/exchange.h"

#define TAKEN 0x80000000U

#define SWEEP_NS BPSR_MILLISECOND
/* A caller that is going to wait at once has done so by then. */
#define LONGEST_REST_NS (100 * BPSR_MICROSECOND)
/* Starting the sweeps again costs the caller a system call. */
#define IDLE_SWEEPS_NS (8 * BPSR_MILLISECOND)

/* A signal's handler may end the process from the middle of a call. */
static _Thread_local bool is_sitting;

static const struct bpsr_table *table_of(const struct bpsr_op *op) {
    return op->group != NULL ? op->group->table : op->calls->boarding.board.world;
}

static bool has_round(const struct bpsr_op *op) {
    return op->matching == BPSR_MATCH_JOIN ||
           (op->matching == BPSR_MATCH_COLLECTIVE &&
            op->description.collective != BPSR_COLLECTIVE_UPDATE_WEIGHTS &&
            !bpsr_collective_is_on_state(op->description.collective));
}

/* ---- Core 0 ---- */

void bpsr_boarding_decline(const struct bpsr_op *op) {
    if (has_round(op) && table_of(op) != NULL)
        bpsr_table_decline(table_of(op), op->matching == BPSR_MATCH_JOIN);
}

void bpsr_boarding_discharge(struct bpsr_calls *calls) {
    calls->boarding.traffic--;
}

static void deliver_held(struct bpsr_boarding *boarding) {
    for (struct bpsr_mail *mail = bpsr_inbox_take(&boarding->held), *next; mail != NULL;
         mail = next) {
        next = mail->next;
        mail->deliver(mail);
    }
}

static void fail_cut_short(struct bpsr_op *op, enum bpsr_outcome outcome, uint32_t culprit) {
    uint32_t rank = bpsr_job_rank_of(op->group, culprit);
    if (bpsr_op_must_stop(op))
        bpsr_op_stop(op, NULL);
    else if (outcome == BPSR_SITTING_DESERTED)
        bpsr_failures_stop_for_leaver(op, rank);
    else
        bpsr_failures_expire_stalled(op, rank);
}

/* The call that had the board is the engine's now, and comes before those that were held. */
static void vacate(struct bpsr_mail *mail) {
    struct bpsr_op *op = BPSR_CONTAINER(mail, struct bpsr_op, mail);
    struct bpsr_calls *calls = op->calls;
    struct bpsr_boarding *boarding = &calls->boarding;
    enum bpsr_outcome outcome = boarding->outcome;
    boarding->traffic -= TAKEN - 1;
    if (outcome == BPSR_SITTING_DECLINED) {
        bpsr_calls_arrive(mail);
    } else if (outcome == BPSR_SITTING_DONE) {
        bpsr_boarding_discharge(calls);
        op->ended(op);
    } else {
        /* The calls behind it must find that their input is missing. */
        bpsr_calls_enter(op);
        op->state = BPSR_OP_FAILING;
    }
    deliver_held(boarding);
    if (outcome > BPSR_SITTING_DECLINED) {
        op->state = BPSR_OP_NEW;
        fail_cut_short(op, outcome, boarding->culprit);
    }
}

void bpsr_boarding_evict(struct bpsr_calls *calls) {
    struct bpsr_boarding *boarding = &calls->boarding;
    struct bpsr_op *op = atomic_exchange(&boarding->resting, NULL);
    struct bpsr_event_count *events = boarding->events;
    if (op != NULL) {
        boarding->outcome = BPSR_SITTING_DECLINED;
        vacate(&op->mail);
    } else if (events != NULL) {
        bpsr_event_count_notify(events);
    }
}

bool bpsr_boarding_admit(struct bpsr_calls *calls, struct bpsr_mail *mail) {
    if (!(calls->boarding.traffic & TAKEN))
        return true;
    bpsr_inbox_push(&calls->boarding.held, mail);
    bpsr_boarding_evict(calls);
    return false;
}

static void log_when_admitted(struct bpsr_mail *mail) {
    struct bpsr_calls *calls = BPSR_CONTAINER(mail, struct bpsr_calls, boarding.logging);
    if (!bpsr_boarding_admit(calls, mail))
        return;
    calls->boarding.owes_log = false;
    bpsr_journal_log_last(&calls->journal);
    bpsr_boarding_discharge(calls);
}

void bpsr_boarding_log(struct bpsr_calls *calls) {
    struct bpsr_boarding *boarding = &calls->boarding;
    if (boarding->owes_log)
        return;
    boarding->owes_log = true;
    boarding->traffic++;
    boarding->logging.deliver = log_when_admitted;
    log_when_admitted(&boarding->logging);
}

static void sweep(struct bpsr_timer *timer) {
    struct bpsr_calls *calls = BPSR_CONTAINER(timer, struct bpsr_calls, boarding.sweep);
    struct bpsr_boarding *boarding = &calls->boarding;
    struct bpsr_core *core = calls->context->core;
    int64_t rest_ns = core->now_ns - boarding->rested_ns;
    if (rest_ns >= IDLE_SWEEPS_NS || boarding->is_closed) {
        /* A call that comes to rest either sees this, or is found below. */
        boarding->is_swept = false;
    } else {
        bpsr_timer_start(core, timer, SWEEP_NS, sweep);
    }
    if (boarding->resting != NULL && (rest_ns >= LONGEST_REST_NS || boarding->is_closed))
        bpsr_boarding_evict(calls);
}

static void start_sweeping(struct bpsr_mail *mail) {
    struct bpsr_calls *calls = BPSR_CONTAINER(mail, struct bpsr_calls, boarding.sweeping);
    if (calls->boarding.is_closed)
        sweep(&calls->boarding.sweep);
    else
        bpsr_timer_start(calls->context->core, &calls->boarding.sweep, LONGEST_REST_NS, sweep);
}

void bpsr_boarding_report(struct bpsr_calls *calls, struct bpsr_report *report) {
    struct bpsr_boarding *boarding = &calls->boarding;
    uint64_t late_ns = boarding->late_ns - boarding->reported_late_ns;
    report->counters.board_calls = boarding->calls_run;
    if (late_ns == 0 || report->delay_count == BPSR_MOST_DELAYS)
        return;
    report->delays[report->delay_count].rank = calls->context->roster.node;
    report->delays[report->delay_count++].awaited_ns = late_ns;
    boarding->reported_late_ns += late_ns;
}

void bpsr_boarding_close(struct bpsr_calls *calls) {
    struct bpsr_boarding *boarding = &calls->boarding;
    if (boarding->is_closed)
        return;
    boarding->is_closed = true;
    boarding->traffic++;
    if (bpsr_timer_running(&boarding->sweep))
        boarding->is_swept = false;
    bpsr_timer_stop(calls->context->core, &boarding->sweep);
    bpsr_board_leave(&boarding->board,
                     calls->context->fault.status != 0 || calls->context->member->reported);
    bpsr_boarding_evict(calls);
}

/* ---- Callers ---- */

void bpsr_boarding_post(struct bpsr_calls *calls, struct bpsr_mail *mail,
                        void (*deliver)(struct bpsr_mail *mail)) {
    calls->boarding.traffic++;
    bpsr_mail_post(calls->context->core, mail, deliver);
}

static void hand_over(struct bpsr_op *op, enum bpsr_outcome outcome) {
    struct bpsr_boarding *boarding = &op->calls->boarding;
    boarding->outcome = outcome;
    boarding->visitors++;
    bpsr_mail_post(op->context->core, &op->mail, vacate);
    boarding->visitors--;
}

void bpsr_boarding_await_vacancy(const struct bpsr_calls *calls) {
    while (!is_sitting && ((calls->boarding.traffic & TAKEN) || calls->boarding.visitors > 0))
        sched_yield();
}

static uint64_t digest_of(const struct bpsr_op *op, uint64_t call) {
    struct {
        struct bpsr_id group, name;
        uint64_t call;
        struct bpsr_description description;
    } facts = {bpsr_group_id(op->group), op->name_id, call, op->description};
    return bpsr_digest(&facts, sizeof facts);
}

/* Only the thread that has the board adds to these. */
static void add(_Atomic uint64_t *count, uint64_t amount) {
    atomic_store_explicit(count, atomic_load_explicit(count, memory_order_relaxed) + amount,
                          memory_order_relaxed);
}

static void record(struct bpsr_op *op, const struct bpsr_sitting *sitting) {
    struct bpsr_calls *calls = op->calls;
    bpsr_journal_remember(&calls->journal, op, sitting->now_ns);
    add(&calls->operations, 1);
    add(&calls->operation_bytes, op->bytes);
    add(&calls->boarding.calls_run, 1);
    add(&calls->boarding.late_ns, (uint64_t)sitting->posting.late_ns);
}

static void sit(struct bpsr_op *op) {
    struct bpsr_boarding *boarding = &op->calls->boarding;
    uint64_t call;
    if (op->calls->is_aborted || !bpsr_matcher_foresee(op, &call)) {
        hand_over(op, BPSR_SITTING_DECLINED);
        return;
    }
    struct bpsr_sitting sitting = {
        .board = &boarding->board,
        .table = table_of(op),
        .op = op,
        .posting = {.digest = digest_of(op, call),
                    .balance = bpsr_op_pairs_blocks(op) ? bpsr_op_balance(op) : 0,
                    .called_ns = op->arrived_ns},
        .watched = &boarding->traffic,
        .watched_value = TAKEN};
    if (boarding->events != sitting.table->events)
        boarding->events = sitting.table->events;
    is_sitting = true;
    enum bpsr_outcome outcome = bpsr_sitting_hold(&sitting);
    is_sitting = false;
    if (outcome != BPSR_SITTING_DECLINED)
        bpsr_matcher_count_foreseen(op);
    if (outcome == BPSR_SITTING_DONE)
        record(op, &sitting);
    boarding->culprit = sitting.culprit;
    uint32_t alone = TAKEN;
    if (outcome == BPSR_SITTING_DONE &&
        atomic_compare_exchange_strong(&boarding->traffic, &alone, 0))
        op->ended(op);
    else
        hand_over(op, outcome);
}

/* A timeline and a sample are of the engine's stages. */
static bool may_board(const struct bpsr_op *op) {
    const struct bpsr_description *description = &op->description;
    const struct bpsr_settings *settings = &op->context->settings;
    return description->collective != BPSR_COLLECTIVE_REFUSED &&
           description->collective <= BPSR_COLLECTIVE_ALL_TO_ALL && table_of(op) != NULL &&
           description->memory == BPSR_MEMORY_HOST &&
           description->compressor.method == BPSR_METHOD_NONE && op->queue == NULL &&
           !settings->trace_on && settings->sampled[0] == '\0' &&
           (op->group == NULL || op->group->pin.way == BPSR_LEAN_NOWHERE);
}

static void rest(struct bpsr_op *op) {
    struct bpsr_boarding *boarding = &op->calls->boarding;
    struct bpsr_core *core = op->context->core;
    bool needs_sweeps = !op->is_blocking;
    if (needs_sweeps)
        atomic_store_explicit(&boarding->rested_ns, op->arrived_ns, memory_order_relaxed);
    boarding->resting = op;
    if (needs_sweeps && !boarding->is_swept && !atomic_exchange(&boarding->is_swept, true))
        bpsr_mail_post(core, &boarding->sweeping, start_sweeping);
}

void bpsr_boarding_submit(struct bpsr_op *op) {
    uint32_t idle = 0;
    if (!may_board(op) ||
        !atomic_compare_exchange_strong(&op->calls->boarding.traffic, &idle, TAKEN)) {
        bpsr_boarding_post(op->calls, &op->mail, bpsr_calls_arrive);
        return;
    }
    op->arrived_ns = bpsr_clock_ns();
    op->has_boarded = true;
    rest(op);
}

void bpsr_boarding_attend(struct bpsr_op *op, bool blocks) {
    struct bpsr_boarding *boarding = &op->calls->boarding;
    struct bpsr_op *resting = op;
    if (boarding->resting != op ||
        !atomic_compare_exchange_strong(&boarding->resting, &resting, NULL))
        return;
    if (blocks)
        sit(op);
    else
        hand_over(op, BPSR_SITTING_DECLINED);
}
