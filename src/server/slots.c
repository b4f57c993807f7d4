#include "server/slots.h"

#include <stdlib.h>

#include "server/slot.h"

#define WARNING_PERIOD_NS (60 * BPSR_SECOND)
#define PROGRESS_PERIOD_NS (50 * BPSR_MILLISECOND)

/* A worker has at most its own window and our reserve unanswered. */
#define MOST_HELD_BYTES (3 * (int64_t)BPSR_MAX_WINDOW_BYTES)

static void tell_present(const struct bpsr_slot *slot, enum bpsr_frame_kind kind,
                         const struct bpsr_codec *body) {
    const struct bpsr_frame frame = {
        .kind = kind, .length = (uint32_t)body->used, .slot = slot->by_id.id};
    for (uint32_t rank = 0; rank < slot->size; rank++) {
        struct bpsr_link *link = slot->slots->clients[rank].link;
        if (slot->parts[rank].presence == BPSR_PRESENT && link != NULL)
            bpsr_link_send(link, &frame, body->bytes);
    }
}

/* The reserve follows the largest window that workers report, and forgets old ones slowly. */
static void note_window(struct bpsr_slots *slots, uint32_t window_bytes) {
    slots->reserve_bytes = bpsr_max(bpsr_min(window_bytes, BPSR_MAX_WINDOW_BYTES),
                                    slots->reserve_bytes - slots->reserve_bytes / 16);
}

/* ---- A slot's end ---- */

void bpsr_slot_unlist(struct bpsr_slot *slot) {
    bpsr_slot_spoil(slot);
    bpsr_timer_stop(slot->slots->core, &slot->patience);
    bpsr_map_remove(&slot->slots->by_id, &slot->by_id);
    bpsr_list_remove(&slot->all);
    bpsr_slot_release(slot);
}

static void fail(struct bpsr_slot *slot, const struct bpsr_fault *fault) {
    struct bpsr_failure failure = {.fault = *fault};
    for (uint32_t rank = 0; rank < slot->size; rank++) {
        if (slot->parts[rank].presence == BPSR_ABSENT)
            bpsr_rank_set_add(&failure.late, rank);
    }
    uint8_t body[sizeof failure + 8];
    struct bpsr_codec codec = bpsr_writer(body, sizeof body);
    bpsr_code_failure(&codec, &failure);
    tell_present(slot, BPSR_FRAME_FAIL, &codec);
    bpsr_slot_unlist(slot);
}

/* True if the slot needed rank, and so is gone. A home that has found the rank's call wrong is
 * kept for those still to come: that is probably why it left, and is the better explanation. */
static bool fail_without(struct bpsr_slot *slot, uint32_t rank) {
    if (slot->parts[rank].presence == BPSR_OUTSIDE ||
        (slot->parts[rank].presence == BPSR_EXCUSED && slot->absent == 0))
        return false;
    if (slot->is_home && slot->spoiled && slot->parts[rank].presence == BPSR_PRESENT)
        return false;
    struct bpsr_fault fault;
    bpsr_slot_explain_leaver(slot, rank, &fault);
    fail(slot, &fault);
    return true;
}

static bool fail_without_leavers(struct bpsr_slot *slot) {
    const struct bpsr_slots *slots = slot->slots;
    for (uint32_t i = 0; i < slots->leaver_count; i++) {
        if (fail_without(slot, slots->leavers[i]))
            return true;
    }
    return false;
}

static void patience_ran_out(struct bpsr_timer *timer);

static void be_patient(struct bpsr_slot *slot) {
    struct bpsr_core *core = slot->slots->core;
    bpsr_timer_start(core, &slot->patience,
                     bpsr_min(slot->deadline_ns - core->now_ns, WARNING_PERIOD_NS),
                     patience_ran_out);
}

static void patience_ran_out(struct bpsr_timer *timer) {
    struct bpsr_slot *slot = BPSR_CONTAINER(timer, struct bpsr_slot, patience);
    int64_t now_ns = slot->slots->core->now_ns;
    struct bpsr_fault fault;
    bpsr_slot_explain_absence(slot, now_ns - slot->opened_ns, &fault);
    if (now_ns >= slot->deadline_ns) {
        fail(slot, &fault);
        return;
    }
    uint8_t body[sizeof fault + 8];
    struct bpsr_codec codec = bpsr_writer(body, sizeof body);
    bpsr_code_fault(&codec, &fault);
    tell_present(slot, BPSR_FRAME_LATE, &codec);
    be_patient(slot);
}

