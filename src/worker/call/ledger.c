#include "worker/call/ledger.h"

#include "worker/call/calls.h"
#include "worker/call/failures.h"
#include "worker/call/joins.h"
#include "worker/call/saved.h"
#include "worker/call/state.h"

static bool shares(const struct bpsr_op *op) {
    return op->description.collective == BPSR_COLLECTIVE_SHARE_WEIGHTS;
}

static bool updates(const struct bpsr_op *op) {
    return op->description.collective == BPSR_COLLECTIVE_UPDATE_WEIGHTS;
}

static struct bpsr_op *first_in_line(const struct bpsr_account *account) {
    return bpsr_list_empty(&account->ops)
               ? NULL
               : BPSR_CONTAINER(account->ops.next, struct bpsr_op, in_line);
}

static struct bpsr_account *find_account(const struct bpsr_calls *calls, struct bpsr_id key) {
    return (struct bpsr_account *)bpsr_map_find(&calls->ledger.accounts, key);
}

/* ---- Accounts ---- */

static bool open_account(struct bpsr_op *op) {
    if ((op->account = find_account(op->calls, op->anchor.key)) != NULL)
        return true;
    if ((op->account = calloc(1, sizeof *op->account)) == NULL)
        return false;
    op->account->by_key.id = op->anchor.key;
    bpsr_list_init(&op->account->ops);
    bpsr_list_init(&op->account->in_group);
    bpsr_list_init(&op->account->barriers);
    bpsr_map_insert(&op->calls->ledger.accounts, &op->account->by_key);
    return true;
}

static void close_account(struct bpsr_ledger *ledger, struct bpsr_account *account) {
    bpsr_list_remove(&account->in_group);
    bpsr_map_remove(&ledger->accounts, &account->by_key);
    free(account);
}

/* A gradient's state lives as long as the group through which it was last used. */
static void file_under(struct bpsr_ledger *ledger, struct bpsr_account *account,
                       bpsr_group *group) {
    if (bpsr_list_empty(&group->in_ledger))
        bpsr_list_append(&ledger->groups, &bpsr_group_retain(group)->in_ledger);
    bpsr_list_remove(&account->in_group);
    bpsr_list_append(&group->accounts, &account->in_group);
}

/* A group may be destroyed on any thread, even after its job, so it can't send word of that. */
static void close_dead_groups(struct bpsr_calls *calls) {
    BPSR_LIST_EACH (node, &calls->ledger.groups) {
        bpsr_group *group = BPSR_CONTAINER(node, bpsr_group, in_ledger);
        if (atomic_load(&group->references) > 1)
            continue;
        for (struct bpsr_list *filed; (filed = bpsr_list_pop(&group->accounts)) != NULL;) {
            struct bpsr_account *account = BPSR_CONTAINER(filed, struct bpsr_account, in_group);
            bpsr_state_free(calls, account);
            close_account(&calls->ledger, account);
        }
        bpsr_list_remove(node);
        bpsr_group_destroy(group);
    }
}

static bool has_weights(const struct bpsr_op *op) {
    return shares(op) || updates(op);
}

static bool needs_account(const struct bpsr_op *op) {
    const struct bpsr_description *description = &op->description;
    bool draws = description->compressor.method == BPSR_METHOD_RANDOMK ||
                 description->compressor.method == BPSR_METHOD_DITHERING;
    bool has_lasting_name = op->name[0] != '\0' && !op->is_transient &&
                            description->collective == BPSR_COLLECTIVE_PUSH_PULL;
    return has_weights(op) || bpsr_collective_is_on_state(description->collective) ||
           bpsr_description_has_state(description) || (draws && has_lasting_name);
}

bool bpsr_ledger_enter(struct bpsr_op *op) {
    const struct bpsr_description *description = &op->description;
    struct bpsr_anchor *anchor = &op->anchor;
    close_dead_groups(op->calls);
    if (has_weights(op)) {
        anchor->record_bytes = anchor->tensor_record_bytes = BPSR_WEIGHT_RECORD_BYTES;
        anchor->record_count = (op->bytes + anchor->record_bytes - 1) / anchor->record_bytes;
    } else if (description->compressor.method != BPSR_METHOD_NONE) {
        bpsr_anchor_fit(anchor, &description->compressor, description->type, description->count);
    }
    if (!needs_account(op)) {
        anchor->key = op->address;
        return true;
    }
    anchor->key = bpsr_id_with_number(anchor->key, has_weights(op));
    if (!open_account(op))
        return false;
    if (op->group != NULL && !has_weights(op))
        file_under(&op->calls->ledger, op->account, op->group);
    bpsr_list_append(&op->account->ops, &op->in_line);
    return true;
}

/* ---- Staleness ---- */

enum {
    /* Open barriers come from the pool of operations, and must leave the callers enough. */
    MOST_BARRIERS = BPSR_MAX_OPERATIONS / 2
};

/* Each update is followed by a barrier that nobody waits for until a later one. It is an empty
 * push-pull, so that a rank that has joined is excused from it. */
static void barrier_ended(struct bpsr_op *barrier) {
    struct bpsr_account *account = find_account(barrier->calls, barrier->anchor.key);
    barrier->calls->ledger.open_barriers--;
    bpsr_list_remove(&barrier->in_line);
    if (account->era != barrier->anchor.era || account->circle != barrier->circle)
        return;
    /* A rank that has left is not behind, and no later barrier can be met. */
    if (barrier->status == BPSR_ERR_LEFT)
        account->updates_of_all = INT64_MAX;
    else if (barrier->status == 0 && barrier->call > account->updates_of_all)
        account->updates_of_all = barrier->call;
    if (first_in_line(account) != NULL)
        bpsr_op_wake(first_in_line(account));
}

