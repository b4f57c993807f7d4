/* Vector types for one instruction set. Its file first defines
 *   LANES(type)    how many elements of a type fill a register
 *   KERNEL_TARGET  the attribute that lets a function use the set */
#ifndef BPSR_OPS_VECTOR_H
#define BPSR_OPS_VECTOR_H

#include <string.h>

#include "ops/kernels.h"

#define VECTOR_OF(type, lanes) __attribute__((vector_size(sizeof(type) * (lanes))))

/* Types and rules reach these functions as constants, so each pairing gets a loop of its own. */
#define KERNEL_INLINE static inline __attribute__((always_inline)) KERNEL_TARGET
#define KERNEL static KERNEL_TARGET

/* The vectors of a block are folded side by side, which hides the latency of each addition. */
#define BLOCK_VECTORS 4
#define UNROLL_BLOCK _Pragma("GCC unroll 4")

#define CACHE_LINE_BYTES 64
#define PREFETCH_BYTES 1024
// NOLINTNEXTLINE(performance-no-int-to-ptr): pointer arithmetic may not leave its buffer.
#define BEYOND(start, bytes) ((const void *)((uintptr_t)(start) + (bytes)))

#define SELECT(mask, yes, no) (((mask) & (yes)) | (~(mask) & (no)))

typedef float floats VECTOR_OF(float, LANES(float));
typedef uint32_t words VECTOR_OF(uint32_t, LANES(float));
typedef int32_t integers VECTOR_OF(int32_t, LANES(float));

#endif
