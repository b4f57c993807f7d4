#include "worker/board/table.h"

/* A stamp is twice the round that its member has posted, plus this if it can't any more. Stamps
 * only grow, and may wrap. */
#define BARRED 1
#define LAST_ROUND_OF_CIRCLE (((uint64_t)1 << 40) - 1)

static uint64_t next_stamp(const struct bpsr_table *table) {
    return (table->state->round + 1) * 2;
}

static bool is_before(uint64_t stamp, uint64_t other) {
    return (int64_t)(stamp - other) < 0;
}

/* Sets it, unless it has come as far as limit. Gives what it then is. */
static uint64_t raise_stamp(struct bpsr_cell *cell, uint64_t limit, uint64_t stamp) {
    uint64_t seen = atomic_load(&cell->stamp);
    while (is_before(seen, limit)) {
        if (atomic_compare_exchange_weak(&cell->stamp, &seen, stamp))
            return stamp;
    }
    return seen;
}

void bpsr_table_decline(const struct bpsr_table *table, bool is_join) {
    table->state->round |= is_join ? LAST_ROUND_OF_CIRCLE : 0;
    uint64_t stamp = next_stamp(table) + BARRED;
    raise_stamp(bpsr_table_cell(table, table->rank), stamp, stamp);
    table->state->round++;
    bpsr_event_count_notify(table->events);
}

/* One who reads a later round's balance is sure to read its digest too. */
bool bpsr_table_post(const struct bpsr_table *table, const struct bpsr_posting *posting) {
    struct bpsr_cell *cell = bpsr_table_cell(table, table->rank);
    atomic_store_explicit(&cell->digest, posting->digest + next_stamp(table), memory_order_relaxed);
    atomic_store_explicit(&cell->balance, posting->balance, memory_order_release);
    atomic_store_explicit(&cell->called_ns, posting->called_ns, memory_order_relaxed);
    atomic_store_explicit(&cell->step, table->state->step, memory_order_relaxed);
    atomic_store_explicit(&cell->step_count, posting->step_count, memory_order_relaxed);
    return raise_stamp(cell, next_stamp(table), next_stamp(table)) == next_stamp(table);
}

/* A round can't be agreed without the missing member, so barring that one settles it for all. */
enum bpsr_round bpsr_table_decide(const struct bpsr_table *table, struct bpsr_posting *posting,
                                  bool withdraws) {
    uint64_t posted = next_stamp(table), balance = posting->balance;
    int64_t others_called_ns = 0, step_count = posting->step_count;
    bool is_open = false;
    for (uint32_t member = 0; member < table->size; member++) {
        /* To read its own cell would take that cache line back from the others. */
        if (member == table->rank)
            continue;
        struct bpsr_cell *cell = bpsr_table_cell(table, member);
        uint64_t stamp = atomic_load(&cell->stamp);
        if (is_before(stamp, posted) &&
            (withdraws || *table->members[member].attendance != BPSR_BOARD_PRESENT))
            stamp = raise_stamp(cell, posted, posted + BARRED);
        if (is_before(stamp, posted)) {
            is_open = true;
            continue;
        }
        balance += cell->balance;
        if (stamp != posted || cell->digest != posting->digest + posted)
            return BPSR_ROUND_DECLINED;
        step_count = bpsr_max(step_count, cell->step_count);
        others_called_ns = bpsr_max(others_called_ns, cell->called_ns);
    }
    if (is_open || balance != 0)
        return is_open ? BPSR_ROUND_OPEN : BPSR_ROUND_DECLINED;
    table->state->round++;
    posting->step_count = (uint32_t)step_count;
    posting->late_ns = bpsr_max(posting->called_ns - others_called_ns, 0);
    return BPSR_ROUND_AGREED;
}

void bpsr_table_post_step(const struct bpsr_table *table) {
    bpsr_table_cell(table, table->rank)->step = table->state->step;
}

bool bpsr_table_has_step(const struct bpsr_table *table, uint32_t member) {
    return member == table->rank || bpsr_table_cell(table, member)->step == table->state->step;
}
