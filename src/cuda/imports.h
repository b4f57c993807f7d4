/* Changes which function a loaded library calls by some name. The rest of the process is untouched.
 * Not for two threads at once. */
#ifndef BPSR_CUDA_IMPORTS_H
#define BPSR_CUDA_IMPORTS_H

#include <stdbool.h>

/* library is from dlopen. False if it doesn't import name, or the system forbids the change. */
bool bpsr_imports_replace(void *library, const char *name, void (*replacement)(void));

#endif
