/* The sentences for a slot that failed. Workers put the operation's name in front. */
#include "server/slot.h"

#include "server/slots.h"

static void append_host(const struct bpsr_slot *slot, uint32_t rank, struct bpsr_fault *fault) {
    const struct bpsr_ranks *ranks = slot->slots->ranks;
    if (ranks->host_names != NULL)
        bpsr_text_append(fault->text, sizeof fault->text, "; the host of rank %u is %s",
                         ranks->node_of[rank], ranks->host_names[ranks->machine_of[rank]].text);
}

static struct bpsr_node_id node_of(const struct bpsr_slot *slot, uint32_t rank) {
    return (struct bpsr_node_id){BPSR_NODE_RANK, slot->slots->ranks->node_of[rank]};
}

static bool is_excused(const void *context, uint32_t rank) {
    const struct bpsr_slot *slot = context;
    return slot->parts[rank].presence == BPSR_EXCUSED;
}

void bpsr_slot_explain_mismatch(const struct bpsr_slot *slot, struct bpsr_fault *fault) {
    if (slot->terms.refusal[0] != '\0') {
        bpsr_fail(fault, BPSR_ERR_MISMATCH, "rank %u's call was refused: %s", slot->refuser,
                  slot->terms.refusal);
        append_host(slot, slot->refuser, fault);
        fault->culprit = node_of(slot, slot->refuser);
        return;
    }
    char ours[BPSR_DESCRIPTION_TEXT_BYTES] = "", theirs[BPSR_DESCRIPTION_TEXT_BYTES];
    uint32_t first = 0;
    struct bpsr_description expected = {0};
    for (uint32_t rank = 0; rank < slot->size; rank++) {
        const struct bpsr_part *part = &slot->parts[rank];
        if (part->presence != BPSR_PRESENT && part->presence != BPSR_WITHDRAWN)
            continue;
        struct bpsr_description own = part->description;
        if (bpsr_description_has_state(&own))
            own = bpsr_description_paced(own, slot->terms.description.pace);
        if (ours[0] == '\0') {
            first = rank;
            expected = own;
            bpsr_description_format(&own, ours, sizeof ours);
        }
        if (bpsr_description_equal(&expected, &own))
            continue;
        bpsr_description_format(&own, theirs, sizeof theirs);
        bpsr_fail(
            fault, BPSR_ERR_MISMATCH,
            "rank %u submitted %s, but rank %u submitted %s; every rank must make the same call",
            first, ours, rank, theirs);
        if (expected.layout != own.layout)
            bpsr_text_append(fault->text, sizeof fault->text,
                             " (a layout stands for a tensor's shape, or its order in memory)");
        return;
    }
    char joined[256] = "";
    bpsr_text_append_set(joined, sizeof joined, "rank", slot->size, is_excused, slot);
    if (slot->excused > 0)
        bpsr_fail(
            fault, BPSR_ERR_MISMATCH,
            "it is %s, but %s called bpsr_join, and only a push-pull can go on without a rank",
            ours, joined);
    else if (slot->balance != 0)
        bpsr_fail(fault, BPSR_ERR_MISMATCH,
                  "it is %s whose counts don't pair up; what each rank sends to another must be as "
                  "much as that one expects",
                  ours);
    else
        bpsr_fail(fault, BPSR_ERR_MISMATCH,
                  "the ranks cut it differently; install one version of bpsr everywhere");
}

void bpsr_slot_explain_leaver(const struct bpsr_slot *slot, uint32_t rank,
                              struct bpsr_fault *fault) {
    if (slot->terms.refusal[0] != '\0') {
        bpsr_slot_explain_mismatch(slot, fault);
        return;
    }
    bpsr_fail(fault, BPSR_ERR_LEFT, BPSR_LEAVER_FORMAT, slot->slots->ranks->node_of[rank],
              slot->parts[rank].presence == BPSR_PRESENT ? "finishing" : "making");
    append_host(slot, rank, fault);
    fault->culprit = node_of(slot, rank);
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
              "name, and that none has skipped a step; or raise the call's timeout (by default "
              "BPSR_OP_TIMEOUT)",
              absent, bpsr_seconds(waited_ns));
    uint32_t first = 0;
    while (first < slot->size && !is_absent(slot, first))
        first++;
    if (first == slot->size)
        return;
    append_host(slot, first, fault);
    fault->culprit = node_of(slot, first);
}
