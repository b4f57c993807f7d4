#include "worker/call/state.h"

#include "worker/call/calls.h"
#include "worker/call/saved.h"

typedef bool take_fn(struct bpsr_op *op, const struct bpsr_transfer *transfer);

static bool has_feedback(const struct bpsr_account *account) {
    return account->compressor.flags & BPSR_COMPRESSOR_FEEDBACK;
}

/* Gives a call on the state the tensor and the identity that its slots need. */
static void aim(struct bpsr_op *op, const struct bpsr_account *account, uint64_t era) {
    op->description.type = account->type;
    op->description.count = account->count;
    op->anchor = (struct bpsr_anchor){.key = account->by_key.id, .era = era};
    bpsr_anchor_fit(&op->anchor, &account->compressor, account->type, account->count);
    op->id = op->address =
        bpsr_id_with_number(bpsr_id_with_number(op->anchor.key, op->context->roster.node),
                            ++op->calls->ledger.calls_on_state);
}

/* ---- Beginning and ending ---- */

/* It spares the residuals of later eras, which other ranks may be restoring. */
static void free_at_servers(struct bpsr_calls *calls, const struct bpsr_account *account) {
    struct bpsr_op *op = bpsr_calls_new_own(calls, NULL);
    if (op == NULL)
        return;
    op->description.collective = BPSR_COLLECTIVE_FREE_STATE;
    aim(op, account, account->newest_era + 1);
    op->anchor.record = account->first_record;
    op->count = account->records;
    bpsr_op_request_turn(op);
}

void bpsr_state_free(struct bpsr_calls *calls, struct bpsr_account *account) {
    if (account->era != 0 && account->records > 0)
        free_at_servers(calls, account);
    calls->ledger.used_bytes -= (int64_t)(account->count * sizeof(float)) *
                                ((account->residual != NULL) + (account->velocity != NULL));
    free(account->residual);
    free(account->velocity);
    account->residual = account->velocity = NULL;
    account->pace = (struct bpsr_pace){0};
    account->era = account->draw_shift = 0;
}

/* Shares are turned by it, or every tensor of one record would be the same rank's. */
static void set_draw_name(const struct bpsr_op *op, uint64_t name) {
    struct bpsr_account *account = op->account;
    uint64_t records =
        has_feedback(account) ? (account->count - 1) / account->compressor.record_elements + 1 : 0;
    uint64_t size = bpsr_op_size(op), place = (bpsr_op_rank(op) + name % size) % size;
    account->draw_name = name;
    account->first_record = records * place / size;
    account->records = records * (place + 1) / size - account->first_record;
}

static void begin_era(const struct bpsr_op *op, bpsr_type type, uint64_t count,
                      const struct bpsr_compressor *compressor) {
    struct bpsr_account *account = op->account;
    bpsr_state_free(op->calls, account);
    account->era = account->newest_era = op->anchor.era;
    account->type = (uint8_t)type;
    account->count = count;
    account->compressor = *compressor;
    account->has_one_carrier = op->description.momentum != 0;
    set_draw_name(op, op->name_id.low);
}

/* The other ranks' calls would wait for this one, so a shortage fails the job. */
static bool need_floats(struct bpsr_op *op, float **floats) {
    struct bpsr_ledger *ledger = &op->calls->ledger;
    uint64_t count = op->account->count;
    int64_t bytes = (int64_t)(count * sizeof(float)), most = op->context->settings.feedback_bytes;
    if (*floats != NULL || bytes == 0)
        return true;
    if (ledger->used_bytes + bytes > most) {
        struct bpsr_fault fault;
        bpsr_fail(&fault, BPSR_ERR_RESOURCE,
                  "error feedback and momentum need more than BPSR_FEEDBACK_MEMORY, which is %.4g "
                  "MiB; use the same names in each step, free the state of those that are done "
                  "with, or raise it",
                  (double)most / BPSR_MIB);
        bpsr_op_fail(op, &fault);
        bpsr_member_report(op->context->member, BPSR_NO_NODE, &fault);
    } else if ((*floats = calloc(count, sizeof(float))) == NULL) {
        bpsr_op_fail_for_memory(op);
    } else {
        ledger->used_bytes += bytes;
    }
    return *floats != NULL;
}

static bool need_memory(struct bpsr_op *op, bool has_velocity) {
    struct bpsr_account *account = op->account;
    return (!has_feedback(account) || need_floats(op, &account->residual)) &&
           (!has_velocity || need_floats(op, &account->velocity));
}

/* ---- Push-pulls ---- */

static bool prepare_push_pull(struct bpsr_op *op) {
    struct bpsr_account *account = op->account;
    const struct bpsr_description *description = &op->description;
    if (account->era == 0 || account->count != op->count || account->type != description->type ||
        memcmp(&account->compressor, &description->compressor, sizeof account->compressor) != 0)
        begin_era(op, description->type, op->count, &description->compressor);
    account->newest_era = op->anchor.era;
    op->anchor.era = account->era;
    op->draw = (struct bpsr_draw){account->draw_name, op->call + account->draw_shift};
    op->has_one_carrier = account->has_one_carrier;
    return need_memory(op, description->momentum != 0);
}

void bpsr_state_agree(struct bpsr_op *op, const struct bpsr_agreement *agreement) {
    struct bpsr_account *account = op->account;
    op->has_one_carrier = agreement->has_one_carrier != 0;
    account->had_strays |= agreement->draw.name != account->draw_name ||
                           op->has_one_carrier != account->has_one_carrier;
    account->has_one_carrier = op->has_one_carrier;
    account->has_strays |= !bpsr_op_locale(op)->merges;
    set_draw_name(op, agreement->draw.name);
    account->draw_shift = agreement->draw.call - op->call;
    op->draw = agreement->draw;
    op->description.pace = agreement->pace;
}

