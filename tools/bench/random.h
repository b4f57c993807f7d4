/* Random numbers that every rank can compute for every other. */
#ifndef BPSR_BENCH_RANDOM_H
#define BPSR_BENCH_RANDOM_H

#include <stdint.h>

/* The index'th number of the stream called key (SplitMix64). A result can key another stream. */
static inline uint64_t random_at(uint64_t key, uint64_t index) {
    uint64_t bits = key + (index + 1) * 0x9e3779b97f4a7c15U;
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9U;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111ebU;
    return bits ^ (bits >> 31);
}

#endif
