/* The sentences for a home that failed. Ranks put the operation's name in front. */
#include "server/slot.h"

static void blame(const struct bpsr_slot *slot, uint32_t rank, struct bpsr_fault *fault) {
    const struct bpsr_ranks *ranks = slot->slots->ranks;
    fault->culprit = (struct bpsr_node_id){BPSR_NODE_RANK, rank};
    bpsr_text_append(fault->text, sizeof fault->text, "; the host of rank %u is %s", rank,
                     ranks->host_names[ranks->machine_of[rank]].text);
}

void bpsr_home_list(const struct bpsr_slot *slot, int presence, struct bpsr_rank_set *set) {
    *set = (struct bpsr_rank_set){0};
    BPSR_EACH_PART (part, slot) {
        if (part->presence == presence)
            bpsr_rank_set_add(set, part->rank);
    }
}

static bool is_in_set(const void *set, uint32_t rank) {
    return bpsr_rank_set_has(set, rank);
}

/* False if all descriptions are the same. Either way ours gets the first. */
static bool explain_difference(const struct bpsr_slot *slot, char *ours, struct bpsr_fault *fault) {
    const struct bpsr_part *first = NULL;
    struct bpsr_description expected = {0};
    BPSR_EACH_PART (part, slot) {
        if (part->presence != BPSR_PRESENT)
            continue;
        struct bpsr_description own = slot->home->descriptions[part - slot->parts];
        if (bpsr_description_has_state(&own))
            own = bpsr_description_paced(own, slot->terms.description.pace);
        if (first == NULL) {
            first = part;
            expected = own;
            bpsr_description_format(&own, ours, BPSR_DESCRIPTION_TEXT_BYTES);
        }
        if (bpsr_description_equal(&expected, &own))
            continue;
        char theirs[BPSR_DESCRIPTION_TEXT_BYTES];
        bpsr_description_format(&own, theirs, sizeof theirs);
        bpsr_fail(
            fault, BPSR_ERR_MISMATCH,
            "rank %u submitted %s, but rank %u submitted %s; every rank must make the same call%s",
            first->rank, ours, part->rank, theirs,
            expected.layout != own.layout
                ? " (a layout stands for a tensor's shape, or its order in memory)"
                : "");
        return true;
    }
    return false;
}

void bpsr_home_explain_mismatch(const struct bpsr_slot *slot, struct bpsr_failure *failure) {
    struct bpsr_fault *fault = &failure->fault;
    char ours[BPSR_DESCRIPTION_TEXT_BYTES] = "", joined[256] = "";
    if (slot->terms.refusal[0] != '\0') {
        bpsr_fail(fault, BPSR_ERR_MISMATCH, "rank %u's call was refused: %s", slot->home->refuser,
                  slot->terms.refusal);
        blame(slot, slot->home->refuser, fault);
        return;
    }
    if (explain_difference(slot, ours, fault))
        return;
    struct bpsr_rank_set excused;
    bpsr_home_list(slot, BPSR_EXCUSED, &excused);
    bpsr_text_append_set(joined, sizeof joined, "rank", slot->slots->ranks->size, is_in_set,
                         &excused);
    if (slot->home->excused > 0)
        bpsr_fail(
            fault, BPSR_ERR_MISMATCH,
            "it is %s, but %s called bpsr_join, and only a push-pull can go on without a rank",
            ours, joined);
    else if (slot->home->balance != 0)
        bpsr_fail(fault, BPSR_ERR_MISMATCH,
                  "it is %s whose counts don't pair up; what each rank sends to another must be as "
                  "much as that one expects",
                  ours);
    else
        bpsr_fail(fault, BPSR_ERR_MISMATCH,
                  "the ranks cut it differently; install one version of bpsr everywhere");
}

void bpsr_home_explain_leaver(const struct bpsr_slot *slot, const struct bpsr_part *part,
                              struct bpsr_failure *failure) {
    if (slot->terms.refusal[0] != '\0') {
        bpsr_home_explain_mismatch(slot, failure);
        return;
    }
    bpsr_fail(&failure->fault, BPSR_ERR_LEFT, BPSR_LEAVER_FORMAT, part->rank,
              part->presence == BPSR_PRESENT ? "finishing" : "making");
    blame(slot, part->rank, &failure->fault);
}

void bpsr_home_explain_absence(const struct bpsr_slot *slot, struct bpsr_failure *failure) {
    char absent[256] = "";
    uint32_t size = slot->slots->ranks->size, first = 0;
    bpsr_home_list(slot, BPSR_ABSENT, &failure->late);
    bpsr_text_append_set(absent, sizeof absent, "rank", size, is_in_set, &failure->late);
    bpsr_fail(&failure->fault, BPSR_ERR_TIMEOUT,
              "no matching call from %s in %.1f s; check that every rank makes it, with the same "
              "name, and that none has skipped a step; or raise the call's timeout (by default "
              "BPSR_OP_TIMEOUT)",
              absent, bpsr_seconds(slot->slots->core->now_ns - slot->home->opened_ns));
    while (first + 1 < size && !bpsr_rank_set_has(&failure->late, first))
        first++;
    blame(slot, first, &failure->fault);
}
