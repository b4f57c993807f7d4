/* One slot's state, private to this folder. */
#ifndef BPSR_SERVER_SLOT_H
#define BPSR_SERVER_SLOT_H

#include "base/map.h"
#include "net/wire.h"
#include "server/piece.h"

enum bpsr_presence {
    BPSR_OUTSIDE, /* Not a member. */
    BPSR_ABSENT,
    BPSR_PRESENT,
    BPSR_WITHDRAWN,
    BPSR_EXCUSED, /* It has joined, so it is not waited for. */
};

/* One rank's part in a slot. */
struct bpsr_part {
    struct bpsr_description description;
    struct bpsr_piece *oldest, *newest;
    uint32_t pushed;            /* Pieces that have come. */
    uint32_t expected;          /* Pieces that will come without asking. */
    uint8_t presence;           /* A bpsr_presence. */
    bool contributes, receives; /* With neither, it only hears how the slot ends. */
    bool is_carried;            /* Its data is in what its machine's one contributor pushes. */
};

struct bpsr_slot {
    struct bpsr_map_node by_id;
    struct bpsr_list all;
    struct bpsr_heap_node askable;
    struct bpsr_slots *slots;
    uint32_t references; /* One while it is listed, and one while answers are on their way. */
    uint32_t hand_overs; /* The core's, when it was made. */

    struct bpsr_open terms; /* The first rank's, with the highest priority and the first refusal. */
    uint32_t refuser;
    bool is_home;
    bool spoiled; /* It will never be answered, so pushes are dropped. */
    /* A rank has withdrawn. The others will too, having heard why from the home or, if this is the
     * home, from the scheduler. */
    bool is_abandoned;

    uint32_t size; /* The job's: parts go by its ranks, whatever the group. */
    uint32_t absent, present, excused;
    uint32_t last_opener;
    uint64_t balance;
    uint32_t contributors, contributors_waiting; /* The second counts those with a piece queued. */
    bool self_clocked; /* Exactly the contributors receive, so a slow one slows its own pushes. */
    uint32_t piece_count, answered, asked;
    struct bpsr_piece *oldest_answer, *newest_answer; /* Those on their way. */

    struct bpsr_timer patience;
    int64_t opened_ns, deadline_ns;
    int64_t progress_told_ns; /* In a join. */

    struct bpsr_part parts[];
};

static inline size_t bpsr_slot_bytes(uint32_t size) {
    return sizeof(struct bpsr_slot) + size * sizeof(struct bpsr_part);
}

static inline uint32_t bpsr_slot_span(const struct bpsr_slot *slot, uint32_t first, uint32_t end) {
    return bpsr_piece_span(slot->terms.bytes, slot->terms.piece_bytes, first, end);
}

static inline bool bpsr_slot_is_partial(const struct bpsr_slot *slot) {
    return slot->terms.flags & BPSR_OPEN_PARTIAL;
}

static inline bool bpsr_slot_is_anchored(const struct bpsr_slot *slot) {
    return slot->terms.flags & BPSR_OPEN_ANCHORED;
}

/* ---- slots.c ---- */

void bpsr_slot_unlist(struct bpsr_slot *slot);

/* ---- anchored.c ---- */

bool bpsr_anchored_is_valid(const struct bpsr_open *open);

/* Whether it is an update of weights that this core doesn't hold. */
bool bpsr_anchored_lacks_weights(const struct bpsr_slot *slot);

/* Makes the next bytes of the result from the core's inputs, which it uses up. False without the
 * memory. */
bool bpsr_anchored_combine(const struct bpsr_slot *slot, const struct bpsr_reduction *reduction,
                           uint8_t *out, uint32_t bytes);

/* ---- residuals.c ---- */

bool bpsr_residuals_are_valid(const struct bpsr_open *open);

/* Reads so many bytes of the slot's residuals into out, or restores them from the core's one input.
 * False without the memory. */
bool bpsr_residuals_move(const struct bpsr_slot *slot, uint32_t start, uint8_t *out,
                         uint32_t bytes);

/* Those of the slot's records that are from before its era. */
void bpsr_residuals_free(const struct bpsr_slot *slot);

/* ---- combine.c ---- */

/* Whether each machine with a carried rank has exactly one contributor. */
bool bpsr_slot_has_carriers(const struct bpsr_slot *slot);

/* Combines as much as every contributor's oldest run has left. NULL without the memory. */
struct bpsr_piece *bpsr_slot_combine(struct bpsr_slot *slot);

/* ---- flow.c ---- */

void bpsr_slot_send_header(const struct bpsr_slot *slot, uint32_t rank, enum bpsr_frame_kind kind,
                           uint32_t index);

void bpsr_slot_tell_present(const struct bpsr_slot *slot, enum bpsr_frame_kind kind);

struct bpsr_piece *bpsr_slot_take_piece(struct bpsr_slot *slot, uint32_t rank);

/* Every contributor must have a piece waiting. Without the memory, it spoils the slot. */
void bpsr_slot_answer_piece(struct bpsr_slot *slot);

/* Drops its pieces and gives back its credit. May be called again. */
void bpsr_slot_spoil(struct bpsr_slot *slot);
void bpsr_slot_release(struct bpsr_slot *slot);

/* Call whenever credit may have come free, or a slot have become ready. */
void bpsr_slots_ask_more(struct bpsr_slots *slots);

/* ---- explain.c ---- */

/* Why ranks that have all opened the slot can't be combined. */
void bpsr_slot_explain_mismatch(const struct bpsr_slot *slot, struct bpsr_fault *fault);

/* That rank has left the job. */
void bpsr_slot_explain_leaver(const struct bpsr_slot *slot, uint32_t rank,
                              struct bpsr_fault *fault);

/* Who hasn't opened it, after waited_ns. */
void bpsr_slot_explain_absence(const struct bpsr_slot *slot, int64_t waited_ns,
                               struct bpsr_fault *fault);

#endif
