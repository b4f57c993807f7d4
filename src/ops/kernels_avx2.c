#include "ops/kernels.h"

#if defined(__x86_64__)
#include <immintrin.h>

#include "ops/x86.h"

#define LANES(type) (32 / sizeof(type))
#define KERNEL_TARGET __attribute__((target("avx2,f16c")))
#include "ops/vector.h"

KERNEL_INLINE floats float16_load(const char *from) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const void *)from));
}

KERNEL_INLINE void float16_store(char *to, floats values) {
    _mm_storeu_si128((void *)to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

KERNEL_INLINE words uint16_load(const char *from) {
    return (words)_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)from));
}

KERNEL_INLINE void uint16_store(char *to, words values) {
    __m128i low = _mm256_castsi256_si128((__m256i)values);
    __m128i high = _mm256_extracti128_si256((__m256i)values, 1);
    _mm_storeu_si128((void *)to, _mm_packus_epi32(low, high));
}

KERNEL_INLINE bool mask_all(words mask) {
    return _mm256_movemask_ps((__m256)mask) == 0xff;
}

KERNEL_INLINE uint32_t mask_bits(words mask) {
    return (uint32_t)_mm256_movemask_ps((__m256)mask);
}

KERNEL_INLINE integers int8_load(const char *from) {
    int64_t bytes;
    memcpy(&bytes, from, sizeof(bytes));
    return (integers)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(bytes));
}

KERNEL_INLINE void int8_store(char *to, integers values) {
    __m128i halves = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)values),
                                     _mm256_extracti128_si256((__m256i)values, 1));
    int64_t bytes = _mm_cvtsi128_si64(_mm_packs_epi16(halves, halves));
    memcpy(to, &bytes, sizeof(bytes));
}

#define LANE_NUMBERS                                                                               \
    { 0, 1, 2, 3, 4, 5, 6, 7 }

#include "ops/body.h"
#include "ops/body_coding.h"

static bool runs_here(void) {
    return bpsr_x86_supports(BPSR_X86_STATE_YMM, 0);
}

const struct bpsr_coding_kernels bpsr_coding_avx2 = CODING_KERNELS;
const struct bpsr_kernels bpsr_kernels_avx2 = {"avx2", runs_here, kernel_pass, kernel_rescue,
                                               &bpsr_coding_avx2};
#endif
