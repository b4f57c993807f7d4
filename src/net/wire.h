/* Frames, and the bodies of those that travel on lanes. bpsr-protocol(7) is the specification. */
#ifndef BPSR_NET_WIRE_H
#define BPSR_NET_WIRE_H

#include "base/error.h"
#include "base/id.h"
#include "base/settings.h"
#include "net/anchor.h"
#include "net/codec.h"
#include "ops/compress.h"

enum {
    BPSR_PROTOCOL_VERSION = 2,
    BPSR_FRAME_BYTES = 32,
    BPSR_MAX_BODY_BYTES = 8 << 20,
    BPSR_MAX_PIECE_BYTES = 1 << 20,
    BPSR_LONGEST_RUN_BYTES = 256 * 1024,
    BPSR_MAX_PARTITION_BYTES = 1 << 30,
    BPSR_MAX_WINDOW_BYTES = 16 << 20,
    BPSR_LARGEST_PROBE_BYTES = 32 << 20,
    BPSR_REFUSAL_BYTES = 160,
    BPSR_OPEN_BYTES = 192 + BPSR_REFUSAL_BYTES + 2 * BPSR_MAX_RANKS,
};

enum bpsr_frame_kind {
    BPSR_FRAME_PING = 1,
    BPSR_FRAME_MAPPED,
    BPSR_FRAME_RELEASE,
    BPSR_FRAME_FABRIC,
    BPSR_FRAME_WAKE,

    /* A worker to a server. */
    BPSR_FRAME_OPEN = 16,
    BPSR_FRAME_PUSH,
    BPSR_FRAME_CANCEL,
    BPSR_FRAME_BYE,   /* Also from a local server whose rank is leaving. */
    BPSR_FRAME_OFFER, /* The server passes it on to the receiver. */
    BPSR_FRAME_FENCE = 24,
    BPSR_FRAME_KEEP, /* Also from a server that hands the record over. */

    /* A server to a worker. */
    BPSR_FRAME_ANSWER = 32,
    BPSR_FRAME_ASK,
    BPSR_FRAME_FAIL,
    BPSR_FRAME_LATE,
    BPSR_FRAME_BYPASS,   /* There will be no local sum, so each rank pushes its own data. */
    BPSR_FRAME_PROGRESS, /* To those in a join: the others are still making calls. */
    BPSR_FRAME_AGREED,   /* Before the answer of a home with BPSR_OPEN_AGREES. */
    BPSR_FRAME_FENCED = 40,
    BPSR_FRAME_BOUNCE, /* From a home: the operation is to be run again in the next epoch. */

    /* A node to the scheduler. */
    BPSR_FRAME_JOIN = 48,
    BPSR_FRAME_SERVING,
    BPSR_FRAME_LINKED,
    BPSR_FRAME_UNREACHABLE,
    BPSR_FRAME_LEAVE,
    BPSR_FRAME_FAULT,
    BPSR_FRAME_WATCH,
    BPSR_FRAME_APART, /* An abstract socket on the sender's machine is out of its reach. */
    BPSR_FRAME_ALIVE,
    BPSR_FRAME_REPORT,      /* The scheduler passes it on to observers. */
    BPSR_FRAME_GROUP_FAULT, /* The scheduler passes it on to the group's members. */
    BPSR_FRAME_ABANDONED,   /* The scheduler passes it on to the other ranks. */

    /* The scheduler to a node. */
    BPSR_FRAME_WAITING = 64,
    BPSR_FRAME_ROSTER,
    BPSR_FRAME_PLACEMENT,
    BPSR_FRAME_START,
    BPSR_FRAME_END,
    BPSR_FRAME_ABORT,
    BPSR_FRAME_LEFT,
    BPSR_FRAME_PROBE,    /* Another node has lost its link to this one. */
    BPSR_FRAME_SURVEY,   /* Also from an observer, in place of JOIN. */
    BPSR_FRAME_OVERVIEW, /* To an observer. */

    /* The scheduler of an elastic job to a node. */
    BPSR_FRAME_ELASTIC = 80, /* It keeps the time; the value counts the newcomers. */
    BPSR_FRAME_GENERATION,

    /* The check of a new worker: the scheduler's frame, and then the node's reply. */
    BPSR_FRAME_DIAL = 88,
    BPSR_FRAME_DIALED,
    BPSR_FRAME_LISTEN,
    BPSR_FRAME_LISTENING,
    BPSR_FRAME_CHECKED, /* It is over. */

    /* A change of epoch: the scheduler's frame, and then the worker's reply. */
    BPSR_FRAME_PROPOSE = 96,
    BPSR_FRAME_READY,
    BPSR_FRAME_PAUSE,
    BPSR_FRAME_DRAINED,
    BPSR_FRAME_MEASURE,
    BPSR_FRAME_MEASURED,
    BPSR_FRAME_SERVE,    /* The reply is SERVING. */
    BPSR_FRAME_WITHDRAW, /* The proposal, since a rank has left. */
    /* What asks for one. */
    BPSR_FRAME_RETIRE, /* From a server. */
    BPSR_FRAME_SLOWED, /* From rank 0. */
};