/* Answers those who have no piece to wait for. */
static void finish(struct bpsr_slot *slot) {
    for (uint32_t rank = 0; rank < slot->size; rank++) {
        const struct bpsr_part *part = &slot->parts[rank];
        if (part->presence == BPSR_PRESENT &&
            (slot->terms.bytes == 0 || (!part->contributes && !part->receives)))
            bpsr_slot_send_header(slot, rank, BPSR_FRAME_ANSWER, 0);
    }
    bpsr_slot_unlist(slot);
}

static void tell_agreement(const struct bpsr_slot *slot) {
    struct bpsr_agreement agreement = {slot->terms.draw, slot->terms.description.pace,
                                       (slot->terms.flags & BPSR_OPEN_ONE_CARRIER) != 0};
    tell_present(slot, BPSR_FRAME_AGREED,
                 &(struct bpsr_codec){.bytes = (uint8_t *)&agreement, .used = sizeof agreement});
}

/* For a slot that all ranks have opened alike. */
static void answer_complete_pieces(struct bpsr_slot *slot) {
    while (slot->contributors > 0 && slot->contributors_waiting == slot->contributors)
        bpsr_slot_answer_piece(slot);
    if (slot->answered == slot->piece_count)
        finish(slot);
}

/* ---- Opening ---- */

static bool can_combine(const struct bpsr_slot *slot) {
    const struct bpsr_description *description = &slot->terms.description;
    if (slot->balance != 0 ||
        (slot->excused > 0 && description->collective != BPSR_COLLECTIVE_PUSH_PULL))
        return false;
    if (description->collective == BPSR_COLLECTIVE_FREE_STATE)
        return slot->contributors == 0;
    if (slot->terms.bytes == 0 || (slot->contributors == 1 && slot->excused == 0))
        return true;
    if (bpsr_slot_is_anchored(slot))
        return slot->contributors > 0 && bpsr_collective_may_compress(description->collective);
    size_t element_bytes = bpsr_type_size(description->type);
    return slot->contributors > 0 && bpsr_rule_applies(description->rule, description->type) &&
           (!bpsr_slot_is_partial(slot) ||
            bpsr_rule_has_partials(description->rule, description->type)) &&
           slot->terms.bytes % element_bytes == 0 && slot->terms.piece_bytes % element_bytes == 0;
}

static void all_have_opened(struct bpsr_slot *slot) {
    struct bpsr_slots *slots = slot->slots;
    bpsr_timer_stop(slots->core, &slot->patience);
    if (slot->spoiled || !can_combine(slot)) {
        /* Only the home speaks, so that every rank hears the same sentence. */
        struct bpsr_fault fault;
        bpsr_slot_explain_mismatch(slot, &fault);
        if (slot->is_home && !slot->is_abandoned)
            fail(slot, &fault);
        else
            bpsr_slot_spoil(slot);
    } else if (!bpsr_slot_has_carriers(slot)) {
        fail(slot,
             &(struct bpsr_fault){.status = BPSR_ERR_PROTOCOL,
                                  .text = "a machine's ranks disagree on who pushes their sum; "
                                          "install one version of bpsr everywhere"});
    } else if (bpsr_slot_is_anchored(slot) && bpsr_anchored_lacks_weights(slot)) {
        fail(slot,
             &(struct bpsr_fault){.status = BPSR_ERR_MISMATCH,
                                  .text = "the servers hold other weights under this name; call "
                                          "bpsr_share_weights again, on every rank"});
    } else if (slot->terms.description.collective == BPSR_COLLECTIVE_FREE_STATE) {
        bpsr_residuals_free(slot);
        finish(slot);
    } else if (slot->terms.bytes == 0) {
        if (slot->terms.flags & BPSR_OPEN_AGREES)
            tell_agreement(slot);
        finish(slot);
    } else {
        bpsr_heap_insert(&slots->askable, &slot->askable, -(int64_t)slot->terms.priority,
                         slots->slots_readied++);
        answer_complete_pieces(slot);
    }
}

