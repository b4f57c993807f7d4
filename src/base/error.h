/* Failures as a status and a sentence that names the cause and the remedy. Any thread. */
#ifndef BPSR_BASE_ERROR_H
#define BPSR_BASE_ERROR_H

#include <stddef.h>
#include <stdlib.h>

#include "bpsr.h"

#define BPSR_PRINTF(text, first) __attribute__((format(printf, text, first)))

/* For our own invariants, in test builds only: the library never aborts its host. */
#if defined(BPSR_ASSERTIONS) || defined(__clang_analyzer__)
#include <assert.h>
#define BPSR_ASSERT(condition) assert(condition)
#else
#define BPSR_ASSERT(condition) ((void)sizeof(condition))
#endif

enum {
    BPSR_FAULT_BYTES = 768
};

struct bpsr_fault {
    int status; /* A bpsr_status; 0 while nothing has failed. */
    char text[BPSR_FAULT_BYTES];
};

/* Fills fault, cutting a long sentence short, and returns status. */
int bpsr_fail(struct bpsr_fault *fault, int status, const char *format, ...) BPSR_PRINTF(3, 4);

/* This thread's last failure, which bpsr_error() shows. */
struct bpsr_fault *bpsr_thread_fault(void);

/* Static text for an errno value. */
const char *bpsr_errno_text(int error);

#define BPSR_NO_MEMORY "this node ran out of memory; raise its limits, such as ulimit -v and -d"

/* Static words, with the remedy, if the value means that this node ran out of descriptors or
 * memory; otherwise NULL. */
const char *bpsr_shortage_text(int error);

#endif
