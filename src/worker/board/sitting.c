#include "worker/board/sitting.h"

#include "worker/board/steps.h"

/* After this the engine has the call, and with it the timeout, the warnings and bpsr-status. Its
 * own cost is small beside such a wait. */
#define PATIENCE_NS (100 * BPSR_MILLISECOND)
#define TICK_NS (100 * BPSR_MILLISECOND)

static struct bpsr_vigil new_vigil(const struct bpsr_sitting *sitting) {
    return (struct bpsr_vigil){.count = sitting->table->events,
                               .eagerness = bpsr_board_eagerness(sitting->board)};
}

static bool must_stop(const struct bpsr_table *table) {
    return table->state->has_failed ||
           *table->members[table->rank].attendance != BPSR_BOARD_PRESENT;
}

static int64_t timeout_ns(const struct bpsr_op *op) {
    return op->timeout_ms != 0 ? op->timeout_ms * BPSR_MILLISECOND : BPSR_NEVER / 2;
}

static bool agree(struct bpsr_sitting *sitting) {
    const struct bpsr_table *table = sitting->table;
    int64_t deadline_ns =
        sitting->posting.called_ns + bpsr_min(PATIENCE_NS, timeout_ns(sitting->op));
    struct bpsr_vigil vigil = new_vigil(sitting);
    if (!bpsr_table_post(table, &sitting->posting))
        return false;
    enum bpsr_round round;
    for (bool withdraws = false;
         (round = bpsr_table_decide(table, &sitting->posting, withdraws)) == BPSR_ROUND_OPEN;) {
        withdraws = vigil.now_ns >= deadline_ns || *sitting->watched != sitting->watched_value ||
                    must_stop(table);
        if (!withdraws)
            bpsr_vigil_keep(&vigil, deadline_ns);
    }
    /* The last to post sees the outcome at once, and so is the one to wake the rest. */
    bpsr_event_count_notify(table->events);
    sitting->now_ns = bpsr_max(sitting->posting.called_ns, vigil.now_ns);
    return round == BPSR_ROUND_AGREED;
}

/* The outcome if the wait for this step were to end now. */
static enum bpsr_outcome survey(struct bpsr_sitting *sitting) {
    const struct bpsr_table *table = sitting->table;
    enum bpsr_outcome outcome = BPSR_SITTING_DONE;
    if (must_stop(table))
        return BPSR_SITTING_STOPPED;
    for (uint32_t member = 0; member < table->size && outcome != BPSR_SITTING_DESERTED; member++) {
        /* Read first, since a member may take its last step and then leave. */
        bool has_left = *table->members[member].attendance == BPSR_BOARD_LEFT;
        if (bpsr_table_has_step(table, member))
            continue;
        outcome = has_left ? BPSR_SITTING_DESERTED : BPSR_SITTING_STALLED;
        sitting->culprit = member;
    }
    return outcome;
}

static enum bpsr_outcome await_step(struct bpsr_sitting *sitting) {
    struct bpsr_vigil vigil = new_vigil(sitting);
    int64_t left_ns = timeout_ns(sitting->op);
    bpsr_table_post_step(sitting->table);
    enum bpsr_outcome outcome;
    /* In ticks, since the time for which this process was stopped too is no fault of a peer's. */
    while ((outcome = survey(sitting)) == BPSR_SITTING_STALLED && left_ns > 0) {
        int64_t before_ns = vigil.now_ns;
        bpsr_vigil_keep(&vigil, before_ns + TICK_NS);
        left_ns -= before_ns != 0 ? bpsr_min(vigil.now_ns - before_ns, TICK_NS) : 0;
    }
    bpsr_event_count_notify(sitting->table->events);
    return outcome;
}

enum bpsr_outcome bpsr_sitting_hold(struct bpsr_sitting *sitting) {
    const struct bpsr_table *table = sitting->table;
    if (must_stop(table) || *sitting->watched != sitting->watched_value)
        return BPSR_SITTING_DECLINED;
    struct bpsr_steps steps;
    bpsr_steps_plan(&steps, sitting->op, table);
    bpsr_steps_put(&steps, 0);
    sitting->posting.step_count = steps.count;
    if (!agree(sitting))
        return BPSR_SITTING_DECLINED;
    for (uint32_t step = 0;;) {
        bpsr_steps_take(&steps, step);
        if (++step == sitting->posting.step_count)
            break;
        bpsr_steps_put(&steps, step);
        enum bpsr_outcome outcome = await_step(sitting);
        if (outcome != BPSR_SITTING_DONE) {
            table->state->has_failed = true;
            return outcome;
        }
    }
    if (sitting->posting.step_count > 1)
        sitting->now_ns = bpsr_clock_ns();
    return BPSR_SITTING_DONE;
}
