#include "net/wire.h"

#include <inttypes.h>
#include <stdio.h>

static const char *or_unknown(const char *name) {
    return name != NULL ? name : "unknown";
}

void bpsr_description_format(const struct bpsr_description *description, char *out,
                             size_t capacity) {
    const char *type = or_unknown(bpsr_type_name(description->type));
    switch (description->collective) {
    case BPSR_COLLECTIVE_PUSH_PULL:
        snprintf(out, capacity, "a push-pull (%s) of %" PRIu64 " %s",
                 or_unknown(bpsr_rule_name(description->rule)), description->count, type);
        break;
    case BPSR_COLLECTIVE_BROADCAST:
        snprintf(out, capacity, "a broadcast from rank %" PRId32 " of %" PRIu64 " %s",
                 description->root, description->count, type);
        break;
    case BPSR_COLLECTIVE_BARRIER:
        snprintf(out, capacity, "a barrier");
        break;
    default:
        snprintf(out, capacity, "a refused call");
    }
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
    BPSR_CODE_TEXT(codec, open->refusal);
}

void bpsr_code_fault(struct bpsr_codec *codec, struct bpsr_fault *fault) {
    BPSR_CODE(codec, fault->status);
    BPSR_CODE_TEXT(codec, fault->text);
    /* Whatever a peer sends, a failure must never read as success, or as "not yet". */
    if (!codec->writing &&
        (fault->status >= BPSR_PENDING || bpsr_status_name(fault->status) == NULL))
        fault->status = BPSR_ERR_PROTOCOL;
}
