#include "net/wire.h"

#include <float.h>
#include <inttypes.h>
#include <stdio.h>

#include "base/c_locale.h"
#include "base/util.h"

static const char *or_unknown(const char *name) {
    return name != NULL ? name : "unknown";
}

/* With as many digits as tell it from every other float, and no more. */
static void append_factor(char *out, size_t capacity, const char *name, float value) {
    if (value == 0)
        return;
    char digits[32];
    for (int precision = FLT_DIG; precision <= FLT_DECIMAL_DIG; precision++) {
        bpsr_text_format(digits, sizeof digits, "%.*g", precision, value);
        if (strtof_l(digits, NULL, bpsr_c_locale()) == value)
            break;
    }
    bpsr_text_append(out, capacity, ", %s %s", name, digits);
}

static void append_compression(const struct bpsr_description *description, char *out,
                               size_t capacity) {
    char compressor[128] = "an unknown method";
    if (bpsr_compressor_is_valid(&description->compressor))
        bpsr_compressor_format(&description->compressor, compressor, sizeof compressor);
    bpsr_text_append(out, capacity, " compressed by %s", compressor);
    append_factor(out, capacity, "momentum", description->momentum);
    append_factor(out, capacity, "learning rate", description->pace.learning_rate);
    append_factor(out, capacity, "loss scale", description->pace.loss_scale);
}

void bpsr_description_format(const struct bpsr_description *description, char *out,
                             size_t capacity) {
    static const struct wording {
        const char *noun, *root, *count;
    } wordings[] = {
        [BPSR_COLLECTIVE_REFUSED] = {"a refused call", NULL, NULL},
        [BPSR_COLLECTIVE_PUSH_PULL] = {"a push-pull", NULL, ""},
        [BPSR_COLLECTIVE_BROADCAST] = {"a broadcast", "from", ""},
        [BPSR_COLLECTIVE_BARRIER] = {"a barrier", NULL, NULL},
        [BPSR_COLLECTIVE_REDUCE] = {"a reduce", "to", ""},
        [BPSR_COLLECTIVE_ALL_GATHER] = {"an all-gather", NULL, " in all"},
        [BPSR_COLLECTIVE_REDUCE_SCATTER] = {"a reduce-scatter", NULL, " in all"},
        [BPSR_COLLECTIVE_GATHER] = {"a gather", "to", NULL},
        [BPSR_COLLECTIVE_SCATTER] = {"a scatter", "from", NULL},
        [BPSR_COLLECTIVE_ALL_TO_ALL] = {"an all-to-all", NULL, NULL},
        [BPSR_COLLECTIVE_MESSAGE] = {"a message", NULL, ""},
        [BPSR_COLLECTIVE_JOIN] = {"a join", NULL, NULL},
        [BPSR_COLLECTIVE_SHARE_WEIGHTS] = {"a sharing of weights", NULL, ""},
        [BPSR_COLLECTIVE_UPDATE_WEIGHTS] = {"an update of weights", NULL, ""},
        [BPSR_COLLECTIVE_GET_STATE] = {"a reading of compression's state", NULL, NULL},
        [BPSR_COLLECTIVE_SET_STATE] = {"a restoring of compression's state", NULL, NULL},
        [BPSR_COLLECTIVE_FREE_STATE] = {"a freeing of compression's state", NULL, NULL},
    };
    const struct wording *wording =
        &wordings[description->collective < BPSR_COUNT(wordings) ? description->collective : 0];
    const char *type = or_unknown(bpsr_type_name(description->type));
    bpsr_text_copy(out, capacity, wording->noun);
    if (description->rule != 0)
        bpsr_text_append(out, capacity, " (%s)", or_unknown(bpsr_rule_name(description->rule)));
    if (wording->root != NULL)
        bpsr_text_append(out, capacity, " %s rank %" PRId32, wording->root, description->root);
    if (wording->count != NULL)
        bpsr_text_append(out, capacity, " of %" PRIu64 " %s%s", description->count, type,
                         wording->count);
    else if (description->type != 0)
        bpsr_text_append(out, capacity, " of %s", type);
    if (description->memory == BPSR_MEMORY_CUDA)
        bpsr_text_append(out, capacity, " on a GPU");
    if (description->blocks != 0)
        bpsr_text_append(out, capacity, " with uneven counts (hash %04x)",
                         (uint16_t)description->blocks);
    if (description->layout != 0)
        bpsr_text_append(out, capacity, " with layout %" PRIu64, description->layout);
    if (description->compressor.method != BPSR_METHOD_NONE)
        append_compression(description, out, capacity);
}

