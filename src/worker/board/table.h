/* How a group's members agree to run a call at their table, and keep in step. For the one thread of
 * the rank that has the board; see call/boarding.h.
 *
 * A group's nth collective is round n. Each member posts its call, or declines. If all post the
 * same one, the round is agreed, and nobody can withdraw any more. Otherwise all of them hand their
 * calls to the engine, which matches by name and explains what differs.
 *
 * A member's steps use its two cells in turn. It may write one as soon as all have posted the step
 * in the other, since they have then read all that came before. */
#ifndef BPSR_WORKER_TABLE_H
#define BPSR_WORKER_TABLE_H

#include "worker/board/board.h"

/* For the step that is now being taken. */
static inline struct bpsr_cell *bpsr_table_cell(const struct bpsr_table *table, uint32_t member) {
    return &table->members[member].chair->cells[table->state->step % 2];
}

/* Counts a call that goes to the engine. After a join, whose ranks have made different numbers of
 * calls, they count alike again. */
void bpsr_table_decline(const struct bpsr_table *table, bool is_join);

struct bpsr_posting {
    uint64_t digest, balance;
    int64_t called_ns;
    uint32_t step_count; /* What this member needs; once they agree, what the neediest does. */
    int64_t late_ns;     /* Then too: how long after all the others this one called, or 0. */
};

enum bpsr_round {
    BPSR_ROUND_OPEN,
    BPSR_ROUND_AGREED,
    BPSR_ROUND_DECLINED,
};

/* Once the first step is in the member's cell. False if another has declined for it. */
bool bpsr_table_post(const struct bpsr_table *table, const struct bpsr_posting *posting);

/* With withdraws, the round isn't left open. After an agreement the round has been counted. */
enum bpsr_round bpsr_table_decide(const struct bpsr_table *table, struct bpsr_posting *posting,
                                  bool withdraws);

/* For each later step: the member has filled its cell, and whether another has. */
void bpsr_table_post_step(const struct bpsr_table *table);
bool bpsr_table_has_step(const struct bpsr_table *table, uint32_t member);

#endif
