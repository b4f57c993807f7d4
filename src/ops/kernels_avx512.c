/* AVX512-BF16 is of no use here: its conversion flushes subnormals to zero. */
#include "ops/kernels.h"

#if defined(__x86_64__)
#include <immintrin.h>

#include "ops/x86.h"

#define LANES(type) (64 / sizeof(type))
#define KERNEL_TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,f16c")))
#include "ops/vector.h"

KERNEL_INLINE floats float16_load(const char *from) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const void *)from));
}

KERNEL_INLINE void float16_store(char *to, floats values) {
    _mm256_storeu_si256((void *)to, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

KERNEL_INLINE words uint16_load(const char *from) {
    return (words)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)from));
}

KERNEL_INLINE void uint16_store(char *to, words values) {
    _mm256_storeu_si256((void *)to, _mm512_cvtepi32_epi16((__m512i)values));
}

KERNEL_INLINE bool mask_all(words mask) {
    return _mm512_movepi32_mask((__m512i)mask) == 0xffff;
}

#include "ops/body.h"

static bool runs_here(void) {
    return bpsr_x86_supports(BPSR_X86_STATE_ZMM,
                             bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
}

const struct bpsr_kernels bpsr_kernels_avx512 = {"avx512", runs_here, kernel_pass, kernel_rescue,
                                                 &bpsr_coding_avx2};
#endif