/* The value of START. */
enum {
    BPSR_START_MEASURES = 1 /* The epoch is only for the scheduler's probes. */
};

/* The index of FENCE and FENCED. */
enum bpsr_fence {
    BPSR_FENCE_STOP = 1,  /* The rank begins no more operations. */
    BPSR_FENCE_HAND_OVER, /* It has none left. The last frame of an epoch. */
    BPSR_FENCE_RESUME,    /* It has passed on all the records that it was handed. */
};

/* As it lies on the wire. */
struct bpsr_frame {
    uint32_t kind;   /* Between links, the upper half is 1 more than a shared body's block. */
    uint32_t length; /* Of what follows. */
    struct bpsr_id slot;
    uint32_t index; /* A piece's number; on control links, an epoch. */
    uint32_t value; /* The sender's window in OPEN and PUSH; elsewhere a node, or nothing. */
};

_Static_assert(sizeof(struct bpsr_frame) == BPSR_FRAME_BYTES, "a frame has no padding");

enum bpsr_collective {
    BPSR_COLLECTIVE_REFUSED, /* The call was refused, and only uses up its count. */
    BPSR_COLLECTIVE_PUSH_PULL,
    BPSR_COLLECTIVE_BROADCAST,
    BPSR_COLLECTIVE_BARRIER,
    BPSR_COLLECTIVE_REDUCE,
    BPSR_COLLECTIVE_ALL_GATHER,
    BPSR_COLLECTIVE_REDUCE_SCATTER,
    BPSR_COLLECTIVE_GATHER,
    BPSR_COLLECTIVE_SCATTER,
    BPSR_COLLECTIVE_ALL_TO_ALL,
    BPSR_COLLECTIVE_MESSAGE,
    BPSR_COLLECTIVE_JOIN,
    BPSR_COLLECTIVE_SHARE_WEIGHTS,
    BPSR_COLLECTIVE_UPDATE_WEIGHTS,
    /* One rank's calls on a compressed gradient's state. Their slots hold servers' residuals. */
    BPSR_COLLECTIVE_GET_STATE,
    BPSR_COLLECTIVE_SET_STATE,
    BPSR_COLLECTIVE_FREE_STATE,
};

static inline bool bpsr_collective_is_on_state(enum bpsr_collective collective) {
    return collective >= BPSR_COLLECTIVE_GET_STATE && collective <= BPSR_COLLECTIVE_FREE_STATE;
}

static inline bool bpsr_collective_may_compress(enum bpsr_collective collective) {
    return collective == BPSR_COLLECTIVE_PUSH_PULL || collective == BPSR_COLLECTIVE_REDUCE_SCATTER;
}

/* What all ranks' calls must agree on. */
struct bpsr_description {
    uint64_t count, layout;
    uint64_t blocks; /* A hash of uneven blocks' sizes, where all ranks know them; else 0. */
    int32_t root;
    uint8_t collective; /* A bpsr_collective. */
    uint8_t memory;     /* A bpsr_memory. */
    uint8_t type, rule;

    /* These are all zero without a compressor, and then stay off the wire. */
    struct bpsr_compressor compressor;
    struct bpsr_pace pace;
    float momentum;
    uint32_t unused;
};

_Static_assert(sizeof(struct bpsr_description) == 64, "a description has no padding");

enum {
    BPSR_DESCRIPTION_TEXT_BYTES = 288
};

static inline bool bpsr_description_equal(const struct bpsr_description *a,
                                          const struct bpsr_description *b) {
    return memcmp((const uint8_t *)a, (const uint8_t *)b, sizeof *a) == 0;
}

static inline bool bpsr_description_has_state(const struct bpsr_description *description) {
    return (description->compressor.flags & BPSR_COMPRESSOR_FEEDBACK) || description->momentum != 0;
}

/* description, with pace in place of the numbers that it leaves open. */
static inline struct bpsr_description bpsr_description_paced(struct bpsr_description description,
                                                             struct bpsr_pace pace) {
    bpsr_pace_follow(&pace, description.pace);
    description.pace = pace;
    return description;
}

/* Such as "a push-pull (sum) of 409600 float32". */
void bpsr_description_format(const struct bpsr_description *description, char *out,
                             size_t capacity);

enum bpsr_open_flag {
    BPSR_OPEN_CONTRIBUTES = 1,
    BPSR_OPEN_RECEIVES = 2,
    BPSR_OPEN_HOME = 4, /* The one slot that every rank's call reaches, however it differs. */
    BPSR_OPEN_PUSH_FOLLOWS = 8,  /* Without it the frame is an announcement. */
    BPSR_OPEN_JOINS = 16,        /* The slot is its circle's join. */
    BPSR_OPEN_PARTIAL = 32,      /* The slot makes one machine's part of a sum. */
    BPSR_OPEN_CARRIED = 64,      /* This rank's data is in what another on its machine pushes. */
    BPSR_OPEN_ANCHORED = 128,    /* The slot holds records. */
    BPSR_OPEN_AGREES = 256,      /* It is an empty home that settles the call's draw and pace. */
    BPSR_OPEN_ONE_CARRIER = 512, /* With that: a machine's first rank carries every record. */
};

