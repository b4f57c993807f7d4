/* Which outcomes the manual allows, given what has happened so far. */
#include "scenario.h"

#include <string.h>

struct call_label call_label(const struct call *call) {
    const struct operation *operation = call->operation;
    const struct terms *terms = &call->terms;
    struct call_label label;
    int length =
        snprintf(label.text, sizeof label.text, "#%d (%s \"%s\", member %d of group %d",
                 operation->number, flows[terms->kind].name,
                 operation->name != NULL ? operation->name : "", call->member, operation->group);
    char *rest = label.text + length;
    size_t room = sizeof label.text - length;
    if (terms->kind == JOIN || terms->kind == BARRIER)
        snprintf(rest, room, ")");
    else
        snprintf(rest, room, ", %zu%s %s, %s, %s %d)", terms->count + terms->excess,
                 terms->uneven ? " or fewer" : "", bpsr_type_name(terms->type),
                 bpsr_rule_name(terms->rule), terms->kind >= SEND ? "peer" : "root",
                 terms->kind >= SEND ? call->peer : terms->root);
    return label;
}

static const struct call *find_call(const struct operation *operation, int member) {
    for (int i = 0; operation != NULL && i < operation->call_count; i++) {
        if (operation->calls[i].member == member)
            return &operation->calls[i];
    }
    return NULL;
}

/* The call by which a member takes part: its own, or its join. */
static const struct call *part_of(const struct operation *operation, int member) {
    const struct call *call = find_call(operation, member);
    return call != NULL ? call : find_call(operation->excuse, member);
}

/* ---- Success ---- */

static void check_made(const struct call *call, int member) {
    const struct call *part = part_of(call->operation, member);
    if (part == NULL || !part->made)
        sim_fail("wrong result: %s succeeded without member %d", call_label(call).text, member);
}

/* No two receives get one message, and all agree on who joined last. */
static void check_peer(const struct call *call) {
    const struct operation *operation = call->operation;
    bool is_join = call->terms.kind == JOIN;
    bool wrong = !is_join && call->peer != BPSR_ANY_SOURCE && call->found_peer != call->peer;
    for (int i = 0; i < operation->call_count && call->terms.kind != SEND; i++) {
        const struct call *other = &operation->calls[i];
        if (other != call && other->finished && other->status == 0 &&
            other->terms.kind == call->terms.kind)
            wrong |= (other->found_peer == call->found_peer) != is_join;
    }
    if (wrong)
        sim_fail("wrong result: %s gives %d as its peer", call_label(call).text, call->found_peer);
    check_made(call, call->found_peer);
}

static void check_success(const struct scenario *scenario, const struct call *call) {
    if (call->operation->is_mismatched)
        sim_fail("wrong result: %s succeeded, although the calls differ", call_label(call).text);
    if (call->terms.kind >= COLLECTIVE_KINDS)
        check_peer(call);
    if (call->terms.kind == SEND || call->terms.kind == RECEIVE)
        return;
    for (int member = 0; member < group_of(scenario, call->operation)->size; member++)
        check_made(call, member);
}

/* ---- Failure ---- */

static bool is_failure_of_job(int status) {
    return status == BPSR_ERR_PEER || status == BPSR_ERR_TIMEOUT || status == BPSR_ERR_CANCELLED ||
           status == BPSR_ERR_RESOURCE;
}

static bool has_refusal(const struct operation *operation) {
    for (int i = 0; i < operation->call_count; i++) {
        if (operation->calls[i].refused)
            return true;
    }
    return false;
}

/* Whether the early leaver has gone without seeing the operation through. */
static bool is_deserted(const struct scenario *scenario, const struct operation *operation) {
    if (scenario->leaver == NONE || scenario->nodes[scenario->leaver].job != NULL)
        return false;
    const int *ranks = group_of(scenario, operation)->ranks;
    const struct operation *sources[] = {operation, operation->excuse};
    for (size_t source = 0; source < BPSR_COUNT(sources) && sources[source] != NULL; source++) {
        for (int i = 0; i < sources[source]->call_count; i++) {
            const struct call *call = &sources[source]->calls[i];
            if (ranks[call->member] == scenario->leaver &&
                (!call->finished || call->status == BPSR_ERR_LEFT ||
                 is_failure_of_job(call->status)))
                return true;
        }
    }
    return false;
}

/* A home that moves or is lost forgets a refusal, which a rank that has left doesn't repeat. */
static bool may_forget_refusal(const struct scenario *scenario, const struct operation *operation) {
    const int *ranks = group_of(scenario, operation)->ranks;
    bool has_left = false;
    for (int i = 0; i < operation->call_count; i++) {
        const struct call *call = &operation->calls[i];
        has_left |= call->refused && scenario->nodes[ranks[call->member]].job == NULL;
    }
    return has_left && (scenario->lost_servers + scenario->lost_schedulers > 0 ||
                        scenario->last_spare != NULL || scenario->has_drained);
}