static struct bpsr_slot *find_slot(const struct bpsr_slots *slots, struct bpsr_id id) {
    struct bpsr_map_node *node = bpsr_map_find(&slots->by_id, id);
    return node != NULL ? BPSR_CONTAINER(node, struct bpsr_slot, by_id) : NULL;
}

static bool excuse(struct bpsr_slot *slot, uint32_t rank) {
    if (slot->parts[rank].presence != BPSR_ABSENT)
        return false;
    slot->parts[rank].presence = BPSR_EXCUSED;
    slot->absent--;
    slot->excused++;
    return true;
}

/* A rank that has joined can neither carry a machine's sum nor wait for one to be complete, so
 * while a join is under way there are no new ones. */
static void bypass(struct bpsr_slot *slot) {
    bpsr_slot_tell_present(slot, BPSR_FRAME_BYPASS);
    bpsr_slot_unlist(slot);
}

/* A rank opens all its earlier slots before its join, so those that lack it now always will. */
static void excuse_everywhere(const struct bpsr_slot *join, uint32_t rank) {
    BPSR_LIST_EACH (node, &join->slots->all) {
        struct bpsr_slot *slot = BPSR_CONTAINER(node, struct bpsr_slot, all);
        if (slot->terms.circle != join->terms.circle)
            continue;
        if (slot != join && bpsr_slot_is_partial(slot) && slot->absent > 0)
            bypass(slot);
        else if (excuse(slot, rank) && slot->absent == 0)
            all_have_opened(slot);
    }
}

static void tell_progress(struct bpsr_slot *join) {
    int64_t now_ns = join->slots->core->now_ns;
    if (now_ns - join->progress_told_ns < PROGRESS_PERIOD_NS)
        return;
    join->progress_told_ns = now_ns;
    bpsr_slot_tell_present(join, BPSR_FRAME_PROGRESS);
}

static void call_roll(struct bpsr_slot *slot, const struct bpsr_open *open) {
    struct bpsr_slot *join = find_slot(slot->slots, bpsr_join_slot(open->circle));
    if (join != NULL)
        tell_progress(join);
    for (uint32_t i = 0; i < (open->member_count > 0 ? open->member_count : slot->size); i++) {
        uint32_t rank = bpsr_open_member(open, i);
        if (rank >= slot->size || slot->parts[rank].presence != BPSR_OUTSIDE)
            continue;
        slot->parts[rank].presence = BPSR_ABSENT;
        slot->absent++;
        if (join != NULL && join->parts[rank].presence == BPSR_PRESENT)
            excuse(slot, rank);
    }
}

