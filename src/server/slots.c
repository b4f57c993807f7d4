#include "server/slots.h"

#include <stdlib.h>

#include "server/slot.h"

struct bpsr_slot *bpsr_slots_find(const struct bpsr_slots *slots, struct bpsr_id id) {
    return (struct bpsr_slot *)bpsr_map_find(&slots->by_id, id);
}

struct bpsr_link *bpsr_slots_link_to(const struct bpsr_slots *slots, uint16_t rank) {
    uint32_t number = rank & ~BPSR_MERGED;
    if (rank == number && slots->rank_links[rank] != NULL)
        return slots->rank_links[rank];
    return slots->machine_links[slots->ranks->machine_of[number]];
}

/* The reserve follows the largest window that ranks report, and forgets old ones slowly. */
static void note_window(struct bpsr_slot *slot, uint32_t window_bytes) {
    struct bpsr_slots *slots = slot->slots;
    slot->window_bytes = window_bytes;
    if (slot->lane == 0)
        slots->reserve_bytes = bpsr_max(bpsr_min(window_bytes, BPSR_MAX_WINDOW_BYTES),
                                        slots->reserve_bytes - slots->reserve_bytes / 16);
}

/* ---- A slot's end ---- */

static size_t bytes_before_home(const struct bpsr_open *terms) {
    return sizeof(struct bpsr_slot) + terms->part_count * sizeof(struct bpsr_part);
}

static size_t bytes_of_slot(const struct bpsr_open *terms) {
    size_t home = sizeof(struct bpsr_home) + terms->part_count * sizeof(struct bpsr_description);
    return bytes_before_home(terms) + (terms->flags & BPSR_OPEN_HOME ? home : 0);
}

void bpsr_slot_release(struct bpsr_slot *slot) {
    if (--slot->references > 0)
        return;
    slot->slots->used_bytes -= (int64_t)bytes_of_slot(&slot->terms);
    bpsr_pool_put(&slot->slots->core->pool, slot, bytes_of_slot(&slot->terms));
}

void bpsr_slot_unlist(struct bpsr_slot *slot) {
    bpsr_slot_stop(slot);
    if (slot->home != NULL)
        bpsr_timer_stop(slot->slots->core, &slot->home->patience);
    bpsr_map_remove(&slot->slots->by_id, &slot->by_id);
    bpsr_list_remove(&slot->all);
    bpsr_slot_release(slot);
}

void bpsr_slot_fail(struct bpsr_slot *slot, const struct bpsr_failure *failure) {
    uint8_t body[sizeof *failure + 8];
    struct bpsr_codec codec = bpsr_writer(body, sizeof body);
    bpsr_code_failure(&codec, (struct bpsr_failure *)failure);
    bpsr_slot_conclude(
        slot, (struct bpsr_frame){.kind = BPSR_FRAME_FAIL, .length = (uint32_t)codec.used}, body);
}

/* ---- Opening ---- */

bool bpsr_slot_can_combine(const struct bpsr_slot *slot) {
    const struct bpsr_open *terms = &slot->terms;
    const struct bpsr_description *description = &terms->description;
    if (description->collective == BPSR_COLLECTIVE_FREE_STATE)
        return slot->contributors == 0;
    if (terms->bytes == 0 || (slot->contributors == 1 && terms->excused == 0))
        return true;
    if (slot->contributors == 0)
        return slot->lane != 0;
    if (bpsr_slot_is_anchored(slot))
        return bpsr_collective_may_compress(description->collective);
    size_t element_bytes = bpsr_type_size(description->type);
    return bpsr_rule_applies(description->rule, description->type) &&
           (!(terms->flags & BPSR_OPEN_PARTIAL) ||
            bpsr_rule_has_partials(description->rule, description->type)) &&
           terms->bytes % element_bytes == 0 && terms->piece_bytes % element_bytes == 0;
}

/* There are no more inputs than ranks, and partials only of a rule that has them. */
static bool has_sound_parts(const struct bpsr_slot *slot) {
    const struct bpsr_description *description = &slot->terms.description;
    const uint32_t *machine_of = slot->slots->ranks->machine_of;
    uint32_t summands = slot->terms.excused;
    BPSR_EACH_PART (part, slot) {
        summands += part->contributes ? part->summands : 0;
        if (part->summands > 1 && !bpsr_rule_has_partials(description->rule, description->type))
            return false;
        if ((slot->terms.flags & BPSR_OPEN_PARTIAL) &&
            (part->summands > 1 ||
             machine_of[part->rank & ~BPSR_MERGED] != slot->slots->ranks->own_machine))
            return false;
    }
    return summands <= slot->slots->ranks->size;
}

