#include "worker/call/matcher.h"

#include "worker/call/calls.h"
#include "worker/call/failures.h"

/* Calls that match one another in turn: a name's, a pair's with one tag, or a group's joins. */
struct bpsr_series {
    struct bpsr_map_node by_id;
    uint32_t number;
    uint64_t calls;
    /* A rank may have millions, and each kind needs only one of these. */
    union {
        /* A transient name's calls, whose count is of failed ones; or an address's receives. */
        struct bpsr_list line;
        uint64_t joins;  /* The group's, when calls last started from 0. */
        uint64_t offers; /* The sends that this rank has heard of. */
        uint64_t lead;   /* The calls of a group's circle that have ended with some rank excused. */
    };
};

#define UNNUMBERED UINT32_MAX
#define WARNING_PERIOD_NS (60 * BPSR_SECOND)

enum domain {
    NAMES,
    MESSAGES,
    JOINS,
    UPDATES,
    TRANSIENTS,
};

static struct bpsr_series *find_series(const struct bpsr_map *map, struct bpsr_id id) {
    return (struct bpsr_series *)bpsr_map_find(map, id);
}

/* NULL fails the job: a call that can't be counted would shift all that follow. */
static struct bpsr_series *need_series(struct bpsr_calls *calls, struct bpsr_map *map,
                                       struct bpsr_id id) {
    struct bpsr_series *series = find_series(map, id);
    if (series != NULL)
        return series;
    bool full = calls->matcher.names.count + calls->matcher.tags.count == BPSR_MAX_NAMES;
    if (!full && (series = malloc(sizeof *series)) != NULL) {
        *series = (struct bpsr_series){.by_id.id = id, .number = UNNUMBERED};
        bpsr_map_insert(map, &series->by_id);
        return series;
    }
    struct bpsr_fault fault;
    if (full)
        bpsr_fail(&fault, BPSR_ERR_RESOURCE,
                  "it has used %d different names and tags, which is the limit; use the same ones "
                  "again in each step",
                  BPSR_MAX_NAMES);
    else
        fault = bpsr_no_memory;
    bpsr_member_report(calls->context->member, BPSR_NO_NODE, &fault);
    return NULL;
}

static struct bpsr_map *map_of(const struct bpsr_op *op) {
    bool is_message = op->matching == BPSR_MATCH_SEND || op->matching == BPSR_MATCH_RECEIVE;
    return is_message ? &op->calls->matcher.tags : &op->calls->matcher.names;
}

static void count_call(struct bpsr_op *op, struct bpsr_series *series) {
    if (series->number == UNNUMBERED)
        series->number = op->calls->matcher.series_called++;
    op->series = series->number;
    op->call = ++series->calls;
}

/* id, made particular to the operation's group and to one kind of series. */
static struct bpsr_id within_group(const struct bpsr_op *op, struct bpsr_id id,
                                   enum domain domain) {
    return bpsr_id_with_number(bpsr_id_with_id(bpsr_group_id(op->group), id), domain);
}

void bpsr_matcher_identify(struct bpsr_op *op, struct bpsr_id id) {
    op->id = op->by_id.id = id;
    bpsr_map_insert(&op->calls->matcher.calls, &op->by_id);
}

static struct bpsr_op *first_in_line(const struct bpsr_series *series) {
    return BPSR_CONTAINER(series->line.next, struct bpsr_op, in_line);
}

/* False if the job has failed instead. */
static bool enter_line(struct bpsr_op *op) {
    if ((op->line = need_series(op->calls, map_of(op), op->address)) == NULL)
        return false;
    if (op->line->line.next == NULL)
        bpsr_list_init(&op->line->line);
    bpsr_list_append(&op->line->line, &op->in_line);
    return true;
}

/* False if the line has gone with it. */
static bool leave_line(struct bpsr_op *op) {
    struct bpsr_series *series = op->line;
    op->line = NULL;
    bpsr_list_remove(&op->in_line);
    if (!bpsr_list_empty(&series->line))
        return true;
    if (series->calls == 0) {
        bpsr_map_remove(map_of(op), &series->by_id);
        free(series);
    }
    return false;
}