static bool may_fail(const struct scenario *scenario, const struct call *call) {
    const struct operation *operation = call->operation;
    int rank = group_of(scenario, operation)->ranks[call->member];
    if (scenario->severe_faults > 0 && is_failure_of_job(call->status))
        return true;
    /* The rank that aborted or timed out may leave before the others have heard. */
    if (group_of(scenario, operation)->has_failed &&
        (call->status == BPSR_ERR_CANCELLED || call->status == BPSR_ERR_LEFT))
        return true;
    switch (call->status) {
    case BPSR_ERR_ARGUMENT:
        return call->is_invalid;
    case BPSR_ERR_MISMATCH:
        return operation->is_mismatched || has_refusal(operation);
    case BPSR_ERR_LEFT:
        /* A fault may keep the home's word from a rank, while others hear it and go. */
        return is_deserted(scenario, operation) || may_forget_refusal(scenario, operation) ||
               (scenario->severe_faults > 0 &&
                (operation->is_mismatched || has_refusal(operation)));
    case BPSR_ERR_CANCELLED:
        return rank == scenario->leaver && scenario->nodes[rank].job == NULL;
    default:
        return false;
    }
}

void oracle_check_call(const struct scenario *scenario, struct call *call) {
    sim_record(mix(call->operation->number, (uint64_t)call->status));
    sim_say("finishes #%d: %s", call->operation->number, call->status == 0 ? "ok" : bpsr_error());
    if (call->status == 0)
        check_success(scenario, call);
    else if (!may_fail(scenario, call))
        sim_fail("needless failure: %s gave %s: %s", call_label(call).text,
                 bpsr_status_name(call->status), bpsr_error());
    tensors_check(scenario, call);
    struct tally *tally = scenario->tally;
    tally->exact_calls += call->status == 0;
    tally->mismatched_calls += call->status == BPSR_ERR_MISMATCH;
    tally->failed_calls += call->status != 0 && call->status != BPSR_ERR_MISMATCH;
}

/* When one crash is all that went wrong, every survivor names the victim. */
static void check_blame(const struct scenario *scenario) {
    const struct node *victim = scenario->crashed;
    if (scenario->severe_faults != 1 || victim == NULL || victim->role != BPSR_ROLE_WORKER ||
        (victim->rank == 0 && !scenario->has_daemon_scheduler))
        return;
    char name[24];
    snprintf(name, sizeof name, "pid %d) was lost", victim->process->pid);
    if (scenario->lost_schedulers > 0)
        snprintf(name, sizeof name, "rank %d (", victim->rank);
    if (strstr(bpsr_error(), name) == NULL)
        sim_fail("wrong blame: %s crashed, but the error is: %s", victim->process->name,
                 bpsr_error());
}

void oracle_check_job(const struct scenario *scenario, const char *function, int status) {
    sim_record((uint64_t)status);
    sim_say("%s: %s", function, status == 0 ? "ok" : bpsr_error());
    /* A damaged greeting can't be told from a proof of another token. */
    if (status == BPSR_ERR_CONFIG && scenario->has_damage && !scenario->has_assembled)
        return;
    if (status != 0 && !(scenario->severe_faults > 0 && is_failure_of_job(status)) &&
        !(status == BPSR_ERR_LEFT && scenario->leaver != NONE))
        sim_fail("needless failure: %s gave %s: %s", function, bpsr_status_name(status),
                 bpsr_error());
    if (status != 0 && status != BPSR_ERR_LEFT)
        check_blame(scenario);
}

void oracle_check_state(const struct scenario *scenario, int status) {
    if (scenario->severe_faults == 0 || !(is_failure_of_job(status) || status == BPSR_ERR_LEFT))
        sim_fail("needless failure: a call with state gave %s: %s", bpsr_status_name(status),
                 bpsr_error());
}

void oracle_check_daemon(const struct node *node, int exit_status) {
    const struct scenario *scenario = node->scenario;
    if (node->is_spare && (scenario->is_ending || scenario->has_firewall || scenario->has_reset))
        return; /* It may have come too late, or be out of reach. */
    /* It may have been given up, or have come after the job's end. */
    if (node->role == BPSR_ROLE_SERVER ? scenario->has_long_stall || scenario->lost_schedulers > 0
                                       : node->is_spare)
        return;
    sim_record((uint64_t)exit_status);
    bool deserted = false;
    for (int i = 0; i < scenario->operation_count; i++) {
        for (int call = 0; call < scenario->operations[i].call_count; call++)
            deserted |= scenario->operations[i].calls[call].status == BPSR_ERR_LEFT;
    }
    if (exit_status != 0 && scenario->severe_faults == 0 && !deserted)
        sim_fail("needless failure: it exited with status %d", exit_status);
}
