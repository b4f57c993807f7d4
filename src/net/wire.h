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
    BPSR_PROTOCOL_VERSION = 3,
    BPSR_FRAME_BYTES = 48,
    BPSR_MAX_BODY_BYTES = 8 << 20,
    BPSR_MAX_PIECE_BYTES = 1 << 20,
    BPSR_USUAL_RUN_BYTES = 32 * 1024,
    BPSR_LONGEST_RUN_BYTES = 256 * 1024,
    BPSR_MAX_PARTITION_BYTES = 1 << 30,
    BPSR_MAX_WINDOW_BYTES = 16 << 20,
    BPSR_REFUSAL_BYTES = 160,
    BPSR_OPEN_BYTES = 192 + BPSR_REFUSAL_BYTES + 2 * BPSR_MAX_RANKS,
};

enum bpsr_frame_kind {
    BPSR_FRAME_PING = 1,
    BPSR_FRAME_MAPPED,
    BPSR_FRAME_RELEASE,
    BPSR_FRAME_FABRIC,
    BPSR_FRAME_WAKE,
    BPSR_FRAME_RECEIPT, /* Like PING, but it is waited for. */
    BPSR_FRAME_RESUME,  /* The first on a link's new connection. */
    BPSR_FRAME_LAST,    /* The end of the connection that follows is no accident. */
    BPSR_FRAME_WIDEN,   /* To the end that dialled: so many connections would help; other addresses.
                         */

    /* A rank to a server. */
    BPSR_FRAME_OPEN = 16,
    BPSR_FRAME_PUSH,
    BPSR_FRAME_CANCEL,
    BPSR_FRAME_MOVE,  /* The slot's lane has been remapped, in the epoch that the value gives. */
    BPSR_FRAME_BYE,   /* From either end: the link ends in good order. */
    BPSR_FRAME_OFFER, /* The server passes it on to the receiver. */
    BPSR_FRAME_EXCUSE,
    BPSR_FRAME_TAKE_RECORDS,
    BPSR_FRAME_KEEP_RECORDS,
    BPSR_FRAME_ADD_RECORDS, /* To sums that start from zero in the epoch that the value gives. */
    /* Notices, which go to every lane. */
    BPSR_FRAME_GONE = 28,
    BPSR_FRAME_JOINED,
    BPSR_FRAME_JOIN_ENDED,

    /* A server to a rank. */
    BPSR_FRAME_ANSWER = 32,
    BPSR_FRAME_ASK,
    BPSR_FRAME_FAIL,
    BPSR_FRAME_LATE,
    BPSR_FRAME_AGREED,    /* In place of a home's answer. */
    BPSR_FRAME_DELIVERED, /* To one that only contributes: receivers have up to the index. */
    BPSR_FRAME_MOVED,     /* The slot is to be opened again, from the piece that the index gives. */
    BPSR_FRAME_WANTED,    /* To a rank that has joined: a home lacks it. */
    BPSR_FRAME_RECORDS,
    BPSR_FRAME_WELCOME,   /* The first on a link: frames for its ranks now find it. */
    BPSR_FRAME_CONFIRMED, /* Results that all of their members have. */
    /* From a relay: a result of a lost lane, with its kind in the value, and then the end of those.
     */
    BPSR_FRAME_SALVAGED,
    BPSR_FRAME_EVACUATE,

    /* A node to the scheduler. */
    BPSR_FRAME_APPLY = 48,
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
    BPSR_FRAME_ABANDONED,   /* Likewise, to all ranks: the operations that a leaver had begun. */

    /* The scheduler to a node. */
    BPSR_FRAME_WAITING = 64,
    BPSR_FRAME_ROSTER,
    BPSR_FRAME_PLACEMENT,
    BPSR_FRAME_START,
    BPSR_FRAME_END,
    BPSR_FRAME_ABORT,
    BPSR_FRAME_LEFT,
    BPSR_FRAME_PROBE,    /* Another node has lost its link to this one. */
    BPSR_FRAME_SURVEY,   /* Also from an observer, in place of APPLY. */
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

    /* Remapping. A rank replies to PLACEMENT with READY, and with LINKED once it has dialled. */
    BPSR_FRAME_READY = 96,
    BPSR_FRAME_HAND_OVER,
    BPSR_FRAME_HANDED_OVER,
    BPSR_FRAME_SETTLED,
    BPSR_FRAME_SERVE,  /* The reply is SERVING. */
    BPSR_FRAME_RETIRE, /* From a server. */
    BPSR_FRAME_RATES,  /* From rank 0. */
    BPSR_FRAME_PARTED, /* From a rank that has left, and now follows no more placements. */

    /* The loss of a server. Ranks reply to LOST with RESULTs and CUT, and get RESULTs and FLUSHED.
     */
    BPSR_FRAME_LOST = 112,
    BPSR_FRAME_RESULT,
    BPSR_FRAME_CUT,
    BPSR_FRAME_FLUSHED,
    BPSR_FRAME_RESTORE, /* The reply is HANDED_OVER. */

    /* The loss of the scheduler. */
    BPSR_FRAME_LEAVERS = 120, /* Either way: a set of ranks that have left. */
    BPSR_FRAME_RESUMED,
    BPSR_FRAME_ORPHAN_ENDED, /* From a server: a tenant that it had a standing for. */
};

