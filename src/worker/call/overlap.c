#include "worker/call/overlap.h"

#include "worker/call/calls.h"
#include "worker/call/saved.h"

#define WARNING_PERIOD_NS (60 * BPSR_SECOND)
#define REMEDY "every rank must make calls that share memory in the same order"

static struct bpsr_op *reader_at(struct bpsr_span *span) {
    return BPSR_CONTAINER(span, struct bpsr_op, claim.reads);
}

static struct bpsr_op *writer_at(struct bpsr_span *span) {
    return BPSR_CONTAINER(span, struct bpsr_op, claim.writes);
}

static struct bpsr_op *waiter_at(struct bpsr_list *node) {
    return BPSR_CONTAINER(node, struct bpsr_op, claim.in_waiters);
}

static bool has_entered(const struct bpsr_op *op) {
    return op->claim.reads.number != 0;
}

void bpsr_overlap_enter(struct bpsr_op *op) {
    struct bpsr_overlap *overlap = &op->calls->overlap;
    struct bpsr_claim *claim = &op->claim;
    if (op->bytes == 0)
        return;
    claim->reads.number = claim->writes.number = ++overlap->calls;
    bpsr_list_init(&claim->waiters);
    bpsr_list_init(&claim->in_waiters);
    bpsr_spans_add(&overlap->reads, &claim->reads);
    bpsr_spans_add(&overlap->writes, &claim->writes);
}

/* ---- Saying why nothing moves ---- */

static int64_t warning_period_ns(const struct bpsr_calls *calls) {
    return bpsr_min(WARNING_PERIOD_NS, calls->context->settings.op_timeout_ns / 2);
}

static void warn_of_oldest_waiter(const struct bpsr_calls *calls) {
    BPSR_LIST_EACH (node, &calls->journal.unfinished) {
        const struct bpsr_op *op = BPSR_CONTAINER(node, struct bpsr_op, in_journal);
        if (op->claim.awaited == NULL)
            continue;
        bpsr_log(&calls->context->log, BPSR_LOG_WARNING,
                 "%s is still waiting for %s, whose memory it shares; " REMEDY,
                 bpsr_op_label(op).text, bpsr_op_label(op->claim.awaited).text);
        return;
    }
}

static void remind(struct bpsr_timer *timer) {
    struct bpsr_calls *calls = BPSR_CONTAINER(timer, struct bpsr_calls, overlap.reminder);
    struct bpsr_core *core = calls->context->core;
    int64_t left_ns = calls->overlap.progress_ns + warning_period_ns(calls) - core->now_ns;
    if (left_ns <= 0)
        warn_of_oldest_waiter(calls);
    bpsr_timer_start(core, timer, left_ns > 0 ? left_ns : WARNING_PERIOD_NS, remind);
}

void bpsr_overlap_explain(struct bpsr_op *op) {
    if (has_entered(op) && !bpsr_list_empty(&op->claim.waiters))
        bpsr_text_append(op->fault->text, sizeof op->fault->text,
                         "; on rank %u, %s shares its memory and was waiting for it: " REMEDY,
                         op->context->roster.node,
                         bpsr_op_label(waiter_at(op->claim.waiters.next)).text);
}

/* ---- Waiting ---- */

static struct bpsr_op *find_obstacle(const struct bpsr_op *op) {
    const struct bpsr_overlap *overlap = &op->calls->overlap;
    struct bpsr_span *span;
    if ((span = bpsr_spans_find_earlier(&overlap->writes, &op->claim.reads)) != NULL ||
        (span = bpsr_spans_find_earlier(&overlap->writes, &op->claim.writes)) != NULL)
        return writer_at(span);
    span = bpsr_spans_find_earlier(&overlap->reads, &op->claim.writes);
    return span != NULL ? reader_at(span) : NULL;
}