void bpsr_slot_run(struct bpsr_slot *slot) {
    struct bpsr_slots *slots = slot->slots;
    struct bpsr_failure failure;
    if (!bpsr_slot_can_combine(slot) || !has_sound_parts(slot)) {
        bpsr_fail(&failure.fault, BPSR_ERR_PROTOCOL,
                  "the ranks cut it differently; install one version of bpsr everywhere");
        bpsr_slot_fail(slot, &failure);
        return;
    }
    if (bpsr_slot_is_anchored(slot) && bpsr_anchored_lacks_weights(slot)) {
        bpsr_fail(&failure.fault, BPSR_ERR_MISMATCH,
                  "the servers hold other weights under this name; call bpsr_share_weights again, "
                  "on every rank");
        bpsr_slot_fail(slot, &failure);
        return;
    }
    slot->state = BPSR_SLOT_RUNNING;
    bool frees = slot->terms.description.collective == BPSR_COLLECTIVE_FREE_STATE;
    if (frees)
        bpsr_residuals_free(slot);
    if (frees || slot->terms.bytes == 0)
        slot->combined = slot->answered = slot->piece_count;
    else if (slot->lane != 0)
        bpsr_relay_open(slot);
    else
        bpsr_heap_insert(&slots->askable, &slot->askable, -(int64_t)slot->terms.priority,
                         slots->slots_readied++);
    bpsr_slot_advance(slot);
}

static struct bpsr_slot *new_slot(struct bpsr_slots *slots, const struct bpsr_frame *frame,
                                  const struct bpsr_open *open) {
    struct bpsr_slot *slot = bpsr_pool_get(&slots->core->pool, bytes_of_slot(open));
    if (slot == NULL)
        return NULL;
    memset(slot, 0, bytes_of_slot(open));
    slot->by_id.id = frame->slot;
    slot->slots = slots;
    slot->references = 1;
    slot->terms = *open;
    slot->terms.members = NULL;
    slot->terms.flags |= frame->lane != 0 ? BPSR_OPEN_PARTIAL : 0;
    slot->lane = frame->lane;
    slot->absent = open->part_count;
    slot->self_clocked = true;
    slot->piece_count = bpsr_piece_count(open->bytes, open->piece_bytes);
    slot->combined = slot->answered = slot->asked = open->first_piece;
    if (open->flags & BPSR_OPEN_HOME)
        slot->home = (struct bpsr_home *)((char *)slot + bytes_before_home(open));
    bpsr_map_insert(&slots->by_id, &slot->by_id);
    bpsr_list_append(&slots->all, &slot->all);
    slots->used_bytes += (int64_t)bytes_of_slot(open);
    slots->core->counters.slots++;
    return slot;
}

static bool is_valid(const struct bpsr_slots *slots, const struct bpsr_frame *frame,
                     const struct bpsr_open *open) {
    bool is_anchored = open->flags & BPSR_OPEN_ANCHORED;
    if (open->piece_bytes == 0 || open->piece_bytes > BPSR_MAX_PIECE_BYTES ||
        open->bytes > BPSR_MAX_PARTITION_BYTES ||
        open->first_piece >= bpsr_piece_count(open->bytes, open->piece_bytes) ||
        frame->part >= open->part_count || open->part_count > slots->ranks->size ||
        open->summands == 0)
        return false;
    if ((frame->lane != 0 || (open->flags & BPSR_OPEN_PARTIAL)) &&
        (is_anchored || (open->flags & BPSR_OPEN_HOME)))
        return false;
    return is_anchored ? bpsr_anchored_is_valid(open)
                       : !bpsr_collective_is_on_state(open->description.collective);
}

static void enter(struct bpsr_slot *slot, struct bpsr_part *part, uint16_t rank,
                  const struct bpsr_open *open) {
    struct bpsr_open *terms = &slot->terms;
    *part =
        (struct bpsr_part){.pushed = open->first_piece,
                           .expected = open->first_piece + !!(open->flags & BPSR_OPEN_PUSH_FOLLOWS),
                           .rank = rank,
                           .summands = open->summands,
                           .presence = BPSR_PRESENT,
                           .contributes = open->flags & BPSR_OPEN_CONTRIBUTES,
                           .receives = open->flags & BPSR_OPEN_RECEIVES};
    slot->absent--;
    slot->present++;
    slot->contributors += part->contributes;
    slot->self_clocked &= part->contributes == part->receives;
    terms->priority = (int32_t)bpsr_max(terms->priority, open->priority);
    /* A rank that has started the name afresh, after a call that failed, does so for all. */
    if (open->anchor.era > terms->anchor.era)
        terms->anchor.era = open->anchor.era;
    bool differs =
        open->bytes != terms->bytes || open->piece_bytes != terms->piece_bytes ||
        open->first_piece != terms->first_piece || open->excused != terms->excused ||
        ((open->flags ^ terms->flags) & (BPSR_OPEN_ANCHORED | BPSR_OPEN_AGREES)) ||
        (slot->home == NULL && !bpsr_description_equal(&open->description, &terms->description));
    if (differs && slot->state == BPSR_SLOT_FILLING) {
        slot->state = BPSR_SLOT_SPOILED;
        bpsr_slot_stop(slot);
    }
}