/* A rank's entry into a slot. */
struct bpsr_open {
    struct bpsr_description description;
    uint32_t bytes, piece_bytes;
    int32_t priority;
    uint32_t timeout_ms; /* 0: no limit. */
    uint32_t flags;
    uint64_t circle;  /* A group between two joins; 0 for a message, which no join affects. */
    uint64_t balance; /* At home, the ranks' add up to 0 if their blocks pair up. */
    char refusal[BPSR_REFUSAL_BYTES];
    uint16_t member_count; /* 0: every rank. */
    const void *members;   /* 16-bit ranks. After reading, it points into the frame. */

    struct bpsr_anchor anchor; /* With BPSR_OPEN_ANCHORED: its first record. */
    struct bpsr_draw draw;     /* With that, or BPSR_OPEN_AGREES. */
};

static inline uint32_t bpsr_open_member(const struct bpsr_open *open, uint32_t index) {
    uint16_t rank = (uint16_t)index;
    if (open->member_count > 0)
        memcpy(&rank, (const uint8_t *)open->members + index * sizeof rank, sizeof rank);
    return rank;
}

static inline struct bpsr_id bpsr_join_slot(uint64_t circle) {
    return (struct bpsr_id){circle, 0};
}

void bpsr_code_open(struct bpsr_codec *codec, struct bpsr_open *open);

/* For BPSR_ERR_LEFT; takes the rank, and "making" or "finishing". */
#define BPSR_LEAVER_FORMAT                                                                         \
    "rank %u left the job without %s this call; every rank must make the same calls, and wait "    \
    "for them, before it shuts down"

/* The body of LATE, FAULT, UNREACHABLE, APART, WAITING and ABORT. */
void bpsr_code_fault(struct bpsr_codec *codec, struct bpsr_fault *fault);

/* As it lies on the wire. */
struct bpsr_rank_set {
    uint8_t bits[BPSR_MAX_RANKS / 8];
};

static inline void bpsr_rank_set_add(struct bpsr_rank_set *set, uint32_t rank) {
    set->bits[rank / 8] |= (uint8_t)(1U << rank % 8);
}

static inline bool bpsr_rank_set_has(const struct bpsr_rank_set *set, uint32_t rank) {
    return set->bits[rank / 8] >> rank % 8 & 1;
}

/* Why an operation failed. The body of FAIL. */
struct bpsr_failure {
    struct bpsr_fault fault;
    struct bpsr_rank_set late; /* With BPSR_ERR_TIMEOUT: the ranks that were missing, if known. */
};

void bpsr_code_failure(struct bpsr_codec *codec, struct bpsr_failure *failure);

/* The body of GROUP_FAULT. */
struct bpsr_group_fault {
    struct bpsr_id group; /* Zero for the calls that have none. */
    struct bpsr_rank_set members;
    struct bpsr_failure failure;
};

void bpsr_code_group_fault(struct bpsr_codec *codec, struct bpsr_group_fault *fault);

/* An empty partition is one empty piece, which nobody pushes. */
static inline uint32_t bpsr_piece_count(uint32_t bytes, uint32_t piece_bytes) {
    return bytes == 0 ? 1 : (bytes - 1) / piece_bytes + 1;
}

/* Where piece index begins, or bytes for one past the last. */
static inline uint32_t bpsr_piece_offset(uint32_t bytes, uint32_t piece_bytes, uint32_t index) {
    uint64_t offset = (uint64_t)index * piece_bytes;
    return offset < bytes ? (uint32_t)offset : bytes;
}

/* The bytes in pieces first to end, without end. */
static inline uint32_t bpsr_piece_span(uint32_t bytes, uint32_t piece_bytes, uint32_t first,
                                       uint32_t end) {
    return end <= first ? 0
                        : bpsr_piece_offset(bytes, piece_bytes, end) -
                              bpsr_piece_offset(bytes, piece_bytes, first);
}

/* A frame carries a run of pieces. Gives the piece after it, or 0 if no run is that long. */
static inline uint32_t bpsr_run_end(uint32_t bytes, uint32_t piece_bytes, uint32_t first,
                                    uint32_t length) {
    uint32_t end = first + bpsr_piece_count(length, piece_bytes);
    return length > 0 && end <= bpsr_piece_count(bytes, piece_bytes) &&
                   length == bpsr_piece_span(bytes, piece_bytes, first, end)
               ? end
               : 0;
}

/* Long runs cost a fast link fewer system calls, but would stall a slow one's pipeline. Runs end on
 * multiples of this power of two, so that those of ranks with different windows line up. */
static inline uint32_t bpsr_run_pieces(int64_t window_bytes, uint32_t piece_bytes) {
    uint32_t pieces = 1;
    for (int64_t twice = 2 * (int64_t)piece_bytes;
         twice <= BPSR_LONGEST_RUN_BYTES && twice <= window_bytes / 8; twice *= 2)
        pieces *= 2;
    return pieces;
}

#endif
