#include "ops/tally.h"

#include <string.h>

#include "ops/coding_kernels.h"
#include "ops/kernels.h"

enum {
    BLOCK = 256
};

void bpsr_tally_add(const struct bpsr_kernels *kernels, double *sums, const void *values,
                    bpsr_type type, size_t count) {
    if (type == BPSR_FLOAT64) {
        bpsr_combine(kernels, &(struct bpsr_reduction){type, BPSR_SUM, 1, &(uint32_t){2}, NULL},
                     sums, (const void *[]){sums, values}, count);
        return;
    }
    for (size_t done = 0; done < count; done += BLOCK) {
        size_t length = count - done < BLOCK ? count - done : BLOCK;
        float block[BLOCK];
        kernels->coding->widen(block, (const char *)values + done * bpsr_type_size(type), type,
                               length);
        for (size_t i = 0; i < length; i++)
            sums[done + i] += block[i];
    }
}

void bpsr_tally_round(const struct bpsr_kernels *kernels, void *out, bpsr_type type,
                      const double *sums, size_t count) {
    if (type == BPSR_FLOAT64) {
        memcpy(out, sums, count * sizeof *sums);
        return;
    }
    for (size_t done = 0; done < count; done += BLOCK) {
        size_t length = count - done < BLOCK ? count - done : BLOCK;
        float block[BLOCK];
        for (size_t i = 0; i < length; i++)
            block[i] = (float)sums[done + i];
        kernels->coding->narrow((char *)out + done * bpsr_type_size(type), type, block, length);
    }
}
