#include "net/wire.h"

#include <inttypes.h>
#include <stdio.h>

#include "base/util.h"

static const char *or_unknown(const char *name) {
    return name != NULL ? name : "unknown";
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
}

void bpsr_code_open(struct bpsr_codec *codec, struct bpsr_open *open) {
    BPSR_CODE(codec, open->description);
    BPSR_CODE(codec, open->bytes);
    BPSR_CODE(codec, open->piece_bytes);
    BPSR_CODE(codec, open->priority);
    BPSR_CODE(codec, open->timeout_ms);
    BPSR_CODE(codec, open->flags);
    BPSR_CODE(codec, open->circle);
    BPSR_CODE(codec, open->balance);
    BPSR_CODE_TEXT(codec, open->refusal);
    BPSR_CODE(codec, open->member_count);
    bpsr_code_view(codec, &open->members, open->member_count * sizeof(uint16_t));
}

void bpsr_code_fault(struct bpsr_codec *codec, struct bpsr_fault *fault) {
    BPSR_CODE(codec, fault->status);
    BPSR_CODE_TEXT(codec, fault->text);
    /* Whatever a peer sends, a failure must never read as success, or as "not yet". */
    if (!codec->writing &&
        (fault->status >= BPSR_PENDING || bpsr_status_name(fault->status) == NULL))
        fault->status = BPSR_ERR_PROTOCOL;
}
