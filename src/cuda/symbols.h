/* Tables of a shared library's functions, typed by its own header. Any thread. */
#ifndef BPSR_CUDA_SYMBOLS_H
#define BPSR_CUDA_SYMBOLS_H

#include <dlfcn.h>
#include <stddef.h>
#include <string.h>

/* Both expand name first. cuda.h means cuMemAlloc_v2 by cuMemAlloc, and the symbol of the plain
 * name is an older function with other arguments. */
#define BPSR_SYMBOL_FIELD(name) __typeof__ (&(name))(name);
#define BPSR_SYMBOL_TEXT(name) BPSR_SYMBOL_QUOTED(name),
#define BPSR_SYMBOL_QUOTED(name) #name

/* table is a struct of count such fields. Gives NULL, or the first name that is missing. */
static inline const char *bpsr_symbols_find(void *library, const char *const *names, size_t count,
                                            void *table) {
    for (size_t i = 0; i < count; i++) {
        void *symbol = dlsym(library, names[i]);
        if (symbol == NULL)
            return names[i];
        memcpy((char *)table + i * sizeof symbol, &symbol, sizeof symbol);
    }
    return NULL;
}

#endif
