#include "worker/pipeline/matcher.h"

#include "worker/job.h"

/* Calls that match one another in turn: a name's, a pair's with one tag, or a group's joins. */
struct bpsr_series {
    struct bpsr_map_node by_id;
    uint32_t number;
    uint64_t calls;
    union {
        uint64_t joins;        /* The group's, when calls last started from 0. */
        uint64_t offers;       /* The sends that this rank has heard of. */
        struct bpsr_list line; /* A transient name's calls. Its count is of those that failed. */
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

static struct bpsr_series *find_series(const bpsr_job *job, struct bpsr_id id) {
    return (struct bpsr_series *)bpsr_map_find(&job->matcher.series, id);
}

/* NULL fails the job: a call that can't be counted would shift all that follow. */
static struct bpsr_series *need_series(bpsr_job *job, struct bpsr_id id) {
    struct bpsr_series *series = find_series(job, id);
    if (series != NULL)
        return series;
    bool full = job->matcher.series.count == BPSR_MAX_NAMES;
    if (!full && (series = malloc(sizeof *series)) != NULL) {
        *series = (struct bpsr_series){.by_id.id = id, .number = UNNUMBERED};
        bpsr_map_insert(&job->matcher.series, &series->by_id);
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
    bpsr_member_report(&job->member, BPSR_NO_NODE, &fault);
    return NULL;
}

static void count_call(struct bpsr_op *op, struct bpsr_series *series) {
    if (series->number == UNNUMBERED)
        series->number = op->job->matcher.series_called++;
    op->series = series->number;
    op->call = ++series->calls;
}

/* id, made particular to the operation's group and to one kind of series. */
static struct bpsr_id within_group(const struct bpsr_op *op, struct bpsr_id id,
                                   enum domain domain) {
    return bpsr_id_with_number(bpsr_id_with_id(bpsr_group_id(op->group), id), domain);
}

static void run_if_well(struct bpsr_op *op) {
    bpsr_job *job = op->job;
    if (bpsr_op_must_stop(op))
        bpsr_pipeline_drop(op, NULL);
    else if (job->member.reported)
        bpsr_pipeline_drop(op, &job->member.report); /* A call may have gone uncounted. */
    else
        bpsr_pipeline_run(op);
}

/* ---- Collectives ---- */

/* A join may wait for as long as the others have data, but not for as long as they are stuck. */
static void watch_join(struct bpsr_timer *timer) {
    struct bpsr_op *op = BPSR_CONTAINER(timer, struct bpsr_op, patience);
    struct bpsr_core *core = op->job->member.core;
    int64_t timeout_ns = op->job->settings.op_timeout_ns;
    int64_t left_ns = op->job->lanes.progress_ns + timeout_ns - core->now_ns;
    if (left_ns > 0) {
        bpsr_timer_start(core, timer, left_ns, watch_join);
        return;
    }
    struct bpsr_fault fault;
    bpsr_fail(&fault, BPSR_ERR_TIMEOUT,
              "the ranks that haven't joined made no call in %g s; bpsr-status "
              "shows which they are, and BPSR_OP_TIMEOUT allows more",
              bpsr_seconds(timeout_ns));
    bpsr_timeouts_expire(op, &fault, NULL);
}

/* Sets op's circle, and returns its group's joins. */
static struct bpsr_series *enter_circle(struct bpsr_op *op) {
    struct bpsr_id joins_id = within_group(op, (struct bpsr_id){0, 0}, JOINS);
    struct bpsr_series *joins = need_series(op->job, joins_id);
    if (joins != NULL)
        op->circle = bpsr_id_with_number(joins_id, joins->calls).low | 1;
    return joins;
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
        op->id = bpsr_join_slot(op->circle);
        op->job->lanes.progress_ns = op->job->member.core->now_ns;
        if (op->timeout_ms == 0)
            bpsr_timer_start(op->job->member.core, &op->patience, op->job->settings.op_timeout_ns,
                             watch_join);
        return;
    }
    struct bpsr_series *series = need_series(op->job, within_group(op, op->name_id, NAMES));
    if (series == NULL)
        return;
    if (series->joins != joins->calls)
        series->calls = 0;
    series->joins = joins->calls;
    count_call(op, series);
    op->anchor = (struct bpsr_anchor){.key = series->by_id.id, .era = era_after(joins, op->call)};
    op->draw = (struct bpsr_draw){op->name_id.low, op->call};
    op->id = op->address =
        bpsr_id_with_number(bpsr_id_with_number(series->by_id.id, joins->calls), op->call);
}

/* Its calls take turns, and one that succeeds leaves nothing behind, so the next can have the same
 * identity. One that fails may leave a slot open, but fails on every rank, so all count it. */
static void match_transient(struct bpsr_op *op) {
    struct bpsr_matcher *matcher = &op->job->matcher;
    const struct bpsr_series *joins = enter_circle(op);
    if (joins == NULL)
        return;
    op->address = bpsr_id_with_number(within_group(op, op->name_id, TRANSIENTS), joins->calls);
    if ((op->line = need_series(op->job, op->address)) == NULL)
        return;
    if (op->line->line.next == NULL)
        bpsr_list_init(&op->line->line);
    bpsr_list_append(&op->line->line, &op->in_line);
    op->id = op->address;
    op->draw = (struct bpsr_draw){op->name_id.low, 1};
    if (matcher->transient_calls == 0)
        matcher->transient_series = matcher->series_called++;
    op->series = matcher->transient_series;
    op->call = ++matcher->transient_calls;
}

bool bpsr_matcher_is_turn(struct bpsr_op *op) {
    if (op->line == NULL)
        return true;
    op->id = bpsr_id_with_number(op->address, op->line->calls);
    return op->line->line.next == &op->in_line;
}

void bpsr_matcher_end(struct bpsr_op *op) {
    struct bpsr_series *series = op->line;
    if (series == NULL)
        return;
    series->calls += op->status != 0;
    bpsr_list_remove(&op->in_line);
    if (!bpsr_list_empty(&series->line)) {
        bpsr_turns_wake(BPSR_CONTAINER(series->line.next, struct bpsr_op, in_line));
    } else if (series->calls == 0) {
        bpsr_map_remove(&op->job->matcher.series, &series->by_id);
        free(series);
    }
}

/* It meets no other rank's call, so it is counted apart. */
static void match_update(struct bpsr_op *op) {
    struct bpsr_series *series = need_series(op->job, within_group(op, op->name_id, UPDATES));
    if (series == NULL || enter_circle(op) == NULL)
        return;
    count_call(op, series);
    op->id = op->address =
        bpsr_id_with_number(bpsr_id_with_number(series->by_id.id, op->job->roster.node), op->call);
    op->anchor.key = within_group(op, op->name_id, NAMES);
}

/* It is no call of its name, but takes its place among them: its call is the one before it. */
static void match_on_state(struct bpsr_op *op) {
    const struct bpsr_series *joins = enter_circle(op);
    if (joins == NULL)
        return;
    struct bpsr_id key = within_group(op, op->name_id, NAMES);
    const struct bpsr_series *series = find_series(op->job, key);
    op->call = series != NULL && series->joins == joins->calls ? series->calls : 0;
    op->anchor = (struct bpsr_anchor){.key = key, .era = era_after(joins, op->call) + 1};
}

/* ---- Messages ---- */

static void match_message(struct bpsr_op *op) {
    uint32_t source = op->matching == BPSR_MATCH_SEND ? op->job->roster.node
                                                      : bpsr_job_rank_of(op->group, op->peer);
    struct bpsr_series *series = need_series(op->job, bpsr_id_with_number(op->address, source));
    if (series != NULL) {
        count_call(op, series);
        op->id = bpsr_id_with_number(series->by_id.id, op->call);
    }
    run_if_well(op);
}

static void remind(struct bpsr_timer *timer);

/* Of the oldest receive that no server knows of, and so none will say is late. */
static void remind_later(bpsr_job *job) {
    struct bpsr_matcher *matcher = &job->matcher;
    if (!bpsr_list_empty(&matcher->unmatched) && !bpsr_timer_running(&matcher->reminder))
        bpsr_timer_start(job->member.core, &matcher->reminder, WARNING_PERIOD_NS, remind);
}

static void remind(struct bpsr_timer *timer) {
    bpsr_job *job = BPSR_CONTAINER(timer, bpsr_job, matcher.reminder);
    struct bpsr_op *op = BPSR_CONTAINER(job->matcher.unmatched.next, struct bpsr_op, unmatched);
    bpsr_log(&job->log, BPSR_LOG_WARNING,
             "%s is still waiting: no rank has sent; check the tag and the group",
             bpsr_op_label(op).text);
    remind_later(job);
}

static bool is_offering(const struct bpsr_op *op, uint32_t source) {
    const struct bpsr_series *series =
        find_series(op->job, bpsr_id_with_number(op->address, source));
    return series != NULL && series->offers > series->calls;
}

static void stop_waiting(struct bpsr_op *op) {
    struct bpsr_matcher *matcher = &op->job->matcher;
    if (matcher->unmatched.next == &op->unmatched)
        bpsr_timer_stop(op->job->member.core, &matcher->reminder);
    bpsr_list_remove(&op->unmatched);
    bpsr_timer_stop(op->job->member.core, &op->patience);
    remind_later(op->job);
}

static void patience_ran_out(struct bpsr_timer *timer) {
    struct bpsr_op *op = BPSR_CONTAINER(timer, struct bpsr_op, patience);
    struct bpsr_fault fault;
    bpsr_fail(&fault, BPSR_ERR_TIMEOUT,
              "no rank sent in %.1f s; check the tag and the group, or raise the call's timeout "
              "(by default BPSR_OP_TIMEOUT)",
              op->timeout_ms / 1e3);
    bpsr_timeouts_expire(op, &fault, NULL);
}

static void drop_if_alone(struct bpsr_op *op) {
    for (uint32_t rank = 0; rank < bpsr_op_size(op); rank++) {
        if (rank != bpsr_op_rank(op) &&
            !op->job->matcher.has_left[bpsr_job_rank_of(op->group, rank)])
            return;
    }
    struct bpsr_fault fault;
    bpsr_fail(&fault, BPSR_ERR_LEFT, "every other rank left the job without sending");
    stop_waiting(op);
    bpsr_pipeline_drop(op, &fault);
}

static void await_offer(struct bpsr_op *op) {
    bpsr_job *job = op->job;
    struct bpsr_matcher *matcher = &job->matcher;
    BPSR_ASSERT(job->roster.size > 0);
    if (matcher->has_left == NULL) {
        matcher->has_left = calloc(job->roster.size, sizeof(bool));
        if (matcher->has_left == NULL) {
            /* The call goes uncounted, so the next receive would take its message. */
            bpsr_member_report_no_memory(&job->member);
            bpsr_pipeline_drop(
                op, &(struct bpsr_fault){.status = BPSR_ERR_RESOURCE, .text = "out of memory"});
            return;
        }
        bpsr_member_send(&job->member, &(struct bpsr_frame){.kind = BPSR_FRAME_WATCH}, NULL);
    }
    bpsr_list_append(&matcher->unmatched, &op->unmatched);
    if (op->timeout_ms != 0)
        bpsr_timer_start(job->member.core, &op->patience, op->timeout_ms * BPSR_MILLISECOND,
                         patience_ran_out);
    remind_later(job);
    drop_if_alone(op);
}

static void match_any_source(struct bpsr_op *op) {
    uint32_t size = bpsr_op_size(op);
    for (uint32_t i = 0; i < size; i++) {
        uint32_t rank = (op->job->matcher.next_source + i) % size;
        if (is_offering(op, bpsr_job_rank_of(op->group, rank))) {
            op->job->matcher.next_source = rank + 1;
            op->peer = (int32_t)rank;
            match_message(op);
            return;
        }
    }
    await_offer(op);
}

/* The oldest waiting receive at this address that would take a message from source; with
 * BPSR_NO_NODE, from anyone. */
static struct bpsr_op *first_waiting(const bpsr_job *job, struct bpsr_id address, uint32_t source) {
    BPSR_LIST_EACH (node, &job->matcher.unmatched) {
        struct bpsr_op *op = BPSR_CONTAINER(node, struct bpsr_op, unmatched);
        if (bpsr_id_equal(op->address, address) &&
            (source == BPSR_NO_NODE || op->peer == BPSR_ANY_SOURCE ||
             bpsr_job_rank_of(op->group, op->peer) == source))
            return op;
    }
    return NULL;
}

void bpsr_matcher_match(struct bpsr_op *op) {
    bpsr_job *job = op->job;
    if (op->matching == BPSR_MATCH_COLLECTIVE || op->matching == BPSR_MATCH_JOIN) {
        if (op->description.collective == BPSR_COLLECTIVE_UPDATE_WEIGHTS)
            match_update(op);
        else if (bpsr_collective_is_on_state(op->description.collective))
            match_on_state(op);
        else if (op->is_transient)
            match_transient(op);
        else
            match_collective(op);
        run_if_well(op);
        return;
    }
    if (bpsr_op_must_stop(op)) {
        bpsr_pipeline_drop(op, NULL);
        return;
    }
    uint32_t destination =
        op->matching == BPSR_MATCH_SEND ? bpsr_job_rank_of(op->group, op->peer) : job->roster.node;
    op->address = bpsr_id_with_number(
        bpsr_id_with_number(within_group(op, op->name_id, MESSAGES), op->tag), destination);
    if (op->peer == BPSR_ANY_SOURCE)
        match_any_source(op);
    else if (op->matching == BPSR_MATCH_RECEIVE &&
             first_waiting(job, op->address, BPSR_NO_NODE) != NULL)
        await_offer(op); /* It must not take the message that an earlier receive would. */
    else
        match_message(op);
}

void bpsr_matcher_offer(bpsr_job *job, struct bpsr_id address, uint32_t source) {
    struct bpsr_series *series = need_series(job, bpsr_id_with_number(address, source));
    if (series == NULL || ++series->offers <= series->calls)
        return;
    struct bpsr_op *op = first_waiting(job, address, source);
    if (op == NULL || source >= job->roster.size || bpsr_group_rank_of(op->group, source) < 0)
        return;
    op->peer = bpsr_group_rank_of(op->group, source);
    /* Those that name their source and are now first in line needn't wait any more. */
    for (; op != NULL && op->peer != BPSR_ANY_SOURCE;
         op = first_waiting(job, address, BPSR_NO_NODE)) {
        stop_waiting(op);
        match_message(op);
    }
}

bool bpsr_matcher_note_left(bpsr_job *job, uint32_t rank) {
    if (job->matcher.has_left == NULL || rank >= job->roster.size)
        return false;
    job->matcher.has_left[rank] = true;
    BPSR_LIST_EACH (node, &job->matcher.unmatched) {
        drop_if_alone(BPSR_CONTAINER(node, struct bpsr_op, unmatched));
    }
    return true;
}

void bpsr_matcher_give_up(bpsr_job *job) {
    BPSR_LIST_EACH (node, &job->matcher.unmatched) {
        struct bpsr_op *op = BPSR_CONTAINER(node, struct bpsr_op, unmatched);
        if (!bpsr_op_must_stop(op))
            continue;
        stop_waiting(op);
        bpsr_pipeline_drop(op, NULL);
    }
}

void bpsr_matcher_init(struct bpsr_matcher *matcher) {
    bpsr_map_init(&matcher->series);
    bpsr_list_init(&matcher->unmatched);
}

static void free_series(struct bpsr_map_node *node) {
    free(node);
}

void bpsr_matcher_destroy(struct bpsr_matcher *matcher) {
    bpsr_map_destroy(&matcher->series, free_series);
    free(matcher->has_left);
}
