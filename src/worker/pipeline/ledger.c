#include "worker/pipeline/ledger.h"

#include "worker/job.h"

static bool shares(const struct bpsr_op *op) {
    return op->description.collective == BPSR_COLLECTIVE_SHARE_WEIGHTS;
}

static bool updates(const struct bpsr_op *op) {
    return op->description.collective == BPSR_COLLECTIVE_UPDATE_WEIGHTS;
}

static struct bpsr_op *first_in_line(const struct bpsr_account *account) {
    return bpsr_list_empty(&account->ops)
               ? NULL
               : BPSR_CONTAINER(account->ops.next, struct bpsr_op, in_account);
}

static struct bpsr_account *find_account(const bpsr_job *job, struct bpsr_id key) {
    return (struct bpsr_account *)bpsr_map_find(&job->ledger.accounts, key);
}

bool bpsr_ledger_enter(struct bpsr_op *op) {
    const struct bpsr_compressor *compressor = &op->description.compressor;
    struct bpsr_anchor *anchor = &op->anchor;
    bool has_weights = shares(op) || updates(op);
    if (!has_weights && compressor->method == BPSR_METHOD_NONE)
        return true;
    anchor->record_bytes = has_weights ? BPSR_WEIGHT_RECORD_BYTES : compressor->record_bytes;
    anchor->tensor_record_bytes =
        has_weights ? BPSR_WEIGHT_RECORD_BYTES
                    : compressor->record_elements * (uint32_t)bpsr_type_size(op->description.type);
    anchor->record_count =
        (op->bytes + anchor->tensor_record_bytes - 1) / anchor->tensor_record_bytes;
    if (!has_weights && !bpsr_description_has_state(&op->description)) {
        anchor->key = op->id;
        return true;
    }
    anchor->key = bpsr_id_with_number(anchor->key, has_weights);
    if ((op->account = find_account(op->job, anchor->key)) == NULL) {
        if ((op->account = calloc(1, sizeof *op->account)) == NULL)
            return false;
        op->account->by_key.id = anchor->key;
        bpsr_list_init(&op->account->ops);
        bpsr_map_insert(&op->job->ledger.accounts, &op->account->by_key);
    }
    bpsr_list_append(&op->account->ops, &op->in_account);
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
    struct bpsr_account *account = find_account(barrier->job, barrier->anchor.key);
    barrier->job->ledger.open_barriers--;
    if (account->era != barrier->anchor.era || account->circle != barrier->circle)
        return;
    /* A rank that has left is not behind, and no later barrier can be met. */
    if (barrier->status == BPSR_ERR_LEFT)
        account->updates_of_all = INT64_MAX;
    else if (barrier->status == 0 && barrier->call > account->updates_of_all)
        account->updates_of_all = barrier->call;
    if (first_in_line(account) != NULL)
        bpsr_turns_wake(first_in_line(account));
}

static void follow_with_barrier(const struct bpsr_op *update) {
    const struct bpsr_account *account = update->account;
    if (update->staleness == 0 || account->updates_of_all == INT64_MAX)
        return;
    struct bpsr_op *barrier = bpsr_pipeline_new_own(update->job, barrier_ended);
    if (barrier == NULL)
        return;
    update->job->ledger.open_barriers++;
    barrier->group = bpsr_group_retain(update->group);
    memcpy(barrier->name, update->name, sizeof barrier->name);
    barrier->description = (struct bpsr_description){
        .collective = BPSR_COLLECTIVE_PUSH_PULL, .type = BPSR_FLOAT32, .rule = BPSR_SUM};
    barrier->circle = update->circle;
    barrier->anchor = (struct bpsr_anchor){.key = account->by_key.id, .era = account->era};
    barrier->call = account->updates;
    barrier->id = barrier->address = bpsr_id_with_number(
        bpsr_id_with_number(account->by_key.id, account->era + account->circle), barrier->call);
    bpsr_turns_request(barrier);
}

static void waited_too_long(struct bpsr_timer *timer) {
    struct bpsr_op *op = BPSR_CONTAINER(timer, struct bpsr_op, patience);
    struct bpsr_fault fault;
    uint32_t lead = (uint32_t)(op->account->updates - op->account->updates_of_all);
    bpsr_fail(&fault, BPSR_ERR_TIMEOUT,
              "%s waited %.1f s for a rank that is more than %u update%s behind; bpsr-status shows "
              "which; give every rank the same staleness, or raise it or BPSR_OP_TIMEOUT",
              bpsr_op_label(op).text, op->timeout_ms / 1e3, lead, bpsr_plural(lead));
    bpsr_job_abort(op->job, &fault);
}

static uint32_t allowed_lead(const struct bpsr_op *update) {
    return update->job->ledger.open_barriers < MOST_BARRIERS ? update->staleness : 1;
}

