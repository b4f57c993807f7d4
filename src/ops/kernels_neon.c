#include "ops/kernels.h"

#if defined(__aarch64__)
#include <arm_neon.h>

#define LANES(type) (16 / sizeof(type))
#define KERNEL_TARGET
#include "ops/vector.h"

KERNEL_INLINE floats float16_load(const char *from) {
    float16x4_t halves;
    memcpy(&halves, from, sizeof(halves));
    return (floats)vcvt_f32_f16(halves);
}

KERNEL_INLINE void float16_store(char *to, floats values) {
    float16x4_t halves = vcvt_f16_f32((float32x4_t)values);
    memcpy(to, &halves, sizeof(halves));
}

KERNEL_INLINE words uint16_load(const char *from) {
    uint16x4_t narrow;
    memcpy(&narrow, from, sizeof(narrow));
    return (words)vmovl_u16(narrow);
}

KERNEL_INLINE void uint16_store(char *to, words values) {
    uint16x4_t narrow = vmovn_u32((uint32x4_t)values);
    memcpy(to, &narrow, sizeof(narrow));
}

KERNEL_INLINE bool mask_all(words mask) {
    return vminvq_u32((uint32x4_t)mask) != 0;
}

KERNEL_INLINE uint32_t mask_bits(words mask) {
    return vaddvq_u32((uint32x4_t)(mask & (words){1, 2, 4, 8}));
}

KERNEL_INLINE integers int8_load(const char *from) {
    uint32_t bytes;
    memcpy(&bytes, from, sizeof(bytes));
    return (integers)vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(bytes))));
}

KERNEL_INLINE void int8_store(char *to, integers values) {
    int16x4_t halves = vmovn_s32((int32x4_t)values);
    int8x8_t bytes = vmovn_s16(vcombine_s16(halves, halves));
    memcpy(to, &bytes, LANES(float));
}

#define LANE_NUMBERS                                                                               \
    { 0, 1, 2, 3 }

#include "ops/body.h"
#include "ops/body_coding.h"

/* Linux's AArch64 ABI requires NEON. */
static bool runs_here(void) {
    return true;
}

const struct bpsr_coding_kernels bpsr_coding_neon = CODING_KERNELS;
const struct bpsr_kernels bpsr_kernels_neon = {"neon", runs_here, kernel_pass, kernel_rescue,
                                               &bpsr_coding_neon};
#endif
