/* What an x86-64 processor, and the operating system under it, can run. */
#ifndef BPSR_OPS_X86_H
#define BPSR_OPS_X86_H

#include <cpuid.h>
#include <stdbool.h>

/* Bits of XCR0: the registers that the operating system saves. */
enum {
    BPSR_X86_STATE_YMM = 0x06,
    BPSR_X86_STATE_ZMM = 0xe6
};

/* True with AVX2, F16C, all of state, and all of features from EBX of CPUID leaf 7. */
static inline bool bpsr_x86_supports(unsigned state, unsigned features) {
    const unsigned basics = bit_OSXSAVE | bit_AVX | bit_F16C;
    unsigned eax, ebx, ecx, edx;
    if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx) || (ecx & basics) != basics)
        return false;
    __asm__ volatile("xgetbv" : "=a"(eax), "=d"(edx) : "c"(0));
    if ((eax & state) != state)
        return false;
    features |= bit_AVX2;
    return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (ebx & features) == features;
}

#endif
