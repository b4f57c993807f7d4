/* One slot's state, private to this folder. */
#ifndef BPSR_SERVER_SLOT_H
#define BPSR_SERVER_SLOT_H

#include "server/slots.h"

/* A rank's part in a slot, or a whole machine's. */
struct bpsr_part {
    struct bpsr_piece *oldest, *newest;
    uint32_t pushed;   /* Pieces that have come. */
    uint32_t expected; /* Pieces that will come without asking. */
    uint16_t rank;     /* As frames give it. A home knows it before the rank comes. */
    uint16_t summands;
    enum __attribute__((packed)) {
        BPSR_ABSENT,
        BPSR_PRESENT,
        BPSR_WITHDRAWN,
        BPSR_EXCUSED, /* It has joined, so it is not waited for. */
    } presence;
    bool contributes, receives; /* With neither, it only hears how the slot ends. */
};

struct bpsr_slot {
    struct bpsr_map_node by_id;
    struct bpsr_list all;
    struct bpsr_heap_node askable;
    struct bpsr_slots *slots;
    uint32_t references; /* One while it is listed, and one for each answer on its way. */
    enum {
        BPSR_SLOT_FILLING,
        BPSR_SLOT_RUNNING,
        BPSR_SLOT_SPOILED, /* It will never be answered, so pushes are dropped. */
        /* The same, because a member has withdrawn. The others will too, having heard why from the
         * home or from the scheduler. */
        BPSR_SLOT_ABANDONED,
        BPSR_SLOT_MOVED, /* Its members hear of that once its answers have been delivered. */
    } state;
    struct bpsr_open terms; /* The first member's, with the highest priority. */
    uint32_t lane;          /* Not 0 if it is merged: its sums go there, and are answered there. */
    uint32_t round_trip_us, window_bytes; /* Of that lane, and of a rank on it. */
    uint32_t asked_by_lane;
    bool is_at_lane;       /* Its server has been sent its OPEN, */
    uint32_t opened_after; /* and had by then sent this result. */

    uint32_t absent, present;
    uint32_t contributors, contributors_waiting; /* The second counts those with a piece queued. */
    bool self_clocked; /* Exactly the contributors receive, so a slow one slows its own pushes. */
    uint32_t piece_count, combined, answered, asked;
    struct bpsr_piece *oldest_answer, *newest_answer; /* Those on their way. */
    uint32_t moved_piece, moved_epoch;                /* For its MOVED, which follows those. */

    struct bpsr_home *home; /* NULL unless it is one. */
    struct bpsr_part parts[];
};

/* What only an operation's home keeps. It has a part for each rank. */
struct bpsr_home {
    struct bpsr_slot *slot;
    struct bpsr_timer patience;
    int64_t opened_ns, deadline_ns;
    int64_t entered_ns; /* By the latest rank. */
    uint64_t balance;
    bool is_deserted; /* It is spoiled, and some wait in it although a rank has left. */
    uint16_t excused;
    uint16_t refuser, last_opener; /* The first is the rank whose refusal the terms have. */
    uint64_t last_lead;            /* For a join: that rank's balance, */
    int64_t last_called_ns;        /* and when it made the call. */
    struct bpsr_description descriptions[];
};

#define BPSR_EACH_PART(part, slot)                                                                 \
    for (struct bpsr_part * (part) = (struct bpsr_part *)(slot)->parts;                            \
         (part) < (slot)->parts + (slot)->terms.part_count; (part)++)

static inline uint32_t bpsr_slot_span(const struct bpsr_slot *slot, uint32_t first, uint32_t end) {
    return bpsr_piece_span(slot->terms.bytes, slot->terms.piece_bytes, first, end);
}

static inline bool bpsr_slot_is_anchored(const struct bpsr_slot *slot) {
    return slot->terms.flags & BPSR_OPEN_ANCHORED;
}

/* ---- slots.c ---- */

struct bpsr_slot *bpsr_slots_find(const struct bpsr_slots *slots, struct bpsr_id id);

/* Whether the members' terms make a sum. */
bool bpsr_slot_can_combine(const struct bpsr_slot *slot);

/* Nobody is absent any more. */
void bpsr_slot_run(struct bpsr_slot *slot);

/* Tells those present, and ends the slot. */
void bpsr_slot_fail(struct bpsr_slot *slot, const struct bpsr_failure *failure);

