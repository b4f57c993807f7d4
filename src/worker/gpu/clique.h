/* Decides which operations go through NCCL, and sets it up for the first. On core 0.
 *
 * The ranks of a machine call the roll for each operation at the one server core that orders their
 * NCCL calls. All hear the answers in the same order, and so all come to the same decisions. */
#ifndef BPSR_WORKER_CLIQUE_H
#define BPSR_WORKER_CLIQUE_H

#include "cuda/gpu.h"
#include "worker/call/calls.h"
#include "worker/call/partitions.h"

struct bpsr_passage;

struct bpsr_clique {
    enum {
        BPSR_CLIQUE_UNTRIED,
        BPSR_CLIQUE_FORMING,
        BPSR_CLIQUE_FORMED,
        BPSR_CLIQUE_DECLINED,
    } state;
    struct bpsr_list undecided;  /* Passages, in the order of their roll calls. */
    struct bpsr_gpu_card *cards; /* By local index, while it is forming. From malloc. */
    struct bpsr_gpu_invitation invitation;
    uint8_t *scratch; /* On the GPU, as large as the pinned memory: where partial sums are made. */
};

void bpsr_clique_init(struct bpsr_clique *clique);

/* For a passage whose home has answered. Calls bpsr_passage_begin, now or later. */
void bpsr_clique_decide(struct bpsr_passage *passage);

/* done runs well only if every member on this machine has got through its NCCL calls. An aborted
 * kernel still signals its peers, whose own then end without an error, on stale data. */
void bpsr_clique_confirm(struct bpsr_passage *passage, void (*done)(struct bpsr_errand *errand));

#endif