static void code_description(struct bpsr_codec *codec, struct bpsr_description *description) {
    size_t plain_bytes = offsetof(struct bpsr_description, compressor);
    if (!codec->writing)
        memset(description, 0, sizeof *description);
    bpsr_code_bytes(codec, description, plain_bytes + 1);
    if (description->compressor.method != BPSR_METHOD_NONE)
        bpsr_code_bytes(codec, (uint8_t *)description + plain_bytes + 1,
                        sizeof *description - plain_bytes - 1);
}

static void code_home(struct bpsr_codec *codec, struct bpsr_open *open) {
    uint8_t lists_members = open->members != NULL;
    BPSR_CODE(codec, open->timeout_ms);
    BPSR_CODE(codec, open->waited_ms);
    BPSR_CODE(codec, open->balance);
    BPSR_CODE_TEXT(codec, open->refusal);
    BPSR_CODE(codec, lists_members);
    if (lists_members)
        bpsr_code_view(codec, &open->members, open->part_count * sizeof(uint16_t));
}

void bpsr_code_open(struct bpsr_codec *codec, struct bpsr_open *open) {
    code_description(codec, &open->description);
    BPSR_CODE(codec, open->bytes);
    BPSR_CODE(codec, open->piece_bytes);
    BPSR_CODE(codec, open->first_piece);
    BPSR_CODE(codec, open->priority);
    BPSR_CODE(codec, open->flags);
    BPSR_CODE(codec, open->part_count);
    BPSR_CODE(codec, open->summands);
    BPSR_CODE(codec, open->excused);
    BPSR_CODE(codec, open->machine);
    BPSR_CODE(codec, open->circle);
    if (open->flags & BPSR_OPEN_HOME)
        code_home(codec, open);
    if (open->flags & BPSR_OPEN_ANCHORED)
        BPSR_CODE(codec, open->anchor);
    if (open->flags & (BPSR_OPEN_ANCHORED | BPSR_OPEN_AGREES))
        BPSR_CODE(codec, open->draw);
}

void bpsr_code_fault(struct bpsr_codec *codec, struct bpsr_fault *fault) {
    _Static_assert(sizeof fault->cause == sizeof(uint32_t), "a cause is a u32");
    BPSR_CODE(codec, fault->status);
    BPSR_CODE(codec, fault->cause);
    BPSR_CODE(codec, fault->culprit);
    BPSR_CODE(codec, fault->reporter);
    BPSR_CODE(codec, fault->guess_offset);
    BPSR_CODE_TEXT(codec, fault->text);
    codec->bad |=
        (uint32_t)fault->cause >= BPSR_CAUSE_COUNT || fault->culprit.kind > BPSR_NODE_SCHEDULER ||
        fault->reporter.kind > BPSR_NODE_SCHEDULER || fault->guess_offset > strlen(fault->text);
    /* Whatever a peer sends, a failure must never read as success, or as "not yet". */
    if (!codec->writing &&
        (fault->status >= BPSR_PENDING || bpsr_status_name(fault->status) == NULL))
        fault->status = BPSR_ERR_PROTOCOL;
}

void bpsr_code_failure(struct bpsr_codec *codec, struct bpsr_failure *failure) {
    bpsr_code_fault(codec, &failure->fault);
    if (failure->fault.status == BPSR_ERR_TIMEOUT)
        BPSR_CODE(codec, failure->late);
}

void bpsr_code_group_fault(struct bpsr_codec *codec, struct bpsr_group_fault *fault) {
    BPSR_CODE(codec, fault->group);
    BPSR_CODE(codec, fault->members);
    bpsr_code_failure(codec, &fault->failure);
}