/* ---- Collectives ---- */

static struct bpsr_id id_of_joins(const struct bpsr_op *op) {
    return within_group(op, (struct bpsr_id){0, 0}, JOINS);
}

static uint64_t circle_of(const struct bpsr_series *joins) {
    return bpsr_id_with_number(joins->by_id.id, joins->calls).low | 1;
}

/* Sets op's circle, and returns its group's joins. */
static struct bpsr_series *enter_circle(struct bpsr_op *op) {
    struct bpsr_series *joins = need_series(op->calls, map_of(op), id_of_joins(op));
    if (joins != NULL)
        op->circle = circle_of(joins);
    return joins;
}

static void note_lead(const struct bpsr_op *op) {
    struct bpsr_series *joins = find_series(map_of(op), id_of_joins(op));
    if (joins != NULL && circle_of(joins) == op->circle)
        joins->lead++;
}

/* Calls have even eras, which leaves one between any two for a state that is restored there. */
static uint64_t era_after(const struct bpsr_series *joins, uint64_t calls) {
    return (joins->calls << 40) + 2 * calls;
}

/* Ranks that joined early have made fewer calls, so each join starts all counts again. */
static void match_collective(struct bpsr_op *op) {
    struct bpsr_series *joins = enter_circle(op);
    if (joins == NULL)
        return;
    if (op->matching == BPSR_MATCH_JOIN) {
        count_call(op, joins);
        op->balance = joins->lead;
        joins->lead = 0;
        op->address = bpsr_id_with_number(joins->by_id.id, op->call);
        bpsr_matcher_identify(op, op->address);
        return;
    }
    struct bpsr_series *series =
        need_series(op->calls, map_of(op), within_group(op, op->name_id, NAMES));
    if (series == NULL)
        return;
    if (series->joins != joins->calls)
        series->calls = 0;
    series->joins = joins->calls;
    count_call(op, series);
    op->anchor = (struct bpsr_anchor){.key = series->by_id.id, .era = era_after(joins, op->call)};
    op->draw = (struct bpsr_draw){op->name_id.low, op->call};
    op->address =
        bpsr_id_with_number(bpsr_id_with_number(series->by_id.id, joins->calls), op->call);
    bpsr_matcher_identify(op, op->address);
}

/* Its calls take turns, and one that succeeds leaves nothing behind, so the next can have the same
 * identity. One that fails may leave a slot open, but fails on every rank, so all count it. */
static void match_transient(struct bpsr_op *op) {
    struct bpsr_matcher *matcher = &op->calls->matcher;
    const struct bpsr_series *joins = enter_circle(op);
    if (joins == NULL)
        return;
    op->address = bpsr_id_with_number(within_group(op, op->name_id, TRANSIENTS), joins->calls);
    if (!enter_line(op))
        return;
    op->id = op->address;
    if (first_in_line(op->line) == op)
        bpsr_matcher_identify(op, bpsr_id_with_number(op->address, op->line->calls));
    op->draw = (struct bpsr_draw){op->name_id.low, 1};
    if (matcher->transient_calls == 0)
        matcher->transient_series = matcher->series_called++;
    op->series = matcher->transient_series;
    op->call = ++matcher->transient_calls;
}

bool bpsr_matcher_is_turn(const struct bpsr_op *op) {
    return op->line == NULL || first_in_line(op->line) == op;
}

bool bpsr_matcher_has_call(const struct bpsr_calls *calls, struct bpsr_id id) {
    bool has_call = bpsr_map_find(&calls->matcher.calls, id) != NULL;
    if (has_call || calls->matcher.transient_calls == 0)
        return has_call;
    /* The others may have heard sooner that the call before it failed. */
    BPSR_LIST_EACH_OF (struct bpsr_op, in_journal, op, &calls->journal.unfinished) {
        if (op->is_transient && !bpsr_matcher_is_turn(op) &&
            bpsr_id_equal(id, bpsr_id_with_number(op->address, op->line->calls + 1)))
            return true;
    }
    return false;
}