bool bpsr_ledger_is_turn(struct bpsr_op *op) {
    struct bpsr_account *account = op->account;
    struct bpsr_core *core = op->job->member.core;
    if (first_in_line(account) != op)
        return false;
    /* Ranks that joined early have made fewer updates. */
    if (account->circle != op->circle)
        account->updates = account->updates_of_all = 0;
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

/* ---- State ---- */

static void forget(struct bpsr_ledger *ledger, struct bpsr_account *account) {
    ledger->used_bytes -= (int64_t)(account->count * sizeof(float)) *
                          ((account->residual != NULL) + (account->velocity != NULL));
    free(account->residual);
    free(account->velocity);
    account->residual = account->velocity = NULL;
    account->pace = (struct bpsr_pace){0};
}

/* The other ranks' calls would wait for this one, so a shortage fails the job. */
static bool need_state(struct bpsr_op *op, float **state) {
    struct bpsr_ledger *ledger = &op->job->ledger;
    int64_t bytes = (int64_t)(op->count * sizeof(float)), most = op->job->settings.feedback_bytes;
    if (*state != NULL || bytes == 0)
        return true;
    if (ledger->used_bytes + bytes > most) {
        struct bpsr_fault fault;
        bpsr_fail(&fault, BPSR_ERR_RESOURCE,
                  "error feedback and momentum need more than BPSR_FEEDBACK_MEMORY, which is %.4g "
                  "MiB; use the same names in each step, or raise it",
                  (double)most / BPSR_MIB);
        bpsr_op_fail(op, fault.status, fault.text);
        bpsr_member_report(&op->job->member, BPSR_NO_NODE, &fault);
    } else if ((*state = calloc(op->count, sizeof(float))) == NULL) {
        bpsr_pipeline_fail_for_memory(op);
    } else {
        ledger->used_bytes += bytes;
    }
    return *state != NULL;
}

static bool has_same_tensor(const struct bpsr_op *op) {
    return op->account->count == op->count && op->account->type == op->description.type;
}

static void begin_era(const struct bpsr_op *op) {
    op->account->era = op->anchor.era;
    op->account->count = op->count;
    op->account->type = op->description.type;
    op->account->compressor = op->description.compressor;
    op->account->updates = op->account->updates_of_all = 0;
}

static bool prepare_update(struct bpsr_op *op) {
    const struct bpsr_account *account = op->account;
    struct bpsr_fault fault;
    op->anchor.era = account->era;
    if (account->era != 0 && has_same_tensor(op))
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
    bpsr_op_fail(op, fault.status, fault.text);
    return false;
}

bool bpsr_ledger_prepare(struct bpsr_op *op) {
    struct bpsr_account *account = op->account;
    const struct bpsr_description *description = &op->description;
    if (shares(op) || updates(op))
        return shares(op) || prepare_update(op);
    if (!has_same_tensor(op) ||
        memcmp(&account->compressor, &description->compressor, sizeof account->compressor) != 0) {
        forget(&op->job->ledger, account);
        begin_era(op);
    }
    op->anchor.era = account->era;
    return (!(description->compressor.flags & BPSR_COMPRESSOR_FEEDBACK) ||
            need_state(op, &account->residual)) &&
           (description->momentum == 0 || need_state(op, &account->velocity));
}

static void clear_range(float *state, const struct bpsr_partition *partition) {
    const struct bpsr_description *description = &partition->op->description;
    if (state != NULL)
        memset(state + partition->records.first * description->compressor.record_elements, 0,
               partition->cut.bytes / bpsr_type_size(description->type) * sizeof *state);
}

void bpsr_ledger_note_local_sum(const struct bpsr_partition *partition) {
    struct bpsr_account *account = partition->op->account;
    if (partition->local.is_carrier)
        return;
    account->has_strays |= partition->bypassed;
    if (account->had_strays && !partition->bypassed) {
        clear_range(account->residual, partition);
        clear_range(account->velocity, partition);
    }
}

void bpsr_ledger_leave(struct bpsr_op *op) {
    struct bpsr_account *account = op->account;
    bpsr_list_remove(&op->in_account);
    if (op->status == 0 && shares(op)) {
        begin_era(op);
    } else if (op->status == 0 && updates(op)) {
        account->updates += op->staleness != 0;
        follow_with_barrier(op);
    } else if (op->status == 0) {
        bpsr_pace_follow(&account->pace, op->description.pace);
        account->had_strays = account->has_strays;
        account->has_strays = false;
    }
    if (first_in_line(account) != NULL)
        bpsr_turns_wake(first_in_line(account));
}

void bpsr_ledger_init(struct bpsr_ledger *ledger) {
    bpsr_map_init(&ledger->accounts);
}

static void free_account(struct bpsr_map_node *node) {
    struct bpsr_account *account = (struct bpsr_account *)node;
    free(account->residual);
    free(account->velocity);
    free(account);
}

void bpsr_ledger_destroy(struct bpsr_ledger *ledger) {
    bpsr_map_destroy(&ledger->accounts, free_account);
}
