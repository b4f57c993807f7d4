/* The one slot of each operation that knows its ranks. It alone compares their calls, keeps the
 * time, and minds those that have left or joined. */
#include "server/slot.h"

#include <stdlib.h>

#define WARNING_PERIOD_NS (60 * BPSR_SECOND)
#define LAST_CALL_NS (30 * BPSR_SECOND)

/* A rank in bpsr_join. */
struct joiner {
    struct bpsr_list node;
    uint64_t circle;
    uint16_t rank, part;
};

static struct bpsr_slot *slot_at(struct bpsr_list *node) {
    return BPSR_CONTAINER(node, struct bpsr_slot, all);
}

static struct joiner *joiner_at(struct bpsr_list *node) {
    return BPSR_CONTAINER(node, struct joiner, node);
}

/* ---- Waiting ---- */

static void patience_ran_out(struct bpsr_timer *timer);

static void be_patient(struct bpsr_home *home) {
    struct bpsr_core *core = home->slot->slots->core;
    int64_t warning_ns = WARNING_PERIOD_NS - (core->now_ns - home->opened_ns) % WARNING_PERIOD_NS;
    bpsr_timer_start(core, &home->patience,
                     bpsr_clamp(home->deadline_ns - core->now_ns, 0, warning_ns), patience_ran_out);
}

static void patience_ran_out(struct bpsr_timer *timer) {
    struct bpsr_home *home = BPSR_CONTAINER(timer, struct bpsr_home, patience);
    struct bpsr_failure failure;
    bpsr_home_explain_absence(home->slot, &failure);
    if (home->slot->slots->core->now_ns >= home->deadline_ns) {
        if (home->is_deserted)
            bpsr_home_explain_mismatch(home->slot, &failure);
        bpsr_slot_fail(home->slot, &failure);
        return;
    }
    uint8_t body[sizeof failure.fault + 8];
    struct bpsr_codec codec = bpsr_writer(body, sizeof body);
    bpsr_code_fault(&codec, &failure.fault);
    bpsr_slot_tell_present(
        home->slot, (struct bpsr_frame){.kind = BPSR_FRAME_LATE, .length = (uint32_t)codec.used},
        body);
    be_patient(home);
}

/* True if the home needs a rank that has left, and so is gone. One that has found that rank's call
 * wrong is kept for those still to come: that is probably why it left, and explains more. But not
 * for long, since the leaver may have failed a join that would have excused them. */
static bool fail_without_leavers(struct bpsr_slot *slot) {
    struct bpsr_slots *slots = slot->slots;
    uint32_t leavers = 0;
    BPSR_EACH_PART (part, slot) {
        if (!bpsr_rank_set_has(&slots->leavers, part->rank))
            continue;
        if (slot->state == BPSR_SLOT_SPOILED && part->presence == BPSR_PRESENT) {
            leavers++;
            continue;
        }
        struct bpsr_failure failure;
        bpsr_home_explain_leaver(slot, part, &failure);
        slots->core->counters.slots_abandoned++;
        bpsr_slot_fail(slot, &failure);
        return true;
    }
    if (leavers > 0 && leavers < slot->present) {
        slot->home->is_deserted = true;
        slot->home->deadline_ns =
            bpsr_min(slot->home->deadline_ns, slots->core->now_ns + LAST_CALL_NS);
        be_patient(slot->home);
    }
    return false;
}

/* ---- Deciding ---- */

static void agree(struct bpsr_slot *slot) {
    const struct bpsr_open *terms = &slot->terms;
    struct {
        struct bpsr_agreement agreement;
        struct bpsr_rank_set excused;
    } body = {.agreement = {terms->draw, terms->description.pace,
                            (terms->flags & BPSR_OPEN_ONE_CARRIER) != 0, slot->home->last_opener,
                            slot->home->excused}};
    bpsr_home_list(slot, BPSR_EXCUSED, &body.excused);
    uint32_t length = slot->home->excused > 0 ? sizeof body : sizeof body.agreement;
    bpsr_slot_conclude(slot, (struct bpsr_frame){.kind = BPSR_FRAME_AGREED, .length = length},
                       &body);
}