static void end_transient(struct bpsr_op *op) {
    struct bpsr_series *series = op->line;
    bool was_first = first_in_line(series) == op;
    series->calls += op->status != 0;
    if (!leave_line(op) || !was_first)
        return;
    bpsr_matcher_identify(first_in_line(series), bpsr_id_with_number(op->address, series->calls));
    bpsr_op_wake(first_in_line(series));
}

/* It meets no other rank's call, so it is counted apart. */
static void match_update(struct bpsr_op *op) {
    struct bpsr_series *series =
        need_series(op->calls, map_of(op), within_group(op, op->name_id, UPDATES));
    if (series == NULL || enter_circle(op) == NULL)
        return;
    count_call(op, series);
    op->id = op->address = bpsr_id_with_number(
        bpsr_id_with_number(series->by_id.id, op->context->roster.node), op->call);
    op->anchor.key = within_group(op, op->name_id, NAMES);
}

/* It is no call of its name, but takes its place among them: its call is the one before it. */
static void match_on_state(struct bpsr_op *op) {
    const struct bpsr_series *joins = enter_circle(op);
    if (joins == NULL)
        return;
    struct bpsr_id key = within_group(op, op->name_id, NAMES);
    const struct bpsr_series *series = find_series(map_of(op), key);
    op->call = series != NULL && series->joins == joins->calls ? series->calls : 0;
    op->anchor = (struct bpsr_anchor){.key = key, .era = era_after(joins, op->call) + 1};
}

/* ---- On the board ---- */

static bool is_last_foreseen(const struct bpsr_op *op) {
    const struct bpsr_matcher *matcher = &op->calls->matcher;
    return matcher->foreseen.series != NULL && bpsr_id_equal(matcher->foreseen.name, op->name_id) &&
           bpsr_id_equal(matcher->foreseen.group, bpsr_group_id(op->group));
}

bool bpsr_matcher_foresee(const struct bpsr_op *op, uint64_t *call) {
    struct bpsr_matcher *matcher = &op->calls->matcher;
    *call = 0;
    if (op->is_transient)
        return matcher->transient_calls > 0;
    if (!is_last_foreseen(op))
        matcher->foreseen = (struct bpsr_foreseen){
            bpsr_group_id(op->group), op->name_id,
            find_series(&matcher->names, within_group(op, op->name_id, NAMES)),
            find_series(&matcher->names, id_of_joins(op))};
    const struct bpsr_series *series = matcher->foreseen.series;
    if (series == NULL || series->joins != matcher->foreseen.joins->calls)
        return false;
    *call = series->calls + 1;
    return true;
}

void bpsr_matcher_count_foreseen(struct bpsr_op *op) {
    struct bpsr_matcher *matcher = &op->calls->matcher;
    op->call = op->is_transient ? ++matcher->transient_calls : ++matcher->foreseen.series->calls;
}

/* ---- Messages ---- */

static void match_message(struct bpsr_op *op) {
    uint32_t source = op->matching == BPSR_MATCH_SEND ? op->context->roster.node
                                                      : bpsr_job_rank_of(op->group, op->peer);
    struct bpsr_series *series =
        need_series(op->calls, map_of(op), bpsr_id_with_number(op->address, source));
    if (series != NULL) {
        count_call(op, series);
        bpsr_matcher_identify(op, bpsr_id_with_number(series->by_id.id, op->call));
    }
    bpsr_op_matched(op);
}

static struct bpsr_op *unmatched_at(struct bpsr_list *node) {
    return BPSR_CONTAINER(node, struct bpsr_op, in_state);
}