/* In a frame's rank: the slot is one that a relay sums for its machine. */
#define BPSR_MERGED 0x8000

/* Such a slot differs from the server's, since they may be on one core, and from one for another
 * lane, since ranks hear of a remapping at different times. This maps each to the other. */
static inline struct bpsr_id bpsr_slot_twin(struct bpsr_id id, uint32_t lane) {
    return (struct bpsr_id){id.low ^ (uint64_t)lane << 32, id.high};
}

/* Between links, in a frame's kind: its sender waits for the receipt. */
#define BPSR_RECEIPT_SOON 0x40000000U
#define BPSR_RECEIPT_NOW 0x80000000U

/* As it lies on the wire. */
struct bpsr_frame {
    uint32_t kind;   /* Between links, the upper half has those, and 1 more than a shared block. */
    uint32_t length; /* Of what follows. */
    struct bpsr_id slot;
    uint32_t index; /* A piece's number; on control links, an epoch. */
    /* The sender's window in OPEN and PUSH. In ASK and ANSWER, a relay's round trip in µs. */
    uint32_t value;
    uint32_t lane;    /* To a relay: the lane that it is for. 0 for that server itself. */
    uint16_t rank;    /* That it comes from, or is for. */
    uint16_t part;    /* That rank's place in the slot. */
    uint32_t receipt; /* Between links: the frames that its sender has had. */
    uint32_t result;  /* A bpsr-server's number for the outcome that this tells of, or 0. */
};

_Static_assert(sizeof(struct bpsr_frame) == BPSR_FRAME_BYTES, "a frame has no padding");

/* Results' numbers wrap round, and a rank may go for days without seeing one. But a result that is
 * still kept is recent, so only those just before other are no later. other may be 0, for none. */
static inline bool bpsr_result_is_after(uint32_t result, uint32_t other) {
    return other == 0 || other - result >= 1U << 22;
}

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

static inline bool bpsr_collective_is_on_weights(enum bpsr_collective collective) {
    return collective == BPSR_COLLECTIVE_SHARE_WEIGHTS ||
           collective == BPSR_COLLECTIVE_UPDATE_WEIGHTS;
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
    BPSR_OPEN_PARTIAL = 16,      /* The slot makes one machine's part of a sum. */
    BPSR_OPEN_ANCHORED = 32,     /* The slot holds records. */
    BPSR_OPEN_AGREES = 64,       /* It is an empty home that settles the call's draw and pace. */
    BPSR_OPEN_ONE_CARRIER = 128, /* With that: a machine's first rank carries every record. */
    BPSR_OPEN_LOCAL = 256,       /* It stays within one machine, and is counted so. */
};

/* A place in a slot. Parts are in the order of the sum: by machine, and then by rank. */
struct bpsr_place {
    uint16_t part, part_count;
};

/* An entry into a slot, by a rank or for a whole machine. */
struct bpsr_open {
    struct bpsr_description description;
    uint32_t bytes, piece_bytes;
    uint32_t first_piece; /* Those before it were answered on another lane. */
    int32_t priority;
    uint16_t flags;
    uint16_t part_count;
    uint16_t summands;         /* The ranks whose data it contributes. */
    uint16_t excused;          /* The ranks that have joined, and count as zeros. */
    struct bpsr_place machine; /* With BPSR_MERGED: the relay's, in the server's slot. */
    uint64_t circle;           /* A group between two joins; 0 if no join affects the slot. */

    /* With BPSR_OPEN_HOME. */
    uint32_t timeout_ms, waited_ms; /* The first is 0 for no limit, and includes the second. */
    uint64_t balance;               /* The ranks' add up to 0 if their blocks pair up. */
    char refusal[BPSR_REFUSAL_BYTES];
    /* A 16-bit rank for each part, or NULL for the whole job. It points into a frame that is read.
     */
    const void *members;

    struct bpsr_anchor anchor; /* With BPSR_OPEN_ANCHORED: its first record. */
    struct bpsr_draw draw;     /* With that, or BPSR_OPEN_AGREES. */
};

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

static inline void bpsr_rank_set_merge(struct bpsr_rank_set *all,
                                       const struct bpsr_rank_set *more) {
    for (size_t i = 0; i < sizeof all->bits; i++)
        all->bits[i] |= more->bits[i];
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

/* The body of AGREED. A bpsr_rank_set of the excused follows, if there are any. */
struct bpsr_agreement {
    struct bpsr_draw draw; /* The latest that any rank brought. */
    struct bpsr_pace pace;
    uint16_t has_one_carrier; /* Any rank had BPSR_OPEN_ONE_CARRIER. */
    uint16_t last_opener;
    uint32_t excused;
};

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
    int64_t most = window_bytes / 2 < BPSR_USUAL_RUN_BYTES   ? window_bytes / 2
                   : window_bytes / 8 > BPSR_USUAL_RUN_BYTES ? window_bytes / 8
                                                             : BPSR_USUAL_RUN_BYTES;
    uint32_t pieces = 1;
    for (int64_t twice = 2 * (int64_t)piece_bytes; twice <= BPSR_LONGEST_RUN_BYTES && twice <= most;
         twice *= 2)
        pieces *= 2;
    return pieces;
}

#endif
