/* Moves all blocks of a collective whose group is one clique, in one launch of NCCL. On core 0. */
#ifndef BPSR_WORKER_BLOCKS_H
#define BPSR_WORKER_BLOCKS_H

struct bpsr_passage;

/* Takes over the passage's flows, but for a copy within the GPU that it leaves there. Counts as one
 * flow, whose end is reported as any other's. */
void bpsr_blocks_launch(struct bpsr_passage *passage);

#endif