/* Of the oldest receive that no server knows of, and so none will say is late. */
static void remind(struct bpsr_timer *timer) {
    struct bpsr_calls *calls = BPSR_CONTAINER(timer, struct bpsr_calls, matcher.reminder);
    struct bpsr_core *core = calls->context->core;
    const struct bpsr_op *op = unmatched_at(calls->matcher.unmatched.next);
    int64_t left_ns = op->arrived_ns + WARNING_PERIOD_NS - core->now_ns;
    if (left_ns <= 0)
        bpsr_log(&calls->context->log, BPSR_LOG_WARNING,
                 "%s is still waiting: no rank has sent; check the tag and the group",
                 bpsr_op_label(op).text);
    bpsr_timer_start(core, timer, left_ns > 0 ? left_ns : WARNING_PERIOD_NS, remind);
}

static void review_reminder(struct bpsr_calls *calls) {
    struct bpsr_timer *reminder = &calls->matcher.reminder;
    if (bpsr_list_empty(&calls->matcher.unmatched))
        bpsr_timer_stop(calls->context->core, reminder);
    else if (!bpsr_timer_running(reminder))
        bpsr_timer_start(calls->context->core, reminder, WARNING_PERIOD_NS, remind);
}

static void patience_ran_out(struct bpsr_timer *timer) {
    struct bpsr_op *op = BPSR_CONTAINER(timer, struct bpsr_op, patience);
    struct bpsr_failure failure = {0};
    bpsr_fail(&failure.fault, BPSR_ERR_TIMEOUT,
              "no rank sent in %.1f s; check the tag and the group, or raise the call's timeout "
              "(by default BPSR_OP_TIMEOUT)",
              op->timeout_ms / 1e3);
    bpsr_failures_expire(op, &failure);
}

/* Matches a receive that was waiting. False if no other waits at its address. */
static bool release(struct bpsr_op *op) {
    if (op->timeout_ms != 0)
        bpsr_timer_stop(op->context->core, &op->patience);
    bpsr_list_remove(&op->in_state);
    review_reminder(op->calls);
    bool has_more = leave_line(op);
    match_message(op);
    return has_more;
}

static bool has_left(const struct bpsr_op *op, uint32_t rank) {
    return bpsr_rank_set_has(&op->calls->matcher.leavers, bpsr_job_rank_of(op->group, rank));
}

/* One that names a rank which has left goes to its home, and fails there. */
static void mind_leavers(struct bpsr_op *op) {
    if (op->peer != BPSR_ANY_SOURCE) {
        if (has_left(op, op->peer))
            release(op);
        return;
    }
    for (uint32_t rank = 0; rank < bpsr_op_size(op); rank++) {
        if (rank != bpsr_op_rank(op) && !has_left(op, rank))
            return;
    }
    struct bpsr_fault fault;
    bpsr_fail(&fault, BPSR_ERR_LEFT, "every other rank left the job without sending");
    bpsr_op_stop(op, &fault);
}

static void await_offer(struct bpsr_op *op) {
    struct bpsr_matcher *matcher = &op->calls->matcher;
    struct bpsr_core *core = op->context->core;
    if (!enter_line(op)) {
        bpsr_op_matched(op);
        return;
    }
    if (!matcher->hears_of_leavers)
        bpsr_member_tell(op->context->member, &(struct bpsr_frame){.kind = BPSR_FRAME_WATCH}, NULL,
                         NULL);
    matcher->hears_of_leavers = true;
    op->state = BPSR_OP_UNMATCHED;
    bpsr_list_append(&matcher->unmatched, &op->in_state);
    if (op->timeout_ms != 0)
        bpsr_timer_start(core, &op->patience, op->timeout_ms * BPSR_MILLISECOND, patience_ran_out);
    review_reminder(op->calls);
    mind_leavers(op);
}

static void match_any_source(struct bpsr_op *op) {
    uint32_t size = bpsr_op_size(op);
    for (uint32_t i = 0; i < size; i++) {
        uint32_t rank = (op->calls->matcher.next_source + i) % size;
        const struct bpsr_series *series = find_series(
            map_of(op), bpsr_id_with_number(op->address, bpsr_job_rank_of(op->group, rank)));
        if (series != NULL && series->offers > series->calls) {
            op->calls->matcher.next_source = rank + 1;
            op->peer = (int32_t)rank;
            match_message(op);
            return;
        }
    }
    await_offer(op);
}