static void follow_with_barrier(const struct bpsr_op *update) {
    struct bpsr_account *account = update->account;
    if (update->staleness == 0 || account->updates_of_all == INT64_MAX)
        return;
    struct bpsr_op *barrier = bpsr_calls_new_own(update->calls, barrier_ended);
    if (barrier == NULL)
        return;
    update->calls->ledger.open_barriers++;
    barrier->group = bpsr_group_retain(update->group);
    memcpy(barrier->name, update->name, sizeof barrier->name);
    barrier->description = (struct bpsr_description){
        .collective = BPSR_COLLECTIVE_PUSH_PULL, .type = BPSR_FLOAT32, .rule = BPSR_SUM};
    barrier->circle = update->circle;
    barrier->anchor = (struct bpsr_anchor){.key = account->by_key.id, .era = account->era};
    barrier->call = account->updates;
    barrier->address = bpsr_id_with_number(
        bpsr_id_with_number(account->by_key.id, account->era + account->circle), barrier->call);
    bpsr_matcher_identify(barrier, barrier->address);
    bpsr_list_append(&account->barriers, &barrier->in_line);
    bpsr_joins_note_barrier(barrier);
    bpsr_op_request_turn(barrier);
}

static void waited_too_long(struct bpsr_timer *timer) {
    struct bpsr_op *op = BPSR_CONTAINER(timer, struct bpsr_op, patience);
    struct bpsr_failure failure = {0};
    uint32_t lead = (uint32_t)(op->account->updates - op->account->updates_of_all);
    bpsr_fail(&failure.fault, BPSR_ERR_TIMEOUT,
              "it waited %.1f s for a rank that is more than %u update%s behind; bpsr-status shows "
              "which; give every rank the same staleness, or raise it or BPSR_OP_TIMEOUT",
              op->timeout_ms / 1e3, lead, bpsr_plural(lead));
    bpsr_failures_expire(op, &failure);
}

static uint32_t allowed_lead(const struct bpsr_op *update) {
    return update->calls->ledger.open_barriers < MOST_BARRIERS ? update->staleness : 1;
}

bool bpsr_ledger_is_turn(struct bpsr_op *op) {
    struct bpsr_account *account = op->account;
    struct bpsr_core *core = op->context->core;
    if (first_in_line(account) != op)
        return false;
    /* Ranks that joined early have made fewer updates. */
    if (account->circle != op->circle)
        account->updates = account->updates_of_all = account->draw_shift = 0;
    account->circle = op->circle;
    if (!updates(op) || op->staleness == 0 ||
        account->updates < account->updates_of_all + allowed_lead(op)) {
        bpsr_timer_stop(core, &op->patience);
        return true;
    }
    if (!bpsr_timer_running(&op->patience))
        bpsr_timer_start(core, &op->patience, op->timeout_ms * BPSR_MILLISECOND, waited_too_long);
    return false;
}

/* ---- Weights ---- */

/* A rank that was behind will never make the updates that it had left. */
static void note_shared(const struct bpsr_op *op) {
    for (struct bpsr_list *node; (node = bpsr_list_pop(&op->account->barriers)) != NULL;)
        bpsr_op_stop(BPSR_CONTAINER(node, struct bpsr_op, in_line), NULL);
    op->account->era = op->anchor.era;
    op->account->count = op->count;
    op->account->type = op->description.type;
    op->account->updates = op->account->updates_of_all = 0;
}

static bool prepare_update(struct bpsr_op *op) {
    const struct bpsr_account *account = op->account;
    struct bpsr_fault fault;
    op->anchor.era = account->era;
    if (account->era != 0 && account->count == op->count && account->type == op->description.type)
        return true;
    if (account->era == 0)
        bpsr_fail(&fault, BPSR_ERR_ARGUMENT,
                  "the servers hold no weights of this name; call bpsr_share_weights first, on "
                  "every rank");
    else
        bpsr_fail(&fault, BPSR_ERR_ARGUMENT,
                  "it has %llu %s, but the weights that were shared have %llu %s",
                  (unsigned long long)op->count, bpsr_type_name(op->description.type),
                  (unsigned long long)account->count, bpsr_type_name(account->type));
    bpsr_op_fail(op, &fault);
    return false;
}

/* ---- Turns ---- */

bool bpsr_ledger_prepare(struct bpsr_op *op) {
    if (has_weights(op))
        return shares(op) || prepare_update(op);
    return bpsr_state_prepare(op);
}

void bpsr_ledger_leave(struct bpsr_op *op) {
    struct bpsr_account *account = op->account;
    bpsr_list_remove(&op->in_line);
    if (!has_weights(op)) {
        bpsr_state_leave(op);
    } else if (op->status == 0 && shares(op)) {
        note_shared(op);
    } else if (op->status == 0) {
        account->updates += op->staleness != 0;
        follow_with_barrier(op);
    }
    if (first_in_line(account) != NULL)
        bpsr_op_wake(first_in_line(account));
    else if (account->era == 0)
        close_account(&op->calls->ledger, account);
}

void bpsr_ledger_init(struct bpsr_ledger *ledger) {
    bpsr_map_init(&ledger->accounts);
    bpsr_list_init(&ledger->groups);
}

static void free_account(struct bpsr_map_node *node) {
    struct bpsr_account *account = (struct bpsr_account *)node;
    free(account->residual);
    free(account->velocity);
    free(account);
}

void bpsr_ledger_destroy(struct bpsr_ledger *ledger) {
    bpsr_map_destroy(&ledger->accounts, free_account);
    for (struct bpsr_list *node; (node = bpsr_list_pop(&ledger->groups)) != NULL;)
        bpsr_group_destroy(BPSR_CONTAINER(node, bpsr_group, in_ledger));
}