static void decide(struct bpsr_slot *slot) {
    const struct bpsr_open *terms = &slot->terms;
    enum bpsr_collective collective = terms->description.collective;
    bpsr_timer_stop(slot->slots->core, &slot->home->patience);
    if (slot->state == BPSR_SLOT_ABANDONED)
        return;
    if (slot->state == BPSR_SLOT_SPOILED || slot->home->balance != 0 ||
        (slot->home->excused > 0 && collective != BPSR_COLLECTIVE_PUSH_PULL)) {
        struct bpsr_failure failure;
        bpsr_home_explain_mismatch(slot, &failure);
        bpsr_slot_fail(slot, &failure);
    } else if (slot->home->excused > 0 || (terms->flags & BPSR_OPEN_AGREES) ||
               collective == BPSR_COLLECTIVE_JOIN) {
        agree(slot);
    } else {
        bpsr_slot_run(slot);
    }
}

bool bpsr_home_begin(struct bpsr_slot *slot, const struct bpsr_open *open) {
    const struct bpsr_ranks *ranks = slot->slots->ranks;
    const uint8_t *members = open->members != NULL ? open->members : (void *)ranks->summing_order;
    *slot->home = (struct bpsr_home){
        .slot = slot, .opened_ns = slot->slots->core->now_ns, .deadline_ns = BPSR_NEVER};
    slot->terms.refusal[0] = '\0';
    BPSR_EACH_PART (part, slot) {
        memcpy(&part->rank, members + (part - slot->parts) * sizeof part->rank, sizeof part->rank);
        if (part->rank >= ranks->size)
            return false;
    }
    return open->excused == 0;
}

/* A rank that has restored its state, or has made more calls, leads the others' draws. Gives the
 * rank's description, with what it left open filled in. */
static struct bpsr_description settle(struct bpsr_open *terms, const struct bpsr_open *open) {
    if (!(open->flags & BPSR_OPEN_AGREES))
        return open->description;
    if (open->draw.call > terms->draw.call ||
        (open->draw.call == terms->draw.call && open->draw.name > terms->draw.name))
        terms->draw = open->draw;
    terms->flags |= open->flags & BPSR_OPEN_ONE_CARRIER;
    terms->description = bpsr_description_paced(terms->description, open->description.pace);
    return bpsr_description_paced(open->description, terms->description.pace);
}

static void compare(struct bpsr_slot *slot, uint16_t rank, const struct bpsr_open *open) {
    struct bpsr_open *terms = &slot->terms;
    struct bpsr_description description = settle(terms, open);
    bool refused = open->description.collective == BPSR_COLLECTIVE_REFUSED;
    if (refused && terms->refusal[0] == '\0') {
        bpsr_text_copy(terms->refusal, sizeof terms->refusal, open->refusal);
        slot->home->refuser = rank;
    }
    if (slot->state == BPSR_SLOT_FILLING &&
        (refused || !bpsr_description_equal(&description, &terms->description))) {
        slot->state = BPSR_SLOT_SPOILED;
        bpsr_slot_stop(slot);
    }
}

/* Ranks open a join's home in any order. One that had finished more calls without the excused was
 * surely later, and only among equals do the times decide. */
static void note_joiner(struct bpsr_home *home, uint16_t rank, uint64_t lead, int64_t called_ns) {
    if (home->slot->present > 1 &&
        (lead != home->last_lead ? lead < home->last_lead : called_ns < home->last_called_ns))
        return;
    home->last_opener = rank;
    home->last_lead = lead;
    home->last_called_ns = called_ns;
}

/* Homes that wait for a rank at the same time count that time once. A message is in no hurry. */
static void count_wait(const struct bpsr_slot *slot, uint16_t last_rank) {
    struct bpsr_slots *slots = slot->slots;
    enum bpsr_collective collective = slot->terms.description.collective;
    if (slot->present == 1 || collective == BPSR_COLLECTIVE_MESSAGE ||
        collective == BPSR_COLLECTIVE_JOIN)
        return;
    int64_t now_ns = slots->core->now_ns, *until_ns = &slots->awaited_until_ns[last_rank];
    slots->awaited_ns[last_rank] += now_ns - bpsr_max(slot->home->entered_ns, *until_ns);
    *until_ns = now_ns;
}

