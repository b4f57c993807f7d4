/* The sentences for a slot that failed. Workers put the operation's name in front. */
#include "server/slot.h"

void bpsr_slot_explain_mismatch(const struct bpsr_slot *slot, struct bpsr_fault *fault) {
    if (slot->terms.refusal[0] != '\0') {
        bpsr_fail(fault, BPSR_ERR_MISMATCH, "rank %u's call was refused: %s", slot->refuser,
                  slot->terms.refusal);
        return;
    }
    const struct bpsr_description *first = &slot->parts[0].description;
    for (uint32_t rank = 1; rank < slot->size; rank++) {
        const struct bpsr_description *other = &slot->parts[rank].description;
        if (memcmp(first, other, sizeof *first) == 0)
            continue;
        char ours[128], theirs[128];
        bpsr_description_format(first, ours, sizeof ours);
        bpsr_description_format(other, theirs, sizeof theirs);
        bpsr_fail(
            fault, BPSR_ERR_MISMATCH,
            "rank 0 submitted %s, but rank %u submitted %s; every rank must make the same call",
            ours, rank, theirs);
        return;
    }
    bpsr_fail(fault, BPSR_ERR_MISMATCH,
              "the ranks cut it differently; install one version of bpsr everywhere");
}

void bpsr_slot_explain_leaver(const struct bpsr_slot *slot, uint32_t rank,
                              struct bpsr_fault *fault) {
    if (slot->terms.refusal[0] != '\0')
        bpsr_slot_explain_mismatch(slot, fault);
    else
        bpsr_fail(fault, BPSR_ERR_LEFT,
                  "rank %u left the job without %s this call; every rank must make the same calls, "
                  "and wait for them, before it shuts down",
                  rank, slot->parts[rank].presence == BPSR_ABSENT ? "making" : "finishing");
}

static bool is_absent(const void *context, uint32_t rank) {
    const struct bpsr_slot *slot = context;
    return slot->parts[rank].presence == BPSR_ABSENT;
}

void bpsr_slot_explain_absence(const struct bpsr_slot *slot, int64_t waited_ns,
                               struct bpsr_fault *fault) {
    char absent[256] = "";
    bpsr_text_append_set(absent, sizeof absent, "rank", slot->size, is_absent, slot);
    bpsr_fail(fault, BPSR_ERR_TIMEOUT,
              "no matching call from %s in %.1f s; check that every rank makes it, with the same "
              "name, or raise BPSR_OP_TIMEOUT",
              absent, bpsr_seconds(waited_ns));
}