static void clear_range(float *floats, const struct bpsr_partition *partition) {
    const struct bpsr_description *description = &partition->op->description;
    if (floats != NULL)
        memset(floats + partition->records.first * description->compressor.record_elements, 0,
               partition->bytes / bpsr_type_size(description->type) * sizeof *floats);
}

void bpsr_state_note_carried(const struct bpsr_partition *partition) {
    const struct bpsr_account *account = partition->op->account;
    if (account->had_strays) {
        clear_range(account->residual, partition);
        clear_range(account->velocity, partition);
    }
}

/* ---- Reading and restoring ---- */

static struct bpsr_saved header_of(const uint8_t *bytes) {
    struct bpsr_saved saved;
    memcpy(&saved, bytes, sizeof saved);
    return saved;
}

static bool prepare_reading(struct bpsr_op *op) {
    const struct bpsr_account *account = op->account;
    if (account->era == 0)
        return true;
    /* A server keeps all that randomk sends it, so its residuals are zeros. */
    bool has_records = account->compressor.method != BPSR_METHOD_RANDOMK;
    const struct bpsr_saved saved = {BPSR_SAVED_INIT,
                                     .rank = (int32_t)bpsr_op_rank(op),
                                     .type = account->type,
                                     .has_velocity = account->velocity != NULL,
                                     .has_one_carrier = account->has_one_carrier,
                                     .count = account->count,
                                     .compressor = account->compressor,
                                     .pace = account->pace,
                                     .draw = {account->draw_name, op->call + account->draw_shift},
                                     .first_record = account->first_record,
                                     .records = has_records ? account->records : 0};
    if ((op->out = calloc(1, bpsr_saved_lay_out(&saved).end)) == NULL) {
        bpsr_op_fail(op, &bpsr_no_memory);
        return false;
    }
    memcpy(op->out, &saved, sizeof saved);
    aim(op, account, account->era);
    return true;
}

static bool prepare_restoring(struct bpsr_op *op) {
    struct bpsr_account *account = op->account;
    const struct bpsr_saved saved = header_of(op->in);
    begin_era(op, saved.type, saved.count, &saved.compressor);
    account->pace = saved.pace;
    account->has_one_carrier = saved.has_one_carrier != 0;
    set_draw_name(op, saved.draw.name);
    account->draw_shift = saved.draw.call - op->call;
    account->had_strays = true;
    aim(op, account, account->era);
    return need_memory(op, saved.has_velocity);
}

static bool take_floats(struct bpsr_op *op, take_fn *take, float *floats, uint64_t offset) {
    struct bpsr_transfer copy = {.route = BPSR_ROUTE_COPY,
                                 .in = op->in != NULL ? op->in + offset : (uint8_t *)floats,
                                 .out = op->in != NULL ? (uint8_t *)floats : op->out + offset,
                                 .bytes = op->account->count * sizeof(float)};
    return floats == NULL || take(op, &copy);
}

/* A reading pushes what it is about to overwrite, so that credit paces it like any other call. */
static bool take_records(struct bpsr_op *op, take_fn *take, uint64_t first, uint64_t count,
                         uint64_t offset) {
    uint32_t stride = bpsr_residual_bytes(&op->anchor, bpsr_type_size(op->description.type));
    uint8_t *out = op->out != NULL ? op->out + offset : NULL;
    return take(op, &(struct bpsr_transfer){.route = BPSR_ROUTE_RESIDUALS,
                                            .id = op->id,
                                            .partner = op->context->roster.node,
                                            .in = op->in != NULL ? op->in + offset : out,
                                            .out = out,
                                            .bytes = count * stride,
                                            .offset = first * stride});
}

bool bpsr_state_each_transfer(struct bpsr_op *op, take_fn *take) {
    const struct bpsr_account *account = op->account;
    if (account == NULL)
        return take_records(op, take, op->anchor.record, op->count, 0);
    if (op->in == NULL && op->out == NULL)
        return true;
    const struct bpsr_saved saved = header_of(op->in != NULL ? op->in : op->out);
    const struct bpsr_saved_layout layout = bpsr_saved_lay_out(&saved);
    if (!take_floats(op, take, account->velocity, layout.velocity))
        return false;
    /* Another rank's velocity is an estimate of this one's, but its residual would count twice. */
    return saved.rank != (int32_t)bpsr_op_rank(op) ||
           (take_floats(op, take, account->residual, layout.residual) &&
            take_records(op, take, saved.first_record, saved.records, layout.records));
}

/* ---- Any of them ---- */

bool bpsr_state_prepare(struct bpsr_op *op) {
    switch (op->description.collective) {
    case BPSR_COLLECTIVE_GET_STATE:
        return prepare_reading(op);
    case BPSR_COLLECTIVE_SET_STATE:
        return prepare_restoring(op);
    case BPSR_COLLECTIVE_FREE_STATE:
        bpsr_state_free(op->calls, op->account);
        return true;
    default:
        return prepare_push_pull(op);
    }
}

void bpsr_state_leave(struct bpsr_op *op) {
    struct bpsr_account *account = op->account;
    bool reads = op->description.collective == BPSR_COLLECTIVE_GET_STATE;
    if (reads && op->status != 0) {
        free(op->out);
    } else if (reads && op->out != NULL) {
        const struct bpsr_saved saved = header_of(op->out);
        *op->saved = op->out;
        *op->saved_bytes = bpsr_saved_lay_out(&saved).end;
    } else if (op->status == 0 && op->description.collective == BPSR_COLLECTIVE_PUSH_PULL) {
        bpsr_pace_follow(&account->pace, op->description.pace);
        account->had_strays = account->has_strays;
        account->has_strays = false;
    }
}
