/* Running sums in float64, of elements of any floating-point type. Any alignment will do for those.
 */
#ifndef BPSR_OPS_TALLY_H
#define BPSR_OPS_TALLY_H

#include "ops/reduce.h"

void bpsr_tally_add(const struct bpsr_kernels *kernels, double *sums, const void *values,
                    bpsr_type type, size_t count);

/* out is aligned for its type. */
void bpsr_tally_round(const struct bpsr_kernels *kernels, void *out, bpsr_type type,
                      const double *sums, size_t count);

#endif