static int on_open(struct bpsr_slots *slots, const struct bpsr_frame *frame, const void *body) {
    struct bpsr_codec codec = bpsr_reader(body, frame->length);
    struct bpsr_open open = {0};
    bpsr_code_open(&codec, &open);
    if (codec.bad || !is_valid(slots, frame, &open))
        return BPSR_ERR_PROTOCOL;
    struct bpsr_slot *slot = bpsr_slots_find(slots, frame->slot);
    if (slot == NULL) {
        if ((slot = new_slot(slots, frame, &open)) == NULL)
            return BPSR_ERR_RESOURCE;
        if (slot->home != NULL && !bpsr_home_begin(slot, &open)) {
            bpsr_slot_unlist(slot);
            return BPSR_ERR_PROTOCOL;
        }
        bpsr_joiners_tell(slot);
        if (slot->home != NULL && open.bytes > 0 && slots->by_id.count == 1)
            bpsr_core_look_out(slots->core);
    }
    if (open.part_count != slot->terms.part_count || frame->lane != slot->lane ||
        ((open.flags ^ slot->terms.flags) & BPSR_OPEN_HOME))
        return BPSR_ERR_PROTOCOL;
    struct bpsr_part *part = &slot->parts[frame->part];
    /* While a rank is excused, each call of a transient name opens this slot and withdraws. */
    if (part->presence == BPSR_WITHDRAWN && slot->home == NULL) {
        part->presence = BPSR_ABSENT;
        slot->absent++;
    }
    if (part->presence != BPSR_ABSENT || (slot->home != NULL && part->rank != frame->rank))
        return BPSR_ERR_PROTOCOL;
    note_window(slot, frame->value);
    enter(slot, part, frame->rank, &open);
    if (slot->home != NULL)
        bpsr_home_enter(slot, frame->part, &open);
    else if (slot->absent == 0 && slot->state == BPSR_SLOT_FILLING)
        bpsr_slot_run(slot);
    return 0;
}

/* ---- The other frames of a slot ---- */

static int on_push(struct bpsr_slot *slot, struct bpsr_part *part, const struct bpsr_frame *frame,
                   struct bpsr_piece *piece) {
    struct bpsr_slots *slots = slot->slots;
    uint32_t end =
        bpsr_run_end(slot->terms.bytes, slot->terms.piece_bytes, part->pushed, piece->bytes);
    if (!part->contributes || frame->index != part->pushed || end == 0) {
        bpsr_piece_free(slots->core, piece);
        return BPSR_ERR_PROTOCOL;
    }
    note_window(slot, frame->value);
    part->pushed = end;
    part->expected = (uint32_t)bpsr_max(part->expected, end);
    slots->held_bytes += piece->bytes;
    slots->used_bytes += piece->bytes;
    slot->contributors_waiting += part->oldest == NULL;
    *(part->oldest == NULL ? &part->oldest : &part->newest->next) = piece;
    part->newest = piece;
    if (slot->state == BPSR_SLOT_RUNNING)
        bpsr_slot_advance(slot);
    return 0;
}

static void on_cancel(struct bpsr_slot *slot, struct bpsr_part *part) {
    if (slot->lane != 0 && slot->state == BPSR_SLOT_RUNNING)
        bpsr_relay_tell(slot, BPSR_FRAME_CANCEL, 0);
    part->presence = BPSR_WITHDRAWN;
    slot->state = BPSR_SLOT_ABANDONED;
    bpsr_slot_stop(slot);
    if (slot->home != NULL)
        bpsr_timer_stop(slot->slots->core, &slot->home->patience);
    if (--slot->present == 0)
        bpsr_slot_unlist(slot);
}

/* Only the server that answers knows how far the slot has come, unless the frame's index says that
 * it is lost. With no epoch the sender is leaving, and a home that has found its call wrong is kept
 * to explain that. */