/* An offer may come again after a move, so it gives its call's count. The first receive in line is
 * one from any source, and those behind it that name theirs needn't wait once it is matched. */
void bpsr_matcher_offer(struct bpsr_calls *calls, struct bpsr_id address, uint32_t source,
                        uint32_t call) {
    struct bpsr_series *sends =
        need_series(calls, &calls->matcher.tags, bpsr_id_with_number(address, source));
    struct bpsr_series *line = find_series(&calls->matcher.tags, address);
    if (sends == NULL || source >= calls->context->roster.size)
        return;
    sends->offers += (uint64_t)bpsr_max((int32_t)(call - (uint32_t)sends->offers), 0);
    for (bool has_more = line != NULL; has_more;) {
        struct bpsr_op *op = first_in_line(line);
        if (op->peer == BPSR_ANY_SOURCE) {
            if (sends->offers <= sends->calls || bpsr_group_rank_of(op->group, source) < 0)
                return;
            op->peer = bpsr_group_rank_of(op->group, source);
        }
        has_more = release(op);
    }
}

bool bpsr_matcher_note_left(struct bpsr_calls *calls, uint32_t rank) {
    if (!calls->matcher.hears_of_leavers || rank >= calls->context->roster.size)
        return false;
    bpsr_rank_set_add(&calls->matcher.leavers, rank);
    BPSR_LIST_EACH (node, &calls->matcher.unmatched) {
        mind_leavers(unmatched_at(node));
    }
    return true;
}

/* ---- Any call ---- */

static void match_receive_or_send(struct bpsr_op *op) {
    uint32_t destination = op->matching == BPSR_MATCH_SEND ? bpsr_job_rank_of(op->group, op->peer)
                                                           : op->context->roster.node;
    op->address = bpsr_id_with_number(
        bpsr_id_with_number(within_group(op, op->name_id, MESSAGES), op->tag), destination);
    if (bpsr_op_must_stop(op))
        bpsr_op_stop(op, NULL);
    else if (op->peer == BPSR_ANY_SOURCE)
        match_any_source(op);
    else if (op->matching == BPSR_MATCH_RECEIVE && find_series(map_of(op), op->address) != NULL)
        await_offer(op); /* It must not take the message that an earlier receive would. */
    else
        match_message(op);
}

void bpsr_matcher_match(struct bpsr_op *op) {
    if (op->matching == BPSR_MATCH_SEND || op->matching == BPSR_MATCH_RECEIVE) {
        match_receive_or_send(op);
        return;
    }
    if (op->description.collective == BPSR_COLLECTIVE_UPDATE_WEIGHTS)
        match_update(op);
    else if (bpsr_collective_is_on_state(op->description.collective))
        match_on_state(op);
    else if (op->is_transient)
        match_transient(op);
    else
        match_collective(op);
    bpsr_op_matched(op);
}

void bpsr_matcher_end(struct bpsr_op *op) {
    if (op->own_locale != NULL && !op->is_own)
        note_lead(op);
    review_reminder(op->calls);
    if (!bpsr_id_equal(op->by_id.id, (struct bpsr_id){0, 0}))
        bpsr_map_remove(&op->calls->matcher.calls, &op->by_id);
    if (op->line != NULL && op->is_transient)
        end_transient(op);
    else if (op->line != NULL)
        leave_line(op);
}

void bpsr_matcher_init(struct bpsr_matcher *matcher) {
    bpsr_map_init(&matcher->names);
    bpsr_map_init(&matcher->tags);
    bpsr_map_init(&matcher->calls);
    bpsr_list_init(&matcher->unmatched);
}

static void free_series(struct bpsr_map_node *node) {
    free(node);
}

void bpsr_matcher_destroy(struct bpsr_matcher *matcher) {
    bpsr_map_destroy(&matcher->names, free_series);
    bpsr_map_destroy(&matcher->tags, free_series);
    bpsr_map_destroy(&matcher->calls, NULL);
}
