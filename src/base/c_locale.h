/* The locale in which bpsr reads and writes, whichever its host program has chosen. Any thread. */
#ifndef BPSR_BASE_C_LOCALE_H
#define BPSR_BASE_C_LOCALE_H

#include <locale.h>

/* glibc and musl answer with a static object, so this can't fail and needs no freelocale. */
static inline locale_t bpsr_c_locale(void) {
    return newlocale(LC_ALL_MASK, "C", (locale_t)0);
}

#endif