void bpsr_home_enter(struct bpsr_slot *slot, uint32_t part, const struct bpsr_open *open) {
    struct bpsr_home *home = slot->home;
    int64_t called_ns = slot->slots->core->now_ns - open->waited_ms * BPSR_MILLISECOND;
    if (slot->absent == 0)
        count_wait(slot, slot->parts[part].rank);
    home->entered_ns = slot->slots->core->now_ns;
    home->descriptions[part] = open->description;
    if (open->description.collective == BPSR_COLLECTIVE_JOIN)
        note_joiner(home, slot->parts[part].rank, open->balance, called_ns);
    else
        home->balance += open->balance;
    home->opened_ns = bpsr_min(home->opened_ns, called_ns);
    if (open->timeout_ms != 0)
        home->deadline_ns =
            bpsr_min(home->deadline_ns, called_ns + open->timeout_ms * BPSR_MILLISECOND);
    compare(slot, slot->parts[part].rank, open);
    if (slot->slots->leaver_count > 0 && fail_without_leavers(slot))
        return;
    if (slot->absent == 0)
        decide(slot);
    else if (slot->state != BPSR_SLOT_ABANDONED)
        be_patient(home);
}

/* ---- Joins ---- */

/* Only the rank knows whether it made the call before it joined. If not, it excuses itself. */
static void want(const struct bpsr_slot *slot, const struct joiner *joiner) {
    if (slot->terms.circle == joiner->circle)
        bpsr_slot_tell(slot, &(struct bpsr_part){.rank = joiner->rank},
                       (struct bpsr_frame){.kind = BPSR_FRAME_WANTED,
                                           .value = (uint32_t)joiner->circle,
                                           .part = joiner->part},
                       NULL);
}

void bpsr_joiners_tell(const struct bpsr_slot *slot) {
    BPSR_LIST_EACH (node, &slot->slots->joiners) {
        want(slot, joiner_at(node));
    }
}

static struct bpsr_part *absent_part(struct bpsr_slot *slot, const struct bpsr_frame *frame) {
    if (slot == NULL || slot->home == NULL || frame->part >= slot->terms.part_count)
        return NULL;
    struct bpsr_part *part = &slot->parts[frame->part];
    return part->rank == frame->rank && part->presence == BPSR_ABSENT ? part : NULL;
}

static bool add_joiner(struct bpsr_slots *slots, const struct bpsr_frame *frame) {
    struct joiner *joiner = malloc(sizeof *joiner);
    if (joiner == NULL)
        return false;
    *joiner = (struct joiner){.circle = frame->slot.low, .rank = frame->rank, .part = frame->part};
    bpsr_list_append(&slots->joiners, &joiner->node);
    slots->used_bytes += sizeof *joiner;
    BPSR_LIST_EACH (node, &slots->all) {
        if (absent_part(slot_at(node), frame) != NULL)
            want(slot_at(node), joiner);
    }
    return true;
}

static void remove_joiner(struct bpsr_slots *slots, struct joiner *joiner) {
    slots->used_bytes -= sizeof *joiner;
    bpsr_list_remove(&joiner->node);
    free(joiner);
}

static void end_join(struct bpsr_slots *slots, const struct bpsr_frame *frame) {
    BPSR_LIST_EACH (node, &slots->joiners) {
        if (joiner_at(node)->circle == frame->slot.low && joiner_at(node)->rank == frame->rank) {
            remove_joiner(slots, joiner_at(node));
            return;
        }
    }
}

void bpsr_joiners_free(struct bpsr_slots *slots) {
    BPSR_LIST_EACH (node, &slots->joiners) {
        remove_joiner(slots, joiner_at(node));
    }
}

static void excuse(struct bpsr_slots *slots, const struct bpsr_frame *frame) {
    struct bpsr_slot *slot = bpsr_slots_find(slots, frame->slot);
    struct bpsr_part *part = absent_part(slot, frame);
    if (part == NULL)
        return;
    part->presence = BPSR_EXCUSED;
    slot->home->excused++;
    if (--slot->absent == 0)
        decide(slot);
}

/* ---- Leavers ---- */

void bpsr_slots_note_leaver(struct bpsr_slots *slots, uint16_t rank) {
    if (bpsr_rank_set_has(&slots->leavers, rank))
        return;
    bpsr_rank_set_add(&slots->leavers, rank);
    slots->leaver_count++;
    BPSR_LIST_EACH (node, &slots->all) {
        if (slot_at(node)->home != NULL)
            fail_without_leavers(slot_at(node));
    }
}

bool bpsr_homes_act_on(struct bpsr_slots *slots, const struct bpsr_frame *frame) {
    if (frame->kind == BPSR_FRAME_JOINED)
        return add_joiner(slots, frame);
    if (frame->kind == BPSR_FRAME_JOIN_ENDED)
        end_join(slots, frame);
    else if (frame->kind == BPSR_FRAME_EXCUSE)
        excuse(slots, frame);
    else
        bpsr_slots_note_leaver(slots, frame->rank);
    return true;
}
