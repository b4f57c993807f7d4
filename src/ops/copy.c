#include "ops/copy.h"

#include <stdint.h>
#include <string.h>

#if defined(__x86_64__)
#include <emmintrin.h>

#define LINE_BYTES 64

void bpsr_copy_past_cache(void *to, const void *from, size_t bytes) {
    size_t done = -(uintptr_t)to % LINE_BYTES;
    done = done < bytes ? done : bytes;
    memcpy(to, from, done);
    for (; bytes - done >= LINE_BYTES; done += LINE_BYTES) {
        const __m128i *source = (const void *)((const char *)from + done);
        __m128i *target = (void *)((char *)to + done);
#pragma GCC unroll 4
        for (size_t i = 0; i < LINE_BYTES / sizeof *target; i++)
            _mm_stream_si128(target + i, _mm_loadu_si128(source + i));
    }
    memcpy((char *)to + done, (const char *)from + done, bytes - done);
    _mm_sfence(); /* Streaming stores are not ordered by the mail that reports them. */
}
#else
void bpsr_copy_past_cache(void *to, const void *from, size_t bytes) {
    memcpy(to, from, bytes);
}
#endif