static void on_move(struct bpsr_slot *slot, const struct bpsr_part *part,
                    const struct bpsr_frame *frame) {
    uint32_t epoch = frame->value;
    if (epoch == 0 && slot->home != NULL && slot->state == BPSR_SLOT_SPOILED)
        bpsr_slot_tell(slot, part, (struct bpsr_frame){.kind = BPSR_FRAME_MOVED}, NULL);
    else if (slot->lane != 0 && slot->state == BPSR_SLOT_RUNNING && frame->index == 0)
        bpsr_relay_tell(slot, BPSR_FRAME_MOVE, epoch);
    else
        bpsr_slot_move(slot, slot->answered, epoch);
}

/* A frame that finds no part was on its way when its slot ended. */
static int act_on_part(struct bpsr_slots *slots, const struct bpsr_frame *frame,
                       struct bpsr_piece *piece) {
    struct bpsr_slot *slot = bpsr_slots_find(slots, frame->slot);
    struct bpsr_part *part =
        slot != NULL && frame->part < slot->terms.part_count ? &slot->parts[frame->part] : NULL;
    bool is_present = part != NULL && part->presence == BPSR_PRESENT && part->rank == frame->rank;
    if (piece != NULL && is_present && slot->state <= BPSR_SLOT_RUNNING)
        return on_push(slot, part, frame, piece);
    if (piece != NULL)
        bpsr_piece_free(slots->core, piece);
    else if (is_present && frame->kind == BPSR_FRAME_CANCEL)
        on_cancel(slot, part);
    else if (is_present)
        on_move(slot, part, frame);
    return 0;
}

/* ---- Frames that concern no slot ---- */

static void reply(const struct bpsr_slots *slots, const struct bpsr_frame *frame,
                  const void *body) {
    struct bpsr_link *link = bpsr_slots_link_to(slots, frame->rank);
    if (link != NULL)
        bpsr_link_send(link, frame, body);
}

/* The receiver alone chooses among the ranks that offer it a message. */
static int pass_offer_on(const struct bpsr_slots *slots, const struct bpsr_frame *frame) {
    if (frame->value >= slots->ranks->size || frame->length != 0)
        return BPSR_ERR_PROTOCOL;
    struct bpsr_frame offer = *frame;
    offer.rank = (uint16_t)frame->value;
    offer.value = frame->rank;
    reply(slots, &offer, NULL);
    return 0;
}

static int move_records(struct bpsr_slots *slots, const struct bpsr_frame *frame,
                        const void *body) {
    bool takes = frame->kind == BPSR_FRAME_TAKE_RECORDS;
    struct bpsr_stock stock;
    struct bpsr_arc arc;
    if (takes && frame->length != sizeof arc)
        return BPSR_ERR_PROTOCOL;
    int status = 0;
    if (frame->kind == BPSR_FRAME_KEEP_RECORDS)
        status = bpsr_store_keep(&slots->store, body, frame->length);
    else if (!takes)
        status =
            bpsr_store_restore(&slots->store, slots->kernels, body, frame->length, frame->value);
    if (status != 0)
        return status;
    size_t bytes = sizeof stock, capacity = sizeof stock + BPSR_HAND_OVER_BYTES;
    uint8_t *records = malloc(capacity);
    if (records == NULL)
        return BPSR_ERR_RESOURCE;
    if (takes) {
        memcpy(&arc, body, sizeof arc);
        bytes += bpsr_store_take(&slots->store, arc, records + bytes);
    }
    slots->core->counters.handed_over_bytes += bytes - sizeof stock;
    stock = (struct bpsr_stock){(uint64_t)slots->store.used_bytes,
                                (uint64_t)bpsr_max(bpsr_slots_free_bytes(slots), 0),
                                (uint64_t)slots->busiest_bytes};
    memcpy(records, &stock, sizeof stock);
    reply(slots,
          &(struct bpsr_frame){
              .kind = BPSR_FRAME_RECORDS, .length = (uint32_t)bytes, .rank = frame->rank},
          records);
    free(records);
    return 0;
}

