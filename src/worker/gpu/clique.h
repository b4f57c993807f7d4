/* Decides which operations go through NCCL, and sets it up for the first of each set of ranks. On
 * core 0.
 *
 * An operation's members on a machine first vote, since any of them may have a trainer that uses
 * NCCL. They then call the roll at the one server core that orders the machine's NCCL calls. All
 * hear the answers in the same order, and so all come to the same decisions. */
#ifndef BPSR_WORKER_CLIQUE_H
#define BPSR_WORKER_CLIQUE_H

#include "cuda/gpu.h"
#include "worker/call/calls.h"
#include "worker/call/partitions.h"

struct bpsr_passage;

/* Some ranks of this machine, in their group's order. Groups with the same share it. */
struct bpsr_clique {
    struct bpsr_clique *next;
    struct bpsr_communicator *communicator; /* NULL if NCCL can't serve them. */
    uint32_t size, own_place;
    uint32_t ranks[]; /* Of the job. */
};

struct bpsr_cliques {
    struct bpsr_clique *known;  /* Oldest first. From malloc. */
    struct bpsr_list undecided; /* Passages, in the order of their roll calls. */
    uint8_t *scratch; /* On the GPU, as large as the pinned memory: where partial sums are made. */
    bool has_given_way;

    /* NULL unless one is forming. Both are from malloc. */
    struct bpsr_clique *forming;
    struct bpsr_gpu_card *cards; /* By place. */
    struct bpsr_gpu_invitation invitation;
};

void bpsr_cliques_init(struct bpsr_cliques *cliques);

/* Once the reactors have stopped. They may be zeroed. */
void bpsr_cliques_destroy(struct bpsr_cliques *cliques);

/* NCCL's number for a rank of the job, or -1 for one that is no member. */
int32_t bpsr_clique_place_of(const struct bpsr_clique *clique, uint32_t rank);

/* For a passage whose home has answered. Calls bpsr_passage_begin, now or later. */
void bpsr_clique_decide(struct bpsr_passage *passage);

/* The meetings of a passage's members on this machine. */
enum bpsr_meeting {
    BPSR_MEET_TO_VOTE,
    BPSR_MEET_TO_CALL_ROLL,
    BPSR_MEET_FOR_CARDS,
    BPSR_MEET_FOR_INVITATION,
    BPSR_MEET_TO_CONNECT,
    BPSR_MEET_TO_LAUNCH,
    /* An aborted kernel still signals its peers, whose own then end without an error, on stale
     * data. So a result counts only if every member has got through its NCCL calls. */
    BPSR_MEET_TO_CONFIRM,
};

/* done runs once all have come, in the machine's order. It uses the passage's errand. */
void bpsr_clique_meet(struct bpsr_passage *passage, enum bpsr_meeting meeting,
                      void (*done)(struct bpsr_errand *errand));

#endif