void bpsr_slot_unlist(struct bpsr_slot *slot);
void bpsr_slot_release(struct bpsr_slot *slot);

/* ---- homes.c ---- */

/* False if the members are not ranks of the job. */
bool bpsr_home_begin(struct bpsr_slot *slot, const struct bpsr_open *open);

/* A rank has entered it. It may end inside this call. */
void bpsr_home_enter(struct bpsr_slot *slot, uint32_t part, const struct bpsr_open *open);

/* Tells the ranks that have joined its circle of a new slot. */
void bpsr_joiners_tell(const struct bpsr_slot *slot);

/* For GONE, JOINED, JOIN_ENDED and EXCUSE. False without the memory. */
bool bpsr_homes_act_on(struct bpsr_slots *slots, const struct bpsr_frame *frame);

void bpsr_joiners_free(struct bpsr_slots *slots);

/* ---- flow.c ---- */

/* frame lacks only the slot and the rank. */
void bpsr_slot_tell(const struct bpsr_slot *slot, const struct bpsr_part *part,
                    struct bpsr_frame frame, const void *body);
void bpsr_slot_tell_present(const struct bpsr_slot *slot, struct bpsr_frame frame,
                            const void *body);

struct bpsr_piece *bpsr_slot_take_piece(struct bpsr_slot *slot, struct bpsr_part *part);

/* Combines the pieces that are complete, and ends the slot if all have been answered. */
void bpsr_slot_advance(struct bpsr_slot *slot);

/* Asks for the pieces before end. */
void bpsr_slot_ask(struct bpsr_slot *slot, uint32_t end);

/* Drops its pieces and gives back its credit. May be called again. */
void bpsr_slot_stop(struct bpsr_slot *slot);

/* Call whenever credit may have come free, or a slot have become ready. */
void bpsr_slots_ask_more(struct bpsr_slots *slots);

/* Breaks its members' links. */
void bpsr_slot_give_up_for_memory(struct bpsr_slot *slot);

/* ---- answers.c ---- */

/* Takes over the next run of the result, and gives it to the receivers. */
void bpsr_slot_answer(struct bpsr_slot *slot, struct bpsr_piece *piece);

/* Tells those who only contribute that pieces up to last have been delivered. */
void bpsr_slot_acknowledge(const struct bpsr_slot *slot, uint32_t last);

/* Sends those present the frame that ends it, and unlists it. */
void bpsr_slot_conclude(struct bpsr_slot *slot, struct bpsr_frame frame, const void *body);

/* Ends it, and has those present open it again from piece. */
void bpsr_slot_move(struct bpsr_slot *slot, uint32_t piece, uint32_t epoch);

/* ---- relay.c ---- */

/* The link to a merged slot's server, or NULL. */
struct bpsr_link *bpsr_relay_link(const struct bpsr_slot *slot);

/* For a merged slot, whose machine is one member at the server. The last takes over piece. */
void bpsr_relay_open(struct bpsr_slot *slot);
void bpsr_relay_tell(const struct bpsr_slot *slot, enum bpsr_frame_kind kind, uint32_t value);
void bpsr_relay_push(const struct bpsr_slot *slot, struct bpsr_piece *piece, uint32_t index);

/* Passes a rank's frame on to its lane as it is. Takes over piece, which may be NULL. */
void bpsr_relay_pass_up(struct bpsr_slots *slots, const struct bpsr_frame *frame, const void *body,
                        struct bpsr_piece *piece);

extern const struct bpsr_uplink_handler bpsr_relay_handler;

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

/* Combines as much as every contributor's oldest run has left. NULL without the memory. */
struct bpsr_piece *bpsr_slot_combine(struct bpsr_slot *slot);

/* ---- explain.c ---- */

/* Each says why a home has failed: its ranks' calls differ; one of them has left; some are late. */
void bpsr_home_explain_mismatch(const struct bpsr_slot *slot, struct bpsr_failure *failure);
void bpsr_home_explain_leaver(const struct bpsr_slot *slot, const struct bpsr_part *part,
                              struct bpsr_failure *failure);
void bpsr_home_explain_absence(const struct bpsr_slot *slot, struct bpsr_failure *failure);

/* Adds the ranks that have this presence to set. */
void bpsr_home_list(const struct bpsr_slot *slot, int presence, struct bpsr_rank_set *set);

#endif