static int dispatch(struct bpsr_slots *slots, const struct bpsr_frame *frame, const void *body,
                    struct bpsr_piece *piece) {
    switch (frame->kind) {
    case BPSR_FRAME_OPEN:
        return on_open(slots, frame, body);
    case BPSR_FRAME_PUSH:
        return piece != NULL ? act_on_part(slots, frame, piece) : BPSR_ERR_PROTOCOL;
    case BPSR_FRAME_CANCEL:
    case BPSR_FRAME_MOVE:
        return act_on_part(slots, frame, NULL);
    case BPSR_FRAME_OFFER:
        return pass_offer_on(slots, frame);
    case BPSR_FRAME_TAKE_RECORDS:
    case BPSR_FRAME_KEEP_RECORDS:
    case BPSR_FRAME_ADD_RECORDS:
        return move_records(slots, frame, body);
    case BPSR_FRAME_GONE:
    case BPSR_FRAME_JOINED:
    case BPSR_FRAME_JOIN_ENDED:
    case BPSR_FRAME_EXCUSE:
        if (frame->length != 0 || (frame->rank & BPSR_MERGED))
            return BPSR_ERR_PROTOCOL;
        return bpsr_homes_act_on(slots, frame) ? 0 : BPSR_ERR_RESOURCE;
    default:
        return BPSR_ERR_PROTOCOL;
    }
}

static void ask_more(struct bpsr_task *task) {
    bpsr_slots_ask_more(BPSR_CONTAINER(task, struct bpsr_slots, asking));
}

int bpsr_slots_act_on(struct bpsr_slots *slots, const struct bpsr_frame *frame, const void *body,
                      struct bpsr_piece *piece) {
    struct bpsr_frame own = *frame;
    slots->busiest_bytes = bpsr_max(slots->busiest_bytes, slots->used_bytes);
    if (frame->lane != 0 && !(frame->rank & BPSR_MERGED)) {
        bpsr_relay_pass_up(slots, frame, body, piece);
        return 0;
    }
    /* At the relay, a merged slot's members are plain ranks. */
    if (frame->lane != 0)
        own.rank &= ~BPSR_MERGED;
    int status = dispatch(slots, &own, body, piece);
    /* More will follow, and the credit that each frees would go to a slot that is about to move. */
    if (frame->kind == BPSR_FRAME_MOVE)
        bpsr_task_schedule(slots->core, &slots->asking, ask_more);
    else
        bpsr_slots_ask_more(slots);
    return status;
}

bool bpsr_slots_init(struct bpsr_slots *slots, struct bpsr_core *core,
                     const struct bpsr_ranks *ranks, const struct bpsr_kernels *kernels) {
    *slots = (struct bpsr_slots){.core = core,
                                 .ranks = ranks,
                                 .kernels = kernels,
                                 .rank_links = calloc(ranks->size, sizeof(struct bpsr_link *)),
                                 .machine_links =
                                     calloc(ranks->machine_count, sizeof(struct bpsr_link *)),
                                 .uplinks = {.core = core, .handler = &bpsr_relay_handler},
                                 .awaited_ns = calloc(2 * (size_t)ranks->size, sizeof(int64_t)),
                                 .zeros = calloc(1, BPSR_MAX_PIECE_BYTES),
                                 .inputs = calloc(ranks->size, sizeof *slots->inputs),
                                 .machine_sizes = calloc(ranks->size, sizeof(uint32_t)),
                                 .is_partial = calloc(ranks->size, sizeof(bool)),
                                 .weights = calloc(ranks->size, sizeof(float))};
    bpsr_uplinks_init(&slots->uplinks);
    bpsr_store_init(&slots->store);
    bpsr_map_init(&slots->by_id);
    bpsr_list_init(&slots->all);
    bpsr_list_init(&slots->joiners);
    if (slots->awaited_ns != NULL)
        slots->awaited_until_ns = slots->awaited_ns + ranks->size;
    return slots->awaited_ns != NULL && slots->rank_links != NULL && slots->machine_links != NULL &&
           slots->zeros != NULL && slots->inputs != NULL && slots->machine_sizes != NULL &&
           slots->is_partial != NULL && slots->weights != NULL;
}

void bpsr_slots_destroy(struct bpsr_slots *slots) {
    BPSR_LIST_EACH (node, &slots->all) {
        bpsr_slot_unlist(BPSR_CONTAINER(node, struct bpsr_slot, all));
    }
    bpsr_joiners_free(slots);
    bpsr_task_cancel(&slots->asking);
    BPSR_ASSERT(slots->asked_bytes == 0 && slots->used_bytes == 0);
    bpsr_map_destroy(&slots->by_id, NULL);
    bpsr_uplinks_destroy(&slots->uplinks);
    bpsr_store_destroy(&slots->store);
    free(slots->rank_links);
    free(slots->machine_links);
    free(slots->awaited_ns);
    free(slots->zeros);
    free(slots->inputs);
    free(slots->machine_sizes);
    free(slots->is_partial);
    free(slots->weights);
}