bool bpsr_overlap_is_clear(struct bpsr_op *op) {
    struct bpsr_calls *calls = op->calls;
    struct bpsr_claim *claim = &op->claim;
    if (claim->awaited != NULL)
        return false;
    if (!has_entered(op) || (claim->awaited = find_obstacle(op)) == NULL)
        return true;
    bpsr_op_start_clock(claim->awaited);
    bpsr_list_append(&claim->awaited->claim.waiters, &claim->in_waiters);
    if (calls->overlap.waiting++ == 0) {
        calls->overlap.progress_ns = calls->context->core->now_ns;
        bpsr_timer_start(calls->context->core, &calls->overlap.reminder, warning_period_ns(calls),
                         remind);
    }
    return false;
}

static void stop_waiting(struct bpsr_op *op) {
    struct bpsr_calls *calls = op->calls;
    op->claim.awaited = NULL;
    bpsr_list_remove(&op->claim.in_waiters);
    calls->overlap.progress_ns = calls->context->core->now_ns;
    if (--calls->overlap.waiting == 0)
        bpsr_timer_stop(calls->context->core, &calls->overlap.reminder);
}

/* ---- Ending ---- */

/* Each is taken out of the set, so that a chain of failures finds it only once. Its waiters are
 * woken when it ends, as ever. */
static void deprive_readers(const struct bpsr_op *failed) {
    struct bpsr_spans *reads = &failed->calls->overlap.reads;
    for (struct bpsr_span *span;
         (span = bpsr_spans_find_later(reads, &failed->claim.writes)) != NULL;) {
        struct bpsr_op *reader = reader_at(span);
        struct bpsr_fault why;
        bpsr_fail(&why, failed->status, "its input was to come from %s, which failed",
                  bpsr_op_label(failed).text);
        reader->refusal = strdup(why.text);
        reader->claim.lacks_input = true;
        bpsr_spans_remove(reads, span);
        span->end = span->start;
    }
}

/* The caller's thread has checked it, but an earlier call may have written it since. */
static bool still_holds_state(struct bpsr_op *op) {
    struct bpsr_fault fault;
    if (bpsr_saved_check(op->in, op->bytes, &fault) == 0)
        return true;
    bpsr_op_fail(op, &fault);
    return false;
}

bool bpsr_overlap_check_input(struct bpsr_op *op) {
    bool restores = op->description.collective == BPSR_COLLECTIVE_SET_STATE;
    if (!op->claim.lacks_input)
        return !restores || still_holds_state(op);
    if (restores || op->description.collective == BPSR_COLLECTIVE_UPDATE_WEIGHTS) {
        struct bpsr_fault fault;
        bpsr_fail(&fault, BPSR_ERR_MISMATCH, "%s",
                  op->refusal != NULL ? op->refusal : "it has no input");
        bpsr_op_fail(op, &fault);
        return false;
    }
    if (op->account != NULL) {
        op->status = BPSR_ERR_MISMATCH; /* So that it leaves the name's state alone. */
        bpsr_ledger_leave(op);
        op->account = NULL;
        op->status = 0;
    }
    op->description = (struct bpsr_description){.collective = BPSR_COLLECTIVE_REFUSED};
    op->anchor = (struct bpsr_anchor){0};
    op->in = op->out = NULL;
    op->bytes = 0;
    return true;
}

void bpsr_overlap_leave(struct bpsr_op *op) {
    struct bpsr_calls *calls = op->calls;
    struct bpsr_claim *claim = &op->claim;
    if (!has_entered(op))
        return;
    if (claim->awaited != NULL)
        stop_waiting(op);
    bpsr_spans_remove(&calls->overlap.reads, &claim->reads);
    bpsr_spans_remove(&calls->overlap.writes, &claim->writes);
    if (op->status != 0 && !bpsr_context_is_ending(op->context))
        deprive_readers(op);
    BPSR_LIST_EACH (node, &claim->waiters) {
        stop_waiting(waiter_at(node));
        /* After an abort the verdict is on its way, and will end them with the true cause. */
        if (!atomic_load(&calls->is_aborted))
            bpsr_op_wake(waiter_at(node));
    }
}