static struct bpsr_slot *new_slot(struct bpsr_slots *slots, struct bpsr_id id,
                                  const struct bpsr_open *open) {
    uint32_t size = slots->ranks->size;
    struct bpsr_slot *slot = bpsr_pool_get(&slots->core->pool, bpsr_slot_bytes(size));
    if (slot == NULL)
        return NULL;
    memset(slot, 0, bpsr_slot_bytes(size));
    slot->by_id.id = id;
    slot->slots = slots;
    slot->references = 1;
    slot->hand_overs = slots->hand_overs;
    slot->terms = *open;
    slot->terms.refusal[0] = '\0';
    slot->terms.members = NULL;
    slot->size = size;
    slot->self_clocked = true;
    slot->piece_count = bpsr_piece_count(open->bytes, open->piece_bytes);
    slot->opened_ns = slots->core->now_ns;
    slot->deadline_ns = BPSR_NEVER;
    call_roll(slot, open);
    bpsr_map_insert(&slots->by_id, &slot->by_id);
    bpsr_list_append(&slots->all, &slot->all);
    slots->used_bytes += (int64_t)bpsr_slot_bytes(size);
    slots->core->counters.slots++;
    return slot;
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

static void enter(struct bpsr_slot *slot, uint32_t rank, const struct bpsr_open *open) {
    struct bpsr_part *part = &slot->parts[rank];
    /* Calls that differ may disagree even on a slot's members. */
    bool expected = part->presence == BPSR_ABSENT;
    *part = (struct bpsr_part){.description = open->description,
                               .expected = (open->flags & BPSR_OPEN_PUSH_FOLLOWS) != 0,
                               .presence = BPSR_PRESENT,
                               .contributes = open->flags & BPSR_OPEN_CONTRIBUTES,
                               .receives = open->flags & BPSR_OPEN_RECEIVES,
                               .is_carried = open->flags & BPSR_OPEN_CARRIED};
    slot->absent -= expected;
    slot->present++;
    slot->last_opener = rank;
    slot->balance += open->balance;
    slot->contributors += part->contributes;
    slot->self_clocked &= part->contributes == part->receives;
    slot->is_home |= (open->flags & BPSR_OPEN_HOME) != 0;

    struct bpsr_open *terms = &slot->terms;
    terms->priority = (int32_t)bpsr_max(terms->priority, open->priority);
    /* A rank that has started the name afresh, after a call that failed, does so for all. */
    if ((open->flags & BPSR_OPEN_ANCHORED) && open->anchor.era > terms->anchor.era)
        terms->anchor.era = open->anchor.era;
    bool refused = open->description.collective == BPSR_COLLECTIVE_REFUSED;
    if (refused && terms->refusal[0] == '\0') {
        bpsr_text_copy(terms->refusal, sizeof terms->refusal, open->refusal);
        slot->refuser = rank;
    }
    struct bpsr_description description = settle(terms, open);
    if (!expected || refused || open->bytes != terms->bytes ||
        open->piece_bytes != terms->piece_bytes ||
        ((open->flags ^ terms->flags) & (BPSR_OPEN_ANCHORED | BPSR_OPEN_AGREES)) ||
        !bpsr_description_equal(&description, &terms->description))
        bpsr_slot_spoil(slot);
}

int bpsr_slots_open(struct bpsr_slots *slots, uint32_t rank, const struct bpsr_frame *frame,
                    const struct bpsr_open *open) {
    bool is_anchored = open->flags & BPSR_OPEN_ANCHORED;
    if (open->piece_bytes == 0 || open->piece_bytes > BPSR_MAX_PIECE_BYTES ||
        open->bytes > BPSR_MAX_PARTITION_BYTES ||
        (is_anchored ? !bpsr_anchored_is_valid(open)
                     : bpsr_collective_is_on_state(open->description.collective)))
        return BPSR_ERR_PROTOCOL;
    struct bpsr_slot *slot = find_slot(slots, frame->slot);
    if (slot == NULL && (open->flags & BPSR_OPEN_PARTIAL) &&
        find_slot(slots, bpsr_join_slot(open->circle)) != NULL) {
        bpsr_link_send(slots->clients[rank].link,
                       &(struct bpsr_frame){.kind = BPSR_FRAME_BYPASS, .slot = frame->slot}, NULL);
        return 0;
    }
    if (slot == NULL && (slot = new_slot(slots, frame->slot, open)) == NULL)
        return BPSR_ERR_RESOURCE;
    if (slot->parts[rank].presence != BPSR_ABSENT && slot->parts[rank].presence != BPSR_OUTSIDE)
        return BPSR_ERR_PROTOCOL;
    note_window(slots, frame->value);
    enter(slot, rank, open);
    if (open->flags & BPSR_OPEN_JOINS)
        excuse_everywhere(slot, rank);
    int64_t deadline_ns = open->timeout_ms != 0
                              ? slots->core->now_ns + open->timeout_ms * BPSR_MILLISECOND
                              : BPSR_NEVER;
    if (!fail_without_leavers(slot)) {
        if (slot->absent == 0) {
            all_have_opened(slot);
        } else if (slot->is_home && deadline_ns <= slot->deadline_ns) {
            slot->deadline_ns = deadline_ns;
            be_patient(slot);
        }
    }
    bpsr_slots_ask_more(slots);
    return 0;
}

/* ---- The other frames ---- */

int bpsr_slots_push(struct bpsr_slots *slots, uint32_t rank, const struct bpsr_frame *frame,
                    struct bpsr_piece *piece) {
    struct bpsr_slot *slot = find_slot(slots, frame->slot);
    /* Pushes that were on their way when a slot failed; another rank may have opened it anew. */
    if (slot == NULL || slot->spoiled || slot->parts[rank].presence != BPSR_PRESENT) {
        bpsr_piece_free(slots->core, piece);
        return 0;
    }
    struct bpsr_part *part = &slot->parts[rank];
    uint32_t end =
        bpsr_run_end(slot->terms.bytes, slot->terms.piece_bytes, part->pushed, piece->bytes);
    if (!part->contributes || frame->index != part->pushed || end == 0 ||
        slots->clients[rank].held_bytes > MOST_HELD_BYTES) {
        bpsr_piece_free(slots->core, piece);
        return BPSR_ERR_PROTOCOL;
    }
    note_window(slots, frame->value);
    part->pushed = end;
    part->expected = (uint32_t)bpsr_max(part->expected, end);
    slots->clients[rank].held_bytes += piece->bytes;
    slots->used_bytes += piece->bytes;
    slot->contributors_waiting += part->oldest == NULL;
    *(part->oldest == NULL ? &part->oldest : &part->newest->next) = piece;
    part->newest = piece;
    if (slot->absent == 0)
        answer_complete_pieces(slot);
    bpsr_slots_ask_more(slots);
    return 0;
}

void bpsr_slots_cancel(struct bpsr_slots *slots, uint32_t rank, const struct bpsr_frame *frame) {
    struct bpsr_slot *slot = find_slot(slots, frame->slot);
    if (slot == NULL || slot->parts[rank].presence != BPSR_PRESENT)
        return;
    slot->parts[rank].presence = BPSR_WITHDRAWN;
    slot->is_abandoned = true;
    bpsr_timer_stop(slots->core, &slot->patience);
    if (--slot->present == 0)
        bpsr_slot_unlist(slot);
    else
        bpsr_slot_spoil(slot);
    bpsr_slots_ask_more(slots);
}

void bpsr_slots_leave(struct bpsr_slots *slots, uint32_t rank) {
    if (slots->leaver_count < slots->ranks->size)
        slots->leavers[slots->leaver_count++] = rank;
    BPSR_LIST_EACH (node, &slots->all) {
        slots->core->counters.slots_abandoned +=
            fail_without(BPSR_CONTAINER(node, struct bpsr_slot, all), rank);
    }
    bpsr_slots_ask_more(slots);
}

bool bpsr_slots_are_drained(const struct bpsr_slots *slots) {
    BPSR_LIST_EACH (node, &slots->all) {
        const struct bpsr_slot *slot = BPSR_CONTAINER(node, struct bpsr_slot, all);
        if (slot->absent == 0 && !slot->spoiled)
            return false;
    }
    return slots->answers_away == 0;
}

bool bpsr_slots_init(struct bpsr_slots *slots, struct bpsr_core *core,
                     const struct bpsr_ranks *ranks, const struct bpsr_kernels *kernels) {
    *slots = (struct bpsr_slots){.core = core,
                                 .ranks = ranks,
                                 .kernels = kernels,
                                 .clients = calloc(ranks->size, sizeof *slots->clients),
                                 .leavers = calloc(ranks->size, sizeof(uint32_t)),
                                 .zeros = calloc(1, BPSR_MAX_PIECE_BYTES),
                                 .inputs = calloc(ranks->size, sizeof *slots->inputs),
                                 .machine_sizes = calloc(ranks->size, sizeof(uint32_t)),
                                 .is_partial = calloc(ranks->size, sizeof(bool)),
                                 .weights = calloc(ranks->size, sizeof(float))};
    bpsr_store_init(&slots->store);
    bpsr_map_init(&slots->by_id);
    bpsr_list_init(&slots->all);
    return slots->clients != NULL && slots->zeros != NULL && slots->leavers != NULL &&
           slots->inputs != NULL && slots->machine_sizes != NULL && slots->is_partial != NULL &&
           slots->weights != NULL;
}

void bpsr_slots_destroy(struct bpsr_slots *slots) {
    BPSR_LIST_EACH (node, &slots->all) {
        bpsr_slot_unlist(BPSR_CONTAINER(node, struct bpsr_slot, all));
    }
    BPSR_ASSERT(slots->asked_bytes == 0 && slots->used_bytes == 0);
    bpsr_map_destroy(&slots->by_id, NULL);
    free(slots->clients);
    free(slots->leavers);
    free(slots->zeros);
    free(slots->inputs);
    free(slots->machine_sizes);
    free(slots->is_partial);
    free(slots->weights);
    bpsr_store_destroy(&slots->store);
}
